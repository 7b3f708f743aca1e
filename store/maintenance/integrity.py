"""The checker behind `turnback check`: it reads every row, block and blob."""

import collections
from collections.abc import Callable, Iterator
from typing import NamedTuple

from turnback.store.errors import CorruptContentError, CorruptRowError
from turnback.store.records import ChangeRecord
from turnback.store.storage.blobs import BlobStore
from turnback.store.storage.tables import Transaction


class IntegrityProblem(NamedTuple):
    """One piece of corruption, and the numbers of the turns that it affects."""

    path: bytes  # empty for a corrupt row
    reason: str
    turns: list[int]
    code: str  # "missing_content", "corrupt_content" or "corrupt_row"


def find_problems(
    transaction: Transaction, blobs: BlobStore, report_progress: Callable[[int, int], None]
) -> Iterator[IntegrityProblem]:
    """Yield every problem in the store. `report_progress` receives the checked and the total number of records."""
    verified_keys: set[bytes] = set()
    record_count = len(transaction.records)
    for checked_count, record in enumerate(transaction.records.iter_range()):
        report_progress(checked_count, record_count)
        if not isinstance(record, ChangeRecord):
            continue
        try:
            _verify_content(transaction, blobs, record, verified_keys)
        except CorruptContentError as error:
            step = transaction.steps.find(record.step_id)
            turn_numbers = [turn.number for turn in transaction.iter_step_turns(step)] if step else []
            code = "missing_content" if error.missing else "corrupt_content"
            yield IntegrityProblem(record.path, error.reason, turn_numbers, code)
    yield from _find_corrupt_rows(transaction)


def _verify_content(
    transaction: Transaction, blobs: BlobStore, change: ChangeRecord, verified_keys: set[bytes]
) -> None:
    for image in change.images:
        if image.blob_id:
            blobs.verify_blob(image.blob_id, transaction.blobs.find(image.blob_id))
        if image.has_blocks:
            for key in set(image.blocks.values()) - verified_keys:
                transaction.blocks.get(key)
                verified_keys.add(key)


def _find_corrupt_rows(transaction: Transaction) -> Iterator[IntegrityProblem]:
    """Reading a table fills its `corrupt_keys`. The caller has read the records already."""
    turns = list(transaction.turns.iter_range())
    collections.deque(transaction.sessions.iter_range(), maxlen=0)
    collections.deque(transaction.steps.iter_range(), maxlen=0)
    for table in (transaction.sessions, transaction.steps, transaction.records):
        for seq in sorted(table.corrupt_keys):
            turn_numbers = [
                turn.number for turn in turns if turn.begin_seq < seq and (not turn.end_seq or seq < turn.end_seq)
            ]
            yield IntegrityProblem(b"", CorruptRowError(table.name, seq).reason, turn_numbers, "corrupt_row")
    for turn_number in sorted(transaction.turns.corrupt_keys):
        yield IntegrityProblem(b"", f"the row of turn {turn_number} is corrupt", [turn_number], "corrupt_row")
