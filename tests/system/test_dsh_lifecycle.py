"""Installing, configuring, stopping and restarting a real dsh."""

import contextlib
import fcntl
import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from support import external_tools
from support.harnesses import dsh as dsh_driver
from support.harnesses.dsh import Dsh
from support.harnesses.dsh_model_server import build_prompt, call_bash, call_write
from support.polling import wait_until
from support.processes import has_exited, kill_process
from support.workspace import TURNBACK_COMMAND

from turnback.harnesses.dsh.installer import read_plugin_files
from turnback.harnesses.install.diagnosis import diagnose_harness

pytestmark = [pytest.mark.network, pytest.mark.timeout(600)]  # the first test installs dsh


@pytest.fixture
def dsh(tmp_path, workspace):
    instance = Dsh(tmp_path, workspace.home)
    yield instance
    instance.close()


def get_manifest_path(dsh, profile):
    return dsh.home / "profiles" / profile / "package.json"


def read_bundles(dsh, profile):
    return json.loads(get_manifest_path(dsh, profile).read_text())["dsh"]["profile"]["bundles"]


def test_install_and_uninstall_are_idempotent(dsh):
    dsh.run_turnback("install", "dsh")
    dsh.run_turnback("install", "dsh", "--profile", "web")
    assert [read_bundles(dsh, profile).count("dsh-turnback") for profile in ("web", "headless")] == [1, 1]
    dsh.run_turnback("uninstall", "dsh", "--profile", "web")
    assert [read_bundles(dsh, profile).count("dsh-turnback") for profile in ("web", "headless")] == [0, 1]
    assert len(os.listdir(dsh.home / "turnback")) == 1
    dsh.run_turnback("uninstall", "dsh")
    assert "dsh-turnback" not in read_bundles(dsh, "headless")
    assert os.listdir(dsh.home / "turnback") == []
    assert "not installed" in dsh.run_turnback("uninstall", "dsh").stdout


def test_install_failure_names_cause(dsh):
    def get_install_error(profile, **env):
        (line,) = dsh.run_turnback("install", "dsh", "--profile", profile, expected_status=1, **env).stderr.splitlines()
        return line

    assert "dsh is not on PATH" in get_install_error("web", PATH=str(dsh.temporary_directory))
    assert "invalid profile name" in get_install_error("a/b")
    get_manifest_path(dsh, "web").parent.mkdir(parents=True)
    get_manifest_path(dsh, "web").write_text('{"dependencies": {"dsh-rollback": "0.1.1"}}')
    assert "dsh plugin --profile web remove dsh-rollback" in get_install_error("web")
    get_manifest_path(dsh, "web").write_text("{")
    assert "cannot read" in get_install_error("web")


def test_headless_run_is_recorded_and_leaves_no_mount(dsh, workspace):
    dsh.run_turnback("install", "dsh", "--profile", "headless")
    # A relative path starts at dsh's own working directory, which is older than the mount.
    code = "(await import('node:fs')).writeFileSync('direct', 'x'); await tools.write({file_path: 'a', content: 'x'})"
    result = dsh.run_headless(
        workspace.path, ("run_code", {"code": code, "description": "write"}), DSH_TOOLS_MODE="code"
    )
    assert "turnback" not in result.stderr
    assert sorted(os.listdir(workspace.path)) == ["a", "direct"]
    assert not os.path.ismount(workspace.path)
    workspace.run_cli("undo")
    assert os.listdir(workspace.path) == []

    workspace.mount()
    dsh.run_headless(workspace.path, call_write("a", "x"))
    assert os.path.ismount(workspace.path), "dsh did not make this mount, so it must leave it"


def test_mount_ends_with_last_of_two_dsh_processes(dsh, workspace, tmp_path):
    (tmp_path / "second").mkdir()
    with contextlib.closing(Dsh(tmp_path / "second", workspace.home)) as second_dsh:
        for index, instance in enumerate((dsh, second_dsh)):
            instance.run_turnback("install", "dsh", "--profile", "web")
            instance.start().create_session(workspace.path).run_turn(call_write(f"file-{index}", "x"))
        daemon_pid = workspace.get_daemon_pid()
        dsh.stop()
        assert workspace.get_daemon_pid() == daemon_pid
    assert not os.path.ismount(workspace.path)


def test_history_survives_exit_and_crash(dsh, workspace):
    dsh.run_turnback("install", "dsh", "--profile", "web")
    session = dsh.start().create_session(workspace.path)
    first = session.run_turn(call_write("a", "x"))
    session.run_turn(call_write("b", "x"))
    dsh.stop()
    assert not os.path.ismount(workspace.path)

    dsh.start()
    session.run_command(f"/roller-restore {first}")
    assert os.listdir(workspace.path) == ["a"]
    session.begin_turn(call_write("c", "x"), call_bash("touch paused; cd /; sleep 2"))
    wait_until((workspace.path / "paused").exists)
    dsh.stop(signal.SIGKILL)
    wait_until(lambda: not os.path.ismount(workspace.path))

    dsh.start()
    session.run_command("/turnback")
    session.run_turn(call_write("d", "x"))
    crashed = session.get_events("turn/end")[2]["seq"]
    assert f" {crashed} " in session.run_command("/turnback")
    session.run_command(f"/roller-restore {crashed}")
    assert sorted(os.listdir(workspace.path)) == ["a", "c", "paused"]
    assert session.get_warnings() == []


def read_with_newer_session_store(dsh, session, expected_status=0):
    names = ("session-persistence-jsonl", "session-persistence", "session", "scope", "llm")
    packages = ["@deepseek-ai/cordis", *(f"@deepseek-ai/dsh-{name}@0.1.5-rc.2" for name in names)]
    programs = external_tools.install_with_pnpm("dsh-session-store", packages, autoInstallPeers=False)
    script = Path(dsh_driver.__file__).with_name("migrate_dsh_log.mjs")
    arguments = (programs.parents[1], dsh.home / "sessions", session.id)
    return dsh.run_program("node", script, *arguments, expected_status=expected_status).stdout


def test_repaired_and_new_log_entries_are_migrated_by_newer_dsh(dsh, workspace):
    def log_notice_and_warning(plugin_files, session=None):
        for name, content in plugin_files.items():
            path = dsh.home / "profiles/web/node_modules/dsh-turnback" / name
            path.unlink()  # it is a hard link into pnpm's store
            path.write_bytes(content)
        dsh.start()
        session = session or dsh.create_session(workspace.path)
        session.run_command("/turnback")
        session.run_turn(call_bash("touch a"))
        session.run_command("/rollback")
        kill_process(workspace.get_daemon_pid())
        session.run_turn()
        dsh.stop()
        return session

    dsh.run_turnback("install", "dsh", "--profile", "web")
    files = read_plugin_files()
    source_pattern = re.compile(rb"\{ kind: '(user'|plugin', plugin: 'turnback') \}")
    old_files = {name: source_pattern.sub(b"{ kind: 'turnback' }", content) for name, content in files.items()}
    session = log_notice_and_warning(old_files)
    read_with_newer_session_store(dsh, session, expected_status=1)
    assert "repaired 1 session log;" in dsh.run_turnback("install", "dsh", "--profile=web", "--repair-logs").stdout
    log_notice_and_warning(files, session)
    events = read_with_newer_session_store(dsh, session)
    assert events.count("the user restored files") == events.count("recording had stopped") == 2


def test_install_without_dsh_on_path_uses_last_started_dsh_and_reports_old_settings(dsh, workspace):
    dsh.run_headless(workspace.path)
    patch_path = dsh.home / "profiles/headless/cordis.patch.yml"
    patch_path.write_text("- id: rollback # mine\n  config:\n    notifyModel: false\n")
    search_path = external_tools.get_node_installer_path("pnpm-12") + ":/usr/bin:/bin"
    output = dsh.run_turnback("install", "dsh", "--profile", "headless", PATH=search_path).stdout
    assert f"{patch_path} has settings under `id: rollback`" in output
    assert "dsh-turnback" in read_bundles(dsh, "headless")


def test_relative_store_dir_starts_at_dsh_home(dsh, workspace):
    dsh.run_turnback("install", "dsh", "--profile", "headless")
    dsh.configure_plugin("headless", storeDir="history")
    dsh.run_headless(workspace.path, call_write("a", "x"))
    dsh.run_turnback("-C", workspace.path, "undo", TURNBACK_HOME=str(dsh.home / "history"))
    assert os.listdir(workspace.path) == []


def test_store_dir_and_notify_model_settings_apply(dsh, workspace):
    dsh.run_turnback("install", "dsh", "--profile", "web")
    dsh.configure_plugin("web", storeDir="~/history", notifyModel=False)
    session = dsh.start().create_session(workspace.path)
    session.run_turn(call_write("one.txt", "x"))
    session.run_turn(call_write("two.txt", "x"))
    dsh.run_turnback("-C", workspace.path, "undo", TURNBACK_HOME=str(dsh.home.parent / "history"))
    session.run_command("/rollback")
    assert os.listdir(workspace.path) == []
    assert not workspace.home.exists()
    before = dsh.model.get_messages("user")
    session.run_turn()
    assert len(dsh.model.get_messages("user")) == len(before) + 1


def test_invalid_setting_is_named(dsh, workspace):
    dsh.run_turnback("install", "dsh", "--profile", "headless")
    dsh.configure_plugin("headless", notifyModel="no")
    assert "notifyModel must be true or false" in dsh.run_headless(workspace.path, expected_status=1).stderr


def test_reinstall_after_move_repairs_plugin(dsh, workspace, monkeypatch):
    monkeypatch.setenv("DSH_HOME", str(dsh.home))
    old = dsh.temporary_directory / "old-prefix"
    old.symlink_to(sys.prefix)
    dsh.run_program(old / "bin/python", "-I", "-m", "turnback", "install", "dsh", "--profile", "headless")
    old.unlink()
    (warning,) = dsh.run_headless(workspace.path, call_write("a", "x")).stderr.splitlines()
    assert "run `turnback install dsh` again" in warning
    assert diagnose_harness("dsh", str(workspace.path)) == [
        ("dsh", False, "out of date; run `turnback install dsh --profile headless`")
    ]
    dsh.run_turnback("install", "dsh", "--profile", "headless")
    assert diagnose_harness("dsh", str(workspace.path)) == [("dsh", True, "set up in the profile headless")]
    assert dsh.run_headless(workspace.path, call_write("b", "x")).stderr == ""
    workspace.run_cli("undo")
    assert os.listdir(workspace.path) == ["a"]

    dsh.configure_plugin("headless", notifyModel=False)
    dsh.run_turnback("uninstall", "dsh")
    dsh.run_headless(workspace.path, call_write("c", "x"))
    assert len(workspace.run_cli_json("log")["turns"]) == 1


def test_newer_session_api_works_after_one_warning(workspace, tmp_path):
    plugin = tmp_path / "node_modules/dsh-turnback"
    agent = tmp_path / "node_modules/@deepseek-ai/dsh-agent"
    plugin.mkdir(parents=True)
    for name, data in read_plugin_files().items():
        (plugin / name).write_bytes(data)
    agent.mkdir(parents=True)
    (agent / "package.json").write_text('{"version": "0.2.0-rc.2"}')
    script = Path(dsh_driver.__file__).with_name("fake_dsh.mjs")
    command = ["node", script, plugin / "index.js", workspace.path]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert result.returncode == 0, result.stderr
    (warning,) = result.stderr.splitlines()
    assert "dsh 0.2.0-rc.2 has not been validated" in warning
    replies = json.loads(result.stdout)
    assert replies["restored"]["text"].startswith("Restored files to turn/end 10 (turn 1).")
    assert os.listdir(workspace.path) == ["a"]
    assert replies["notice"]["source"]["kind"] == "turnback"
    assert "needs a session with a working directory" in replies["withoutDirectory"]


def test_headless_code_mode_in_home_with_default_store_is_recorded(dsh):
    del dsh.env["TURNBACK_HOME"]
    home = dsh.home.parent
    dsh.run_turnback("install", "dsh", "--profile", "headless")
    code = "await tools.write({file_path: 'a', content: 'x'}); await tools.write({file_path: 'b', content: 'x'})"
    result = dsh.run_headless(home, ("run_code", {"code": code, "description": "write"}), DSH_TOOLS_MODE="code")
    (warning,) = (line for line in result.stderr.splitlines() if "turnback" in line)  # Node.js prints a warning too
    assert "only the edit tools are being recorded" in warning
    dsh.run_turnback("-C", home, "rollback")
    assert [(home / name).exists() for name in "ab"] == [True, False]


def test_home_directory_in_git_repository_records_shell_commands(dsh):
    del dsh.env["TURNBACK_HOME"]
    home = dsh.home.parent
    (home / "profile").write_text("old")
    dsh.run_program("git", "init", "-q", home)
    dsh.run_turnback("install", "dsh", "--profile", "headless")
    result = dsh.run_headless(home, call_write("a", "x"), call_bash("rm profile; echo more >> a"))
    assert "only the shell and the edit tools are being recorded" in result.stderr
    assert "`turnback run --capture seccomp -- dsh`" in result.stderr
    dsh.run_turnback("-C", home, "undo")
    assert (home / "profile").read_text() == "old"
    assert not (home / "a").exists()


def test_session_inside_seccomp_run_of_other_workspace_runs_commands(dsh, workspace, tmp_path):
    other_directory = tmp_path / "other"
    other_directory.mkdir()
    dsh.run_turnback("install", "dsh", "--profile", "headless")
    # The process that keeps the workspace's daemon running waits for its standard input to close.
    run_command = [*TURNBACK_COMMAND, "run", "--capture", "seccomp", "--"]
    options = {"cwd": workspace.path, "env": dsh.env, "stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([*run_command, "sh", "-c", "echo ready; cat"], **options) as process:
        assert process.stdout.readline() == b"ready\n"
        prompt = build_prompt(call_bash("touch a"), call_write("b", "x"))
        dsh_command = ["env", "-C", workspace.path, "dsh", "--profile", "headless", prompt]
        result = dsh.run_program(*run_command, *dsh_command, cwd=other_directory)
    assert "only the edit tools are being recorded" in result.stderr
    dsh.run_turnback("-C", workspace.path, "rollback")
    assert sorted(os.listdir(workspace.path)) == ["a"]


def test_filtered_command_survives_daemon_death_and_ends_with_dsh(dsh, workspace):
    dsh.env["TURNBACK_HOME"] = str(dsh.temporary_directory / "unused")
    dsh.env["DSH_PERMISSION_MODE"] = "danger-full-access" if os.getuid() == 0 else "workspace-write"
    dsh.run_turnback("install", "dsh", "--profile", "web")
    dsh.configure_plugin("web", storeDir=str(workspace.home))
    session = dsh.start().create_session(workspace.path)
    with open(workspace.path / "notes", "w") as locked_file:
        fcntl.flock(locked_file, fcntl.LOCK_EX)
        session.begin_turn(call_bash("touch ready; until [ -e resume ]; do sleep 0.02; done; rm notes; kill -TERM $$"))
        wait_until((workspace.path / "ready").exists, dsh_driver.TIMEOUT_SECONDS)
        kill_process(workspace.get_daemon_pid())
        (workspace.path / "resume").touch()
        session.wait_for_turn_end()
        # bubblewrap converts a signal to an exit status itself.
        assert os.getuid() != 0 or "SIGTERM" in dsh.model.get_messages("tool")[-1]
        assert [change["session"] for change in workspace.run_cli_json("log", "notes")["changes"]] == [session.id]

        session.begin_turn(call_bash("touch looping; while :; do sleep 0.02; done"))
        wait_until((workspace.path / "looping").exists, dsh_driver.TIMEOUT_SECONDS)
        descendants = psutil.Process(dsh.process.pid).children(recursive=True)
        dsh.stop(signal.SIGKILL)
        wait_until(lambda: all(has_exited(process.pid) for process in descendants))
