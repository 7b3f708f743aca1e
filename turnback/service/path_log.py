"""The operations `path_log` and `blame`."""

import dataclasses
import itertools
import os
from collections.abc import Iterable, Iterator

from turnback.protocol import replies, requests
from turnback.restore.diff.blame import blame_file
from turnback.restore.diff.changes import PathChange
from turnback.restore.diff.merge import MAX_TEXT_BYTES, is_text
from turnback.restore.errors import FileTooLargeError
from turnback.restore.git.paths import is_index_refresh
from turnback.restore.history.file_history import PathRecord, PathRecordFinder
from turnback.restore.history.path_lookup import require_known_paths
from turnback.restore.history.timeline import Ownership, get_ownership
from turnback.restore.history.versions import build_version, is_regular_file
from turnback.service.context import RequestContext
from turnback.service.session_names import shorten_session_names
from turnback.service.steps import StepNames
from turnback.service.workspace import HistorySnapshot
from turnback.store.errors import TurnbackError
from turnback.store.records import ChangeRecord, ExchangeRecord, StepRecord
from turnback.store.storage.checkpoint import build_path_index
from turnback.store.storage.images import make_stat_only_image


@dataclasses.dataclass
class _LoggedChange(PathChange):
    """One step's net change to one path."""

    renamed_from: bytes = b""
    program: str = ""


def handle_path_log(context: RequestContext, request: requests.PathLogRequest) -> replies.PathLogReply:
    """Return the newest `limit` changes at or below `paths`, across renames, oldest first."""
    paths = [requests.parse_workspace_path(path) for path in request.paths]
    _ensure_path_index(context)
    with context.workspace.open_snapshot() as snapshot:
        entries = _iter_entries(snapshot, paths, request.session)
        page = list(itertools.islice(entries, request.limit))
        if not page:
            require_known_paths(snapshot.reader, paths, ())
        return {
            "changes": page[::-1],
            "more": next(entries, None) is not None,
            "short_sessions": shorten_session_names(snapshot.timeline.sessions, {entry["session"] for entry in page}),
        }


def _ensure_path_index(context: RequestContext) -> None:
    """A store that was migrated from format 1 gets its index on first use."""
    store = context.workspace.store
    with store.database.read() as transaction:
        if transaction.metadata.has_path_index:
            return
    store.edit(build_path_index)


def _iter_entries(snapshot: HistorySnapshot, paths: list[bytes], session: str | None) -> Iterator[replies.PathLogEntry]:
    names = StepNames(snapshot)
    lineage = snapshot.timeline.get_lineage(session) if session else None
    for step_id, records in itertools.groupby(
        PathRecordFinder(snapshot.transaction, paths), lambda record: record.step_id
    ):
        step = snapshot.transaction.steps.find(step_id)
        if step is None or get_ownership(step, lineage) is Ownership.FOREIGN:
            continue
        for change in reversed(_compute_net_changes(snapshot, sorted(records, key=lambda record: record.seq))):
            yield _build_entry(change, step, names)


def _compute_net_changes(snapshot: HistorySnapshot, records: Iterable[PathRecord]) -> list[_LoggedChange]:
    """Merge one step's `records`, oldest first. A rename is one change, and temporary files are omitted."""
    changes: dict[bytes, _LoggedChange] = {}
    for record in records:
        if isinstance(record, ChangeRecord):
            change = changes.setdefault(record.path, _LoggedChange(record.path, build_version(record.pre_image)))
            change.after = build_version(record.post_image)
            change.renamed_from = record.renamed_from or change.renamed_from
            change.program = record.program
        else:
            _merge_exchange(changes, record)
    reader = snapshot.reader
    rename_sources = {change.renamed_from for change in changes.values() if change.after is not None}
    return [
        change
        for change in changes.values()
        if (change.renamed_from and change.after is not None)
        or not (
            (change.after is None and change.path in rename_sources)
            or reader.are_versions_equal(change.before, change.after)
            or is_index_refresh(reader, change.path, change.before, change.after)
        )
    ]


def _merge_exchange(changes: dict[bytes, _LoggedChange], record: ExchangeRecord) -> None:
    moves = [
        (record.source, record.target, record.source_signature),
        (record.target, record.source, record.target_signature),
    ]
    for old_path, new_path, signature in moves:
        if signature is None:
            continue
        change = changes.setdefault(new_path, _LoggedChange(new_path))
        change.program = record.program
        source = changes.get(old_path)
        if source is not None and source.before is None and not source.renamed_from:  # a temporary file
            change.after = changes.pop(old_path).after
        else:
            change.after = build_version(make_stat_only_image(signature))
            change.renamed_from = old_path


def _build_entry(change: _LoggedChange, step: StepRecord, names: StepNames) -> replies.PathLogEntry:
    is_rename = bool(change.renamed_from) and change.after is not None
    return {
        "path": os.fsdecode(change.path),
        "kind": "renamed" if is_rename else change.kind,
        "old_path": os.fsdecode(change.renamed_from) if is_rename else None,
        "directory": change.is_directory,
        "step": names.find_name(step),
        "point": names.get_point_name(step),
        "session": step.owners[0].session if step.owners else None,
        "restore": step.restore.command if step.restore else None,
        "program": "turnback" if step.restore else change.program or None,
        "time": step.time,
    }


def handle_blame(context: RequestContext, request: requests.BlameRequest) -> replies.BlameReply:
    """Return each current line of a text file with the step that last wrote it, and the details of those steps."""
    path = requests.parse_workspace_path(request.path)
    _ensure_path_index(context)
    with context.workspace.open_snapshot() as snapshot:
        _require_text_file(snapshot, path)
        names = StepNames(snapshot)
        steps: dict[str, replies.BlameStepEntry] = {}
        lines: list[replies.BlameLineEntry] = []
        for number, (text, step) in enumerate(blame_file(snapshot.reader, path), start=1):
            name = names.find_name(step) if step else None
            if step and name and name not in steps and (turn := names.find_turn(step)):
                steps[name] = {"prompt": turn.label, "session": turn.session, "time": step.time}
            lines.append(
                {"line": number, "step": name, "text": text.removesuffix(b"\n").decode(errors="surrogateescape")}
            )
        return {"lines": lines, "steps": steps}


def _require_text_file(snapshot: HistorySnapshot, path: bytes) -> None:
    version = snapshot.reader.get_current_version(path)
    name = os.fsdecode(path or b".")
    if version is None or not is_regular_file(version):
        state = "does not exist" if version is None else "is not a regular file"
        raise TurnbackError(f"{name!r} {state}; `turnback log PATH` lists its history", code="not_a_file")
    if version.signature.size > MAX_TEXT_BYTES:
        raise FileTooLargeError(version.signature.size, MAX_TEXT_BYTES)
    if not is_text(snapshot.reader.read_bytes(version)):
        raise TurnbackError(
            f"{name!r} is binary, so it has no lines; `turnback log PATH` lists its history", code="binary_file"
        )
