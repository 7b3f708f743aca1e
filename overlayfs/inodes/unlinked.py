"""Inodes that were unlinked, or replaced by a restore, while the kernel still referenced them."""

import os
import stat
from collections.abc import Iterable, Sequence
from pathlib import Path

import trio

from turnback.overlayfs.inodes.descriptors import STALE_PATH_ERRNOS, WRITE_ACCESS, DescriptorCache
from turnback.overlayfs.inodes.table import DirectoryEntryKey, Node, NodeTable
from turnback.store.linux.files import PERMISSION_ERRNOS, closing_fd, suppress_os_errors
from turnback.store.linux.sparse import copy_file

type ReplacedNodes = dict[bytes, Node]  # by path, the nodes that a restore is about to replace or delete


class UnlinkedInodes:
    """The store may save a deleted file by hard-linking its inode as a blob, and then changes its mode.

    A program that still has the file open must see neither that link nor that mode, and must not write to the blob.
    """

    def __init__(self, nodes: NodeTable, descriptors: DescriptorCache, store_directory: Path) -> None:
        self._nodes = nodes
        self._descriptors = descriptors
        self._store_directory = store_directory
        self._last_stat_results: dict[int, os.stat_result] = {}  # by node id
        self._replaced_names: dict[int, DirectoryEntryKey | None] = {}  # by node id; None if the name is unknown
        self._revoked_ids: set[int] = set()
        # Both are set only between `prepare_restore` and `finish_restore`.
        self._restore_paths: Sequence[bytes] = ()
        self._initial_nameless_nodes: set[Node] | None = None

    def get_last_stat_result(self, node: Node) -> os.stat_result | None:
        """If `node` is a regular file that has lost its last link, return its stat result from before that."""
        return self._last_stat_results.get(node.id) if node.parent is None else None

    def get_replaced_name(self, node: Node) -> DirectoryEntryKey | None:
        """If a restore has replaced or deleted `node`, return the name that it had."""
        return self._replaced_names.get(node.id) if node.parent is None else None

    def is_replaced(self, node: Node) -> bool:
        """Return whether a restore has replaced or deleted `node`, so that a write to it would be lost."""
        return node.parent is None and node.id in self._replaced_names

    def is_revoked(self, node: Node) -> bool:
        """Return whether `node` is replaced and must not be read either."""
        return node.id in self._revoked_ids and self.is_replaced(node)

    def revoke_nodes(self, node_ids: Iterable[int]) -> list[int]:
        """Make reads fail for those of `node_ids` that are replaced, and return these."""
        nodes = filter(None, map(self._nodes.by_id.get, node_ids))
        replaced_ids = [node.id for node in nodes if self.is_replaced(node)]
        self._revoked_ids.update(replaced_ids)
        return replaced_ids

    def record_unlink(self, node: Node, stat_result: os.stat_result) -> None:
        """Record that `node` loses one name. `stat_result` predates the unlink."""
        node.ctime_ns = 0
        if stat_result.st_nlink == 1 and stat.S_ISREG(stat_result.st_mode):
            self._last_stat_results[node.id] = stat_result
        else:
            self._last_stat_results.pop(node.id, None)

    def forget(self, node_id: int) -> None:
        """Drop all state of `node_id`."""
        self._last_stat_results.pop(node_id, None)
        self._replaced_names.pop(node_id, None)
        self._revoked_ids.discard(node_id)

    async def copy_on_write(self, node: Node) -> None:
        """Serve `node`, whose inode is now a blob, from a private copy that may be modified."""
        copy_fd = os.open(self._store_directory, os.O_TMPFILE | os.O_RDWR, 0o600)
        with closing_fd(copy_fd), closing_fd(self._descriptors.duplicate_fd(node)) as blob_fd:
            await trio.to_thread.run_sync(copy_file, blob_fd, copy_fd)
            last_stat_result = self.get_last_stat_result(node)
            if last_stat_result and self._descriptors.stat_node(node).st_nlink:  # else another request has done it
                os.fchmod(copy_fd, stat.S_IMODE(last_stat_result.st_mode))
                self._descriptors.replace_pinned_fd(node, os.dup(copy_fd), WRITE_ACCESS)

    def prepare_restore(self, paths: Iterable[bytes]) -> ReplacedNodes:
        """Pin the nodes at `paths`, as far as the descriptor limit allows, and return them all."""
        self._descriptors.close_write_descriptors()
        self._restore_paths = list(paths)
        self._initial_nameless_nodes = set(self._descriptors.list_nameless_nodes())
        replaced_nodes = {}
        for path in self._restore_paths:
            node = self._nodes.find_node(path)
            if node is not None and node.parent is not None:
                replaced_nodes[path] = node
        for node in replaced_nodes.values():
            with suppress_os_errors("pinning an inode before a restore", *STALE_PATH_ERRNOS, *PERMISSION_ERRNOS):
                if self._descriptors.has_pin_capacity() or self._descriptors.find_descriptor(node):
                    self._descriptors.pin_node(node)
                    self._replaced_names[node.id] = node.names[0]
                    self.record_unlink(node, self._descriptors.stat_node(node))
        return replaced_nodes

    def finish_restore(self, replaced_nodes: ReplacedNodes) -> list[Node]:
        """Undo `prepare_restore` for the nodes that still have a name. Add those that were looked up since.

        Return the directories that have lost their name but still exist, because they were moved into the store.
        """
        if self._initial_nameless_nodes is None:
            return []
        for node in {*replaced_nodes.values(), *filter(None, map(self._nodes.find_node, self._restore_paths))}:
            with suppress_os_errors("locating an inode after a restore", *STALE_PATH_ERRNOS, *PERMISSION_ERRNOS):
                self._descriptors.resolve_names(node)
            if node.parent is None:
                self._descriptors.pin_or_mark_deleted(node)
            else:
                self.forget(node.id)
                self._descriptors.unpin_node(node)
        nameless_nodes = set(self._descriptors.list_nameless_nodes()) - self._initial_nameless_nodes
        for node in nameless_nodes:
            self._replaced_names.setdefault(node.id, None)
        self._restore_paths = ()
        self._initial_nameless_nodes = None
        return list(filter(self._is_detached_directory, {*nameless_nodes, *replaced_nodes.values()}))

    def _is_detached_directory(self, node: Node) -> bool:
        if node.parent is not None:
            return False
        descriptor = self._descriptors.find_descriptor(node)
        if descriptor is None:
            return bool(node.children)
        return node.file_type == stat.S_IFDIR and os.fstat(descriptor[0]).st_nlink > 0
