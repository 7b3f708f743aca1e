"""The call loop: receive a suspended call, record it, and answer it."""

import collections
import contextlib
import errno
import logging
import os
import select
import time
from collections.abc import Callable, Sequence

import trio

from turnback.daemon.seccomp import changes, renames
from turnback.daemon.seccomp.arguments import CallArguments
from turnback.daemon.seccomp.errors import (
    CallerUnknown,
    CallerUnreadableError,
    MissingParentError,
    MutationsPaused,
    StateOutdated,
)
from turnback.daemon.seccomp.memory import CallerMemory
from turnback.daemon.seccomp.operation import CaptureContext
from turnback.daemon.seccomp.pending_calls import PendingCall
from turnback.daemon.seccomp.resolver import PathResolver
from turnback.daemon.seccomp.retry import RetryResolver
from turnback.daemon.seccomp.tracker import ChangeTracker
from turnback.processes import procfs
from turnback.seccomp.listener import Listener, SuspendedCall
from turnback.seccomp.syscall_table import CallKind, index_syscalls
from turnback.store.capture.errors import WouldBlock

logger = logging.getLogger(__name__)

type _Handler = Callable[[CaptureContext, CallArguments], PendingCall | None]

_MAX_SECONDS_BETWEEN_CHECKPOINTS = 4e-3  # under load, other trio tasks run at least this often
_POLL_TIMEOUT_MS = 1  # a wait in poll(2) is woken much faster than one in trio
_SPIN_SECONDS = 400e-6
_MAX_SPIN_MISSES = 4
_SPIN_RETRY_PERIOD = 32  # after _MAX_SPIN_MISSES, spinning resumes when the miss count wraps at this value
# The limits of `WorkspaceLocator.recent_parents`: the pause between two calls, and the total time.
_CACHE_IDLE_SECONDS = 0.005
_CACHE_LIFETIME_SECONDS = 0.5
_HANDLERS: dict[CallKind, _Handler] = {
    CallKind.OPEN: changes.record_open,
    CallKind.OPENAT2: changes.record_open,
    CallKind.CREATE: changes.record_creation,
    CallKind.BIND: changes.record_creation,
    CallKind.LINK: changes.record_link,
    CallKind.REMOVE: changes.record_removal,
    CallKind.RENAME: renames.record_rename,
    CallKind.SET_ATTRIBUTES: changes.record_attributes,
    CallKind.MAP: changes.record_mapping,
}


class _Connection:
    """The descriptors of one `turnback run`."""

    def __init__(self, fds: Sequence[int], shim_pid: int) -> None:
        listener_fd, state_fd, shim_fd = fds
        self.listener = Listener(listener_fd, state_fd)
        os.close(state_fd)
        self.memory = CallerMemory(shim_fd)
        self.shim_pid = shim_pid
        self.is_closed = False

    def close(self) -> None:
        self.is_closed = True
        os.close(self.listener.fd)
        self.memory.close()


class _StoreSyncRequired(WouldBlock):
    """The caller is about to make a change durable, whose pre-image may not be."""


class Dispatcher:
    def __init__(
        self, context: CaptureContext, resolver: PathResolver, retries: RetryResolver, tracker: ChangeTracker
    ) -> None:
        self._context = context
        self._resolver = resolver
        self._retries = retries
        self._tracker = tracker
        self._syscalls = index_syscalls()
        self._connections: dict[int, _Connection] = {}  # by listener
        self._poller = select.poll()  # only poll(2) is woken on the caller's CPU
        self._idle_poller = select.epoll()
        self._deferred_sender, self._deferred_receiver = trio.open_memory_channel[
            tuple[_Connection, SuspendedCall, WouldBlock]
        ](float("inf"))
        self._can_spin = len(os.sched_getaffinity(0)) > 1
        self._spin_miss_count = 0
        self._cache_expiry_time = 0.0
        self._recorded_count = 0
        self._synced_count = -1
        self.last_call_time = 0.0
        self.unrecorded_programs: collections.Counter[str] = collections.Counter()

    def add_listener(self, fds: Sequence[int], shim_pid: int) -> None:
        connection = _Connection(fds, shim_pid)
        if not self._can_spin:
            connection.listener.enable_same_cpu_wakeups()
        self._connections[connection.listener.fd] = connection
        self._context.open_files.writer_finder.shim_pids.append(shim_pid)
        self._poller.register(connection.listener.fd, select.POLLIN)
        self._idle_poller.register(connection.listener.fd, select.EPOLLIN)
        for call in connection.listener.recover_calls():
            self._deferred_sender.send_nowait((connection, call, StateOutdated()))

    def count_listeners(self) -> int:
        """Return the number of listeners that still have a process."""
        return len(self._connections) - sum(bool(events & select.POLLHUP) for _, events in self._poller.poll(0))

    def close(self) -> None:
        for connection in list(self._connections.values()):
            self._remove_connection(connection)
        self._idle_poller.close()

    async def serve_calls(self) -> None:
        """Run until cancelled."""
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._receive_calls)
            async for deferred_call in self._deferred_receiver:
                nursery.start_soon(self._retry_call, *deferred_call)

    async def _receive_calls(self) -> None:
        while True:
            await trio.lowlevel.wait_readable(self._idle_poller.fileno())
            start_time = time.monotonic()
            if start_time > min(self.last_call_time + _CACHE_IDLE_SECONDS, self._cache_expiry_time):
                self._cache_expiry_time = start_time + _CACHE_LIFETIME_SECONDS
                self._context.locator.recent_parents.clear()
            deadline = start_time + _MAX_SECONDS_BETWEEN_CHECKPOINTS
            events = self._poller.poll(0)
            while events and self._handle_events(events) and (now := time.monotonic()) < deadline:
                events = self._wait_for_events(now)
            self._finish_batch()

    def _wait_for_events(self, now: float) -> list[tuple[int, int]]:
        """A caller's next call usually follows at once. Spin while that keeps being so, which saves a wake-up."""
        poll = self._poller.poll
        if self._can_spin and self._spin_miss_count < _MAX_SPIN_MISSES:
            deadline = now + _SPIN_SECONDS
            while time.monotonic() < deadline:
                if events := poll(0):
                    self._spin_miss_count = 0
                    return events
        self._spin_miss_count = (self._spin_miss_count + 1) % _SPIN_RETRY_PERIOD
        return poll(_POLL_TIMEOUT_MS)

    def _finish_batch(self) -> None:
        self.last_call_time = time.monotonic()
        self._tracker.schedule_check()

    def _handle_events(self, events: list[tuple[int, int]]) -> bool:
        """Return False if another task has to run now."""
        can_continue = True
        for fd, event_mask in events:
            connection = self._connections[fd]
            if event_mask & select.POLLHUP:
                self._remove_connection(connection)
                can_continue = False
            elif event_mask & select.POLLIN and (call := connection.listener.receive_call()):
                if cause := self._handle_call(connection, call):
                    self._deferred_sender.send_nowait((connection, call, cause))
                    can_continue = False
            else:
                can_continue = False
        return can_continue

    def _remove_connection(self, connection: _Connection) -> None:
        del self._connections[connection.listener.fd]
        self._context.open_files.writer_finder.shim_pids.remove(connection.shim_pid)
        self._poller.unregister(connection.listener.fd)
        self._idle_poller.unregister(connection.listener.fd)
        connection.close()

    async def _retry_call(self, connection: _Connection, call: SuspendedCall, cause: WouldBlock | None) -> None:
        while cause is not None:
            error_number = 0
            try:
                if isinstance(cause, _StoreSyncRequired):
                    await self._sync_store()
                else:
                    await self._retries.resolve_cause(cause)
            except Exception as error:
                error_number = self._get_error_number(call, error)
            if connection.is_closed:
                return
            if error_number or isinstance(cause, _StoreSyncRequired) or not connection.listener.is_waiting(call):
                connection.listener.answer_call(call, error_number)
                return
            cause = self._handle_call(connection, call)
        self._finish_batch()

    def _handle_call(self, connection: _Connection, call: SuspendedCall) -> WouldBlock | None:
        """Answer `call`, or return the reason why it has to wait."""
        pending_calls = self._context.pending_calls
        error_number = 0
        pending_call = None
        try:
            previous_call = None
            if call.thread_id in pending_calls.by_thread:
                if not self._context.gate.is_recorder_shared:
                    raise MutationsPaused
                previous_call = pending_calls.finish_call(call.thread_id)
            try:
                pending_call = self._record_call(connection, call, previous_call)
            except (CallerUnknown, StateOutdated) as cause:
                if isinstance(cause, CallerUnknown):
                    self._tracker.check_changes()  # a new command may be about to end the steps of earlier ones
                    self._retries.load_threads(cause)
                pending_call = self._record_call(connection, call, None)
        except WouldBlock as cause:
            return cause.with_traceback(None)
        except CallerUnreadableError as error:
            self._report_unrecorded_call(call, error)
        except Exception as error:  # an error fails its call, and never ends the loop
            error_number = self._get_error_number(call, error)
        if pending_call is not None:
            pending_calls.by_thread[call.thread_id] = pending_call
            self._recorded_count += 1
        if not connection.listener.answer_call(call, error_number):
            pending_calls.finish_call(call.thread_id)
        return None

    def _record_call(
        self, connection: _Connection, call: SuspendedCall, previous_call: PendingCall | None
    ) -> PendingCall | None:
        syscall = self._syscalls[call.architecture, call.number]
        if previous_call is not None and syscall.sets_descriptor_attributes(call.arguments):
            fd = call.arguments[0]
            if pending_call := changes.record_attributes_after_open(self._context, call.thread_id, fd, previous_call):
                return pending_call
        if not call.thread_id:
            raise CallerUnreadableError("the process is outside the daemon's pid namespace")
        self._context.pending_calls.finish_directory_rename()
        arguments = CallArguments(call, syscall, connection.memory, self._resolver)
        if handler := _HANDLERS.get(syscall.kind):
            return handler(self._context, arguments)
        if syscall.kind is CallKind.SET_DUMPABLE:
            connection.memory.retain_memory(call.thread_id)
        elif self._synced_count != self._count_records():
            with contextlib.suppress(CallerUnreadableError):
                if (entry := arguments.resolve_path(b"")) is not None and entry.is_inside:
                    raise _StoreSyncRequired
        return None

    def _count_records(self) -> int:
        return self._recorded_count + self._context.open_files.save_count

    async def _sync_store(self) -> None:
        recorded_count = self._count_records()
        self._tracker.check_changes()
        await trio.to_thread.run_sync(self._context.recorder.store.sync)
        self._synced_count = recorded_count

    def _report_unrecorded_call(self, call: SuspendedCall, error: CallerUnreadableError) -> None:
        """Failing the call instead would stop such a process from writing anywhere."""
        program = os.fsdecode(procfs.read_proc_file(call.thread_id, "comm").rstrip(b"\n"))
        if not program and call.thread_id:  # it has been killed
            return
        if not self.unrecorded_programs[program]:
            logger.warning("calls of %r, thread %d, are not recorded: %s", program, call.thread_id, error)
        self.unrecorded_programs[program] += 1

    def _get_error_number(self, call: SuspendedCall, error: Exception) -> int:
        if isinstance(error, MissingParentError):
            return error.error_number
        error_number = error.errno if isinstance(error, OSError) and error.errno else errno.EIO
        if error_number == errno.EIO:
            exception_info = None if isinstance(error, OSError) else error
            logger.error("call %d of thread %d failed: %s", call.number, call.thread_id, error, exc_info=exception_info)
        return error_number
