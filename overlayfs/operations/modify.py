"""Record an in-place change to an inode under all of its names."""

import contextlib
import functools
import os
import stat
from collections.abc import Callable

from turnback.overlayfs.inodes.descriptors import STALE_PATH_ERRNOS, WRITE_ACCESS
from turnback.overlayfs.inodes.table import Node, make_estale_error
from turnback.overlayfs.operations.context import MountContext
from turnback.overlayfs.operations.errors import HardLinkIndexExpired, UnlinkedCopyRequired
from turnback.overlayfs.operations.lock_guard import BackingLockGuard
from turnback.store.capture.recorder import ByteRange
from turnback.store.linux.backing_tree import PathHandle
from turnback.store.linux.files import PERMISSION_ERRNOS, suppress_os_errors
from turnback.store.linux.timestamps import has_coarse_ctime
from turnback.store.records import StepRecord


class InodeModifier:
    def __init__(self, context: MountContext) -> None:
        self._recorder = context.recorder
        self._descriptors = context.descriptors
        self._unlinked_inodes = context.unlinked_inodes
        self._hard_links = context.hard_links
        self._coherence = context.coherence
        self._invalidator = context.invalidator
        self._has_coarse_ctime = has_coarse_ctime(context.recorder.tree.root_fd)
        if self._has_coarse_ctime:
            self._coherence.on_out_of_band_write = context.recorder.post_images.mark_modified_out_of_band
        self.lock_guard = BackingLockGuard(context.nodes)

    def modify_inode[Result](
        self, step: StepRecord, node: Node, byte_range: ByteRange, operation: Callable[[int], Result], access: int
    ) -> tuple[Result, os.stat_result]:
        """Record the pre-image, then call `operation` on a descriptor with `access`. It may destroy `byte_range`.

        Return its result and the new stat result.
        """
        # With a coarse ctime, only inotify shows an out-of-band write in the same clock tick. Its event must not merge
        # with this change's.
        if self._has_coarse_ctime:
            self._coherence.process_events()
        try:
            if node.parent is None:
                return self._resolve_and_modify(step, node, byte_range, operation, access, None)
            fd = self._descriptors.get_fd(node, access)
            if access == WRITE_ACCESS:
                self.lock_guard.require_unlocked(node, fd)
            # The usual case, in which this step has already captured the file, needs no path resolution.
            key = (node.parent, node.name)
            if result := self._recorder.modify_captured_file(step, key, fd, operation):
                self._coherence.mutated_names.add(key)
                node.ctime_ns = result[1].st_ctime_ns
                return result
            return self._resolve_and_modify(step, node, byte_range, operation, access, fd)
        finally:
            if self._has_coarse_ctime:
                self._coherence.process_events()

    def _resolve_and_modify[Result](
        self,
        step: StepRecord,
        node: Node,
        byte_range: ByteRange,
        operation: Callable[[int], Result],
        access: int,
        fd: int | None,
    ) -> tuple[Result, os.stat_result]:
        handles, stat_result = self._descriptors.resolve_names(node)
        if self._unlinked_inodes.is_replaced(node):
            raise make_estale_error()
        if self._unlinked_inodes.get_last_stat_result(node):
            if stat_result.st_nlink:  # the remaining link is a blob in the store
                raise UnlinkedCopyRequired(node.id)
        elif stat_result.st_nlink > len(handles) and node.file_type != stat.S_IFDIR:
            return self._modify_hard_linked(step, node, handles, stat_result, byte_range, operation, access)
        if fd is None or not handles:
            fd = self._descriptors.get_fd(node, access)
        return self._record_and_modify(step, node, handles, stat_result, byte_range, operation, fd)

    def _modify_hard_linked[Result](
        self,
        step: StepRecord,
        node: Node,
        known_handles: list[PathHandle],
        stat_result: os.stat_result,
        byte_range: ByteRange,
        operation: Callable[[int], Result],
        access: int,
    ) -> tuple[Result, os.stat_result]:
        """Also record the change under the names that the kernel has not looked up."""
        if self._hard_links.is_expired():
            raise HardLinkIndexExpired
        fd = self._descriptors.get_fd(node, access)
        handles = list(known_handles)
        other_paths = set(self._hard_links.get_paths(stat_result.st_ino)) - {handle.path for handle in handles}
        with contextlib.ExitStack() as open_directories:
            for path in other_paths:
                with suppress_os_errors("resolving a hard link", *STALE_PATH_ERRNOS, *PERMISSION_ERRNOS):
                    handle = open_directories.enter_context(self._recorder.tree.open_parent(path))
                    link_stat_result = handle.lstat()
                    if link_stat_result is not None and os.path.samestat(stat_result, link_stat_result):
                        handles.append(handle._replace(key=(node, path)))
            if not handles:  # all links are outside the workspace
                return operation(fd), os.fstat(fd)
            return self._record_and_modify(step, node, handles, stat_result, byte_range, operation, fd)

    def _record_and_modify[Result](
        self,
        step: StepRecord,
        node: Node,
        handles: list[PathHandle],
        old_stat_result: os.stat_result,
        byte_range: ByteRange,
        operation: Callable[[int], Result],
        fd: int,
    ) -> tuple[Result, os.stat_result]:
        if handles:
            if node.file_type != stat.S_IFDIR:
                self._coherence.check_ctime(node, old_stat_result)
            self._coherence.mutated_names.update(node.names)
            result, stat_result = self._recorder.modify_inode(
                step, handles, old_stat_result, byte_range, functools.partial(operation, fd)
            )
            if stat_result.st_mode != old_stat_result.st_mode and byte_range[1]:  # a write has cleared set-ID bits
                self._invalidator.invalidate_attributes(node.id)
        else:  # an inode without a name has no history
            result = operation(fd)
            stat_result = os.fstat(fd)
        node.ctime_ns = stat_result.st_ctime_ns
        return result, stat_result
