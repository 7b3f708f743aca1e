"""Access to the backing directory through descriptors only: never through a symlink, ".." or the mount."""

import contextlib
import errno
import os
import stat
from collections.abc import Callable, Hashable, Iterator
from typing import NamedTuple

from turnback.store.linux.files import NOT_FOUND_ERRORS, closing_fd, get_proc_path
from turnback.store.linux.paths import PATH_MAX_BYTES, join_path
from turnback.store.linux.syscalls import open_beneath
from turnback.store.records import StatSignature, get_stat_signature

type SignatureListener = Callable[[StatSignature, StatSignature], None]

DIRECTORY_FLAGS = os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW

_DEEP_PATH_THRESHOLD = 4  # parent directories
# A directory needs `grant_permissions`, a component is a symlink, a rename raced, or a seccomp filter denies openat2.
_RETRY_BY_COMPONENT_ERRNOS = (errno.EACCES, errno.ELOOP, errno.EAGAIN, errno.EXDEV, errno.ENOSYS, errno.EPERM)


class PathHandle(NamedTuple):
    """An entry `name` in an open directory. The handle does not own `directory_fd`.

    `key` identifies the entry even after an ancestor is renamed. It is None if the caller has no such identity.
    `entry_fd` is a readable descriptor of the entry, if the caller has one. It saves opening the entry again.
    """

    directory_fd: int
    name: bytes
    path: bytes
    key: Hashable = None
    entry_fd: int | None = None

    @property
    def proc_path(self) -> bytes:
        """A path to the entry, for calls that take no directory descriptor."""
        return b"/proc/self/fd/%d/%s" % (self.directory_fd, self.name)

    def lstat(self) -> os.stat_result | None:
        """Return the entry's attributes, or None if it does not exist."""
        try:
            return os.lstat(self.name, dir_fd=self.directory_fd)
        except FileNotFoundError:
            return None

    def open_path_fd(self) -> int:
        """Return a new O_PATH descriptor for the entry itself, even if it is a symlink."""
        return os.open(self.name, os.O_PATH | os.O_NOFOLLOW, dir_fd=self.directory_fd)


class BackingTree:
    """The directory at `path`. Construct it before mounting over `path`; it then stays reachable."""

    def __init__(self, path: str) -> None:
        self.root_fd = os.open(path, os.O_PATH | os.O_DIRECTORY)
        self._uid = os.geteuid()
        self._signature_listeners: list[SignatureListener] = []

    def close(self) -> None:
        os.close(self.root_fd)

    def duplicate(self) -> BackingTree:
        """Return the same directory with a new descriptor and no listeners."""
        return BackingTree(f"/proc/self/fd/{self.root_fd}")

    def add_signature_listener(self, listener: SignatureListener) -> None:
        """Call `listener(old, new)` whenever `grant_permissions` has changed the ctime of a non-directory."""
        self._signature_listeners.append(listener)

    @contextlib.contextmanager
    def grant_permissions(self, fd: int, mode_bits: int) -> Iterator[None]:
        """Add `mode_bits` to `fd` temporarily: a file's mode must not stop its owner from saving or restoring it."""
        original = os.fstat(fd)
        if self._uid == 0 or original.st_uid != self._uid or original.st_mode & mode_bits == mode_bits:
            yield
            return
        os.chmod(get_proc_path(fd), stat.S_IMODE(original.st_mode) | mode_bits)
        try:
            yield
        finally:
            os.chmod(get_proc_path(fd), stat.S_IMODE(original.st_mode))
            if not stat.S_ISDIR(original.st_mode):
                for listener in self._signature_listeners:
                    listener(get_stat_signature(original), get_stat_signature(os.fstat(fd)))

    @contextlib.contextmanager
    def open_parent(self, path: bytes, mode_bits: int = stat.S_IXUSR) -> Iterator[PathHandle]:
        """Yield a handle for `path`, with `mode_bits` granted on its parent directory. `path` need not exist."""
        if not path:  # "." would require search permission on the root
            with closing_fd(os.open("/proc/self/fd", os.O_PATH)) as proc_fd:
                yield PathHandle(proc_fd, b"%d/" % self.root_fd, path)
            return
        if b"/../" in b"/%s/" % path:
            raise OSError(errno.EINVAL, "the path leaves the workspace")
        directory_fd, remaining_path = self._open_deep_prefix(path)
        *parent_names, name = remaining_path.split(b"/")
        try:
            for parent_name in parent_names:
                try:
                    child_fd = os.open(parent_name, DIRECTORY_FLAGS, dir_fd=directory_fd)
                except PermissionError:
                    with self.grant_permissions(directory_fd, stat.S_IXUSR):
                        child_fd = os.open(parent_name, DIRECTORY_FLAGS, dir_fd=directory_fd)
                os.close(directory_fd)
                directory_fd = child_fd
            with self.grant_permissions(directory_fd, mode_bits):
                yield PathHandle(directory_fd, name, path)
        finally:
            os.close(directory_fd)

    def _open_deep_prefix(self, path: bytes) -> tuple[int, bytes]:
        """Return a new descriptor for an ancestor of `path`, and `path` relative to it.

        A deep path is resolved with one call per PATH_MAX bytes, and not one per component.
        """
        directory_fd = os.dup(self.root_fd)
        while path.count(b"/") >= _DEEP_PATH_THRESHOLD and (end := path.rfind(b"/", 0, PATH_MAX_BYTES)) > 0:
            try:
                prefix_fd = open_beneath(directory_fd, path[:end], DIRECTORY_FLAGS)
            except OSError as error:
                if error.errno in _RETRY_BY_COMPONENT_ERRNOS:
                    break
                os.close(directory_fd)
                raise
            os.close(directory_fd)
            directory_fd, path = prefix_fd, path[end + 1 :]
        return directory_fd, path

    @contextlib.contextmanager
    def open_path(self, path: bytes) -> Iterator[int]:
        """Yield an O_PATH descriptor for `path`."""
        with self.open_parent(path) as handle:
            path_fd = handle.open_path_fd()
        with closing_fd(path_fd):
            yield path_fd

    def stat_path(self, path: bytes) -> os.stat_result | None:
        """Return the attributes of `path`, or None if it is absent or an ancestor is not a directory."""
        try:
            with self.open_parent(path) as handle:
                return handle.lstat()
        except NOT_FOUND_ERRORS:
            return None

    def open_file(self, handle: PathHandle, flags: int) -> int:
        """Open a file regardless of its own mode. O_NONBLOCK is added, in case a FIFO has replaced the file."""
        try:
            return os.open(handle.name, flags | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=handle.directory_fd)
        except PermissionError:
            with closing_fd(handle.open_path_fd()) as path_fd:
                return self.reopen_fd(path_fd, flags)

    def reopen_fd(self, fd: int, flags: int) -> int:
        """Return a new descriptor with `flags` for the inode behind `fd`, regardless of its mode."""
        try:
            return os.open(get_proc_path(fd), flags | os.O_NONBLOCK)
        except PermissionError:
            with self.grant_permissions(fd, stat.S_IRUSR | stat.S_IWUSR):
                return os.open(get_proc_path(fd), flags | os.O_NONBLOCK)

    def read_xattrs(self, handle: PathHandle) -> dict[bytes, bytes]:
        """Return an entry's extended attributes, which are empty if the file system does not support them."""
        try:
            if handle.entry_fd is None:
                names = os.listxattr(handle.proc_path, follow_symlinks=False)
            else:
                names = os.listxattr(handle.entry_fd)
        except OSError as error:
            if error.errno == errno.ENOTSUP:
                return {}
            raise
        if not names:
            return {}
        with closing_fd(handle.open_path_fd()) as path_fd, self.grant_permissions(path_fd, stat.S_IRUSR):
            return {os.fsencode(name): os.getxattr(get_proc_path(path_fd), name) for name in names}

    def list_directory(self, path: bytes) -> list[tuple[bytes, int, bool]]:
        """Return (name, inode, is_directory) for each entry of `path`. A non-directory has no entries."""
        with self.open_path(path) as path_fd, self.grant_permissions(path_fd, stat.S_IRUSR | stat.S_IXUSR):
            if not stat.S_ISDIR(os.fstat(path_fd).st_mode):
                return []
            with os.scandir(get_proc_path(path_fd)) as entries:
                return [(entry.name, entry.inode(), entry.is_dir(follow_symlinks=False)) for entry in entries]

    def stat_entries(self, path: bytes) -> dict[bytes, os.stat_result]:
        """Return the attributes of each entry of the directory `path`, by name."""
        stat_results = {}
        with self.open_path(path) as path_fd, self.grant_permissions(path_fd, stat.S_IRUSR | stat.S_IXUSR):
            for name in os.listdir(get_proc_path(path_fd)):
                try:
                    stat_results[name] = os.lstat(name, dir_fd=path_fd)
                except FileNotFoundError:
                    continue
        return stat_results

    def walk_entries(self, prefix: bytes) -> Iterator[tuple[bytes, int, bool]]:
        """Yield (path, inode, is_directory) for each entry under `prefix`. Unreadable directories are skipped."""
        pending = [prefix]
        while pending:
            directory = pending.pop()
            try:
                entries = self.list_directory(directory)
            except (PermissionError, *NOT_FOUND_ERRORS):
                continue
            for name, inode, is_directory in entries:
                path = join_path(directory, name)
                if is_directory:
                    pending.append(path)
                yield path, inode, is_directory

    def walk_files(self, prefix: bytes) -> Iterator[tuple[bytes, int]]:
        """Yield (path, inode) for each non-directory of `walk_entries`."""
        return ((path, inode) for path, inode, is_directory in self.walk_entries(prefix) if not is_directory)

    def index_paths_by_inode(self) -> dict[int, list[bytes]]:
        """Walk the whole tree, which is the only way to find the other names of a hard link."""
        paths_by_inode: dict[int, list[bytes]] = {}
        for path, inode in self.walk_files(b""):
            paths_by_inode.setdefault(inode, []).append(path)
        return paths_by_inode
