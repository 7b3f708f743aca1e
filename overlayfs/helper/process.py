"""The mount helper process: `python -m turnback.overlayfs.helper.process MOUNTPOINT CRASH_MARKER_PATH`.

Standard input is the command socket. Standard output is the socket of the prefetch worker, which this process forks.
"""

import contextlib
import errno
import logging
import os
import signal
import socket
import sys
from pathlib import Path
from typing import NoReturn

from turnback.overlayfs import fusermount
from turnback.overlayfs.helper.commands import TERMINATOR, Command, decode_command
from turnback.overlayfs.mount_table import MountPoint, find_turnback_mount
from turnback.overlayfs.prefetch.worker import run_worker
from turnback.store.linux import syscalls
from turnback.store.linux.files import (
    NOT_FOUND_ERRNOS,
    PERMISSION_ERRNOS,
    closing_fd,
    get_proc_path,
    suppress_os_errors,
)
from turnback.store.linux.paths import PATH_MAX_BYTES

logger = logging.getLogger(__name__)

_COMMAND_FD = 0
_WORKER_FD = 1
_FIRST_INHERITED_FD = 3
_READ_BYTES = 1 << 16
_EXPECTED_COMMAND_ERRNOS = (
    *NOT_FOUND_ERRNOS,  # the path has changed again since the restore
    *PERMISSION_ERRNOS,
    errno.EISDIR,
    errno.ELOOP,
    errno.ESTALE,
    errno.EBUSY,  # the path is a mount point
    errno.ENOTCONN,  # the daemon has exited
    errno.ECONNABORTED,
)


def main(mountpoint: MountPoint, crash_marker_path: str) -> None:
    """Execute commands until QUIT. If the daemon exits without sending it, record the crash and remove the mount."""
    logging.basicConfig(format="%(asctime)s %(levelname)s mount helper: %(message)s")
    _fork_prefetch_worker(mountpoint)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    # The signal is repeated for each thread of the daemon, so the handler must exit: an exception could land anywhere.
    signal.signal(signal.SIGHUP, lambda *_: _clean_up_after_crash(mountpoint, crash_marker_path))
    syscalls.set_parent_death_signal(signal.SIGHUP)
    with suppress_os_errors("communicating with the daemon", errno.ECONNRESET, errno.EPIPE):
        if _serve_commands(mountpoint):
            return
    _clean_up_after_crash(mountpoint, crash_marker_path)


def _fork_prefetch_worker(mountpoint: MountPoint) -> None:
    if os.fork():
        os.close(_WORKER_FD)
        return
    try:
        os.close(_COMMAND_FD)
        os.closerange(_FIRST_INHERITED_FD, mountpoint.parent_fd)  # the worker must not hold the mount lock
        os.closerange(mountpoint.parent_fd + 1, os.sysconf("SC_OPEN_MAX"))
        with contextlib.suppress(ConnectionError):  # the daemon has closed the socket
            run_worker(socket.socket(fileno=_WORKER_FD), mountpoint)
    except Exception:
        logger.exception("the prefetch worker failed")
    finally:
        os._exit(0)


def _serve_commands(mountpoint: MountPoint) -> bool:
    """Return True on QUIT, and False on end of file."""
    incomplete_command = b""
    while data := os.read(_COMMAND_FD, _READ_BYTES):
        *encoded_commands, incomplete_command = (incomplete_command + data).split(TERMINATOR)
        for command, path in map(decode_command, encoded_commands):
            if command is Command.QUIT:
                return True
            if command is Command.ACK:
                os.write(_COMMAND_FD, Command.ACK)
                continue
            with suppress_os_errors(f"{command.name} {path!r}", *_EXPECTED_COMMAND_ERRNOS):
                _execute_command(command, mountpoint, path)
    return False


def _execute_command(command: Command, mountpoint: MountPoint, path: bytes) -> None:
    if command is Command.FLUSH:
        with closing_fd(os.open(mountpoint.proc_path, os.O_RDONLY)) as root_fd:
            syscalls.syncfs(root_fd)
    elif command is Command.BARRIER:
        os.statvfs(mountpoint.proc_path)  # never cached, so it is served after the requests that are already queued
    else:
        parent_path, _, name = path.rpartition(b"/")
        with closing_fd(_open_directory(mountpoint, parent_path)) as directory_fd:
            # A replay is harmless only on the mount. A symlink, a nested mount or an unmount would expose real files.
            if os.fstat(directory_fd).st_dev == mountpoint.device:
                _replay_event(command, directory_fd, name)


def _open_directory(mountpoint: MountPoint, path: bytes) -> int:
    """Return an O_PATH descriptor for `path` in the mount. A path longer than PATH_MAX is resolved in parts."""
    path = os.path.join(os.fsencode(mountpoint.proc_path), path)
    with contextlib.ExitStack() as open_ancestors:
        directory_fd = None
        while len(path) >= PATH_MAX_BYTES:
            end = path.rindex(b"/", 0, PATH_MAX_BYTES)
            directory_fd = open_ancestors.enter_context(closing_fd(os.open(path[:end], os.O_PATH, dir_fd=directory_fd)))
            path = path[end + 1 :]
        return os.open(path, os.O_PATH, dir_fd=directory_fd)


def _replay_event(command: Command, directory_fd: int, name: bytes) -> None:
    try:
        match command:
            case Command.DELETE_FILE:
                os.unlink(name, dir_fd=directory_fd)
            case Command.DELETE_DIRECTORY:
                os.rmdir(name, dir_fd=directory_fd)
            case Command.CREATE_DIRECTORY:
                os.mkdir(name, dir_fd=directory_fd)
            case Command.CREATE_FILE:
                with closing_fd(os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, dir_fd=directory_fd)) as fd:
                    os.ftruncate(fd, 0)  # generates IN_MODIFY
    except FileExistsError:  # the file was restored in place, or another process has already looked it up
        with closing_fd(os.open(name, os.O_PATH | os.O_NOFOLLOW, dir_fd=directory_fd)) as path_fd:
            if os.fstat(path_fd).st_dev == os.fstat(directory_fd).st_dev:
                syscalls.set_times(get_proc_path(path_fd), syscalls.UTIME_OMIT, syscalls.UTIME_NOW)


def _clean_up_after_crash(mountpoint: MountPoint, crash_marker_path: str) -> NoReturn:
    # Not SIG_IGN: Python prints a traceback for a signal that arrives while its handler is being removed.
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGHUP})
    with suppress_os_errors("creating the crash marker", errno.ENOENT):  # the store was deleted
        os.close(os.open(crash_marker_path, os.O_WRONLY | os.O_CREAT, 0o600))
    if mount_entry := find_turnback_mount(mountpoint.path):
        # A thread of the exiting daemon may be blocked behind a request that will never get a reply.
        with suppress_os_errors("aborting the FUSE connection", errno.ENOENT, errno.EROFS, *PERMISSION_ERRNOS):
            Path(f"/sys/fs/fuse/connections/{os.minor(mount_entry.device)}/abort").write_bytes(b"1")
        _force_unmount(mountpoint)
    os._exit(0)


def _force_unmount(mountpoint: MountPoint) -> None:
    with suppress_os_errors("umount2", errno.EPERM, errno.EBUSY, errno.EINVAL):
        syscalls.umount2(mountpoint.proc_path, syscalls.MNT_FORCE)
        return
    error_message = fusermount.unmount(mountpoint.path, lazy=True)
    if error_message is not None and find_turnback_mount(mountpoint.path):
        logger.error("cannot unmount %s after the daemon exited: %s", mountpoint.path, error_message)


if __name__ == "__main__":
    main(MountPoint(sys.argv[1]), sys.argv[2])
