"""Typed, checksummed tables in one LMDB transaction."""

import itertools
import struct
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import msgspec
import xxhash

from turnback.store.errors import CorruptRowError
from turnback.store.records import (
    BlobRow,
    CheckpointRecord,
    EvictionRow,
    JournalRecord,
    PartialImageRow,
    SessionRecord,
    StepRecord,
    StoreMetadata,
    TurnRecord,
)
from turnback.store.storage.blocks import BlockStore
from turnback.store.storage.path_index import PathIndex

type TableHandles = dict[bytes, Any]

METADATA_TABLE = b"ledger"
RECORD_TABLE = b"records"
STEP_TABLE = b"steps"
TURN_TABLE = b"turns"
TURN_STEP_TABLE = b"turn_steps"
SESSION_TABLE = b"sessions"
BLOB_TABLE = b"kept"
BLOCK_TABLE = b"blocks"
REFERENCE_COUNT_TABLE = b"uses"
PATH_TABLE = b"paths"
CHECKPOINT_TABLE = b"checkpoints"
PARTIAL_IMAGE_TABLE = b"partial_images"
EVICTION_TABLE = b"evictions"
TABLE_NAMES = (
    METADATA_TABLE,
    RECORD_TABLE,
    STEP_TABLE,
    TURN_TABLE,
    TURN_STEP_TABLE,
    SESSION_TABLE,
    BLOB_TABLE,
    BLOCK_TABLE,
    REFERENCE_COUNT_TABLE,
    PATH_TABLE,
    CHECKPOINT_TABLE,
    PARTIAL_IMAGE_TABLE,
    EVICTION_TABLE,
)

_METADATA_KEY = 0
_MAX_KEY = (1 << 64) - 1
_CHECKSUM_BYTES = 4
_KEY = struct.Struct(">Q")
_TURN_STEP_KEY = struct.Struct(">QQ")
_encode_row = msgspec.msgpack.Encoder().encode
_ROW_DECODERS: dict[bytes, Callable[[bytes], Any]] = {
    METADATA_TABLE: msgspec.msgpack.Decoder(StoreMetadata).decode,
    RECORD_TABLE: msgspec.msgpack.Decoder(JournalRecord).decode,
    STEP_TABLE: msgspec.msgpack.Decoder(StepRecord).decode,
    TURN_TABLE: msgspec.msgpack.Decoder(TurnRecord).decode,
    SESSION_TABLE: msgspec.msgpack.Decoder(SessionRecord).decode,
    BLOB_TABLE: msgspec.msgpack.Decoder(BlobRow).decode,
    CHECKPOINT_TABLE: msgspec.msgpack.Decoder(CheckpointRecord).decode,
    PARTIAL_IMAGE_TABLE: msgspec.msgpack.Decoder(PartialImageRow).decode,
    EVICTION_TABLE: msgspec.msgpack.Decoder(EvictionRow).decode,
}


class Table[Row]:
    """Rows by integer key, each with a checksum, because LMDB does not detect corrupt values.

    Every read but `get` skips a corrupt row, so that the others stay usable, and adds its key to `corrupt_keys`.
    """

    def __init__(self, lmdb_transaction: Any, handles: TableHandles, name: bytes) -> None:
        self.name = name.decode()
        self.corrupt_keys: set[int] = set()
        self._transaction = lmdb_transaction
        self._handle = handles[name]
        self._decode_row: Callable[[bytes], Row] = _ROW_DECODERS[name]

    def __len__(self) -> int:
        return int(self._transaction.stat(self._handle)["entries"])

    def find(self, key: int) -> Row | None:
        """Return the row `key`, or None if it is absent or corrupt."""
        encoded_key = _KEY.pack(key)
        value = self._transaction.get(encoded_key, db=self._handle)
        return None if value is None else next(self._decode_rows([(encoded_key, value)]), None)

    def get(self, key: int) -> Row | None:
        """Return the row `key`, or None if it is absent. Raise CorruptRowError if it is corrupt."""
        row = self.find(key)
        if row is None and key in self.corrupt_keys:
            raise CorruptRowError(self.name, key)
        return row

    def put(self, key: int, row: Row) -> None:
        """Insert or replace the row `key`."""
        encoded_key = _KEY.pack(key)
        body = _encode_row(row)
        self._transaction.put(encoded_key, xxhash.xxh32_digest(encoded_key + body) + body, db=self._handle)

    def delete_row(self, key: int) -> None:
        """Delete the row `key`, if it exists."""
        self._transaction.delete(_KEY.pack(key), db=self._handle)

    def iter_keys(self) -> Iterator[int]:
        """Yield all keys in ascending order, including those of corrupt rows."""
        return map(int.from_bytes, self._transaction.cursor(self._handle).iternext(values=False))

    def iter_range(self, first: int = 0, last: int = 0) -> Iterator[Row]:
        """Yield the rows with keys from `first` to `last` inclusive, or to the end if `last` is 0."""
        cursor = self._transaction.cursor(self._handle)
        last_key = _KEY.pack(last)
        if cursor.set_range(_KEY.pack(first)):
            items = itertools.takewhile(lambda item: item[0] <= last_key, cursor) if last else cursor
            yield from self._decode_rows(items)

    def iter_reversed(self, before: int | None = None) -> Iterator[Row]:
        """Yield the rows with keys less than `before`, or all rows, in descending order."""
        cursor = self._transaction.cursor(self._handle)
        has_row = cursor.prev() if cursor.set_range(_KEY.pack(before or _MAX_KEY)) else cursor.last()
        if has_row:
            yield from self._decode_rows(cursor.iterprev())

    def _decode_rows(self, items: Iterable[tuple[bytes, bytes]]) -> Iterator[Row]:
        for encoded_key, value in items:
            body = value[_CHECKSUM_BYTES:]
            if xxhash.xxh32_digest(encoded_key + body) == value[:_CHECKSUM_BYTES]:
                yield self._decode_row(body)
            else:
                self.corrupt_keys.add(int.from_bytes(encoded_key))


class Transaction:
    """All tables, in one LMDB transaction. Construction raises CorruptRowError if the metadata row is corrupt."""

    def __init__(self, lmdb_transaction: Any, handles: TableHandles) -> None:
        self._transaction = lmdb_transaction
        self._handles = handles
        self._metadata_table: Table[StoreMetadata] = Table(lmdb_transaction, handles, METADATA_TABLE)
        self.records: Table[JournalRecord] = Table(lmdb_transaction, handles, RECORD_TABLE)
        self.steps: Table[StepRecord] = Table(lmdb_transaction, handles, STEP_TABLE)
        self.turns: Table[TurnRecord] = Table(lmdb_transaction, handles, TURN_TABLE)
        self.sessions: Table[SessionRecord] = Table(lmdb_transaction, handles, SESSION_TABLE)
        self.blobs: Table[BlobRow] = Table(lmdb_transaction, handles, BLOB_TABLE)
        self.checkpoints: Table[CheckpointRecord] = Table(lmdb_transaction, handles, CHECKPOINT_TABLE)
        self.path_index = PathIndex(lmdb_transaction, handles[PATH_TABLE])
        self.partial_images: Table[PartialImageRow] = Table(lmdb_transaction, handles, PARTIAL_IMAGE_TABLE)
        self.evictions: Table[EvictionRow] = Table(lmdb_transaction, handles, EVICTION_TABLE)
        self.blocks = BlockStore(lmdb_transaction, handles[BLOCK_TABLE], handles[REFERENCE_COUNT_TABLE])
        self.metadata = self._metadata_table.get(_METADATA_KEY) or StoreMetadata(has_path_index=True)
        self.released_blob_ids: set[int] = set()  # `Store.edit` deletes these files after the commit

    @property
    def found_corruption(self) -> bool:
        """Whether a read in this transaction has skipped a corrupt record, step or turn."""
        return bool(self.records.corrupt_keys or self.steps.corrupt_keys or self.turns.corrupt_keys)

    def save_metadata(self) -> None:
        """Write `metadata` back to its row."""
        self._metadata_table.put(_METADATA_KEY, self.metadata)

    def release_blob(self, blob_id: int) -> None:
        """Delete a blob's row, and schedule the deletion of its file."""
        self.blobs.delete_row(blob_id)
        self.released_blob_ids.add(blob_id)

    def clear_history(self) -> None:
        """Empty all tables but the metadata and the sessions. This needs almost no space, so a full disk allows it."""
        self.released_blob_ids.update(self.blobs.iter_keys())
        self.metadata.detached_trees = []
        for name in set(TABLE_NAMES) - {METADATA_TABLE, SESSION_TABLE}:
            self._transaction.drop(self._handles[name], delete=False)

    def get_used_bytes(self) -> int:
        """Return the size of the pages that the tables occupy."""
        all_stats = (self._transaction.stat(handle) for handle in self._handles.values())
        return sum(
            stats["psize"] * (stats["branch_pages"] + stats["leaf_pages"] + stats["overflow_pages"])
            for stats in all_stats
        )

    def iter_step_turns(self, step: StepRecord) -> Iterator[TurnRecord]:
        """Yield the turns that `step` belongs to: each owner's turn, and the parent turns of a subagent's."""
        for owner in step.owners:
            turn_number = owner.turn
            while turn_number and (turn := self.turns.find(turn_number)):
                yield turn
                turn_number = turn.parent_turn

    def put_step(self, step: StepRecord) -> None:
        """Insert or replace `step`, and index it under each of its turns."""
        self.steps.put(step.id, step)
        for turn in self.iter_step_turns(step):
            self._transaction.put(_TURN_STEP_KEY.pack(turn.number, step.id), b"", db=self._handles[TURN_STEP_TABLE])

    def get_turn_steps(self, turn_number: int) -> list[StepRecord]:
        """Return the retained steps of a turn and of its subagents, oldest first."""
        steps = (self.steps.find(_TURN_STEP_KEY.unpack(key)[1]) for key in self._iter_index_keys(turn_number))
        return [step for step in steps if step is not None]

    def delete_turn(self, turn_number: int) -> None:
        """Delete a turn and its index entries, but not its steps."""
        self.turns.delete_row(turn_number)
        for key in list(self._iter_index_keys(turn_number)):
            self._transaction.delete(key, db=self._handles[TURN_STEP_TABLE])

    def _iter_index_keys(self, turn_number: int) -> Iterator[bytes]:
        cursor = self._transaction.cursor(self._handles[TURN_STEP_TABLE])
        prefix = _KEY.pack(turn_number)
        if cursor.set_range(prefix):
            for key in cursor.iternext(values=False):
                if not key.startswith(prefix):
                    return
                yield key
