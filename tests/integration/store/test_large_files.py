"""The cost of a pre-image depends on the size of the change, measured by store size and the daemon's I/O counters."""

import itertools
import os
import threading

import pytest
from support.assertions import assert_restore_succeeds
from support.disks import MIB, get_free_bytes, run_command
from support.polling import wait_until
from support.processes import read_proc_counter
from support.stores import get_disk_usage

pytestmark = pytest.mark.any_capture

GIB = 1 << 30
MUTATION_SCRIPTS = {
    "append": "echo more >> big",
    "one byte": "printf X | dd of=big bs=1 seek=5000000 conv=notrunc status=none",
    "chmod": "chmod 600 big",
    "rename": "mv big moved",
    "delete": "rm big",
}
DISK_LAYOUTS = ["ext4", "xfs", "separate devices"]


def create_workspace(disks, disk_layout):
    """Return a workspace whose store is on the same ext4 or XFS, or on a separate device."""
    disk = disks.create_file_system("xfs" if disk_layout == "xfs" else "ext4", 1024)
    store_disk = disks.create_file_system("tmpfs", 512) if disk_layout == "separate devices" else None
    return disks.create_workspace(disk, store_disk)


def create_huge_sparse_file(path):
    """Create a 2 GiB file with 16 MiB of data at each end."""
    with open(path, "wb") as file:
        for offset in (0, 2 * GIB - 16 * MIB):
            file.seek(offset)
            file.write(os.urandom(16 * MIB))


def read_size_and_ends(path):
    with open(path, "rb") as file:
        size = os.fstat(file.fileno()).st_size
        return size, file.read(17 * MIB), os.pread(file.fileno(), 17 * MIB, size - 17 * MIB)


@pytest.mark.parametrize("disk_layout", DISK_LAYOUTS)
@pytest.mark.fuse_only
def test_small_change_to_huge_file_copies_nothing(disks, disk_layout):
    workspace = create_workspace(disks, disk_layout)
    path = workspace.path / "big"
    create_huge_sparse_file(path)
    original = read_size_and_ends(path)
    daemon_pid = workspace.mount().get_daemon_pid()
    for name, script in MUTATION_SCRIPTS.items():
        initial_store_bytes = workspace.send_request("status")["store_bytes"]
        initial_written_bytes = read_proc_counter(daemon_pid, "io", "wchar")
        workspace.run_turn(script)
        added_bytes = workspace.send_request("status")["store_bytes"] - initial_store_bytes
        assert added_bytes < (34 * MIB if name == "delete" else MIB), name
        if (name, disk_layout) != ("delete", "separate devices"):
            assert read_proc_counter(daemon_pid, "io", "wchar") - initial_written_bytes < MIB, name
        assert_restore_succeeds(workspace, "undo")
        assert read_size_and_ends(path) == original, name
        assert get_disk_usage(path) < 34 * MIB, name


@pytest.mark.fuse_only
def test_deleting_recently_written_file_links_its_inode_into_store(workspace):
    workspace.mount().run_turn("head -c 5000000 /dev/urandom > big")
    inode = (workspace.path / "big").stat().st_ino
    workspace.run_turn("echo more >> big; rm big")
    assert [path.stat().st_ino for path in workspace.blob_directory.iterdir()] == [inode]


def test_copy_on_xfs_is_a_reflink(disks):
    workspace = create_workspace(disks, "xfs")
    workspace.run_shell("head -c 100000000 /dev/urandom > big; ln big ../external_link")
    workspace.mount()
    run_command("sync", "-f", workspace.home)
    initial_free_bytes = get_free_bytes(workspace.home)
    workspace.run_turn("rm big")
    assert_restore_succeeds(workspace, turn=0)
    run_command("sync", "-f", workspace.home)
    assert initial_free_bytes - get_free_bytes(workspace.home) < 2 * MIB
    workspace.run_shell("cmp big ../external_link")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("script", "turn_count"),
    [
        ("cat {source} > state", 100),
        ("cp {source} new; mv new state", 10),
        ("dd if={source} of=state bs=1M conv=notrunc", 5),
    ],
    ids=["truncate", "replace", "in place"],
)
def test_rewriting_same_content_stores_one_copy(disks, script, turn_count):
    disk = disks.create_file_system("tmpfs", 1024)
    workspace = disks.create_workspace(disk)
    source = disk / "source"
    source.write_bytes(os.urandom(36_000_000))
    workspace.run_shell(f"cp {source} state")
    empty_store_bytes = workspace.mount().send_request("status")["store_bytes"]
    for _ in range(turn_count):
        workspace.run_turn(script.format(source=source))
    wait_until(lambda: get_disk_usage(workspace.store_path) - empty_store_bytes < 40_000_000)
    workspace.run_turn(": > state")
    assert_restore_succeeds(workspace, turn=1)
    workspace.run_shell(f"cmp state {source}")


def test_daemon_memory_is_independent_of_file_size(disks):
    workspace = disks.create_workspace(disks.create_file_system("tmpfs", 1024), disks.create_file_system("tmpfs", 1024))
    workspace.run_shell("head -c 300000000 <(yes) > big")
    workspace.mount().run_turn("touch warm")
    daemon_pid = workspace.get_daemon_pid()
    initial_peak_kibibytes = read_proc_counter(daemon_pid, "status", "VmHWM")
    workspace.run_turn("rm big")
    assert_restore_succeeds(workspace, turn=1)
    assert workspace.send_request("check")["problems"] == []
    assert (workspace.path / "big").stat().st_size == 300_000_000
    assert read_proc_counter(daemon_pid, "status", "VmHWM") - initial_peak_kibibytes < 20_000


@pytest.mark.parametrize("write_route", ["mount", "backing directory", "external link"])
@pytest.mark.parametrize("disk_layout", DISK_LAYOUTS)
@pytest.mark.fuse_only
def test_write_after_unlink_does_not_modify_blob(disks, disk_layout, write_route):
    workspace = create_workspace(disks, disk_layout)
    path = workspace.path / "big"
    external_link = workspace.path.parent / "external_link"
    content = os.urandom(3 * MIB)
    path.write_bytes(content)
    if write_route == "external link":
        os.link(path, external_link)
    workspace.mount()
    with workspace.turn():
        if write_route == "external link":
            path.unlink()
            external_link.write_bytes(b"altered")
        else:
            root = workspace.path if write_route == "mount" else workspace.backing_path
            with open(root / "big", "r+b", buffering=0) as file:
                path.unlink()
                file.write(b"altered")
                assert os.pread(file.fileno(), 9, 0) == b"altered" + content[7:9]
    assert_restore_succeeds(workspace, turn=0)
    assert path.read_bytes() == content


@pytest.mark.fuse_only
def test_file_unlinked_during_writes_is_copied_consistently(disks):
    workspace = create_workspace(disks, "separate devices")
    path = workspace.path / "big"
    content = os.urandom(60 * MIB)
    path.write_bytes(content)
    workspace.mount()
    started = threading.Event()
    stop_requested = threading.Event()

    def write_continuously():
        with open(path, "r+b", buffering=0) as file:
            for index in itertools.count():
                os.pwrite(file.fileno(), b"modified", index * 65536 % len(content))
                os.pwrite(file.fileno(), b"tail", len(content) + 4 * index)
                started.set()
                if stop_requested.is_set():
                    return

    with workspace.turn():
        writer_thread = threading.Thread(target=write_continuously)
        writer_thread.start()
        try:
            assert started.wait(30)
            path.unlink()
        finally:
            stop_requested.set()
            writer_thread.join()
    assert_restore_succeeds(workspace, turn=0)
    assert path.read_bytes() == content


def test_unmodified_files_are_never_read(disks):
    workspace = disks.create_workspace(disks.create_file_system("tmpfs", 256))
    create_huge_sparse_file(workspace.path / "big")
    workspace.run_shell("mkdir many; cd many; seq 20000 | xargs touch; cd ..; touch -a -d 2001-01-01 big many")
    workspace.mount().run_turn("echo a > a")
    assert_restore_succeeds(workspace, turn=0)
    workspace.unmount()
    assert all((workspace.path / name).stat().st_atime < 1e9 for name in ("big", "many"))


def test_arbitrary_names_and_contents_are_restored(workspace):
    contents_by_name = {
        "日本語".encode(): b"a\r\nb\r\n",
        b"new\nline": b"",
        b"-rf": bytes(range(256)),
        b"\xff\xfe": bytes(2 * MIB),
        b"/".join([b"d" * 250] * 12): bytes(70_000),
    }
    for name, content in contents_by_name.items():
        path = workspace.path / os.fsdecode(name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
    initial_manifest = workspace.read_manifest()
    workspace.mount().run_turn("rm -r ./*")
    workspace.unmount()
    assert_restore_succeeds(workspace, turn=0)
    assert workspace.read_manifest() == initial_manifest
