"""A workspace whose store is open and recovered, and snapshots of its history."""

import contextlib
import copy
import fcntl
import functools
import logging
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple, Self

from turnback.processes.mount_users import unmount_if_disconnected
from turnback.protocol.replies import StepCounts, TurnCounts
from turnback.service.errors import WorkspaceMissingError
from turnback.store.capture.recorder import Recorder
from turnback.store.linux.backing_tree import BackingTree
from turnback.store.linux.files import NO_SPACE_ERRNOS, NOT_FOUND_ERRORS, get_proc_path, suppress_os_errors
from turnback.store.maintenance.recovery import recover_store
from turnback.store.maintenance.retention import reclaim_checkpoint_space
from turnback.store.storage.tables import Transaction
from turnback.store.store import Store, SyncFailure
from turnback.workspaces import bindings
lazy from turnback.restore.history.reader import VersionReader
lazy from turnback.restore.history.timeline import Timeline

logger = logging.getLogger(__name__)

_MOUNT_LOCK_FILE = "mount.lock"
_MOUNT_CLEANUP_TIMEOUT_SECONDS = 5
_MOUNT_CLEANUP_POLL_SECONDS = 0.005


class StepSummary(NamedTuple):
    """A step's net changes, for a listing."""

    counts: StepCounts
    first_paths: list[bytes]


class OpenWorkspace:
    """The store, the backing directory and the in-memory session records. `daemon.locks` says who may use which."""

    def __init__(self, path: str, store: Store, tree: BackingTree | None) -> None:
        """Take ownership of a recovered `store`, and of `tree`, which is None if `path` does not exist."""
        self._initial_path = path
        self.store = store
        self._tree = tree
        self._recorder = None if tree is None else Recorder(store, tree)
        with store.database.read() as transaction:
            self.sessions = {session.name: session for session in transaction.sessions.iter_range()}
            self.last_turn = transaction.metadata.last_turn
            self._crash_time = transaction.metadata.crash_time
        # By turn number and step ids. Holds only turns whose steps have all ended.
        self.turn_counts_cache: dict[tuple[int, ...], TurnCounts] = {}
        self.step_summary_cache: dict[int, StepSummary] = {}  # by the id of an ended step

    @classmethod
    def open(cls, store_directory: str, root: str) -> Self:
        """Open or create the store of the workspace found at `root`, and recover it if its last user crashed.

        Raise StoreBusyError if another process has it open.
        """
        with contextlib.ExitStack() as on_failure:
            store = Store.open(Path(store_directory), root, on_full=reclaim_checkpoint_space)
            on_failure.callback(store.close)
            _wait_for_mount_cleanup(store.directory)
            binding = bindings.read_binding(store_directory)
            for mountpoint in {root, binding.path}:
                unmount_if_disconnected(mountpoint)
            tree = None
            if path := bindings.locate_directory(binding, root):
                with contextlib.suppress(*NOT_FOUND_ERRORS):
                    tree = BackingTree(path)
                    on_failure.callback(tree.close)
            recover_store(store, tree)
            workspace = cls(path or binding.path, store, tree)
            if path and binding.matches(path, bindings.read_identity(path)):
                workspace.bind_store()
            on_failure.pop_all()
        return workspace

    def close(self) -> None:
        """Release the store's lock and the backing directory."""
        self.store.close()
        if self._tree is not None:
            self._tree.close()

    @property
    def path(self) -> str:
        """The current path of the backing directory, which changes if it or an ancestor is renamed."""
        if self._tree is None or not os.fstat(self._tree.root_fd).st_nlink:
            return self._initial_path
        return os.fsdecode(os.readlink(get_proc_path(self._tree.root_fd)))

    def bind_store(self) -> None:
        """Record the backing directory's path and identity in the store. On a full disk, a later call does."""
        if self._tree is not None and (identity := bindings.read_identity(f"/proc/self/fd/{self._tree.root_fd}")):
            with suppress_os_errors("recording the workspace's identity", *NO_SPACE_ERRNOS):
                bindings.write_binding(str(self.store.directory), self.path, identity)

    @property
    def recorder(self) -> Recorder:
        """Raises WorkspaceMissingError if the workspace's directory does not exist."""
        if self._recorder is None:
            raise WorkspaceMissingError(self.path)
        return self._recorder

    @contextlib.contextmanager
    def open_worker_view(self) -> Iterator[Self]:
        """Yield this workspace with a Recorder of its own, so that a restore's thread and the capture share none."""
        with contextlib.closing(self.recorder.tree.duplicate()) as tree:
            view = copy.copy(self)
            view._recorder = Recorder(self.store, tree)
            yield view

    @contextlib.contextmanager
    def open_snapshot(self) -> Iterator[HistorySnapshot]:
        """Checkpoint the intent log, and yield the history up to now."""
        self.store.checkpoint()
        with self.store.database.read() as transaction:
            yield self.create_snapshot(transaction)

    def create_snapshot(self, transaction: Transaction) -> HistorySnapshot:
        """Return the history as `transaction` sees it."""
        return HistorySnapshot(self, transaction, Timeline(transaction, dict(self.sessions)))

    def sync_store(self) -> SyncFailure | None:
        """Write the store to stable storage. Return the failure, if any, and log it unless it is a repetition."""
        previous_failure = self.store.sync_failure
        try:
            self.store.sync()
        except OSError as error:
            if previous_failure is None or previous_failure.errno != error.errno:
                logger.error("syncing the store failed: %s", error)
        return self.store.sync_failure

    @property
    def has_pending_crash_report(self) -> bool:
        return bool(self._crash_time)

    def take_crash_report(self) -> dict[str, float]:
        """Return the `stopped` field of a reply if a daemon's crash has not been reported yet. Uses the database."""
        crash_time = self._crash_time
        if not crash_time:
            return {}
        self._crash_time = 0.0
        with suppress_os_errors("clearing the crash report", *NO_SPACE_ERRNOS):
            self.store.edit(_clear_crash_time)
        return {"stopped": crash_time}


class HistorySnapshot:
    """The history in one read transaction."""

    def __init__(self, workspace: OpenWorkspace, transaction: Transaction, timeline: Timeline) -> None:
        self.workspace = workspace
        self.transaction = transaction
        self.timeline = timeline

    @functools.cached_property
    def reader(self) -> VersionReader:
        """Created on first use, so that requests that read no file also work after the workspace is deleted."""
        recorder = self.workspace.recorder
        return VersionReader(recorder.tree, self.transaction, recorder.store.blobs, recorder.post_images.is_same_state)


def _clear_crash_time(transaction: Transaction) -> None:
    transaction.metadata.crash_time = 0.0


def _wait_for_mount_cleanup(store_directory: Path) -> None:
    """The mount helper of a crashed daemon holds the mount lock until it has unmounted, unless it was killed too."""
    deadline = time.monotonic() + _MOUNT_CLEANUP_TIMEOUT_SECONDS
    with contextlib.suppress(FileNotFoundError), open(store_directory / _MOUNT_LOCK_FILE, "rb") as lock_file:
        while time.monotonic() < deadline:
            with contextlib.suppress(BlockingIOError):
                fcntl.flock(lock_file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                return
            time.sleep(_MOUNT_CLEANUP_POLL_SECONDS)
