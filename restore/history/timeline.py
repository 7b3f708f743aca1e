"""Queries on sessions, turns and steps: who owns a step, whether it is in effect, and how far back history goes."""

import enum
import functools
from collections.abc import Iterable, Iterator, Mapping

from turnback.restore.errors import HistoryEvictedError, TurnEvictedError, UnknownSessionError, UnknownTurnError
from turnback.restore.history.points import START, Point
from turnback.store.lineage import SessionLineage, get_root_session
from turnback.store.records import RestoreInfo, SessionRecord, SignatureUpdate, StepRecord, TurnRecord
from turnback.store.storage.tables import Transaction


class Ownership(enum.Enum):
    """The relation of a step to the sessions being restored."""

    OWN = enum.auto()
    FOREIGN = enum.auto()
    AMBIGUOUS = enum.auto()  # another session, or a process outside every session, may have made it


def get_ownership(step: StepRecord, lineage: SessionLineage | None) -> Ownership:
    """Classify `step` for `lineage`. None stands for all actors. A restore with `--all` belongs to every lineage."""
    if lineage is None or lineage.owns_exclusively(step) or (step.restore is not None and step.restore.all_actors):
        return Ownership.OWN
    return Ownership.AMBIGUOUS if lineage.may_own(step) else Ownership.FOREIGN


def select_owned_steps(steps: Iterable[StepRecord], lineage: SessionLineage | None) -> dict[int, Ownership]:
    """Return the ownership, by step id, of those `steps` that are not foreign to `lineage`."""
    return {
        step.id: ownership for step in steps if (ownership := get_ownership(step, lineage)) is not Ownership.FOREIGN
    }


def is_late_step(step: StepRecord, turn: TurnRecord) -> bool:
    """Return whether `step` began after its turn ended, as the steps of a background job do."""
    return bool(turn.end_seq) and step.id > turn.end_seq


class Timeline:
    """A view of one `transaction`. Steps are loaded newest first, and only as far back as a query needs."""

    def __init__(self, transaction: Transaction, sessions: Mapping[str, SessionRecord]) -> None:
        self.transaction = transaction
        self.sessions = sessions
        self._lineages: dict[str, SessionLineage] = {}
        self._unloaded_steps = transaction.steps.iter_reversed()
        self._loaded_steps: list[StepRecord] = []
        self._undoing_restores: dict[int, list[StepRecord]] = {}  # by undone step id; only restores in effect

    def get_lineage(self, session: str) -> SessionLineage:
        """Return the lineage of `session`. Raises UnknownSessionError."""
        if session not in self._lineages:
            if session not in self.sessions:
                raise UnknownSessionError(session)
            self._lineages[session] = SessionLineage(self.sessions, session)
        return self._lineages[session]

    def get_turn(self, number: int) -> TurnRecord:
        """Return turn `number`. Raises TurnEvictedError or UnknownTurnError."""
        turns = self.transaction.turns
        if (turn := turns.get(number)) is not None:
            return turn
        if number <= self.transaction.metadata.last_turn and (next_turn := next(turns.iter_range(number), None)):
            raise TurnEvictedError(number, next_turn.number)
        raise UnknownTurnError(number)

    @functools.cached_property
    def all_sessions_lineage(self) -> SessionLineage:
        """Includes every session, and so every step but the outside ones."""
        return SessionLineage(self.sessions, "", self.sessions)

    def find_default_lineage(self, point: Point) -> SessionLineage | None:
        """Return whose changes count as later than `point` if no session is named. None means that there is no session.

        That is the point's own session, joined with the other sequential runs if it is one. A checkpoint or an outside
        step belongs to no session, so it covers all. The start is that of the last active session.
        """
        if point is START:
            session = self.find_last_active_session()
            return None if session is None else self.get_lineage(session)
        if point.turn is None:
            return self.all_sessions_lineage
        session = point.turn.session
        if session not in self.sessions or not self.sessions[session].is_sequential_run:
            return self.get_lineage(session)
        run_names = (name for name, record in self.sessions.items() if record.is_sequential_run)
        return SessionLineage(self.sessions, session, run_names)

    def iter_steps_newest_first(self) -> Iterator[StepRecord]:
        """Yield every retained step."""
        index = 0
        while index < len(self._loaded_steps) or self._load_next_step():
            yield self._loaded_steps[index]
            index += 1

    def find_steps(self, step_ids: Iterable[int]) -> list[StepRecord]:
        """Return the steps with `step_ids`, omitting those that are evicted or corrupt."""
        return [step for step in map(self.transaction.steps.find, step_ids) if step is not None]

    def is_in_effect(self, step: StepRecord, lineage: SessionLineage | None = None) -> bool:
        """Return False if a restore that is itself in effect has undone `step`.

        A step with several candidate owners stays in effect for `lineage` until one of its own restores undoes it.
        """
        while not self._loaded_steps or self._loaded_steps[-1].id > step.id:
            if not self._load_next_step():
                break
        restores = self._undoing_restores.get(step.id, ())
        return all(
            step.has_ambiguous_owner and get_ownership(restore, lineage) is Ownership.FOREIGN for restore in restores
        )

    def get_turn_steps(self, turn: TurnRecord) -> list[StepRecord]:
        """Return the steps of `turn` and of the turns that it hosted, oldest first."""
        steps = {
            step.id: step
            for included_turn in (turn, *self.list_hosted_turns(turn))
            for step in self.transaction.get_turn_steps(included_turn.number)
        }
        return [steps[step_id] for step_id in sorted(steps)]

    def list_hosted_turns(self, turn: TurnRecord) -> list[TurnRecord]:
        """Return the turns of harnesses that ran inside `turn`, at any depth. Only a `turnback run` has any."""
        if not turn.is_host:
            return []
        host_numbers = {turn.number}
        hosted_turns = []
        for later_turn in self.transaction.turns.iter_range(turn.number + 1):
            if turn.end_seq and later_turn.begin_seq > turn.end_seq:
                break
            if later_turn.host_turn in host_numbers:
                host_numbers.add(later_turn.number)
                hosted_turns.append(later_turn)
        return hosted_turns

    def find_last_active_session(self) -> str | None:
        """Return the top-level session that owns the newest attributed step, if there is one."""
        for step in self.iter_steps_newest_first():
            if step.owners:
                return get_root_session(self.sessions, step.owners[0].session)
        return None

    def select_steps_after(self, position: int, lineage: SessionLineage | None) -> dict[int, Ownership]:
        """Return the steps to undo in order to return `lineage` (None: all actors) to `position`."""
        steps = list(self.transaction.steps.iter_range(position))
        if lineage is None:
            return select_owned_steps(steps, lineage)
        selected: dict[int, Ownership] = {}
        for step in steps:
            if self._is_relevant(step, position, lineage, selected):
                selected |= select_owned_steps([step], lineage)
        return dict.fromkeys(self._list_foreign_rewinds(steps, position, lineage), Ownership.OWN) | selected

    def list_undone_steps(self, restore_info: RestoreInfo) -> list[StepRecord]:
        """Return the retained steps that a restore undid, entirely or in part."""
        step_ids = set(restore_info.undone_step_ids)
        for record in map(self.transaction.records.find, restore_info.undone_record_seqs):
            if record is not None and not isinstance(record, SignatureUpdate):
                step_ids.add(record.step_id)
        return self.find_steps(step_ids)

    def get_oldest_position(self, lineage: SessionLineage | None) -> int:
        """Return the position from which no record of `lineage` (None: any actor) has been evicted."""
        evicted_before = self.transaction.metadata.evicted_before
        sessions = evicted_before if lineage is None else lineage.members
        return max((evicted_before.get(session, 0) for session in sessions), default=0)

    def require_reachable(self, position: int, lineage: SessionLineage | None) -> None:
        """Raise HistoryEvictedError if a record of `lineage` (None: any actor) after `position` has been evicted."""
        min_position = self.get_oldest_position(lineage)
        if position >= min_position:
            return
        reachable_numbers = (
            turn.number
            for turn in self.transaction.turns.iter_range()
            if turn.end_seq >= min_position and (lineage is None or lineage.includes(turn.session, turn.begin_seq))
        )
        raise HistoryEvictedError(next(reachable_numbers, None))

    def _load_next_step(self) -> bool:
        """Load the next older step. Return False if there is none."""
        step = next(self._unloaded_steps, None)
        if step is None:
            return False
        self._loaded_steps.append(step)
        # Every newer step is loaded, so it is already known whether this restore was undone.
        if step.restore is not None and step.id not in self._undoing_restores:
            for undone_step_id in step.restore.undone_step_ids:
                self._undoing_restores.setdefault(undone_step_id, []).append(step)
        return True

    def _is_relevant(
        self, step: StepRecord, position: int, lineage: SessionLineage, selected: Mapping[int, Ownership]
    ) -> bool:
        """A restore of several actors must have undone only `selected` steps, or one of `lineage` before `position`."""
        if step.restore is None or not step.restore.all_actors:
            return True
        if {selected.get(undone.id) for undone in self.list_undone_steps(step.restore)} == {Ownership.OWN}:
            return True
        return self._undoes_earlier_steps(step.restore, position, lineage)

    def _undoes_earlier_steps(self, restore_info: RestoreInfo, position: int, lineage: SessionLineage) -> bool:
        earlier_steps = (step for step in self.list_undone_steps(restore_info) if step.id < position)
        return bool(select_owned_steps(earlier_steps, lineage))

    def _list_foreign_rewinds(self, steps: list[StepRecord], position: int, lineage: SessionLineage) -> list[int]:
        """Return the ids of other sessions' restores in `steps` that undid changes of `lineage` before `position`.

        A fork shares history with its parent, so either can rewind the other's turns. The later steps that such a
        restore undid are included, so that reversing it does not reapply them.
        """
        step_ids = []
        reversed_ids: set[int] = set()
        for step in reversed(steps):
            if step.restore is None or step.id in reversed_ids or get_ownership(step, lineage) is not Ownership.FOREIGN:
                continue
            reversed_ids.update(step.restore.undone_step_ids)
            if self._undoes_earlier_steps(step.restore, position, lineage):
                step_ids += [step.id, *(step_id for step_id in step.restore.undone_step_ids if step_id >= position)]
        return step_ids
