"""Read and compare versions, from the workspace and from the store. Neither is modified."""

import contextlib
import functools
import logging
import os
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence

from turnback.restore.errors import ConcurrentModificationError, ContentUnavailableError
from turnback.restore.history.versions import BlobRef, Content, Version, WorkspaceFile
from turnback.restore.reasons import Reason
from turnback.store.errors import TurnbackError
from turnback.store.linux.backing_tree import BackingTree
from turnback.store.linux.files import NOT_FOUND_ERRNOS, NOT_FOUND_ERRORS, PERMISSION_ERRNOS, closing_fd, get_proc_path
from turnback.store.records import (
    BLOCK_BYTES,
    MAX_SMALL_FILE_BYTES,
    ChangeRecord,
    ContentKind,
    Image,
    StatSignature,
    get_stat_signature,
)
from turnback.store.storage.blobs import BlobStore
from turnback.store.storage.blocks import DIGEST_BYTES, compute_digest
from turnback.store.storage.images import read_metadata_image
from turnback.store.storage.tables import Transaction

logger = logging.getLogger(__name__)

# What reading a version raises. A caller that continues without the content calls `log_read_error`.
READ_ERRORS = (TurnbackError, OSError)


def log_read_error(operation: str, error: TurnbackError | OSError) -> None:
    """Log one of `READ_ERRORS`: at debug level if normal use can cause it, otherwise as a warning."""
    if isinstance(error, OSError):
        is_expected = error.errno in (*NOT_FOUND_ERRNOS, *PERMISSION_ERRNOS)
    else:
        is_expected = isinstance(error, ContentUnavailableError | ConcurrentModificationError)
    logger.log(logging.DEBUG if is_expected else logging.WARNING, "%s failed: %s", operation, error)


class VersionReader:
    """All the reading that planning and diffs need. Valid only as long as `transaction` is open.

    `is_unchanged(earlier, current)` says whether two signatures denote the same state of an inode.
    """

    def __init__(
        self,
        backing_tree: BackingTree,
        transaction: Transaction,
        blob_store: BlobStore,
        is_unchanged: Callable[[StatSignature, StatSignature], bool],
    ) -> None:
        self.transaction = transaction
        self.absent_path_parents: set[bytes] = set()  # of the paths that `get_current_version` has found absent
        self._backing_tree = backing_tree
        self._blob_store = blob_store
        self._is_unchanged = is_unchanged
        self._digest_cache: weakref.WeakKeyDictionary[Content, dict[int, bytes]] = weakref.WeakKeyDictionary()

    @functools.cached_property
    def workspace_path(self) -> bytes:
        """The absolute path of the backing directory, without symlinks or a trailing slash."""
        return os.fsencode(os.readlink(get_proc_path(self._backing_tree.root_fd))).rstrip(b"/")

    def get_current_version(self, path: bytes) -> Version | None:
        """Return the version at `path` in the workspace, or None if it is absent. File content is read on demand."""
        try:
            with self._backing_tree.open_parent(path) as handle:
                stat_result = handle.lstat()
                image = stat_result and read_metadata_image(self._backing_tree, handle, stat_result, ContentKind.FULL)
        except NOT_FOUND_ERRORS:
            image = None
        if not image:
            self.absent_path_parents.add(path.rpartition(b"/")[0])
            return None
        signature = image.signature
        content = Content(signature.size, WorkspaceFile(path, signature)) if signature.is_regular else None
        return Version(signature, image.link_count, image.device, image.symlink_target, image.xattrs, content)

    def get_pre_image(self, seq: int) -> Image:
        """Return the pre-image of the change `seq`, which this transaction is known to have."""
        record = self.transaction.records.get(seq)
        assert isinstance(record, ChangeRecord)
        assert record.pre_image is not None
        return record.pre_image

    def list_entry_names(self, path: bytes) -> list[bytes]:
        """Return the names in the workspace directory `path`, or an empty list if there is no such directory."""
        try:
            return [name for name, _, _ in self._backing_tree.list_directory(path)]
        except NOT_FOUND_ERRORS:
            return []

    def stat_entries(self, path: bytes) -> dict[bytes, os.stat_result]:
        """Return the attributes of each entry of the workspace directory `path`, by name. Raises OSError."""
        return self._backing_tree.stat_entries(path)

    @functools.cached_property
    def paths_by_inode(self) -> dict[int, list[bytes]]:
        """The paths of each inode in the workspace. The first use walks the entire tree."""
        return self._backing_tree.index_paths_by_inode()

    @contextlib.contextmanager
    def open_source(self, source: WorkspaceFile | BlobRef) -> Iterator[int]:
        """Yield a read-only descriptor. On exit, raise ConcurrentModificationError if a workspace file has changed."""
        if isinstance(source, BlobRef):
            with self._blob_store.open_blob(source.blob_id) as fd:
                yield fd
            return
        with self._backing_tree.open_parent(source.path) as handle:
            fd = self._backing_tree.open_file(handle, os.O_RDONLY)
        with closing_fd(fd):
            yield fd
            if not self._is_unchanged(source.signature, get_stat_signature(os.fstat(fd))):
                raise ConcurrentModificationError(source.path)

    def verify_blob(self, blob: BlobRef) -> None:
        """Raise CorruptionError unless `blob` has its recorded size and digest."""
        self._blob_store.verify_blob(blob.blob_id, self.transaction.blobs.get(blob.blob_id))

    def read_blocks(self, content: Content, indexes: Iterable[int]) -> Iterator[bytes]:
        """Yield the blocks of `content` at `indexes`. Raises one of `READ_ERRORS`."""
        source, block_keys = content.flattened
        if isinstance(source, Reason):
            raise ContentUnavailableError(source)
        source_file = source if isinstance(source, WorkspaceFile | BlobRef) else None
        with contextlib.nullcontext() if source_file is None else self.open_source(source_file) as fd:
            for index in indexes:
                offset = index * BLOCK_BYTES
                length = min(BLOCK_BYTES, content.size - offset)
                if fd is not None and index not in block_keys:
                    yield os.pread(fd, length, offset)
                elif isinstance(source, bytes) and index not in block_keys:
                    yield source[offset : offset + length]
                else:
                    yield self.transaction.blocks.get(block_keys[index])[:length]

    def read_bytes(self, version: Version | None) -> bytes:
        """Return a file's entire content or a symlink's target, else b"". Raises one of `READ_ERRORS`.

        The caller is responsible for limiting the size.
        """
        if version is None:
            return b""
        if reason := version.missing_reason:
            raise ContentUnavailableError(reason)
        if version.content is None:
            return version.symlink_target or b""
        return b"".join(self.read_blocks(version.content, range(version.content.block_count)))

    def are_versions_equal(self, left: Version | None, right: Version | None) -> bool:
        """Return whether two versions are equal, ignoring timestamps and inode numbers. False if that is unknown."""
        if left is None or right is None or left is right:
            return left is right
        left_signature = left.signature
        right_signature = right.signature
        if (
            left_signature.mode != right_signature.mode
            or left_signature.uid != right_signature.uid
            or left_signature.gid != right_signature.gid
        ):
            return False
        if left.xattrs is None or right.xattrs is None:
            return left_signature.is_directory or left_signature == right_signature
        if left.xattrs != right.xattrs or left.symlink_target != right.symlink_target or left.device != right.device:
            return False
        return self.are_contents_equal(left, right)

    def are_contents_equal(self, left: Version, right: Version) -> bool:
        """Return whether two versions have the same bytes or symlink target. False if either cannot be read."""
        if left.content is None or right.content is None:
            return left.content is right.content and left.symlink_target == right.symlink_target
        if left.content.size != right.content.size:
            return False
        try:
            if not (left.content.missing_reason or right.content.missing_reason):
                return self._are_blocks_equal(left.content, right.content)
            if not (left.content.is_comparable and right.content.is_comparable):
                return left.signature == right.signature  # a last resort: a coarse ctime can hide a write
            return self.get_block_digests(left.content) == self.get_block_digests(right.content)
        except READ_ERRORS as error:
            log_read_error("comparing two versions", error)
            return False

    def compute_fingerprint(self, version: Version | None) -> Hashable:
        """Return a hash key that equal versions share. For a large file it depends on only the mode and the size."""
        if version is None:
            return None
        signature = version.signature
        if version.content is None:
            return signature.mode
        if signature.is_large:
            return signature.mode, signature.size
        try:
            return signature.mode, frozenset(self.get_block_digests(version.content).items())
        except READ_ERRORS as error:
            log_read_error("computing a fingerprint", error)
            return signature

    def get_block_digests(self, content: Content) -> dict[int, bytes]:
        """Return the recorded or computed digest of each block of `content`. Raises one of `READ_ERRORS`."""
        if content.block_digests is not None:
            return content.block_digests
        if content.digest_page_keys is not None:
            data = b"".join(map(self.transaction.blocks.get, content.digest_page_keys.values()))
            return dict(enumerate(data[offset : offset + DIGEST_BYTES] for offset in range(0, len(data), DIGEST_BYTES)))
        if content.size <= MAX_SMALL_FILE_BYTES:
            return self.compute_block_digests(content, range(content.block_count))
        if content not in self._digest_cache:
            self._digest_cache[content] = self.compute_block_digests(content, range(content.block_count))
        return self._digest_cache[content]

    def compute_block_digests(self, content: Content, indexes: Sequence[int]) -> dict[int, bytes]:
        """Return the digests of the blocks of `content` at `indexes`. Raises one of `READ_ERRORS`."""
        block_keys = content.flattened.block_keys
        last_index = content.block_count - 1  # its stored block can extend past the end of `content`
        digests = {
            index: block_keys[index][:DIGEST_BYTES] for index in indexes if index in block_keys and index < last_index
        }
        other_indexes = [index for index in indexes if index not in digests]
        return digests | dict(
            zip(other_indexes, map(compute_digest, self.read_blocks(content, other_indexes)), strict=True)
        )

    def _are_blocks_equal(self, left: Content, right: Content) -> bool:
        left_source, left_keys = left.flattened
        right_source, right_keys = right.flattened
        candidate_indexes = (
            left_keys.keys() | right_keys.keys() if left_source == right_source else range(left.block_count)
        )
        # Blocks that both have in the store, under different keys, most likely differ, so they are compared first.
        indexes = sorted(
            (
                index
                for index in candidate_indexes
                if index not in left_keys or left_keys[index] != right_keys.get(index)
            ),
            key=lambda index: (index not in left_keys or index not in right_keys, index),
        )
        block_pairs = zip(self.read_blocks(left, indexes), self.read_blocks(right, indexes), strict=True)
        return all(left_block == right_block for left_block, right_block in block_pairs)
