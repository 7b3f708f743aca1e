"""Decode the arguments of a suspended call, and resolve its paths."""

import os
import socket
import struct
from typing import NamedTuple

from turnback.daemon.seccomp.locator import Entry
from turnback.daemon.seccomp.memory import CallerMemory
from turnback.daemon.seccomp.resolver import PathResolver
from turnback.seccomp.listener import SuspendedCall
from turnback.seccomp.syscall_table import CallKind, Syscall
from turnback.store.linux.syscalls import AT_FDCWD

AT_SYMLINK_NOFOLLOW = 0x100
AT_SYMLINK_FOLLOW = 0x400

_AUDIT_ARCH_64BIT = 0x80000000
_RESOLVE_IN_ROOT = 0x10
_OPEN_HOW = struct.Struct("=QQQ")  # flags, mode, resolve
_UNIX_FAMILY = struct.pack("=H", socket.AF_UNIX)
_MAX_SOCKADDR_UN_BYTES = 110


class OpenFlags(NamedTuple):
    flags: int
    is_fd_root: bool = False


class CallArguments:
    """A method that reads memory returns None if the kernel will reject the call, or raises CallerUnreadableError."""

    __slots__ = ("_memory", "_resolver", "_values", "syscall", "thread_id")

    def __init__(self, call: SuspendedCall, syscall: Syscall, memory: CallerMemory, resolver: PathResolver) -> None:
        self.syscall = syscall
        self.thread_id = call.thread_id
        is_64_bit = call.architecture & _AUDIT_ARCH_64BIT
        self._values = call.arguments if is_64_bit else tuple(value & 0xFFFFFFFF for value in call.arguments)
        self._memory = memory
        self._resolver = resolver

    @property
    def flags(self) -> int:
        return 0 if self.syscall.flags_index is None else self._values[self.syscall.flags_index]

    def get_fd(self, *, is_target: bool = False) -> int:
        """Return the descriptor argument, which defaults to AT_FDCWD."""
        index = self.syscall.target_fd_index if is_target else self.syscall.fd_index
        return AT_FDCWD if index is None else (self._values[index] + 0x80000000 & 0xFFFFFFFF) - 0x80000000

    def read_path(self, *, is_target: bool = False) -> bytes | None:
        """Return the path argument. It is empty if the call applies to its descriptor."""
        index = self.syscall.target_path_index if is_target else self.syscall.path_index
        if index is None or not self._values[index]:
            return b""
        if self.syscall.kind is not CallKind.BIND:
            return self._memory.read_path(self.thread_id, self._values[index])
        byte_count = min(self._values[index + 1] & 0xFFFFFFFF, _MAX_SOCKADDR_UN_BYTES)
        address = self._memory.read_bytes(self.thread_id, self._values[index], byte_count)
        return address[len(_UNIX_FAMILY) :].partition(b"\0")[0] if address.startswith(_UNIX_FAMILY) else None

    def read_open_flags(self) -> OpenFlags | None:
        """Return the flags of an open, or the equivalent ones for creat and truncate."""
        if self.syscall.kind is CallKind.OPENAT2:
            open_how = self._memory.read_bytes(self.thread_id, self.flags, _OPEN_HOW.size)
            if len(open_how) < _OPEN_HOW.size:
                return None
            flags, _, resolve_flags = _OPEN_HOW.unpack(open_how)
            return OpenFlags(flags, bool(resolve_flags & _RESOLVE_IN_ROOT))
        if self.syscall.flags_index is None:
            return OpenFlags(os.O_WRONLY | (os.O_CREAT if self.syscall.name == "creat" else 0))
        return OpenFlags(self.flags)

    def resolve_path(
        self, path: bytes, *, is_target: bool = False, follow_symlink: bool = False, is_fd_root: bool = False
    ) -> Entry | None:
        """Return the entry for a result of `read_path`. See `PathResolver.resolve_path`."""
        fd = self.get_fd(is_target=is_target)
        return self._resolver.resolve_path(
            self.thread_id, fd, path, follow_symlink=follow_symlink, is_fd_root=is_fd_root
        )

    def resolve_name(self, *, is_target: bool = False) -> Entry | None:
        """Return the directory entry that the call adds or removes, or None if the path cannot name one."""
        path = self.read_path(is_target=is_target)
        if path is None or path.rstrip(b"/").rpartition(b"/")[2] in (b"", b".", b".."):
            return None
        return self.resolve_path(path, is_target=is_target)
