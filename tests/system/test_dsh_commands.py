"""The plugin's commands and boundaries, in one real dsh that all these tests share."""

import fcntl
import os

import pytest
from support.harnesses.dsh import Dsh
from support.harnesses.dsh_model_server import call_bash, call_edit, call_read, call_subagent, call_write
from support.polling import wait_until
from support.processes import kill_process
from support.workspace import GIT_PRELUDE, Workspace

pytestmark = [pytest.mark.network, pytest.mark.timeout(600)]  # the first test installs dsh

NOTHING_TO_RESTORE = "rollback: nothing to restore"
PAUSE_CALL = call_bash("touch paused; until [ -e resume ]; do sleep 0.05; done")


@pytest.fixture(scope="module")
def dsh(tmp_path_factory):
    temporary_directory = tmp_path_factory.mktemp("dsh")
    instance = Dsh(temporary_directory, temporary_directory / "turnback")
    try:
        instance.run_turnback("install", "dsh", "--profile", "web")
        yield instance.start()
    finally:
        instance.close()


@pytest.fixture
def workspace(dsh, tmp_path, monkeypatch):
    """Neither mounted nor a git repository."""
    monkeypatch.setenv("TURNBACK_HOME", dsh.env["TURNBACK_HOME"])
    instance = Workspace(tmp_path / "work", dsh.temporary_directory / "turnback")
    (instance.path / "notes.md").write_text("hello\n")
    yield instance
    instance.close()


def list_names(workspace):
    return sorted(os.listdir(workspace.path))


def wait_until_paused(workspace):
    wait_until((workspace.path / "paused").exists)


def resume_agent(workspace):
    (workspace.path / "resume").touch()


def get_notices(dsh):
    return [text for text in dsh.model.get_messages("user") if text.startswith("turnback:")]


def test_rollback_counts_file_mutations(dsh, workspace):
    session = dsh.create_session(workspace.path)
    assert session.run_command("/rollback") == NOTHING_TO_RESTORE
    session.run_turn(
        call_read("notes.md"),
        call_write("notes.md", "one\n"),
        call_edit("notes.md", "one", "two"),
        call_write("new.txt", "x"),
    )
    assert (
        session.run_command("/rollback")
        == f"rollback: restored 1 file mutation(s):\n  deleted   {workspace.path}/new.txt"
    )
    assert (
        session.run_command("/rollback 1")
        == f"rollback: restored 1 file mutation(s):\n  restored  {workspace.path}/notes.md"
    )
    assert (workspace.path / "notes.md").read_text() == "one\n"
    assert session.run_command("/rollback 9").startswith("rollback: restored 1 file mutation(s):")
    assert (workspace.path / "notes.md").read_text() == "hello\n"
    assert session.run_command("/rollback") == NOTHING_TO_RESTORE
    assert list_names(workspace) == ["notes.md"]
    assert session.get_warnings() == []


def test_rollback_counts_each_bash_call_separately(dsh, workspace):
    session = dsh.create_session(workspace.path)
    session.run_turn(
        call_bash("echo 1 > notes.md; echo 2 >> notes.md"), call_bash("echo 3 >> notes.md; echo 4 >> notes.md")
    )
    session.run_command("/rollback")
    assert (workspace.path / "notes.md").read_text() == "1\n2\n"
    session.run_command("/rollback")
    assert (workspace.path / "notes.md").read_text() == "hello\n"


def test_rollback_skips_background_log_test_run_and_commit(dsh, workspace):
    workspace.run_shell(
        GIT_PRELUDE + "printf '*.log\\n*.pyc\\n' > .gitignore; git init -q; git add -A; git commit -qm first"
    )
    session = dsh.create_session(workspace.path)
    session.run_turn(
        call_bash("(until [ -e stop ]; do date +%N >> dev.log; sleep 0.02; done) >/dev/null 2>&1 &"),
        call_read("notes.md"),
        call_edit("notes.md", "hello", "bad"),
        call_bash("touch a.pyc; git -c user.name=A -c user.email=a@example.com commit -qam second"),
    )
    try:
        log_size = (workspace.path / "dev.log").stat().st_size
        wait_until(lambda: (workspace.path / "dev.log").stat().st_size > log_size)
        report = session.run_command("/rollback")
        assert report == f"rollback: restored 1 file mutation(s):\n  restored  {workspace.path}/notes.md"
        assert session.run_command("/rollback") == NOTHING_TO_RESTORE
    finally:
        (workspace.path / "stop").touch()
    assert workspace.run_shell("git log -1 --format=%s; cat notes.md") == "second\nhello\n"


def test_rollback_conflict_advises_command_that_works(dsh, workspace):
    session = dsh.create_session(workspace.path)
    session.run_turn(call_bash("echo agent > notes.md; touch a"))
    (workspace.path / "notes.md").write_text("mine\n")
    heading, *_, advice = session.run_command("/rollback 2").splitlines()
    assert heading == "rollback: restored 1 file mutation(s):"
    assert advice.endswith(": /rollback 1 --force")
    session.run_command("/rollback 1 --force")
    assert workspace.read_text_files() == {"notes.md": "hello"}


def test_parent_goes_forward_after_fork_rewinds_and_is_notified(dsh, workspace):
    parent = dsh.create_session(workspace.path)
    first = parent.run_turn(call_write("first", "x"))
    second = parent.run_turn(call_write("second", "x"))
    parent.create_fork(first).run_command(f"/roller-restore {first}")
    parent.run_turn()
    assert ['"second"' in notice for notice in get_notices(dsh)] == [True]
    assert "Written (1):\n- second" in parent.run_command(f"/roller-restore {second}")
    assert list_names(workspace) == ["first", "notes.md", "second"]


def test_restore_covers_binary_ignored_and_large_files(dsh, workspace):
    workspace.run_shell("""git init -q; echo dist > .gitignore; mkdir dist; echo built > dist/out.js
               ln -s notes.md link
               head -c 999 /dev/urandom > logo.png; head -c 3000000 /dev/urandom > big.bin""")
    before = workspace.read_manifest()
    session = dsh.create_session(workspace.path)
    session.run_turn(
        call_bash("rm -r dist link; echo x > logo.png; truncate -s 5 big.bin; chmod 700 notes.md; touch new")
    )
    assert (workspace.path / "big.bin").stat().st_size == 5
    report = session.run_command("/roller-restore start")
    assert workspace.read_manifest() == before
    assert "- dist/out.js" in report
    assert "built" not in report


def test_rollback_covers_str_replace_editor_and_persistent_shell(dsh, workspace):
    before, path = workspace.read_manifest(), str(workspace.path / "notes.md")
    session = dsh.create_session(workspace.path, agentPreset="minimal")
    session.run_turn(
        ("str_replace_editor", {"command": "view", "path": path}),
        ("str_replace_editor", {"command": "str_replace", "path": path, "old_str": "hello", "new_str": "bye"}),
        ("str_replace_editor", {"command": "insert", "path": path, "insert_line": 0, "new_str": "top"}),
        ("str_replace_editor", {"command": "create", "path": f"{path}.new", "file_text": "x"}),
        ("bash", {"command": "touch from-shell"}),
    )
    assert list_names(workspace) == ["from-shell", "notes.md", "notes.md.new"]
    assert session.run_command("/rollback 9").startswith("rollback: restored 4 file mutation(s):")
    assert workspace.read_manifest() == before


def test_run_code_with_nested_calls_is_one_step(dsh, workspace):
    before = workspace.read_manifest()
    session = dsh.create_session(workspace.path, agentPreset="code")
    code = """await tools.write({file_path: 'a', content: '1'})
              await tools.bash({command: 'echo 2 >> a; rm notes.md', description: 'change'})"""
    session.run_turn(("run_code", {"code": code, "description": "change files"}))
    assert list_names(workspace) == ["a"]
    assert session.run_command("/rollback 9").startswith("rollback: restored 2 file mutation(s):")
    assert workspace.read_manifest() == before


def test_edit_of_new_file_after_delay_passes_version_guard(dsh, workspace):
    dsh.create_session(workspace.path).run_turn(
        call_write("a", "one"), call_bash("sleep 1.3"), call_edit("a", "one", "two")
    )
    assert (workspace.path / "a").read_text() == "two"


def test_rollback_files_tool_restores_only_own_changes(dsh, workspace):
    dsh.create_session(workspace.path).run_turn(call_write("other", "x"))
    session = dsh.create_session(workspace.path)
    refused = [{"count": "1"}, {"count": 0}, {"count": 1.5}, {"force": True}, {"session": "other"}]
    session.run_turn(
        call_bash("echo secret > notes.md"),
        *(("rollback_files", arguments) for arguments in refused),
        ("rollback_files", {}),
        ("rollback_files", {"count": 5}),
    )
    _, *refusals, restored, nothing = dsh.model.get_messages("tool")
    assert ["rollback_files takes only `count`" in text for text in refusals] == [True] * len(refused)
    assert restored == f"rollback: restored 1 file mutation(s):\n  restored  {workspace.path}/notes.md"
    assert nothing == NOTHING_TO_RESTORE
    assert list_names(workspace) == ["notes.md", "other"]
    assert get_notices(dsh) == []


def test_roller_restore_keeps_named_turn(dsh, workspace):
    session = dsh.create_session(workspace.path)
    first = session.run_turn(call_bash("echo 1 > notes.md"))
    second = session.run_turn(call_bash("echo 2 > notes.md; touch new"))
    assert session.run_command(f"/roller-restore {first}").splitlines() == [
        f"Restored files to turn/end {first} (turn 1).",
        *("Written (1):", "- notes.md", "Deleted (1):", "- new", "Failed (0):", "- none"),
    ]
    assert (workspace.path / "notes.md").read_text() == "1\n"
    assert session.run_command("/roller-restore 0").startswith("Restored files to session start.")
    assert (workspace.path / "notes.md").read_text() == "hello\n"
    session.run_command(f"/roller-restore {second}")
    assert list_names(workspace) == ["new", "notes.md"]


def test_roller_restore_with_conflict_restores_other_paths(dsh, workspace):
    session = dsh.create_session(workspace.path)
    session.run_turn(call_bash("echo agent > notes.md; touch a z"))
    (workspace.path / "notes.md").write_text("mine\n")
    assert "Failed (1):\n- notes.md: conflict: " in session.run_command("/roller-restore start")
    assert list_names(workspace) == ["notes.md"]
    assert (workspace.path / "notes.md").read_text() == "mine\n"
    session.run_command("/turnback restore start --force")
    assert (workspace.path / "notes.md").read_text() == "hello\n"


def test_bad_arguments_give_one_line_and_change_nothing(dsh, workspace):
    session = dsh.create_session(workspace.path)
    seq = session.run_turn(call_write("a", "x"))
    usage = ["rollback two", "rollback 0", "rollback -1", "rollback ²", "rollback " + "9" * 5000, "roller-restore"]
    usage += ["roller-restore x", "turnback what", "turnback restore", "turnback undo --all", "turnback diff 'a"]
    for line in usage:
        (answer,) = session.run_command(f"/{line}", "error").splitlines()
        assert f"Usage: /{line.split()[0]}" in answer
    for unknown in (seq - 1, 99999):
        (answer,) = session.run_command(f"/roller-restore {unknown}", "error").splitlines()
        assert answer.startswith(f"No turn/end event exists at sequence {unknown}.")
    assert len(session.run_command("/turnback restore start ../outside", "error").splitlines()) == 1
    assert list_names(workspace) == ["a", "notes.md"]


def test_turnback_command_lists_diffs_undoes_and_redoes(dsh, workspace):
    (workspace.path / "src").mkdir()
    workspace.mount()
    session = dsh.create_session(workspace.path / "src")
    assert session.run_command("/turnback") == "no turns recorded in this session yet"
    first = session.run_turn(call_write("a b", "one\n"), call_write("c", "\x1b[2J\n"), label="add \x1b[31m files")
    second = session.run_turn(call_edit("a b", "one", "two"), label="reword")
    assert [line.split() for line in session.run_command("/turnback").splitlines()[2:]] == [
        [str(first), "1", "+2", "add", "\\x1b[31m", "files"],
        [str(second), "2", "~1", "reword"],
    ]
    assert session.run_command("/turnback diff").endswith("-one\n+two")
    assert session.run_command(f"/turnback diff {first} c").endswith("+\\x1b[2J")
    assert "+two" in session.run_command("/turnback diff start")
    assert "dry run" in session.run_command("/turnback undo --dry-run")
    assert session.run_command("/turnback undo").endswith(
        f"1 restored, 0 deleted\n  restored  {workspace.path}/src/a b"
    )
    assert "[undone] reword" in session.run_command("/turnback")
    session.run_command("/turnback redo")
    assert (workspace.path / "src/a b").read_text() == "two\n"
    assert session.run_command("/turnback redo") == "nothing to redo"
    session.run_command("/turnback restore start 'a b'")
    assert os.listdir(workspace.path / "src") == ["c"]


def test_read_only_session_refuses_restores(dsh, workspace):
    session = dsh.create_session(workspace.path)
    session.run_turn(call_write("a", "x"))
    session.run_command("/permission read-only")
    for line in ("/rollback", "/roller-restore start", "/turnback undo"):
        assert "read-only" in session.run_command(line, "error")
    session.run_turn(("rollback_files", {}))
    assert "read-only" in dsh.model.get_messages("tool")[-1]
    assert list_names(workspace) == ["a", "notes.md"]


def test_fork_restores_from_ancestor_history(dsh, workspace):
    parent = dsh.create_session(workspace.path)
    first = parent.run_turn(call_write("first", "x"))
    parent.run_turn(call_write("second", "x"))
    child = parent.create_fork(first)
    child.run_command(f"/roller-restore {first}")
    assert list_names(workspace) == ["first", "notes.md"]
    own = child.run_turn(call_write("third", "x"))
    child.run_turn(call_write("fourth", "x"))
    grandchild = child.create_fork(own)
    child.run_turn(call_write("after-the-fork", "x"))
    grandchild.run_command(f"/roller-restore {own}")
    assert list_names(workspace) == ["after-the-fork", "first", "notes.md", "third"]
    grandchild.run_command("/roller-restore start")
    assert list_names(workspace) == ["after-the-fork", "notes.md"]


def test_finished_subagent_is_undone_with_parent(dsh, workspace):
    session = dsh.create_session(workspace.path)
    session.run_turn(
        call_write("parent", "x"), call_subagent(call_write("child", "x"), PAUSE_CALL, call_write("late", "x"))
    )
    wait_until_paused(workspace)
    assert "subagent is in the middle of a turn" in session.run_command("/rollback", "error")
    resume_agent(workspace)
    wait_until(lambda: len(session.get_events("turn/end")) == 2)  # its report wakes the parent
    assert "[subagent] delegated" in session.run_command("/turnback")
    session.run_command("/roller-restore start")
    assert list_names(workspace) == ["notes.md", "resume"]


def test_concurrent_sessions_do_not_undo_each_other(dsh, workspace):
    first_session = dsh.create_session(workspace.path)
    second_session = dsh.create_session(workspace.path)
    first_session.begin_turn(PAUSE_CALL, *(call_write(f"one-{number}", "x") for number in range(8)))
    wait_until_paused(workspace)
    second_session.begin_turn(
        call_write("two", "x"), call_bash("touch resume"), *(call_write(f"two-{number}", "x") for number in range(8))
    )
    first_session.wait_for_turn_end()
    second_session.wait_for_turn_end()
    second_names = [name for name in list_names(workspace) if name.startswith("two") or name == "resume"]
    assert len(second_names) == 10
    assert "Failed (0)" in first_session.run_command("/roller-restore start")
    assert list_names(workspace) == ["notes.md", *second_names]
    assert first_session.run_command("/rollback") == NOTHING_TO_RESTORE
    second_session.run_command("/rollback 99")
    assert list_names(workspace) == ["notes.md"]


def test_restore_of_running_turn_is_refused_until_cancelled(dsh, workspace):
    session = dsh.create_session(workspace.path)
    session.begin_turn(call_write("a", "x"), PAUSE_CALL)
    wait_until_paused(workspace)
    for line in ("/rollback", "/roller-restore start", "/turnback undo"):
        assert "agent is in the middle of a turn" in session.run_command(line, "error")
    assert "[running]" in session.run_command("/turnback")
    dsh.send_rpc("session.cancel", sessionId=session.id)
    cancelled = session.wait_for_turn_end("aborted")
    session.run_turn(call_write("b", "x"))
    session.run_command(f"/roller-restore {cancelled}")
    assert list_names(workspace) == ["a", "notes.md", "paused"]
    session.run_command("/turnback undo")
    assert list_names(workspace) == ["notes.md"]


@pytest.mark.parametrize("source", ["dsh", "command line"])
def test_user_restore_notifies_model_once(dsh, workspace, source):
    session = dsh.create_session(workspace.path)
    session.run_turn(call_bash("echo changed > notes.md"))
    assert get_notices(dsh) == []
    if source == "dsh":
        session.run_command("/rollback")
    else:
        workspace.run_cli("undo")
    session.run_turn(label="go on")
    (notice,) = get_notices(dsh)
    assert "notes.md" in notice
    assert "Read them again" in notice
    assert dsh.model.get_messages("user")[-2] == notice
    session.run_turn(call_bash("true"))
    assert get_notices(dsh) == [notice]


@pytest.mark.parametrize("when", ["between turns", "in a turn"])
def test_daemon_death_resumes_recording(dsh, workspace, when):
    session = dsh.create_session(workspace.path)
    if when == "between turns":
        session.run_turn(call_write("a", "x"))
        kill_process(workspace.get_daemon_pid())
        session.run_turn(call_write("b", "x"))
    else:
        session.begin_turn(
            call_write("a", "x"), call_bash("touch paused; while stat -f .; do sleep 0.2; done"), call_write("b", "x")
        )
        wait_until_paused(workspace)
        kill_process(workspace.get_daemon_pid())
        session.wait_for_turn_end()
    (warning,) = session.get_warnings()
    assert warning.startswith("recording had stopped and is on again")
    assert {"a", "b"} < set(list_names(workspace))
    session.run_command("/roller-restore start")
    assert list_names(workspace) == ["notes.md"]


def test_unmount_between_turns_gives_no_warning(dsh, workspace):
    session = dsh.create_session(workspace.path)
    session.run_turn(call_write("a", "x"))
    workspace.unmount()
    session.run_turn(call_write("b", "x"))
    session.run_command("/rollback 2")
    assert list_names(workspace) == ["notes.md"]
    assert session.get_warnings() == []


@pytest.mark.parametrize("options", [{}, {"agentPreset": "minimal"}], ids=["process per call", "persistent shell"])
def test_refused_mount_records_shell_commands_through_seccomp(dsh, workspace, options):
    session = dsh.create_session(workspace.path, **options)
    with open(workspace.path / "notes.md") as locked_file:
        fcntl.flock(locked_file, fcntl.LOCK_EX)
        first = session.run_turn(call_bash("mkdir d; echo one > d/a"))
    editor_call = "str_replace_editor", {"command": "create", "path": f"{workspace.path}/e/b", "file_text": "x"}
    session.run_turn(
        editor_call if options else call_write("e/b", "x"), call_bash("echo two >> e/b; mv d/a .; rm notes.md")
    )
    (warning,) = session.get_warnings()
    assert warning.startswith("only the shell and the edit tools are being recorded: ")
    assert "holds a lock" in warning
    assert workspace.read_text_files() == {"a": "one", "e/b": "xtwo"}
    session.run_command(f"/roller-restore {first}")
    assert workspace.read_text_files() == {"d/a": "one", "notes.md": "hello"}
    session.run_command("/roller-restore start")
    assert list_names(workspace) == ["notes.md"]


def test_rollback_without_mount_skips_log_written_during_edit(dsh, workspace):
    (workspace.path / ".gitignore").write_text("*.log\n")
    session = dsh.create_session(workspace.path)
    with open(workspace.path / "notes.md") as locked_file:
        fcntl.flock(locked_file, fcntl.LOCK_EX)
        session.run_turn(
            call_bash("(until [ -e stop.log ]; do echo x >> dev.log; done; touch done.log) >/dev/null 2>&1 &"),
            call_bash("until [ -e dev.log ]; do sleep 0.01; done"),
            call_write("a", "x"),
            call_bash("touch stop.log; until [ -e done.log ]; do sleep 0.01; done"),
        )
    assert (
        session.run_command("/rollback 2") == f"rollback: restored 1 file mutation(s):\n  deleted   {workspace.path}/a"
    )

    second_session = dsh.create_session(workspace.path)
    second_session.run_turn()
    (warning,) = second_session.get_warnings()
    assert f"{workspace.path} is already being recorded through seccomp. To record" in warning


@pytest.fixture
def without_seccomp(workspace):
    config_path = workspace.home / "config.toml"
    workspace.home.mkdir(exist_ok=True)
    config_path.write_text('capture = "fuse"')
    yield
    config_path.unlink()


@pytest.mark.usefixtures("without_seccomp")
def test_refused_mount_records_edit_tools_and_is_retried(dsh, workspace):
    session = dsh.create_session(workspace.path)
    with open(workspace.path / "notes.md") as locked_file:
        fcntl.flock(locked_file, fcntl.LOCK_EX)
        session.run_turn(call_write("a", "x"))
    session.run_turn(call_bash("touch b"))
    (warning,) = session.get_warnings()
    assert "holds a lock" in warning
    session.run_command("/roller-restore start")
    assert list_names(workspace) == ["notes.md"]


@pytest.mark.usefixtures("without_seccomp")
def test_mount_during_turn_without_mount_takes_over(dsh, workspace):
    session = dsh.create_session(workspace.path)
    with open(workspace.path / "notes.md") as locked_file:
        fcntl.flock(locked_file, fcntl.LOCK_EX)
        session.begin_turn(call_write("a", "x"), PAUSE_CALL, call_write("b", "x"))
        wait_until_paused(workspace)
    workspace.mount()
    resume_agent(workspace)
    session.wait_for_turn_end()
    session.run_command("/roller-restore start")
    assert list_names(workspace) == ["notes.md", "paused", "resume"]


def test_restore_to_before_recording_says_so(dsh, workspace):
    config_path = workspace.home / "config.toml"
    workspace.home.mkdir(exist_ok=True)
    config_path.write_text(f'auto_mount_exclude = ["{workspace.path}"]')
    session = dsh.create_session(workspace.path)
    unrecorded = session.run_turn(call_write("a", "x"))
    config_path.unlink()
    (warning,) = session.get_warnings()
    assert warning.startswith("changes are not being recorded: the setting auto_mount_exclude")
    session.run_turn(call_write("b", "x"))
    assert "no record of the turn" in session.run_command(f"/roller-restore {unrecorded}", "error")
    report = session.run_command("/roller-restore start")
    assert report.startswith("Restored files to the start of recording.")
    assert f"Recording began after turn/end {unrecorded} (turn 1)" in report
    assert list_names(workspace) == ["a", "notes.md"]


def test_home_directory_records_edit_tools_without_mount(dsh):
    home = dsh.home.parent
    (home / "profile").write_text("old\n")
    session = dsh.create_session(home)
    first = session.run_turn(call_read("profile"), call_edit("profile", "old", "new"), call_write("a/b/c", "x"))
    second = session.run_turn(call_write("d", "x"), call_edit("profile", "absent", "x"))
    (warning,) = session.get_warnings()
    assert warning.startswith("only the edit tools are being recorded, not shell commands: ")
    assert "your home directory" in warning
    assert not os.path.ismount(home)
    assert "recorded" not in str(dsh.model.requests[-1])

    assert session.run_command("/rollback") == f"rollback: restored 1 file mutation(s):\n  deleted   {home}/d"
    session.run_command("/roller-restore start")
    assert (home / "profile").read_text() == "old\n"
    assert not (home / "a").exists()
    session.run_command(f"/roller-restore {second}")
    session.create_fork(first).run_command(f"/roller-restore {first}")
    assert [(home / name).exists() for name in ("a/b/c", "d")] == [True, False]
    session.run_turn(call_write("e", "x"), ("rollback_files", {}))
    assert not (home / "e").exists()
    assert '"profile"' in get_notices(dsh)[-1]


def test_turnback_command_lists_steps_and_file_history_and_restores_before_step(dsh, workspace):
    session = dsh.create_session(workspace.path)
    session.run_turn(call_write("a", "one\n"), call_bash("rm notes.md"))
    assert session.run_command("/turnback steps").splitlines()[-1] == "  step 1.2: 1 deleted: bash rm notes.md"
    assert session.run_command("/turnback log notes.md").startswith("1.2 ")
    assert session.run_command("/turnback diff 1.1").endswith("+one")
    session.run_command("/turnback restore --before 1.2")
    assert list_names(workspace) == ["a", "notes.md"]
