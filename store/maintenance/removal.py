"""The edits that remove content and records, for retention, `purge` and `gc`. Each runs in its caller's transaction."""

import collections
import itertools

from turnback.store.maintenance.content_groups import ContentGroup, is_unattributed
from turnback.store.maintenance.eviction_report import record_eviction
from turnback.store.records import ChangeRecord, ContentKind, Image, StepRecord
from turnback.store.storage.checkpoint import delete_record, release_content
from turnback.store.storage.tables import Transaction


def drop_content(transaction: Transaction, change: ChangeRecord, images: list[Image] | None = None) -> None:
    """Drop the content of `images`, by default both of `change`. The record stays, so a restore can report the loss."""
    for image in images or change.images:
        if not image.signature.is_directory:
            release_content(transaction, image)
            image.content_kind = ContentKind.DROPPED if image is change.pre_image else ContentKind.STAT_ONLY
            image.blocks = {}
            image.blob_id = 0
            image.symlink_target = b""
            image.xattrs = {}
    transaction.records.put(change.seq, change)
    if change.partial_pre_image is None:
        transaction.partial_images.delete_row(change.seq)


def mark_evicted(transaction: Transaction, step: StepRecord) -> None:
    """Record that the history of each owner of `step` is incomplete up to that step."""
    evicted_before = transaction.metadata.evicted_before
    for session in [owner.session for owner in step.owners] or [""]:
        evicted_before[session] = max(evicted_before.get(session, 0), step.id + 1)


def collect_garbage(transaction: Transaction) -> None:
    """Recount references, and delete the content that no intact record refers to. Only corruption leaves any."""
    reference_counts: collections.Counter[bytes] = collections.Counter()
    unreferenced_blob_ids = set(transaction.blobs.iter_keys())
    for record in transaction.records.iter_range():
        for image in record.images if isinstance(record, ChangeRecord) else ():
            unreferenced_blob_ids.discard(image.blob_id)
            if image.has_blocks:
                reference_counts.update(image.blocks.values())
    transaction.blocks.reset_reference_counts(reference_counts)
    for blob_id in unreferenced_blob_ids:
        transaction.release_blob(blob_id)


def drop_content_group(transaction: Transaction, group: ContentGroup) -> None:
    """Drop the content of the records in `group`, and add that to the eviction report."""
    changes = [change for change in map(transaction.records.find, group.seqs) if isinstance(change, ChangeRecord)]
    for change in changes:
        drop_content(transaction, change)
    record_eviction(
        transaction,
        group.kind,
        len({change.path for change in changes}),
        is_unattributed=is_unattributed(group.step),
        paths=[group.path],
        turn_numbers=[owner.turn for owner in group.step.owners if owner.turn],
    )


def delete_orphan_records(transaction: Transaction) -> None:
    """Delete the records before the oldest step: signature updates, and those whose step row was corrupt."""
    oldest_step_id = next(transaction.steps.iter_keys(), transaction.metadata.last_seq + 1)
    for seq in list(itertools.takewhile(lambda seq: seq < oldest_step_id, transaction.records.iter_keys())):
        delete_record(transaction, seq)
