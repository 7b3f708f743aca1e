"""What keeps a daemon without leases running, for each capture."""

from collections.abc import Callable

import trio

from turnback.overlayfs import fusermount, mount_table
lazy from turnback.client.lifecycle import unmount_unless_busy


class MountLifetime:
    """A mount ends when it can be unmounted."""

    def __init__(self, get_mountpoint: Callable[[], str]) -> None:
        self._get_mountpoint = get_mountpoint

    async def try_stop(self, *, is_caller_waiting: bool) -> bool:
        """Unmount if possible, and return whether that succeeded. A waiting caller outlasts transient uses."""
        mountpoint = self._get_mountpoint()
        if mount_table.find_covering_mount(mountpoint) is not None:
            return False
        if is_caller_waiting:
            return await trio.to_thread.run_sync(unmount_unless_busy, mountpoint)
        return await trio.to_thread.run_sync(fusermount.unmount, mountpoint) is None


class ListenerLifetime:
    """A seccomp capture ends with its last filtered process."""

    def __init__(self, count_listeners: Callable[[], int], count_restores: Callable[[], int]) -> None:
        self._count_restores = count_restores
        self._count_listeners = count_listeners

    async def try_stop(self, *, is_caller_waiting: bool) -> bool:
        """Return whether no listener is in use. Unless a caller waits, a restore in progress gets to reply first."""
        return not self._count_listeners() and (is_caller_waiting or not self._count_restores())
