"""Remove or create a `Subtree` with one rename, which is atomic and needs no separate operation for each path."""

import os
import shutil
import stat
from collections.abc import Callable, Iterator

from turnback.restore.file_builder import FileBuilder
from turnback.restore.history.reader import VersionReader
from turnback.restore.history.subtrees import Listing, PathSummary, Subtree, matches_listing
from turnback.restore.history.versions import Version, build_version
from turnback.restore.plan import Action, ActionKind, ReportedPath
from turnback.restore.reasons import DependencyFailed, Reason, StoreReadFailed, SystemCallFailed
from turnback.store.capture.recorder import Recorder
from turnback.store.capture.subtrees import TemporaryTree, detach_tree
from turnback.store.errors import TurnbackError
from turnback.store.linux.backing_tree import BackingTree, PathHandle
from turnback.store.linux.files import get_proc_path
from turnback.store.linux.locks import has_no_writer
from turnback.store.linux.paths import join_path
from turnback.store.records import ContentKind, Image, StepRecord, get_stat_signature
from turnback.store.storage.blocks import DIGEST_BYTES

_RECORDS_PER_FRAME = 500


def iter_removals(subtree: Subtree, *, large_files: bool) -> Iterator[Action]:
    """Yield an action for each large file of `subtree`, or else for each other descendant, children first."""
    for path, summary in subtree.iter_entries():
        if (signature := summary.signature) is not None and signature.is_large is large_files:
            version = Version(signature, 1, 0, None, None, None)
            yield Action(ActionKind.REMOVE, path, version, deleted=ReportedPath(path, summary.is_directory))


def detach_subtree(recorder: Recorder, step: StepRecord, handle: PathHandle, subtree: Subtree) -> bool:
    """Move `subtree`, without its large files, into the store. Return False if it is still in the workspace."""

    def verify_tree(tree: BackingTree) -> bool:
        return all(
            _is_unchanged_and_closed(tree, directory[len(subtree.path) + 1 :], listing)
            for directory, listing in subtree.listings.items()
        )

    content_bytes = sum(signature.size for signature in subtree.iter_signatures() if not signature.is_large)
    if recorder.store.disk_space.is_low(after_bytes=content_bytes):  # a checkpoint must be able to pack it
        return False
    return detach_tree(recorder.store, step, handle, subtree.entry_count, verify_tree)


def _is_unchanged_and_closed(tree: BackingTree, directory: bytes, listing: Listing) -> bool:
    """A descriptor that is open for writing could change a pre-image until the tree is packed."""
    signatures = {name: found for name, entry in listing.items() if (found := entry.signature) and not found.is_large}
    stat_results = {}
    with tree.open_path(directory or b".") as directory_fd:
        for name in os.listdir(get_proc_path(directory_fd)):
            if name not in signatures or not signatures[name].is_regular:
                stat_results[name] = os.lstat(name, dir_fd=directory_fd)
                continue
            fd = os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=directory_fd)
            try:
                if not has_no_writer(fd):
                    return False
                stat_results[name] = os.fstat(fd)
            finally:
                os.close(fd)
    return matches_listing({name: listing[name] for name in signatures}, stat_results)


class SubtreeBuilder:
    """Creates one `subtree`. `report_progress` receives the number of entries that are done since its last call."""

    def __init__(
        self,
        recorder: Recorder,
        reader: VersionReader,
        builder: FileBuilder,
        subtree: Subtree,
        report_progress: Callable[[int], None],
    ) -> None:
        self.missing_paths: dict[bytes, Reason] = {}  # the entries that could not be created
        self._recorder = recorder
        self._reader = reader
        self._builder = builder
        self._subtree = subtree
        self._report_progress = report_progress
        self._post_images: list[tuple[bytes, Image]] = []  # not yet recorded

    def create_subtree(self, step: StepRecord, handle: PathHandle) -> None:
        """Create the directory `handle` with all of its descendants. After an exception, none of them exists."""
        tree = TemporaryTree(self._recorder.store, step, handle)
        self._recorder.log_temporary_file(tree.handle.path)

        def build_and_install() -> None:
            try:
                tree.create_root()
                self._build_tree(tree)
                tree.install_tree()
            except BaseException:
                tree.discard_tree()
                raise

        self._recorder.create_entry(step, handle, build_and_install)

    def _build_tree(self, tree: TemporaryTree) -> None:
        root_length = len(self._subtree.path)
        open_parent = self._recorder.tree.open_parent
        for directory, listing in self._subtree.listings.items():
            if directory in self.missing_paths:
                self.missing_paths |= {join_path(directory, name): DependencyFailed() for name in listing}
                continue
            with self._recorder.tree.open_path(tree.handle.path + directory[root_length:]) as directory_fd:
                existing_names = set(os.listdir(get_proc_path(directory_fd)))
                for name in existing_names - listing.keys():
                    _delete_entry(PathHandle(directory_fd, name, b""))
                for name, summary in listing.items():
                    handle = PathHandle(directory_fd, name, directory + b"/" + name)
                    self._try_build_entry(handle, summary, exists=name in existing_names)
                    self._record_post_images(tree, _RECORDS_PER_FRAME)
        # Last, because creating an entry changes its directory's mtime, and inherits that directory's default ACL.
        for path, summary in self._subtree.iter_entries():
            if summary.is_directory and path not in self.missing_paths:
                with open_parent(tree.handle.path + path[root_length:]) as handle:
                    self._finish_directory(handle._replace(path=path), summary)
                self._record_post_images(tree, _RECORDS_PER_FRAME)
        self._record_post_images(tree, 1)

    def _record_post_images(self, tree: TemporaryTree, min_count: int) -> None:
        if len(self._post_images) >= min_count:
            tree.record_entries(self._post_images)
            self._report_progress(len(self._post_images))
            self._post_images.clear()

    def _try_build_entry(self, handle: PathHandle, summary: PathSummary, *, exists: bool) -> None:
        try:
            self._build_entry(handle, summary, handle.lstat() if exists else None)
        except (OSError, TurnbackError) as error:
            reason = SystemCallFailed(error) if isinstance(error, OSError) else StoreReadFailed(error)
            self.missing_paths[handle.path] = reason
            _delete_entry(handle)

    def _build_entry(self, handle: PathHandle, summary: PathSummary, existing: os.stat_result | None) -> None:
        """`existing` is the entry of a packed tree, which is reused if it has not changed since it was recorded."""
        if summary.is_directory:
            if existing is None or not stat.S_ISDIR(existing.st_mode):
                _delete_entry(handle)
                os.mkdir(handle.name, stat.S_IRWXU, dir_fd=handle.directory_fd)
            return
        image = self._reader.get_pre_image(summary.first_seq)
        mtime_ns = image.signature.mtime_ns
        if not summary.is_ignored:
            mtime_ns = self._builder.mtimes.get_reserved_mtime(mtime_ns)
        if existing is None or get_stat_signature(existing) != image.signature:
            if existing is not None:
                _delete_entry(handle)
            self._builder.create_file(handle, _require_version(image), mtime_ns, handle.path)
        elif not summary.is_ignored:
            times = (existing.st_atime_ns, mtime_ns)
            os.utime(handle.name, ns=times, dir_fd=handle.directory_fd, follow_symlinks=False)
        self._add_post_image(handle, image)

    def _finish_directory(self, handle: PathHandle, summary: PathSummary) -> None:
        image = self._reader.get_pre_image(summary.first_seq)
        mtime_ns = image.signature.mtime_ns if summary.is_ignored else self._builder.mtimes.get_current_time()
        self._builder.apply_metadata(handle, _require_version(image), mtime_ns, handle.path)
        self._add_post_image(handle, image)

    def _add_post_image(self, handle: PathHandle, image: Image) -> None:
        """Turn the target `image` into the post-image of `handle`. A block's key starts with its digest."""
        image.signature = get_stat_signature(os.lstat(handle.name, dir_fd=handle.directory_fd))
        if image.content_kind is ContentKind.FULL and not self._builder.has_incomplete_metadata(handle.path):
            image.content_kind = ContentKind.DIGEST
            image.blocks = {index: key[:DIGEST_BYTES] for index, key in image.blocks.items()}
        else:
            image = Image(image.signature, ContentKind.STAT_ONLY)
        self._post_images.append((handle.path, image))


def _require_version(image: Image) -> Version:
    version = build_version(image)
    assert version is not None
    return version


def _delete_entry(handle: PathHandle) -> None:
    """Delete `handle`, which has no history, with its descendants. It need not exist."""
    stat_result = handle.lstat()
    if stat_result is not None:
        delete = shutil.rmtree if stat.S_ISDIR(stat_result.st_mode) else os.unlink
        delete(handle.name, dir_fd=handle.directory_fd)
