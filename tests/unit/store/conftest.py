"""A store and a recorder on a plain directory, with no mount."""

import contextlib
import errno
import os
import time

import pytest

from turnback.store.capture.recorder import Recorder
from turnback.store.linux.backing_tree import BackingTree
from turnback.store.records import ChangeRecord, Owner, TurnRecord
from turnback.store.store import Store


class RecordedDirectory:
    """Changes the files in `path` through a recorder, as the mount does."""

    def __init__(self, path, store_directory):
        path.mkdir()
        self.path = path
        self.tree = BackingTree(str(path))
        self.store = Store.open(store_directory, str(path))
        self.recorder = Recorder(self.store, self.tree)
        self._last_turn = 0

    def close(self):
        self.store.close()
        self.tree.close()

    def reopen_store(self):
        """Drop all state in memory, as a crash does."""
        self.store.close()
        self.store = Store.open(self.store.directory, str(self.path))
        self.recorder = Recorder(self.store, self.tree)

    @contextlib.contextmanager
    def open_handle(self, name):
        with self.tree.open_parent(name.encode()) as handle:
            yield handle._replace(key=name)

    @contextlib.contextmanager
    def open_step(self, *owners):
        step = self.recorder.begin_step(owners)
        yield step
        self.recorder.end_step(step)
        self.recorder.post_images.read_pending(self.recorder.post_images.pending_count)
        self.store.checkpoint()

    @contextlib.contextmanager
    def open_turn(self, session="agent", parent_turn=0):
        """Yield the only step of the next turn."""
        self._last_turn += 1
        turn = TurnRecord(
            self._last_turn, session, "label", time.time(), self.store.next_seq(), parent_turn=parent_turn
        )
        self.store.log.append(turn)
        with self.open_step(Owner(session, turn.number)) as step:
            yield step
        turn.end_seq = self.store.next_seq()
        self.store.log.append(turn)
        self.store.checkpoint()

    def write_at(self, step, name, data, offset=0):
        def write_data():
            with open(self.path / name, "r+b") as file:
                os.pwrite(file.fileno(), data, offset)

        with self.open_handle(name) as handle:
            self.recorder.modify_inode(step, [handle], handle.lstat(), (offset, offset + len(data)), write_data)

    def remove_file(self, step, name):
        with self.open_handle(name) as handle:
            self.recorder.remove_entry(step, handle, handle.lstat())

    def create_and_remove(self, step, name, content):
        """Leave `content` in the store as the pre-image of a deletion."""
        (self.path / name).write_bytes(content)
        self.remove_file(step, name)

    def rename_file(self, step, source_name, target_name, flags=0):
        with self.open_handle(source_name) as source, self.open_handle(target_name) as target:
            self.recorder.rename_entry(step, source, target, flags)

    def read_records(self, record_type=ChangeRecord):
        self.recorder.flush()
        self.store.checkpoint()
        with self.store.database.read() as transaction:
            return [record for record in transaction.records.iter_range() if isinstance(record, record_type)]

    def read_content(self, image):
        if image.blob_id:
            return self.store.blobs.get_path(image.blob_id).read_bytes()
        with self.store.database.read() as transaction:
            return b"".join(transaction.blocks.get(key) for _, key in sorted(image.blocks.items()))

    def read_turn_numbers(self):
        with self.store.database.read() as transaction:
            return list(transaction.turns.iter_keys())


@pytest.fixture
def directory(tmp_path, monkeypatch):
    """A RecordedDirectory whose disk never counts as low on space, however full the machine's is."""
    monkeypatch.setattr("turnback.store.storage.disk_space._LOW_SPACE_BYTES", 0)
    with contextlib.closing(RecordedDirectory(tmp_path / "work", tmp_path / "store")) as directory:
        yield directory


@pytest.fixture
def fail_calls(monkeypatch):
    """Return a context manager in which `os.<function_name>` fails for the descriptors under `path`."""

    @contextlib.contextmanager
    def fail_calls(function_name, path, error_number=errno.EIO):
        original_function = getattr(os, function_name)

        def call_or_fail(fd, *arguments):
            if os.readlink(f"/proc/self/fd/{fd}").startswith(str(path)):
                raise OSError(error_number, os.strerror(error_number))
            return original_function(fd, *arguments)

        with monkeypatch.context() as patch:
            patch.setattr(os, function_name, call_or_fail)
            yield

    return fail_calls
