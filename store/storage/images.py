"""Read the state of a path into an Image. In each function, `stat_result` is a fresh lstat of `handle`."""

import os
import stat

from turnback.store.linux.backing_tree import BackingTree, PathHandle
from turnback.store.records import BLOCK_BYTES, ContentKind, Image, StatSignature, get_stat_signature
from turnback.store.storage.blocks import compute_digest, split_blocks


def read_metadata_image(
    tree: BackingTree, handle: PathHandle, stat_result: os.stat_result, content_kind: ContentKind
) -> Image:
    """Return an image with everything but a regular file's content."""
    is_symlink = stat.S_ISLNK(stat_result.st_mode)
    symlink_target = os.readlink(handle.name, dir_fd=handle.directory_fd) if is_symlink else b""
    return Image(
        get_stat_signature(stat_result),
        content_kind,
        stat_result.st_nlink,
        stat_result.st_rdev,
        symlink_target,
        tree.read_xattrs(handle),
    )


def read_full_image(tree: BackingTree, handle: PathHandle, stat_result: os.stat_result) -> Image:
    """Return an image with all content in memory, which is unsuitable for a large file."""
    image = read_metadata_image(tree, handle, stat_result, ContentKind.FULL)
    if stat_result.st_size and stat.S_ISREG(stat_result.st_mode):
        fd = tree.open_file(handle, os.O_RDONLY) if handle.entry_fd is None else handle.entry_fd
        try:
            data = os.pread(fd, stat_result.st_size, 0)
        finally:
            if handle.entry_fd is None:
                os.close(fd)
        image.blocks = {0: data} if len(data) <= BLOCK_BYTES else split_blocks(data)
    return image


def read_partial_image(
    tree: BackingTree, handle: PathHandle, stat_result: os.stat_result, block_indexes: list[int]
) -> Image:
    """Return an image of a regular file with only the blocks at `block_indexes`."""
    image = read_metadata_image(tree, handle, stat_result, ContentKind.PARTIAL)
    if block_indexes:
        fd = tree.open_file(handle, os.O_RDONLY)
        try:
            image.blocks = {index: os.pread(fd, BLOCK_BYTES, index * BLOCK_BYTES) for index in block_indexes}
        finally:
            os.close(fd)
    return image


def make_stat_only_image(signature: StatSignature | None) -> Image | None:
    """Return an image with nothing but `signature`, or None for an absent path."""
    return None if signature is None else Image(signature, ContentKind.STAT_ONLY)


def replace_blocks_with_digests(image: Image) -> None:
    """Turn a full image into one that can identify its content, but not restore it."""
    image.content_kind = ContentKind.DIGEST
    image.blocks = {index: compute_digest(data) for index, data in image.blocks.items()}
