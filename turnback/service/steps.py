"""The names of steps: `TURN.N` for the Nth step of a turn that changed a path, and `@ID` for any other."""

import collections
from collections.abc import Iterable

from turnback.service.turn_changes import compute_step_changes
from turnback.service.workspace import HistorySnapshot, StepSummary
from turnback.store.lineage import SessionLineage, get_root_session
from turnback.store.records import StepRecord, TurnRecord

_SUMMARY_PATH_COUNT = 5


def summarize_step(snapshot: HistorySnapshot, step: StepRecord) -> StepSummary:
    """Return the numbers of paths that `step` changed, and the first few."""
    cache = snapshot.workspace.step_summary_cache
    if step.id in cache:
        return cache[step.id]
    changes = compute_step_changes(snapshot, [step])
    kind_counts = collections.Counter(change.kind for change in changes)
    summary = StepSummary(
        {"added": kind_counts["added"], "modified": kind_counts["modified"], "deleted": kind_counts["deleted"]},
        [change.path for change in changes[:_SUMMARY_PATH_COUNT]],
    )
    if step.end_seq:
        cache[step.id] = summary
    return summary


def list_named_steps(snapshot: HistorySnapshot, turn: TurnRecord) -> dict[str, StepRecord]:
    """Return the steps of `turn` that changed a path, oldest first, by name."""
    steps = [step for step in snapshot.timeline.get_turn_steps(turn) if summarize_step(snapshot, step).first_paths]
    return {f"{turn.number}.{ordinal}": step for ordinal, step in enumerate(steps, start=1)}


def list_foreign_sessions(snapshot: HistorySnapshot, steps: Iterable[StepRecord], lineage: SessionLineage) -> list[str]:
    """Return the sessions outside `lineage` that have a change in effect among `steps`."""
    names: dict[str, None] = {}
    for step in steps:
        if step.owners and step.restore is None and not lineage.may_own(step):
            name = get_root_session(snapshot.timeline.sessions, step.owners[0].session)
            if (
                name not in names
                and snapshot.timeline.is_in_effect(step)
                and summarize_step(snapshot, step).first_paths
            ):
                names[name] = None
    return list(names)


class StepNames:
    """Looks up the turn and the name of any step, numbering each turn's steps once."""

    def __init__(self, snapshot: HistorySnapshot) -> None:
        self._snapshot = snapshot
        self._names_by_turn: dict[int, dict[int, str]] = {}

    def find_turn(self, step: StepRecord) -> TurnRecord | None:
        """Return the turn of the step's first owner. An outside change, or a restore between turns, has none."""
        return next(self._snapshot.transaction.iter_step_turns(step), None)

    def find_name(self, step: StepRecord) -> str | None:
        """Return `TURN.N`, or None if `step` is in no turn."""
        turn = self.find_turn(step)
        if turn is None:
            return None
        if turn.number not in self._names_by_turn:
            named_steps = list_named_steps(self._snapshot, turn)
            self._names_by_turn[turn.number] = {named.id: name for name, named in named_steps.items()}
        return self._names_by_turn[turn.number].get(step.id)

    def get_point_name(self, step: StepRecord) -> str:
        """Return the name by which a request can refer to `step`."""
        return self.find_name(step) or f"@{step.id}"
