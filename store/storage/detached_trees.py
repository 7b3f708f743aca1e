"""Directory trees that a restore has removed by renaming them into the store.

A detached tree is part of the intent log: a checkpoint *packs* it, which gives each of its entries an ordinary change
record with a full pre-image. No history depends on a packed tree. It is only a cache, which a `redo` renames back.
"""

import bisect
import contextlib
import errno
import itertools
import logging
import os
import shutil
import stat
from collections.abc import Iterator
from pathlib import Path

from turnback.store.linux.backing_tree import BackingTree, PathHandle
from turnback.store.linux.files import NO_SPACE_ERRNOS, NOT_FOUND_ERRNOS, get_page_cache_identity, suppress_os_errors
from turnback.store.records import (
    ChangeRecord,
    ContentKind,
    DetachedTreeEntry,
    Image,
    StoreMetadata,
    get_stat_signature,
)
from turnback.store.storage.blocks import compute_digest
from turnback.store.storage.checkpoint import apply_entries
from turnback.store.storage.images import read_full_image
from turnback.store.storage.tables import Transaction

logger = logging.getLogger(__name__)

TREE_DIRECTORY = "trees"

_STEP_PREFIX = "step-"  # of the directory with the packed trees of one restore
_READ_AHEAD_FILES = 32
_TRANSIENT_ERRNOS = (errno.EMFILE, errno.ENFILE, errno.ENOMEM)
_RECORD_BYTES = 512  # what an entry adds to a batch, besides its content


class DetachedTrees:
    """The trees in the directory `TREE_DIRECTORY` of `store_directory`. Only the database's user may use them."""

    def __init__(self, store_directory: Path) -> None:
        self.directory = store_directory / TREE_DIRECTORY
        self._listings: dict[int, list[bytes]] = {}  # by `first_seq`: the sorted paths of a tree that is being packed

    def get_path(self, entry: DetachedTreeEntry) -> Path:
        """Return the root of the tree of `entry`, until that is packed."""
        return self.directory / str(entry.first_seq)

    def pack_batch(self, transaction: Transaction, max_bytes: int) -> list[bytes]:
        """Record about `max_bytes` of the oldest unpacked tree. Return those entries, as paths in `directory`."""
        entry = transaction.metadata.detached_trees[0]
        packed_paths: list[bytes] = []
        # Otherwise the rename never happened or was reversed, or its step has been evicted.
        if self.get_path(entry).exists() and transaction.steps.find(entry.step_id) is not None:
            with contextlib.closing(BackingTree(str(self.directory))) as tree:
                apply_entries(transaction, self._iter_records(tree, entry, max_bytes, packed_paths))
        # Children precede their parents, so the root is the last.
        if not packed_paths or b"/" not in packed_paths[-1]:
            del transaction.metadata.detached_trees[0]
        return packed_paths

    def mark_packed(self, entry: DetachedTreeEntry) -> None:
        """Make the tree of `entry` available to `find_packed_tree`. Call this after the commit of its last batch."""
        self._listings.pop(entry.first_seq, None)
        step_directory = self.directory / f"{_STEP_PREFIX}{entry.step_id}"
        with suppress_os_errors("renaming a packed tree", *NOT_FOUND_ERRNOS, *NO_SPACE_ERRNOS):
            step_directory.mkdir(exist_ok=True)
            self.get_path(entry).rename(step_directory / self._compute_key(entry.path))

    def find_packed_tree(self, path: bytes) -> Path | None:
        """Return a tree that was once at the workspace's `path`. Any of its entries may be missing or different."""
        return next(self.directory.glob(f"{_STEP_PREFIX}*/{self._compute_key(path)}"), None)

    def delete_entries(self, packed_paths: list[bytes]) -> None:
        """Free the space of the committed result of `pack_batch`."""
        for path in packed_paths:
            entry_path = self.directory / os.fsdecode(path)
            with suppress_os_errors("deleting a packed entry", *NOT_FOUND_ERRNOS):
                (os.rmdir if stat.S_ISDIR(entry_path.lstat().st_mode) else os.unlink)(entry_path)

    def delete_packed_trees(self, metadata: StoreMetadata, retained_step_id: int) -> bool:
        """Delete the trees that `metadata` does not need, except those of one step. Return whether there was one."""
        unpacked_paths = set(map(self.get_path, metadata.detached_trees))
        paths = [
            path
            for path in self.directory.glob("*")
            if path not in unpacked_paths
            and path.name != f"{_STEP_PREFIX}{retained_step_id}"
            and not (path.name.isdecimal() and int(path.name) > metadata.last_seq)  # its entry is still in the log
        ]
        for path in paths:
            shutil.rmtree(path)
        return bool(paths)

    def _compute_key(self, path: bytes) -> str:
        """Nothing syncs a tree's files, so their signatures vouch for their content only until a power loss."""
        return compute_digest(get_page_cache_identity(self.directory.parent) + b"\0" + path).hex()

    def _iter_records(
        self, tree: BackingTree, entry: DetachedTreeEntry, max_bytes: int, packed_paths: list[bytes]
    ) -> Iterator[ChangeRecord]:
        """Yield the next records of `entry`, advance it past them, and append their files to `packed_paths`."""
        root = b"%d" % entry.first_seq
        if entry.first_seq not in self._listings:
            self._listings[entry.first_seq] = sorted([root, *(path for path, _, _ in tree.walk_entries(root))])
        paths = self._listings[entry.first_seq]
        end = bisect.bisect_left(paths, entry.last_packed_path) if entry.last_packed_path else len(paths)
        for chunk in itertools.batched(reversed(paths[:end]), _READ_AHEAD_FILES, strict=False):
            with contextlib.ExitStack() as open_files:
                for handle, stat_result in [_open_entry(tree, path, open_files) for path in chunk]:
                    seq = entry.first_seq + entry.packed_count
                    if max_bytes <= 0 or seq > entry.last_seq:
                        return
                    entry.last_packed_path = handle.path
                    entry.packed_count += 1
                    packed_paths.append(handle.path)
                    if stat_result is not None:
                        max_bytes -= _RECORD_BYTES + stat_result.st_size
                        image = _read_image(tree, handle, stat_result)
                        path = entry.path + handle.path[len(root) :]
                        yield ChangeRecord(seq, entry.step_id, path, image, has_post_image=True)


def _open_entry(
    tree: BackingTree, path: bytes, open_files: contextlib.ExitStack
) -> tuple[PathHandle, os.stat_result | None]:
    """Start reading a regular file, so that the disk has several to work on if they are no longer cached."""
    handle = PathHandle(tree.root_fd, path, path)
    stat_result = handle.lstat()
    if stat_result is None or not stat.S_ISREG(stat_result.st_mode):
        return handle, stat_result
    try:
        fd = tree.open_file(handle, os.O_RDONLY | os.O_NOATIME)
    except OSError as error:
        logger.debug("opening %r failed, which `_read_image` retries: %s", path, error)
        return handle, stat_result
    open_files.callback(os.close, fd)
    os.posix_fadvise(fd, 0, stat_result.st_size, os.POSIX_FADV_WILLNEED)
    return PathHandle(tree.root_fd, path, path, entry_fd=fd), stat_result


def _read_image(tree: BackingTree, handle: PathHandle, stat_result: os.stat_result) -> Image:
    """An unreadable file loses its content, which is reported like an eviction. It must not stop all checkpoints."""
    try:
        return read_full_image(tree, handle, stat_result)
    except OSError as error:
        if error.errno in _TRANSIENT_ERRNOS:
            raise
        logger.warning("reading %r of a detached tree failed: %s", handle.path, error)
        return Image(get_stat_signature(stat_result), ContentKind.DROPPED)
