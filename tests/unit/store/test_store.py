"""Opening a store, its errors, sync failures and the reserve."""

import errno
import os
import pickle

import pytest

from turnback.store.errors import (
    CorruptContentError,
    StoreBusyError,
    TurnbackError,
    UnreadableStoreError,
    UnsupportedFormatError,
)
from turnback.store.maintenance.integrity import find_problems
from turnback.store.records import MAX_SMALL_FILE_BYTES, CancelEntry, SessionRecord
from turnback.store.store import Store

LARGE_CONTENT = b"x" * (MAX_SMALL_FILE_BYTES + 1)


@pytest.mark.parametrize(
    "error",
    [TurnbackError("text", code="custom"), StoreBusyError("/store"), CorruptContentError(missing=True)],
    ids=repr,
)
def test_error_after_pickling_keeps_message_code_and_fields(error):
    copy = pickle.loads(pickle.dumps(error))
    assert (type(copy), str(copy), copy.code, vars(copy)) == (type(error), str(error), error.code, vars(error))


def test_error_code_on_instance_leaves_class_unchanged():
    assert TurnbackError("text", code="store_busy").code == StoreBusyError.code
    assert TurnbackError("text").code == "error"


def test_open_while_locked_raises_busy(directory):
    with pytest.raises(StoreBusyError):
        Store.open(directory.store.directory, "/work")


@pytest.mark.parametrize(
    ("name", "content", "expected_error"),
    [
        ("format", b"99\n", UnsupportedFormatError),
        ("format", b"", UnreadableStoreError),
        ("history.mdb", b"", UnreadableStoreError),
        ("history.mdb", bytes(8192), UnreadableStoreError),
    ],
    ids=["newer format", "empty format", "empty database", "zeroed database"],
)
def test_open_of_unusable_store_raises_and_releases_lock(tmp_path, name, content, expected_error):
    Store.open(tmp_path, "/work").close()
    (tmp_path / name).write_bytes(content)
    for _ in range(2):
        with pytest.raises(expected_error) as raised:
            Store.open(tmp_path, "/work")
        assert raised.value.directory == str(tmp_path)


def test_open_after_crash_replays_log_and_deletes_unreferenced_blobs(directory):
    session = SessionRecord("agent", created_seq=500)
    directory.store.log.append(session)
    directory.store.blobs.get_path(7).touch()
    directory.reopen_store()
    assert directory.store.next_seq() == 501
    assert directory.store.blobs.list_ids() == []
    with directory.store.database.read() as transaction:
        assert list(transaction.sessions.iter_range()) == [session]


@pytest.mark.parametrize(("function_name", "error_number"), [("fsync", errno.EIO), ("pwrite", errno.ENOSPC)])
def test_sync_failure_is_exposed_until_retry_succeeds(directory, fail_calls, function_name, error_number):
    store = directory.store
    store.log.enqueue(CancelEntry(1))
    with fail_calls(function_name, store.directory, error_number), pytest.raises(OSError):
        store.sync()
    assert (store.sync_failure.errno, store.sync_failure.is_permanent) == (error_number, False)
    assert str(store.directory) in store.sync_failure.message
    store.sync()
    assert store.sync_failure is None


def test_sync_failure_that_destroyed_entries_is_permanent(directory, fail_calls):
    store = directory.store
    store.log.append(CancelEntry(1))
    store.log.get_path(1).write_bytes(bytes(16))  # some file systems drop the pages when their writeback fails
    with fail_calls("fsync", store.directory), pytest.raises(OSError):
        store.sync()
    store.sync()
    assert store.sync_failure.is_permanent


@pytest.mark.parametrize("method_name", ["sync", "checkpoint"])
def test_failed_blob_writeback_is_rewritten_and_reported_as_permanent(directory, fail_calls, method_name):
    store = directory.store
    directory.create_and_remove(directory.recorder.begin_step(()), "large", LARGE_CONTENT)
    with fail_calls("fsync", store.blobs.get_path(0).parent), pytest.raises(OSError):
        getattr(store, method_name)()
    [blob_path] = map(store.blobs.get_path, store.blobs.list_ids())
    os.utime(blob_path, ns=(0, 0))
    store.sync()
    assert blob_path.stat().st_mtime_ns > 0
    assert blob_path.read_bytes() == LARGE_CONTENT
    assert store.sync_failure.is_permanent
    assert [change.path for change in directory.read_records()] == [b"large"]


@pytest.mark.parametrize(("error_number", "expected_calls"), [(errno.ENOSPC, 2), (errno.EIO, 1)])
def test_run_with_reserve_retries_only_on_full_disk(directory, error_number, expected_calls):
    disk_space = directory.store.disk_space
    disk_space.refill_reserve()
    reserve_sizes = []

    def write_and_fail():
        reserve_sizes.append(disk_space.get_reserve_bytes())
        raise OSError(error_number, os.strerror(error_number))

    with pytest.raises(OSError):
        disk_space.run_with_reserve(write_and_fail)
    assert reserve_sizes == [3 << 20, 0][:expected_calls]


def test_find_problems_with_bad_blobs_reports_path_turn_and_code(directory):
    for name in ("missing", "truncated", "intact"):
        with directory.open_turn() as step:
            directory.create_and_remove(step, name, LARGE_CONTENT)
    blobs = directory.store.blobs
    missing_id, truncated_id, _ = sorted(blobs.list_ids())
    blobs.remove_blob(missing_id)
    os.truncate(blobs.get_path(truncated_id), 1)
    with directory.store.database.read() as transaction:
        problems = list(find_problems(transaction, blobs, lambda checked_count, record_count: None))
    assert [(problem.path, problem.turns, problem.code) for problem in problems] == [
        (b"missing", [1], "missing_content"),
        (b"truncated", [2], "corrupt_content"),
    ]
