"""The output and argument handling of commands, on a real mount."""

import base64
import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from support.assertions import assert_one_line_error
from support.polling import wait_until
from support.terminal import Terminal
from support.workspace import TIMEOUT_SECONDS, TURNBACK_COMMAND, Workspace

pytestmark = pytest.mark.any_capture

TEXT_WITH_CONTROL_CHARACTERS = "text\x1b[2J\n\udcff"


@pytest.fixture
def mounted_workspace(workspace):
    """A mounted workspace that contains src/a.txt. The kernel has cached none of its listings."""
    workspace.run_shell("mkdir src; echo one > src/a.txt")
    return workspace.mount()


def run_on_terminal(workspace, *arguments, **variables):
    """Run turnback on a pseudo-terminal, with `variables` added to its environment. Return its output."""
    env = {name: value for name, value in workspace.env.items() if name != "NO_COLOR"} | variables
    with Terminal([*TURNBACK_COMMAND, "-C", workspace.path, *arguments], env) as terminal:
        assert terminal.wait_for_exit() == 0, terminal.text
    return terminal.text


def run_script(workspace, script):
    """Run a bash script that starts in the workspace and can call `turnback`. Return the completed process."""
    prelude = f'turnback() {{ {shlex.join(TURNBACK_COMMAND)} "$@"; }}\ncd "$0"\n'
    command = ["bash", "-ec", prelude + script, workspace.path]
    process = subprocess.run(command, env=workspace.env, capture_output=True, text=True, timeout=TIMEOUT_SECONDS)
    assert process.returncode == 0, process.stdout + process.stderr
    return process


@pytest.mark.fuse_only
def test_manual_session_prints_result_of_each_command(workspace):
    (workspace.path / "a").write_text("one\n")
    assert workspace.run_cli_json("mount")["mounted"]
    assert "already mounted" in workspace.run_cli("mount", expected_status=1).stderr
    assert workspace.run_cli_json("mount", "--if-needed")["mounted"]
    assert workspace.run_cli("turn", "begin", "--label", "first\ntry").stdout == "Began turn 1.\n"
    workspace.run_shell("echo two > a; touch b")
    assert "Open turn   1 (session default)" in workspace.run_cli("status").stdout
    assert workspace.run_cli("turn", "end").stdout == "Ended turn 1.\n"
    assert workspace.run_cli("turn", "end").stdout == "No turn was open.\n"
    assert workspace.run_cli("log").stdout.endswith("default  +1  ~1  -0  first try\n")

    assert workspace.run_cli("undo", "--dry-run").stdout.startswith("Would undo turn 1")
    assert (workspace.path / "b").exists()
    undo_lines = workspace.run_cli("undo").stdout.splitlines()
    assert undo_lines[1:3] == ["  written  a", "  deleted  b"]
    assert undo_lines[-1].endswith(" redo`")
    assert workspace.run_cli("undo").stdout.startswith("Nothing to undo.")
    assert "(undone)" in workspace.run_cli("log").stdout
    assert workspace.run_cli("redo").stdout.endswith(" undo`\n")
    assert (workspace.path / "a").read_text() == "two\n"

    assert workspace.run_cli_json("unmount") == {"unmounted": True}
    assert "is not mounted" in workspace.run_cli("unmount").stdout
    assert "off, not mounted" in workspace.run_cli("status").stdout
    assert "none corrupt" in workspace.run_cli("check").stdout


@pytest.mark.fuse_only
def test_mount_warns_until_calling_shell_enters_mount(workspace):
    process = run_script(
        workspace, 'turnback mount; cd "$PWD"; echo entered >&2; turnback status; turnback unmount; turnback log'
    )
    stderr_before_cd, stderr_after_cd = process.stderr.split("entered\n")
    assert 'cd "$PWD"' in stderr_before_cd
    assert "bypasses the mount" in stderr_before_cd
    assert "bypasses the mount" not in stderr_after_cd


def test_undo_with_conflict_exits_3_and_prints_remedies(mounted_workspace):
    mounted_workspace.run_shell("seq 9 > src/a.txt")
    mounted_workspace.run_turn("sed -i s/1/agent/ src/a.txt")
    mounted_workspace.run_shell("sed -i s/9/user/ src/a.txt")
    report = mounted_workspace.run_cli("undo", expected_status=3).stdout
    assert "conflict src/a.txt: " in report
    assert "--merge" in report
    assert "--force" in report
    [conflict] = mounted_workspace.run_cli_json("undo", expected_status=3)["conflicts"]
    assert conflict["code"] == "changed_afterwards"
    assert mounted_workspace.run_cli_json("undo", "--force")["written"] == ["src/a.txt"]


def test_ignored_tree_is_collapsed_in_text_and_complete_in_json(mounted_workspace):
    mounted_workspace.run_shell("echo node_modules > .gitignore")
    mounted_workspace.run_turn("mkdir node_modules; touch node_modules/{1..30} tracked")
    for arguments in (["diff", "--stat"], ["undo", "--dry-run"]):
        output = mounted_workspace.run_cli(*arguments).stdout
        assert "node_modules/ (31 ignored paths)" in output
        assert "node_modules/7" not in output
    assert len(mounted_workspace.run_cli_json("undo")["deleted"]) == 32


def test_long_report_collapses_large_directory_and_lists_other_paths(mounted_workspace):
    mounted_workspace.run_turn("mkdir many; touch many/{1..60} zebra")
    lines = mounted_workspace.run_cli("undo").stdout.splitlines()
    assert lines[1:3] == ["  deleted  many/ (61 paths)", "  deleted  zebra"]


def test_path_arguments_are_relative_to_working_directory(mounted_workspace, tmp_path):
    mounted_workspace.run_turn("echo two > src/a.txt; touch top; ln -s /etc src/link")
    process = run_script(mounted_workspace, "cd src; turnback restore start --json link ../top")
    assert json.loads(process.stdout)["deleted"] == ["src/link", "top"]
    absolute_path = mounted_workspace.path / "src/a.txt"
    assert mounted_workspace.run_cli_json("restore", "start", absolute_path)["written"] == ["src/a.txt"]
    for outside_path in ("..", tmp_path / "work2", "src/../../x"):
        process = mounted_workspace.run_cli("restore", "start", outside_path, expected_status=1)
        assert "is outside the workspace" in process.stderr
    assert "empty PATH" in mounted_workspace.run_cli("purge", "", expected_status=1).stderr


@pytest.mark.fuse_only
def test_undo_from_deleted_working_directory_succeeds(mounted_workspace):
    run_script(mounted_workspace, 'cd src; turnback turn begin; rm -r "$PWD"; turnback turn end; turnback undo')
    assert (mounted_workspace.path / "src/a.txt").read_text() == "one\n"


@pytest.mark.fuse_only
def test_daemon_crash_is_reported_once_from_inside_disconnected_mount(mounted_workspace):
    mounted_workspace.run_turn("echo two > src/a.txt")
    process = run_script(
        mounted_workspace,
        f"""cd src; kill -9 {mounted_workspace.get_daemon_pid()}; while ls . &>/dev/null; do sleep .02; done
        turnback status; turnback undo""",
    )
    assert process.stderr.count("recording had stopped") == 1
    assert (mounted_workspace.backing_path / "src/a.txt").read_text() == "one\n"


def test_diff_accepts_turns_ranges_and_paths(mounted_workspace):
    for name in "bcd":
        mounted_workspace.run_turn(f"echo {name} > {name}")
    expected_paths_by_arguments = {
        "": ["d"],
        "2": ["c"],
        "1..2": ["c"],
        "1..": ["c", "d"],
        "start..2": ["b", "c"],
        "..2": ["b", "c"],
        "0.. c d": ["c", "d"],
        "d": ["d"],
    }
    for arguments, expected_paths in expected_paths_by_arguments.items():
        changes = mounted_workspace.run_cli_json("diff", "--stat", *arguments.split())["changes"]
        assert [change["path"] for change in changes] == expected_paths, arguments
    assert_one_line_error(mounted_workspace.run_cli("diff", "99", expected_status=1))


@pytest.mark.fuse_only
def test_output_is_exact_on_pipe_and_escaped_on_terminal(mounted_workspace):
    content = b"\x1b[2Jcaf\xe9\r\n\tend"
    with mounted_workspace.turn():
        (mounted_workspace.path / "src/a.txt").write_bytes(content)
        (mounted_workspace.path / TEXT_WITH_CONTROL_CHARACTERS).write_bytes(b"x\n")
    assert mounted_workspace.run_cli("show", 1, "src/a.txt", text=False, errors=None).stdout == content
    assert base64.b64decode(mounted_workspace.run_cli_json("show", 1, "src/a.txt")["data"]) == content
    patch = mounted_workspace.run_cli("diff", text=False, errors=None).stdout

    for arguments in (["diff"], ["diff", "--stat"], ["show", "1", "src/a.txt"], ["undo"]):
        output = run_on_terminal(mounted_workspace, *arguments, NO_COLOR="1", PAGER="cat")
        assert "\\x1b[2J" in output
        assert "\x1b" not in output
    assert "\x1b[31m-one\x1b[0m" in run_on_terminal(mounted_workspace, "diff", "1", PAGER="cat")

    subprocess.run(["git", "apply"], input=patch, cwd=mounted_workspace.path, check=True, timeout=TIMEOUT_SECONDS)
    assert (mounted_workspace.path / "src/a.txt").read_bytes() == content


@pytest.mark.fuse_only
def test_show_streams_large_file_and_ignores_broken_pipe(mounted_workspace):
    content = os.urandom(5 << 20)
    with mounted_workspace.turn():
        (mounted_workspace.path / "large").write_bytes(content)
    assert mounted_workspace.run_cli("show", 1, "large", text=False, errors=None).stdout == content
    assert run_script(mounted_workspace, "turnback show 1 large | head -c 1 >/dev/null").stderr == ""


def test_log_lists_newest_turns_and_uses_pager_only_on_terminal(mounted_workspace):
    for _ in range(53):
        mounted_workspace.send_request("turn_begin", label=TEXT_WITH_CONTROL_CHARACTERS)
    lines = mounted_workspace.run_cli("log", env=mounted_workspace.env | {"PAGER": "false"}).stdout.splitlines()
    assert len(lines) == 51
    assert lines[0].startswith("53 ")
    assert "--all-turns" in lines[-1]
    assert all(line.isprintable() for line in lines)
    assert len(mounted_workspace.run_cli("log", "--all-turns").stdout.splitlines()) == 53
    assert len(mounted_workspace.run_cli_json("log")["turns"]) == 53
    assert [entry["turn"] for entry in mounted_workspace.run_cli_json("log", "-n", 2)["turns"]] == [52, 53]
    assert run_on_terminal(mounted_workspace, "log", PAGER="wc -l").strip() == "51"
    assert "(open)" in run_on_terminal(mounted_workspace, "log", "-n", "2", PAGER="wc -l")


@pytest.mark.fuse_only
def test_turn_begin_accepts_pid_parent_and_fork_options(mounted_workspace):
    template = "turnback turn begin --session {0} --pid $$ {1}; touch {0}; turnback turn end --session {0}"
    for session, lineage_option in (("main", ""), ("sub", "--parent main"), ("fork", "--fork-of main")):
        run_script(mounted_workspace, template.format(session, lineage_option))
    main_plan = mounted_workspace.run_cli_json("restore", "start", "--session", "main", "--dry-run")
    assert main_plan["deleted"] == ["main", "sub"]
    assert {"fork", "main"} <= set(mounted_workspace.run_cli_json("restore", "start", "--session", "fork")["deleted"])


@pytest.mark.fuse_only
def test_gc_deletes_orphaned_store_only_with_delete_orphans(mounted_workspace, tmp_path):
    deleted_workspace = Workspace(tmp_path / "deleted", mounted_workspace.home)
    (tmp_path / "mountpoint").mkdir()
    orphaned_store = Path(deleted_workspace.run_cli_json("mount", "--at", tmp_path / "mountpoint")["store"])
    deleted_workspace.run_cli("unmount")
    deleted_workspace.close()
    shutil.rmtree(deleted_workspace.path)

    assert "--delete-orphans" in mounted_workspace.run_cli("gc").stdout
    assert orphaned_store.exists()
    orphans = mounted_workspace.run_cli_json("gc", "--delete-orphans")["orphans"]
    assert [orphan["workspace"] for orphan in orphans] == [str(deleted_workspace.path)]
    assert list(orphaned_store.parent.iterdir()) == [mounted_workspace.store_path]


def test_check_exits_1_on_missing_blob_until_purge(mounted_workspace):
    mounted_workspace.run_shell("head -c 3000000 /dev/urandom > large")
    mounted_workspace.run_turn("rm large")
    mounted_workspace.unmount()
    for blob_path in (mounted_workspace.store_path / "kept").iterdir():
        blob_path.unlink()
    assert "corrupt large: " in mounted_workspace.run_cli("check", expected_status=1).stdout
    assert mounted_workspace.run_cli_json("purge", "large")["records"]
    assert mounted_workspace.run_cli_json("check")["problems"] == []


@pytest.mark.fuse_only
def test_foreground_mount_unmounts_on_sigterm(workspace):
    command = [*TURNBACK_COMMAND, "-C", workspace.path, "mount", "--foreground"]
    with subprocess.Popen(command, env=workspace.env) as daemon:
        try:
            wait_until(lambda: os.path.ismount(workspace.path) or daemon.poll() is not None)
            assert daemon.poll() is None
            assert workspace.run_cli_json("mount", "--if-needed")["mounted"]
            assert daemon.poll() is None
        finally:
            daemon.send_signal(signal.SIGTERM)
    assert daemon.returncode == 0
    assert not os.path.ismount(workspace.path)


@pytest.mark.parametrize(
    "launcher",
    [[Path(sys.executable).with_name("turnback")], [sys.executable, "-m", "turnback"]],
    ids=["script", "module"],
)
def test_cli_never_imports_modules_from_workspace(workspace, launcher):
    for module_name in ("store", "restore", "overlayfs", "lmdb", "argparse"):
        (workspace.path / f"{module_name}.py").write_text("raise SystemExit('imported from the workspace')")
    options = {"cwd": workspace.path, "env": workspace.env | {"PYTHONPATH": "."}, "timeout": TIMEOUT_SECONDS}
    output = subprocess.check_output([*launcher, "run", "--", "sh", "-c", "touch new; echo $PYTHONPATH"], **options)
    assert output == b".\n"
    subprocess.run([*launcher, "undo"], check=True, **options)
    assert not (workspace.path / "new").exists()


@pytest.mark.parametrize("command_name", ["status", "log", "undo"])
def test_mounted_command_imports_no_slow_library(mounted_workspace, command_name):
    command = [sys.executable, "-X", "importtime", *TURNBACK_COMMAND[1:], "-C", mounted_workspace.path, command_name]
    process = subprocess.run(
        command, env=mounted_workspace.env, capture_output=True, text=True, check=True, timeout=TIMEOUT_SECONDS
    )
    imported_modules = {line.rpartition("|")[2].strip() for line in process.stderr.splitlines()}
    assert "argparse" in imported_modules
    assert not imported_modules & {"trio", "msgspec", "rich", "lmdb", "pyfuse3", "shtab"}
