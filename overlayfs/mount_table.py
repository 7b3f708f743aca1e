"""Parse /proc/PID/mountinfo and detect a disconnected mount. The hook imports this, so its imports are cheap."""

import errno
import os
lazy import re

FILESYSTEM_TYPE = "fuse.turnback"
SOURCE_PREFIX = "turnback-"  # followed by the name of the store

_devices_by_path: dict[str, int | None] = {}  # not functools.cache, which would import `collections`


class MountEntry:
    """`options` has the mount options, then the superblock options. Not a NamedTuple, which would import `typing`.

    `store_name` is set for the root of a turnback mount, but not for a bind mount of one of its subdirectories.
    `root` is the path of the mount's root within its file system.
    """

    def __init__(
        self,
        path: str,
        filesystem_type: str,
        options: str,
        device: int,
        mount_id: int,
        store_name: str | None = None,
        root: bytes = b"/",
    ) -> None:
        self.path = path
        self.type = filesystem_type
        self.options = options
        self.device = device
        self.id = mount_id
        self.store_name = store_name
        self.root = root


def read_mount_table(pid: int | str = "self") -> list[MountEntry]:
    """Return the mounts of `pid`'s namespace in mount order, so the last entry for a path is the topmost."""
    with open(f"/proc/{pid}/mountinfo", "rb") as mountinfo:
        return [_parse_mountinfo_line(line) for line in mountinfo]


def _parse_mountinfo_line(line: bytes) -> MountEntry:
    mount_part, superblock_part = line.rstrip(b"\n").split(b" - ", 1)
    mount_id, _, device, root, escaped_path, mount_options, *_ = mount_part.split(b" ")
    filesystem_type, source, *_, superblock_options = superblock_part.split(b" ")
    major, minor = device.split(b":")
    is_turnback_root = os.fsdecode(filesystem_type) == FILESYSTEM_TYPE and root == b"/"
    return MountEntry(
        path=os.fsdecode(_unescape_path(escaped_path)),
        filesystem_type=os.fsdecode(filesystem_type),
        options=os.fsdecode(mount_options + b"," + superblock_options),
        device=os.makedev(int(major), int(minor)),
        mount_id=int(mount_id),
        store_name=os.fsdecode(source).removeprefix(SOURCE_PREFIX) if is_turnback_root else None,
        root=_unescape_path(root),
    )


def _unescape_path(path: bytes) -> bytes:
    return re.sub(rb"\\([0-7]{3})", lambda match: bytes([int(match[1], 8)]), path) if b"\\" in path else path


def find_turnback_mount(path: str) -> MountEntry | None:
    """Return the topmost mount at `path` if it is a turnback mount."""
    topmost = next((entry for entry in reversed(read_mount_table()) if entry.path == path), None)
    return topmost if topmost is not None and topmost.type == FILESYSTEM_TYPE else None


def get_mount_device(path: str) -> int | None:
    """Return st_dev of the turnback mount at `path`. Cached, so the caller must not outlive the mount."""
    if path not in _devices_by_path:
        entry = find_turnback_mount(path)
        _devices_by_path[path] = None if entry is None else entry.device
    return _devices_by_path[path]


class MountPoint:
    """A mount point, identified by a descriptor of its parent directory, which the instance never closes.

    It remains reachable when an ancestor is renamed, and when another mount covers that parent.
    """

    def __init__(self, path: str) -> None:
        parent_path, self._name = os.path.split(path)
        self.parent_fd = os.open(parent_path, os.O_PATH | os.O_DIRECTORY)
        self.proc_path = f"/proc/self/fd/{self.parent_fd}/{self._name}"
        self._device: int | None = None

    @property
    def path(self) -> str:
        """The current path, as the mount table shows it."""
        return os.path.join(os.readlink(f"/proc/self/fd/{self.parent_fd}"), self._name)

    @property
    def device(self) -> int | None:
        """The st_dev of the turnback mount there. Cached, so the caller must not outlive the mount."""
        if self._device is None and (entry := find_turnback_mount(self.path)):
            self._device = entry.device
        return self._device


def find_covering_mount(path: str) -> MountEntry | None:
    """Return a turnback mount above `path`. It was mounted after any mount at `path`, which it hides from umount."""
    entries = (entry for entry in read_mount_table() if entry.type == FILESYSTEM_TYPE)
    return next((entry for entry in entries if path.startswith(entry.path + "/")), None)


def is_disconnected(path: str) -> bool:
    """Return whether `path` is on a FUSE mount whose daemon has exited."""
    try:
        os.statvfs(path)  # the kernel never caches this, unlike stat
    except OSError as error:
        return error.errno in (errno.ENOTCONN, errno.ECONNABORTED)
    return False
