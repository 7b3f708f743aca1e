"""Keep the kernel's caches coherent with the backing directory.

Entries and attributes in a directory with an inotify watch get a long timeout, and are invalidated when an event
reports an out-of-band change. Without a watch, or for an inode with hard links that the node table lacks, they get a
short timeout, and a boundary waits until it has expired.
"""
