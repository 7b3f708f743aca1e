"""What `turnback install` sets up, in real Copilot CLI and Qwen Code."""

import contextlib
import sys

import pytest
from support.harnesses.copilot import Copilot
from support.harnesses.model_server import ScriptedModel
from support.harnesses.qwen import Qwen

# The first test installs the harnesses.
pytestmark = [pytest.mark.network, pytest.mark.timeout(600)]


@pytest.fixture
def agent(request, workspace, tmp_path):
    with contextlib.closing(ScriptedModel()) as model:
        yield request.param(workspace, model, tmp_path)


def list_turns(workspace):
    return [(turn["label"], turn["added"], turn["open"]) for turn in workspace.send_request("log")["turns"]]


@pytest.mark.parametrize("agent", [Copilot, Qwen], indirect=True)
def test_plain_start_records_turns_and_delivers_notice_and_tools(agent, workspace):
    workspace.run_shell("git init -q; echo .env > .gitignore")
    agent.run_turnback("install", agent.name)
    # The name is spelled in two parts, so that only the notice can bring it into a request.
    calls = agent.call_shell("touch sur''plus"), agent.call_edit("edited", "1")
    agent.send_prompt("first", *calls, under_run=False)
    assert list_turns(workspace) == [("first", 2, False)]
    assert workspace.run_cli_json("undo")["deleted"] == ["edited", "surplus"]

    calls = agent.call_edit(".env", "1"), agent.call_mcp_tool("rollback_files")
    requests, _ = agent.send_prompt("/turnback rollback", *calls, under_run=False)
    assert agent.name == "copilot" or "The user typed: /turnback rollback" in requests[0]  # `copilot -p` has no skills
    assert "surplus" in requests[1]
    assert "rollback: restored 1 file mutation" in requests[2]
    assert not (workspace.path / ".env").exists()


@pytest.mark.parametrize("agent", [Copilot], indirect=True)
def test_copilot_with_claude_settings_and_subagent_has_one_turn_to_undo(agent, workspace):
    workspace.run_shell("git init -q")
    agent.run_turnback("install", "copilot", "--project")
    agent.run_turnback("install", "claude-code", "--project")
    calls = agent.call_subagent(), agent.call_shell("touch child"), None, agent.call_shell("touch parent")
    agent.send_prompt("delegate", *calls, under_run=False)
    assert list_turns(workspace) == [("delegate", 2, False), ("help out", 1, False)]
    assert workspace.run_cli_json("undo")["deleted"] == ["child", "parent"]


@pytest.mark.parametrize("agent", [Copilot], indirect=True)
def test_copilot_with_missing_interpreter_does_not_deny_tool_calls(agent, workspace):
    agent.run_turnback("install", "copilot")
    hooks_path = agent.home / ".copilot/hooks/turnback.json"
    hooks_path.write_text(hooks_path.read_text().replace(sys.executable, "/missing/python"))
    agent.send_prompt("edit", agent.call_shell("touch created"), under_run=False)
    assert (workspace.path / "created").exists()
    assert not workspace.store_path.exists()
