"""Opcodes, flags and struct layouts, under their names in include/uapi/linux/fuse.h.

Each layout skips the fields that are unused here. The comment above it lists those that remain.
"""

import enum
from struct import Struct


class Opcode(enum.IntEnum):
    LOOKUP = 1
    FORGET = 2
    GETATTR = 3
    SETATTR = 4
    READLINK = 5
    SYMLINK = 6
    MKNOD = 8
    MKDIR = 9
    UNLINK = 10
    RMDIR = 11
    RENAME = 12
    LINK = 13
    OPEN = 14
    READ = 15
    WRITE = 16
    STATFS = 17
    RELEASE = 18
    FSYNC = 20
    SETXATTR = 21
    GETXATTR = 22
    LISTXATTR = 23
    REMOVEXATTR = 24
    FLUSH = 25
    INIT = 26
    OPENDIR = 27
    FSYNCDIR = 30
    CREATE = 35
    INTERRUPT = 36
    BATCH_FORGET = 42
    FALLOCATE = 43
    READDIRPLUS = 44
    RENAME2 = 45
    LSEEK = 46
    COPY_FILE_RANGE = 47
    TMPFILE = 51


FUSE_ROOT_ID = 1

# fuse_init_in.flags and fuse_init_out.flags
FUSE_ASYNC_READ = 1 << 0
FUSE_BIG_WRITES = 1 << 5
FUSE_DONT_MASK = 1 << 6
FUSE_AUTO_INVAL_DATA = 1 << 12
FUSE_DO_READDIRPLUS = 1 << 13
FUSE_NO_OPEN_SUPPORT = 1 << 17
FUSE_PARALLEL_DIROPS = 1 << 18
FUSE_POSIX_ACL = 1 << 20
FUSE_MAX_PAGES = 1 << 22
FUSE_CACHE_SYMLINKS = 1 << 23
FUSE_NO_OPENDIR_SUPPORT = 1 << 24
FUSE_HANDLE_KILLPRIV_V2 = 1 << 28

# fuse_setattr_in.valid
FATTR_MODE = 1 << 0
FATTR_UID = 1 << 1
FATTR_GID = 1 << 2
FATTR_SIZE = 1 << 3
FATTR_ATIME = 1 << 4
FATTR_MTIME = 1 << 5
FATTR_FH = 1 << 6
FATTR_ATIME_NOW = 1 << 7
FATTR_MTIME_NOW = 1 << 8

FUSE_WRITE_CACHE = 1 << 0  # fuse_write_in.write_flags: write-back of mmap pages
FUSE_FSYNC_FDATASYNC = 1 << 0  # fuse_fsync_in.fsync_flags

# fuse_open_out.open_flags
FOPEN_DIRECT_IO = 1 << 0
FOPEN_KEEP_CACHE = 1 << 1

FUSE_NOTIFY_INVAL_INODE = 2
FUSE_NOTIFY_INVAL_ENTRY = 3

# len, opcode, unique, nodeid, uid, gid, pid. The "pid" is the caller's thread id.
FUSE_IN_HEADER = Struct("=IIQQIII4x")
IN_HEADER_BYTES = FUSE_IN_HEADER.size
# len, error, unique
FUSE_OUT_HEADER = Struct("=IiQ")
OUT_HEADER_BYTES = FUSE_OUT_HEADER.size

# major, minor, max_readahead, flags
FUSE_INIT_IN = Struct("=IIII")
# major, minor, max_readahead, flags, max_background, congestion_threshold, max_write, time_gran, max_pages
FUSE_INIT_OUT = Struct("=IIIIHHIIH")

# nodeid, generation, entry_valid, attr_valid, entry_valid_nsec, attr_valid_nsec, and then struct fuse_attr:
# ino, size, blocks, atime, mtime, ctime, atimensec, mtimensec, ctimensec, mode, nlink, uid, gid, rdev, blksize
FUSE_ENTRY_OUT = Struct("=QQQQII" + "QQQqqqIIIIIIIII4x")
# valid, size, atime, mtime, atimensec, mtimensec, mode, uid, gid
FUSE_SETATTR_IN = Struct("=I12xQ8xqq8xII4xI4xII")
# nlookup
FUSE_FORGET_IN = Struct("=Q")
# count
FUSE_BATCH_FORGET_IN = Struct("=I4x")
# nodeid, nlookup
FUSE_FORGET_ONE = Struct("=QQ")
# size
FUSE_GETXATTR_IN = Struct("=I4x")
FUSE_GETXATTR_OUT = Struct("=I4x")

# flags, mode, umask
FUSE_CREATE_IN = Struct("=III4x")
# newdir
FUSE_RENAME_IN = Struct("=Q")
# oldnodeid
FUSE_LINK_IN = Struct("=Q")
# open_flags
FUSE_OPEN_OUT = Struct("=8xI4x")
# offset, size
FUSE_READ_IN = Struct("=8xQI20x")
# offset, size, write_flags, flags
FUSE_WRITE_IN = Struct("=8xQII8xI4x")
# size
FUSE_WRITE_OUT = Struct("=I4x")
# offset, length, mode
FUSE_FALLOCATE_IN = Struct("=8xQQI4x")
# offset, whence
FUSE_LSEEK_IN = Struct("=8xQI4x")
# offset
FUSE_LSEEK_OUT = Struct("=Q")
# fuse_copy_file_range_in: off_in, nodeid_out, off_out, len
FUSE_COPY_FILE_RANGE_IN = Struct("=8xQQ8xQQ8x")
# fsync_flags
FUSE_FSYNC_IN = Struct("=8xI4x")
# ino, off, namelen, type
FUSE_DIRENT = Struct("=QqII")

# ino, off, len
FUSE_NOTIFY_INVAL_INODE_OUT = Struct("=Qqq")
# parent, namelen
FUSE_NOTIFY_INVAL_ENTRY_OUT = Struct("=QI4x")


def get_opcode_name(opcode: int) -> str:
    """Return the name of `opcode` for a log message, or its number if it is not listed here."""
    return Opcode(opcode).name if opcode in Opcode else f"opcode {opcode}"
