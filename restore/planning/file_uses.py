"""Leave alone the files that running processes depend on, and name the processes that keep a replaced file open."""

import collections

from turnback.restore.history.groups import ConsistencyGroup
from turnback.restore.history.path_tree import PathNode
from turnback.restore.plan import ActionKind, Plan
from turnback.restore.planning.group_reasons import FileInUse, ReplacedFilesOpen
from turnback.restore.planning.group_rule import get_rule
from turnback.restore.planning.scope import FileUses
from turnback.restore.planning.targets import RestoreTargets
from turnback.restore.reasons import Reason, Remedy
from turnback.store.linux.locks import FileUse, FileUseKind


def report_files_in_use(targets: RestoreTargets) -> None:
    """Pass: report a conflict, even with `--force`, for each file or group that is locked or mapped for writing."""
    if not targets.options.file_uses:
        return
    for node in [*targets.versions, *targets.conflicts]:
        group = targets.groups.find_group(node)
        if group is not None and not get_rule(group).is_independent(targets, group, node):
            continue
        uses = _find_uses(targets, node, includes_descriptors=False)
        if uses and (_is_forceable(targets.conflicts.get(node)) or _has_new_version(targets, node)):
            targets.add_conflict(node, FileInUse(uses, requires_force=_is_forceable(targets.conflicts.get(node))))
    for group in targets.groups.recorded_groups:
        _report_group_in_use(targets, group)


def _report_group_in_use(targets: RestoreTargets, group: ConsistencyGroup) -> None:
    rule = get_rule(group)
    members = [
        node for node in dict.fromkeys([*group.roots, *group.nodes]) if not rule.is_independent(targets, group, node)
    ]
    has_forceable_conflict = _is_forceable(targets.conflicts.get(group.primary_root))
    moved_nodes = set(targets.tree.list_moved_nodes())
    if not (has_forceable_conflict or any(node in moved_nodes or _has_new_version(targets, node) for node in members)):
        return
    includes_descriptors = rule.forbids_stale_descriptors(targets, group)
    uses = [use for node in members for use in _find_uses(targets, node, includes_descriptors=includes_descriptors)]
    if uses:
        # A database connection writes when it closes, so the database will then have been changed afterwards.
        targets.add_group_conflict(group, FileInUse(tuple(uses), has_forceable_conflict or rule.allows_force))


def _is_forceable(conflict: Reason | None) -> bool:
    return conflict is not None and not isinstance(conflict, FileInUse) and Remedy.FORCE in conflict.remedies


def _has_new_version(targets: RestoreTargets, node: PathNode) -> bool:
    return node in targets.versions and not targets.is_current_version(node, targets.versions[node])


def _find_uses(targets: RestoreTargets, node: PathNode, *, includes_descriptors: bool) -> tuple[FileUse, ...]:
    """Return the locks and writable mappings of `node`; with `includes_descriptors`, writable descriptors too."""
    version = targets.history.get_current_version(node)
    if version is None or version.content is None:
        return ()
    kinds = {FileUseKind.LOCK, FileUseKind.MAPPING, *([FileUseKind.WRITER] if includes_descriptors else [])}
    return tuple(use for use in targets.options.file_uses.get(version.signature.inode, ()) if use.kind in kinds)


def list_open_file_notes(plan: Plan, file_uses: FileUses) -> list[Reason]:
    """Return a note for each process that will be left with a descriptor of a file that `plan` replaces or deletes."""
    paths_by_process: dict[tuple[int, str], dict[bytes, None]] = collections.defaultdict(dict)
    for action in plan.actions if file_uses else ():
        version = action.expected_version
        if action.kind is not ActionKind.RENAME and action.deleted and version is not None and version.content:
            for use in file_uses.get(version.signature.inode, ()):
                paths_by_process[use.pid, use.process_name][action.deleted.path] = None
    return [ReplacedFilesOpen(pid, name, tuple(paths)) for (pid, name), paths in sorted(paths_by_process.items())]
