"""The consistency group of a git directory, with those of its submodules and worktrees. `planning.git` explains it."""

import contextlib
import posixpath
from collections.abc import Iterator
from typing import override

from turnback.restore.git.paths import GitPathKind, classify_git_path, is_git_directory
from turnback.restore.git.snapshot import FORMAT_KEY, TABLE_LIST, GitSnapshot
from turnback.restore.history.groups import ConsistencyGroup, GroupIndex
from turnback.restore.history.path_history import OUT_OF_BAND_STEP
from turnback.restore.history.path_tree import PathNode
from turnback.restore.history.reader import READ_ERRORS, log_read_error
from turnback.restore.planning.git.decisions import Decision
from turnback.restore.planning.git.directory import DirectorySkippedError, GitDirectory, find_directories
from turnback.restore.planning.git.file_tree import resolve_subdirectories
from turnback.restore.planning.git.object_store import ObjectStore, resolve_object_files
from turnback.restore.planning.git.timeline import GitTimeline
from turnback.restore.planning.git.whole import restore_whole_directory
from turnback.restore.planning.git.writer import DecisionWriter
from turnback.restore.planning.group_rule import GroupRule
from turnback.restore.planning.targets import RestoreTargets
from turnback.restore.reasons import RepositoryChanged, RepositoryContentMissing, StoreReadFailed, SystemCallFailed


class GitRule(GroupRule):
    """The group of an outermost git directory."""

    @override
    def find_roots(self, index: GroupIndex, node: PathNode) -> tuple[PathNode, ...]:
        return (node,) if is_git_directory(index, node) else ()

    @override
    def has_significant_changes(self, targets: RestoreTargets, group: ConsistencyGroup) -> bool:
        try:
            return any(
                GitTimeline(directory, start_seq).has_own_changes
                for directory in find_directories(targets, group).list_descendants()
                if (start_seq := _find_start_seq([directory])) is not None
            )
        except READ_ERRORS as error:
            log_read_error(f"reading the repository {group.primary_root.path!r}", error)
            return True

    @override
    def resolve_group(self, targets: RestoreTargets, group: ConsistencyGroup) -> None:
        outermost = find_directories(targets, group)
        for directory in reversed(outermost.list_descendants()):  # a directory that stays keeps its parents
            if not directory.is_worktree:
                with _skip_on_error(directory):
                    _resolve_repository(directory)
        if outermost.skip_reason is not None:
            report = targets.add_group_failure if outermost.root in targets.failures else targets.add_group_conflict
            report(group, outermost.skip_reason)

    @override
    def is_independent(self, targets: RestoreTargets, group: ConsistencyGroup, node: PathNode) -> bool:
        path = targets.tree.get_path(node).removeprefix(targets.tree.get_path(group.primary_root)).removeprefix(b"/")
        is_structural = path in (b"", b"config") or path.startswith((b"modules/", b"worktrees/"))
        return not is_structural and classify_git_path(path) in (GitPathKind.OTHER, GitPathKind.TRANSIENT)


def skip_dependent_gitfiles(targets: RestoreTargets) -> None:
    """Pass: skip the `.git` file of each submodule or linked worktree whose git directory is skipped."""
    groups = targets.groups
    for node in targets.first_seqs:
        is_gitfile = groups.get_name(node) == b".git" and not groups.find_group(node)
        if is_gitfile and not targets.skipped_nodes.isdisjoint(_read_gitfile_directories(targets, node)):
            targets.skip_node(node)


def _read_gitfile_directories(targets: RestoreTargets, node: PathNode) -> Iterator[PathNode]:
    """Yield the git directory that the target and the current version of the `.git` file `node` name."""
    reader = targets.history.reader
    parent_path = posixpath.dirname(reader.workspace_path + b"/" + targets.tree.get_path(node))
    for version in (targets.get_target_version(node), targets.history.get_current_version(node)):
        if version is not None and not version.signature.is_large:
            try:
                path = reader.read_bytes(version).removeprefix(b"gitdir:").strip()
            except READ_ERRORS as error:
                log_read_error(f"reading {node.path!r}", error)
                continue
            path = posixpath.normpath(posixpath.join(parent_path, path))
            yield targets.tree.get_node(path.removeprefix(reader.workspace_path + b"/"))


@contextlib.contextmanager
def _skip_on_error(directory: GitDirectory) -> Iterator[None]:
    """If the block cannot restore `directory`, leave it as it is and report that."""
    targets = directory.targets
    try:
        yield
    except DirectorySkippedError as error:
        directory.skip_directory(error.reason)
        (targets.failures if error.is_failure else targets.conflicts)[directory.root] = error.reason
    except READ_ERRORS as error:
        reason = SystemCallFailed(error) if isinstance(error, OSError) else StoreReadFailed(error)
        directory.skip_directory(reason)
        targets.failures[directory.root] = reason


def _find_start_seq(directories: list[GitDirectory]) -> int | None:
    first_seqs = directories[0].targets.first_seqs
    return min(
        (first_seqs[node] for item in directories for node in item.paths_by_node if node in first_seqs), default=None
    )


def _resolve_repository(repository: GitDirectory) -> None:
    """Set the targets of `repository` and of its linked worktrees, which share its refs and objects."""
    directories = [repository, *(child for child in repository.children if child.is_worktree)]
    start_seq = _find_start_seq(directories)
    if start_seq is None:
        return
    timelines = [GitTimeline(directory, start_seq) for directory in directories]
    for directory in directories:
        _discard_file_conflicts(directory)
        _check_content(directory, {GitPathKind.REFS, GitPathKind.REFTABLE, GitPathKind.INDEX})
    with contextlib.closing(ObjectStore(repository, _list_valid_snapshots(timelines))) as objects:
        _resolve_timelines(timelines[0], timelines[1:], objects)
    for directory in directories:
        if directory.skip_reason is None:
            resolve_subdirectories(directory)
            _check_content(directory, set(GitPathKind) - {GitPathKind.OTHER})


def _resolve_timelines(timeline: GitTimeline, worktree_timelines: list[GitTimeline], objects: ObjectStore) -> None:
    shared = Decision(timeline, objects)
    if FORMAT_KEY not in timeline.state.own_changes:
        _check_foreign_replacement(timeline)
        resolve_object_files(timeline.directory)
        if any(item.has_own_changes for item in (timeline, *worktree_timelines)):
            objects.restore_external_content()
        shared.decide_refs()
        decisions = [shared, *_decide_worktrees(worktree_timelines, shared, objects)]
    elif FORMAT_KEY in timeline.directory.current.state:  # a worktree that stays prevents the deletion
        decisions = _decide_worktrees(worktree_timelines, shared, objects)
        restore_whole_directory(timeline, objects)
    else:  # the worktrees need the objects
        restore_whole_directory(timeline, objects)
        decisions = _decide_worktrees(worktree_timelines, shared, objects)
    shared.reject_colliding_names()
    for decision in decisions:
        decision.decide_checkout(shared)
    shared.reject_colliding_names()  # again, with the branches that a checkout keeps
    for decision in decisions:
        DecisionWriter(decision, objects).write_decision()


def _decide_worktrees(timelines: list[GitTimeline], shared: Decision, objects: ObjectStore) -> list[Decision]:
    """Resolve the worktrees that are created or deleted, and return a decision for each of the others."""
    decisions = []
    for timeline in timelines:
        directory = timeline.directory
        with _skip_on_error(directory):
            if FORMAT_KEY in timeline.state.own_changes:
                restore_whole_directory(timeline, objects)
            elif FORMAT_KEY in directory.current.state:
                decision = Decision(timeline, objects)
                decision.decide_refs()
                decisions.append(decision)
            else:  # another actor has removed it
                for path in directory.paths_by_node.values():
                    directory.keep_path(path)
        if directory.skip_reason is not None:
            shared.keep_checked_out_branches(directory.current.state, is_busy=True)
    return decisions


def _check_foreign_replacement(timeline: GitTimeline) -> None:
    """Raise DirectorySkippedError if another actor has deleted the repository, or migrated its refs out-of-band."""
    directory = timeline.directory
    history = directory.targets.history
    if timeline.is_unrecorded_write(directory.current.get_node(TABLE_LIST)) and directory.list_paths(GitPathKind.REFS):
        raise DirectorySkippedError(RepositoryChanged(history.get_actor(OUT_OF_BAND_STEP)))
    change = timeline.state.find_foreign_change([FORMAT_KEY], timeline.start)
    if change is not None and change.after is None:
        raise DirectorySkippedError(RepositoryChanged(history.get_actor(change.run.step_id)))


def _discard_file_conflicts(directory: GitDirectory) -> None:
    """Git's own files are judged by what they hold. One that another actor also wrote stays, even with `--force`."""
    targets = directory.targets
    for node, kind in directory.kinds_by_node.items():
        if kind is GitPathKind.OTHER:
            continue
        targets.conflicts.pop(node, None)
        if kind is GitPathKind.LOCK and targets.versions.get(node) is not None:
            targets.versions[node] = None
        elif node in targets.versions and (targets.options.force or targets.options.merge):
            net_transitions = targets.scope.compute_net_transitions(targets.history, node, targets.first_seqs[node])
            if any(map(targets.scope.is_foreign, net_transitions)):
                targets.discard_target(node)


def _list_valid_snapshots(timelines: list[GitTimeline]) -> list[GitSnapshot]:
    """Return the states whose objects will exist: the current one, and the one in which the scope deleted them all."""
    snapshots = [timeline.directory.current for timeline in timelines]
    repository = timelines[0].directory
    for transition in repository.targets.history.get_transitions(repository.get_node(b"objects")):
        if transition.before is not None and repository.targets.scope.is_own(transition):
            snapshots += [timeline.read_snapshot((transition.step_id, False)) for timeline in timelines]
    return snapshots


def _check_content(directory: GitDirectory, kinds: set[GitPathKind]) -> None:
    """Raise DirectorySkippedError if the target of a file of one of `kinds` is unavailable."""
    targets = directory.targets
    for node, kind in directory.kinds_by_node.items():
        version = targets.versions.get(node)
        if version is None or version.missing_reason is None or targets.is_current_version(node, version):
            continue
        if kind in kinds:
            reason = RepositoryContentMissing(targets.tree.get_path(node), version.missing_reason)
            raise DirectorySkippedError(reason, is_failure=True)
