"""The inodes that the kernel holds references to, with their names and lookup counts."""

import dataclasses
import errno
import os
import stat
from collections.abc import Iterator

from turnback.overlayfs.protocol.abi import FUSE_ROOT_ID

type DirectoryEntryKey = tuple[Node, bytes]  # parent, name

UNWATCHED = -1  # Node.watch of a node without an inotify watch
# Node.file_type once the backing inode is deleted. It matches no st_mode, so a reused inode number gets a new node.
DELETED_FILE_TYPE = 0
DEVICE_INDEX_SHIFT = 52  # the node id bits above this one identify the backing device


def make_os_error(error_number: int) -> OSError:
    """Return the OSError that fails a request with `error_number`."""
    return OSError(error_number, os.strerror(error_number))


def make_estale_error() -> OSError:
    """Return ESTALE, on which the kernel looks the path up again and retries the system call."""
    return make_os_error(errno.ESTALE)


class Node:
    """One inode. Its id is the backing inode number, and `parent` and `name` are the first of its known names."""

    __slots__ = (
        "children",
        "ctime_ns",
        "file_count",
        "file_type",
        "generation",
        "id",
        "lookup_count",
        "name",
        "other_names",
        "parent",
        "watch",
    )

    def __init__(self, node_id: int, file_type: int) -> None:
        self.id = node_id
        self.file_type = file_type  # the S_IFMT bits
        self.generation = 0
        self.lookup_count = 0
        self.ctime_ns = 0  # as last observed or caused by the mount; 0 if unknown
        self.parent: Node | None = None
        self.name = b""
        self.other_names: tuple[DirectoryEntryKey, ...] = ()
        self.children: dict[bytes, Node] = {} if file_type == stat.S_IFDIR else _NO_CHILDREN
        self.watch = UNWATCHED  # the inotify watch descriptor
        self.file_count = 0  # regular files in a directory's latest listing

    @property
    def names(self) -> tuple[DirectoryEntryKey, ...]:
        return () if self.parent is None else ((self.parent, self.name), *self.other_names)

    def walk_subtree(self) -> Iterator[Node]:
        """Yield this node and its descendants, parents first."""
        pending = [self]
        while pending:
            node = pending.pop()
            yield node
            pending += node.children.values()


_NO_CHILDREN: dict[bytes, Node] = {}  # shared by all non-directories, to save memory


@dataclasses.dataclass(slots=True)
class ReaddirState:
    """The readers that are filling the kernel's readdir cache of one directory."""

    reader_count: int = 0  # a reader that stops before the end stays counted
    change_count: int = 0  # changes to the directory since the first reader started
    invalidated_change_count: int = 0  # `change_count` when the cache was last invalidated


class NodeTable:
    def __init__(self, root_stat_result: os.stat_result) -> None:
        self.root = Node(FUSE_ROOT_ID, stat.S_IFDIR)
        self.root.lookup_count = 1
        self.by_id = {FUSE_ROOT_ID: self.root}
        self.unwatched_directories: set[Node] = set()
        self.readdir_states: dict[int, ReaddirState] = {}  # by directory node id
        self.unlisted_names: dict[int, set[bytes]] = {}  # by directory node id: omitted from listings during a replay
        self._root_device = root_stat_result.st_dev
        self._device_indexes: dict[int, int] = {}
        # Consecutive changes are usually in one directory. This is the latest one, and its children's path prefix.
        self._prefix_directory = self.root
        self._prefix = b""

    def get_node(self, node_id: int) -> Node:
        """Return the node with `node_id`, or raise ESTALE."""
        node = self.by_id.get(node_id)
        if node is None:
            raise make_estale_error()
        return node

    def get_node_id(self, stat_result: os.stat_result) -> int:
        """Return the node id of a backing inode. For a nested mount or subvolume, the top bits hold a device index."""
        if stat_result.st_dev == self._root_device and stat_result.st_ino != FUSE_ROOT_ID:
            return stat_result.st_ino
        device_index = self._device_indexes.setdefault(stat_result.st_dev, len(self._device_indexes) + 1)
        return stat_result.st_ino ^ (device_index << DEVICE_INDEX_SHIFT)

    def get_path(self, node: Node) -> bytes | None:
        """Return the path of `node` relative to the root, or None if it or an ancestor has no name."""
        names = []
        while node.parent is not None:
            names.append(node.name)
            node = node.parent
        return b"/".join(reversed(names)) if node is self.root else None

    def get_child_path(self, parent: Node, name: bytes) -> bytes | None:
        """Return the path of `name` in `parent`, or None if `parent` has no path."""
        if parent is not self._prefix_directory:
            parent_path = self.get_path(parent)
            if parent_path is None:
                return None
            self._prefix_directory = parent
            self._prefix = parent_path and parent_path + b"/"
        return self._prefix + name

    def find_node(self, path: bytes) -> Node | None:
        """Return the node at the relative `path`, if every component is in the table."""
        node = self.root
        for name in path.split(b"/") if path else ():
            if name not in node.children:
                return None
            node = node.children[name]
        return node

    def link(self, parent: Node, name: bytes, node: Node) -> None:
        """Make `name` in `parent` refer to `node`. A directory loses its previous name; a file gains a hard link."""
        if name in parent.children:
            if parent.children[name] is node:
                return
            self.unlink(parent, name)
        if node.parent is not None and node.file_type == stat.S_IFDIR:
            self._prevent_cycle(parent, node)
            self.unlink(node.parent, node.name)
        if node.parent is None:
            node.parent = parent
            node.name = name
        else:
            node.other_names += ((parent, name),)
        parent.children[name] = node

    def unlink(self, parent: Node, name: bytes) -> Node | None:
        """Remove `name` from `parent`, and return the node that it referred to."""
        node = parent.children.pop(name, None)
        if node is None:
            return None
        if node.children is not _NO_CHILDREN:  # it may be an ancestor of `_prefix_directory`
            self._prefix_directory = self.root
            self._prefix = b""
        if not node.other_names:
            node.parent = None
            node.name = b""
        elif node.parent is parent and node.name == name:
            node.parent, node.name = node.other_names[0]
            node.other_names = node.other_names[1:]
        else:
            node.other_names = tuple(key for key in node.other_names if key != (parent, name))
        return node

    def forget(self, node_id: int, lookup_count: int) -> list[Node]:
        """Subtract `lookup_count`, and return the nodes that this removes. A directory with children is retained."""
        if node_id not in self.by_id:
            return []
        node = self.by_id[node_id]
        node.lookup_count -= lookup_count
        removed_nodes = []
        pending = [node]
        while pending:
            node = pending.pop()
            if node.lookup_count <= 0 and not node.children and self.by_id.get(node.id) is node:
                del self.by_id[node.id]
                self.readdir_states.pop(node.id, None)
                removed_nodes.append(node)
                for parent, name in node.names:
                    self.unlink(parent, name)
                    pending.append(parent)
        return removed_nodes

    def _prevent_cycle(self, new_parent: Node, directory: Node) -> None:
        """After out-of-band renames, the table may still have `new_parent` below `directory`. Detach that branch."""
        ancestor = new_parent
        while ancestor.parent is not None:
            if ancestor.parent is directory:
                self.unlink(directory, ancestor.name)
                return
            ancestor = ancestor.parent
