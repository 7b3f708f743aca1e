"""The libc wrappers, errno suppression and symlink-safe access."""

import errno
import logging
import os
import select
import signal
import stat
import subprocess

import pytest

from turnback.store.linux import syscalls
from turnback.store.linux.files import closing_fd, suppress_errnos, suppress_os_errors
from turnback.store.linux.paths import is_selected
from turnback.store.linux.sparse import compute_file_digest, copy_file, has_same_content
from turnback.store.records import BLOCK_BYTES


@pytest.fixture
def fd(tmp_path):
    with closing_fd(os.open(tmp_path / "file", os.O_RDWR | os.O_CREAT)) as fd:
        yield fd


@pytest.mark.parametrize(("error_number", "level"), [(errno.ENOENT, logging.DEBUG), (errno.EIO, logging.WARNING)])
def test_suppress_os_errors_warns_only_of_unexpected_errno(caplog, error_number, level):
    with caplog.at_level(logging.DEBUG), suppress_os_errors("reading a file", errno.ENOENT):
        raise OSError(error_number, "reason")
    [record] = caplog.records
    assert (record.levelno, record.getMessage()) == (level, f"reading a file failed: [Errno {error_number}] reason")


def test_suppress_errnos_propagates_other_errno():
    with suppress_errnos(errno.ENOENT):
        raise OSError(errno.ENOENT, "suppressed")
    with pytest.raises(OSError, match="propagated"), suppress_errnos(errno.ENOENT):
        raise OSError(errno.EIO, "propagated")


def test_append_data_without_o_append_writes_at_end(fd):
    os.pwrite(fd, b"start", 0)
    assert syscalls.append_data(fd, memoryview(b"-a\0b-")[1:4]) == 3
    assert os.pread(fd, 100, 0) == b"starta\0b"


def test_set_times_with_omit_keeps_other_time(fd):
    os.utime(fd, ns=(1, 2))
    syscalls.set_times(fd, syscalls.UTIME_OMIT, (3, 4))
    assert (os.fstat(fd).st_atime_ns, os.fstat(fd).st_mtime_ns) == (1, 3_000_000_004)


def test_get_device_matches_fstat(fd):
    assert syscalls.get_device(fd) == os.fstat(fd).st_dev


def test_iter_directory_entries_from_offset_resumes_listing(tmp_path):
    for index in range(50):
        (tmp_path / str(index)).mkdir()
    with closing_fd(os.open(tmp_path, os.O_DIRECTORY)) as directory_fd:
        entries = list(syscalls.iter_directory_entries(directory_fd, 0, 256))
        assert list(syscalls.iter_directory_entries(directory_fd, entries[9][3], 256)) == entries[10:]
    assert len(entries) == 52
    assert {file_type for _, _, file_type, _ in entries} == {stat.S_IFDIR}


def test_pidfd_send_signal_terminates_process_then_raises():
    with subprocess.Popen(["sleep", "30"]) as process, closing_fd(syscalls.pidfd_open(process.pid)) as pidfd:
        syscalls.pidfd_send_signal(pidfd, signal.SIGTERM)
        assert select.select([pidfd], [], [], 10)[0] == [pidfd]
        assert process.wait() == -signal.SIGTERM
        with pytest.raises(ProcessLookupError):
            syscalls.pidfd_send_signal(pidfd, signal.SIGTERM)


def test_copy_file_with_holes_keeps_content_and_holes(fd, tmp_path):
    os.pwrite(fd, b"data", 100 * BLOCK_BYTES)
    os.ftruncate(fd, 200 * BLOCK_BYTES)
    with closing_fd(os.open(tmp_path / "copy", os.O_RDWR | os.O_CREAT)) as copy_fd:
        copy_file(fd, copy_fd)
        assert os.fstat(copy_fd).st_blocks * 512 <= 2 * BLOCK_BYTES
        os.pwrite(copy_fd, bytes(BLOCK_BYTES), 0)  # written zeros equal a hole
        assert has_same_content(fd, copy_fd)
        assert compute_file_digest(fd) == compute_file_digest(copy_fd)
        os.pwrite(copy_fd, b"x", 0)
        assert not has_same_content(fd, copy_fd)


def test_backing_tree_with_symlink_or_dot_dot_stays_inside(directory, tmp_path):
    (tmp_path / "external").touch()
    (directory.path / "link").symlink_to(tmp_path)
    assert directory.tree.stat_path(b"link/external") is None
    assert [path for path, _ in directory.tree.walk_files(b"")] == [b"link"]
    with pytest.raises(OSError, match="leaves the workspace"):
        directory.tree.stat_path(b"../external")


@pytest.mark.parametrize(
    ("prefixes", "expected"), [([], True), ([b""], True), ([b"src"], True), ([b"src/a"], True), ([b"sr"], False)]
)
def test_is_selected_matches_whole_components(prefixes, expected):
    assert is_selected(frozenset(prefixes), b"src/a") is expected
