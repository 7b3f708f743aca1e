"""Map dsh's `turn/end` sequence numbers to turnback's turn numbers."""

from typing import NamedTuple

from turnback.protocol.replies import TurnEntry
from turnback.store.errors import TurnbackError

MAX_NUMBER_DIGITS = 9


class UnknownSeqError(TurnbackError):
    """A sequence number does not identify a recorded turn."""

    code = "unknown_seq"


class TurnEndEvent(NamedTuple):
    """A `turn/end` event in a dsh session's log."""

    seq: int
    dsh_turn: int
    time_ms: float


class TurnIndex:
    """Relates the `turns` in the history of `session` to that session's `turn_end_events`."""

    def __init__(self, session: str, turns: list[TurnEntry], turn_end_events: list[TurnEndEvent]) -> None:
        self._turns = [turn for turn in turns if not is_subagent_turn(turn, session)]
        self._events_by_seq = {event.seq: event for event in turn_end_events}
        self._turns_by_seq = self._match_turns_to_events()

    def get_seqs_by_turn(self) -> dict[int, int]:
        """Return the sequence number of each turn that has one."""
        return {turn: seq for seq, turn in self._turns_by_seq.items()}

    def get_dsh_turn(self, seq: int) -> int | None:
        """Return dsh's own number for the turn that ended at `seq`, if the session's log has that event."""
        event = self._events_by_seq.get(seq)
        return event.dsh_turn if event else None

    def find_turn(self, seq: int) -> int:
        """Return the number of the turn that ended at `seq`, or raise UnknownSeqError. Both are 0 at the start."""
        if seq == 0:
            return 0
        if seq in self._turns_by_seq:
            return self._turns_by_seq[seq]
        if seq not in self._events_by_seq:
            raise UnknownSeqError(f"No turn/end event exists at sequence {seq}. /turnback lists the turns.")
        # The daemon received no turn_end for this event, as when a turn is cancelled before its first step.
        turn = self._find_last_turn_before(self._events_by_seq[seq])
        if turn is None:
            raise UnknownSeqError(
                f"turnback has no record of the turn that ended at sequence {seq}, because recording began later. "
                "Nothing was restored. /roller-restore start goes back to the start of recording."
            )
        return turn

    def find_last_event_before_recording(self) -> TurnEndEvent | None:
        """Return the newest `turn/end` event that precedes every recorded turn, if there is one."""
        events = self._events_by_seq.values()
        return max((event for event in events if self._find_last_turn_before(event) is None), default=None)

    def _match_turns_to_events(self) -> dict[int, int]:
        # After the fork point, a fork and its parent use the same seqs. The fork's turns are newer and take precedence.
        turns_by_seq = {seq: turn["turn"] for turn in self._turns if (seq := parse_number(turn["ref"] or ""))}
        # A turn that was interrupted by a crash has no `ref`. dsh logs its `turn/end` when it resumes the session.
        unmatched_turns = {turn["turn"] for turn in self._turns if not turn["ref"] and not turn["open"]}
        for seq, event in self._events_by_seq.items():
            if seq in turns_by_seq:
                continue
            turn = self._find_last_turn_before(event)
            if turn in unmatched_turns:
                unmatched_turns.remove(turn)
                turns_by_seq[seq] = turn
        return turns_by_seq

    def _find_last_turn_before(self, event: TurnEndEvent) -> int | None:
        # The event's time is truncated to a millisecond.
        return max((turn["turn"] for turn in self._turns if turn["time"] * 1000 < event.time_ms + 1), default=None)


def is_subagent_turn(turn: TurnEntry, session: str) -> bool:
    """Return whether `turn`, from the history of `session`, belongs to one of its subagents."""
    return bool(turn["within"]) and turn["session"] != session


def parse_number(text: str) -> int | None:
    """Return the value of `text` if it consists of at most MAX_NUMBER_DIGITS ASCII digits."""
    return int(text) if text.isascii() and text.isdigit() and len(text) <= MAX_NUMBER_DIGITS else None
