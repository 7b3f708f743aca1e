"""The daemon's locks and the state that each protects.

`database` protects LMDB, which one thread uses at a time, and what changes with it: the reserve file, blob digests,
the cache of turn counts and the pending crash report. It is held for queries, checkpoints, eviction and restores.

`recorder` protects the session records, the active sessions, and the opening and closing of turns and steps. It is held
for a boundary, which spans several awaits, and while a worker thread uses the Recorder.

The Recorder belongs to the event loop, and FUSE handlers use it with no lock. A worker thread may use it only with both
locks held and the mount's mutations paused. Either lock therefore suffices for other code on the event loop. A restore
has a Recorder of its own, because mutations of other paths continue meanwhile.

The intent log, the blob files and `Store.sync` are thread-safe and need neither lock.

Lock order: `database`, then `recorder`.
"""

import contextlib
from collections.abc import AsyncIterator

import trio


class DaemonLocks:
    """See the module's docstring."""

    def __init__(self) -> None:
        self.database = trio.Lock()
        self.recorder = trio.Lock()

    @contextlib.asynccontextmanager
    async def acquire_both(self) -> AsyncIterator[None]:
        """Hold both locks, acquired in the lock order."""
        async with self.database, self.recorder:
            yield
