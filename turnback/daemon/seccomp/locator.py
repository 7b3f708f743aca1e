"""Find the workspace path of a file or directory that was opened in any mount namespace."""

import errno
import os
import stat

import msgspec

from turnback.daemon.seccomp.errors import MissingParentError, StateOutdated
from turnback.overlayfs import mount_table
from turnback.processes import procfs
from turnback.store.linux.backing_tree import BackingTree, PathHandle
from turnback.store.linux.files import NOT_FOUND_ERRNOS, closing_fd, get_proc_path, suppress_errnos
from turnback.store.linux.paths import is_within, join_path
from turnback.store.linux.syscalls import is_mount_root

type InodeKey = tuple[int, int]  # st_dev and st_ino

_DELETED_SUFFIX = b" (deleted)"
_MAX_CACHED_DIRECTORIES = 384


class Directory:
    """An O_PATH descriptor, which is closed with the last reference. `path` is None outside the workspace."""

    __slots__ = ("fd", "path")

    def __init__(self, fd: int, path: bytes | None = None) -> None:
        self.fd = fd
        self.path = path

    def __del__(self) -> None:
        os.close(self.fd)


class Entry(msgspec.Struct, eq=False, gc=False):
    """What a path argument refers to. `stat_result` is None if it is absent, and `handle` is valid with `directory`."""

    directory: Directory
    handle: PathHandle
    stat_result: os.stat_result | None
    is_inside: bool  # otherwise `handle.path` is meaningless
    has_unknown_name: bool = False  # it was opened by a name that is deleted or too long, and may have another


class WorkspaceLocator:
    """A path from /proc is only a candidate. It counts if it leads to the same inode in `tree`."""

    def __init__(self, tree: BackingTree, excluded_path: str) -> None:
        """Nothing at or below the absolute `excluded_path` counts as part of the workspace."""
        self._tree = tree
        self._excluded_path = os.fsencode(os.path.realpath(excluded_path))[1:]
        self._root_mount_id = _read_mount_id(tree.root_fd)
        self.root_key = get_inode_key(os.fstat(tree.root_fd))
        self.device = self.root_key[0]
        self._directories: dict[tuple[int, int, bytes], Directory | None] = {}  # by device, inode and path from /proc
        # By their path through /proc/TID. Nothing shows if one is moved out-of-band, so they expire soon.
        self.recent_parents: dict[bytes, tuple[InodeKey, Directory]] = {}
        self._generation = 0

    def clear_cache(self) -> None:
        self._directories.clear()
        self.recent_parents.clear()

    def invalidate_paths(self) -> None:
        """Call this after a directory has been renamed, so that no later handle has the key of an earlier one."""
        self._generation += 1
        self.clear_cache()

    def make_handle(self, directory_fd: int, name: bytes, path: bytes) -> PathHandle:
        """Return a handle with the key of `path`."""
        return PathHandle(directory_fd, name, path, (self._generation, path))

    def make_entry(self, directory: Directory, name: bytes) -> Entry:
        """Return the current state of `name` in `directory`."""
        try:
            stat_result = os.lstat(name, dir_fd=directory.fd)
        except FileNotFoundError:
            stat_result = None
        if directory.path is None:
            return Entry(directory, PathHandle(directory.fd, name, name), stat_result, is_inside=False)
        handle = self.make_handle(directory.fd, name, join_path(directory.path, name))
        return Entry(directory, handle, stat_result, is_inside=True)

    def open_entry(self, path: bytes) -> Entry:
        """Return the current state of the workspace's `path`, whose parent must exist."""
        with self._tree.open_parent(path) as handle:
            directory = Directory(os.dup(handle.directory_fd), path.rpartition(b"/")[0])
            return Entry(directory, self.make_handle(directory.fd, handle.name, path), handle.lstat(), is_inside=True)

    def locate_directory(
        self, thread_id: int, directory: Directory, stat_result: os.stat_result | None = None
    ) -> Directory:
        """Return the workspace's own descriptor for a `directory` of `thread_id`, or else `directory` itself."""
        stat_result = stat_result or os.fstat(directory.fd)
        key = (stat_result.st_dev, stat_result.st_ino, read_fd_path(directory.fd))
        try:
            return self._directories[key] or directory
        except KeyError:
            path = self._find_path(thread_id, directory.fd, stat_result, key[2])
        located_directory = None
        if path is not None:
            with suppress_errnos(*NOT_FOUND_ERRNOS), self._tree.open_path(path) as path_fd:
                located_directory = Directory(os.dup(path_fd), path)
        if (
            located_directory is None
            and read_fd_path(directory.fd).endswith(_DELETED_SUFFIX)
            and not os.fstat(directory.fd).st_nlink
        ):
            raise MissingParentError(errno.ENOENT)  # the caller could find a new directory at its path
        if len(self._directories) >= _MAX_CACHED_DIRECTORIES:
            self.clear_cache()
        self._directories[key] = located_directory
        return located_directory or directory

    def locate_inode(self, thread_id: int, inode: Directory) -> Entry:
        """Return the entry by which `thread_id` has opened `inode`, which may be of any type."""
        stat_result = os.fstat(inode.fd)
        proc_path = read_fd_path(inode.fd) if stat_result.st_nlink else b""
        path = self._find_path(thread_id, inode.fd, stat_result, proc_path)
        if path is not None and (entry := self.find_entry(path, get_inode_key(stat_result))):
            return entry
        if proc_path and read_fd_path(inode.fd) != proc_path:  # another thread has just renamed it
            raise StateOutdated
        has_unknown_name = stat_result.st_nlink > 0 and (not proc_path or proc_path.endswith(_DELETED_SUFFIX))
        return Entry(
            inode, PathHandle(inode.fd, b"", b""), stat_result, is_inside=False, has_unknown_name=has_unknown_name
        )

    def locate_mount_root(self, thread_id: int, entry: Entry) -> Entry:
        """Return what `entry`, whose parent is outside the workspace, is in it: the root, or a bind mount's source."""
        if entry.handle.name and entry.stat_result is not None and entry.stat_result.st_dev == self.device:
            inode = Directory(entry.handle.open_path_fd())
            if get_inode_key(entry.stat_result) == self.root_key or is_mount_root(inode.fd):
                return self.locate_inode(thread_id, inode)
        return entry

    def find_entry(self, path: bytes, inode_key: InodeKey) -> Entry | None:
        """Return the current state of the workspace's `path`, if it is a name of the inode `inode_key`."""
        with suppress_errnos(*NOT_FOUND_ERRNOS, errno.EACCES):
            entry = self.open_entry(path)
            if entry.stat_result is not None and get_inode_key(entry.stat_result) == inode_key:
                return entry
        return None

    def _find_path(self, thread_id: int, fd: int, stat_result: os.stat_result, proc_path: bytes) -> bytes | None:
        if not proc_path.startswith(b"/"):  # a pipe or a socket
            return None
        root_path = read_fd_path(self._tree.root_fd)[1:]
        path = self._verify_path(proc_path[1:], root_path, stat_result)
        if path is None and (mount_id := _read_mount_id(fd)) != self._root_mount_id:
            for own_path in _translate_path(thread_id, mount_id, proc_path):
                if (path := self._verify_path(own_path[1:], root_path, stat_result)) is not None:
                    break
        return path

    def _verify_path(self, absolute_path: bytes, root_path: bytes, stat_result: os.stat_result) -> bytes | None:
        """Return `absolute_path` relative to `root_path`, if it is `stat_result`'s. Neither has its first slash."""
        if not is_within(absolute_path, root_path):
            return None
        if is_within(absolute_path, self._excluded_path) and not is_within(root_path, self._excluded_path):
            return None
        path = absolute_path[len(root_path) :].lstrip(b"/")
        own_stat_result = self._tree.stat_path(path)
        return path if own_stat_result is not None and os.path.samestat(own_stat_result, stat_result) else None


def get_inode_key(stat_result: os.stat_result) -> InodeKey:
    return stat_result.st_dev, stat_result.st_ino


def _translate_path(thread_id: int, mount_id: int, proc_path: bytes) -> list[bytes]:
    """Return the paths in the daemon's mount namespace for `proc_path`, which is on a mount of `thread_id`."""
    mount = next((entry for entry in mount_table.read_mount_table(thread_id) if entry.id == mount_id), None)
    if mount is None:
        return []
    # The mount table is relative to the thread's root directory, and `proc_path` to that of its namespace.
    mount_path = os.fsencode(procfs.read_proc_link(thread_id, "root").rstrip("/") + mount.path).rstrip(b"/")
    file_system_path = mount.root.rstrip(b"/") + proc_path.removeprefix(mount_path).rstrip(b"/")
    return [
        os.fsencode(entry.path).rstrip(b"/") + file_system_path.removeprefix(entry.root.rstrip(b"/"))
        for entry in mount_table.read_mount_table()
        if entry.device == mount.device and is_within(file_system_path[1:], entry.root[1:])
    ]


def _read_mount_id(fd: int) -> int:
    return int(procfs.parse_field(procfs.read_proc_file(os.getpid(), f"fdinfo/{fd}"), b"mnt_id"))


def read_fd_path(fd: int) -> bytes:
    """Return the absolute path of `fd` in its mount namespace. Only a directory's may exceed PATH_MAX."""
    try:
        return os.readlink(get_proc_path(fd))
    except OSError as error:
        if error.errno != errno.ENAMETOOLONG:
            raise
    if not stat.S_ISDIR(os.fstat(fd).st_mode):
        return b""
    names = []
    directory = Directory(os.dup(fd))
    while not (prefix := procfs.read_proc_link(os.getpid(), f"fd/{directory.fd}")):
        inode = os.fstat(directory.fd).st_ino
        directory = Directory(os.open(b"..", os.O_PATH, dir_fd=directory.fd))
        with closing_fd(os.open(b".", os.O_RDONLY, dir_fd=directory.fd)) as list_fd, os.scandir(list_fd) as entries:
            names.append(next((entry.name for entry in entries if entry.inode() == inode), ""))
    return os.fsencode("/".join([prefix, *reversed(names)]))
