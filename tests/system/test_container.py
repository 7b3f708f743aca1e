"""Real harnesses in a seccomp run, and in what a default container offers: no /dev/fuse and no capabilities."""

import contextlib
import json
import subprocess

import pytest
from support.harnesses.agents import Codex, Gemini
from support.harnesses.dsh import Dsh
from support.harnesses.dsh_model_server import build_prompt, call_bash, call_write
from support.harnesses.model_server import ScriptedModel
from support.unprivileged import NOBODY_ID, run_unprivileged
from support.workspace import GIT_PRELUDE, TIMEOUT_SECONDS, TURNBACK_COMMAND

pytestmark = [pytest.mark.network, pytest.mark.seccomp_only, pytest.mark.timeout(600)]


@pytest.fixture
def model():
    model = ScriptedModel()
    yield model
    model.close()


@pytest.mark.root
@pytest.mark.parametrize(("agent_class", "user_id"), [(Codex, NOBODY_ID), (Gemini, 0)], ids=["user", "root"])
def test_harness_is_recorded_and_undone_exactly(workspace, model, tmp_path, agent_class, user_id):
    workspace.run_shell(f"{GIT_PRELUDE} git init -q; echo 0 > edited; git add .; git commit -qm 1; echo secret > .env")
    agent = agent_class(workspace, model, tmp_path)
    subprocess.run(["chown", "-R", f"{user_id}:{user_id}", tmp_path], check=True)
    before = workspace.read_manifest()

    def run_in_container(*command, expected_status=0):
        options = {"env": agent.env, "stdin": subprocess.DEVNULL, "timeout": TIMEOUT_SECONDS}
        process = run_unprivileged(command, tmp_path, is_container=True, user_id=user_id, **options)
        assert process.returncode == expected_status, process.stdout + process.stderr
        return process

    turnback = [*TURNBACK_COMMAND, "-C", workspace.path]
    findings = json.loads(run_in_container(*turnback, "doctor", "--json", expected_status=1).stdout)["findings"]
    levels = {finding["check"]: finding["level"] for finding in findings}
    assert (levels["FUSE device"], levels["seccomp"]) == ("problem", "ok")
    run_in_container(*turnback, "install", agent.name)

    model.script[:] = [agent.call_shell("rm .env; sed -i s/0/1/ edited; mkdir d"), agent.call_edit("d/created", "1")]
    process = run_in_container(*turnback, "run", "--", *agent.build_command("edit", resume=False))

    assert process.stderr.startswith("Recording through seccomp, without a mount: /dev/fuse does not exist.\n")
    assert workspace.read_text_files() == {"edited": "1", "d/created": "1"}
    turns = json.loads(run_in_container(*turnback, "log", "--json").stdout)["turns"]
    assert turns[-1]["label"] == "edit"
    run_in_container(*turnback, "undo")
    assert workspace.read_manifest() == before


def test_dsh_plugin_records_inside_run(workspace, tmp_path):
    with contextlib.closing(Dsh(tmp_path, workspace.home)) as dsh:
        dsh.run_turnback("install", "dsh", "--profile", "headless")
        prompt = build_prompt(call_write("written", "x"), call_bash("touch created"))
        result = dsh.run_program(*workspace.build_cli_command("run", "--", "dsh", "--profile", "headless", prompt))
    assert "not record" not in result.stderr.rpartition("turnback: turn")[0]
    dsh_turn = workspace.send_request("log", steps=True)["turns"][-1]
    assert [step["tool"] for step in dsh_turn["steps"]] == ["write", "bash"]
    workspace.run_cli("undo")
    assert workspace.read_manifest() == {}
