"""readdirplus. Each name comes with its attributes, which saves the kernel a lookup.

The kernel fills one readdir cache from all readers of a directory, and validates it only when a reader starts. The
end-of-directory reply marks that cache complete, so it must first be invalidated if the directory changed meanwhile.
"""

import os
import stat
from collections.abc import Iterable, Iterator

from turnback.overlayfs.inodes.table import Node, ReaddirState
from turnback.overlayfs.operations.context import MountContext
from turnback.overlayfs.prefetch.messages import REFRESH_OFFSET
from turnback.overlayfs.protocol import replies
from turnback.store.linux.files import closing_fd
from turnback.store.linux.syscalls import DirectoryEntry, iter_directory_entries

_MAX_REPLY_BYTES = 64 << 10  # a few milliseconds of work, during which other requests wait
_END_OFFSET = (1 << 63) - 1  # ext4 and btrfs give the last entry this next offset


class ReaddirOperations:
    def __init__(self, context: MountContext) -> None:
        self._tree = context.recorder.tree
        self._nodes = context.nodes
        self._descriptors = context.descriptors
        self._coherence = context.coherence
        self._invalidator = context.invalidator
        self._scan_detector = context.scan_detector

    def read_directory(self, tid: int, node_id: int, offset: int, size: int) -> bytes | None:
        """Return at most `size` bytes of entries from `offset`. At the end, return None; then call `end_readdir`."""
        if offset == _END_OFFSET:
            return None
        directory = self._nodes.get_node(node_id)
        max_bytes = min(size, _MAX_REPLY_BYTES)
        path_fd = self._descriptors.get_directory_fd(directory)
        if offset == REFRESH_OFFSET:
            reply, _ = self._build_reply(directory, path_fd, self._iter_stale_entries(directory), max_bytes)
        else:
            with closing_fd(self._tree.reopen_fd(path_fd, os.O_RDONLY | os.O_DIRECTORY)) as fd:
                # An entry takes several times more space in the reply than in getdents64's buffer.
                entries = iter_directory_entries(fd, offset, max_bytes // 4)
                if unlisted_names := self._nodes.unlisted_names.get(node_id):
                    entries = (entry for entry in entries if entry[0] not in unlisted_names)
                reply, file_count = self._build_reply(directory, fd, entries, max_bytes)
            if not reply:
                return None
            if offset == 0:
                self._nodes.readdir_states.setdefault(node_id, ReaddirState()).reader_count += 1
                directory.file_count = 0
            directory.file_count += file_count
        self._scan_detector.record_read(directory, offset, tid)
        return reply

    def end_readdir(self, node_id: int) -> bool:
        """Account for a reader that reached the end. If this returns False, await `end_outdated_readdir` instead."""
        state = self._nodes.readdir_states.get(node_id)
        if state is None:
            return True
        if state.change_count > state.invalidated_change_count:
            return False
        self._remove_reader(node_id, state)
        return True

    async def end_outdated_readdir(self, node_id: int) -> None:
        """Invalidate the kernel's readdir cache, then account for the reader."""
        state = self._nodes.readdir_states.get(node_id)
        if state is None:  # another reader has invalidated it and finished
            return
        change_count = state.change_count
        await self._invalidator.invalidate_readdir_cache(node_id)
        state.invalidated_change_count = max(state.invalidated_change_count, change_count)
        self._remove_reader(node_id, state)

    def _remove_reader(self, node_id: int, state: ReaddirState) -> None:
        state.reader_count -= 1
        if state.reader_count == 0:
            self._nodes.readdir_states.pop(node_id, None)

    def _iter_stale_entries(self, directory: Node) -> Iterator[DirectoryEntry]:
        """Yield the entries for the prefetch worker's attribute refresh."""
        stale_nodes = self._scan_detector.get_stale_nodes(directory)
        while stale_nodes:
            node = stale_nodes.pop()
            if node.parent is directory:
                yield node.name, node.id, node.file_type, REFRESH_OFFSET if stale_nodes else _END_OFFSET

    def _build_reply(
        self, directory: Node, directory_fd: int, entries: Iterable[DirectoryEntry], max_bytes: int
    ) -> tuple[bytes, int]:
        """Encode as many `entries` as fit in `max_bytes`. Also return how many of those are regular files."""
        reply_entries = []
        looked_up_nodes = []
        file_count = 0
        remaining_bytes = max_bytes
        for name, inode, file_type, next_offset in entries:
            remaining_bytes -= replies.DIRENTPLUS_HEADER_BYTES + ((len(name) + 7) & ~7)
            if remaining_bytes < 0:
                break
            if name in (b".", b".."):  # lstat of the root's ".." could re-enter the mount
                reply_entries.append((replies.NAME_ONLY_ENTRY, name, inode, file_type, next_offset))
                continue
            try:
                node, entry = self._coherence.register_entry(directory, name, os.lstat(name, dir_fd=directory_fd))
            except FileNotFoundError:
                continue
            except PermissionError:  # the directory is readable but not searchable
                reply_entries.append((replies.NAME_ONLY_ENTRY, name, inode, file_type, next_offset))
                continue
            reply_entries.append((entry, name, node.id, node.file_type, next_offset))
            looked_up_nodes.append(node)
            if node.file_type == stat.S_IFREG:
                file_count += 1
        for node in looked_up_nodes:  # only now, since an error above would have discarded the reply
            node.lookup_count += 1
        return replies.encode_directory_entries(reply_entries), file_count
