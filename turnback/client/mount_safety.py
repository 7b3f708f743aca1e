"""The conditions under which a directory may be mounted, or recorded through seccomp."""

import os

from turnback import locations
from turnback.client.client import Client
from turnback.locations import is_inside
from turnback.overlayfs import mount_table
from turnback.processes import mount_users, procfs
from turnback.protocol.errors import MountRefusedError, MountUnavailableError
from turnback.workspaces import bindings, discovery


def require_directory(path: str) -> None:
    """Raise MountRefusedError unless `path` is a directory."""
    if not os.path.isdir(path):
        problem = "is not a directory" if os.path.exists(path) else "does not exist"
        raise MountRefusedError(f"{path} {problem}; name a directory that does exist")


def require_stores_outside(directory: str) -> None:
    """Raise MountRefusedError if a mount at `directory` would record or hide a store."""
    stores_directory = os.path.realpath(locations.get_stores_directory())
    if _are_nested(stores_directory, directory):
        raise MountRefusedError(
            f"the store ({stores_directory}) would lie inside the workspace ({directory}); "
            "choose a project's own directory, or set TURNBACK_HOME to a directory outside it"
        )


def check_mount_safety(workspace: str, mountpoint: str) -> None:
    """Raise MountRefusedError if the mount would record itself, hide files, nest wrongly, or break a file lock."""
    mount_users.unmount_if_disconnected(mountpoint)
    require_directory(workspace)
    require_directory(mountpoint)
    require_stores_outside(workspace)
    require_stores_outside(mountpoint)
    if mountpoint != workspace:
        _check_separate_mountpoint(workspace, mountpoint)
    _check_nesting(workspace, mountpoint)
    if holder := mount_users.find_lock_holder(workspace):
        raise MountUnavailableError(
            f"{describe_process(holder.pid)} holds a lock on {holder.path}, and locks cannot cross a mount",
            "stop it, mount, and start it again",
        )
    mounted_stores = {mount.store for mount in discovery.list_mounted_workspaces()}
    for store, root, _ in bindings.list_bindings():
        is_inner = root != workspace and is_inside(root, workspace) and store not in mounted_stores
        if is_inner and Client(root, store).is_mounted():
            raise build_capture_conflict(root)


def build_capture_conflict(workspace: str) -> MountUnavailableError:
    """A mount would hide from a seccomp daemon the paths that its processes change."""
    return MountUnavailableError(
        f"{workspace} is being recorded through seccomp, which covers only the processes of `turnback run`",
        "use `turnback run -- COMMAND`, or mount after those have exited",
    )


def check_seccomp_safety(workspace: str) -> None:
    """The stores may lie inside the workspace, since seccomp skips them, but /proc and /dev may not."""
    require_directory(workspace)
    if workspace == "/" or is_inside(workspace, os.path.realpath(locations.get_stores_directory())):
        raise MountRefusedError(f"{workspace} cannot be a workspace; choose a project's own directory")


def _check_nesting(workspace: str, mountpoint: str) -> None:
    """The only nesting that `daemon.nesting` supports is a mount over its own path, above others of this home."""
    inner_roots = _list_inner_roots(workspace) if mountpoint == workspace else []
    for root in inner_roots:
        mount_users.unmount_if_disconnected(root)
    for entry in mount_table.read_mount_table():
        is_other_mount = entry.type == mount_table.FILESYSTEM_TYPE and entry.path not in inner_roots
        if is_other_mount and (_are_nested(entry.path, workspace) or _are_nested(entry.path, mountpoint)):
            raise MountRefusedError(
                f"{entry.path} is a turnback mount already, and these cannot nest; unmount it first"
            )


def _list_inner_roots(directory: str) -> list[str]:
    """Return the mount points of the workspaces below `directory`, outermost first."""
    return sorted(mount.root for mount in discovery.list_mounted_workspaces() if mount.root.startswith(directory + "/"))


def _check_separate_mountpoint(workspace: str, mountpoint: str) -> None:
    if _are_nested(mountpoint, workspace):
        raise MountRefusedError(f"{mountpoint} and {workspace} lie one inside the other; mount --at another directory")
    if os.listdir(mountpoint):
        raise MountRefusedError(f"{mountpoint} is not empty; mount --at an empty directory")
    if bindings.find_binding(bindings.list_bindings(), mountpoint, include_deleted=True):
        raise MountRefusedError(f"{mountpoint} is a workspace with a history of its own; mount --at another directory")


def _are_nested(left: str, right: str) -> bool:
    return is_inside(left, right) or is_inside(right, left)


def describe_process(pid: int) -> str:
    """Return the name and the pid of a process."""
    return f"{procfs.get_process_name(pid)} (pid {pid})"
