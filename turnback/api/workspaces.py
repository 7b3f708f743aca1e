"""The functions behind `turnback workspace`. They are short file operations, and have no asynchronous form."""

import os

from msgspec import Struct, convert

from turnback.api.blocking import AnyPath, Workspace
from turnback.client import workspaces
from turnback.client.client import Client


class WorkspaceInfo(Struct, frozen=True):
    """A known workspace. `missing` is true if its directory is no longer at the path `workspace`."""

    workspace: str
    store: str
    store_bytes: int
    mounted: bool
    missing: bool


def list_workspaces() -> list[WorkspaceInfo]:
    """Return every workspace, sorted by path."""
    return convert(workspaces.list_workspaces(), list[WorkspaceInfo])


def add_workspace(directory: AnyPath) -> Workspace:
    """Make exactly `directory` a workspace, even inside a repository or above several. It is not mounted."""
    return Workspace(Client(*workspaces.add_workspace(os.fspath(directory))))


def move_workspace(old_path: AnyPath, new_directory: AnyPath) -> Workspace:
    """Attach the history of the unmounted workspace `old_path` to `new_directory`. No file is moved."""
    return Workspace(Client(*workspaces.move_workspace(os.fspath(old_path), os.fspath(new_directory))))


def remove_workspace(directory: AnyPath) -> None:
    """Irreversibly delete the history of the unmounted workspace `directory`. Its files are untouched."""
    workspaces.remove_workspace(os.fspath(directory))
