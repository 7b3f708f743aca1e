"""Run the planning passes in order. The `turnback.restore` docstring explains the algorithm."""

import dataclasses
import logging
from collections.abc import Callable, Mapping

from turnback.restore.history.path_history import PathHistory
from turnback.restore.history.reader import VersionReader
from turnback.restore.history.versions import Version
from turnback.restore.plan import Plan
from turnback.restore.planning.batches import batch_group_actions
from turnback.restore.planning.directories import create_missing_parents, preserve_nonempty_directories
from turnback.restore.planning.file_uses import list_open_file_notes, report_files_in_use
from turnback.restore.planning.groups import (
    find_concurrent_step_id,
    find_skipped_group_renames,
    resolve_groups,
    skip_incomplete_groups,
)
from turnback.restore.planning.hunks import select_hunks
from turnback.restore.planning.ordering import build_plan
from turnback.restore.planning.path_filter import filter_targets
from turnback.restore.planning.renames import (
    RenameDecisions,
    find_displacing_renames,
    find_renames_to_reject,
    preserve_renamed_files,
    report_displaced_nodes,
    reverse_renames,
)
from turnback.restore.planning.repositories import skip_dependent_gitfiles
from turnback.restore.planning.scope import PlanOptions, RestoreScope
from turnback.restore.planning.subtrees import list_irregular_roots, load_history
from turnback.restore.planning.targets import RestoreTargets, fail_unavailable_targets, resolve_targets
from turnback.restore.reasons import ForceInsufficient, Remedy, RenameNotReversed

logger = logging.getLogger(__name__)

_MAX_FORCE_OBSTACLES = 5

type PlanningPass = Callable[[RestoreTargets], object]

# These decide what to restore. A later pass may override an earlier one.
_DECISION_PASSES: tuple[PlanningPass, ...] = (
    resolve_targets,
    report_displaced_nodes,
    report_files_in_use,
    preserve_renamed_files,
    resolve_groups,
    skip_dependent_gitfiles,
)
# These make the decisions executable. They run again after the path filter.
_CONSISTENCY_PASSES: tuple[PlanningPass, ...] = (
    report_files_in_use,
    fail_unavailable_targets,
    create_missing_parents,
    preserve_nonempty_directories,
)


def plan_restore(reader: VersionReader, scope: RestoreScope, options: PlanOptions) -> Plan:
    """Return the plan that undoes `scope`."""
    excluded_roots: list[bytes] = []
    while True:
        history = load_history(reader, scope, options, excluded_roots)
        targets = _compute_final_targets(history, scope, options)
        if not (irregular_roots := list_irregular_roots(targets)):
            break
        excluded_roots += irregular_roots
    plan = _plan_targets(targets, {})
    if not options.force and any(Remedy.FORCE in reason.remedies for reason in plan.conflicts.values()):
        plan.notes += _list_force_obstacles(
            plan, _plan_paths(history, scope, dataclasses.replace(options, force=True), {})
        )
    if options.hunk_ids is None or plan.is_trivial:
        return plan
    selection = select_hunks(plan, history.reader, options.hunk_ids, options.paths)
    if selection is None:
        return plan
    paths, partial_versions = selection
    plan = _plan_paths(history, scope, dataclasses.replace(options, paths=paths), partial_versions) if paths else Plan()
    return dataclasses.replace(plan, omits_hunks=True, is_trivial=False)


def _list_force_obstacles(plan: Plan, forced_plan: Plan) -> list[ForceInsufficient]:
    """Return the first few conflicts of `forced_plan` that the report of `plan` would not show."""
    obstacles = [
        ForceInsufficient(path, reason)
        for path, reason in sorted(forced_plan.conflicts.items())
        if type(reason) is not type(plan.conflicts.get(path)) and not isinstance(reason, RenameNotReversed)
    ]
    return obstacles[:_MAX_FORCE_OBSTACLES]


def _plan_paths(
    history: PathHistory, scope: RestoreScope, options: PlanOptions, partial_versions: Mapping[bytes, Version]
) -> Plan:
    return _plan_targets(_compute_final_targets(history, scope, options), partial_versions)


def _compute_final_targets(history: PathHistory, scope: RestoreScope, options: PlanOptions) -> RestoreTargets:
    targets = _compute_targets(history, scope, options)
    if step_id := find_concurrent_step_id(targets):
        targets = _compute_targets(PathHistory(history.reader, step_id), scope, options)
    if options.paths:
        targets = filter_targets(targets)
        _make_consistent(targets)
    return targets


def _plan_targets(targets: RestoreTargets, partial_versions: Mapping[bytes, Version]) -> Plan:
    for path, version in partial_versions.items():
        node = targets.tree.get_node(path)
        if node in targets.versions:
            targets.versions[node] = version
            targets.merged_nodes.add(node)
    plan = build_plan(targets)
    plan.actions = batch_group_actions(targets, plan.actions)
    plan.group_roots = [list(map(targets.tree.get_path, group.roots)) for group in targets.groups.recorded_groups]
    plan.notes += list_open_file_notes(plan, targets.options.file_uses)
    logger.debug(
        "planned the undo of %d steps: %d actions, %d conflicts, %d failures",
        len(targets.scope.steps),
        len(plan.actions),
        len(plan.conflicts),
        len(plan.failures),
    )
    return plan


def _make_consistent(targets: RestoreTargets) -> None:
    """Every repetition follows the skipping of another group or renamed file."""
    while True:
        for run_pass in _CONSISTENCY_PASSES:
            run_pass(targets)
        if not skip_incomplete_groups(targets) and not preserve_renamed_files(targets):
            return


def _compute_targets(history: PathHistory, scope: RestoreScope, options: PlanOptions) -> RestoreTargets:
    """Iterate until the set of reversed renames is stable. Every repetition adds a rename to `decisions`."""
    decisions = RenameDecisions()
    while True:
        targets = RestoreTargets(history, scope, options)
        reverse_renames(targets, decisions)
        if options.force and (newly_forced := find_displacing_renames(targets) - decisions.forced):
            decisions.forced |= newly_forced
            continue
        for run_pass in _DECISION_PASSES:
            run_pass(targets)
        _make_consistent(targets)
        newly_rejected = find_renames_to_reject(targets) | find_skipped_group_renames(targets)
        if not newly_rejected:
            return targets
        decisions.rejected |= newly_rejected
