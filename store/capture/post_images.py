"""The state that each change produced. A restore compares it with the workspace to detect out-of-band changes.

A post-image is logged twice: as a signature soon after the change, and with content or digests after its step ends.
"""

import collections
import dataclasses
import errno
import re
import stat
from collections.abc import Hashable, Mapping, Set

import msgspec

from turnback.store.linux.backing_tree import BackingTree
from turnback.store.linux.files import NO_SPACE_ERRNOS, NOT_FOUND_ERRNOS, PERMISSION_ERRNOS, suppress_os_errors
from turnback.store.records import PostImageEntry, SignatureUpdate, StatSignature, get_stat_signature
from turnback.store.storage.images import make_stat_only_image, read_full_image, replace_blocks_with_digests
from turnback.store.store import Store

# The text of new files is saved, for diffs, only in steps up to this size: an install would otherwise be stored twice.
_MAX_PATHS_TO_SAVE_NEW_TEXT = 200
_MAX_GIT_STATE_BYTES = 16 << 20
_GIT_STATE_PATH = re.compile(
    rb"/(?:index|sharedindex\.\w+|packed-refs|HEAD|reftable/[^/]+)$|/refs/(?:heads/|tags/|remotes/|stash$)"
)
# The path was moved, replaced or made unreadable, or the log is full. The signature alone then serves as post-image.
_READ_ERRNOS = (*NOT_FOUND_ERRNOS, *PERMISSION_ERRNOS, *NO_SPACE_ERRNOS, errno.ELOOP, errno.EISDIR, errno.ENODATA)


@dataclasses.dataclass(slots=True, eq=False)
class CapturedPath:
    """A path whose pre-image is in the log as record `seq`."""

    seq: int
    step_id: int
    path: bytes
    signature: StatSignature | None  # after the step's latest change; None while the path is absent
    existed: bool
    saved_blocks: set[int] | None = None  # the indexes that the step has saved; None unless the pre-image is partial
    original_size: int = 0  # of a partial pre-image: blocks past this offset were written by the step itself


class PostImageTracker:
    """The paths that open steps have captured, and the post-images that ended steps have yet to read.

    A `key` is that of a PathHandle. Only one thread at a time may use the tracker.
    """

    def __init__(self, store: Store, tree: BackingTree) -> None:
        self._store = store
        self._tree = tree
        self._captures: dict[Hashable, CapturedPath] = {}  # the latest by key
        self._captures_by_step: dict[int, dict[Hashable, CapturedPath]] = collections.defaultdict(dict)
        self._unlogged_captures: dict[int, CapturedPath] = {}  # by seq: the signature has changed since it was logged
        self._successors: dict[StatSignature, StatSignature] = {}
        self._pending_reads: list[CapturedPath] = []
        self._digest_captures: list[CapturedPath] = []  # pending too, but only digests will be saved
        # The latest by inode. A directory's signature identifies no state, so only this capture may be read.
        self._directory_captures: dict[int, CapturedPath] = {}
        tree.add_signature_listener(self.record_signature_update)

    @property
    def pending_count(self) -> int:
        """The number of post-images that `read_pending` has yet to read."""
        return len(self._pending_reads) + len(self._digest_captures)

    @property
    def pending_content_count(self) -> int:
        """How many of them, which `read_pending` takes first, a restore needs. For the others, a signature serves."""
        return len(self._pending_reads)

    def find_capture(self, key: Hashable, step_id: int, signature: StatSignature | None) -> CapturedPath | None:
        """Return the step's earlier capture of `key`, provided that it left the state that `signature` shows."""
        capture = self._captures.get(key)
        if capture is None or capture.step_id != step_id:
            return None
        return capture if capture.signature == signature or self.is_same_state(capture.signature, signature) else None

    def is_same_state(self, earlier: StatSignature | None, current: StatSignature | None) -> bool:
        """Return whether two signatures of a path show the same state. None means absent."""
        if earlier is None or current is None:
            return earlier is current
        if earlier.is_directory:  # a directory's times change with each of its entries
            return (earlier.mode, earlier.uid, earlier.gid) == (current.mode, current.uid, current.gid)
        return is_signature_successor(earlier, current, self._successors)

    def add_capture(self, key: Hashable, capture: CapturedPath) -> None:
        """Track `capture` until its step ends. `find_capture` never returns one whose `key` is None."""
        if key is not None:
            self._captures[key] = capture
        self._captures_by_step[capture.step_id][capture.seq if key is None else key] = capture

    def invalidate_capture(self, key: Hashable) -> None:
        """Make the next change to `key` save a new pre-image."""
        self._captures.pop(key, None)

    def cancel_capture(self, key: Hashable, capture: CapturedPath) -> None:
        """Reverse `add_capture` for a change that did not happen."""
        key = capture.seq if key is None else key
        for captures in (self._captures, self._captures_by_step.get(capture.step_id, {})):  # its step may have ended
            if captures.get(key) is capture:
                del captures[key]

    def set_signature(self, capture: CapturedPath, signature: StatSignature | None) -> None:
        """Set the state that a change has left. `enqueue_signatures` logs the latest one."""
        capture.signature = signature
        self._unlogged_captures[capture.seq] = capture
        if signature is not None and signature.is_directory:
            self._directory_captures[signature.inode] = capture

    def mark_modified_out_of_band(self, key: Hashable) -> None:
        """Record that the file at `key` has changed since its capture, although its signature may not show that.

        The post-image gets a ctime that the file never had, so that it matches no later state.
        """
        capture = self._captures.get(key)
        if capture is not None and (signature := capture.signature) is not None and signature.is_regular:
            self.set_signature(capture, msgspec.structs.replace(signature, ctime_ns=signature.ctime_ns - 1))

    def record_signature_update(self, old: StatSignature, new: StatSignature) -> None:
        """Record that an inode's signature changed from `old` to `new` while its state did not."""
        if old != new and not old.is_directory:
            self._successors[old] = new
            self._store.log.enqueue(SignatureUpdate(self._store.next_seq(), old, new))

    def enqueue_signatures(self) -> None:
        """Queue a stat-only post-image for each path that has changed since the previous call."""
        while self._unlogged_captures:
            seq, capture = self._unlogged_captures.popitem()
            self._store.log.enqueue(PostImageEntry(seq, make_stat_only_image(capture.signature)))

    def end_step(self, step_id: int) -> None:
        """Stop tracking a step's captures, and schedule their post-images for `read_pending`."""
        self.enqueue_signatures()
        captures = self._captures_by_step.pop(step_id, {})
        is_small_step = len(captures) <= _MAX_PATHS_TO_SAVE_NEW_TEXT
        for key, capture in captures.items():
            if self._captures.get(key) is capture:
                del self._captures[key]
            if capture.signature is None:
                continue
            if _is_git_state(capture) or (not capture.signature.is_large and (capture.existed or is_small_step)):
                self._pending_reads.append(capture)
            elif not capture.signature.is_large:
                self._digest_captures.append(capture)

    def read_pending(self, limit: int) -> None:
        """Read up to `limit` post-images, so that a file that is later copied or touched does not count as changed."""
        for _ in range(min(limit, self.pending_count)):
            save_text = bool(self._pending_reads)
            with suppress_os_errors("reading a post-image", *_READ_ERRNOS):
                self._log_post_image((self._pending_reads or self._digest_captures).pop(), save_text=save_text)
        if not self.pending_count and not self._captures_by_step:
            self._successors.clear()
            self._directory_captures.clear()

    def cancel_reads(self, removed_paths: Set[bytes]) -> None:
        """Drop the pending post-images of `removed_paths`, which can no longer be read."""
        self._digest_captures = [capture for capture in self._digest_captures if capture.path not in removed_paths]

    def _log_post_image(self, capture: CapturedPath, *, save_text: bool) -> None:
        with self._tree.open_parent(capture.path) as handle:
            stat_result = handle.lstat()
            if stat_result is None or not self.is_same_state(capture.signature, get_stat_signature(stat_result)):
                return
            if stat.S_ISDIR(stat_result.st_mode) and self._directory_captures.get(stat_result.st_ino) is not capture:
                return
            image = read_full_image(self._tree, handle, stat_result)
            stat_result = handle.lstat()  # a write during the read would have torn the image
            if stat_result is None or not self.is_same_state(capture.signature, get_stat_signature(stat_result)):
                return
        # A three-way merge needs the text as the step left it.
        keep_content = _is_git_state(capture) or (save_text and b"\0" not in image.blocks.get(0, b""))
        if not keep_content:
            replace_blocks_with_digests(image)
        self._store.log.append(PostImageEntry(capture.seq, image))


def is_signature_successor(
    earlier: StatSignature, current: StatSignature, successors: Mapping[StatSignature, StatSignature]
) -> bool:
    """Return whether zero or more signature updates in `successors` lead from `earlier` to `current`."""
    signature: StatSignature | None = earlier
    for _ in range(len(successors) + 1):  # bounded, because a coarse clock can produce a cycle
        if signature is None or signature == current:
            break
        signature = successors.get(signature)
    return signature == current


def _is_git_state(capture: CapturedPath) -> bool:
    """A restore compares refs and index entries, to tell the step's changes from later out-of-band ones."""
    size = capture.signature.size if capture.signature else 0
    return size <= _MAX_GIT_STATE_BYTES and _GIT_STATE_PATH.search(capture.path) is not None
