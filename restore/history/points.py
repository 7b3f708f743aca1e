"""A part of the history that a command can name: a turn, a step, a checkpoint or the start."""

import dataclasses
from typing import Self

from turnback.restore.errors import TurnNotInSessionError
from turnback.store.lineage import SessionLineage
from turnback.store.records import CheckpointRecord, StepRecord, TurnRecord


@dataclasses.dataclass(frozen=True, kw_only=True)
class Point:
    """Steps with an id from `begin_position` on are in or after the point, and those from `end_position` on after it.

    `end_seq` follows the point's last record. It exceeds `end_position` for a step, since steps can overlap.
    """

    name: str  # as a command line has it
    description: str
    begin_position: int
    end_position: int
    end_seq: int
    turn: TurnRecord | None = None  # for a step, the turn that it was named by
    step: StepRecord | None = None
    time: float = 0.0  # when it began

    @classmethod
    def from_turn(cls, turn: TurnRecord, next_seq: int) -> Self:
        """`next_seq` is where `turn` ends if it is still open."""
        end_seq = turn.end_seq or next_seq
        return cls(
            name=str(turn.number),
            description=f"turn {turn.number}",
            begin_position=turn.begin_seq,
            end_position=end_seq,
            end_seq=end_seq,
            turn=turn,
            time=turn.time,
        )

    @classmethod
    def from_step(cls, name: str, step: StepRecord, turn: TurnRecord | None, next_seq: int) -> Self:
        """`next_seq` is where `step` ends if it is still open."""
        return cls(
            name=name,
            description=f"step {name}",
            begin_position=step.id,
            end_position=step.id + 1,
            end_seq=step.end_seq or next_seq,
            turn=turn,
            step=step,
            time=step.time,
        )

    @classmethod
    def from_checkpoint(cls, checkpoint: CheckpointRecord) -> Self:
        """A checkpoint has no duration."""
        return cls(
            name=checkpoint.name,
            description=f"checkpoint {checkpoint.name}",
            begin_position=checkpoint.seq,
            end_position=checkpoint.seq,
            end_seq=checkpoint.seq,
            time=checkpoint.time,
        )

    @property
    def has_duration(self) -> bool:
        """Whether it is a turn or a step, and so can have changes of its own."""
        return self.turn is not None or self.step is not None

    def format_end(self) -> str:
        """Return a phrase such as `the end of turn 3`."""
        return f"the end of {self.description}" if self.has_duration else self.description


START = Point(name="start", description="the start", begin_position=0, end_position=0, end_seq=0)


def require_point_in_session(point: Point, lineage: SessionLineage | None) -> None:
    """Raise TurnNotInSessionError if `point` is, or is in, a turn that `lineage` does not include."""
    turn = point.turn
    if turn is not None and lineage is not None and not lineage.includes(turn.session, turn.begin_seq):
        raise TurnNotInSessionError(turn.number, lineage.name)
