"""The net change that a set of steps made to each path."""

import dataclasses
from collections.abc import Collection
from typing import Literal

from turnback.restore.git.paths import is_index_refresh
from turnback.restore.history.path_history import ChangeEvent, PathHistory, RenameEvent
from turnback.restore.history.path_tree import PathNode, PathTree
from turnback.restore.history.versions import Version, is_directory
from turnback.store.linux.paths import is_selected


@dataclasses.dataclass
class PathChange:
    """The versions at `path` before and after the steps, and the records that produced the difference."""

    path: bytes
    before: Version | None = None
    after: Version | None = None
    record_seqs: list[int] = dataclasses.field(default_factory=list)

    @property
    def kind(self) -> Literal["added", "modified", "deleted"]:
        if self.before is None:
            return "added"
        return "deleted" if self.after is None else "modified"

    @property
    def is_directory(self) -> bool:
        return is_directory(self.after or self.before)


@dataclasses.dataclass
class _AffectedNodes:
    """The nodes that the steps changed or renamed, and their positions before and after the steps."""

    tree_before: PathTree
    tree_after: PathTree
    last_seq: int  # the newest record of the steps
    changed_nodes: list[PathNode] = dataclasses.field(default_factory=list)
    rename_seqs: dict[PathNode, list[int]] = dataclasses.field(default_factory=dict)


def compute_changes(
    history: PathHistory,
    step_ids: Collection[int],
    path_prefixes: Collection[bytes] = (),
    *,
    expand_renames: bool = False,
) -> list[PathChange]:
    """Return the net changes of `step_ids`, sorted by path. A rename is a deletion and an addition.

    Paths that end as they began are omitted, as are refreshes of a git index. `path_prefixes`, unless empty, restricts
    the result to those paths and their descendants. `expand_renames` also lists the descendants of a renamed directory,
    and requires a `history` that extends to the current workspace.
    """
    affected = _find_affected_nodes(history, step_ids)
    if affected is None:
        return []
    nodes = dict.fromkeys(affected.changed_nodes)
    for node in affected.rename_seqs:
        nodes.update(dict.fromkeys(history.walk_subtree(affected.tree_after, node) if expand_renames else [node]))
    prefixes = frozenset(path_prefixes)
    changes: dict[bytes, PathChange] = {}
    for node in nodes:
        trees = (affected.tree_before, affected.tree_after)
        if not prefixes or any(is_selected(prefixes, tree.get_path(node)) for tree in trees):
            _add_node_changes(changes, history, step_ids, affected, node)
    reader = history.reader
    return [
        change
        for path, change in sorted(changes.items())
        if is_selected(prefixes, path)
        and not reader.are_versions_equal(change.before, change.after)
        and not is_index_refresh(reader, path, change.before, change.after)
    ]


def _find_affected_nodes(history: PathHistory, step_ids: Collection[int]) -> _AffectedNodes | None:
    """Rewind all renames that follow the steps, then only their own. Return None if the steps have no records."""
    tree_after = PathTree(history.root)
    affected: _AffectedNodes | None = None
    for event in history.events:
        if event.record.step_id not in step_ids:
            if affected is None and isinstance(event, RenameEvent):
                tree_after.exchange_nodes(event.moved_node, event.counterpart_node)
            continue
        if affected is None:
            affected = _AffectedNodes(tree_after.copy_tree(), tree_after, event.record.seq)
        if isinstance(event, ChangeEvent):
            affected.changed_nodes.append(event.node)
        # Foreign renames, which `tree_before` does not rewind, may have moved one node below the other.
        elif affected.tree_before.can_exchange(event.moved_node, event.counterpart_node):
            affected.tree_before.exchange_nodes(event.moved_node, event.counterpart_node)
            for node in (event.moved_node, event.counterpart_node):
                affected.rename_seqs.setdefault(node, []).append(event.record.seq)
    return affected


def _add_node_changes(
    changes: dict[bytes, PathChange],
    history: PathHistory,
    step_ids: Collection[int],
    affected: _AffectedNodes,
    node: PathNode,
) -> None:
    """Add the old version of `node` to the change at its old path, and the new version to that at its new path."""
    transitions = [transition for transition in history.get_transitions(node) if transition.step_id in step_ids]
    if transitions:
        before = transitions[0].before
        after = transitions[-1].after
    else:
        before = after = history.get_version_before(node, affected.last_seq + 1)
        if before is None:
            return
    record_seqs = [record.seq for transition in transitions for record in transition.records]
    record_seqs += affected.rename_seqs.get(node, ())

    def get_change(tree: PathTree) -> PathChange:
        path = tree.get_path(node)
        change = changes.setdefault(path, PathChange(path))
        change.record_seqs += record_seqs
        return change

    old_path_change = get_change(affected.tree_before)
    old_path_change.before = before or old_path_change.before
    new_path_change = get_change(affected.tree_after)
    new_path_change.after = after or new_path_change.after
