"""A SQLite database and its journals return to one moment together, or stay as they are."""

import shlex

import pytest
from support.assertions import assert_restore_succeeds, restore_and_get_conflict_codes, restore_and_get_conflicts
from support.patched_daemon import run_patched_daemon
from support.subprocesses import run_python_process

pytestmark = pytest.mark.any_capture

CONNECT = "db = sqlite3.connect('app.db', isolation_level=None)"
INSERT = "db.execute('insert into t values (1)')"
CHECKPOINT = "db.execute('pragma wal_checkpoint(truncate)')"
SMALL_ROW_COUNT = 200
LARGE_ROW_COUNT = 6000  # more than 1 MiB


def format_sql(sql, path="app.db"):
    return f"sqlite3 {path} {shlex.quote(sql)}\n"


def format_create_script(row_count=SMALL_ROW_COUNT, path="app.db"):
    rows = f"select randomblob(300) from generate_series(1, {row_count})"
    return format_sql(f"pragma journal_mode=wal; create table t(v); insert into t {rows}", path)


def verify_and_count_rows(workspace, path="app.db"):
    integrity, row_count = workspace.run_shell(
        format_sql("pragma integrity_check; select count(*) from t", path)
    ).split()
    assert integrity == "ok"
    return int(row_count)


def leave_rows_in_wal(workspace, row_count):
    with run_python_process(workspace.path, CONNECT, *[INSERT] * row_count) as server:
        server.kill_process()


@pytest.mark.parametrize("row_count", [SMALL_ROW_COUNT, LARGE_ROW_COUNT])
@pytest.mark.fuse_only
def test_undo_with_connected_server_names_it_and_printed_command_restores_rows(workspace, row_count):
    workspace.populate_and_mount(format_create_script(row_count))
    with run_python_process(workspace.path, CONNECT, INSERT, INSERT) as server:
        workspace.run_turn("echo 1 >f\n" + format_sql("delete from t"))
        assert server.run_statement(INSERT) == ""
        assert restore_and_get_conflict_codes(workspace, "undo", force=True) == {"app.db": "file_in_use"}
        result = workspace.run_cli_json("revert", 1, expected_status=3)
        assert f"locked by process {server.pid} " in result["conflicts"][0]["reason"]
        assert result["conflicts"][0]["remedies"] == ["force"]

    workspace.run_cli(*result["retry"], "--force")
    assert verify_and_count_rows(workspace) == row_count + 2
    assert_restore_succeeds(workspace, "redo", force=True)  # counting the rows has checkpointed the log
    assert verify_and_count_rows(workspace) == 1


def test_undo_after_foreign_write_to_wal_conflicts_under_every_option_but_force(workspace):
    workspace.populate_and_mount(format_create_script())
    workspace.run_turn(format_sql("delete from t where rowid > 10; create index i on t(v)"))
    leave_rows_in_wal(workspace, 1)
    manifest = workspace.read_manifest()

    expected_conflicts = {"app.db": "changed_afterwards"}
    assert restore_and_get_conflict_codes(workspace, "undo", merge=True) == expected_conflicts
    assert restore_and_get_conflict_codes(workspace, "rollback", count=1) == expected_conflicts
    assert restore_and_get_conflict_codes(workspace, "revert", turn=1, paths=["app.db"]) == expected_conflicts
    assert list(restore_and_get_conflicts(workspace, "revert", turn=1, paths=["app.db-wal"], force=True)) == ["app.db"]
    assert workspace.read_manifest() == manifest

    assert_restore_succeeds(workspace, "revert", turn=1, paths=["app.db"], force=True)
    assert verify_and_count_rows(workspace) == SMALL_ROW_COUNT


def test_rollback_counts_database_and_wal_as_one_mutation(workspace):
    workspace.populate_and_mount(format_create_script())
    leave_rows_in_wal(workspace, 3)
    workspace.run_turn("echo 1 >f\n" + format_sql("delete from t"))

    assert assert_restore_succeeds(workspace, "rollback", count=1)["written"] == ["app.db", "app.db-shm", "app.db-wal"]
    assert verify_and_count_rows(workspace) == SMALL_ROW_COUNT + 3


@pytest.mark.fuse_only
def test_forced_undo_with_server_writing_around_agent_restores_one_moment(workspace):
    """The server's step saves app.db before the agent's first write, so its second checkpoint has no record."""
    workspace.populate_and_mount(format_create_script())
    with run_python_process(workspace.path, CONNECT) as server:
        with workspace.turn("agent", marker="TURNBACK_SESSION=agent"):
            for statement in (INSERT, CHECKPOINT, INSERT):
                assert server.run_statement(statement) == ""
            workspace.run_shell(format_sql("delete from t where rowid % 2; create index i on t(v)"), "agent")
            assert server.run_statement(CHECKPOINT) == ""
        server.kill_process()

    assert restore_and_get_conflict_codes(workspace, "undo") == {"app.db": "changed_afterwards"}
    assert_restore_succeeds(workspace, "undo", force=True)
    assert verify_and_count_rows(workspace) in range(SMALL_ROW_COUNT, SMALL_ROW_COUNT + 3)


def test_forced_undo_after_out_of_band_checkpoint_leaves_database(workspace):
    workspace.populate_and_mount(format_create_script())
    with run_python_process(workspace.path, CONNECT, INSERT) as server:
        workspace.run_turn(format_sql("delete from t where rowid > 10"))
        server.kill_process()
    workspace.unmount()
    assert verify_and_count_rows(workspace) == 10

    assert restore_and_get_conflict_codes(workspace, "undo", force=True) == {"app.db": "group_changed_out_of_band"}
    assert verify_and_count_rows(workspace) == 10


def test_undo_of_query_with_connected_server_has_no_conflict(workspace):
    workspace.populate_and_mount(format_create_script())
    with run_python_process(workspace.path, CONNECT, INSERT):
        workspace.run_turn("echo 1 >f\n" + format_sql("select count(*) from t"))
        assert assert_restore_succeeds(workspace, "undo")["deleted"] == ["f"]


def test_undo_with_unused_connection_to_wal_database_conflicts(workspace):
    workspace.populate_and_mount(format_create_script())
    workspace.run_turn(format_sql("delete from t"))
    with run_python_process(workspace.path, CONNECT) as server:
        assert f"held open by process {server.pid} " in restore_and_get_conflicts(workspace, "undo")["app.db"]


@pytest.mark.fuse_only
def test_read_of_replaced_wal_database_fails(workspace):
    workspace.populate_and_mount(format_create_script())
    workspace.run_turn(format_sql("delete from t"))
    with run_python_process(workspace.path, "fd = os.open('app.db', os.O_RDONLY); os.read(fd, 100)") as reader:
        assert_restore_succeeds(workspace, "undo")
        assert reader.run_statement("os.pread(fd, 100, 0)") == "ESTALE"


def test_undo_of_large_database_rename_after_foreign_write_keeps_wal_with_its_database(workspace):
    workspace.populate_and_mount(format_create_script(LARGE_ROW_COUNT))
    workspace.run_turn("mv app.db old.db\n" + format_create_script(5))
    leave_rows_in_wal(workspace, 2)
    manifest = workspace.read_manifest()

    assert "app.db" in restore_and_get_conflicts(workspace, "undo")
    assert workspace.read_manifest() == manifest
    assert_restore_succeeds(workspace, "revert", turn=1, force=True)
    assert verify_and_count_rows(workspace) == LARGE_ROW_COUNT


def test_restore_of_database_from_renamed_directory_copies_its_wal(workspace):
    workspace.run_shell(format_create_script())
    leave_rows_in_wal(workspace, 3)
    workspace.populate_and_mount("mkdir data; mv app.db* data")
    workspace.run_turn("mv data moved")

    assert_restore_succeeds(workspace, "revert", turn=1, paths=["data/app.db"])
    assert verify_and_count_rows(workspace, "data/app.db") == SMALL_ROW_COUNT + 3


def test_text_files_named_like_journals_are_restored_separately(workspace):
    workspace.populate_and_mount("echo 0 | tee travel travel-journal")
    workspace.run_turn("echo 1 | tee travel travel-journal")
    workspace.run_shell("echo 2 >travel-journal")

    assert list(restore_and_get_conflicts(workspace, "undo")) == ["travel-journal"]
    assert workspace.read_text_files() == {"travel": "0", "travel-journal": "2"}


FAULT_PATCH = """
import errno, os, signal
from turnback.store.capture import staging
original_renameat2 = staging.renameat2
def fail_second_rename(*arguments, calls=[]):
    calls.append(arguments)
    if len(calls) == 2:
        {fault}
    original_renameat2(*arguments)
staging.renameat2 = fail_second_rename
"""


@pytest.mark.parametrize("row_count", [SMALL_ROW_COUNT, LARGE_ROW_COUNT])
def test_undo_failing_partway_leaves_database_unchanged_and_can_be_repeated(workspace, tmp_path, row_count):
    workspace.run_shell(format_create_script(row_count))
    leave_rows_in_wal(workspace, 3)
    with run_patched_daemon(workspace, FAULT_PATCH.format(fault="raise OSError(errno.EIO, 'injected')"), tmp_path):
        workspace.run_turn("echo 1 >f\n" + format_sql("update t set v = 0 where rowid < 50; create index i on t(v)"))
        expected_manifest = workspace.read_manifest(skip=lambda path: path == "f")

        result = workspace.send_request("undo")
        assert [failure["path"] for failure in result["failed"]] == ["app.db"]
        assert (result["written"], result["deleted"]) == ([], ["f"])
        assert workspace.read_manifest() == expected_manifest

        workspace.run_cli(*result["retry"])
        assert verify_and_count_rows(workspace) == row_count + 3
        assert workspace.send_request("check")["problems"] == []


@pytest.mark.parametrize("row_count", [SMALL_ROW_COUNT, LARGE_ROW_COUNT])
def test_undo_killed_partway_is_reversed_by_recovery_and_can_be_repeated(workspace, tmp_path, row_count):
    workspace.run_shell(format_create_script(row_count))
    leave_rows_in_wal(workspace, 3)
    with run_patched_daemon(workspace, FAULT_PATCH.format(fault="os.kill(os.getpid(), signal.SIGKILL)"), tmp_path):
        workspace.run_turn(format_sql("update t set v = 0 where rowid < 50; create index i on t(v)"))
        expected_manifest = workspace.read_manifest()
        workspace.run_cli("undo", expected_status=1)

    workspace.mount()
    assert workspace.read_manifest() == expected_manifest
    assert_restore_succeeds(workspace, "undo")
    assert verify_and_count_rows(workspace) == row_count + 3
    assert workspace.send_request("check")["problems"] == []
