"""One mounted workspace, as the daemon sees it. Builds and connects the objects of this package."""

import contextlib
import os
import select
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping, Sequence, Set
from pathlib import Path

import trio

from turnback.overlayfs import fusermount
from turnback.overlayfs.cache.coherence import CacheCoherence
from turnback.overlayfs.cache.inotify import get_default_max_watches
from turnback.overlayfs.cache.invalidator import Invalidator
from turnback.overlayfs.helper.client import HelperClient
from turnback.overlayfs.helper.commands import Command, encode_command
from turnback.overlayfs.helper.event_replay import SyntheticEntries, replay_restore
from turnback.overlayfs.inodes.deferred_close import DeferredCloser
from turnback.overlayfs.inodes.descriptors import DescriptorCache
from turnback.overlayfs.inodes.hard_links import HardLinkIndex
from turnback.overlayfs.inodes.table import Node, NodeTable
from turnback.overlayfs.inodes.unlinked import ReplacedNodes, UnlinkedInodes
from turnback.overlayfs.mount_table import MountPoint, get_mount_device
from turnback.overlayfs.operations.context import MountContext, MountHost, MutationGate
from turnback.overlayfs.operations.families import OperationFamilies
from turnback.overlayfs.prefetch.detector import ScanDetector
from turnback.overlayfs.server.device import FuseDevice
from turnback.overlayfs.server.dispatcher import Dispatcher
from turnback.overlayfs.server.native_handlers import NativeHandlers
from turnback.overlayfs.server.negotiation import InitNegotiation
from turnback.overlayfs.server.pyfuse3_bridge import Pyfuse3Bridge
from turnback.overlayfs.server.pyfuse3_handlers import Pyfuse3Handlers
from turnback.overlayfs.server.replay_handlers import ReplayHandlers
from turnback.overlayfs.server.routing import build_helper_routes, build_routes
from turnback.store.capture.recorder import Recorder
from turnback.store.maintenance.recovery import CRASH_MARKER_FILE

__all__ = ["Mount", "ReplacedNodes"]

MOUNT_LOCK_FILE = "mount.lock"

_INIT_TIMEOUT_MS = 10_000
_FLUSH_TIMEOUT_SECONDS = 10
_WRITEBACK_POLL_SECONDS = 0.001
# A congested flush skips pages, so a large one is repeated. The count is limited, since a writer may never stop.
_MAX_FLUSH_COUNT = 3
_LARGE_FLUSH_THRESHOLD = 32  # write-back requests


class Mount:
    def __init__(
        self,
        recorder: Recorder,
        host: MountHost,
        mountpoint: str,
        *,
        allow_other: bool,
        max_watches: int | None,
        python_command: Sequence[str],
        log_path: Path,
    ) -> None:
        """Start the helper and mount, or raise MountError. Requests block until `serve` runs on this same thread.

        `python_command` starts a Python that can import this package. The helper appends its log to `log_path`.
        """
        self.mountpoint = MountPoint(mountpoint)
        store_directory = recorder.store.directory
        self._helper = HelperClient(
            self.mountpoint,
            python_command=python_command,
            lock_path=store_directory / MOUNT_LOCK_FILE,
            crash_marker_path=store_directory / CRASH_MARKER_FILE,
            log_path=log_path,
        )
        try:
            device_fd = fusermount.mount(mountpoint, allow_other=allow_other, store_name=store_directory.name)
        except BaseException:
            self._helper.close()
            raise
        self.device_number = get_mount_device(mountpoint) or 0
        self._device = FuseDevice(device_fd)
        self._negotiation = InitNegotiation(allow_other=allow_other)
        try:
            self._check_init_request(device_fd)
        except fusermount.MountError:
            os.close(device_fd)  # aborts the connection, so that unmounting sends no request
            fusermount.unmount(mountpoint, lazy=True)
            self._helper.close()
            raise
        self._context = _build_context(recorder, host, self._helper, device_fd, max_watches)
        self._synthetic_entries = SyntheticEntries(
            self._context.nodes, self._context.descriptors, self._context.invalidator
        )
        operations = OperationFamilies(self._context, self._synthetic_entries)
        self._detached_directories: list[Node] = []  # those that the current restore has moved into the store
        self._files = operations.files
        self._lock_guard = operations.lock_guard
        bridge = Pyfuse3Bridge(self._device, Pyfuse3Handlers(operations), self._negotiation)
        native_handlers = NativeHandlers(self._device, operations, self._context.closer, self._negotiation)
        replay_handlers = ReplayHandlers(self._context.nodes, self._synthetic_entries, native_handlers)
        routes = build_routes(bridge, native_handlers)
        self._dispatcher = Dispatcher(
            self._device,
            self._context,
            self._files,
            self._helper,
            routes=routes,
            helper_routes=build_helper_routes(routes, replay_handlers),
        )

    @property
    def last_request_time(self) -> float:
        """The time.monotonic() value at which the latest request was finished."""
        return self._dispatcher.last_request_time

    @property
    def unwatched_directory_count(self) -> int:
        return len(self._context.nodes.unwatched_directories)

    @property
    def refused_write_times(self) -> Mapping[bytes, float]:
        """When a write to each path last failed because the file was locked in the backing directory."""
        return self._lock_guard.refusal_times

    async def serve(self) -> None:
        """Serve requests, process inotify events and keep the helper running, until the file system is unmounted."""
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._context.coherence.monitor_events)
            nursery.start_soon(self._helper.supervise_helper)
            await self._dispatcher.serve_requests()
            nursery.cancel_scope.cancel()

    async def wait_until_initialized(self) -> None:
        """Wait until `serve` has answered the kernel's INIT request, and the events of start-up are processed."""
        await self._negotiation.completed.wait()
        # The root has mode 0 until its first GETATTR. An invalidation would discard that reply, which gives EACCES.
        await self._context.coherence.synchronize_caches()

    def close(self) -> None:
        """Stop the helper, after `serve` has returned or been cancelled. This does not unmount."""
        self._helper.close()

    def close_write_descriptors(self) -> None:
        """Close the backing files that are open for writing, and consume the inotify events that this causes."""
        self._context.descriptors.close_write_descriptors()
        self._context.coherence.process_events()

    async def synchronize(self) -> None:
        """Wait until dirty mmap pages are written back, and all out-of-band changes are visible on the mount."""
        # Without a cached page, none can be dirty. So the first boundary need not wait for the helper to start.
        if self._files.pending_writeback_ids or (
            self._files.may_have_cached_pages
            and not await self._helper.try_idle_flush(self._device.poll_without_requests)
        ):
            deadline = trio.current_time() + _FLUSH_TIMEOUT_SECONDS
            for _ in range(_MAX_FLUSH_COUNT):
                if await self._flush_dirty_pages(deadline) < _LARGE_FLUSH_THRESHOLD:
                    break
            self._files.pending_writeback_ids.clear()  # a write that outlasted the timeout must not delay later calls
        await self._context.coherence.synchronize_caches()

    @contextlib.asynccontextmanager
    async def pause_mutations(self) -> AsyncIterator[None]:
        """Synchronize, then defer all mutations until the block exits. Reads continue."""
        await self.synchronize()
        with self._context.gate.pause_mutations():
            try:
                yield
            finally:
                self._context.hard_links.mark_expired()

    def narrow_pause(self, must_wait: Callable[[bytes | None], bool]) -> None:
        """For the rest of `pause_mutations`, defer only mutations of the paths for which `must_wait` is true."""
        self._context.gate.narrow_pause(must_wait)

    def prepare_restore(self, paths: Iterable[bytes]) -> ReplacedNodes:
        """Keep the files at `paths` usable through open descriptors, before a restore replaces or deletes them."""
        return self._context.unlinked_inodes.prepare_restore(paths)

    def finish_restore(self, replaced_nodes: ReplacedNodes, revoked_inodes: Iterable[int]) -> None:
        """Call this with the result of `prepare_restore` before mutations resume, even if the restore has failed.

        Writes to the replaced files then fail with ESTALE, and so do reads of those in `revoked_inodes`.
        """
        context = self._context
        context.coherence.process_events()
        self._detached_directories = context.unlinked_inodes.finish_restore(replaced_nodes)
        for directory in self._detached_directories:  # each stays until its deletion has been replayed
            context.coherence.discard_subtree(directory, include_root=False)
        for node_id in context.unlinked_inodes.revoke_nodes(revoked_inodes):
            context.invalidator.invalidate_inode(node_id)

    def refuse_journal_writes(self, journal_paths: Set[bytes]) -> None:
        """Fail the mutations of `journal_paths` with EBUSY until `wait_for_transactions` of `notify_restore` returns.

        SQLite checks that its database has not been replaced, and then opens the journal. If that request was deferred,
        the journal would get pages of the old database, and the next connection would apply them to the restored one.
        """
        self._context.gate.refused_paths.update(journal_paths)

    async def notify_restore(
        self,
        deleted_paths: Mapping[bytes, bool],
        created_paths: Mapping[bytes, bool],
        replaced_nodes: ReplacedNodes,
        wait_for_transactions: Callable[[], Awaitable[None]],
    ) -> None:
        """Make a restore visible on the mount, and generate its inotify events. A value means "is directory"."""
        try:
            self._context.coherence.revalidate_paths([*deleted_paths, *created_paths])
            await self._context.coherence.synchronize_caches()
            await wait_for_transactions()
        finally:
            self._context.gate.refused_paths = set()
        await replay_restore(self._helper, self._synthetic_entries, deleted_paths, created_paths, replaced_nodes)
        while self._detached_directories:
            self._context.coherence.discard_subtree(self._detached_directories.pop(), include_root=True)

    def _check_init_request(self, device_fd: int) -> None:
        """Raise MountError if the kernel lacks a required feature. INIT, the first request, stays queued."""
        poller = select.poll()
        poller.register(device_fd, select.POLLIN)
        poller.poll(_INIT_TIMEOUT_MS)
        request = self._device.read_request()
        if request is None:
            raise fusermount.MountError("the kernel sent no FUSE INIT request", "run `turnback doctor`")
        self._negotiation.require_features(request)
        self._device.requeue_request(request)

    async def _flush_dirty_pages(self, deadline: float) -> int:
        """Flush once, and return the number of write-back requests that it caused.

        syncfs does not wait for the daemon, and the kernel queues only a limited number of writes at a time. So this
        repeats a barrier until no further write arrives.
        """
        files = self._files
        initial_count = files.writeback_count
        commands = [encode_command(Command.FLUSH), encode_command(Command.BARRIER)]
        while trio.current_time() < deadline:
            previous_count = files.writeback_count
            if not await self._helper.send_commands(commands):
                break
            if files.pending_writeback_ids:
                await trio.sleep(_WRITEBACK_POLL_SECONDS)
            elif files.writeback_count == previous_count:
                break
            commands = [encode_command(Command.BARRIER)]
        return files.writeback_count - initial_count


def _build_context(
    recorder: Recorder, host: MountHost, helper: HelperClient, device_fd: int, max_watches: int | None
) -> MountContext:
    nodes = NodeTable(os.fstat(recorder.tree.root_fd))
    closer = DeferredCloser()
    descriptors = DescriptorCache(recorder.tree, nodes, closer)
    invalidator = Invalidator(device_fd)
    if max_watches is None:
        max_watches = get_default_max_watches()
    return MountContext(
        recorder=recorder,
        host=host,
        gate=MutationGate(host, nodes),
        nodes=nodes,
        descriptors=descriptors,
        closer=closer,
        unlinked_inodes=UnlinkedInodes(nodes, descriptors, recorder.store.directory),
        hard_links=HardLinkIndex(recorder.tree),
        coherence=CacheCoherence(nodes, descriptors, invalidator, max_watches),
        invalidator=invalidator,
        scan_detector=ScanDetector(nodes, helper.worker_connection),
    )
