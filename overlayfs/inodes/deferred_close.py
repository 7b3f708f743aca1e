"""Close unlinked files on a worker thread, because the last close frees their blocks, which can be slow.

A thread that closed them one by one would take the GIL from the serving thread each time. So a batch is sent through
a socket, and the thread receives the message without an ancillary buffer, which makes the kernel close them all.
"""

import errno
import os
import queue
import socket
import threading

import trio

from turnback.store.linux.files import suppress_os_errors

_BATCH_SIZE = 64
# FUSE_FORGET for an unlinked inode can arrive after later requests. Wait 1 ms for it before reporting ENOSPC.
_FORGET_DELAY_SECONDS = 0.001


class DeferredCloser:
    def __init__(self) -> None:
        self.completed_count = 0  # descriptors known to be closed
        self._submitted_count = 0
        self._batch: list[int] = []
        self._sender, self._receiver = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._sender.setblocking(False)  # noqa: FBT003
        self._sent_batches: queue.Queue[None] = queue.Queue()
        threading.Thread(target=self._discard_batches, name="deferred-closer", daemon=True).start()

    def submit_fd(self, fd: int) -> None:
        """Take ownership of `fd`, and close it after the next `flush`."""
        self._batch.append(fd)
        self._submitted_count += 1
        if len(self._batch) == _BATCH_SIZE:
            self.flush()

    def flush(self) -> None:
        """Pass the submitted descriptors to the thread. If its socket is full, close them on this thread."""
        if not self._batch:
            return
        is_sent = False
        with suppress_os_errors("deferring the close of unlinked files", errno.EAGAIN, errno.ETOOMANYREFS):
            socket.send_fds(self._sender, [b"x"], self._batch)
            is_sent = True
        while self._batch:
            os.close(self._batch.pop())
        if is_sent:  # only now, so that the message holds the last references
            self._sent_batches.put(None)

    async def wait_until_closed(self) -> None:
        """Wait until all descriptors submitted so far are closed."""
        submitted_count = self._submitted_count
        if submitted_count > self.completed_count:
            self.flush()
            await trio.to_thread.run_sync(self._sent_batches.join)
            self.completed_count = max(self.completed_count, submitted_count)

    async def wait_for_freed_blocks(self, completed_count_at_failure: int) -> bool:
        """After ENOSPC, wait for the pending closes. Return whether any has completed since the failure."""
        await trio.sleep(_FORGET_DELAY_SECONDS)
        await self.wait_until_closed()
        return self.completed_count > completed_count_at_failure

    def _discard_batches(self) -> None:
        while True:
            self._sent_batches.get()
            self._receiver.recv(1)
            self._sent_batches.task_done()
