"""Record the removal or the creation of a whole directory tree by a restore, with one rename each."""

import contextlib
import errno
import os
import shutil
from collections.abc import Callable, Sequence

from turnback.store.linux.backing_tree import BackingTree, PathHandle
from turnback.store.linux.files import NO_SPACE_ERRNOS, PERMISSION_ERRNOS, suppress_os_errors
from turnback.store.linux.syscalls import AT_FDCWD, RENAME_NOREPLACE, renameat2
from turnback.store.records import CancelEntry, ChangeRecord, DetachedTreeEntry, Image, StepRecord
from turnback.store.store import Store

_TEMPORARY_TREE_PREFIX = b".turnback-tree-"
# The store is on another file system or behind another mount, or the tree contains a mount point.
_RENAME_ERRNOS = (errno.EXDEV, errno.EBUSY, *PERMISSION_ERRNOS, *NO_SPACE_ERRNOS)


def detach_tree(
    store: Store, step: StepRecord, handle: PathHandle, entry_count: int, verify: Callable[[BackingTree], bool]
) -> bool:
    """Remove the directory `handle`, with its `entry_count` descendants, by renaming it into the store.

    `verify` examines the tree once no path leads to it. If it returns False, the tree is renamed back. Return whether
    the tree was removed.
    """
    if not store.disk_space.is_same_device(handle.directory_fd):
        return False
    # If a crash precedes `verify`, entries that were added out-of-band at the last moment need records too.
    seqs = store.reserve_seqs(2 * (entry_count + 1))
    entry = DetachedTreeEntry(step.id, handle.path, seqs[0], seqs[-1])
    tree_path = store.detached_trees.get_path(entry)
    with suppress_os_errors(f"moving {handle.path!r} into the store", *_RENAME_ERRNOS):
        tree_path.parent.mkdir(mode=0o700, exist_ok=True)
        store.log.append(entry)
        store.sync()  # a tree without its entry would be deleted
        os.rename(handle.name, tree_path, src_dir_fd=handle.directory_fd)
        with suppress_os_errors("verifying a detached tree"), contextlib.closing(BackingTree(str(tree_path))) as tree:
            if verify(tree):
                return True
        renameat2(AT_FDCWD, bytes(tree_path), handle.directory_fd, handle.name, RENAME_NOREPLACE)
    return tree_path.exists()


class TemporaryTree:
    """A directory tree that is built next to `target`, which is absent, and then renamed to it.

    Its entries are recorded under their final paths beforehand. If the rename never happens, those records are void.
    """

    def __init__(self, store: Store, step: StepRecord, target: PathHandle) -> None:
        self._store = store
        self._step = step
        self._target = target
        self._seqs: list[int] = []
        name = b"%s%d" % (_TEMPORARY_TREE_PREFIX, store.next_seq())
        self.handle = PathHandle(target.directory_fd, name, target.path.removesuffix(target.name) + name)

    def create_root(self) -> None:
        """Create the directory `handle`. It starts as the tree that an earlier restore removed there, if possible."""
        if (packed_path := self._store.detached_trees.find_packed_tree(self._target.path)) is not None:
            with suppress_os_errors("moving a packed tree out of the store", *_RENAME_ERRNOS):
                return os.rename(packed_path, self.handle.name, dst_dir_fd=self.handle.directory_fd)
        return os.mkdir(self.handle.name, 0o700, dir_fd=self.handle.directory_fd)

    def record_entries(self, post_images: Sequence[tuple[bytes, Image]]) -> None:
        """Record the creation of each final path in `post_images`."""
        next_seq = self._store.next_seq
        records = [
            ChangeRecord(next_seq(), self._step.id, path, None, image, has_post_image=True)
            for path, image in post_images
        ]
        self._store.disk_space.run_with_reserve(lambda: self._store.log.append(*records))
        self._seqs += [record.seq for record in records]

    def install_tree(self) -> None:
        """Rename the finished tree to its target."""
        directory_fd = self.handle.directory_fd
        renameat2(directory_fd, self.handle.name, directory_fd, self._target.name, RENAME_NOREPLACE)

    def discard_tree(self) -> None:
        """Cancel the records, and delete the tree."""
        for seq in self._seqs:
            self._store.log.enqueue(CancelEntry(seq))
        with contextlib.suppress(FileNotFoundError):
            shutil.rmtree(self.handle.name, dir_fd=self.handle.directory_fd)


def parse_temporary_tree_seq(name: bytes) -> int | None:
    """If `name` is that of a TemporaryTree, return the seq after which the changes of its restore are inside it."""
    return int(name.removeprefix(_TEMPORARY_TREE_PREFIX)) if name.startswith(_TEMPORARY_TREE_PREFIX) else None
