"""Passes that restore each consistency group to one moment, or not at all.

To support a format, subclass `GroupRule` and list it in `_RULES`.
"""

import itertools

from turnback.restore.history.groups import ConsistencyGroup, GroupIndex
from turnback.restore.history.path_history import PathHistory
from turnback.restore.history.path_tree import PathTree
from turnback.restore.planning.group_rule import GroupRule, get_rule, report_member_problem
from turnback.restore.planning.repositories import GitRule
from turnback.restore.planning.rules.jujutsu import JujutsuRule
from turnback.restore.planning.rules.mercurial import MercurialRule
from turnback.restore.planning.rules.snapshot import SnapshotRule
from turnback.restore.planning.rules.sqlite import SqliteRule
from turnback.restore.planning.rules.subversion import SubversionRule
from turnback.restore.planning.targets import RestoreTargets
from turnback.restore.reasons import (
    DirectoryNotEmpty,
    ParentDirectoryChanged,
    Reason,
    RepositoryPartlySelected,
    RepositorySkipped,
)

_RULES: tuple[GroupRule, ...] = (JujutsuRule(), GitRule(), MercurialRule(), SubversionRule(), SqliteRule())


def build_group_index(history: PathHistory, tree: PathTree) -> GroupIndex:
    """Return the index of every supported format's groups in `tree`."""
    return GroupIndex(history, tree, _RULES)


def resolve_groups(targets: RestoreTargets) -> None:
    """Pass: replace the per-node outcomes in each group that the scope changed with one outcome for the group."""
    targets.groups = build_group_index(targets.history, targets.tree)
    for group in targets.groups.recorded_groups:
        if any(node in targets.first_seqs for node in group.nodes):
            _resolve_group(targets, group)


def _resolve_group(targets: RestoreTargets, group: ConsistencyGroup) -> None:
    options = targets.options
    rule = get_rule(group)
    path = targets.tree.get_path(group.primary_root)
    is_excluded = options.keep_git and rule.is_repository
    if not is_excluded and options.is_path_selected(path):
        rule.resolve_group(targets, group)
        return
    targets.skip_group(group)
    if is_excluded and rule.has_significant_changes(targets, group):
        targets.notes.append(RepositorySkipped(path))
    elif any(options.has_path_within(targets.tree.get_path(root)) for root in group.roots):
        targets.add_group_conflict(group, RepositoryPartlySelected())


def skip_incomplete_groups(targets: RestoreTargets) -> bool:
    """Skip each group of which a later pass has left a member unrestored. Return whether there was one."""
    has_skipped_group = False
    for node in [*targets.failures, *targets.conflicts]:
        group = targets.groups.find_group(node)
        if group is None or group in targets.skipped_groups or get_rule(group).is_independent(targets, group, node):
            continue
        conflict = targets.conflicts.get(node)
        # A directory that remains is harmless, unless it is all that would remain of the group.
        is_remnant = isinstance(conflict, DirectoryNotEmpty) and group.primary_root in targets.skipped_nodes
        if node in targets.failures or is_remnant or isinstance(conflict, ParentDirectoryChanged):
            report_member_problem(targets, group, node)
            has_skipped_group = True
    return has_skipped_group


def find_skipped_group_renames(targets: RestoreTargets) -> dict[int, Reason | None]:
    """Return the reversed renames that would move a member of a reported group, as in `RenameDecisions.rejected`."""
    rejected: dict[int, Reason | None] = {}
    for record, *nodes in targets.reversed_renames:
        for node in nodes:
            group = targets.groups.find_group(node)
            if group is not None and group in targets.skipped_groups and isinstance(group.format, SnapshotRule):
                root = group.primary_root
                if reason := targets.conflicts.get(root) or targets.failures.get(root):
                    rejected[record.seq] = reason
    return rejected


def find_concurrent_step_id(targets: RestoreTargets) -> int | None:
    """Return the oldest step that overlaps the scope's first one, if a group's rule needs that step's records."""
    if not any(
        isinstance(group.format, SnapshotRule) and not targets.first_seqs.keys().isdisjoint(group.nodes)
        for group in targets.groups.recorded_groups
    ):
        return None
    transaction = targets.history.reader.transaction
    scope_step_id = first_step_id = min(targets.scope.steps)
    # No step spans the beginning of a turn.
    turn_seq = next((turn.begin_seq for turn in transaction.turns.iter_reversed() if turn.begin_seq < scope_step_id), 0)
    for step in itertools.takewhile(lambda step: step.id > turn_seq, transaction.steps.iter_reversed(scope_step_id)):
        if not 0 < step.end_seq < first_step_id:
            first_step_id = step.id
    return first_step_id if first_step_id < scope_step_id else None
