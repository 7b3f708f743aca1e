"""Eviction order, protected history, deduplication and purging."""

import random
import time

import pytest

from turnback.store.maintenance.digests import digest_all_blobs
from turnback.store.maintenance.limits import Limit, enforce_limits, reclaim_space
from turnback.store.maintenance.purge import purge_all_records, purge_records
from turnback.store.maintenance.retention import Evictor
from turnback.store.records import MAX_SMALL_FILE_BYTES, CheckpointRecord, ContentKind, RestoreInfo

FILE_BYTES = 2 * MAX_SMALL_FILE_BYTES


def record_deletion(directory, name, **turn_options):
    """Record a turn that deletes a large file whose content depends on `name`."""
    with directory.open_turn(**turn_options) as step:
        directory.create_and_remove(step, name, random.Random(name).randbytes(FILE_BYTES))


def get_content_kinds(directory):
    return {change.path.decode(): change.pre_image.content_kind for change in directory.read_records()}


def test_limit_turns_applies_to_each_session_separately(directory):
    for index, session in enumerate(["a", "b", "a", "a"]):
        record_deletion(directory, str(index), session=session)
    assert Evictor(directory.store, protected_turn=4).limit_turns(2) == 1
    assert directory.read_turn_numbers() == [2, 3, 4]
    assert len(directory.store.blobs.list_ids()) == 3
    with directory.store.database.read() as transaction:
        assert list(transaction.metadata.evicted_before) == ["a"]


def record_small_deletions(directory, step, name):
    """Delete FILE_BYTES in small files."""
    for index in range(4):
        directory.create_and_remove(step, f"{name}.{index}", random.Random(f"{name}{index}").randbytes(FILE_BYTES // 4))


def get_retained_names(directory):
    """Return the names, without their suffixes, of the deleted files whose content is in the store."""
    kinds = get_content_kinds(directory)
    return {path.partition(".")[0] for path, kind in kinds.items() if kind is not ContentKind.DROPPED}


def create_ignore_lookup(_transaction):
    return lambda _step_id, path: path.partition(b".")[0] if b"ignored" in path else None


# Least valuable first.
RANKED_NAMES = ["outside ignored", "ignored", "outside large", "large", "outside small", "small", "newer small"]


def record_ranked_history(directory):
    """Record FILE_BYTES for each of RANKED_NAMES, with the less valuable ones newer, then the protected turn 5."""
    for name in ["small", "newer small", *reversed(RANKED_NAMES[:5])]:
        with directory.open_step() if name.startswith("outside") else directory.open_turn() as step:
            if name.endswith("large"):
                directory.create_and_remove(step, name, random.Random(name).randbytes(FILE_BYTES))
            else:
                record_small_deletions(directory, step, name)
    with directory.open_turn() as step:
        directory.create_and_remove(step, "protected", b"content")


@pytest.mark.parametrize("dropped_count", range(1, len(RANKED_NAMES) + 1))
def test_limit_bytes_drops_least_valuable_content_first(directory, dropped_count):
    record_ranked_history(directory)
    evictor = Evictor(directory.store, protected_turn=5, create_ignore_lookup=create_ignore_lookup)
    evictor.limit_bytes(int((len(RANKED_NAMES) - dropped_count + 0.9) * FILE_BYTES))
    assert get_retained_names(directory) == {*RANKED_NAMES[dropped_count:], "protected"}
    assert directory.read_turn_numbers() == [1, 2, 3, 4, 5][max(0, dropped_count - 5) :]


def test_limit_bytes_spares_tiny_ignored_file(directory):
    with directory.open_turn() as step:
        directory.create_and_remove(step, "ignored secret", b"KEY=1")
        record_small_deletions(directory, step, "ignored build")
    with directory.open_turn():
        pass
    Evictor(directory.store, protected_turn=2, create_ignore_lookup=create_ignore_lookup).limit_bytes(FILE_BYTES // 2)
    assert get_retained_names(directory) == {"ignored secret"}


@pytest.mark.parametrize(
    ("is_default", "age_days", "is_disk_low", "is_retained"),
    [(True, 6, False, True), (True, 8, False, False), (False, 0, False, False), (True, 0, True, False)],
)
def test_default_limits_keep_what_sessions_destroyed_for_seven_days(
    directory, monkeypatch, is_default, age_days, is_disk_low, is_retained
):
    record_ranked_history(directory)
    later_time = time.time() + age_days * 24 * 3600
    monkeypatch.setattr(time, "time", lambda: later_time)
    monkeypatch.setattr(directory.store.disk_space, "is_low", lambda after_bytes=0: is_disk_low)
    enforce_limits(
        directory.store,
        lambda: 5,
        max_turns=Limit(1, is_default),
        max_bytes=Limit(FILE_BYTES // 2, is_default),
        create_ignore_lookup=create_ignore_lookup,
    )
    assert get_retained_names(directory) == {"protected", *(["large", "small", "newer small"] if is_retained else [])}


def test_limit_bytes_that_protected_turn_exceeds_evicts_nothing(directory):
    with directory.open_turn() as step:
        directory.create_and_remove(step, "old", b"content")
    record_deletion(directory, "protected")
    record_deletion(directory, "subagent", session="child", parent_turn=2)
    Evictor(directory.store, protected_turn=2).limit_bytes(FILE_BYTES)
    assert get_retained_names(directory) == {"old", "protected", "subagent"}


def test_limits_keep_sessions_history_after_checkpoint(directory):
    record_deletion(directory, "before")
    checkpoint = CheckpointRecord(directory.store.next_seq(), "name", time.time())
    directory.store.edit(lambda transaction: transaction.checkpoints.put(checkpoint.seq, checkpoint))
    for name in ("after", "protected"):
        record_deletion(directory, name)
    evictor = Evictor(directory.store, protected_turn=3)
    assert evictor.limit_turns(1) == 1
    evictor.limit_bytes(FILE_BYTES)
    assert not evictor.free_bytes(FILE_BYTES)
    assert get_retained_names(directory) == {"after", "protected"}


def test_limit_bytes_keeps_unattributed_blocks_that_session_needs(directory):
    (directory.path / "database").write_bytes(random.Random(0).randbytes(2 * FILE_BYTES))
    with directory.open_turn() as step:
        directory.write_at(step, "database", b"agent")
    with directory.open_step() as step:
        directory.write_at(step, "database", b"user", offset=FILE_BYTES // 2)
        directory.create_and_remove(step, "unrelated", random.Random(1).randbytes(FILE_BYTES))
    Evictor(directory.store, protected_turn=1).limit_bytes(FILE_BYTES // 2)
    kinds = [change.pre_image.content_kind for change in directory.read_records()]
    assert kinds == [ContentKind.PARTIAL, ContentKind.PARTIAL, ContentKind.DROPPED]


def test_limit_bytes_while_restoring_keeps_later_unattributed_content(directory):
    record_deletion(directory, "protected")
    with directory.open_step() as step:
        record_small_deletions(directory, step, "unattributed")
    Evictor(directory.store, protected_turn=1, restoring=True).limit_bytes(FILE_BYTES // 2)
    assert get_retained_names(directory) == {"protected", "unattributed"}


def test_limit_bytes_keeps_newest_restore_for_redo(directory):
    for name in ("older restore", "newest restore"):
        with directory.open_step() as step:
            step.restore = RestoreInfo("undo", [], [])
            record_small_deletions(directory, step, name)
    record_deletion(directory, "protected")
    Evictor(directory.store, protected_turn=1).limit_bytes(FILE_BYTES // 2)
    assert get_retained_names(directory) == {"newest restore", "protected"}


def test_free_bytes_beyond_evictable_history_evicts_nothing(directory):
    for name in "ab":
        record_deletion(directory, name)
    evictor = Evictor(directory.store, protected_turn=2)
    assert not evictor.free_bytes(2 * FILE_BYTES)
    assert get_retained_names(directory) == {"a", "b"}
    assert evictor.free_bytes(FILE_BYTES)
    assert get_retained_names(directory) == {"b"}


def test_enforce_limits_drops_large_unattributed_deletion_before_turns(directory):
    for name in "ab":
        record_deletion(directory, name)
    with directory.open_step() as step:
        directory.create_and_remove(step, "unattributed", random.Random(0).randbytes(3 * FILE_BYTES))
    enforce_limits(directory.store, lambda: 2, max_turns=Limit(10), max_bytes=Limit(4 * FILE_BYTES))
    assert directory.read_turn_numbers() == [1, 2]
    assert get_content_kinds(directory)["unattributed"] is ContentKind.DROPPED


def test_reclaim_space_for_user_write_evicts_no_turn(directory):
    for name in "ab":
        record_deletion(directory, name)
    with directory.open_step() as step:
        directory.create_and_remove(step, "unattributed", b"content")
    results = [
        reclaim_space(directory.store, lambda: 2, pre_image_bytes=None, workspace_fd=directory.tree.root_fd)
        for _ in range(2)
    ]
    assert results == [True, False]
    assert directory.read_turn_numbers() == [1, 2]


def test_digest_of_equal_blobs_shares_inode_and_survives_eviction(directory):
    for _ in range(2):
        record_deletion(directory, "same")
    digest_all_blobs(directory.store)
    assert len({allocation.inode for allocation in directory.store.blobs.get_allocations().values()}) == 1
    Evictor(directory.store, protected_turn=2).limit_turns(1)
    [change] = directory.read_records()
    assert directory.read_content(change.pre_image) == random.Random("same").randbytes(FILE_BYTES)


def test_purge_records_erases_copies_of_content(directory):
    secret = random.Random(0).randbytes(100)  # incompressible, so it is in the database verbatim
    with directory.open_turn() as step:
        for name, content in (("secret", secret), ("copy", secret), ("other", b"other")):
            directory.create_and_remove(step, name, content)
    assert secret in directory.store.database.path.read_bytes()
    assert purge_records(directory.store, {directory.read_records()[0].seq}, []) == 2
    assert list(get_content_kinds(directory).values()) == [ContentKind.DROPPED, ContentKind.DROPPED, ContentKind.FULL]
    assert secret not in directory.store.database.path.read_bytes()


def test_purge_all_records_keeps_turn_counter(directory):
    record_deletion(directory, "a")
    assert purge_all_records(directory.store) == 1
    assert directory.read_turn_numbers() == directory.store.blobs.list_ids() == []
    with directory.store.database.read() as transaction:
        assert transaction.metadata.last_turn == 1
