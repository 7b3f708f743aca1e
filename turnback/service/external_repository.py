"""Report the commits that a restore cannot undo, because the workspace's git directory lies outside it."""

import os
from pathlib import Path

from turnback.protocol import requests
from turnback.restore.history.points import START
from turnback.restore.history.reader import READ_ERRORS, log_read_error
from turnback.restore.history.versions import is_directory
from turnback.restore.planning.commands import PreparedRestore
from turnback.restore.reasons import ExternalRepositoryChanged
from turnback.service.points import resolve_point
from turnback.service.workspace import HistorySnapshot

_GIT_FILE_PREFIX = b"gitdir: "
_MAX_GIT_FILE_BYTES = 8192
# A commit, reset or checkout in a worktree writes at least one of these files in the worktree's own git directory.
_HEAD_FILES = ("HEAD", "logs/HEAD", "reftable/tables.list")


def list_external_repository_notes(
    snapshot: HistorySnapshot, request: requests.RestoreRequestBase, prepared: PreparedRestore | None
) -> list[ExternalRepositoryChanged]:
    """Return a note if HEAD has moved in such a repository since the oldest turn that is to be undone began."""
    begin_time = _find_begin_time(snapshot, request, prepared)
    if begin_time is None:
        return []
    try:
        git_directory = _find_external_git_directory(snapshot, Path(snapshot.workspace.path))
        if git_directory is None:
            return []
        head_files = filter(Path.exists, map(git_directory.joinpath, _HEAD_FILES))
        last_change_time = max((path.stat().st_mtime for path in head_files), default=0)
    except READ_ERRORS as error:
        log_read_error("examining the workspace's git directory", error)
        return []
    return [ExternalRepositoryChanged(os.fsencode(git_directory))] if last_change_time > begin_time else []


def _find_begin_time(
    snapshot: HistorySnapshot, request: requests.RestoreRequestBase, prepared: PreparedRestore | None
) -> float | None:
    """Steps do not show this time: a turn may commit before its first recorded change, or do nothing but commit."""
    turns = snapshot.transaction.turns
    turn = None
    match request:
        case requests.RevertRequest(paths=[]) | requests.RestoreRequest(paths=[]):
            point = resolve_point(snapshot, request.turn)
            is_after_turn = isinstance(request, requests.RestoreRequest) and not request.before and point.step is None
            if point is not START and not (is_after_turn and point.turn):
                return point.time
            turn = next(turns.iter_range(point.turn.number + 1 if point.turn else 0), None)
        case requests.UndoRequest() if prepared is None:
            turn = next(turns.iter_reversed(), None)
        case requests.UndoRequest() if prepared is not None:
            steps = snapshot.timeline.find_steps(prepared.restore_info.undone_step_ids)
            turn = turns.get(min((owner.turn for step in steps for owner in step.owners if owner.turn), default=0))
    return None if turn is None else turn.time


def _find_external_git_directory(snapshot: HistorySnapshot, root: Path) -> Path | None:
    """Return the git directory of a linked worktree or submodule at `root`, or of a repository that contains `root`."""
    version = snapshot.reader.get_current_version(b".git")  # not by path, which would go through the mount
    if version is not None:
        if is_directory(version) or version.signature.size > _MAX_GIT_FILE_BYTES:
            return None
        return _parse_git_file(snapshot.reader.read_bytes(version), root, root)
    for directory in root.parents:
        git_path = directory / ".git"
        if git_path.is_dir():
            return git_path
        if git_path.is_file():
            with git_path.open("rb") as git_file:
                return _parse_git_file(git_file.read(_MAX_GIT_FILE_BYTES), directory, root)
    return None


def _parse_git_file(content: bytes, directory: Path, root: Path) -> Path | None:
    """Return the git directory that a `.git` file or symlink in `directory` names, unless it is within `root`."""
    target = os.fsdecode(content.removeprefix(_GIT_FILE_PREFIX).rstrip(b"\r\n"))
    git_directory = Path(os.path.normpath(directory / target))
    return None if git_directory.is_relative_to(root) else git_directory
