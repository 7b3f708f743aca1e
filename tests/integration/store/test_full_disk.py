"""ENOSPC, on small real file systems that are filled to the last block."""

import concurrent.futures
import errno
import mmap
import os
import random
import subprocess
import sys
import time

import pytest
from support import write_load
from support.assertions import assert_restore_succeeds
from support.disks import MIB, fill_disk, get_free_bytes
from support.processes import read_proc_counter
from support.stores import get_disk_usage

from turnback.store.linux.files import closing_fd


@pytest.fixture(params=["ext4", "tmpfs"])
def store_disk(request, disks):
    return disks.create_file_system(request.param, 64)


@pytest.fixture
def workspace(disks, tmp_path, store_disk):
    """A workspace whose store, but not its files, is on `store_disk`."""
    return disks.create_workspace(tmp_path, store_disk)


def run_rewrite_turn(workspace, name_prefix, file_bytes, file_count=1):
    """Overwrite files with incompressible data in one turn. Return the turn number."""
    with workspace.turn() as turn_number:
        for index in range(file_count):
            (workspace.path / f"{name_prefix}{index}").write_bytes(os.urandom(file_bytes))
    return turn_number


def expect_enospc():
    return pytest.raises(OSError, check=lambda error: error.errno == errno.ENOSPC)


@pytest.mark.parametrize(("file_bytes", "file_count"), [(8 * MIB, 1), (200_000, 40)], ids=["large", "small"])
def test_full_store_evicts_oldest_turns_first(workspace, file_bytes, file_count):
    workspace.mount()
    manifests = {run_rewrite_turn(workspace, "f", file_bytes, file_count): workspace.read_manifest() for _ in range(14)}
    retained_turns = workspace.get_turn_numbers()
    [dropped_entry] = workspace.send_request("status")["dropped"]
    assert dropped_entry["kind"] == ("large_content" if file_count == 1 else "records")
    assert dropped_entry["first_turn"] <= 2 and dropped_entry["last_turn"] <= 11
    assert retained_turns == list(range(retained_turns[0], 15))
    assert len(retained_turns) >= 3
    assert workspace.send_request("check")["problems"] == []
    # Free pages in the database become available to the log only between restores, so several may be needed.
    assert any(not workspace.send_request("restore", turn=13)["failed"] for _ in range(20))
    assert workspace.read_manifest() == manifests[13]


def test_mutation_without_space_for_pre_image_fails_until_space_is_freed(workspace, store_disk):
    initial_manifest = workspace.populate_and_mount(
        "git init -q; head -c 900000 /dev/urandom > small; head -c 9000000 /dev/urandom > large"
    )
    workspace.send_request("turn_begin")
    (workspace.store_path / "reserve").unlink()
    fill_disk(store_disk / "filler")
    for name in ("small", "large"):
        with expect_enospc():
            (workspace.path / name).write_bytes(b"")
        with expect_enospc():
            (workspace.path / name).unlink()
    assert "No space" in workspace.run_shell("! git add small 2>&1")
    assert workspace.read_manifest() == initial_manifest
    (store_disk / "filler").unlink()
    workspace.run_shell("git add small; rm small large")
    assert_restore_succeeds(workspace, turn=0)
    manifest = workspace.read_manifest(skip=lambda path: path.startswith(".git/objects"))
    assert manifest.items() <= initial_manifest.items()
    assert (workspace.path / "large").exists()


def test_pre_image_that_cannot_fit_evicts_nothing(workspace):
    (workspace.path / "huge").write_bytes(os.urandom(45 * MIB))
    workspace.mount()
    for _ in range(3):
        run_rewrite_turn(workspace, "old", 2 * MIB)
    run_rewrite_turn(workspace, "f", 25 * MIB)
    run_rewrite_turn(workspace, "f", 10)
    with workspace.turn(), expect_enospc():
        (workspace.path / "huge").unlink()
    assert workspace.get_turn_numbers() == [1, 2, 3, 4, 5, 6]


def test_unattributed_deletion_succeeds_without_space_for_pre_image(workspace):
    (workspace.path / "huge").write_bytes(b"x" * 100 * MIB)
    workspace.mount().run_turn("echo a > a")
    (workspace.path / "huge").unlink()
    assert workspace.send_request("undo", all=True)["failed"][0]["code"] == "content_dropped"
    assert assert_restore_succeeds(workspace, turn=0, session="agent")["deleted"] == ["a"]


def test_concurrent_writers_waiting_for_space_all_succeed(workspace):
    paths = [workspace.path / f"w{index}" for index in range(4)]
    for path in paths:
        path.write_bytes(os.urandom(3 * MIB))
    workspace.mount()
    while get_free_bytes(workspace.home) > 6 * MIB:
        run_rewrite_turn(workspace, "f", 4 * MIB)
    with workspace.turn(), concurrent.futures.ThreadPoolExecutor() as pool:
        list(pool.map(lambda path: os.truncate(path, 0), paths))
    assert len(workspace.get_turn_numbers()) > 5


@pytest.mark.parametrize("mount_state", ["mounted", "unmounted"])
@pytest.mark.parametrize("operation", ["gc", "purge", "status", "check"])
def test_maintenance_on_full_disk_succeeds(workspace, store_disk, operation, mount_state):
    workspace.mount()
    for _ in range(3):
        run_rewrite_turn(workspace, "f", 500_000, 10)
    if mount_state == "unmounted":
        workspace.unmount()
    fill_disk(store_disk / "filler")
    workspace.send_request(operation)
    assert (get_disk_usage(workspace.store_path / "history.mdb") < MIB) == (operation == "purge")


def test_gc_succeeds_after_background_maintenance_raced_with_disk_filler(workspace, store_disk):
    workspace.mount()
    for _ in range(3):
        run_rewrite_turn(workspace, "f", 500_000, 10)
    deadline = time.monotonic() + 2.5  # covers the periodic sync and the maintenance after it
    while time.monotonic() < deadline:
        fill_disk(store_disk / "filler")
    workspace.send_request("gc")
    assert workspace.send_request("check")["problems"] == []


@pytest.mark.parametrize("file_system_type", ["ext4", "tmpfs", "xfs"])
@pytest.mark.parametrize(("file_bytes", "file_count"), [(10 * MIB, 2), (100_000, 200)], ids=["large", "small"])
def test_deletion_on_disk_shared_with_store_frees_space(disks, file_system_type, file_bytes, file_count):
    disk = disks.create_file_system(file_system_type, 320 if file_system_type == "xfs" else 64)
    workspace = disks.create_workspace(disk)
    for index in range(file_count):
        (workspace.path / f"unused{index}").write_bytes(os.urandom(file_bytes))
    workspace.mount().run_turn("echo a > a")
    (workspace.store_path / "reserve").unlink()
    fill_disk(disk / "filler")
    workspace.run_shell("rm unused*; head -c 15000000 /dev/urandom > new")
    assert assert_restore_succeeds(workspace, turn=0, session="agent")["deleted"] == ["a"]


@pytest.mark.parametrize("file_system_type", ["ext4", "tmpfs"])
@pytest.mark.parametrize("mode", ["wb", "ab"])
def test_space_freed_by_deletion_is_available_to_next_write(disks, tmp_path, file_system_type, mode):
    disk = disks.create_file_system(file_system_type, 64)
    workspace = disks.create_workspace(disk, tmp_path)
    data = os.urandom(500_000)
    for index in range(10):
        (workspace.path / f"unused{index}").write_bytes(data * 2)
    workspace.mount()
    with open(workspace.path / "new", mode, buffering=0) as file:
        for index in range(10):
            fill_disk(disk / "filler")
            os.unlink(workspace.path / f"unused{index}")
            assert file.write(data) == len(data)
    assert (workspace.path / "new").read_bytes() == data * 10


def test_continuous_deletions_do_not_delay_enospc(disks, tmp_path):
    disk = disks.create_file_system("tmpfs", 16)
    workspace = disks.create_workspace(disk, tmp_path).mount()
    delete_loop = "import os\nwhile True: os.mknod('empty'); os.unlink('empty'); os.write(1, b'.')"
    fill_disk(disk / "filler")
    with subprocess.Popen([sys.executable, "-c", delete_loop], cwd=workspace.path, stdout=subprocess.PIPE) as deleter:
        try:
            assert deleter.stdout.read(10)
            assert "No space" in workspace.run_shell("! timeout 5 dd if=/dev/zero of=new count=1 2>&1")
            assert deleter.poll() is None
        finally:
            deleter.kill()


def test_write_that_partly_fits_is_short(disks, tmp_path):
    disk = disks.create_file_system("tmpfs", 16)
    workspace = disks.create_workspace(disk, tmp_path).mount()
    data = os.urandom(16 * mmap.PAGESIZE)
    fill_disk(disk / "filler", remaining_bytes=len(data) // 2)
    with open(workspace.path / "new", "wb", buffering=0) as file:
        assert file.write(data) == len(data) // 2
    assert (workspace.path / "new").read_bytes() == data[: len(data) // 2]


def test_mmap_pages_that_partly_fit_fail_msync(disks, tmp_path):
    disk = disks.create_file_system("tmpfs", 16)
    workspace = disks.create_workspace(disk, tmp_path).mount()
    size = 16 * mmap.PAGESIZE
    with open(workspace.path / "sparse", "w+b") as file:
        file.truncate(size)
        with mmap.mmap(file.fileno(), size) as mapping:
            fill_disk(disk / "filler", remaining_bytes=size // 2)
            mapping[:] = os.urandom(size)
            with expect_enospc():
                mapping.flush()
    (disk / "filler").unlink()
    daemon_pid = workspace.get_daemon_pid()
    initial_read_count = read_proc_counter(daemon_pid, "io", "syscr")
    workspace.send_request("turn_begin")
    # The boundary must not keep polling for the pages whose write failed.
    assert read_proc_counter(daemon_pid, "io", "syscr") - initial_read_count < 500


def test_unattributed_pre_images_are_dropped_before_any_turn(disks):
    workspace = disks.create_workspace(disks.create_file_system("ext4", 64))
    workspace.run_shell("head -c 30000000 /dev/urandom > unused; head -c 3000000 /dev/urandom > needed")
    expected_content = (workspace.path / "needed").read_bytes()
    workspace.mount().run_turn("rm needed")
    workspace.run_turn("touch other")
    workspace.run_shell("rm unused; head -c 35000000 /dev/urandom > new")
    assert_restore_succeeds(workspace, turn=0, session="agent")
    assert (workspace.path / "needed").read_bytes() == expected_content


def test_full_workspace_disk_evicts_nothing_from_store_on_other_disk(disks, tmp_path):
    workspace = disks.create_workspace(disks.create_file_system("tmpfs", 16), tmp_path)
    workspace.run_shell("seq 1000 > deleted")
    workspace.mount().run_shell("rm deleted; ! head -c 20000000 /dev/zero > big; rm big")
    assert assert_restore_succeeds(workspace, "undo", all=True)["written"] == ["deleted"]


def test_restore_without_space_changes_no_file_and_can_be_repeated(disks, tmp_path):
    disk = disks.create_file_system("tmpfs", 16)
    workspace = disks.create_workspace(disk, tmp_path)
    initial_manifest = workspace.populate_and_mount("head -c 5000000 /dev/urandom > big")
    workspace.run_turn("echo short > big")
    final_manifest = workspace.read_manifest()
    fill_disk(disk / "filler", remaining_bytes=MIB)
    failure = workspace.send_request("restore", turn=0)["failed"][0]
    assert failure["code"] == "os_error"
    assert os.strerror(errno.ENOSPC) in failure["reason"]
    assert workspace.read_manifest() == final_manifest
    (disk / "filler").unlink()
    assert_restore_succeeds(workspace, turn=0)
    assert workspace.read_manifest() == initial_manifest


@pytest.mark.parametrize("seed", range(int(os.environ.get("TURNBACK_TEST_FULL_DISKS", 3))))
def test_mutations_that_succeed_on_full_disk_can_be_reverted(disks, seed):
    rng = random.Random(seed)
    disk = disks.create_file_system("tmpfs" if seed % 2 else "ext4", 160)
    workspace = disks.create_workspace(disk)
    write_load.populate_directory(workspace.path, rng)
    fill_disk(disk / "filler", remaining_bytes=rng.randrange(4, 30) * MIB)
    workspace.mount()
    for _ in range(5):
        manifest_before_turn = workspace.read_manifest()
        with workspace.turn() as turn_number, closing_fd(os.open(workspace.path, os.O_PATH)) as root_fd:
            for _ in range(150):
                try:
                    write_load.apply_random_change(root_fd, rng)
                except OSError as error:
                    assert error.errno in (errno.ENOSPC, *write_load.EXPECTED_ERRNOS)
    if seed % 4 < 2:
        workspace.unmount()
    (disk / "filler").unlink()
    assert workspace.send_request("check")["problems"] == []
    assert_restore_succeeds(workspace, "revert", turn=turn_number)
    assert workspace.read_manifest() == manifest_before_turn
