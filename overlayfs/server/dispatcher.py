"""The request loop: read a request, call its handler, and send the reply."""

import contextlib
import errno
import logging
import time
from concurrent.futures import ThreadPoolExecutor

import trio

from turnback.overlayfs.helper.client import HelperClient
from turnback.overlayfs.operations.context import MountContext
from turnback.overlayfs.operations.file_io import FileOperations
from turnback.overlayfs.protocol.abi import FUSE_IN_HEADER, get_opcode_name
from turnback.overlayfs.server.device import FuseDevice, UnmountedError
from turnback.overlayfs.server.handler import AsyncReply, Handler, Reply, ThreadReply
from turnback.overlayfs.server.pyfuse3_bridge import find_trio_epoll_fd
from turnback.overlayfs.server.retry import RetryScheduler
from turnback.overlayfs.server.routing import Routes
from turnback.store.capture.errors import WouldBlock

logger = logging.getLogger(__name__)

_MAX_SECONDS_BETWEEN_CHECKPOINTS = 2e-3  # under load, other trio tasks run at least this often
_MAX_REPLY_THREADS = 40


class Dispatcher:
    def __init__(
        self,
        device: FuseDevice,
        context: MountContext,
        files: FileOperations,
        helper: HelperClient,
        *,
        routes: Routes,
        helper_routes: Routes,
    ) -> None:
        self._device = device
        self._context = context
        self._files = files
        self._helper = helper
        self._routes = routes
        self._helper_routes = helper_routes
        self.last_request_time = 0.0

    async def serve_requests(self) -> None:
        """Serve requests until the file system is unmounted. If debug logging is enabled now, log each one."""
        self._device.add_wakeup_fd(find_trio_epoll_fd())
        with ThreadPoolExecutor(_MAX_REPLY_THREADS, "reply") as executor:
            async with trio.open_nursery() as nursery:
                retries = RetryScheduler(nursery, executor, self._device, self._context, self._files)
                with contextlib.suppress(UnmountedError):
                    await self._run_request_loop(retries)
                nursery.cancel_scope.cancel()

    async def _run_request_loop(self, retries: RetryScheduler) -> None:
        device = self._device
        helper = self._helper
        handlers = _prepare_handlers(self._routes)
        helper_handlers = _prepare_handlers(self._helper_routes)
        default_handler = _add_logging(_reject_request)
        next_checkpoint_time = 0.0
        is_caller_running = False  # the previous request got its reply, so its caller may soon send another
        while True:
            self.last_request_time = time.monotonic()
            if self.last_request_time > next_checkpoint_time:
                await trio.lowlevel.checkpoint()
                next_checkpoint_time = time.monotonic() + _MAX_SECONDS_BETWEEN_CHECKPOINTS
            request = device.read_request(spin=is_caller_running)
            if request is None:
                request = await self._wait_for_request()
                next_checkpoint_time = time.monotonic() + _MAX_SECONDS_BETWEEN_CHECKPOINTS
            _, opcode, unique, node_id, _, _, tid = FUSE_IN_HEADER.unpack_from(request)
            handler = (helper_handlers if tid == helper.pid else handlers).get(opcode, default_handler)
            is_caller_running = True
            try:
                reply = handler(node_id, tid, request)
                if isinstance(reply, bytes):
                    device.send_reply(unique, reply)
                elif isinstance(reply, int):
                    device.send_reply(unique, error_number=reply)
                elif isinstance(reply, ThreadReply):
                    retries.start_thread_reply(request, reply)
                    device.poll_briefly()  # a spin would compete with the worker
                    is_caller_running = False
                elif reply is not None:
                    retries.start_async_reply(request, reply)
                    is_caller_running = False
            except Exception as error:  # an error fails or defers its request, and never ends the loop
                is_caller_running = not retries.handle_error(request, error)

    async def _wait_for_request(self) -> memoryview:
        while True:
            self._context.closer.flush()
            await self._device.wait_for_request()
            if (request := self._device.read_request()) is not None:
                return request


def _prepare_handlers(routes: Routes) -> dict[int, Handler]:
    """Key the handlers by plain int, for which a lookup is faster."""
    return {int(opcode): _add_logging(handler) for opcode, handler in routes.items()}


def _reject_request(node_id: int, tid: int, request: memoryview) -> int:
    return errno.ENOSYS


def _add_logging(handler: Handler) -> Handler:
    """Return `handler` itself unless debug logging is enabled, so that logging costs nothing when it is off."""
    if not logger.isEnabledFor(logging.DEBUG):
        return handler

    def handle_and_log(node_id: int, tid: int, request: memoryview) -> Reply:
        _, opcode, unique, *_ = FUSE_IN_HEADER.unpack_from(request)
        result = "ok"
        try:
            reply = handler(node_id, tid, request)
            if isinstance(reply, AsyncReply | ThreadReply):
                result = "started"
            elif isinstance(reply, int):
                result = errno.errorcode[reply]
            return reply
        except Exception as error:
            result = _describe_error(error)
            raise
        finally:
            logger.debug("FUSE %s unique=%d node=%d pid=%d: %s", get_opcode_name(opcode), unique, node_id, tid, result)

    return handle_and_log


def _describe_error(error: Exception) -> str:
    if isinstance(error, OSError) and error.errno and not isinstance(error, WouldBlock):
        return errno.errorcode.get(error.errno, str(error.errno))
    return type(error).__name__
