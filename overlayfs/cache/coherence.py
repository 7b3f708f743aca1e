"""Choose the cache timeouts of replies, and turn inotify events into invalidations."""

import errno
import logging
import os
import stat
import time
from collections.abc import Callable, Iterable

import trio

from turnback.overlayfs.cache import inotify
from turnback.overlayfs.cache.invalidator import Invalidator
from turnback.overlayfs.inodes.descriptors import STALE_PATH_ERRNOS, DescriptorCache
from turnback.overlayfs.inodes.table import DELETED_FILE_TYPE, UNWATCHED, DirectoryEntryKey, Node, NodeTable
from turnback.overlayfs.protocol import replies
from turnback.overlayfs.protocol.replies import NO_CACHING, CacheTimeout, EntryReply
from turnback.store.linux.backing_tree import PathHandle
from turnback.store.linux.files import PERMISSION_ERRNOS, get_proc_path, suppress_os_errors

logger = logging.getLogger(__name__)

LONG_TIMEOUT: CacheTimeout = (365 * 86400, 0)
SHORT_TIMEOUT: CacheTimeout = (0, 20_000_000)

_KERNEL_TICK_SECONDS = 0.012  # the kernel rounds timeouts up to its tick
_SHORT_TIMEOUT_SECONDS = SHORT_TIMEOUT[1] / replies.NANOSECONDS_PER_SECOND + _KERNEL_TICK_SECONDS
_EVENT_BATCH_SECONDS = 0.01
_LONG_NEGATIVE_ENTRY = replies.encode_negative_entry(LONG_TIMEOUT)
_SHORT_NEGATIVE_ENTRY = replies.encode_negative_entry(SHORT_TIMEOUT)
_INACCESSIBLE_ERRNOS = (*STALE_PATH_ERRNOS, *PERMISSION_ERRNOS)
_NO_EVENTS = 0


class CacheCoherence:
    def __init__(
        self, nodes: NodeTable, descriptors: DescriptorCache, invalidator: Invalidator, max_watches: int
    ) -> None:
        self._nodes = nodes
        self._descriptors = descriptors
        self._invalidator = invalidator
        self._max_watches = max_watches
        self._unwatchable_devices = inotify.find_unwatchable_devices()
        self._directories_by_watch: dict[int, Node] = {}
        self._short_timeout_expiry = 0.0
        self._inotify: inotify.Inotify | None = None
        with suppress_os_errors("inotify_init1", errno.EMFILE):  # max_user_instances is reached
            self._inotify = inotify.Inotify()
        # inotify does not identify the actor. The mount has mutated these names since events were last read.
        self.mutated_names: set[DirectoryEntryKey] = set()
        self.on_out_of_band_write: Callable[[DirectoryEntryKey], None] = lambda key: None
        self._renew_watch(nodes.root)

    def register_entry(self, parent: Node, name: bytes, stat_result: os.stat_result) -> tuple[Node, EntryReply]:
        """Link `name` in `parent` to the node for `stat_result`, and return that node and its lookup reply.

        The caller increments `lookup_count` if it sends the reply.
        """
        nodes = self._nodes
        node_id = nodes.get_node_id(stat_result)
        file_type = stat.S_IFMT(stat_result.st_mode)
        node = nodes.by_id.get(node_id)
        if node is None or node.file_type != file_type:
            node = self._replace_node(node, Node(node_id, file_type))
        nodes.link(parent, name, node)
        if file_type == stat.S_IFDIR and node.watch == UNWATCHED:
            handle = PathHandle(self._descriptors.get_directory_fd(parent), name, b"")
            self._add_watch(node, handle.proc_path, stat_result.st_dev)
        entry_timeout = LONG_TIMEOUT if parent.watch != UNWATCHED else self._issue_short_timeout()
        return node, self.build_entry(node, stat_result, stat_result.st_nlink, entry_timeout)

    def register_new_inode(self, stat_result: os.stat_result) -> Node:
        """Return a new, nameless node for an inode that was just created, replacing any node with its number."""
        node_id = self._nodes.get_node_id(stat_result)
        return self._replace_node(self._nodes.by_id.get(node_id), Node(node_id, stat.S_IFMT(stat_result.st_mode)))

    def build_negative_entry(self, parent: Node) -> EntryReply:
        """Return the lookup reply for a name that does not exist in `parent`."""
        if parent.watch != UNWATCHED:
            return _LONG_NEGATIVE_ENTRY
        self._issue_short_timeout()
        return _SHORT_NEGATIVE_ENTRY

    def build_entry(
        self, node: Node, stat_result: os.stat_result, link_count: int, entry_timeout: CacheTimeout = NO_CACHING
    ) -> EntryReply:
        """Encode `stat_result`, with a long attribute timeout only if inotify reports every change to `node`."""
        if node.file_type == stat.S_IFDIR:
            is_watched = node.watch != UNWATCHED
        else:
            self.check_ctime(node, stat_result)
            parent = node.parent
            is_watched = (
                parent is not None and parent.watch != UNWATCHED and stat_result.st_nlink <= 1 + len(node.other_names)
            )
        if is_watched:
            timeout = LONG_TIMEOUT
        elif node.parent or node.children:
            timeout = self._issue_short_timeout()
        else:
            timeout = NO_CACHING
        inode = stat_result.st_ino if node is self._nodes.root else node.id
        return replies.encode_entry(node.id, node.generation, inode, stat_result, link_count, entry_timeout, timeout)

    def check_ctime(self, node: Node, stat_result: os.stat_result) -> None:
        """Invalidate `node` if its ctime has changed out-of-band. The mount's own mutations update `ctime_ns`."""
        if node.ctime_ns != stat_result.st_ctime_ns:
            if node.ctime_ns:
                self._invalidator.invalidate_inode(node.id)
            node.ctime_ns = stat_result.st_ctime_ns

    def forget(self, node_id: int, lookup_count: int) -> None:
        """Subtract `lookup_count`, and release the descriptors and watches of the nodes that this removes."""
        for node in self._nodes.forget(node_id, lookup_count):
            self._release_node(node)

    def discard_subtree(self, root: Node, *, include_root: bool) -> None:
        """Fail all further requests for the nodes below `root`, whose inodes exist but have left the workspace."""
        for node in list(root.walk_subtree())[not include_root :]:
            self._release_node(node)
            for parent, name in node.names:
                self._nodes.unlink(parent, name)
            node.watch = UNWATCHED
            node.file_type = DELETED_FILE_TYPE

    async def monitor_events(self) -> None:
        """Process inotify events in batches, until cancelled."""
        while self._inotify is not None:
            await trio.lowlevel.wait_readable(self._inotify.fd)
            self.process_events()
            await trio.sleep(_EVENT_BATCH_SECONDS)

    async def synchronize_caches(self) -> None:
        """Wait until the mount shows every out-of-band change made so far."""
        self.process_events()
        remaining_seconds = self._short_timeout_expiry - time.monotonic()
        if remaining_seconds > 0:
            await trio.sleep(remaining_seconds)
        await self._invalidator.wait_until_sent()

    def revalidate_paths(self, paths: Iterable[bytes]) -> None:
        """Treat `paths` as changed out-of-band, whether or not a watch reports them."""
        self.process_events()
        for path in paths:
            parent_path, _, name = path.rpartition(b"/")
            directory = self._nodes.find_node(parent_path)
            if name and directory is not None and directory.file_type == stat.S_IFDIR:
                self._revalidate_name(directory, name, inotify.IN_MODIFY)

    def process_events(self) -> None:
        """Read all queued inotify events, update the node table, and queue the invalidations."""
        masks = {} if self._inotify is None else self._inotify.read_events()
        mutated_names = self.mutated_names
        self.mutated_names = set()
        changed_directory_ids = set()
        for (watch, name), mask in masks.items():
            directory = self._directories_by_watch.get(watch)
            if mask & inotify.IN_Q_OVERFLOW:
                self._revalidate_tree()
            elif directory is None:
                continue
            elif mask & inotify.IN_IGNORED:  # the directory was deleted
                del self._directories_by_watch[watch]
                directory.watch = UNWATCHED
                directory.file_type = DELETED_FILE_TYPE
            elif not name:
                self._invalidator.invalidate_attributes(directory.id)
            else:
                # The descriptor cache closes files at any time, so IN_CLOSE_WRITE alone does not imply another actor.
                is_out_of_band = mask != inotify.IN_CLOSE_WRITE and (directory, name) not in mutated_names
                out_of_band_mask = mask if is_out_of_band else _NO_EVENTS
                if out_of_band_mask & inotify.IN_MODIFY:
                    self.on_out_of_band_write((directory, name))
                has_changed = self._revalidate_name(directory, name, out_of_band_mask)
                if has_changed or out_of_band_mask & inotify.NAMESPACE_EVENTS:
                    changed_directory_ids.add(directory.id)
        for node_id in changed_directory_ids:
            self._invalidator.invalidate_inode(node_id)

    def _revalidate_name(self, directory: Node, name: bytes, out_of_band_mask: int) -> bool:
        """Compare `name` with the backing directory. Return whether its entry had to be invalidated."""
        stat_result = self._stat_name(directory, name)
        cached_node = directory.children.get(name)
        actual_node = None if stat_result is None else self._revalidate_inode(stat_result, out_of_band_mask)
        # The table holds no negative entries, so one may be cached unless the name was absent throughout.
        is_still_absent = stat_result is None and not out_of_band_mask
        if cached_node is actual_node and (actual_node is not None or is_still_absent):
            return False
        if cached_node is not None:
            self._nodes.unlink(directory, name)
            self._invalidator.invalidate_attributes(cached_node.id)
            was_unlinked = out_of_band_mask & inotify.UNLINK_EVENTS and not out_of_band_mask & inotify.IN_MOVED_FROM
            if cached_node.parent is None and was_unlinked:
                self._descriptors.pin_or_mark_deleted(cached_node)
        if actual_node is not None:  # renamed or linked out-of-band, possibly while open
            self._nodes.link(directory, name, actual_node)
        self._invalidator.invalidate_entry(directory.id, name)
        return True

    def _stat_name(self, directory: Node, name: bytes) -> os.stat_result | None:
        try:
            return os.lstat(name, dir_fd=self._descriptors.get_directory_fd(directory))
        except OSError as error:
            if error.errno not in _INACCESSIBLE_ERRNOS:
                logger.warning("lstat of %r in node %d failed: %s", name, directory.id, error)
            return None

    def _revalidate_inode(self, stat_result: os.stat_result, out_of_band_mask: int) -> Node | None:
        """Return the node for `stat_result` if the table has one, and invalidate it if it has changed."""
        node = self._nodes.by_id.get(self._nodes.get_node_id(stat_result))
        if node is None or node.file_type != stat.S_IFMT(stat_result.st_mode):
            return None
        if out_of_band_mask:
            self._invalidator.invalidate_inode(node.id)
        elif node.file_type != stat.S_IFDIR:
            self.check_ctime(node, stat_result)
        return node

    def _revalidate_tree(self) -> None:
        """Recover from lost events by comparing every known directory with its backing directory."""
        for directory in [node for node in self._nodes.root.walk_subtree() if node.file_type == stat.S_IFDIR]:
            names = set(directory.children)
            with suppress_os_errors("listing a directory after an inotify overflow", *_INACCESSIBLE_ERRNOS):
                self._renew_watch(directory)  # it may have been recreated with the same inode number
                names.update(os.listdir(get_proc_path(self._descriptors.get_directory_fd(directory))))
            for name in names:
                self._revalidate_name(directory, name, _NO_EVENTS)
            self._invalidator.invalidate_inode(directory.id)

    def _issue_short_timeout(self) -> CacheTimeout:
        """Return SHORT_TIMEOUT, and record its expiry for `synchronize_caches`."""
        self._short_timeout_expiry = time.monotonic() + _SHORT_TIMEOUT_SECONDS
        return SHORT_TIMEOUT

    def _replace_node(self, old_node: Node | None, new_node: Node) -> Node:
        if old_node is not None:
            new_node.generation = old_node.generation + 1
            new_node.lookup_count = old_node.lookup_count  # FORGET carries no generation
            for parent, name in old_node.names:
                self._nodes.unlink(parent, name)
            self._release_node(old_node)
        self._nodes.by_id[new_node.id] = new_node
        return new_node

    def _release_node(self, node: Node) -> None:
        self._descriptors.release(node)
        if node.watch == UNWATCHED:
            self._nodes.unwatched_directories.discard(node)
        elif self._inotify is not None and self._directories_by_watch.get(node.watch) is node:
            del self._directories_by_watch[node.watch]
            self._inotify.remove_watch(node.watch)

    def _renew_watch(self, directory: Node) -> None:
        fd = self._descriptors.get_directory_fd(directory)
        self._directories_by_watch.pop(directory.watch, None)
        directory.watch = UNWATCHED
        self._add_watch(directory, get_proc_path(fd) + b"/", os.fstat(fd).st_dev)

    def _add_watch(self, directory: Node, proc_path: bytes, device: int) -> None:
        self._nodes.unwatched_directories.add(directory)
        if (
            self._inotify is None
            or len(self._directories_by_watch) >= self._max_watches
            or device in self._unwatchable_devices
        ):
            return
        with suppress_os_errors("inotify_add_watch", errno.ENOSPC, *_INACCESSIBLE_ERRNOS):  # ENOSPC: max_user_watches
            directory.watch = self._inotify.add_watch(proc_path)
            self._directories_by_watch[directory.watch] = directory
            self._nodes.unwatched_directories.remove(directory)
