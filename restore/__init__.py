"""Plan a restore, apply it, and compute diffs.

A restore undoes a chosen set of steps, its *scope*, and preserves every other change. Planning writes nothing, so a dry
run and a real run share one plan. Its cost depends on the history since the oldest step in the scope, not on the size
of the workspace; the one exception is the search for the other names of a hard link.

Algorithm
---------
1. `planning.commands` selects the scope for `restore`, `undo`, `redo`, `revert` or `rollback`.
2. `history.path_history` reads the journal backwards and groups the records by `PathNode`, an identity that follows a
   path through renames. Each node gets one chain of transitions, which ends at its version in the workspace.
3. `planning.renames` reverses the scope's renames, newest first. That gives each node its target position.
4. `planning.targets` removes the cycles from each chain, such as a change and its undo. If every remaining transition
   is in the scope, the node's target version is the one before them. Otherwise it is a conflict.
5. Further passes, listed in `planning.planner`, make the targets consistent: a consistency group is restored as a
   unit, a locked file stays, a file needs its parent directories, and only an empty directory can be removed.
6. If a reversed rename would move another actor's later changes, it is rejected and planning restarts at step 3.
7. `planning.hard_links` and `planning.ordering` turn the targets into a `plan.Plan`. A dry run ends here.
8. `apply` executes the plan through the recorder, as a new step. That step is what `redo` reverses.

Before step 2, `planning.subtrees` finds the large directory trees that the scope created or deleted as a whole. The
passes see only their roots, and `subtrees` removes or creates each with one rename.

A path that is not restored is reported with one of the classes in `reasons`.

Example: an edit and a rename
-----------------------------
The workspace contains `src/a` and `src/b`. The agent's turn is undone after these records:

    seq  actor  command              record
    11   agent  echo 2 > src/a       change    src/a, pre-image "1"
    12   agent  mv src lib           exchange  src <-> lib
    13   agent  echo 3 > lib/a       change    lib/a, pre-image "2"

Step 2 starts from the current tree. Record 13 belongs to the node at `lib/a`; call it A, and its parent D. Record 12
exchanges D with the absent node N that is now at `src`. In the resulting tree `src/a` resolves to A, so record 11
belongs to the same node as record 13:

    node  current path  chain                 target path  target version
    D     lib           (only renamed)        src          unchanged
    N     src           (absent throughout)   lib          absent
    A     lib/a         "1" -> "2" -> "3"     src/a        "1"

Step 3 yields the target paths and step 4 the target versions. `lib/b` has no record and is not part of the plan; it
moves with D. The plan is `RENAME lib -> src`, then `WRITE src/a`.

Now add a record that is not in the scope:

    15   user   echo 4 > lib/b       change    lib/b

Reversing record 12 would move the user's file away from where they saved it, so step 6 rejects that, and `lib` is a
`RenameBlocked` conflict. In the second iteration A stays at `lib/a`, although the scope first changed it at `src/a`, so
it is a `RenameNotReversed` conflict, and the plan is empty. With `--force`, the first plan applies, and the user's edit
ends up in `src/b`.
"""
