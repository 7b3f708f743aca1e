"""Helpers for descriptors, files and errnos."""

import contextlib
import errno
import os
from collections.abc import Iterator
lazy import logging
lazy from pathlib import Path

lazy from turnback.store.linux.syscalls import get_mount_id

_TEMPORARY_FILE = "draft"
_BOOT_ID_PATH = "/proc/sys/kernel/random/boot_id"

NO_SPACE_ERRNOS = (errno.ENOSPC, errno.EDQUOT)
PERMISSION_ERRNOS = (errno.EACCES, errno.EPERM)
NOT_FOUND_ERRNOS = (errno.ENOENT, errno.ENOTDIR)
NOT_FOUND_ERRORS = (FileNotFoundError, NotADirectoryError)
_STAT_BLOCK_BYTES = 512


@contextlib.contextmanager
def suppress_os_errors(operation: str, *expected_errnos: int) -> Iterator[None]:
    """Run a best-effort `operation`, from which no OSError propagates.

    An error with one of `expected_errnos` is logged at debug level, and any other as a warning.
    """
    try:
        yield
    except OSError as error:
        # No traceback: formatting one reads source files, which may be on the daemon's own mount.
        level = logging.DEBUG if error.errno in expected_errnos else logging.WARNING
        logging.getLogger(__name__).log(level, "%s failed: %s", operation, error)


@contextlib.contextmanager
def suppress_errnos(*errnos: int) -> Iterator[None]:
    """Suppress an OSError with one of `errnos`. Any other error propagates."""
    try:
        yield
    except OSError as error:
        if error.errno not in errnos:
            raise


@contextlib.contextmanager
def closing_fd(fd: int) -> Iterator[int]:
    """Yield `fd`, and close it on exit."""
    try:
        yield fd
    finally:
        os.close(fd)


def get_proc_path(fd: int) -> bytes:
    """Return a path to exactly the inode behind `fd`, for calls that reject an O_PATH descriptor."""
    return b"/proc/self/fd/%d" % fd


def write_all(fd: int, data: bytes | memoryview, offset: int) -> None:
    """Write all of `data` at `offset`, continuing after short writes."""
    while (written := os.pwrite(fd, data, offset)) < len(data):
        data = data[written:]
        offset += written


def fsync_path(path: str | os.PathLike[str]) -> None:
    """Flush the file or directory at `path`, unless it has been deleted. An error has `path` as its filename."""
    try:
        with closing_fd(os.open(path, os.O_RDONLY)) as fd:
            os.fsync(fd)
    except FileNotFoundError:
        return
    except OSError as error:
        error.filename = os.fspath(path)
        raise


def list_numbered_files(directory: os.PathLike[str]) -> list[int]:
    """Return the decimal file names in `directory` as integers, in no particular order."""
    return [int(name) for name in os.listdir(directory) if name.isdecimal()]


def get_allocated_bytes(stat_result: os.stat_result) -> int:
    """Return the disk space that a file occupies, which excludes its holes."""
    return _STAT_BLOCK_BYTES * stat_result.st_blocks


def get_disk_usage(directory: str | os.PathLike[str]) -> int:
    """Return the bytes allocated to the files under `directory`, counting each inode once."""
    bytes_by_inode = {}
    for parent, _, names in os.walk(directory):
        for name in names:
            with contextlib.suppress(FileNotFoundError):
                stat_result = os.lstat(os.path.join(parent, name))
                bytes_by_inode[stat_result.st_ino] = get_allocated_bytes(stat_result)
    return sum(bytes_by_inode.values())


def get_page_cache_identity(directory: Path) -> bytes:
    """Return the boot id and the mount id of `directory`. While both stay the same, so does its page cache."""
    with closing_fd(os.open(directory, os.O_PATH)) as fd:
        return b"%s %d" % (Path(_BOOT_ID_PATH).read_bytes().strip(), get_mount_id(fd))


def write_file_atomically(path: Path, content: bytes) -> None:
    """Replace the file `path` durably. Only one thread at a time may do so in its directory."""
    temporary_path = path.with_name(_TEMPORARY_FILE)
    with closing_fd(os.open(temporary_path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600)) as fd:
        write_all(fd, content, 0)
        os.fsync(fd)
    temporary_path.replace(path)
    fsync_path(path.parent)
