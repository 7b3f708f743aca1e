"""Two sessions of one real dsh, in a directory and in its subdirectory."""

import contextlib
import subprocess

import pytest
from support.harnesses.dsh import Dsh
from support.harnesses.dsh_model_server import call_bash, call_write
from support.polling import wait_until
from support.workspace import TIMEOUT_SECONDS, TURNBACK_COMMAND

from turnback.workspaces.discovery import list_mounted_workspaces

pytestmark = [pytest.mark.network, pytest.mark.timeout(600)]


def test_session_above_a_mounted_one_is_recorded_and_rollbacks_stay_separate(workspace, tmp_path):
    (inner_path := workspace.path / "sub").mkdir()
    with contextlib.closing(Dsh(tmp_path, workspace.home)) as dsh:
        dsh.run_turnback("install", "dsh", "--profile", "web")
        inner_session = dsh.start().create_session(inner_path)
        inner_session.run_turn(call_write("a", "inner"))
        outer_session = dsh.create_session(workspace.path)
        outer_session.run_turn(call_write("sub/b", "outer"), call_bash("echo outer > sub/c"))
        inner_session.run_turn(call_write("d", "inner"), call_bash("echo inner > e"))
        inner_session.run_command("/rollback 9")
        workspace.synchronize_mount()
        assert workspace.read_text_files() == {"sub/b": "outer", "sub/c": "outer"}
        inner_session.run_turn(call_write("f", "inner"))
        outer_session.run_command("/rollback 9")
        assert workspace.read_text_files() == {"sub/f": "inner"}
        assert inner_session.get_warnings() == outer_session.get_warnings() == []
    wait_until(lambda: not list_mounted_workspaces())


def test_restore_above_mounted_workspace_does_not_name_its_daemon(workspace):
    workspace.populate_and_mount("echo old > a")
    outer_options = {"cwd": "/", "env": workspace.env, "capture_output": True, "text": True, "timeout": TIMEOUT_SECONDS}
    command = [*TURNBACK_COMMAND, "-C", workspace.path.parent]
    script = f"echo new > {workspace.path}/a"
    subprocess.run([*command, "run", "--capture", "seccomp", "--", "sh", "-c", script], check=True, **outer_options)
    result = subprocess.run([*command, "undo"], check=True, **outer_options)
    assert workspace.read_text_files() == {"a": "old"}
    assert "restart it" not in result.stdout + result.stderr
