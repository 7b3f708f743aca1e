"""Run pyfuse3 as a synchronous request handler. All dependence on pyfuse3's or trio's internals is in this module.

pyfuse3 expects to own /dev/fuse and the event loop. Here it reads one end of a socket pair instead, and its main loop
is a coroutine that the bridge resumes once per request. That relies on the following, so pyproject.toml pins
pyfuse3's minor version:

- pyfuse3 reaches trio only through its module attribute `trio`, which its own asyncio support replaces too.
- With `max_tasks=1`, its main loop starts one task, which calls `wait_readable` before each request.
- It replies to each forwarded request before it calls `wait_readable` again.
"""

import contextlib
import errno
import functools
import socket
import types
from collections.abc import Awaitable, Callable, Coroutine, Generator
from pathlib import Path
from typing import Any, Concatenate, Self

import pyfuse3
import trio

from turnback.overlayfs.server.device import FuseDevice
from turnback.overlayfs.server.negotiation import InitNegotiation

_MAX_REPLY_BYTES = 128 << 10


class BridgedOperations(pyfuse3.Operations):
    """The base of a handler class whose methods are decorated with `bridge_handler`."""

    pending_error: Exception | None = None


def bridge_handler[Operations: BridgedOperations, **Parameters, Result](
    method: Callable[Concatenate[Operations, Parameters], Result],
) -> Callable[Concatenate[Operations, Parameters], Coroutine[Any, Any, Result]]:
    """Adapt a synchronous `method` to pyfuse3, and carry its exceptions past pyfuse3 to the dispatcher.

    Any exception but FUSEError would end pyfuse3's main loop. So it is stored, and the bridge raises it in place of
    forwarding pyfuse3's reply.
    """

    @functools.wraps(method)
    async def run_method(self: Operations, /, *args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        try:
            return method(self, *args, **kwargs)
        except pyfuse3.FUSEError:
            raise
        except Exception as error:
            self.pending_error = error
            raise pyfuse3.FUSEError(errno.EIO) from None

    return run_method


class Pyfuse3Bridge:
    """pyfuse3's state is global, so a process can have only one bridge."""

    def __init__(self, device: FuseDevice, operations: BridgedOperations, negotiation: InitNegotiation) -> None:
        self._device = device
        self._operations = operations
        self._negotiation = negotiation
        self._reply_buffer = memoryview(bytearray(_MAX_REPLY_BYTES))
        self._socket, pyfuse3_socket = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        pyfuse3.trio = _TRIO_SUBSTITUTE  # type: ignore[attr-defined]
        pyfuse3.init(operations, f"/dev/fd/{pyfuse3_socket.detach()}", set())
        self._main_loop = _start_main_loop()

    def handle_request(self, node_id: int, tid: int, request: memoryview) -> None:
        """Serve `request` through pyfuse3 and send its reply, or raise what the operation raised."""
        self._device.send_encoded_reply(self._exchange_messages(request))

    def handle_init(self, node_id: int, tid: int, request: memoryview) -> None:
        """Serve INIT through pyfuse3, which accepts no other request before it."""
        self._negotiation.edit_request(request)
        reply = self._exchange_messages(request)
        self._negotiation.edit_reply(reply)
        self._device.send_encoded_reply(reply)

    def _exchange_messages(self, request: memoryview) -> memoryview:
        self._socket.send(request)
        try:
            self._main_loop.send(None)
        except Exception:  # pyfuse3 itself has failed, without replying; only this request may fail with it
            self._operations.pending_error = None
            self._main_loop = _start_main_loop()
            raise
        reply_bytes = self._socket.recv_into(self._reply_buffer)
        error = self._operations.pending_error
        if error is not None:
            self._operations.pending_error = None
            raise error
        return self._reply_buffer[:reply_bytes]


def find_trio_epoll_fd() -> int:
    """Return the descriptor that is readable when trio has I/O to handle.

    trio does not expose it, but it is the only epoll instance of this process.
    """
    links = (link for link in Path("/proc/self/fd").iterdir() if link.is_symlink())
    return next(int(link.name) for link in links if link.readlink().name == "anon_inode:[eventpoll]")


def _start_main_loop() -> Coroutine[Any, None, None]:
    """Return pyfuse3's main loop, suspended in its first `wait_readable`."""
    main_loop = pyfuse3.main(min_tasks=1, max_tasks=1)
    main_loop.send(None)
    return main_loop


@types.coroutine
def _suspend_main_loop(_fd: int) -> Generator[None]:
    yield


class _InlineNursery:
    """A nursery that runs its task in the parent's coroutine, when the block exits."""

    def __init__(self) -> None:
        self._tasks: list[Callable[[], Awaitable[None]]] = []

    def start_soon(self, function: Callable[..., Awaitable[None]], *args: object, name: str) -> None:
        self._tasks.append(functools.partial(function, *args))

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        for task in self._tasks:
            await task()


_TRIO_SUBSTITUTE = types.SimpleNamespace(
    Lock=contextlib.nullcontext,
    ClosedResourceError=trio.ClosedResourceError,
    open_nursery=_InlineNursery,
    lowlevel=types.SimpleNamespace(
        current_task=lambda: types.SimpleNamespace(name="pyfuse3"),
        current_trio_token=lambda: None,
        wait_readable=_suspend_main_loop,
    ),
)
