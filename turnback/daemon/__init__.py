"""The process that serves one workspace's mount and socket.

One trio event loop serves both. Anything that can block (LMDB, fsync, restores, /proc) runs on a worker thread, under
the locks in `locks`. `server` reads requests and `daemon` runs them, through the dispatch table of `turnback.service`.
`boundaries` updates `sessions`; `attribution` assigns each mutation on the mount to a step, by the rules in `owners`;
`background` syncs, checkpoints and evicts; `leases` decides when to unmount.

`edit_recorder` is a separate program, which replaces the daemon for a workspace that dsh cannot mount.

The daemon never accesses its own mount: if it were killed while waiting for itself, it could neither reply nor exit.
"""
