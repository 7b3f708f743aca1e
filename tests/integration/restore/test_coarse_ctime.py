"""Where ctime is coarse, an out-of-band write can leave a file's stat signature unchanged. It is still detected."""

import os

import pytest
from support.assertions import assert_restore_succeeds, restore_and_get_conflict_codes

NAMES = [f"file{index}" for index in range(10)]  # several, so that most writes share a tick with the previous one


@pytest.fixture
def coarse_workspace(disks):
    workspace = disks.create_workspace(disks.create_file_system("ext4_coarse", 64))
    for name in NAMES:
        (workspace.path / name).write_bytes(b"\0old")
    return workspace.mount()


def overwrite_file(path, data, offset=0):
    with open(path, "r+b") as file:
        os.pwrite(file.fileno(), data, offset)


@pytest.mark.parametrize("moment", ["during_turn", "between_writes", "after_turn", "before_recorded_write"])
def test_undo_conflicts_with_out_of_band_write_in_same_tick(coarse_workspace, moment):
    workspace = coarse_workspace

    def overwrite_files(root, data, offset):
        for name in NAMES:
            overwrite_file(root / name, data, offset)

    with workspace.turn():
        overwrite_files(workspace.path, b"A", 1)
        if moment in ("during_turn", "between_writes"):
            overwrite_files(workspace.backing_path, b"U", 3)
        if moment == "between_writes":
            overwrite_files(workspace.path, b"A", 2)
    if moment in ("after_turn", "before_recorded_write"):
        overwrite_files(workspace.backing_path, b"U", 3)
    if moment == "before_recorded_write":
        with workspace.turn():
            overwrite_files(workspace.path, b"A", 2)
    codes = restore_and_get_conflict_codes(workspace, "restore", turn=0)
    assert codes == dict.fromkeys(NAMES, "changed_afterwards")
    assert all((workspace.path / name).read_bytes().endswith(b"U") for name in NAMES)


def test_undo_of_writes_through_mount_has_no_conflict(coarse_workspace):
    expected_manifest = coarse_workspace.read_manifest()
    coarse_workspace.run_turn("echo 1 >file1; echo 2 >>file1; mv file1 file2; ln file3 link; echo 3 >link; cp link new")
    coarse_workspace.run_turn("mkdir d; mv file[2-5] d; echo 4 | tee d/*; mv d e; truncate -s1 e/*; chmod 600 e/*")
    assert_restore_succeeds(coarse_workspace, turn=0)
    assert coarse_workspace.read_manifest() == expected_manifest
