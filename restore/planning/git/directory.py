"""The git directories of a group, and the targets of their files by relative path."""

import dataclasses
import functools
import itertools

import msgspec

from turnback.restore.git.paths import GitPathKind, classify_git_path, is_git_directory
from turnback.restore.git.snapshot import GitFileParser, GitSnapshot
from turnback.restore.history.groups import ConsistencyGroup
from turnback.restore.history.path_tree import PathNode, PathTree
from turnback.restore.history.versions import Version
from turnback.restore.planning.targets import RestoreTargets
from turnback.restore.reasons import Reason
from turnback.store.linux.paths import join_path


class DirectorySkippedError(Exception):
    """Nothing in the git directory can be restored, because of the conflict or failure `reason`."""

    def __init__(self, reason: Reason, *, is_failure: bool = False) -> None:
        super().__init__(reason)
        self.reason = reason
        self.is_failure = is_failure


class GitDirectory:
    """The git directory of a repository, a submodule or a linked worktree. Paths are relative to `root`."""

    def __init__(self, targets: RestoreTargets, parser: GitFileParser, root: PathNode, *, is_worktree: bool) -> None:
        self.targets = targets
        self.parser = parser
        self.root = root
        self.is_worktree = is_worktree
        self.paths_by_node: dict[PathNode, bytes] = {}  # the nodes with records, except those of `children`
        self.written_nodes: set[PathNode] = set()  # those that were given a target or a conflict here
        self.children: list[GitDirectory] = []
        self.skip_reason: Reason | None = None
        self.current = GitSnapshot(parser, PathTree(targets.history.root), root, targets.history.get_current_version)

    @functools.cached_property
    def kinds_by_node(self) -> dict[PathNode, GitPathKind]:
        """The kind of each node in `paths_by_node`."""
        return {node: classify_git_path(path) for node, path in self.paths_by_node.items()}

    @property
    def absolute_path(self) -> bytes:
        """Where the directory is after the restore."""
        return (self.targets.history.reader.workspace_path + b"/" + self.targets.tree.get_path(self.root)).rstrip(b"/")

    def list_paths(self, *kinds: GitPathKind) -> list[bytes]:
        """Return the paths with records that are of one of `kinds`."""
        return [self.paths_by_node[node] for node, kind in self.kinds_by_node.items() if kind in kinds]

    def list_descendants(self) -> list[GitDirectory]:
        """Return this directory and those nested in it, parents first."""
        descendants = [self]
        for directory in descendants:  # grows while it is iterated
            descendants += directory.children
        return descendants

    def read_target(self) -> GitSnapshot:
        """Return the directory with the targets that are set now."""
        return GitSnapshot(self.parser, self.targets.tree, self.root, self.targets.get_target_version)

    def get_node(self, path: bytes) -> PathNode:
        """Return the node that is at `path` after the restore."""
        return self.read_target().get_node(path)

    def get_relative_path(self, node: PathNode) -> bytes:
        """Return the path that `node`, which is at or below `root`, has after the restore."""
        return self.targets.tree.get_path(node).removeprefix(self.targets.tree.get_path(self.root)).removeprefix(b"/")

    def keep_path(self, path: bytes) -> None:
        """Leave `path` as it is now."""
        node = self.get_node(path)
        current_node = self.current.get_node(path)
        self.targets.discard_target(node)
        if node is not current_node:  # skipping them makes the planner start again without reversing their rename
            self.targets.skip_node(node)
            self.targets.skip_node(current_node)

    def set_version(self, path: bytes, version: Version | None) -> None:
        """Give `path` the target `version`."""
        node = self.get_node(path)
        self.written_nodes.add(node)
        self.targets.discard_target(node)
        if version is not self.targets.history.get_current_version(node):
            self.targets.versions[node] = version

    def add_conflict(self, path: bytes, reason: Reason) -> None:
        """Report `reason` for `path`, which keeps any target that it has."""
        node = self.get_node(path)
        self.written_nodes.add(node)
        self.targets.conflicts[node] = reason

    def write_file(self, path: bytes, data: bytes, template_path: bytes) -> None:
        """Give `path` the content `data`, and the metadata of the file at `template_path`."""
        template = self.read_target().get_version(template_path) or self.current.get_version(template_path)
        assert template is not None
        signature = msgspec.structs.replace(template.signature, size=len(data), inode=0)
        self.set_version(path, dataclasses.replace(template, signature=signature).replace_content(data))

    def skip_directory(self, reason: Reason) -> None:
        """Leave this directory and those nested in it as they are. The caller reports `reason`."""
        for directory in self.list_descendants():
            directory.skip_reason = reason
            for node in {directory.root, *directory.paths_by_node, *directory.written_nodes}:
                self.targets.skip_node(node)
                self.targets.conflicts.pop(node, None)
                self.targets.failures.pop(node, None)


def find_directories(targets: RestoreTargets, group: ConsistencyGroup) -> GitDirectory:
    """Return the outermost git directory of `group`, with each recorded node assigned to the nearest directory."""
    tree = targets.tree
    outermost = GitDirectory(targets, GitFileParser(targets.history), group.primary_root, is_worktree=False)
    locations = {outermost.root: (outermost, b"")}

    def locate_node(node: PathNode) -> tuple[GitDirectory, bytes]:
        unlocated_nodes = list(itertools.takewhile(lambda ancestor: ancestor not in locations, tree.walk_to_root(node)))
        for descendant in reversed(unlocated_nodes):
            parent, name = tree.get_entry_key(descendant)
            directory, parent_path = locations[parent]
            path = join_path(parent_path, name)
            is_worktree = parent_path == b"worktrees"
            if is_worktree or (path.startswith(b"modules/") and is_git_directory(targets.groups, descendant)):
                directory.children.append(GitDirectory(targets, outermost.parser, descendant, is_worktree=is_worktree))
                directory, path = directory.children[-1], b""
            locations[descendant] = (directory, path)
        return locations[node]

    for node in group.nodes:
        directory, path = locate_node(node)
        directory.paths_by_node[node] = path
    for directory in outermost.list_descendants():  # a worktree without records may have a branch checked out
        for node in targets.history.list_children(tree, directory.get_node(b"worktrees")):
            locate_node(node)
    return outermost
