"""Irreversible deletion of content, such as a secret. Each purge compacts the database to erase its free pages."""

from collections.abc import Hashable, Iterable, Set

from turnback.store.maintenance.digests import digest_all_blobs
from turnback.store.maintenance.removal import collect_garbage, drop_content, mark_evicted
from turnback.store.records import ChangeRecord, ContentKind, Image
from turnback.store.storage.tables import Transaction
from turnback.store.store import Store

_PURGED_LABEL = "(purged)"


def purge_records(store: Store, record_seqs: Set[int], live_images: list[Image]) -> int:
    """Drop the content of the records `record_seqs`, and every copy of it or of `live_images` in other records.

    `live_images` are digest images of files in the workspace. Return the number of records affected.
    """
    digest_all_blobs(store)

    def purge_content(transaction: Transaction) -> int:
        changes = [record for record in transaction.records.iter_range() if isinstance(record, ChangeRecord)]
        selected_changes = [change for change in changes if change.seq in record_seqs]
        # Computed before anything is dropped, because dropping a blob deletes the row with its digest.
        selected_images = [*live_images, *(image for change in selected_changes for image in change.images)]
        purged_keys = {_get_content_key(transaction, image) for image in selected_images} - {None}
        purged_count = 0
        for change in changes:
            images = change.images
            if change.seq not in record_seqs:
                images = [image for image in images if _get_content_key(transaction, image) in purged_keys]
            if images or change.seq in record_seqs:
                drop_content(transaction, change, images)
                purged_count += 1
        _clear_labels(transaction, {change.step_id for change in selected_changes})
        collect_garbage(transaction)
        return purged_count

    purged_count = store.edit(purge_content)
    store.delete_packed_trees()
    store.compact_database()
    return purged_count


def purge_all_records(store: Store) -> int:
    """Delete all history but the sessions and the open turns. Return the number of records deleted."""

    def clear_history(transaction: Transaction) -> int:
        record_count = len(transaction.records)
        for step in transaction.steps.iter_range():
            mark_evicted(transaction, step)
        open_turns = list(filter(None, map(transaction.turns.find, transaction.metadata.open_turns)))
        transaction.clear_history()
        for turn in open_turns:
            transaction.turns.put(turn.number, turn)
        return record_count

    record_count = store.edit(clear_history)
    store.delete_packed_trees()
    store.compact_database()
    return record_count


def _clear_labels(transaction: Transaction, step_ids: Iterable[int]) -> None:
    """A turn's label and its steps' summaries are commands or prompts, which may contain the content that it wrote."""
    steps = filter(None, map(transaction.steps.find, step_ids))
    turns = {turn.number: turn for step in steps for turn in transaction.iter_step_turns(step)}
    for turn in turns.values():
        if turn.label:
            turn.label = _PURGED_LABEL
            transaction.turns.put(turn.number, turn)
        for step in transaction.get_turn_steps(turn.number):
            if step.summary:
                step.summary = _PURGED_LABEL
                transaction.steps.put(step.id, step)


def _get_content_key(transaction: Transaction, image: Image) -> Hashable:
    """Return a value that is equal for images of equal content, or None if `image` does not hold a whole file."""
    if image.blob_id:
        row = transaction.blobs.find(image.blob_id)
        return None if row is None else row.digest
    if not image.blocks or image.content_kind is ContentKind.PARTIAL:
        return None
    return tuple(image.blocks.values())
