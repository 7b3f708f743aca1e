"""Mount and unmount through fusermount3, for root too. Imports neither trio nor pyfuse3."""

import os
import socket
import subprocess

from turnback.overlayfs.mount_table import SOURCE_PREFIX
from turnback.store.errors import TurnbackError

_FUSERMOUNT_TIMEOUT_SECONDS = 30


class MountError(TurnbackError):
    """Mounting failed. `reason` is the cause without the remedy."""

    code = "mount_failed"

    def __init__(self, reason: str, remedy: str) -> None:
        super().__init__(f"{reason}; {remedy}")
        self.reason = reason


class FusermountNotFoundError(MountError):
    def __init__(self) -> None:
        super().__init__("fusermount3 is not installed", "install the fuse3 package")


def require_fuse(mountpoint: str) -> None:
    """Raise MountError if the device or fusermount3 is missing. This is much quicker than a daemon that fails."""
    if not os.path.exists("/dev/fuse"):
        raise MountError("/dev/fuse does not exist", "`turnback doctor` names the fix")
    find_fusermount(mountpoint)


def mount(mountpoint: str, *, allow_other: bool, store_name: str = "") -> int:
    """Mount at `mountpoint` and return the FUSE descriptor, or raise MountError. The mount table shows `store_name`."""
    options = ",".join(
        [f"fsname={SOURCE_PREFIX}{store_name}", *_get_mount_options(mountpoint, allow_other=allow_other)]
    )
    parent_socket, child_socket = socket.socketpair()
    with parent_socket:
        with child_socket:
            error_message = _run_fusermount(mountpoint, "-o", options, socket_fd=child_socket.fileno())
        _, received_fds, _, _ = socket.recv_fds(parent_socket, 1, 1)
    if not received_fds:
        raise MountError(f"cannot mount {mountpoint} ({error_message})", "`turnback doctor` names the fix")
    os.set_inheritable(received_fds[0], False)  # noqa: FBT003
    return received_fds[0]


def unmount(mountpoint: str, *, lazy: bool = False) -> str | None:
    """Unmount `mountpoint`, even a busy one if `lazy`. Return fusermount3's error message, or None on success."""
    return _run_fusermount(mountpoint, "-uz" if lazy else "-u")


def _get_mount_options(mountpoint: str, *, allow_other: bool) -> list[str]:
    """The mount inherits the restrictions of the file system that it covers."""
    options = ["subtype=turnback", "default_permissions", "noatime"]
    if allow_other:
        options.append("allow_other")
    backing_flags = os.statvfs(mountpoint).f_flag
    options += [name for name, flag in (("noexec", os.ST_NOEXEC), ("ro", os.ST_RDONLY)) if backing_flags & flag]
    if os.geteuid() == 0:
        options += [name for name, flag in (("suid", os.ST_NOSUID), ("dev", os.ST_NODEV)) if not backing_flags & flag]
    return options


def find_fusermount(mountpoint: str) -> str:
    """Return the path of fusermount3, or raise FusermountNotFoundError.

    PATH entries under `mountpoint` are skipped: programs there are untrusted, and exec would block the daemon on them.
    """
    for directory in (*os.get_exec_path(), *os.defpath.split(os.pathsep)):
        program = os.path.join(directory, "fusermount3")
        is_executable = os.path.isabs(program) and os.access(program, os.X_OK)
        if is_executable and not f"{os.path.realpath(directory)}/".startswith(f"{mountpoint}/"):
            return program
    raise FusermountNotFoundError


def _run_fusermount(mountpoint: str, *options: str, socket_fd: int | None = None) -> str | None:
    result = subprocess.run(
        [find_fusermount(mountpoint), *options, "--", mountpoint],
        env={"LC_ALL": "C", "_FUSE_COMMFD": str(socket_fd)},
        pass_fds=() if socket_fd is None else (socket_fd,),
        stdin=subprocess.DEVNULL,
        capture_output=True,
        timeout=_FUSERMOUNT_TIMEOUT_SECONDS,
    )
    if result.returncode == 0:
        return None
    return " ".join(os.fsdecode(result.stderr).split()) or f"fusermount3 exited with status {result.returncode}"
