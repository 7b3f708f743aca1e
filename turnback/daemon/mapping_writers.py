"""Find the processes that may have written the mapped pages of a file. A writeback request names none.

The request stays unanswered while /proc is read, and only evidence about that file counts:

1. A process has the file mapped for writing.
2. From Linux 6.16, a process that unmaps the file waits for the reply. It has the file open, or else it keeps waiting
   and has no other file with a pending writeback.
3. Before 6.16 it does not wait, and may have exited. It may still have the file open, or has set the file's size
   through a descriptor since the latest boundary, as programs do before they map a file.
"""

import collections
import dataclasses
import os
import re
import time
from collections.abc import Awaitable, Callable, Iterable

import trio

from turnback.overlayfs.mount_table import get_mount_device
from turnback.processes import mappings, procfs
from turnback.processes.mappings import PageWait
from turnback.processes.process_cache import ProcessInfo

# None is a process that cannot be read. An empty list means that there is no evidence.
type Writers = list[ProcessInfo | None]

_DOES_UNMAP_WAIT = tuple(map(int, re.findall(r"\d+", os.uname().release)[:2])) >= (6, 16)
# A process may hold its mmap lock while it waits for the daemon's reply.
_SCAN_TIMEOUT_SECONDS = 2
_WAITER_READ_TIMEOUT_SECONDS = 0.25
# The writer may not have begun to wait yet, and a process that waits for another file stops waiting.
_RESCAN_DELAYS_SECONDS = (0.002, 0.02, 0.2)
_MAPPER_CACHE_SECONDS = 1.0
# The kernel sends a large writeback in parts. Requests that closely follow such a batch continue it.
_LARGE_WRITEBACK_THRESHOLD = 64  # requests
_MAX_CONTINUATION_GAP_SECONDS = 0.02


@dataclasses.dataclass
class _Batch:
    """The writeback requests that share one scan of /proc."""

    request_counts: collections.Counter[int] = dataclasses.field(default_factory=collections.Counter)  # by inode
    is_done: bool = False


@dataclasses.dataclass
class _Scan:
    """The evidence at one moment."""

    waits: list[PageWait] = dataclasses.field(default_factory=list)
    inodes_by_pid: dict[int, set[int]] = dataclasses.field(default_factory=dict)  # mapped, or open in a waiting process

    def get_pids(self, inode: int) -> set[int]:
        return {pid for pid, inodes in self.inodes_by_pid.items() if inode in inodes}


class MappingWriters:
    """Each `load_writers` call permits one `take_writers` call, so that a later writeback gets new evidence."""

    def __init__(
        self,
        mountpoint: str,
        find_process: Callable[[int], Awaitable[ProcessInfo | None]],
        have_same_owner: Callable[[Writers], bool],
    ) -> None:
        self._mountpoint = mountpoint
        self._find_process = find_process
        self._have_same_owner = have_same_owner
        self._device = 0
        self._scan_lock = trio.Lock()
        self._current_batch = _Batch()
        self._next_batch = _Batch()
        self._results: dict[int, list[Writers]] = {}  # by inode: one per request that has yet to be retried
        self._large_writebacks: dict[int, Writers] = {}  # by inode; of the latest batch
        self._last_take_time = 0.0
        self._resizers: dict[int, ProcessInfo | None] = {}  # by inode
        self._full_scan = _Scan()
        self._full_scan_time = 0.0

    def record_resize(self, inode: int, process: ProcessInfo | None) -> None:
        """Note that `process` has set the size of `inode` through a descriptor."""
        if not _DOES_UNMAP_WAIT:
            self._resizers[inode] = process

    def clear_evidence(self) -> None:
        """Call this at each boundary."""
        self._large_writebacks.clear()
        self._full_scan_time = 0.0
        self._resizers.clear()

    def take_writers(self, inode: int) -> Writers | None:
        """Return the candidates for one writeback request, or None if `load_writers` must run first."""
        previous_time = self._last_take_time
        self._last_take_time = time.monotonic()
        if results := self._results.get(inode):
            if len(results) == 1:
                del self._results[inode]
            return results.pop()
        if self._last_take_time - previous_time > _MAX_CONTINUATION_GAP_SECONDS:
            self._large_writebacks.clear()
        return self._large_writebacks.get(inode)

    async def load_writers(self, inode: int) -> None:
        """Collect the evidence for one pending writeback request of `inode`."""
        batch = self._current_batch if inode in self._current_batch.request_counts else self._next_batch
        batch.request_counts[inode] += 1
        async with self._scan_lock:
            if batch.is_done:
                return
            self._large_writebacks.clear()
            self._current_batch = batch
            self._next_batch = _Batch()
            try:
                writers_by_inode = await self._find_writers(set(batch.request_counts))
            finally:
                batch.is_done = True
                self._current_batch = _Batch()
            for batch_inode, request_count in batch.request_counts.items():
                self._results.setdefault(batch_inode, []).extend([writers_by_inode[batch_inode]] * request_count)
                if request_count >= _LARGE_WRITEBACK_THRESHOLD:
                    self._large_writebacks[batch_inode] = writers_by_inode[batch_inode]

    async def _find_writers(self, inodes: set[int]) -> dict[int, Writers]:
        scan = await self._rescan_known_mappers(inodes) or await self._scan_all_processes()
        if not _DOES_UNMAP_WAIT:
            return await self._find_writers_without_waits(inodes, scan)
        for delay_seconds in _RESCAN_DELAYS_SECONDS:
            if all(map(scan.get_pids, inodes)) or self._find_unexplained_waits(scan):
                break
            await trio.sleep(delay_seconds)
            scan = await self._scan_all_processes()
        return {inode: await self._find_waiting_writers(inode, scan) for inode in inodes}

    async def _find_waiting_writers(self, inode: int, scan: _Scan) -> Writers:
        """Apply rules 1 and 2."""
        writers = await self._load_processes(scan.get_pids(inode))
        if writers and len(self._get_pending_inodes()) > 1:
            return writers  # the other waits are for the other files
        waits = self._find_unexplained_waits(scan)
        for delay_seconds in _RESCAN_DELAYS_SECONDS:
            if not waits:
                break
            await trio.sleep(delay_seconds)
            waits = [wait for wait in waits if mappings.get_page_wait(wait.pid, wait.thread_id) == wait]
            if self._have_same_owner(writers + await self._load_processes({wait.pid for wait in waits})) and (
                writers or all(procfs.has_cwd_in(wait.pid, self._mountpoint) for wait in waits)
            ):
                break
        return writers + await self._load_processes({wait.pid for wait in waits})

    async def _find_writers_without_waits(self, inodes: set[int], scan: _Scan) -> dict[int, Writers]:
        """Apply rules 1 and 3."""
        open_files = _Scan()
        if not all(map(scan.get_pids, inodes)):
            open_files.inodes_by_pid = await trio.to_thread.run_sync(self._read_mappable_inodes, procfs.list_pids())
        return {
            inode: await self._load_processes(scan.get_pids(inode) or open_files.get_pids(inode))
            + ([self._resizers[inode]] if inode in self._resizers else [])
            for inode in inodes
        }

    def _get_pending_inodes(self) -> set[int]:
        return {*self._current_batch.request_counts, *self._next_batch.request_counts, *self._results}

    def _find_unexplained_waits(self, scan: _Scan) -> list[PageWait]:
        """Omit the processes that have a file with a pending writeback, and the daemon's own, which flush the mount."""
        pending_inodes = self._get_pending_inodes()
        waits = []
        for wait in scan.waits:
            thread_ids = procfs.get_thread_ids(wait.pid)
            is_foreign = thread_ids is not None and os.getpid() not in thread_ids
            if is_foreign and pending_inodes.isdisjoint(scan.inodes_by_pid.get(wait.pid, ())):
                waits.append(wait)
        return waits

    async def _load_processes(self, pids: Iterable[int]) -> Writers:
        return [await self._find_process(pid) for pid in pids]

    async def _rescan_known_mappers(self, inodes: set[int]) -> _Scan | None:
        """Avoid a full scan per msync: return a scan of the recent mappers, if one of them waits for each inode."""
        if time.monotonic() - self._full_scan_time > _MAPPER_CACHE_SECONDS:
            return None
        scan = await self._scan_processes({pid for inode in inodes for pid in self._full_scan.get_pids(inode)})
        waiting_pids = {wait.pid for wait in scan.waits}
        return scan if all(scan.get_pids(inode) & waiting_pids for inode in inodes) else None

    async def _scan_all_processes(self) -> _Scan:
        self._full_scan = await self._scan_processes(procfs.list_pids())
        self._full_scan_time = time.monotonic()
        return self._full_scan

    async def _scan_processes(self, pids: Iterable[int]) -> _Scan:
        scan = _Scan()
        with trio.move_on_after(_SCAN_TIMEOUT_SECONDS):
            scan = await trio.to_thread.run_sync(self._read_evidence, set(pids), abandon_on_cancel=True)
        for pid in {wait.pid for wait in scan.waits}:
            with trio.move_on_after(_WAITER_READ_TIMEOUT_SECONDS):
                scan.inodes_by_pid[pid] |= await trio.to_thread.run_sync(
                    mappings.read_mapped_inodes, pid, self._device, abandon_on_cancel=True
                )
        return scan

    def _read_evidence(self, pids: set[int]) -> _Scan:
        """Read all but the mappings of waiting processes, which are the likeliest to hold their mmap locks."""
        self._device = self._device or get_mount_device(self._mountpoint) or 0
        waits = mappings.find_page_waits(pids)
        waiting_pids = {wait.pid for wait in waits}
        mapped_inodes = {pid: mappings.read_mapped_inodes(pid, self._device) for pid in pids - waiting_pids}
        return _Scan(waits, mapped_inodes | self._read_mappable_inodes(waiting_pids))

    def _read_mappable_inodes(self, pids: Iterable[int]) -> dict[int, set[int]]:
        # The daemon's descriptors have the same paths, but are of the backing files.
        return {
            pid: set() if pid == os.getpid() else mappings.read_mappable_inodes(pid, self._mountpoint) for pid in pids
        }
