"""List, add, move and remove workspaces. These act on the stores directly, with no daemon."""

import os

from turnback import locations
from turnback.protocol.errors import NotAWorkspaceError
from turnback.service import workspaces as stores
from turnback.service.errors import translate_os_errors
from turnback.store.errors import TurnbackError
from turnback.workspaces import bindings, discovery
from turnback.workspaces.bindings import Binding, Identity
lazy from turnback.client.history_guard import require_outside_caller
lazy from turnback.client.mount_safety import require_stores_outside
lazy from turnback.protocol.replies import WorkspaceEntry


class WorkspaceState(WorkspaceEntry):
    """`missing` is true if the directory was deleted, replaced, or moved to a path that is not known yet."""

    missing: bool


def list_workspaces() -> list[WorkspaceState]:
    """Return every workspace of this TURNBACK_HOME, sorted by path."""
    states: list[WorkspaceState] = []
    for entry in stores.list_workspace_entries():
        path = (
            entry["workspace"] if entry["mounted"] else bindings.find_directory(bindings.read_binding(entry["store"]))
        )
        states.append({**entry, "workspace": path or entry["workspace"], "missing": path is None})
    return sorted(states, key=lambda state: state["workspace"])


def add_workspace(directory: str) -> discovery.Location:
    """Make exactly `directory` a workspace, even inside a repository or above several. Retain any history it has."""
    root = os.path.realpath(directory)
    with translate_os_errors("workspace add"):
        _read_required_identity(root)
        require_stores_outside(root)
        store = _find_own_store(root)
        if store is None:
            store = bindings.get_unused_store_path(root)
            stores.create_store(store, root)
        bindings.mark_explicit(store)
    return discovery.Location(root, store)


def move_workspace(old_path: str, new_directory: str) -> discovery.Location:
    """Attach the history of `old_path`, which may also name a store, to `new_directory`. No file is moved."""
    root = os.path.realpath(new_directory)
    with translate_os_errors("workspace move"):
        identity = _read_required_identity(root)
        require_stores_outside(root)
        store = _find_named_store(old_path, prefer_detached=True)
        require_outside_caller(store)
        if _find_own_store(root) not in (None, store):
            message = f"{root} has a history of its own; delete that first with `turnback workspace remove`"
            raise TurnbackError(message, code="workspace_exists")
        stores.rebind_store(store, root, identity)
    return discovery.Location(root, store)


def remove_workspace(path: str) -> discovery.Location:
    """Delete the history of exactly `path`, which may also name a store. The workspace's files are untouched."""
    with translate_os_errors("workspace remove"):
        store = _find_named_store(path, prefer_detached=False)
        require_outside_caller(store)
        binding = bindings.read_binding(store)
        root = bindings.locate_directory(binding, os.path.realpath(path)) or binding.path
        stores.delete_store(store)
    return discovery.Location(root, store)


def _read_required_identity(directory: str) -> Identity:
    if (identity := bindings.read_identity(directory)) is None:
        raise TurnbackError(f"{directory} is not an accessible directory; name one that is", code="not_a_directory")
    return identity


def _find_own_store(root: str) -> str | None:
    """Return the store of the directory that is at `root` now."""
    mount = discovery.find_mounted_workspace(root)
    if mount is not None and mount.root == root:
        return mount.store
    binding = bindings.find_binding(bindings.list_bindings(), root, include_deleted=False)
    return binding.store if binding else None


def _find_named_store(path: str, *, prefer_detached: bool) -> str:
    """Return the store `path`, that of the directory there, or the detached store of an earlier directory there."""
    path = os.path.realpath(path)
    all_bindings = bindings.list_bindings()
    if binding := next((binding for binding in all_bindings if os.path.realpath(binding.store) == path), None):
        return binding.store
    own_store = _find_own_store(path)
    previous_bindings = [binding for binding in all_bindings if binding.path == path and binding.store != own_store]
    detached_bindings = [binding for binding in previous_bindings if bindings.find_directory(binding) is None]
    if own_store and not (prefer_detached and detached_bindings):
        return own_store
    # A directory that was only renamed may be moved by its old name, but its history is never deleted by that name.
    return _require_one_store(path, detached_bindings or (previous_bindings if prefer_detached else []))


def _require_one_store(path: str, candidates: list[Binding]) -> str:
    if not candidates:
        raise NotAWorkspaceError(f"{path} is not a workspace; name one that `turnback workspace list` shows")
    if len(candidates) > 1:
        names = ", ".join(sorted(os.path.basename(binding.store) for binding in candidates))
        message = f"{path} has had several histories; name one of {names} in {locations.get_stores_directory()}"
        raise TurnbackError(message, code="ambiguous_workspace")
    return candidates[0].store
