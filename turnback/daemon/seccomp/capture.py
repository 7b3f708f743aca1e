"""The seccomp capture, as the daemon sees it. It has the methods of `overlayfs.mount.Mount` that apply to it."""

import contextlib
from collections.abc import AsyncIterator, Callable, Mapping, Sequence

import trio

from turnback.daemon.seccomp.context import CallGate, CaptureHost, HardLinks
from turnback.daemon.seccomp.dispatcher import Dispatcher
from turnback.daemon.seccomp.locator import WorkspaceLocator
from turnback.daemon.seccomp.open_files import OpenFiles
from turnback.daemon.seccomp.operation import CaptureContext
from turnback.daemon.seccomp.pending_calls import PendingCalls
from turnback.daemon.seccomp.resolver import PathResolver
from turnback.daemon.seccomp.retry import RetryResolver
from turnback.daemon.seccomp.tracker import ChangeTracker
from turnback.store.capture.recorder import Recorder
from turnback.store.capture.snapshots import SnapshotCache


class SeccompCapture:
    def __init__(self, recorder: Recorder, host: CaptureHost, excluded_path: str) -> None:
        """Nothing at or below the absolute `excluded_path` is recorded."""
        gate = CallGate(host)
        locator = WorkspaceLocator(recorder.tree, excluded_path)
        snapshots = SnapshotCache(recorder.store, recorder.tree)
        self._context = CaptureContext(
            recorder=recorder,
            gate=gate,
            locator=locator,
            hard_links=HardLinks(recorder.tree, locator),
            snapshots=snapshots,
            open_files=OpenFiles(recorder, gate, locator, snapshots),
            pending_calls=PendingCalls(),
        )
        resolver = PathResolver(locator)
        retries = RetryResolver(self._context, host)
        self._tracker = ChangeTracker(self._context, host, resolver, retries)
        self._dispatcher = Dispatcher(self._context, resolver, retries, self._tracker)

    @property
    def last_request_time(self) -> float:
        """The time.monotonic() value at which the latest call was answered."""
        return self._dispatcher.last_call_time

    @property
    def listener_count(self) -> int:
        """The number of listeners that still have a process."""
        return self._dispatcher.count_listeners()

    @property
    def unrecorded_programs(self) -> Mapping[str, int]:
        """By program, the number of calls that were continued although their paths could not be read."""
        return self._dispatcher.unrecorded_programs

    async def serve(self) -> None:
        """Answer calls until cancelled."""
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._tracker.run_checks)
            await self._dispatcher.serve_calls()

    async def add_listener(self, fds: Sequence[int], shim_pid: int) -> None:
        """Serve and own the `fds` of `ListenerHolder.open_connection`. Save what the shim's descendants have open."""
        self._dispatcher.add_listener(fds, shim_pid)
        await self._tracker.add_inherited_files(shim_pid)

    def close(self) -> None:
        """Release the listeners, after `serve` has been cancelled. Their shims then take them over."""
        self._dispatcher.close()
        self._tracker.close()
        self._context.open_files.by_inode.clear()
        self._context.snapshots.clear()
        self._context.locator.clear_cache()

    async def synchronize(self) -> None:
        """Wait until every call that has been continued has its post-images, and so have the writes so far."""
        await self._tracker.synchronize()

    async def save_open_files(self) -> None:
        """After a boundary, save the files that are still open in their next steps."""
        await self._tracker.save_open_files()

    @contextlib.asynccontextmanager
    async def hide_unchanged_files(self) -> AsyncIterator[None]:
        """Synchronize, and keep the records of open files that have not been written out of the history."""
        await self.synchronize()
        with self._tracker.withdraw_unchanged_files():
            yield

    @contextlib.asynccontextmanager
    async def pause_mutations(self) -> AsyncIterator[None]:
        """Synchronize, and defer every call that changes the workspace until the block exits."""
        context = self._context
        with context.gate.pause_mutations():
            async with self.hide_unchanged_files():
                context.gate.is_recorder_shared = False
                context.snapshots.clear()  # so that a purge leaves no content behind
                try:
                    yield
                finally:
                    context.hard_links.mark_expired()
                    context.locator.invalidate_paths()

    def narrow_pause(self, must_wait: Callable[[bytes | None], bool]) -> None:
        """For the rest of `pause_mutations`, defer only the changes to paths for which `must_wait` is true."""
        self._context.gate.narrow_pause(must_wait)
        self._tracker.schedule_check()
