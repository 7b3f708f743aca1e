"""The LMDB environment: opening, growing, verifying and compacting it."""

import contextlib
import errno
import itertools
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import lmdb
import lmdb.verify

from turnback.store.errors import CorruptRowError, UnreadableStoreError
from turnback.store.linux.files import fsync_path
from turnback.store.storage.tables import TABLE_NAMES, TableHandles, Transaction

_INITIAL_MAP_BYTES = 1 << 30
_COPY_BATCH_ROWS = 256
_MAX_VERIFY_ON_OPEN_BYTES = 4 << 20
# LMDB error codes that are the system's fault. Any other means that the file is corrupt.
_SYSTEM_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EIO, errno.EACCES, errno.EROFS, errno.ENOMEM)


class Database:
    """The LMDB file at `path`, which is created if it is missing. Only one thread at a time may use it.

    No method raises an LMDB error: a system failure becomes OSError, and corruption UnreadableStoreError.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._compaction_path = path.with_suffix(".new")
        self._compaction_path.unlink(missing_ok=True)
        self._is_growth_limited = False
        with self._translate_errors():
            verify = path.exists() and path.stat().st_size <= _MAX_VERIFY_ON_OPEN_BYTES
            self._environment, self._handles = _open_environment(path, _INITIAL_MAP_BYTES, verify=verify)

    def close(self) -> None:
        self._environment.close()

    def verify(self) -> None:
        """Check the structure of every page, and raise UnreadableStoreError if one is corrupt."""
        with self._translate_errors():
            _verify_pages(self._environment, self.path)

    @contextlib.contextmanager
    def read(self) -> Iterator[Transaction]:
        """Yield a read-only transaction."""
        with self._translate_errors(), self._environment.begin() as lmdb_transaction:
            yield self._wrap_transaction(lmdb_transaction)

    def write[Result](self, edit: Callable[[Transaction], Result]) -> Result:
        """Run `edit` in one durable transaction and return its result. `edit` runs again if the map has to grow."""
        while True:
            try:
                with self._translate_errors(), self._environment.begin(write=True) as lmdb_transaction:
                    transaction = self._wrap_transaction(lmdb_transaction)
                    result = edit(transaction)
                    transaction.save_metadata()
                    return result
            except lmdb.MapFullError:
                if self._is_growth_limited:
                    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(self.path)) from None
                self._environment.set_mapsize(2 * self._environment.info()["map_size"])
            except OSError:
                os.truncate(self.path, _get_committed_bytes(self._environment))  # free the failed commit's pages
                raise

    @contextlib.contextmanager
    def limit_growth(self, max_growth_bytes: int) -> Iterator[None]:
        """During the block, a `write` that would grow the file by more than `max_growth_bytes` fails with ENOSPC."""
        map_bytes = self._environment.info()["map_size"]
        limit_bytes = self.get_file_bytes() + max_growth_bytes
        self._environment.set_mapsize(limit_bytes - limit_bytes % self._environment.stat()["psize"])
        self._is_growth_limited = True
        try:
            yield
        finally:
            self._is_growth_limited = False
            self._environment.set_mapsize(max(map_bytes, self._environment.info()["map_size"]))

    def unmap_pages(self) -> None:
        """Map the file anew, so that the pages that were read leave the resident set. No transaction may be open."""
        self._environment.set_mapsize(self._environment.info()["map_size"])

    def get_file_bytes(self) -> int:
        """Return the size of the file, free pages included."""
        return self.path.stat().st_size

    def get_used_bytes(self) -> int:
        """Return the size of the pages that hold rows."""
        with self.read() as transaction:
            return transaction.get_used_bytes()

    def compact_file(self) -> None:
        """Replace the file with a copy of its rows. LMDB never shrinks a file, and its own copy keeps deleted bytes."""
        map_bytes = 2 * self._environment.info()["map_size"]
        try:
            with self._translate_errors():
                target, target_handles = _open_environment(self._compaction_path, map_bytes, sync=False)
                with target, self._environment.begin() as source:
                    for name in TABLE_NAMES:
                        _copy_rows(source.cursor(self._handles[name]), target, target_handles[name])
                    target.sync(force=True)
            self._environment.close()
            try:
                self._compaction_path.replace(self.path)
                fsync_path(self.path.parent)
            finally:
                self._environment, self._handles = _open_environment(self.path, _INITIAL_MAP_BYTES)
        finally:
            self._compaction_path.unlink(missing_ok=True)

    def _wrap_transaction(self, lmdb_transaction: Any) -> Transaction:
        try:
            return Transaction(lmdb_transaction, self._handles)
        except CorruptRowError as error:
            raise UnreadableStoreError(str(self.path.parent), "its metadata row is corrupt") from error

    @contextlib.contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except lmdb.MapFullError:
            raise
        except lmdb.Error as error:
            if getattr(error, "code", None) not in _SYSTEM_ERRNOS:  # the binding's own errors have no code
                raise UnreadableStoreError(str(self.path.parent), str(error)) from error
            error_number = errno.ENOSPC if error.code == errno.EIO else error.code  # LMDB's code for a short write
            raise OSError(error_number, os.strerror(error_number), str(self.path)) from error


def _open_environment(
    path: Path, map_bytes: int, *, sync: bool = True, verify: bool = False
) -> tuple[Any, TableHandles]:
    environment: Any = lmdb.open(
        bytes(path),  # a str must be valid UTF-8
        map_size=map_bytes,
        sync=sync,
        subdir=False,
        lock=False,  # the store's own lock admits one process
        mode=0o600,
        max_dbs=len(TABLE_NAMES),
        readahead=False,
    )
    try:
        if verify:
            _verify_pages(environment, path)
        else:
            _extend_truncated_file(environment, path)
        with environment.begin(write=True) as lmdb_transaction:
            return environment, {name: environment.open_db(name, txn=lmdb_transaction) for name in TABLE_NAMES}
    except BaseException:
        environment.close()
        raise


def _get_committed_bytes(environment: Any) -> int:
    return int((environment.info()["last_pgno"] + 1) * environment.stat()["psize"])


def _extend_truncated_file(environment: Any, path: Path) -> None:
    """A read past the end of the file would raise SIGBUS, whereas LMDB reports a page of zeros as corrupt."""
    committed_bytes = _get_committed_bytes(environment)
    if path.stat().st_size < committed_bytes:
        os.truncate(path, committed_bytes)


def _verify_pages(environment: Any, path: Path) -> None:
    """LMDB trusts the structure of its pages, so reading a corrupt one can crash the process."""
    _extend_truncated_file(environment, path)
    try:
        findings = lmdb.verify.verify(str(path), subdir=False)  # type: ignore[no-untyped-call]
    except lmdb.verify.VerifyError as error:
        findings = [str(error)]
    if findings:
        raise UnreadableStoreError(str(path.parent), findings[0])


def _copy_rows(source_cursor: Any, target_environment: Any, target_handle: Any) -> None:
    """Commit in batches, because a transaction keeps its dirty pages in memory."""
    for batch in itertools.batched(source_cursor, _COPY_BATCH_ROWS, strict=False):
        with target_environment.begin(write=True) as lmdb_transaction:
            cursor = lmdb_transaction.cursor(target_handle)
            _, added_count = cursor.putmulti(batch, append=True)
            if added_count != len(batch):  # a corrupt key is out of order
                cursor.putmulti(batch)
