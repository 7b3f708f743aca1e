"""A process that a session owns cannot destroy history."""

import json
import shlex
import socket

import pytest
from support.assertions import assert_restore_succeeds
from support.workspace import TURNBACK_COMMAND, Workspace

from turnback.client.client import Client
from turnback.store.errors import TurnbackError

pytestmark = pytest.mark.any_capture

REFUSAL = "a session cannot destroy history"


def format_command(workspace, arguments):
    return f"{shlex.join([*TURNBACK_COMMAND, '-C', str(workspace.path)])} {arguments}"


def assert_file_is_restorable(workspace):
    assert_restore_succeeds(workspace, "undo")
    assert workspace.read_text_files() == {"file": "text"}


@pytest.mark.parametrize("arguments", [[], ["."], ["file", "--all"]])
def test_purge_of_everything_without_all_alone_is_usage_error(workspace, arguments):
    workspace.populate_and_mount("echo text >file")
    workspace.run_turn("rm file")
    assert "--all" in workspace.run_cli("purge", *arguments, expected_status=2).stderr
    assert_file_is_restorable(workspace)


@pytest.mark.parametrize("preparation", [[], ["unmount"], ["unmount", "mount"]], ids=str)
@pytest.mark.fuse_only
def test_destructive_commands_from_session_are_refused(workspace, preparation):
    workspace.populate_and_mount("echo text >file")
    workspace.send_request("turn_begin", session="chat", marker="CHAT=chat")
    workspace.run_shell("CHAT=chat rm file")
    for command in preparation:
        workspace.run_cli(command)
    for arguments in (["purge", "--all"], ["purge", "file"], ["gc"]):
        process = workspace.run_cli(*arguments, env=workspace.env | {"CHAT": "chat"}, expected_status=1)
        assert REFUSAL in process.stderr
    assert_file_is_restorable(workspace)
    workspace.run_cli("purge", "--all")


def test_purge_from_background_job_after_run_is_refused(workspace):
    workspace.run_shell("echo text >file; mkfifo ../start ../output")
    job = f"read x <start; env -u TURNBACK_SESSION {format_command(workspace, 'purge --all')} 2>output; true"
    workspace.run_cli("run", "--", "sh", "-c", f"rm file; cd ..; ({job}) >/dev/null 2>&1 &")
    assert not workspace.send_request("status")["mounted"]
    assert REFUSAL in workspace.run_shell("echo >../start; cat ../output")
    assert_file_is_restorable(workspace)


def test_purge_from_session_of_other_workspace_is_refused(workspace, tmp_path):
    workspace.run_shell("echo text >file")
    workspace.run_cli("run", "--", "rm", "file")
    other_workspace = Workspace(tmp_path / "other", workspace.home)
    try:
        command = format_command(workspace, "purge --all")
        assert REFUSAL in other_workspace.run_cli("run", "--", "sh", "-c", command, expected_status=1).stderr
    finally:
        other_workspace.close()
    assert_file_is_restorable(workspace)


def test_purge_with_marker_between_turns_is_allowed(workspace):
    workspace.populate_and_mount("echo text >file")
    workspace.run_turn("rm file")
    assert "Purged 1 record" in workspace.run_shell(format_command(workspace, "purge --all"), "agent")


def test_order_on_socket_from_session_is_refused(workspace):
    workspace.populate_and_mount("echo text >file")
    token = "0" * 32
    (workspace.store_path / f"order-{token}").write_text('{"v": 1, "op": "purge"}')
    with workspace.turn(), Client.find(str(workspace.path)).connect() as connection:
        workspace.run_shell("rm file")
        connection.sendall(json.dumps({"v": 1, "op": "order", "token": token}).encode())
        connection.shutdown(socket.SHUT_WR)
        assert json.loads(connection.recv(1000))["code"] == "caller_owned"
        with pytest.raises(TurnbackError, match=REFUSAL):
            workspace.send_request("purge")
    assert_file_is_restorable(workspace)
