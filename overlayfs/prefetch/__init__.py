"""Optional read-ahead for directory scans, in which a program such as `rg` reads every file.

`detector` runs in the daemon and sends two commands to `worker`, a process that reads through the mount:

READ_AHEAD
    A file's first read is a round trip, during which the reader and the daemon wait for each other. The worker
    requests the remaining files of the directory at once.
REFRESH_ATTRIBUTES
    A read makes the kernel invalidate the cached atime, so the next `stat` is a round trip too, and `git status`
    would make one per file. The worker has the attributes resent with one READDIRPLUS per directory.

No request waits for the worker, and it only reads. If it fails or exits, the mount is slower but still correct.
"""
