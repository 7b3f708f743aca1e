"""One call that adds, removes or changes entries, with its effects on open files and on hard links."""

import dataclasses
import os
import stat
from collections.abc import Sequence
from types import TracebackType
from typing import Self

from turnback.daemon.seccomp.context import CallGate, HardLinks
from turnback.daemon.seccomp.errors import StateOutdated
from turnback.daemon.seccomp.locator import Directory, Entry, WorkspaceLocator, get_inode_key
from turnback.daemon.seccomp.open_files import OpenFile, OpenFiles
from turnback.daemon.seccomp.pending_calls import PendingCall, PendingCalls
from turnback.daemon.seccomp.writers import FileWriters
from turnback.store.capture.errors import CopyInProgress
from turnback.store.capture.external import ExternalChange, get_signature
from turnback.store.capture.post_images import CapturedPath
from turnback.store.capture.recorder import Recorder
from turnback.store.capture.snapshots import SnapshotCache
from turnback.store.linux.backing_tree import PathHandle
from turnback.store.records import MAX_SMALL_FILE_BYTES, StatSignature, StepRecord, get_stat_signature


@dataclasses.dataclass(frozen=True, slots=True, kw_only=True)
class CaptureContext:
    """The state of the capture."""

    recorder: Recorder
    gate: CallGate
    locator: WorkspaceLocator
    hard_links: HardLinks
    snapshots: SnapshotCache
    open_files: OpenFiles
    pending_calls: PendingCalls

    def admit_call(
        self, thread_id: int, entries: Sequence[Entry], *, moves_directory: bool = False
    ) -> tuple[PendingCall, StepRecord]:
        """Return a call that involves `entries`, and its step. Raise WouldBlock while anything else involves them."""
        paths, inode_keys = [], []
        for entry in entries:
            if entry.is_inside:
                paths.append(entry.handle.path)
            if (stat_result := entry.stat_result) is not None:
                inode_keys.append((stat_result.st_dev, stat_result.st_ino))
                if stat_result.st_size > MAX_SMALL_FILE_BYTES and self._is_being_read(stat_result.st_ino):
                    raise CopyInProgress(stat_result.st_ino)
        call = PendingCall(paths, inode_keys, moves_directory)
        if self.gate.resumed is not None:
            self.gate.require_admitted(paths)
        if self.pending_calls.by_thread:
            self.pending_calls.require_no_overlap(call)
        return call, self.gate.get_step(thread_id)

    def _is_being_read(self, inode: int) -> bool:
        return inode in self.snapshots.pending_inodes or self.recorder.copy_cache.is_copying(inode)


class Operation:
    """Capture entries inside a `with` block, which cancels their records on an exception. Then set `call.finish`."""

    __slots__ = ("_context", "_entries", "_files", "_pinned_inodes", "_thread_id", "call", "change")

    def __init__(
        self, context: CaptureContext, thread_id: int, entries: Sequence[Entry], *, moves_directory: bool = False
    ) -> None:
        self.call, step = context.admit_call(thread_id, entries, moves_directory=moves_directory)
        self.change = ExternalChange(context.recorder, step)
        self._context = context
        self._thread_id = thread_id
        self._entries = entries  # their descriptors must stay open
        self._files: dict[int, OpenFile] = {}  # by inode
        self._pinned_inodes: list[tuple[Directory, StatSignature]] = []
        for entry in entries if context.open_files.by_inode else ():
            self.add_open_file(entry)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        if error is not None:
            self.change.cancel()
            return
        for file in self._files.values():
            file.call_count += 1
            file.operation_count += 1
        for _, inode in self.call.inode_keys:
            self._context.snapshots.discard_snapshot(inode)

    def add_open_file(self, entry: Entry) -> None:
        """If `entry` is an open file, have the operation keep its records up to date."""
        open_files = self._context.open_files
        if (file := open_files.find_open_file(entry.stat_result, self.change.step)) is None:
            return
        if not file.captures:
            open_files.save_for_writers(file)
            raise StateOutdated
        self._files[file.inode_key[1]] = file

    def is_open(self, entry: Entry) -> bool:
        return entry.stat_result is not None and entry.stat_result.st_ino in self._files

    def capture_entry(self, entry: Entry, *, unlinking: bool = False, is_whole: bool = False) -> CapturedPath:
        """Save `entry`. With `is_whole`, its inode is about to be moved, and may be written afterwards."""
        stat_result = entry.stat_result
        if stat_result is None:
            return self.change.capture_path(entry.handle, None)
        file = self._files.get(stat_result.st_ino)
        if file is None and not (is_whole and stat.S_ISREG(stat_result.st_mode)):
            return self.change.capture_path(entry.handle, stat_result, unlinking=unlinking)
        signature = get_stat_signature(stat_result)
        if file is not None:
            self._context.open_files.set_post_images(file, signature)
        if capture := self.change.reuse_full_capture(entry.handle, signature):
            return capture
        snapshots = self._context.snapshots
        snapshot = snapshots.get_snapshot(entry.handle, stat_result)
        if file is not None:
            self._context.open_files.set_post_images(file, snapshot.image.signature)
        return self.change.capture_image(entry.handle, snapshots.link_image(snapshot))

    def pin_inode(self, entry: Entry) -> None:
        """Record the change of ctime that the operation causes under the other names of `entry`'s inode."""
        if entry.stat_result is not None and not stat.S_ISDIR(entry.stat_result.st_mode):
            inode = Directory(entry.handle.open_path_fd()) if entry.handle.name else entry.directory
            self._pinned_inodes.append((inode, get_stat_signature(entry.stat_result)))

    def finish_change(self, *, is_in_place: bool = False, may_cancel: bool = True, may_import: bool = False) -> bool:
        """See `ExternalChange.finish`. With `may_import`, a file that has arrived may be open for writing."""
        for file in self._files.values():
            file.call_count -= 1
            file.operation_count -= 1
        if not self.change.finish(is_in_place=is_in_place, may_cancel=may_cancel):
            return False
        for inode, old_signature in self._pinned_inodes:
            self.change.record_signature_update(old_signature, get_signature(os.fstat(inode.fd)))
        if self._files or may_import:
            self._update_open_files(may_import=may_import)
        return True

    def _update_open_files(self, *, may_import: bool) -> None:
        """Make the operation's records those of the open files that are now at its paths."""
        open_files = self._context.open_files
        for path in self.change.paths:
            if path.old_signature is not None and (file := self._files.get(path.old_signature.inode)):
                file.names.pop(path.handle.path, None)
                file.captures.pop(path.handle.path, None)
        for path in self.change.paths:
            signature = path.new_signature
            if signature is not None and signature.is_regular and (may_import or signature.inode in self._files):
                self._add_name(path.handle, path.capture)
        for file in self._files.values():
            file.prevent_cancellation()
            if not file.names:
                open_files.by_inode.pop(file.inode_key, None)
            elif file.step is not self.change.step:
                file.step = None

    def _add_name(self, handle: PathHandle, capture: CapturedPath) -> None:
        entry = next((entry for entry in self._entries if entry.handle is handle), None)
        entry = entry or self._context.locator.open_entry(handle.path)
        if (stat_result := entry.handle.lstat()) is None:
            return
        inode_key = get_inode_key(stat_result)
        new_file = OpenFile(FileWriters(inode_key, [self._thread_id]), {}, self.change.step)
        file = self._files[stat_result.st_ino] = self._context.open_files.by_inode.setdefault(inode_key, new_file)
        file.names[handle.path] = entry
        file.captures[handle.path] = capture
