"""The daemon's socket: reads request lines and writes reply lines."""

import array
import contextlib
import os
import socket
import struct
from pathlib import Path

import trio

from turnback import locations
from turnback.daemon.daemon import Daemon, RequestHandler
from turnback.daemon.logs import log_exception
from turnback.protocol import framing, requests
from turnback.protocol.errors import BadRequestError, CallerOwnedError, InternalError
from turnback.protocol.framing import MAX_REQUEST_BYTES, ProgressCallback
from turnback.store.errors import TurnbackError
from turnback.store.linux.files import closing_fd

_PROGRESS_INTERVAL_SECONDS = 0.1
_DRAIN_TIMEOUT_SECONDS = 1
_RECEIVE_BYTES = 1 << 16
_FD_SPACE_BYTES = socket.CMSG_SPACE(requests.LISTENER_FD_COUNT * array.array("i").itemsize)
_UCRED = struct.Struct("iII")  # pid, uid, gid


def create_listener(store_directory: Path) -> trio.SocketListener:
    """Listen on an owner-only socket in `store_directory`, which is owner-only too."""
    path = store_directory / locations.SOCKET_FILE
    path.unlink(missing_ok=True)
    listener = socket.socket(socket.AF_UNIX)
    with closing_fd(os.open(store_directory, os.O_PATH)) as store_fd:
        listener.bind(locations.get_socket_address(store_fd))
    path.chmod(0o600)
    listener.listen(socket.SOMAXCONN)
    return trio.SocketListener(trio.socket.from_stdlib_socket(listener))


async def serve_connection(daemon: Daemon, stream: trio.SocketStream) -> None:
    """Reply to each request on `stream`, in order, until the peer closes it or sends an oversized line."""
    buffer = bytearray()
    fds: list[int] = []
    # Both errors mean that the peer has disconnected.
    with contextlib.suppress(trio.BrokenResourceError, ConnectionError), contextlib.ExitStack() as exit_stack:
        exit_stack.callback(_close_fds, fds)
        while data := await _receive_data(stream, fds):
            buffer += data
            while 0 <= (line_length := buffer.find(b"\n")) <= MAX_REQUEST_BYTES:
                line = buffer.take_bytes(line_length + 1)
                await stream.send_all(await _handle_line(daemon, stream, line, fds))
            if len(buffer) > MAX_REQUEST_BYTES:
                await _reject_oversized_request(stream)
                return
        if buffer.strip():  # the last request has no newline
            await stream.send_all(await _handle_line(daemon, stream, bytes(buffer), fds))


async def _receive_data(stream: trio.SocketStream, fds: list[int]) -> bytes:
    """Return the next bytes. If descriptors come with them, they replace the content of `fds`."""
    data, control_messages, _, _ = await stream.socket.recvmsg(_RECEIVE_BYTES, _FD_SPACE_BYTES, socket.MSG_CMSG_CLOEXEC)
    for level, message_type, payload in control_messages:
        if (level, message_type) == (socket.SOL_SOCKET, socket.SCM_RIGHTS):
            _close_fds(fds)
            fds += array.array("i", payload)
    return data


def _close_fds(fds: list[int]) -> None:
    while fds:
        os.close(fds.pop())


async def _reject_oversized_request(stream: trio.SocketStream) -> None:
    error = BadRequestError(f"a request may have {MAX_REQUEST_BYTES >> 20} MiB at most; send less")
    await stream.send_all(framing.encode_error(error))
    await stream.send_eof()
    # Closing a socket with unread input resets the connection, which would discard the reply.
    with trio.move_on_after(_DRAIN_TIMEOUT_SECONDS):
        while await stream.receive_some():
            pass


async def _handle_line(daemon: Daemon, stream: trio.SocketStream, line: bytes, fds: list[int]) -> bytes:
    """Return the reply line for the request in `line`. Progress lines are sent on `stream` meanwhile."""
    handle_request: RequestHandler = daemon.handle_request
    try:
        request = requests.parse_request_line(line)
        if isinstance(request, requests.AttachListenerRequest):
            handle_request = _build_attach_handler(daemon, _get_peer_pid(stream), fds)
        if isinstance(request, requests.PrivilegedRequest):
            await _require_outside_peer(handle_request, stream)
    except TurnbackError as error:
        return framing.encode_error(error)
    if not request.progress:
        return await _run_request(handle_request, request, framing.ignore_progress)
    reporter = _ProgressReporter(stream)
    async with trio.open_nursery() as nursery:
        nursery.start_soon(reporter.send_periodically)
        reply_line = await _run_request(handle_request, request, reporter.update)
        nursery.cancel_scope.cancel()
    return reply_line


def _build_attach_handler(daemon: Daemon, peer_pid: int, fds: list[int]) -> RequestHandler:
    """Take the descriptors out of `fds`."""
    if len(fds) != requests.LISTENER_FD_COUNT:
        raise BadRequestError(f"listener_attach needs {requests.LISTENER_FD_COUNT} descriptors, sent by SCM_RIGHTS")
    listener_fds = fds.copy()
    fds.clear()
    return lambda *_: daemon.attach_listener(listener_fds, peer_pid)


def _get_peer_pid(stream: trio.SocketStream) -> int:
    return int(_UCRED.unpack(stream.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _UCRED.size))[0])


async def _require_outside_peer(handle_request: RequestHandler, stream: trio.SocketStream) -> None:
    """Repeat the client's check with the kernel's pid of the peer, which may be in a sandbox or another program."""
    owners_request = requests.GetOwnersRequest(v=framing.PROTOCOL_VERSION, pid=_get_peer_pid(stream))
    if sessions := (await handle_request(owners_request, framing.ignore_progress))["sessions"]:
        raise CallerOwnedError(sessions[0])


async def _run_request(
    handle_request: RequestHandler, request: requests.Request, report_progress: ProgressCallback
) -> bytes:
    try:
        return framing.encode_result(await handle_request(request, report_progress))
    except TurnbackError as error:
        return framing.encode_error(error)
    except Exception as error:
        await log_exception(f"request {request.op}", error)
        message = f"internal error ({error!r}); {locations.DAEMON_LOG_FILE} in the store has the details"
        return framing.encode_error(InternalError(message))


class _ProgressReporter:
    """Limits the rate of progress lines. `update` may be called from any thread."""

    def __init__(self, stream: trio.SocketStream) -> None:
        self._stream = stream
        self._counts: tuple[int, int] | None = None

    def update(self, completed_count: int, total_count: int) -> None:
        self._counts = (completed_count, total_count)

    async def send_periodically(self) -> None:
        with contextlib.suppress(trio.BrokenResourceError):
            while True:
                await trio.sleep(_PROGRESS_INTERVAL_SECONDS)
                if self._counts is not None:
                    with trio.CancelScope(shield=True):  # cancellation must not truncate a line
                        await self._stream.send_all(framing.encode_progress(*self._counts))
