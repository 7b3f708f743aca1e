"""The scope of `restore`, `undo`, `redo`, `revert` and `rollback`.

History is append-only. A restore is a step like any other, and lists the steps that it undid. A step is *in effect*
unless a restore that is itself in effect has undone it. There is no cursor: each command derives its scope from that.

1. `undo` reverses the newest turn that is in effect, and `redo` the newest restore in effect that is not a `redo`.
2. A `redo --force` in effect that is newer than that turn is reversed first, because it overwrote foreign changes.
3. If the newest step is an interrupted run of the same command, the command resumes it. It also resumes a run that left
   conflicts, if `--force` or `--merge` is now given. `--resume` does so with any options, and across later changes.

The hard case is rule 2. The right-hand columns show the file `f` and the steps in effect after each line:

    step  command         undoes  f         in effect
    T1    agent writes            "one"     T1
    T2    agent writes            "two"     T1 T2
    R1    undo            T2      "one"     T1 R1
    U     user writes             "user"    T1 R1 U
          redo                    "user"    T1 R1 U       a conflict with U, so no step is recorded
    R2    redo --force    R1      "two"     T1 T2 U R2    R1 is undone, so T2 is in effect again
    R3    undo            R2      "user"    T1 R1 U R3    R1 is in effect again, so T2 is not

By rule 1 alone, R3 would undo T2 and leave "one". The user's version would then exist only as a pre-image in R2, which
`redo` never reverses. Reversing R2 returns exactly the state before it.
"""

import dataclasses
import itertools
from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

from turnback.restore.errors import PointWithoutChangesError
from turnback.restore.history.points import START, Point, require_point_in_session
from turnback.restore.history.reader import VersionReader
from turnback.restore.history.timeline import Ownership, Timeline, get_ownership, select_owned_steps
from turnback.restore.plan import Plan
from turnback.restore.planning.mutations import Mutation, list_mutations
from turnback.restore.planning.planner import plan_restore
from turnback.restore.planning.rollback import add_dependent_steps, has_counted_mutations, select_rollback
from turnback.restore.planning.scope import PlanOptions, RestoreScope
from turnback.restore.reasons import Actor, RedoSuperseded
from turnback.store.lineage import SessionLineage
from turnback.store.records import RestoreInfo, StepRecord, TurnRecord

# Values of `RestoreInfo.command`. They are stored in the journal, so they must not change.
_UNDO = "undo"
_REDO = "redo"


@dataclasses.dataclass
class PreparedRestore:
    """A plan, with the `restore_info` to record for its step and the fields that describe it in a reply."""

    plan: Plan
    restore_info: RestoreInfo
    summary: str
    session: str | None
    mutations: list[Mutation] = dataclasses.field(default_factory=list)  # for `rollback`
    inverse_command: str | None = _REDO  # None for a `redo` that is reversed by repeating the restore that it undid
    undone_turn: int | None = None  # for an `undo` that has the scope of `revert` with this turn
    is_resumed: bool = False

    def count_remaining_mutations(self) -> int:
        """Return how many of `mutations` stay in effect once `restore_info` is recorded."""
        undone_seqs = set(self.restore_info.undone_record_seqs)
        return sum(not undone_seqs.issuperset(mutation.record_seqs) for mutation in self.mutations)


class _UndoCandidate(NamedTuple):
    """The steps of `turn` that are in effect, or one unattributed step if `turn` is None."""

    steps: list[StepRecord]
    turn: TurnRecord | None
    first_seq: int
    last_seq: int


class RestoreCommands:
    """Prepares restores for `session`, or for the most recent session if it is None.

    `all_actors` is `--all`, and `all_sessions` is `--all-sessions`.

    Each `prepare_*` method returns None if there is nothing to do, and raises a `turnback.restore.errors` class for a
    turn that is unknown, evicted or not in `session`. None of them modifies the workspace or the store.
    """

    def __init__(
        self,
        timeline: Timeline,
        reader: VersionReader,
        options: PlanOptions,
        session: str | None,
        *,
        all_actors: bool,
        all_sessions: bool = False,
    ) -> None:
        self._timeline = timeline
        self._transaction = timeline.transaction
        self._reader = reader
        self._options = options
        self._session = session
        self._all_actors = all_actors
        self._all_sessions = all_sessions
        self._session_lineage = None if session is None else timeline.get_lineage(session)

    def select_lineage(self, point: Point) -> SessionLineage | None:
        """Return whose changes a restore to `point` undoes. None stands for all actors, or for an empty history."""
        if self._all_actors or self._all_sessions or self._session is not None:
            return self._get_lineage(self._session)
        return self._timeline.find_default_lineage(point)

    def prepare_restore(self, point: Point, *, before: bool = False) -> PreparedRestore | None:
        """Undo all of the session's steps, restores included, after the end of `point`, or from its beginning."""
        require_point_in_session(point, self._session_lineage)
        lineage = self.select_lineage(point)
        if lineage is None and not self._all_actors:
            return None
        session = None if lineage is None else lineage.name or None
        is_before = before and point.has_duration
        position = point.begin_position if is_before else point.end_position
        self._timeline.require_reachable(position, lineage)
        summary = f"restore to {f'just before {point.description}' if is_before else point.format_end()}"
        if point is START and session is not None:
            summary += f" of {session}"
        scope = RestoreScope(self._timeline.select_steps_after(position, lineage))
        prepared = self._plan_scope(scope, f"restore {'--before ' * is_before}{point.name}", summary, session)
        if prepared is not None and session is None:
            prepared.restore_info.all_actors = True
        return _omit_if_empty(prepared)

    def prepare_revert(self, point: Point) -> PreparedRestore | None:
        """Undo only the step `point`, or the turn `point` and the turns that it hosted."""
        require_point_in_session(point, self._session_lineage)
        turn = point.turn
        session = turn.session if turn else None
        if point.step is not None:
            steps = self._select_steps([point.step], session)
        elif turn is not None:
            self._timeline.require_reachable(turn.begin_seq, self._timeline.get_lineage(turn.session))
            steps = self._select_turn_steps(turn)
        else:
            raise PointWithoutChangesError(point.name, point.description)
        steps |= dict.fromkeys(self._list_earlier_attempts(steps), Ownership.OWN)
        summary = f"revert {point.description}"
        return _omit_if_empty(self._plan_scope(RestoreScope(steps), f"revert {point.name}", summary, session))

    def _select_turn_steps(self, turn: TurnRecord) -> dict[int, Ownership]:
        steps = self._select_steps(self._transaction.get_turn_steps(turn.number), turn.session)
        for hosted_turn in self._timeline.list_hosted_turns(turn):
            for step in self._transaction.get_turn_steps(hosted_turn.number):
                if steps.get(step.id) is not Ownership.OWN:
                    steps[step.id] = get_ownership(step, self._get_lineage(hosted_turn.session))
        return steps

    def prepare_undo(self, *, by_model: bool = False) -> PreparedRestore | None:
        """Undo the newest turn that is in effect and has a net change, subject to rules 2 and 3 above."""
        if prepared := self._resume_newest_step(_UNDO):
            return prepared
        candidates = self._iter_undo_candidates()
        for candidate in self._skip_current_by_products(candidates) if by_model else candidates:
            if prepared := self._reverse_forced_redo(after_seq=candidate.last_seq) or self._undo_candidate(candidate):
                return prepared
        return self._reverse_forced_redo(after_seq=0)

    def prepare_redo(self) -> PreparedRestore | None:
        """Reverse the newest restore in effect. As in an editor, a later change prevents that, except with `force`."""
        force = self._options.force
        if prepared := self._resume_newest_step(_REDO):
            return prepared
        step = self._find_redoable_step()
        if step is None or step.restore is None or (not force and self.find_redo_obstacle()):
            return None
        inverse_command = _UNDO if force or step.restore.command == _UNDO else None
        prepared = self._reverse_restore(step, step.restore, _REDO)
        return prepared and dataclasses.replace(prepared, inverse_command=inverse_command)

    def find_redo_obstacle(self) -> RedoSuperseded | None:
        """Return why `redo` needs `force`, if a session has changed something since the restore to be reversed."""
        restore_step = self._find_redoable_step()
        if restore_step is None or restore_step.restore is None:
            return None
        for step in itertools.takewhile(lambda step: step.id > restore_step.id, self._iter_steps_in_effect()):
            if step.restore is None and step.owners and list_mutations(self._reader, step):
                return RedoSuperseded(restore_step.restore.command, Actor(step))
        return None

    def prepare_resume(self, command: str) -> PreparedRestore | None:
        """Retry the paths that the newest restore in effect left, provided that it is a run of `command`."""
        step = next((step for step in self._iter_steps_in_effect() if step.restore), None)
        if step is None or step.restore is None or step.restore.command != command:
            return None
        is_complete = step.restore.finished and not step.restore.unrestored_count
        return None if is_complete else self._resume_restore(step, step.restore)

    def prepare_rollback(self, count: int) -> PreparedRestore | None:
        """Undo the session's newest `count` counted mutations that are in effect, or all of them if there are fewer."""
        session = self._session or self._timeline.find_last_active_session()
        if session is None and not self._all_actors:
            return None
        lineage = self._get_lineage(session)
        selection = select_rollback(self._timeline, self._reader, lineage, count)
        summary = f"rollback {len(selection.counted)}"
        prepared = self._plan_scope(selection.build_scope(lineage), f"rollback {count}", summary, session)
        return prepared and dataclasses.replace(prepared, mutations=selection.counted)

    def _skip_current_by_products(self, candidates: Iterator[_UndoCandidate]) -> Iterator[_UndoCandidate]:
        """Omit an open turn that has only by-products. An older turn includes those that would conflict with it."""
        skipped_steps: list[StepRecord] = []
        for candidate in candidates:
            is_open = candidate.turn is not None and not candidate.turn.end_seq
            if is_open and not has_counted_mutations(
                self._timeline, self._reader, self._session_lineage, candidate.steps
            ):
                skipped_steps = candidate.steps
            elif skipped_steps:
                yield candidate._replace(steps=add_dependent_steps(self._reader, candidate.steps, skipped_steps))
            else:
                yield candidate

    def _iter_undo_candidates(self) -> Iterator[_UndoCandidate]:
        """Yield the turns, newest first. With `all_actors`, also yield the unattributed steps between turns."""
        timeline = self._timeline
        lineage = self._session_lineage
        unattributed = (
            _UndoCandidate([step], None, step.id, step.id)
            for step in (timeline.iter_steps_newest_first() if self._all_actors else ())
            if not step.owners and step.restore is None and timeline.is_in_effect(step)
        )
        next_unattributed = next(unattributed, None)
        for turn in self._transaction.turns.iter_reversed():
            while next_unattributed is not None and turn.end_seq and next_unattributed.first_seq > turn.end_seq:
                yield next_unattributed
                next_unattributed = next(unattributed, None)
            if lineage is not None and not lineage.includes(turn.session, turn.begin_seq):
                continue
            if turn.parent_turn and turn.session != self._session:
                continue  # a subagent's turn is undone with its parent's
            turn_steps = self._transaction.get_turn_steps(turn.number)
            steps = [step for step in turn_steps if timeline.is_in_effect(step, lineage)]
            if steps or (next_unattributed is not None and next_unattributed.first_seq > turn.begin_seq):
                yield _UndoCandidate(steps, turn, turn.begin_seq, steps[-1].id if steps else turn.begin_seq)
        if next_unattributed is not None:
            yield next_unattributed
            yield from unattributed

    def _undo_candidate(self, candidate: _UndoCandidate) -> PreparedRestore | None:
        """Return None if undoing `candidate` has no visible effect."""
        steps = candidate.steps
        if self._all_actors:
            later_steps = self._transaction.steps.iter_range(candidate.first_seq)
            steps = [step for step in later_steps if step.restore is None and self._timeline.is_in_effect(step)]
        turn = candidate.turn
        session = turn.session if turn else None
        summary = f"undo turn {turn.number}" if turn else "undo changes made outside any session"
        prepared = self._plan_scope(RestoreScope(self._select_steps(steps, session)), _UNDO, summary, session)
        if prepared is None or prepared.plan.is_trivial:
            return None
        if turn is not None and not self._all_actors and not self._timeline.list_hosted_turns(turn):
            prepared.undone_turn = turn.number
        return prepared

    def _find_redoable_step(self) -> StepRecord | None:
        steps = self._iter_steps_in_effect()
        return next((step for step in steps if step.restore is not None and step.restore.command != _REDO), None)

    def _list_earlier_attempts(self, step_ids: Collection[int]) -> list[int]:
        """Return the restores in effect that undid only `step_ids`. Their renames would otherwise be conflicts."""
        covered_ids = set(step_ids)
        attempt_ids = []
        for step in self._transaction.steps.iter_range(min(step_ids)) if step_ids else ():
            undone_ids = step.restore.undone_step_ids if step.restore and step.restore.command != _REDO else None
            if undone_ids and covered_ids.issuperset(undone_ids):
                covered_ids.add(step.id)
                if self._timeline.is_in_effect(step):
                    attempt_ids += [step.id, *(step_id for step_id in undone_ids if step_id not in step_ids)]
        return attempt_ids

    def _list_hunk_restores(self, step_ids: Collection[int]) -> Iterator[int]:
        """Yield the restores in effect that discarded some hunks of `step_ids`. The others would else be conflicts."""
        covered_ids = set(step_ids)
        for step in self._transaction.steps.iter_range(min(step_ids)):
            hunk_step_ids = step.restore.hunk_step_ids if step.restore else None
            if hunk_step_ids and covered_ids.issuperset(hunk_step_ids) and self._timeline.is_in_effect(step):
                covered_ids.add(step.id)
                yield step.id

    def _reverse_forced_redo(self, after_seq: int) -> PreparedRestore | None:
        """Rule 2: reverse the newest `redo --force` after `after_seq` that is in effect and has a visible effect."""
        for step in itertools.takewhile(lambda step: step.id > after_seq, self._iter_steps_in_effect()):
            if step.restore is not None and step.restore.command == _REDO and step.restore.forced:
                prepared = self._reverse_restore(step, step.restore, _UNDO)
                if prepared is not None and not prepared.plan.is_trivial:
                    return prepared
        return None

    def _reverse_restore(self, step: StepRecord, restore_info: RestoreInfo, command: str) -> PreparedRestore | None:
        """Undo the restore `step`, together with any interrupted run of the same command that it resumed."""
        interrupted_ids = [
            run.id
            for run in self._timeline.find_steps(restore_info.undone_step_ids)
            if run.restore is not None and run.restore.command == restore_info.command and not run.restore.finished
        ]
        scope = RestoreScope(dict.fromkeys([step.id, *interrupted_ids], Ownership.OWN))
        return self._plan_scope(scope, command, f"reverse `{restore_info.command}`", _get_session(step))

    def _resume_newest_step(self, command: str) -> PreparedRestore | None:
        """Rule 3, without `--resume`."""
        step = next((step for step in self._iter_steps_in_effect() if step.owners or step.restore), None)
        if step is None or step.restore is None or step.restore.command != command:
            return None
        retries_conflicts = step.restore.unrestored_count and (self._options.force or self._options.merge)
        if step.restore.finished and not retries_conflicts:
            return None
        return self._resume_restore(step, step.restore)

    def _resume_restore(self, step: StepRecord, restore_info: RestoreInfo) -> PreparedRestore | None:
        """Plan the scope of the restore `step` again, with `step` added so that its changes are not conflicts."""
        command = restore_info.command
        session = _get_session(step)
        steps = dict.fromkeys([step.id, *restore_info.undone_step_ids], Ownership.OWN)
        undone_steps = self._timeline.find_steps(restore_info.undone_step_ids)
        steps |= self._select_steps((undone for undone in undone_steps if undone.has_ambiguous_owner), session)
        prepared = self._plan_scope(RestoreScope(steps), command, f"finish `{command}`", session)
        inverse_command = _REDO if command == _UNDO else _UNDO if self._options.force else None
        return prepared and dataclasses.replace(prepared, inverse_command=inverse_command, is_resumed=True)

    def _iter_steps_in_effect(self) -> Iterator[StepRecord]:
        """Yield the named session's steps that are in effect, newest first; every actor's if none is named."""
        for step in self._timeline.iter_steps_newest_first():
            is_foreign = get_ownership(step, self._session_lineage) is Ownership.FOREIGN
            if not is_foreign and self._timeline.is_in_effect(step):
                yield step

    def _get_lineage(self, session: str | None) -> SessionLineage | None:
        """Return None, which stands for all actors, with `all_actors` or without a `session`."""
        if self._all_sessions:
            return self._timeline.all_sessions_lineage
        return None if self._all_actors or session is None else self._timeline.get_lineage(session)

    def _select_steps(self, steps: Iterable[StepRecord], default_session: str | None) -> dict[int, Ownership]:
        return select_owned_steps(steps, self._get_lineage(self._session or default_session))

    def _plan_scope(
        self, scope: RestoreScope, command: str, summary: str, default_session: str | None
    ) -> PreparedRestore | None:
        """Return None if `scope` is empty. Even an empty plan, once recorded, changes which steps are in effect."""
        if not scope.steps:
            return None
        scope.steps |= dict.fromkeys(self._list_hunk_restores(scope.steps), Ownership.OWN)
        plan = plan_restore(self._reader, scope, self._options)
        # The steps of a partial restore stay in effect.
        is_partial = bool(self._options.paths) or scope.record_seqs is not None or plan.omits_hunks
        restore_info = RestoreInfo(
            command=f"{command} --patch" if plan.omits_hunks else command,
            undone_step_ids=[] if is_partial else list(scope.steps),
            undone_record_seqs=plan.undone_record_seqs if is_partial else [],
            all_actors=self._all_actors or self._all_sessions,
            forced=self._options.force,
            hunk_step_ids=list(scope.steps) if plan.omits_hunks else [],
        )
        return PreparedRestore(plan, restore_info, summary, self._session or default_session)


def _omit_if_empty(prepared: PreparedRestore | None) -> PreparedRestore | None:
    return prepared if prepared is not None and (prepared.plan.actions or prepared.plan.has_diagnostics) else None


def _get_session(step: StepRecord) -> str | None:
    return step.owners[0].session if step.owners else None
