"""Choose the history that a query or a restore uses, where several unmounted workspaces contain its directory."""

import os
from collections.abc import Callable
lazy import logging

from turnback import locations
from turnback.client.operations import BaseClient
from turnback.store.errors import TurnbackError
from turnback.workspaces import discovery
lazy from turnback.protocol.replies import PathLogEntry
lazy from turnback.workspaces import bindings

type ClientFactory = Callable[[str, str], BaseClient]

_FIRST_PAGE_SIZE = 50


def select_history(directory: str, create_client: ClientFactory) -> discovery.Location | None:
    """Return the mounted workspace of `directory`, or else the one that has most recently recorded an agent in it.

    The nearest one is wrong if a later session was recorded by a mount above it. A workspace that only lies above the
    directory's repository, or is the home directory, is not selected unless it has recorded a change there.
    """
    if mount := discovery.find_recording_workspace(directory):
        return mount
    directory = os.path.realpath(directory)
    candidates = discovery.list_histories(directory)
    if not candidates:
        return None
    nearest = candidates[0]
    if deleted_workspace := find_deleted_predecessor(nearest, create_client):
        return deleted_workspace
    repository_root = discovery.find_default_root(directory)
    if repository_root and not locations.is_inside(nearest.root, repository_root):
        scope, is_own = repository_root, bindings.is_explicit(nearest.store)
    elif directory != nearest.root == os.path.realpath(os.path.expanduser("~")):  # dsh records edits there unasked
        scope, is_own = directory, bindings.is_explicit(nearest.store)
    else:
        scope, is_own = nearest.root, True
    if is_own and len(candidates) == 1:
        return nearest
    change_times = {candidate: _get_change_time(candidate, scope, create_client) for candidate in candidates}
    newest = max(candidates, key=change_times.__getitem__)
    return newest if is_own or change_times[newest] else None


def find_deleted_predecessor(workspace: discovery.Location, create_client: ClientFactory) -> discovery.Location | None:
    """If `workspace` is empty and has recorded no change, return the workspace that was deleted from its path."""
    if not bindings.is_missing_or_empty(workspace.root):
        return None
    other_bindings = [binding for binding in bindings.list_bindings() if binding.store != workspace.store]
    binding = bindings.find_binding(other_bindings, workspace.root, include_deleted=True)
    if binding is None or bindings.find_directory(bindings.read_binding(workspace.store)) is None:
        return None
    if create_client(*workspace).get_path_log(["."], limit=1)["changes"]:
        return None
    return discovery.Location(workspace.root, binding.store)


def find_foreign_repository(workspace: discovery.Location, directory: str) -> str | None:
    """Return the repository of `directory` if `workspace` only lies above it, as a mount of `~/code` does."""
    if directory == workspace.root or (root := discovery.find_default_root(directory)) is None:
        return None
    is_part_of_project = discovery.find_default_root(workspace.root) is not None or bindings.is_explicit(
        workspace.store
    )
    return None if is_part_of_project or locations.is_inside(workspace.root, root) else root


def find_newest_change(
    client: BaseClient, path: str, predicate: Callable[[PathLogEntry], object]
) -> PathLogEntry | None:
    """Return the newest change at or below the workspace-relative `path` that satisfies `predicate`."""
    for limit in (_FIRST_PAGE_SIZE, None):
        reply = client.get_path_log([path], limit=limit)
        if (change := next(filter(predicate, reversed(reply["changes"])), None)) or not reply["more"]:
            break
    return change


def _get_change_time(workspace: discovery.Location, scope: str, create_client: ClientFactory) -> float:
    """Return the time of the newest change at or below `scope` that a session or a restore has made, or 0."""
    path = os.path.relpath(scope, workspace.root)
    try:
        change = find_newest_change(create_client(*workspace), path, lambda entry: entry["session"] or entry["restore"])
    except TurnbackError as error:  # one unreadable store must not make the others unusable
        logging.getLogger(__name__).warning("turnback: cannot read the history of %r: %s", workspace.root, error)
        return 0
    return change["time"] if change else 0
