"""Rank the stored content by its value, which is the order in which retention drops it."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator

from turnback.store.records import (
    BLOCK_BYTES,
    ChangeRecord,
    EvictionKind,
    ExchangeRecord,
    Image,
    SignatureUpdate,
    StepRecord,
)
from turnback.store.storage.tables import Transaction

# Returns the outermost ignored path at or above a path, by the rules at the start of a step. Step ids only ascend.
type IgnoreLookup = Callable[[int, bytes], bytes | None]

# (kind, is_unattributed), least valuable first. The sessions' other content goes only with their turns.
_DROP_ORDER = (
    (EvictionKind.IGNORED_CONTENT, True),
    (EvictionKind.IGNORED_CONTENT, False),
    (EvictionKind.LARGE_CONTENT, True),
    (EvictionKind.LARGE_CONTENT, False),
    (EvictionKind.OTHER_CONTENT, True),
)
_NEGLIGIBLE_FRACTION = 0.01


@dataclasses.dataclass
class ContentGroup:
    """Records of one step whose content is dropped together: an ignored tree, a large file, or all the rest."""

    step: StepRecord
    kind: EvictionKind
    path: bytes  # the ignored root, or the first record's path
    seqs: list[int] = dataclasses.field(default_factory=list)
    estimated_bytes: int = 0  # before compression and deduplication
    has_pre_image: bool = False  # the step destroyed some of this content, and did not only create it
    is_partial: bool = False  # restoring it needs the later pre-images of the same file


def is_unattributed(step: StepRecord) -> bool:
    """Return whether `step` is neither a session's nor a restore."""
    return not step.owners and step.restore is None


def get_step_records(transaction: Transaction, step: StepRecord) -> list[ChangeRecord | ExchangeRecord]:
    """Return the records of `step`, oldest first."""
    records = transaction.records.iter_range(step.id, step.end_seq)
    return [record for record in records if not isinstance(record, SignatureUpdate) and record.step_id == step.id]


def get_changes_with_content(transaction: Transaction, step: StepRecord) -> list[ChangeRecord]:
    """Return the finished changes of `step` that refer to blocks or a blob."""
    return [
        record
        for record in get_step_records(transaction, step)
        if isinstance(record, ChangeRecord)
        and record.has_post_image
        and any(map(estimate_content_bytes, record.images))
    ]


def estimate_content_bytes(image: Image) -> int:
    """Return an upper bound for the space that the content of `image` occupies."""
    if image.blob_id:
        return image.signature.size
    return min(image.signature.size, len(image.blocks) * BLOCK_BYTES) if image.has_blocks else 0


def list_content_groups(transaction: Transaction, find_ignored_root: IgnoreLookup) -> list[ContentGroup]:
    """Partition the records that have content, oldest step first."""
    groups: list[ContentGroup] = []
    groups_by_inode: dict[int, list[ContentGroup]] = {}  # large files only
    for step in transaction.steps.iter_range():
        step_groups: dict[bytes | int | None, ContentGroup] = {}  # by ignored root, by inode, and the rest
        for change in get_step_records(transaction, step):
            if not isinstance(change, ChangeRecord) or not change.has_post_image or not change.images:
                continue
            signature = change.images[0].signature
            content_bytes = sum(map(estimate_content_bytes, change.images))
            if not content_bytes and change.partial_pre_image is None:
                continue
            ignored_root = find_ignored_root(step.id, change.path)
            is_large = signature.is_large or signature.inode in step_groups
            key = ignored_root or (signature.inode if is_large else None)
            if key not in step_groups:
                kind = EvictionKind.LARGE_CONTENT if is_large else EvictionKind.OTHER_CONTENT
                group = step_groups[key] = ContentGroup(step, kind, ignored_root or change.path)
                if ignored_root:
                    group.kind = EvictionKind.IGNORED_CONTENT
                elif is_large:
                    group.is_partial = change.partial_pre_image is not None
                    groups_by_inode.setdefault(signature.inode, []).append(group)
            _add_change(step_groups[key], change, content_bytes)
        groups += step_groups.values()
    for inode_groups in groups_by_inode.values():
        _merge_dependencies(inode_groups)
    return [group for group in groups if group.seqs]


def iter_drop_order(groups: list[ContentGroup], excess_bytes: int) -> Iterator[list[ContentGroup]]:
    """Yield the ranks of `groups`, least valuable first, each with its oldest group first.

    The smallest groups of a rank are omitted as long as they total a negligible part of `excess_bytes`: an ignored
    `.env` is not dropped together with a build directory.
    """
    for rank in _DROP_ORDER:
        ranked_groups = [group for group in groups if (group.kind, is_unattributed(group.step)) == rank]
        ranked_groups.sort(key=lambda group: group.estimated_bytes)
        totals = itertools.accumulate(group.estimated_bytes for group in ranked_groups)
        negligible_count = sum(total < _NEGLIGIBLE_FRACTION * excess_bytes for total in totals)
        yield sorted(ranked_groups[negligible_count:], key=lambda group: group.seqs[0])


def _add_change(group: ContentGroup, change: ChangeRecord, content_bytes: int) -> None:
    group.seqs.append(change.seq)
    group.estimated_bytes += content_bytes
    if change.pre_image is not None:
        group.has_pre_image |= bool(estimate_content_bytes(change.pre_image))
        group.is_partial &= not change.pre_image.blob_id


def _merge_dependencies(inode_groups: list[ContentGroup]) -> None:
    """Move each unattributed group of one file into the newest earlier group of a session that needs its content."""
    dependent_group = None
    for group in sorted(inode_groups, key=lambda group: group.seqs[0]):
        if not is_unattributed(group.step):
            dependent_group = group if group.is_partial else None
        elif dependent_group is not None:
            dependent_group.seqs += group.seqs
            dependent_group.estimated_bytes += group.estimated_bytes
            group.seqs = []
            if not group.is_partial:
                dependent_group = None
