"""Move this process's working directory between a mount and its backing directory, which have the same path."""

import contextlib
import os
from collections.abc import Iterator

from turnback.locations import is_inside
from turnback.processes.mount_users import is_bypassing_mount


def enter_mount(mountpoint: str) -> None:
    """Resolve the working directory again if it is in the backing directory, where writes are not recorded."""
    if is_bypassing_mount(os.getpid(), mountpoint):
        os.chdir(os.getcwd())


@contextlib.contextmanager
def leave_mount(mountpoint: str, backing_fd: int) -> Iterator[None]:
    """Move to the same path under `backing_fd` for the block, so that this process does not keep the mount busy.

    Other threads' relative paths remain valid. Afterwards, enter the mount again if it still exists.
    """
    with contextlib.suppress(FileNotFoundError):  # a restore may have deleted the working directory
        working_directory = os.getcwd()
        if is_inside(working_directory, mountpoint):
            os.chdir(f"/proc/self/fd/{backing_fd}/{os.path.relpath(working_directory, mountpoint)}")
    try:
        yield
    finally:
        enter_mount(mountpoint)
