"""What `status`, `log` and restores say about retention."""

import os
import shlex
import time

from turnback.protocol import replies, requests
from turnback.service.workspace import HistorySnapshot
from turnback.store.linux.files import NO_SPACE_ERRNOS, suppress_os_errors
from turnback.store.maintenance.eviction_report import mark_evictions_reported
from turnback.store.records import EvictionKind, EvictionRow
from turnback.store.storage.tables import Transaction
from turnback.store.store import Store
from turnback.text import escape_control_characters, pluralize
lazy from turnback.restore.errors import HistoryEvictedError

_FILE_DESCRIPTIONS = frozendict(
    {
        EvictionKind.IGNORED_CONTENT: "ignored files",
        EvictionKind.LARGE_CONTENT: "large files",
        EvictionKind.OTHER_CONTENT: "files",
    }
)


def list_dropped_history(transaction: Transaction) -> list[replies.DroppedEntry]:
    """Return all that retention has dropped, least valuable first."""
    return [
        {
            "kind": row.kind.name.lower(),
            "outside": row.is_unattributed,
            "count": row.count,
            "first_turn": row.first_turn or None,
            "last_turn": row.last_turn or None,
            "paths": [os.fsdecode(path) for path in row.paths],
            "time": row.time,
            "message": _format_row(row),
        }
        for row in transaction.evictions.iter_range()
    ]


def take_eviction_notes(store: Store, request: requests.RestoreRequestBase) -> list[str]:
    """Return what has been dropped since the user's previous restore. A dry run or a model's restore leaves it due."""
    with store.database.read() as transaction:
        notes = [
            f"Retention dropped {_format_row(row)}."
            for row in transaction.evictions.iter_range()
            if not row.is_reported
        ]
    if notes and not (request.dry_run or request.by_model):
        with suppress_os_errors("marking evictions as reported", *NO_SPACE_ERRNOS):
            store.edit(mark_evictions_reported)
    return notes


def require_no_evicted_turns(snapshot: HistorySnapshot, request: requests.RestoreRequestBase) -> None:
    """Raise HistoryEvictedError if `request`, which has found nothing to undo, would have gone on to evicted turns."""
    is_start = isinstance(request, requests.RestoreRequest) and not request.turn
    if request.resume or not (is_start or isinstance(request, requests.UndoRequest | requests.RollbackRequest)):
        return
    transaction = snapshot.transaction
    if not any(row.kind is EvictionKind.RECORDS for row in transaction.evictions.iter_range()):
        return  # history that the user has purged is not missed
    timeline = snapshot.timeline
    if request.session is None:
        if any(session or request.all for session in transaction.metadata.evicted_before):
            raise HistoryEvictedError(next(transaction.turns.iter_keys(), None))
    elif request.session in timeline.sessions:
        timeline.require_reachable(0, timeline.get_lineage(request.session))


def describe_retention_obstacle(store: Store, transaction: Transaction, store_bytes: int) -> str | None:
    """Return why retention cannot free space, if the store of `store_bytes` is over its cap or its disk is low."""
    blocked_eviction = transaction.metadata.blocked_eviction
    is_over_cap = blocked_eviction is not None and store_bytes > blocked_eviction.max_bytes
    if (checkpoint := next(transaction.checkpoints.iter_range(), None)) and (is_over_cap or store.disk_space.is_low()):
        command = shlex.join(["turnback", "checkpoint", "--delete", checkpoint.name])
        return (
            f"{'the store is over its cap' if is_over_cap else 'the disk is nearly full'}, and all that sessions have "
            f"changed since the checkpoint {checkpoint.name} is retained; `{command}` releases it"
        )
    if blocked_eviction is None or not is_over_cap:
        return None
    if blocked_eviction.keeps_recent_content:
        return (
            "the store is over its default cap, because the newest turn and what sessions destroyed in the last "
            "seven days are retained; set max_mebibytes to enforce a cap"
        )
    return "the store is over its cap, because the newest turn and the newest restore are retained"


def _format_row(row: EvictionRow) -> str:
    turn_range = (
        f"turn {row.first_turn}" if row.first_turn == row.last_turn else f"turns {row.first_turn}..{row.last_turn}"
    )
    date = time.strftime("%Y-%m-%d", time.localtime(row.time))
    if row.kind is EvictionKind.RECORDS:
        if row.is_unattributed:
            return f"{pluralize(row.count, 'old step')} outside any turn, last on {date}"
        return f"{pluralize(row.count, 'old turn')} ({turn_range}), last on {date}"
    origin = "outside any session" if row.is_unattributed else f"in {turn_range}" if row.first_turn else "by restores"
    paths = ", ".join(escape_control_characters(os.fsdecode(path)) for path in row.paths)
    changes = pluralize(row.count, "change")
    return f"the content of {changes} to {_FILE_DESCRIPTIONS[row.kind]} {origin} (such as {paths}), last on {date}"
