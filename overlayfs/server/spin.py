"""Busy-wait for the next request. It usually follows a reply within microseconds, which is less than a wakeup takes."""

import os
import time

from turnback.store.linux.syscalls import bind_read

_SHORT_SPIN_SECONDS = 30e-6  # enough for a caller that makes its next system call at once
_LONG_SPIN_SECONDS = 400e-6  # enough for one that also compresses or parses a small file
_MAX_MISSES = 2
_RETRY_PERIOD = 32  # after _MAX_MISSES, spinning resumes when the miss count wraps at this value
_LOADAVG_BYTES = 128


class SpinReader:
    """Reads the non-blocking `fd` into `buffer`. It stops spinning while that finds nothing, or delays other work."""

    def __init__(self, fd: int, buffer: memoryview) -> None:
        self._read = bind_read(fd, buffer)
        self._loadavg_fd = os.open("/proc/loadavg", os.O_RDONLY)
        self._cpu_count = os.process_cpu_count() or 1
        self._miss_count = 0

    def read(self) -> int:
        """Return the size of the request that was read, or 0. Errors are left for an ordinary read to report."""
        if self._miss_count < _MAX_MISSES:
            byte_count = self._read_until(time.monotonic() + _SHORT_SPIN_SECONDS)
            if byte_count < 0 and self._count_runnable_threads() <= self._cpu_count:
                byte_count = self._read_until(time.monotonic() + _LONG_SPIN_SECONDS)
            if byte_count > 0:
                self._miss_count = 0
                return byte_count
        self._miss_count = (self._miss_count + 1) % _RETRY_PERIOD
        return 0

    def _read_until(self, deadline: float) -> int:
        while (byte_count := self._read()) < 0 and time.monotonic() < deadline:
            pass
        return byte_count

    def _count_runnable_threads(self) -> int:
        """Return the system's count, which includes this thread. The fourth field is `runnable/total`."""
        return int(os.pread(self._loadavg_fd, _LOADAVG_BYTES, 0).partition(b"/")[0].rpartition(b" ")[2])
