"""Choose the history to evict, least valuable first. `removal` has the edits that remove it.

Content is dropped from records first, in the order of `content_groups`. Only then are records deleted, oldest first.
Their unit of eviction is an ended turn with its steps, or an ended step that belongs to no turn.
"""

import collections
import itertools
import logging
import math
import time
from collections.abc import Callable, Mapping

from turnback.store.linux.files import NO_SPACE_ERRNOS, suppress_os_errors
from turnback.store.maintenance.content_groups import (
    ContentGroup,
    IgnoreLookup,
    get_changes_with_content,
    get_step_records,
    is_unattributed,
    iter_drop_order,
    list_content_groups,
)
from turnback.store.maintenance.eviction_report import record_eviction
from turnback.store.maintenance.removal import delete_orphan_records, drop_content_group, mark_evicted
from turnback.store.records import (
    BlockedEviction,
    EvictionKind,
    StepRecord,
    TurnRecord,
)
from turnback.store.storage.blobs import BlobAllocation
from turnback.store.storage.checkpoint import delete_record
from turnback.store.storage.disk_space import get_eviction_margin
from turnback.store.storage.tables import Transaction
from turnback.store.store import Store

type IgnoreLookupFactory = Callable[[Transaction], IgnoreLookup]
type _Unit = TurnRecord | StepRecord

logger = logging.getLogger(__name__)


def create_empty_ignore_lookup(_transaction: Transaction) -> IgnoreLookup:
    """The IgnoreLookupFactory for a caller that cannot read the workspace."""
    return lambda _step_id, _path: None


class _InsufficientEviction(Exception):
    """Aborts the transaction of an eviction that cannot free enough. It would have left `remaining_bytes`."""

    def __init__(self, remaining_bytes: int) -> None:
        super().__init__(remaining_bytes)
        self.remaining_bytes = remaining_bytes


class Evictor:
    """Evicts history from `store`, but nothing that a session recorded from `protected_turn` or a checkpoint on.

    If `restoring`, the unattributed changes after that point keep their content too.
    """

    def __init__(
        self,
        store: Store,
        protected_turn: int,
        *,
        restoring: bool = False,
        create_ignore_lookup: IgnoreLookupFactory = create_empty_ignore_lookup,
    ) -> None:
        self._store = store
        self._protected_turn = protected_turn
        self._restoring = restoring
        self._create_ignore_lookup = create_ignore_lookup
        self._allocations: Mapping[int, BlobAllocation] = store.blobs.get_allocations()
        with store.database.read() as transaction:
            end_seq = transaction.metadata.last_seq + 1
            turn = transaction.turns.find(protected_turn)
            self._checkpoint_seq: float = next((row.seq for row in transaction.checkpoints.iter_range()), math.inf)
        self._protected_seq = int(min(self._checkpoint_seq, end_seq if turn is None else turn.begin_seq))

    def get_used_bytes(self) -> int:
        """Return the size of the retained history: the database's rows and the blobs."""
        with self._store.database.read() as transaction:
            return self._get_history_bytes(transaction)

    def limit_turns(self, max_turns: int, *, keep_since: float = math.inf) -> int:
        """Evict each session's turns but the newest `max_turns` and those after `keep_since`. Return their number."""
        turns_by_session: dict[str, list[TurnRecord]] = collections.defaultdict(list)
        with self._store.database.read() as transaction:
            for turn in transaction.turns.iter_range():
                turns_by_session[turn.session].append(turn)
            excess_turns = [
                turn
                for turns in turns_by_session.values()
                for turn in turns[:-max_turns]
                if turn.time < keep_since and self._is_evictable(transaction, turn)
            ]

        def evict_turns(transaction: Transaction) -> None:
            for turn in excess_turns:
                self._evict_unit(transaction, turn)
            oldest_turn = next(transaction.turns.iter_range())
            for step in list(transaction.steps.iter_range(0, oldest_turn.begin_seq)):
                if _is_standalone_step(transaction, step) and step.id < self._checkpoint_seq and step.time < keep_since:
                    self._evict_unit(transaction, step)
            delete_orphan_records(transaction)

        if excess_turns:
            self._store.edit(evict_turns)
            logger.debug("evicted %d turns over the limit of %d", len(excess_turns), max_turns)
        return len(excess_turns)

    def limit_bytes(self, max_bytes: int, *, keep_since: float = math.inf, force: bool = False) -> None:
        """Bring the store under `max_bytes`, but keep the unignored content that sessions destroyed after `keep_since`.

        If the protected history alone is too large, evicting the rest would gain nothing. The rest then has
        `max_bytes` to itself, and unless `force`, it is examined again only after something has changed.
        """
        disk_space = self._store.disk_space
        threshold_bytes = disk_space.get_eviction_threshold(max_bytes)
        target_bytes = disk_space.get_eviction_target(max_bytes)
        used_bytes = self.get_used_bytes()
        inputs = BlockedEviction(
            max_bytes=max_bytes,
            keeps_recent_content=keep_since < math.inf,
            protected_turn=self._protected_turn,
            protected_seq=self._protected_seq,
            used_tenths=10 * used_bytes // max_bytes,
            hour=int(time.time() // 3600),
        )
        with self._store.database.read() as transaction:
            if used_bytes <= threshold_bytes or (transaction.metadata.blocked_eviction == inputs and not force):
                return
        groups, units = self._list_candidates(keep_since)

        def evict_to(threshold: int, target: int, blocked_eviction: BlockedEviction | None) -> None:
            def evict_history(transaction: Transaction) -> None:
                def get_excess_bytes() -> int:
                    return self._get_history_bytes(transaction) - target

                self._evict_candidates(transaction, groups, units, get_excess_bytes, threshold - target)
                if get_excess_bytes() > threshold - target:
                    raise _InsufficientEviction(self._get_history_bytes(transaction))
                transaction.metadata.blocked_eviction = blocked_eviction

            self._store.edit(evict_history)

        try:
            evict_to(threshold_bytes, target_bytes, None)
        except _InsufficientEviction as error:
            logger.info("%d bytes of history are protected, which exceeds the cap", error.remaining_bytes)
            evict_to(error.remaining_bytes + max_bytes, error.remaining_bytes + max(target_bytes, 0), inputs)

    def free_bytes(self, required_bytes: int) -> bool:
        """Return at least `required_bytes` to the file system, or else evict nothing. Return which it was.

        If `required_bytes` is not positive, free pages in the database count too: a checkpoint can use them.
        """
        store = self._store
        allocations = self._allocations
        file_bytes = store.database.get_file_bytes()
        available_bytes = store.disk_space.get_available_bytes()
        with store.database.read() as transaction:
            initial_row_bytes = transaction.get_used_bytes()
            initial_blob_bytes = _get_blob_bytes(transaction, allocations)

        def get_freed_bytes(transaction: Transaction) -> int:
            row_bytes = transaction.get_used_bytes()
            freed_blob_bytes = initial_blob_bytes - _get_blob_bytes(transaction, allocations)
            if required_bytes <= 0:
                return freed_blob_bytes + initial_row_bytes - row_bytes
            can_compact = row_bytes < available_bytes + freed_blob_bytes
            return freed_blob_bytes + (file_bytes - row_bytes if can_compact else 0)

        target_bytes = max(required_bytes, get_eviction_margin(initial_row_bytes + initial_blob_bytes))
        groups, units = self._list_candidates(keep_since=math.inf)

        def evict_history(transaction: Transaction) -> None:
            has_evicted = self._evict_candidates(
                transaction, groups, units, lambda: target_bytes + 1 - get_freed_bytes(transaction), 0
            )
            if not has_evicted or get_freed_bytes(transaction) < required_bytes:
                raise _InsufficientEviction(self._get_history_bytes(transaction))

        try:
            store.edit(evict_history)
        except _InsufficientEviction:
            return False
        store.edit(lambda transaction: None)  # LMDB reuses a page only from the second commit after freeing it
        self.compact_database(eagerly=True)
        return True

    def drop_unattributed_deletions(self) -> bool:
        """Drop the content of files deleted by no session, so the user regains space. Return if any was."""
        groups = []
        with self._store.database.read() as transaction:
            for step in filter(is_unattributed, transaction.steps.iter_range()):
                changes = [
                    change for change in get_changes_with_content(transaction, step) if change.post_image is None
                ]
                if changes:
                    seqs = [change.seq for change in changes]
                    groups.append(ContentGroup(step, EvictionKind.OTHER_CONTENT, changes[0].path, seqs))

        def drop_groups(transaction: Transaction) -> None:
            for group in groups:
                drop_content_group(transaction, group)

        if groups:
            self._store.edit(drop_groups)
        return bool(groups)

    def compact_database(self, *, eagerly: bool) -> None:
        """Compact the database if that is worthwhile. If the copy fails, LMDB will reuse the free pages instead."""
        database = self._store.database
        if self._store.disk_space.should_compact(database.get_used_bytes(), database.get_file_bytes(), eagerly=eagerly):
            with suppress_os_errors("compacting the database", *NO_SPACE_ERRNOS):
                self._store.compact_database()

    def _get_history_bytes(self, transaction: Transaction) -> int:
        return transaction.get_used_bytes() + _get_blob_bytes(transaction, self._allocations)

    def _list_candidates(self, keep_since: float) -> tuple[list[ContentGroup], list[_Unit]]:
        """Return the content that may be dropped, and the units that may be evicted, oldest first."""
        with self._store.database.read() as transaction:
            groups = list_content_groups(transaction, self._create_ignore_lookup(transaction))
            # The newest restore holds what it overwrote, which `redo` must be able to restore.
            restore_ids = (step.id for step in transaction.steps.iter_reversed() if step.restore is not None)
            newest_restore_id = next(restore_ids, 0)
            recent_step_ids = {group.step.id for group in groups if _is_recently_destroyed(group, keep_since)}
            units: list[_Unit] = [
                turn
                for turn in transaction.turns.iter_range()
                if turn.number < self._protected_turn and self._is_evictable(transaction, turn)
            ]
            units += (
                step
                for step in transaction.steps.iter_range()
                if _is_standalone_step(transaction, step)
                and step.id != newest_restore_id
                and step.id < self._protected_seq
            )
            units.sort(key=lambda unit: unit.begin_seq if isinstance(unit, TurnRecord) else unit.id)

            # A restore cannot pass an evicted unit, so all that follows a retained one stays too.
            def has_no_recently_destroyed_content(unit: _Unit) -> bool:
                return recent_step_ids.isdisjoint(step.id for step in _get_unit_steps(transaction, unit))

            units = list(itertools.takewhile(has_no_recently_destroyed_content, units))

        def is_droppable(group: ContentGroup) -> bool:
            step = group.step
            if is_unattributed(step):
                return step.id < self._protected_seq or not self._restoring
            is_old = bool(step.end_seq) and step.id < self._protected_seq and step.id != newest_restore_id
            return is_old and not _is_recently_destroyed(group, keep_since)

        return list(filter(is_droppable, groups)), units

    def _evict_candidates(
        self,
        transaction: Transaction,
        groups: list[ContentGroup],
        units: list[_Unit],
        get_excess_bytes: Callable[[], int],
        tolerance_bytes: int,
    ) -> bool:
        """Evict until there is no excess, and return whether anything was.

        An excess of up to `tolerance_bytes` does not justify going on to more valuable history.
        """
        has_evicted = False
        ranks: list[list[ContentGroup] | list[_Unit]] = [*iter_drop_order(groups, get_excess_bytes()), units]
        for rank in ranks:
            if get_excess_bytes() <= tolerance_bytes:
                break
            for candidate in rank:
                if isinstance(candidate, ContentGroup):
                    drop_content_group(transaction, candidate)
                else:
                    self._evict_unit(transaction, candidate)
                has_evicted = True
                if get_excess_bytes() <= 0:
                    break
        delete_orphan_records(transaction)
        return has_evicted

    def _is_evictable(self, transaction: Transaction, turn: TurnRecord) -> bool:
        if not turn.end_seq or self._protected_turn in (turn.number, turn.parent_turn):
            return False
        # A background process can add steps to a turn that ended before the checkpoint.
        steps = transaction.get_turn_steps(turn.number) if self._checkpoint_seq < math.inf else []
        return all(seq < self._checkpoint_seq for seq in (turn.end_seq, *(step.id for step in steps)))

    def _evict_unit(self, transaction: Transaction, unit: _Unit) -> None:
        for step in _get_unit_steps(transaction, unit):
            # A step can belong to several turns.
            if step.end_seq and all(turn.number != self._protected_turn for turn in transaction.iter_step_turns(step)):
                for record in get_step_records(transaction, step):
                    delete_record(transaction, record.seq)
                transaction.steps.delete_row(step.id)
                mark_evicted(transaction, step)
        turn_numbers = [unit.number] if isinstance(unit, TurnRecord) else []
        for turn_number in turn_numbers:
            transaction.delete_turn(turn_number)
        record_eviction(
            transaction, EvictionKind.RECORDS, 1, is_unattributed=not turn_numbers, turn_numbers=turn_numbers
        )


def reclaim_checkpoint_space(store: Store) -> bool:
    """The `on_full` callback of a Store: evict so that the database can take the log. Return whether anything was."""
    if store.delete_packed_trees():
        return True
    with store.database.read() as transaction:
        changing_turns = (
            turn.number
            for turn in transaction.turns.iter_reversed()
            if not turn.parent_turn and transaction.get_turn_steps(turn.number)
        )
        protected_turn = next(changing_turns, 0)
    evictor = Evictor(store, protected_turn)
    return evictor.drop_unattributed_deletions() or evictor.free_bytes(0)


def _get_blob_bytes(transaction: Transaction, allocations: Mapping[int, BlobAllocation]) -> int:
    """Return the space of the blobs that still have a row, counting each inode once."""
    bytes_by_inode = dict(allocations[blob_id] for blob_id in transaction.blobs.iter_keys() if blob_id in allocations)
    return sum(bytes_by_inode.values())


def _is_standalone_step(transaction: Transaction, step: StepRecord) -> bool:
    """Return whether `step` has ended and belongs to no retained turn."""
    return bool(step.end_seq) and not any(transaction.iter_step_turns(step))


def _get_unit_steps(transaction: Transaction, unit: _Unit) -> list[StepRecord]:
    return transaction.get_turn_steps(unit.number) if isinstance(unit, TurnRecord) else [unit]


def _is_recently_destroyed(group: ContentGroup, keep_since: float) -> bool:
    """Return whether a session or a restore destroyed `group` after `keep_since`, and git does not ignore it."""
    is_valuable = group.has_pre_image and group.kind is not EvictionKind.IGNORED_CONTENT
    return is_valuable and group.step.time >= keep_since and not is_unattributed(group.step)
