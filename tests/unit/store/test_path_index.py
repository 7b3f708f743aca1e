"""Indexing the records of a store of format 1."""

from turnback.store.records import ChangeRecord
from turnback.store.storage.checkpoint import build_path_index


def test_build_path_index_links_unlinked_rename_records(directory):
    for name in "source", "deleted":
        (directory.path / name).write_text(name)
    with directory.open_turn() as step:
        directory.rename_file(step, "source", "target")
        directory.remove_file(step, "deleted")

    def rebuild_index(transaction):
        for record in list(transaction.records.iter_range()):
            if isinstance(record, ChangeRecord):
                record.renamed_from = b""
                transaction.records.put(record.seq, record)
        build_path_index(transaction)
        records = transaction.records.iter_range()
        return {record.path: record.renamed_from for record in records if isinstance(record, ChangeRecord)}

    assert directory.store.edit(rebuild_index) == {b"source": b"", b"target": b"source", b"deleted": b""}
