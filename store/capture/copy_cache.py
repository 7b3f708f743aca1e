"""Copies of large files, made on a worker thread for the change that is waiting for them."""

import os
import time
from typing import NamedTuple

from turnback.store.capture.errors import convert_store_error
from turnback.store.linux.backing_tree import BackingTree, PathHandle
from turnback.store.linux.files import closing_fd, get_allocated_bytes
from turnback.store.store import Store

_COPY_TIMEOUT_SECONDS = 1.0


class _FinishedCopy(NamedTuple):
    inode: int
    expiry_time: float


class CopyCache:
    """A copy is a blob that no record refers to. The retried change links it as its pre-image.

    Any thread may call `make_copy` and `cancel_copy`; the other methods belong to the recorder's thread.
    The dictionaries are keyed by copy id, and each access to them is atomic.
    """

    def __init__(self, store: Store, tree: BackingTree) -> None:
        self._store = store
        self._tree = tree
        self._source_fds: dict[int, int] = {}  # requested, and not yet started
        self._pending_inodes: dict[int, int] = {}  # requested, and not yet finished
        self._finished_copies: dict[int, _FinishedCopy] = {}

    def request_copy(self, handle: PathHandle, inode: int) -> int:
        """Open the file at `handle` and return a copy id. `inode` counts as being copied from now on."""
        copy_id = self._store.next_seq()
        self._source_fds[copy_id] = self._tree.open_file(handle, os.O_RDONLY)
        self._pending_inodes[copy_id] = inode
        return copy_id

    def make_copy(self, copy_id: int, timeout_seconds: float = _COPY_TIMEOUT_SECONDS) -> None:
        """Make a requested copy, unless it was cancelled. This is slow. Raises StoreFullError or OSError.

        The copy expires after `timeout_seconds`.
        """
        source_fd = self._source_fds.pop(copy_id, None)
        if source_fd is None:
            return
        try:
            with closing_fd(source_fd):
                stat_result = os.fstat(source_fd)
                try:
                    self._store.blobs.copy_from_fd(source_fd, copy_id)
                except OSError as error:
                    raise convert_store_error(error, get_allocated_bytes(stat_result)) from None
            self._finished_copies[copy_id] = _FinishedCopy(stat_result.st_ino, time.monotonic() + timeout_seconds)
        finally:
            del self._pending_inodes[copy_id]

    def cancel_copy(self, copy_id: int) -> None:
        """Withdraw a request. This does nothing once `make_copy` has started."""
        source_fd = self._source_fds.pop(copy_id, None)
        if source_fd is not None:
            del self._pending_inodes[copy_id]
            os.close(source_fd)

    def is_copying(self, inode: int) -> bool:
        """Return whether a copy of `inode` has been requested and has not finished."""
        return inode in self._pending_inodes.values()

    def find_copy(self, inode: int) -> int | None:
        """Return the blob id of a finished, unexpired copy of `inode`."""
        if not self._finished_copies:
            return None
        self.drop_expired()
        return next((copy_id for copy_id, copy in list(self._finished_copies.items()) if copy.inode == inode), None)

    def drop_copies(self, inode: int | None) -> None:
        """Delete the copies of `inode`, which has changed, and every expired copy."""
        if not self._finished_copies:
            return
        for copy_id, copy in list(self._finished_copies.items()):
            if copy.inode == inode or copy.expiry_time < time.monotonic():
                del self._finished_copies[copy_id]
                self._store.blobs.remove_blob(copy_id)

    def drop_expired(self) -> None:
        """Delete the copies whose change was not retried in time."""
        self.drop_copies(None)
