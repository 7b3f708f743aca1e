"""A workspace whose journal is written by the recorder, with no mount."""

import contextlib
import functools
import os
import time

import pytest

from turnback.restore.apply import apply_plan
from turnback.restore.history.points import START, Point
from turnback.restore.history.reader import VersionReader
from turnback.restore.history.timeline import Timeline
from turnback.restore.planning.commands import RestoreCommands
from turnback.restore.planning.scope import PlanOptions
from turnback.restore.report import preview_plan
from turnback.store.capture.recorder import EMPTY_RANGE, Recorder
from turnback.store.linux.backing_tree import BackingTree
from turnback.store.records import Owner, SessionRecord, TurnRecord
from turnback.store.store import Store

SESSION = "agent"


class StepWriter:
    """Changes files through the recorder, as the mount does for one step."""

    def __init__(self, root, recorder, step):
        self._root = root
        self._recorder = recorder
        self._step = step

    def write_file(self, path, text, offset=None):
        """Replace the content of `path`, creating it if necessary. With `offset`, overwrite only that range."""
        file_path = self._root / path

        def write_text():
            with open(file_path, "r+b") as file:
                os.pwrite(file.fileno(), text.encode(), offset or 0)
                if offset is None:
                    file.truncate(len(text))

        with self._open_handle(path) as handle:
            if handle.lstat() is None:
                self._recorder.create_entry(self._step, handle, file_path.touch)
            stat_result = handle.lstat()
            byte_range = (0, stat_result.st_size) if offset is None else (offset, offset + len(text))
            self._recorder.modify_inode(self._step, [handle], stat_result, byte_range, write_text)

    def make_directory(self, path):
        with self._open_handle(path) as handle:
            self._recorder.create_entry(self._step, handle, (self._root / path).mkdir)

    def remove_entry(self, path):
        with self._open_handle(path) as handle:
            self._recorder.remove_entry(self._step, handle, handle.lstat())

    def modify_attributes(self, path, operation):
        """Record a call of `operation(absolute_path)`, which changes no content."""
        with self._open_handle(path) as handle:
            callback = functools.partial(operation, self._root / path)
            self._recorder.modify_inode(self._step, [handle], handle.lstat(), EMPTY_RANGE, callback)

    def rename_entry(self, source_path, target_path, flags=0):
        with self._open_handle(source_path) as source, self._open_handle(target_path) as target:
            self._recorder.rename_entry(self._step, source, target, flags)

    @contextlib.contextmanager
    def _open_handle(self, path):
        with self._recorder.tree.open_parent(path.encode()) as handle:
            yield handle._replace(key=(os.fstat(handle.directory_fd).st_ino, handle.name))


class RecordedWorkspace:
    """Records steps, and plans and applies restores for the session "agent". Writes to `path` are out-of-band."""

    def __init__(self, path, store, tree):
        self.path = path
        self.store = store
        self._recorder = Recorder(store, tree)
        self._sessions = {name: SessionRecord(name, 0) for name in (SESSION, "other")}
        self._last_turn = 0

    def write_files(self, texts_by_path):
        """Write files out-of-band, with their parent directories."""
        for path, text in texts_by_path.items():
            (self.path / path).parent.mkdir(parents=True, exist_ok=True)
            (self.path / path).write_text(text)

    def read_files(self):
        return {str(path.relative_to(self.path)): path.read_text() for path in self.path.rglob("*") if path.is_file()}

    @contextlib.contextmanager
    def record_step(self, *owners):
        """Yield a StepWriter. Without `owners`, the step is unattributed."""
        with self._open_step(owners) as step:
            yield StepWriter(self.path, self._recorder, step)

    @contextlib.contextmanager
    def record_turn(self, *session_names):
        """Yield a StepWriter for one step, which belongs to a new turn of each session; by default, of "agent"."""
        turns = []
        for name in session_names or [SESSION]:
            self._last_turn += 1
            turns.append(TurnRecord(self._last_turn, name, "label", time.time(), self.store.next_seq()))
        self.store.log.append(*turns)
        with self.record_step(*(Owner(turn.session, turn.number) for turn in turns)) as writer:
            yield writer
        for turn in turns:
            turn.end_seq = self.store.next_seq()
        self.store.log.append(*turns)

    def plan_command(self, command, *arguments, **options):
        """Return the plan of `RestoreCommands.prepare_<command>`."""
        with self._prepare_command(command, arguments, options) as (prepared, _):
            return prepared.plan

    def run_command(self, command, *arguments, after_planning=None, before_apply=None, **options):
        """Plan and apply `command` as the service does. Return the report, or None if there is nothing to do."""
        with self._prepare_command(command, arguments, options) as (prepared, reader):
            if prepared is None:
                return None
            if after_planning is not None:
                after_planning(prepared.plan)
            if not prepared.plan.actions and prepared.plan.has_diagnostics:
                return preview_plan(prepared.plan)
            if before_apply is not None:
                before_apply()
            with self._open_step((Owner(SESSION, 0),), prepared.restore_info) as step:
                report = apply_plan(prepared.plan, self._recorder, reader, step, lambda completed, total: None)
                prepared.restore_info.finished = True
                prepared.restore_info.unrestored_count = len(report.conflicts) + len(report.failures)
            return report

    @contextlib.contextmanager
    def _open_step(self, owners, restore_info=None):
        step = self._recorder.begin_step(owners, restore_info)
        yield step
        self._recorder.end_step(step)
        self._recorder.post_images.read_pending(self._recorder.post_images.pending_count)

    @contextlib.contextmanager
    def _prepare_command(self, command, arguments, options):
        recorder = self._recorder
        self.store.checkpoint()
        with self.store.database.read() as transaction:
            reader = VersionReader(recorder.tree, transaction, self.store.blobs, recorder.post_images.is_same_state)
            timeline = Timeline(transaction, self._sessions)
            commands = RestoreCommands(timeline, reader, PlanOptions(**options), SESSION, all_actors=False)
            if command in ("restore", "revert"):
                [number] = arguments
                arguments = [Point.from_turn(timeline.get_turn(number), self.store.next_seq()) if number else START]
            yield getattr(commands, f"prepare_{command}")(*arguments), reader


@pytest.fixture
def open_recorded(monkeypatch):
    """A context manager that creates an empty RecordedWorkspace in a directory. Its disk is never low on space."""
    monkeypatch.setattr("turnback.store.storage.disk_space.DiskSpace.is_low", lambda self, after_bytes=0: False)

    @contextlib.contextmanager
    def open_workspace(directory):
        path = directory / "work"
        path.mkdir(parents=True)
        with Store.open(directory / "store", str(path)) as store, contextlib.closing(BackingTree(str(path))) as tree:
            yield RecordedWorkspace(path, store, tree)

    return open_workspace


@pytest.fixture
def recorded(tmp_path, open_recorded):
    """An empty RecordedWorkspace."""
    with open_recorded(tmp_path) as workspace:
        yield workspace
