"""Find the workspace of a directory. The hook calls this on every tool call, so a mounted one needs no other import."""

import os
lazy from collections.abc import Iterator
lazy from pathlib import Path

from turnback import locations
from turnback.overlayfs import mount_table
lazy from turnback.workspaces import bindings, repositories, shims


class Location:
    """`root` is the real path of a workspace or of its `--at` mount point, and `store` is its store's directory."""

    __slots__ = ("root", "store")

    def __init__(self, root: str, store: str) -> None:
        self.root = root
        self.store = store

    def __iter__(self) -> Iterator[str]:
        """Unpack like a NamedTuple, which would import `typing`."""
        return iter((self.root, self.store))


def list_mounted_workspaces() -> list[Location]:
    """Return the mounts of this TURNBACK_HOME's workspaces, disconnected ones included."""
    mounts = []
    for entry in mount_table.read_mount_table():
        if entry.store_name is not None:
            store = os.path.join(locations.get_stores_directory(), entry.store_name)
            if os.path.exists(os.path.join(store, locations.WORKSPACE_FILE)):
                mounts.append(Location(entry.path, store))
    return mounts


def find_mounted_workspace(directory: str) -> Location | None:
    """Return the nearest mount at or above `directory`."""
    directory = os.path.realpath(directory)
    mounts = [mount for mount in list_mounted_workspaces() if locations.is_inside(directory, mount.root)]
    return max(reversed(mounts), key=lambda mount: len(mount.root), default=None)


def find_filtered_workspace(directory: str) -> Location | None:
    """Return the workspace at or above `directory` whose seccomp run this process is in."""
    if (real_store := shims.find_enclosing_store(os.getpid())) is None:
        return None
    store = os.path.join(locations.get_stores_directory(), os.path.basename(real_store))
    if os.path.realpath(store) != real_store:  # of another TURNBACK_HOME
        return None
    root = locations.read_workspace_path(store)
    return Location(root, store) if root and locations.is_inside(os.path.realpath(directory), root) else None


def find_recording_workspace(directory: str) -> Location | None:
    """Return the workspace that records this process's changes to `directory`, by either capture."""
    return find_mounted_workspace(directory) or find_filtered_workspace(directory)


def find_workspace(directory: str) -> Location | None:
    """Return the workspace that has the history of `directory`: a mounted one, or else the nearest at or above it."""
    if mount := find_recording_workspace(directory):
        return mount
    return next(iter(list_histories(os.path.realpath(directory))), None)


def list_histories(directory: str) -> list[Location]:
    """Return the workspaces at or above the real path `directory`, nearest first, or only one mounted with `--at`."""
    candidates = _list_known_workspaces(directory, include_deleted=True)
    mount = _find_mounted_elsewhere(candidates)
    return [mount] if mount else candidates


def find_default_root(directory: str) -> str | None:
    """Return the root of the repository of the real path `directory`, if a new workspace may have it as its root."""
    return repositories.find_repository_root(directory, is_eligible=_is_mountable)


def select_workspace(directory: str) -> Location:
    """Return the workspace that records `directory`, or would once mounted. The store of a new one does not exist.

    An unmounted workspace does not extend into a repository below it, and a shared directory does not extend into its
    subdirectories, unless `workspace add` has made it.
    """
    if mount := find_recording_workspace(directory):
        return mount
    directory = os.path.realpath(directory)
    repository_root = find_default_root(directory)
    root = repository_root or directory
    # Before the search, so that concurrent first mounts choose the same store.
    new_workspace = Location(root, bindings.get_unused_store_path(root))
    candidates = _list_known_workspaces(directory, include_deleted=False)
    if mount := _find_mounted_elsewhere(candidates):
        return mount
    for candidate in candidates:
        if locations.is_inside(candidate.root, root) or bindings.is_explicit(candidate.store):
            return candidate
        if repository_root is None and find_mount_exclusion(candidate.root) is None:
            return candidate
    return new_workspace


def find_mount_exclusion(root: str) -> str | None:
    """Describe a shared directory that a mount over `root` would cover, if any. Then only the user may mount `root`."""
    shared_directories = (
        ("your home directory", os.path.expanduser("~")),
        ("dsh's home directory", locations.get_dsh_home()),
        ("the temporary directory", os.environ.get("TMPDIR") or "/tmp"),
        ("the temporary directory", "/tmp"),
        ("/usr/bin", "/usr/bin"),
        ("/etc", "/etc"),
    )
    for description, path in shared_directories:
        if locations.is_inside(os.path.realpath(path), root):
            return description
    return None


def _is_mountable(root: str) -> bool:
    contains_stores = locations.is_inside(os.path.realpath(locations.get_stores_directory()), root)
    return not contains_stores and find_mount_exclusion(root) is None and os.access(root, os.W_OK)


def _list_known_workspaces(directory: str, *, include_deleted: bool) -> list[Location]:
    """Return the workspaces at or above `directory`, nearest first. `include_deleted` is as for `find_binding`."""
    all_bindings = bindings.list_bindings()
    workspaces = []
    for root in (directory, *map(str, Path(directory).parents)):
        store_alias = locations.get_store_path(root)
        if binding := bindings.find_binding(all_bindings, root, include_deleted=include_deleted):
            workspaces.append(Location(root, binding.store))
        elif bindings.is_alias(store_alias) and os.path.exists(store_alias) and bindings.is_missing_or_empty(root):
            # The `--at` mount point of a daemon that died. With content, it has become another project.
            workspaces.append(Location(root, os.path.join(os.path.dirname(store_alias), os.readlink(store_alias))))
    return workspaces


def _find_mounted_elsewhere(candidates: list[Location]) -> Location | None:
    """Return the first of `candidates` that is mounted with `--at`."""
    mounted_stores = {mount.store for mount in list_mounted_workspaces()}
    return next((candidate for candidate in candidates if candidate.store in mounted_stores), None)
