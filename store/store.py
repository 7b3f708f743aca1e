"""One workspace's store: its lock, its format check, and the path from the intent log to the database."""

import collections
import contextlib
import dataclasses
import errno
import fcntl
import functools
import itertools
import logging
import os
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Self

from turnback.store.errors import StoreBusyError, UnreadableStoreError
from turnback.store.linux.files import (
    NO_SPACE_ERRNOS,
    closing_fd,
    fsync_path,
    suppress_errnos,
    suppress_os_errors,
    write_file_atomically,
)
from turnback.store.linux.ownership import require_own_state_directory
from turnback.store.records import BlobSyncEntry, DetachedTreeEntry
from turnback.store.storage.blobs import BLOB_DIRECTORY, BlobStore
from turnback.store.storage.checkpoint import apply_entries
from turnback.store.storage.database import Database
from turnback.store.storage.detached_trees import DetachedTrees
from turnback.store.storage.disk_space import DiskSpace
from turnback.store.storage.format_version import FORMAT_FILE, migrate_store, write_format_version
from turnback.store.storage.intent_log import LOG_DIRECTORY, SEGMENT_BYTES, IntentLog
from turnback.store.storage.tables import Transaction

logger = logging.getLogger(__name__)

_LOCK_FILE = "lock"
_WORKSPACE_FILE = "workspace"
_DATABASE_FILE = "history.mdb"
_TEMPORARY_DATABASE_FILE = "draft.mdb"
_SEGMENTS_PER_CHECKPOINT = 8
_PACK_BATCH_BYTES = 16 << 20


@dataclasses.dataclass(frozen=True)
class SyncFailure:
    """A failure to make the store durable. Unless `is_permanent`, a successful `Store.sync` repairs it."""

    time: float
    errno: int
    path: str
    is_permanent: bool

    @property
    def message(self) -> str:
        consequence = (
            "some pre-images may be lost; check the disk, then run `turnback check`"
            if self.is_permanent
            else "recent history would not survive a power failure"
        )
        errno_name = errno.errorcode.get(self.errno, self.errno)
        return f"syncing {self.path} failed: {os.strerror(self.errno)} ({errno_name}); {consequence}"


class Store:
    """An open store, which `Store.open` returns.

    Any thread may use `log`, `blobs`, `disk_space`, `next_seq`, `reserve_seqs`, `sync` and `sync_failure`.
    Everything else uses the database, which admits one thread at a time.
    """

    @classmethod
    def open(
        cls,
        directory: Path,
        workspace: str,
        *,
        on_full: Callable[[Store], bool] = lambda store: False,
        replay_log: bool = True,
    ) -> Self:
        """Lock the store in `directory`, creating it for `workspace` if necessary, and replay its intent log.

        `on_full(store)` is called when a checkpoint lacks space. It may evict history, and returns whether it did.
        Without `replay_log`, the store needs no disk space but is only fit for queries.
        Raises StoreBusyError, ForeignStoreError, UnsupportedFormatError, UnreadableStoreError or OSError.
        """
        require_own_state_directory(directory)
        _create_private_directory(directory)
        with contextlib.ExitStack() as cleanup:
            lock_fd = cleanup.enter_context(
                closing_fd(os.open(directory / _LOCK_FILE, os.O_RDONLY | os.O_CREAT, 0o600))
            )
            try:
                fcntl.flock(lock_fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise StoreBusyError(str(directory)) from None
            disk_space = DiskSpace(directory, lock_fd)
            database = disk_space.run_with_reserve(lambda: _open_database(directory, workspace))
            cleanup.callback(database.close)
            for name in (LOG_DIRECTORY, BLOB_DIRECTORY):
                (directory / name).mkdir(mode=0o700, exist_ok=True)
            return cls(directory, database, disk_space, on_full, cleanup, replay_log=replay_log)

    def __init__(
        self,
        directory: Path,
        database: Database,
        disk_space: DiskSpace,
        on_full: Callable[[Store], bool],
        cleanup: contextlib.ExitStack,
        *,
        replay_log: bool,
    ) -> None:
        """Replay the log, then take over the callbacks of `cleanup`, which release the database and the lock."""
        self.directory = directory
        self.database = database
        self.disk_space = disk_space
        self.blobs = BlobStore(directory / BLOB_DIRECTORY)
        self.detached_trees = DetachedTrees(directory)
        with database.read() as transaction:
            self.log = IntentLog(directory / LOG_DIRECTORY, transaction.metadata.checkpointed_segment)
        self.sync_failure: SyncFailure | None = None  # the latest failure that no sync has repaired
        self._sync_lock = threading.Lock()  # orders the updates of `sync_failure`
        self._on_full = on_full
        self._seqs = itertools.count(self._replay_log() + 1 if replay_log else 0)
        self.next_seq = self._seqs.__next__
        cleanup.callback(self.log.seal_segment)
        self._cleanup = cleanup.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception_info: object) -> None:
        self.close()

    def close(self) -> None:
        """Release the store. This neither writes queued entries nor syncs."""
        self._cleanup.close()

    def reserve_seqs(self, count: int) -> range:
        """Return `count` consecutive seqs. No other thread runs while they are taken, because no bytecode does."""
        [last_seq] = collections.deque(itertools.islice(self._seqs, count), maxlen=1)
        return range(last_seq + 1 - count, last_seq + 1)

    def write_file(self, name: str, content: bytes) -> None:
        """Replace the file `name` in the store directory, atomically and durably."""
        write_file_atomically(self.directory / name, content)

    def sync(self) -> None:
        """Make every entry so far durable: first the blobs, then the log that refers to them.

        A failure raises OSError, and stays in `sync_failure` until a later call repairs it.
        """
        with self._record_sync_failure():
            self._sync_blobs()
            try:
                self.disk_space.run_with_reserve(self.log.append)
            finally:
                self.log.sync_segments()
            if self.sync_failure is not None and not self.sync_failure.is_permanent:
                logger.info("synced %s after an earlier failure", self.directory)
                self.sync_failure = None

    def sync_pre_images(self) -> None:
        """Like `sync`, but leave the disk alone if only post-images are new, as between a database's commits."""
        with self._record_sync_failure():
            self._sync_blobs()
        if self.log.has_unsynced_records or self.sync_failure is not None:
            self.sync()

    def checkpoint(self) -> None:
        """Bring the database up to date. On a full disk, queued entries may stay queued."""
        self.checkpoint_log()
        while self.pack_tree_batch():
            pass

    def checkpoint_log(self) -> None:
        """Apply the whole intent log to the database, which then lacks only the records of detached trees."""
        try:
            self.log.append()
        except OSError:  # on a full disk, a checkpoint is what frees space for the queued entries
            self._checkpoint_written_entries()
            with suppress_os_errors("writing queued log entries", *NO_SPACE_ERRNOS):
                self.disk_space.run_with_reserve(self.log.append)
        self._checkpoint_written_entries()

    def checkpoint_batch(self) -> None:
        """Apply the oldest sealed segments in one transaction, and delete them."""
        # A segment occupies its space twice until the commit.
        segments = self.log.sealed_segments[: 1 if self.disk_space.is_low() else _SEGMENTS_PER_CHECKPOINT]
        with self._record_sync_failure():
            self._sync_blobs()
        if segments:
            self._commit_segments(segments)
            for segment in segments:
                self.log.discard_segment(segment)
            logger.debug("checkpointed log segments %s", segments)
        if len(segments) == _SEGMENTS_PER_CHECKPOINT:  # a large step, whose restore needs the memory
            self.database.unmap_pages()

    def pack_tree_batch(self) -> bool:
        """Record some entries of a detached tree in one transaction. Return False if there is no such tree."""
        unpacked_trees = self._list_unpacked_trees()
        if not unpacked_trees:
            return False
        is_low = self.disk_space.is_low()
        max_bytes = SEGMENT_BYTES if is_low else _PACK_BATCH_BYTES
        packed_paths = self._grow_database(lambda transaction: self.detached_trees.pack_batch(transaction, max_bytes))
        if is_low:
            self.detached_trees.delete_entries(packed_paths)
        if len(self._list_unpacked_trees()) < len(unpacked_trees):
            self.detached_trees.mark_packed(unpacked_trees[0])
        return True

    def delete_packed_trees(self, retained_step_id: int = 0) -> bool:
        """Delete the packed trees, except those of the step `retained_step_id`. Return whether there was one."""
        with self.database.read() as transaction:
            metadata = transaction.metadata
        return self.detached_trees.delete_packed_trees(metadata, retained_step_id)

    def edit[Result](self, function: Callable[[Transaction], Result]) -> Result:
        """Return the result of `function`, run in a write transaction, then delete the blobs that it released.

        `function` may run more than once. An exception from it aborts the transaction.
        """

        def run_function(transaction: Transaction) -> tuple[Result, set[int]]:
            return function(transaction), transaction.released_blob_ids

        result, released_blob_ids = self._write_database(run_function)
        for blob_id in released_blob_ids:
            self.blobs.remove_blob(blob_id)
        return result

    def compact_database(self) -> None:
        """Shrink the database file to its rows, which also erases the bytes of deleted ones."""
        self.disk_space.run_with_reserve(self.database.compact_file)

    def _list_unpacked_trees(self) -> list[DetachedTreeEntry]:
        with self.database.read() as transaction:
            return transaction.metadata.detached_trees

    def _sync_blobs(self) -> None:
        if blob_ids := self.blobs.sync_blobs():
            self.log.enqueue(BlobSyncEntry(blob_ids))

    def _replay_log(self) -> int:
        """Checkpoint what the previous process left, and return the highest seq in use."""
        self.checkpoint_log()
        with self.database.read() as transaction:
            blob_ids = list(transaction.blobs.iter_keys())
            for blob_id in blob_ids:
                if row := transaction.blobs.find(blob_id):
                    self.blobs.register_size(blob_id, row.size)
            last_seq = max([transaction.metadata.last_seq, *blob_ids])
        for blob_id in set(self.blobs.list_ids()).difference(blob_ids):
            self.blobs.remove_blob(blob_id)  # a crash came before its record was written
        return last_seq

    def _checkpoint_written_entries(self) -> None:
        self.log.seal_segment()
        newest_segment = self.log.newest_segment
        while self.log.has_sealed_segments(newest_segment):
            self.checkpoint_batch()

    def _commit_segments(self, segments: list[int]) -> None:
        def apply_segments(transaction: Transaction) -> None:
            for segment in segments:
                if segment > transaction.metadata.checkpointed_segment:
                    apply_entries(transaction, self.log.read_segment(segment))
                    transaction.metadata.checkpointed_segment = segment

        self._grow_database(apply_segments)

    def _grow_database[Result](self, function: Callable[[Transaction], Result]) -> Result:
        """Run `function` in a write transaction, and evict history if it lacks the space."""
        while (max_growth_bytes := self.disk_space.get_max_checkpoint_growth()) is not None:
            with suppress_errnos(*NO_SPACE_ERRNOS), self.database.limit_growth(max_growth_bytes):
                return self._write_database(function)
            has_evicted = False
            with suppress_os_errors("evicting history for a checkpoint", *NO_SPACE_ERRNOS):
                has_evicted = self._on_full(self)
            if not has_evicted:
                break
        while True:
            try:
                return self._write_database(function)
            except OSError as error:
                if error.errno not in NO_SPACE_ERRNOS or not self._on_full(self):
                    raise

    def _write_database[Result](self, function: Callable[[Transaction], Result]) -> Result:
        return self.disk_space.run_with_reserve(functools.partial(self.database.write, function))

    @contextlib.contextmanager
    def _record_sync_failure(self) -> Iterator[None]:
        with self._sync_lock:
            try:
                yield
            except OSError as error:
                if self.sync_failure is None or not self.sync_failure.is_permanent:
                    self.sync_failure = SyncFailure(
                        time=time.time(),
                        errno=error.errno or errno.EIO,
                        path=os.fsdecode(error.filename or self.directory),
                        is_permanent=self.log.has_lost_entries or self.blobs.has_failed_writeback,
                    )
                raise


def _create_private_directory(directory: Path) -> None:
    """Create each missing ancestor separately, because `parents=True` ignores `mode`."""
    missing_ancestors = itertools.takewhile(lambda ancestor: not ancestor.exists(), directory.parents)
    for path in reversed([directory, *missing_ancestors]):
        path.mkdir(mode=0o700, exist_ok=True)
    if directory.stat().st_mode & 0o077:  # as after the store has been copied
        directory.chmod(0o700)


def _open_database(directory: Path, workspace: str) -> Database:
    """Create the files that a new store lacks, and check or migrate the format before the database is opened."""
    database_path = directory / _DATABASE_FILE
    if not (directory / FORMAT_FILE).exists():
        if not database_path.exists():
            # Built under another name, so that a power failure cannot leave a partial database.
            temporary_path = directory / _TEMPORARY_DATABASE_FILE
            temporary_path.unlink(missing_ok=True)
            Database(temporary_path).close()
            temporary_path.replace(database_path)
        write_format_version(directory)
    migrate_store(directory)
    if not (directory / _WORKSPACE_FILE).exists():
        write_file_atomically(directory / _WORKSPACE_FILE, os.fsencode(workspace))
        fsync_path(directory.parent)
    if not database_path.exists() or not database_path.stat().st_size:
        raise UnreadableStoreError(str(directory), f"{database_path} is missing or empty")
    return Database(database_path)
