"""The one place that waits for the cause of a WouldBlock."""

import errno

import trio

from turnback.daemon.seccomp.context import CaptureHost
from turnback.daemon.seccomp.errors import (
    CallerUnknown,
    HardLinkIndexExpired,
    MutationsPaused,
    PathBusy,
    StateOutdated,
)
from turnback.daemon.seccomp.operation import CaptureContext
from turnback.store.capture.errors import CopyInProgress, CopyRequired, StoreFullError, WouldBlock
from turnback.store.capture.snapshots import SnapshotRequired
from turnback.store.linux.files import NOT_FOUND_ERRNOS, suppress_errnos

_CALL_POLL_SECONDS = 0.0005
_COPY_POLL_SECONDS = 0.01


class RetryResolver:
    def __init__(self, context: CaptureContext, host: CaptureHost) -> None:
        self._context = context
        self._host = host

    async def resolve_cause(self, cause: WouldBlock) -> None:
        """Return when the operation that raised `cause` is worth retrying. Raise OSError if it has to fail."""
        context = self._context
        match cause:
            case MutationsPaused():
                await context.gate.wait_until_resumed()
            case CallerUnknown():
                self.load_threads(cause)
            case PathBusy() | StateOutdated():
                await trio.sleep(_CALL_POLL_SECONDS)
            case HardLinkIndexExpired():
                await context.hard_links.rebuild_index()
            case CopyInProgress():
                await trio.sleep(_COPY_POLL_SECONDS)
            case StoreFullError():
                await self._reclaim_space(cause)
            case CopyRequired() | SnapshotRequired():
                try:
                    await self._read_large_file(cause)
                except StoreFullError as error:
                    await self._reclaim_space(error)
            case _:
                raise TypeError(f"no resolution is defined for {type(cause).__name__}")

    def load_threads(self, cause: CallerUnknown) -> None:
        """Resolve `cause`, which needs no wait."""
        for thread_id in cause.thread_ids:
            self._host.load_thread_now(thread_id)

    async def _reclaim_space(self, error: StoreFullError) -> None:
        self._context.snapshots.drop_unused_bases()  # or evicting the blobs that share their inodes would free nothing
        if not await self._host.reclaim_space(error.required_bytes):
            raise error

    async def _read_large_file(self, cause: CopyRequired | SnapshotRequired) -> None:
        copy_cache = self._context.recorder.copy_cache
        snapshots = self._context.snapshots
        if isinstance(cause, CopyRequired):
            try:
                await trio.to_thread.run_sync(copy_cache.make_copy, cause.copy_id)
            finally:
                copy_cache.cancel_copy(cause.copy_id)
            return
        paths = {inode: path for inode, path in cause.paths_by_inode.items() if inode not in snapshots.pending_inodes}
        snapshots.pending_inodes.update(paths)
        try:
            for path in paths.values():
                with suppress_errnos(*NOT_FOUND_ERRNOS, errno.ELOOP):  # the retry sees what is there now
                    await trio.to_thread.run_sync(snapshots.prepare_snapshot, path)
        finally:
            snapshots.pending_inodes.difference_update(paths)
