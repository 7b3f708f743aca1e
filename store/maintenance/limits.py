"""What to evict when a store exceeds its limits or its disk is full. The thresholds are in `storage.disk_space`.

`get_protected_turn` returns the turn that must stay. It is called after a checkpoint, and only if eviction is due.
`workspace_fd` is a descriptor for the backing directory.
"""

import math
import time
from collections.abc import Callable, Iterable
from typing import NamedTuple

from turnback.store.linux.files import NO_SPACE_ERRNOS, get_disk_usage, suppress_os_errors
from turnback.store.maintenance.retention import Evictor, IgnoreLookupFactory, create_empty_ignore_lookup
from turnback.store.records import RestoreInfo, StatSignature
from turnback.store.storage.disk_space import MIN_PROGRESS_BYTES
from turnback.store.store import Store

_GRACE_PERIOD_SECONDS = 7 * 24 * 3600


class Limit(NamedTuple):
    """A limit that `is_default` has not been chosen by the user, so it yields to the last seven days of history."""

    value: int
    is_default: bool = False

    def get_keep_since(self, *, is_disk_low: bool) -> float:
        """Return the time from which this limit does not evict what sessions destroyed."""
        return time.time() - _GRACE_PERIOD_SECONDS if self.is_default and not is_disk_low else math.inf


def enforce_limits(
    store: Store,
    get_protected_turn: Callable[[], int],
    *,
    max_turns: Limit,
    max_bytes: Limit,
    create_ignore_lookup: IgnoreLookupFactory = create_empty_ignore_lookup,
    eagerly: bool = False,
) -> None:
    """Evict history beyond `max_turns` per session or `max_bytes` in all. With `eagerly`, compact even small waste."""
    store.checkpoint()
    with store.database.read() as transaction:
        may_exceed_turns = len(transaction.turns) > max_turns.value
        newest_step = next(transaction.steps.iter_reversed(), None)
    # A packed tree only speeds up the reversal of its restore, so it goes before any history does.
    store.delete_packed_trees(0 if eagerly or newest_step is None or store.disk_space.is_low() else newest_step.id)
    exceeds_bytes = get_disk_usage(store.directory) > max_bytes.value
    if exceeds_bytes and store.delete_packed_trees():
        exceeds_bytes = get_disk_usage(store.directory) > max_bytes.value
    is_low = store.disk_space.is_low()
    if not (eagerly or may_exceed_turns or exceeds_bytes or is_low):
        return
    evictor = Evictor(store, get_protected_turn(), create_ignore_lookup=create_ignore_lookup)
    evictor.limit_turns(max_turns.value, keep_since=max_turns.get_keep_since(is_disk_low=is_low))
    if is_low:
        evictor.drop_unattributed_deletions()
    if exceeds_bytes:
        evictor.limit_bytes(max_bytes.value, keep_since=max_bytes.get_keep_since(is_disk_low=is_low), force=eagerly)
    evictor.compact_database(eagerly=eagerly or exceeds_bytes or is_low)


def reclaim_space(
    store: Store,
    get_protected_turn: Callable[[], int],
    *,
    pre_image_bytes: int | None,
    workspace_fd: int,
    create_ignore_lookup: IgnoreLookupFactory = create_empty_ignore_lookup,
) -> bool:
    """Free space after ENOSPC, and return whether a retry may succeed.

    `pre_image_bytes` is the `required_bytes` of a StoreFullError, for which old turns may be evicted. It is None if
    the user's own write failed, for which only the content of unattributed deletions is dropped.
    """
    disk_space = store.disk_space
    if pre_image_bytes is None and not (disk_space.is_same_device(workspace_fd) or disk_space.is_low()):
        return False
    initial_bytes = disk_space.get_history_bytes()
    with suppress_os_errors("checkpointing to reclaim space", *NO_SPACE_ERRNOS):
        store.checkpoint()
    if store.delete_packed_trees():
        return True
    evictor = Evictor(store, get_protected_turn(), create_ignore_lookup=create_ignore_lookup)
    dropped_content = evictor.drop_unattributed_deletions()
    evictor.compact_database(eagerly=True)
    made_progress = dropped_content or initial_bytes - disk_space.get_history_bytes() > MIN_PROGRESS_BYTES
    if pre_image_bytes is None:
        return made_progress
    initial_reserve_bytes = disk_space.get_reserve_bytes()
    disk_space.refill_reserve()  # which may shrink it enough for a log frame
    reserve_shrank = initial_reserve_bytes - disk_space.get_reserve_bytes() > MIN_PROGRESS_BYTES
    if made_progress or (reserve_shrank and not pre_image_bytes):
        return True
    return evictor.free_bytes(pre_image_bytes - disk_space.get_free_bytes())


def reclaim_restore_space(
    store: Store,
    restore: RestoreInfo,
    replaced: Iterable[StatSignature],
    *,
    target_turn: int,
    workspace_fd: int,
    create_ignore_lookup: IgnoreLookupFactory = create_empty_ignore_lookup,
) -> None:
    """Free space for the pre-images of the `replaced` files, which `restore` is about to overwrite or delete.

    Only history older than all that `restore` undoes, and than `target_turn` unless that is 0, may be evicted.
    """
    can_link_large_files = store.disk_space.is_same_device(workspace_fd)
    required_bytes = sum(
        signature.size
        for signature in replaced
        if signature.is_regular and not (can_link_large_files and signature.is_large)
    )
    oldest_undone_seq = min([*restore.undone_step_ids, *restore.undone_record_seqs], default=0)
    with store.database.read() as transaction:
        earlier_turns = (turn for turn in transaction.turns.iter_reversed() if turn.begin_seq < oldest_undone_seq)
        oldest_undone_turn = next((turn.parent_turn or turn.number for turn in earlier_turns), 0)
    if required_bytes > store.disk_space.get_free_bytes():
        store.delete_packed_trees()
    missing_bytes = required_bytes - store.disk_space.get_free_bytes()
    if oldest_undone_turn and missing_bytes > 0:
        protected_turn = min(oldest_undone_turn, target_turn or oldest_undone_turn)
        Evictor(store, protected_turn, restoring=True, create_ignore_lookup=create_ignore_lookup).free_bytes(
            missing_bytes
        )
