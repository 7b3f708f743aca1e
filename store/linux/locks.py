"""Advisory file locks, and the other ways in which a process can depend on a file's inode."""

import enum
import errno
import fcntl
import os
import signal
import struct
from typing import NamedTuple

_FLOCK = struct.Struct("hhqqi4x")  # struct flock64: type, whence, start, length, pid
_WHOLE_FILE_WRITE_LOCK = _FLOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, 0, 0, 0)
# The file system has no locks. On NFS, an exclusive flock needs a writable descriptor (EBADF).
_UNSUPPORTED_ERRNOS = (errno.ENOLCK, errno.ENOTSUP, errno.ENOSYS, errno.EINVAL, errno.EBADF)
# The file system has no leases, or the file is another user's.
_LEASE_ERRNOS = (errno.EINVAL, errno.ENOLCK, errno.EACCES, errno.EPERM)


class FileUseKind(enum.IntEnum):
    """How a process uses a file, strongest first."""

    LOCK = enum.auto()
    MAPPING = enum.auto()  # shared and writable
    WRITER = enum.auto()  # a writable descriptor
    READER = enum.auto()


class FileUse(NamedTuple):
    """One use of the file `inode`. `pid` is 0, and `process_name` empty, if the process cannot be identified."""

    kind: FileUseKind
    pid: int
    process_name: str
    inode: int
    is_on_mount: bool


def is_file_locked(fd: int) -> bool:
    """Return whether another open file description holds a record lock or a flock on the file of `fd`."""
    try:
        if _FLOCK.unpack(fcntl.fcntl(fd, fcntl.F_OFD_GETLK, _WHOLE_FILE_WRITE_LOCK))[0] != fcntl.F_UNLCK:
            return True
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)  # flock has no query operation
        fcntl.flock(fd, fcntl.LOCK_UN)
    except BlockingIOError:
        return True
    except OSError as error:
        if error.errno not in _UNSUPPORTED_ERRNOS:
            raise
    return False


def has_no_writer(fd: int) -> bool:
    """Return whether a read lease on `fd` proves that no process has its file open or mapped for writing."""
    return is_open_for_writing(fd) is False


def is_open_for_writing(fd: int) -> bool | None:
    """Return whether any process can write to the file of the read-only `fd`, or None if no lease can show that."""
    try:
        # The default signal for a broken lease is SIGIO, which would terminate this process.
        fcntl.fcntl(fd, fcntl.F_SETSIG, signal.SIGURG)
        fcntl.fcntl(fd, fcntl.F_SETLEASE, fcntl.F_RDLCK)
        fcntl.fcntl(fd, fcntl.F_SETLEASE, fcntl.F_UNLCK)
    except BlockingIOError:
        return True
    except OSError as error:
        if error.errno not in _LEASE_ERRNOS:
            raise
        return None
    return False
