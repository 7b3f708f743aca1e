"""Make the targets in a git directory form a tree. Git creates and removes its subdirectories as it needs them."""

from turnback.restore.git.paths import GitPathKind, classify_git_path
from turnback.restore.history.versions import is_directory, is_regular_file
from turnback.restore.planning.git.directory import GitDirectory
from turnback.store.linux.paths import iter_ancestors


def resolve_subdirectories(directory: GitDirectory) -> None:
    """Create the directories that restored files need, and keep those that another actor's files need."""
    targets = directory.targets
    target = directory.read_target()
    paths = sorted({*directory.paths_by_node.values(), *map(directory.get_relative_path, directory.written_nodes)})
    paths = [path for path in paths if path == b"worktrees" or classify_git_path(path) is not GitPathKind.OTHER]
    for path in reversed(paths):  # children first
        node = target.get_node(path)
        is_removed = target.get_version(path) is None and is_directory(targets.history.get_current_version(node))
        if is_removed and any(target.walk_entries(path)):
            targets.discard_target(node)
    for path in paths:
        if targets.versions.get(target.get_node(path)) is not None:
            _clear_destination(directory, path)


def _clear_destination(directory: GitDirectory, path: bytes) -> None:
    """A ref or a reflog may have to replace an empty directory."""
    target = directory.read_target()
    entries = {} if is_directory(target.get_version(path)) else dict(target.walk_entries(path))
    is_below_file = any(is_regular_file(target.get_version(ancestor)) for ancestor in iter_ancestors(path))
    if is_below_file or not all(map(is_directory, entries.values())):
        directory.keep_path(path)  # a reflog or an empty directory, since refs whose names collide were rejected
        return
    for entry_path in entries:
        directory.set_version(entry_path, None)
    for parent_path in iter_ancestors(path):
        if target.get_version(parent_path) is None:
            current_version = directory.targets.history.get_current_version(target.get_node(parent_path))
            directory.set_version(
                parent_path, current_version if is_directory(current_version) else target.get_version(b"")
            )
