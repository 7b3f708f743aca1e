"""The rules that decide which sessions own a process. docs/restoring.md states them for users."""

import itertools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from turnback.daemon.sessions import ActiveSession, SessionRegistry
from turnback.processes.process_cache import ProcessInfo


class Owners(NamedTuple):
    """Who may have made a change: none of the sessions, one, or several if the owner is ambiguous."""

    sessions: list[ActiveSession]
    may_be_outside: bool = False  # the user is a candidate besides `sessions`


def find_owners(registry: SessionRegistry, process: ProcessInfo | None) -> Owners:
    """Return the owners of a change that `process` makes now. The nearest session that can own it wins."""
    if process is not None and (owners := _find_nearest_owners(registry, process)):
        return owners
    sessions = registry.active_sessions.values()
    return Owners(_narrow_candidates([session for session in sessions if session.is_fallback_owner]))


def find_identified_sessions(registry: SessionRegistry, process: ProcessInfo | None) -> list[ActiveSession]:
    """Return the nearest sessions whose root process or marker identifies `process`, even between their turns."""
    if process is not None:
        for _, sessions in _iter_identified_sessions(registry, process):
            return _narrow_candidates(sessions)
    return []


def merge_owners(candidates: Iterable[Owners]) -> Owners:
    """Return the owners of a change that any one of `candidates` may have made."""
    sessions: set[ActiveSession] = set()
    may_be_outside = False
    for candidate in candidates:
        sessions.update(candidate.sessions)
        may_be_outside |= candidate.may_be_outside or not candidate.sessions
    return Owners(_sort_by_creation(sessions), may_be_outside and bool(sessions))


def _find_nearest_owners(registry: SessionRegistry, process: ProcessInfo) -> Owners | None:
    nearer_sessions: list[ActiveSession] = []
    for ancestor, sessions in _iter_identified_sessions(registry, process):
        idle_sessions = [session for session in sessions if not _is_owner(session, process, ancestor)]
        candidates = [
            session
            for session in sessions
            if session not in idle_sessions
            and not any(_is_idle_host(session, idle_session) for idle_session in nearer_sessions + idle_sessions)
            and not any(_is_sibling(session, nearer_session) for nearer_session in nearer_sessions)
        ]
        nearer_sessions += idle_sessions
        if candidates:
            candidates = _narrow_candidates(candidates)
            return Owners(candidates, any(_is_started_between_turns(owner, process, ancestor) for owner in candidates))
    return None


def _iter_identified_sessions(
    registry: SessionRegistry, process: ProcessInfo
) -> Iterator[tuple[ProcessInfo, list[ActiveSession]]]:
    """Yield each ancestor of `process` that is a session's root process or introduces its marker, nearest first."""
    for ancestor in process.iter_ancestors():
        sessions = [session for session in registry.active_sessions.values() if session.root_process == ancestor.key]
        if sessions:
            yield ancestor, sessions
        # A marker is inherited, so it counts only at the first process that has it.
        new_markers = ancestor.markers - ancestor.parent.markers if ancestor.parent else ancestor.markers
        if new_markers and (sessions := registry.find_sessions_by_marker(new_markers)):
            yield ancestor, sessions + _find_detaching_sessions(registry, sessions, ancestor)


def _find_detaching_sessions(
    registry: SessionRegistry, hosts: list[ActiveSession], process: ProcessInfo
) -> list[ActiveSession]:
    """Return the hosted sessions from which `process`, which has only the marker of `hosts`, may have detached."""
    host_names = {host.name for host in hosts}
    if any(host.host_name in host_names for host in hosts):
        return []
    return [
        session
        for session in registry.active_sessions.values()
        if session.host_name in host_names
        and session.root_process is not None
        and session.root_process.start_order < process.key.start_order
        and not session.has_exited()
    ]


def _is_owner(session: ActiveSession, process: ProcessInfo, identified_ancestor: ProcessInfo) -> bool:
    """A detached process that was started between turns, such as a shell in tmux, stays the user's in later turns."""
    if not session.can_own(process):
        return False
    is_detached = all(ancestor.key != session.root_process for ancestor in identified_ancestor.iter_ancestors())
    return not (is_detached and _is_started_between_turns(session, process, identified_ancestor))


def _is_started_between_turns(session: ActiveSession, process: ProcessInfo, identified_ancestor: ProcessInfo) -> bool:
    """Return whether `process` is marked, and it or a marked ancestor was started between two turns of `session`.

    Below the harness, that is either a command that the user left running, or a server that the harness restarted.
    """
    root = session.root_process
    if root is None or identified_ancestor.key == root:
        return False
    is_below_root = any(ancestor.key == root for ancestor in identified_ancestor.iter_ancestors())
    startup_count = session.count_boundaries_before(root) if is_below_root else 0
    marked_ancestors = itertools.takewhile(
        lambda ancestor: ancestor is not identified_ancestor.parent, process.iter_ancestors()
    )
    return any(
        session.count_boundaries_before(ancestor.key) > startup_count and not session.is_job_of_turn(ancestor)
        for ancestor in marked_ancestors
    )


def _is_idle_host(session: ActiveSession, hosted_session: ActiveSession) -> bool:
    """A host with an open call is no `turnback run`, but an agent that runs the hosted harness as a tool."""
    return session.name == hosted_session.host_name and not session.open_calls


def _is_sibling(session: ActiveSession, other_session: ActiveSession) -> bool:
    """Return whether both are conversations in one harness process, and `other_session` is no subagent of `session`."""
    is_parent = other_session.is_subagent and other_session.record.parent == session.name
    return not is_parent and session.root_process is not None and session.root_process == other_session.root_process


def _narrow_candidates(candidates: list[ActiveSession]) -> list[ActiveSession]:
    """Prefer a hosted session to its host; then those with an open call, an open turn, or any turn, in that order."""
    if len(candidates) < 2:
        return candidates
    host_names = {session.host_name for session in candidates}
    candidates = [session for session in candidates if session.name not in host_names]
    busy_sessions = [session for session in candidates if session.open_calls]
    if not busy_sessions:
        busy_sessions = [session for session in candidates if session.open_turn is not None]
    # A parent's call stays open while its subagent runs.
    waiting_names = {session.record.parent for session in busy_sessions if session.is_subagent}
    busy_sessions = [session for session in busy_sessions if session.name not in waiting_names]
    return _sort_by_creation(
        busy_sessions or [session for session in candidates if session.record.last_turn] or candidates
    )


def _sort_by_creation(sessions: Iterable[ActiveSession]) -> list[ActiveSession]:
    return sorted(sessions, key=lambda session: session.record.created_seq)
