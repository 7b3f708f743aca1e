"""Resolve a path argument as the calling thread does: with its root, working directory, descriptors and /proc/self."""

import errno
import os
import stat

from turnback.daemon.seccomp.errors import CallerUnreadableError, MissingParentError
from turnback.daemon.seccomp.locator import Directory, Entry, InodeKey, WorkspaceLocator, get_inode_key
from turnback.processes import procfs
from turnback.store.linux.backing_tree import DIRECTORY_FLAGS
from turnback.store.linux.files import NOT_FOUND_ERRORS
from turnback.store.linux.syscalls import AT_FDCWD, get_file_system_type, get_mount_id, open_beneath

_MAX_SYMLINKS = 40  # the kernel's limit
_MAX_RECENT_PARENTS = 384
_PROC_SUPER_MAGIC = 0x9FA0
_PROC_ROOT_INODE = 1
_SPECIAL_NAMES = (b"", b".", b"..")
_KERNEL_ERRNOS = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.ENAMETOOLONG, errno.ESRCH, errno.EACCES)


class PathResolver:
    def __init__(self, locator: WorkspaceLocator) -> None:
        self._locator = locator

    def resolve_path(
        self, thread_id: int, fd: int, path: bytes, *, follow_symlink: bool, is_fd_root: bool = False
    ) -> Entry | None:
        """Return the entry that `path` names, relative to the descriptor `fd` of `thread_id`, or `fd`'s if it is empty.

        Return None if the kernel will reject `path` too. `is_fd_root` stands for RESOLVE_IN_ROOT.
        Raises MissingParentError and CallerUnreadableError.
        """
        is_absolute = path.startswith(b"/") and not is_fd_root
        parent_path, _, name = path.rpartition(b"/")
        try:
            if name not in _SPECIAL_NAMES and (
                parent := self._find_plain_parent(thread_id, fd, parent_path, is_absolute=is_absolute)
            ):
                entry = self._locator.make_entry(parent, name)
                if not (follow_symlink and entry.stat_result and stat.S_ISLNK(entry.stat_result.st_mode)):
                    return entry
            start = _open_root(thread_id) if is_absolute else _open_descriptor(thread_id, fd)
            if not path:
                return self._locator.locate_inode(thread_id, start)
            root = start if is_absolute or is_fd_root else None
            return self._walk_path(thread_id, root, start, path, follow_symlink=follow_symlink)
        except OSError as error:
            if error.errno not in _KERNEL_ERRNOS:
                raise
            # A process with capabilities, as in a user namespace, can search directories that the daemon cannot.
            if error.errno == errno.EACCES and _read_capabilities(thread_id) & ~_read_capabilities(os.getpid()):
                raise CallerUnreadableError(error) from None
            return None

    def _find_plain_parent(self, thread_id: int, fd: int, path: bytes, *, is_absolute: bool) -> Directory | None:
        """The fast path, for a directory that exists below its starting point and is reached by no symlink."""
        proc_path = b"%s/%s" % (b"/proc/%d/root" % thread_id if is_absolute else _get_link(thread_id, fd), path)
        recent_parents = self._locator.recent_parents
        try:
            if recent_parent := recent_parents.get(proc_path):
                stat_result = os.stat(proc_path)
                if recent_parent[0] == (stat_result.st_dev, stat_result.st_ino):
                    return recent_parent[1]
            directory = _open_root(thread_id) if is_absolute else _open_descriptor(thread_id, fd)
            if relative_path := path.lstrip(b"/"):
                directory = Directory(open_beneath(directory.fd, relative_path, DIRECTORY_FLAGS))
        except OSError:  # the walk finds the cause
            return None
        stat_result = os.fstat(directory.fd)
        directory = self._locator.locate_directory(thread_id, directory, stat_result)
        if len(recent_parents) < _MAX_RECENT_PARENTS:
            recent_parents[proc_path] = (get_inode_key(stat_result), directory)
        return directory

    def _walk_path(
        self, thread_id: int, root: Directory | None, directory: Directory, path: bytes, *, follow_symlink: bool
    ) -> Entry:
        names = _split_reversed(path)
        symlink_count = 0
        while names:
            name = names.pop()
            if name == b"..":
                root = root or _open_root(thread_id)
                if not _is_same_directory(directory, root):
                    directory = Directory(os.open(name, DIRECTORY_FLAGS, dir_fd=directory.fd))
                continue
            try:
                is_symlink = stat.S_ISLNK(os.lstat(name, dir_fd=directory.fd).st_mode)
            except FileNotFoundError:
                is_symlink = False
            if not names and name != b"." and not (is_symlink and follow_symlink):
                return self._locator.make_entry(self._locator.locate_directory(thread_id, directory), name)
            if not is_symlink:
                directory = self._open_child(thread_id, directory, name)
                continue
            symlink_count += 1
            if symlink_count > _MAX_SYMLINKS:
                raise OSError(errno.ELOOP, os.strerror(errno.ELOOP))
            if (proc_target := _open_proc_symlink(thread_id, directory, name)) is not None:
                directory = proc_target
                continue
            target = os.readlink(name, dir_fd=directory.fd)
            names += _split_reversed(target)
            if target.startswith(b"/"):
                directory = root = root or _open_root(thread_id)
        return self._locator.locate_inode(thread_id, directory)

    def _open_child(self, thread_id: int, directory: Directory, name: bytes) -> Directory:
        try:
            return Directory(os.open(name, DIRECTORY_FLAGS, dir_fd=directory.fd))
        except NOT_FOUND_ERRORS as error:
            if error.errno is None or self._locator.locate_directory(thread_id, directory).path is None:
                raise
            raise MissingParentError(error.errno) from None


def read_descriptor_key(thread_id: int, fd: int) -> InodeKey | None:
    """Return the inode of the descriptor `fd` of `thread_id`, or None if there is none that can be read."""
    try:
        stat_result = os.stat(b"/proc/%d/fd/%d" % (thread_id, fd))
    except procfs.UNAVAILABLE_PROCESS_ERRORS:
        return None
    return stat_result.st_dev, stat_result.st_ino


def _split_reversed(path: bytes) -> list[bytes]:
    """Return the components of `path`, last first. A final "." stays, so that what precedes it is a directory."""
    names = [name for name in reversed(path.split(b"/")) if name]
    return [name for index, name in enumerate(names) if name != b"." or index == 0]


def _open_proc_symlink(thread_id: int, directory: Directory, name: bytes) -> Directory | None:
    """Open the target of a symlink in /proc whose text does not lead the daemon there. Return None for any other."""
    if get_file_system_type(directory.fd) != _PROC_SUPER_MAGIC:
        return None
    if os.fstat(directory.fd).st_ino != _PROC_ROOT_INODE:
        return Directory(os.open(name, os.O_PATH, dir_fd=directory.fd))
    if name in (b"self", b"thread-self"):
        return Directory(os.open(b"/proc/%d" % thread_id, os.O_PATH))
    return None


def _get_link(thread_id: int, fd: int) -> bytes:
    return b"/proc/%d/cwd" % thread_id if fd == AT_FDCWD else b"/proc/%d/fd/%d" % (thread_id, fd)


def _open_descriptor(thread_id: int, fd: int) -> Directory:
    try:
        return Directory(os.open(_get_link(thread_id, fd), os.O_PATH))
    except PermissionError as error:
        raise CallerUnreadableError(error) from None


def _open_root(thread_id: int) -> Directory:
    try:
        return Directory(os.open(b"/proc/%d/root" % thread_id, os.O_PATH))
    except PermissionError as error:  # it is non-dumpable, but anyone can read its mount table
        if procfs.read_proc_file(thread_id, "mountinfo") != procfs.read_proc_file(os.getpid(), "mountinfo"):
            raise CallerUnreadableError(error) from None
        return Directory(os.open(b"/", os.O_PATH))


def _is_same_directory(left: Directory, right: Directory) -> bool:
    return os.path.sameopenfile(left.fd, right.fd) and get_mount_id(left.fd) == get_mount_id(right.fd)


def _read_capabilities(thread_id: int) -> int:
    return int(procfs.parse_field(procfs.read_proc_file(thread_id, "status"), b"CapEff") or b"0", 16)
