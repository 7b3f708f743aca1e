"""Run a command under the seccomp filter.

    turnback run ── shim ── command (filtered) ── its descendants (filtered)
                      └── SCM_RIGHTS: the filter's listener ──► daemon

Trapped calls fail with ENOSYS once the listener's last descriptor is closed, so the shim keeps one for as long as a
filtered process lives, which may be longer than `turnback run` does. It restarts a daemon that dies. As their
subreaper it is an ancestor of all filtered processes, which Yama requires of a process that opens their memory.

`supervisor` is the shim's parent, `process` the shim, and `__main__` runs one command without a turn of its own.
"""
