"""The whole state of a file that is about to be written with no notice of which blocks.

A large file's snapshot is a *base*, which is a blob that no record refers to, under the blocks that differ from it.
Each pre-image is a link to that base, so the unchanged blocks take disk space once.
"""

import contextlib
import itertools
import math
import os
import time
from collections.abc import Mapping
from typing import NamedTuple

import msgspec

from turnback.store.capture.errors import CopyInProgress, WouldBlock, convert_store_error
from turnback.store.errors import CorruptContentError
from turnback.store.linux.backing_tree import BackingTree, PathHandle
from turnback.store.linux.files import closing_fd, get_allocated_bytes
from turnback.store.linux.sparse import iter_changed_blocks
from turnback.store.records import BLOCK_BYTES, ContentKind, Image, get_stat_signature
from turnback.store.storage.blocks import split_blocks
from turnback.store.storage.images import read_full_image, read_metadata_image
from turnback.store.store import Store

_MAX_DELTA_BLOCKS = (32 << 20) // BLOCK_BYTES  # they are held in memory, and logged with each pre-image
_MAX_RECENT_BASES = 8
_EXPIRY_SECONDS = 1.0


class BaseBlob:
    """The blob `id`, which is deleted with the last reference."""

    def __init__(self, store: Store) -> None:
        self._blobs = store.blobs
        self.id = store.next_seq()

    def __del__(self) -> None:
        self._blobs.remove_blob(self.id)


class FileSnapshot(NamedTuple):
    """A pre-image that can be logged any number of times. If it has a `base`, `image` still lacks its blob id."""

    image: Image
    base: BaseBlob | None = None


class SnapshotRequired(WouldBlock):
    """Large files must be read first. The catcher calls `SnapshotCache.prepare_snapshot` for each."""

    def __init__(self, paths_by_inode: Mapping[int, bytes]) -> None:
        super().__init__(paths_by_inode)
        self.paths_by_inode = paths_by_inode


class SnapshotCache:
    """Any thread may call `prepare_snapshot`. The other methods belong to the recorder's thread."""

    def __init__(self, store: Store, tree: BackingTree) -> None:
        self._store = store
        self._tree = tree
        self.pending_inodes: set[int] = set()  # the caller of `prepare_snapshot` adds its inode for the duration
        self._prepared: dict[int, FileSnapshot] = {}  # by inode
        self._expiry_time = 0.0
        self._recent_bases: dict[int, BaseBlob] = {}  # by inode, oldest first

    def get_snapshot(self, handle: PathHandle, stat_result: os.stat_result) -> FileSnapshot:
        """Return the state of a regular file, or raise WouldBlock. A large one's may be older than `stat_result`."""
        if not get_stat_signature(stat_result).is_large:
            return FileSnapshot(read_full_image(self._tree, handle, stat_result))
        self.require_snapshots({handle.path: stat_result})
        return self._prepared[stat_result.st_ino]

    def require_snapshots(self, stat_results: Mapping[bytes, os.stat_result]) -> None:
        """Raise WouldBlock unless `get_snapshot` would return at once for each of the paths."""
        paths = {result.st_ino: path for path, result in stat_results.items() if get_stat_signature(result).is_large}
        for inode in self.pending_inodes.intersection(paths):
            raise CopyInProgress(inode)
        if missing_paths := {inode: path for inode, path in paths.items() if inode not in self._prepared}:
            raise SnapshotRequired(missing_paths)

    def discard_snapshot(self, inode: int) -> None:
        """Forget the prepared snapshot of `inode`, which has been used or is about to be outdated."""
        self._prepared.pop(inode, None)

    def drop_expired(self) -> None:
        """Forget the prepared snapshots whose change was not retried in time."""
        if self._prepared and not self.pending_inodes and time.monotonic() > self._expiry_time:
            self._prepared.clear()

    def drop_unused_bases(self) -> None:
        """Delete every base that no snapshot refers to."""
        self._recent_bases.clear()

    def clear(self) -> None:
        """The same, after forgetting the prepared snapshots."""
        self._prepared.clear()
        self.drop_unused_bases()

    def prepare_snapshot(self, path: bytes) -> None:
        """Read the file at `path` for `get_snapshot`. This is slow. Raises StoreFullError or OSError."""
        with self._tree.open_parent(path) as handle, closing_fd(self._tree.open_file(handle, os.O_RDONLY)) as fd:
            stat_result = os.fstat(fd)
            image = read_metadata_image(self._tree, handle, stat_result, ContentKind.BLOB)
            try:
                base, image.blocks = self._save_content(fd, stat_result)
            except OSError as error:
                raise convert_store_error(error, get_allocated_bytes(stat_result)) from None
        self._recent_bases[stat_result.st_ino] = base
        for inode in list(self._recent_bases)[:-_MAX_RECENT_BASES]:
            self._recent_bases.pop(inode, None)
        self._expiry_time = time.monotonic() + _EXPIRY_SECONDS
        self._prepared[stat_result.st_ino] = FileSnapshot(image, base)

    def link_image(self, snapshot: FileSnapshot) -> Image:
        """Return the image of `snapshot` for one record, with a blob of its own if it has a base."""
        if snapshot.base is None:
            return snapshot.image
        blob_id = self._store.next_seq()
        try:
            blob_size = self._store.blobs.link_blob(snapshot.base.id, blob_id)
        except OSError as error:
            raise convert_store_error(error) from None
        return msgspec.structs.replace(snapshot.image, blob_id=blob_id, blob_size=blob_size)

    def has_same_content(self, snapshot: FileSnapshot, fd: int) -> bool:
        """Return whether `fd`, which has the size of `snapshot`, has its bytes. For a large file this is slow."""
        size = snapshot.image.signature.size
        if snapshot.base is None:
            return split_blocks(os.pread(fd, size, 0)) == snapshot.image.blocks
        return self._read_delta(fd, size, snapshot.base.id) == snapshot.image.blocks

    def _save_content(self, fd: int, stat_result: os.stat_result) -> tuple[BaseBlob, dict[int, bytes]]:
        size = stat_result.st_size
        base = self._recent_bases.pop(stat_result.st_ino, None) or self._link_similar_blob(size)
        if base is not None and (delta := self._read_delta(fd, size, base.id)) is not None:
            return base, delta
        base = BaseBlob(self._store)
        self._store.blobs.copy_from_fd(fd, base.id)
        if self._store.blobs.get_path(base.id).stat().st_size < size:  # it was truncated meanwhile
            return base, self._read_delta(fd, size, base.id) or {}
        return base, {}

    def _link_similar_blob(self, size: int) -> BaseBlob | None:
        """Return a blob of about `size` bytes, which may be an earlier version of the file from an earlier run."""
        blobs = self._store.blobs
        if blob_id := blobs.find_similar_blob(size, min(size // 2, _MAX_DELTA_BLOCKS * BLOCK_BYTES)):
            base = BaseBlob(self._store)
            with contextlib.suppress(FileNotFoundError):
                os.link(blobs.get_path(blob_id), blobs.get_path(base.id))
                return base
        return None

    def _read_delta(self, fd: int, size: int, base_id: int) -> dict[int, bytes] | None:
        """Return the blocks in the first `size` bytes of `fd` that the blob lacks, or None if there are too many."""
        block_count = math.ceil(size / BLOCK_BYTES)
        max_count = min(block_count // 2, _MAX_DELTA_BLOCKS)
        with contextlib.suppress(CorruptContentError), self._store.blobs.open_blob(base_id) as base_fd:
            indexes = list(itertools.islice(iter_changed_blocks(fd, base_fd, block_count), max_count + 1))
            if len(indexes) <= max_count:
                offsets = {index: index * BLOCK_BYTES for index in indexes}
                return {index: os.pread(fd, min(BLOCK_BYTES, size - start), start) for index, start in offsets.items()}
        return None
