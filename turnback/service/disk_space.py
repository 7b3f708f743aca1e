"""Apply the store's eviction policy to a workspace. It protects the newest turn that changed a path."""

import functools
import logging

from turnback.config import Config
from turnback.service.errors import WorkspaceMissingError
from turnback.service.evictions import describe_retention_obstacle
from turnback.service.turn_changes import find_newest_changing_turn
from turnback.service.workspace import OpenWorkspace
from turnback.store.errors import TurnbackError
from turnback.store.maintenance import limits
from turnback.store.maintenance.content_groups import IgnoreLookup
from turnback.store.maintenance.retention import create_empty_ignore_lookup
from turnback.store.storage.tables import Transaction
lazy from turnback.restore.git.past_ignore_rules import PastIgnoreRules
lazy from turnback.restore.plan import ActionKind
lazy from turnback.restore.planning.commands import PreparedRestore

logger = logging.getLogger(__name__)


def enforce_limits(workspace: OpenWorkspace, config: Config, *, eagerly: bool = False) -> None:
    """Evict history beyond the limits in `config`. With `eagerly`, compact the database even for a small gain."""
    limits.enforce_limits(
        workspace.store,
        functools.partial(_find_protected_turn, workspace),
        max_turns=limits.Limit(config.max_turns, is_default="max_turns" not in config.explicit_names),
        max_bytes=limits.Limit(config.max_bytes, is_default="max_mebibytes" not in config.explicit_names),
        create_ignore_lookup=functools.partial(_create_ignore_lookup, workspace),
        eagerly=eagerly,
    )


def reclaim_space(workspace: OpenWorkspace, pre_image_bytes: int | None) -> bool:
    """Free space after ENOSPC, and return whether a retry may succeed.

    `pre_image_bytes` is the size of the pre-image that did not fit, or None if the user's own write failed.
    """
    has_reclaimed = limits.reclaim_space(
        workspace.store,
        functools.partial(_find_protected_turn, workspace),
        pre_image_bytes=pre_image_bytes,
        workspace_fd=workspace.recorder.tree.root_fd,
        create_ignore_lookup=functools.partial(_create_ignore_lookup, workspace),
    )
    if not has_reclaimed and pre_image_bytes is not None:
        with workspace.store.database.read() as transaction:
            if obstacle := describe_retention_obstacle(workspace.store, transaction, store_bytes=0):
                logger.warning("a change fails with ENOSPC: %s", obstacle)
    return has_reclaimed


def reclaim_restore_space(workspace: OpenWorkspace, prepared: PreparedRestore, target_turn: int) -> None:
    """Free space for the pre-images of the files that `prepared` replaces. `target_turn` is 0 if it names no turn."""
    replaced_signatures = [
        action.expected_version.signature
        for action in prepared.plan.actions
        if action.expected_version is not None and action.kind is not ActionKind.RENAME
    ]
    subtrees = filter(None, (action.subtree for action in prepared.plan.actions))
    replaced_signatures += (signature for subtree in subtrees for signature in subtree.iter_signatures())
    limits.reclaim_restore_space(
        workspace.store,
        prepared.restore_info,
        replaced_signatures,
        target_turn=target_turn,
        workspace_fd=workspace.recorder.tree.root_fd,
        create_ignore_lookup=functools.partial(_create_ignore_lookup, workspace),
    )


def _create_ignore_lookup(workspace: OpenWorkspace, transaction: Transaction) -> IgnoreLookup:
    try:
        return PastIgnoreRules(workspace.create_snapshot(transaction).reader).find_ignored_root
    except WorkspaceMissingError:
        return create_empty_ignore_lookup(transaction)


def _find_protected_turn(workspace: OpenWorkspace) -> int:
    """Return the turn that `undo` would reverse, or else the newest turn."""
    turn = None
    with workspace.store.database.read() as transaction:
        try:
            turn = find_newest_changing_turn(workspace.create_snapshot(transaction))
        except TurnbackError as error:  # the workspace is missing, or a record is corrupt
            logger.info("protecting turn %d from eviction, because: %s", workspace.last_turn, error)
    return turn.number if turn else workspace.last_turn
