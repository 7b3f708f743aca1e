"""The kernel interface of the seccomp capture: the filter, its listener, and the memory of the calling process.

`turnback run` imports this before it starts its command, so the imports are cheap. `turnback.daemon.seccomp` records.
"""
