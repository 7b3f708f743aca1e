"""The identity of a path across renames.

A `PathNode` stands for whatever one directory entry holds over time, including nothing. A rename exchanges the
positions of two nodes, the source and the destination, each with its subtree. A node's history is therefore one
sequence of versions, regardless of how often the node or its ancestors were renamed.
"""

from collections.abc import Iterator

from turnback.store.linux.paths import join_path

type DirectoryEntryKey = tuple[PathNode, bytes]  # parent directory and entry name


class PathNode:
    """`parent`, `name`, `path` and `children` describe the current workspace. Ask a `PathTree` for other positions."""

    __slots__ = ("children", "name", "parent", "path")

    def __init__(self, parent: PathNode | None = None, name: bytes = b"") -> None:
        self.parent = parent
        self.name = name
        self.path: bytes = b"" if parent is None else join_path(parent.path, name)
        self.children: dict[bytes, PathNode] = {}

    def get_child(self, name: bytes) -> PathNode:
        """Return the node that is currently at `name` in this directory, creating it on first use."""
        child = self.children.get(name)
        if child is None:
            child = self.children[name] = PathNode(self, name)
        return child


class PathTree:
    """The positions of all nodes after a series of exchanges. A new tree matches the current workspace."""

    def __init__(self, root: PathNode) -> None:
        self.root = root
        # Both map only the nodes that were exchanged.
        self._nodes_by_key: dict[DirectoryEntryKey, PathNode] = {}
        self._keys_by_node: dict[PathNode, DirectoryEntryKey] = {}
        # Caches until the next exchange, so that a query's cost does not grow with the depth of the path.
        self._nodes_by_path = {b"": root}
        self._paths_by_node = {root: b""}

    def copy_tree(self) -> PathTree:
        """Return a tree of the same nodes, which later exchanges in this tree do not affect."""
        duplicate = PathTree(self.root)
        duplicate._nodes_by_key = dict(self._nodes_by_key)
        duplicate._keys_by_node = dict(self._keys_by_node)
        return duplicate

    def get_entry_key(self, node: PathNode) -> DirectoryEntryKey:
        """Return the parent and name of `node` in this tree. The root is its own parent."""
        return self._keys_by_node.get(node) or (node.parent or node, node.name)

    def get_node_at(self, parent: PathNode, name: bytes) -> PathNode:
        """Return the node at entry `name` of `parent` in this tree."""
        return self._nodes_by_key.get((parent, name)) or parent.get_child(name)

    def get_node(self, path: bytes) -> PathNode:
        """Return the node at `path` in this tree. Every path has one, whether or not a file exists there."""
        uncached_entries = []
        while (node := self._nodes_by_path.get(path)) is None:
            parent_path, _, name = path.rpartition(b"/")
            uncached_entries.append((path, name))
            path = parent_path
        for entry_path, name in reversed(uncached_entries):
            node = self._nodes_by_path[entry_path] = self.get_node_at(node, name)
        return node

    def walk_to_root(self, node: PathNode) -> Iterator[PathNode]:
        """Yield `node` and its ancestors in this tree, nearest first, excluding the root."""
        while node is not self.root:
            yield node
            node = self.get_entry_key(node)[0]

    def get_path(self, node: PathNode) -> bytes:
        """Return the path of `node` in this tree."""
        if not self._keys_by_node:
            return node.path
        uncached_entries = []
        while (path := self._paths_by_node.get(node)) is None:
            parent, name = self.get_entry_key(node)
            uncached_entries.append((node, name))
            node = parent
        for entry_node, name in reversed(uncached_entries):
            path = self._paths_by_node[entry_node] = join_path(path, name)
        return path

    def can_exchange(self, left: PathNode, right: PathNode) -> bool:
        """Return whether neither node is a proper ancestor of the other in this tree."""
        return left is right or not (left in self.walk_to_root(right) or right in self.walk_to_root(left))

    def exchange_nodes(self, left: PathNode, right: PathNode) -> None:
        """Exchange the positions of two nodes. Raise ValueError if that would make a node its own ancestor."""
        if not self.can_exchange(left, right):
            raise ValueError(f"cannot exchange {self.get_path(left)!r} and {self.get_path(right)!r}: they are nested")
        left_key = self.get_entry_key(left)
        right_key = self.get_entry_key(right)
        self._keys_by_node[left] = right_key
        self._keys_by_node[right] = left_key
        self._nodes_by_key[right_key] = left
        self._nodes_by_key[left_key] = right
        self._nodes_by_path = {b"": self.root}
        self._paths_by_node = {self.root: b""}

    def list_moved_nodes(self) -> list[PathNode]:
        """Return the nodes whose parent or name differs from the current workspace, without their descendants."""
        return [node for node, key in self._keys_by_node.items() if key != (node.parent, node.name)]
