"""The pyfuse3.Operations subclass. It converts between pyfuse3's types and those of the operations."""

import errno
from collections.abc import Sequence

import pyfuse3
from pyfuse3 import EntryAttributes, RequestContext

from turnback.overlayfs.operations.families import OperationFamilies
from turnback.overlayfs.protocol import abi
from turnback.overlayfs.protocol.replies import NANOSECONDS_PER_SECOND, EntryReply
from turnback.overlayfs.server.pyfuse3_bridge import BridgedOperations, bridge_handler

_STATVFS_FIELDS = ("bsize", "frsize", "blocks", "bfree", "bavail", "files", "ffree", "favail", "namemax")


class Pyfuse3Handlers(BridgedOperations):
    supports_dot_lookup = False

    def __init__(self, operations: OperationFamilies) -> None:
        self._lookups = operations.lookups
        self._xattrs = operations.xattrs
        self._namespace = operations.namespace

    @bridge_handler
    def readlink(self, inode: int, ctx: RequestContext) -> bytes:
        return self._lookups.readlink(inode)

    @bridge_handler
    def statfs(self, ctx: RequestContext) -> pyfuse3.StatvfsData:
        statvfs_result = self._lookups.statfs()
        reply = pyfuse3.StatvfsData()
        for field in _STATVFS_FIELDS:
            setattr(reply, f"f_{field}", getattr(statvfs_result, f"f_{field}"))
        return reply

    @bridge_handler
    def mknod(self, parent_inode: int, name: bytes, mode: int, rdev: int, ctx: RequestContext) -> EntryAttributes:
        return _convert_entry(self._namespace.mknod(ctx, parent_inode, name, mode, rdev))

    @bridge_handler
    def mkdir(self, parent_inode: int, name: bytes, mode: int, ctx: RequestContext) -> EntryAttributes:
        return _convert_entry(self._namespace.mkdir(ctx, parent_inode, name, mode))

    @bridge_handler
    def symlink(self, parent_inode: int, name: bytes, target: bytes, ctx: RequestContext) -> EntryAttributes:
        return _convert_entry(self._namespace.symlink(ctx, parent_inode, name, target))

    @bridge_handler
    def rmdir(self, parent_inode: int, name: bytes, ctx: RequestContext) -> None:
        self._namespace.remove_entry(ctx.pid, parent_inode, name, is_directory=True)

    @bridge_handler
    def rename(
        self, old_parent: int, old_name: bytes, new_parent: int, new_name: bytes, flags: int, ctx: RequestContext
    ) -> None:
        self._namespace.rename(ctx.pid, old_parent, old_name, new_parent, new_name, flags)

    @bridge_handler
    def getxattr(self, inode: int, name: bytes, ctx: RequestContext) -> bytes:
        """GETXATTR bypasses pyfuse3, which calls this only to check XATTR_CREATE and XATTR_REPLACE for setxattr."""
        value = self._xattrs.getxattr(inode, name)
        if value is None:
            raise pyfuse3.FUSEError(errno.ENODATA)
        return value

    @bridge_handler
    def listxattr(self, inode: int, ctx: RequestContext) -> Sequence[bytes]:
        return self._xattrs.listxattr(inode)

    @bridge_handler
    def setxattr(self, inode: int, name: bytes, value: bytes, ctx: RequestContext) -> None:
        self._xattrs.setxattr(ctx.pid, inode, name, value)

    @bridge_handler
    def removexattr(self, inode: int, name: bytes, ctx: RequestContext) -> None:
        self._xattrs.removexattr(ctx.pid, inode, name)


def _convert_entry(entry: EntryReply) -> EntryAttributes:
    attributes = EntryAttributes()
    (
        _,
        attributes.generation,
        entry_valid,
        attr_valid,
        entry_valid_nsec,
        attr_valid_nsec,
        attributes.st_ino,
        attributes.st_size,
        attributes.st_blocks,
        atime,
        mtime,
        ctime,
        atimensec,
        mtimensec,
        ctimensec,
        attributes.st_mode,
        attributes.st_nlink,
        attributes.st_uid,
        attributes.st_gid,
        attributes.st_rdev,
        attributes.st_blksize,
    ) = abi.FUSE_ENTRY_OUT.unpack(entry)
    attributes.entry_timeout = entry_valid + entry_valid_nsec / NANOSECONDS_PER_SECOND
    attributes.attr_timeout = attr_valid + attr_valid_nsec / NANOSECONDS_PER_SECOND
    attributes.st_atime_ns = atime * NANOSECONDS_PER_SECOND + atimensec
    attributes.st_mtime_ns = mtime * NANOSECONDS_PER_SECOND + mtimensec
    attributes.st_ctime_ns = ctime * NANOSECONDS_PER_SECOND + ctimensec
    return attributes
