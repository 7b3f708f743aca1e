"""inotify watches on backing directories."""

import errno
import io
import os
import struct
from pathlib import Path

from turnback.overlayfs.mount_table import read_mount_table
from turnback.store.linux.files import suppress_os_errors
from turnback.store.linux.paths import PATH_MAX_BYTES
from turnback.store.linux.syscalls import check_errno, libc

IN_MODIFY = 0x2
IN_ATTRIB = 0x4
IN_CLOSE_WRITE = 0x8
IN_MOVED_FROM = 0x40
IN_MOVED_TO = 0x80
IN_CREATE = 0x100
IN_DELETE = 0x200
IN_Q_OVERFLOW = 0x4000
IN_IGNORED = 0x8000
IN_ONLYDIR = 0x1000000
IN_DONT_FOLLOW = 0x2000000
IN_EXCL_UNLINK = 0x4000000

NAMESPACE_EVENTS = IN_MOVED_FROM | IN_MOVED_TO | IN_CREATE | IN_DELETE
UNLINK_EVENTS = IN_MOVED_TO | IN_DELETE  # the inode that had the name has lost a link

_WATCH_MASK = IN_MODIFY | IN_ATTRIB | IN_CLOSE_WRITE | NAMESPACE_EVENTS | IN_ONLYDIR | IN_DONT_FOLLOW | IN_EXCL_UNLINK
_EVENT_HEADER = struct.Struct("=iI4xI")  # wd, mask, len
_EVENT_HEADER_BYTES = _EVENT_HEADER.size
_MAX_EVENT_BYTES = _EVENT_HEADER_BYTES + PATH_MAX_BYTES
_READ_BYTES = 1 << 16
_REMOTE_FILESYSTEM_TYPES = ("nfs", "cifs", "smb", "9p", "virtiofs", "ceph", "afs", "lustre", "fuse", "vboxsf")


def find_unwatchable_devices() -> set[int]:
    """Return the devices of file systems that another machine or a daemon can change without an inotify event."""
    return {entry.device for entry in read_mount_table() if entry.type.startswith(_REMOTE_FILESYSTEM_TYPES)}


def get_default_max_watches() -> int:
    """Return half of the user's limit, since editors and development servers need watches too."""
    return int(Path("/proc/sys/fs/inotify/max_user_watches").read_text()) // 2


class Inotify:
    def __init__(self) -> None:
        self.fd = check_errno(libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC))
        self._read = io.FileIO(self.fd, "r", closefd=False).read  # returns None instead of raising EAGAIN

    def add_watch(self, path: bytes, mask: int = _WATCH_MASK) -> int:
        """Return the watch descriptor, which is the same for repeated calls on one inode."""
        return check_errno(libc.inotify_add_watch(self.fd, path, mask))

    def remove_watch(self, watch: int) -> None:
        """Remove `watch`, unless the kernel has already done so because the directory was deleted."""
        with suppress_os_errors("inotify_rm_watch", errno.EINVAL):
            check_errno(libc.inotify_rm_watch(self.fd, watch))

    def read_events(self) -> dict[tuple[int, bytes], int]:
        """Return the masks of all queued events, merged by (watch descriptor, name). Does not block."""
        masks: dict[tuple[int, bytes], int] = {}
        unpack_header = _EVENT_HEADER.unpack_from
        while data := self._read(_READ_BYTES):
            byte_count = len(data)
            end = 0
            while end < byte_count:
                watch, mask, name_length = unpack_header(data, end)
                name_start = end + _EVENT_HEADER_BYTES
                end = name_start + name_length
                key = (watch, data[name_start:end].rstrip(b"\0"))
                masks[key] = masks.get(key, 0) | mask
            if byte_count + _MAX_EVENT_BYTES <= _READ_BYTES:  # the read did not stop for lack of space
                break
        return masks
