"""Return a git directory to one moment, because the scope created it, deleted it or changed its format."""

from turnback.restore.git.paths import GitPathKind, classify_git_path
from turnback.restore.git.reasons import EarlierChangesSkipped
from turnback.restore.git.snapshot import FORMAT_KEY, GitSnapshot
from turnback.restore.history.versions import Version, is_directory
from turnback.restore.planning.git.directory import DirectorySkippedError, GitDirectory
from turnback.restore.planning.git.object_store import ObjectStore, resolve_object_files
from turnback.restore.planning.git.timeline import GitTimeline
from turnback.restore.reasons import RepositoryChanged, RepositoryObjectsPruned, RepositorySettingChanged


def restore_whole_directory(timeline: GitTimeline, objects: ObjectStore) -> None:
    """Set the targets of git's own files, or raise DirectorySkippedError if that would lose another actor's change."""
    directory = timeline.directory
    targets = directory.targets
    format_position = timeline.state.own_changes[FORMAT_KEY][0].run.position
    if foreign_run := timeline.find_foreign_run(format_position):
        raise DirectorySkippedError(RepositoryChanged(targets.history.get_actor(foreign_run.step_id)))
    # If another actor used the repository before the scope deleted it, it returns as it was when it was deleted.
    earlier_run = timeline.find_foreign_run(timeline.start, format_position)
    snapshot = timeline.read_snapshot(timeline.start if earlier_run is None else format_position)
    if FORMAT_KEY not in snapshot.state:
        _check_deletion(timeline, snapshot)
    _copy_snapshot(timeline, snapshot)
    target = directory.read_target()
    if target.state.get(FORMAT_KEY) != snapshot.state.get(FORMAT_KEY):
        raise DirectorySkippedError(RepositorySettingChanged(target.get_node(b"config").path))
    if FORMAT_KEY not in snapshot.state:
        return
    if not _is_complete(directory, target, objects):
        raise DirectorySkippedError(RepositoryObjectsPruned())
    if earlier_run and any(
        chains.has_own_change_before(format_position) for chains in (timeline.state, timeline.staged)
    ):
        targets.conflicts[directory.root] = EarlierChangesSkipped(targets.history.get_actor(earlier_run.step_id))


def _check_deletion(timeline: GitTimeline, snapshot: GitSnapshot) -> None:
    """Raise DirectorySkippedError if a file that is not git's own would remain in the deleted directory."""
    directory = timeline.directory
    for child in directory.list_descendants():
        if child.skip_reason is not None:
            raise DirectorySkippedError(child.skip_reason)
    target = directory.read_target()
    for path, version in _list_existing_entries(directory):
        is_new = snapshot.get_version(path) is None or timeline.is_unrecorded_write(target.get_node(path))
        if is_new and classify_git_path(path) is GitPathKind.OTHER and not is_directory(version):
            raise DirectorySkippedError(RepositorySettingChanged(target.get_node(path).path))


def _list_existing_entries(directory: GitDirectory) -> list[tuple[bytes, Version]]:
    """Include the entries of directories that are to be deleted, which `walk_entries` would not enter."""
    nodes = directory.targets.history.walk_subtree(directory.targets.tree, directory.root)
    versions = ((node, directory.targets.get_target_version(node)) for node in nodes)
    return [(directory.get_relative_path(node), version) for node, version in versions if version is not None]


def _copy_snapshot(timeline: GitTimeline, snapshot: GitSnapshot) -> None:
    directory = timeline.directory
    is_deleted = FORMAT_KEY not in snapshot.state
    object_formats = {item.state.get(FORMAT_KEY, b"").partition(b" ")[2] for item in (snapshot, directory.current)}
    keeps_objects = len(object_formats) == 1
    if keeps_objects:
        resolve_object_files(directory)
    target = directory.read_target()
    paths = {*directory.paths_by_node.values(), *(path for path, _ in _list_existing_entries(directory))}
    for path in paths:
        kind = classify_git_path(path)
        version = snapshot.get_version(path)
        if is_deleted and (snapshot.get_version(b"") is None or timeline.is_unrecorded_write(target.get_node(path))):
            directory.set_version(path, None)
            directory.targets.conflicts.pop(target.get_node(path), None)
        elif kind is GitPathKind.OBJECTS and (keeps_objects or (version is None and not directory.current.state)):
            continue
        elif kind is not GitPathKind.OTHER:
            directory.set_version(path, None if kind is GitPathKind.LOCK else version)


def _is_complete(directory: GitDirectory, target: GitSnapshot, objects: ObjectStore) -> bool:
    names = [name for name in target.state if name == b"HEAD" or name.startswith(b"refs/")]
    object_ids = {*map(target.state.__getitem__, names), *target.list_logged_ids(b"HEAD")}
    if not objects.are_complete(object_ids):
        return False
    if directory.get_node(b"objects") in directory.targets.first_seqs:
        return True  # the blobs were deleted together with the index
    entries = {entry for entry, _ in target.index.entries} - {entry for entry, _ in directory.current.index.entries}
    return objects.are_present({entry.object_id for entry in entries if entry.needs_object and entry.path})
