"""Recovery after SIGKILL and power loss. TURNBACK_TEST_KILLS and TURNBACK_TEST_POWER_CUTS set the numbers of seeds."""

import contextlib
import fcntl
import glob
import os
import random
import signal
import struct
import subprocess
import sys
import time

import pytest
from support import write_load
from support.assertions import assert_restore_succeeds
from support.disks import MIB, fill_disk, is_mounted, run_command
from support.polling import wait_until
from support.processes import kill_process, wait_for_only_child
from support.stores import get_disk_usage
from support.workspace import TIMEOUT_SECONDS, TURNBACK_COMMAND

from turnback.client.client import Client
from turnback.store.linux.files import closing_fd

pytestmark = pytest.mark.any_capture

KILL_COUNT = int(os.environ.get("TURNBACK_TEST_KILLS", 6))
POWER_CUT_COUNT = int(os.environ.get("TURNBACK_TEST_POWER_CUTS", 3))
# Stops all I/O immediately and discards the unwritten part of the journal. ext4 and XFS use the same values.
FS_IOC_SHUTDOWN = 0x8004587D
SHUTDOWN_FLAG_NO_LOG_FLUSH = 2


@contextlib.contextmanager
def run_write_load(workspace, seed, subdirectory="."):
    """Run two processes that change `subdirectory` at random during the block."""
    command = workspace.wrap_command(sys.executable, "-I", write_load.__file__, workspace.path / subdirectory)
    commands = [[*command, f"{seed}{suffix}"] for suffix in "ab"]
    writers = [subprocess.Popen(command, stdout=subprocess.PIPE) for command in commands]
    try:
        for writer in writers:
            assert writer.stdout.readline() == b"started\n"
        yield
    finally:
        for writer in writers:
            writer.terminate()
            writer.communicate(timeout=TIMEOUT_SECONDS)


def start_undo_command(workspace):
    return subprocess.Popen([*TURNBACK_COMMAND, "-C", workspace.path, "undo"], stderr=subprocess.DEVNULL)


def wait_until_unmounted(workspace):
    wait_until(lambda: not is_mounted(workspace.path))


def delete_files_and_history(workspace):
    """pytest retains temporary directories, and 200 seeds would fill gigabytes."""
    workspace.send_request("purge")
    workspace.run_shell("rm -r ./*")


@pytest.mark.parametrize("seed", [seed for seed in range(KILL_COUNT) if seed % 3 != 2])
@pytest.mark.both_captures
def test_daemon_killed_under_load_loses_nothing(workspace, seed):
    assert_kill_under_load_loses_nothing(workspace, seed)


@pytest.mark.parametrize("seed", range(2, KILL_COUNT, 3))
@pytest.mark.both_captures
def test_daemon_killed_under_load_with_store_on_other_device_loses_nothing(disks, tmp_path, seed):
    workspace = disks.create_workspace(tmp_path, disks.create_file_system("tmpfs", 2048))
    assert_kill_under_load_loses_nothing(workspace, seed)


def assert_kill_under_load_loses_nothing(workspace, seed):
    rng = random.Random(seed)
    write_load.populate_directory(workspace.path, rng)
    manifests = [workspace.read_manifest()]
    with workspace.mount().turn():
        workspace.run_shell("echo more >> d0/f0; echo new > d1/f5; mv d2/f1 d2/moved; rm d3/f0")
    manifests.append(workspace.read_manifest())
    workspace.send_request("turn_begin")
    daemon_pid = workspace.get_daemon_pid()
    with run_write_load(workspace, seed):
        for _ in range(rng.randint(1, 3)):
            workspace.send_request("call_begin")
            time.sleep(rng.uniform(0, 0.2))
        if seed % 2:  # `status` starts a checkpoint, which the kill may then interrupt
            with Client.find(str(workspace.path)).connect() as connection:
                connection.sendall(b'{"v": 1, "op": "status"}\n')
                time.sleep(rng.uniform(0, 0.05))
        kill_process(daemon_pid)
        if seed % 4:  # otherwise the next request races with the helper's removal of the mount
            wait_until_unmounted(workspace)
    if workspace.capture == "seccomp":
        workspace.mount()  # a daemon that a shim has restarted could exit while it replies
    assert workspace.send_request("status")["stopped"]
    scope, final_turn = {}, 2
    if workspace.capture == "seccomp":  # the load has continued under a new daemon, as outside changes
        with workspace.turn() as final_turn:
            # Writes to open files go on while there is no daemon, and recovery reports them as conflicts.
            scope = {"all": True, "force": True}
    manifests.append(workspace.read_manifest())
    assert workspace.send_request("check")["problems"] == []
    for turn_number, expected in ((1, manifests[1]), (0, manifests[0]), (final_turn, manifests[2])):
        assert_restore_succeeds(workspace, turn=turn_number, **scope)
        assert workspace.read_manifest() == expected
    delete_files_and_history(workspace)


@pytest.mark.both_captures
def test_crash_is_reported_once_by_next_command(workspace):
    workspace.mount().run_turn("echo a > a")
    kill_process(workspace.get_daemon_pid())
    wait_until_unmounted(workspace)
    assert (workspace.path / "a").read_text() == "a\n"
    assert "recording had stopped" in workspace.run_cli("log").stderr
    assert workspace.run_cli("log").stderr == ""
    assert workspace.mount().run_turn("echo b > b") == 2


@pytest.mark.fuse_only
def test_disconnected_mount_is_removed_when_helper_died_too(workspace):
    workspace.mount().send_request("turn_begin")
    workspace.run_shell("echo a > a")
    daemon_pid = workspace.get_daemon_pid()
    helper_pid = wait_for_only_child(daemon_pid)
    os.kill(daemon_pid, signal.SIGSTOP)  # so that it cannot restart the helper
    kill_process(helper_pid)
    kill_process(daemon_pid)
    assert is_mounted(workspace.path)
    assert workspace.run_cli_json("undo")["deleted"] == ["a"]
    assert not is_mounted(workspace.path)


@pytest.mark.fuse_only
def test_edit_after_crash_is_not_attributed_to_session(workspace):
    workspace.mount().send_request("turn_begin")
    workspace.run_shell("echo agent > a")
    kill_process(workspace.get_daemon_pid())
    wait_until_unmounted(workspace)
    time.sleep(0.05)  # longer than the file system's timestamp granularity
    (workspace.path / "a").write_text("user")
    assert [conflict["path"] for conflict in workspace.send_request("undo")["conflicts"]] == ["a"]


@pytest.mark.fuse_only
def test_recovery_deletes_unreferenced_blobs(workspace):
    path = workspace.path / "big"
    content = os.urandom(100 * MIB)
    path.write_bytes(content)
    for _ in range(3):
        workspace.mount().send_request("turn_begin")
        daemon_pid = workspace.get_daemon_pid()
        initial_names = os.listdir(workspace.blob_directory)
        with subprocess.Popen(["truncate", "-s0", path], stderr=subprocess.DEVNULL):
            wait_until(lambda initial_names=initial_names: os.listdir(workspace.blob_directory) != initial_names)
            kill_process(daemon_pid)
        assert_restore_succeeds(workspace, turn=0)
        assert path.read_bytes() == content
    assert get_disk_usage(workspace.blob_directory) < 101 * MIB


@pytest.mark.parametrize("mount_state", ["mounted", "unmounted"])
@pytest.mark.parametrize("next_operation", ["undo", "redo"])
def test_interrupted_undo_can_be_completed_or_reversed(workspace, mount_state, next_operation):
    initial_manifest = workspace.populate_and_mount(
        "for d in a b c; do mkdir $d; for i in $(seq 500); do echo $d$i > $d/$i; done; ln $d/1 $d/link; done"
    )
    workspace.run_turn("rm -r a b; mv c d; echo x > d/7")
    final_manifest = workspace.read_manifest()
    daemon_pid = workspace.get_daemon_pid()
    if mount_state == "unmounted":
        workspace.unmount()
    with start_undo_command(workspace) as undo_process:
        while not glob.glob(f"{workspace.backing_path}/[ab]/*"):
            assert undo_process.poll() is None
        kill_process(daemon_pid if mount_state == "mounted" else undo_process.pid)
    assert workspace.send_request("status")["interrupted"] == "undo"
    assert list(workspace.path.rglob(".turnback*")) == []
    assert_restore_succeeds(workspace, next_operation)
    assert workspace.read_manifest() == (initial_manifest if next_operation == "undo" else final_manifest)
    assert workspace.send_request("status")["interrupted"] is None
    if next_operation == "undo":
        assert_restore_succeeds(workspace, "redo")
        assert workspace.read_manifest() == final_manifest


@pytest.mark.parametrize("seed", range(KILL_COUNT // 2))
@pytest.mark.both_captures
def test_restore_killed_at_random_time_loses_nothing(workspace, seed):
    rng = random.Random(seed)
    write_load.populate_directory(workspace.path, rng)
    initial_manifest = workspace.read_manifest()
    with workspace.mount().turn(), run_write_load(workspace, seed):
        time.sleep(0.3)
    final_manifest = workspace.read_manifest()
    daemon_pid = workspace.get_daemon_pid()
    is_offline = seed % 2 == 1
    if is_offline:
        workspace.unmount()
    written_count = len(workspace.send_request("undo", dry_run=True)["written"])
    with start_undo_command(workspace) as undo_process:
        while not glob.glob(f"{workspace.backing_path}/*/.turnback*") and undo_process.poll() is None:
            pass
        time.sleep(rng.uniform(0, written_count / 3000))
        if is_offline:
            undo_process.kill()
        else:
            kill_process(daemon_pid)
    if seed % 4 < 2:
        assert_restore_succeeds(workspace, turn=0)
        assert workspace.read_manifest() == initial_manifest
    assert_restore_succeeds(workspace, turn=1)
    assert workspace.read_manifest() == final_manifest
    delete_files_and_history(workspace)


def simulate_power_loss(workspace, disk):
    daemon_pid = workspace.get_daemon_pid()
    with closing_fd(os.open(disk, os.O_RDONLY)) as fd:
        fcntl.ioctl(fd, FS_IOC_SHUTDOWN, struct.pack("I", SHUTDOWN_FLAG_NO_LOG_FLUSH))
    kill_process(daemon_pid)


def simulate_reboot(workspace, disk, file_system_type):
    """Mount a copy of the image, to which the shut-down file system cannot write."""
    wait_until_unmounted(workspace)
    image_copy = disk.with_suffix(".copy")
    run_command("cp", "--sparse=always", disk.with_suffix(".img"), image_copy)
    run_command("umount", "-l", disk)
    run_command("mount", "-o", "loop,nouuid" if file_system_type == "xfs" else "loop", image_copy, disk)
    image_copy.unlink()


def is_write_load_path(path):
    return path.startswith("load")


@pytest.mark.parametrize("seed", range(POWER_CUT_COUNT))
def test_power_loss_preserves_ended_turns_and_fsynced_changes(disks, seed):
    rng = random.Random(seed)
    file_system_type = "xfs" if seed % 2 else "ext4"
    disk = disks.create_file_system(file_system_type, 2048)
    workspace = disks.create_workspace(disk)
    (workspace.path / "load").mkdir()
    write_load.populate_directory(workspace.path / "load", rng)
    workspace.run_shell(
        "mkdir durable; cd durable; seq 9 > ended; seq 99 > synced; seq 500000 > deleted; seq 600000 > truncated"
    )
    initial_manifest = workspace.read_manifest(skip=is_write_load_path)
    run_command("sync", "-f", disk)
    workspace.mount()
    with run_write_load(workspace, seed, "load"):
        workspace.run_turn("cd durable; echo new > ended; rm deleted; : > truncated")
        workspace.send_request("turn_begin", session="agent")
        time.sleep(rng.uniform(0, 1.5))
        if seed % 3:
            workspace.run_shell("echo new > durable/synced; sync durable/synced", "agent")
        simulate_power_loss(workspace, disk)
    simulate_reboot(workspace, disk, file_system_type)
    assert 1 in workspace.get_turn_numbers()
    problems = workspace.send_request("check")["problems"]
    assert [problem for problem in problems if not is_write_load_path(problem["path"])] == []
    # The workspace files were not synced, so they can be older than their post-images. That requires `force`.
    assert_restore_succeeds(workspace, turn=0, session="agent", force=True)
    assert workspace.read_manifest(skip=is_write_load_path) == initial_manifest
    workspace.mount().run_turn("echo again > durable/ended")


@pytest.mark.parametrize("is_completed", [False, True])
@pytest.mark.fuse_only
def test_large_file_after_power_loss_is_restored_exactly_or_fails(disks, is_completed):
    disk = disks.create_file_system("ext4", 256)
    workspace = disks.create_workspace(disk)
    original = os.urandom(3 * MIB)
    (workspace.path / "big").write_bytes(original)
    run_command("sync", "-f", disk)
    workspace.mount().send_request("turn_begin")
    if not is_completed:
        fill_disk(disk / "filler", remaining_bytes=20 * MIB)  # low space prevents completion
    with open(workspace.path / "big", "r+b", buffering=0) as file:
        file.write(b"recorded")
        os.fsync(file.fileno())
    wait_until(lambda: not is_completed or get_disk_usage(workspace.store_path / "history.mdb") > len(original))
    workspace.send_request("status")
    with open(workspace.backing_path / "big", "r+b", buffering=0) as file:  # as a write whose record is lost
        os.pwrite(file.fileno(), b"unrecorded", 2 * MIB)
        os.fsync(file.fileno())
    simulate_power_loss(workspace, disk)
    simulate_reboot(workspace, disk, "ext4")
    (disk / "filler").unlink(missing_ok=True)
    failures = workspace.send_request("undo", force=True)["failed"]
    assert [failure["code"] for failure in failures] == ([] if is_completed else ["content_unverifiable"])
    assert ((workspace.path / "big").read_bytes() == original) == is_completed


@pytest.mark.parametrize(
    "tail", [bytes(4096), b"\xff" * 5, random.Random(0).randbytes(300)], ids=["zeros", "short", "random"]
)
@pytest.mark.both_captures
def test_torn_intent_log_tail_is_ignored(workspace, tail):
    workspace.mount().run_turn("echo a > a")
    kill_process(workspace.get_daemon_pid())
    log_directory = workspace.store_path / "log"
    last_segment = max(log_directory.iterdir(), key=lambda path: int(path.name), default=log_directory / "999")
    with open(last_segment, "ab") as segment:
        segment.write(tail)
    assert assert_restore_succeeds(workspace, turn=0)["deleted"] == ["a"]
