"""Content in LMDB: zstd-compressed, reference-counted blocks, keyed by their xxh3-128 digest."""

import functools
from collections.abc import Mapping
from compression import zstd
from typing import Any

import xxhash

from turnback.store.errors import CorruptContentError
from turnback.store.records import BLOCK_BYTES

DIGEST_BYTES = 16


def compute_digest(data: bytes) -> bytes:
    """Return the digest of a block, which is a prefix of its key."""
    return xxhash.xxh3_128_digest(data)


def split_blocks(data: bytes) -> dict[int, bytes]:
    """Return the blocks of `data` by index."""
    return {offset // BLOCK_BYTES: data[offset : offset + BLOCK_BYTES] for offset in range(0, len(data), BLOCK_BYTES)}


class BlockStore:
    """The blocks and their reference counts, in one LMDB transaction."""

    def __init__(self, lmdb_transaction: Any, data_table: Any, reference_count_table: Any) -> None:
        self._transaction = lmdb_transaction
        self._data_table = data_table
        self._reference_count_table = reference_count_table

    @functools.cached_property
    def _compressor(self) -> zstd.ZstdCompressor:
        return zstd.ZstdCompressor(level=1)

    def get(self, key: bytes) -> bytes:
        """Return the verified data of the block `key`, or raise CorruptContentError."""
        frame = self._transaction.get(key, db=self._data_table)
        if frame is None:
            raise CorruptContentError(missing=True)
        try:
            data = zstd.ZstdDecompressor().decompress(frame, BLOCK_BYTES)  # a corrupt frame can declare any size
        except zstd.ZstdError as error:
            raise CorruptContentError(missing=False) from error
        if compute_digest(data) != key[:DIGEST_BYTES]:
            raise CorruptContentError(missing=False)
        return data

    def add(self, data: bytes) -> bytes:
        """Add a reference to `data` and return its key. A stored block is shared only if its bytes are equal."""
        key = compute_digest(data)
        while (reference_count := self._get_reference_count(key)) and not self._has_data(key, data):
            key += b"+"  # xxhash is not collision-resistant
        if not reference_count:
            # One FLUSH_FRAME call writes the content size into the frame header, which format 1 requires.
            frame = self._compressor.compress(data, zstd.ZstdCompressor.FLUSH_FRAME)
            self._transaction.put(key, frame, db=self._data_table)
        self._set_reference_count(key, reference_count + 1)
        return key

    def add_reference(self, key: bytes) -> None:
        """Add a reference to the stored block `key`, or raise CorruptContentError if there is none."""
        reference_count = self._get_reference_count(key)
        if not reference_count:
            raise CorruptContentError(missing=True)
        self._set_reference_count(key, reference_count + 1)

    def release(self, key: bytes) -> None:
        """Remove one reference to the block `key`, and delete the block with its last reference."""
        reference_count = self._get_reference_count(key)
        if reference_count > 1:
            self._set_reference_count(key, reference_count - 1)
        else:
            self._delete_block(key)

    def reset_reference_counts(self, reference_counts: Mapping[bytes, int]) -> None:
        """Store `reference_counts`, and delete every block that is not among them."""
        for key in list(self._transaction.cursor(self._data_table).iternext(values=False)):
            if key not in reference_counts:
                self._delete_block(key)
            elif self._get_reference_count(key) != reference_counts[key]:
                self._set_reference_count(key, reference_counts[key])

    def _get_reference_count(self, key: bytes) -> int:
        return int.from_bytes(self._transaction.get(key, b"", db=self._reference_count_table))

    def _set_reference_count(self, key: bytes, reference_count: int) -> None:
        self._transaction.put(key, reference_count.to_bytes(8), db=self._reference_count_table)

    def _delete_block(self, key: bytes) -> None:
        self._transaction.delete(key, db=self._reference_count_table)
        self._transaction.delete(key, db=self._data_table)

    def _has_data(self, key: bytes, data: bytes) -> bool:
        try:
            return self.get(key) == data
        except CorruptContentError:
            return False
