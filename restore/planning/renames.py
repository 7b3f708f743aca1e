"""Decide which renames to reverse.

The rename of a directory or a large file is an exchange record, which is reversed in `RestoreTargets.tree`. Whether
that is safe depends on the other passes' results, so the planner iterates: `RenameDecisions` carries the findings of
one iteration into the next. The rename of a small file is recorded as two changes, a deletion and a creation.
"""

import dataclasses

from turnback.restore.git.paths import find_git_directory
from turnback.restore.history.path_history import OUT_OF_BAND_STEP, ChangeEvent, RenameEvent
from turnback.restore.history.path_tree import PathNode
from turnback.restore.history.timeline import Ownership
from turnback.restore.history.unrecorded import find_unrecorded_change
from turnback.restore.history.versions import Version
from turnback.restore.planning.targets import RestoreTargets
from turnback.restore.reasons import (
    AmbiguousOwner,
    ChangedAfterwards,
    DirectoryNotEmpty,
    ParentDirectoryChanged,
    Reason,
    RenameBlocked,
    RenameNotReversed,
    RenameSourceConflict,
)
from turnback.store.records import ExchangeRecord

# Names an entry that is moved to free the destination of a rename. Existing journals contain it: do not change it.
TEMPORARY_NAME_PREFIX = b".turnback-aside-"


@dataclasses.dataclass
class RenameDecisions:
    """Exceptions to "reverse exactly the scope's renames", by the seq of the exchange record. Both only grow."""

    # Renames in the scope that stay in effect, with their conflict; None if it is reported on another node.
    rejected: dict[int, Reason | None] = dataclasses.field(default_factory=dict)
    forced: set[int] = dataclasses.field(default_factory=set)  # foreign renames that --force reverses


def reverse_renames(targets: RestoreTargets, decisions: RenameDecisions) -> None:
    """Reverse renames in `targets.tree`, newest first, and fill in `reversed_renames` and `displaced_nodes`."""
    for event in targets.history.events:
        seq = event.record.seq
        ownership = Ownership.OWN if seq in decisions.forced else targets.scope.get_ownership(event.record.step_id, seq)
        if ownership is Ownership.FOREIGN:
            continue
        if isinstance(event, ChangeEvent):
            targets.displaced_nodes.pop(event.node, None)  # the oldest change decides
            if targets.tree.get_path(event.node) != event.record.path:
                targets.displaced_nodes[event.node] = seq
        elif ownership is Ownership.AMBIGUOUS and not targets.options.force:
            targets.add_conflict(event.moved_node, AmbiguousOwner())
        elif seq not in decisions.rejected:
            _reverse_rename(targets, event)
        elif reason := decisions.rejected[seq]:
            targets.add_conflict(event.moved_node, reason)


def find_displacing_renames(targets: RestoreTargets) -> set[int]:
    """Return the seqs of the foreign renames that moved one of `targets.displaced_nodes`."""
    return {
        record.seq
        for node, change_seq in targets.displaced_nodes.items()
        for record in _list_foreign_renames(targets, node, change_seq)
    }


def report_displaced_nodes(targets: RestoreTargets) -> None:
    """Pass: report a conflict for each node that would be restored at a path other than its original one."""
    history = targets.history
    for node, change_seq in targets.displaced_nodes.items():
        is_only_renamed = node not in targets.first_seqs and history.get_current_version(node) is not None
        if is_only_renamed or not targets.is_current_version(node, targets.get_target_version(node)):
            if targets.options.force:  # only a rejected rename displaces a node, and its conflict names the cause
                targets.add_conflict(node, targets.conflicts.get(node) or RenameNotReversed(is_forced=True))
                continue
            reason = targets.conflicts.get(node)
            if not isinstance(reason, RenameBlocked):  # which is the cause of the other nodes' conflicts
                renames = _list_foreign_renames(targets, node, change_seq)
                reason = ChangedAfterwards(history.get_actor(renames[0].step_id)) if renames else RenameNotReversed()
            targets.add_conflict(node, reason)


def preserve_renamed_files(targets: RestoreTargets) -> bool:
    """Pass: if a small file cannot return to its old name, keep it under its new name. Return whether there is one."""
    history = targets.history
    reasons = targets.failures | targets.conflicts
    unrestored_sources = {
        _get_file_identity(transition.before): node
        for node in reasons
        for transition in history.get_transitions(node)
        if transition.before is not None and transition.before.content is not None and targets.scope.is_own(transition)
    }
    has_preserved_file = False
    for node, version in list(targets.versions.items()) if unrestored_sources else ():
        current_version = history.get_current_version(node)
        if current_version is None or current_version.link_count != 1:
            continue
        source = unrestored_sources.get(_get_file_identity(current_version))
        # A resolved group is restored as a whole.
        if source is not None and not targets.is_current_version(node, version) and not targets.groups.find_group(node):
            targets.add_conflict(node, RenameSourceConflict(source.path, reasons[source]))
            has_preserved_file = True
    return has_preserved_file


def find_renames_to_reject(targets: RestoreTargets) -> dict[int, Reason | None]:
    """Return the reversed renames that the finished `targets` show to be unsafe, as in `RenameDecisions.rejected`."""
    seqs_by_node: dict[PathNode, list[int]] = {}
    for rename in targets.reversed_renames:
        for node in (rename.moved_node, rename.counterpart_node):
            seqs_by_node.setdefault(node, []).append(rename.record.seq)
    if not seqs_by_node:
        return {}
    tree = targets.tree
    rejected: dict[int, Reason | None] = {}
    for node in dict.fromkeys([*targets.history.records_by_node, *targets.conflicts]):
        seqs = [seq for ancestor in tree.walk_to_root(node) for seq in seqs_by_node.get(ancestor, ())]
        if not seqs or tree.get_path(node) == node.path or targets.get_target_version(node) is None:
            continue
        rejection = _check_destination(targets, node, seqs_by_node[node]) if node in seqs_by_node else None
        rejected.update(rejection or _check_foreign_changes(targets, node, seqs))
    return rejected or _check_unrecorded_entries(targets, seqs_by_node)


def _reverse_rename(targets: RestoreTargets, rename: RenameEvent) -> None:
    record, moved_node, counterpart_node = rename
    tree = targets.tree
    if tree.get_path(moved_node) == record.target and tree.get_path(counterpart_node) == record.source:
        tree.exchange_nodes(moved_node, counterpart_node)
        targets.reversed_renames.append(rename)
    else:  # a later rename that stays in effect has moved one of them
        targets.displaced_nodes[moved_node] = record.seq
        targets.displaced_nodes[counterpart_node] = record.seq


def _list_foreign_renames(targets: RestoreTargets, node: PathNode, after_seq: int) -> list[ExchangeRecord]:
    return [
        record
        for record in targets.history.find_renames(node, after_seq)
        if targets.scope.get_ownership(record.step_id, record.seq) is Ownership.FOREIGN
    ]


def _get_file_identity(version: Version) -> tuple[int, int]:
    """A rename preserves both fields. The inode number alone may have been reused."""
    return version.signature.inode, version.signature.mtime_ns


def _check_destination(targets: RestoreTargets, node: PathNode, seqs: list[int]) -> dict[int, Reason | None]:
    """Reject one of `seqs`, the reversed renames of `node` itself, if `node` cannot take its target position."""
    if node in targets.skipped_nodes and (targets.groups.find_group(node) or find_git_directory(node.path)):
        return {max(seqs): None}
    _, target_name = targets.tree.get_entry_key(node)
    if target_name.startswith(TEMPORARY_NAME_PREFIX):
        return {
            min(seqs): RenameNotReversed(is_forced=targets.options.force)
        }  # that would be an intermediate state of an earlier restore
    conflict = targets.conflicts.get(node)
    if isinstance(conflict, ParentDirectoryChanged | DirectoryNotEmpty):
        return {max(seqs): conflict}
    return {}


def _check_unrecorded_entries(
    targets: RestoreTargets, seqs_by_node: dict[PathNode, list[int]]
) -> dict[int, Reason | None]:
    """Reject a reversed rename of each directory in which an entry was added or written out-of-band afterwards."""
    if targets.options.force:
        return {}
    history = targets.history
    steps = {
        rename.record.seq: history.reader.transaction.steps.find(rename.record.step_id)
        for rename in targets.reversed_renames
    }
    step_times = {seq: step.time for seq, step in steps.items() if step is not None}
    rejected: dict[int, Reason | None] = {}
    for node, seqs in seqs_by_node.items():
        times = {seq: step_times[seq] for seq in seqs if seq in step_times}
        if not times or targets.tree.get_path(node) == node.path or find_git_directory(node.path):
            continue
        if targets.get_target_version(node) is None:
            continue  # `preserve_nonempty_directories` has found nothing in it
        if change := find_unrecorded_change(history, node, min(times.values()), seqs_by_node):
            path, change_time = change
            rename_seq = max((seq for seq, step_time in times.items() if step_time < change_time), default=min(times))
            rejected[rename_seq] = RenameBlocked(path, history.get_actor(OUT_OF_BAND_STEP))
    return rejected


def _check_foreign_changes(targets: RestoreTargets, node: PathNode, seqs: list[int]) -> dict[int, Reason | None]:
    """Reject one of `seqs`, the reversed renames that move `node`, if another actor changed `node` after it."""
    if targets.options.force or node in targets.versions or find_git_directory(node.path):
        return {}
    net_transitions = targets.scope.compute_net_transitions(targets.history, node, min(seqs))
    last_foreign = next(filter(targets.scope.is_foreign, reversed(net_transitions)), None)
    if last_foreign is None:
        return {}
    rename_seq = max(seq for seq in seqs if seq < last_foreign.seq or last_foreign.is_out_of_band)
    return {rename_seq: RenameBlocked(node.path, targets.history.get_actor(last_foreign.step_id))}
