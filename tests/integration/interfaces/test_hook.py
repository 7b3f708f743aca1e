"""`turnback hook` on a real mount. Claude Code is not run: the payloads follow its documentation."""

import contextlib
import json
import os
import signal
import subprocess
import sys

import pytest
from support.hooks import (
    CLI_HOOK_COMMAND,
    build_payload,
    get_turn_fields,
    read_hook_log,
    run_hook,
    run_hook_process,
    run_prompt,
    run_tool_call,
    send_event,
)
from support.workspace import TIMEOUT_SECONDS

from turnback.client.operations import BaseClient
from turnback.harnesses.hook_handler import handle_hook_request
from turnback.harnesses.hook_payload import build_event
from turnback.harnesses.install.targets import build_hook_command, build_install_plan
from turnback.store.errors import TurnbackError


def build_faulty_hook_command(fault_code):
    """Return the installed hook command, with `fault_code` executed first."""
    *interpreter_command, hook_code = build_hook_command("claude-code")
    return [*interpreter_command, f"{fault_code}; {hook_code}"]


def test_restore_between_turns_sends_one_notice(workspace):
    workspace.mount()
    assert send_event(workspace, "SessionStart", source="startup") is None
    assert run_prompt(workspace, "first", "echo 1 > file") is None
    assert run_prompt(workspace, "second", "echo 2 > file; touch $'evil\\n\\e[2J\\xff'") is None
    expected_turns = [("one", "first", False), ("one", "second", False)]
    assert get_turn_fields(workspace, "session", "label", "open") == expected_turns

    workspace.run_cli("restore", 1)
    assert workspace.run_shell("cat *") == "1\n"

    assert send_event(workspace, "UserPromptSubmit", "another", prompt="hello") is None
    output = run_prompt(workspace, "third", "true")["hookSpecificOutput"]
    assert output["hookEventName"] == "UserPromptSubmit"
    assert "file" in output["additionalContext"]
    assert r"evil\n\x1b[2J\xff" in output["additionalContext"]
    assert run_prompt(workspace, "fourth", "true") is None
    assert read_hook_log() == ""


def test_installed_command_with_shadowing_module_reaches_daemon(workspace):
    workspace.mount()
    (workspace.path / "turnback.py").write_text("raise SystemExit('the workspace was imported')")
    command = build_install_plan("claude-code", workspace.path).edits[0].handlers["UserPromptSubmit"]["command"]
    run_hook(build_payload(workspace, "UserPromptSubmit", prompt="hello"), command, shell=True, cwd=workspace.path)
    assert get_turn_fields(workspace, "label") == [("hello",)]


def test_large_restore_during_turn_sends_bounded_notice_to_main_agent(workspace):
    workspace.mount()
    run_prompt(workspace, "first", "for i in $(seq 300); do touch $(printf '%0200d' $i); done")
    send_event(workspace, "UserPromptSubmit", prompt="second")
    workspace.run_cli("restore", "start")

    assert run_tool_call(workspace, "true", "a", agent_id="subagent") is None
    output = run_tool_call(workspace, "true", "b")["hookSpecificOutput"]
    assert output["hookEventName"] == "PostToolUse"
    assert len(output["additionalContext"]) < 8000


def test_failed_tool_call_is_separate_step(workspace):
    workspace.mount()
    send_event(workspace, "UserPromptSubmit", prompt="edit")
    run_tool_call(workspace, "echo 1 > file", "a")
    send_event(workspace, "PreToolUse", tool_use_id="b")
    workspace.run_shell("echo 2 > file")
    send_event(workspace, "PostToolUseFailure", tool_use_id="b", error="exit 1")
    workspace.run_cli("rollback")
    assert workspace.run_shell("cat file") == "1\n"


def test_subagent_and_duplicate_events_do_not_split_turn(workspace):
    workspace.mount()
    for _ in range(2):
        send_event(workspace, "UserPromptSubmit", harness="codex", prompt="delegate", turn_id="t1")
    subagent_fields = {"harness": "codex", "agent_id": "subagent", "turn_id": "t2"}
    send_event(workspace, "UserPromptSubmit", prompt="help", **subagent_fields)
    run_tool_call(workspace, "touch child", "a", **subagent_fields)
    send_event(workspace, "SubagentStop", **subagent_fields)
    run_tool_call(workspace, "touch parent", "b", harness="codex", turn_id="t1")
    send_event(workspace, "Interrupt", harness="codex", turn_id="t1")
    assert get_turn_fields(workspace, "label", "added", "open") == [("delegate", 2, False)]


def test_session_owns_harness_and_marked_processes_but_not_user(workspace):
    workspace.mount()
    harness_code = """if True:
        import subprocess, sys
        subprocess.run(['sh', '-c', '"$@" || true', 'sh', *sys.argv[2:]], input=sys.argv[1], text=True)
        open('by-harness', 'w').close()
    """
    payload = build_payload(workspace, "UserPromptSubmit", prompt="edit")
    run_hook(b"", [sys.executable, "-c", harness_code, payload, *build_hook_command("claude-code")], cwd=workspace.path)
    workspace.run_shell("touch by-user")
    workspace.run_shell("CLAUDE_CODE_SESSION_ID=one touch by-detached-job")

    assert sorted(workspace.run_cli_json("restore", "start")["deleted"]) == ["by-detached-job", "by-harness"]


def test_large_multiline_prompt_gets_truncated_single_line_label(workspace):
    workspace.mount()
    (workspace.path / "sub").mkdir()
    prompt = '\n  fix "é"\n\ud83d ' + "x" * 20_000_000
    payload = build_payload(workspace, "UserPromptSubmit", prompt=prompt, cwd=str(workspace.path / "sub"))
    run_hook(b"\xef\xbb\xbf" + payload)
    assert get_turn_fields(workspace, "label") == [('fix "é" ? ' + "x" * 990,)]


def test_invalid_payloads_are_logged_and_record_nothing(workspace):
    workspace.mount()
    invalid_payloads = [
        b"",
        b"\xff\0",
        b"[]",
        b"null",
        b"{}",
        b'{"cwd": "\\u0000"}',
        b"[" * 100_000,
        build_payload(workspace, "UserPromptSubmit", cwd="\0"),
        build_payload(workspace, "UserPromptSubmit", session=["one"]),
    ]
    for payload in [*invalid_payloads, build_payload(workspace, "Notification")]:
        assert run_hook(payload, cwd=workspace.path) is None
    assert read_hook_log().count("ignored a payload") == len(invalid_payloads)
    with pytest.raises(TurnbackError, match="malformed"):
        workspace.send_request("hook", request={"harness": 1})
    assert get_turn_fields(workspace) == []


def test_invalid_payload_with_unwritable_log_prints_no_traceback(workspace):
    (workspace.home / "hook.log").mkdir(parents=True)
    process = run_hook_process(b"[]", CLI_HOOK_COMMAND)
    assert process.stdout == b""
    assert process.stderr.startswith(b"ignored a payload")
    assert b"Traceback" not in process.stderr


def test_unknown_harness_warning_lists_valid_names(workspace):
    workspace.mount()
    assert "choose from claude-code" in send_event(workspace, "SessionStart", harness="claude")["systemMessage"]


@pytest.mark.parametrize("source", ["payload", "environment"])
def test_cwd_outside_workspace_uses_session_root(workspace, tmp_path, monkeypatch, source):
    fields = {"cwd": str(tmp_path)}
    if source == "payload":
        fields["session_root_dir"] = str(workspace.path)
    monkeypatch.setenv("CLAUDE_PROJECT_DIR", str(workspace.path if source == "environment" else tmp_path))
    workspace.mount()
    for prompt in ("first", "second"):
        assert send_event(workspace, "UserPromptSubmit", prompt=prompt, **fields) is None
    send_event(workspace, "UserPromptSubmit", prompt="enqueued", source="poll_event", **fields)
    send_event(workspace, "Interrupt", source="user", reason="stop", **fields)
    assert get_turn_fields(workspace, "label", "open") == [("first", False), ("second", False)]


CURSOR_EVENTS = ("beforeSubmitPrompt", "preToolUse", "postToolUse", "stop")
CLAUDE_EVENTS = ("UserPromptSubmit", "PreToolUse", "PostToolUse", "Stop")


@pytest.mark.parametrize(
    ("program", "events", "notice_field"),
    [
        ("cursor", CURSOR_EVENTS, "additional_context"),
        ("copilot", CLAUDE_EVENTS, "additionalContext"),
        ("code", CLAUDE_EVENTS, "hookSpecificOutput"),
    ],
)
def test_cross_loaded_hook_delivered_twice_gives_one_turn_per_prompt(workspace, program, events, notice_field):
    def send_twice(event, turn_id):
        fields = {"hook_event_name": event, "prompt": "continue"}
        if program == "cursor":
            fields |= {"conversation_id": "one", "generation_id": turn_id, "workspace_roots": [str(workspace.path)]}
        else:
            fields |= {"session_id": "one", "cwd": str(workspace.path)}
            fields |= {"transcript_path": "/t.json"} if program == "code" else {}
        return [run_hook(json.dumps({**fields, "timestamp": f"{turn_id}.{index}"}).encode()) for index in range(2)]

    prompt_event, call_begin_event, call_end_event, stop_event = events
    workspace.mount()
    for turn_id in ("1", "2"):  # the first turn is interrupted, so it has no stop event
        assert send_twice(prompt_event, turn_id) == send_twice(call_begin_event, turn_id) == [None, None]
        workspace.run_shell(f"touch file-{turn_id}")
        assert send_twice(call_end_event, turn_id) == [None, None]
    send_twice(stop_event, "2")
    assert get_turn_fields(workspace, "session", "added", "open") == [("one", 1, False)] * 2

    workspace.run_cli("undo")
    assert send_twice(prompt_event, "3") == [None, None]  # these programs discard a prompt hook's context
    output, repeated_output = send_twice(call_end_event, "3")
    assert "file-2" in json.dumps(output[notice_field])
    assert repeated_output is None


@pytest.mark.parametrize(
    ("tool_input", "expected_summary"),
    [
        ({"command": "x" * 300, "description": "other"}, "x" * 200),
        ({"file_path": "/w/a", "content": "secret"}, "/w/a"),
        ({"filePath": "/w/a", "oldString": "secret"}, "/w/a"),
        ({"command": "*** Begin Patch\n*** Add File: a b\n+secret\n*** Delete File: c\n*** End Patch"}, "a b c"),
        ({"files": ["a", "b", 1]}, "a b"),
        (None, ""),
    ],
)
def test_call_event_has_tool_name_and_summary(workspace, tool_input, expected_summary):
    payload = build_payload(workspace, "PreToolUse", tool_name="Tool", tool_input=tool_input)
    event = build_event("codex", bytearray(payload), None)
    assert (event["tool_name"], event["tool_summary"]) == ("Tool", expected_summary)
    assert "secret" not in repr(event)


def test_stopped_daemon_and_open_stdin_time_out_with_warning(workspace):
    workspace.mount()
    daemon_pid = workspace.get_daemon_pid()
    workspace.path.stat()
    with contextlib.ExitStack() as stack:
        command = build_hook_command("claude-code")
        hooks = [
            stack.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
            for _ in range(3)
        ]
        os.kill(daemon_pid, signal.SIGSTOP)
        stack.callback(os.kill, daemon_pid, signal.SIGCONT)
        # The first hook blocks on the socket, the second on a lookup in the mount, and the third on stdin.
        for hook, directory in zip(hooks, (workspace.path, workspace.path / "uncached"), strict=False):
            hook.stdin.write(build_payload(workspace, "UserPromptSubmit", cwd=str(directory)))
            hook.stdin.close()
        assert [hook.wait(TIMEOUT_SECONDS) for hook in hooks] == [0, 0, 0]
        for hook in hooks:
            output = json.load(hook.stdout)
            assert "timed out" in output.get("reason", output.get("systemMessage"))
    assert read_hook_log() == ""


def test_exception_is_logged_and_reported_to_user(workspace):
    workspace.mount()
    command = build_faulty_hook_command("import socket; del socket.AF_UNIX")
    process = run_hook_process(build_payload(workspace, "PostToolUse"), command)

    message = json.loads(process.stdout)["systemMessage"]
    assert "AttributeError" in message
    assert "Recording is affected" in message
    assert message.endswith(str(workspace.home / "hook.log"))
    assert "Traceback" in read_hook_log()
    assert "AF_UNIX" in read_hook_log()
    assert process.stderr == b""


def test_missing_dependency_with_unwritable_log_prints_traceback_to_stderr(workspace):
    (workspace.home / "hook.log").mkdir(parents=True)
    command = build_faulty_hook_command("import sys; sys.modules['msgspec'] = None")
    process = run_hook_process(build_payload(workspace, "Stop"), command)

    message = json.loads(process.stdout)["systemMessage"]
    assert "msgspec" in message
    assert "standard error" in message
    assert b"Traceback" in process.stderr


class SyncFailingClient(BaseClient):
    """Reports a failed fsync as the daemon does: `turn_end` as an error, the other boundaries in their result."""

    def send_request(self, op, **fields):
        if op == "turn_end":
            raise TurnbackError("fsync failed", code="sync_failed")
        return {"sync_error": "fsync failed"}


@pytest.mark.parametrize("event", ["Stop", "SessionEnd"])
def test_sync_failure_at_boundary_is_message_for_user(event):
    request = {"harness": "codex", "pid": os.getpid(), "hook_event_name": event, "session_id": "one"}
    output = json.loads(handle_hook_request(SyncFailingClient(), request)["output"])
    assert output == {"systemMessage": "turnback: fsync failed"}


def test_opencode_plugin_with_missing_interpreter_warns_once(workspace, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(sys, "executable", str(tmp_path / "missing-python"))
        plugin_source = build_install_plan("opencode", workspace.path).edits[0].content
    driver_source = """
        const session = { get: async () => ({}) }
        const tui = { showToast: async ({ body }) => console.log(body.message) }
        const handlers = await Turnback({ client: { session, tui }, directory: "/" })
        for (const callID of ["a", "b"]) await handlers["tool.execute.before"]({ sessionID: "one", callID })
    """
    script_path = tmp_path / "plugin.mjs"
    script_path.write_text(plugin_source + driver_source)

    [warning] = run_hook_process(b"", ["node", script_path]).stdout.decode().splitlines()
    assert "turns are not being recorded" in warning
    assert "missing-python" in warning


def test_log_over_size_limit_is_truncated(workspace):
    workspace.home.mkdir()
    (workspace.home / "hook.log").write_text("old\n" * 300_000)
    assert run_hook(b"[]") is None
    [line] = read_hook_log().splitlines()
    assert "not a JSON object" in line


def test_tool_call_hook_imports_only_json_socket_and_threading(workspace):
    workspace.mount()

    def list_imports(*arguments):
        command = [sys.executable, "-X", "importtime", *arguments]
        process = run_hook_process(build_payload(workspace, "PreToolUse"), command)
        return {line.split("|")[-1].strip() for line in process.stderr.decode().splitlines()}

    hook_imports = list_imports(*build_hook_command("claude-code")[1:])
    allowed_imports = list_imports("-I", "-c", "import json, socket, threading")
    assert hook_imports - allowed_imports <= {
        "turnback",
        "turnback.harnesses",
        "turnback.harnesses.hook_payload",
        "turnback.hook",
        "turnback.locations",
        "turnback.overlayfs",
        "turnback.overlayfs.mount_table",
        "turnback.workspaces",
        "turnback.workspaces.discovery",
    }
    assert len(get_turn_fields(workspace)) == 1
