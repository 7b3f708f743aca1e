"""The records of some paths, across renames, found through the path index and not by reading the whole journal."""

import heapq
import sys
from collections.abc import Iterable, Iterator

from turnback.store.linux.paths import is_within, iter_ancestors
from turnback.store.records import ChangeRecord, ExchangeRecord
from turnback.store.storage.tables import Transaction

type PathRecord = ChangeRecord | ExchangeRecord


class PathRecordFinder:
    """Iterates, newest first, over the records at or below `paths`, and the renames of their ancestors.

    On reaching a rename into a selected path, it selects the source too, for the time before that rename. A path stays
    selected before it was renamed over, because editors save by renaming a temporary file.
    """

    def __init__(self, transaction: Transaction, paths: Iterable[bytes]) -> None:
        self._transaction = transaction
        self._paths: set[bytes] = set()
        self._ancestors: set[bytes] = set()
        self._queued_seqs: set[int] = set()
        self._queue: list[int] = []  # a max-heap
        for path in paths:
            self._select_path(path, sys.maxsize)

    def __iter__(self) -> Iterator[PathRecord]:
        while self._queue:
            record = self._transaction.records.find(heapq.heappop_max(self._queue))
            if isinstance(record, ChangeRecord) and self._is_selected(record.path):
                if record.renamed_from:
                    # The source's record is in the same step, before or after this one.
                    step = self._transaction.steps.find(record.step_id)
                    self._select_path(record.renamed_from, step.end_seq if step and step.end_seq else sys.maxsize)
                yield record
            elif isinstance(record, ExchangeRecord) and self._follow_exchange(record):
                yield record

    def _is_selected(self, path: bytes) -> bool:
        return path in self._paths or b"" in self._paths or not self._paths.isdisjoint(iter_ancestors(path))

    def _follow_exchange(self, record: ExchangeRecord) -> bool:
        """Select the earlier names of what `record` moved into the selection. Return whether it affects that."""
        ends = (record.source, record.target)
        if not any(self._is_selected(path) or path in self._ancestors for path in ends):
            return False
        earlier_paths = []
        for old_path, new_path, signature in (*ends, record.source_signature), (*ends[::-1], record.target_signature):
            if signature is not None and self._is_selected(new_path):
                earlier_paths.append(old_path)
            elif signature is not None and new_path in self._ancestors:
                earlier_paths += [old_path + path[len(new_path) :] for path in self._paths if is_within(path, new_path)]
        for path in earlier_paths:
            self._select_path(path, record.seq)
        return True

    def _select_path(self, path: bytes, end_seq: int) -> None:
        if self._is_selected(path):
            return
        self._paths.add(path)
        index = self._transaction.path_index
        seqs = {*index.find_seqs(path), *index.find_descendant_seqs(path)}
        for ancestor in set(iter_ancestors(path)) - self._ancestors:
            self._ancestors.add(ancestor)
            seqs.update(index.find_seqs(ancestor))
        new_seqs = {seq for seq in seqs - self._queued_seqs if seq < end_seq}
        self._queued_seqs |= new_seqs
        self._queue += new_seqs
        heapq.heapify_max(self._queue)
