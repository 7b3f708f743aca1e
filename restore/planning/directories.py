"""Passes that keep the target tree well-formed: every entry has a parent directory."""

import dataclasses

from turnback.restore.history.path_history import OUT_OF_BAND_STEP
from turnback.restore.history.path_tree import PathNode
from turnback.restore.history.versions import Version, is_directory
from turnback.restore.planning.targets import RestoreTargets
from turnback.restore.reasons import DirectoryNotEmpty, ParentDirectoryChanged


def create_missing_parents(targets: RestoreTargets) -> None:
    """Pass: restore the ancestors of each node that will exist, or report a conflict if another actor removed one."""
    restored_parents: set[PathNode] = set()
    written_nodes = [node for node, version in targets.versions.items() if version is not None]
    # Parents first, since a conflict on a directory decides the outcome for its entries.
    for node in sorted(written_nodes + targets.tree.list_moved_nodes(), key=targets.tree.get_path):
        if targets.get_target_version(node) is None:
            continue
        parent_versions = _find_parent_versions(targets, node, restored_parents)
        if node in targets.conflicts and node not in targets.versions:
            continue
        for parent, version in parent_versions.items():
            targets.versions[parent] = version
            targets.conflicts.pop(parent, None)
        restored_parents.update(parent_versions)


def preserve_nonempty_directories(targets: RestoreTargets) -> None:
    """Pass: cancel the removal of each directory in which an entry remains.

    This applies with `--force` too, which never deletes a file that the scope did not change.
    """
    history = targets.history
    directories_to_remove = [
        node
        for node, version in targets.versions.items()
        if not is_directory(version) and is_directory(history.get_current_version(node))
    ]
    for directory in sorted(directories_to_remove, key=targets.tree.get_path, reverse=True):  # children first
        children = history.list_children(targets.tree, directory)
        remaining = [child for child in children if targets.get_target_version(child) is not None]
        if not remaining:
            continue
        unreported = [child for child in remaining if not _is_reported(targets, child)]
        is_replaced = targets.versions[directory] is not None
        if directory not in targets.implicit_directories and (unreported or is_replaced):
            entry_names = sorted(targets.tree.get_entry_key(child)[1] for child in unreported or remaining)
            targets.add_conflict(directory, DirectoryNotEmpty(tuple(entry_names)))
        targets.skip_node(directory)


def _is_reported(targets: RestoreTargets, node: PathNode) -> bool:
    return node in targets.conflicts or node in targets.failures or node in targets.skipped_nodes


def _find_parent_versions(
    targets: RestoreTargets, node: PathNode, restored_parents: set[PathNode]
) -> dict[PathNode, Version]:
    """Return a directory version for each missing ancestor of `node`. If one has none, add a conflict for `node`."""
    parent_versions: dict[PathNode, Version] = {}
    for parent in targets.tree.walk_to_root(targets.tree.get_entry_key(node)[0]):
        if parent in restored_parents or is_directory(targets.get_target_version(parent)):
            break
        version = _find_directory_version(targets, parent)
        if version is None:
            transitions = targets.history.get_transitions(parent)
            actor = targets.history.get_actor(transitions[-1].step_id if transitions else OUT_OF_BAND_STEP)
            targets.add_conflict(node, ParentDirectoryChanged(parent.path, actor))
            break
        parent_versions[parent] = version
    return parent_versions


def _find_directory_version(targets: RestoreTargets, node: PathNode) -> Version | None:
    """Return the newest version in which `node` was a directory, or None if recreating it requires `--force`."""
    history = targets.history
    current_version = history.get_current_version(node)
    if is_directory(current_version):
        return current_version
    transitions = reversed(history.get_transitions(node))
    removal = next((transition for transition in transitions if is_directory(transition.before)), None)
    is_replaceable = current_version is None or node in targets.versions
    if removal is not None and (targets.options.force or (is_replaceable and targets.scope.is_own(removal))):
        return removal.before
    root_version = history.get_current_version(history.root)
    if targets.options.force and root_version is not None:
        # No version was recorded, so use the mode and owner of the workspace root.
        return dataclasses.replace(root_version, xattrs={})
    return None
