"""The active sessions: their processes, turns, tool calls and open steps."""

import dataclasses
import os
import time
from collections.abc import Hashable, Iterable
from typing import NamedTuple

from turnback.daemon.command_steps import Command, CommandTracker
from turnback.processes import procfs, session_processes
from turnback.processes.process_cache import ProcessInfo
from turnback.processes.session_processes import SESSION_VARIABLE, SessionProcesses
from turnback.protocol.errors import BadRequestError
from turnback.protocol.requests import SessionIdentityRequest, TurnBeginRequest
from turnback.service.workspace import OpenWorkspace
from turnback.store.records import (
    MAX_LABEL_LENGTH,
    MAX_PROMPT_LENGTH,
    Owner,
    Relation,
    SessionRecord,
    StepRecord,
    TurnRecord,
)


class ToolCall(NamedTuple):
    """The fields of a `call_begin` request that describe the call."""

    id: str
    tool: str = ""
    summary: str = ""
    is_in_process: bool = True


@dataclasses.dataclass(eq=False)
class ActiveSession(SessionProcesses):
    """The state of a session that exists only while the daemon runs."""

    record: SessionRecord
    host_name: str | None = None  # the session of the `turnback run` that started its process
    is_covered: bool = True  # false if its process bypasses the mount
    open_turn: TurnRecord | None = None
    calls: list[ToolCall] = dataclasses.field(default_factory=list)  # the open ones, oldest first
    command_tracker: CommandTracker | None = None  # set if the open turn has a step for each command

    @property
    def open_calls(self) -> list[str]:
        """The ids of the open calls during which the session's own process may write."""
        return [call.id for call in self.calls if call.is_in_process]

    def find_call(self, call_id: str) -> ToolCall | None:
        """Return the newest open call whose id is `call_id`."""
        return next((call for call in reversed(self.calls) if call.id == call_id), None)

    @property
    def name(self) -> str:
        return self.record.name

    @property
    def is_subagent(self) -> bool:
        return self.record.relation is Relation.SUBAGENT

    @property
    def is_fallback_owner(self) -> bool:
        """Whether it has an open turn but identifies no process, and so owns whatever no other session does."""
        return self.open_turn is not None and self.root_process is None and self.marker is None

    def has_exited(self) -> bool:
        """Return whether it has a root process that no longer exists."""
        return self.root_process is not None and not procfs.is_process_alive(self.root_process.pid)


class SessionRegistry:
    """Changes are enqueued in the intent log, which the caller flushes."""

    def __init__(self, workspace: OpenWorkspace) -> None:
        self._workspace = workspace
        self._store = workspace.store
        self._recorder = workspace.recorder
        self._open_steps: dict[Hashable, StepRecord] = {}  # by owners and command
        self._provisional_step_ids: set[int] = set()  # labelled by a fork that had not executed yet
        self._unnamed_run_names: set[str] = set()
        self.active_sessions: dict[str, ActiveSession] = {}
        session_processes.truncate_log(self._store.directory)
        # The sessions of earlier mounts that have not been activated. Their processes may still be running.
        self.inactive_sessions = session_processes.load_session_processes(self._store.directory)
        self.marker_names = session_processes.get_marker_names(self.inactive_sessions)

    def register_session(self, request: SessionIdentityRequest, process: ProcessInfo | None) -> ActiveSession:
        """Create the session if it is new, and update what it owns. `process` is that of `request.pid`."""
        marked_names = self._find_marked_names(process.markers if process else ())
        host_name = next((name for name in marked_names if name != request.session), None)
        if request.session not in self._workspace.sessions:
            self._create_session(request, host_name)
        session = self._activate_session(request.session)
        if process is not None:
            session.root_process = process.key
            session.host_name = None if session.is_subagent else host_name
        elif session.has_exited():
            session.root_process = None
        if request.marker is not None:
            session.marker = os.fsencode(request.marker)
            self.marker_names |= {session.marker.partition(b"=")[0]}
        return session

    def _create_session(self, request: SessionIdentityRequest, host_name: str | None) -> None:
        if request.parent == request.session:
            raise BadRequestError(f"session {request.session} cannot be its own parent; name another")
        record = SessionRecord(request.session, self._store.next_seq())
        if request.parent is not None:
            if request.parent not in self._workspace.sessions:
                self._add_record(SessionRecord(request.parent, self._store.next_seq()))
            record.parent = request.parent
            record.relation = Relation(request.relation)
        elif host_name is not None:
            record.parent = host_name
            record.relation = Relation.HOSTED
        elif isinstance(request, TurnBeginRequest) and request.unnamed_run:
            record.is_sequential_run = not self._mark_overlapping_runs()
            self._unnamed_run_names.add(record.name)
        self._add_record(record)

    def _mark_overlapping_runs(self) -> bool:
        """Exclude the unnamed runs that are still running from the sequential ones. Return whether there are any."""
        runs = (self.active_sessions[name] for name in self._unnamed_run_names)
        self._unnamed_run_names = {run.name for run in runs if run.open_turn is not None and not run.has_exited()}
        for name in self._unnamed_run_names:
            self._workspace.sessions[name].is_sequential_run = False
            self._store.log.enqueue(self._workspace.sessions[name])
        return bool(self._unnamed_run_names)

    def _add_record(self, record: SessionRecord) -> None:
        self._workspace.sessions[record.name] = record
        self._store.log.enqueue(record)

    def _activate_session(self, name: str) -> ActiveSession:
        if name not in self.active_sessions:
            session = ActiveSession(self._workspace.sessions[name])
            if earlier_processes := self.inactive_sessions.pop(name, None):
                session.turn_boundaries = earlier_processes.turn_boundaries
                session.logged_boundary_count = len(session.turn_boundaries)
                if session.is_in_turn:  # the unmount has ended that turn
                    session.turn_boundaries.append(procfs.get_current_start_order())
            self.active_sessions[name] = session
        return self.active_sessions[name]

    def _find_marked_names(self, markers: Iterable[bytes]) -> list[str]:
        """Return the existing sessions that a TURNBACK_SESSION entry in `markers` names."""
        prefix = SESSION_VARIABLE + b"="
        names = (os.fsdecode(marker.removeprefix(prefix)) for marker in markers if marker.startswith(prefix))
        return [name for name in names if name in self._workspace.sessions]

    def find_sessions_by_marker(self, markers: frozenset[bytes]) -> list[ActiveSession]:
        """Return the sessions that `markers` identify, and activate any that TURNBACK_SESSION names."""
        named_sessions = [self._activate_session(name) for name in self._find_marked_names(markers)]
        return named_sessions + [
            session
            for session in self.active_sessions.values()
            if session.marker in markers and session not in named_sessions
        ]

    def count_active_turns(self) -> int:
        """Return the number of open turns, except those whose session's process has exited."""
        sessions = self.active_sessions.values()
        return sum(session.open_turn is not None and not session.has_exited() for session in sessions)

    def begin_turn(self, session: ActiveSession, label: str = "", key: str = "") -> TurnRecord:
        """End the open turn and begin another. If the open turn has the non-empty `key`, return it instead."""
        if session.open_turn is not None and key and session.open_turn.key == key:
            return session.open_turn
        self.end_turn(session)
        self.end_steps()
        self._workspace.last_turn += 1
        turn = TurnRecord(
            number=self._workspace.last_turn,
            session=session.name,
            label=_truncate_label(label, MAX_PROMPT_LENGTH),
            time=time.time(),
            begin_seq=self._store.next_seq(),
            key=key,
        )
        if session.is_subagent and (parent := self._workspace.sessions.get(session.record.parent or "")):
            turn.parent_turn = parent.last_turn
        host = self.active_sessions.get(session.host_name or "")
        if host is not None and host.open_turn is not None:
            turn.host_turn = host.open_turn.number
            host.open_turn.is_host = True
            self._store.log.enqueue(host.open_turn)
        session.open_turn = turn
        session.turn_boundaries.append(procfs.get_current_start_order())
        session.record.last_turn = turn.number
        self._store.log.enqueue(turn)
        self._store.log.enqueue(session.record)
        return turn

    def end_turn(self, session: ActiveSession, ref: str = "") -> TurnRecord | None:
        """End the open turn, if there is one, and all its calls. Return that turn."""
        turn = session.open_turn
        session.open_turn = None
        session.calls.clear()
        session.command_tracker = None
        if turn is not None:
            session.turn_boundaries.append(procfs.get_current_start_order())
            # End the steps of all sessions, so that no step spans a turn boundary.
            self.end_steps()
            turn.end_seq = self._store.next_seq()
            turn.ref = ref
            self._store.log.enqueue(turn)
        return turn

    def begin_call(self, session: ActiveSession, call: ToolCall) -> TurnRecord:
        """Begin a tool call, and a turn if none is open. A repeated id is ignored; calls with no id are counted."""
        turn = session.open_turn or self.begin_turn(session)
        if not call.id or session.find_call(call.id) is None:
            self.end_steps(session.name)
            session.calls.append(call)
        return turn

    def end_call(self, session: ActiveSession, call_id: str) -> None:
        """End a tool call, if it is open."""
        if call := session.find_call(call_id):
            self.end_steps(session.name)
            session.calls.remove(call)

    def end_session(self, session: ActiveSession) -> None:
        """End the open turn and release the root process. Marked background jobs still belong to the session."""
        self.end_turn(session)
        session.root_process = None

    def get_open_step(
        self, sessions: list[ActiveSession], *, may_be_outside: bool = False, process: ProcessInfo | None = None
    ) -> StepRecord:
        """Return the open step that exactly `sessions` own, for a change by `process`, beginning it if necessary."""
        owners = tuple(Owner(session.name, session.record.last_turn) for session in sessions)
        command = self._enter_command(sessions[0], process) if len(sessions) == 1 else None
        key = (owners, may_be_outside, command and command.key)
        step = self._open_steps.get(key)
        if step is None:
            step = self._open_steps[key] = self._recorder.begin_step(owners)
            step.may_be_outside = may_be_outside
            if len(sessions) == 1:
                self._label_new_step(step, sessions[0], command)
            if step.may_be_outside or step.tool or step.summary:
                self._store.log.enqueue(step)
        if command is not None and command.is_final and step.id in self._provisional_step_ids:
            self._provisional_step_ids.remove(step.id)
            _set_label(step, command)
            self._store.log.enqueue(step)
        return step

    def _enter_command(self, session: ActiveSession, process: ProcessInfo | None) -> Command | None:
        """Return the command of `process`, if the session's steps follow commands. A new one ends the other steps."""
        tracker = session.command_tracker
        command = None if tracker is None or session.calls else tracker.find_command(session.root_process, process)
        if tracker is not None and command is not None and command.key not in tracker.known_keys:
            tracker.known_keys.add(command.key)
            self.end_steps(session.name)
        return command

    def _label_new_step(self, step: StepRecord, session: ActiveSession, command: Command | None) -> None:
        if session.command_tracker is not None:
            session.command_tracker.step_count += 1
        if label := command or next(reversed(session.calls), None):
            _set_label(step, label)
        if command is not None and not command.is_final:
            self._provisional_step_ids.add(step.id)

    def end_steps(self, session_name: str | None = None) -> None:
        """End the open steps that `session_name` owns or shares, or by default all open steps."""
        for key, step in list(self._open_steps.items()):
            if session_name is None or any(owner.session == session_name for owner in step.owners):
                self._provisional_step_ids.discard(step.id)
                self._recorder.end_step(self._open_steps.pop(key))


def _set_label(step: StepRecord, label: Command | ToolCall) -> None:
    step.tool = _truncate_label(label.tool)
    step.summary = _truncate_label(label.summary)


def _truncate_label(text: str, max_length: int = MAX_LABEL_LENGTH) -> str:
    return text[:max_length].encode(errors="replace").decode()  # removes lone surrogates
