"""History follows a directory, and the `workspace` commands."""

import json

import pytest

from turnback import api

DELETE_SECRET = (
    "mkdir -p code/old; echo secret > code/old/.env; echo 1 > code/old/a; turnback -C code/old run -- rm .env"
)


def list_workspaces(workspace):
    entries = workspace.run_cli_json("workspace", "list")["workspaces"]
    assert all(entry["store_bytes"] > 0 for entry in entries)
    return [(entry["workspace"].removeprefix(f"{workspace.path}/"), entry["missing"]) for entry in entries]


@pytest.mark.unprivileged
def test_moved_workspace_retains_history_and_its_path_starts_a_new_one(workspace, run_script):
    run_script(f"{DELETE_SECRET}; mv code/old new; mkdir code/old; touch code/old/other")
    assert run_script("turnback -C code/old undo || ls -A code/old") == "other\n"
    run_script("turnback -C code/old run -- rm other; turnback -C new undo; turnback -C code/old undo")
    assert workspace.read_text_files() == {"new/.env": "secret", "new/a": "1", "code/old/other": ""}
    assert list_workspaces(workspace) == [("code/old", False), ("new", False)]


def test_directory_that_reuses_path_and_inode_inherits_no_history(workspace, run_script):
    run_script(f"{DELETE_SECRET}; rm -r code/old; mkdir code/old; turnback -C code/old run -- touch b")
    run_script("turnback -C code/old undo; turnback -C code/old undo --force; touch code/old/c")
    assert workspace.read_text_files() == {"code/old/c": ""}
    assert sorted(list_workspaces(workspace)) == [("code/old", False), ("code/old", True)]
    assert len(workspace.run_cli_json("gc", "--delete-orphans")["orphans"]) == 1
    assert list_workspaces(workspace) == [("code/old", False)]


def test_deleted_workspace_is_restored_into_empty_directory(workspace, run_script):
    run_script(f"{DELETE_SECRET}; rm -r code/old; mkdir code/old; turnback -C code/old undo")
    assert workspace.read_text_files() == {"code/old/.env": "secret"}
    assert list_workspaces(workspace) == [("code/old", False)]


def test_empty_directory_does_not_take_history_of_renamed_workspace(workspace, run_script):
    run_script(f"{DELETE_SECRET}; mv code/old code/new; mkdir code/old; turnback -C code/old undo || true")
    assert workspace.read_text_files() == {"code/new/a": "1"}
    assert list_workspaces(workspace) == [("code/new", False)]


def test_store_without_identity_is_bound_by_path_and_then_follows_moves(workspace, run_script):
    run_script(f"{DELETE_SECRET}; rm $TURNBACK_HOME/stores/*/identity; turnback -C code/old log")
    run_script("mv code/old new; turnback -C new undo")
    assert workspace.read_text_files() == {"new/.env": "secret", "new/a": "1"}


@pytest.mark.unprivileged
def test_parent_renamed_while_mounted_still_records_restores_and_unmounts(workspace, run_script):
    run_script("mkdir -p code/p; echo 1 > code/p/a; turnback -C code/p mount; mv code src")
    assert json.loads(run_script("turnback -C src/p status --json"))["mountpoint"] == f"{workspace.path}/src/p"
    run_script("turnback -C src/p run -- rm a; turnback -C src/p undo; turnback -C src/p unmount; ! mountpoint src/p")
    assert workspace.read_text_files() == {"src/p/a": "1"}
    assert list_workspaces(workspace) == [("src/p", False)]


def test_workspace_move_attaches_history_to_copy(workspace, run_script):
    run_script(f"{DELETE_SECRET}; cp -a code/old new; rm -r code/old; turnback workspace add new")
    assert "history of its own" in workspace.run_cli("workspace", "move", "code/old", "new", expected_status=1).stderr
    run_script("turnback workspace remove new; turnback workspace move code/old new; turnback -C new undo")
    assert workspace.read_text_files() == {"new/.env": "secret", "new/a": "1"}


def test_workspace_remove_needs_exact_unmounted_path_and_outside_caller(workspace, run_script):
    run_script(f"{DELETE_SECRET}; mkdir code/old/sub other; turnback -C code/old mount")
    assert "not a workspace" in workspace.run_cli("workspace", "remove", "code/old/sub", expected_status=1).stderr
    assert "unmount it first" in workspace.run_cli("workspace", "remove", "code/old", expected_status=1).stderr
    run_script("turnback -C code/old unmount; export -f turnback")
    run_script("export -f turnback; turnback -C other run -- bash -c '! turnback workspace remove ../code/old'")
    assert list_workspaces(workspace) == [("code/old", False), ("other", False)]
    workspace.run_cli("workspace", "remove", "code/old")
    assert list_workspaces(workspace) == [("other", False)]
    assert workspace.read_text_files() == {"code/old/a": "1"}


def test_api_and_protocol_list_the_workspaces_that_the_api_adds_moves_and_removes(workspace, tmp_path):
    (other_path := tmp_path / "other").mkdir()
    assert api.add_workspace(other_path).path == other_path
    assert api.move_workspace(other_path, workspace.path).path == workspace.path
    [entry] = workspace.mount().send_request("workspaces")["workspaces"]
    assert (entry["workspace"], entry["mounted"]) == (str(workspace.path), True)
    workspace.unmount()
    assert [(info.store, info.mounted) for info in api.list_workspaces()] == [(entry["store"], False)]
    api.remove_workspace(workspace.path)
    assert api.list_workspaces() == []


def test_project_at_former_separate_mount_point_inherits_no_history(workspace, run_script):
    run_script(f"{DELETE_SECRET}; mkdir code/view; turnback -C code/old mount --at ../view; mv code src")
    run_script("turnback -C src/view unmount; mkdir -p code/view; touch code/view/b; turnback -C code/view undo || :")
    assert workspace.read_text_files() == {"src/old/a": "1", "code/view/b": ""}


@pytest.mark.parametrize(("command", "is_mounted"), [("run -- true", False), ("mount", True)])
def test_deleted_workspace_is_restored_into_empty_directory_after_mount(workspace, run_script, command, is_mounted):
    run_script(f"{DELETE_SECRET}; rm -r code/old; mkdir code/old; turnback -C code/old {command}")
    run_script("turnback -C code/old undo")
    assert workspace.read_text_files() == {"code/old/.env": "secret"}
    assert (workspace.path / "code/old").is_mount() == is_mounted
    assert list_workspaces(workspace) == [("code/old", False)]
