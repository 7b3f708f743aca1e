"""The new mtimes of restored files.

Each is the current time, so that outputs that were built before the restore are stale. They have the order of the old
mtimes, so that an output that was stale is stale again.
"""

import time
from collections.abc import Iterable


class MtimeAllocator:
    """Files are written in the order of their old mtimes, except those with `reserved_mtimes`, which come last."""

    def __init__(self, reserved_mtimes: Iterable[int] = ()) -> None:
        self._last_mtime_ns = 0
        self._pending_mtimes = sorted(set(reserved_mtimes), reverse=True)
        self._new_mtimes: dict[int, int] = {}  # by reserved mtime

    def get_current_time(self) -> int:
        """Return a strictly increasing current time."""
        self._last_mtime_ns = max(time.time_ns(), self._last_mtime_ns + 1)
        return self._last_mtime_ns

    def allocate_mtime(self, old_mtime_ns: int) -> int:
        """Return the mtime for a file that is written now."""
        while self._pending_mtimes and self._pending_mtimes[-1] <= old_mtime_ns:
            self._new_mtimes[self._pending_mtimes.pop()] = self.get_current_time()
        return self.get_current_time()

    def get_reserved_mtime(self, old_mtime_ns: int) -> int:
        """Return the mtime for a file whose `old_mtime_ns` was reserved."""
        if old_mtime_ns not in self._new_mtimes:
            self.allocate_mtime(old_mtime_ns)
        return self._new_mtimes[old_mtime_ns]
