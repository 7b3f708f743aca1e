"""The operations `log` and `sessions`."""

import bisect
import itertools
import os

from turnback.protocol import replies, requests
from turnback.restore.history.timeline import is_late_step
from turnback.service.context import RequestContext
from turnback.service.evictions import list_dropped_history
from turnback.service.session_names import shorten_session_names
from turnback.service.steps import list_named_steps, summarize_step
from turnback.service.turn_changes import count_turn_changes
from turnback.service.workspace import HistorySnapshot
from turnback.store.records import RestoreInfo, StepRecord, TurnRecord


def handle_log(context: RequestContext, request: requests.LogRequest) -> replies.LogReply:
    """Return one page of turns, oldest first, with the restores and outside changes between them."""
    with context.workspace.open_snapshot() as snapshot:
        transaction = snapshot.transaction
        lineage = snapshot.timeline.get_lineage(request.session) if request.session else None
        matching_turns = (
            turn
            for turn in transaction.turns.iter_reversed(request.before)
            if lineage is None or lineage.includes(turn.session, turn.begin_seq)
        )
        turns = list(itertools.islice(matching_turns, request.limit))
        turns.reverse()
        has_older_turns = next(matching_turns, None) is not None
        next_turn = transaction.turns.get(request.before) if request.before else None
        first_seq = turns[0].begin_seq if has_older_turns else 0
        steps = list(transaction.steps.iter_range(first_seq, next_turn.begin_seq if next_turn else 0))
        restore_entries = [
            _build_restore_entry(snapshot, step, step.restore, turns)
            for step in steps
            if step.restore and (lineage is None or lineage.may_own(step))
        ]
        outside_steps = [step for step in steps if request.counts and not (step.owners or step.restore or lineage)]
        session_names = {turn.session for turn in turns} | {entry["session"] for entry in restore_entries}
        return {
            "turns": [_build_turn_entry(snapshot, turn, request) for turn in turns],
            "outside": list(filter(None, (_build_outside_entry(snapshot, step, turns) for step in outside_steps))),
            "short_sessions": shorten_session_names(snapshot.timeline.sessions, session_names),
            "restores": restore_entries,
            "dropped": list_dropped_history(transaction),
            "more": has_older_turns,
        }


def handle_find_sessions(context: RequestContext, request: requests.FindSessionsRequest) -> replies.SessionsReply:
    """Return the session names that start with `prefix`, oldest first."""
    return {"sessions": [name for name in context.workspace.sessions if name.startswith(request.prefix)]}


def _build_turn_entry(snapshot: HistorySnapshot, turn: TurnRecord, request: requests.LogRequest) -> replies.TurnEntry:
    steps = snapshot.transaction.get_turn_steps(turn.number)
    entry: replies.TurnEntry = {
        "turn": turn.number,
        "session": turn.session,
        "label": turn.label,
        "time": turn.time,
        "open": not turn.end_seq,
        "ref": turn.ref or None,
        "within": turn.parent_turn or None,
        "undone": bool(steps) and not any(map(snapshot.timeline.is_in_effect, steps)),
    }
    if request.counts:
        counts = count_turn_changes(snapshot, turn)
        for kind in "added", "modified", "deleted", "late":
            entry[kind] = counts[kind]
    if request.steps:
        named_steps = list_named_steps(snapshot, turn)
        entry["steps"] = [_build_step_entry(snapshot, name, step, turn) for name, step in named_steps.items()]
    return entry


def _build_step_entry(snapshot: HistorySnapshot, name: str, step: StepRecord, turn: TurnRecord) -> replies.StepEntry:
    return {
        "id": name,
        "tool": step.tool or None,
        "summary": step.summary or (step.restore.command if step.restore else None),
        "time": step.time,
        "undone": not snapshot.timeline.is_in_effect(step),
        "late": is_late_step(step, turn),
        **summarize_step(snapshot, step).counts,
    }


def _build_outside_entry(
    snapshot: HistorySnapshot, step: StepRecord, turns: list[TurnRecord]
) -> replies.OutsideEntry | None:
    """Return None if `step` has no net change."""
    counts, first_paths = summarize_step(snapshot, step)
    if not first_paths:
        return None
    return {
        "id": f"@{step.id}",
        "time": step.time,
        "after_turn": _find_preceding_turn(step, turns),
        "undone": not snapshot.timeline.is_in_effect(step),
        "paths": [os.fsdecode(path or b".") for path in first_paths],
        **counts,
    }


def _find_preceding_turn(step: StepRecord, turns: list[TurnRecord]) -> int:
    earlier_turn_count = bisect.bisect(turns, step.id, key=lambda turn: turn.begin_seq)
    return turns[earlier_turn_count - 1].number if earlier_turn_count else 0


def _build_restore_entry(
    snapshot: HistorySnapshot, step: StepRecord, restore: RestoreInfo, turns: list[TurnRecord]
) -> replies.RestoreEntry:
    return {
        "id": f"@{step.id}",
        "command": restore.command,
        "written": restore.written_count,
        "deleted": restore.deleted_count,
        "finished": restore.finished,
        "session": step.owners[0].session if step.owners else None,
        "time": step.time,
        "after_turn": _find_preceding_turn(step, turns),
        "undone": not snapshot.timeline.is_in_effect(step),
    }
