"""Copy, compare and hash large files in constant memory, preserving holes."""

import errno
import fcntl
import itertools
import os
from collections.abc import Iterator

import xxhash

from turnback.store.linux.files import NO_SPACE_ERRNOS, suppress_os_errors, write_all
from turnback.store.records import BLOCK_BYTES

_ZERO_BLOCK = bytes(BLOCK_BYTES)
_NO_REFLINK_ERRNOS = (errno.EOPNOTSUPP, errno.EXDEV, errno.EINVAL, errno.ENOTTY, errno.ENOSYS, errno.EPERM)


def is_zero_block(block: bytes) -> bool:
    """Return whether `block`, of at most BLOCK_BYTES, contains only zero bytes."""
    return _ZERO_BLOCK.startswith(block)


def iter_data_blocks(fd: int) -> Iterator[tuple[int, bytes]]:
    """Yield (offset, data) for each aligned block of `fd` that has a non-zero byte."""
    size = os.fstat(fd).st_size
    offset = 0
    while offset < size:
        try:
            offset = os.lseek(fd, offset, os.SEEK_DATA) // BLOCK_BYTES * BLOCK_BYTES
        except OSError as error:
            if error.errno == errno.ENXIO:  # the rest of the file is a hole
                return
            raise
        block = os.pread(fd, min(BLOCK_BYTES, size - offset), offset)
        if not is_zero_block(block):
            yield offset, block
        offset += BLOCK_BYTES


def compute_file_digest(fd: int) -> bytes:
    """Return an xxh3-128 digest of the content of `fd`, in which a hole equals written zeros."""
    hasher = xxhash.xxh3_128(os.fstat(fd).st_size.to_bytes(8))
    for offset, block in iter_data_blocks(fd):
        hasher.update(offset.to_bytes(8))
        hasher.update(block)
    return hasher.digest()


def has_same_content(left_fd: int, right_fd: int) -> bool:
    """Compare two files byte by byte."""
    if os.fstat(left_fd).st_size != os.fstat(right_fd).st_size:
        return False
    block_pairs = itertools.zip_longest(iter_data_blocks(left_fd), iter_data_blocks(right_fd))
    return all(left == right for left, right in block_pairs)


def iter_changed_blocks(old_fd: int, new_fd: int, block_count: int) -> Iterator[int]:
    """Yield the block indexes below `block_count` at which `new_fd` lacks the bytes of `old_fd`."""
    for index in range(block_count):
        old_block = os.pread(old_fd, BLOCK_BYTES, index * BLOCK_BYTES)
        if os.pread(new_fd, len(old_block), index * BLOCK_BYTES) != old_block:
            yield index


def copy_file(source_fd: int, target_fd: int) -> None:
    """Copy `source_fd` into the empty file `target_fd`, by reflink if the file system supports that."""
    with suppress_os_errors("reflinking a file", *_NO_REFLINK_ERRNOS, *NO_SPACE_ERRNOS):
        fcntl.ioctl(target_fd, fcntl.FICLONE, source_fd)
        return
    os.ftruncate(target_fd, os.fstat(source_fd).st_size)
    for offset, block in iter_data_blocks(source_fd):
        write_all(target_fd, block, offset)
