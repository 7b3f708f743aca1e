"""Apply intent log entries to the tables, and keep the references to blocks and blobs in step."""

from collections.abc import Iterable

from turnback.store.records import (
    BlobRow,
    BlobSyncEntry,
    CancelEntry,
    ChangeRecord,
    DetachedTreeEntry,
    ExchangeRecord,
    Image,
    JournalRecord,
    LogEntry,
    PartialImageRow,
    PostImageEntry,
    RenameEntry,
    SessionRecord,
    SignatureUpdate,
    StepRecord,
    TemporaryFileEntry,
    TurnRecord,
)
from turnback.store.storage.tables import Transaction


def apply_entries(transaction: Transaction, entries: Iterable[LogEntry]) -> None:
    """Apply `entries` in order. The block data in their images is replaced by block keys."""
    moved_inodes: set[int] = set()
    for entry in entries:
        match entry:
            case ChangeRecord() | ExchangeRecord() | SignatureUpdate():
                _insert_record(transaction, entry, moved_inodes)
            case RenameEntry():
                _link_rename(transaction, entry)
            case PostImageEntry():
                _apply_post_image(transaction, entry)
            case CancelEntry():
                delete_record(transaction, entry.seq)
            case TemporaryFileEntry():
                transaction.metadata.temporary_file = entry.path
            case BlobSyncEntry():
                _mark_blobs_synced(transaction, entry.blob_ids)
            case DetachedTreeEntry():
                transaction.metadata.detached_trees.append(entry)
                transaction.metadata.last_seq = max(transaction.metadata.last_seq, entry.last_seq)
            case _:
                _put_timeline_row(transaction, entry)
    _invalidate_partial_image_rows(transaction, moved_inodes)


def release_content(transaction: Transaction, image: Image | None) -> None:
    """Release the blocks and the blob that `image` refers to. `image` itself is not modified."""
    if image is None:
        return
    if image.blob_id:
        transaction.release_blob(image.blob_id)
    if image.has_blocks:
        for key in image.blocks.values():
            transaction.blocks.release(key)


def delete_record(transaction: Transaction, seq: int) -> None:
    """Delete the record `seq`, if it exists, and release its content."""
    record = transaction.records.find(seq)
    if isinstance(record, ChangeRecord):
        for image in record.images:
            release_content(transaction, image)
        transaction.partial_images.delete_row(seq)
    if record is not None:
        transaction.path_index.remove_record(record)
    transaction.records.delete_row(seq)


def build_path_index(transaction: Transaction) -> None:
    """Index every record by path, and the partial pre-images among them. Format 1 has neither index."""
    source_seqs: dict[tuple[int, int, int], int] = {}
    target_seqs: dict[tuple[int, int, int], int] = {}
    for record in transaction.records.iter_range():
        transaction.path_index.add_record(record)
        if isinstance(record, ChangeRecord):
            _index_partial_image(transaction, record)
            # Nor does it link the two records of a small file's rename, which preserves the inode and the mtime.
            image = record.post_image or record.pre_image
            if image is not None and not image.signature.is_directory and not record.renamed_from:
                seqs = target_seqs if record.post_image else source_seqs
                seqs[record.step_id, image.signature.inode, image.signature.mtime_ns] = record.seq
    for key in source_seqs.keys() & target_seqs.keys():
        _link_rename(transaction, RenameEntry(source_seq=source_seqs[key], target_seq=target_seqs[key]))
    transaction.metadata.has_path_index = True


def _put_timeline_row(transaction: Transaction, entry: StepRecord | TurnRecord | SessionRecord) -> None:
    metadata = transaction.metadata
    match entry:
        case StepRecord():
            transaction.put_step(entry)
            _update_open_set(metadata.open_steps, entry.id, entry.end_seq)
            metadata.last_seq = max(metadata.last_seq, entry.id, entry.end_seq)
        case TurnRecord():
            transaction.turns.put(entry.number, entry)
            _update_open_set(metadata.open_turns, entry.number, entry.end_seq)
            metadata.last_seq = max(metadata.last_seq, entry.begin_seq, entry.end_seq)
            metadata.last_turn = max(metadata.last_turn, entry.number)
        case SessionRecord():
            transaction.sessions.put(entry.created_seq, entry)
            metadata.last_seq = max(metadata.last_seq, entry.created_seq)


def _insert_record(transaction: Transaction, record: JournalRecord, moved_inodes: set[int]) -> None:
    """If `record` renames an inode or saves one as a blob, add that to `moved_inodes`."""
    if isinstance(record, ChangeRecord):
        _store_content(transaction, record.pre_image)
        _index_partial_image(transaction, record)
        if record.pre_image is not None and record.pre_image.blob_id:
            moved_inodes.add(record.pre_image.signature.inode)
    elif isinstance(record, ExchangeRecord) and record.source_signature is not None:
        moved_inodes.add(record.source_signature.inode)
    transaction.records.put(record.seq, record)
    transaction.path_index.add_record(record)
    transaction.metadata.last_seq = max(transaction.metadata.last_seq, record.seq)


def _link_rename(transaction: Transaction, entry: RenameEntry) -> None:
    source = transaction.records.find(entry.source_seq)
    target = transaction.records.find(entry.target_seq)
    if isinstance(source, ChangeRecord) and isinstance(target, ChangeRecord):
        origin = source.renamed_from or source.path
        target.renamed_from = b"" if origin == target.path else origin
        transaction.records.put(target.seq, target)


def _index_partial_image(transaction: Transaction, change: ChangeRecord) -> None:
    """Schedule the completion of the pre-image of `change`, if it is partial."""
    if (image := change.partial_pre_image) is not None:
        signature = image.signature
        row = PartialImageRow(change.path, signature.inode, signature.size, change.step_id, bool(image.blocks))
        transaction.partial_images.put(change.seq, row)


def _invalidate_partial_image_rows(transaction: Transaction, inodes: set[int]) -> None:
    """Have the next completion examine `inodes` again, which have been renamed or saved as blobs."""
    table = transaction.partial_images
    for seq in list(table.iter_keys()) if inodes else ():
        if (row := table.find(seq)) is not None and row.inode in inodes and not row.needs_digests:
            row.needs_digests = True
            table.put(seq, row)


def _mark_blobs_synced(transaction: Transaction, blob_ids: list[int]) -> None:
    for blob_id in blob_ids:
        if (row := transaction.blobs.find(blob_id)) is not None:
            row.is_synced = True
            transaction.blobs.put(blob_id, row)


def _update_open_set(open_keys: set[int], key: int, end_seq: int) -> None:
    if end_seq:
        open_keys.discard(key)
    else:
        open_keys.add(key)


def _apply_post_image(transaction: Transaction, entry: PostImageEntry) -> None:
    record = transaction.records.find(entry.seq)
    if isinstance(record, ChangeRecord):
        _store_content(transaction, entry.post_image)
        release_content(transaction, record.post_image)
        record.post_image = entry.post_image
        record.has_post_image = True
    elif isinstance(record, ExchangeRecord):
        record.is_confirmed = True
    else:
        return  # the record has been evicted, or is corrupt
    transaction.records.put(record.seq, record)


def _store_content(transaction: Transaction, image: Image | None) -> None:
    if image is None:
        return
    if image.blob_id:
        transaction.blobs.put(image.blob_id, BlobRow(image.blob_size or image.signature.size, is_synced=False))
    if image.has_blocks:
        image.blocks = {index: transaction.blocks.add(data) for index, data in image.blocks.items()}
