"""Choose the kind of pre-image that a change needs, log it, and cancel it if the change fails.

| the path                                               | its pre-image                                      |
|--------------------------------------------------------|----------------------------------------------------|
| already captured in full by the step                   | none                                               |
| deleted by no session while space is low               | DROPPED                                            |
| anything but a large file                              | FULL                                               |
| a large file that is unlinked or mostly overwritten    | BLOB: the inode itself if possible, or else a copy |
| a large file that a restore changes in less than half  | PARTIAL: the blocks that differ                    |
| a large file otherwise                                 | PARTIAL: the affected blocks not yet saved         |
"""

import itertools
import os
from typing import NamedTuple

import msgspec

from turnback.store.capture.block_delta import find_block_delta
from turnback.store.capture.copy_cache import CopyCache
from turnback.store.capture.errors import CopyRequired, convert_store_error
from turnback.store.capture.post_images import CapturedPath, PostImageTracker
from turnback.store.linux.backing_tree import BackingTree, PathHandle
from turnback.store.linux.files import NO_SPACE_ERRNOS, closing_fd, get_allocated_bytes, suppress_os_errors
from turnback.store.records import (
    BLOCK_BYTES,
    MAX_SMALL_FILE_BYTES,
    CancelEntry,
    ChangeRecord,
    ContentKind,
    ExchangeRecord,
    Image,
    StepRecord,
    get_stat_signature,
)
from turnback.store.storage.images import read_full_image, read_metadata_image, read_partial_image
from turnback.store.store import Store

type ByteRange = tuple[int, int]  # start, and exclusive end

EMPTY_RANGE: ByteRange = (0, 0)
# Above this size, one copy on a worker thread is cheaper than blocks in the log.
_MAX_PARTIAL_IMAGE_BYTES = 16 << 20
_BLOCKS_PER_RECORD = 64


class _BlobImage(NamedTuple):
    image: Image
    must_link_inode: bool  # the blob does not exist yet, and is to be the file's own inode


def overwrites_most(byte_range: ByteRange, size: int) -> bool:
    """Return whether `byte_range` covers so much of a large file of `size` that its pre-image should be a blob."""
    start, end = byte_range
    return min(end, size) - start > min(_MAX_PARTIAL_IMAGE_BYTES, size // 2)


class PreImageWriter:
    """Logs the pre-images of one operation at a time. An operation may capture several paths."""

    def __init__(self, store: Store, tree: BackingTree, post_images: PostImageTracker, copy_cache: CopyCache) -> None:
        self._store = store
        self._tree = tree
        self._post_images = post_images
        self._copy_cache = copy_cache
        self.program = ""
        self._operation_records: list[tuple[PathHandle, CapturedPath, Image | None]] = []

    def begin_operation(self) -> None:
        """Start an operation. The records of the previous one can no longer be cancelled."""
        self._operation_records.clear()

    def cancel_operation(self) -> None:
        """Cancel the records of the current operation, which did not happen."""
        while self._operation_records:
            handle, capture, image = self._operation_records.pop()
            self._post_images.cancel_capture(handle.key, capture)
            self._store.log.enqueue(CancelEntry(capture.seq))
            if image is not None and image.blob_id:
                self._store.blobs.remove_blob(image.blob_id)
                if (stat_result := handle.lstat()) is not None:  # linking and unlinking the blob changed its ctime
                    self._post_images.record_signature_update(image.signature, get_stat_signature(stat_result))
        self.flush()

    def restrict_blob_modes(self) -> None:
        """Set the current operation's blobs to mode 600, now that their inodes have no name in the workspace."""
        for _, _, image in self._operation_records:
            if image is not None and image.blob_id:
                self._store.blobs.get_path(image.blob_id).chmod(0o600)

    def flush(self) -> None:
        """Write the queued entries to the log. If that fails they stay queued, and `Store.sync` reports it."""
        self._post_images.enqueue_signatures()
        with suppress_os_errors("writing queued log entries", *NO_SPACE_ERRNOS):
            self._store.log.append()

    def capture_path(
        self,
        step: StepRecord,
        handle: PathHandle,
        stat_result: os.stat_result | None,
        byte_range: ByteRange = EMPTY_RANGE,
        *,
        unlinking: bool = False,
        content_optional: bool = False,
    ) -> CapturedPath:
        """Log as much of a path's state as `step` has not saved yet. On an error, cancel the whole operation.

        `stat_result` is None if the path is absent. The change may destroy `byte_range`, or if `unlinking`, remove
        this name from its inode. With `content_optional`, it must succeed even if the content does not fit.
        """
        signature = None if stat_result is None else get_stat_signature(stat_result)
        earlier = self._post_images.find_capture(handle.key, step.id, signature)
        if earlier is not None and earlier.saved_blocks is None:
            return earlier
        capture = CapturedPath(0, step.id, handle.path, signature, existed=signature is not None)
        must_link_inode = False
        try:
            if stat_result is None or signature is None:
                image = None
            elif content_optional and signature.is_regular and self._store.disk_space.should_drop_deleted_content():
                image = read_metadata_image(self._tree, handle, stat_result, ContentKind.DROPPED)
            elif not signature.is_large:
                image = read_full_image(self._tree, handle, stat_result)
            elif unlinking or overwrites_most(byte_range, signature.size):
                image, must_link_inode = self._prepare_blob_image(
                    handle, stat_result, unlinking=unlinking, content_optional=content_optional
                )
            else:
                block_indexes = _start_partial_capture(capture, earlier, byte_range, signature.size)
                if earlier is not None and not block_indexes:
                    return earlier
                image = read_partial_image(self._tree, handle, stat_result, block_indexes)
            capture.seq = self._store.next_seq()
            self._operation_records.append((handle, capture, image))
            record = ChangeRecord(capture.seq, step.id, handle.path, image, program=self.program)
            self.append_record(record, use_reserve=step.restore is not None, may_defer=content_optional)
            # Linking changes the file's ctime, so it must follow the record by which crash recovery explains that.
            if must_link_inode and image is not None and not self._store.blobs.link_inode(handle, image.blob_id):
                raise CopyRequired(self._copy_cache.request_copy(handle, image.signature.inode))
        except OSError, CopyRequired:
            self.cancel_operation()
            raise
        if capture.saved_blocks is not None and image is not None:
            capture.saved_blocks.update(image.blocks)
        self._post_images.add_capture(handle.key, capture)
        return capture

    def capture_replaced_path(
        self, step: StepRecord, handle: PathHandle, stat_result: os.stat_result | None, replacement: PathHandle
    ) -> CapturedPath:
        """Like `capture_path`, for a restore that is about to rename `replacement`, if that exists, over `handle`."""
        signature = None if stat_result is None else get_stat_signature(stat_result)
        if signature is not None and signature.is_large and not self._copy_cache.find_copy(signature.inode):
            try:
                block_indexes = find_block_delta(self._tree, handle, signature, replacement)
            except OSError:
                self.cancel_operation()
                raise
            stat_result = handle.lstat()  # the comparison is slow, and out-of-band writes continue
            if (
                block_indexes is not None
                and stat_result is not None
                and self._post_images.is_same_state(signature, get_stat_signature(stat_result))
                and not self._store.disk_space.is_low(after_bytes=len(block_indexes) * BLOCK_BYTES)
            ):
                return self._capture_blocks(step, handle, stat_result, block_indexes)
        return self.capture_path(step, handle, stat_result, unlinking=True)

    def _capture_blocks(
        self, step: StepRecord, handle: PathHandle, stat_result: os.stat_result, block_indexes: list[int]
    ) -> CapturedPath:
        signature = get_stat_signature(stat_result)
        batches = list(itertools.batched(block_indexes, _BLOCKS_PER_RECORD, strict=False)) or [()]
        try:
            for batch in batches:
                capture = CapturedPath(self._store.next_seq(), step.id, handle.path, signature, existed=True)
                image = read_partial_image(self._tree, handle, stat_result, list(batch))
                self._operation_records.append((handle, capture, None))
                self.append_record(ChangeRecord(capture.seq, step.id, handle.path, image), use_reserve=True)
                if batch is not batches[-1]:  # the replacement is the last record's post-image
                    self._post_images.set_signature(capture, signature)
            self._store.sync()  # with only some of these records, the pre-image would be wrong
        except OSError:
            self.cancel_operation()
            raise
        self._post_images.add_capture(None, capture)
        return capture

    def append_record(
        self, record: ChangeRecord | ExchangeRecord, *, use_reserve: bool = False, may_defer: bool = False
    ) -> None:
        """Write `record` to the log, or raise StoreFullError or EIO.

        With `may_defer`, a record that does not fit even with the reserve is queued: a user must always be able to
        delete a file, and the record is then written into the space that this frees.
        """
        self._post_images.enqueue_signatures()
        log = self._store.log
        try:
            if use_reserve or may_defer:
                self._store.disk_space.run_with_reserve(lambda: log.append(record))
            else:
                log.append(record)
        except OSError as error:
            if not (may_defer and error.errno in NO_SPACE_ERRNOS):
                raise convert_store_error(error, _get_required_bytes(record)) from None
            log.enqueue(record)

    def _prepare_blob_image(
        self, handle: PathHandle, stat_result: os.stat_result, *, unlinking: bool, content_optional: bool
    ) -> _BlobImage:
        image = read_metadata_image(self._tree, handle, stat_result, ContentKind.BLOB)
        image.blob_id = self._store.next_seq()
        if copy_id := self._copy_cache.find_copy(stat_result.st_ino):
            try:
                size = self._store.blobs.link_blob(copy_id, image.blob_id)
            except OSError as error:
                raise convert_store_error(error) from None
            image.signature = msgspec.structs.replace(image.signature, size=size)  # it may have grown out-of-band
            return _BlobImage(image, must_link_inode=False)
        with closing_fd(self._tree.open_file(handle, os.O_RDONLY)) as fd:
            if unlinking and self._store.blobs.can_link_inode(fd):
                return _BlobImage(image, must_link_inode=True)
        if content_optional and self._store.disk_space.is_low(after_bytes=get_allocated_bytes(stat_result)):
            image = read_metadata_image(self._tree, handle, stat_result, ContentKind.DROPPED)
            return _BlobImage(image, must_link_inode=False)
        raise CopyRequired(self._copy_cache.request_copy(handle, stat_result.st_ino))


def _start_partial_capture(
    capture: CapturedPath, earlier: CapturedPath | None, byte_range: ByteRange, size: int
) -> list[int]:
    """Make `capture` continue the step's `earlier` one. Return the indexes of the unsaved blocks in `byte_range`."""
    saved_blocks = set() if earlier is None or earlier.saved_blocks is None else earlier.saved_blocks
    capture.saved_blocks = saved_blocks
    capture.original_size = size if earlier is None else earlier.original_size
    start = byte_range[0]
    end = min(byte_range[1], size, capture.original_size)
    if start >= end:
        return []
    return [index for index in range(start // BLOCK_BYTES, (end - 1) // BLOCK_BYTES + 1) if index not in saved_blocks]


def _get_required_bytes(record: ChangeRecord | ExchangeRecord) -> int:
    """Return the `required_bytes` of a StoreFullError for `record`."""
    if not isinstance(record, ChangeRecord) or record.pre_image is None:
        return 0
    content_bytes = sum(map(len, record.pre_image.blocks.values()))
    return content_bytes if content_bytes > MAX_SMALL_FILE_BYTES else 0
