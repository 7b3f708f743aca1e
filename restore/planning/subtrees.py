"""Find the large directory trees that the scope created or deleted as a whole, such as an install or an `rm -rf`.

The planner then sees only the records of such a tree's root, and the applier handles its descendants in bulk. A path
that needs any decision is *irregular*: one with a foreign or out-of-band change, a hard link, a rename, a user, or a
consistency group. It and its ancestors go through the planner's passes, and the trees beside it still do not.
"""

import array
import bisect
import collections
import functools
import itertools
import os
import stat
from collections.abc import Collection, Iterable

from turnback.restore.history.path_history import PathHistory
from turnback.restore.history.reader import VersionReader, log_read_error
from turnback.restore.history.subtrees import Effect, Listing, PathSummary, Subtree, is_same_entry, matches_listing
from turnback.restore.history.timeline import Ownership
from turnback.restore.history.versions import is_directory
from turnback.restore.planning.scope import PlanOptions, RestoreScope
from turnback.restore.planning.targets import RestoreTargets
from turnback.store.linux.paths import iter_ancestors, join_path
from turnback.store.records import ChangeRecord, ContentKind, ExchangeRecord, Image, StatSignature

# Below these, little time is to be saved.
MIN_HISTORY_RECORDS = 200
MIN_SUBTREE_ENTRIES = 32

# Within these limits, a tree can be handled by relative paths, and with a descriptor for each level.
_MAX_DIRECTORY_BYTES = 2048
_MAX_DIRECTORY_DEPTH = 64
# By these, the rules in `groups` recognise a repository, or a database of several files.
_GROUP_NAMES = frozenset({b".git", b".hg", b".jj", b".svn", b"HEAD"})
_GROUP_SUFFIXES = (b"-journal", b"-shm", b"-wal")
_COMPLETE_CONTENT_KINDS = (ContentKind.FULL, ContentKind.BLOB)
_NANOSECONDS_PER_SECOND = 1_000_000_000


def load_history(
    reader: VersionReader, scope: RestoreScope, options: PlanOptions, excluded_roots: Collection[bytes] = ()
) -> PathHistory:
    """Return the history from the first step of `scope` on, with no subtree at or below `excluded_roots`."""
    first_seq = min(scope.steps)
    is_large = reader.transaction.metadata.last_seq - first_seq >= MIN_HISTORY_RECORDS
    if is_large and scope.record_seqs is None and options.allows_subtrees and options.hunk_ids is None:
        finder = _SubtreeFinder(reader, scope, options)
        if subtrees := finder.find_subtrees(excluded_roots):
            records = list(filter(None, map(reader.transaction.records.find, finder.list_remaining_seqs())))
            return PathHistory(reader, records=records, subtrees=subtrees)
    return PathHistory(reader, first_seq)


def list_irregular_roots(targets: RestoreTargets) -> list[bytes]:
    """Return the roots of the subtrees that the passes have not given their effect. Planning must be repeated."""
    return [path for path, subtree in targets.history.subtrees.items() if not _has_effect(targets, subtree)]


def _has_effect(targets: RestoreTargets, subtree: Subtree) -> bool:
    node = targets.tree.get_node(subtree.path)
    if node.path != subtree.path or targets.groups.find_group(node) is not None:
        return False
    if not targets.options.is_path_selected(subtree.path):
        return node not in targets.versions
    if node not in targets.versions:
        return False
    versions = (targets.history.get_current_version(node), targets.versions[node])
    present_version, absent_version = versions if subtree.effect is Effect.REMOVE else reversed(versions)
    return is_directory(present_version) and absent_version is None


class _SubtreeFinder:
    """Reads the records once, oldest first, and keeps a `PathSummary` for each path."""

    def __init__(self, reader: VersionReader, scope: RestoreScope, options: PlanOptions) -> None:
        self._reader = reader
        self._scope = scope
        self._options = options
        self._uid = os.geteuid()
        self._find_step = functools.cache(reader.transaction.steps.find)
        self._listings: dict[bytes, Listing] = collections.defaultdict(dict)  # by directory
        # By the directory of each record's path. None has the records that are not changes.
        self._seqs: dict[bytes | None, array.array[int]] = collections.defaultdict(lambda: array.array("Q"))
        self._irregular_paths: set[bytes] = {b""}  # with all their ancestors
        self._excluded_roots: set[bytes] = set()  # their descendants are irregular too
        self._linked_inodes: set[int] = set()
        self._directory_xattrs: dict[bytes, dict[bytes, bytes] | None] = {}  # of the post-image, if it has them

    def find_subtrees(self, excluded_roots: Collection[bytes]) -> list[Subtree]:
        """Return the outermost subtrees. The workspace is read only where the records allow for one."""
        self._excluded_roots.update(excluded_roots)
        self._read_records()
        self._mark_irregular([*self._excluded_roots, *(path.rpartition(b"/")[0] for path in self._options.paths)])
        for directory in self._listings:
            self._check_listing(directory)
        if not self._select_roots():
            return []
        self._mark_irregular(self._options.find_open_paths())
        self._mark_linked_paths()
        for root in self._select_roots():
            if self._get_effect(root) is Effect.REMOVE:
                self._mark_irregular(itertools.filterfalse(self._matches_workspace, self._list_directories(root)))
        directories = sorted(self._listings)
        return [self._build_subtree(root, directories) for root in self._select_roots()]

    def list_remaining_seqs(self) -> list[int]:
        """Return the records that the result of `find_subtrees` does not stand for, in ascending order."""
        return sorted(itertools.chain.from_iterable(self._seqs.values()))

    def _read_records(self) -> None:
        for record in self._reader.transaction.records.iter_range(min(self._scope.steps)):
            if not isinstance(record, ChangeRecord):
                self._seqs[None].append(record.seq)
                if isinstance(record, ExchangeRecord):
                    self._excluded_roots.update((record.source, record.target))
                continue
            directory, _, name = record.path.rpartition(b"/")
            self._seqs[directory].append(record.seq)
            if not (name and self._add_record(self._listings[directory], name, record)):
                self._mark_irregular([record.path])

    def _add_record(self, listing: Listing, name: bytes, record: ChangeRecord) -> bool:
        """Update the summary of `name`. Return False if `record` makes that path irregular."""
        pre_image = record.pre_image
        is_own = self._scope.steps.get(record.step_id) is Ownership.OWN
        if pre_image is not None and pre_image.link_count > 1 and not pre_image.signature.is_directory:
            self._linked_inodes.add(pre_image.signature.inode)
        summary = listing.get(name)
        if summary is None:
            summary = listing[name] = PathSummary(record.seq, record.step_id)
            is_regular = is_own and (pre_image is None or self._is_creatable(pre_image))
            if pre_image is not None:
                summary.target_mtime_ns = pre_image.signature.mtime_ns
                summary.is_directory = pre_image.signature.is_directory
        else:
            is_regular = _follows_signature(pre_image, summary.signature) and (
                record.step_id == summary.last_step_id or self._add_step(summary, record.step_id, is_own=is_own)
            )
        post_image = record.post_image
        summary.signature = None if post_image is None else post_image.signature
        if summary.target_mtime_ns is None and post_image is not None:
            summary.is_directory = post_image.signature.is_directory
            if summary.is_directory:
                has_xattrs = post_image.content_kind is not ContentKind.STAT_ONLY
                self._directory_xattrs[record.path] = post_image.xattrs if has_xattrs else None
        return is_regular and record.has_post_image and not record.renamed_from

    def _add_step(self, summary: PathSummary, step_id: int, *, is_own: bool) -> bool:
        """The only regular foreign steps are a restore and its exact reversal, as in an `undo` and its `redo`."""
        summary.last_step_id = step_id
        if is_own:
            return not summary.open_restore_id
        step = self._find_step(step_id)
        if step is None or step.restore is None or step_id in self._scope.steps:
            return False
        reversed_id = summary.open_restore_id
        summary.open_restore_id = 0 if reversed_id else step_id
        return not reversed_id or step.restore.undone_step_ids == [reversed_id]

    def _is_creatable(self, image: Image) -> bool:
        return image.content_kind in _COMPLETE_CONTENT_KINDS and self._is_accessible(image.signature)

    def _is_accessible(self, signature: StatSignature) -> bool:
        """Return whether the entry can be read, and a directory changed, without granting any permission."""
        mode_bits = stat.S_IRWXU if signature.is_directory else stat.S_IRUSR
        return not self._uid or (signature.uid == self._uid and signature.mode & mode_bits == mode_bits)

    def _is_removable(self, signature: StatSignature) -> bool:
        """Where timestamps have whole seconds, only the content shows whether a file has changed."""
        return signature.ctime_ns % _NANOSECONDS_PER_SECOND != 0 and self._is_accessible(signature)

    def _check_listing(self, directory: bytes) -> None:
        """Mark `directory` as irregular unless it has the same effect as each of its entries, and so their paths."""
        parent_summary = self._find_summary(directory)
        effect = parent_summary.effect if parent_summary is not None and parent_summary.is_directory else Effect.NONE
        is_regular = len(directory) <= _MAX_DIRECTORY_BYTES and directory.count(b"/") < _MAX_DIRECTORY_DEPTH
        for name, summary in self._listings[directory].items():
            signature = summary.signature
            if (
                summary.open_restore_id
                or name in _GROUP_NAMES
                or name.endswith(_GROUP_SUFFIXES)
                or (signature is not None and not (summary.target_mtime_ns is None and self._is_removable(signature)))
            ):
                self._mark_irregular([join_path(directory, name)])
            elif is_regular and summary.effect not in (effect, Effect.NONE):
                is_regular = False
        if not is_regular:
            self._mark_irregular([directory])

    def _mark_linked_paths(self) -> None:
        """The last name of an inode to be deleted has a link count of 1, so the link counts do not show them all."""
        for directory, listing in self._listings.items() if self._linked_inodes else ():
            for name, summary in listing.items():
                image = self._reader.get_pre_image(summary.first_seq) if summary.effect is Effect.CREATE else None
                signature = summary.signature if image is None else image.signature
                if signature is not None and signature.inode in self._linked_inodes:
                    self._mark_irregular([join_path(directory, name)])

    def _matches_workspace(self, directory: bytes) -> bool:
        """Return whether `directory` has exactly the recorded entries, none of which is in use or has a second name."""
        listing = self._listings.get(directory, {})
        file_uses = self._options.file_uses
        try:
            stat_results = self._reader.stat_entries(directory)
            if (xattrs := self._directory_xattrs.get(directory)) is not None:  # its ctime does not show a change
                version = self._reader.get_current_version(directory)
                if version is None or version.xattrs != xattrs:
                    return False
        except OSError as error:
            log_read_error(f"listing {directory!r}", error)
            return False
        return matches_listing(listing, stat_results) and not (
            file_uses and any(stat_result.st_ino in file_uses for stat_result in stat_results.values())
        )

    def _select_roots(self) -> list[bytes]:
        """Return the outermost regular directories that have enough descendants."""
        entry_counts: collections.Counter[bytes] = collections.Counter()
        roots = []
        for directory in sorted(self._listings, reverse=True):  # children first
            if directory in self._irregular_paths or self._get_effect(directory) is Effect.NONE:
                continue
            entry_counts[directory] += len(self._listings[directory])
            parent = directory.rpartition(b"/")[0]
            if parent not in self._irregular_paths:
                entry_counts[parent] += entry_counts[directory]
            elif entry_counts[directory] >= MIN_SUBTREE_ENTRIES:
                roots.append(directory)
        return [
            root
            for root in roots
            if self._excluded_roots.isdisjoint(iter_ancestors(root)) and _GROUP_NAMES.isdisjoint(root.split(b"/"))
        ]

    def _list_directories(self, root: bytes) -> list[bytes]:
        """Return `root` and the directories below it that have an effect, parents first."""
        directories = [root]
        for directory in directories:
            directories.extend(
                join_path(directory, name)
                for name, summary in self._listings.get(directory, {}).items()
                if summary.is_directory and summary.effect is not Effect.NONE
            )
        return directories

    def _build_subtree(self, root: bytes, directories: list[bytes]) -> Subtree:
        """Move the summaries and the seqs of the paths below `root` to a Subtree. `directories` is sorted."""
        effect = self._get_effect(root)
        listings = {}
        for directory in self._list_directories(root):
            listing = self._listings.pop(directory, {})
            listings[directory] = {name: summary for name, summary in listing.items() if summary.effect is effect}
        # "0" is the character after "/".
        start, end = (bisect.bisect_left(directories, root + suffix) for suffix in (b"/", b"0"))
        seqs = itertools.chain.from_iterable([self._seqs.pop(path) for path in [root, *directories[start:end]]])
        records = map(self._reader.transaction.records.find, seqs if self._options.paths else ())
        own_seqs = [
            record.seq for record in records if isinstance(record, ChangeRecord) and record.step_id in self._scope.steps
        ]
        return Subtree(root, effect, listings, own_seqs)

    def _find_summary(self, path: bytes) -> PathSummary | None:
        directory, _, name = path.rpartition(b"/")
        return self._listings.get(directory, {}).get(name)

    def _get_effect(self, path: bytes) -> Effect:
        summary = self._find_summary(path)
        return Effect.NONE if summary is None else summary.effect

    def _mark_irregular(self, paths: Iterable[bytes]) -> None:
        for path in paths:
            while path not in self._irregular_paths:
                self._irregular_paths.add(path)
                path = path.rpartition(b"/")[0]


def _follows_signature(pre_image: Image | None, signature: StatSignature | None) -> bool:
    """Return whether nothing has changed a path between a post-image with `signature` and the next `pre_image`."""
    if pre_image is None or signature is None:
        return pre_image is None and signature is None
    return is_same_entry(signature, pre_image.signature)
