"""Read the arguments of a suspended call from the memory of its process."""

import errno
import os
import socket
from typing import NamedTuple

from turnback.daemon.seccomp.errors import CallerUnreadableError
from turnback.processes import procfs
from turnback.seccomp import holder
from turnback.store.linux.paths import PATH_MAX_BYTES
from turnback.store.linux.syscalls import MemoryReader

_SHORT_PATH_BYTES = 256
_MAX_MEMORY_FDS = 64
_SHIM_TIMEOUT_SECONDS = 5


class _MemoryFile(NamedTuple):
    fd: int
    start_time: int
    environment_range: bytes  # after an exec, `fd` may still read the memory of a vfork's parent


class CallerMemory:
    """Reads with process_vm_readv or, where that is denied, through descriptors from the shim. Owns `shim_fd`."""

    def __init__(self, shim_fd: int) -> None:
        self._shim_socket = socket.socket(fileno=shim_fd)
        self._shim_socket.settimeout(_SHIM_TIMEOUT_SECONDS)
        self._reader = MemoryReader(PATH_MAX_BYTES)
        self._needs_shim = False
        self._files_by_thread: dict[int, _MemoryFile] = {}
        self._retained_files_by_pid: dict[int, _MemoryFile] = {}

    def close(self) -> None:
        for file in (*self._files_by_thread.values(), *self._retained_files_by_pid.values()):
            os.close(file.fd)
        self._shim_socket.close()

    def read_path(self, thread_id: int, address: int) -> bytes | None:
        """Return the string at `address`, or None if the kernel will reject it too."""
        path, terminator, _ = self.read_bytes(thread_id, address, _SHORT_PATH_BYTES).partition(b"\0")
        if not terminator:
            path, terminator, _ = self.read_bytes(thread_id, address, PATH_MAX_BYTES).partition(b"\0")
        return path if terminator else None

    def read_bytes(self, thread_id: int, address: int, byte_count: int) -> bytes:
        """Return up to `byte_count` bytes, as far as they are mapped. Raises CallerUnreadableError."""
        address &= (1 << 56) - 1  # arm64 ignores a tag in the top byte
        try:
            if not self._needs_shim:
                try:
                    return self._reader.read_bytes(thread_id, address, byte_count)
                except OSError as error:
                    if error.errno not in (errno.EPERM, errno.ENOSYS):
                        raise
            return os.pread(self._get_memory_fd(thread_id), byte_count, address)
        except OSError as error:
            if error.errno in (errno.EFAULT, errno.EIO, errno.ESRCH, errno.ENOENT):
                return b""
            raise CallerUnreadableError(error) from None

    def retain_memory(self, thread_id: int) -> None:
        """Open the memory of a process that may be about to become non-dumpable, after which nobody can."""
        for pid in [pid for pid in self._retained_files_by_pid if not procfs.is_process_alive(pid)]:
            os.close(self._retained_files_by_pid.pop(pid).fd)
        thread_ids = procfs.get_thread_ids(thread_id)
        process_stat = thread_ids and procfs.read_process_stat(thread_ids.pid)
        if not thread_ids or not process_stat:
            return
        try:
            fd = self._request_memory_fd(thread_id)
        except PermissionError:  # it is non-dumpable already
            return
        if previous_file := self._retained_files_by_pid.get(thread_ids.pid):
            os.close(previous_file.fd)
        self._retained_files_by_pid[thread_ids.pid] = _MemoryFile(fd, process_stat.start_time, b"")

    def _get_memory_fd(self, thread_id: int) -> int:
        process_stat = procfs.read_process_stat(thread_id)
        if process_stat is None:
            raise ProcessLookupError(errno.ESRCH, os.strerror(errno.ESRCH))
        identity = (process_stat.start_time, process_stat.environment_range)
        if file := self._files_by_thread.get(thread_id):
            if file[1:] == identity:
                return file.fd
            os.close(self._files_by_thread.pop(thread_id).fd)
        try:
            fd = self._request_memory_fd(thread_id)
        except PermissionError:
            if (retained_fd := self._find_retained_fd(thread_id)) is None:
                raise
            return retained_fd
        self._needs_shim = True  # Yama would log each further attempt
        if len(self._files_by_thread) >= _MAX_MEMORY_FDS:
            os.close(self._files_by_thread.pop(next(iter(self._files_by_thread))).fd)
        self._files_by_thread[thread_id] = _MemoryFile(fd, *identity)
        return fd

    def _find_retained_fd(self, thread_id: int) -> int | None:
        thread_ids = procfs.get_thread_ids(thread_id)
        if thread_ids is None or (file := self._retained_files_by_pid.get(thread_ids.pid)) is None:
            return None
        process_stat = procfs.read_process_stat(thread_ids.pid)
        return file.fd if process_stat and process_stat.start_time == file.start_time else None

    def _request_memory_fd(self, thread_id: int) -> int:
        return holder.request_memory_fd(self._shim_socket, thread_id)
