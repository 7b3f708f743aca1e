"""Writes through the mount while a restore is suspended in one of its phases."""

import concurrent.futures
import contextlib
import fcntl
import sqlite3

import pytest
from support.patched_daemon import run_patched_daemon
from support.polling import wait_until
from support.workspace import GIT_PRELUDE, TIMEOUT_SECONDS

SUSPEND_RESTORE = """
import time
from turnback.overlayfs.operations.context import MutationGate
from turnback.service import restore

def suspend_once():
    (control_directory / "suspended").touch()
    while not (control_directory / "resume").exists():
        time.sleep(0.005)

def prepare_and_suspend(*arguments, prepare=restore._prepare_restore):
    prepared = prepare(*arguments)
    suspend_once()
    return prepared

def suspend_and_prepare(*arguments, prepare=restore._prepare_restore):
    suspend_once()
    return prepare(*arguments)

def suspend_and_apply(*arguments, apply=restore._apply_restore):
    suspend_once()
    return apply(*arguments)

async def report_and_wait(gate, wait=MutationGate.wait_until_resumed):
    (control_directory / "deferred").touch()
    await wait(gate)

MutationGate.wait_until_resumed = report_and_wait
"""
PHASE_PATCHES = {
    "before planning": "restore._prepare_restore = suspend_and_prepare",
    "planning": "restore._prepare_restore = prepare_and_suspend",
    "applying": "restore._apply_restore = suspend_and_apply",
}


@contextlib.contextmanager
def suspend_undo(workspace, control_directory, phase, turn_script):
    """Yield a thread pool and the future of an undo, which resumes when the block exits."""
    with (
        run_patched_daemon(workspace, SUSPEND_RESTORE + PHASE_PATCHES[phase], control_directory),
        concurrent.futures.ThreadPoolExecutor() as executor,
    ):
        workspace.run_turn(GIT_PRELUDE + turn_script)
        undo = executor.submit(workspace.send_request, "undo")
        try:
            wait_until((control_directory / "suspended").exists)
            yield executor, undo
        finally:
            (control_directory / "resume").touch()
            undo.result(TIMEOUT_SECONDS)


@pytest.mark.parametrize("phase", ["planning", "applying"])
def test_restore_with_writes_to_other_paths_defers_none_and_records_them(workspace, tmp_path, phase):
    workspace.run_shell("mkdir src; echo old > src/a; echo old > src/b; echo old > src/c")
    with suspend_undo(workspace, tmp_path, phase, "echo agent > src/a; mkdir new; echo agent > new/a") as (_, undo):
        workspace.run_shell("echo user > src/b; mv src/c src/d; mkdir other; echo user > other/a")

    assert not (tmp_path / "deferred").exists()
    assert undo.result()["conflicts"] == []
    assert workspace.read_text_files() == {"src/a": "old", "src/b": "user", "src/d": "old", "other/a": "user"}
    workspace.run_cli("restore", "0", "--all")
    assert workspace.read_text_files() == {"src/a": "old", "src/b": "old", "src/c": "old"}


@pytest.mark.parametrize(
    ("script", "expected_files"),
    [
        ("echo user >> src/a", {"src/a": "old\nuser"}),
        ("mv src moved", {"moved/a": "old"}),
        ("ln src/a link", {"src/a": "old", "link": "old"}),
    ],
)
def test_restore_with_write_to_planned_path_or_ancestor_defers_it(workspace, tmp_path, script, expected_files):
    workspace.run_shell("mkdir src; echo old > src/a")
    with suspend_undo(workspace, tmp_path, "applying", "echo agent > src/a") as (executor, undo):
        write = executor.submit(workspace.run_shell, script)
        wait_until((tmp_path / "deferred").exists)

    write.result()
    assert undo.result()["written"] == ["src/a"]
    assert workspace.read_text_files() == expected_files


def test_restore_of_repository_defers_write_to_unplanned_member(workspace, tmp_path):
    workspace.run_shell(GIT_PRELUDE + "git init -q; git commit -q --allow-empty -m first")
    with suspend_undo(workspace, tmp_path, "applying", "git commit -q --allow-empty -m second") as (executor, _):
        write = executor.submit(workspace.run_shell, "git branch user HEAD~")
        wait_until((tmp_path / "deferred").exists)

    write.result()
    assert workspace.run_shell("git log --format=%s user") == "first\n"


def test_restore_with_planned_path_changed_during_planning_plans_again(workspace, tmp_path):
    with suspend_undo(workspace, tmp_path, "planning", "mkdir new; echo agent > new/a") as (_, undo):
        workspace.run_shell("echo user > new/b")

    assert undo.result()["failed"] == []
    assert undo.result()["deleted"] == ["new/a"]
    assert workspace.read_text_files() == {"new/b": "user"}


def test_undo_with_ancestor_renamed_during_planning_reports_conflict(workspace, tmp_path):
    workspace.run_shell("mkdir src; echo old > src/b")
    with suspend_undo(workspace, tmp_path, "before planning", "echo agent > src/a") as (_, undo):
        workspace.run_shell("mv src moved")

    assert [conflict["path"] for conflict in undo.result()["conflicts"]] == ["moved/a"]


def run_sql(path, script):
    with contextlib.closing(sqlite3.connect(path, autocommit=True)) as connection:
        return [connection.execute(statement).fetchall() for statement in script.split(";")]


@pytest.mark.parametrize("journal_mode", ["delete", "truncate", "persist"])
def test_restore_of_database_with_deferred_transaction_fails_it_and_stays_valid(workspace, tmp_path, journal_mode):
    database_path = workspace.path / "db"
    pragma = f"pragma journal_mode={journal_mode}"
    run_sql(database_path, f"{pragma}; create table t(x)")
    turn_script = f"sqlite3 db '{pragma}; insert into t values(zeroblob(20000))'"
    with suspend_undo(workspace, tmp_path, "applying", turn_script) as (executor, undo):
        write = executor.submit(run_sql, database_path, f"{pragma}; insert into t values(1)")
        wait_until((tmp_path / "deferred").exists)

    assert isinstance(write.exception(), sqlite3.OperationalError)
    assert "db" in undo.result()["written"]
    assert run_sql(database_path, "pragma integrity_check; select x from t") == [[("ok",)], []]


def test_restore_of_database_locked_under_mount_since_planning_is_conflict(workspace, tmp_path):
    run_sql(workspace.path / "db", "create table t(x)")
    with contextlib.ExitStack() as stack:
        turn_script = "sqlite3 db 'insert into t values(1)'"
        with suspend_undo(workspace, tmp_path, "applying", turn_script) as (_, undo):
            backing_file = stack.enter_context(open(workspace.backing_path / "db", "rb"))
            fcntl.lockf(backing_file, fcntl.LOCK_SH)

    assert [conflict["path"] for conflict in undo.result()["conflicts"]] == ["db"]
