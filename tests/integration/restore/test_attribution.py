"""Which session owns a change."""

import contextlib
import os
import subprocess
import sys

import pytest
from support.assertions import assert_restore_succeeds, restore_and_get_conflict_codes
from support.workspace import TIMEOUT_SECONDS, TURNBACK_COMMAND

pytestmark = pytest.mark.both_captures

SHELL_LOOP = 'cd "$0"; while read -r line; do eval "$line"; echo done; done'
PYTHON_LOOP = """
import mmap, os, sys, threading
os.chdir(sys.argv[1])
for line in sys.stdin:
    exec(line)
    print("done")
"""


class Interpreter:
    """A child process that executes each line of its stdin and then prints "done"."""

    def __init__(self, process):
        self._process = process
        self.pid = process.pid

    def execute_line(self, line):
        self._process.stdin.write(line + "\n")
        assert self._process.stdout.readline() == "done\n"


@contextlib.contextmanager
def start_interpreter(workspace, command):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    with subprocess.Popen(command, env=workspace.env, **pipes) as process:
        yield Interpreter(process)
        process.stdin.close()
        assert process.wait(TIMEOUT_SECONDS) == 0


def start_shell(workspace, launcher=None):
    return start_interpreter(
        workspace, [*(launcher or workspace.wrap_command()), "bash", "-ec", SHELL_LOOP, workspace.path]
    )


def start_shell_under_run(workspace, *run_options):
    return start_shell(workspace, [*TURNBACK_COMMAND, "-C", workspace.path, "run", *run_options, "--"])


def start_python(workspace):
    return start_interpreter(workspace, workspace.wrap_command(sys.executable, "-uc", PYTHON_LOOP, workspace.path))


def test_concurrent_runs_and_user_each_own_their_changes(workspace):
    workspace.mount()
    with (
        start_shell_under_run(workspace, "--session", "a") as shell_a,
        start_shell_under_run(workspace, "--session", "b") as shell_b,
        start_shell(workspace) as user_shell,
    ):
        shells = {"a": shell_a, "b": shell_b, "user": user_shell}
        for shell in shells.values():
            shell.execute_line("true")  # returns once the shell has started
        for owner, shell in shells.items():
            shell.execute_line(f"for n in $(seq 30); do env -i /bin/touch {owner}-$n; done &")
        for shell in shells.values():
            shell.execute_line("wait")
    for session, remaining_owners in (("a", {"b", "user"}), ("b", {"user"})):
        assert_restore_succeeds(workspace, "undo", session=session)
        expected_paths = {f"{owner}-{number}" for owner in remaining_owners for number in range(1, 31)}
        assert set(workspace.read_text_files()) == expected_paths


@pytest.mark.parametrize("launcher", ["", "env -i"])
def test_run_owns_changes_of_detached_grandchild(workspace, launcher):
    workspace.populate_and_mount("mkfifo ../start ../done")
    with start_shell_under_run(workspace) as shell:
        shell.execute_line(f"(setsid {launcher} sh -c 'read x <../start; echo x >orphan; echo >../done' &)")
        shell.execute_line("echo >../start; read x <../done")
    assert workspace.get_change_kinds(1) == {"orphan": "added"}


def test_background_write_after_turn_end_is_late_change_of_that_turn(workspace):
    workspace.populate_and_mount("mkfifo ../start ../done")
    workspace.run_turn("touch early; setsid sh -c 'read x <../start; touch late; echo >../done' >/dev/null 2>&1 &")
    workspace.run_shell("echo >../start; read x <../done; touch user")
    [turn_entry] = workspace.send_request("log")["turns"]
    assert turn_entry["added"] == 1
    assert turn_entry["late"] == 1
    assert_restore_succeeds(workspace, turn=1)
    assert sorted(workspace.read_text_files()) == ["early", "user"]
    assert_restore_succeeds(workspace, "redo")
    assert_restore_succeeds(workspace, "undo")
    assert sorted(workspace.read_text_files()) == ["user"]


@pytest.mark.parametrize("is_hosted", [False, True])
def test_harness_and_its_commands_between_turns_are_outside(workspace, is_hosted):
    # Each FIFO is used once: a second reader could get end of file from the first writer's close.
    workspace.populate_and_mount("mkfifo ../start ../done ../edited")
    with start_shell_under_run(workspace) if is_hosted else start_shell(workspace) as harness:
        harness.execute_line("echo $$ >../pid")
        with workspace.turn("chat", pid=int((workspace.path.parent / "pid").read_text()), marker="CHAT=chat"):
            harness.execute_line("touch agent; (read x <../start; touch job; echo >../done) &")
        harness.execute_line("echo >settings; CHAT=chat touch command; echo >../start; read x <../done")
        harness.execute_line("(setsid sh -c 'sleep .05; touch editor; echo >../edited' &); read x <../edited")
    assert_restore_succeeds(workspace, "undo")
    assert sorted(workspace.read_text_files()) == ["command", "editor", "settings"]


def test_new_shell_in_tmux_server_of_agent_is_outside(workspace):
    workspace.populate_and_mount("mkfifo ../start ../agent ../user")
    tmux = "tmux -f /dev/null -S ../tmux new -d"
    try:
        workspace.run_turn(f"{tmux} 'read x <../start; touch agent; echo >../agent; sleep 60'")
        workspace.run_shell(f"{tmux} -c \"$PWD\" 'touch user; echo >../user'; read x <../user")
        workspace.run_shell("echo >../start; read x <../agent")
    finally:
        workspace.run_shell("tmux -S ../tmux kill-server")
    assert_restore_succeeds(workspace, "undo")
    assert list(workspace.read_text_files()) == ["user"]


@pytest.mark.fuse_only
def test_background_job_keeps_its_owner_after_remount(workspace):
    workspace.populate_and_mount("mkfifo ../start ../done")
    job = "cd ..; read x <start; touch work/late; echo >done"
    workspace.run_turn(f"touch early; cd ..; setsid sh -c 'cd home; {job}' >/dev/null 2>&1 &")
    workspace.unmount()
    workspace.mount().run_shell("echo >../start; read x <../done")
    assert_restore_succeeds(workspace, "undo")
    assert workspace.read_text_files() == {}


def test_exec_with_other_marker_changes_owner_at_once(workspace):
    workspace.mount()
    with workspace.turn("a", marker="CHAT=a") as turn_a, workspace.turn("b", marker="CHAT=b") as turn_b:
        workspace.run_shell("""echo >user; CHAT=a exec bash -c 'echo >a; CHAT=b exec bash -c "echo >b"'""")
    assert [list(workspace.get_change_kinds(turn)) for turn in (turn_a, turn_b)] == [["a"], ["b"]]


@pytest.mark.fuse_only
def test_turn_begin_without_pid_says_that_it_claims_every_change(workspace):
    workspace.mount()
    assert "claims every change" in workspace.run_cli("turn", "begin").stderr
    assert not workspace.run_cli("turn", "begin", "--pid", os.getpid()).stderr


def test_owner_is_session_of_nearest_ancestor_else_fallback_session(workspace):
    workspace.mount()
    with (
        start_shell(workspace) as inner_shell,
        workspace.turn("fallback") as fallback_turn,
        workspace.turn("inner", pid=inner_shell.pid) as inner_turn,
    ):
        inner_shell.execute_line("touch child; echo >itself")
        workspace.run_shell("touch unclaimed")
        with workspace.turn("outer", pid=os.getpid()) as outer_turn:
            inner_shell.execute_line("touch nested")
            workspace.run_shell("touch sibling")
    assert sorted(workspace.get_change_kinds(fallback_turn)) == ["unclaimed"]
    assert sorted(workspace.get_change_kinds(inner_turn)) == ["child", "itself", "nested"]
    assert sorted(workspace.get_change_kinds(outer_turn)) == ["sibling"]


def test_subagent_is_undone_with_parent_or_separately(workspace):
    workspace.mount()
    with workspace.turn("main", marker="TURNBACK_SESSION=main"):
        workspace.run_shell("echo main >f", "main")
        with workspace.turn("child", parent="main", marker="TURNBACK_SESSION=child"):
            workspace.run_shell("echo child >>f", "child")
            workspace.run_turn("echo grandchild >>f", "grandchild", parent="child")
    assert_restore_succeeds(workspace, "undo")
    assert workspace.read_text_files() == {}
    assert_restore_succeeds(workspace, "redo")
    assert_restore_succeeds(workspace, "undo", session="grandchild")
    assert workspace.read_text_files() == {"f": "main\nchild"}
    assert_restore_succeeds(workspace, turn=0)
    assert workspace.read_text_files() == {}


def test_fork_restores_only_ancestor_turns_that_precede_it(workspace):
    workspace.mount()
    workspace.run_turn("echo 0 >f", "s0")
    for depth in range(1, 6):
        workspace.run_turn(f"echo {depth} >f", f"s{depth}", parent=f"s{depth - 1}", relation="fork")
    turn_after_fork = workspace.run_turn("touch after_fork", "s0")
    for turn in (3, 1, 6):
        assert_restore_succeeds(workspace, turn=turn, session="s5")
        assert workspace.read_text_files() == {"f": str(turn - 1), "after_fork": ""}
    process = workspace.run_cli("restore", turn_after_fork, "--session", "s5", expected_status=1)
    assert "not in the history" in process.stderr
    assert restore_and_get_conflict_codes(workspace, "revert", turn=1) == {"f": "changed_afterwards"}
    assert_restore_succeeds(workspace, turn=0, session="s5")
    assert workspace.read_text_files() == {"after_fork": ""}


def test_owner_in_shared_process_is_session_with_open_call(workspace):
    workspace.mount()
    with start_python(workspace) as python:
        for session in "ab":
            workspace.send_request("turn_begin", session=session, pid=python.pid)
        for operation, session, file_name in [
            ("call_begin", "a", "a"),
            ("call_begin", "b", "ambiguous"),
            ("call_end", "a", "b"),
            ("call_end", "a", "b-again"),
        ]:
            workspace.send_request(operation, session=session, call="1")
            python.execute_line(
                f"t = threading.Thread(target=lambda: open('{file_name}', 'w').close()); t.start(); t.join()"
            )
        workspace.send_request("turn_begin", session="b", pid=python.pid)  # closes the open call of b
        workspace.send_request("call_begin", session="a", call="2")
        python.execute_line("open('a-again', 'w').close()")
    for session, remaining_paths in (("a", ["ambiguous", "b", "b-again"]), ("b", ["ambiguous"])):
        assert restore_and_get_conflict_codes(workspace, "undo", session=session) == {"ambiguous": "ambiguous_owner"}
        assert sorted(workspace.read_text_files()) == remaining_paths
    assert list(restore_and_get_conflict_codes(workspace, "undo", session="b", merge=True)) == ["ambiguous"]
    assert_restore_succeeds(workspace, "undo", session="b", force=True)
    assert workspace.read_text_files() == {}


def test_marker_takes_precedence_over_shared_pid(workspace):
    workspace.mount()
    with start_shell(workspace) as shell:
        turns = [
            workspace.send_request("call_begin", session=session, pid=shell.pid, marker=f"CHAT={session}")["turn"]
            for session in "ab"
        ]
        shell.execute_line("CHAT=a touch a; CHAT=b sh -c 'env -i /bin/touch b; true'")
    assert [list(workspace.get_change_kinds(turn)) for turn in turns] == [["a"], ["b"]]


@pytest.mark.parametrize("final_statement", ["pass", "mapping.flush()", "mapping.close()"])
def test_mmap_write_belongs_to_mapping_process(workspace, final_statement):
    workspace.populate_and_mount("echo old | tee agent user")
    template = "mapping = mmap.mmap(os.open('{}', os.O_RDWR), 0); mapping[:3] = b'new'; " + final_statement
    with start_python(workspace) as agent, start_python(workspace) as user, workspace.turn("agent", pid=agent.pid):
        agent.execute_line(template.format("agent"))
        user.execute_line(template.format("user"))
    assert_restore_succeeds(workspace, "undo")
    assert workspace.read_text_files() == {"agent": "old", "user": "new"}


def test_revert_of_run_includes_hosted_turn_of_resumed_session(workspace):
    workspace.mount()
    for file_name in ("first", "second"):
        script = f'"$@" turn begin --session chat --pid $$; touch {file_name}'
        workspace.run_cli("run", "--", "sh", "-c", script, "sh", *TURNBACK_COMMAND)
    assert [list(workspace.get_change_kinds(turn)) for turn in (1, 2, 3, 4)] == [["first"]] * 2 + [["second"]] * 2
    assert_restore_succeeds(workspace, "revert", turn=3)
    assert list(workspace.read_text_files()) == ["first"]
