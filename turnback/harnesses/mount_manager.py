"""Mount a session's workspace without being asked to, for the hooks and for the dsh plugin.

Such a mount is leased, so its daemon removes it after the last session that uses it: see `turnback.daemon.leases`.
"""

import os
from pathlib import Path

from turnback import locations
from turnback.config import load_config
from turnback.protocol.errors import MountRefusedError
from turnback.workspaces import discovery
lazy from turnback.client.lifecycle import Lease, MountResult, mount_workspace, release_mount
lazy from turnback.workspaces import bindings, repositories


class SharedDirectoryError(MountRefusedError):
    """Other programs depend on the directory, so only the user may mount it."""

    code = "shared_directory"


class AutoMountDisabledError(MountRefusedError):
    """The configuration turns automatic mounting off for the directory."""

    code = "auto_mount_disabled"


def mount_automatically(directory: str, lease: Lease | None = None, *, can_set_environment: bool = True) -> MountResult:
    """Lease the mount of the real path `directory`, by default to this process. Mount it first if that is allowed.

    Unless the caller `can_set_environment` for the agent, git works only if the mount includes the repository's root.
    """
    mounted_directory = directory
    if discovery.find_recording_workspace(directory) is None:
        workspace = discovery.select_workspace(directory)
        _check_mount_allowed(directory, workspace)
        if not can_set_environment and (repository_root := _find_enclosing_repository(workspace)):
            _check_mount_allowed(directory, discovery.select_workspace(repository_root))
            mounted_directory = repository_root
    result = mount_workspace(mounted_directory, is_leased=True, lease=lease)
    if not locations.is_inside(directory, result.mountpoint):
        release_mount(result)
        raise MountRefusedError(f"{result.workspace} is mounted at {result.mountpoint}; start the session there")
    return result


def _find_enclosing_repository(workspace: discovery.Location) -> str | None:
    """Return the root of the git repository above `workspace`, unless the user has added or mounted that workspace."""
    if not repositories.get_git_environment(workspace.root) or bindings.is_explicit(workspace.store):
        return None
    is_mounted = any(mount.store == workspace.store for mount in discovery.list_mounted_workspaces())
    return None if is_mounted else discovery.find_default_root(workspace.root)


def _check_mount_allowed(directory: str, workspace: discovery.Location) -> None:
    """Raise AutoMountDisabledError or SharedDirectoryError unless `workspace` may be mounted for `directory`."""
    config = load_config(Path(workspace.store))
    excluded_paths = (os.path.realpath(os.path.expanduser(path)) for path in config.auto_mount_exclude)
    if not config.auto_mount or any(locations.is_inside(directory, path) for path in excluded_paths):
        setting = "auto_mount_exclude" if config.auto_mount else "auto_mount"
        raise AutoMountDisabledError(f"the setting {setting} keeps {workspace.root} unmounted; run `turnback mount`")
    if description := discovery.find_mount_exclusion(workspace.root):
        raise SharedDirectoryError(
            f"a mount over {workspace.root} would cover {description}; start the session in a project's directory"
        )
