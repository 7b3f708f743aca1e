"""Return every member of a group to the version that it had at one instant, before the scope first changed the group.

The instant is a record's seq. A step saves a path once, so if a step changed a member before some seq and was still
open at that seq, the member's version there is unknown. The instant then moves back to before that change.
"""

import abc
import enum
import functools
from collections.abc import Iterator, Mapping
from typing import ClassVar, NamedTuple, override

from turnback.restore.history.groups import ConsistencyGroup
from turnback.restore.history.path_history import OBSERVATION_STEP, RenameEvent, Transition
from turnback.restore.history.path_tree import PathNode
from turnback.restore.history.reader import VersionReader
from turnback.restore.history.timeline import Ownership
from turnback.restore.history.unrecorded import get_change_time
from turnback.restore.history.versions import Version, is_directory
from turnback.restore.planning.group_reasons import GroupChanged, GroupChangedOutOfBand, GroupInTransaction
from turnback.restore.planning.group_rule import GroupRule
from turnback.restore.planning.targets import RestoreTargets
from turnback.restore.reasons import (
    AmbiguousOwner,
    ChangedAfterwards,
    Reason,
    RenameNotReversed,
    RepositorySettingChanged,
)
from turnback.store.linux.paths import join_path
from turnback.store.records import ChangeRecord, ExchangeRecord, StepRecord

_NANOSECONDS_PER_SECOND = 1e9


class MemberKind(enum.Enum):
    """The role of a path in its group."""

    STATE = enum.auto()
    CACHE = enum.auto()  # the tool rebuilds it, so a change to it is never a conflict
    SETTING = enum.auto()  # treated as an ordinary file


class SnapshotRule(GroupRule):
    """A format whose state cannot be divided between actors. A `path` argument starts with the name of its root."""

    # Every change to the state modifies a root or an entry of one of these directories, which are relative to a root.
    state_directories: ClassVar[tuple[bytes, ...]] = ()

    @abc.abstractmethod
    def classify_member(self, path: bytes) -> MemberKind:
        """Return the role of the member at `path`."""

    def are_states_equal(self, reader: VersionReader, path: bytes, left: Version | None, right: Version | None) -> bool:
        """Return whether two versions of the `STATE` member at `path` mean the same to the tool."""
        return reader.are_versions_equal(left, right)

    def is_in_transaction(self, reader: VersionReader, versions: Mapping[bytes, Version | None]) -> bool:
        """Return whether the tool needs a manual recovery if its recorded members have `versions`, by path."""
        return False

    @override
    def has_significant_changes(self, targets: RestoreTargets, group: ConsistencyGroup) -> bool:
        return GroupSnapshot(self, targets, group).first_own_seq is not None

    @override
    def resolve_group(self, targets: RestoreTargets, group: ConsistencyGroup) -> None:
        snapshot = GroupSnapshot(self, targets, group)
        snapshot.resolve_targets(snapshot.first_own_seq)

    @override
    def is_independent(self, targets: RestoreTargets, group: ConsistencyGroup, node: PathNode) -> bool:
        return self.classify_member(_get_member_path(targets, group, node)) is MemberKind.SETTING


def _get_member_path(targets: RestoreTargets, group: ConsistencyGroup, node: PathNode) -> bytes:
    """Return the path of `node` relative to the directory that contains its root."""
    names = []
    for ancestor in targets.tree.walk_to_root(node):
        names.append(targets.groups.get_name(ancestor))
        if ancestor in group.roots:
            break
    return b"/".join(reversed(names))


class _OwnChange(NamedTuple):
    seq: int
    step_id: int


class GroupSnapshot:
    """Applies `rule` to `group`."""

    def __init__(self, rule: SnapshotRule, targets: RestoreTargets, group: ConsistencyGroup) -> None:
        self._rule = rule
        self._targets = targets
        self._history = targets.history
        self._group = group
        self._paths = {node: _get_member_path(targets, group, node) for node in group.nodes}
        self._kinds = {node: rule.classify_member(path) for node, path in self._paths.items()}
        self._state_nodes = [node for node, kind in self._kinds.items() if kind is MemberKind.STATE]
        self._find_step = functools.cache(targets.history.reader.transaction.steps.find)

    @functools.cached_property
    def first_own_seq(self) -> int | None:
        """The scope's first record that changed the state, ignoring changes that the scope itself has taken back."""
        changes = sorted(
            _OwnChange(transition.seq, transition.step_id)
            for node, transition in self._iter_state_transitions()
            if not self._targets.scope.is_foreign(transition) and self._is_significant(node, transition)
        )
        if not changes:
            return min((rename.record.seq for rename in self._list_renames(is_foreign=False)), default=None)
        first_seq = changes[0].seq
        for step in filter(None, map(self._find_step, dict.fromkeys(change.step_id for change in reversed(changes)))):
            may_cancel = step.restore is not None or step.id == changes[-1].step_id
            if may_cancel and step.end_seq and self._has_same_state(first_seq, step.end_seq):
                return next((change.seq for change in changes if change.seq > step.end_seq), None)
        return first_seq

    def resolve_targets(self, first_own_seq: int | None) -> None:
        """Target the state before `first_own_seq`, or report the group. None leaves the state as it is."""
        targets = self._targets
        start_versions = {}
        if first_own_seq is not None:
            start_seq = self._find_start_seq(first_own_seq)
            start_versions = {node: self._get_start_version(node, start_seq) for node in self._paths}
            conflict = (
                self._find_conflict(start_seq)
                or self._find_surviving_setting(start_versions)
                or self._find_open_transaction(first_own_seq, start_versions)
            )
            if conflict:
                targets.add_group_conflict(self._group, conflict)
                return
        for node, kind in self._kinds.items():
            if kind is not MemberKind.SETTING:
                targets.discard_target(node)
                targets.conflicts.pop(node, None)
                if start_versions:
                    targets.versions[node] = start_versions[node]

    def _iter_state_transitions(self) -> Iterator[tuple[PathNode, Transition]]:
        for node in self._state_nodes:
            for transition in self._history.get_transitions(node):
                yield node, transition

    def _are_states_equal(self, node: PathNode, left: Version | None, right: Version | None) -> bool:
        return self._rule.are_states_equal(self._history.reader, self._paths[node], left, right)

    def _is_significant(self, node: PathNode, transition: Transition) -> bool:
        return not self._are_states_equal(node, transition.before, transition.after)

    def _has_same_state(self, left_seq: int, right_seq: int) -> bool:
        get_version = self._history.get_version_before
        return all(
            self._are_states_equal(node, get_version(node, left_seq), get_version(node, right_seq))
            for node in self._state_nodes
        )

    def _list_renames(self, *, is_foreign: bool) -> list[RenameEvent]:
        """Return the scope's or the other actors' exchanges of a `STATE` member itself, newest first."""
        state_nodes = set(self._state_nodes)
        return [
            event
            for event in (self._history.events if self._history.has_renames else ())
            if isinstance(event, RenameEvent)
            and not state_nodes.isdisjoint((event.moved_node, event.counterpart_node))
            and is_foreign
            == (self._targets.scope.get_ownership(event.record.step_id, event.record.seq) is Ownership.FOREIGN)
        ]

    def _find_start_seq(self, first_own_seq: int) -> int:
        """Return the latest seq, at most `first_own_seq`, before which the version of every member is known."""
        start_seq = first_own_seq
        transitions = sorted(self._iter_state_transitions(), key=lambda item: item[1].seq, reverse=True)
        # The pre-image in the record at `start_seq` is exact, whichever step changed that node before.
        start_node = next((node for node, transition in transitions if transition.seq == start_seq), None)
        for node, transition in transitions:
            is_earlier = transition.seq < start_seq and not transition.is_out_of_band and node is not start_node
            if (
                is_earlier
                and self._may_continue_after(transition, start_seq)
                and self._is_significant(node, transition)
            ):
                start_seq = transition.seq
                start_node = node
        return start_seq

    def _may_continue_after(self, transition: Transition, seq: int) -> bool:
        """Return whether `transition`, which began before record `seq`, may include a change made after it."""
        step = self._find_step(transition.step_id)
        if step is not None and 0 < step.end_seq < seq:
            return False
        return transition.after is None or self._is_newer_than_step(transition.after, self._find_step_of_record(seq))

    def _find_step_of_record(self, seq: int) -> StepRecord | None:
        record = self._history.reader.transaction.records.find(seq)
        return self._find_step(record.step_id) if isinstance(record, ChangeRecord | ExchangeRecord) else None

    def _is_newer_than_step(self, version: Version, step: StepRecord | None) -> bool:
        change_time = get_change_time(self._history, version)
        if version.link_count > 1:  # an unrecorded link, as from a local `hg clone`, advances only the ctime
            change_time = min(change_time, version.signature.mtime_ns / _NANOSECONDS_PER_SECOND)
        return step is None or change_time > step.time

    def _get_start_version(self, node: PathNode, start_seq: int) -> Version | None:
        """Return the version before `start_seq` of the file that then had the target position of `node`."""
        is_cache = self._kinds[node] is MemberKind.CACHE
        if is_cache:  # the scope may have changed it before the state
            start_seq = min(start_seq, self._targets.first_seqs.get(node, start_seq))
        source = node
        for record, moved_node, counterpart_node in self._remaining_renames:
            if record.seq >= start_seq and source in (moved_node, counterpart_node):
                source = counterpart_node if source is moved_node else moved_node
        version = self._history.get_version_before(source, start_seq)
        return None if is_cache and version is not None and version.missing_reason else version

    @functools.cached_property
    def _remaining_renames(self) -> list[RenameEvent]:
        """Other actors' exchanges of members that stay in effect, newest first."""
        return [event for event in self._list_renames(is_foreign=True) if event not in self._targets.reversed_renames]

    def _find_conflict(self, start_seq: int) -> Reason | None:
        targets = self._targets
        for node in self._state_nodes:
            if node in targets.displaced_nodes and node in targets.conflicts:
                return targets.conflicts[node]
        for rename in self._list_renames(is_foreign=False):
            if rename not in targets.reversed_renames:
                return targets.conflicts.get(rename.moved_node) or RenameNotReversed()
        if unrecorded_node := self._find_unrecorded_change(start_seq):
            return GroupChangedOutOfBand(unrecorded_node.path)
        changes = [
            (transition.seq, transition.step_id, targets.scope.is_ambiguous(transition))
            for node in self._state_nodes
            for transition in targets.scope.compute_net_transitions(self._history, node, start_seq)
            if not targets.scope.is_own(transition) and self._is_significant(node, transition)
        ]
        changes += [
            (record.seq, record.step_id, False) for record, *_ in self._remaining_renames if record.seq > start_seq
        ]
        foreign_changes = [(seq, step_id) for seq, step_id, is_ambiguous in changes if not is_ambiguous]
        if foreign_changes and not (self._rule.allows_force and targets.options.force):
            actor = self._history.get_actor(max(foreign_changes)[1])
            return ChangedAfterwards(actor) if self._rule.allows_force else GroupChanged(actor)
        return AmbiguousOwner() if changes and not targets.options.force else None

    def _find_unrecorded_change(self, start_seq: int) -> PathNode | None:
        """Return a member that changed out-of-band after `start_seq`, and whose version before that has no record."""
        history = self._history
        step = self._find_step_of_record(start_seq)
        for node in dict.fromkeys([*self._state_nodes, *self._list_indicator_nodes()]):
            records = history.records_by_node.get(node, ())
            if any(record.seq <= start_seq or record.step_id == OBSERVATION_STEP for record in records):
                continue
            version = history.get_version_before(node, start_seq)
            if version is not None and not is_directory(version) and self._is_newer_than_step(version, step):
                return node
        return None

    def _list_indicator_nodes(self) -> list[PathNode]:
        """Return the `STATE` members, recorded or not, among the roots and in `state_directories`."""
        targets = self._targets
        nodes = list(self._group.roots)
        for root in self._group.roots:
            for directory in self._rule.state_directories:
                path = join_path(targets.tree.get_path(root), directory).rstrip(b"/")
                nodes += self._history.list_children(targets.tree, targets.tree.get_node(path))
        classify_member = self._rule.classify_member
        return [
            node for node in nodes if classify_member(_get_member_path(targets, self._group, node)) is MemberKind.STATE
        ]

    def _find_surviving_setting(self, start_versions: dict[PathNode, Version | None]) -> Reason | None:
        """A repository that would be deleted stays whole if another actor's settings would remain of it."""
        root = self._group.primary_root
        if root not in start_versions or start_versions[root] is not None:
            return None
        for node, kind in self._kinds.items():
            if kind is MemberKind.SETTING and self._targets.get_target_version(node) is not None:
                return RepositorySettingChanged(node.path)
        return None

    def _find_open_transaction(
        self, first_own_seq: int, start_versions: dict[PathNode, Version | None]
    ) -> Reason | None:
        """A step can end in the middle of a command, if another command starts."""
        step = self._find_step_of_record(first_own_seq)
        if step is not None and step.restore is not None:  # reversing a restore returns whatever that replaced
            return None
        reader = self._history.reader
        target_versions = {self._paths[node]: version for node, version in start_versions.items()}
        current_versions = {path: self._history.get_current_version(node) for node, path in self._paths.items()}
        is_opened = self._rule.is_in_transaction(reader, target_versions)
        return (
            GroupInTransaction() if is_opened and not self._rule.is_in_transaction(reader, current_versions) else None
        )
