"""Processes that use a mount, bypass it, or hold locks in a directory. Nothing here sends a request to the mount."""

import errno
import os
from collections.abc import Container, Iterator
from typing import NamedTuple

from turnback.locations import is_inside
from turnback.overlayfs import mount_table
from turnback.processes import procfs

# This imports subprocess, which `turnback status` does not need.
lazy from turnback.overlayfs import fusermount

_MAX_LISTED_PROCESSES = 8
# EINVAL: a zombie has no mountinfo. ESTALE, ENOTCONN: the link's own file system is unavailable.
_UNRESOLVABLE_LINK_ERRNOS = frozenset(
    {errno.ENOENT, errno.ESRCH, errno.EACCES, errno.EPERM, errno.EINVAL, errno.ESTALE, errno.ENOTCONN}
)


class LockHolder(NamedTuple):
    """A process, and a file on which it holds a lock."""

    pid: int
    path: str


def is_bypassing_mount(pid: int, mountpoint: str) -> bool:
    """Return whether the working directory of `pid` is in the backing directory that the mount covers."""
    return procfs.has_cwd_in(pid, mountpoint) and _is_on_turnback_mount(pid, "cwd") is False


def describe_bypassing_processes(mountpoint: str, ignored_pids: Container[int | None]) -> str:
    """Name the other processes for which `is_bypassing_mount` is true. Return the empty string if there are none."""
    pids = [
        pid
        for pid in procfs.list_pids()
        if pid != os.getpid() and pid not in ignored_pids and is_bypassing_mount(pid, mountpoint)
    ]
    names = ", ".join(f"{procfs.get_process_name(pid)} ({pid})" for pid in pids[:_MAX_LISTED_PROCESSES])
    omitted_count = len(pids) - _MAX_LISTED_PROCESSES
    return f"{names} and {omitted_count} more" if omitted_count > 0 else names


def find_lock_holder(directory: str) -> LockHolder | None:
    """Return a process that holds a lock on a file in `directory`, if there is one."""
    for pid in procfs.list_pids():
        for fd, path in list_open_files(pid, directory):
            if b"\nlock:" in procfs.read_proc_file(pid, f"fdinfo/{fd}"):
                return LockHolder(pid, path)
    return None


def find_mount_users(mountpoint: str) -> dict[int, list[str]]:
    """Map each process that keeps the mount busy to its references: "cwd", "exe" or "fd/N"."""
    links_by_pid = {}
    for pid in procfs.list_pids():
        links = [link for link in ("cwd", "exe") if is_inside(procfs.read_proc_link(pid, link), mountpoint)]
        links += [f"fd/{fd}" for fd, _ in list_open_files(pid, mountpoint)]
        # A file in the backing directory has the same path, but does not keep the mount busy.
        mount_links = [link for link in links if _is_on_turnback_mount(pid, link)]
        if mount_links:
            links_by_pid[pid] = mount_links
    return links_by_pid


def unmount_if_disconnected(mountpoint: str) -> None:
    """Remove the mount of a crashed daemon from `mountpoint`, lazily, because processes may still use it."""
    if mount_table.is_disconnected(mountpoint):
        fusermount.unmount(mountpoint, lazy=True)


def list_open_files(pid: int, directory: str) -> Iterator[tuple[str, str]]:
    """Yield (descriptor, path) for each file in `directory` that `pid` has open."""
    try:
        descriptors = os.listdir(f"/proc/{pid}/fd")
    except procfs.UNAVAILABLE_PROCESS_ERRORS:
        return
    for fd in descriptors:
        path = procfs.read_proc_link(pid, f"fd/{fd}")
        if is_inside(path, directory):
            yield fd, path


def _is_on_turnback_mount(pid: int, link: str) -> bool | None:
    """Return whether /proc/`pid`/`link` refers to a turnback mount, or None if it cannot be resolved."""
    try:
        path_fd = os.open(f"/proc/{pid}/{link}", os.O_PATH)
        try:
            fdinfo = procfs.read_proc_file(os.getpid(), f"fdinfo/{path_fd}")
        finally:
            os.close(path_fd)
        entries = mount_table.read_mount_table(pid)
    except OSError as error:
        if error.errno not in _UNRESOLVABLE_LINK_ERRNOS:
            raise
        return None
    mount_id = int(procfs.parse_field(fdinfo, b"mnt_id"))
    return any(entry.id == mount_id and entry.type == mount_table.FILESYSTEM_TYPE for entry in entries)
