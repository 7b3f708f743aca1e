"""Which history a session includes: its own, its subagents', and its ancestors' up to the fork."""

import collections
import math
from collections.abc import Iterable, Mapping

from turnback.store.records import Relation, SessionRecord, StepRecord


class SessionLineage:
    """The sessions whose history the session `name` includes. It has no members if `name` is unknown.

    The whole histories of `peer_names`, with their subagents', are included too.
    """

    def __init__(self, sessions: Mapping[str, SessionRecord], name: str, peer_names: Iterable[str] = ()) -> None:
        self.name = name
        self._end_seqs: dict[str, float] = {}  # by member: where its included history ends
        children: dict[str | None, list[str]] = collections.defaultdict(list)
        for child in sessions.values():
            if child.relation is not Relation.FORK:
                children[child.parent].append(child.name)
        self._add_members(list(peer_names), children, math.inf)
        session = sessions.get(name)
        end_seq = math.inf
        while session is not None:
            self._add_members([session.name], children, end_seq)
            if session.relation is not Relation.FORK or session.parent is None:
                break
            end_seq = session.created_seq
            session = sessions.get(session.parent)

    def _add_members(self, pending: list[str], children: Mapping[str | None, list[str]], end_seq: float) -> None:
        while pending:
            member = pending.pop()
            if member not in self._end_seqs:
                self._end_seqs[member] = end_seq
                pending += children[member]

    @property
    def members(self) -> list[str]:
        return list(self._end_seqs)

    def includes(self, session: str, seq: int) -> bool:
        """Return whether what `session` did at `seq` belongs to this lineage."""
        return seq < self._end_seqs.get(session, 0)

    def may_own(self, step: StepRecord) -> bool:
        """Return whether at least one possible owner of `step` is in this lineage."""
        return any(self.includes(owner.session, step.id) for owner in step.owners)

    def owns_exclusively(self, step: StepRecord) -> bool:
        """Return whether a session has certainly made `step`, and all of its owners are in this lineage."""
        if step.may_be_outside:
            return False
        return bool(step.owners) and all(self.includes(owner.session, step.id) for owner in step.owners)


def get_root_session(sessions: Mapping[str, SessionRecord], name: str) -> str:
    """Return the nearest ancestor of the session `name` that is not a subagent, which may be `name` itself."""
    session = sessions.get(name)
    while session is not None and session.relation is Relation.SUBAGENT and session.parent:
        name = session.parent
        session = sessions.get(name)
    return name
