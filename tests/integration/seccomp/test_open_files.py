"""Writes are not suspended, so a file is saved for every step during which it is open or mapped."""

import errno
import subprocess

import pytest
from support.assertions import assert_restore_succeeds, restore_and_get_conflict_codes
from support.disks import run_command
from support.interpreter import begin_turn, start_interpreter
from support.polling import wait_until
from support.processes import kill_process
from support.workspace import TIMEOUT_SECONDS, TURNBACK_COMMAND

from turnback.store.linux.files import get_disk_usage

pytestmark = [pytest.mark.seccomp_only, pytest.mark.unprivileged]

LARGE_BYTES = 8 << 20
WRITERS = {
    "descriptor": ("fd = os.open('f', os.O_WRONLY)", "os.pwrite(fd, b'{}', 0)"),
    "append": ("fd = os.open('f', os.O_WRONLY | os.O_APPEND)", "os.write(fd, b'{}')"),
    "mapping": ("fd = os.open('f', os.O_RDWR); m = mmap.mmap(fd, 0, trackfd=False); os.close(fd)", "m[:1] = b'{}'"),
}


def assert_every_turn_is_restorable(workspace, manifests_by_turn):
    for turn, manifest in reversed(manifests_by_turn.items()):
        assert_restore_succeeds(workspace, turn=turn, session="agent")
        assert workspace.read_manifest() == manifest, turn


@pytest.mark.parametrize("size", [100, LARGE_BYTES])
@pytest.mark.parametrize("writer", WRITERS)
def test_file_open_across_turns_has_a_version_for_each(workspace, writer, size):
    assert_open_file_has_a_version_for_each_turn(workspace, writer, size)


@pytest.mark.parametrize("file_system_type", ["tmpfs", "overlay"])
def test_mapping_that_no_mtime_or_lease_shows_has_a_version_for_each_turn(disks, file_system_type):
    disk = store_disk = disks.create_file_system("tmpfs", 64)
    if file_system_type == "overlay":
        layers = {name: disk / name for name in ("lowerdir", "upperdir", "workdir")}
        for directory in (*layers.values(), disk := disk / "merged"):
            directory.mkdir()
        options = ",".join(f"{name}={path}" for name, path in layers.items())
        run_command("mount", "-t", "overlay", "-o", options, "overlay", disk)
    assert_open_file_has_a_version_for_each_turn(disks.create_workspace(disk, store_disk), "mapping", 100)


def assert_open_file_has_a_version_for_each_turn(workspace, writer, size):
    manifests = {0: workspace.populate_and_mount(f"head -c {size} /dev/urandom > f")}
    open_source, write_source = WRITERS[writer]
    with start_interpreter(workspace) as run_code:
        for source in (open_source, write_source.format("a"), write_source.format("b"), "", write_source.format("c")):
            with begin_turn(workspace) as turn:
                run_code(source)
            manifests[turn] = workspace.read_manifest()
        assert [turn for turn in range(1, 6) if workspace.get_change_kinds(turn)] == [2, 3, 5]
    assert_every_turn_is_restorable(workspace, manifests)


@pytest.mark.parametrize("size", [100, LARGE_BYTES])
def test_open_file_that_is_renamed_and_linked_is_followed(workspace, size):
    manifests = {0: workspace.populate_and_mount(f"mkdir d; head -c {size} /dev/urandom > d/f; echo old > d/g")}
    changes = [
        "fd = os.open('d/f', os.O_WRONLY)",
        "os.rename('d/f', 'd/g')",
        "os.rename('d', 'e')",
        "os.link('e/g', 'h')",
        "os.chmod('h', 0o600)",
        "os.unlink('e/g')",
        "os.rename('h', '../h')",
    ]
    with start_interpreter(workspace) as run_code:
        for change in changes:
            with begin_turn(workspace) as turn:
                run_code(f"{change}; os.write(fd, b'{turn}')")
            manifests[turn] = workspace.read_manifest()
    assert_every_turn_is_restorable(workspace, manifests)


def test_descriptor_inherited_by_a_job_is_recorded_after_its_opener_has_exited(workspace):
    manifests = {0: workspace.populate_and_mount("echo 0 > f; mkfifo ../start ../done")}
    workspace.run_turn("exec 3>> f; (read < ../start; echo 1 >&3; exec 3>&-; echo > ../done) > /dev/null 2>&1 &")
    manifests[1] = workspace.read_manifest()
    workspace.run_turn("echo > ../start; read < ../done")
    assert workspace.get_change_kinds(2) == {"f": "modified"}
    assert_every_turn_is_restorable(workspace, manifests)


def test_redirected_output_of_a_run_is_undone(workspace):
    (workspace.path / "log").write_text("old\n")
    with open(workspace.path / "log", "a") as log_file:
        command = [*TURNBACK_COMMAND, "-C", workspace.path, "run", "--capture", "seccomp", "--", "echo", "new"]
        subprocess.run(command, stdout=log_file, stderr=subprocess.DEVNULL, check=True, timeout=TIMEOUT_SECONDS)
    assert (workspace.path / "log").read_text() == "old\nnew\n"
    workspace.run_cli("undo")
    assert (workspace.path / "log").read_text() == "old\n"


def test_unwritten_open_file_does_not_count_as_a_change_of_its_turn(workspace):
    manifest = workspace.populate_and_mount("echo f > f")
    with start_interpreter(workspace) as run_code:
        with begin_turn(workspace):
            run_code("fd = os.open('f', os.O_RDWR); os.mkdir('d')")
        with begin_turn(workspace):
            pass
        assert assert_restore_succeeds(workspace, "undo", session="agent")["deleted"] == ["d"]
        with begin_turn(workspace):
            run_code("os.write(fd, b'x')")
    assert_restore_succeeds(workspace, "undo", session="agent")
    assert workspace.read_manifest() == manifest


def test_other_process_writing_after_the_close_is_a_conflict(workspace):
    workspace.populate_and_mount("echo f > f")
    with (
        open(workspace.path / "f", "a") as outside_file,
        start_interpreter(workspace) as run_code,
        begin_turn(workspace) as turn,
    ):
        run_code("with open('f', 'a') as file: file.write('agent')")
        workspace.get_change_kinds(turn)
        outside_file.write("user")
        outside_file.close()
    assert list(restore_and_get_conflict_codes(workspace, "undo", session="agent")) == ["f"]
    assert (workspace.path / "f").read_text() == "f\nagentuser"


@pytest.mark.parametrize("agent_writes", [False, True])
def test_other_process_writing_while_the_file_is_open_is_a_conflict(workspace, agent_writes):
    workspace.populate_and_mount("echo f > f")
    with start_interpreter(workspace) as run_code, begin_turn(workspace) as turn:
        run_code("fd = os.open('f', os.O_WRONLY | os.O_APPEND); os.mkdir('d')")
        workspace.get_change_kinds(turn)
        run_code("os.write(fd, b'agent')" if agent_writes else "os.fchmod(fd, 0o600)")
        with open(workspace.path / "f", "a") as outside_file:
            outside_file.write("user")
        workspace.get_change_kinds(turn)
        run_code("os.close(fd)")
    assert list(restore_and_get_conflict_codes(workspace, "undo", session="agent")) == ["f"]
    assert (workspace.path / "f").read_text().endswith("user")
    assert_restore_succeeds(workspace, turn=0, session="agent", force=True)
    assert (workspace.path / "f").read_text() == "f\n"


def test_file_closed_by_one_of_two_recorded_writers_is_undone(workspace):
    manifest = workspace.populate_and_mount("echo f > f")
    with start_interpreter(workspace) as run_code, begin_turn(workspace) as turn:
        for source in ("a = open('f', 'ab', 0); a.write(b'a')", "open('f', 'ab', 0).write(b'b')", "a.close()"):
            run_code(source)
            workspace.get_change_kinds(turn)
    assert_restore_succeeds(workspace, "undo", session="agent")
    assert workspace.read_manifest() == manifest


def test_file_open_in_two_sessions_is_undone_by_neither(workspace):
    workspace.populate_and_mount("echo f > f")
    with (
        begin_turn(workspace, "a"),
        begin_turn(workspace, "b"),
        start_interpreter(workspace, "a") as run_in_a,
        start_interpreter(workspace, "b") as run_in_b,
    ):
        for run_code in (run_in_a, run_in_b):
            run_code("fd = os.open('f', os.O_WRONLY | os.O_APPEND)")
        run_in_a("os.write(fd, b'a')")
    assert list(restore_and_get_conflict_codes(workspace, "undo", session="b")) == ["f"]
    assert (workspace.path / "f").read_text() == "f\na"


def test_large_file_changed_in_many_runs_takes_its_size_once(workspace):
    workspace.run_shell(f"head -c {LARGE_BYTES} /dev/urandom > f")
    manifest = workspace.read_manifest()
    for index in range(4):
        script = f"echo {index} | dd of=f bs=1M seek={index} conv=notrunc; echo {index} >> f"
        workspace.run_cli("run", "--session", "agent", "--", "sh", "-c", script)
    assert get_disk_usage(workspace.blob_directory) < 1.1 * LARGE_BYTES
    workspace.run_cli("check")
    assert_restore_succeeds(workspace, turn=0, session="agent")
    assert workspace.read_manifest() == manifest


def test_write_to_open_file_is_undone_after_the_daemon_was_killed(workspace):
    manifest = workspace.populate_and_mount("echo f > f; echo g > g")
    with start_interpreter(workspace) as run_code:
        with begin_turn(workspace):
            run_code("fd = os.open('f', os.O_WRONLY)")
        workspace.send_request("turn_begin", session="agent", marker="TURNBACK_SESSION=agent")
        run_code("os.write(fd, b'x'); os.unlink('g')")
        daemon_pid = workspace.get_daemon_pid()
        kill_process(daemon_pid)
        run_code("os.mkdir('d')")
        assert wait_until(workspace.get_daemon_pid) != daemon_pid
        workspace.mount()  # or the restarted daemon would exit with the interpreter
        with begin_turn(workspace):
            run_code("os.write(fd, b'y')")
    assert_restore_succeeds(workspace, turn=0, all=True, dry_run_first=False)
    assert workspace.read_manifest() == manifest


def test_large_file_that_does_not_fit_in_the_store_cannot_be_opened_for_writing(disks):
    workspace = disks.create_workspace(disks.create_file_system("tmpfs", 64), disks.create_file_system("tmpfs", 16))
    manifest = workspace.populate_and_mount("head -c 20M /dev/urandom > f")
    with begin_turn(workspace), start_interpreter(workspace) as run_code:
        assert run_code("libc.open(b'f', os.O_WRONLY | os.O_TRUNC); result = ctypes.get_errno()") == errno.ENOSPC
        run_code("os.mkdir('d')")
    assert_restore_succeeds(workspace, "undo", session="agent")
    assert workspace.read_manifest() == manifest
