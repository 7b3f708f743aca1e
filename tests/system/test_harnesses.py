"""What `turnback install` sets up, in the real harnesses."""

import fcntl
import os

import pytest
from support.harnesses.agents import Codex, Gemini, OpenCode
from support.harnesses.model_server import ScriptedModel
from support.polling import wait_until

# The first test installs the harnesses.
pytestmark = [pytest.mark.network, pytest.mark.timeout(600)]


@pytest.fixture
def agent(request, workspace, tmp_path):
    model = ScriptedModel()
    yield request.param(workspace, model, tmp_path)
    model.close()


def read_visible_files(workspace):
    # Codex's sandbox makes mount points in the workspace, and OpenCode keeps files beside a project's plugin.
    return workspace.read_manifest(skip=lambda path: path.startswith("."))


def get_turns_by_label(workspace):
    return {turn["label"]: turn for turn in workspace.run_cli_json("log")["turns"]}


@pytest.mark.parametrize(
    ("agent", "capture"), [(Codex, "fuse"), (Codex, "seccomp"), (Gemini, "fuse"), (OpenCode, "fuse")], indirect=True
)
def test_restore_to_first_of_two_turns_notifies_model(agent, workspace):
    workspace.run_shell("echo 0 > edited; echo 0 > deleted")
    agent.run_turnback("install", agent.name)

    agent.send_prompt("first edit", agent.call_shell("echo 1 > edited; mkdir created; echo 1 > created/one"))
    after_first = read_visible_files(workspace)
    # The name is spelled in two parts, so that only the notice can bring it into a request.
    agent.send_prompt(
        "second edit",
        agent.call_shell("echo 2 > edited; rm deleted; touch sur''plus"),
        agent.call_shell("mv created moved"),
    )
    assert set(read_visible_files(workspace)) == {"edited", "moved", "moved/one", "surplus"}

    turns = get_turns_by_label(workspace)
    assert turns["first edit"]["session"] == turns["second edit"]["session"]
    workspace.run_cli("restore", turns["first edit"]["turn"])
    assert read_visible_files(workspace) == after_first

    calls = (
        agent.call_shell("echo 3 > retained"),
        agent.call_shell("echo 3 > edited"),
        agent.call_mcp_tool("rollback_files", count=1),
    )
    requests, _ = agent.send_prompt("third edit", *calls)
    assert "surplus" in requests[0]
    assert requests[-1].count("surplus") == requests[0].count("surplus")
    assert "rollback: restored 1 file mutation" in requests[-1]
    assert workspace.run_shell("cat edited retained") == "1\n3\n"


@pytest.mark.parametrize("agent", [Codex, Gemini, OpenCode], indirect=True)
def test_plain_start_in_subdirectory_records_shell_and_edit_tools(agent, workspace):
    workspace.run_shell("git init -q; mkdir sub; echo secret > sub/.env")
    agent.run_turnback("install", agent.name)

    calls = agent.call_shell("rm .env; git rev-parse --show-prefix > prefix"), agent.call_edit("edited", "1")
    _, output = agent.send_prompt("edit", *calls, under_run=False, subdirectory="sub")

    assert "turnback" not in output.replace("mcp: turnback", "")
    assert workspace.read_text_files() == {"sub/edited": "1", "sub/prefix": "sub/"}
    wait_until(lambda: not os.path.ismount(workspace.path))
    workspace.run_cli("-C", workspace.path / "sub", "undo")
    assert workspace.read_text_files() == {"sub/.env": "secret"}


@pytest.mark.parametrize("agent", [Codex, Gemini, OpenCode], indirect=True)
def test_project_install_with_refused_mount_stops_prompt_once(agent, workspace):
    workspace.mount().unmount()
    agent.run_turnback("install", agent.name, "--project")
    if agent.name == "codex":
        with open(agent.home / ".codex/config.toml", "a") as settings:
            settings.write(f'[projects."{workspace.path}"]\ntrust_level = "trusted"\n')

    with open(workspace.path / "database", "w") as lock_file:
        fcntl.flock(lock_file, fcntl.LOCK_EX)
        requests, output = agent.send_prompt("/turnback undo", under_run=False, expects_stop=True)
        assert requests == []
        assert "holds a lock" in output
        requests, output = agent.send_prompt("/turnback undo", agent.call_mcp_tool("undo_turn"), under_run=False)

    assert agent.name == "codex" or "The user typed: /turnback undo" in requests[0]
    assert "not mounted; run `turnback mount`" in requests[-1]
    assert "turnback is not recording" in output


@pytest.mark.parametrize("agent", [OpenCode], indirect=True)
def test_subagent_changes_belong_to_parent_turn(agent, workspace):
    agent.run_turnback("install", agent.name)
    workspace.mount()
    task = {"name": "task", "arguments": {"description": "help", "prompt": "help out", "subagent_type": "general"}}

    agent.send_prompt(
        "delegate", task, agent.call_shell("echo 1 > child"), None, agent.call_shell("echo 1 > parent"), under_run=False
    )

    assert [(turn["label"], turn["added"], turn["open"]) for turn in workspace.send_request("log")["turns"]] == [
        ("delegate", 2, False)
    ]
