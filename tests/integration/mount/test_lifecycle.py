"""Mounting and unmounting, and the conditions under which they are refused."""

import fcntl
import os
import signal
import subprocess

import pytest
from support.assertions import assert_one_line_error, assert_restore_succeeds
from support.disks import is_mounted
from support.polling import wait_until
from support.workspace import TIMEOUT_SECONDS, TURNBACK_COMMAND

from turnback.client.lifecycle import mount_workspace, unmount_workspace
from turnback.processes.mount_users import describe_bypassing_processes
from turnback.protocol.errors import MountBusyError, MountRefusedError

pytestmark = pytest.mark.unprivileged


def assert_mount_fails(workspace, *arguments, **options):
    """Return the one-line error of `turnback mount`."""
    return assert_one_line_error(workspace.run_cli("mount", *arguments, expected_status=1, **options))


def test_mount_at_separate_directory_records_and_restores(workspace, tmp_path):
    workspace.run_shell("echo old > f")
    mountpoint = tmp_path / "a path, with: special\\characters"
    mountpoint.mkdir()
    workspace.run_cli("mount", "--at", mountpoint)
    try:
        with workspace.turn():
            (mountpoint / "f").write_text("new\n")
        assert not is_mounted(workspace.path)
        assert workspace.run_shell("cat f") == "new\n"
        subprocess.run([*TURNBACK_COMMAND, "-C", mountpoint, "restore", "start"], check=True, timeout=TIMEOUT_SECONDS)
        assert (mountpoint / "f").read_text() == workspace.run_shell("cat f") == "old\n"
    finally:
        workspace.run_cli("unmount")
    assert list(mountpoint.iterdir()) == []


@pytest.mark.parametrize(
    ("mountpoint", "expected_text"),
    [("work/d", "inside"), (".", "inside"), ("full", "not empty"), ("missing", "not exist"), ("full/f", "not a dir")],
)
def test_mount_at_invalid_directory_is_refused(workspace, tmp_path, mountpoint, expected_text):
    workspace.run_shell("mkdir d ../full; touch ../full/f")
    assert expected_text in assert_mount_fails(workspace, "--at", tmp_path / mountpoint)
    assert not list(workspace.home.glob("stores/*"))


def test_mount_with_store_inside_workspace_is_refused(workspace):
    env = workspace.env | {"TURNBACK_HOME": str(workspace.path / "s")}
    assert "TURNBACK_HOME" in assert_mount_fails(workspace, env=env)
    assert workspace.read_manifest() == {}


def test_mount_with_relative_home_succeeds(workspace, tmp_path):
    workspace.run_cli("mount", env=workspace.env | {"TURNBACK_HOME": "home"}, cwd=tmp_path)
    assert workspace.send_request("status")["mounted"]


def test_fusermount_error_is_reported(workspace, tmp_path):
    fake_fusermount = tmp_path / "fusermount3"
    fake_fusermount.write_text("#!/bin/sh\necho 'mount failed: Permission denied' >&2; exit 1")
    fake_fusermount.chmod(0o755)
    message = assert_mount_fails(workspace, env=workspace.env | {"PATH": f"{tmp_path}:{os.defpath}"})
    assert "Permission denied" in message
    assert "turnback doctor" in message
    assert not list(workspace.home.glob("stores/*"))


def test_path_entry_inside_workspace_is_not_searched_for_fusermount(workspace):
    workspace.run_shell("mkdir bin; printf '#!/bin/sh\\nexit 1' > bin/fusermount3; chmod +x bin/*")
    workspace.run_cli("mount", env=workspace.env | {"PATH": f"{workspace.path}/bin:{os.environ['PATH']}"})
    os.kill(workspace.send_request("status")["pid"], signal.SIGTERM)
    wait_until(lambda: not is_mounted(workspace.path))


def test_mount_at_another_directory_above_a_mount_is_refused(workspace, tmp_path):
    (inner_path := workspace.path / "inner").mkdir()
    (tmp_path / "view").mkdir()
    inner_mount = mount_workspace(str(inner_path))
    try:
        with pytest.raises(MountRefusedError, match="cannot nest"):
            mount_workspace(str(workspace.path), at=str(tmp_path / "view"))
    finally:
        unmount_workspace(inner_mount.client)


@pytest.mark.root
def test_other_file_system_inside_workspace_is_served_and_recorded(workspace):
    script = f"""
        cd "$0"; mkdir inner; mount -t tmpfs none inner; echo old > inner/f; echo top > top; cd /
        turnback() {{ {" ".join(TURNBACK_COMMAND)} -C "$0" "$@" >&2; }}
        turnback run -- sh -c 'echo new > inner/f; mv top inner/top; mv inner/f f; grep new f'
        turnback restore start; cd "$0"; find . -type f | sort; cat inner/f top"""
    command = ["unshare", "-m", "bash", "-ec", script, workspace.path]
    process = subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT_SECONDS)
    assert process.stdout == "./inner/f\n./top\nold\ntop\n", process.stderr


@pytest.mark.parametrize("set_lock", [fcntl.flock, fcntl.lockf])
def test_mount_while_file_is_locked_is_refused(workspace, set_lock):
    with open(workspace.path / "db", "w") as file:
        set_lock(file, fcntl.LOCK_EX)
        assert f"(pid {os.getpid()}) holds a lock on {file.name}" in assert_mount_fails(workspace)
        set_lock(file, fcntl.LOCK_UN)
        workspace.run_cli("mount")


def test_unmount_is_blocked_only_by_processes_on_the_mount(workspace):
    with subprocess.Popen(["cat"], cwd=workspace.path, stdin=subprocess.PIPE) as bypassing_process:
        workspace.mount()
        with subprocess.Popen(["cat"], cwd=workspace.path, stdin=subprocess.PIPE) as mount_user:
            assert describe_bypassing_processes(str(workspace.path), ()) == f"cat ({bypassing_process.pid})"
            with pytest.raises(MountBusyError, match=rf"in use by cat \(pid {mount_user.pid}\);"):
                workspace.unmount()
            mount_user.stdin.close()
        workspace.unmount()
        assert not is_mounted(workspace.path)


def test_mount_of_killed_daemon_is_removed(workspace):
    workspace.run_shell("echo old > f")
    workspace.mount().send_request("turn_begin", session="default")
    workspace.run_shell("echo new > f")
    os.kill(workspace.send_request("status")["pid"], signal.SIGKILL)
    wait_until(lambda: not is_mounted(workspace.path))
    assert_restore_succeeds(workspace.mount(), turn=0, session="default")
    assert workspace.run_shell("cat f") == "old\n"
