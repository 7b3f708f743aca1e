"""The work of the shim: an unfiltered ancestor of all filtered processes, which outlives them and the daemon.

Without an open listener every suspended call would fail with ENOSYS. And under Yama's ptrace_scope 1, only an ancestor
may open a process's memory. Access is checked only by that open, so the daemon can read through the descriptor.
"""

import contextlib
import errno
import itertools
import os
import select
import socket
import struct

from turnback.seccomp.listener import STATE_BYTES, Listener
from turnback.store.linux.files import closing_fd
from turnback.store.linux.syscalls import memfd_create

_MESSAGE = struct.Struct("=qii")  # a request's serial number, the thread id, and in a reply the errno

_serial_numbers = itertools.count()


class ListenerHolder:
    """Owns `listener_fd`."""

    def __init__(self, listener_fd: int) -> None:
        self._listener_fd = listener_fd
        self._state_fd = memfd_create(b"turnback-calls")
        os.ftruncate(self._state_fd, STATE_BYTES)
        self._socket: socket.socket | None = None

    def close(self) -> None:
        """Close all descriptors. No other method may be running."""
        if self._socket is not None:
            self._socket.close()
        os.close(self._state_fd)
        os.close(self._listener_fd)

    def open_connection(self) -> list[int]:
        """Return new descriptors for `SeccompCapture.add_listener`. The caller sends them and then closes them."""
        if self._socket is not None:
            self._socket.close()
        self._socket, daemon_socket = socket.socketpair(type=socket.SOCK_SEQPACKET)
        return [os.dup(self._listener_fd), os.dup(self._state_fd), daemon_socket.detach()]

    def serve_daemon(self) -> bool:
        """Serve the latest connection until it closes. Return whether any filtered process is left."""
        assert self._socket is not None
        poller = select.poll()
        poller.register(self._socket, select.POLLIN)
        poller.register(self._listener_fd, select.POLLHUP)
        with contextlib.suppress(ConnectionError):
            while not dict(poller.poll()).get(self._listener_fd, 0) & select.POLLHUP:
                if not (request := self._socket.recv(_MESSAGE.size)):
                    break
                _send_memory_fd(self._socket, request)
        return not dict(poller.poll(0)).get(self._listener_fd, 0) & select.POLLHUP

    def continue_calls(self) -> None:
        """Let every call continue unrecorded, until no filtered process is left. No daemon may be connected."""
        listener = Listener(self._listener_fd, self._state_fd)
        listener.enable_same_cpu_wakeups()
        for recovered_call in listener.recover_calls():
            listener.answer_call(recovered_call)
        poller = select.poll()
        poller.register(self._listener_fd, select.POLLIN)
        while not (events := poller.poll()[0][1]) & select.POLLHUP:
            if events & select.POLLIN and (call := listener.receive_call()):
                listener.answer_call(call)


def request_memory_fd(shim_socket: socket.socket, thread_id: int) -> int:
    """Have the shim open the address space that `thread_id` has now. Return the descriptor, or raise OSError."""
    serial_number = next(_serial_numbers)
    shim_socket.send(_MESSAGE.pack(serial_number, thread_id, 0))
    while True:
        reply, fds, _, _ = socket.recv_fds(shim_socket, _MESSAGE.size, 1, socket.MSG_CMSG_CLOEXEC)
        reply_number, _, error_number = _MESSAGE.unpack(reply) if reply else (serial_number, 0, errno.ECONNRESET)
        if reply_number == serial_number:
            break
        for fd in fds:  # the reply to a request that timed out
            os.close(fd)
    if not fds:
        raise OSError(error_number or errno.EMFILE, os.strerror(error_number or errno.EMFILE))
    return fds[0]


def _send_memory_fd(daemon_socket: socket.socket, request: bytes) -> None:
    serial_number, thread_id, _ = _MESSAGE.unpack(request)
    try:
        memory_fd = os.open(f"/proc/{thread_id}/mem", os.O_RDONLY)
    except OSError as error:
        daemon_socket.send(_MESSAGE.pack(serial_number, thread_id, error.errno))
        return
    with closing_fd(memory_fd):
        socket.send_fds(daemon_socket, [request], [memory_fd])
