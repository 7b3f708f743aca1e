"""Assign a mutation to a step, given the thread id in its FUSE request or the inode of a written-back page."""

import time
from collections.abc import Sequence

import trio

from turnback.daemon.mapping_writers import MappingWriters, Writers
from turnback.daemon.owners import Owners, find_owners, merge_owners
from turnback.daemon.sessions import SessionRegistry
from turnback.processes.process_cache import ProcessCache, ProcessInfo
from turnback.processes.process_loader import ProcessLoader
from turnback.store.records import StepRecord

# The process being read may hold its mmap lock while it waits for the daemon's reply.
_PROC_READ_TIMEOUT_SECONDS = 2
_BLOCKING_READ_TIMEOUT_SECONDS = 0.002  # no other request is served meanwhile
# An exec takes longer than this, so none can lie between two requests that are closer together.
_MIN_EXEC_SECONDS = 100e-6


class Attribution:
    """Caches `find_owners`. A `get_step_*` method returns None if the matching `load_*` method must run first."""

    def __init__(self, registry: SessionRegistry, mountpoint: str) -> None:
        self._registry = registry
        self._process_cache = ProcessCache(registry.marker_names)
        self._process_loader = ProcessLoader(_BLOCKING_READ_TIMEOUT_SECONDS)
        self._steps_by_thread: dict[int, StepRecord] = {}
        # For the threads that an exec could give to another session or command: the time of their latest mutation.
        self._mutation_times: dict[int, float] = {}
        # For the other threads: what `get_step_for_thread` and `get_program` return, as long as that step is open.
        self.stable_callers: dict[int, tuple[StepRecord, str]] = {}
        self._mapping_writers = MappingWriters(mountpoint, self.find_process, self._have_same_owner)

    def invalidate_steps(self) -> None:
        """Call this after any change to the sessions."""
        self._steps_by_thread.clear()
        self._mutation_times.clear()
        self.stable_callers.clear()
        self._mapping_writers.clear_evidence()
        if self._process_cache.marker_names != self._registry.marker_names:
            self.invalidate_processes()

    def invalidate_processes(self) -> None:
        """Discard all that was read from /proc. A worker thread that is still reading fills the old cache."""
        self._process_cache = ProcessCache(self._registry.marker_names)
        self._steps_by_thread.clear()
        self._mutation_times.clear()
        self.stable_callers.clear()

    async def find_process(self, thread_id: int) -> ProcessInfo | None:
        """Return the process of `thread_id`, or None if it has exited or cannot be read within the timeout."""
        cache = self._process_cache
        if thread_id in cache.processes_by_thread:
            return cache.processes_by_thread[thread_id]
        with trio.move_on_after(_PROC_READ_TIMEOUT_SECONDS):
            return await trio.to_thread.run_sync(cache.load_process, thread_id, abandon_on_cancel=True)
        return None

    def get_step_for_thread(self, thread_id: int) -> StepRecord | None:
        """Return the open step for a mutation by `thread_id`."""
        step = self._steps_by_thread.get(thread_id)
        if step is not None and not step.end_seq and thread_id not in self._mutation_times:
            return step
        if self._may_have_executed(thread_id) and self._process_cache.discard_if_replaced(thread_id):
            self._steps_by_thread.pop(thread_id, None)
            return None
        if step is None or step.end_seq:
            processes = self._process_cache.processes_by_thread
            if thread_id not in processes:
                return None
            process = processes[thread_id]
            owners = find_owners(self._registry, process)
            step = self._steps_by_thread[thread_id] = self._get_open_step(owners, process)
            if not self._has_other_open_turn(owners) and not (process and process.is_shell):
                self._mutation_times.pop(thread_id, None)
                self.stable_callers[thread_id] = (step, self.get_program(thread_id))
        return step

    def get_step_for_threads(self, thread_ids: Sequence[int], *, may_be_outside: bool) -> StepRecord | None:
        """Return the open step for a mutation that any one of `thread_ids` may make. The first names its command."""
        cache = self._process_cache
        if any([cache.discard_if_replaced(tid) or tid not in cache.processes_by_thread for tid in thread_ids]):  # noqa: C419
            return None
        processes = [cache.processes_by_thread[thread_id] for thread_id in thread_ids]
        candidates = [find_owners(self._registry, process) for process in processes]
        return self._get_open_step(
            merge_owners([*candidates, Owners([])] if may_be_outside else candidates), processes[0]
        )

    def get_program(self, thread_id: int) -> str:
        """Return the name of the program of `thread_id`, which has just been given a step, or else an empty string."""
        process = self._process_cache.processes_by_thread.get(thread_id)
        return process.program if process else ""

    def _get_open_step(self, owners: Owners, process: ProcessInfo | None) -> StepRecord:
        return self._registry.get_open_step(owners.sessions, may_be_outside=owners.may_be_outside, process=process)

    def _may_have_executed(self, thread_id: int) -> bool:
        previous_time = self._mutation_times.get(thread_id, 0.0)
        self._mutation_times[thread_id] = time.monotonic()
        return self._mutation_times[thread_id] - previous_time > _MIN_EXEC_SECONDS

    def _has_other_open_turn(self, owners: Owners) -> bool:
        """Return whether a session other than `owners` and their hosts could own a process through its marker."""
        names = {name for session in owners.sessions for name in (session.name, session.host_name)}
        sessions = self._registry.active_sessions.values()
        return any(session.open_turn is not None and session.name not in names for session in sessions)

    def try_load_thread(self, thread_id: int) -> bool:
        """Like `load_thread`, but block briefly. Return False if that was not enough."""
        if not self._process_loader.try_load(self._process_cache, thread_id):
            return False
        self._mutation_times[thread_id] = time.monotonic()  # it has been waiting for its reply, so it has not executed
        return True

    async def load_thread(self, thread_id: int) -> None:
        """Cache the process of `thread_id`, even after a timeout or an invalidation, so that the retry succeeds."""
        process = await self.find_process(thread_id)
        self._process_cache.processes_by_thread[thread_id] = process

    def load_thread_now(self, thread_id: int) -> None:
        """Like `load_thread`, for a daemon with no mount, for whose reply no process waits with its mmap lock held."""
        self._process_cache.load_process(thread_id)

    def get_step_for_mapping(self, inode: int) -> StepRecord | None:
        """Return the open step for a writeback of `inode`'s mapped pages, whose request names no thread."""
        if not self._registry.active_sessions and not self._registry.inactive_sessions:
            return self._registry.get_open_step([])
        writers = self._mapping_writers.take_writers(inode)
        if writers is None:
            return None
        candidates = [find_owners(self._registry, writer) for writer in writers or [None]]
        is_unknown = any(
            not owners.sessions and (writer is None or not writer.has_environment)
            for writer, owners in zip(writers or [None], candidates, strict=True)
        )
        if is_unknown:  # it can have been any actor
            sessions = self._registry.active_sessions.values()
            candidates += [Owners([session]) for session in sessions if session.open_turn and not session.has_exited()]
        return self._get_open_step(merge_owners(candidates), next(iter(writers), None))

    async def load_mapping_writers(self, inode: int) -> None:
        """Find the processes that may have written the pages in one pending writeback request of `inode`."""
        await self._mapping_writers.load_writers(inode)

    def record_resize(self, inode: int, thread_id: int) -> None:
        """Note that `thread_id`, which has just been given a step, sets the size of `inode` through a descriptor."""
        self._mapping_writers.record_resize(inode, self._process_cache.processes_by_thread.get(thread_id))

    def _have_same_owner(self, writers: Writers) -> bool:
        return len({tuple(find_owners(self._registry, writer).sessions) for writer in writers}) <= 1
