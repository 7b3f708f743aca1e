"""Record an operation that another process performs, and whose result is known only from the paths afterwards."""

import os

import msgspec

from turnback.store.capture.post_images import CapturedPath
from turnback.store.capture.pre_images import PreImageWriter
from turnback.store.capture.recorder import Recorder
from turnback.store.linux.backing_tree import PathHandle
from turnback.store.records import (
    CancelEntry,
    ChangeRecord,
    ExchangeRecord,
    Image,
    PostImageEntry,
    RenameEntry,
    StatSignature,
    StepRecord,
    get_stat_signature,
)

NO_DIRECTORY_FD = -1  # a handle with this descriptor is resolved by its path


class ChangedPath(msgspec.Struct, gc=False):
    """A path of the operation, with its signatures just before it and, once it is finished, after it."""

    handle: PathHandle
    capture: CapturedPath
    old_signature: StatSignature | None
    new_signature: StatSignature | None = None


class ExternalChange:
    """Capture the paths, let the operation run, and then call `finish` or `cancel`. Several can be in progress.

    The handles must stay valid until then. A `capture_*` method that raises leaves the caller to `cancel`.
    """

    def __init__(self, recorder: Recorder, step: StepRecord) -> None:
        self.step = step
        self.paths: list[ChangedPath] = []
        self._recorder = recorder
        self._post_images = recorder.post_images
        self._log = recorder.store.log
        self._pre_images = PreImageWriter(recorder.store, recorder.tree, recorder.post_images, recorder.copy_cache)
        self._pre_images.program = recorder.program
        self._image_paths: list[ChangedPath] = []  # those that `_pre_images` does not know
        self._exchange: tuple[ExchangeRecord, PathHandle, PathHandle] | None = None

    def capture_path(
        self, handle: PathHandle, stat_result: os.stat_result | None, *, unlinking: bool = False
    ) -> CapturedPath:
        """Save a path whose content the operation does not write, unless the step has done so already."""
        is_unattributed_deletion = unlinking and not self.step.owners
        capture = self._pre_images.capture_path(
            self.step, handle, stat_result, unlinking=unlinking, content_optional=is_unattributed_deletion
        )
        signature = get_signature(stat_result)
        if unlinking and signature is not None and signature.is_large:  # linking it as a blob changes its ctime
            signature = get_signature(handle.lstat())
        self.paths.append(ChangedPath(handle, capture, signature))
        return capture

    def reuse_full_capture(self, handle: PathHandle, signature: StatSignature) -> CapturedPath | None:
        """Add a path to the operation if the step has saved it in full, and return that capture."""
        capture = self._post_images.find_capture(handle.key, self.step.id, signature)
        if capture is None or capture.saved_blocks is not None:
            return None
        self.paths.append(ChangedPath(handle, capture, signature))
        return capture

    def capture_image(self, handle: PathHandle, image: Image) -> CapturedPath:
        """Log `image`, which has all of a file's content, as the pre-image of `handle`."""
        store = self._recorder.store
        capture = CapturedPath(store.next_seq(), self.step.id, handle.path, image.signature, existed=True)
        try:
            record = ChangeRecord(capture.seq, self.step.id, handle.path, image, program=self._pre_images.program)
            self._pre_images.append_record(record)
        except OSError:
            if image.blob_id:
                store.blobs.remove_blob(image.blob_id)
            raise
        self._post_images.add_capture(handle.key, capture)
        self.paths.append(ChangedPath(handle, capture, image.signature))
        self._image_paths.append(self.paths[-1])
        return capture

    def release_last_handle(self) -> None:
        """Let the caller close the directory of the path that it has captured last, which must not be `unlinking`."""
        self.paths[-1].handle = self.paths[-1].handle._replace(directory_fd=NO_DIRECTORY_FD)

    def needs_exchange_record(self, source: PathHandle, signature: StatSignature) -> bool:
        """See `Recorder.needs_exchange_record`."""
        return self._recorder.needs_exchange_record(self.step, source, signature)

    def capture_exchange(
        self, source: PathHandle, target: PathHandle, signature: StatSignature, target_signature: StatSignature | None
    ) -> None:
        """Log that `source` and `target` exchange their entries. A `target` that is replaced is captured first."""
        seq = self._recorder.store.next_seq()
        record = ExchangeRecord(seq, self.step.id, source.path, target.path, signature, target_signature)
        record.program = self._pre_images.program
        self._pre_images.append_record(record)
        self._exchange = (record, source, target)

    def finish(self, *, is_in_place: bool = False, may_cancel: bool = True) -> bool:
        """Set the post-images, once the operation has returned. If it had no effect, cancel it and return False.

        Unless `is_in_place`, the operation adds or removes entries, so a directory's times do not show its effect.
        """
        if self._exchange is not None:
            return self._finish_exchange(*self._exchange)
        has_effect = False
        for path in self.paths:
            signature = path.new_signature = self._read_signature(path.handle)
            if signature != path.old_signature and (is_in_place or not _is_same_directory(signature, path)):
                has_effect = True
        if may_cancel and not has_effect:
            self.cancel()
            return False
        for path in self.paths:
            self._post_images.set_signature(path.capture, path.new_signature)
        self._release_replaced_inodes()
        return True

    def set_post_image(self, capture: CapturedPath, stat_result: os.stat_result) -> None:
        """Instead of `finish`, for a caller that has read the result itself."""
        self._post_images.set_signature(capture, get_stat_signature(stat_result))

    def link_rename(self) -> None:
        """After `finish`, record that the operation's two paths are the source and the target of a file's rename."""
        source, target = (path.capture for path in self.paths)
        if source.existed:  # a temporary file has no history to follow
            self._log.enqueue(RenameEntry(source.seq, target.seq))

    def cancel(self) -> None:
        """Cancel the records that this operation has added."""
        if self._exchange is not None:
            self._log.enqueue(CancelEntry(self._exchange[0].seq))
        for path in self._image_paths:  # the checkpoint deletes their blobs
            self._post_images.cancel_capture(path.handle.key, path.capture)
            self._log.enqueue(CancelEntry(path.capture.seq))
        self._pre_images.cancel_operation()

    def _finish_exchange(self, record: ExchangeRecord, source: PathHandle, target: PathHandle) -> bool:
        new_source = self._read_signature(source)
        if new_source and record.source_signature and new_source.inode == record.source_signature.inode:
            self.cancel()
            return False
        self._log.enqueue(PostImageEntry(record.seq, None))
        self.record_signature_update(record.source_signature, self._read_signature(target))
        self.record_signature_update(record.target_signature, new_source)
        for path in self.paths:
            self._post_images.set_signature(path.capture, None)
        self._post_images.invalidate_capture(source.key)
        self._post_images.invalidate_capture(target.key)
        self._release_replaced_inodes()
        return True

    def record_signature_update(self, old: StatSignature | None, new: StatSignature | None) -> None:
        """Record that a link, an unlink or a rename has changed an inode's ctime, if nothing else has changed."""
        if old is None or new is None:
            return
        if new == StatSignature(old.mode, old.uid, old.gid, old.size, old.mtime_ns, new.ctime_ns, old.inode):
            self._post_images.record_signature_update(old, new)

    def _release_replaced_inodes(self) -> None:
        for path in self.paths:
            if path.old_signature is not None and path.old_signature.is_large:
                self._recorder.copy_cache.drop_copies(path.old_signature.inode)
                if path.new_signature is None or path.new_signature.inode != path.old_signature.inode:
                    self._pre_images.restrict_blob_modes()

    def read_stat_result(self, handle: PathHandle) -> os.stat_result | None:
        """Return the current attributes of a captured path, or None if it is absent."""
        if handle.directory_fd != NO_DIRECTORY_FD:
            try:
                return handle.lstat()
            except PermissionError:  # the parent's mode has changed, which `stat_path` overcomes
                pass
        return self._recorder.tree.stat_path(handle.path)

    def _read_signature(self, handle: PathHandle) -> StatSignature | None:
        return get_signature(self.read_stat_result(handle))


def get_signature(stat_result: os.stat_result | None) -> StatSignature | None:
    """Return the signature of a path, which is None if it is absent."""
    return None if stat_result is None else get_stat_signature(stat_result)


def _is_same_directory(signature: StatSignature | None, path: ChangedPath) -> bool:
    old = path.old_signature
    return bool(
        signature and old and signature.is_directory and (signature.inode, signature.mode) == (old.inode, old.mode)
    )
