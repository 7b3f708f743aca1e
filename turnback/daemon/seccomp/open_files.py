"""The files that recorded processes may have open or mapped for writing.

Such a file can change at any moment, so each of its names always has a record with a full pre-image. The record gets
its post-image when the file is closed, or when the next step's record replaces it. With no write it is cancelled.
"""

import errno
import os
import time
from collections.abc import Iterable

import msgspec

from turnback.daemon.seccomp.context import CallGate
from turnback.daemon.seccomp.errors import StateOutdated
from turnback.daemon.seccomp.locator import Entry, InodeKey, WorkspaceLocator, get_inode_key
from turnback.daemon.seccomp.pending_calls import PendingCall
from turnback.daemon.seccomp.writers import FileWriters, WriterFinder, has_writers
from turnback.store.capture.external import ExternalChange
from turnback.store.capture.post_images import CapturedPath
from turnback.store.capture.recorder import Recorder
from turnback.store.capture.snapshots import FileSnapshot, SnapshotCache
from turnback.store.linux.backing_tree import PathHandle
from turnback.store.linux.files import NOT_FOUND_ERRNOS, PERMISSION_ERRNOS, closing_fd, suppress_os_errors
from turnback.store.linux.timestamps import has_coarse_ctime
from turnback.store.records import StatSignature, StepRecord, get_stat_signature

_MAX_CTIME_RESOLUTION_NS = 2_000_000_000
# The name has gone or is of another type, the file is unreadable, or another process has a lease.
_OPEN_ERRNOS = (*NOT_FOUND_ERRNOS, errno.ELOOP, errno.ENXIO, *PERMISSION_ERRNOS, errno.EAGAIN)


class OpenFile(msgspec.Struct, eq=False):
    writers: FileWriters
    names: dict[bytes, Entry]  # by path
    step: StepRecord | None = None  # None if its records are in a step that is not its writers'
    captures: dict[bytes, CapturedPath] = {}  # by current path
    change: ExternalChange | None = None  # has made `captures`, and can be cancelled
    snapshot: FileSnapshot | None = None  # the pre-image of `change`. It stays while the records are withdrawn
    has_recent_ctime: bool = False  # at the time of `snapshot`, so that a write could leave it as it was
    final_signature: StatSignature | None = None  # once it has been closed
    call_count: int = 0  # of pending calls
    operation_count: int = 0  # of those with records of their own, whose effects `captures` must not show

    @property
    def inode_key(self) -> InodeKey:
        return self.writers.inode_key

    @property
    def handle(self) -> PathHandle:
        """Any one of its names."""
        return next(iter(self.names.values())).handle

    @property
    def needs_saving(self) -> bool:
        return self.step is None or self.step.end_seq != 0 or not self.captures

    def matches_snapshot(self, signature: StatSignature) -> bool:
        return self.snapshot is not None and self.snapshot.image.signature == signature

    def describe_call(self, *, is_shared: bool = False) -> PendingCall:
        """Return a call that involves the file under all its names."""
        return PendingCall(list(self.names), [self.inode_key], is_shared=is_shared)

    def begin_call(self, call: PendingCall) -> PendingCall:
        """Cover `call` by the file's records. The file does not count as closed until `call` is finished."""
        self.call_count += 1
        call.is_shared = True
        call.finish = self.end_call
        call.opened_key = self.writers.inode_key
        return call

    def end_call(self) -> None:
        self.call_count -= 1

    def prevent_cancellation(self) -> None:
        """Call this when its records also describe a change other than a write."""
        self.change = self.snapshot = None


class OpenFiles:
    def __init__(self, recorder: Recorder, gate: CallGate, locator: WorkspaceLocator, snapshots: SnapshotCache) -> None:
        self._recorder = recorder
        self._gate = gate
        self._locator = locator
        self._snapshots = snapshots
        self._has_coarse_ctime = has_coarse_ctime(recorder.tree.root_fd)
        self.by_inode: dict[InodeKey, OpenFile] = {}
        self.writer_finder = WriterFinder()
        self.save_count = 0
        self.write_count = 0  # of the writes that checks have noticed

    def add_file(self, file: OpenFile) -> None:
        """Track a new file. It may have the inode number of one that was deleted out-of-band."""
        if deleted_file := self.by_inode.get(file.inode_key):
            self.forget_file(deleted_file)
        self.by_inode[file.inode_key] = file

    def find_open_file(self, stat_result: os.stat_result | None, step: StepRecord) -> OpenFile | None:
        """Return the file of `stat_result`, which `step` is about to change, if it may still be open."""
        if stat_result is None or (file := self.by_inode.get(get_inode_key(stat_result))) is None:
            return None
        if file.step is step:
            self._check_file(file)
        else:
            self.check_files([file], is_thorough=True)
        if self.by_inode.get(file.inode_key) is file:
            return file
        if file.final_signature not in (None, get_stat_signature(stat_result)):  # it was written just before the close
            raise StateOutdated
        return None

    def save_file(self, file: OpenFile, step: StepRecord, stat_result: os.stat_result) -> None:
        """Give `file`, whose `names` are current, records in `step`, and end its earlier ones. May raise WouldBlock."""
        signature = get_stat_signature(stat_result)
        snapshot = file.snapshot if not file.captures or file.matches_snapshot(signature) else None
        is_carried_over = snapshot is not None
        if not is_carried_over:
            self.set_post_images(file, signature)
        change = ExternalChange(self._recorder, step)
        is_cancellable = True
        try:
            for entry in file.names.values():
                if snapshot is None and change.reuse_full_capture(entry.handle, signature):
                    is_cancellable = False
                    continue
                snapshot = snapshot or self._snapshots.get_snapshot(entry.handle, stat_result)
                capture = change.capture_image(entry.handle, self._snapshots.link_image(snapshot))
                if not is_cancellable:
                    self._recorder.post_images.set_signature(capture, capture.signature)
        except Exception:
            change.cancel()
            raise
        self._snapshots.discard_snapshot(signature.inode)
        if is_carried_over:
            self._cancel_records(file)
        elif snapshot is not None:
            self.set_post_images(file, snapshot.image.signature)  # which may be older than `signature`
            file.has_recent_ctime = self.is_ctime_recent(snapshot.image.signature.ctime_ns)
        self.save_count += 1
        file.step = step
        file.captures = {path.handle.path: path.capture for path in change.paths}
        file.change, file.snapshot = (change, snapshot) if is_cancellable else (None, None)
        self.by_inode[file.inode_key] = file

    def save_for_writers(self, file: OpenFile) -> None:
        """Save `file` in the step of the processes that have it open, if any still has. May raise WouldBlock."""
        self.check_files([file], is_thorough=True)
        if self.by_inode.get(file.inode_key) is not file:
            return
        entries = list(filter(None, (self._locator.find_entry(path, file.inode_key) for path in file.names)))
        if not entries or entries[0].stat_result is None:
            self.forget_file(file)
            return
        file.names = {entry.handle.path: entry for entry in entries}
        self._gate.require_admitted(file.names)
        step = file.step
        if step is None or step.end_seq:
            step = self._gate.get_shared_step(file.writers.thread_ids, may_be_outside=file.writers.has_outside_writer)
        self.save_file(file, step, entries[0].stat_result)

    def withdraw_unchanged_files(self) -> None:
        """Cancel the records that describe no change so far, which a query or a restore would take for one."""
        for file in self.by_inode.values():
            if file.change is None or file.call_count or (stat_result := file.handle.lstat()) is None:
                continue
            if file.matches_snapshot(get_stat_signature(stat_result)):
                self._cancel_records(file)

    def forget_file(self, file: OpenFile) -> None:
        """Stop tracking `file`. Its records keep their latest post-images."""
        for capture in file.captures.values():
            if capture.signature is not None and file.matches_snapshot(capture.signature):  # it has none yet
                self._recorder.post_images.set_signature(capture, capture.signature)
        del self.by_inode[file.inode_key]

    def check_files(self, files: Iterable[OpenFile], *, is_thorough: bool = False) -> None:
        """Update the post-images of `files`, and end the records of those that no recorded process has open.

        With `is_thorough`, the writers of the others are known afterwards, and their signatures show every write.
        """
        unresolved_files: dict[OpenFile, bool | None] = {}
        for file in files:
            if (is_open := self._check_file(file, is_thorough=is_thorough)) is False or file.call_count:
                continue
            if not file.writers.verify_writers(is_thorough=is_thorough):
                unresolved_files[file] = is_open
        # Usually the writer has just closed the file.
        searched_files = [file for file in unresolved_files if self._check_file(file) is not False]
        self.writer_finder.search_processes([file.writers for file in searched_files])
        for file in searched_files:
            if file.writers.is_unused(is_open=unresolved_files[file] is True):
                self._check_file(file, is_unused=True)

    def _check_file(self, file: OpenFile, *, is_thorough: bool = False, is_unused: bool = False) -> bool | None:
        """Return whether any process has `file` open, or None if that is unknown. If none has, end its records."""
        try:
            fd = self._recorder.tree.open_file(file.handle, os.O_RDONLY)
        except OSError as error:
            if error.errno not in _OPEN_ERRNOS:
                raise
            is_open, stat_result = None, self._recorder.tree.stat_path(file.handle.path)
        else:
            try:
                is_open, stat_result = has_writers(fd, was_mapped=file.writers.was_mapped), os.fstat(fd)
            finally:
                os.close(fd)
        if stat_result is None or get_inode_key(stat_result) != file.inode_key:  # it was moved out-of-band
            self.forget_file(file)
            return False
        signature = get_stat_signature(stat_result)
        is_closed = (is_open is False or is_unused) and not file.call_count
        if (is_closed or is_thorough) and file.matches_snapshot(signature):
            signature = self._reveal_hidden_write(file, signature, is_closed=is_closed)
        if not file.operation_count:
            self._update_records(file, signature)
        if not is_closed:
            return None if is_open is None else True
        if file.matches_snapshot(signature):
            self._cancel_records(file)
        elif file.snapshot is not None and not file.captures:  # it was written while its records were withdrawn
            return True
        file.final_signature = signature
        del self.by_inode[file.inode_key]
        return False

    def _update_records(self, file: OpenFile, signature: StatSignature) -> None:
        """Set the post-images. After an outside close, end the records with one that `file` never had: a conflict.

        That waits until `file` has changed, because SQLite copies other processes' rows into it later.
        """
        self.set_post_images(file, signature)
        is_conflict = file.writers.has_outside_close and not file.matches_snapshot(signature)
        if is_conflict and file.captures and not file.call_count:
            self.set_post_images(file, msgspec.structs.replace(signature, ctime_ns=signature.ctime_ns - 1))
            file.prevent_cancellation()
            file.captures = {}
            file.writers.has_outside_close = False

    def _reveal_hidden_write(self, file: OpenFile, signature: StatSignature, *, is_closed: bool) -> StatSignature:
        """If `file` has the `signature` of its snapshot but other content, update its mtime. Return its signature.

        Linux updates the mtime only for the first write to each mapped page, and on tmpfs not even for that.
        """
        assert file.snapshot is not None
        writers = file.writers
        may_be_mapped = writers.is_mappable and (is_closed or not signature.is_large or writers.has_mapping())
        if not (may_be_mapped or file.has_recent_ctime):
            return signature
        file.has_recent_ctime = self.is_ctime_recent(signature.ctime_ns)
        with closing_fd(self._recorder.tree.open_file(file.handle, os.O_RDONLY)) as fd:
            if self._snapshots.has_same_content(file.snapshot, fd):
                return signature
            with suppress_os_errors("updating the mtime of a mapped file"):
                os.utime(fd)
                if get_stat_signature(stat_result := os.fstat(fd)) == signature:  # in the same clock tick
                    os.utime(fd, ns=(stat_result.st_atime_ns, stat_result.st_mtime_ns + 1))
            return get_stat_signature(os.fstat(fd))

    def is_ctime_recent(self, ctime_ns: int) -> bool:
        """Return whether a change at this moment could leave a file's ctime at `ctime_ns`."""
        return self._has_coarse_ctime and time.time_ns() - ctime_ns < _MAX_CTIME_RESOLUTION_NS

    def set_post_images(self, file: OpenFile, signature: StatSignature) -> None:
        """Record that `file` has reached `signature`."""
        for capture in file.captures.values():
            if capture.signature != signature:
                self._recorder.post_images.set_signature(capture, signature)
                self.write_count += 1

    def _cancel_records(self, file: OpenFile) -> None:
        if file.change is not None:
            file.change.cancel()
        file.change = None
        file.captures = {}
