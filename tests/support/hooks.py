"""Run `turnback hook` as a harness does, with payloads that follow Claude Code's documentation."""

import json
import os
import subprocess
from pathlib import Path

from support.workspace import TIMEOUT_SECONDS, TURNBACK_COMMAND
from turnback.harnesses.install.targets import build_hook_command

CLI_HOOK_COMMAND = (*TURNBACK_COMMAND, "hook", "claude-code")


def read_hook_log():
    log_path = Path(os.environ["TURNBACK_HOME"], "hook.log")
    return log_path.read_text() if log_path.exists() else ""


def run_hook_process(stdin_data, command, **options):
    options = {"cwd": "/", **options}
    process = subprocess.run(command, input=stdin_data, capture_output=True, timeout=TIMEOUT_SECONDS, **options)
    assert process.returncode == 0
    return process


def run_hook(stdin_data, command=CLI_HOOK_COMMAND, **options):
    """Return the hook's output object, or None. A crashed hook also exits with 0, so assert that it did not raise."""
    process = run_hook_process(stdin_data, command, **options)
    assert process.stderr == b""
    assert "Traceback" not in read_hook_log()
    return json.loads(process.stdout) if process.stdout else None


def build_payload(workspace, event, session="one", **fields):
    common_fields = {"transcript_path": "/t.jsonl", "cwd": str(workspace.path), "permission_mode": "default"}
    return json.dumps({**common_fields, "session_id": session, "hook_event_name": event, **fields}).encode()


def send_event(workspace, event, session="one", harness="claude-code", **fields):
    """Run the hook through a shell, as a harness does. This process is the harness."""
    command = ["sh", "-c", '"$@" || true', "sh", *build_hook_command(harness)]
    return run_hook(build_payload(workspace, event, session, **fields), command)


def run_tool_call(workspace, script, call_id, **fields):
    """Run `script` between the two tool events. Return the output of the second."""
    fields |= {"tool_name": "Bash", "tool_input": {"command": script}, "tool_use_id": call_id}
    assert send_event(workspace, "PreToolUse", **fields) is None
    workspace.run_shell(script)
    return send_event(workspace, "PostToolUse", tool_response={"stdout": "", "interrupted": False}, **fields)


def run_prompt(workspace, prompt, script):
    """Run a turn with one tool call. Return the output of its first event."""
    output = send_event(workspace, "UserPromptSubmit", prompt=prompt, prompt_id=prompt)
    run_tool_call(workspace, script, f"toolu_{prompt}")
    assert send_event(workspace, "Stop", stop_hook_active=False) is None
    return output


def get_turn_fields(workspace, *field_names):
    return [tuple(turn[name] for name in field_names) for turn in workspace.send_request("log")["turns"]]
