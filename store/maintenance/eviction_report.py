"""Running totals of what retention has dropped: one row for each kind, and for sessions or unattributed changes."""

import time
from collections.abc import Sequence

from turnback.store.records import EvictionKind, EvictionRow
from turnback.store.storage.tables import Transaction

_MAX_PATHS = 3


def record_eviction(
    transaction: Transaction,
    kind: EvictionKind,
    count: int,
    *,
    is_unattributed: bool,
    paths: Sequence[bytes] = (),
    turn_numbers: Sequence[int] = (),
) -> None:
    """Add `count` changes or turns to the row of `kind`, which then counts as not yet reported."""
    key = 2 * kind + is_unattributed
    row = transaction.evictions.find(key) or EvictionRow(kind, is_unattributed)
    row.time = time.time()
    row.count += count
    row.paths = list(dict.fromkeys([*paths, *row.paths]))[:_MAX_PATHS]
    if turn_numbers:
        row.first_turn = min(*turn_numbers, row.first_turn or turn_numbers[0])
        row.last_turn = max(*turn_numbers, row.last_turn)
    row.is_reported = False
    transaction.evictions.put(key, row)


def mark_evictions_reported(transaction: Transaction) -> None:
    """Keep the next restore from repeating the rows."""
    for key in list(transaction.evictions.iter_keys()):
        if (row := transaction.evictions.find(key)) is not None:
            row.is_reported = True
            transaction.evictions.put(key, row)
