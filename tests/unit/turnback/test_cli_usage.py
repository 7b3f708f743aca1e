"""The command line where no mount is needed: help, usage errors, completion, start-up and reports."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from support.terminal import Terminal
from support.workspace import TIMEOUT_SECONDS, TURNBACK_COMMAND

from turnback.cli.context import CommandContext
from turnback.cli.main import build_parser, parse_arguments, run_command_line
from turnback.cli.output import Styler
from turnback.cli.reports import format_restore_report
from turnback.client.client import Client
from turnback.store.store import Store

REPOSITORY_ROOT = Path(__file__).parents[3]
COMMAND_NAMES = sorted(build_parser()._subparsers._group_actions[0].choices)


@pytest.fixture
def empty_store(workspace):
    """Creates the workspace's store, and holds its lock until `close` is called or the test ends."""
    store = Store.open(workspace.store_path, str(workspace.path))
    yield store
    store.close()


def run_process(command, **options):
    return subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT_SECONDS, **options)


@pytest.mark.parametrize("command_name", COMMAND_NAMES)
def test_command_has_examples_and_manual_entry(command_name, capsys):
    with pytest.raises(SystemExit, match="0"):
        parse_arguments([command_name, "--help"])
    assert "examples:\n  " in capsys.readouterr().out
    assert f"`{command_name}" in (REPOSITORY_ROOT / "docs/commands.md").read_text()


@pytest.mark.parametrize(
    "arguments",
    [
        ["frobnicate"],
        ["restore"],
        ["restore", "-1"],
        ["restore", "src/three"],
        ["restore", "9" * 30],
        ["restore", "3", "--forse"],
        ["revert", "start"],
        ["rollback", "0"],
        ["undo", "--all", "--session", "a"],
        ["undo", "--session", ""],
        ["undo", "some\x1b[2Jpath\n"],
        ["turn"],
        ["install", "emacs"],
        ["-C", "", "undo"],
    ],
)
def test_parser_invalid_arguments_prints_one_line_and_exits_2(arguments, capsys):
    with pytest.raises(SystemExit, match="2"):
        parse_arguments(arguments)
    stdout, stderr = capsys.readouterr()
    assert not stdout
    assert stderr[:-1].isprintable()
    assert stderr.endswith("--help`\n")


def test_parser_paths_after_options_are_accepted():
    options = parse_arguments(["restore", "3", "--force", "a", "--dry-run", "b", "--", "--all"])
    assert options.turn == 3
    assert options.paths == ["a", "b", "--all"]
    assert options.force
    assert not options.all


def test_version_option_prints_version(workspace):
    assert workspace.run_cli("--version").stdout.startswith("turnback 0.")


def test_command_outside_workspace_suggests_mount(workspace):
    stderr = workspace.run_cli("undo", expected_status=1).stderr
    assert stderr.count("\n") == 1
    assert "turnback mount" in stderr
    assert not workspace.home.exists()


@pytest.mark.parametrize("arguments", [["mount"], ["run", "--", "true"], ["undo"]])
def test_directory_option_missing_directory_is_rejected(workspace, arguments):
    stderr = workspace.run_cli("-C", workspace.path / "missing", *arguments, expected_status=1).stderr
    assert stderr.count("\n") == 1
    assert "missing is not a directory" in stderr
    assert not workspace.home.exists()


@pytest.mark.parametrize("platform", ["darwin", "win32"])
def test_entry_point_on_other_platform_requires_linux(platform):
    code = f"import sys; sys.platform = {platform!r}; from turnback.__main__ import main; sys.exit(main())"
    process = run_process([sys.executable, "-Ic", code, "status"])
    assert process.returncode == 1
    assert process.stderr.count("\n") == 1
    assert "needs Linux" in process.stderr


@pytest.mark.parametrize("variables", [{}, {"PYTHONPATH": "."}])
def test_entry_point_without_isolation_imports_nothing_from_working_directory(workspace, variables):
    for module_name in ("xxhash", "argparse", "json", "socket", "store"):
        (workspace.path / f"{module_name}.py").write_text(f"raise SystemExit('imported {module_name}.py')")
    command = [sys.executable, "-m", "turnback", "status"]
    process = run_process(command, cwd=workspace.path, env=workspace.env | variables)
    assert "is not in a turnback workspace" in process.stderr


def test_completion_bash_completes_commands_and_options(workspace):
    script = workspace.run_cli("completion", "bash").stdout
    script += """
        print_completions() {
            COMP_WORDS=(turnback "$@"); COMP_CWORD=$#; COMPREPLY=(); _shtab_turnback; echo "${COMPREPLY[*]}"
        }
        print_completions rol
        print_completions undo --dry
    """
    assert run_process(["bash"], input=script).stdout.split() == ["rollback", "--dry-run"]


@pytest.mark.parametrize("shell", ["zsh", "fish"])
def test_completion_other_shell_prints_script(workspace, shell):
    assert "keep-git" in workspace.run_cli("completion", shell).stdout


def test_ui_without_terminal_is_rejected(workspace, empty_store):
    assert "needs a terminal" in workspace.run_cli("ui", expected_status=1).stderr


def test_slow_request_on_terminal_shows_progress_bar():
    code = """if True:
        from turnback.cli.progress import InteractiveClient
        from turnback.client.client import Client

        def reply_after_input(self, op, on_progress):
            on_progress(1, 2)
            return {"line": input()}

        Client.send_request = reply_after_input
        InteractiveClient("/workspace", "/store").undo()
    """
    with Terminal([sys.executable, "-Ic", code], os.environ) as terminal:
        terminal.wait_for_text("50%")
        terminal.send_keys("\n")
        assert terminal.wait_for_exit() == 0
    assert "Restoring" in terminal.text


def test_interrupt_while_waiting_for_store_prints_nothing(workspace, empty_store):
    with Terminal([*TURNBACK_COMMAND, "-C", workspace.path, "status"], workspace.env) as terminal:
        # lmdb is loaded when the command first tries to open the store, which is after start-up.
        while "lmdb" not in Path(f"/proc/{terminal.process.pid}/maps").read_text():
            time.sleep(0.02)
        time.sleep(0.5)
        terminal.send_keys("\x03")
        assert terminal.wait_for_exit() in (128 + signal.SIGINT, -signal.SIGINT)
    assert terminal.text.strip() == "^C"


def test_status_after_failed_sync_shows_error(workspace, empty_store, monkeypatch, capsys):
    status = {
        "workspace": str(workspace.path),
        "store": str(workspace.store_path),
        "store_bytes": 0,
        "mounted": False,
        "mountpoint": None,
        "pid": None,
        "turns": 0,
        "open_turns": [],
        "interrupted": None,
        "unwatched": 0,
        "sync_error": "fsync failed: Input/output error",
    }
    monkeypatch.setattr(Client, "send_request", lambda *args, **kwargs: status)
    assert run_command_line(["-C", str(workspace.path), "status"]) == 0
    assert "Sync failed fsync failed: Input/output error\n" in capsys.readouterr().out
    status["sync_error"] = None
    assert run_command_line(["-C", str(workspace.path), "status"]) == 0
    assert "Sync failed" not in capsys.readouterr().out


def test_reply_with_sync_error_prints_warning(workspace, empty_store, monkeypatch, capsys):
    monkeypatch.setattr(Client, "send_request", lambda *args, **kwargs: {"turn": 1, "sync_error": "the disk is full"})
    assert run_command_line(["-C", str(workspace.path), "turn", "end"]) == 0
    assert capsys.readouterr() == ("Ended turn 1.\n", "turnback: warning: the disk is full\n")


@pytest.mark.parametrize(
    ("reason", "remedies", "expected_options"),
    [
        ("changed afterwards", ["merge", "force"], ["--merge", "--force"]),
        ("changed afterwards", ["force"], ["--force"]),
        ("the directory contains --force and --merge", ["move_entry"], []),
    ],
)
def test_restore_report_advice_depends_on_remedies_not_reason(reason, remedies, expected_options):
    result = {
        "summary": "undo turn 1",
        "session": "agent",
        "dry_run": False,
        "retry": ["revert", "1"],
        "conflicts": [{"path": "a", "reason": reason, "code": "conflict", "remedies": remedies}],
        **{field: [] for field in ("written", "deleted", "merged", "ignored", "failed", "notes")},
    }
    count_line, *advice = format_restore_report(result, "undo", CommandContext(None), Styler(None))[2:]
    assert count_line == "1 path left untouched."
    expected_commands = [f"turnback revert 1 {option}" for option in expected_options] or ["turnback revert 1"]
    assert [line.split("`")[1] for line in advice] == expected_commands
