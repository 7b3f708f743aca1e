"""Hooks mount a session's workspace, or tell the user why they cannot. The mount ends with its last session."""

import contextlib
import fcntl
import os
import signal
import subprocess
import sys

import pytest
from support.hooks import (
    build_payload,
    get_turn_fields,
    run_hook,
    run_hook_process,
    run_prompt,
    run_tool_call,
    send_event,
)
from support.polling import wait_until
from support.workspace import TIMEOUT_SECONDS, TURNBACK_COMMAND

from turnback.client import lifecycle
from turnback.client.client import Client
from turnback.harnesses.install.targets import build_hook_command
from turnback.harnesses.shared_server import disable_shared_server
from turnback.overlayfs.mount_table import find_turnback_mount
from turnback.store.errors import TurnbackError

HARNESS_CODE = """if True:
    import subprocess, sys
    output = subprocess.run(sys.argv[2:], input=sys.argv[1], text=True, stdout=subprocess.PIPE).stdout
    print(output.strip(), flush=True)
    sys.stdin.read()
"""


@contextlib.contextmanager
def run_harness(workspace, event, session, **fields):
    """Send one event from a new process, which exits after the block. Yield the hook's output as text."""
    payload = build_payload(workspace, event, session, **fields)
    command = [sys.executable, "-Ic", HARNESS_CODE, payload, *build_hook_command("codex")]
    with subprocess.Popen(command, cwd="/", stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        yield process.stdout.readline().strip()


def wait_for_daemon_exit(workspace):
    wait_until(lambda: workspace.send_request("where")["pid"] is None)
    assert not os.path.ismount(workspace.path)


def write_config(workspace, text):
    workspace.home.mkdir(exist_ok=True)
    (workspace.home / "config.toml").write_text(text)


@pytest.fixture
def lock_file(workspace):
    """An open file whose lock prevents mounting."""
    with open(workspace.path / "database", "w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield file


@pytest.mark.parametrize("event", ["SessionStart", "UserPromptSubmit", "PreToolUse"])
def test_first_event_in_subdirectory_mounts_repository(workspace, event):
    workspace.run_shell("git init -q; mkdir sub; echo secret > sub/.env")
    assert send_event(workspace, event, cwd=str(workspace.path / "sub")) is None
    assert os.path.ismount(workspace.path)
    run_tool_call(workspace, "rm sub/.env", "a")
    send_event(workspace, "SessionEnd")
    wait_for_daemon_exit(workspace)

    workspace.run_cli("undo")
    assert workspace.run_shell("cat sub/.env") == "secret\n"


@pytest.mark.unprivileged
def test_mount_ends_with_last_of_two_harnesses_and_run(workspace):
    with contextlib.ExitStack() as second_harness:
        with run_harness(workspace, "SessionStart", "one"):
            daemon_pid = workspace.get_daemon_pid()
            second_harness.enter_context(run_harness(workspace, "SessionStart", "two"))
        assert "stays mounted" not in workspace.run_cli("run", "true").stderr
        assert workspace.get_daemon_pid() == daemon_pid
    wait_for_daemon_exit(workspace)


def test_busy_mount_ends_when_its_user_exits(workspace):
    with run_harness(workspace, "UserPromptSubmit", "one"):
        shell = subprocess.Popen(["sh", "-c", "read line; touch late"], cwd=workspace.path, stdin=subprocess.PIPE)
    assert "mounted" not in workspace.run_cli("run", "true").stderr
    assert os.path.ismount(workspace.path)
    shell.communicate(b"\n", TIMEOUT_SECONDS)
    assert shell.returncode == 0
    wait_for_daemon_exit(workspace)


def test_run_without_changes_names_turn_of_server_that_predates_it(workspace):
    workspace.mount()
    command = [*TURNBACK_COMMAND, "-C", workspace.path, "run", "sh", "-c", "echo started; read line"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as run:
        run.stdout.readline()
        workspace.run_turn("touch file", "server")
        assert b"Meanwhile, turn 2 (session server): 1 added" in run.communicate(b"\n", TIMEOUT_SECONDS)[0]


@pytest.mark.parametrize(
    ("command", "options"),
    [
        ("./codex", "--no-daemon"),
        ("old/codex", "-c features.daemon_auto_start=false"),
        ("missing/codex", "-c features.daemon_auto_start=false"),
        ("codex resume --last", "--no-daemon"),
        ("codex exec task", ""),
        ("codex --remote=unix://", ""),
        ("codex resume --no-daemon", ""),
        ("gemini", ""),
    ],
)
def test_run_disables_shared_server_only_for_codex_terminal_ui(command, options, tmp_path, monkeypatch):
    for directory, target in ((tmp_path, "/bin/true"), (tmp_path / "old", "/bin/false")):
        directory.mkdir(exist_ok=True)
        (directory / "codex").write_text(f"#!/bin/sh\n{target}\n")
        (directory / "codex").chmod(0o700)
    monkeypatch.setenv("PATH", str(tmp_path))
    program, *arguments = command.split()
    expected_command = [program, *options.split(), *arguments]
    assert disable_shared_server([program, *arguments], str(tmp_path)) == expected_command


def test_mount_is_retried_after_concurrent_mount_has_ended(workspace, monkeypatch):
    start_daemon = lifecycle._start_daemon

    def raise_store_busy(*arguments, **options):
        monkeypatch.setattr(lifecycle, "_start_daemon", start_daemon)
        raise TurnbackError("another daemon has the store", code="store_busy")

    monkeypatch.setattr(lifecycle, "_start_daemon", raise_store_busy)
    assert lifecycle.mount_workspace(str(workspace.path)).started


@pytest.mark.root
def test_root_leaves_no_file_in_home_of_another_user(workspace, tmp_path, monkeypatch):
    workspace.home.mkdir()
    os.chown(workspace.home, 1234, 1234)
    monkeypatch.setenv("SUDO_UID", "1234")
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    assert send_event(workspace, "UserPromptSubmit")["decision"] == "block"
    assert b"cannot write hook.log" in run_hook_process(b"[]", build_hook_command("codex")).stderr
    assert os.listdir(workspace.home) == []


def test_mount_command_makes_automatic_mount_permanent(workspace):
    with run_harness(workspace, "SessionStart", "one"):
        workspace.run_cli("mount")
    workspace.run_cli("run", "true")
    assert "already mounted" in workspace.run_cli("mount", expected_status=1).stderr


@pytest.mark.parametrize("event", ["PreToolUse", "PostToolUse"])
def test_event_after_daemon_death_mounts_again(workspace, event):
    send_event(workspace, "UserPromptSubmit", prompt="edit")
    os.kill(workspace.get_daemon_pid(), signal.SIGKILL)
    assert "daemon crash" in send_event(workspace, event, tool_use_id="a")["systemMessage"]
    run_tool_call(workspace, "touch file", "b")
    assert get_turn_fields(workspace, "session", "added")[-1] == ("one", 1)


def test_end_event_without_mount_does_not_mount(workspace):
    for event in ("PostToolUse", "Stop", "SessionEnd", "Notification"):
        assert send_event(workspace, event) is None
    assert not workspace.home.exists()


@pytest.mark.unprivileged
def test_refused_mount_stops_first_prompt_then_warns_on_each(workspace, lock_file):
    assert "holds a lock" in send_event(workspace, "SessionStart")["systemMessage"]
    output = send_event(workspace, "UserPromptSubmit", prompt="edit")
    assert output["decision"] == "block"
    assert "holds a lock" in output["reason"]
    for prompt in ("edit", "more"):
        assert list(run_prompt(workspace, prompt, "true")) == ["systemMessage"]
    assert send_event(workspace, "UserPromptSubmit", "another", prompt="edit")["decision"] == "block"
    assert "decision" not in send_event(workspace, "UserPromptSubmit", "timer", source="loop_wakeup")

    lock_file.close()
    assert run_prompt(workspace, "recorded", "touch file") is None
    assert get_turn_fields(workspace, "label", "added") == [("recorded", 1)]


@pytest.mark.usefixtures("lock_file")
def test_stopped_headless_prompt_continues_in_new_session(workspace):
    for session, expected_field in (("one", '"decision"'), ("two", '"systemMessage"')):
        with run_harness(workspace, "UserPromptSubmit", session, prompt="edit") as output:
            assert expected_field in output


def test_unwritable_home_stops_prompt_once(workspace, tmp_path, monkeypatch):
    workspace.home.write_text("not a directory")
    monkeypatch.setenv("TMPDIR", str(tmp_path / "tmp"))
    (tmp_path / "tmp").mkdir()
    outputs = [send_event(workspace, "UserPromptSubmit", prompt="edit") for _ in range(2)]
    assert [output.get("decision") for output in outputs] == ["block", None]


@pytest.mark.usefixtures("lock_file")
@pytest.mark.parametrize(
    ("event", "fields", "expected_fields"),
    [
        ("UserPromptSubmit", {"timestamp": "t"}, ["continue", "stopReason"]),
        ("UserPromptSubmit", {"timestamp": "t", "transcript_path": None}, ["type", "message"]),
        ("beforeSubmitPrompt", {"cursor_version": "3"}, ["continue", "user_message"]),
    ],
    ids=["code", "copilot", "cursor"],
)
def test_refused_mount_is_reported_in_format_of_cross_loading_program(workspace, event, fields, expected_fields):
    assert list(send_event(workspace, event, **fields)) == expected_fields


def test_home_directory_only_warns(workspace, monkeypatch):
    monkeypatch.setenv("HOME", str(workspace.path))
    for prompt in ("first", "second"):
        output = run_prompt(workspace, prompt, "true")
        assert list(output) == ["systemMessage"]
        assert "your home directory" in output["systemMessage"]
    assert not os.path.ismount(workspace.path)


@pytest.mark.parametrize("setting", ["auto_mount = false", 'auto_mount_exclude = ["~/work/"]'])
def test_disabled_auto_mount_is_silent_and_explicit_mount_records(workspace, tmp_path, monkeypatch, setting):
    monkeypatch.setenv("HOME", str(tmp_path))
    write_config(workspace, setting)
    assert run_prompt(workspace, "unrecorded", "true") is None
    assert not os.path.ismount(workspace.path)
    workspace.mount()
    assert run_prompt(workspace, "recorded", "true") is None
    assert get_turn_fields(workspace, "label") == [("recorded",)]
    os.kill(workspace.get_daemon_pid(), signal.SIGKILL)
    wait_until(lambda: not find_turnback_mount(str(workspace.path)))
    assert "daemon has died" in send_event(workspace, "UserPromptSubmit")["systemMessage"]


def test_relative_excluded_path_stops_prompt_with_file_name(workspace):
    write_config(workspace, 'auto_mount_exclude = ["work"]')
    assert "config.toml" in send_event(workspace, "UserPromptSubmit")["reason"]


def test_workspace_mounted_elsewhere_stops_prompt(workspace, tmp_path):
    (tmp_path / "view").mkdir()
    workspace.run_cli("mount", "--at", tmp_path / "view")
    try:
        assert f"mounted at {tmp_path / 'view'}" in send_event(workspace, "UserPromptSubmit")["reason"]
    finally:
        workspace.run_cli("unmount")


def test_hook_that_inherits_covered_directory_warns_for_untested_harness(workspace):
    workspace.mount()
    payload = build_payload(workspace, "UserPromptSubmit")
    assert "bypass the mount" in run_hook(payload, cwd=workspace.backing_path)["systemMessage"]
    assert run_hook(payload, cwd=workspace.path) is None
    assert run_hook(payload, build_hook_command("codex"), cwd=workspace.backing_path) is None


def test_workspace_inside_repository_passes_git_variable(workspace, tmp_path, monkeypatch):
    workspace.run_shell("git init -q ..")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("CLAUDE_ENV_FILE", str(tmp_path / "variables.sh"))
    assert send_event(workspace, "SessionStart") is None
    assert workspace.run_shell(". ../variables.sh; git rev-parse --show-toplevel") == f"{tmp_path}\n"
    assert "GIT_DISCOVERY" in str(send_event(workspace, "SessionStart", harness="codex")["hookSpecificOutput"])
    assert list(send_event(workspace, "chat.message", harness="opencode")) == ["environment"]


@pytest.mark.parametrize(("command", "expected_root"), [("run true", "."), ("workspace add .", "sub")])
def test_harness_without_environment_mounts_repository_above_implicit_workspace(workspace, command, expected_root):
    (directory := workspace.path / "sub").mkdir()
    subprocess.run([*TURNBACK_COMMAND, "-C", directory, *command.split()], check=True, timeout=TIMEOUT_SECONDS)
    workspace.run_shell("git init -q")
    with run_harness(workspace, "SessionStart", "one", cwd=str(directory)):
        assert os.path.ismount(workspace.path / expected_root)
    wait_until(lambda: not find_turnback_mount(str(workspace.path / expected_root)))


def test_mount_that_outlasts_hook_records_later_tool_calls(workspace):
    workspace.run_cli("run", "true")
    [store] = (workspace.home / "stores").iterdir()
    with open(store / "lock") as store_lock:
        fcntl.flock(store_lock, fcntl.LOCK_EX)
        assert "mounting takes over" in send_event(workspace, "UserPromptSubmit", prompt="edit")["reason"]
    wait_until(Client(str(workspace.path), str(store)).is_mounted)
    run_tool_call(workspace, "touch file", "a")
    assert get_turn_fields(workspace, "session", "added")[-1] == ("one", 1)
    send_event(workspace, "SessionEnd")
    wait_for_daemon_exit(workspace)
