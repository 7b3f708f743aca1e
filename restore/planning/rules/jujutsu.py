"""A Jujutsu repository: its `.jj`, the `.git` beside it, and the `.jj` of each of its other workspaces."""

import posixpath
import re
from typing import NamedTuple, override

from turnback.restore.history.groups import ConsistencyGroup, GroupIndex
from turnback.restore.history.path_tree import PathNode
from turnback.restore.history.reader import READ_ERRORS, log_read_error
from turnback.restore.history.versions import is_regular_file
from turnback.restore.planning.group_reasons import ExternalRepositorySkipped
from turnback.restore.planning.group_rule import report_member_problem
from turnback.restore.planning.repositories import GitRule
from turnback.restore.planning.rules.snapshot import GroupSnapshot, MemberKind, SnapshotRule
from turnback.restore.planning.targets import RestoreTargets

# A change to the tree that `tree_state` names also adds an operation.
_CACHE_PATH = re.compile(rb"\.jj/(?:repo/index/(?!type$).+|working_copy/tree_state)", re.DOTALL)
_SETTING_PATH = re.compile(rb"\.jj/(?:repo/config|workspace-config)(?:\.toml|-id)")
_GIT_RULE = GitRule()


class _GroupParts(NamedTuple):
    jj_group: ConsistencyGroup
    git_group: ConsistencyGroup | None


class JujutsuRule(SnapshotRule):
    """`.jj` returns to one instant. Git's rule restores `.git`, since jj imports the refs that it finds there."""

    state_directories = (b"repo/op_heads/heads", b"working_copy")

    @override
    def find_roots(self, index: GroupIndex, node: PathNode) -> tuple[PathNode, ...]:
        if index.get_name(node) not in (b".jj", b".git"):
            return ()
        jj_root = index.get_sibling(node, b".jj")
        if not index.has_directory_version(jj_root):
            return ()
        if _is_secondary_workspace(index, jj_root):
            return (*_find_repository_roots(index, jj_root), node) if node is jj_root else ()
        git_root = index.get_sibling(node, b".git")
        if index.has_directory_version(git_root):
            return (jj_root, git_root)
        return (jj_root,) if node is jj_root else ()

    @override
    def classify_member(self, path: bytes) -> MemberKind:
        if _SETTING_PATH.fullmatch(path):
            return MemberKind.SETTING
        return MemberKind.CACHE if _CACHE_PATH.fullmatch(path) else MemberKind.STATE

    @override
    def has_significant_changes(self, targets: RestoreTargets, group: ConsistencyGroup) -> bool:
        jj_group, git_group = _split_group(targets, group)
        return super().has_significant_changes(targets, jj_group) or _find_git_start_seq(targets, git_group) is not None

    @override
    def resolve_group(self, targets: RestoreTargets, group: ConsistencyGroup) -> None:
        jj_group, git_group = _split_group(targets, group)
        snapshot = GroupSnapshot(self, targets, jj_group)
        root = group.primary_root
        if _is_secondary_workspace(targets.groups, root) and root not in targets.first_seqs:
            # Its repository is outside the workspace, and would reject an earlier working copy as stale.
            targets.skip_group(group)
            if snapshot.first_own_seq is not None:
                targets.notes.append(ExternalRepositorySkipped(targets.tree.get_path(root)))
            return
        start_seqs = [snapshot.first_own_seq, _find_git_start_seq(targets, git_group)]
        snapshot.resolve_targets(min(filter(None, start_seqs), default=None))
        if jj_group in targets.skipped_groups:
            targets.add_group_conflict(group, targets.conflicts[root])
        elif git_group is not None and any(node in targets.first_seqs for node in git_group.nodes):
            _GIT_RULE.resolve_group(targets, git_group)
            if git_group in targets.skipped_groups:
                report_member_problem(targets, group, git_group.primary_root)

    @override
    def is_independent(self, targets: RestoreTargets, group: ConsistencyGroup, node: PathNode) -> bool:
        if git_root := _find_git_root(targets, group, node):
            return _GIT_RULE.is_independent(targets, ConsistencyGroup(_GIT_RULE, (git_root,)), node)
        return super().is_independent(targets, group, node)


def _is_secondary_workspace(index: GroupIndex, jj_root: PathNode) -> bool:
    """`jj workspace add` makes `repo` a file that holds the path of the repository."""
    return is_regular_file(next(index.iter_versions(index.tree.get_node_at(jj_root, b"repo")), None))


def _find_repository_roots(index: GroupIndex, jj_root: PathNode) -> tuple[PathNode, ...]:
    """Return the roots of the repository to which the secondary workspace `jj_root` belongs, if it is in the tree."""
    version = next(index.iter_versions(index.tree.get_node_at(jj_root, b"repo")))
    try:
        relative_path = b"/" if version.signature.is_large else index.history.reader.read_bytes(version)
    except READ_ERRORS as error:
        log_read_error(f"reading the repository path of {jj_root.path!r}", error)
        return ()
    path = posixpath.dirname(posixpath.normpath(posixpath.join(index.tree.get_path(jj_root), relative_path)))
    if path.startswith((b"/", b"../")) or b"\0" in path or posixpath.basename(path) != b".jj":
        return ()
    primary_root = index.tree.get_node(path)
    group = None if _is_secondary_workspace(index, primary_root) else index.find_group(primary_root)
    return group.roots if group is not None and group.primary_root is primary_root else ()


def _find_git_root(targets: RestoreTargets, group: ConsistencyGroup, node: PathNode) -> PathNode | None:
    """Return the colocated `.git` if `node` is at or below it."""
    root = next(ancestor for ancestor in targets.tree.walk_to_root(node) if ancestor in group.roots)
    return root if targets.groups.get_name(root) == b".git" else None


def _split_group(targets: RestoreTargets, group: ConsistencyGroup) -> _GroupParts:
    git_roots = tuple(root for root in group.roots if _find_git_root(targets, group, root))
    jj_group = ConsistencyGroup(group.format, tuple(root for root in group.roots if root not in git_roots))
    git_group = ConsistencyGroup(_GIT_RULE, git_roots)
    for node in group.nodes:
        (git_group if _find_git_root(targets, group, node) else jj_group).nodes.append(node)
    return _GroupParts(jj_group, git_group if git_roots else None)


def _find_git_start_seq(targets: RestoreTargets, git_group: ConsistencyGroup | None) -> int | None:
    """Return the scope's first record in `git_group`, or None if its changes there are not significant."""
    if git_group is None or not _GIT_RULE.has_significant_changes(targets, git_group):
        return None
    return min(targets.first_seqs[node] for node in git_group.nodes if node in targets.first_seqs)
