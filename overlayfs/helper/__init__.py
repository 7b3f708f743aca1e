"""The mount helper: a child process that makes the system calls which have to go through the mount.

The daemon must not make them itself: if killed while waiting for its own mount, it could neither reply nor exit.
The helper flushes dirty mmap pages at a boundary, replays a restore so that inotify reports it (`event_replay`), and
removes the mount if the daemon crashes. `client` is the daemon's side, and `process` is the helper's.
"""
