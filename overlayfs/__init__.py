"""The FUSE file system: a passthrough to the backing directory that records each mutation before performing it.

Request flow
    `server.device` reads a request from /dev/fuse. `server.dispatcher` selects its handler from the table in
    `server.routing`. The handler (pyfuse3's, or a native one) decodes the arguments and calls a method in
    `operations`, which resolves the node id through `inodes` and mutates only through the store's recorder.
    No operation blocks: it raises a `WouldBlock`, and `server.retry` resolves the cause and requeues the request.

Caching
    OPEN and OPENDIR fail with ENOSYS, after which the kernel stops sending them and keeps pages and listings cached,
    so a warm read never reaches this process. `cache` invalidates what changes out-of-band.

Threads
    All of this package runs on the daemon's trio thread, except the invalidator, the deferred closer, and the slow
    calls that are passed to `trio.to_thread`.

Processes
    The daemon must never access its own mount: if killed while waiting for itself, it could neither reply nor exit.
    The mount helper (`helper`) makes the system calls that have to go through the mount, and its child, the prefetch
    worker (`prefetch`), reads ahead of directory scans.

`mount.Mount` builds these objects and is the daemon's only entry point.
"""
