"""`turnback run` without a mount: choosing the capture, the shim, and the other interfaces inside such a run."""

import contextlib
import fcntl
import json
import os
import shlex
import signal
import socket
import subprocess
import sys

import psutil
import pytest
from support.assertions import assert_one_line_error
from support.polling import wait_until
from support.processes import kill_process
from support.workspace import TIMEOUT_SECONDS, TURNBACK_COMMAND

from turnback.api import Workspace
from turnback.client import seccomp_probe
from turnback.client.client import Client
from turnback.store.errors import TurnbackError

pytestmark = pytest.mark.seccomp_only
needs_fuse = pytest.mark.skipif(not os.path.exists("/dev/fuse"), reason="needs FUSE")

TURNBACK = shlex.join(TURNBACK_COMMAND)


@contextlib.contextmanager
def start_shell(workspace, *options):
    """Yield a run of a shell that reads commands from its stdin. It exits at the end of the block."""
    command = workspace.build_cli_command("run", *options, "--", "bash", "-e")
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(command, text=True, **pipes) as shell:
        run_in_shell(shell, "true")
        yield shell


def run_in_shell(shell, script):
    """Return the output of `script`, which must succeed."""
    shell.stdin.write(f"{script}\necho; echo finished\n")
    shell.stdin.flush()
    lines = []
    while (line := shell.stdout.readline()) != "finished\n":
        assert line, shell.stderr.read()
        lines.append(line)
    return "".join(lines).strip()


def finish_shell(shell):
    """Return the stderr of the run."""
    return shell.communicate(timeout=TIMEOUT_SECONDS)[1]


def run_with_default_capture(workspace, script, expected_status=0):
    command = [*TURNBACK_COMMAND, "-C", workspace.path, "run", "--", "sh", "-c", script]
    process = subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT_SECONDS)
    assert process.returncode == expected_status, process.stderr
    return process


def build_prompt_event(workspace):
    event = {"hook_event_name": "UserPromptSubmit", "session_id": "chat", "prompt": "edit", "cwd": str(workspace.path)}
    return json.dumps(event)


@pytest.mark.unprivileged
def test_run_records_without_mount_and_leaves_no_process(workspace):
    workspace.run_shell("echo old > edited; echo old > deleted")
    before = workspace.read_manifest()
    with start_shell(workspace) as shell:
        run_in_shell(shell, "echo new > edited; rm deleted; mkdir created")
        status = workspace.run_cli_json("status")
        assert (status["capture"], status["mounted"], status["mountpoint"]) == ("seccomp", False, None)
        assert "through seccomp" in workspace.run_cli("status").stdout
        assert not os.path.ismount(workspace.path)
        assert b"fuse" not in b"".join(
            os.fsencode(os.path.basename(mapping.path)) for mapping in psutil.Process(status["pid"]).memory_maps()
        )
        [shim] = psutil.Process(shell.pid).children()
        assert "1 added, 1 modified, 1 deleted" in finish_shell(shell)
    assert not shim.is_running()
    assert workspace.run_cli_json("status")["capture"] is None
    workspace.run_cli("undo")
    assert workspace.read_manifest() == before


def test_setting_selects_capture_and_bad_value_is_refused(workspace):
    workspace.home.mkdir()
    (workspace.home / "config.toml").write_text('capture = "seccomp"')
    assert json.loads(run_with_default_capture(workspace, f"{TURNBACK} status --json").stdout)["capture"] == "seccomp"
    (workspace.home / "config.toml").write_text('capture = "ptrace"')
    assert "capture" in assert_one_line_error(run_with_default_capture(workspace, "true", expected_status=1))


@needs_fuse
def test_auto_with_held_lock_uses_seccomp_and_says_why(workspace):
    with open(workspace.path / "database", "w") as lock_file:
        fcntl.flock(lock_file, fcntl.LOCK_EX)
        first_line = run_with_default_capture(workspace, "touch created").stderr.splitlines()[0]
    assert "seccomp" in first_line
    assert "holds a lock" in first_line
    assert workspace.get_change_kinds(1) == {"created": "added"}


@needs_fuse
def test_seccomp_run_on_mounted_workspace_uses_mount(workspace):
    workspace.run_cli("mount")
    assert "through FUSE" in workspace.run_cli("run", "--", "touch", "created").stderr
    assert workspace.get_change_kinds(1) == {"created": "added"}


@needs_fuse
def test_mount_during_seccomp_run_is_refused_and_run_joins(workspace):
    (inner_path := workspace.path / "inner").mkdir()
    workspace.run_cli("workspace", "add", workspace.path)
    with start_shell(workspace) as shell:
        for directory in (workspace.path, inner_path):
            process = workspace.run_cli("-C", directory, "mount", expected_status=1)
            assert "through seccomp" in assert_one_line_error(process)
        assert "bash" in assert_one_line_error(workspace.run_cli("unmount", expected_status=1))
        assert "another run" in run_with_default_capture(workspace, "touch second").stderr
        run_in_shell(shell, "touch first")
    assert [workspace.get_change_kinds(turn) for turn in (1, 2)] == [{"first": "added"}, {"second": "added"}]
    assert workspace.run_cli_json("mount")["capture"] == "fuse"


@needs_fuse
def test_mount_above_seccomp_run_is_refused(workspace, monkeypatch):
    outer_path = workspace.path
    monkeypatch.setattr(workspace, "path", outer_path / "inner")
    workspace.path.mkdir()
    with start_shell(workspace):
        process = workspace.run_cli("-C", outer_path, "mount", expected_status=1)
    assert f"{workspace.path} is being recorded through seccomp" in assert_one_line_error(process)


def test_nested_run_inherits_filter_and_other_workspace_names_listener(workspace, tmp_path):
    (tmp_path / "other").mkdir()
    with start_shell(workspace) as shell:
        run_in_shell(shell, f"mkdir sub; cd sub; git init -q; {TURNBACK} run -- touch nested 2> /dev/null")
        error = run_in_shell(shell, f"! {TURNBACK} -C {tmp_path}/other run --capture seccomp -- touch file 2>&1")
    assert workspace.get_change_kinds(2) == {"sub/nested": "added"}
    assert "already has a seccomp listener" in error
    assert len(workspace.run_cli_json("workspace", "list")["workspaces"]) == 1


def test_hook_is_recorded_only_inside_run(workspace):
    event = build_prompt_event(workspace)
    with start_shell(workspace) as shell:
        output = json.loads(workspace.run_cli("hook", "claude-code", input=event).stdout)
        assert "`turnback run -- claude`" in output["reason"]
        assert workspace.get_turn_numbers() == [1]
        # A harness may give its hooks none of its environment.
        hook_command = f"echo {shlex.quote(event)} | env -i TURNBACK_HOME=$TURNBACK_HOME {TURNBACK} hook claude-code"
        harness_command = shlex.join([sys.executable, "-Ic", "import os, sys; os.system(sys.argv[1])"])
        assert run_in_shell(shell, f"{harness_command} {shlex.quote(hook_command + '; touch created')}") == ""
    assert [turn["session"] for turn in workspace.send_request("log")["turns"]][1:] == ["chat"]
    assert workspace.get_change_kinds(2) == {"created": "added"}


@pytest.mark.unprivileged
def test_background_job_is_recorded_after_run_has_exited(workspace, tmp_path):
    os.mkfifo(fifo_path := tmp_path / "fifo")
    process = workspace.run_cli("run", "--", "sh", "-c", f"setsid sh -c 'cat {fifo_path} > late' > /dev/null 2>&1 &")
    assert "recorded until they exit" in process.stderr
    fifo_path.write_text("content")
    wait_until(lambda: not workspace.has_daemon())
    assert workspace.read_text_files() == {"late": "content"}
    workspace.run_cli("undo")
    assert workspace.read_text_files() == {}


@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGTERM])
def test_stopped_daemon_is_restarted_and_failure_undoes_both_turns(workspace, signal_number):
    workspace.run_shell("echo old > first; echo old > second")
    before = workspace.read_manifest()
    with start_shell(workspace, "--restore-on-failure") as shell:
        run_in_shell(shell, "echo new > first")
        kill_process(workspace.get_daemon_pid(), signal_number)
        run_in_shell(shell, "setsid -w sh -c 'echo new > second; echo newer > first'")
        shell.stdin.write("exit 3\n")
        assert "it was restarted" in finish_shell(shell)
    assert shell.returncode == 3
    assert workspace.read_manifest() == before


def test_daemon_that_cannot_restart_leaves_processes_able_to_write(workspace):
    with start_shell(workspace) as shell:
        (workspace.home / "config.toml").write_text("invalid")
        kill_process(workspace.get_daemon_pid())
        run_in_shell(shell, "echo new > unrecorded")
        hook_output = run_in_shell(shell, f"echo {shlex.quote(build_prompt_event(workspace))} | {TURNBACK} hook codex")
        assert "not recording" in hook_output
        assert "recording stopped while the command ran" in finish_shell(shell)
    assert workspace.read_text_files() == {"unrecorded": "new"}
    assert "config.toml" in workspace.read_daemon_log()


@pytest.mark.parametrize("victim", ["run", "shim"])
def test_command_is_still_recorded_after_ancestor_is_killed(workspace, victim):
    with start_shell(workspace) as shell:
        kill_process(shell.pid if victim == "run" else psutil.Process(shell.pid).children()[0].pid)
        run_in_shell(shell, "echo new > created")
        finish_shell(shell)
    wait_until(lambda: not workspace.has_daemon())
    assert workspace.get_change_kinds(1) == {"created": "added"}


def test_wrapped_command_joins_open_step_silently_and_skips_stores(tmp_path, monkeypatch):
    monkeypatch.setenv("TURNBACK_HOME", str(tmp_path / "state"))
    with Workspace.mount(tmp_path, capture="seccomp") as workspace:
        assert workspace.status().capture == "seccomp"
        session = workspace.session()
        with session.turn(), session.step("shell", "create"):
            command = session.wrap_command(["sh", "-c", "echo out; touch created state/stores/ignored; exit 4"])
            process = subprocess.run(command, cwd=tmp_path, capture_output=True, timeout=TIMEOUT_SECONDS)
        assert (process.returncode, process.stdout, process.stderr) == (4, b"out\n", b"")
        [turn] = session.log(steps=True).turns
        assert [(step.tool, step.added) for step in turn.steps] == [("shell", 1)]
        with pytest.raises(TurnbackError, match="nothing would be recorded"), Workspace.find(tmp_path).session().turn():
            pass
        assert session.undo().deleted == ["created"]
    assert workspace.status().capture is None


def test_wrapped_command_with_other_home_starts_daemon_of_its_store(workspace, tmp_path):
    command = workspace.mount().wrap_command("touch", workspace.path / "created")
    workspace.unmount()
    subprocess.run(
        command, env={**os.environ, "TURNBACK_HOME": str(tmp_path / "other")}, check=True, timeout=TIMEOUT_SECONDS
    )
    assert [change["path"] for change in workspace.send_request("path_log", paths=["."])["changes"]] == ["created"]
    assert not (tmp_path / "other").exists()


def test_strict_ptrace_scope_is_refused_with_cause(workspace, tmp_path, monkeypatch):
    (scope_path := tmp_path / "ptrace_scope").write_text("3\n")
    monkeypatch.setattr(seccomp_probe, "_PTRACE_SCOPE_PATH", scope_path)
    with pytest.raises(TurnbackError, match="ptrace_scope is 3"):
        workspace.mount()


def test_listener_attach_without_descriptors_is_refused(workspace):
    with Client.find(str(workspace.mount().path)).connect() as connection, connection.makefile() as reader:
        socket.send_fds(connection, [b'{"v": 1, "op": "listener_attach"}\n'], [0])
        assert json.loads(reader.readline())["code"] == "bad_request"
