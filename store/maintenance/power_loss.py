"""Tell a power loss from the death of a daemon, and mark what a power loss has made unreliable.

After a daemon's death, all that it wrote is in the page cache. After a power loss, any write since the last sync may
be missing: a block can have been overwritten with no trace in the log or in the file's signature.
"""

from pathlib import Path

from turnback.store.linux.files import get_page_cache_identity
from turnback.store.records import BlobRow
from turnback.store.storage.blobs import INVALID_BLOB_DIGEST
from turnback.store.storage.tables import Transaction


def may_have_lost_writes(directory: Path, recorded_identity: bytes, *, has_crash_marker: bool) -> bool:
    """Compare the `recorded_identity` of a dead daemon, which is empty in format 1, with that of `directory`.

    The crash marker shows that the file system outlived the daemon, so it may be mounted elsewhere in the same boot.
    """
    if not recorded_identity:
        return False
    identity = get_page_cache_identity(directory)
    if has_crash_marker:
        return identity.split()[0] != recorded_identity.split()[0]
    return identity != recorded_identity


def record_power_loss(transaction: Transaction, seq: int) -> None:
    """Make restores verify partial pre-images older than `seq` by digest, and refuse blobs that were never synced."""
    transaction.metadata.power_loss_seqs.append(seq)
    transaction.metadata.last_seq = max(transaction.metadata.last_seq, seq)
    for blob_id in list(transaction.blobs.iter_keys()):
        row = transaction.blobs.find(blob_id)
        if row is not None and not (row.is_synced or row.digest):
            transaction.blobs.put(blob_id, BlobRow(row.size, INVALID_BLOB_DIGEST))
