"""The limits max_turns and max_mebibytes, and `gc`."""

import os
import shutil
import subprocess

import pytest
from support.assertions import assert_one_line_error, assert_restore_succeeds
from support.disks import MIB
from support.polling import wait_until
from support.stores import get_disk_usage, write_config

from turnback.api import Workspace

pytestmark = pytest.mark.any_capture


def make_random_write_command(size, name="f"):
    return f"head -c {size} /dev/urandom > {name}"


def test_max_turns_is_enforced_per_session_in_background(workspace):
    write_config(workspace, max_turns=3)
    workspace.mount().run_turn("echo other > other", "other")
    for turn_number in range(2, 8):
        workspace.run_turn(f"echo {turn_number} > f")
    wait_until(lambda: workspace.get_turn_numbers() == [1, 5, 6, 7])
    for target in (4, "start"):
        assert "oldest reachable turn is 5" in assert_one_line_error(
            workspace.run_cli("restore", target, expected_status=1)
        )
    assert_restore_succeeds(workspace, turn=5)
    assert (workspace.path / "f").read_text() == "5\n"
    assert assert_restore_succeeds(workspace, turn=0, session="other")["deleted"] == ["other"]


def test_undo_of_dropped_ignored_tree_reports_it_in_one_line(workspace):
    write_config(workspace, max_mebibytes=5)
    write_command = make_random_write_command(900_000, "target/$n")
    workspace.populate_and_mount(f"echo target/ > .gitignore; mkdir target; for n in a b c; do {write_command}; done")
    workspace.run_turn("rm -r target")
    workspace.run_turn("touch other")
    workspace.send_request("gc")
    [dropped_history] = Workspace.find(workspace.path).status().dropped
    assert (dropped_history.kind, dropped_history.paths) == ("ignored_content", ["target"])
    assert "failed   target/ (3 ignored paths): " in workspace.run_cli("revert", 1, expected_status=3).stdout


def test_empty_turns_do_not_evict_last_turn_with_changes(workspace):
    write_config(workspace, max_turns=2)
    workspace.mount().run_turn("echo a > a")
    for _ in range(4):
        workspace.run_turn("true")
    assert workspace.run_cli_json("gc")["turns"] in (0, 2)  # 0 if background maintenance ran first
    assert workspace.get_turn_numbers() == [1, 4, 5]
    assert assert_restore_succeeds(workspace, "undo")["deleted"] == ["a"]


@pytest.mark.parametrize(
    "script",
    [make_random_write_command(4 * MIB), f"for f in $(seq 40); do {make_random_write_command(100_000, '$f')}; done"],
    ids=["large", "small"],
)
def test_size_limit_is_enforced_in_background_and_frees_disk_space(workspace, script):
    write_config(workspace, max_mebibytes=20)
    workspace.mount()
    manifests = {workspace.run_turn(script): workspace.read_manifest() for _ in range(10)}
    wait_until(lambda: get_disk_usage(workspace.store_path) <= 20 * MIB)
    assert workspace.send_request("status")["dropped"]
    assert_restore_succeeds(workspace, turn=8)
    assert workspace.read_manifest() == manifests[8]


@pytest.mark.slow
@pytest.mark.fuse_only
def test_limits_are_enforced_under_continuous_load(workspace):
    write_config(workspace, max_turns=1)
    workspace.mount().run_turn("echo 1 > f")
    workspace.run_turn(make_random_write_command(5 * MIB))
    workspace.run_turn(": > f")
    with subprocess.Popen(["bash", "-c", "while sleep 0.02; do echo x >> busy; done"], cwd=workspace.path) as writer:
        try:
            workspace.run_turn("echo 4 > f")
            wait_until(lambda: not os.listdir(workspace.blob_directory))
        finally:
            writer.kill()


def test_newest_turn_with_changes_is_retained_above_size_limit(workspace):
    write_config(workspace, max_mebibytes=5)
    workspace.run_shell(make_random_write_command(12 * MIB, "big"))
    workspace.run_shell(make_random_write_command(3 * MIB, "edited"))
    workspace.mount().run_turn("echo a > a")
    expected_manifests = {"undo": workspace.read_manifest()}
    workspace.run_turn("rm big; printf x | dd of=edited conv=notrunc")
    expected_manifests["redo"] = workspace.read_manifest()
    workspace.run_turn("true")
    for operation in ("undo", "redo", "undo", "redo", "undo"):
        workspace.send_request("gc")
        assert_restore_succeeds(workspace, operation)
        assert workspace.read_manifest() == expected_manifests[operation]
    assert workspace.get_turn_numbers() == [1, 2, 3]  # evicting turn 1 would not have helped
    assert "newest turn" in workspace.send_request("status")["retention_warning"]


def test_large_unattributed_deletion_evicts_no_turn(workspace):
    write_config(workspace, max_mebibytes=10)
    workspace.run_shell(f"{make_random_write_command(20 * MIB, 'large')}; echo text > note")
    workspace.mount().run_turn("echo a > a")
    workspace.run_shell("rm large note")
    workspace.run_turn("echo b > b")
    workspace.send_request("gc")
    assert get_disk_usage(workspace.store_path) < 10 * MIB
    result = workspace.send_request("restore", turn=0, all=True)
    assert result["deleted"] == ["a", "b"]
    assert result["written"] == ["note"]
    assert [(failure["path"], failure["code"]) for failure in result["failed"]] == [("large", "content_dropped")]


@pytest.mark.parametrize("session", [None, "agent"], ids=["user", "agent"])
@pytest.mark.parametrize("rule_script", ["echo target/ > .gitignore", "echo '*' > target/.gitignore"])
def test_deleted_build_directory_is_dropped_before_any_turn_and_reported(workspace, rule_script, session):
    write_config(workspace, max_mebibytes=10)
    workspace.populate_and_mount(
        f"""mkdir target; {rule_script}; for f in $(seq 20); do {make_random_write_command(600_000, "target/$f")}; done
        {make_random_write_command(2 * MIB, "data")}; echo source > source"""
    )
    workspace.run_turn("rm source data")
    if session is None:
        workspace.run_shell("rm -rf .gitignore target")
    else:
        workspace.run_turn("rm -rf .gitignore target")
    workspace.run_turn("touch newest", "other")
    workspace.unmount()
    assert get_disk_usage(workspace.store_path) <= 10 * MIB
    [entry] = workspace.run_cli_json("status")["dropped"]
    assert (entry["kind"], entry["outside"], entry["paths"]) == ("ignored_content", session is None, ["target"])
    for command in (["status"], ["log"], ["revert", 1, "--dry-run"], ["revert", 1]):
        assert entry["message"] in workspace.run_cli(*command).stdout
    assert {"source", "data"} <= workspace.read_manifest().keys()
    assert "Retention" not in workspace.run_cli("redo").stdout


@pytest.mark.parametrize(
    "script", ["echo '*' > .gitignore; rm -r notes", "rm -r .git"], ids=["ignored in the same step", "repository"]
)
def test_unignored_content_outlasts_large_files(workspace, script):
    write_config(workspace, max_mebibytes=10)
    workspace.populate_and_mount(
        f"""mkdir notes .git; for f in notes/a .git/a; do {make_random_write_command(900_000, "$f")}; done
        {make_random_write_command(12 * MIB, "large")}"""
    )
    workspace.run_turn(script)
    workspace.run_shell("rm large")
    workspace.run_turn("touch newest")
    workspace.unmount()
    assert [entry["paths"] for entry in workspace.send_request("status")["dropped"]] == [["large"]]


def test_undo_past_evicted_turns_says_so(workspace):
    write_config(workspace, max_turns=1)
    workspace.mount().run_turn("echo a > a")
    workspace.run_turn("echo b > b")
    workspace.unmount()
    assert "Retention dropped 1 old turn (turn 1)" in workspace.run_cli("undo").stdout
    for arguments in (["undo"], ["undo", "--session", "agent"], ["rollback"]):
        assert "no longer retained" in assert_one_line_error(workspace.run_cli(*arguments, expected_status=1))


def test_checkpoint_that_keeps_store_over_cap_is_named(workspace):
    write_config(workspace, max_mebibytes=8)
    workspace.run_shell(make_random_write_command(9 * MIB))
    manifest = workspace.mount().read_manifest()
    workspace.run_cli("checkpoint", "safe")
    workspace.run_turn("rm f")
    workspace.run_turn("touch newest")
    workspace.unmount()
    assert "turnback checkpoint --delete safe" in workspace.run_cli("status").stdout
    workspace.run_cli("restore", "safe")
    assert workspace.read_manifest() == manifest


def test_size_limit_applies_to_unattributed_changes_after_last_turn(workspace):
    write_config(workspace, max_mebibytes=10)
    rewrite_script = f"for f in $(seq 30); do {make_random_write_command(500_000, '$f')}; done"
    workspace.run_shell(rewrite_script)
    workspace.mount().run_turn("echo a > a")
    workspace.run_shell(rewrite_script)
    wait_until(lambda: get_disk_usage(workspace.store_path) <= 10 * MIB)
    assert assert_restore_succeeds(workspace, turn=0, session="agent")["deleted"] == ["a"]


def test_gc_applies_lowered_limit_and_finds_orphaned_stores(workspace, tmp_path):
    workspace.mount()
    for _ in range(4):
        workspace.run_turn(make_random_write_command(900_000))
    (workspace.store_path / "config.toml").write_text("max_turns = 1")
    result = workspace.run_cli_json("gc")
    assert result["turns"] == 3
    assert result["orphans"] == []
    assert result["bytes_after"] < result["bytes_before"] - 1_500_000
    workspace.unmount()
    deleted_path = workspace.path
    shutil.rmtree(deleted_path)
    workspace.path = tmp_path  # the remaining commands run outside any workspace
    assert [orphan["workspace"] for orphan in workspace.run_cli_json("gc")["orphans"]] == [str(deleted_path)]
    workspace.run_cli("gc", "--delete-orphans")
    assert list((workspace.home / "stores").iterdir()) == []
