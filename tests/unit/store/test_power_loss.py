"""What recovery distrusts after a power loss, and only then."""

import pytest

from turnback.store.errors import CorruptContentError
from turnback.store.maintenance.recovery import CRASH_MARKER_FILE, HEARTBEAT_FILE, create_heartbeat_file, recover_store
from turnback.store.records import MAX_SMALL_FILE_BYTES


def recover_after_crash(directory, changed_field_index=None, *, has_crash_marker=False):
    """Recover as if field 0 (the boot id) or 1 (the mount id) of the heartbeat file had changed."""
    create_heartbeat_file(directory.store)
    fields = (directory.store.directory / HEARTBEAT_FILE).read_bytes().split()
    if changed_field_index is not None:
        fields[changed_field_index] += b"0"
    directory.store.write_file(HEARTBEAT_FILE, b" ".join(fields))
    if has_crash_marker:
        directory.store.write_file(CRASH_MARKER_FILE, b"")
    directory.reopen_store()
    recover_store(directory.store, directory.tree)


@pytest.mark.parametrize(
    ("changed_field_index", "has_crash_marker", "is_power_loss"),
    [(None, False, False), (0, False, True), (0, True, True), (1, False, True), (1, True, False)],
)
def test_recovery_detects_lost_page_cache(directory, changed_field_index, has_crash_marker, is_power_loss):
    recover_after_crash(directory, changed_field_index, has_crash_marker=has_crash_marker)
    with directory.store.database.read() as transaction:
        assert bool(transaction.metadata.power_loss_seqs) == is_power_loss


def test_recovery_after_power_loss_refuses_only_unsynced_blob(directory):
    step = directory.recorder.begin_step(())
    directory.create_and_remove(step, "synced", b"x" * (MAX_SMALL_FILE_BYTES + 1))
    directory.store.sync()
    directory.create_and_remove(step, "unsynced", b"y" * (MAX_SMALL_FILE_BYTES + 1))
    recover_after_crash(directory, 0)
    blobs = directory.store.blobs
    synced_id, unsynced_id = sorted(blobs.list_ids())
    with directory.store.database.read() as transaction:
        blobs.verify_blob(synced_id, transaction.blobs.get(synced_id))
        with pytest.raises(CorruptContentError):
            blobs.verify_blob(unsynced_id, transaction.blobs.get(unsynced_id))
