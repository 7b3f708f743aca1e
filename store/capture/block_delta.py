"""Find the few blocks in which a restored large file differs from the one that it replaces, so only they are saved."""

import itertools
import math
import os

from turnback.store.linux.backing_tree import BackingTree, PathHandle
from turnback.store.linux.files import closing_fd
from turnback.store.linux.sparse import iter_changed_blocks
from turnback.store.records import BLOCK_BYTES, StatSignature, get_stat_signature


def find_block_delta(
    tree: BackingTree, handle: PathHandle, signature: StatSignature, replacement: PathHandle
) -> list[int] | None:
    """Return the indexes of the blocks of the large file `handle` that `replacement` lacks, or None if half are.

    The history is about to depend on the other blocks of `replacement`, so this syncs it.
    """
    replacement_stat = replacement.lstat()
    if replacement_stat is None:
        return None
    replacement_signature = get_stat_signature(replacement_stat)
    if not replacement_signature.is_regular or replacement_signature.size <= signature.size // 2:
        return None
    block_count = math.ceil(signature.size / BLOCK_BYTES)
    with (
        closing_fd(tree.open_file(handle, os.O_RDONLY)) as old_fd,
        closing_fd(tree.open_file(replacement, os.O_RDONLY)) as new_fd,
    ):
        indexes = list(itertools.islice(iter_changed_blocks(old_fd, new_fd, block_count), block_count // 2))
        if len(indexes) == block_count // 2:
            return None
        os.fdatasync(new_fd)
    return indexes
