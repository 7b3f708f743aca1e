"""`turnback run` records one command as one turn, and is otherwise transparent to it."""

import os
import re
import shlex
import signal
import subprocess
import sys

import pytest
from support.terminal import Terminal
from support.workspace import TIMEOUT_SECONDS, TURNBACK_COMMAND, Workspace

pytestmark = pytest.mark.both_captures

TURNBACK_SHELL_COMMAND = shlex.join(TURNBACK_COMMAND)
# Waits for SIGINT, reports whether a second one follows, and then terminates by SIGINT.
SIGINT_PROGRAM = """
import os, signal
signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
print("isatty", os.isatty(0), flush=True)
signal.sigwaitinfo({signal.SIGINT})
print("second signal", signal.sigtimedwait({signal.SIGINT}, 0.5), flush=True)
signal.signal(signal.SIGINT, signal.SIG_DFL)
signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGINT})
signal.raise_signal(signal.SIGINT)
"""


def run_script(workspace, script, *run_options, expected_status=0):
    """Run a bash script under `turnback run`. Return the completed process."""
    return workspace.run_cli("run", *run_options, "--", "bash", "-c", script, expected_status=expected_status)


def run_suggested_undo(workspace, summary):
    workspace.run_cli(*shlex.split(re.search(r"To undo: `turnback (.*)`", summary)[1]))


def test_undo_command_in_run_summary_restores_workspace(workspace):
    workspace.run_shell("mkdir -p src/deep; echo one > src/deep/a; ln -s src link; echo x > 'with space'")
    before = workspace.read_manifest()
    process = run_script(workspace, "rm -rf ./*; echo out")
    assert process.stdout == "out\n"
    assert "5 deleted" in process.stderr
    assert f"Only {workspace.path} is covered" in process.stderr
    assert not os.path.ismount(workspace.path)
    assert os.listdir(workspace.path) == []
    run_suggested_undo(workspace, process.stderr)
    assert workspace.read_manifest() == before


@pytest.mark.fuse_only
def test_run_without_session_option_creates_new_session(workspace):
    sessions = [
        run_script(workspace, "echo $TURNBACK_SESSION", *options).stdout.strip()
        for options in ([], [], ["--session", "s"])
    ]
    assert [entry["session"] for entry in workspace.run_cli_json("log")["turns"]] == sessions
    assert sessions[0].startswith("bash-")
    assert sessions[0] != sessions[1]
    assert sessions[2] == "s"


def test_command_inherits_stdin_arguments_environment_and_signal_state(workspace):
    workspace.mount()
    script = 'cat; printf "%s|" "$@" "$LC_CTYPE"; grep -E "^Sig(Blk|Ign)" /proc/self/status'
    command = ["/bin/sh", "-c", script, "-", "--", "--json"]
    options = {"input": "in", "env": {"PATH": os.environ["PATH"], "TURNBACK_HOME": str(workspace.home)}}
    expected_output = subprocess.check_output(command, text=True, **options)
    assert workspace.run_cli("run", "--", *command, **options).stdout == expected_output


@pytest.mark.parametrize(
    ("command", "expected_status"),
    [
        (["sh", "-c", "exit 42"], 42),
        (["sh", "-c", "kill $$"], 143),
        (["no-such-program"], 127),
        (["./not-executable"], 126),
    ],
)
def test_run_exit_status_follows_shell_conventions(workspace, command, expected_status):
    (workspace.path / "not-executable").touch()
    assert "Traceback" not in workspace.run_cli("run", "--", *command, expected_status=expected_status).stderr
    assert not os.path.ismount(workspace.path)


@pytest.mark.fuse_only
def test_run_without_command_exits_2_and_creates_no_store(workspace):
    assert "name a command" in workspace.run_cli("run", "--", expected_status=2).stderr
    assert not workspace.home.exists()


def test_restore_on_failure_undoes_only_failed_turn(workspace):
    run_script(workspace, "touch first", "--restore-on-failure", "--session", "s")
    run_script(workspace, "touch second; rm first; exit 7", "--restore-on-failure", "--session", "s", expected_status=7)
    run_script(workspace, "touch third; false", "--restore-on-failure", expected_status=1)
    assert os.listdir(workspace.path) == ["first"]
    workspace.run_cli("redo")
    assert sorted(os.listdir(workspace.path)) == ["first", "third"]


@pytest.mark.parametrize("session_options", [[], ["--session", "outer"]])
@pytest.mark.fuse_only
def test_run_summary_and_undo_include_hosted_session(workspace, session_options):
    run_script(workspace, "touch earlier", *session_options)
    run_script(workspace, "touch undone; false", "--restore-on-failure", *session_options, expected_status=1)
    script = f"unset TURNBACK_SESSION; {TURNBACK_SHELL_COMMAND} turn begin --session chat --pid $$; touch inner"
    summary = run_script(workspace, script, *session_options).stderr
    assert "added    inner" in summary
    assert "added    earlier" not in summary
    run_suggested_undo(workspace, summary)
    assert os.listdir(workspace.path) == ["earlier"]


def test_run_records_and_reaps_detached_grandchild(workspace):
    script = """
        orphan=$(env -i setsid sh -c '(sleep 0.2; touch late) >/dev/null & echo $!')
        while [ -e /proc/$orphan ]; do sleep 0.02; done
    """
    assert "added    late" in run_script(workspace, script).stderr


def test_run_forwards_sigterm_to_command(workspace):
    script = "trap 'touch terminated; exit 9' TERM; echo ready; while :; do sleep 0.02; done"
    command = workspace.build_cli_command("run", "--", "sh", "-c", script)
    with subprocess.Popen(command, env=workspace.env, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.readline()
        process.terminate()
        _, stderr = process.communicate(timeout=TIMEOUT_SECONDS)
    assert b"added    terminated" in stderr
    assert process.returncode == 9
    assert not os.path.ismount(workspace.path)


def test_ctrl_c_delivers_one_sigint_to_command(workspace):
    command = workspace.build_cli_command("run", sys.executable, "-c", SIGINT_PROGRAM)
    with Terminal(command, workspace.env) as terminal:
        terminal.wait_for_text("isatty True")
        terminal.send_keys("\x03")
        assert terminal.wait_for_exit() == -signal.SIGINT
    assert "second signal None" in terminal.text
    assert "Traceback" not in terminal.text
    assert not os.path.ismount(workspace.path)


@pytest.mark.parametrize("stop_command", ["kill -STOP $$", "kill -TSTP 0"], ids=["command", "process group"])
def test_stopped_command_returns_terminal_to_shell_and_resumes_with_fg(workspace, stop_command):
    command = workspace.build_cli_command("run", "--", "sh", "-c", f"{stop_command}; echo resumed $((1+1))")
    with Terminal(["bash", "--norc", "+o", "history", "-i"], workspace.env) as terminal:
        terminal.send_keys(f"{shlex.join(command)}\n")
        terminal.wait_for_text("Stopped")
        terminal.send_keys("fg; exit\n")
        assert terminal.wait_for_exit() == 0
    assert "resumed 2" in terminal.text


@pytest.mark.fuse_only
def test_run_enters_separate_mountpoint_and_leaves_it_mounted(workspace, tmp_path):
    (workspace.path / "sub").mkdir()
    mountpoint = Workspace(tmp_path / "mountpoint", workspace.home)
    try:
        workspace.run_cli("mount", "--at", mountpoint.path)
        process = workspace.run_cli("-C", workspace.path / "sub", "run", "--", "printenv", "PWD")
        assert process.stdout == f"{mountpoint.path}/sub\n"
        assert "added    new" in run_script(workspace, "touch new").stderr
        assert mountpoint.run_cli_json("restore", "start", "new")["deleted"] == ["new"]
        assert os.path.ismount(mountpoint.path)
    finally:
        mountpoint.close()


@pytest.mark.fuse_only
def test_run_leaves_workspace_mounted_while_background_job_uses_it(workspace):
    process = run_script(workspace, "sleep 60 &>/dev/null & echo $!")
    try:
        assert "stays mounted" in process.stderr
        assert os.path.ismount(workspace.path)
    finally:
        os.kill(int(process.stdout), signal.SIGKILL)


@pytest.mark.fuse_only
def test_run_reports_daemon_crash_during_command(workspace):
    daemon_pid = workspace.mount().get_daemon_pid()
    process = run_script(workspace, f"touch a; kill -9 {daemon_pid}; sleep 0.2")
    assert "recording stopped while the command ran" in process.stderr
    assert workspace.run_cli_json("undo")["deleted"] == ["a"]
