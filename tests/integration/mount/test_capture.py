"""Every kind of mutation is recorded by both captures, so that it can be undone and redone."""

import contextlib
import os
import random
import shlex
import stat
import sys

import pytest
from support.assertions import assert_restore_succeeds
from support.disks import MIB
from support.manifest import read_manifest
from support.subprocesses import run_python_process

from turnback.store.linux import syscalls

pytestmark = [pytest.mark.unprivileged, pytest.mark.both_captures]

SETUP_SCRIPT = """
mkdir -p d/deep empty; echo a > a; echo b > b; echo c > d/c; echo e > d/deep/e
echo linked > linked; ln linked d/deep/linked; ln -s a link; mkfifo fifo
head -c 3M /dev/urandom > large; truncate -s 8M sparse; echo end >> sparse
echo secret > private; chmod 600 private; echo readonly > readonly; chmod 444 readonly
setfattr -n user.colour -v red b
"""


def build_python_command(code):
    return f"{sys.executable} -Ic {shlex.quote(code)}"


def build_renameat2_command(source, target, flags):
    return build_python_command(
        "from turnback.store.linux.syscalls import AT_FDCWD, renameat2;"
        f"renameat2(AT_FDCWD, b'{source}', AT_FDCWD, b'{target}', {flags})"
    )


MUTATION_SCRIPTS = {
    "create": "echo new > new; mkdir -p x/y; touch x/y/z",
    "overwrite": "echo other > a; echo small > large",
    "append": "echo more >> a; echo more >> large",
    "write into a large file": "printf x | dd of=large bs=1 seek=2000000 conv=notrunc",
    "truncate": "truncate -s 1 a; truncate -s 1000001 large; truncate -s 2M b; truncate -s 0 sparse",
    "fallocate": "fallocate -l 2M a; fallocate -p -o 4096 -l 70000 large; fallocate -z -o 0 -l 2 b",
    "remove": "rm -rf ./*",
    "rename": "mv a moved; mv b d/c; mv large d/large; mv link fifo",
    "rename a directory, then edit in it": "mv d e; echo changed > e/deep/e; mv -T e empty; mkdir d",
    "RENAME_NOREPLACE": build_renameat2_command("a", "free", syscalls.RENAME_NOREPLACE),
    "RENAME_EXCHANGE": build_renameat2_command("a", "d", syscalls.RENAME_EXCHANGE),
    "write to a hard link whose other name was not looked up": "echo changed > linked",
    "link": "ln a hard; ln large d/large; ln -sfn d link; mkfifo pipe",
    "socket": build_python_command("import socket; socket.socket(socket.AF_UNIX).bind('socket')"),
    "chmod": "chmod 755 a; chmod 700 d; chmod 644 private; chmod 4755 large",
    "xattrs": "setfattr -n user.new -v 1 a large d; setfattr -x user.colour b",
    "copy_file_range": "cp --reflink=auto large a; cp --reflink=auto sparse large",
    "atomic save": "echo new > .a.swp; sync .a.swp; mv .a.swp a; sed -i s/b/B/ b",
    "O_TMPFILE": build_python_command(
        "import os; fd = os.open('d', os.O_TMPFILE | os.O_WRONLY); os.write(fd, b'1');"
        "os.link(f'/proc/self/fd/{fd}', 'named', src_dir_fd=fd); os.write(fd, b'2')"
    ),
    "read-only files": "rm -f readonly; (umask 222; echo new > readonly); echo x > y; chmod 444 y; mv -f y a",
    "read-only directories": "chmod -R a-w d; mkdir -p cache/v1; echo m > cache/v1/mod; chmod -R a-w cache",
    "unusual names": (
        r"""for n in $'new\nline' ' -x' 漢字 $'\xff\xfe' $(printf 'n%.0s' {1..255}); do echo 1 > "$n"; done"""
    ),
    "long path": "p=$(printf 'long-directory-name-of-30-byte/%.0s' {1..100}); mkdir -p $p; mv a $p; echo x > $p/a",
    "detached grandchild": "(setsid sh -c 'echo late > a' &) | cat",
    "eight writers": "for i in {1..8}; do (for j in {1..20}; do echo $i >> a; echo $j > d/$i-$j; done) & done; wait",
}


@pytest.mark.parametrize("script", MUTATION_SCRIPTS.values(), ids=MUTATION_SCRIPTS)
def test_mutation_is_undone_and_redone(workspace, script):
    before = workspace.populate_and_mount(SETUP_SCRIPT)
    with workspace.turn() as turn_number:
        workspace.run_shell(script)
    after = workspace.read_manifest()
    assert after != before
    for target_turn, expected in ((0, before), (turn_number, after), (0, before)):
        assert_restore_succeeds(workspace, turn=target_turn, session="default")
        assert workspace.read_manifest() == read_manifest(workspace.backing_path) == expected


def test_unreadable_files_and_directories_are_restored(workspace):
    workspace.run_shell("mkdir -p top/sub; echo 1 > top/sub/f; echo 2 > small; head -c 2M /dev/urandom > large")
    workspace.run_shell("echo 3 > writeonly; setfattr -n user.a -v b small")
    before = workspace.read_manifest()
    workspace.run_shell("chmod 0 top/sub/f top/sub top small large; chmod 200 writeonly")
    with workspace.mount().turn():
        workspace.run_shell("echo new > writeonly; rm -f small large; chmod -R u+rwx top; rm -r top")
        workspace.run_shell("mkdir created; (umask 777; echo x > created/f); chmod 0 created")
    assert_restore_succeeds(workspace, turn=0, session="default")
    assert workspace.run_shell("stat -c '%n %a' *").splitlines() == ["large 0", "small 0", "top 0", "writeonly 200"]
    workspace.run_shell("chmod 755 top; chmod 755 top/sub; chmod 644 top/sub/f small large writeonly")
    assert workspace.read_manifest() == before


def test_root_directory_mode_can_be_cleared_and_restored(workspace):
    with workspace.mount().turn():
        workspace.run_shell('echo 1 > f; chmod 0 "$PWD"; chmod 700 "$PWD"; cat f')
    assert_restore_succeeds(workspace, turn=0, session="default")
    assert stat.S_IMODE(workspace.path.stat().st_mode) == 0o755
    assert workspace.read_manifest() == {}


def get_owner(path):
    stat_result = path.stat()
    return stat_result.st_uid, stat_result.st_gid


def test_chown_and_utime_reach_backing_file_and_owner_is_restored(workspace):
    workspace.run_shell("echo a > owned; echo b > dated")
    original_owner = (os.geteuid(), os.getegid())
    new_owner = (1234, 5678) if os.geteuid() == 0 else original_owner
    with workspace.mount().turn():
        workspace.call_recorded(os.chown, workspace.path / "owned", *new_owner)
        workspace.call_recorded(lambda: os.utime(workspace.path / "dated", ns=(5, -1_500_000_001)))
        for root in (workspace.path, workspace.backing_path):
            stat_result = (root / "dated").stat()
            assert (stat_result.st_atime_ns, stat_result.st_mtime_ns) == (5, -1_500_000_001)
    assert get_owner(workspace.backing_path / "owned") == new_owner
    assert_restore_succeeds(workspace, turn=0, session="default")
    assert get_owner(workspace.path / "owned") == original_owner


@pytest.mark.parametrize("size", [10, 3 * MIB])
def test_descriptor_held_across_turns_and_renames_is_recorded(workspace, size):
    (workspace.path / "f").write_bytes(b"." * size)
    manifests = [workspace.read_manifest()]
    with run_python_process(
        workspace.mount().path, "fd = os.open('f', os.O_RDWR)", prefix=workspace.wrap_command()
    ) as writer:
        for script in ("true", "mkdir d; mv f d/g", "mv d e"):
            with workspace.turn():
                workspace.run_shell(script)
                assert writer.run_statement("os.write(fd, b'x')") == ""
            manifests.append(workspace.read_manifest())
    for turn_number in (2, 1, 0, 3):
        assert_restore_succeeds(workspace, turn=turn_number, session="default")
        assert workspace.read_manifest() == manifests[turn_number]


@pytest.mark.parametrize("size", [8192, pytest.param(48 * MIB, marks=pytest.mark.slow)])
def test_mmap_writes_belong_to_the_turn_that_made_them(workspace, size):
    # `is True` keeps pytest from computing a diff of megabytes.
    path = workspace.path / "f"
    path.write_bytes(random.randbytes(size))
    contents = [path.read_bytes()]
    workspace.mount()
    setup_statement = "mapping = mmap.mmap(os.open('f', os.O_RDWR), 0)"
    with run_python_process(workspace.path, setup_statement, prefix=workspace.wrap_command()) as writer:
        for byte in (1, 2):
            with workspace.turn():  # every second page, so one request per page
                assert writer.run_statement(f"mapping[::8192] = bytes([{byte}]) * {size // 8192}") == ""
            contents.append(bytearray(contents[0]))
            contents[-1][::8192] = bytes([byte]) * (size // 8192)
            assert ((workspace.backing_path / "f").read_bytes() == contents[-1]) is True
    for turn_number in (1, 0, 2):
        assert_restore_succeeds(workspace, turn=turn_number, session="default")
        assert (path.read_bytes() == contents[turn_number]) is True


@pytest.mark.parametrize("size", [10, 3 * MIB])
def test_write_to_unlinked_file_does_not_modify_its_pre_image(workspace, size):
    before = workspace.populate_and_mount(f"mkdir d; head -c {size} /dev/urandom > d/f")

    def write_after_unlink():
        with open(workspace.path / "d/f", "r+b", buffering=0) as file:
            workspace.run_shell("rm -r d")
            file.write(b"changed")
            stat_result = os.fstat(file.fileno())
            assert (stat_result.st_nlink, stat_result.st_size) == (0, size)
            file.truncate(8)
            os.fchmod(file.fileno(), 0o400)
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            assert os.pread(file.fileno(), 7, 0) == b"changed"
            assert os.listdir(workspace.backing_path) == []

    with workspace.turn():
        workspace.call_recorded(write_after_unlink)
    assert_restore_succeeds(workspace, turn=0, session="default")
    assert workspace.read_manifest() == before


@pytest.mark.fuse_only
def test_descriptors_open_during_restore_stay_usable(workspace):
    workspace.populate_and_mount("echo old > log; echo old > read")
    with contextlib.ExitStack() as stack:
        with workspace.turn():
            appender = stack.enter_context(open(workspace.path / "log", "ab", buffering=0))
            appender.write(b"undone\n")
            workspace.run_shell("echo new > read")
            reader = stack.enter_context(open(workspace.path / "read", "rb"))
        assert_restore_succeeds(workspace, turn=0, session="default")
        appender.write(b"later\n")
        assert reader.read() == b"new\n"
        workspace.synchronize_mount()
        assert workspace.run_shell("cat log read") == "old\nlater\nold\n"


def test_reads_temporary_files_and_failed_calls_leave_nothing_to_restore(workspace):
    workspace.run_shell(SETUP_SCRIPT)
    with workspace.mount().turn():
        workspace.run_shell("wc a large; ls -lR; exec 3<> b; echo x > temporary; rm temporary; ! rmdir d; ! mkdir d")
    result = assert_restore_succeeds(workspace, turn=0, session="default")
    assert result["written"] == result["deleted"] == []
