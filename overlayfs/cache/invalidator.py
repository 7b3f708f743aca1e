"""Send invalidation notifications to the kernel. They can block on requests in flight, so a thread sends them."""

import contextlib
import errno
import logging
import os
import queue
import threading
from collections.abc import Callable

import trio

from turnback.overlayfs.protocol import abi

logger = logging.getLogger(__name__)

# Nothing is cached (ENOENT, ENOTDIR), or the file system has been unmounted.
_EXPECTED_ERRNOS = (errno.ENOENT, errno.ENOTDIR, errno.ENODEV)


class Invalidator:
    def __init__(self, device_fd: int) -> None:
        self._device_fd = device_fd
        self._queue: queue.SimpleQueue[bytes | Callable[[], None]] = queue.SimpleQueue()
        self._queued_count = 0
        self._sent_count = 0
        threading.Thread(target=self._process_queue, name="invalidator", daemon=True).start()

    def invalidate_inode(self, node_id: int) -> None:
        """Queue the invalidation of the attributes and of all cached pages, or of a directory's listing."""
        self._enqueue_notification(_encode_inode_invalidation(node_id, offset=0, length=0))

    def invalidate_attributes(self, node_id: int) -> None:
        """Queue the invalidation of the attributes alone."""
        self._enqueue_notification(_encode_inode_invalidation(node_id, offset=-1, length=0))

    def invalidate_entry(self, parent_id: int, name: bytes) -> None:
        """Queue the invalidation of the positive or negative entry for `name`."""
        body = abi.FUSE_NOTIFY_INVAL_ENTRY_OUT.pack(parent_id, len(name)) + name + b"\0"
        self._enqueue_notification(_encode_notification(abi.FUSE_NOTIFY_INVAL_ENTRY, body))

    async def invalidate_readdir_cache(self, directory_id: int) -> None:
        """Invalidate the listing of a directory for which a READDIRPLUS is in flight.

        This bypasses the queue, where an entry invalidation may be blocked on that same request.
        """
        # Dropping the first page invalidates the cache. Without its last page, an incomplete cache could be neither
        # completed nor restarted.
        notification = _encode_inode_invalidation(directory_id, offset=0, length=1)
        await trio.to_thread.run_sync(self._send_notification, notification, limiter=trio.CapacityLimiter(1))

    async def wait_until_sent(self) -> None:
        """Wait until the kernel has processed all invalidations queued so far."""
        if self._sent_count < self._queued_count:
            all_sent = trio.Event()
            token = trio.lowlevel.current_trio_token()
            self._queue.put(lambda: token.run_sync_soon(all_sent.set))
            await all_sent.wait()

    def _enqueue_notification(self, notification: bytes) -> None:
        self._queued_count += 1
        self._queue.put(notification)

    def _process_queue(self) -> None:
        while True:
            item = self._queue.get()
            if isinstance(item, bytes):
                self._send_notification(item)
                self._sent_count += 1
            else:
                with contextlib.suppress(trio.RunFinishedError):
                    item()

    def _send_notification(self, notification: bytes) -> None:
        try:
            os.write(self._device_fd, notification)
        except OSError as error:
            if error.errno not in _EXPECTED_ERRNOS:
                logger.warning("cache invalidation failed: %s", error)


def _encode_inode_invalidation(node_id: int, *, offset: int, length: int) -> bytes:
    """A negative `offset` selects no pages, and `length` 0 selects all pages from `offset`."""
    body = abi.FUSE_NOTIFY_INVAL_INODE_OUT.pack(node_id, offset, length)
    return _encode_notification(abi.FUSE_NOTIFY_INVAL_INODE, body)


def _encode_notification(code: int, body: bytes) -> bytes:
    return abi.FUSE_OUT_HEADER.pack(abi.OUT_HEADER_BYTES + len(body), code, 0) + body
