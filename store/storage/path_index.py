"""The records of each path, so that the cost of a file's history does not follow the length of the journal."""

from collections.abc import Iterator
from typing import Any

from turnback.store.records import ChangeRecord, ExchangeRecord, JournalRecord

_SEQ_BYTES = 8
# LMDB's keys have at most 511 bytes. Longer paths share a prefix, so readers must check each record's own path.
_MAX_PATH_BYTES = 500


class PathIndex:
    """Keys are a path, a NUL and a record's seq. Values are empty."""

    def __init__(self, lmdb_transaction: Any, handle: Any) -> None:
        self._transaction = lmdb_transaction
        self._handle = handle

    def add_record(self, record: JournalRecord) -> None:
        """Index `record` under each path that it names."""
        for key in _list_keys(record):
            self._transaction.put(key, b"", db=self._handle)

    def remove_record(self, record: JournalRecord) -> None:
        """Reverse `add_record`."""
        for key in _list_keys(record):
            self._transaction.delete(key, db=self._handle)

    def find_seqs(self, path: bytes) -> Iterator[int]:
        """Yield the seqs of the records that may name `path`, in ascending order."""
        return self._scan_prefix(path[:_MAX_PATH_BYTES] + b"\0")

    def find_descendant_seqs(self, directory: bytes) -> Iterator[int]:
        """Yield the seqs of the records that may name a path below `directory`, in no particular order."""
        return self._scan_prefix((directory + b"/")[:_MAX_PATH_BYTES] if directory else b"")

    def _scan_prefix(self, prefix: bytes) -> Iterator[int]:
        cursor = self._transaction.cursor(self._handle)
        if cursor.set_range(prefix):
            for key in cursor.iternext(values=False):
                if not key.startswith(prefix):
                    return
                yield int.from_bytes(key[-_SEQ_BYTES:])


def _list_keys(record: JournalRecord) -> list[bytes]:
    if isinstance(record, ChangeRecord):
        paths = [record.path]
    elif isinstance(record, ExchangeRecord):
        paths = [record.source, record.target]
    else:
        return []
    return [b"%b\0%b" % (path[:_MAX_PATH_BYTES], record.seq.to_bytes(_SEQ_BYTES)) for path in paths]
