"""Restrict the targets of a full restore to the `PATH` arguments."""

import dataclasses

from turnback.restore.history.path_tree import PathNode, PathTree
from turnback.restore.history.versions import is_directory
from turnback.restore.planning.targets import RestoreTargets
from turnback.store.linux.paths import is_within, iter_ancestors


def filter_targets(targets: RestoreTargets) -> RestoreTargets:
    """Return new targets that modify only `options.paths` and the missing directories above them.

    If any reversed rename has an unselected source or destination, no rename is reversed: each selected path is
    written with the version that a full restore would put there.
    """
    options = targets.options = dataclasses.replace(targets.options, paths=_expand_group_paths(targets))
    filtered = RestoreTargets(targets.history, targets.scope, options)
    filtered.notes = targets.notes
    filtered.skipped_nodes = targets.skipped_nodes
    filtered.skipped_groups = targets.skipped_groups
    affected_nodes = list(dict.fromkeys([*targets.versions, *targets.conflicts, *targets.failures]))
    renamed_paths = {
        path for rename in targets.reversed_renames for path in (rename.record.source, rename.record.target)
    }
    if all(map(options.is_path_selected, renamed_paths)):
        filtered.tree = targets.tree
        filtered.groups = targets.groups
        filtered.reversed_renames = targets.reversed_renames
        node_pairs = [(node, node) for node in affected_nodes]
    else:
        paths = {*map(targets.tree.get_path, affected_nodes), *_expand_renamed_paths(targets, renamed_paths)}
        node_pairs = [(targets.tree.get_node(path), filtered.tree.get_node(path)) for path in sorted(paths)]
    for source_node, node in node_pairs:
        if _is_node_selected(targets, node, filtered.tree.get_path(node)):
            _copy_outcome(targets, source_node, filtered, node)
            if filtered.groups is not targets.groups:
                filtered.groups.copy_membership(targets.groups, source_node, node)
    _add_unselected_parents(targets, filtered)
    return filtered


def _expand_group_paths(targets: RestoreTargets) -> frozenset[bytes]:
    """Return the `PATH` arguments, and the other roots of each group whose primary root they select."""
    tree = targets.tree
    options = targets.options
    named_groups = filter(None, (targets.groups.find_group(tree.get_node(path)) for path in options.paths))
    return options.paths | {
        tree.get_path(root)
        for group in [*targets.groups.recorded_groups, *named_groups]
        if options.is_path_selected(tree.get_path(group.primary_root))
        for root in group.roots
    }


def _expand_renamed_paths(targets: RestoreTargets, renamed_paths: set[bytes]) -> set[bytes]:
    """Return each selected path at or below `renamed_paths`, in either the target tree or the current tree."""
    history = targets.history
    prefixes = set(filter(targets.options.is_path_selected, renamed_paths))
    prefixes.update(
        path for path in targets.options.paths if any(is_within(path, renamed_path) for renamed_path in renamed_paths)
    )
    return {
        tree.get_path(node)
        for tree in (targets.tree, PathTree(history.root))
        for prefix in prefixes
        for node in history.walk_subtree(tree, tree.get_node(prefix))
    }


def _is_node_selected(targets: RestoreTargets, node: PathNode, path: bytes) -> bool:
    """A group's conflict is on its primary root, and also applies if only another member is selected."""
    if targets.options.is_path_selected(path):
        return True
    group = targets.groups.find_group(node) if node in targets.conflicts else None
    if group is None or node is not group.primary_root:
        return False
    return any(targets.options.has_path_within(targets.tree.get_path(root)) for root in group.roots)


def _copy_outcome(targets: RestoreTargets, source_node: PathNode, filtered: RestoreTargets, node: PathNode) -> None:
    """Give `node` in `filtered` the outcome of `source_node`, which has the same path in `targets`."""
    if conflict := targets.conflicts.get(node) or targets.conflicts.get(source_node):
        filtered.conflicts[node] = conflict
    elif source_node in targets.failures:
        filtered.failures[node] = targets.failures[source_node]
    elif source_node in targets.versions or (source_node is not node and not _is_group_reported(targets, source_node)):
        filtered.versions[node] = targets.get_target_version(source_node)
        if source_node is node and node in targets.first_seqs:
            filtered.first_seqs[node] = targets.first_seqs[node]
        if source_node in targets.merged_nodes:
            filtered.merged_nodes.add(node)


def _is_group_reported(targets: RestoreTargets, node: PathNode) -> bool:
    group = targets.groups.find_group(node)
    return group in targets.skipped_groups and any(
        group.primary_root in reasons for reasons in (targets.conflicts, targets.failures) if group is not None
    )


def _add_unselected_parents(targets: RestoreTargets, filtered: RestoreTargets) -> None:
    """Restore each absent directory above a selected path with the version that it has in `targets`."""
    written_paths = [node.path for node, version in filtered.versions.items() if version is not None]
    for parent_path in {ancestor for path in written_paths for ancestor in iter_ancestors(path)}:
        if targets.options.is_path_selected(parent_path):
            continue
        node = filtered.tree.get_node(parent_path)
        version = targets.get_target_version(targets.tree.get_node(parent_path))
        if targets.history.get_current_version(node) is None and is_directory(version):
            filtered.versions[node] = version
