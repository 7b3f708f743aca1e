"""The steps that the `turn`, `start` and `end` of a request select."""

import itertools
from typing import NamedTuple

from turnback.protocol import requests
from turnback.protocol.errors import BadRequestError
from turnback.restore.history.points import START, Point, require_point_in_session
from turnback.restore.history.timeline import Timeline, is_late_step
from turnback.service.points import resolve_point
from turnback.service.steps import list_foreign_sessions
from turnback.service.turn_changes import find_newest_changing_turn
from turnback.service.workspace import HistorySnapshot
from turnback.store.lineage import SessionLineage
from turnback.store.records import StepRecord, TurnRecord


class Selection(NamedTuple):
    """`later_sessions` are the other sessions that have changes in the range."""

    turn: TurnRecord | None  # None for a range of turns, or if no turn changed a path
    steps: list[StepRecord]
    later_sessions: list[str]


def select_steps(snapshot: HistorySnapshot, request: requests.RangeRequestBase) -> Selection:
    """With no point, select the newest turn that changed a path or, for `export`, its retained history."""
    if request.all_sessions and request.session:
        raise BadRequestError("--all-sessions and --session exclude each other; give one of them")
    lineage = snapshot.timeline.get_lineage(request.session) if request.session else None
    point = None if request.turn is None else resolve_point(snapshot, request.turn)
    turn = None
    later_sessions: list[str] = []
    if request.start is not None or request.end is not None or (point is not None and not point.has_duration):
        steps, later_sessions = _select_range_steps(snapshot, request, lineage)
    elif point is not None:
        require_point_in_session(point, lineage)
        turn = point.turn
        if point.step is None:
            steps = _list_timely_steps(snapshot, turn)
        else:
            steps = [point.step] if turn or lineage is None or lineage.may_own(point.step) else []
    elif isinstance(request, requests.ExportRequest):
        newest_turn = find_newest_changing_turn(snapshot, lineage)
        if newest_turn is not None and lineage is None and not request.all_sessions:
            lineage = snapshot.timeline.find_default_lineage(resolve_point(snapshot, newest_turn.number))
        steps, later_sessions = _select_range_steps(snapshot, request, lineage)
    else:
        turn = find_newest_changing_turn(snapshot, lineage)
        steps = _list_timely_steps(snapshot, turn)
    if turn is not None and isinstance(request, requests.ChangesRequest) and request.net:
        steps = _add_restore_steps(snapshot, turn, steps)
    return Selection(turn, steps, later_sessions)


def _list_timely_steps(snapshot: HistorySnapshot, turn: TurnRecord | None) -> list[StepRecord]:
    return [step for step in snapshot.timeline.get_turn_steps(turn) if not is_late_step(step, turn)] if turn else []


def _add_restore_steps(snapshot: HistorySnapshot, turn: TurnRecord, steps: list[StepRecord]) -> list[StepRecord]:
    """Return `steps` with the restores during `turn` that undid one of them, or undid such a restore."""
    steps_by_id = {step.id: step for step in steps}
    for step in snapshot.transaction.steps.iter_range(turn.begin_seq, turn.end_seq):
        if step.restore and any(
            undone.id in steps_by_id for undone in snapshot.timeline.list_undone_steps(step.restore)
        ):
            steps_by_id[step.id] = step
    return [steps_by_id[step_id] for step_id in sorted(steps_by_id)]


def _select_range_steps(
    snapshot: HistorySnapshot, request: requests.RangeRequestBase, lineage: SessionLineage | None
) -> tuple[list[StepRecord], list[str]]:
    """Return the sessions' steps from the end of `start` to that of `end` (or now), and the sessions left out."""
    timeline = snapshot.timeline
    start = resolve_point(snapshot, request.start or request.turn or 0)
    end = None if request.end is None else resolve_point(snapshot, request.end)
    if end is not None and start.begin_position > end.begin_position:
        raise BadRequestError(f"{start.description} comes after {end.description}; name the earlier one first")
    if lineage is None:
        lineage = timeline.all_sessions_lineage if request.all_sessions else _infer_lineage(timeline, start, end)
    is_whole_history = request.turn is None and request.start is None and end is None
    position = timeline.get_oldest_position(lineage) if is_whole_history else start.end_position
    timeline.require_reachable(position, lineage)
    steps = snapshot.transaction.steps.iter_range(position)
    range_steps = list(itertools.takewhile(lambda step: end is None or step.id < end.end_position, steps))
    later_sessions = [] if request.session else list_foreign_sessions(snapshot, range_steps, lineage)
    return [step for step in range_steps if _changes_lineage(timeline, step, lineage)], later_sessions


def _infer_lineage(timeline: Timeline, start: Point, end: Point | None) -> SessionLineage:
    """Use the one session that both ends belong to, and otherwise all sessions."""
    if end is None:
        return timeline.find_default_lineage(start) or timeline.all_sessions_lineage
    if end.turn is not None and (start is START or (start.turn and start.turn.session == end.turn.session)):
        return timeline.get_lineage(end.turn.session)
    return timeline.all_sessions_lineage


def _changes_lineage(timeline: Timeline, step: StepRecord, lineage: SessionLineage) -> bool:
    """A restore of several sessions has no owner, but counts for each session whose changes it undid."""
    if step.restore is None or step.owners:
        return lineage.may_own(step)
    undone_steps = timeline.list_undone_steps(step.restore)
    return any(lineage.may_own(undone) or undone.restore is not None for undone in undone_steps)
