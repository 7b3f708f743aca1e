"""The operations `changes`, `diff` and `show`."""

import base64
import os

from turnback.protocol import replies, requests
from turnback.protocol.requests import parse_workspace_path
from turnback.restore.diff.changes import PathChange
from turnback.restore.errors import ContentUnavailableError
from turnback.restore.git.ignore import IgnoreRules
from turnback.restore.git.paths import find_git_directory
from turnback.restore.history.path_lookup import find_version_at, require_known_paths
from turnback.restore.history.points import Point
from turnback.restore.history.versions import Version
from turnback.service.context import RequestContext
from turnback.service.patches import PatchBuilder, load_ignore_rules
from turnback.service.points import resolve_point
from turnback.service.selection import Selection, select_steps
from turnback.service.turn_changes import compute_step_changes
from turnback.service.workspace import HistorySnapshot
from turnback.store.errors import TurnbackError
from turnback.store.linux.paths import is_within
from turnback.store.records import BLOCK_BYTES

_MAX_SHOW_BLOCKS = (4 << 20) // BLOCK_BYTES


def handle_changes(context: RequestContext, request: requests.ChangesRequest) -> replies.ChangesReply:
    """List the changed paths, each with the ignored directory that contains it."""
    with context.workspace.open_snapshot() as snapshot:
        selection, changes = _select_changes(snapshot, request, with_content=False)
        ignore_rules = load_ignore_rules(snapshot.reader, changes)
        return {
            "turn": selection.turn.number if selection.turn else None,
            "changes": [_build_change_entry(change, ignore_rules) for change in changes],
            "later_sessions": selection.later_sessions,
        }


def _build_change_entry(change: PathChange, ignore_rules: IgnoreRules) -> replies.ChangeEntry:
    ignored_root = ignore_rules.find_ignored_root(change.path, is_directory=change.is_directory)
    return {
        "path": os.fsdecode(change.path),
        "kind": change.kind,
        "directory": change.is_directory,
        "ignored": os.fsdecode(ignored_root) if ignored_root else None,
    }


def handle_diff(context: RequestContext, request: requests.DiffRequest) -> replies.DiffReply:
    """Format the changes as a git patch. A path that is not included is listed in `omitted`."""
    with context.workspace.open_snapshot() as snapshot:
        selection, changes = _select_changes(snapshot, request, with_content=True)
        builder = PatchBuilder(snapshot.reader)
        if not request.ignored:
            changes = _omit_ignored_directories(snapshot, changes, request.paths, builder)
        patch = builder.format_changes(changes)
    return {
        "turn": selection.turn.number if selection.turn else None,
        "patch": patch.decode(errors="surrogateescape"),
        "omitted": builder.omitted,
        "later_sessions": selection.later_sessions,
    }


def _omit_ignored_directories(
    snapshot: HistorySnapshot, changes: list[PathChange], request_paths: list[str], builder: PatchBuilder
) -> list[PathChange]:
    """Single ignored files stay, and so does an ignored directory that one of `request_paths` is at or below."""
    ignore_rules = load_ignore_rules(snapshot.reader, changes)
    prefixes = [parse_workspace_path(path) for path in request_paths]
    retained = []
    for change in changes:
        root = (
            None
            if find_git_directory(change.path)
            else ignore_rules.find_ignored_root(change.path, is_directory=change.is_directory)
        )
        if root and root != change.path and not any(is_within(prefix, root) for prefix in prefixes):
            builder.omit_path(root, "an ignored directory; name it, or add --ignored", "ignored")
        else:
            retained.append(change)
    return retained


def _select_changes(
    snapshot: HistorySnapshot, request: requests.RangeRequestBase, *, with_content: bool
) -> tuple[Selection, list[PathChange]]:
    selection = select_steps(snapshot, request)
    path_prefixes = [parse_workspace_path(path) for path in request.paths]
    changes = compute_step_changes(snapshot, selection.steps, path_prefixes, with_content=with_content)
    require_known_paths(snapshot.reader, path_prefixes, {change.path for change in changes})
    return selection, changes


def handle_show(context: RequestContext, request: requests.ShowRequest) -> replies.ShowReply:
    """Return up to 4 MiB, from `offset`, of the content that a file had at the end of a turn."""
    with context.workspace.open_snapshot() as snapshot:
        version = _find_file_version(snapshot, request.path, resolve_point(snapshot, request.turn))
        first_block, offset_in_block = divmod(request.offset, BLOCK_BYTES)
        if version.content is None:  # a symlink or a special file
            data = snapshot.reader.read_bytes(version)
        else:
            indexes = range(first_block, min(first_block + _MAX_SHOW_BLOCKS, version.content.block_count))
            data = b"".join(snapshot.reader.read_blocks(version.content, indexes))
    return {"data": base64.b64encode(data[offset_in_block:]).decode(), "size": version.signature.size}


def _find_file_version(snapshot: HistorySnapshot, path: str, point: Point) -> Version:
    snapshot.timeline.require_reachable(point.end_position, None)
    version = find_version_at(snapshot.timeline, snapshot.reader, parse_workspace_path(path), point)
    if version is None or version.signature.is_directory:
        state = "absent" if version is None else "a directory"
        raise TurnbackError(f"{path!r} was {state} at {point.format_end()}; name a file", code="not_a_file")
    if version.missing_reason is not None:
        message = f"cannot show {path!r}: {version.missing_reason.format_message()}"
        raise TurnbackError(message, code=ContentUnavailableError.code)
    return version
