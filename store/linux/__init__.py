"""Linux system calls and symlink-safe file access.

`paths` and `files` import only light standard modules, and `syscalls` adds ctypes, so a client may use all three.
`backing_tree` resolves each path with O_NOFOLLOW, or openat2 if it is deep, and returns a directory descriptor and a
name for the *at() calls. A symlink that replaces a directory therefore cannot redirect an operation.
"""
