"""Linux system calls that the os module lacks, in every CPython build or only in some.

Each function raises OSError on failure, and releases the GIL during the call.
"""

import ctypes
import functools
import os
import struct
from collections.abc import Callable, Iterator

type DirectoryEntry = tuple[bytes, int, int, int]  # name, inode, S_IFMT bits, offset of the next entry
type Timespec = tuple[int, int]  # seconds, nanoseconds

AT_FDCWD = -100
MNT_FORCE = 1
RENAME_NOREPLACE = 1
RENAME_EXCHANGE = 2
UTIME_NOW: Timespec = (0, (1 << 30) - 1)
UTIME_OMIT: Timespec = (0, (1 << 30) - 2)

_AT_EMPTY_PATH = 0x1000
_MFD_CLOEXEC = 1
_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_PR_SET_NO_NEW_PRIVS = 38
_SECCOMP_SET_MODE_FILTER = 1
_RWF_APPEND = 0x10
_STATX_ATTR_MOUNT_ROOT = 0x2000
_STATX_BTIME = 0x800
_STATX_MNT_ID = 0x1000
_STATX_MNT_ID_UNIQUE = 0x4000
# glibc wraps these only from version 2.36. The numbers are the same on all architectures but Alpha and MIPS.
_SYS_PIDFD_SEND_SIGNAL = 424
_SYS_PIDFD_OPEN = 434
_SYS_OPENAT2 = 437
_RESOLVE_NO_SYMLINKS = 0x04
_RESOLVE_BENEATH = 0x08

_DIRENT_HEADER = struct.Struct("=QqHB")  # d_ino, d_off, d_reclen, d_type
_OPEN_HOW = struct.Struct("=QQQ")  # flags, mode, resolve
_STATX_DEVICE = struct.Struct("=136xII112x")  # stx_dev_major and stx_dev_minor in struct statx
_STATX_BIRTH_TIME = struct.Struct("=I76xqI164x")  # stx_mask and stx_btime
_STATX_ATTRIBUTES = struct.Struct("=8xQ240x")  # stx_attributes
_STATX_MOUNT_ID = struct.Struct("=144xQ104x")  # stx_mnt_id
_STATFS_TYPE = struct.Struct("l248x")  # f_type, and more than the rest of struct statfs
_TIMESPEC_PAIR = struct.Struct("llll")
_ZERO_OFFSET = ctypes.c_int64(0)
_LONG_ONE = ctypes.c_long(1)

libc = ctypes.CDLL(None, use_errno=True)


class _Iovec(ctypes.Structure):
    _fields_ = (("iov_base", ctypes.c_char_p), ("iov_len", ctypes.c_size_t))


class _SockFprog(ctypes.Structure):
    _fields_ = (("len", ctypes.c_ushort), ("filter", ctypes.c_char_p))


class MemoryReader:
    """Reads up to `max_bytes` at a time from other processes, with process_vm_readv. Not thread-safe."""

    def __init__(self, max_bytes: int) -> None:
        self._buffer = ctypes.create_string_buffer(max_bytes)
        self._view = memoryview(self._buffer)
        self._local_vector = (ctypes.c_size_t * 2)(ctypes.addressof(self._buffer), max_bytes)
        self._remote_vector = (ctypes.c_size_t * 2)()

    def read_bytes(self, thread_id: int, address: int, byte_count: int) -> bytes:
        """Return `byte_count` bytes at `address`, or fewer if an unmapped page follows."""
        remote_vector = self._remote_vector
        remote_vector[0] = address
        remote_vector[1] = byte_count
        result = libc.process_vm_readv(thread_id, self._local_vector, _LONG_ONE, remote_vector, _LONG_ONE, None)
        return self._view[: check_errno(result)].tobytes()


def check_errno(result: int) -> int:
    """Return the `result` of a call through `libc`, or raise its errno if `result` is negative."""
    if result < 0:
        error_number = ctypes.get_errno()
        raise OSError(error_number, os.strerror(error_number))
    return result


def renameat2(source_dir_fd: int, source: bytes, target_dir_fd: int, target: bytes, flags: int) -> None:
    """Rename `source` to `target`. `flags` is 0, RENAME_NOREPLACE or RENAME_EXCHANGE."""
    check_errno(libc.renameat2(source_dir_fd, source, target_dir_fd, target, flags))


def open_beneath(directory_fd: int, path: bytes, flags: int) -> int:
    """Open `path` with openat2. It fails if a component is a symlink or leaves `directory_fd`."""
    open_how = _OPEN_HOW.pack(flags | os.O_CLOEXEC, 0, _RESOLVE_BENEATH | _RESOLVE_NO_SYMLINKS)
    number, fd, size = map(ctypes.c_long, (_SYS_OPENAT2, directory_fd, len(open_how)))
    return check_errno(libc.syscall(number, fd, path, open_how, size))


def fallocate(fd: int, mode: int, offset: int, length: int) -> None:
    """Allocate or deallocate a byte range. Unlike os.posix_fallocate, this takes a `mode`."""
    check_errno(libc.fallocate64(fd, mode, ctypes.c_int64(offset), ctypes.c_int64(length)))


def copy_file_range(source_fd: int, source_offset: int, target_fd: int, target_offset: int, length: int) -> int:
    """Copy up to `length` bytes, which must be under 2 GiB, within the kernel. Return the byte count."""
    source_pointer, target_pointer = (ctypes.byref(ctypes.c_int64(offset)) for offset in (source_offset, target_offset))
    result = libc.copy_file_range(source_fd, source_pointer, target_fd, target_pointer, ctypes.c_size_t(length), 0)
    return check_errno(result)


def append_data(fd: int, data: bytes | memoryview) -> int:
    """Write `data` atomically at the end of the file, though `fd` lacks O_APPEND. Return the bytes written."""
    vector = _Iovec(bytes(data), len(data))
    return check_errno(libc.pwritev64v2(fd, ctypes.byref(vector), 1, _ZERO_OFFSET, _RWF_APPEND))


def bind_read(fd: int, buffer: memoryview) -> Callable[[], int]:
    """Return a function that reads `fd` into `buffer` and returns the byte count, or -1 instead of raising.

    The standard library's reads build an exception for EAGAIN, which takes longer than the system call.
    """
    address = ctypes.byref(ctypes.c_char.from_buffer(buffer))
    return functools.partial(ctypes.CDLL(None).read, fd, address, ctypes.c_size_t(len(buffer)))


def set_times(file: int | bytes, atime: Timespec, mtime: Timespec) -> None:
    """Set the times of a descriptor or a path. Unlike os.utime, this takes UTIME_NOW or UTIME_OMIT for each."""
    times = _TIMESPEC_PAIR.pack(*atime, *mtime)
    check_errno(libc.futimens(file, times) if isinstance(file, int) else libc.utimensat(AT_FDCWD, file, times, 0))


def get_device(fd: int) -> int:
    """Return the st_dev of `fd`. Unlike fstat, this requests no attribute, so it causes no FUSE request."""
    return os.makedev(*_call_statx(fd, 0, _STATX_DEVICE))


def get_birth_time_ns(fd: int) -> int:
    """Return the time at which the inode of `fd` was created, or 0 if its file system does not report it."""
    mask, seconds, nanoseconds = _call_statx(fd, _STATX_BTIME, _STATX_BIRTH_TIME)
    return seconds * 1_000_000_000 + nanoseconds if mask & _STATX_BTIME else 0


def is_mount_root(fd: int) -> bool:
    """Return whether `fd` is the root directory of a mount. Before Linux 5.8, always False."""
    return bool(_call_statx(fd, 0, _STATX_ATTRIBUTES)[0] & _STATX_ATTR_MOUNT_ROOT)


def get_mount_id(fd: int) -> int:
    """Return the id of the mount that `fd` is on. From Linux 6.8 on, no other mount of this boot has it."""
    return _call_statx(fd, _STATX_MNT_ID | _STATX_MNT_ID_UNIQUE, _STATX_MOUNT_ID)[0]


def get_file_system_type(fd: int) -> int:
    """Return the magic number of the file system that `fd` is on."""
    buffer = ctypes.create_string_buffer(_STATFS_TYPE.size)
    check_errno(libc.fstatfs(fd, buffer))
    return int(_STATFS_TYPE.unpack(buffer.raw)[0])


def _call_statx(fd: int, mask: int, fields: struct.Struct) -> tuple[int, ...]:
    buffer = ctypes.create_string_buffer(fields.size)
    check_errno(libc.statx(fd, b"", _AT_EMPTY_PATH, mask, buffer))
    return fields.unpack(buffer.raw)


def iter_directory_entries(fd: int, offset: int, batch_bytes: int) -> Iterator[DirectoryEntry]:
    """Yield the entries of the directory `fd` from `offset` on, "." and ".." included, `batch_bytes` per call."""
    os.lseek(fd, offset, os.SEEK_SET)
    buffer = ctypes.create_string_buffer(batch_bytes)
    while byte_count := check_errno(libc.getdents64(fd, buffer, batch_bytes)):
        data = ctypes.string_at(buffer, byte_count)
        entry_start = 0
        while entry_start < byte_count:
            inode, next_offset, entry_bytes, entry_type = _DIRENT_HEADER.unpack_from(data, entry_start)
            name_start = entry_start + _DIRENT_HEADER.size
            yield data[name_start : data.index(0, name_start)], inode, entry_type << 12, next_offset
            entry_start += entry_bytes


def syncfs(fd: int) -> None:
    """Write back the dirty pages of the file system that contains `fd`."""
    check_errno(libc.syncfs(fd))


def umount2(path: str | bytes, flags: int) -> None:
    """Unmount the file system at `path`. This requires CAP_SYS_ADMIN."""
    check_errno(libc.umount2(os.fsencode(path), flags))


def memfd_create(name: bytes) -> int:
    """Return a close-on-exec descriptor for a new, empty file in memory."""
    return check_errno(libc.memfd_create(name, _MFD_CLOEXEC))


def pidfd_open(pid: int) -> int:
    """Return a close-on-exec descriptor for the process `pid`, which becomes readable when the process exits."""
    return check_errno(libc.syscall(*map(ctypes.c_long, (_SYS_PIDFD_OPEN, pid, 0))))


def pidfd_send_signal(pidfd: int, signal_number: int) -> None:
    """Send a signal to the process behind `pidfd`. Raise ProcessLookupError if it has been reaped."""
    check_errno(libc.syscall(*map(ctypes.c_long, (_SYS_PIDFD_SEND_SIGNAL, pidfd, signal_number, 0, 0))))


def set_parent_death_signal(signal_number: int) -> None:
    """Have the kernel send this process `signal_number` whenever its parent thread exits."""
    _call_prctl(_PR_SET_PDEATHSIG, signal_number)


def set_child_subreaper() -> None:
    """Make this process the parent of its orphaned descendants."""
    _call_prctl(_PR_SET_CHILD_SUBREAPER, 1)


def set_no_new_privileges() -> None:
    """Make set-id bits and file capabilities ineffective for this thread and its future children."""
    _call_prctl(_PR_SET_NO_NEW_PRIVS, 1)


def set_seccomp_filter(syscall_number: int, flags: int, program: bytes) -> int:
    """Add the classic BPF `program` to this thread's filters. `syscall_number` is that of seccomp(2)."""
    filter_program = _SockFprog(len(program) // 8, program)
    arguments = map(ctypes.c_long, (syscall_number, _SECCOMP_SET_MODE_FILTER, flags))
    return check_errno(libc.syscall(*arguments, ctypes.byref(filter_program)))


def _call_prctl(option: int, value: int) -> None:
    check_errno(libc.prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0))))
