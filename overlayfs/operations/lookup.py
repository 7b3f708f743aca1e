"""lookup, forget, readlink and statfs."""

import os

from turnback.overlayfs.inodes.descriptors import PATH_ACCESS
from turnback.overlayfs.operations.context import MountContext
from turnback.overlayfs.protocol.replies import EntryReply


class LookupOperations:
    def __init__(self, context: MountContext) -> None:
        self._root_fd = context.recorder.tree.root_fd
        self._nodes = context.nodes
        self._descriptors = context.descriptors
        self._unlinked_inodes = context.unlinked_inodes
        self._coherence = context.coherence

    def lookup(self, parent_id: int, name: bytes) -> EntryReply:
        """Return the entry for `name` and count the lookup, or return a negative entry."""
        parent = self._nodes.get_node(parent_id)
        try:
            stat_result = os.lstat(name, dir_fd=self._descriptors.get_directory_fd(parent))
        except FileNotFoundError:
            self._nodes.unlink(parent, name)
            return self._coherence.build_negative_entry(parent)
        node, entry = self._coherence.register_entry(parent, name, stat_result)
        node.lookup_count += 1
        return entry

    def forget(self, node_id: int, lookup_count: int) -> None:
        """Subtract `lookup_count` references, and release the node if none remains."""
        self._coherence.forget(node_id, lookup_count)
        if node_id not in self._nodes.by_id:
            self._unlinked_inodes.forget(node_id)

    def readlink(self, node_id: int) -> bytes:
        """Return the target of the symlink `node_id`."""
        return os.readlink(b"", dir_fd=self._descriptors.get_fd(self._nodes.get_node(node_id), PATH_ACCESS))

    def statfs(self) -> os.statvfs_result:
        """Return the statistics of the backing file system."""
        return os.fstatvfs(self._root_fd)
