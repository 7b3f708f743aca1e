"""`turnback run` makes a step of each command, with no hooks."""

import shlex
import sys

import pytest

pytestmark = pytest.mark.any_capture

AGENT = """
import pathlib, subprocess
pathlib.Path("own").write_text("1")
subprocess.run(["bash", "-lc", "touch a; mkdir d; sh -c 'touch d/b'; true"])
pathlib.Path("own").write_text("2")
subprocess.run(["rm", "a"])
"""


def run_and_list_steps(workspace, *command):
    workspace.run_cli("run", "--", *command)
    return workspace.run_cli_json("log", "--steps")["turns"][-1]["steps"]


@pytest.mark.parametrize("shell", ["sh", "timeout 100 bash"])
def test_shell_commands_are_steps_that_can_be_restored(workspace, shell):
    workspace.run_shell("echo a > f; echo g > g")
    steps = run_and_list_steps(workspace, *shell.split(), "-c", "sed -i s/a/b/ f; rm g")
    assert [(step["id"], step["tool"], step["summary"]) for step in steps] == [
        ("1.1", "sed", "sed -i s/a/b/ f"),
        ("1.2", "rm", "rm g"),
    ]
    assert [change["program"] for change in workspace.run_cli_json("log", ".")["changes"]] == ["sed", "rm"]
    workspace.run_cli("restore", "--before", "1.2")
    assert workspace.read_text_files() == {"f": "b", "g": "g"}


@pytest.mark.fuse_only
def test_redirection_and_exec_are_labelled_with_their_commands(workspace):
    steps = run_and_list_steps(workspace, "bash", "-c", "seq 3 > out; echo x > own; exec rm out")
    assert [step["tool"] for step in steps] == ["seq", "bash", "rm"]


@pytest.mark.parametrize("launcher", ["", "timeout 100", "npx --offline --call"])
def test_agent_writes_between_commands_are_steps(workspace, tmp_path, launcher):
    (tmp_path / "agent.py").write_text(AGENT)
    command = [sys.executable, tmp_path / "agent.py"]
    if launcher.startswith("npx"):
        command = [shlex.join(map(str, command))]
    steps = run_and_list_steps(workspace, *launcher.split(), *command)
    assert [(step["added"], step["modified"], step["deleted"]) for step in steps] == [
        (1, 0, 0),
        (3, 0, 0),
        (0, 1, 0),
        (0, 0, 1),
    ]
    assert [step["summary"] for step in steps[1::2]] == ["touch a; mkdir d; sh -c 'touch d/b'; true", "rm a"]
    workspace.run_cli("restore", "1.2")
    assert workspace.read_text_files() == {"own": "1", "a": "", "d/b": ""}


def test_concurrent_commands_do_not_begin_step_at_every_write(workspace):
    loop = "for i in $(seq 50); do echo $i >> {}; sleep 0.002; done"
    steps = run_and_list_steps(workspace, "bash", "-c", f"({loop.format('a')}) & ({loop.format('b')}); wait")
    assert 2 <= len(steps) <= 3
    workspace.run_cli("undo")
    assert workspace.read_text_files() == {}


def test_steps_beyond_limit_are_merged(workspace):
    steps = run_and_list_steps(workspace, "sh", "-c", "for i in $(seq 1010); do (: > $i); done")
    assert len(steps) == 1000
    assert steps[-1]["added"] == 11
