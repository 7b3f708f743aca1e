"""Changes to the backing directory, each performed only after its pre-image is in the intent log."""

import errno
import functools
import math
import os
import stat
import time
from collections.abc import Callable, Hashable, Sequence

from turnback.store.capture.copy_cache import CopyCache
from turnback.store.capture.errors import CopyInProgress, CopyRequired
from turnback.store.capture.post_images import CapturedPath, PostImageTracker
from turnback.store.capture.pre_images import EMPTY_RANGE, ByteRange, PreImageWriter, overwrites_most
from turnback.store.capture.swaps import EntrySwapper
from turnback.store.linux.backing_tree import BackingTree, PathHandle
from turnback.store.linux.syscalls import RENAME_EXCHANGE, RENAME_NOREPLACE, renameat2
from turnback.store.records import (
    CancelEntry,
    ExchangeRecord,
    Owner,
    PostImageEntry,
    RenameEntry,
    RestoreInfo,
    StatSignature,
    StepRecord,
    TemporaryFileEntry,
    get_stat_signature,
)
from turnback.store.store import Store

__all__ = ["EMPTY_RANGE", "ByteRange", "Recorder"]

_SET_ID_BITS = stat.S_ISUID | stat.S_ISGID


class Recorder:
    """Makes every change, for the mount and for restores. Only one thread at a time may use it.

    A method that changes a path may raise WouldBlock before it has changed anything. A `stat_result` argument is a
    fresh lstat of the handle that it accompanies.
    """

    def __init__(self, store: Store, tree: BackingTree) -> None:
        self.store = store
        self.tree = tree
        self.post_images = PostImageTracker(store, tree)
        self.copy_cache = CopyCache(store, tree)
        self._pre_images = PreImageWriter(store, tree, self.post_images, self.copy_cache)
        self.swapper = EntrySwapper(tree, self._pre_images, self.post_images, self.copy_cache)

    def begin_step(self, owners: tuple[Owner, ...], restore: RestoreInfo | None = None) -> StepRecord:
        """Open a step. Several can be open at once."""
        step = StepRecord(self.store.next_seq(), time.time(), owners, restore)
        self.store.log.enqueue(step)
        return step

    def end_step(self, step: StepRecord) -> None:
        """Close `step`. Its post-images have only signatures until `post_images.read_pending` reads them."""
        self.post_images.end_step(step.id)
        step.end_seq = self.store.next_seq()
        self.store.log.enqueue(step)

    @property
    def program(self) -> str:
        return self._pre_images.program

    def set_program(self, program: str) -> None:
        """Name the process that makes the following changes."""
        self._pre_images.program = program

    def flush(self) -> None:
        """Write all that is known about the changes so far to the log. On a full disk it stays queued."""
        self._pre_images.flush()

    def create_entry(
        self, step: StepRecord, handle: PathHandle, create_callback: Callable[[], object]
    ) -> os.stat_result:
        """Record that `handle` is absent, call `create_callback`, and return the new entry's attributes."""
        if os.access(handle.name, os.F_OK, dir_fd=handle.directory_fd, follow_symlinks=False):
            raise OSError(errno.EEXIST, os.strerror(errno.EEXIST))
        self._pre_images.begin_operation()
        capture = self._pre_images.capture_path(step, handle, None)
        self._run_or_cancel(create_callback)
        stat_result = os.lstat(handle.name, dir_fd=handle.directory_fd)
        self.post_images.set_signature(capture, get_stat_signature(stat_result))
        return stat_result

    def link_inode(
        self, step: StepRecord, source_proc_path: bytes, handle: PathHandle, *, source_key: Hashable = None
    ) -> os.stat_result:
        """Create `handle` as a hard link to the inode at `source_proc_path`, and return its attributes.

        `source_key` is the key of an existing name of that inode, if the caller has one.
        """
        old_signature = get_stat_signature(os.stat(source_proc_path))
        create_link = functools.partial(
            os.link, source_proc_path, handle.name, dst_dir_fd=handle.directory_fd, follow_symlinks=True
        )
        stat_result = self.create_entry(step, handle, create_link)
        other_capture = self._find_full_capture(step, source_key, old_signature) if stat_result.st_nlink == 2 else None
        self._record_link_count_change(old_signature, stat_result, other_capture)
        return stat_result

    def modify_inode[Result](
        self,
        step: StepRecord,
        handles: Sequence[PathHandle],
        stat_result: os.stat_result,
        byte_range: ByteRange,
        operation: Callable[[], Result],
    ) -> tuple[Result, os.stat_result]:
        """Change an inode in place. Return the result of `operation` and the inode's new attributes.

        `handles` are all the names of the inode, and `byte_range` is the content that `operation` may destroy.
        """
        inode = stat_result.st_ino
        if step.restore is None and self._would_invalidate_copy(stat_result, byte_range):
            raise CopyInProgress(inode)
        self._pre_images.begin_operation()
        captures = [self._pre_images.capture_path(step, handle, stat_result, byte_range) for handle in handles]
        try:
            result = operation()
        finally:  # a failed write may have been partly applied, so its records are not cancelled
            stat_result = os.lstat(handles[0].name, dir_fd=handles[0].directory_fd)
            signature = get_stat_signature(stat_result)
            for capture in captures:
                self.post_images.set_signature(capture, signature)
            self.copy_cache.drop_copies(inode)
        return result, stat_result

    def modify_captured_file[Result](
        self, step: StepRecord, key: Hashable, fd: int, operation: Callable[[int], Result]
    ) -> tuple[Result, os.stat_result] | None:
        """The fast path of `modify_inode`, for a file with one name and no set-id bit that `step` has saved in full.

        For any other file, return None without calling `operation(fd)`.
        """
        stat_result = os.fstat(fd)
        capture = self.post_images.find_capture(key, step.id, get_stat_signature(stat_result))
        if capture is None or capture.saved_blocks is not None:
            return None
        if stat_result.st_nlink != 1 or stat_result.st_mode & _SET_ID_BITS:
            return None
        try:
            result = operation(fd)
        finally:
            stat_result = os.fstat(fd)
            self.post_images.set_signature(capture, get_stat_signature(stat_result))
        return result, stat_result

    def remove_entry(
        self, step: StepRecord, handle: PathHandle, stat_result: os.stat_result, *, other_key: Hashable = None
    ) -> None:
        """Unlink a file or remove an empty directory. An unattributed deletion never fails for lack of space.

        `other_key` is the key of another name of the inode, if the caller has one.
        """
        self._pre_images.begin_operation()
        is_unattributed = not step.owners and step.restore is None
        capture = self._pre_images.capture_path(
            step, handle, stat_result, unlinking=True, content_optional=is_unattributed
        )
        remove = os.rmdir if stat.S_ISDIR(stat_result.st_mode) else os.unlink
        other_capture = None
        if other_key is not None and stat_result.st_nlink == 2 and not capture.existed:
            other_capture = self._find_full_capture(step, other_key, get_stat_signature(stat_result))
        self._run_unlink(handle, stat_result, lambda: remove(handle.name, dir_fd=handle.directory_fd), other_capture)
        self.post_images.set_signature(capture, None)

    def log_temporary_file(self, path: bytes) -> None:
        """Record that a restore is about to create `path`, so that crash recovery deletes it."""
        self.store.disk_space.run_with_reserve(lambda: self.store.log.append(TemporaryFileEntry(path)))

    def install_temporary_file(self, step: StepRecord, temporary_name: bytes, handle: PathHandle) -> None:
        """Rename a restore's temporary file, which has no history, over `handle` in the same directory."""
        self._pre_images.begin_operation()
        directory_fd = handle.directory_fd
        replaced_stat = handle.lstat()
        old_signature = get_stat_signature(os.lstat(temporary_name, dir_fd=directory_fd))
        temporary_file = PathHandle(directory_fd, temporary_name, handle.path)
        capture = self._pre_images.capture_replaced_path(step, handle, replaced_stat, temporary_file)
        rename = functools.partial(renameat2, directory_fd, temporary_name, directory_fd, handle.name, 0)
        self._run_unlink(handle, replaced_stat, rename)
        self._record_rename_target(capture, handle, old_signature)

    def rename_entry(
        self, step: StepRecord, source: PathHandle, target: PathHandle, flags: int, *, force_exchange: bool = False
    ) -> None:
        """Rename `source` to `target` with the `flags` of renameat2.

        A small file's rename is recorded as two changes. Any other, or every one with `force_exchange`, is recorded
        as an exchange, which saves no content of `source`.
        """
        source_stat = os.lstat(source.name, dir_fd=source.directory_fd)
        target_stat = target.lstat()
        rename = functools.partial(renameat2, source.directory_fd, source.name, target.directory_fd, target.name, flags)
        if target_stat is not None and (flags & RENAME_NOREPLACE or os.path.samestat(source_stat, target_stat)):
            rename()  # fails, or does nothing
            return
        self._pre_images.begin_operation()
        signature = get_stat_signature(source_stat)
        if flags & RENAME_EXCHANGE:
            target_signature = None if target_stat is None else get_stat_signature(target_stat)
            self._run_exchange(step, source, target, signature, target_signature, rename)
        elif not (force_exchange or self.needs_exchange_record(step, source, signature)):
            source_capture = self._pre_images.capture_path(step, source, source_stat)
            target_capture = self._pre_images.capture_path(step, target, target_stat, unlinking=True)
            self._run_unlink(target, target_stat, rename)
            self.post_images.set_signature(source_capture, None)
            self._record_rename_target(target_capture, target, signature)
            if source_capture.existed:  # a temporary file has no history to follow
                self.store.log.enqueue(RenameEntry(source_capture.seq, target_capture.seq))
        elif target_stat is None:
            self._run_exchange(step, source, target, signature, None, rename)
        else:  # recorded as a deletion of the target, then an exchange with the absent path
            target_capture = self._pre_images.capture_path(step, target, target_stat, unlinking=True)
            replace_target = functools.partial(self._run_unlink, target, target_stat, rename)
            self._run_exchange(step, source, target, signature, None, replace_target)
            self.post_images.set_signature(target_capture, None)

    def exchange_absent_paths(self, step: StepRecord, source: bytes, target: bytes) -> None:
        """Append an ExchangeRecord for `source` and `target`, neither of which exists. No file is modified.

        This keeps path identity consistent when a restore reverses a rename.
        """
        record = ExchangeRecord(self.store.next_seq(), step.id, source, target, None, None, is_confirmed=True)
        self._pre_images.append_record(record)

    def capture_external_change(self, step: StepRecord, path: bytes) -> CapturedPath:
        """Save all of `path`, which another process is about to change with no mount. A large file is copied now.

        Until `finish_external_change`, the record says that `path` has not changed.
        """
        self._pre_images.begin_operation()
        stat_result = self.tree.stat_path(path)
        if stat_result is None:  # its parent may be absent too
            capture = self._pre_images.capture_path(step, PathHandle(-1, os.path.basename(path), path), None)
        else:
            with self.tree.open_parent(path) as handle:
                whole_file = (0, stat_result.st_size)
                try:
                    capture = self._pre_images.capture_path(step, handle, stat_result, whole_file)
                except CopyRequired as error:
                    self.copy_cache.make_copy(error.copy_id, math.inf)
                    capture = self._pre_images.capture_path(step, handle, stat_result, whole_file)
                    self.copy_cache.drop_copies(stat_result.st_ino)
        self.post_images.set_signature(capture, capture.signature)
        return capture

    def finish_external_change(self, step: StepRecord, captures: Sequence[CapturedPath]) -> None:
        """Make the current states the post-images of `captures`, which another Recorder may have returned."""
        for capture in captures:
            stat_result = self.tree.stat_path(capture.path)
            self.post_images.add_capture(None, capture)
            self.post_images.set_signature(capture, None if stat_result is None else get_stat_signature(stat_result))
        self.post_images.end_step(step.id)
        self.post_images.read_pending(len(captures))

    def _would_invalidate_copy(self, stat_result: os.stat_result, byte_range: ByteRange) -> bool:
        """A finished copy is waiting for the retry of a change that overwrites most of the file."""
        if self.copy_cache.is_copying(stat_result.st_ino):
            return True
        has_copy = self.copy_cache.find_copy(stat_result.st_ino) is not None
        return has_copy and not overwrites_most(byte_range, stat_result.st_size)

    def needs_exchange_record(self, step: StepRecord, source: PathHandle, signature: StatSignature) -> bool:
        """Return whether saving `source` would be expensive: a directory, or a large file not yet saved in full."""
        if not signature.is_large:
            return signature.is_directory
        return self._find_full_capture(step, source.key, signature) is None

    def _find_full_capture(self, step: StepRecord, key: Hashable, signature: StatSignature) -> CapturedPath | None:
        capture = self.post_images.find_capture(key, step.id, signature)
        return capture if capture is not None and capture.saved_blocks is None else None

    def _record_link_count_change(
        self, old_signature: StatSignature, stat_result: os.stat_result, other_capture: CapturedPath | None
    ) -> None:
        """Record that the ctime has changed under the inode's other names.

        `other_capture` is the open step's capture of the only other name. Like a write, the change then needs no
        record of its own, because crash recovery compares each path of an open step with the workspace.
        """
        if other_capture is not None:
            self.post_images.set_signature(other_capture, get_stat_signature(stat_result))
        else:
            self.post_images.record_signature_update(old_signature, get_stat_signature(stat_result))
            self.flush()

    def _record_rename_target(self, capture: CapturedPath, handle: PathHandle, old_signature: StatSignature) -> None:
        stat_result = os.lstat(handle.name, dir_fd=handle.directory_fd)
        signature = get_stat_signature(stat_result)
        self.post_images.set_signature(capture, signature)
        if stat_result.st_nlink > 1:  # the rename has changed the ctime under the other names too
            self.post_images.record_signature_update(old_signature, signature)
            self.flush()

    def _run_exchange(
        self,
        step: StepRecord,
        source: PathHandle,
        target: PathHandle,
        source_signature: StatSignature,
        target_signature: StatSignature | None,
        operation: Callable[[], None],
    ) -> None:
        seq = self.store.next_seq()
        record = ExchangeRecord(seq, step.id, source.path, target.path, source_signature, target_signature)
        record.program = self._pre_images.program
        try:
            self._pre_images.append_record(record)
            operation()
        except OSError:
            self.store.log.enqueue(CancelEntry(seq))
            self._pre_images.cancel_operation()
            raise
        self.store.log.enqueue(PostImageEntry(seq, None))
        for handle, old_signature in ((target, source_signature), (source, target_signature)):
            self.post_images.invalidate_capture(handle.key)
            if old_signature is not None and (stat_result := handle.lstat()) is not None:
                self.post_images.record_signature_update(old_signature, get_stat_signature(stat_result))
        self.flush()

    def _run_unlink(
        self,
        handle: PathHandle,
        stat_result: os.stat_result | None,
        operation: Callable[[], None],
        other_capture: CapturedPath | None = None,
    ) -> None:
        """Run an `operation` that removes the name `handle` from its inode, if it has one. That changes the ctime."""
        if stat_result is not None and stat_result.st_nlink > 1 and not stat.S_ISDIR(stat_result.st_mode):
            fd = handle.open_path_fd() if handle.entry_fd is None else handle.entry_fd
            try:
                self._run_or_cancel(operation)
                self._record_link_count_change(get_stat_signature(stat_result), os.fstat(fd), other_capture)
            finally:
                if handle.entry_fd is None:
                    os.close(fd)
        else:
            self._run_or_cancel(operation)
        self._pre_images.restrict_blob_modes()
        if stat_result is not None:
            self.copy_cache.drop_copies(stat_result.st_ino)

    def _run_or_cancel(self, operation: Callable[[], object]) -> None:
        try:
            operation()
        except OSError:
            self._pre_images.cancel_operation()
            raise
