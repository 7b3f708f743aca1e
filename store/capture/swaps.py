"""Replace, create and delete several files, either all of them or none.

Every pre-image is logged before the first change. The changes are renames to and from a staging directory, so they can
be reversed without disk space.
"""

import contextlib
import math
import os
from collections.abc import Callable, Iterator, Sequence

from turnback.store.capture.copy_cache import CopyCache
from turnback.store.capture.errors import CopyRequired
from turnback.store.capture.post_images import CapturedPath, PostImageTracker
from turnback.store.capture.pre_images import PreImageWriter
from turnback.store.capture.staging import EntrySwap, StagingDirectory, is_unmodified, unlink_temporary_file
from turnback.store.linux.backing_tree import BackingTree, PathHandle
from turnback.store.records import StatSignature, StepRecord, get_stat_signature

type Verifier = Callable[[PathHandle], None]


class EntrySwapper:
    """The part of `Recorder` that changes several paths as one operation."""

    def __init__(
        self, tree: BackingTree, pre_images: PreImageWriter, post_images: PostImageTracker, copy_cache: CopyCache
    ) -> None:
        self._tree = tree
        self._pre_images = pre_images
        self._post_images = post_images
        self._copy_cache = copy_cache

    def swap_entries(
        self, step: StepRecord, staging: StagingDirectory, paths: Sequence[bytes], verify: Verifier
    ) -> None:
        """Replace each of `paths` by the staged entry with its index, or delete it if there is none. All or nothing.

        `verify` is called for each path just before its pre-image is saved. This copies large files if it has to.
        """
        large_inodes: set[int] = set()
        try:
            while True:
                try:
                    return self._try_swaps(step, staging, paths, verify, large_inodes)
                except CopyRequired as error:
                    self._copy_cache.make_copy(error.copy_id, math.inf)  # it must outlast the next file's copy
        finally:
            for inode in large_inodes:
                self._copy_cache.drop_copies(inode)

    def _try_swaps(
        self,
        step: StepRecord,
        staging: StagingDirectory,
        paths: Sequence[bytes],
        verify: Verifier,
        large_inodes: set[int],
    ) -> None:
        self._pre_images.begin_operation()
        captures: dict[EntrySwap, CapturedPath] = {}
        with contextlib.ExitStack() as open_directories:
            try:
                for index, path in enumerate(paths):
                    with _set_error_filename(path), contextlib.ExitStack() as open_directory:
                        handle = open_directory.enter_context(self._tree.open_parent(path))
                        verify(handle)
                        stat_result = handle.lstat()
                        old_signature = _get_signature(stat_result)
                        if old_signature is not None and old_signature.is_large:
                            large_inodes.add(old_signature.inode)
                            open_directories.push(open_directory.pop_all())  # cancelling its blob uses `handle`
                        staged = staging.get_entry(index)
                        swap = EntrySwap(path, index, old_signature, _get_signature(staged.lstat()))
                        captures[swap] = self._pre_images.capture_replaced_path(step, handle, stat_result, staged)
                staging.write_manifest(list(captures))
                for swap in captures:
                    with _set_error_filename(swap.path):
                        staging.exchange_entries(swap)
                staging.delete_manifest()
            except BaseException:
                self._cancel_swaps(staging, list(captures))
                raise
        self._pre_images.restrict_blob_modes()
        for swap, capture in captures.items():
            self._finish_swap(staging, swap, capture)
        self._pre_images.flush()

    def _cancel_swaps(self, staging: StagingDirectory, swaps: list[EntrySwap]) -> None:
        """If the swaps cannot be reversed, their records stay: they have the only copy of the displaced files."""
        if not staging.reverse_swaps(swaps):
            return
        self._pre_images.cancel_operation()
        for path, _, old_signature, _ in swaps:
            stat_result = self._tree.stat_path(path)
            if old_signature is not None and stat_result is not None and is_unmodified(stat_result, old_signature):
                self._post_images.record_signature_update(old_signature, get_stat_signature(stat_result))
        self._pre_images.flush()

    def _finish_swap(self, staging: StagingDirectory, swap: EntrySwap, capture: CapturedPath) -> None:
        """Renaming and unlinking change an inode's ctime, under its other names too."""
        _, number, old_signature, new_signature = swap
        if old_signature is not None and (signature_change := unlink_temporary_file(staging.get_entry(number))):
            self._post_images.record_signature_update(old_signature, signature_change[1])
        new_stat_result = self._tree.stat_path(swap.path)
        self._post_images.set_signature(capture, _get_signature(new_stat_result))
        if new_signature is not None and new_stat_result is not None and new_stat_result.st_nlink > 1:
            self._post_images.record_signature_update(new_signature, get_stat_signature(new_stat_result))


@contextlib.contextmanager
def _set_error_filename(path: bytes) -> Iterator[None]:
    """Set `path` as the filename of an OSError."""
    try:
        yield
    except OSError as error:
        error.filename = path
        raise


def _get_signature(stat_result: os.stat_result | None) -> StatSignature | None:
    return None if stat_result is None else get_stat_signature(stat_result)
