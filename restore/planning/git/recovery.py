"""The git commands that resolve a conflict on a ref or the index. They work in any directory, and change no file."""

import os
from collections.abc import Iterable, Sequence

from turnback.restore.git.reasons import Recovery
from turnback.restore.git.refs import SYMBOLIC_PREFIX, is_object_id
from turnback.restore.git.snapshot import OPERATION_BRANCH_KEYS, OPERATION_KEYS, STASH_LOG_KEY
from turnback.restore.planning.git.directory import GitDirectory
from turnback.restore.planning.git.object_store import ObjectStore
from turnback.restore.planning.git.timeline import GitTimeline
from turnback.text import quote_shell_argument

_BRANCH_PREFIX = b"refs/heads/"
_SHORT_ID_LENGTH = 8
_MAX_PATH_ARGUMENTS = 20

type _Arguments = Sequence[bytes]


def find_ref_recovery(timeline: GitTimeline, objects: ObjectStore, key: bytes) -> Recovery | None:
    """Return how to reverse the scope's change to `key` by hand, or None if its earlier value is not usable."""
    changes = timeline.state.own_changes.get(key)
    if not changes:
        return None
    directory = timeline.directory
    earlier_value = changes[0].before or b""
    if earlier_value.startswith(SYMBOLIC_PREFIX):
        target = earlier_value.removeprefix(SYMBOLIC_PREFIX)
        commands = _list_switch_commands(target) if key == b"HEAD" else [[b"symbolic-ref", key, target]]
        condition = _format_condition([directory] if key == b"HEAD" else [])
        return Recovery(
            f"it was at {os.fsdecode(target)}; {condition}to return to that", _format_commands(directory, commands)
        )
    current_ids = directory.current.state.get(key, b"").split()
    # Of several stashes, the last is the newest that the scope dropped.
    if lost_ids := [item for item in earlier_value.split() if item not in current_ids]:
        is_usable = is_object_id(lost_ids[-1]) and objects.are_complete(
            lost_ids[-1:], directory.current.list_logged_ids(key)
        )
        return _build_naming_recovery(directory, key, lost_ids[-1]) if is_usable else None
    if key == STASH_LOG_KEY:
        own_ids = {
            item
            for change in changes
            if change.run.is_own
            for item in set((change.after or b"").split()) - set((change.before or b"").split())
        }
        indexes = [index for index, item in enumerate(reversed(current_ids)) if item in own_ids]
        commands = [[b"stash", b"drop", b"stash@{%d}" % index] for index in reversed(indexes)]
        return Recovery("to drop the new stashes", _format_commands(directory, commands)) if commands else None
    is_created = not earlier_value and current_ids and key.startswith(b"refs/")
    return _build_deletion_recovery(timeline, key) if is_created else None


def find_index_recovery(timeline: GitTimeline, objects: ObjectStore, paths: Sequence[bytes]) -> Recovery:
    """Return how to give `paths` their earlier entries or, if a command line cannot hold those, to reset the index."""
    directory = timeline.directory
    earlier_entries = {path: timeline.staged.own_changes[path][0].before or () for path in paths}
    entries = [entry for path_entries in earlier_entries.values() for entry in path_entries]
    if (
        len(paths) > _MAX_PATH_ARGUMENTS
        or any(not path or path.endswith(b"/") for path in paths)  # an unreadable or a sparse index
        or any(entry.flags or entry.extended_flags for entry in entries)
        or not objects.are_present({entry.object_id for entry in entries if entry.needs_object})
    ):
        reset = [b"read-tree", b"--empty" if _is_unborn(directory) else b"HEAD"]
        return Recovery("to unstage every change", _format_commands(directory, [reset]))
    # With this work tree, git takes the paths as they are in every directory.
    arguments = [b"--work-tree=.", b"update-index", b"--add", b"--replace"]
    for entry in entries:
        arguments += [b"--cacheinfo", b"%o,%s,%s" % (entry.mode, entry.object_id, entry.path)]
    if added_paths := [path for path, path_entries in earlier_entries.items() if not path_entries]:
        arguments += [b"--force-remove", b"--", *added_paths]
    return Recovery("to stage what was staged before", _format_commands(directory, [arguments]))


def _build_naming_recovery(directory: GitDirectory, name: bytes, object_id: bytes) -> Recovery:
    new_name = b"recovered-%s-%s" % (name.rpartition(b"/")[2], object_id[:_SHORT_ID_LENGTH])
    if name == STASH_LOG_KEY:
        arguments = [b"stash", b"store", b"-m", new_name, object_id]
    else:
        arguments = [b"tag" if name.startswith(b"refs/tags/") else b"branch", new_name, object_id]
    return Recovery(f"it was at {object_id.decode()}; to recover that", _format_commands(directory, [arguments]))


def _build_deletion_recovery(timeline: GitTimeline, name: bytes) -> Recovery:
    """A branch can be deleted only after each checkout has left it."""
    repository = timeline.directory
    value = repository.current.state[name]
    checkouts = [
        checkout
        for checkout in (repository, *(child for child in repository.children if child.is_worktree))
        if checkout.current.state.get(b"HEAD") == SYMBOLIC_PREFIX + name
        or name in map(checkout.current.state.get, OPERATION_BRANCH_KEYS)
    ]
    purpose = f"it did not exist before, and is now at {os.fsdecode(value)}; {_format_condition(checkouts)}to delete it"
    commands = []
    for checkout in checkouts:
        if earlier_branch := _find_earlier_branch(timeline) if checkout is repository else None:
            purpose += f" and return to {os.fsdecode(earlier_branch.removeprefix(_BRANCH_PREFIX))}"
            commands.append(_format_commands(checkout, _list_switch_commands(earlier_branch)))
        else:
            purpose += " and detach HEAD"
            commands.append(_format_commands(checkout, [[b"update-ref", b"--no-deref", b"HEAD", b"HEAD"]]))
    if name.startswith(_BRANCH_PREFIX):
        deletion = [b"branch", b"-D", b"--", name.removeprefix(_BRANCH_PREFIX)]
    else:
        deletion = [b"update-ref", b"--no-deref", b"-d", name]
    return Recovery(purpose, " && ".join([*commands, _format_commands(repository, [deletion])]))


def _format_condition(checkouts: Iterable[GitDirectory]) -> str:
    """Moving `HEAD` would break an unfinished operation."""
    is_busy = any(key in checkout.current.state for checkout in checkouts for key in OPERATION_KEYS)
    return "once the operation that `git status` shows has ended, " if is_busy else ""


def _find_earlier_branch(timeline: GitTimeline) -> bytes | None:
    """Return the branch that the scope switched away from, if that exists."""
    changes = timeline.state.own_changes.get(b"HEAD")
    branch = (changes[0].before or b"").removeprefix(SYMBOLIC_PREFIX) if changes else b""
    return branch if branch.startswith(_BRANCH_PREFIX) and branch in timeline.directory.current.state else None


def _is_unborn(directory: GitDirectory) -> bool:
    """Return whether `HEAD` names a branch without commits. A linked worktree's has some."""
    state = directory.current.state
    head = state.get(b"HEAD", b"")
    is_symbolic = head.startswith(SYMBOLIC_PREFIX)
    return is_symbolic and not directory.is_worktree and head.removeprefix(SYMBOLIC_PREFIX) not in state


def _list_switch_commands(branch: bytes) -> list[_Arguments]:
    """`git switch` would refuse, because the restored files differ from the index."""
    return [[b"symbolic-ref", b"HEAD", branch], [b"read-tree", b"HEAD"]]


def _format_commands(directory: GitDirectory, commands: Iterable[_Arguments]) -> str:
    prefix = [b"git", b"--git-dir", directory.absolute_path]
    return " && ".join(
        " ".join(quote_shell_argument(os.fsdecode(argument)) for argument in (*prefix, *arguments))
        for arguments in commands
    )
