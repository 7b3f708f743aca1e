"""One request and its reply on the daemon's socket."""

import contextlib
import errno
import os
import socket
from collections.abc import Iterator, Mapping, Sequence

from turnback import locations
from turnback.protocol import framing
from turnback.protocol.errors import ConnectionLostError, SandboxedError
from turnback.protocol.framing import JsonObject, ProgressCallback
from turnback.store.errors import TurnbackError

# These destroy history, so the daemon accepts them only from a file in the store. See docs/protocol.md.
PRIVILEGED_OPERATIONS = ("gc", "purge", "checkpoint_delete")
# The preallocated space of `store.storage.disk_space`, a layer that clients do not import.
_RESERVE_FILE = "reserve"


def connect_to_daemon(store: str) -> socket.socket | None:
    """Return a connection to the daemon of `store`, or None if none is listening. May raise SandboxedError."""
    store_fd = os.open(store, os.O_PATH)
    try:
        with contextlib.ExitStack() as exit_stack:
            connection = socket.socket(socket.AF_UNIX)
            exit_stack.callback(connection.close)  # `enter_context` imports inspect, a tenth of a command's time
            connection.connect(locations.get_socket_address(store_fd))
            exit_stack.pop_all()
    except FileNotFoundError, ConnectionError:
        return None
    except PermissionError as error:
        if error.errno != errno.EPERM:  # from a seccomp filter; EACCES is from the store's mode
            raise
        raise SandboxedError(f"cannot connect to the turnback daemon ({error.strerror})") from None
    finally:
        os.close(store_fd)
    return connection


def exchange_messages(
    connection: socket.socket, store: str, op: str, fields: Mapping[str, object], on_progress: ProgressCallback | None
) -> JsonObject:
    """Send one request and return its result. Raise ConnectionLostError if the daemon disconnects first."""
    if op not in PRIVILEGED_OPERATIONS:
        return _send_and_receive(connection, op, fields, on_progress)
    with _create_privileged_request(store, framing.encode_request(op, fields)) as token:
        return _send_and_receive(connection, "order", {"token": token}, on_progress)


def attach_listener(store: str, fds: Sequence[int]) -> bool:
    """Send a seccomp listener's descriptors to the daemon of `store`. Return False if there is none, or it exits."""
    if (connection := connect_to_daemon(store)) is None:
        return False
    with connection, contextlib.suppress(ConnectionLostError):
        _send_and_receive(connection, "listener_attach", {}, None, fds)
        return True
    return False


def _send_and_receive(
    connection: socket.socket,
    op: str,
    fields: Mapping[str, object],
    on_progress: ProgressCallback | None,
    fds: Sequence[int] = (),
) -> JsonObject:
    request_line = framing.encode_request(op, {**fields, "progress": on_progress is not None})
    try:
        if fds:
            socket.send_fds(connection, [request_line], fds)
        else:
            connection.sendall(request_line)
        with connection.makefile("rb") as reader:
            result = None
            while result is None:
                result = framing.decode_reply_line(reader.readline(), on_progress)
            return result
    except ConnectionError:
        raise ConnectionLostError from None


@contextlib.contextmanager
def _create_privileged_request(store: str, request_line: bytes) -> Iterator[str]:
    """Write `request_line` to a temporary file in `store`, and yield the token that names the file."""
    token = os.urandom(16).hex()
    path = os.path.join(store, framing.PRIVILEGED_REQUEST_PREFIX + token)
    try:
        if not _try_write_file(path, request_line):
            # `gc` and `purge` must work on a full disk, because they free space.
            _remove_file(os.path.join(store, _RESERVE_FILE))
            if not _try_write_file(path, request_line):
                message = f"the disk of {store} is full; delete a file there and try again"
                raise TurnbackError(message, code="disk_full")
        yield token
    finally:
        _remove_file(path)


def _try_write_file(path: str, content: bytes) -> bool:
    """Write an owner-only file. Return False if the disk is full."""
    try:
        with open(path, "wb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            file.write(content)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        return False
    return True


def _remove_file(path: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        os.unlink(path)
