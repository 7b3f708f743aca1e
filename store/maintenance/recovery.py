"""Crash recovery: finish the last operation of a dead process, and close its steps and turns.

The difficulty is attribution. The workspace stays writable after a crash, so a path's current state is attributed to
an open step only if its ctime precedes a deadline. Any later state counts as an out-of-band change.
"""

import contextlib
import logging
import os
import shutil
import stat
from collections.abc import Iterator
from typing import NamedTuple

from turnback.store.capture.staging import StagingDirectory, is_unmodified, unlink_temporary_file
from turnback.store.capture.subtrees import parse_temporary_tree_seq
from turnback.store.linux.backing_tree import BackingTree
from turnback.store.linux.files import NO_SPACE_ERRNOS, NOT_FOUND_ERRNOS, get_page_cache_identity, suppress_os_errors
from turnback.store.linux.paths import is_within, iter_ancestors
from turnback.store.maintenance.power_loss import may_have_lost_writes, record_power_loss
from turnback.store.records import (
    CancelEntry,
    ChangeRecord,
    ExchangeRecord,
    Image,
    LogEntry,
    PostImageEntry,
    SignatureUpdate,
    get_stat_signature,
)
from turnback.store.storage.checkpoint import apply_entries
from turnback.store.storage.images import make_stat_only_image
from turnback.store.storage.tables import Transaction
from turnback.store.store import Store

logger = logging.getLogger(__name__)

HEARTBEAT_FILE = "serving"  # exists while a daemon records, which touches it after each busy period
CRASH_MARKER_FILE = "died"  # created by the mount helper at the moment when the daemon dies

_HEARTBEAT_MARGIN_NS = 3_000_000_000  # longer than a busy daemon's interval between heartbeats
_RESTORE_MARGIN_NS = 20_000_000  # a restore logs each action, so it cannot have run long past its last entry


class _CrashTimes(NamedTuple):
    last_activity_ns: int
    unfinished_deadline_ns: int  # for a change that has no post-image
    finished_deadline_ns: int  # for a change that has one, but may have continued after it


def create_heartbeat_file(store: Store) -> None:
    """Mark `store` as recording until that file is deleted. Its content lets recovery detect a power loss."""
    identity = get_page_cache_identity(store.directory)
    store.disk_space.run_with_reserve(lambda: store.write_file(HEARTBEAT_FILE, identity))


def recover_store(store: Store, tree: BackingTree | None) -> None:
    """Close whatever the previous process left open, if anything. `tree` is None if the workspace is gone.

    If that process was a daemon, the metadata's `crash_time` is set.
    """
    heartbeat_path = store.directory / HEARTBEAT_FILE
    daemon_crashed = heartbeat_path.exists()
    with store.database.read() as transaction:
        metadata = transaction.metadata
        if not (daemon_crashed or metadata.open_steps or metadata.open_turns):
            return
        logger.debug("recovering steps %s and turns %s", metadata.open_steps, metadata.open_turns)
        crash_times = _estimate_crash_times(store, daemon_crashed=daemon_crashed)
        entries: list[LogEntry] = []
        if tree is not None and metadata.open_steps:
            if metadata.temporary_file is not None:  # first, because it may reverse recorded changes
                entries += _remove_temporary_file(store, transaction, tree, metadata.temporary_file)
            entries += _resolve_records(store, transaction, tree, crash_times)
        entries += _end_open_rows(store, transaction)
    lost_power = daemon_crashed and may_have_lost_writes(
        store.directory, heartbeat_path.read_bytes(), has_crash_marker=(store.directory / CRASH_MARKER_FILE).exists()
    )

    def apply_recovery(transaction: Transaction) -> None:
        apply_entries(transaction, entries)
        transaction.metadata.open_steps = set()
        transaction.metadata.open_turns = set()
        transaction.metadata.temporary_file = None
        if lost_power:
            record_power_loss(transaction, store.next_seq())
        if daemon_crashed:
            transaction.metadata.crash_time = crash_times.last_activity_ns / 1e9

    store.edit(apply_recovery)
    heartbeat_path.unlink(missing_ok=True)
    (store.directory / CRASH_MARKER_FILE).unlink(missing_ok=True)


def _estimate_crash_times(store: Store, *, daemon_crashed: bool) -> _CrashTimes:
    last_activity_ns = store.log.last_written_ns
    if not daemon_crashed:  # a restore without a mount was interrupted
        return _CrashTimes(
            last_activity_ns, last_activity_ns + _HEARTBEAT_MARGIN_NS, last_activity_ns + _RESTORE_MARGIN_NS
        )
    marker_path = store.directory / CRASH_MARKER_FILE
    if marker_path.exists():
        crash_ns = marker_path.stat().st_mtime_ns
        return _CrashTimes(crash_ns, crash_ns, crash_ns)
    last_activity_ns = max(last_activity_ns, (store.directory / HEARTBEAT_FILE).stat().st_mtime_ns)
    deadline_ns = last_activity_ns + _HEARTBEAT_MARGIN_NS
    return _CrashTimes(last_activity_ns, deadline_ns, deadline_ns)


def _end_open_rows(store: Store, transaction: Transaction) -> Iterator[LogEntry]:
    steps = map(transaction.steps.find, transaction.metadata.open_steps)
    turns = map(transaction.turns.find, transaction.metadata.open_turns)
    for row in (*steps, *turns):
        if row is not None:
            row.end_seq = store.next_seq()
            yield row


def _remove_temporary_file(store: Store, transaction: Transaction, tree: BackingTree, path: bytes) -> list[LogEntry]:
    with (
        suppress_os_errors(f"deleting the temporary file {os.fsdecode(path)!r}", *NOT_FOUND_ERRNOS),
        tree.open_parent(path, stat.S_IRWXU) as handle,
    ):
        if (first_seq := parse_temporary_tree_seq(handle.name)) is not None:
            shutil.rmtree(handle.name, dir_fd=handle.directory_fd)
            return _cancel_restore_changes(transaction, first_seq)
        if stat.S_ISDIR(os.lstat(handle.name, dir_fd=handle.directory_fd).st_mode):
            staging = StagingDirectory(tree, handle)
            staging.reverse_swaps(staging.read_manifest())
            signature_changes = staging.delete_directory()
        else:
            signature_changes = list(filter(None, [unlink_temporary_file(handle)]))
        return [SignatureUpdate(store.next_seq(), old, new) for old, new in signature_changes]
    return []


def _cancel_restore_changes(transaction: Transaction, first_seq: int) -> list[LogEntry]:
    steps = filter(None, map(transaction.steps.find, transaction.metadata.open_steps))
    restore_ids = {step.id for step in steps if step.restore is not None}
    records = transaction.records.iter_range(first_seq)
    return [
        CancelEntry(record.seq)
        for record in records
        if isinstance(record, ChangeRecord) and record.step_id in restore_ids
    ]


def _resolve_records(
    store: Store, transaction: Transaction, tree: BackingTree, crash_times: _CrashTimes
) -> list[LogEntry]:
    """Return entries that reconcile the last record of each path in an open step with the workspace."""
    open_steps = transaction.metadata.open_steps
    entries: list[LogEntry] = []
    visited_paths: set[bytes] = set()
    later_exchanges: list[ExchangeRecord] = []  # newest first
    for record in reversed(list(transaction.records.iter_range(min(open_steps)))):
        with contextlib.suppress(PermissionError):
            if isinstance(record, ExchangeRecord):
                resolution = [] if record.is_confirmed else _resolve_exchange(store, tree, record)
                entries += resolution
                if CancelEntry(record.seq) not in resolution:
                    later_exchanges.append(record)
            elif isinstance(record, ChangeRecord):
                current_path = record.path
                for exchange in reversed(later_exchanges):
                    current_path = _apply_exchange(current_path, exchange)
                if current_path not in visited_paths and record.step_id in open_steps:
                    entries += _resolve_change(store, tree, record, current_path, crash_times)
                visited_paths.add(current_path)
    return entries


def _apply_exchange(path: bytes, exchange: ExchangeRecord) -> bytes:
    for old_prefix, new_prefix in ((exchange.source, exchange.target), (exchange.target, exchange.source)):
        if is_within(path, old_prefix):
            return new_prefix + path[len(old_prefix) :]
    return path


def _resolve_exchange(store: Store, tree: BackingTree, exchange: ExchangeRecord) -> list[LogEntry]:
    """Cancel `exchange` if its source still has the same inode, and confirm it otherwise."""
    source_stat = tree.stat_path(exchange.source)
    if source_stat and exchange.source_signature and source_stat.st_ino == exchange.source_signature.inode:
        return [CancelEntry(exchange.seq)]
    target_stat = tree.stat_path(exchange.target)
    entries: list[LogEntry] = [PostImageEntry(exchange.seq, None)]
    for old, stat_result in ((exchange.source_signature, target_stat), (exchange.target_signature, source_stat)):
        if old and stat_result and (stat_result.st_ino, stat_result.st_mtime_ns) == (old.inode, old.mtime_ns):
            entries.append(SignatureUpdate(store.next_seq(), old, get_stat_signature(stat_result)))
    return entries


def _resolve_change(
    store: Store, tree: BackingTree, change: ChangeRecord, path: bytes, crash_times: _CrashTimes
) -> list[LogEntry]:
    """Make the state of `path` the post-image of `change`, if that state was reached before the crash."""
    stat_result = tree.stat_path(path)
    pre_image = change.pre_image
    if not change.has_post_image and pre_image is not None and pre_image.blob_id:
        if stat_result is not None and is_unmodified(stat_result, pre_image.signature):  # the operation never happened
            store.blobs.remove_blob(pre_image.blob_id)  # which changes the ctime of a linked inode
            new_signature = get_stat_signature(tree.stat_path(path) or stat_result)
            return [CancelEntry(change.seq), SignatureUpdate(store.next_seq(), pre_image.signature, new_signature)]
        _unshare_linked_inode(store, pre_image)
    signature = None if stat_result is None else get_stat_signature(stat_result)
    if change.has_post_image:
        recorded_signature = None if change.post_image is None else change.post_image.signature
        if signature == recorded_signature:
            return []
        is_attributable = _get_change_time(tree, path, stat_result) <= crash_times.finished_deadline_ns
    else:
        is_attributable = stat_result is None or stat_result.st_ctime_ns <= crash_times.unfinished_deadline_ns
    return [PostImageEntry(change.seq, make_stat_only_image(signature))] if is_attributable else []


def _unshare_linked_inode(store: Store, image: Image) -> None:
    """An inode that was linked as a blob, but never unlinked, can still be written through the workspace."""
    with suppress_os_errors(f"copying blob {image.blob_id}", *NOT_FOUND_ERRNOS, *NO_SPACE_ERRNOS):
        if store.blobs.get_path(image.blob_id).stat().st_ino == image.signature.inode:
            store.blobs.unshare_inode(image.blob_id, store.next_seq())


def _get_change_time(tree: BackingTree, path: bytes, stat_result: os.stat_result | None) -> int:
    """Return the ctime of `path`, or if it is absent, of its nearest existing ancestor."""
    ancestor_stats = filter(None, map(tree.stat_path, [*iter_ancestors(path), b""]))
    return (stat_result or next(ancestor_stats)).st_ctime_ns
