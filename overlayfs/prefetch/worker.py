"""The prefetch worker: a process that issues reads through the mount, on command of the scan detector."""

import errno
import itertools
import os
import socket
import time

from turnback.overlayfs.mount_table import MountPoint
from turnback.overlayfs.prefetch import messages
from turnback.store.linux import syscalls
from turnback.store.linux.files import NOT_FOUND_ERRNOS, PERMISSION_ERRNOS, closing_fd, suppress_os_errors

_READ_AHEAD_BYTES = 128 << 10  # the size of the kernel's own read-ahead
_FILES_PER_BATCH = 32  # other processes' requests queue behind a batch
_GETDENTS_BYTES = 32 << 10
_FILE_FLAGS = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY
_EXPECTED_ERRNOS = (
    *NOT_FOUND_ERRNOS,
    *PERMISSION_ERRNOS,
    errno.ESTALE,
    errno.ELOOP,  # a symlink, a FIFO or a socket has replaced the file
    errno.ESPIPE,
    errno.ENXIO,
    errno.EWOULDBLOCK,  # another process holds a lease
    errno.ENOTCONN,  # the daemon has exited
    errno.ECONNABORTED,
)


def run_worker(connection: socket.socket, mountpoint: MountPoint) -> None:
    """Execute the messages from `connection` until the daemon closes it."""
    messages.send_worker_pid(connection)
    while data := connection.recv(messages.MAX_MESSAGE_BYTES):
        message = messages.decode_message(data)
        if time.monotonic() <= message.deadline:
            with suppress_os_errors("prefetching a directory", *_EXPECTED_ERRNOS):
                _execute_message(message, mountpoint)


def _execute_message(message: messages.PrefetchMessage, mountpoint: MountPoint) -> None:
    path = os.fsencode(mountpoint.proc_path) + b"/" + message.directory_path
    with closing_fd(os.open(path, os.O_DIRECTORY)) as directory_fd:
        if syscalls.get_device(directory_fd) != mountpoint.device:
            return  # a symlink, a nested mount or an unmount has made the path resolve outside the mount
        if message.command is messages.PrefetchCommand.READ_AHEAD:
            _prefetch_files(directory_fd, message.names, message.deadline)
        else:
            _refresh_attributes(directory_fd)


def _prefetch_files(directory_fd: int, names: list[bytes], deadline: float) -> None:
    for batch in itertools.batched(names, _FILES_PER_BATCH, strict=False):
        if time.monotonic() >= deadline:
            return
        for name in batch:
            try:  # context managers would cost as much as the system calls
                fd = os.open(name, _FILE_FLAGS, dir_fd=directory_fd)
                try:
                    os.posix_fadvise(fd, 0, _READ_AHEAD_BYTES, os.POSIX_FADV_WILLNEED)
                finally:
                    os.close(fd)
            except OSError as error:
                if error.errno not in _EXPECTED_ERRNOS:
                    raise
        _refresh_attributes(directory_fd)  # requests are served in order, so this also waits for the batch


def _refresh_attributes(directory_fd: int) -> None:
    for *_, next_offset in syscalls.iter_directory_entries(directory_fd, messages.REFRESH_OFFSET, _GETDENTS_BYTES):
        if next_offset != messages.REFRESH_OFFSET:
            return
