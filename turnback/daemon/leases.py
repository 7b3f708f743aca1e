"""Leases decide how long a mount lasts. The daemon unmounts when the last one has ended and the mount is idle.
A daemon without a mount exits when, besides, its last filtered process has.

`turnback mount` takes a permanent lease. Any other lease ends when it is released or its process exits.
"""

import errno
import math
from collections.abc import Callable
from typing import NamedTuple

import trio

from turnback.daemon.lifetime import ListenerLifetime, MountLifetime
from turnback.processes import procfs
from turnback.protocol import replies, requests
from turnback.protocol.framing import SESSION_LEASE_PREFIX
from turnback.store.linux import syscalls
from turnback.store.linux.files import closing_fd

# A harness that clears or switches its conversation ends one session just before it begins the next.
_SESSION_GRACE_SECONDS = 1
# The kernel does not report that a mount has stopped being busy, so the daemon polls, with exponential backoff.
_MIN_RETRY_SECONDS = 0.05
_MAX_RETRY_SECONDS = 3
# ESRCH: the process has exited. EINVAL, ENOENT: the id is that of a thread.
_NO_PROCESS_ERRNOS = frozenset({errno.ESRCH, errno.EINVAL, errno.ENOENT})


class _Lease(NamedTuple):
    pid: int
    deadline: float = math.inf


class MountLeases:
    """The leases of one mount. A session that names its process has one until it ends."""

    def __init__(self, lifetime: MountLifetime | ListenerLifetime, count_active_turns: Callable[[], int]) -> None:
        self._lifetime = lifetime
        self._count_active_turns = count_active_turns
        self._is_permanent = False
        self._leases: dict[str, _Lease] = {}
        self._changed = trio.Event()
        self._is_unmounted = False
        self._unmount_lock = trio.Lock()

    def add_lease(self, name: str | None, pid: int | None) -> None:
        """Add or renew the lease `name` of the process `pid`. Without both, make the mount permanent."""
        if name is None or pid is None:
            self._is_permanent = True
        elif self._leases.get(name) != (lease := _Lease(pid)):
            self._leases[name] = lease
            self._changed.set()

    async def handle_acquire(self, request: requests.AcquireLeaseRequest) -> replies.AcquireLeaseReply:
        """Add the lease, unless the daemon is exiting."""
        await self.wait_for_unmount_attempt()
        was_permanent = self._is_permanent
        self.add_lease(request.lease, request.pid)
        return {"was_permanent": was_permanent}

    async def handle_release(self, request: requests.ReleaseLeaseRequest) -> replies.ReleaseLeaseReply:
        """End the lease and those of its process's sessions, and unmount if possible, perhaps before replying."""
        async with self._unmount_lock:
            if released := self._leases.pop(request.lease, None):
                self._leases = {
                    name: lease
                    for name, lease in self._leases.items()
                    if lease.pid != released.pid or not name.startswith(SESSION_LEASE_PREFIX)
                }
            is_leased = self._is_permanent or any(
                lease.deadline == math.inf and procfs.is_process_alive(lease.pid) for lease in self._leases.values()
            )
            if not is_leased and self._may_unmount():
                self._is_unmounted = await self._lifetime.try_stop(is_caller_waiting=True)
            self._changed.set()
            return {"unmounted": self._is_unmounted, "leased": is_leased}

    async def update_session_lease(self, request: requests.BoundaryRequest) -> None:
        """Call this before a boundary is applied, so that no turn begins on a mount that is being removed."""
        await self.wait_for_unmount_attempt()
        if request.mirrored:  # the session belongs to a nested workspace
            return
        name = SESSION_LEASE_PREFIX + request.session
        if isinstance(request, requests.SessionIdentityRequest) and request.pid is not None:
            self.add_lease(name, request.pid)
        elif isinstance(request, requests.SessionEndRequest) and (lease := self._leases.get(name)):
            self._leases[name] = _Lease(lease.pid, trio.current_time() + _SESSION_GRACE_SECONDS)
            self._changed.set()

    async def wait_for_unmount_attempt(self) -> None:
        """If the attempt succeeds, do not return: the connection closes, and the client mounts again."""
        if self._unmount_lock.locked():
            async with self._unmount_lock:
                pass
        if self._is_unmounted:
            await trio.sleep_forever()

    async def unmount_after_last_lease(self) -> None:
        """Return once the mount has been removed."""
        retry_seconds = _MIN_RETRY_SECONDS
        while not self._is_unmounted:
            if self._is_permanent:
                await trio.sleep_forever()
            self._changed = trio.Event()
            if self._leases:  # all must end, so it is enough to wait for one
                await self._wait_for_lease_change(*next(iter(self._leases.items())))
                retry_seconds = _MIN_RETRY_SECONDS
            elif not await self._try_unmount():
                with trio.move_on_after(retry_seconds):
                    await self._changed.wait()
                retry_seconds = min(retry_seconds * 2, _MAX_RETRY_SECONDS)

    async def _wait_for_lease_change(self, name: str, lease: _Lease) -> None:
        """Return when `lease` has expired, its process has exited, or any lease has changed."""

        async def remove_when_ended() -> None:
            with trio.move_on_at(lease.deadline):
                await _wait_for_process_exit(lease.pid)
            if self._leases.get(name) == lease:
                del self._leases[name]
            self._changed.set()

        async with trio.open_nursery() as nursery:
            nursery.start_soon(remove_when_ended)
            await self._changed.wait()
            nursery.cancel_scope.cancel()

    def _may_unmount(self) -> bool:
        return not (self._is_unmounted or self._count_active_turns())

    async def _try_unmount(self) -> bool:
        async with self._unmount_lock:
            if not (self._is_permanent or self._leases) and self._may_unmount():
                self._is_unmounted = await self._lifetime.try_stop(is_caller_waiting=False)
            return self._is_unmounted


async def _wait_for_process_exit(pid: int) -> None:
    try:
        pidfd = syscalls.pidfd_open(pid)
    except OSError as error:
        if error.errno not in _NO_PROCESS_ERRNOS:
            raise
        return
    with closing_fd(pidfd):
        await trio.lowlevel.wait_readable(pidfd)
