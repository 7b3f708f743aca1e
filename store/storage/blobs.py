"""Pre-images of large files, each stored as a file named by its blob id. Equal blobs share an inode."""

import contextlib
import errno
import os
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from turnback.store.errors import CorruptContentError
from turnback.store.linux.backing_tree import PathHandle
from turnback.store.linux.files import (
    NO_SPACE_ERRNOS,
    PERMISSION_ERRNOS,
    closing_fd,
    fsync_path,
    get_allocated_bytes,
    list_numbered_files,
    suppress_os_errors,
    write_all,
)
from turnback.store.linux.locks import has_no_writer
from turnback.store.linux.sparse import compute_file_digest, copy_file, has_same_content, iter_data_blocks
from turnback.store.records import BlobRow

BLOB_DIRECTORY = "kept"
INVALID_BLOB_DIGEST = b"missing"  # no content has it, so the blob is neither hashed again nor restored

_WRITEBACK_ERRNOS = (errno.EIO, *NO_SPACE_ERRNOS)
_LINK_ERRNOS = (errno.EXDEV, errno.EMLINK, errno.ENOENT, *PERMISSION_ERRNOS, *NO_SPACE_ERRNOS)


class BlobAllocation(NamedTuple):
    """The disk space behind a blob, which it shares with every blob that has the same `inode`."""

    inode: int
    allocated_bytes: int


class BlobStore:
    """The blob files in `directory`. Thread-safe."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._device = directory.stat().st_dev
        self._sync_lock = threading.Lock()
        self._unsynced_ids: list[int] = []
        self._synced_ids: list[int] = []  # not yet returned by `sync_blobs`
        self._is_directory_synced = True
        self._newest_id_by_size: dict[int, int] = {}
        self._failed_writeback_ids: set[int] = set()

    @property
    def has_failed_writeback(self) -> bool:
        """Whether writing a blob to disk has ever failed. A new blob has no checksum, so no retry proves it intact."""
        return bool(self._failed_writeback_ids)

    def get_path(self, blob_id: int) -> Path:
        """Return the file of a blob."""
        return self._directory / str(blob_id)

    def list_ids(self) -> list[int]:
        """Return the ids of all blob files, whether or not a record refers to them."""
        return list_numbered_files(self._directory)

    def get_allocations(self) -> dict[int, BlobAllocation]:
        """Return the disk space of every blob, by id."""
        allocations = {}
        for blob_id in self.list_ids():
            with contextlib.suppress(FileNotFoundError):
                stat_result = self.get_path(blob_id).stat()
                allocations[blob_id] = BlobAllocation(stat_result.st_ino, get_allocated_bytes(stat_result))
        return allocations

    def register_size(self, blob_id: int, size: int) -> None:
        """Have `copy_from_fd` compare files of `size` with this blob: a file is often rewritten with the same bytes."""
        self._newest_id_by_size[size] = blob_id

    def find_similar_blob(self, size: int, max_difference: int) -> int | None:
        """Return the registered blob whose size is closest to `size`, within `max_difference`. It may be gone."""
        sizes = [blob_size for blob_size in list(self._newest_id_by_size) if abs(blob_size - size) <= max_difference]
        return self._newest_id_by_size[min(sizes, key=lambda blob_size: abs(blob_size - size))] if sizes else None

    def can_link_inode(self, fd: int) -> bool:
        """Return whether the inode of `fd` can become a blob: it has one name, our device, and no writer."""
        stat_result = os.fstat(fd)
        return stat_result.st_nlink == 1 and stat_result.st_dev == self._device and has_no_writer(fd)

    def link_inode(self, handle: PathHandle, blob_id: int) -> bool:
        """Hard-link a workspace file as a blob. Return False if that fails, as it does across a bind mount."""
        with suppress_os_errors("linking a file into the store", *_LINK_ERRNOS):
            os.link(handle.name, self.get_path(blob_id), src_dir_fd=handle.directory_fd, follow_symlinks=False)
            self._unsynced_ids.append(blob_id)
            return True
        return False

    def link_blob(self, source_id: int, blob_id: int) -> int:
        """Create `blob_id` as a hard link to the blob `source_id`, and return its size."""
        os.link(self.get_path(source_id), self.get_path(blob_id))
        self._unsynced_ids.append(blob_id)
        size = self.get_path(blob_id).stat().st_size
        self.register_size(blob_id, size)
        return size

    def copy_from_fd(self, fd: int, blob_id: int) -> None:
        """Create a blob with the content of `fd`. This is slow. `sync_blobs` covers it only after `link_blob`."""
        candidate_id = self._newest_id_by_size.get(os.fstat(fd).st_size)
        if candidate_id is None or not self._link_if_equal(fd, candidate_id, blob_id):
            self._write_copy(fd, blob_id)

    def unshare_inode(self, blob_id: int, temporary_id: int) -> None:
        """Replace a blob with a copy, if its inode has another name. `temporary_id` must be unused."""
        with contextlib.suppress(CorruptContentError), self.open_blob(blob_id) as fd:
            if os.fstat(fd).st_nlink > 1:
                self._write_copy(fd, temporary_id)
                fsync_path(self.get_path(temporary_id))
                self.get_path(temporary_id).replace(self.get_path(blob_id))

    def deduplicate_blob(self, blob_id: int, duplicate_id: int, temporary_id: int) -> None:
        """Make `blob_id` share the inode of `duplicate_id`, if their bytes are equal. `temporary_id` must be unused."""
        with contextlib.suppress(CorruptContentError), self.open_blob(blob_id) as fd:
            if self._link_if_equal(fd, duplicate_id, temporary_id):
                self.get_path(temporary_id).replace(self.get_path(blob_id))

    def remove_blob(self, blob_id: int) -> None:
        """Delete a blob's file, if it exists."""
        self.get_path(blob_id).unlink(missing_ok=True)

    def sync_blobs(self) -> list[int]:
        """Make the linked blobs durable and return their ids. After an OSError, the next call resumes the work."""
        with self._sync_lock:
            while self._unsynced_ids:
                self._is_directory_synced = False
                blob_id = self._unsynced_ids.pop()
                if blob_id in self._failed_writeback_ids:
                    self._rewrite_blob(blob_id)
                try:
                    fsync_path(self.get_path(blob_id))
                except OSError as error:
                    self._unsynced_ids.append(blob_id)
                    if error.errno in _WRITEBACK_ERRNOS:
                        self._failed_writeback_ids.add(blob_id)
                    raise
                self._synced_ids.append(blob_id)
            if not self._is_directory_synced:
                fsync_path(self._directory)
                self._is_directory_synced = True
            synced_ids = self._synced_ids
            self._synced_ids = []
            return synced_ids

    @contextlib.contextmanager
    def open_blob(self, blob_id: int) -> Iterator[int]:
        """Yield a read-only descriptor for a blob. Raise CorruptContentError if it is missing."""
        try:
            fd = os.open(self.get_path(blob_id), os.O_RDONLY)
        except FileNotFoundError:
            raise CorruptContentError(missing=True) from None
        with closing_fd(fd):
            yield fd

    def compute_digest(self, blob_id: int) -> bytes:
        """Hash a blob, which is slow. A missing blob gets a digest that no content has."""
        with contextlib.suppress(CorruptContentError), self.open_blob(blob_id) as fd:
            return compute_file_digest(fd)
        return INVALID_BLOB_DIGEST

    def verify_blob(self, blob_id: int, row: BlobRow | None) -> None:
        """Raise CorruptContentError unless a blob has the size in `row`, and its digest if `row` has one."""
        with self.open_blob(blob_id) as fd:
            if row is None or os.fstat(fd).st_size != row.size:
                raise CorruptContentError(missing=False)
            if row.digest and compute_file_digest(fd) != row.digest:
                raise CorruptContentError(missing=False)

    def _rewrite_blob(self, blob_id: int) -> None:
        """Mark a blob's pages dirty again after a failed fsync. This saves its content if they are still cached."""
        with (
            suppress_os_errors(f"rewriting blob {blob_id}", errno.ENOENT),
            closing_fd(os.open(self.get_path(blob_id), os.O_RDWR)) as fd,
        ):
            for offset, block in iter_data_blocks(fd):
                write_all(fd, block, offset)

    def _write_copy(self, source_fd: int, blob_id: int) -> None:
        try:
            with closing_fd(os.open(self.get_path(blob_id), os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)) as target_fd:
                copy_file(source_fd, target_fd)
        except OSError:
            self.remove_blob(blob_id)
            raise

    def _link_if_equal(self, fd: int, candidate_id: int, blob_id: int) -> bool:
        """Link `blob_id` to `candidate_id` if that is another inode with the bytes of `fd`. Return whether it was."""
        with (
            contextlib.suppress(CorruptContentError),
            suppress_os_errors("deduplicating a blob", *_LINK_ERRNOS),
            self.open_blob(candidate_id) as candidate_fd,
        ):
            if not os.path.sameopenfile(fd, candidate_fd) and has_same_content(fd, candidate_fd):
                os.link(self.get_path(candidate_id), self.get_path(blob_id))
                return True
        return False
