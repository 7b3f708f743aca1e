"""The operations `restore`, `undo`, `redo`, `revert` and `rollback`: plan, log the intent, apply, report."""

import os

import msgspec

from turnback.protocol import replies, requests
from turnback.protocol.errors import BadRequestError, SyncFailedError
from turnback.restore.apply import apply_plan
from turnback.restore.history.path_lookup import require_known_paths
from turnback.restore.history.points import START
from turnback.restore.plan import Plan
from turnback.restore.planning.commands import PreparedRestore, RestoreCommands
from turnback.restore.planning.hunks import Hunk, list_hunks
from turnback.restore.planning.scope import NO_FILE_USES, PlanOptions, ProcessFiles
from turnback.restore.reasons import HistoryCorrupted, Reason, RedoSuperseded
from turnback.restore.report import RestoreReport, preview_plan
from turnback.service.context import RequestContext
from turnback.service.disk_space import reclaim_restore_space
from turnback.service.evictions import require_no_evicted_turns, take_eviction_notes
from turnback.service.external_repository import list_external_repository_notes
from turnback.service.file_uses import begin_file_use_scan
from turnback.service.notices import queue_notice
from turnback.service.points import resolve_point
from turnback.service.retry import build_retry_arguments
from turnback.service.steps import list_foreign_sessions
from turnback.service.workspace import HistorySnapshot, OpenWorkspace
from turnback.store.linux.files import NO_SPACE_ERRNOS
from turnback.store.linux.paths import iter_ancestors
from turnback.store.records import ChangeRecord, ExchangeRecord, Owner, RestoreInfo, StepRecord
from turnback.store.store import SyncFailure

_TURN_REQUEST_TYPES = (requests.RestoreRequest, requests.RevertRequest)


def handle_restore(context: RequestContext, request: requests.RestoreRequestBase) -> replies.RestoreReply:
    """Run or preview a restore. No step may be open, and nothing else may use the recorder until this returns."""
    _validate_options(request)
    workspace = context.workspace
    if not request.dry_run and workspace.store.disk_space.may_limit_restore():
        _reclaim_space(workspace, request)
    sync_failure = step = None
    finish_file_use_scan = context.finish_file_use_scan or begin_file_use_scan(context)
    with workspace.open_snapshot() as snapshot:
        file_uses = finish_file_use_scan()  # first, because closing a file releases this process's record locks on it
        context.before_planning()
        prepared = _prepare_restore(snapshot, request, file_uses)
        if prepared is None:
            require_no_evicted_turns(snapshot, request)
        plan = prepared.plan if prepared else Plan()
        plan.absent_path_parents = snapshot.reader.absent_path_parents  # also from the turns that `undo` has skipped
        context.after_planning(plan)
        require_known_paths(snapshot.reader, _parse_paths(request), {action.path for action in plan.actions})
        # A plan with only conflicts is not recorded, so that the same command with --force selects the same turn.
        is_recorded = not request.dry_run and bool(plan.actions or not plan.has_diagnostics)
        if prepared is None or not is_recorded:
            report = preview_plan(plan)
        else:
            context.before_apply(plan)
            step, report = _apply_restore(context, snapshot, request, prepared)
            context.after_apply(report)
            sync_failure = workspace.sync_store()
        if snapshot.transaction.found_corruption:
            report.failures[b""] = HistoryCorrupted()
        report.notes += list_external_repository_notes(snapshot, request, prepared)
        later_sessions = _list_later_sessions(snapshot, request)
        hunks = list_hunks(plan, snapshot.reader) if request.hunks else []
        redo_obstacle = _find_redo_obstacle(snapshot, request) if prepared is None else None
        report.notes += filter(None, [redo_obstacle])
    _release_memory(workspace, plan)
    reply = _build_reply(request, prepared, plan, report, step)
    if request.hunks:
        reply["hunks"] = list(map(_build_hunk_entry, hunks))
    if later_sessions:
        reply["later_sessions"] = later_sessions
    reply["notes"] += take_eviction_notes(workspace.store, request)
    if redo_obstacle is not None or (prepared is not None and (report.conflicts or report.failures)):
        reply["retry"] = build_retry_arguments(request, prepared, is_recorded=is_recorded and prepared is not None)
        if isinstance(request, requests.UndoRequest) and not request.dry_run:
            reply["next_undo"] = _summarize_next_undo(workspace, request)
    if sync_failure is not None:
        _add_sync_failure(reply, sync_failure)
    return reply


def _release_memory(workspace: OpenWorkspace, plan: Plan) -> None:
    """The reply for a subtree is long, and the records that planning has read are no longer needed."""
    if any(action.subtree for action in plan.actions):
        workspace.store.database.unmap_pages()


def _validate_options(request: requests.RestoreRequestBase) -> None:
    if request.by_model and (request.session is None or request.force or request.all):
        raise BadRequestError("a model can restore only its own session's changes, and cannot force")
    if request.all + request.all_sessions + (request.session is not None) > 1:
        raise BadRequestError("--all, --all-sessions and --session exclude each other; give one of them")
    if request.hunks and not request.dry_run:
        raise BadRequestError("`hunks` lists the parts of a plan, so it needs `dry_run`")
    if request.hunk_ids is not None and request.resume:
        raise BadRequestError("--patch and --resume exclude each other; give one of them")
    if request.resume and not isinstance(request, requests.UndoRequest | requests.RedoRequest):
        raise BadRequestError(f"`resume` applies to undo and redo, not to {request.op}")


def _find_redo_obstacle(snapshot: HistorySnapshot, request: requests.RestoreRequestBase) -> RedoSuperseded | None:
    if not isinstance(request, requests.RedoRequest) or request.resume:
        return None
    commands = _create_commands(snapshot, request)
    return None if commands is None else commands.find_redo_obstacle()


def _summarize_next_undo(workspace: OpenWorkspace, request: requests.UndoRequest) -> str | None:
    """Return the summary of the restore that `undo` would run now, without the options that resume `request`."""
    with workspace.open_snapshot() as snapshot:
        prepared = _prepare_restore(
            snapshot, msgspec.structs.replace(request, force=False, merge=False, resume=False, hunk_ids=None)
        )
    return None if prepared is None else prepared.summary


def _reclaim_space(workspace: OpenWorkspace, request: requests.RestoreRequestBase) -> None:
    """Plan once only to estimate the space. Eviction invalidates that plan."""
    with workspace.open_snapshot() as snapshot:
        prepared = _prepare_restore(snapshot, request)
        turn = resolve_point(snapshot, request.turn).turn if isinstance(request, _TURN_REQUEST_TYPES) else None
    if prepared is not None:
        reclaim_restore_space(workspace, prepared, turn.number if turn else 0)


def _list_later_sessions(snapshot: HistorySnapshot, request: requests.RestoreRequestBase) -> list[str]:
    """Return the sessions whose later changes a `restore` leaves, unless it names whose changes to undo."""
    if not isinstance(request, requests.RestoreRequest) or request.session is not None or request.all:
        return []
    point = resolve_point(snapshot, request.turn)
    lineage = None if request.all_sessions or point is START else snapshot.timeline.find_default_lineage(point)
    steps = snapshot.transaction.steps.iter_range(point.begin_position if request.before else point.end_position)
    return [] if lineage is None else list_foreign_sessions(snapshot, steps, lineage)


def _parse_paths(request: requests.RestoreRequestBase) -> frozenset[bytes]:
    request_paths = request.paths if isinstance(request, _TURN_REQUEST_TYPES) else []
    return frozenset(map(requests.parse_workspace_path, request_paths))


def _create_commands(
    snapshot: HistorySnapshot, request: requests.RestoreRequestBase, file_uses: ProcessFiles = NO_FILE_USES
) -> RestoreCommands | None:
    """Return None for a model whose session has no history."""
    if request.by_model and request.session not in snapshot.timeline.sessions:
        return None
    paths = _parse_paths(request)
    options = PlanOptions(
        paths=frozenset() if b"" in paths else paths,  # the root selects every path, as the empty set does
        force=request.force,
        merge=request.merge,
        keep_git=request.keep_git,
        hunk_ids=None if request.hunk_ids is None else frozenset(request.hunk_ids),
        file_uses=file_uses.uses,
        find_open_paths=file_uses.find_open_paths,
        allows_subtrees=not request.hunks,
    )
    return RestoreCommands(
        snapshot.timeline,
        snapshot.reader,
        options,
        request.session,
        all_actors=request.all,
        all_sessions=request.all_sessions,
    )


def _prepare_restore(
    snapshot: HistorySnapshot, request: requests.RestoreRequestBase, file_uses: ProcessFiles = NO_FILE_USES
) -> PreparedRestore | None:
    """Return None if there is nothing to restore."""
    commands = _create_commands(snapshot, request, file_uses)
    if commands is None:
        return None
    if request.resume:
        return commands.prepare_resume(request.op)
    match request:
        case requests.RestoreRequest():
            return commands.prepare_restore(resolve_point(snapshot, request.turn), before=request.before)
        case requests.RevertRequest():
            return commands.prepare_revert(resolve_point(snapshot, request.turn))
        case requests.RollbackRequest():
            return commands.prepare_rollback(request.count)
        case requests.RedoRequest():
            return commands.prepare_redo()
        case _:
            return commands.prepare_undo(by_model=request.by_model)


def _apply_restore(
    context: RequestContext, snapshot: HistorySnapshot, request: requests.RestoreRequestBase, prepared: PreparedRestore
) -> tuple[StepRecord, RestoreReport]:
    """Apply the plan as one recorded step, so that the restore can be reversed too."""
    recorder = context.workspace.recorder
    restore_info = prepared.restore_info
    step = recorder.begin_step(_get_step_owners(context.workspace, request, prepared), restore_info)
    report = apply_plan(prepared.plan, recorder, snapshot.reader, step, context.report_progress)
    restore_info.finished = True
    restore_info.unrestored_count = len(report.conflicts) + len(report.failures)
    _retain_unrestored_records(snapshot, prepared, report)
    restore_info.written_count = len(report.written_paths)
    restore_info.deleted_count = len(report.removed_paths)
    recorder.end_step(step)
    recorder.post_images.read_pending(recorder.post_images.pending_count)
    if request.notify and not request.by_model:
        session_names = _find_affected_sessions(snapshot, step, restore_info)
        queue_notice(context.workspace, session_names, _list_notice_paths(report, prepared.plan))
    return step, report


def _retain_unrestored_records(snapshot: HistorySnapshot, prepared: PreparedRestore, report: RestoreReport) -> None:
    """Keep the records of the paths whose actions failed in effect, so that the next `rollback` selects them again."""
    plan = prepared.plan
    failed_paths = {*report.conflicts, *report.failures} - {*plan.conflicts, *plan.failures}

    def is_undone(seq: int) -> bool:
        record = snapshot.transaction.records.find(seq)
        if isinstance(record, ExchangeRecord):
            return record.source not in failed_paths
        return not isinstance(record, ChangeRecord) or record.path not in failed_paths

    if failed_paths:
        prepared.restore_info.undone_record_seqs = list(filter(is_undone, prepared.restore_info.undone_record_seqs))


def _get_step_owners(
    workspace: OpenWorkspace, request: requests.RestoreRequestBase, prepared: PreparedRestore
) -> tuple[Owner, ...]:
    if prepared.session is None or prepared.restore_info.all_actors:
        return ()
    # A model's restore is part of its turn. Its undo or redo is not, because the next undo would reverse that.
    is_in_turn = request.by_model and not isinstance(request, requests.UndoRequest | requests.RedoRequest)
    return (Owner(prepared.session, workspace.sessions[prepared.session].last_turn if is_in_turn else 0),)


def _find_affected_sessions(snapshot: HistorySnapshot, step: StepRecord, restore_info: RestoreInfo) -> set[str]:
    steps = [step, *snapshot.timeline.list_undone_steps(restore_info)]
    return {owner.session for affected_step in steps for owner in affected_step.owners}


def _list_notice_paths(report: RestoreReport, plan: Plan) -> list[bytes]:
    """List the paths that are not ignored, and then the root of each ignored tree."""
    paths = [path for path in (*report.written_paths, *report.removed_paths) if path]
    if plan.ignored_roots:
        paths = [path for path in paths if plan.ignored_roots.isdisjoint([path, *iter_ancestors(path)])]
    return [*sorted(paths), *sorted(plan.ignored_roots)]


def _build_reply(
    request: requests.RestoreRequestBase,
    prepared: PreparedRestore | None,
    plan: Plan,
    report: RestoreReport,
    step: StepRecord | None,
) -> replies.RestoreReply:
    reply: replies.RestoreReply = {
        "written": [_decode_path(path) for path in sorted(report.written_paths)],
        "deleted": [_decode_path(path) for path in sorted(report.removed_paths)],
        "conflicts": _build_problem_entries(report.conflicts, plan.ignored_problem_roots),
        "failed": _build_problem_entries(report.failures, plan.ignored_problem_roots),
        "merged": [_decode_path(path) for path in sorted(plan.merged_paths) if path in report.written],
        "ignored": [_decode_path(path) for path in sorted(plan.ignored_roots)],
        "notes": [note.format_message() for note in report.notes],
        "summary": prepared.summary if prepared else None,
        "session": prepared.session if prepared and not prepared.restore_info.all_actors else request.session,
        "way_back": prepared.inverse_command if prepared else None,
        "mutations": len(prepared.mutations) - prepared.count_remaining_mutations() if prepared else 0,
        "dry_run": request.dry_run,
    }
    if step is not None and reply["way_back"] is None:
        reply["step"] = f"@{step.id}"
    return reply


def _build_hunk_entry(hunk: Hunk) -> replies.HunkEntry:
    return {
        "path": _decode_path(hunk.path),
        "description": hunk.description,
        "patch": hunk.patch.decode(errors="surrogateescape"),
        "parts": {part_id: patch.decode(errors="surrogateescape") for part_id, patch in hunk.parts.items()},
    }


def _decode_path(path: bytes) -> str:
    return os.fsdecode(path or b".")


def _build_problem_entries(
    reasons_by_path: dict[bytes, Reason], ignored_roots: dict[bytes, bytes]
) -> list[replies.ProblemEntry]:
    entries = []
    for path, reason in sorted(reasons_by_path.items()):
        entry: replies.ProblemEntry = {
            "path": _decode_path(path),
            "reason": reason.format_message(),
            "code": reason.code,
            "remedies": [remedy.value for remedy in reason.remedies],
        }
        if path in ignored_roots:
            entry["ignored"] = _decode_path(ignored_roots[path])
        entries.append(entry)
    return entries


def _add_sync_failure(reply: replies.RestoreReply, failure: SyncFailure) -> None:
    """The files have been restored, so the caller still needs the reply. A full disk is only a warning."""
    reply["sync_error"] = failure.message
    if failure.errno not in NO_SPACE_ERRNOS:
        reply["failed"].append({"path": ".", "reason": failure.message, "code": SyncFailedError.code, "remedies": []})
