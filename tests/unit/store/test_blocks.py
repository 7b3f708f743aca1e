"""Reference counts, hash collisions and corrupt blocks."""

from compression import zstd

import lmdb
import pytest

from turnback.store.errors import CorruptContentError
from turnback.store.records import BLOCK_BYTES
from turnback.store.storage.blocks import BlockStore, split_blocks


@pytest.fixture
def environment(tmp_path):
    with lmdb.open(str(tmp_path), max_dbs=2) as environment:
        yield environment


@pytest.fixture
def transaction(environment):
    """A write transaction whose default table holds the blocks' frames."""
    with environment.begin(environment.open_db(b"data"), write=True) as transaction:
        yield transaction


@pytest.fixture
def blocks(environment, transaction):
    return BlockStore(transaction, *(environment.open_db(name, txn=transaction) for name in (b"data", b"counts")))


def test_release_of_shared_block_deletes_it_with_last_reference(blocks):
    key = blocks.add(b"data")
    assert blocks.add(b"data") == key
    blocks.release(key)
    assert blocks.get(key) == b"data"
    blocks.release(key)
    with pytest.raises(CorruptContentError) as raised:
        blocks.get(key)
    assert raised.value.missing


def test_add_with_hash_collision_keeps_both_blocks(blocks, monkeypatch):
    monkeypatch.setattr("turnback.store.storage.blocks.compute_digest", lambda data: bytes(16))
    keys = [blocks.add(data) for data in (b"first", b"second", b"second")]
    assert keys == [bytes(16), bytes(16) + b"+", bytes(16) + b"+"]
    assert [blocks.get(key) for key in keys] == [b"first", b"second", b"second"]


@pytest.mark.parametrize(
    "frame",
    [b"", b"not zstd", zstd.compress(b"data")[:-1], zstd.compress(b"other"), zstd.compress(bytes(100 * BLOCK_BYTES))],
    ids=["empty", "invalid", "truncated", "other content", "oversized"],
)
def test_corrupt_block_is_neither_returned_nor_shared(blocks, transaction, frame):
    key = blocks.add(b"data")
    transaction.put(key, frame)
    with pytest.raises(CorruptContentError) as raised:
        blocks.get(key)
    assert not raised.value.missing
    assert blocks.get(blocks.add(b"data")) == b"data"


@pytest.mark.parametrize("size", [0, 1, BLOCK_BYTES])
def test_add_of_any_size_writes_content_size_into_frame(blocks, transaction, size):
    blocks.add(b"an earlier use of the compressor")
    key = blocks.add(b"x" * size)
    assert zstd.get_frame_info(transaction.get(key)).decompressed_size == size
    assert blocks.get(key) == b"x" * size


def test_reset_reference_counts_deletes_unreferenced_blocks(blocks, transaction):
    key = blocks.add(b"referenced")
    unreferenced_key = blocks.add(b"unreferenced")
    blocks.reset_reference_counts({key: 2})
    blocks.release(key)
    assert blocks.get(key) == b"referenced"
    assert transaction.get(unreferenced_key) is None


def test_split_blocks_with_partial_tail_keeps_it():
    assert split_blocks(bytes(BLOCK_BYTES) + b"tail") == {0: bytes(BLOCK_BYTES), 1: b"tail"}
