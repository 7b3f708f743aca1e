"""Make the history of a large file independent of the workspace.

A write to a large file saves only the blocks that it overwrites, so that it does not wait. The other blocks of that
partial pre-image are in the live file. Completion then does two things for each transition of the file:

1. It adds the other blocks to the pre-image. Blocks are shared, so a second version costs only its differences.
2. It adds block digests to the post-image. They identify a file that was only touched and, if the file was too large
   for step 1, the blocks that an out-of-band change has left intact.
"""

import dataclasses
import enum
import functools
import itertools
import logging
import math
import os
from collections.abc import Callable, Generator, Iterator
from typing import NamedTuple

from turnback.protocol.framing import ProgressCallback, ignore_progress
from turnback.protocol.replies import IncompleteFileEntry
from turnback.service.workspace import OpenWorkspace
from turnback.store.linux.files import NO_SPACE_ERRNOS, closing_fd
from turnback.store.maintenance import partial_images
from turnback.store.records import BLOCK_BYTES, ContentKind, PartialImageRow
from turnback.store.storage.disk_space import get_max_completion_bytes
from turnback.store.storage.tables import Transaction
lazy from turnback.restore.errors import ContentUnavailableError
lazy from turnback.restore.history.path_history import PathHistory, Transition
lazy from turnback.restore.history.reader import READ_ERRORS, VersionReader, log_read_error
lazy from turnback.restore.history.versions import BlobRef, WorkspaceFile
lazy from turnback.restore.reasons import ContentNotRecorded
lazy from turnback.service.block_cache import BlockCache, require_content

logger = logging.getLogger(__name__)

MAX_BACKGROUND_FILE_BYTES = 64 << 20

_MAX_DIGESTED_FILE_BYTES = 64 << 30  # a file's digests are held in memory
_BLOCKS_PER_BATCH = 128


class Access(enum.Enum):
    """What the next stage of a completion needs from a daemon."""

    NONE = enum.auto()
    DATABASE = enum.auto()  # the database lock, with the recorder flushed
    EXCLUSIVE = enum.auto()  # the same, with the mount's mutations paused


type _Transition = Transition  # a field's annotation would resolve the lazy import
type _Stages[Result] = Generator[Access, None, Result]


@dataclasses.dataclass(frozen=True, kw_only=True)
class CompletionOptions:
    """Selects files over `min_file_bytes` and up to `max_file_bytes`. Over `max_content_bytes`, only digests."""

    min_file_bytes: int = 0
    max_file_bytes: float = math.inf
    max_content_bytes: float = math.inf
    max_pause_count: float = math.inf  # a file that is being written can be read only with Access.EXCLUSIVE


class _Job(NamedTuple):
    path: bytes
    transition: _Transition
    is_final: bool  # its step has ended, so it gets no more records


class _PauseLimitReached(Exception):
    """The files are too busy. Their index rows remain for a later run."""


def complete_pre_images(
    workspace: OpenWorkspace, max_store_bytes: int, report_progress: ProgressCallback = ignore_progress
) -> None:
    """Complete all that `max_store_bytes` allows. Nothing else may use the store, or write through the mount.

    A failure is logged: the pre-images stay partial, and the next call resumes.
    """
    try:
        workspace.store.checkpoint_log()
        for _ in PreImageCompleter(workspace, max_store_bytes, CompletionOptions(), report_progress).iter_stages():
            pass
    except READ_ERRORS as error:
        is_disk_full = isinstance(error, OSError) and error.errno in NO_SPACE_ERRNOS  # `status` names the files
        logger.log(logging.DEBUG if is_disk_full else logging.WARNING, "completing pre-images failed: %s", error)


def list_incomplete_files(transaction: Transaction) -> list[IncompleteFileEntry]:
    """Return the files whose history needs the live file, except those that the background is about to complete."""
    sizes_by_path = {
        row.path: row.size
        for row in partial_images.get_partial_image_rows(transaction).values()
        if row.needs_content and (row.size > MAX_BACKGROUND_FILE_BYTES or not row.needs_digests)
    }
    return [{"path": os.fsdecode(path), "size": size} for path, size in sorted(sizes_by_path.items())]


class PreImageCompleter:
    """One run over the index of partial pre-images. `report_progress` receives completed and total block counts."""

    def __init__(
        self,
        workspace: OpenWorkspace,
        max_store_bytes: int,
        options: CompletionOptions,
        report_progress: ProgressCallback = ignore_progress,
    ) -> None:
        self._workspace = workspace
        self._store = workspace.store
        self._max_store_bytes = max_store_bytes
        self._options = options
        self._report_progress = report_progress
        self._rows: dict[int, PartialImageRow] = {}  # by seq
        self._jobs: dict[int, _Job] = {}  # by the seq of each record of a transition
        self._selected_seqs: list[int] = []
        self._pause_count = 0
        self._completed_block_count = 0
        self._total_block_count = 0

    @functools.cached_property
    def _block_cache(self) -> BlockCache:
        """Created on first use: most commands have nothing to complete, and its imports take 30 ms."""
        return BlockCache()

    def iter_stages(self) -> Iterator[Access]:
        """Do the work in short stages. Each yields the access that the code up to the next yield requires."""
        yield Access.DATABASE
        self._select_rows()
        if not self._selected_seqs:
            return
        self._load_jobs()
        if corrupt_seqs := set(self._selected_seqs) - self._jobs.keys():
            self._store.edit(functools.partial(partial_images.delete_rows, seqs=corrupt_seqs))
        jobs = {job.transition.seq: job for job in map(self._jobs.get, self._selected_seqs) if job is not None}
        self._total_block_count = sum(map(self._estimate_block_count, jobs.values()))
        for job in sorted(jobs.values(), key=lambda job: job.path):
            try:
                yield from self._complete_job(job)
            except _PauseLimitReached:
                return
            except READ_ERRORS as error:
                log_read_error(f"completing the pre-image of {job.path!r}", error)

    def _select_rows(self) -> None:
        partial_images.index_existing_records(self._store)
        with self._store.database.read() as transaction:
            self._rows = partial_images.get_partial_image_rows(transaction)
            open_steps = transaction.metadata.open_steps
        completed = {(row.step_id, row.inode) for row in self._rows.values() if not row.needs_content}
        allows_content = functools.cache(self._allows_content)
        self._selected_seqs = [
            seq
            for seq, row in self._rows.items()
            if self._options.min_file_bytes < row.size <= self._options.max_file_bytes
            and (
                (row.needs_digests and row.step_id not in open_steps)
                or (
                    (row.step_id, row.inode) not in completed
                    and allows_content(row.size, overwrites_blocks=row.overwrites_blocks)
                )
            )
        ]

    def _allows_content(self, size: int, *, overwrites_blocks: bool) -> bool:
        """An append or a `chmod -R` destroys no content, so completing it must not cause an eviction."""
        disk_space = self._store.disk_space
        max_bytes = min(self._options.max_content_bytes, get_max_completion_bytes(self._max_store_bytes))
        if size > max_bytes or disk_space.is_low(after_bytes=size):
            return False
        target_bytes = disk_space.get_eviction_target(self._max_store_bytes)
        return overwrites_blocks or disk_space.get_history_bytes() + size <= target_bytes

    def _load_jobs(self) -> None:
        """Read the history from the start of a step, because only a transition's first record is a whole version."""
        selected_seqs = set(self._selected_seqs)
        self._jobs = {}
        with self._workspace.open_snapshot() as snapshot:
            history = PathHistory(snapshot.reader, min(self._rows[seq].step_id for seq in selected_seqs))
            for node, records in history.records_by_node.items():
                if selected_seqs.isdisjoint(record.seq for record in records):
                    continue
                for transition in history.get_transitions(node):
                    is_final = transition.step_id not in snapshot.transaction.metadata.open_steps
                    job = _Job(node.path, transition, is_final)
                    self._jobs |= {record.seq: job for record in transition.records}

    def _estimate_block_count(self, job: _Job) -> int:
        row = self._get_merged_row(job)
        has_content_stage = row.needs_content and self._allows_content(
            row.size, overwrites_blocks=row.overwrites_blocks
        )
        return (has_content_stage + row.needs_digests) * math.ceil(row.size / BLOCK_BYTES)

    def _get_merged_row(self, job: _Job) -> PartialImageRow:
        """Return one index row for all the records of `job`."""
        records = job.transition.records
        rows = [self._rows[record.seq] for record in records if record.seq in self._rows]
        return PartialImageRow(
            path=job.path,
            inode=rows[0].inode,
            size=rows[0].size,
            step_id=rows[0].step_id,
            overwrites_blocks=any(row.overwrites_blocks for row in rows),
            needs_content=records[0].partial_pre_image is not None,
            needs_digests=any(row.needs_digests for row in rows),
        )

    def _complete_job(self, job: _Job) -> _Stages[None]:
        seq = job.transition.seq
        row = self._get_merged_row(job)
        try:
            if row.needs_content:
                yield from self._save_content(seq, row)
        except ContentUnavailableError:
            logger.info("cannot complete the pre-image of %r: a later version is lost", job.path)
            # After a power loss, digests of the live file would pass off unrecorded writes as the post-image.
            row.needs_content = row.needs_digests = False
        if row.needs_digests and job.is_final:
            try:
                yield from self._save_digests(job, must_sync=row.needs_content)
            except ContentUnavailableError as error:
                log_read_error(f"hashing the post-image of {job.path!r}", error)
            row.needs_digests = False

        def replace_rows(transaction: Transaction) -> None:
            partial_images.delete_rows(transaction, (record.seq for record in job.transition.records))
            if row.needs_content or row.needs_digests:
                partial_images.put_row(transaction, seq, row)

        yield Access.DATABASE
        self._store.edit(replace_rows)

    def _save_content(self, seq: int, row: PartialImageRow) -> _Stages[None]:
        """Complete the pre-image of record `seq` if its size allows that, and update `row`."""
        content = yield from self._read_history(seq, lambda reader, transition: require_content(transition.before))
        records = self._jobs[seq].transition.records
        source, block_keys = content.flattened
        saved_indexes = records[0].pre_image.blocks.keys() if records[0].pre_image else set()
        if isinstance(source, BlobRef):  # the file has been deleted or overwritten since
            row.needs_content = row.needs_digests = False
            is_own_blob = any(record.pre_image and record.pre_image.blob_id == source.blob_id for record in records)
            # A link would keep the user's deletion of a huge file from freeing its space.
            if not is_own_blob and row.size <= get_max_completion_bytes(self._max_store_bytes):
                keys_by_index = {index: key for index, key in block_keys.items() if index not in saved_indexes}
                self._add_blocks(seq, {}, keys_by_index)
                partial_images.attach_blob(self._store, seq, source.blob_id)
        elif self._allows_content(row.size, overwrites_blocks=row.overwrites_blocks):
            indexes = [index for index in range(content.block_count) if index not in saved_indexes]
            data_by_index: dict[int, bytes] = {}
            keys_by_index = {}
            for batch in itertools.batched(indexes, _BLOCKS_PER_BATCH, strict=False):
                read_batch = functools.partial(self._block_cache.read_pre_image_blocks, batch)
                new_data, known_keys = yield from self._read_history(seq, read_batch)
                data_by_index |= new_data
                keys_by_index |= known_keys
                self._advance_progress(len(batch))
                if len(data_by_index) >= _BLOCKS_PER_BATCH // 2:
                    yield Access.DATABASE
                    self._add_blocks(seq, data_by_index, keys_by_index)
                    data_by_index = {}
                    keys_by_index = {}
            yield Access.DATABASE
            self._add_blocks(seq, data_by_index, keys_by_index)
            row.needs_content = False

    def _add_blocks(self, seq: int, data_by_index: dict[int, bytes], keys_by_index: dict[int, bytes]) -> None:
        new_keys = self._store.edit(
            lambda transaction: partial_images.add_blocks(transaction, seq, data_by_index, keys_by_index)
        )
        self._block_cache.add_keys(new_keys, data_by_index)

    def _save_digests(self, job: _Job, *, must_sync: bool) -> _Stages[None]:
        record = job.transition.records[-1]
        post_image = record.post_image
        if post_image is None or post_image.content_kind is not ContentKind.STAT_ONLY:
            return
        if not post_image.signature.is_regular or post_image.signature.size > _MAX_DIGESTED_FILE_BYTES:
            return
        seq = job.transition.seq
        content = yield from self._read_history(seq, lambda reader, transition: require_content(transition.after))
        digests: list[bytes] = []
        for batch in itertools.batched(range(content.block_count), _BLOCKS_PER_BATCH, strict=False):
            read_batch = functools.partial(self._block_cache.read_post_image_digests, batch)
            digests += yield from self._read_history(seq, read_batch)
            self._advance_progress(len(batch))
        version = self._jobs[seq].transition.after
        if version is None or version.xattrs is None:
            return
        if must_sync and (fd := (yield from self._read_history(seq, _open_live_file))) is not None:
            with closing_fd(fd):  # the history depends on this file, so it must survive a power loss too
                yield Access.NONE
                os.fdatasync(fd)
        yield Access.DATABASE
        self._store.edit(
            functools.partial(
                partial_images.save_post_image_digests,
                seq=record.seq,
                xattrs=version.xattrs,
                link_count=version.link_count,
                digests=digests,
            )
        )

    def _read_history[Result](self, seq: int, read: Callable[[VersionReader, Transition], Result]) -> _Stages[Result]:
        """Return the result of `read` for the transition `seq`. If the file has changed, reload it and retry once."""

        def run_read() -> Result:
            if seq not in self._jobs:  # evicted in the meantime
                raise ContentUnavailableError(ContentNotRecorded())
            with self._store.database.read() as transaction:
                return read(self._workspace.create_snapshot(transaction).reader, self._jobs[seq].transition)

        yield Access.DATABASE
        try:
            return run_read()
        except READ_ERRORS as error:
            log_read_error("reading a large file without pausing the mount", error)
        self._pause_count += 1
        if self._pause_count > self._options.max_pause_count:
            raise _PauseLimitReached
        yield Access.EXCLUSIVE
        self._load_jobs()
        return run_read()

    def _advance_progress(self, block_count: int) -> None:
        self._completed_block_count = min(self._completed_block_count + block_count, self._total_block_count)
        self._report_progress(self._completed_block_count, self._total_block_count)


def _open_live_file(reader: VersionReader, transition: Transition) -> int | None:
    source = require_content(transition.after).flattened.source
    if not isinstance(source, WorkspaceFile):
        return None
    with reader.open_source(source) as fd:
        return os.dup(fd)
