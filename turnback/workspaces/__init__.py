"""Which directory is a workspace, and which store holds its history.

`discovery` answers that for a directory. It consults the mount table first, where each mount names its store. For an
unmounted workspace, `bindings` compares the directory's inode and birth time with those that each store has recorded,
so history follows a directory and not its path. `repositories` chooses the root of a new workspace.
"""
