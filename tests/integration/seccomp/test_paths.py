"""Every way to name a file reaches its record, and a call that fails leaves none."""

import os
import shlex
import subprocess
import sys

import pytest
from support.assertions import assert_restore_succeeds
from support.interpreter import begin_turn, start_interpreter
from support.patched_daemon import run_patched_daemon

pytestmark = [pytest.mark.seccomp_only, pytest.mark.unprivileged]

TREE = """
mkdir -p d/e ../outside/tree/sub; echo f > f; echo g > d/g; echo h > d/e/h; head -c 2000000 /dev/urandom > d/large
ln -s d dir_link; ln -s "$PWD/d/g" absolute_link; ln -s missing dangling; ln d/e/h h2
ln -s "$PWD/d" ../outside/inward; ln -s ../outside outward; echo o > ../outside/tree/sub/o; echo p > ../outside/p
"""
OPEN_HOW = "__import__('struct').pack('QQQ', os.O_WRONLY | os.O_TRUNC, 0, {})"
CALLS = {
    "directory descriptor": "d = os.open('d', os.O_PATH); os.rename('g', '../g', src_dir_fd=d, dst_dir_fd=d)",
    "parent components": "os.chdir('d/e'); open('../../../work/./f', 'w'); os.chdir('../..')",
    "symlinked parent": "os.unlink('dir_link/g')",
    "absolute symlink": "open('absolute_link', 'w')",
    "dangling symlink": "open('dangling', 'w')",
    "symlink from outside": "os.chmod('../outside/inward/g', 0o600)",
    "trailing slash": "os.mkdir('new/'); os.chmod('dir_link/', 0o700); os.rename('d/e/', 'new/e/')",
    "final dot": "os.chmod('d/e/.', 0o700); os.chdir('d'); os.chmod('.', 0o700); os.rename('../d', '../renamed')",
    "proc descriptor": "open(f'/proc/self/fd/{os.open('f', os.O_RDONLY)}', 'w')",
    "dev descriptor": "os.unlink(f'/dev/fd/{os.open('d', os.O_PATH)}/g')",
    "proc working directory": "os.truncate('/proc/thread-self/cwd/f', 0)",
    "read-only descriptor": "fd = os.open('f', os.O_RDONLY); os.fchmod(fd, 0o600); os.setxattr(fd, 'user.a', b'1')",
    "openat2": f"assert libc.syscall(437, -100, b'f', {OPEN_HOW.format(0)}, 24) > 0",
    "openat2 in root": f"assert libc.syscall(437, os.open('d', os.O_PATH), b'/../g', {OPEN_HOW.format(16)}, 24) > 0",
    "hard link": "open('h2', 'w')",
    "hard link outside": "os.link('f', '../outside/f'); open('../outside/f', 'w'); os.unlink('../outside/f')",
    "deleted name": "fd = os.open('h2', os.O_RDONLY); os.unlink('h2'); os.fchmod(fd, 0o600)",
    "temporary file": """
fd = os.open('.', os.O_TMPFILE | os.O_WRONLY)
assert libc.linkat(-100, b'/proc/self/fd/%d' % fd, -100, b'new', 0x400) == 0
os.mkdir('later'); os.write(fd, b'written after the link'); os.close(fd)""",
    "exchange": "assert libc.renameat2(-100, b'f', -100, b'd', 2) == 0; open('f/g', 'w')",
    "socket": "import socket; socket.socket(socket.AF_UNIX).bind('socket'); os.mkfifo('fifo')",
    "tree moved out": "os.rename('d', '../outside/d'); open('../outside/d/large', 'w'); os.unlink('../outside/d/e/h')",
    "tree moved in": "os.rename('../outside/tree', 'd/tree'); os.rename('../outside/p', 'f')",
    "exchange with outside": "os.unlink('h2'); assert libc.renameat2(-100, b'../outside/tree', -100, b'd', 2) == 0",
    "beyond PATH_MAX": """
root = os.open('.', os.O_PATH)
for _ in range(25):
    os.mkdir('x' * 200); os.chdir('x' * 200)
open('deep', 'w'); os.chmod(os.open('deep', os.O_RDONLY), 0o600); os.chdir(root)""",
    "non-dumpable": "root = os.getcwd(); assert libc.prctl(4, 0, 0, 0, 0) == 0; open(root + '/f', 'w')",
}
FAILING_CALLS = [
    "os.mkdir('d')",
    "os.mkdir('missing/x')",
    "os.mkdir('f/x')",
    "os.rmdir('d')",
    "os.rmdir('f')",
    "os.rmdir('d/large')",
    "os.rmdir('d/e/.')",
    "os.unlink('d')",
    "os.unlink('missing')",
    "os.unlink('f/')",
    "os.rename('d', 'f')",
    "os.rename('f', 'd')",
    "os.rename('d', 'd/e/x')",
    "os.rename('d/e', 'd/large')",
    "os.rename('d', '../outside/tree')",
    "os.rename('missing', 'f')",
    "os.rename('f', '/proc/f')",
    "os.link('d', 'new')",
    "os.link('f', 'h2')",
    "os.symlink('', 'new')",
    "os.chmod('dangling', 0)",
    "os.removexattr('f', 'user.missing')",
    "os.truncate('d/large', -1)",
    "open('f', 'x')",
    "open('new/', 'w')",
    "open('missing', 'r+')",
    "open('d', 'w')",
    "open('x' * 300, 'w')",
    "os.open('absolute_link', os.O_WRONLY | os.O_NOFOLLOW)",
]
COLLECT_ERRNOS = f"""
import os
result = []
for call in {FAILING_CALLS!r}:
    try:
        exec(call)
    except OSError as error:
        result.append((call, error.errno))
"""


@pytest.mark.parametrize("name", CALLS)
def test_call_naming_a_file_indirectly_is_undone(workspace, name):
    manifest = workspace.populate_and_mount(TREE)
    with begin_turn(workspace), start_interpreter(workspace) as run_code:
        run_code(CALLS[name])
    assert name == "beyond PATH_MAX" or workspace.read_manifest() != manifest
    assert_restore_succeeds(workspace, "undo", session="agent")
    assert workspace.read_manifest() == manifest


def test_outside_link_removed_after_write_has_been_recorded_is_no_conflict(workspace):
    manifest = workspace.populate_and_mount(TREE)
    with begin_turn(workspace), start_interpreter(workspace) as run_code:
        run_code("os.link('f', '../outside/f'); open('../outside/f', 'w').close()")
        workspace.send_request("status")  # ends the file's record, but not its step
        run_code("os.unlink('../outside/f')")
    assert_restore_succeeds(workspace, "undo", session="agent")
    assert workspace.read_manifest() == manifest


def test_workspace_root_changed_by_its_own_path_is_undone(workspace):
    workspace.populate_and_mount("chmod 755 .")
    workspace.run_turn('chmod 700 "$PWD"')
    assert_restore_succeeds(workspace, "undo", session="agent")
    assert workspace.path.stat().st_mode & 0o777 == 0o755


def test_removing_or_renaming_the_workspace_fails_as_for_a_mount_point(workspace):
    manifest = workspace.populate_and_mount("echo f > f; mkdir ../other")
    workspace.run_turn('rm f; for call in rmdir "mv -T ../other" "mv -t ../other"; do $call "$PWD" && exit 1; done; :')
    assert_restore_succeeds(workspace, "undo", session="agent")
    assert workspace.read_manifest() == manifest


def test_deleted_file_that_has_become_its_pre_image_cannot_be_reopened_for_writing(workspace):
    manifest = workspace.populate_and_mount(TREE)
    workspace.run_turn("exec 3< d/large; rm d/large; echo x > /proc/self/fd/3 || true")
    assert_restore_succeeds(workspace, "undo", session="agent")
    assert workspace.read_manifest() == manifest


def test_memory_that_only_an_ancestor_may_read_is_read_through_the_shim(workspace, tmp_path):
    """As under Yama's ptrace_scope 1. posix_spawn opens a file while the child still has its parent's memory."""
    patch_code = """
from turnback.store.linux.syscalls import MemoryReader
def deny_access(*arguments):
    raise PermissionError(1, "denied")
MemoryReader.read_bytes = deny_access
"""
    spawn = (
        "os.posix_spawnp('mkdir', ['mkdir', 'd'], os.environ, file_actions=[(os.POSIX_SPAWN_OPEN, 1, 'f', 65, 0o600)])"
    )
    with run_patched_daemon(workspace, patch_code, tmp_path):
        with begin_turn(workspace) as turn, start_interpreter(workspace) as run_code:
            run_code(f"{spawn}; os.wait()")
        assert workspace.get_change_kinds(turn) == {"f": "added", "d": "added"}


def test_failing_calls_keep_their_errnos_and_leave_no_record(workspace):
    manifest = workspace.populate_and_mount(TREE)
    script = COLLECT_ERRNOS + "print(result)"
    expected_errnos = eval(subprocess.check_output([sys.executable, "-Ic", script], cwd=workspace.path, text=True))
    assert len(expected_errnos) == len(FAILING_CALLS)
    with begin_turn(workspace) as turn, start_interpreter(workspace) as run_code:
        assert run_code(COLLECT_ERRNOS) == expected_errnos
        run_code("open('f', 'r+').close(); open('d/large', 'r+').close(); open('outward/p', 'w').close()")
    assert workspace.get_change_kinds(turn) == {}
    assert workspace.read_manifest() == manifest
    assert (workspace.path / "d/large").stat().st_nlink == 1


def test_sandbox_with_other_paths_is_recorded_and_stays_read_only(workspace):
    manifest = workspace.populate_and_mount(TREE)
    script = """
        echo 1 > /mnt/whole/f; echo 2 > /mnt/part/new; echo 3 > /mnt/file; chmod 700 /mnt/part
        ln -s /mnt/whole/via_link /tmp/link; echo 4 > /tmp/link; exec 3< /mnt/whole/d; mkdir /proc/self/fd/3/via_proc
        if rm /mnt/readonly/h2; then exit 1; fi; echo hidden > /mnt/whole/hidden/file
    """
    mounts = "--bind . /mnt/whole --bind d/e /mnt/part --bind d/g /mnt/file --ro-bind . /mnt/readonly"
    sandbox = f"bwrap --unshare-all --ro-bind / / --tmpfs /mnt --tmpfs /tmp --proc /proc {mounts}"
    turn = workspace.run_turn(f"{sandbox} --tmpfs /mnt/whole/hidden sh -ec {shlex.quote(script)}")
    assert set(workspace.get_change_kinds(turn)) == {"f", "d/e/new", "d/g", "d/e", "via_link", "d/via_proc", "hidden"}
    assert_restore_succeeds(workspace, "undo", session="agent")
    assert workspace.read_manifest() == manifest


def test_io_uring_is_reported_as_missing(workspace):
    workspace.mount()
    with start_interpreter(workspace) as run_code:
        assert run_code("libc.syscall(425, 1, bytes(120)); result = errno.errorcode[ctypes.get_errno()]") == "ENOSYS"


@pytest.mark.skipif(os.uname().machine != "x86_64", reason="the program is x86 machine code")
def test_32_bit_call_is_recorded(workspace):
    manifest = workspace.populate_and_mount("echo f > f")
    source = """
memory = mmap.mmap(-1, 4096, mmap.MAP_PRIVATE | mmap.MAP_32BIT, mmap.PROT_READ | mmap.PROT_WRITE | mmap.PROT_EXEC)
address = ctypes.addressof(ctypes.c_char.from_buffer(memory))
# push rbx; mov eax, 10 (unlink); mov ebx, path; int 0x80; pop rbx; ret
memory.write(bytes.fromhex(f'53 b80a000000 bb{(address + 15).to_bytes(4, 'little').hex()} cd80 5b c3') + b'f')
result = ctypes.CFUNCTYPE(ctypes.c_int)(address)()
"""
    with begin_turn(workspace), start_interpreter(workspace) as run_code:
        assert run_code(source) == 0
    assert workspace.read_manifest() == {}
    assert_restore_succeeds(workspace, "undo", session="agent")
    assert workspace.read_manifest() == manifest
