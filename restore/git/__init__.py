"""The layout and file formats of a git directory, and ignore rules. The git executable is never run.

`paths` classifies the files of a git directory. `refs`, `reftable`, `index`, `objects` and `config` parse them, and
`snapshot` combines those into the state at one position of the history. `ignore` applies the gitignore `patterns`.
`turnback.restore.planning.git` decides what to restore.
"""
