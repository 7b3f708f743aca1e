"""Operations on the stores themselves: list, create, rebind and delete them."""

import contextlib
import fcntl
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from turnback import locations
from turnback.protocol.replies import WorkspaceEntry, WorkspacesReply
from turnback.store.errors import StoreBusyError, TurnbackError
from turnback.store.linux.files import NOT_FOUND_ERRORS, get_disk_usage
from turnback.workspaces import bindings
from turnback.workspaces.bindings import Binding, Identity
from turnback.workspaces.discovery import list_mounted_workspaces
lazy from turnback.protocol import requests
lazy from turnback.service.context import RequestContext
lazy from turnback.service.workspace import OpenWorkspace

_LOCK_FILE = "lock"


class Orphan(NamedTuple):
    """The field names are those of `gc --json`."""

    workspace: str
    store: str
    bytes: int


def handle_workspaces(_context: RequestContext, _request: requests.ListWorkspacesRequest) -> WorkspacesReply:
    """List every workspace of this TURNBACK_HOME."""
    return {"workspaces": list_workspace_entries()}


def list_workspace_entries() -> list[WorkspaceEntry]:
    """Return each store with its last known path. This accesses no workspace, so a daemon may call it."""
    roots_by_store = {store: root for root, store in list_mounted_workspaces()}
    aliases = filter(bindings.is_alias, map(str, Path(locations.get_stores_directory()).glob("*")))
    aliased_store_names = set(map(os.readlink, aliases))
    entries: list[WorkspaceEntry] = []
    for store, path, _ in bindings.list_bindings():
        root = roots_by_store.get(store)
        is_mounted_in_place = os.path.basename(store) not in aliased_store_names
        with contextlib.suppress(*NOT_FOUND_ERRORS):  # another process is deleting the store
            entries.append(
                {
                    "workspace": root if root and is_mounted_in_place else path,
                    "store": store,
                    "store_bytes": get_disk_usage(Path(store)),
                    "mounted": root is not None,
                }
            )
    return sorted(entries, key=lambda entry: (entry["workspace"], entry["store"]))


def find_orphans() -> list[Orphan]:
    """Return every store whose workspace has been deleted, replaced, or moved to a path that is not known yet."""
    mounted_stores = {mount.store for mount in list_mounted_workspaces()}
    return [
        Orphan(binding.path, binding.store, get_disk_usage(Path(binding.store)))
        for binding in sorted(bindings.list_bindings())
        if binding.store not in mounted_stores and is_orphan(binding)
    ]


def is_orphan(binding: Binding) -> bool:
    """An inaccessible directory may still be the workspace, and an empty one may be the mount point of its disk."""
    if not binding.path or bindings.find_directory(binding) is not None:
        return False
    try:
        return bool(os.listdir(binding.path))
    except OSError as error:
        return isinstance(error, NOT_FOUND_ERRORS)


def create_store(store: str, workspace: str) -> None:
    """Create an empty store for the directory `workspace`."""
    OpenWorkspace.open(store, workspace).close()


def rebind_store(store: str, workspace: str, identity: Identity) -> None:
    """Bind `store` to the directory `workspace`. Refuse if a process has it open."""
    with _lock_store(store):
        bindings.write_binding(store, workspace, identity)


def delete_store(store: str) -> None:
    """Delete `store` and the symlinks to it. Refuse if a process has it open."""
    real_path = Path(store).resolve()
    with _lock_store(store):
        for entry in Path(store).parent.iterdir():
            if entry.is_symlink() and entry.resolve() == real_path:
                entry.unlink()
        shutil.rmtree(real_path)


@contextlib.contextmanager
def _lock_store(store: str) -> Iterator[None]:
    with open(os.path.join(store, _LOCK_FILE), "ab") as lock_file:
        try:
            fcntl.flock(lock_file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            message = f"the store of {locations.read_workspace_path(store)} is still in use; unmount it first"
            raise TurnbackError(message, code=StoreBusyError.code) from None
        yield
