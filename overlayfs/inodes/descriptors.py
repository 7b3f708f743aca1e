"""Open the backing inode of a node. The mount sees no opens or closes, so descriptors live in an LRU cache."""

import collections
import errno
import os
import resource
import stat

from turnback.overlayfs.inodes.deferred_close import DeferredCloser
from turnback.overlayfs.inodes.table import DELETED_FILE_TYPE, UNWATCHED, Node, NodeTable, make_estale_error
from turnback.store.linux.backing_tree import DIRECTORY_FLAGS, BackingTree, PathHandle
from turnback.store.linux.files import NOT_FOUND_ERRORS, get_proc_path

type CachedDescriptor = tuple[int, int]  # fd, access level

# Access levels. Each includes the lower ones.
PATH_ACCESS = 0
READ_ACCESS = 1
WRITE_ACCESS = 2
# A name in the table no longer refers to the expected inode.
STALE_PATH_ERRNOS = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.EISDIR, errno.ESTALE)

_OPEN_FLAGS_BY_ACCESS = (os.O_PATH, os.O_RDONLY, os.O_RDWR)
_MAX_CACHED_DESCRIPTORS = 256


class DescriptorCache:
    """Owns every descriptor that it returns, except those of `duplicate_fd` and `open_without_atime`.

    A returned descriptor stays valid until its node is reopened with more access or released, or is evicted.
    """

    def __init__(self, tree: BackingTree, nodes: NodeTable, closer: DeferredCloser) -> None:
        self._tree = tree
        self._nodes = nodes
        self._closer = closer
        self._cache: collections.OrderedDict[Node, CachedDescriptor] = collections.OrderedDict()
        # Inodes that may have lost their last name. Holding them open also prevents reuse of their numbers.
        self._pinned: dict[Node, CachedDescriptor] = {nodes.root: (tree.root_fd, PATH_ACCESS)}
        self._superseded_fds: dict[Node, int] = {}
        # Unlike ".", this name resolves to the root even without search permission on it.
        self._root_handle = PathHandle(os.open("/proc/self/fd", os.O_PATH), b"%d/" % tree.root_fd, b"", nodes.root)
        fd_limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        self._cache_capacity = min(_MAX_CACHED_DESCRIPTORS, fd_limit // 4)
        self._pin_capacity = fd_limit // 2

    def find_descriptor(self, node: Node) -> CachedDescriptor | None:
        """Return the descriptor that is already open for `node`, if any."""
        return self._cache.get(node) or self._pinned.get(node)

    def get_fd(self, node: Node, access: int) -> int:
        """Return a descriptor with at least `access`. Raise ESTALE if no known name refers to `node` any more."""
        if descriptor := self._cache.get(node):
            self._cache.move_to_end(node)
        elif not (descriptor := self._pinned.get(node)):
            return self.add(node, self._open_by_name(node, access), access)
        fd, current_access = descriptor
        if current_access < access:
            return self.add(node, self._tree.reopen_fd(fd, _OPEN_FLAGS_BY_ACCESS[access]), access)
        return fd

    def get_directory_fd(self, directory: Node) -> int:
        """`get_fd(directory, PATH_ACCESS)` with a faster cache hit."""
        if descriptor := self._cache.get(directory):
            self._cache.move_to_end(directory)
            return descriptor[0]
        return self.get_fd(directory, PATH_ACCESS)

    def get_fd_or_proc_path(self, node: Node) -> int | bytes:
        """Return the file argument for chmod, utimensat and the xattr calls, which reject an O_PATH descriptor."""
        fd, access = self._cache.get(node) or self._pinned.get(node) or (self.get_fd(node, PATH_ACCESS), PATH_ACCESS)
        return get_proc_path(fd) if access == PATH_ACCESS else fd

    def duplicate_fd(self, node: Node) -> int:
        """Return a readable descriptor that the caller owns, for use on another thread."""
        fd, access = self.find_descriptor(node) or (self.get_fd(node, PATH_ACCESS), PATH_ACCESS)
        return self._tree.reopen_fd(fd, os.O_RDONLY) if access == PATH_ACCESS else os.dup(fd)

    def open_without_atime(self, node: Node) -> int | None:
        """Return an O_NOATIME descriptor that the caller owns, or None if `node` is open or is another user's."""
        if self.find_descriptor(node):
            return None
        try:
            return self._open_by_name(node, READ_ACCESS, os.O_NOATIME)
        except PermissionError:
            return None

    def add(self, node: Node, fd: int, access: int) -> int:
        """Take ownership of `fd` as the descriptor of `node`, closing the previous one. Return `fd`."""
        descriptors = self._pinned if node in self._pinned else self._cache
        if previous := descriptors.pop(node, None):
            os.close(previous[0])
        descriptors[node] = (fd, access)
        if len(self._cache) > self._cache_capacity:
            _, (evicted_fd, _) = self._cache.popitem(last=False)
            os.close(evicted_fd)
        return fd

    def add_pinned(self, node: Node, fd: int, access: int) -> None:
        """Take ownership of `fd` for a new `node` that has no name."""
        self._pinned[node] = (fd, access)

    def get_path_handle(self, parent: Node, name: bytes) -> PathHandle:
        """Return the handle of `name` in `parent`. Raise ESTALE if `parent` is no longer in the tree."""
        if self._nodes.unwatched_directories:
            self._verify_ancestors(parent)
        path = self._nodes.get_child_path(parent, name)
        if path is None:
            raise make_estale_error()
        return PathHandle(self.get_directory_fd(parent), name, path, (parent, name))

    def resolve_names(self, node: Node) -> tuple[list[PathHandle], os.stat_result]:
        """Return the handles of the names that still refer to `node`, and its stat result. Unlink its other names."""
        if node is self._nodes.root:
            return [self._root_handle], os.fstat(self._tree.root_fd)
        handles = []
        node_stat_result = None
        for parent, name in node.names:
            try:
                handle = self.get_path_handle(parent, name)
                stat_result = os.lstat(name, dir_fd=handle.directory_fd)
            except OSError as error:
                if error.errno not in STALE_PATH_ERRNOS:
                    raise
            else:
                if self._nodes.get_node_id(stat_result) == node.id:
                    handles.append(handle)
                    node_stat_result = stat_result
                    continue
            self._nodes.unlink(parent, name)
        return handles, node_stat_result or os.fstat(self.get_fd(node, PATH_ACCESS))

    def stat_node(self, node: Node) -> os.stat_result:
        """Return the stat result of the backing inode, without opening it if possible."""
        if descriptor := self.find_descriptor(node):
            return os.fstat(descriptor[0])
        if node.parent is None:
            return self.resolve_names(node)[1]
        try:
            stat_result = os.lstat(node.name, dir_fd=self.get_directory_fd(node.parent))
        except NOT_FOUND_ERRORS:
            return self.resolve_names(node)[1]
        return stat_result if self._nodes.get_node_id(stat_result) == node.id else self.resolve_names(node)[1]

    def pin_node(self, node: Node, initial_access: int = PATH_ACCESS) -> None:
        """Hold `node` open until it is released, opening it with `initial_access` if it has no descriptor.

        Write access is dropped, since the store may link the inode as a blob.
        """
        descriptor = self._cache.pop(node, None) or self._pinned.get(node)
        fd, access = self._pinned[node] = descriptor or (self._open_by_name(node, initial_access), initial_access)
        if access == WRITE_ACCESS:
            self.add(node, self._tree.reopen_fd(fd, os.O_PATH), PATH_ACCESS)

    def unpin_node(self, node: Node) -> None:
        """Return the descriptor of `node` to the LRU cache, if `node` has a name."""
        if node.parent is not None and node in self._pinned:
            self.add(node, *self._pinned.pop(node))

    def list_nameless_nodes(self) -> list[Node]:
        """Return the nodes that have a descriptor but no name."""
        return [node for node in (*self._cache, *self._pinned) if node.parent is None and node is not self._nodes.root]

    def has_pin_capacity(self) -> bool:
        """Return whether another node can be pinned without approaching RLIMIT_NOFILE."""
        return len(self._pinned) < self._pin_capacity

    def pin_or_mark_deleted(self, node: Node) -> None:
        """Handle the out-of-band loss of the last known name of `node`.

        Descriptors that are open on the mount must never reach a later file with the same inode number.
        """
        if self.find_descriptor(node) and self.has_pin_capacity():
            self.pin_node(node)
        elif node not in self._pinned:
            node.file_type = DELETED_FILE_TYPE

    def replace_pinned_fd(self, node: Node, fd: int, access: int) -> None:
        """Serve the pinned `node` from another inode. The original stays open, which keeps the node id unique."""
        self._superseded_fds[node] = self._pinned[node][0]
        self._pinned[node] = (fd, access)

    def release(self, node: Node) -> None:
        """Close the descriptors of a node that has left the table."""
        if descriptor := self._cache.pop(node, None):
            os.close(descriptor[0])
        elif descriptor := self._pinned.pop(node, None):
            self._closer.submit_fd(descriptor[0])
        if node in self._superseded_fds:
            os.close(self._superseded_fds.pop(node))

    def close_write_descriptors(self) -> None:
        """Downgrade writable descriptors to O_PATH. They make exec fail with ETXTBSY, and delay IN_CLOSE_WRITE."""
        for node, (fd, access) in list(self._cache.items()):
            if access == WRITE_ACCESS:
                self._cache[node] = (self._tree.reopen_fd(fd, os.O_PATH), PATH_ACCESS)
                os.close(fd)

    def _open_ancestors(self, node: Node) -> None:
        """Open the evicted ancestors of `node`, outermost first, so that `_open_by_name` does not recurse per level."""
        evicted_ancestors = []
        while node.parent is not None and self.find_descriptor(node.parent) is None:
            node = node.parent
            evicted_ancestors.append(node)
        for ancestor in reversed(evicted_ancestors):
            self.add(ancestor, self._open_by_name(ancestor, PATH_ACCESS), PATH_ACCESS)

    def _open_by_name(self, node: Node, access: int, extra_flags: int = 0) -> int:
        """Try each known name of `node`, and unlink those that no longer refer to it."""
        while node.parent is not None:
            try:
                if node.parent not in self._cache:
                    self._open_ancestors(node)
                directory_fd = self.get_directory_fd(node.parent)
                if node.file_type == stat.S_IFDIR:
                    fd = os.open(node.name, DIRECTORY_FLAGS, dir_fd=directory_fd)
                else:
                    flags = _OPEN_FLAGS_BY_ACCESS[access] | extra_flags
                    fd = self._tree.open_file(PathHandle(directory_fd, node.name, b""), flags)
            except OSError as error:
                if error.errno not in STALE_PATH_ERRNOS:
                    raise
            else:
                if self._nodes.get_node_id(os.fstat(fd)) == node.id:
                    return fd
                os.close(fd)
            self._nodes.unlink(node.parent, node.name)
        raise make_estale_error()

    def _verify_ancestors(self, directory: Node) -> None:
        """A rename in an unwatched directory raises no event, and a change must not be recorded under the old path."""
        while (parent := directory.parent) is not None:
            if parent.watch == UNWATCHED:
                stat_result = PathHandle(self.get_directory_fd(parent), directory.name, b"").lstat()
                if stat_result is None or self._nodes.get_node_id(stat_result) != directory.id:
                    self._nodes.unlink(parent, directory.name)
            directory = parent
