"""Workspaces inside one another."""

import os

import pytest
from support.assertions import assert_restore_succeeds
from support.polling import wait_until
from support.workspace import Workspace

from turnback.client.lifecycle import mount_workspace, release_mount
from turnback.protocol.errors import MountBusyError
from turnback.workspaces.discovery import list_mounted_workspaces


@pytest.fixture
def inner_workspace(workspace, run_script):
    inner_workspace = Workspace(workspace.path / "sub", workspace.home)
    yield inner_workspace
    workspace.run_cli("unmount", expected_status=None)
    inner_workspace.close()


def test_mounted_workspace_wins_over_unmounted_one_inside_it(workspace, inner_workspace):
    inner_workspace.run_cli("run", "--", "touch", "old")
    workspace.mount()
    inner_workspace.run_cli("run", "--", "touch", "new")
    assert workspace.get_change_kinds(1) == {"sub/new": "added"}
    inner_workspace.run_cli("undo")
    assert os.listdir(inner_workspace.path) == ["old"]


@pytest.mark.unprivileged
def test_outer_mount_after_inner_one_records_both_sessions_separately(workspace, inner_workspace):
    with inner_workspace.mount().turn("inner", marker="TURNBACK_SESSION=inner"):
        inner_workspace.run_shell("echo 1 > before", "inner")
        workspace.mount().run_turn("echo 2 > top; echo 3 > sub/by-outer", "outer")
        inner_workspace.run_shell("echo 4 > after", "inner")
    assert_restore_succeeds(inner_workspace, turn=0, session="inner", dry_run_first=False)
    workspace.synchronize_mount()
    assert workspace.read_text_files() == {"top": "2", "sub/by-outer": "3"}
    inner_workspace.run_turn("echo 5 > later", "inner")
    assert_restore_succeeds(workspace, turn=0, session="outer", dry_run_first=False)
    assert workspace.read_text_files() == {"sub/later": "5"}


def test_sessions_of_one_process_in_nested_mounts_own_only_their_calls(workspace, inner_workspace):
    def write_in_call(target, session, path):
        target.send_request("call_begin", session=session, pid=os.getpid(), call="1")
        path.write_text(session)
        target.send_request("call_end", session=session, call="1")

    inner_workspace.mount().send_request("turn_begin", session="inner", pid=os.getpid())
    workspace.mount().send_request("turn_begin", session="outer", pid=os.getpid())
    write_in_call(inner_workspace, "inner", inner_workspace.path / "a")
    write_in_call(workspace, "outer", inner_workspace.path / "b")
    for target, session, path in ((inner_workspace, "inner", "a"), (workspace, "outer", "sub/b")):
        plan = target.send_request("rollback", session=session, count=5, dry_run=True)
        assert (plan["deleted"], plan["conflicts"]) == ([path], [])


def test_covered_mount_is_unmounted_with_the_outer_one(workspace, inner_workspace):
    inner_mount = mount_workspace(str(inner_workspace.path), is_leased=True)
    workspace.mount()
    with pytest.raises(MountBusyError, match="unmount that first"):
        inner_workspace.unmount()
    assert not release_mount(inner_mount)
    workspace.unmount()
    wait_until(lambda: list_mounted_workspaces() == [])


def test_run_above_repositories_does_not_capture_them(workspace, run_script):
    run_script("git init -q project; mkdir plain; turnback run -- touch project/a")
    assert workspace.run_cli_json("diff", "--stat")["changes"][0]["path"] == "project/a"
    roots = run_script("for name in project plain; do turnback -C $name run -- stat -c %m .; done").split()
    assert roots == [f"{workspace.path}/project", str(workspace.path)]


def test_undo_after_unmount_uses_outer_workspace_that_recorded_last_session(workspace, run_script):
    run_script("""git init -q project; git init -q unrecorded; echo secret > project/.env
        turnback -C project run -- touch old; turnback run -- rm project/.env
        turnback -C unrecorded undo || true; test ! -e project/.env
        turnback -C project undo; test -e project/.env; test -e project/old
        turnback -C project purge --all; turnback redo; test ! -e project/.env
        turnback -C project run -- rm old; turnback -C project undo""")
    assert sorted(os.listdir(workspace.path / "project")) == [".git", "old"]


def test_undo_in_repository_below_mount_leaves_session_of_sibling_repository(workspace, run_script):
    run_script("git init -q one; git init -q two; git init -q unchanged")
    workspace.mount().run_turn("touch one/a", "first")
    workspace.run_turn("touch two/b", "second")
    run_script("turnback -C unchanged undo || true; turnback -C one undo")
    assert [os.path.exists(workspace.path / path) for path in ("one/a", "two/b")] == [False, True]
