"""A report is true, and each command that it prints works as printed."""

import os
import re
import shlex
import time

import pytest
from support.workspace import GIT_PRELUDE, TURNBACK_COMMAND

from turnback.store.errors import TurnbackError

pytestmark = pytest.mark.any_capture

CLOCK_TICK_SECONDS = 0.02  # file times lag behind the clock by up to one tick


def find_printed_command(output, purpose):
    """Return the arguments, after `turnback -C DIRECTORY`, of the command on the line that starts with `purpose`."""
    (command,) = re.findall(rf"^{purpose}.*`(.*)`$", output, re.MULTILINE)
    return shlex.split(command)[3:]


def run_out_of_band(workspace, script):
    time.sleep(CLOCK_TICK_SECONDS)
    workspace.run_shell(f"cd {workspace.backing_path}; {script}")
    workspace.synchronize_mount()


@pytest.mark.parametrize("command", [["undo"], ["revert", "2"], ["restore", "1"], ["rollback", "3"]], ids=" ".join)
def test_partial_restore_prints_command_that_keeps_previous_turn(workspace, command):
    workspace.populate_and_mount("mkdir old; echo 0 | tee old/file edited")
    workspace.run_turn("echo good >good")
    expected_manifest = workspace.read_manifest()
    workspace.run_turn("mv old new; echo 1 >edited; mkdir generated")
    workspace.run_shell("touch generated/mine")
    output = workspace.run_cli(*command, expected_status=3).stdout
    assert ("Another undo would undo turn 1." in output) == (command == ["undo"])
    workspace.run_shell("rm generated/mine")
    workspace.run_cli(*find_printed_command(output, "To finish"))
    assert workspace.read_manifest() == expected_manifest


def test_partial_redo_prints_command_that_resumes_it(workspace):
    workspace.populate_and_mount("echo 0 | tee a b c")
    workspace.run_turn("echo 1 | tee a b")
    workspace.run_turn("echo 2 >c")
    workspace.send_request("undo")
    workspace.send_request("undo")
    workspace.run_shell("echo user >b")
    output = workspace.run_cli("redo", expected_status=3).stdout
    workspace.run_turn("echo later >log")
    workspace.run_cli(*find_printed_command(output, "To overwrite"))
    assert workspace.read_text_files() == {"a": "1", "b": "1", "c": "0", "log": "later"}


def test_conflict_offers_merge_only_if_it_succeeds(workspace):
    workspace.populate_and_mount("seq 9 | tee -- -separate overlapping")
    workspace.run_turn("sed -i 1s/1/agent/ -- -separate overlapping")
    workspace.run_shell("sed -i 9s/9/user/ -- -separate; sed -i 1s/agent/user/ overlapping")
    assert "--merge" not in workspace.run_cli("revert", 1, "overlapping", expected_status=3).stdout
    output = workspace.run_cli("revert", 1, "--", "-separate", expected_status=3).stdout
    workspace.run_cli(*find_printed_command(output, "To keep both"))
    assert workspace.read_text_files()["-separate"].split() == [*"12345678", "user"]


@pytest.mark.fuse_only
def test_printed_command_with_unprintable_path_works_in_shell(workspace):
    name = os.fsdecode(b"it's\n\x1b1\xff")
    workspace.mount().run_turn("echo 0 >other")
    with workspace.turn() as turn:
        (workspace.path / name).write_text("agent")
    (workspace.path / name).write_text("user")
    output = workspace.run_cli("revert", turn, name, expected_status=3).stdout
    (arguments,) = re.findall(r"^To overwrite.*`turnback (.*)`$", output, re.MULTILINE)
    workspace.run_shell(f"{shlex.join(TURNBACK_COMMAND)} {arguments} >/dev/null")
    assert workspace.read_text_files() == {"other": "0"}


def test_redo_after_new_work_names_cause_and_force(workspace):
    workspace.populate_and_mount("echo 0 >code")
    assert workspace.run_cli("redo").stdout == "Nothing to redo.\n"
    workspace.run_turn("echo 1 >code")
    workspace.send_request("undo")
    workspace.run_turn("echo tick >log")
    output = workspace.run_cli("redo", expected_status=3).stdout
    assert "by session agent in turn 2" in output
    workspace.run_cli(*find_printed_command(output, "To redo regardless"))
    assert workspace.read_text_files() == {"code": "1", "log": "tick"}


def test_redo_of_restore_with_paths_prints_command_that_reverses_it(workspace):
    workspace.populate_and_mount("echo 0 | tee a b")
    workspace.run_turn("echo 1 | tee a b")
    workspace.send_request("restore", turn=0, paths=["a"])
    output = workspace.run_cli("redo").stdout
    workspace.run_cli(*find_printed_command(output, "To take this back"))
    assert workspace.read_text_files() == {"a": "0", "b": "1"}


def test_conflict_that_force_would_meet_is_named_beforehand(workspace):
    workspace.populate_and_mount("echo 0 >f")
    workspace.run_turn("echo 1 >f")
    workspace.run_shell("rm f; mkdir f; touch f/first f/second")
    output = workspace.run_cli("undo", expected_status=3).stdout
    assert "--force alone does not restore f: the directory contains first, second" in output
    workspace.run_shell("mv f/* .")
    workspace.run_cli(*find_printed_command(output, "To overwrite"))
    assert workspace.read_text_files() == {"f": "0", "first": "", "second": ""}


@pytest.mark.fuse_only
def test_show_after_out_of_band_write_fails(workspace):
    workspace.populate_and_mount("echo 0 | tee written replaced then_recorded linked untouched; echo 9 >older")
    workspace.run_turn("echo 1 >touched")
    turn = workspace.run_turn("echo 2 >other")
    run_out_of_band(workspace, "echo late | tee written then_recorded; mv older replaced; touch touched")
    workspace.run_turn("echo 3 >then_recorded; ln linked link")
    for path in ("written", "replaced", "then_recorded"):
        with pytest.raises(TurnbackError) as caught:
            workspace.send_request("show", turn=turn, path=path)
        assert caught.value.code == "content_unavailable"
    for path, expected_text in {"untouched": "0\n", "linked": "0\n", "touched": "1\n"}.items():
        assert workspace.run_cli("show", turn, path).stdout == expected_text


@pytest.mark.parametrize(
    "script", ["echo user >e/new", "echo user >>e/sub/file", "mv older e/sub", "mv older_directory e/"]
)
@pytest.mark.fuse_only
def test_undo_of_rename_conflicts_with_out_of_band_entry(workspace, script):
    workspace.populate_and_mount("mkdir -p d/sub older_directory; touch d/sub/file older older_directory/file")
    workspace.run_turn("mv d e")
    run_out_of_band(workspace, script)
    expected_manifest = workspace.read_manifest()
    (conflict,) = workspace.send_request("undo")["conflicts"]
    assert (conflict["path"], conflict["code"]) == ("e", "rename_blocked")
    assert workspace.read_manifest() == expected_manifest
    assert not workspace.send_request("undo", force=True)["conflicts"]
    assert (workspace.path / "d/sub/file").exists()


def test_path_without_history_is_error_unless_it_exists_or_existed(workspace):
    workspace.populate_and_mount("mkdir d; touch d/moved deleted untouched")
    workspace.run_turn("mv d e; rm deleted")
    turn = workspace.run_turn("touch new")
    for operation in ("restore", "revert", "diff", "changes"):
        for path in ("typo", "d/typo"):
            with pytest.raises(TurnbackError) as caught:
                workspace.send_request(operation, turn=turn, paths=["new", path])
            assert caught.value.code == "unknown_path"
        workspace.send_request(operation, turn=turn, paths=["untouched", "deleted", "d", "d/moved"])
    assert (workspace.path / "new").exists()


def test_undo_names_only_hard_links_outside_workspace(workspace):
    workspace.populate_and_mount("echo 0 | tee cached inner replaced; ln cached replaced ..; ln inner inner_link")
    workspace.run_turn("echo 1 | tee cached inner; sed -i s/0/1/ replaced")
    (note,) = workspace.send_request("undo")["notes"]
    assert note.startswith("cached had a hard link outside the workspace")


@pytest.mark.parametrize(
    "setup_script",
    [
        "git init -q ../main; git -C ../main commit -qm first --allow-empty; git -C ../main worktree add -q ../work",
        "git init -q ..; git commit -qm first --allow-empty",
    ],
    ids=["linked_worktree", "subdirectory"],
)
def test_undo_names_commit_in_external_repository(workspace, setup_script):
    workspace.populate_and_mount(setup_script)
    workspace.run_turn("echo 1 >file")
    assert workspace.send_request("undo", dry_run=True)["notes"] == []
    commit_script = "export GIT_DISCOVERY_ACROSS_FILESYSTEM=1; git add file; git commit -qm agent"
    turn = workspace.run_turn(f"{GIT_PRELUDE} sleep {CLOCK_TICK_SECONDS}; {commit_script}")
    for result in (workspace.send_request("revert", turn=turn), workspace.send_request("undo")):
        (note,) = result["notes"]
        assert "is outside the workspace" in note


def test_conflicts_in_ignored_cache_are_one_line(workspace):
    workspace.populate_and_mount("echo node_modules >.gitignore; mkdir -p node_modules/.vite; echo 0 >source")
    workspace.run_turn("echo 1 | tee source node_modules/.vite/{1..30}.js")
    workspace.run_shell("echo 2 | tee source node_modules/.vite/{1..30}.js")
    lines = workspace.run_cli("undo", expected_status=3).stdout.splitlines()
    conflict_labels = [line.partition(":")[0] for line in lines if line.startswith("  conflict")]
    assert conflict_labels == ["  conflict node_modules/.vite/ (30 ignored paths)", "  conflict source"]


def test_undo_of_replaced_directory_lists_no_existing_file_as_deleted(workspace):
    workspace.populate_and_mount("mkdir lib; echo 0 >lib/both")
    workspace.run_turn("mv lib old; mkdir lib; echo 1 | tee lib/both lib/new")
    result = workspace.send_request("undo")
    assert (result["written"], result["deleted"]) == (["lib", "lib/both"], ["lib/new", "old"])
