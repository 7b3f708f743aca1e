"""Requests that cannot be answered at once. This is the one place that resolves WouldBlock and retries."""

import errno
import logging
import threading
from concurrent.futures import Executor

import trio

from turnback.overlayfs.inodes.table import make_os_error
from turnback.overlayfs.operations.context import MountContext
from turnback.overlayfs.operations.errors import (
    CallerUnknown,
    HardLinkIndexExpired,
    MappingWritersUnknown,
    MutationsPaused,
    RangeCopyUnfinished,
    UnlinkedCopyRequired,
)
from turnback.overlayfs.operations.file_io import FileOperations
from turnback.overlayfs.protocol.abi import (
    FUSE_COPY_FILE_RANGE_IN,
    FUSE_IN_HEADER,
    IN_HEADER_BYTES,
    Opcode,
    get_opcode_name,
)
from turnback.overlayfs.server.device import FuseDevice
from turnback.overlayfs.server.handler import AsyncReply, ThreadReply
from turnback.store.capture.errors import CopyInProgress, CopyRequired, StoreFullError, WouldBlock
from turnback.store.linux.files import NO_SPACE_ERRNOS

logger = logging.getLogger(__name__)

_COPY_POLL_SECONDS = 0.01


class DeferredRequest(bytearray):
    """A copy of a request that outlives the device's buffer. It keeps its identity across retries."""

    has_retried_after_close = False


class RetryScheduler:
    """Runs each wait in `nursery` or `executor`, while the dispatcher serves other requests."""

    def __init__(
        self,
        nursery: trio.Nursery,
        executor: Executor,
        device: FuseDevice,
        context: MountContext,
        files: FileOperations,
    ) -> None:
        self._nursery = nursery
        self._executor = executor
        self._device = device
        self._context = context
        self._files = files

    def handle_error(self, request: memoryview, error: Exception) -> bool:
        """Defer `request` and return True if `error` is a WouldBlock or a full disk. Else send the error reply."""
        if isinstance(error, WouldBlock) or (isinstance(error, OSError) and error.errno in NO_SPACE_ERRNOS):
            deferred = request.obj if isinstance(request.obj, DeferredRequest) else DeferredRequest(request)
            self._nursery.start_soon(self._retry_request, deferred, error, self._context.closer.completed_count)
            return True
        self._fail_request(request, error)
        return False

    def start_async_reply(self, request: memoryview, reply: AsyncReply) -> None:
        """Compute and send `reply` in the background."""
        self._nursery.start_soon(self._send_async_reply, bytes(request[: FUSE_IN_HEADER.size]), reply)

    def start_thread_reply(self, request: memoryview, reply: ThreadReply) -> None:
        """The worker replies itself. A return through trio took longer than the fsync of a database's commit."""
        self._executor.submit(self._send_thread_reply, bytes(request[: FUSE_IN_HEADER.size]), reply)

    def _send_thread_reply(self, header: bytes, reply: ThreadReply) -> None:
        _, _, unique, *_ = FUSE_IN_HEADER.unpack(header)
        try:
            reply.function()
        except Exception as error:
            self._fail_request(header, error)
        else:
            self._device.send_reply(unique)

    async def _retry_request(self, request: DeferredRequest, cause: Exception, closed_count: int) -> None:
        try:
            if isinstance(cause, OSError):  # StoreFullError, or ENOSPC from the caller's own operation
                await self._resolve_full_disk(request, cause, closed_count)
            else:
                await self._resolve_would_block(cause)
        except Exception as error:
            self._fail_request(request, error)
        else:
            self._device.requeue_request(memoryview(request))

    async def _resolve_would_block(self, cause: Exception) -> None:
        context = self._context
        match cause:
            case MutationsPaused():
                await context.gate.wait_until_resumed()
                if cause.is_refused():
                    raise make_os_error(errno.EBUSY)
            case CallerUnknown():
                await context.host.load_thread(cause.tid)
            case MappingWritersUnknown():
                await context.host.load_mapping_writers(cause.inode)
            case HardLinkIndexExpired():
                await context.hard_links.rebuild_index()
            case UnlinkedCopyRequired():
                await context.unlinked_inodes.copy_on_write(context.nodes.get_node(cause.node_id))
            case CopyRequired():
                await self._copy_pre_image(cause.copy_id)
            case RangeCopyUnfinished():
                await trio.lowlevel.checkpoint()
            case CopyInProgress():
                await trio.sleep(_COPY_POLL_SECONDS)
            case _:
                raise TypeError(f"no resolution is defined for {type(cause).__name__}")

    async def _copy_pre_image(self, copy_id: int) -> None:
        copy_cache = self._context.recorder.copy_cache
        try:
            await self._context.closer.wait_until_closed()  # the copy may need the blocks of deleted files
            await trio.to_thread.run_sync(copy_cache.make_copy, copy_id)
        except StoreFullError as error:
            await self._reclaim_space(error)
        finally:
            copy_cache.cancel_copy(copy_id)

    async def _resolve_full_disk(self, request: DeferredRequest, error: OSError, closed_count: int) -> None:
        """Evict history only if closing deleted files does not help.

        A request waits for those closes only once, or continuous deletions could defer it forever.
        """
        if not request.has_retried_after_close and await self._context.closer.wait_for_freed_blocks(closed_count):
            request.has_retried_after_close = True
        else:
            await self._reclaim_space(error)

    async def _reclaim_space(self, error: OSError) -> None:
        pre_image_bytes = error.required_bytes if isinstance(error, StoreFullError) else None
        if not await self._context.host.reclaim_space(pre_image_bytes):
            raise error

    async def _send_async_reply(self, header: bytes, reply: AsyncReply) -> None:
        _, _, unique, *_ = FUSE_IN_HEADER.unpack(header)
        try:
            body = await reply.compute_body()
        except Exception as error:
            if reply.fallback_body is None:
                self._fail_request(header, error)
                return
            if isinstance(error, CopyRequired):
                self._context.recorder.copy_cache.cancel_copy(error.copy_id)
            elif not isinstance(error, WouldBlock | OSError):
                _log_unexpected_error(header, error)
            body = reply.fallback_body
        self._device.send_reply(unique, body)

    def _fail_request(self, request: bytes | bytearray | memoryview, error: Exception) -> None:
        _, opcode, unique, node_id, *_ = FUSE_IN_HEADER.unpack_from(request)
        if opcode == Opcode.WRITE:
            self._files.abort_write(unique, node_id)
        elif opcode == Opcode.COPY_FILE_RANGE:
            _, target_id, *_ = FUSE_COPY_FILE_RANGE_IN.unpack_from(request, IN_HEADER_BYTES)
            self._files.abort_write(unique, target_id)
        error_number = error.errno if isinstance(error, OSError) and error.errno else errno.EIO
        if error_number == errno.EIO:
            _log_unexpected_error(request, error)
        self._device.send_reply(unique, error_number=error_number)


def _log_unexpected_error(request: bytes | bytearray | memoryview, error: Exception) -> None:
    _, opcode, _, node_id, *_ = FUSE_IN_HEADER.unpack_from(request)
    arguments = ("FUSE %s of node %d failed: %s", get_opcode_name(opcode), node_id, error)
    if isinstance(error, OSError):
        logger.warning(*arguments)
    else:  # on a thread, because formatting a traceback reads source files, which may be on this mount
        threading.Thread(target=logger.error, args=arguments, kwargs={"exc_info": error}).start()
