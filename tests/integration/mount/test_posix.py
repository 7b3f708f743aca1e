"""System calls return the same results on the mount as on a plain directory."""

import contextlib
import errno
import functools
import os
import random
import socket
import struct
from pathlib import Path

import pytest
from support.assertions import assert_restore_succeeds
from support.disks import MIB
from support.processes import read_proc_counter

from turnback.store.linux import syscalls
from turnback.store.linux.files import closing_fd

pytestmark = pytest.mark.unprivileged

ACL_USER_OBJ = 0x01
ACL_GROUP_OBJ = 0x04
ACL_OTHER = 0x20


def test_inode_numbers_match_backing_files_and_survive_remount(workspace):
    list_script = "find . -printf '%p %i %n\n' | sort; ls -i d"
    workspace.mount().run_shell("mkdir d; echo a > d/a; ln d/a b; ln -s b c")
    mounted_listing = workspace.run_shell(list_script)
    workspace.unmount()
    assert workspace.run_shell(list_script) == mounted_listing == workspace.mount().run_shell(list_script)


def test_attributes_after_mutation_are_current(workspace):
    list_script = "find . -printf '%p %n %s %b %m %C@ %T@\n' | sort"
    workspace.mount().run_shell("mkdir d e; echo a > a; echo b > b")
    for script in ("ln a d/a", "ln b e/b", "mv b d/a", "rm a", "mv d e", "echo more >> e/b", "rm -r e/d", "touch e/b"):
        workspace.run_shell(script)
        mounted_listing = workspace.run_shell(list_script)
        assert mounted_listing == workspace.run_shell(f"cd {workspace.backing_path}; {list_script}"), script


def test_attributes_in_every_reply_type_match_backing_files(workspace):
    """The replies to readdirplus, lookup, getattr and setattr each carry attributes."""
    mtimes_ns = [-(10**18) - 1, -1, 0, 999_999_999, 2**32 * 10**9 + 7]
    names = [f"{directory}/{'n' * length}" for directory in ("listed", "named") for length in (*range(1, 10), 255)]
    workspace.run_shell("mkdir listed named; mkfifo listed/fifo; ln -s nowhere listed/link")
    for index, name in enumerate(names):
        (workspace.path / name).write_text("x" * 1000 * index)
        os.utime(workspace.path / name, ns=(0, mtimes_ns[index % len(mtimes_ns)]))

    def read_attributes(root):
        fields = ["mode", "ino", "nlink", "uid", "gid", "size", "blocks", "mtime_ns", "ctime_ns"]
        paths = [*sorted((root / "listed").iterdir()), *(root / name for name in names)]
        return [(path.name, *(getattr(path.lstat(), f"st_{field}") for field in fields)) for path in paths]

    workspace.mount()
    for operation in (Path.exists, Path.read_bytes, lambda path: path.chmod(0o640)):
        for name in names:
            operation(workspace.path / name)
        assert read_attributes(workspace.path) == read_attributes(workspace.backing_path)


def test_touch_uses_file_system_clock(workspace):
    workspace.mount().run_shell("echo a > a; touch -d @7 a; touch -m a")
    stat_result = (workspace.backing_path / "a").stat()
    assert stat_result.st_atime == 7
    assert stat_result.st_mtime_ns == stat_result.st_ctime_ns


def test_default_acl_overrides_umask(workspace):
    entries = [(ACL_USER_OBJ, 7), (ACL_GROUP_OBJ, 7), (ACL_OTHER, 5)]
    acl = struct.pack("<I", 2) + b"".join(struct.pack("<HHi", tag, permissions, -1) for tag, permissions in entries)
    (workspace.mount().path / "team").mkdir()
    os.setxattr(workspace.path / "team", "system.posix_acl_default", acl)
    script = "umask 077; touch f team/f; mkdir d team/d; stat -c %a f d team/f team/d"
    assert workspace.run_shell(script).split() == ["600", "700", "664", "775"]


def test_rename_and_setxattr_flags_are_enforced(workspace):
    workspace.mount().run_shell("touch a b")
    source = os.fsencode(workspace.path / "a")
    target = os.fsencode(workspace.path / "b")
    with pytest.raises(FileExistsError):
        syscalls.renameat2(syscalls.AT_FDCWD, source, syscalls.AT_FDCWD, target, syscalls.RENAME_NOREPLACE)
    with pytest.raises(OSError, check=lambda error: error.errno == errno.ENODATA):
        os.setxattr(source, "user.a", b"1", os.XATTR_REPLACE)
    os.setxattr(source, "user.a", b"1", os.XATTR_CREATE)
    with pytest.raises(FileExistsError):
        os.setxattr(source, "user.a", b"2", os.XATTR_CREATE)


def test_restored_sparse_file_keeps_its_holes(workspace):
    with workspace.mount().turn():
        workspace.run_shell("truncate -s 1G sparse; echo end >> sparse; fallocate -n -l 1M sparse")
    with workspace.turn():
        workspace.run_shell("cp --sparse=always sparse copy; echo overwritten > sparse")
    assert_restore_succeeds(workspace, turn=1, session="default")
    with open(workspace.path / "sparse", "rb") as file:
        assert os.lseek(file.fileno(), 2 * MIB, os.SEEK_DATA) == 1024 * MIB
        assert os.fstat(file.fileno()).st_blocks * 512 < 4 * MIB


@pytest.mark.parametrize("flags", [0, os.O_DIRECT], ids=["cached", "direct"])
def test_large_reads_up_to_end_of_file_return_correct_bytes(workspace, flags):
    rng = random.Random(1)
    data = rng.randbytes(3 * MIB + 1234)
    (workspace.path / "large").write_bytes(data)
    with closing_fd(os.open(workspace.mount().path / "large", os.O_RDONLY | flags)) as fd:
        for size in rng.choices([4096, 128 << 10, 200_001, 512 << 10, MIB], k=100):
            offset = len(data) - rng.randrange(rng.choice([size, len(data)]))
            assert os.pread(fd, size, offset) == data[offset : offset + size]
        os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_DONTNEED)
        daemon_pid = workspace.get_daemon_pid()
        initial_read_bytes = read_proc_counter(daemon_pid, "io", "rchar")
        assert b"".join(iter(functools.partial(os.read, fd, 128 << 10), b"")) == data
        read_bytes = read_proc_counter(daemon_pid, "io", "rchar") - initial_read_bytes
        assert read_bytes < len(data) // 2, "the daemon stopped using splice after a short read"


def read_names(scandir_iterator, count):
    return [next(scandir_iterator).name for _ in range(count)]


def list_while_older_listing_ends(older_iterator, directory):
    """Start listing `directory`, exhaust `older_iterator`, then finish the listing. Return its names."""
    with os.scandir(directory) as newer_iterator:
        first_entry = next(newer_iterator)
        list(older_iterator)
        return [entry.name for entry in (first_entry, *newer_iterator)]


@pytest.mark.parametrize("script", ["rm $(seq 99)", "touch $(seq 3000 3099)", "mv $(seq 99) .."])
def test_listing_that_overlaps_older_listing_shows_earlier_changes(workspace, script):
    workspace.run_shell("mkdir d; cd d; seq 2000 | xargs touch")
    directory = workspace.mount().path / "d"
    with os.scandir(directory) as older_iterator:
        read_names(older_iterator, 2000)
        workspace.run_shell(f"cd d; {script}")
        names = list_while_older_listing_ends(older_iterator, directory)
    assert sorted(names) == sorted(os.listdir(workspace.backing_path / "d"))


@pytest.mark.parametrize("deleted_count", [0, 100])
def test_interleaved_listings_are_correct_and_then_cached(workspace, deleted_count):
    workspace.run_shell("mkdir d; cd d; seq 6000 | xargs touch")
    directory = workspace.mount().path / "d"
    with os.scandir(directory) as oldest_iterator:
        read_names(oldest_iterator, 6000)
        os.listdir(directory)
        (directory / "new").touch()
        with os.scandir(directory) as older_iterator:
            listed_names = read_names(older_iterator, 4000)
            list(oldest_iterator)
            for name in listed_names[3000 : 3000 + deleted_count]:
                (directory / name).unlink()
            names = list_while_older_listing_ends(older_iterator, directory)
    assert sorted(names) == sorted(os.listdir(workspace.backing_path / "d"))
    daemon_pid = workspace.get_daemon_pid()
    for _ in range(2):
        os.listdir(directory)
    initial_written_bytes = read_proc_counter(daemon_pid, "io", "wchar")
    os.listdir(directory)
    # The replies for an uncached listing total about 1 MB.
    assert read_proc_counter(daemon_pid, "io", "wchar") - initial_written_bytes < 100_000


def test_sockets_and_fifos_transfer_data(workspace):
    assert workspace.mount().run_shell("mkfifo pipe; echo through > pipe & cat pipe") == "through\n"
    address = "s"  # an absolute path could exceed the limit of 107 bytes
    with (
        contextlib.chdir(workspace.path),
        socket.socket(socket.AF_UNIX) as server,
        socket.socket(socket.AF_UNIX) as client,
    ):
        server.bind(address)
        server.listen()
        client.connect(address)
        client.send(b"hello")
        connection, _ = server.accept()
        with connection:
            assert connection.recv(5) == b"hello"
