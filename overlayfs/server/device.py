"""The FUSE device: read requests, write or splice replies, and busy-poll between requests."""

import collections
import contextlib
import errno
import fcntl
import io
import os
import select

import trio

from turnback.overlayfs.protocol.abi import FUSE_OUT_HEADER, OUT_HEADER_BYTES
from turnback.overlayfs.server.spin import SpinReader
from turnback.store.linux.files import suppress_os_errors

MAX_WRITE_BYTES = 1 << 20

_REQUEST_HEADER_ALLOWANCE_BYTES = 8192
_POLL_TIMEOUT_MS = 1
_MAX_JOINED_REPLY_BYTES = 4096  # up to this size, a copy costs less than writev
_PIPE_BYTES = 1 << 20  # the default of fs.pipe-max-size, which limits unprivileged users
# Splicing made a cold sequential read about a quarter faster. A read below the kernel's read-ahead size usually
# reaches the end of the file and so is short, which a spliced reply cannot be.
SPLICE_SIZES = range(128 << 10, _PIPE_BYTES // 2 + 1)


class UnmountedError(Exception):
    """The file system was unmounted, or its connection was aborted."""


class FuseDevice:
    def __init__(self, fd: int) -> None:
        os.set_blocking(fd, False)
        self._fd = fd
        self._read_into = io.FileIO(fd, "r", closefd=False).readinto
        self._buffer = memoryview(bytearray(MAX_WRITE_BYTES + _REQUEST_HEADER_ALLOWANCE_BYTES))
        self._spinner = SpinReader(fd, self._buffer)
        self._requeued_requests: collections.deque[memoryview] = collections.deque()
        self._wait_scope = trio.CancelScope()
        self._poller = select.poll()
        self._poller.register(fd, select.POLLIN)
        self._pipe_read_fd, self._pipe_write_fd = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        with suppress_os_errors("enlarging the splice pipe", errno.EPERM):  # then each splice falls back to a copy
            fcntl.fcntl(self._pipe_write_fd, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)

    def add_wakeup_fd(self, fd: int) -> None:
        """Make `read_request` stop blocking as soon as `fd` is readable."""
        self._poller.register(fd, select.POLLIN)

    def read_request(self, *, spin: bool = False) -> memoryview | None:
        """Return the next request, which is valid until the next read, or None. Raise UnmountedError at the end.

        With `spin`, first busy-wait for a request, and then block for up to _POLL_TIMEOUT_MS.
        """
        if self._requeued_requests:
            return self._requeued_requests.popleft()
        if spin:
            if spin_byte_count := self._spinner.read():
                return self._buffer[:spin_byte_count]
            if not self.poll_briefly():
                return None
        try:
            byte_count = self._read_into(self._buffer)
        except OSError as error:
            if error.errno in (errno.ENODEV, errno.ECONNABORTED):
                raise UnmountedError from None
            raise
        return self._buffer[:byte_count] if byte_count else None

    def poll_briefly(self) -> bool:
        """Block for up to _POLL_TIMEOUT_MS. Return whether the device or a wakeup descriptor is readable."""
        return bool(self._poller.poll(_POLL_TIMEOUT_MS))

    async def wait_for_request(self) -> None:
        """Wait until the device is readable or a request is requeued."""
        with trio.CancelScope() as self._wait_scope:
            await trio.lowlevel.wait_readable(self._fd)

    def requeue_request(self, request: memoryview) -> None:
        """Have `read_request` return `request` before any new one."""
        self._requeued_requests.append(request)
        self._wait_scope.cancel()

    def poll_without_requests(self, fd: int) -> bool:
        """Block for up to _POLL_TIMEOUT_MS. Return whether `fd` became readable while no request was waiting."""
        poller = select.poll()
        poller.register(fd, select.POLLIN)
        poller.register(self._fd, select.POLLIN)
        ready_fds = [ready_fd for ready_fd, _ in poller.poll(_POLL_TIMEOUT_MS)]
        return ready_fds == [fd] and not self._requeued_requests

    def send_reply(self, unique: int, body: bytes | memoryview = b"", error_number: int = 0) -> None:
        """Reply to request `unique` with `body`, or with a positive `error_number`."""
        reply_bytes = OUT_HEADER_BYTES + len(body)
        header = FUSE_OUT_HEADER.pack(reply_bytes, -error_number, unique)
        try:
            if reply_bytes <= _MAX_JOINED_REPLY_BYTES:
                os.write(self._fd, header + body)
            else:
                os.writev(self._fd, (header, body))
        except FileNotFoundError:  # the kernel has aborted the request
            return

    def send_encoded_reply(self, reply: memoryview) -> None:
        """Send a `reply` that includes its header."""
        try:
            os.write(self._fd, reply)
        except FileNotFoundError:  # the kernel has aborted the request
            return

    def splice_reply(self, unique: int, fd: int, offset: int, size: int) -> bool:
        """Reply with `size` bytes of `fd`, copying them once instead of twice.

        Return False, having sent nothing, on an error or a short read: the header already states the length.
        """
        reply_bytes = OUT_HEADER_BYTES + size
        # EAGAIN: the pipe is too small. EINVAL: the backing file system cannot splice. ENOENT: the request was aborted.
        with suppress_os_errors("splicing a read", errno.EAGAIN, errno.EINVAL, errno.ENOENT):
            os.write(self._pipe_write_fd, FUSE_OUT_HEADER.pack(reply_bytes, 0, unique))
            if os.splice(fd, self._pipe_write_fd, size, offset_src=offset) == size:
                os.splice(self._pipe_read_fd, self._fd, reply_bytes)
                return True
        with contextlib.suppress(BlockingIOError):
            os.read(self._pipe_read_fd, reply_bytes)  # empty the pipe
        return False
