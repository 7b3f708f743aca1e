"""Resolve the name of a turn, a step or a checkpoint."""

import re

from turnback.protocol.points import STEP_PATTERN, TURN_PATTERN, PointName
from turnback.restore.history.points import START, Point
from turnback.service.checkpoints import get_checkpoint
from turnback.service.steps import StepNames, list_named_steps
from turnback.service.workspace import HistorySnapshot
from turnback.store.errors import TurnbackError


class UnknownStepError(TurnbackError):
    """No retained step has the requested name."""

    code = "unknown_step"


def resolve_point(snapshot: HistorySnapshot, point_name: PointName) -> Point:
    """Return the point that a request's `turn`, `start` or `end` names. Raise TurnbackError if there is none."""
    name = str(point_name)
    next_seq = snapshot.transaction.metadata.last_seq + 1
    if re.fullmatch(TURN_PATTERN, name):
        number = 0 if name == "start" else int(name)
        return Point.from_turn(snapshot.timeline.get_turn(number), next_seq) if number else START
    if not re.fullmatch(STEP_PATTERN, name):
        return Point.from_checkpoint(get_checkpoint(snapshot.transaction, name))
    if name.startswith("@"):
        step = snapshot.transaction.steps.get(int(name[1:]))
        if step is None:
            raise UnknownStepError(f"there is no step {name}; `turnback log PATH` lists the retained ones")
        return Point.from_step(name, step, StepNames(snapshot).find_turn(step), next_seq)
    turn_number, ordinal = map(int, name.split("."))
    turn = snapshot.timeline.get_turn(turn_number)
    steps = list_named_steps(snapshot, turn)
    name = f"{turn_number}.{ordinal}"
    if name not in steps:
        count = f"its last is {next(reversed(steps))}" if steps else "it changed nothing"
        raise UnknownStepError(
            f"turn {turn_number} has no step {name}: {count}; `turnback log --steps` lists the steps"
        )
    return Point.from_step(name, steps[name], turn, next_seq)
