"""The disk-space policy: every threshold, and the reserve file.

On a full disk, even deleting history needs space, because LMDB copies on write. The store therefore keeps a reserve
file, and deletes it when one of its own writes fails. `maintenance.limits` chooses what to evict.
"""

import contextvars
import errno
import os
import time
from collections.abc import Callable
from pathlib import Path

from turnback.store.linux.files import NO_SPACE_ERRNOS, closing_fd, get_disk_usage, suppress_errnos, suppress_os_errors
from turnback.store.records import MAX_SMALL_FILE_BYTES

RESERVE_FILE = "reserve"
# A failed attempt to reclaim space leaves entries of its own to checkpoint. If freeing those counted as progress,
# the attempt would be retried forever.
MIN_PROGRESS_BYTES = 64 << 10

_LOW_SPACE_BYTES = 1 << 30
_MAX_RESERVE_BYTES = 3 << 20
_LOG_HEADROOM_BYTES = MAX_SMALL_FILE_BYTES + (128 << 10)  # the frame of one full pre-image
_MAX_EVICTION_MARGIN_BYTES = 4 << 20
_COMPACTION_THRESHOLD_BYTES = 1 << 20
_COMPACTION_OVERCOMMIT_BYTES = 1 << 20  # a compacted copy is denser than the pages that it replaces
_DATABASE_OVERHEAD_BYTES = 64 << 10  # pages outside the tables, which compaction does not free
_DELETION_BURST_GAP_SECONDS = 1.0

# Background work may release only a quarter of the reserve. A program that is filling the disk takes whatever is
# released, and `gc` and `purge` need the rest.
is_background_work = contextvars.ContextVar("is_background_work", default=False)


class DiskSpace:
    """Space on the file system of the store in `directory`. `fd` is any open file in that directory."""

    def __init__(self, directory: Path, fd: int) -> None:
        self._directory = directory
        self._fd = fd
        self._reserve_path = directory / RESERVE_FILE
        self._deletion_burst_deadline = 0.0

    def get_free_bytes(self) -> int:
        """Return the space that an unprivileged process can allocate."""
        statistics = os.fstatvfs(self._fd)
        return statistics.f_bavail * statistics.f_frsize

    def get_reserve_bytes(self) -> int:
        """Return the size of the reserve file, or 0 if it has been deleted."""
        try:
            return self._reserve_path.stat().st_size
        except FileNotFoundError:
            return 0

    def get_available_bytes(self) -> int:
        """Return the space that the store's own writes can use, the reserve included."""
        return self.get_free_bytes() + self.get_reserve_bytes()

    def get_history_bytes(self) -> int:
        """Return the disk usage of the store without its reserve."""
        return get_disk_usage(self._directory) - self.get_reserve_bytes()

    def is_same_device(self, fd: int) -> bool:
        """Return whether `fd` is on the store's file system."""
        return os.fstat(fd).st_dev == self._directory.stat().st_dev

    def is_low(self, after_bytes: int = 0) -> bool:
        """Return whether allocating `after_bytes` would leave less than 1 GiB or a tenth of the disk, if smaller."""
        statistics = os.fstatvfs(self._fd)
        threshold = min(_LOW_SPACE_BYTES, statistics.f_blocks * statistics.f_frsize // 10)
        return statistics.f_bavail * statistics.f_frsize - after_bytes < threshold

    def may_limit_restore(self) -> bool:
        """Return whether so little is free that a restore should first compute the space that it needs."""
        return self.get_free_bytes() < _LOW_SPACE_BYTES

    def should_drop_deleted_content(self) -> bool:
        """Return whether an unattributed deletion, about to happen, should skip saving the file's content.

        A burst of deletions that begins with space low frees all of its files, not only the first few.
        """
        now = time.monotonic()
        if now < self._deletion_burst_deadline or self.is_low():
            self._deletion_burst_deadline = now + _DELETION_BURST_GAP_SECONDS
            return True
        return False

    def get_max_checkpoint_growth(self) -> int | None:
        """Return by how much a checkpoint may grow the database before it evicts history, or None for no limit.

        The log could never regain the last of the free space, because freeing pages does not shrink the database.
        """
        return max(0, self.get_available_bytes() - 2 * _LOG_HEADROOM_BYTES) if self.is_low() else None

    def should_compact(self, used_bytes: int, file_bytes: int, *, eagerly: bool) -> bool:
        """Return whether a copy of the database's `used_bytes` fits, and would shrink its `file_bytes` enough.

        The cost is proportional to `used_bytes`, so unless `eagerly`, half as many bytes must be unused.
        """
        if used_bytes >= self.get_available_bytes() + _COMPACTION_OVERCOMMIT_BYTES:
            return False
        threshold = used_bytes // 20 if eagerly else max(_COMPACTION_THRESHOLD_BYTES, used_bytes // 2)
        return file_bytes - used_bytes > threshold + _DATABASE_OVERHEAD_BYTES

    def get_eviction_threshold(self, max_bytes: int) -> int:
        """Return the most history that fits under `max_bytes`, with the free pages that compaction tolerates."""
        return max_bytes * 19 // 20 - self.get_reserve_bytes()

    def get_eviction_target(self, max_bytes: int) -> int:
        """Return the size to which a store over `max_bytes` shrinks, so that the next turn causes no compaction."""
        return max_bytes * 9 // 10 - self.get_reserve_bytes()

    def refill_reserve(self) -> None:
        """Resize the reserve file to what the disk can spare. It shrinks if the log needs the space. Never raises."""
        with (
            suppress_os_errors("resizing the reserve file", *NO_SPACE_ERRNOS),
            closing_fd(os.open(self._reserve_path, os.O_WRONLY | os.O_CREAT, 0o600)) as fd,
        ):
            current_bytes = os.fstat(fd).st_size
            available_bytes = current_bytes + self.get_free_bytes()
            spare_bytes = max(available_bytes - _LOG_HEADROOM_BYTES, available_bytes // 4, self._get_retained_bytes())
            target_bytes = min(self._get_max_reserve_bytes(), spare_bytes)
            if target_bytes > current_bytes:
                os.posix_fallocate(fd, 0, target_bytes)
            elif target_bytes < current_bytes:
                os.ftruncate(fd, target_bytes)

    def run_with_reserve[Result](self, write: Callable[[], Result]) -> Result:
        """Return `write()`. If the disk is full, release the reserve and call `write` once more."""
        with suppress_errnos(*NO_SPACE_ERRNOS):
            return write()
        if retained_bytes := self._get_retained_bytes():
            with suppress_errnos(errno.ENOENT):  # a client or a request has deleted it meanwhile
                os.truncate(self._reserve_path, retained_bytes)
        else:
            self._reserve_path.unlink(missing_ok=True)
        return write()

    def _get_max_reserve_bytes(self) -> int:
        statistics = os.fstatvfs(self._fd)
        return min(_MAX_RESERVE_BYTES, statistics.f_blocks * statistics.f_frsize // 16)

    def _get_retained_bytes(self) -> int:
        """Return how much of the reserve file the current task may not release."""
        return min(self.get_reserve_bytes(), self._get_max_reserve_bytes() * 3 // 4) if is_background_work.get() else 0


def get_max_completion_bytes(max_bytes: int) -> int:
    """Return the size of the largest file whose partial pre-images are completed in a store capped at `max_bytes`."""
    return max_bytes // 10


def get_eviction_margin(history_bytes: int) -> int:
    """Return the least that an eviction on a full disk tries to free, so that the next write needs no other."""
    return min(_MAX_EVICTION_MARGIN_BYTES, history_bytes // 4)
