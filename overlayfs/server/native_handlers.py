"""Decode the opcodes that bypass pyfuse3, and encode their replies. `routing` gives the reason for each.

Every public method is a `Handler`.
"""

import errno
import os

import msgspec

from turnback.overlayfs.inodes.deferred_close import DeferredCloser
from turnback.overlayfs.inodes.table import make_os_error
from turnback.overlayfs.operations.attributes import AttributeChanges
from turnback.overlayfs.operations.families import OperationFamilies
from turnback.overlayfs.operations.file_io import RangeCopy
from turnback.overlayfs.protocol import abi, replies
from turnback.overlayfs.protocol.abi import IN_HEADER_BYTES
from turnback.overlayfs.server.device import SPLICE_SIZES, FuseDevice
from turnback.overlayfs.server.handler import AsyncReply, ThreadReply
from turnback.overlayfs.server.negotiation import InitNegotiation
from turnback.store.linux.syscalls import UTIME_NOW, UTIME_OMIT, Timespec

_WRITE_DATA_OFFSET = IN_HEADER_BYTES + abi.FUSE_WRITE_IN.size
_XATTR_NAME_OFFSET = IN_HEADER_BYTES + abi.FUSE_GETXATTR_IN.size
_CREATE_NAME_OFFSET = IN_HEADER_BYTES + abi.FUSE_CREATE_IN.size
_LINK_NAME_OFFSET = IN_HEADER_BYTES + abi.FUSE_LINK_IN.size
_RENAME_NAMES_OFFSET = IN_HEADER_BYTES + abi.FUSE_RENAME_IN.size
_FORGET_LIST_OFFSET = IN_HEADER_BYTES + abi.FUSE_BATCH_FORGET_IN.size


class _Caller(msgspec.Struct, frozen=True, gc=False):
    pid: int
    uid: int
    gid: int
    umask: int


class NativeHandlers:
    def __init__(
        self, device: FuseDevice, operations: OperationFamilies, closer: DeferredCloser, negotiation: InitNegotiation
    ) -> None:
        self._device = device
        self._lookups = operations.lookups
        self._attributes = operations.attributes
        self._xattrs = operations.xattrs
        self._directories = operations.directories
        self._files = operations.files
        self._namespace = operations.namespace
        self._closer = closer
        self._negotiation = negotiation

    def handle_lookup(self, node_id: int, tid: int, request: memoryview) -> bytes:
        return self._lookups.lookup(node_id, request[IN_HEADER_BYTES:-1].tobytes())

    def handle_forget(self, node_id: int, tid: int, request: memoryview) -> None:
        self._lookups.forget(node_id, abi.FUSE_FORGET_IN.unpack_from(request, IN_HEADER_BYTES)[0])

    def handle_batch_forget(self, node_id: int, tid: int, request: memoryview) -> None:
        for forgotten_id, lookup_count in abi.FUSE_FORGET_ONE.iter_unpack(request[_FORGET_LIST_OFFSET:]):
            self._lookups.forget(forgotten_id, lookup_count)

    def handle_getattr(self, node_id: int, tid: int, request: memoryview) -> bytes:
        return replies.encode_attributes(self._attributes.getattr(node_id))

    def handle_setattr(self, node_id: int, tid: int, request: memoryview) -> bytes:
        valid, size, atime, mtime, atime_ns, mtime_ns, mode, uid, gid = abi.FUSE_SETATTR_IN.unpack_from(
            request, IN_HEADER_BYTES
        )
        owner = times = None
        if valid & (abi.FATTR_UID | abi.FATTR_GID):
            owner = (uid if valid & abi.FATTR_UID else -1, gid if valid & abi.FATTR_GID else -1)
        if valid & (abi.FATTR_ATIME | abi.FATTR_MTIME):
            times = (
                _decode_time(valid, abi.FATTR_ATIME, abi.FATTR_ATIME_NOW, (atime, atime_ns)),
                _decode_time(valid, abi.FATTR_MTIME, abi.FATTR_MTIME_NOW, (mtime, mtime_ns)),
            )
        changes = AttributeChanges(
            size if valid & abi.FATTR_SIZE else None, owner, mode if valid & abi.FATTR_MODE else None, times
        )
        entry = self._attributes.setattr(tid, node_id, changes, has_file_handle=valid & abi.FATTR_FH != 0)
        return replies.encode_attributes(entry)

    def handle_getxattr(self, node_id: int, tid: int, request: memoryview) -> bytes | int:
        value = self._xattrs.getxattr(node_id, request[_XATTR_NAME_OFFSET:-1].tobytes())
        if value is None:
            return errno.ENODATA
        (size,) = abi.FUSE_GETXATTR_IN.unpack_from(request, IN_HEADER_BYTES)
        if size == 0:
            return abi.FUSE_GETXATTR_OUT.pack(len(value))
        if len(value) > size:
            raise make_os_error(errno.ERANGE)
        return value

    def handle_readdirplus(self, node_id: int, tid: int, request: memoryview) -> bytes | AsyncReply:
        offset, size = abi.FUSE_READ_IN.unpack_from(request, IN_HEADER_BYTES)
        entries = self._directories.read_directory(tid, node_id, offset, size)
        if entries is not None:
            return entries
        return b"" if self._directories.end_readdir(node_id) else self._end_outdated_readdir(node_id)

    def handle_read(self, node_id: int, tid: int, request: memoryview) -> bytes | None:
        offset, size = abi.FUSE_READ_IN.unpack_from(request, IN_HEADER_BYTES)
        fd, must_close = self._files.prepare_read(tid, node_id, offset)
        try:
            if size in SPLICE_SIZES and self._device.splice_reply(_get_unique(request), fd, offset, size):
                return None
            return os.pread(fd, size, offset)
        finally:
            if must_close:
                os.close(fd)

    def handle_write(self, node_id: int, tid: int, request: memoryview) -> bytes | AsyncReply:
        offset, size, write_flags, open_flags = abi.FUSE_WRITE_IN.unpack_from(request, IN_HEADER_BYTES)
        data = request[_WRITE_DATA_OFFSET : _WRITE_DATA_OFFSET + size]
        if write_flags & abi.FUSE_WRITE_CACHE:
            self._files.write_mapped_pages(_get_unique(request), node_id, offset, data)
            return abi.FUSE_WRITE_OUT.pack(size)
        if open_flags & os.O_APPEND:
            offset = None
        byte_count = self._files.write(tid, node_id, offset, data)
        if byte_count < size:
            return self._finish_short_write(tid, node_id, offset, data, byte_count)
        return abi.FUSE_WRITE_OUT.pack(byte_count)

    def handle_fallocate(self, node_id: int, tid: int, request: memoryview) -> bytes:
        offset, length, mode = abi.FUSE_FALLOCATE_IN.unpack_from(request, IN_HEADER_BYTES)
        self._files.fallocate(tid, node_id, mode, offset, length)
        return b""

    def handle_lseek(self, node_id: int, tid: int, request: memoryview) -> bytes:
        offset, whence = abi.FUSE_LSEEK_IN.unpack_from(request, IN_HEADER_BYTES)
        return abi.FUSE_LSEEK_OUT.pack(self._files.lseek(node_id, offset, whence))

    def handle_copy_file_range(self, node_id: int, tid: int, request: memoryview) -> bytes:
        copy = RangeCopy(node_id, *abi.FUSE_COPY_FILE_RANGE_IN.unpack_from(request, IN_HEADER_BYTES))
        return abi.FUSE_WRITE_OUT.pack(self._files.copy_file_range(_get_unique(request), tid, copy))

    def handle_fsync(self, node_id: int, tid: int, request: memoryview) -> ThreadReply:
        (flags,) = abi.FUSE_FSYNC_IN.unpack_from(request, IN_HEADER_BYTES)
        return ThreadReply(self._files.prepare_fsync(node_id, data_only=bool(flags & abi.FUSE_FSYNC_FDATASYNC)))

    def handle_create(self, node_id: int, tid: int, request: memoryview) -> bytes:
        _, _, _, _, uid, gid, _ = abi.FUSE_IN_HEADER.unpack_from(request)
        flags, mode, umask = abi.FUSE_CREATE_IN.unpack_from(request, IN_HEADER_BYTES)
        name = request[_CREATE_NAME_OFFSET:-1].tobytes()
        entry = self._namespace.mknod(_Caller(tid, uid, gid, umask), node_id, name, mode, 0)
        # The page cache splits a write at each partial page, and first requests the file's capabilities.
        # A write-only descriptor cannot be mapped, so it can bypass that cache.
        is_direct = self._negotiation.supports_direct_writes and flags & os.O_ACCMODE == os.O_WRONLY
        return replies.encode_open_reply(entry, abi.FOPEN_DIRECT_IO if is_direct else 0)

    def handle_link(self, node_id: int, tid: int, request: memoryview) -> bytes:
        (source_id,) = abi.FUSE_LINK_IN.unpack_from(request, IN_HEADER_BYTES)
        return self._namespace.link(tid, source_id, node_id, request[_LINK_NAME_OFFSET:-1].tobytes())

    def handle_unlink(self, node_id: int, tid: int, request: memoryview) -> bytes:
        self._namespace.remove_entry(tid, node_id, request[IN_HEADER_BYTES:-1].tobytes(), is_directory=False)
        return b""

    def handle_rename(self, node_id: int, tid: int, request: memoryview) -> bytes:
        (new_parent_id,) = abi.FUSE_RENAME_IN.unpack_from(request, IN_HEADER_BYTES)
        old_name, new_name = request[_RENAME_NAMES_OFFSET:-1].tobytes().split(b"\0")
        self._namespace.rename(tid, node_id, old_name, new_parent_id, new_name, 0)
        return b""

    def handle_tmpfile(self, node_id: int, tid: int, request: memoryview) -> bytes:
        *_, uid, gid, _ = abi.FUSE_IN_HEADER.unpack_from(request)
        _, mode, umask = abi.FUSE_CREATE_IN.unpack_from(request, IN_HEADER_BYTES)
        return replies.encode_open_reply(self._namespace.tmpfile(_Caller(tid, uid, gid, umask), node_id, mode))

    def handle_release(self, node_id: int, tid: int, request: memoryview) -> bytes:
        return b""

    def _end_outdated_readdir(self, node_id: int) -> AsyncReply:
        async def invalidate_and_end() -> bytes:
            await self._directories.end_outdated_readdir(node_id)
            return b""

        return AsyncReply(invalidate_and_end)

    def _finish_short_write(
        self, tid: int, node_id: int, offset: int | None, data: memoryview, byte_count: int
    ) -> AsyncReply:
        """The disk is full. Try the remainder once if deleted files free blocks; else report the short count.

        This is not a retry of the request, which would append the first `byte_count` bytes twice.
        """
        remainder = memoryview(bytes(data[byte_count:]))
        remainder_offset = None if offset is None else offset + byte_count
        closed_count = self._closer.completed_count
        short_reply = abi.FUSE_WRITE_OUT.pack(byte_count)

        async def write_remainder() -> bytes:
            if not await self._closer.wait_for_freed_blocks(closed_count):
                return short_reply
            return abi.FUSE_WRITE_OUT.pack(byte_count + self._files.write(tid, node_id, remainder_offset, remainder))

        return AsyncReply(write_remainder, fallback_body=short_reply)


def _get_unique(request: memoryview) -> int:
    unique: int = abi.FUSE_IN_HEADER.unpack_from(request)[2]
    return unique


def _decode_time(valid: int, set_flag: int, now_flag: int, timespec: Timespec) -> Timespec:
    if valid & now_flag:
        return UTIME_NOW
    return timespec if valid & set_flag else UTIME_OMIT
