"""The changes to each ref and each staged path of one git directory, by actor."""

import bisect
import collections
import functools
import itertools
from collections.abc import Hashable, Iterable, Iterator, Mapping
from typing import NamedTuple

from turnback.restore.git import reftable
from turnback.restore.git.index import IndexEntry
from turnback.restore.git.paths import OPERATION_REFS, TRANSIENT_REFS, GitPathKind
from turnback.restore.git.refs import UNKNOWN_VALUE, is_object_id, parse_reflog
from turnback.restore.git.snapshot import OPERATION_KEYS, STASH_LOG_KEY, GitSnapshot
from turnback.restore.history.path_history import MAX_SEQ, OUT_OF_BAND_STEP, RenameEvent, Transition
from turnback.restore.history.path_tree import PathNode, PathTree
from turnback.restore.history.timeline import Ownership
from turnback.restore.history.versions import Version, is_regular_file
from turnback.restore.planning.git.directory import GitDirectory

_STATE_KINDS = (GitPathKind.REFS, GitPathKind.REFTABLE, GitPathKind.INDEX, GitPathKind.OPERATION)

type Position = tuple[int, bool]  # a seq, and whether this is the out-of-band change that follows that record

_LAST_POSITION = (MAX_SEQ, False)  # that of the changes without records
_END_POSITION = (MAX_SEQ, True)


class Run(NamedTuple):
    """Consecutive changes from `position` on, all in the scope or all outside it. `step_id` made the last one."""

    position: Position
    is_own: bool
    step_id: int


class Change[Value](NamedTuple):
    """The net effect of `run` on one key. None means absent."""

    run: Run
    before: Value | None
    after: Value | None


class Chains[Value: Hashable]:
    """The changes to each key, oldest first."""

    def __init__(self) -> None:
        self.changes: dict[bytes, collections.deque[Change[Value]]] = collections.defaultdict(collections.deque)

    def prepend_run(self, run: Run, before: Mapping[bytes, Value], after: Mapping[bytes, Value]) -> None:
        """Add the differences between `before` and `after`, which precede all that were added."""
        for key in {key for key, _ in before.items() ^ after.items()}:
            self.changes[key].appendleft(Change(run, before.get(key), after.get(key)))

    def get_net_changes(self, key: bytes, start: Position, end: Position = _END_POSITION) -> list[Change[Value]]:
        """Return the changes to `key` from `start` until `end`, without those that cancel each other."""
        net_changes: list[Change[Value]] = []
        for change in self.changes.get(key, ()):
            if start <= change.run.position < end:
                net_changes.append(change)
                earlier_values = [earlier.before for earlier in net_changes]
                if change.after in earlier_values:
                    del net_changes[earlier_values.index(change.after) :]
        return net_changes

    def find_own_start(self, keys: Iterable[bytes]) -> Position | None:
        """Return the position of the scope's first net change to one of `keys`, if there is one."""
        return min((self.own_changes[key][0].run.position for key in keys if key in self.own_changes), default=None)

    def has_own_change_before(self, position: Position) -> bool:
        """Return whether the scope changed any key before `position`."""
        runs = (change.run for changes in self.changes.values() for change in changes)
        return any(run.is_own and run.position < position for run in runs)

    def find_foreign_change(
        self, keys: Iterable[bytes], start: Position, end: Position = _END_POSITION
    ) -> Change[Value] | None:
        """Return a net change by another actor to one of `keys` from `start` until `end`, if there is one."""
        changes = (change for key in keys for change in reversed(self.get_net_changes(key, start, end)))
        return next((change for change in changes if not change.run.is_own), None)

    @functools.cached_property
    def own_changes(self) -> dict[bytes, list[Change[Value]]]:
        """For each key on which the scope has a net effect, the net changes from the scope's first one on."""
        own_changes = {}
        for key, changes in sorted(self.changes.items()):
            if first_change := next((change for change in changes if change.run.is_own), None):
                net_changes = self.get_net_changes(key, first_change.run.position)
                if net_changes := list(itertools.dropwhile(lambda change: not change.run.is_own, net_changes)):
                    own_changes[key] = net_changes
        return own_changes


def find_foreign_run[Value](changes: list[Change[Value]]) -> Run | None:
    """Return the last run among `changes` that is not the scope's, if any."""
    return next((change.run for change in reversed(changes) if not change.run.is_own), None)


class _PackedOverride(NamedTuple):
    """After `start` and until `end`, `packed-refs` had `value` for `name`, whatever its version says."""

    start: Position
    end: Position
    name: bytes
    value: bytes | None


class GitTimeline:
    """`state` and `staged` cover `directory` from `start_seq`, the scope's first record in its repository."""

    def __init__(self, directory: GitDirectory, start_seq: int) -> None:
        self.directory = directory
        self.start: Position = (start_seq, False)
        self.state: Chains[bytes] = Chains()
        self.staged: Chains[tuple[IndexEntry, ...]] = Chains()
        self._targets = directory.targets
        self._history = directory.targets.history
        self._renames = [event for event in self._history.events if isinstance(event, RenameEvent)]
        start_step = self._history.reader.transaction.steps.find(min(self._targets.scope.steps))
        self._start_time_ns = MAX_SEQ if start_step is None else int(start_step.time * 1e9)
        self._packed_overrides = [*self._list_delayed_packings(), *self._list_unrecorded_packings()]
        later = directory.current
        for run in reversed(self._list_runs()):
            earlier = self.read_snapshot(run.position)
            self.state.prepend_run(run, earlier.state, later.state)
            if earlier.get_version(b"index") is not later.get_version(b"index"):
                self.staged.prepend_run(run, earlier.staged_entries, later.staged_entries)
            elif "staged_entries" in vars(later):
                earlier.staged_entries = later.staged_entries
            later = earlier

    @property
    def has_own_changes(self) -> bool:
        """Whether the scope has a net effect on the index, or on a ref that is not transient."""
        return bool(self.staged.own_changes or self.state.own_changes.keys() - TRANSIENT_REFS)

    def find_foreign_run(self, start: Position, end: Position = _END_POSITION) -> Run | None:
        """Return a run of another actor that has a net effect from `start` until `end`, except on a transient ref."""
        state_change = self.state.find_foreign_change(self.state.changes.keys() - TRANSIENT_REFS, start, end)
        change = state_change or self.staged.find_foreign_change(self.staged.changes, start, end)
        return None if change is None else change.run

    def read_snapshot(self, position: Position) -> GitSnapshot:
        """Return the directory immediately before `position`."""
        tree = PathTree(self._history.root)
        for rename in itertools.takewhile(lambda rename: (rename.record.seq, False) >= position, self._renames):
            tree.exchange_nodes(rename.moved_node, rename.counterpart_node)
        overrides = {item.name: item.value for item in self._packed_overrides if item.start < position <= item.end}
        get_version = functools.partial(self._get_version_before, position)
        return GitSnapshot(
            self.directory.parser, tree, self.directory.root, get_version, overrides, self._reconstruct_table
        )

    def is_unrecorded_write(self, node: PathNode) -> bool:
        """Return whether `node` has no records, but was written after the scope began."""
        version = None if node in self._history.records_by_node else self._history.get_current_version(node)
        return is_regular_file(version) and version is not None and version.signature.ctime_ns > self._start_time_ns

    def has_foreign_transitions(self, kind: GitPathKind) -> bool:
        """Return whether another actor has written a recorded file of `kind` since the start."""
        nodes = (node for node, node_kind in self.directory.kinds_by_node.items() if node_kind is kind)
        return any(not run.is_own for node in nodes for run in self._list_node_runs(node))

    def _get_version_before(self, position: Position, node: PathNode) -> Version | None:
        transitions = self._history.get_transitions(node)
        index = bisect.bisect_left(transitions, position, key=_get_position)
        if index < len(transitions):
            return transitions[index].before
        return None if node in self._unrecorded_nodes else self._history.get_current_version(node)

    @functools.cached_property
    def _unrecorded_nodes(self) -> set[PathNode]:
        """The refs and operation files that were written out-of-band. They count as created after the last record."""
        current = self.directory.current
        paths = [] if current.uses_reftable else [path for path, _ in current.walk_entries(b"refs")]
        paths += [*OPERATION_KEYS, *OPERATION_REFS]
        return set(filter(self.is_unrecorded_write, map(current.get_node, paths)))

    def _reconstruct_table(self, name: bytes) -> reftable.Table:
        directory = self.directory
        tables = [
            directory.parser.read_table(version)
            for path in directory.list_paths(GitPathKind.REFTABLE)
            if path.endswith(b".ref")
            for version in self._targets.groups.iter_versions(directory.get_node(path))
            if version.missing_reason is None
        ]
        return reftable.reconstruct_table(name, directory.current.table_stack, tables)

    def _list_runs(self) -> list[Run]:
        directory = self.directory
        renames = [rename for rename in self._renames if not directory.paths_by_node.keys().isdisjoint(rename[1:])]
        renames = [rename for rename in renames if directory.kinds_by_node.get(rename[1]) is not GitPathKind.OBJECTS]
        # After a rename, a node that held a ref or the index can be anywhere.
        kinds = set(GitPathKind) - {GitPathKind.OBJECTS} if renames else _STATE_KINDS
        nodes = {node for node, kind in directory.kinds_by_node.items() if kind in kinds}
        nodes.update(map(directory.get_node, (b"config", STASH_LOG_KEY)))
        runs = [run for node in nodes for run in self._list_node_runs(node)]
        runs += [self._build_run((rename.record.seq, False), rename.record.step_id) for rename in renames]
        runs = sorted(run for run in runs if run.position >= self.start)
        runs.append(Run(_LAST_POSITION, is_own=False, step_id=OUT_OF_BAND_STEP))
        # The last run stays separate, so that recorded changes are not attributed to it.
        groups = [list(group) for _, group in itertools.groupby(runs[:-1], lambda run: run.is_own)]
        return [*(group[0]._replace(step_id=group[-1].step_id) for group in groups), runs[-1]]

    def _list_node_runs(self, node: PathNode) -> list[Run]:
        transitions = (item for item in self._history.get_transitions(node) if _get_position(item) >= self.start)
        return [self._build_run(_get_position(transition), transition.step_id) for transition in transitions]

    def _build_run(self, position: Position, step_id: int) -> Run:
        ownership = self._targets.scope.get_ownership(step_id, position[0])
        is_own = ownership is Ownership.OWN or (ownership is Ownership.AMBIGUOUS and self._targets.options.force)
        return Run(position, is_own, step_id)

    def _iter_loose_transitions(self) -> Iterator[tuple[bytes, list[Transition]]]:
        for node, path in self.directory.paths_by_node.items():
            if path.startswith(b"refs/") and self.directory.kinds_by_node[node] is GitPathKind.REFS:
                yield path, self._history.get_transitions(node)

    def _list_delayed_packings(self) -> Iterator[_PackedOverride]:
        """A step's writes to `packed-refs` count from the first, but a ref is packed only when its file is deleted."""
        packings = collections.defaultdict(list)
        for transition in self._history.get_transitions(self.directory.get_node(b"packed-refs")):
            if not transition.is_out_of_band and not (transition.before and transition.before.missing_reason):
                packings[transition.step_id].append(transition)
        for name, transitions in self._iter_loose_transitions() if packings else ():
            for deletion in transitions:
                earlier_packings = [item for item in packings.get(deletion.step_id, ()) if item.seq < deletion.seq]
                if earlier_packings and is_regular_file(deletion.before) and deletion.after is None:
                    packing = earlier_packings[-1]
                    value = self.directory.parser.read_packed_refs(packing.before).get(name)
                    yield _PackedOverride(_get_position(packing), _get_position(deletion), name, value)

    def _list_unrecorded_packings(self) -> Iterator[_PackedOverride]:
        """If `packed-refs` was written only out-of-band, its entry for a recorded loose ref may be a later value."""
        current = self.directory.current
        if not self.is_unrecorded_write(current.get_node(b"packed-refs")):
            return
        packed_refs = self.directory.parser.read_packed_refs(current.get_version(b"packed-refs"))
        for name, transitions in self._iter_loose_transitions():
            if not transitions:
                continue
            is_never_packed = transitions[0].before is None and not any(item.is_out_of_band for item in transitions)
            if not (is_never_packed and packed_refs.get(name) != current.state.get(name)):
                value = None if transitions[0].before else self._find_first_logged_value(name)
                end = next((_get_position(item) for item in transitions if item.is_out_of_band), _LAST_POSITION)
                yield _PackedOverride((0, False), end, name, value)

    def _find_first_logged_value(self, name: bytes) -> bytes | None:
        """Return the old id of the first reflog entry of `name` that was recorded."""
        transitions = self._history.get_transitions(self.directory.get_node(b"logs/" + name))
        if not transitions or any(
            item and item.missing_reason for item in (transitions[0].before, transitions[0].after)
        ):
            return UNKNOWN_VALUE
        read_bytes = self._history.reader.read_bytes
        entries = parse_reflog(read_bytes(transitions[0].after).removeprefix(read_bytes(transitions[0].before)))
        if not entries:
            return UNKNOWN_VALUE
        return entries[0][0] if is_object_id(entries[0][0]) else None


def _get_position(transition: Transition) -> Position:
    return transition.seq, transition.is_out_of_band
