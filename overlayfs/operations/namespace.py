"""create, mknod, mkdir, symlink, tmpfile, link, unlink, rmdir and rename."""

import errno
import os
import re
import stat
from collections.abc import Callable

from turnback.overlayfs.inodes.descriptors import PATH_ACCESS, READ_ACCESS, WRITE_ACCESS
from turnback.overlayfs.inodes.table import Node, make_estale_error, make_os_error
from turnback.overlayfs.operations import ownership
from turnback.overlayfs.operations.context import Caller, MountContext
from turnback.overlayfs.operations.lock_guard import BackingLockGuard
from turnback.overlayfs.protocol import replies
from turnback.overlayfs.protocol.replies import EntryReply
from turnback.store.linux.backing_tree import PathHandle
from turnback.store.linux.files import closing_fd, get_proc_path
from turnback.store.linux.syscalls import RENAME_EXCHANGE, RENAME_NOREPLACE, is_mount_root
from turnback.store.records import MAX_SMALL_FILE_BYTES

# pnpm finds the highest directory that it can hard-link into by linking a file with such a name. At a mount point
# that is the project, so it would put its store there. After EXDEV it uses the store in the home directory.
# If the backing directory is itself a mount point, as in a container, the store is in the project without turnback too.
_PNPM_PROBE_PATTERN = re.compile(rb"_tmp_\d+_[0-9a-f]{8,32}")


class NamespaceOperations:
    """Each method that returns an entry also counts it as a lookup."""

    def __init__(self, context: MountContext, lock_guard: BackingLockGuard) -> None:
        self._recorder = context.recorder
        self._gate = context.gate
        self._host = context.host
        self._nodes = context.nodes
        self._descriptors = context.descriptors
        self._unlinked_inodes = context.unlinked_inodes
        self._hard_links = context.hard_links
        self._coherence = context.coherence
        self._lock_guard = lock_guard

    def mknod(self, caller: Caller, parent_id: int, name: bytes, mode: int, device: int) -> EntryReply:
        """Create a regular or special file. A regular file's descriptor is cached for the writes that follow."""
        unowned_fds = []

        def create_file(directory_fd: int, masked_mode: int) -> None:
            if stat.S_ISREG(mode):
                unowned_fds.append(os.open(name, os.O_RDWR | os.O_CREAT | os.O_EXCL, masked_mode, dir_fd=directory_fd))
            else:
                os.mknod(name, masked_mode, device, dir_fd=directory_fd)

        try:
            node, entry = self._create_entry(caller, parent_id, name, mode, create_file)
            if unowned_fds:
                self._descriptors.add(node, unowned_fds.pop(), WRITE_ACCESS)
                self._lock_guard.mark_unlocked(node)
            return entry
        finally:
            for fd in unowned_fds:
                os.close(fd)

    def mkdir(self, caller: Caller, parent_id: int, name: bytes, mode: int) -> EntryReply:
        """Create a directory."""

        def create_directory(directory_fd: int, masked_mode: int) -> None:
            os.mkdir(name, masked_mode, dir_fd=directory_fd)

        return self._create_entry(caller, parent_id, name, mode, create_directory)[1]

    def symlink(self, caller: Caller, parent_id: int, name: bytes, target: bytes) -> EntryReply:
        """Create a symlink to `target`."""

        def create_symlink(directory_fd: int, _masked_mode: int) -> None:
            os.symlink(target, name, dir_fd=directory_fd)

        return self._create_entry(caller, parent_id, name, stat.S_IFLNK, create_symlink)[1]

    def tmpfile(self, caller: Caller, directory_id: int, mode: int) -> EntryReply:
        """Create a file with O_TMPFILE. Nothing is recorded until it is linked."""
        directory_fd = self._descriptors.get_directory_fd(self._nodes.get_node(directory_id))
        with closing_fd(ownership.create_with_umask(caller.umask, _open_tmpfile, directory_fd, mode)) as fd:
            if ownership.needs_owner_change(caller):
                ownership.set_owner(fd, directory_fd, caller)
            node = self._coherence.register_new_inode(os.fstat(fd))
            self._descriptors.add_pinned(node, os.dup(fd), WRITE_ACCESS)
        node.lookup_count += 1
        return replies.encode_minimal_entry(node.id, stat.S_IFREG, node.generation)

    def link(self, tid: int, node_id: int, parent_id: int, name: bytes) -> EntryReply:
        """Create a hard link to `node_id`."""
        node = self._nodes.get_node(node_id)
        parent = self._nodes.get_node(parent_id)
        is_pnpm_probe = _PNPM_PROBE_PATTERN.fullmatch(node.name) and _PNPM_PROBE_PATTERN.fullmatch(name)
        if is_pnpm_probe and not is_mount_root(self._recorder.tree.root_fd):
            raise make_os_error(errno.EXDEV)
        self._gate.require_admitted(node)
        step = self._gate.get_step(tid, parent, name)
        if self._unlinked_inodes.is_replaced(node):  # the kernel resolved the path before a restore
            raise make_estale_error()
        if self._unlinked_inodes.get_last_stat_result(node):  # link(2) would succeed if the inode is now a blob
            raise make_os_error(errno.ENOENT)
        source_path = get_proc_path(self._descriptors.get_fd(node, PATH_ACCESS))
        handle = self._prepare_entry_mutation(parent, name)
        stat_result = self._recorder.link_inode(step, source_path, handle, source_key=(node.parent, node.name))
        node.ctime_ns = stat_result.st_ctime_ns
        self._nodes.link(parent, name, node)
        self._descriptors.unpin_node(node)
        linked_node, entry = self._coherence.register_entry(parent, name, stat_result)
        linked_node.lookup_count += 1
        return entry

    def remove_entry(self, tid: int, parent_id: int, name: bytes, *, is_directory: bool) -> None:
        """Run rmdir if `is_directory`, else unlink."""
        parent = self._nodes.get_node(parent_id)
        step = self._gate.get_step(tid, parent, name)
        handle = self._prepare_entry_mutation(parent, name)
        stat_result = os.lstat(name, dir_fd=handle.directory_fd)
        if stat.S_ISDIR(stat_result.st_mode) != is_directory:
            raise make_estale_error()
        node, handle = self._pin_before_unlink(parent, handle, stat_result)
        other_key = None
        if node is not None and node.other_names:
            other_key = node.other_names[0] if handle.key == (node.parent, node.name) else (node.parent, node.name)
        try:
            self._recorder.remove_entry(step, handle, stat_result, other_key=other_key)
        except Exception:
            if node is not None:
                self._descriptors.unpin_node(node)
            raise
        self._nodes.unlink(parent, name)
        if node is not None:
            self._unlinked_inodes.record_unlink(node, stat_result)

    def rename(
        self, tid: int, old_parent_id: int, old_name: bytes, new_parent_id: int, new_name: bytes, flags: int
    ) -> None:
        """Run renameat2(2). `flags` may be RENAME_NOREPLACE or RENAME_EXCHANGE."""
        old_parent = self._nodes.get_node(old_parent_id)
        new_parent = self._nodes.get_node(new_parent_id)
        self._gate.require_admitted(old_parent, old_name)
        step = self._gate.get_step(tid, new_parent, new_name)
        source = self._prepare_entry_mutation(old_parent, old_name)
        target = self._prepare_entry_mutation(new_parent, new_name)
        if flags & ~(RENAME_NOREPLACE | RENAME_EXCHANGE):
            raise make_os_error(errno.EINVAL)
        self._host.prepare_rename(step, target.path)
        replaced_stat_result = None if flags else target.lstat()
        replaced_node = None
        if replaced_stat_result is not None:
            replaced_node, target = self._pin_before_unlink(new_parent, target, replaced_stat_result)
        try:
            self._recorder.rename_entry(step, source, target, flags)
        except Exception:
            if replaced_node is not None:
                self._descriptors.unpin_node(replaced_node)
            raise
        self._hard_links.mark_expired()
        source_node = self._nodes.unlink(old_parent, old_name)
        target_node = self._nodes.unlink(new_parent, new_name)
        if source_node is not None:
            self._link_renamed_node(source_node, new_parent, target)
        if target_node is not None and flags & RENAME_EXCHANGE:
            self._link_renamed_node(target_node, old_parent, source)
        if replaced_node is not None and replaced_stat_result is not None:
            self._unlinked_inodes.record_unlink(replaced_node, replaced_stat_result)

    def _create_entry(
        self, caller: Caller, parent_id: int, name: bytes, mode: int, create_callback: Callable[[int, int], None]
    ) -> tuple[Node, EntryReply]:
        """`create_callback` receives the backing directory's descriptor and the mode to use."""
        parent = self._nodes.get_node(parent_id)
        step = self._gate.get_step(caller.pid, parent, name)
        handle = self._prepare_entry_mutation(parent, name)

        def create_as_caller() -> None:
            ownership.create_with_umask(caller.umask, create_callback, handle.directory_fd, mode)
            if ownership.needs_owner_change(caller):
                with closing_fd(handle.open_path_fd()) as path_fd:
                    ownership.set_owner(path_fd, handle.directory_fd, caller)

        try:
            stat_result = self._recorder.create_entry(step, handle, create_as_caller)
        except FileExistsError:  # created out-of-band since the kernel cached a negative entry
            raise make_estale_error() from None
        node, entry = self._coherence.register_entry(parent, name, stat_result)
        node.lookup_count += 1
        return node, entry

    def _prepare_entry_mutation(self, parent: Node, name: bytes) -> PathHandle:
        """Tell the inotify and readdir bookkeeping that the mount is about to change `name`, and return its handle."""
        self._coherence.mutated_names.add((parent, name))
        if readdir_state := self._nodes.readdir_states.get(parent.id):
            readdir_state.change_count += 1
        return self._descriptors.get_path_handle(parent, name)

    def _pin_before_unlink(
        self, parent: Node, handle: PathHandle, stat_result: os.stat_result
    ) -> tuple[Node | None, PathHandle]:
        """Return the node for `stat_result` at `handle`, pinned if that is its last known name: it may be open.

        Also return `handle` with the node's descriptor, if that is readable.
        """
        node = parent.children.get(handle.name)
        if node is None or node.id != self._nodes.get_node_id(stat_result):
            return None, handle
        if not node.other_names:
            self._descriptors.pin_node(node, READ_ACCESS if _is_readable_small_file(stat_result) else PATH_ACCESS)
        descriptor = self._descriptors.find_descriptor(node)
        if descriptor is None or descriptor[1] == PATH_ACCESS:
            return node, handle
        return node, PathHandle(handle.directory_fd, handle.name, handle.path, handle.key, descriptor[0])

    def _link_renamed_node(self, node: Node, parent: Node, handle: PathHandle) -> None:
        self._nodes.link(parent, handle.name, node)
        if stat_result := handle.lstat():
            node.ctime_ns = stat_result.st_ctime_ns


def _open_tmpfile(directory_fd: int, mode: int) -> int:
    return os.open(".", os.O_TMPFILE | os.O_RDWR, stat.S_IMODE(mode), dir_fd=directory_fd)


def _is_readable_small_file(stat_result: os.stat_result) -> bool:
    """Return whether a pre-image holds the file's content, and its mode need not be changed to open it."""
    mode = stat_result.st_mode
    is_readable = stat_result.st_uid == ownership.DAEMON_UID and mode & stat.S_IRUSR != 0
    return is_readable and stat.S_ISREG(mode) and 0 < stat_result.st_size <= MAX_SMALL_FILE_BYTES
