"""The net changes of steps and turns, which `log`, `changes`, `diff` and retention all need."""

import collections
from collections.abc import Sequence

from turnback.protocol.replies import TurnCounts
from turnback.service.workspace import HistorySnapshot
from turnback.store.lineage import SessionLineage
from turnback.store.records import StepRecord, TurnRecord
lazy from turnback.restore.diff.changes import PathChange, compute_changes
lazy from turnback.restore.history.path_history import PathHistory
lazy from turnback.restore.history.timeline import is_late_step


def compute_step_changes(
    snapshot: HistorySnapshot,
    steps: list[StepRecord],
    path_prefixes: Sequence[bytes] = (),
    *,
    with_content: bool = False,
) -> list[PathChange]:
    """Return the net changes of `steps`, which are in ascending order, under `path_prefixes` (default: everywhere).

    Reads only the records that the steps span, unless `with_content` requires later records or the workspace.
    """
    if not steps:
        return []
    step_ids = {step.id for step in steps}
    first_seq = steps[0].id
    last_seq = max(step.end_seq or snapshot.transaction.metadata.last_seq for step in steps)
    history = PathHistory(snapshot.reader, first_seq, last_seq)
    changes = compute_changes(history, step_ids, path_prefixes)
    if with_content and (history.has_renames or any(map(_lacks_content, changes))):
        return compute_changes(PathHistory(snapshot.reader, first_seq), step_ids, path_prefixes, expand_renames=True)
    return changes


def _lacks_content(change: PathChange) -> bool:
    return any(version is not None and version.missing_reason is not None for version in (change.before, change.after))


def count_turn_changes(snapshot: HistorySnapshot, turn: TurnRecord) -> TurnCounts:
    """Return the number of paths that `turn` added, modified and deleted, and that its late steps changed."""
    steps = snapshot.timeline.get_turn_steps(turn)
    cache = snapshot.workspace.turn_counts_cache
    cache_key = (turn.number, *(step.id for step in steps))
    if cache_key in cache:
        return cache[cache_key]
    changes = compute_step_changes(snapshot, [step for step in steps if not is_late_step(step, turn)])
    late_changes = compute_step_changes(snapshot, [step for step in steps if is_late_step(step, turn)])
    kind_counts = collections.Counter(change.kind for change in changes)
    counts: TurnCounts = {
        "added": kind_counts["added"],
        "modified": kind_counts["modified"],
        "deleted": kind_counts["deleted"],
        "late": len(late_changes),
    }
    if all(step.end_seq for step in steps):
        cache[cache_key] = counts
    return counts


def find_newest_changing_turn(snapshot: HistorySnapshot, lineage: SessionLineage | None = None) -> TurnRecord | None:
    """Return the newest turn in `lineage` that changed a path. With no `lineage`, any turn except a subagent's."""
    for turn in snapshot.transaction.turns.iter_reversed():
        is_candidate = not turn.parent_turn if lineage is None else lineage.includes(turn.session, turn.begin_seq)
        if is_candidate and any(count_turn_changes(snapshot, turn).values()):
            return turn
    return None
