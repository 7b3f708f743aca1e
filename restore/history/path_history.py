"""The journal from some record on, grouped into a chain of transitions for each `PathNode`.

The journal is read from the newest record backwards, starting at the current workspace, because a partial pre-image is
layered over the state that followed it. Where a record's post-image differs from the next state that is known, the path
was changed out-of-band, and a transition without records bridges the gap. Each chain is therefore contiguous.
"""

import dataclasses
import stat
import sys
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

from turnback.restore.history.path_tree import PathNode, PathTree
from turnback.restore.history.reader import VersionReader
from turnback.restore.history.salvage import BaseResolver
from turnback.restore.history.subtrees import Subtree
from turnback.restore.history.versions import Version, build_version, is_directory
from turnback.restore.reasons import Actor
from turnback.store.capture.post_images import is_signature_successor
from turnback.store.linux.paths import is_within
from turnback.store.records import (
    ChangeRecord,
    ContentKind,
    ExchangeRecord,
    Image,
    JournalRecord,
    SignatureUpdate,
    StatSignature,
)
from turnback.store.storage.images import make_stat_only_image

# Real step ids are positive.
OUT_OF_BAND_STEP = 0  # the change was made in the backing directory, or while unmounted
OBSERVATION_STEP = -1  # not a change: an exchange record observed the node in this state

MAX_SEQ = sys.maxsize  # greater than the sequence number of any record

# Substitutes for a post-image that a crash prevented from being recorded. It equals no real file.
_UNKNOWN_POST_IMAGE = make_stat_only_image(
    StatSignature(mode=stat.S_IFREG, uid=0, gid=0, size=1, mtime_ns=0, ctime_ns=0, inode=0)
)


@dataclasses.dataclass(slots=True, eq=False)
class Transition:
    """Consecutive changes by one step to one node.

    `seq` is that of the first record. An out-of-band transition has no records; its `seq` is the highest one that
    precedes the record which detected it.
    """

    seq: int
    step_id: int
    before: Version | None
    after: Version | None
    records: list[ChangeRecord]

    @property
    def is_out_of_band(self) -> bool:
        return self.step_id == OUT_OF_BAND_STEP


class ChangeEvent(NamedTuple):
    """A change record and the node that it changed."""

    record: ChangeRecord
    node: PathNode


class RenameEvent(NamedTuple):
    """An exchange record and the two nodes that it exchanged."""

    record: ExchangeRecord
    moved_node: PathNode  # moved from `record.source` to `record.target`
    counterpart_node: PathNode  # moved the other way; absent, unless the rename used RENAME_EXCHANGE


class _ParentChange(NamedTuple):
    record: ExchangeRecord
    previous_parent: PathNode


class PathHistory:
    """The records from `first_seq` on. With `last_seq`, the history ends there and not at the current workspace.

    `records`, in ascending order, replaces that range. The history is then valid only for the paths that they cover.
    It treats the root of each of `subtrees` as an empty directory.
    """

    def __init__(
        self,
        reader: VersionReader,
        first_seq: int = 0,
        last_seq: int | None = None,
        *,
        records: Sequence[JournalRecord] | None = None,
        subtrees: Iterable[Subtree] = (),
    ) -> None:
        self.reader = reader
        self.subtrees = {subtree.path: subtree for subtree in subtrees}
        self.root = PathNode()
        self.events: list[ChangeEvent | RenameEvent] = []  # newest first
        self.records_by_node: dict[PathNode, list[ChangeRecord]] = {}  # newest first, observations included
        self._is_bounded = bool(last_seq)
        self._initial_tree = PathTree(self.root)  # the positions before the oldest record loaded so far
        self._parent_changes: dict[PathNode, list[_ParentChange]] = {}  # newest first
        self._successors: dict[StatSignature, StatSignature] = {}
        self._predecessors: dict[StatSignature, StatSignature] = {}
        self._current_versions: dict[PathNode, Version | None] = {}
        self._transitions: dict[PathNode, list[Transition]] = {}
        if records is None:
            records = list(reader.transaction.records.iter_range(first_seq, last_seq or 0))
        for record in reversed(records):
            if isinstance(record, SignatureUpdate):
                self._successors[record.old] = record.new
                self._predecessors[record.new] = record.old
            elif isinstance(record, ChangeRecord):
                node = self._initial_tree.get_node(record.path)
                self.records_by_node.setdefault(node, []).append(record)
                self.events.append(ChangeEvent(record, node))
            else:
                self._load_exchange(record)

    @property
    def has_renames(self) -> bool:
        """Whether the history has an exchange record. The rename of a small file is two change records instead."""
        return bool(self._parent_changes)

    def get_actor(self, step_id: int) -> Actor:
        """Return the author of the step `step_id`, which may be `OUT_OF_BAND_STEP`."""
        if step_id == OUT_OF_BAND_STEP:
            return Actor(None, is_out_of_band=True)
        return Actor(self.reader.transaction.steps.find(step_id))

    def get_current_version(self, node: PathNode) -> Version | None:
        """Return the version of `node` in the workspace. It is read once, so that planning sees one state."""
        if node not in self._current_versions:
            self._current_versions[node] = self.reader.get_current_version(node.path)
        return self._current_versions[node]

    def get_transitions(self, node: PathNode) -> list[Transition]:
        """Return the transitions of `node`, oldest first. Each starts from the version that the previous one left."""
        if node not in self._transitions:
            self._transitions[node] = self._build_transitions(node) if node in self.records_by_node else []
        return self._transitions[node]

    def get_version_before(self, node: PathNode, seq: int) -> Version | None:
        """Return the version of `node` immediately before record `seq`."""
        for transition in self.get_transitions(node):
            if transition.seq >= seq:
                return transition.before
        return self.get_current_version(node)

    def get_node_before(self, path: bytes, seq: int) -> PathNode:
        """Return the node that was at `path` immediately before record `seq`."""
        tree = PathTree(self.root)
        for event in self.events:
            if isinstance(event, RenameEvent) and event.record.seq >= seq:
                tree.exchange_nodes(event.moved_node, event.counterpart_node)
        return tree.get_node(path)

    def find_recorded_transition(self, node: PathNode, seq: int) -> Transition | None:
        """Return the last transition of `node` before record `seq` that is not out-of-band."""
        for transition in reversed(self.get_transitions(node)):
            if transition.seq < seq and not transition.is_out_of_band:
                return transition
        return None

    def get_original_signature(self, signature: StatSignature) -> StatSignature:
        """Return `signature` as it was before the signature updates in this history."""
        for _ in self._predecessors:  # bounded, because a coarse clock can produce a cycle
            if signature not in self._predecessors:
                break
            signature = self._predecessors[signature]
        return signature

    def find_renames(self, node: PathNode, after_seq: int) -> Iterator[ExchangeRecord]:
        """Yield the exchanges after `after_seq` that moved `node`, or a directory while it contained `node`."""
        # Each item is a node and the open interval of sequence numbers in which it was `node` or one of its ancestors.
        pending = [(node, after_seq, MAX_SEQ)]
        while pending:
            ancestor, start_seq, end_seq = pending.pop()
            parent = ancestor.parent
            if parent is None:
                continue
            for record, previous_parent in self._parent_changes.get(ancestor, ()):
                if record.seq <= start_seq:
                    break
                if record.seq < end_seq:
                    yield record
                    pending.append((parent, record.seq, end_seq))
                    end_seq = record.seq
                parent = previous_parent
            pending.append((parent, start_seq, end_seq))

    def find_record_seqs(self, path_prefixes: Collection[bytes]) -> set[int]:
        """Return the records of every node that is or was at or below one of `path_prefixes`."""
        seqs: set[int] = set()
        for node, records in self.records_by_node.items():
            paths = {node.path, self._initial_tree.get_path(node), *self.list_recorded_paths(node)}
            if any(is_within(path, prefix) for path in paths for prefix in path_prefixes):
                seqs.update(record.seq for record in records)
        return seqs

    def list_recorded_paths(self, node: PathNode) -> list[bytes]:
        """Return the path that `node` had at each of its changes, newest first."""
        return [record.path for record in self.records_by_node.get(node, ()) if record.step_id != OBSERVATION_STEP]

    def list_children(self, tree: PathTree, node: PathNode) -> list[PathNode]:
        """Return the children of `node` in `tree`, by name: those that exist and those that were ever looked up."""
        names = set(node.children)
        if is_directory(self.get_current_version(node)) and node.path not in self.subtrees:
            names.update(self.reader.list_entry_names(node.path))
        return [tree.get_node_at(node, name) for name in sorted(names)]

    def walk_subtree(self, tree: PathTree, subtree_root: PathNode) -> Iterator[PathNode]:
        """Yield `subtree_root` and its descendants in `tree`, in pre-order."""
        pending = [subtree_root]
        while pending:
            node = pending.pop()
            yield node
            pending += reversed(self.list_children(tree, node))

    def _load_exchange(self, record: ExchangeRecord) -> None:
        tree = self._initial_tree
        moved_node = tree.get_node(record.target)
        counterpart_node = tree.get_node(record.source)
        tree.exchange_nodes(moved_node, counterpart_node)
        for node, signature in ((moved_node, record.source_signature), (counterpart_node, record.target_signature)):
            image = make_stat_only_image(signature)
            observation = ChangeRecord(record.seq, OBSERVATION_STEP, b"", image, image, has_post_image=True)
            self.records_by_node.setdefault(node, []).append(observation)
            self._parent_changes.setdefault(node, []).append(_ParentChange(record, tree.get_entry_key(node)[0]))
        self.events.append(RenameEvent(record, moved_node, counterpart_node))

    def _build_transitions(self, node: PathNode) -> list[Transition]:
        records = self.records_by_node[node]
        if self._is_bounded:
            self._current_versions[node] = build_version(records[0].post_image)
        transitions: list[Transition] = []  # newest first
        next_version = self.get_current_version(node)
        next_seq = MAX_SEQ
        base_resolver = BaseResolver(self.reader, records, next_version, search_workspace=not self._is_bounded)
        for record in records:
            # A record has no post-image if the daemon crashed and the path changed before recovery.
            if not (record.has_post_image and self._matches_post_image(record.post_image, next_version)):
                recorded_version = build_version(record.post_image if record.has_post_image else _UNKNOWN_POST_IMAGE)
                transitions.append(Transition(next_seq - 1, OUT_OF_BAND_STEP, recorded_version, next_version, []))
                next_version = recorded_version
                base_resolver.add_gap()
            next_seq = record.seq
            if record.step_id == OBSERVATION_STEP:
                continue
            previous_version = base_resolver.build_pre_image_version(record, next_version)
            if transitions and transitions[-1].step_id == record.step_id:
                transitions[-1].seq = record.seq
                transitions[-1].before = previous_version
                transitions[-1].records.insert(0, record)
            else:
                transitions.append(Transition(record.seq, record.step_id, previous_version, next_version, [record]))
            next_version = previous_version
        return transitions[::-1]

    def _matches_post_image(self, post_image: Image | None, version: Version | None) -> bool:
        if post_image is None or version is None:
            return post_image is None and version is None
        if post_image.content_kind is ContentKind.DIGEST_PAGES:  # the signature first, which saves reading a large file
            is_successor = is_signature_successor(post_image.signature, version.signature, self._successors)
            return is_successor or self.reader.are_versions_equal(build_version(post_image), version)
        if post_image.signature.is_directory or post_image.content_kind in (ContentKind.FULL, ContentKind.DIGEST):
            if self.reader.are_versions_equal(build_version(post_image), version):
                return True
            # With coarse timestamps a file can change and keep its signature, so the comparison above is decisive.
            if post_image.signature.is_directory or (version.content is not None and version.content.is_comparable):
                return False
        return is_signature_successor(post_image.signature, version.signature, self._successors)
