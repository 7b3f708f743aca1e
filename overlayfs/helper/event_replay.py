"""Generate inotify events on the mount for a restore.

inotify reports only operations made through the mount, and a restore modifies the backing directory. So the helper
then repeats the deletions and creations on the mount. The daemon answers its requests with synthetic entries, which
the kernel may not cache and which modify nothing.
"""

import contextlib
import errno
import itertools
import stat
from collections.abc import AsyncIterator, Iterable, Mapping

import trio

from turnback.overlayfs.cache.invalidator import Invalidator
from turnback.overlayfs.helper.client import HelperClient
from turnback.overlayfs.helper.commands import Command, encode_command
from turnback.overlayfs.inodes.descriptors import DescriptorCache
from turnback.overlayfs.inodes.table import DEVICE_INDEX_SHIFT, Node, NodeTable, make_estale_error, make_os_error
from turnback.overlayfs.inodes.unlinked import ReplacedNodes
from turnback.overlayfs.protocol import replies
from turnback.overlayfs.protocol.replies import NO_CACHING, EntryReply
from turnback.store.linux.paths import iter_ancestors

_FIRST_SYNTHETIC_NODE_ID = 0xFFF << DEVICE_INDEX_SHIFT
_UNLISTED_SECONDS = 0.25  # for a watcher to list a directory after an event


class SyntheticEntries:
    """The replies to the helper's requests during one phase of a replay."""

    def __init__(self, nodes: NodeTable, descriptors: DescriptorCache, invalidator: Invalidator) -> None:
        self._invalidator = invalidator
        self._nodes = nodes
        self._descriptors = descriptors
        self._node_ids = itertools.count(_FIRST_SYNTHETIC_NODE_ID)
        self._file_types: dict[int, int] = {}  # by synthetic node id
        self._deleted_paths: Mapping[bytes, bool] = {}
        self._created_paths: Mapping[bytes, bool] = {}
        self._replaced_nodes: ReplacedNodes = {}
        self._last_synthesized_path: bytes | None = None

    def begin_phase(
        self, deleted_paths: Mapping[bytes, bool], created_paths: Mapping[bytes, bool], replaced_nodes: ReplacedNodes
    ) -> None:
        """Make `deleted_paths` exist for the helper, and `created_paths` not. A value means "is directory"."""
        self._deleted_paths = deleted_paths
        self._created_paths = created_paths
        self._replaced_nodes = replaced_nodes
        self._file_types.clear()

    @contextlib.asynccontextmanager
    async def unlist_paths(self, paths: Iterable[bytes]) -> AsyncIterator[None]:
        """Omit `paths` from their parents' listings during the block, and briefly after it. Lookups still succeed.

        A watcher such as chokidar handles an event by listing the parent. If a replaced directory is listed throughout,
        it keeps its watches on the old inodes, and misses the restored files and all later changes to them.
        """
        unlisted_names = self._nodes.unlisted_names
        for path in paths:
            parent_path, _, name = path.rpartition(b"/")
            if (parent := self._nodes.find_node(parent_path)) is not None:
                unlisted_names.setdefault(parent.id, set()).add(name)
        directory_ids = list(unlisted_names)
        try:
            await self._invalidate_listings(directory_ids)
            yield
            if directory_ids:
                await trio.sleep(_UNLISTED_SECONDS)
        finally:
            unlisted_names.clear()
            await self._invalidate_listings(directory_ids)

    def lookup(self, parent_id: int, name: bytes) -> EntryReply | None:
        """Return the entry that `name` had before the restore, or None if `name` is not part of this phase."""
        path = self._nodes.get_child_path(self._nodes.get_node(parent_id), name)
        if path in self._created_paths:
            return replies.encode_negative_entry(NO_CACHING)
        if path is None or path not in self._deleted_paths:
            return None
        self._last_synthesized_path = path
        file_type = stat.S_IFDIR if self._deleted_paths[path] else stat.S_IFREG
        node = self._replaced_nodes.get(path)
        if node is None or not self._is_open_unlinked_inode(node, file_type):
            return self.create(file_type)
        # Return the original inode, so that a watch on the file itself also gets the event.
        node.lookup_count += 1
        stat_result = self._descriptors.stat_node(node)
        return replies.encode_entry(node.id, node.generation, node.id, stat_result, 1, NO_CACHING, NO_CACHING)

    def remove_entry(self, parent_id: int, name: bytes) -> None:
        """Accept the removal of the entry that `lookup` last returned. Else the kernel has cached the real entry."""
        if self._nodes.get_child_path(self._nodes.get_node(parent_id), name) != self._last_synthesized_path:
            raise make_os_error(errno.ENOENT)

    def create(self, file_type: int) -> EntryReply:
        """Return a new synthetic entry with the S_IFMT bits `file_type`."""
        node_id = next(self._node_ids)
        self._file_types[node_id] = file_type
        return self.get_entry(node_id)

    def get_entry(self, node_id: int) -> EntryReply:
        """Return the synthetic entry `node_id`. Raise ESTALE unless it was created in this phase."""
        if node_id not in self._file_types:
            raise make_estale_error()
        return replies.encode_minimal_entry(node_id, self._file_types[node_id] | stat.S_IRWXU)

    async def _invalidate_listings(self, directory_ids: list[int]) -> None:
        for node_id in directory_ids:
            if (state := self._nodes.readdir_states.get(node_id)) is not None:
                state.change_count += 1
            self._invalidator.invalidate_inode(node_id)
        if directory_ids:
            await self._invalidator.wait_until_sent()

    def _is_open_unlinked_inode(self, node: Node, file_type: int) -> bool:
        return node.file_type == file_type and node.parent is None and bool(self._descriptors.find_descriptor(node))


async def replay_restore(
    helper: HelperClient,
    synthetic_entries: SyntheticEntries,
    deleted_paths: Mapping[bytes, bool],
    created_paths: Mapping[bytes, bool],
    replaced_nodes: ReplacedNodes,
) -> None:
    """Replay the deletions, then the creations. A deleted or created directory stands for its contents."""
    directories = {path for path, is_directory in (*deleted_paths.items(), *created_paths.items()) if is_directory}
    deleted_paths = _exclude_descendants(deleted_paths, directories)
    created_paths = _exclude_descendants(created_paths, directories)
    synthetic_entries.begin_phase(deleted_paths, {}, replaced_nodes)
    replaced_directories = [path for path in deleted_paths if deleted_paths[path] and created_paths.get(path)]
    async with synthetic_entries.unlist_paths(replaced_directories):
        await helper.send_commands(_encode_commands(deleted_paths, Command.DELETE_FILE, Command.DELETE_DIRECTORY))
    synthetic_entries.begin_phase({}, created_paths, {})
    await helper.send_commands(_encode_commands(created_paths, Command.CREATE_FILE, Command.CREATE_DIRECTORY))
    synthetic_entries.begin_phase({}, {}, {})


def _exclude_descendants(paths: Mapping[bytes, bool], directories: set[bytes]) -> dict[bytes, bool]:
    return {path: is_directory for path, is_directory in paths.items() if directories.isdisjoint(iter_ancestors(path))}


def _encode_commands(paths: Mapping[bytes, bool], file_command: Command, directory_command: Command) -> list[bytes]:
    return [
        encode_command(directory_command if is_directory else file_command, path)
        for path, is_directory in paths.items()
    ]
