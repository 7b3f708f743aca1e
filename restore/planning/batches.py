"""Label each action with its consistency group, and make a group's file actions consecutive.

`turnback.restore.apply` executes such a run, a *batch*, as one operation.
"""

import functools

from turnback.restore.history.groups import ConsistencyGroup
from turnback.restore.history.path_tree import PathTree
from turnback.restore.plan import Action, ActionGroup, ActionKind
from turnback.restore.planning.group_rule import get_rule
from turnback.restore.planning.targets import RestoreTargets


def batch_group_actions(targets: RestoreTargets, actions: list[Action]) -> list[Action]:
    """Set `group` on `actions`, and return them with each file action moved up to its group's first one, if it can."""
    if targets.skipped_groups.issuperset(targets.groups.recorded_groups):
        return actions
    _label_actions(targets, actions)
    runs: list[list[Action]] = []
    batch_indexes: dict[ActionGroup, int] = {}  # in `runs`
    last_indexes: dict[bytes, int] = {}  # by path: the last run that reads or changes it
    for action in actions:
        if action.kind in (ActionKind.MAKE_DIRECTORY, ActionKind.RENAME):  # later paths may depend on it
            batch_indexes.clear()
        paths = {action.path, action.source_path} - {b""}
        group = action.group if action.changes_one_file else None
        index = None if group is None else batch_indexes.get(group)
        if index is None or any(last_indexes.get(path, index) > index for path in paths):
            index = len(runs)
            runs.append([])
            if group is not None:
                batch_indexes.setdefault(group, index)
        runs[index].append(action)
        last_indexes.update(dict.fromkeys(paths, index))
    return [action for run in runs for action in run]


def _label_actions(targets: RestoreTargets, actions: list[Action]) -> None:
    @functools.cache
    def build_action_group(group: ConsistencyGroup) -> ActionGroup:
        forbids_stale_descriptors = get_rule(group).forbids_stale_descriptors(targets, group)
        return ActionGroup(targets.tree.get_path(group.primary_root), forbids_stale_descriptors)

    current_tree = PathTree(targets.history.root)
    for action in actions:
        if action.deleted is not None:
            node = current_tree.get_node(action.deleted.path)
        elif action.written is not None:
            node = targets.tree.get_node(action.written.path)
        else:
            continue
        group = targets.groups.find_group(node)
        if group is not None and not get_rule(group).is_independent(targets, group, node):
            action.group = build_action_group(group)
