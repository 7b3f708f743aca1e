"""Operations on file data. They address the inode by node id, since the mount has no file handles."""

import errno
import os
import stat
from collections.abc import Callable
from typing import NamedTuple

from turnback.overlayfs.inodes.descriptors import READ_ACCESS, STALE_PATH_ERRNOS, WRITE_ACCESS
from turnback.overlayfs.inodes.table import Node, make_estale_error, make_os_error
from turnback.overlayfs.operations.context import MountContext
from turnback.overlayfs.operations.errors import RangeCopyUnfinished
from turnback.overlayfs.operations.modify import InodeModifier
from turnback.store.capture.recorder import EMPTY_RANGE
from turnback.store.linux import syscalls
from turnback.store.linux.files import PERMISSION_ERRNOS, closing_fd, suppress_os_errors
from turnback.store.records import StepRecord

_FALLOC_FL_KEEP_SIZE = 1
_COPY_CHUNK_BYTES = 4 << 20  # other requests wait for one chunk


class RangeCopy(NamedTuple):
    """The arguments of copy_file_range(2)."""

    source_id: int
    source_offset: int
    target_id: int
    target_offset: int
    length: int


class FileOperations:
    def __init__(self, context: MountContext, modifier: InodeModifier) -> None:
        self._recorder = context.recorder
        self._gate = context.gate
        self._host = context.host
        self._nodes = context.nodes
        self._descriptors = context.descriptors
        self._unlinked_inodes = context.unlinked_inodes
        self._coherence = context.coherence
        self._invalidator = context.invalidator
        self._scan_detector = context.scan_detector
        self._modifier = modifier
        self._copied_byte_counts: dict[int, int] = {}  # by the request id of an unfinished copy_file_range
        # A boundary uses these two to tell when mmap write-back has finished.
        self.writeback_count = 0
        self.pending_writeback_ids: set[int] = set()
        self.may_have_cached_pages = False  # every page enters the cache with a READ or a WRITE

    def prepare_read(self, tid: int, node_id: int, offset: int) -> tuple[int, bool]:
        """Account for a read at `offset`. Return the descriptor to read from, and whether the caller must close it."""
        self.may_have_cached_pages = True
        node = self._nodes.get_node(node_id)
        self._scan_detector.record_read(node, offset, tid)
        # No program may ever read a prefetched file. So it keeps its atime, and evicts no cached descriptor.
        if self._scan_detector.is_worker(tid) and (fd := self._descriptors.open_without_atime(node)) is not None:
            return fd, True
        return self._get_read_fd(node), False

    def write(self, tid: int, node_id: int, offset: int | None, data: memoryview) -> int:
        """Write `data` at `offset`, or append it if `offset` is None. Return the byte count, which may be short."""
        self.may_have_cached_pages = True
        node = self._nodes.get_node(node_id)
        step = self._gate.get_step(tid, node)
        if offset is not None:
            return self._write_at(step, node, offset, data)
        # Append at the backing file's end, which the size in the kernel's cache may lag behind.
        if node.parent is None:
            node = self._find_replacement(node) or node
            self._gate.require_admitted(node)
        byte_count, _ = self._modifier.modify_inode(
            step, node, EMPTY_RANGE, lambda fd: syscalls.append_data(fd, data), WRITE_ACCESS
        )
        return byte_count

    def write_mapped_pages(self, request_id: int, node_id: int, offset: int, data: memoryview) -> None:
        """Write back all of `data`. If this raises, `request_id` stays pending until a retry or `abort_write`."""
        self.writeback_count += 1
        self.pending_writeback_ids.add(request_id)
        node = self._nodes.get_node(node_id)
        if self._write_at(self._gate.get_mapping_step(node), node, offset, data) < len(data):
            raise make_os_error(errno.ENOSPC)  # no caller would write the rest, and some kernels ignore the count
        self.pending_writeback_ids.discard(request_id)

    def copy_file_range(self, request_id: int, tid: int, copy: RangeCopy) -> int:
        """Copy the next chunk. Return the total byte count after the last one, and else raise RangeCopyUnfinished.

        The backing file system shares the blocks if it can. Only the source's end makes the count short, because some
        programs do not repeat the call.
        """
        target = self._nodes.get_node(copy.target_id)
        step = self._gate.get_step(tid, target)
        copied_count = self._copied_byte_counts.get(request_id, 0)
        source_offset = copy.source_offset + copied_count
        offset = copy.target_offset + copied_count
        length = min(copy.length - copied_count, _COPY_CHUNK_BYTES)
        # Opening the target may close the source's cached descriptor.
        with closing_fd(os.dup(self._get_read_fd(self._nodes.get_node(copy.source_id)))) as source_fd:
            byte_count, _ = self._modifier.modify_inode(
                step,
                target,
                (offset, offset + length),
                lambda fd: syscalls.copy_file_range(source_fd, source_offset, fd, offset, length),
                WRITE_ACCESS,
            )
        copied_count += byte_count
        if byte_count and copied_count < copy.length:
            self._copied_byte_counts[request_id] = copied_count
            raise RangeCopyUnfinished
        self._copied_byte_counts.pop(request_id, None)
        return copied_count

    def abort_write(self, request_id: int, node_id: int) -> None:
        """Clean up after a write has finally failed. The page cache has its data, or lacks that of a partial copy."""
        self._copied_byte_counts.pop(request_id, None)
        self.pending_writeback_ids.discard(request_id)
        self._invalidator.invalidate_inode(node_id)

    def fallocate(self, tid: int, node_id: int, mode: int, offset: int, length: int) -> None:
        """Run fallocate(2). Only a `mode` that punches, zeroes or shifts data needs a pre-image of the range."""
        node = self._nodes.get_node(node_id)
        step = self._gate.get_step(tid, node)
        self._host.record_resize(node_id, tid)
        byte_range = (offset, offset + length) if mode & ~_FALLOC_FL_KEEP_SIZE else EMPTY_RANGE
        self._modifier.modify_inode(
            step, node, byte_range, lambda fd: syscalls.fallocate(fd, mode, offset, length), WRITE_ACCESS
        )

    def lseek(self, node_id: int, offset: int, whence: int) -> int:
        """Return the offset for SEEK_DATA or SEEK_HOLE."""
        return os.lseek(self._descriptors.get_fd(self._nodes.get_node(node_id), READ_ACCESS), offset, whence)

    def prepare_fsync(self, node_id: int, *, data_only: bool) -> Callable[[], None]:
        """Return a function to call once, on any thread, that syncs the store and then the file or directory.

        In that order, no durable change lacks its pre-image.
        """
        store = self._recorder.store
        if store.log.has_unsynced_records and not self._gate.is_paused:  # else a worker may be using the recorder
            self._recorder.flush()
        fd = self._descriptors.duplicate_fd(self._nodes.get_node(node_id))

        def sync_store_and_file() -> None:
            with closing_fd(fd):
                store.sync_pre_images()
                (os.fdatasync if data_only else os.fsync)(fd)

        return sync_store_and_file

    def _get_read_fd(self, node: Node) -> int:
        if node.parent is None and self._unlinked_inodes.is_revoked(node):
            raise make_estale_error()
        return self._descriptors.get_fd(node, READ_ACCESS)

    def _write_at(self, step: StepRecord, node: Node, offset: int, data: memoryview) -> int:
        byte_count, _ = self._modifier.modify_inode(
            step, node, (offset, offset + len(data)), lambda fd: os.pwrite(fd, data, offset), WRITE_ACCESS
        )
        return byte_count

    def _find_replacement(self, node: Node) -> Node | None:
        """Return the regular file that a restore has put in place of `node`. Appends to `node` continue there."""
        replaced_name = self._unlinked_inodes.get_replaced_name(node)
        if replaced_name is None:
            return None
        parent, name = replaced_name
        with suppress_os_errors("locating a restored file", *STALE_PATH_ERRNOS, *PERMISSION_ERRNOS):
            stat_result = os.lstat(name, dir_fd=self._descriptors.get_directory_fd(parent))
            if stat.S_ISREG(stat_result.st_mode):
                replacement, _ = self._coherence.register_entry(parent, name, stat_result)
                self._invalidator.invalidate_inode(replacement.id)
                return replacement
        return None
