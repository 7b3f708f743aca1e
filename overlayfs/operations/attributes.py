"""getattr and setattr."""

import os
import stat

import msgspec

from turnback.overlayfs.helper.event_replay import SyntheticEntries
from turnback.overlayfs.inodes.descriptors import PATH_ACCESS, WRITE_ACCESS
from turnback.overlayfs.inodes.table import Node, make_estale_error
from turnback.overlayfs.operations.context import MountContext
from turnback.overlayfs.operations.modify import InodeModifier
from turnback.overlayfs.protocol.replies import EntryReply
from turnback.store.capture.recorder import EMPTY_RANGE
from turnback.store.linux import syscalls

_MAX_FILE_OFFSET = 1 << 63


class AttributeChanges(msgspec.Struct, frozen=True, gc=False):
    """The attributes to set. None leaves one unchanged."""

    size: int | None
    owner: tuple[int, int] | None  # uid and gid as for chown, where -1 leaves one unchanged
    mode: int | None
    times: tuple[syscalls.Timespec, syscalls.Timespec] | None  # atime and mtime as for utimensat


class AttributeOperations:
    def __init__(self, context: MountContext, modifier: InodeModifier, synthetic_entries: SyntheticEntries) -> None:
        self._gate = context.gate
        self._host = context.host
        self._nodes = context.nodes
        self._descriptors = context.descriptors
        self._unlinked_inodes = context.unlinked_inodes
        self._coherence = context.coherence
        self._modifier = modifier
        self._synthetic_entries = synthetic_entries

    def getattr(self, node_id: int) -> EntryReply:
        """Return the current attributes of a real or synthetic node."""
        node = self._nodes.by_id.get(node_id)
        if node is None:
            return self._synthetic_entries.get_entry(node_id)
        return self._build_entry(node, self._descriptors.stat_node(node))

    def setattr(self, tid: int, node_id: int, changes: AttributeChanges, *, has_file_handle: bool) -> EntryReply:
        """Apply `changes` and return the new attributes. `has_file_handle` is true for ftruncate."""
        node = self._nodes.get_node(node_id)
        step = self._gate.get_step(tid, node)
        if node.parent is None and not has_file_handle and self._unlinked_inodes.get_replaced_name(node):
            raise make_estale_error()  # the kernel resolved the path before a restore replaced the file
        size = changes.size
        if size and has_file_handle:
            self._host.record_resize(node_id, tid)

        def apply_changes(fd: int) -> None:
            file = self._descriptors.get_fd_or_proc_path(node)
            if size is not None:
                os.ftruncate(fd, size)
            if changes.owner is not None:  # before chmod, because chown clears set-ID bits
                os.chown(file, *changes.owner)
            if changes.mode is not None:
                os.chmod(file, stat.S_IMODE(changes.mode))
            if changes.times is not None:
                syscalls.set_times(file, *changes.times)

        byte_range = EMPTY_RANGE if size is None else (size, _MAX_FILE_OFFSET)
        access = PATH_ACCESS if size is None else WRITE_ACCESS
        _, stat_result = self._modifier.modify_inode(step, node, byte_range, apply_changes, access)
        return self._build_entry(node, stat_result)

    def _build_entry(self, node: Node, stat_result: os.stat_result) -> EntryReply:
        last_stat_result = node.parent is None and self._unlinked_inodes.get_last_stat_result(node)
        if last_stat_result and stat_result.st_nlink:  # the remaining link is a blob in the store
            return self._coherence.build_entry(node, last_stat_result, link_count=0)
        return self._coherence.build_entry(node, stat_result, stat_result.st_nlink)
