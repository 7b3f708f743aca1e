"""Encode entry, attribute and directory entry replies."""

import os

from turnback.overlayfs.protocol import abi

type EntryReply = bytes  # struct fuse_entry_out
type CacheTimeout = tuple[int, int]  # seconds, nanoseconds

NO_CACHING: CacheTimeout = (0, 0)
NANOSECONDS_PER_SECOND = 10**9
# In READDIRPLUS, an entry with node id 0 lists a name without looking it up.
NAME_ONLY_ENTRY: EntryReply = bytes(abi.FUSE_ENTRY_OUT.size)
DIRENTPLUS_HEADER_BYTES = abi.FUSE_ENTRY_OUT.size + abi.FUSE_DIRENT.size

# stdio writes st_blksize bytes at a time, up to this size. With 4096, it would send twice as many requests.
_PREFERRED_IO_BYTES = 8192
_ZERO_SIZES_AND_TIMES = (0,) * 8
_DAEMON_UID_AND_GID = (os.geteuid(), os.getegid())
_PADDING_BY_LENGTH = [bytes(-length % 8) for length in range(8)]
_pack_entry = abi.FUSE_ENTRY_OUT.pack
_pack_dirent = abi.FUSE_DIRENT.pack


def encode_entry(
    node_id: int,
    generation: int,
    inode: int,
    stat_result: os.stat_result,
    link_count: int,
    entry_timeout: CacheTimeout,
    attribute_timeout: CacheTimeout,
) -> EntryReply:
    """Encode `stat_result`, with `inode` and `link_count` in place of its st_ino and st_nlink."""
    mode, _, _, _, uid, gid, size, atime, mtime, ctime = stat_result
    return _pack_entry(
        node_id,
        generation,
        entry_timeout[0],
        attribute_timeout[0],
        entry_timeout[1],
        attribute_timeout[1],
        inode,
        size,
        stat_result.st_blocks,
        atime,
        mtime,
        ctime,
        stat_result.st_atime_ns % NANOSECONDS_PER_SECOND,
        stat_result.st_mtime_ns % NANOSECONDS_PER_SECOND,
        stat_result.st_ctime_ns % NANOSECONDS_PER_SECOND,
        mode,
        link_count,
        uid,
        gid,
        stat_result.st_rdev,
        _PREFERRED_IO_BYTES,
    )


def encode_minimal_entry(
    node_id: int, mode: int, generation: int = 0, entry_timeout: CacheTimeout = NO_CACHING
) -> EntryReply:
    """Encode an entry whose attributes are uncacheable, and zero except for `mode` and the daemon's uid and gid."""
    seconds, nanoseconds = entry_timeout
    attributes = (node_id, *_ZERO_SIZES_AND_TIMES, mode, 0, *_DAEMON_UID_AND_GID, 0, _PREFERRED_IO_BYTES)
    return _pack_entry(node_id, generation, seconds, 0, nanoseconds, 0, *attributes)


def encode_negative_entry(timeout: CacheTimeout) -> EntryReply:
    """Encode "no such name". Unlike ENOENT, the kernel caches this reply for `timeout`."""
    return encode_minimal_entry(0, 0, entry_timeout=timeout)


def encode_attributes(entry: EntryReply) -> bytes:
    """Convert `entry` to struct fuse_attr_out: attr_valid, attr_valid_nsec, four ignored bytes, struct fuse_attr."""
    return entry[24:32] + entry[36:40] + entry[36:]


def encode_open_reply(entry: EntryReply, open_flags: int = 0) -> bytes:
    """Encode the reply to CREATE or TMPFILE, with file handle 0."""
    return entry + abi.FUSE_OPEN_OUT.pack(abi.FOPEN_KEEP_CACHE | open_flags)


def encode_directory_entries(entries: list[tuple[EntryReply, bytes, int, int, int]]) -> bytes:
    """Encode each (entry, name, inode, S_IFMT bits, next offset) as a struct fuse_direntplus, aligned to 8 bytes."""
    parts: list[bytes] = []
    for entry, name, inode, file_type, next_offset in entries:
        length = len(name)
        parts += entry, _pack_dirent(inode, next_offset, length, file_type >> 12), name, _PADDING_BY_LENGTH[length & 7]
    return b"".join(parts)
