"""Restore a git repository ref by ref.

Git moves a ref between a loose file, `packed-refs` and tables without changing it, so file histories say little.

1. `timeline` reads the refs and the index wherever the actor changes, which gives each ref and each staged path its own
   chain of changes.
2. `decisions` reverts each chain that is all the scope's. `HEAD`, the index and an unfinished merge or rebase form a
   *checkout*, which stays if another actor has moved `HEAD` or its branch, or begun an operation.
3. `object_store` rejects a value whose history is incomplete. Objects are only added.
4. `writer` starts from the per-file targets, which are exact if nobody else used the repository, and then corrects
   every ref and index entry that differs from the decision.

`whole` handles a git directory that the scope created, deleted or converted to another format. Configuration, hooks and
unknown files are ordinary files.
"""
