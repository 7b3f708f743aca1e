"""The messages between the scan detector and the prefetch worker, and the daemon's end of their socket."""

import enum
import logging
import os
import socket
import struct
from collections.abc import Iterable
from typing import NamedTuple

logger = logging.getLogger(__name__)

MAX_MESSAGE_BYTES = 32 << 10
# No real listing reaches this offset, so the kernel has nothing cached for it and sends READDIRPLUS to the daemon.
REFRESH_OFFSET = (1 << 62) + 0x7B5C0

_HEADER = struct.Struct("=Bd")  # command, deadline; the path and the names follow, each NUL-terminated
_PID = struct.Struct("=I")


class PrefetchCommand(enum.IntEnum):
    READ_AHEAD = 0
    REFRESH_ATTRIBUTES = 1


class PrefetchMessage(NamedTuple):
    command: PrefetchCommand
    deadline: float  # the time.monotonic() value after which the worker discards the message
    directory_path: bytes
    names: list[bytes]


def encode_message(command: PrefetchCommand, deadline: float, directory_path: bytes, names: Iterable[bytes]) -> bytes:
    """Encode a message, omitting the `names` that exceed MAX_MESSAGE_BYTES."""
    return (_HEADER.pack(command, deadline) + b"\0".join([directory_path, *names, b""]))[:MAX_MESSAGE_BYTES]


def decode_message(data: bytes) -> PrefetchMessage:
    """Reverse `encode_message`. A truncated last name is dropped."""
    command, deadline = _HEADER.unpack_from(data)
    directory_path, *names = data[_HEADER.size :].split(b"\0")
    return PrefetchMessage(PrefetchCommand(command), deadline, directory_path, names[:-1])


def send_worker_pid(connection: socket.socket) -> None:
    """Send the worker's only message: its pid, by which the daemon recognises the worker's reads."""
    connection.send(_PID.pack(os.getpid()))


class WorkerConnection:
    """The daemon's end of the socket to the current prefetch worker. Never blocks."""

    def __init__(self) -> None:
        self.worker_pid: int | None = None
        self._socket: socket.socket | None = None

    def replace_socket(self) -> socket.socket:
        """Disconnect the previous worker, and return the socket end for a new one. The caller closes it."""
        self.close()
        self._socket, worker_socket = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._socket.setblocking(False)  # noqa: FBT003
        return worker_socket

    def send(self, message: bytes) -> bool:
        """Send `message`. Return False if the worker has not started, has a full queue or has exited."""
        if self._socket is None:
            return False
        try:
            if self.worker_pid is None:
                data = self._socket.recv(_PID.size)
                if not data:
                    return False
                (self.worker_pid,) = _PID.unpack(data)
            self._socket.send(message)
        except OSError as error:
            logger.debug("prefetch message not sent: %s", error)
            return False
        return True

    def close(self) -> None:
        """Disconnect, which makes the worker exit."""
        if self._socket is not None:
            self._socket.close()
        self._socket = None
        self.worker_pid = None
