"""The history of a large file survives out-of-band changes: by completion, or else by digests."""

import os
import sqlite3
import subprocess

import pytest
from support.assertions import assert_restore_succeeds
from support.disks import MIB
from support.polling import wait_until
from support.processes import kill_process, wait_for_only_child
from support.stores import get_disk_usage, write_config

EDIT_SCRIPT = "printf XXXX | dd of=big bs=1 seek=70000 conv=notrunc status=none"
# With this cap, a file of 3 MiB is over the limit for completion.
DIGESTS_ONLY_CAP_MEBIBYTES = 20
HARMLESS_SCRIPTS = [
    "touch big",
    "chmod 600 big",
    "echo more >> big",
    "mv big moved",
    "cp big copy; mv copy big",
    "printf YY | dd of=big bs=1 seek=70002 conv=notrunc status=none",
]
DESTRUCTIVE_SCRIPTS = ["rm big", "printf YY | dd of=big bs=1 seek=2000000 conv=notrunc status=none", ": > big"]


@pytest.fixture
def original(workspace):
    content = os.urandom(3 * MIB + 100)
    (workspace.path / "big").write_bytes(content)
    return content


def get_incomplete_paths(workspace):
    return [entry["path"] for entry in workspace.send_request("status")["incomplete_files"]]


def assert_forced_restore_returns(workspace, expected_content, turn=0):
    assert_restore_succeeds(workspace, turn=turn, session="agent", force=True)
    assert (workspace.path / "big").read_bytes() == expected_content
    assert workspace.send_request("check")["problems"] == []


@pytest.mark.parametrize("script", ["chmod 600 big; echo more >> big; mv big moved", *DESTRUCTIVE_SCRIPTS])
def test_pre_image_completed_on_unmount_survives_out_of_band_change(workspace, original, script):
    workspace.mount().run_turn(f"echo appended >> big; {EDIT_SCRIPT}")
    first_version = (workspace.path / "big").read_bytes()
    workspace.run_turn("truncate -s 2500000 big; echo appended >> big")
    workspace.unmount()
    assert get_disk_usage(workspace.store_path / "history.mdb") < 4 * MIB  # the versions share their blocks
    workspace.run_shell(script)
    assert_forced_restore_returns(workspace, first_version, turn=1)
    assert_forced_restore_returns(workspace, original)


@pytest.mark.parametrize("cap_mebibytes", [DIGESTS_ONLY_CAP_MEBIBYTES, 1000])
def test_touch_after_unmount_is_no_conflict(workspace, original, cap_mebibytes):
    write_config(workspace, max_mebibytes=cap_mebibytes)
    workspace.mount().run_turn(EDIT_SCRIPT)
    workspace.unmount()
    workspace.run_shell("touch big")
    assert_restore_succeeds(workspace, "undo")
    assert (workspace.path / "big").read_bytes() == original


def test_pre_image_is_completed_in_background_while_file_is_written(workspace, original):
    workspace.mount().run_turn(EDIT_SCRIPT)
    script = "while :; do printf Z | dd of=big bs=1 seek=$((RANDOM * 90)) conv=notrunc status=none; sleep 0.25; done"
    with subprocess.Popen(["bash", "-c", script], cwd=workspace.path) as writer:
        try:
            wait_until(lambda: get_disk_usage(workspace.store_path / "history.mdb") > len(original))
        finally:
            writer.kill()
    workspace.send_request("status")  # waits for the commit
    (workspace.backing_path / "big").unlink()
    assert_forced_restore_returns(workspace, original)


def test_database_ruined_by_agent_and_written_by_user_is_restored(workspace):
    def run_sql(statement):
        connection = sqlite3.connect(workspace.path / "big")
        connection.executescript(statement)
        connection.close()

    run_sql("create table t(v); insert into t values (randomblob(3000000)), ('precious')")
    original = (workspace.path / "big").read_bytes()
    with workspace.mount().turn("agent"):
        run_sql("delete from t where v = 'precious'")
    workspace.unmount()
    run_sql("insert into t values ('later')")
    assert_forced_restore_returns(workspace, original)


@pytest.mark.parametrize("kills_helper", [False, True])
def test_pre_image_of_open_step_is_completed_by_crash_recovery(workspace, original, kills_helper):
    workspace.mount().send_request("turn_begin", session="agent")
    daemon_pid = workspace.get_daemon_pid()
    workspace.run_shell(EDIT_SCRIPT)
    if kills_helper:
        helper_pid = wait_for_only_child(daemon_pid)
        subprocess.run(["kill", "-STOP", str(daemon_pid)], check=True)  # so that it cannot restart the helper
        kill_process(helper_pid)
    kill_process(daemon_pid)
    assert workspace.send_request("status")["stopped"]
    workspace.run_shell("rm big")
    assert_forced_restore_returns(workspace, original)


def test_pre_image_survives_eviction_of_later_deletion(workspace, original):
    write_config(workspace, max_turns=1)
    workspace.mount().run_turn(EDIT_SCRIPT)
    workspace.run_turn("rm big", "other")
    workspace.run_turn("touch a", "other")
    workspace.unmount()
    assert workspace.get_turn_numbers() == [1, 3]
    assert_forced_restore_returns(workspace, original)


@pytest.mark.parametrize("script", HARMLESS_SCRIPTS)
def test_digests_restore_file_whose_needed_blocks_are_intact(workspace, original, script):
    write_config(workspace, max_mebibytes=DIGESTS_ONLY_CAP_MEBIBYTES)
    workspace.mount().run_turn("echo appended >> big")
    workspace.run_turn(EDIT_SCRIPT)
    workspace.unmount()
    assert get_disk_usage(workspace.store_path / "history.mdb") < MIB
    workspace.run_shell(script)
    assert_forced_restore_returns(workspace, original)


@pytest.mark.parametrize("script", DESTRUCTIVE_SCRIPTS)
def test_digests_fail_file_whose_needed_blocks_are_gone(workspace, original, script):
    write_config(workspace, max_mebibytes=DIGESTS_ONLY_CAP_MEBIBYTES)
    workspace.mount().run_turn(EDIT_SCRIPT)
    workspace.unmount()
    workspace.run_shell(script)
    expected_manifest = workspace.read_manifest()
    result = workspace.send_request("undo", force=True)
    assert [(failure["path"], failure["code"]) for failure in result["failed"]] == [("big", "content_not_recorded")]
    assert workspace.read_manifest() == expected_manifest


def test_status_and_unmount_name_file_until_history_is_independent(workspace, original):
    write_config(workspace, max_mebibytes=DIGESTS_ONLY_CAP_MEBIBYTES)
    workspace.mount().run_turn(EDIT_SCRIPT)
    assert "big" in workspace.run_cli("unmount").stderr
    assert "big" in workspace.run_cli("status").stdout
    workspace.mount().run_turn("mv big moved")
    workspace.unmount()
    assert get_incomplete_paths(workspace) == ["moved"]
    write_config(workspace, max_mebibytes=1000)
    assert get_incomplete_paths(workspace) == []
    workspace.run_shell("rm moved")
    assert_restore_succeeds(workspace, turn=1, force=True)
    assert_forced_restore_returns(workspace, original)


@pytest.mark.parametrize("cap_mebibytes", [40, 1000], ids=["digests", "completed"])
def test_undo_and_redo_of_one_byte_add_few_blocks(workspace, cap_mebibytes):
    write_config(workspace, max_mebibytes=cap_mebibytes)
    workspace.run_shell("head -c 12M /dev/urandom > big")
    manifests = {"undo": workspace.read_manifest()}
    workspace.mount().run_turn(f"{EDIT_SCRIPT}; echo appended >> big")
    manifests["redo"] = workspace.read_manifest()
    workspace.unmount()
    initial_bytes = get_disk_usage(workspace.store_path)
    for operation in ("undo", "redo", "undo"):
        assert_restore_succeeds(workspace, operation)
        assert workspace.read_manifest() == manifests[operation]
        workspace.run_shell("touch big")
    assert get_disk_usage(workspace.store_path) - initial_bytes < MIB


def test_redo_returns_many_blocks_that_forced_undo_overwrote(workspace):
    workspace.run_shell("head -c 20M /dev/urandom > big")
    workspace.mount().run_turn(EDIT_SCRIPT)
    workspace.unmount()
    workspace.run_shell("dd if=/dev/urandom of=big bs=1M seek=2 count=9 conv=notrunc status=none")
    expected_manifest = workspace.read_manifest()
    assert_restore_succeeds(workspace, "undo", force=True)
    assert list(workspace.blob_directory.iterdir()) == []
    workspace.run_shell("rm big")
    assert_restore_succeeds(workspace, "redo", force=True)
    assert workspace.read_manifest() == expected_manifest
