"""The inodes that the kernel holds references to, and how each is reached in the backing directory.

The mount serves no opens, so a request carries only a node id. `table` maps it to a node and its known names, and
`descriptors` opens the backing inode by one of those names. An inode that loses its last name stays reachable
through a pinned descriptor (`unlinked`) until the kernel forgets it (`deferred_close`).
"""
