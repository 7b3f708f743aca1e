"""Receive and answer suspended calls. See seccomp_unotify(2).

A call that has been received can be answered only by its id. So the kernel writes each call into a slot of memory that
the daemon shares with the shim, and whoever succeeds a dead daemon finds the unanswered calls there.
"""

import errno
import fcntl
import mmap
import os
import struct

from turnback.store.linux.files import get_allocated_bytes, suppress_errnos

_NOTIFICATION = struct.Struct("=QI4xiI8x6Q")  # struct seccomp_notif: id, pid, nr, arch, args
_RESPONSE = struct.Struct("=QqiI")  # struct seccomp_notif_resp: id, val, error, flags
_ID = struct.Struct("=Q")
_EMPTY_SLOT = bytes(_NOTIFICATION.size)
_SLOT_COUNT = 16384  # each thread needs at most one
# fcntl.ioctl passes the kernel a copy of any buffer of up to 1024 bytes, so the view of a slot extends past its end.
_VIEW_BYTES = 1025
STATE_BYTES = _SLOT_COUNT * _NOTIFICATION.size + _VIEW_BYTES

_SECCOMP_IOCTL_NOTIF_RECV = 0xC0502100
_SECCOMP_IOCTL_NOTIF_SEND = 0xC0182101
_SECCOMP_IOCTL_NOTIF_ID_VALID = 0x80082102  # the number that every kernel accepts
_SECCOMP_IOCTL_NOTIF_SET_FLAGS = 0x40082104
_SECCOMP_USER_NOTIF_FLAG_CONTINUE = 1
_SECCOMP_USER_NOTIF_FD_SYNC_WAKE_UP = 1


class SuspendedCall:
    """A system call that waits for `Listener.answer_call`. `thread_id` is 0 if it is in a foreign pid namespace."""

    __slots__ = ("architecture", "arguments", "id", "number", "slot", "thread_id")

    def __init__(self, slot: memoryview) -> None:
        self.slot = slot
        fields: tuple[int, ...] = _NOTIFICATION.unpack_from(slot)
        self.id, self.thread_id, self.number, self.architecture = fields[:4]
        self.arguments = fields[4:]


class Listener:
    """`state_fd` is a memfd of STATE_BYTES. The caller keeps both descriptors. One process at a time may use them."""

    def __init__(self, fd: int, state_fd: int) -> None:
        self.fd = fd
        self._state = memoryview(mmap.mmap(state_fd, STATE_BYTES, trackfd=False))
        self._free_slots: list[memoryview] = []
        self._slot_count = 0
        self._used_bytes = get_allocated_bytes(os.fstat(state_fd))  # slots are used in order, and the rest is a hole

    def enable_same_cpu_wakeups(self) -> None:
        """From Linux 6.6, have a caller and a listener that waits in poll(2) wake each other on their own CPU."""
        with suppress_errnos(errno.EINVAL):
            fcntl.ioctl(self.fd, _SECCOMP_IOCTL_NOTIF_SET_FLAGS, _SECCOMP_USER_NOTIF_FD_SYNC_WAKE_UP)

    def recover_calls(self) -> list[SuspendedCall]:
        """Return the calls that an earlier process has received and not answered. Call this first."""
        calls = []
        while self._slot_count < min(self._used_bytes // _NOTIFICATION.size, _SLOT_COUNT):
            calls.append(SuspendedCall(self._allocate_slot()))
        waiting_calls = []
        for call in calls:
            if self.is_waiting(call):
                waiting_calls.append(call)
            else:
                self._free_slots.append(call.slot)
        return waiting_calls

    def receive_call(self) -> SuspendedCall | None:
        """Return the next call, or None if it was interrupted or no slot is free. `fd` must be readable."""
        if not self._free_slots and self._slot_count == _SLOT_COUNT:
            return None
        slot = self._free_slots.pop() if self._free_slots else self._allocate_slot()
        slot[: _NOTIFICATION.size] = _EMPTY_SLOT
        try:
            fcntl.ioctl(self.fd, _SECCOMP_IOCTL_NOTIF_RECV, slot)
        except FileNotFoundError:
            self._free_slots.append(slot)
            return None
        return SuspendedCall(slot)

    def answer_call(self, call: SuspendedCall, error_number: int = 0) -> bool:
        """Let `call` continue, or fail it with `error_number`. Return False if it was interrupted or killed."""
        response = _RESPONSE.pack(call.id, 0, -error_number, 0 if error_number else _SECCOMP_USER_NOTIF_FLAG_CONTINUE)
        self._free_slots.append(call.slot)
        try:
            fcntl.ioctl(self.fd, _SECCOMP_IOCTL_NOTIF_SEND, response)
        except FileNotFoundError:
            return False
        return True

    def is_waiting(self, call: SuspendedCall) -> bool:
        """Return whether `call` still waits for its answer."""
        with suppress_errnos(errno.ENOENT):
            fcntl.ioctl(self.fd, _SECCOMP_IOCTL_NOTIF_ID_VALID, _ID.pack(call.id))
            return True
        return False

    def _allocate_slot(self) -> memoryview:
        offset = self._slot_count * _NOTIFICATION.size
        self._slot_count += 1
        return self._state[offset : offset + _VIEW_BYTES]
