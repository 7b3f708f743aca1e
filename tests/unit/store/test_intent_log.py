"""Framing, torn tails, segment rotation, and retrying a failed fsync."""

import errno
import os

import pytest

from turnback.store.records import CancelEntry, PostImageEntry, TemporaryFileEntry
from turnback.store.storage.intent_log import SEGMENT_BYTES, IntentLog


@pytest.fixture
def log(tmp_path):
    log = IntentLog(tmp_path, checkpointed_segment=0)
    yield log
    log.seal_segment()


def read_seqs(log, segment=1):
    return [entry.seq for entry in log.read_segment(segment)]


@pytest.mark.parametrize("method_name", ["append", "enqueue"])
def test_record_is_unsynced_until_written_and_synced(log, method_name):
    getattr(log, method_name)(CancelEntry(1))
    assert log.has_unsynced_records
    log.sync_segments()
    assert log.has_unsynced_records == (method_name == "enqueue")
    log.append()
    log.sync_segments()
    assert not log.has_unsynced_records


def test_queued_post_image_is_no_unsynced_record(log):
    log.enqueue(PostImageEntry(1, None))
    log.append()
    assert not log.has_unsynced_records


def test_append_with_queued_entries_writes_them_first(log):
    log.enqueue(CancelEntry(1))
    assert not log.get_path(1).exists()
    log.append(CancelEntry(2))
    log.append(CancelEntry(3))
    assert read_seqs(log) == [1, 2, 3]


def test_frame_encoding_matches_format_1(log):
    log.append(CancelEntry(7))
    assert log.get_path(1).read_bytes().hex() == "040000007db0bac90b85e37f91920507"


def test_read_segment_truncated_at_any_offset_yields_complete_frames(log):
    log.append(CancelEntry(1))
    first_frame_bytes = log.get_path(1).stat().st_size
    log.append(CancelEntry(2), CancelEntry(3))
    for size in reversed(range(log.get_path(1).stat().st_size)):
        os.truncate(log.get_path(1), size)
        assert read_seqs(log) == ([1] if size >= first_frame_bytes else [])


def test_read_segment_with_corrupt_frame_stops_before_it(log):
    for seq in (1, 2, 3):
        log.append(CancelEntry(seq))
    content = bytearray(log.get_path(1).read_bytes())
    content[len(content) // 2] ^= 1
    log.get_path(1).write_bytes(content)
    assert read_seqs(log) == [1]


def test_append_past_segment_size_starts_new_segment(log):
    log.append(TemporaryFileEntry(bytes(SEGMENT_BYTES)))
    log.append(CancelEntry(1))
    assert log.sealed_segments == [1]
    assert read_seqs(log, 2) == [1]


def test_segment_numbers_after_checkpoint_are_not_reused(tmp_path):
    log = IntentLog(tmp_path, checkpointed_segment=41)
    log.append(CancelEntry(1))
    log.seal_segment()
    assert IntentLog(tmp_path, checkpointed_segment=0).sealed_segments == [42]


def test_append_after_failed_write_keeps_queue_and_drops_failed_entry(log, tmp_path, fail_calls):
    log.enqueue(CancelEntry(1))
    with fail_calls("pwrite", tmp_path, errno.ENOSPC), pytest.raises(OSError, match="No space"):
        log.append(CancelEntry(2))
    log.append(CancelEntry(3))
    assert read_seqs(log) == [1, 3]


def test_sync_while_fsync_fails_raises_every_time(log, tmp_path, fail_calls):
    log.append(CancelEntry(1))
    with fail_calls("fsync", tmp_path):
        for _ in range(3):
            with pytest.raises(OSError) as raised:
                log.sync_segments()
            assert (raised.value.errno, raised.value.filename) == (errno.EIO, str(log.get_path(1)))


def test_sync_after_failed_fsync_and_page_eviction_rewrites_segment(log, tmp_path, fail_calls):
    log.append(CancelEntry(1))
    content = log.get_path(1).read_bytes()
    with fail_calls("fsync", tmp_path), pytest.raises(OSError):
        log.sync_segments()
    log.get_path(1).write_bytes(bytes(len(content)))  # what the disk holds once the clean pages are evicted
    assert read_seqs(log) == [1]
    log.append(CancelEntry(2))
    log.sync_segments()
    assert log.get_path(1).read_bytes() == content
    assert read_seqs(log, 2) == [2]
    assert not log.has_lost_entries


def test_sync_after_failure_covers_later_segments_and_directory(log, tmp_path, fail_calls, monkeypatch):
    for seq in (1, 2):
        log.append(CancelEntry(seq))
        log.seal_segment()
    with fail_calls("fsync", tmp_path), pytest.raises(OSError):
        log.sync_segments()
    synced_paths = []
    monkeypatch.setattr(os, "fsync", lambda fd: synced_paths.append(os.readlink(f"/proc/self/fd/{fd}")))
    log.sync_segments()
    log.sync_segments()
    assert synced_paths == [str(log.get_path(1)), str(log.get_path(2)), str(tmp_path)]


def test_sync_after_failed_segment_is_discarded_does_not_recreate_it(log, tmp_path, fail_calls):
    log.append(CancelEntry(1))
    with fail_calls("fsync", tmp_path), pytest.raises(OSError):
        log.sync_segments()
    log.discard_segment(1)
    log.sync_segments()
    assert not log.get_path(1).exists()
