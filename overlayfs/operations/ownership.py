"""Give a new backing file the mode and owner that the caller's own system call would have given it."""

import os
import stat
from collections.abc import Callable

from turnback.overlayfs.operations.context import Caller
from turnback.store.linux.files import get_proc_path

DAEMON_UID = os.geteuid()
_DAEMON_GID = os.getegid()


def create_with_umask[Result](
    umask: int, create_callback: Callable[[int, int], Result], directory_fd: int, mode: int
) -> Result:
    """Call `create_callback(directory_fd, mode)` under `umask`, so that the file system applies it or a default ACL."""
    if not mode & umask:  # the daemon's own umask, which is 0, has the same effect
        return create_callback(directory_fd, mode)
    # Other threads share the umask and create owner-only files, so the owner's bits are masked in `mode` instead.
    previous_umask = os.umask(umask & ~stat.S_IRWXU)
    try:
        return create_callback(directory_fd, mode & ~(umask & stat.S_IRWXU))
    finally:
        os.umask(previous_umask)


def needs_owner_change(caller: Caller) -> bool:
    """Return whether the daemon is root, and `caller` has another uid or gid."""
    return DAEMON_UID == 0 and (caller.uid != DAEMON_UID or caller.gid != _DAEMON_GID)


def set_owner(fd: int, directory_fd: int, caller: Caller) -> None:
    """Give the new file `fd` to `caller`. In a set-group-ID directory it keeps the directory's group."""
    mode = os.fstat(fd).st_mode
    gid = -1 if os.fstat(directory_fd).st_mode & stat.S_ISGID else caller.gid
    os.chown(get_proc_path(fd), caller.uid, gid)
    if stat.S_ISREG(mode) and mode & (stat.S_ISUID | stat.S_ISGID):  # chown has cleared these bits
        os.chmod(get_proc_path(fd), stat.S_IMODE(mode))
