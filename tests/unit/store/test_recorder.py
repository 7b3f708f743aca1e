"""The choice of pre-image, cancellation, each WouldBlock, and crash recovery."""

import errno
import os
import random
import time

import pytest
from support.polling import wait_until

from turnback.store.capture.errors import CopyInProgress, CopyRequired, StoreFullError, WouldBlock
from turnback.store.linux.syscalls import RENAME_EXCHANGE, RENAME_NOREPLACE
from turnback.store.maintenance.recovery import CRASH_MARKER_FILE, HEARTBEAT_FILE, recover_store
from turnback.store.records import (
    BLOCK_BYTES,
    MAX_SMALL_FILE_BYTES,
    ContentKind,
    ExchangeRecord,
    Owner,
    SignatureUpdate,
    get_stat_signature,
)

CLOCK_TICK_NS = 20_000_000  # the longest that a coarse ctime lags behind the clock
LARGE_CONTENT = random.Random(0).randbytes(2 * MAX_SMALL_FILE_BYTES)


@pytest.fixture
def step(directory):
    """An open step of a session, in a directory with the files `small` and `large`."""
    (directory.path / "small").write_bytes(b"original")
    (directory.path / "large").write_bytes(LARGE_CONTENT)
    return directory.recorder.begin_step((Owner("agent", 0),))


def request_copy(directory, step):
    with pytest.raises(CopyRequired) as raised:
        directory.write_at(step, "large", bytes(len(LARGE_CONTENT)))
    return raised.value.copy_id


def test_modify_small_file_twice_saves_one_full_image(directory, step):
    directory.write_at(step, "small", b"first")
    directory.write_at(step, "small", b"second")
    [change] = directory.read_records()
    assert change.pre_image.content_kind is ContentKind.FULL
    assert directory.read_content(change.pre_image) == b"original"


def test_modify_after_out_of_band_write_saves_new_image(directory, step):
    directory.write_at(step, "small", b"first")
    (directory.path / "small").write_bytes(b"out-of-band")
    directory.write_at(step, "small", b"second")
    contents = [directory.read_content(change.pre_image) for change in directory.read_records()]
    assert contents == [b"original", b"out-of-band"]


def test_modify_runs_operation_after_record_is_in_log(directory, step):
    with directory.open_handle("small") as handle:
        log_content, _ = directory.recorder.modify_inode(
            step, [handle], handle.lstat(), (0, 1), lambda: directory.store.log.get_path(1).read_bytes()
        )
    assert b"original" in log_content


def test_modify_large_file_saves_each_original_block_once(directory, step):
    directory.write_at(step, "large", b"xx", BLOCK_BYTES - 1)
    directory.write_at(step, "large", bytes(2 * BLOCK_BYTES), BLOCK_BYTES)
    for _ in range(2):
        directory.write_at(step, "large", b"appended", len(LARGE_CONTENT))
    images = [change.pre_image for change in directory.read_records()]
    assert [(image.content_kind, list(image.blocks)) for image in images] == [
        (ContentKind.PARTIAL, [0, 1]),
        (ContentKind.PARTIAL, [2]),
    ]
    assert b"".join(map(directory.read_content, images)) == LARGE_CONTENT[: 3 * BLOCK_BYTES]


def test_remove_large_file_links_its_inode(directory, step):
    inode = (directory.path / "large").stat().st_ino
    directory.remove_file(step, "large")
    [change] = directory.read_records()
    blob_stat = directory.store.blobs.get_path(change.pre_image.blob_id).stat()
    assert (blob_stat.st_ino, blob_stat.st_mode & 0o777) == (inode, 0o600)


def test_remove_large_file_with_writer_saves_copy(directory, step):
    with open(directory.path / "large", "r+b") as writer:
        with pytest.raises(CopyRequired) as raised:
            directory.remove_file(step, "large")
        directory.recorder.copy_cache.make_copy(raised.value.copy_id)
        directory.remove_file(step, "large")
        writer.write(b"a write after the deletion")
    [change] = directory.read_records()
    assert directory.read_content(change.pre_image) == LARGE_CONTENT


def test_overwrite_large_file_blocks_other_writes_until_retried(directory, step):
    copy_id = request_copy(directory, step)
    with pytest.raises(CopyInProgress):
        directory.write_at(step, "large", b"x")
    directory.recorder.copy_cache.make_copy(copy_id)
    directory.recorder.copy_cache.cancel_copy(copy_id)  # too late to have an effect
    with pytest.raises(CopyInProgress):
        directory.write_at(step, "large", b"x")
    assert (directory.path / "large").read_bytes() == LARGE_CONTENT
    directory.write_at(step, "large", bytes(len(LARGE_CONTENT)))
    directory.write_at(step, "large", b"x")
    [change] = directory.read_records()
    assert directory.read_content(change.pre_image) == LARGE_CONTENT
    assert directory.store.blobs.list_ids() == [change.pre_image.blob_id]


def test_cancel_copy_closes_descriptor_and_unblocks_writes(directory, step):
    directory.recorder.flush()  # opens the log's segment
    open_fds = os.listdir("/proc/self/fd")
    directory.recorder.copy_cache.cancel_copy(request_copy(directory, step))
    assert os.listdir("/proc/self/fd") == open_fds
    directory.write_at(step, "large", b"x")
    assert (directory.path / "large").read_bytes().startswith(b"x")


def test_make_copy_on_full_disk_reports_size_and_leaves_no_blob(directory, step, fail_calls):
    copy_id = request_copy(directory, step)
    blob_directory = directory.store.blobs.get_path(copy_id).parent
    with (
        fail_calls("pwrite", blob_directory, errno.ENOSPC),
        pytest.MonkeyPatch.context() as patch,
        pytest.raises(StoreFullError) as raised,
    ):
        patch.setattr("fcntl.FICLONE", 0)  # no reflink, whatever the file system
        directory.recorder.copy_cache.make_copy(copy_id)
    assert raised.value.required_bytes >= len(LARGE_CONTENT)
    assert directory.store.blobs.list_ids() == []
    assert not directory.recorder.copy_cache.is_copying((directory.path / "large").stat().st_ino)


@pytest.mark.parametrize(
    ("store_errno", "expected_errno"),
    [(errno.ENOSPC, errno.ENOSPC), (errno.EDQUOT, errno.ENOSPC), (errno.ENOENT, errno.EIO)],
)
def test_remove_when_log_write_fails_changes_nothing(directory, step, fail_calls, store_errno, expected_errno):
    with fail_calls("pwrite", directory.store.directory, store_errno), pytest.raises(OSError) as raised:
        directory.remove_file(step, "small")
    assert raised.value.errno == expected_errno
    assert isinstance(raised.value, WouldBlock) == (expected_errno == errno.ENOSPC)
    assert (directory.path / "small").read_bytes() == b"original"
    assert directory.read_records() == []


def test_unattributed_remove_on_full_disk_succeeds_and_is_logged_later(directory, step, fail_calls):
    with fail_calls("pwrite", directory.store.directory, errno.ENOSPC):
        directory.remove_file(directory.recorder.begin_step(()), "small")
    assert not (directory.path / "small").exists()
    assert [change.path for change in directory.read_records()] == [b"small"]


def test_remove_with_low_space_drops_only_unattributed_content(directory, step, monkeypatch):
    monkeypatch.setattr(directory.store.disk_space, "is_low", lambda after_bytes=0: True)
    directory.remove_file(step, "small")
    directory.remove_file(directory.recorder.begin_step(()), "large")
    content_kinds = [change.pre_image.content_kind for change in directory.read_records()]
    assert content_kinds == [ContentKind.FULL, ContentKind.DROPPED]


def test_failed_rename_cancels_records_and_blob(directory, step):
    (directory.path / "subdirectory").mkdir()
    with pytest.raises(NotADirectoryError):
        directory.rename_file(step, "subdirectory", "large")
    with pytest.raises(FileExistsError):
        directory.rename_file(step, "small", "large", RENAME_NOREPLACE)
    assert directory.read_records() == directory.read_records(ExchangeRecord) == []
    assert directory.store.blobs.list_ids() == []
    assert (directory.path / "large").stat().st_nlink == 1


@pytest.mark.parametrize(
    ("source", "target", "flags", "expected_changes", "expected_exchange_count"),
    [
        ("small", "new", 0, [b"small", b"new"], 0),
        ("small", "large", 0, [b"small", b"large"], 0),
        ("large", "new", 0, [], 1),
        ("large", "small", 0, [b"small"], 1),
        ("small", "large", RENAME_EXCHANGE, [], 1),
    ],
)
def test_rename_by_source_size_records_changes_or_exchange(
    directory, step, source, target, flags, expected_changes, expected_exchange_count
):
    content = (directory.path / source).read_bytes()
    directory.rename_file(step, source, target, flags)
    assert (directory.path / target).read_bytes() == content
    assert [change.path for change in directory.read_records()] == expected_changes
    exchanges = directory.read_records(ExchangeRecord)
    assert [exchange.is_confirmed for exchange in exchanges] == [True] * expected_exchange_count


@pytest.mark.parametrize(("data", "expected_kind"), [(b"text", ContentKind.FULL), (b"\0", ContentKind.DIGEST)])
def test_post_image_after_step_keeps_text_and_hashes_binary(directory, step, data, expected_kind):
    directory.write_at(step, "small", data)
    directory.recorder.end_step(step)
    assert directory.read_records()[0].post_image.content_kind is ContentKind.STAT_ONLY
    directory.recorder.post_images.read_pending(10)
    assert directory.read_records()[0].post_image.content_kind is expected_kind


@pytest.mark.parametrize(("crash_offset_ns", "is_attributed"), [(0, True), (-1, False)])
def test_recovery_attributes_state_only_if_it_precedes_crash(directory, step, crash_offset_ns, is_attributed):
    directory.write_at(step, "small", b"changed")
    crash_ns = (directory.path / "small").stat().st_ctime_ns + crash_offset_ns
    for name in (HEARTBEAT_FILE, CRASH_MARKER_FILE):
        directory.store.write_file(name, b"")
        os.utime(directory.store.directory / name, ns=(crash_ns, crash_ns))
    directory.reopen_store()
    recover_store(directory.store, directory.tree)
    assert [change.has_post_image for change in directory.read_records()] == [is_attributed]
    with directory.store.database.read() as transaction:
        assert transaction.steps.get(step.id).end_seq
        assert transaction.metadata.crash_time == crash_ns / 1e9


def test_recovery_after_crash_between_link_and_unlink_cancels_deletion(directory, step, monkeypatch):
    def simulate_crash(*arguments, **options):
        raise SystemExit

    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(os, "unlink", simulate_crash)
        directory.remove_file(step, "large")
    assert (directory.path / "large").stat().st_nlink == 2
    directory.reopen_store()
    recover_store(directory.store, directory.tree)
    assert directory.read_records() == []
    assert (directory.path / "large").stat().st_nlink == 1


def link_file(directory, step, source_name, target_name):
    with directory.open_handle(target_name) as handle:
        directory.recorder.link_inode(step, bytes(directory.path / source_name), handle, source_key=source_name)


def link_new_file(directory, step, *, remove_source):
    """Create `temporary` and link it as `final`, as git does for each object."""
    with directory.open_handle("temporary") as handle:
        directory.recorder.create_entry(step, handle, (directory.path / "temporary").touch)
        link_file(directory, step, "temporary", "final")
        if remove_source:
            directory.recorder.remove_entry(step, handle, handle.lstat(), other_key="final")


@pytest.mark.parametrize("remove_source", [False, True])
@pytest.mark.parametrize("crashes", [False, True])
def test_link_of_new_file_updates_post_images_without_signature_records(directory, step, remove_source, crashes):
    link_new_file(directory, step, remove_source=remove_source)
    if crashes:
        directory.store.write_file(HEARTBEAT_FILE, b"")
        directory.reopen_store()
        recover_store(directory.store, directory.tree)
    signature = get_stat_signature((directory.path / "final").stat())
    changes = directory.read_records()
    assert all(change.has_post_image for change in changes)
    assert {change.path: change.post_image and change.post_image.signature for change in changes} == {
        b"temporary": None if remove_source else signature,
        b"final": signature,
    }
    assert directory.read_records(SignatureUpdate) == []


@pytest.mark.parametrize("source_name", ["small", "final"])
def test_link_with_uncaptured_or_third_name_logs_signature_update_at_once(directory, step, source_name):
    link_new_file(directory, step, remove_source=False)
    ctime_ns = (directory.path / source_name).stat().st_ctime_ns
    wait_until(lambda: time.time_ns() > ctime_ns + CLOCK_TICK_NS)
    link_file(directory, step, source_name, "link")
    directory.reopen_store()
    [update] = directory.read_records(SignatureUpdate)
    assert update.new == get_stat_signature((directory.path / source_name).stat())


def test_remove_with_entry_fd_saves_content_and_xattrs_and_leaves_it_open(directory, step):
    os.setxattr(directory.path / "small", "user.name", b"value")
    with (directory.path / "small").open("rb", buffering=0) as file, directory.open_handle("small") as handle:
        file.seek(3)
        directory.recorder.remove_entry(step, handle._replace(entry_fd=file.fileno()), handle.lstat())
        assert file.read() == b"ginal"
    [change] = directory.read_records()
    assert directory.read_content(change.pre_image) == b"original"
    assert change.pre_image.xattrs[b"user.name"] == b"value"


def test_recovery_after_interrupted_restore_deletes_temporary_file(directory, step):
    directory.recorder.log_temporary_file(b"temporary")
    (directory.path / "temporary").touch()
    directory.reopen_store()
    recover_store(directory.store, directory.tree)
    assert sorted(os.listdir(directory.path)) == ["large", "small"]
