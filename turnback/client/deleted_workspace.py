"""Restore a deleted workspace into an empty directory at its path, although that has been mounted since.

A mount there starts a new history, because an unrelated project must not inherit the old one.
"""

import contextlib
from collections.abc import Iterator

from turnback.client.client import Client
from turnback.client.history_selection import find_deleted_predecessor
from turnback.protocol.errors import MountBusyError
from turnback.workspaces import discovery
lazy from turnback.client.lifecycle import mount_workspace, unmount_workspace
lazy from turnback.service.workspaces import delete_store


@contextlib.contextmanager
def resume_deleted_history(directory: str) -> Iterator[bool]:
    """Delete the unused store that hides a deleted workspace's. Its mount is removed for the duration of the block.

    Yield whether a mount was removed. A leased one is not restarted: the session's next hook does that.
    """
    workspace = discovery.find_workspace(directory)
    if workspace is None or find_deleted_predecessor(workspace, Client) is None:
        yield False
        return
    client = Client(*workspace)
    permanent_mountpoint = None
    if was_mounted := client.is_mounted():
        if client.get_status()["open_turns"]:
            message = f"restoring the workspace that was deleted from {workspace.root} needs it unmounted"
            raise MountBusyError(f"{message}; repeat the command after the open turn has ended")
        mount = mount_workspace(workspace.root, is_leased=True)
        permanent_mountpoint = mount.mountpoint if mount.was_permanent else None
        unmount_workspace(client)
    delete_store(workspace.store)
    try:
        yield was_mounted
    finally:
        if permanent_mountpoint:
            mount_workspace(workspace.root, at=permanent_mountpoint)
