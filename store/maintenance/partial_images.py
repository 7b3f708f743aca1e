"""Queries and edits for completing partial pre-images. `service.completion` decides when, and supplies the content.

Every edit leaves a valid image, so completion can be interrupted after any transaction.
"""

import itertools
from collections.abc import Iterable, Mapping

from turnback.store.records import BLOCK_BYTES, ChangeRecord, ContentKind, Image, PartialImageRow
from turnback.store.storage.checkpoint import build_path_index, release_content
from turnback.store.storage.tables import Transaction
from turnback.store.store import Store

# A page covers 64 MiB of a file. Pages are blocks, so two versions share those in which they do not differ.
_DIGESTS_PER_PAGE = 1024


def index_existing_records(store: Store) -> None:
    """Index the records of format 1, unless that has been done."""
    with store.database.read() as transaction:
        if transaction.metadata.has_path_index:
            return
    store.edit(build_path_index)


def get_partial_image_rows(transaction: Transaction) -> dict[int, PartialImageRow]:
    """Return the index by record seq, oldest first."""
    table = transaction.partial_images
    return {seq: row for seq in table.iter_keys() if (row := table.find(seq))}


def put_row(transaction: Transaction, seq: int, row: PartialImageRow) -> None:
    """Index record `seq`, unless it or its content has been dropped in the meantime."""
    if _find_change_with_content(transaction, seq) is not None:
        transaction.partial_images.put(seq, row)


def delete_rows(transaction: Transaction, seqs: Iterable[int]) -> None:
    """Remove the records `seqs` from the index."""
    for seq in seqs:
        transaction.partial_images.delete_row(seq)


def add_blocks(
    transaction: Transaction, seq: int, data_by_index: Mapping[int, bytes], keys_by_index: Mapping[int, bytes]
) -> dict[int, bytes]:
    """Add new and stored blocks to the partial pre-image of record `seq`, which becomes full once it has them all.

    Return the keys of the blocks in `data_by_index`. Raises CorruptContentError if a stored block is gone.
    """
    record = transaction.records.find(seq)
    if not isinstance(record, ChangeRecord) or (image := record.partial_pre_image) is None:
        return {}  # evicted or purged in the meantime
    new_keys = {
        index: transaction.blocks.add(data) for index, data in data_by_index.items() if index not in image.blocks
    }
    shared_keys = {index: key for index, key in keys_by_index.items() if index not in image.blocks}
    for key in shared_keys.values():
        transaction.blocks.add_reference(key)
    image.blocks = dict(sorted((image.blocks | new_keys | shared_keys).items()))
    if len(image.blocks) * BLOCK_BYTES >= image.signature.size:
        image.content_kind = ContentKind.FULL
    transaction.records.put(seq, record)
    return new_keys


def attach_blob(store: Store, seq: int, source_id: int) -> None:
    """Make the partial pre-image of record `seq` a layer over its own link to the blob `source_id`."""
    blob_id = store.next_seq()

    def update_record(transaction: Transaction) -> None:
        record = transaction.records.find(seq)
        blob_row = transaction.blobs.find(source_id)
        if blob_row is None or not isinstance(record, ChangeRecord) or (image := record.partial_pre_image) is None:
            transaction.release_blob(blob_id)
            return
        image.content_kind = ContentKind.BLOB
        image.blob_id = blob_id
        transaction.blobs.put(blob_id, blob_row)
        transaction.records.put(seq, record)

    store.blobs.link_blob(source_id, blob_id)
    try:
        store.sync()
        store.edit(update_record)
    except OSError:
        store.blobs.remove_blob(blob_id)
        raise


def save_post_image_digests(
    transaction: Transaction, seq: int, xattrs: dict[bytes, bytes], link_count: int, digests: list[bytes]
) -> None:
    """Add the `digests` of all blocks to the stat-only post-image of record `seq`."""
    record = _find_change_with_content(transaction, seq)
    if record is None or record.post_image is None:
        return
    pages = map(b"".join, itertools.batched(digests, _DIGESTS_PER_PAGE, strict=False))
    page_keys = dict(enumerate(map(transaction.blocks.add, pages)))
    release_content(transaction, record.post_image)
    record.post_image = Image(
        record.post_image.signature, ContentKind.DIGEST_PAGES, link_count, xattrs=xattrs, blocks=page_keys
    )
    transaction.records.put(seq, record)


def _find_change_with_content(transaction: Transaction, seq: int) -> ChangeRecord | None:
    record = transaction.records.find(seq)
    if not isinstance(record, ChangeRecord) or record.pre_image is None:
        return None
    return None if record.pre_image.content_kind is ContentKind.DROPPED else record
