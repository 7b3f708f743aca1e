"""Hash and deduplicate blobs. A new blob has no digest, because the change that created it must not wait for one."""

import collections

from turnback.store.records import BlobRow
from turnback.store.storage.tables import Transaction
from turnback.store.store import Store

_MAX_DIGEST_BYTES_AT_EXIT = 256 << 20


class BlobDigester:
    """Call `find_pending`, then `compute_digest` and `save_digest` for each blob.

    `compute_digest` is the slow step and needs no database, so a daemon can serve requests meanwhile.
    """

    def __init__(self, store: Store) -> None:
        self._store = store
        self._blob_ids_by_digest: dict[bytes, int] = {}

    def find_pending(self) -> dict[int, int]:
        """Return the size of each blob that has no digest, by id."""
        with self._store.database.read() as transaction:
            blobs = transaction.blobs
            rows = {blob_id: row for blob_id in blobs.iter_keys() if (row := blobs.find(blob_id))}
        self._blob_ids_by_digest = {row.digest: blob_id for blob_id, row in rows.items() if row.digest}
        return {blob_id: row.size for blob_id, row in rows.items() if not row.digest}

    def compute_digest(self, blob_id: int) -> bytes:
        """Return a blob's digest. If an equal blob exists, the two share an inode afterwards."""
        digest = self._store.blobs.compute_digest(blob_id)
        duplicate_id = self._blob_ids_by_digest.setdefault(digest, blob_id)
        if duplicate_id != blob_id:
            self._store.blobs.deduplicate_blob(blob_id, duplicate_id, self._store.next_seq())
        return digest

    def save_digest(self, blob_id: int, digest: bytes) -> None:
        """Write `digest` to a blob's row, unless the blob has been evicted since `find_pending`."""

        def update_row(transaction: Transaction) -> bool:
            row = transaction.blobs.find(blob_id)
            if row is not None:
                transaction.blobs.put(blob_id, BlobRow(row.size, digest))
            return row is not None

        if not self._store.edit(update_row):
            self._store.blobs.remove_blob(blob_id)  # deduplication may have recreated the evicted file


def digest_all_blobs(store: Store) -> None:
    """Hash every blob that has no digest."""
    digester = BlobDigester(store)
    for blob_id in digester.find_pending():
        digester.save_digest(blob_id, digester.compute_digest(blob_id))


def digest_blobs_before_exit(store: Store) -> None:
    """Hash the smallest blobs, up to 256 MiB in all, and each that has the size of another, to deduplicate it."""
    with store.database.read() as transaction:
        counts_by_size = collections.Counter(row.size for row in transaction.blobs.iter_range())
    digester = BlobDigester(store)
    total_bytes = 0
    for blob_id, size in sorted(digester.find_pending().items(), key=lambda item: item[1]):
        total_bytes += size
        if total_bytes <= _MAX_DIGEST_BYTES_AT_EXIT or counts_by_size[size] > 1:
            digester.save_digest(blob_id, digester.compute_digest(blob_id))
