"""Restores and writes respect the locks, mappings and descriptors of running processes."""

import concurrent.futures

import pytest
from support.assertions import assert_restore_succeeds, restore_and_get_conflicts
from support.patched_daemon import run_patched_daemon
from support.polling import wait_until
from support.subprocesses import run_python_process

pytestmark = pytest.mark.any_capture

LOCK_STATEMENTS = {
    "flock": "fcntl.flock(fd, fcntl.LOCK_SH)",
    "posix": "fcntl.lockf(fd, fcntl.LOCK_EX, 1, 100)",
    "ofd": "fcntl.fcntl(fd, fcntl.F_OFD_SETLK, struct.pack('hhqqi4x', fcntl.F_RDLCK, 0, 0, 0, 0))",
}
USE_STATEMENTS = LOCK_STATEMENTS | {"mapping": "mapping = mmap.mmap(fd, 0, trackfd=False); os.close(fd)"}


def format_open(path, flags="os.O_RDWR"):
    return f"fd = os.open({str(path)!r}, {flags})"


@pytest.mark.parametrize("location", ["mount", "backing", "unmounted"])
def test_forced_undo_of_locked_or_mapped_file_conflicts_and_names_process(workspace, location):
    names = " ".join([*USE_STATEMENTS, "unused"])
    workspace.populate_and_mount(f"echo 0 | tee {names}")
    workspace.run_turn(f"echo 1 | tee {names}")
    if location == "unmounted":
        workspace.unmount()
    directory = workspace.backing_path if location == "backing" else workspace.path
    statements = [f"{format_open(name)}; {statement}" for name, statement in USE_STATEMENTS.items()]

    with run_python_process(directory, *statements) as process:
        conflicts = restore_and_get_conflicts(workspace, "undo", force=True)
    assert {path: reason.partition(f" by process {process.pid} (")[0] for path, reason in conflicts.items()} == (
        dict.fromkeys(LOCK_STATEMENTS, "locked") | {"mapping": "mapped for writing"}
    )
    assert workspace.read_text_files() == dict.fromkeys(USE_STATEMENTS, "1") | {"unused": "0"}

    assert_restore_succeeds(workspace, "revert", turn=1)
    assert set(workspace.read_text_files().values()) == {"0"}


@pytest.mark.fuse_only
def test_write_to_replaced_or_deleted_file_fails_unless_it_can_append(workspace):
    workspace.populate_and_mount("echo 0 >replaced")
    workspace.run_turn("echo 1 | tee replaced deleted")
    statements = [
        f"{name} = os.open({path!r}, os.O_WRONLY | {flags})"
        for name, path, flags in [
            ("positional", "replaced", "0"),
            ("appending", "replaced", "os.O_APPEND"),
            ("deleted", "deleted", "os.O_APPEND"),
        ]
    ]
    with run_python_process(workspace.path, *statements) as process:
        assert_restore_succeeds(workspace, "undo")
        assert process.run_statement("os.write(positional, b'2')") == "ESTALE"
        assert process.run_statement("os.ftruncate(positional, 0)") == "ESTALE"
        assert process.run_statement("os.posix_fallocate(positional, 0, 10)") == "ESTALE"
        assert process.run_statement("os.write(deleted, b'2')") == "ESTALE"
        assert process.run_statement("os.write(appending, b'3')") == ""
    assert workspace.read_text_files() == {"replaced": "0\n3"}


OPEN_DURING_RESTORE_PATCH = """
import time
from turnback.service import restore
original_apply_plan = restore.apply_plan
def apply_plan_after_signal(*arguments):
    (control_directory / "planned").touch()
    while not (control_directory / "opened").exists():
        time.sleep(0.01)
    return original_apply_plan(*arguments)
restore.apply_plan = apply_plan_after_signal
"""


@pytest.mark.fuse_only
def test_write_to_file_first_looked_up_during_restore_fails(workspace, tmp_path):
    workspace.populate_and_mount("echo 0 >f")
    workspace.run_turn("echo 1 >f")
    with (
        run_patched_daemon(workspace, OPEN_DURING_RESTORE_PATCH, tmp_path),
        run_python_process(workspace.path) as process,
        concurrent.futures.ThreadPoolExecutor() as executor,
    ):
        undo = executor.submit(workspace.send_request, "undo")
        wait_until((tmp_path / "planned").exists)
        open_error = process.run_statement(format_open("f") + "; os.read(fd, 1)")
        (tmp_path / "opened").touch()
        assert (open_error, undo.result()["written"]) == ("", ["f"])
        assert process.run_statement("os.write(fd, b'2')") == "ESTALE"


def test_unmounted_undo_names_process_with_replaced_file_open(workspace):
    workspace.populate_and_mount("echo 0 | tee f unchanged")
    workspace.run_turn("echo 1 >f")
    workspace.unmount()
    with (
        run_python_process(workspace.path, format_open("f", "os.O_WRONLY | os.O_APPEND")) as writer,
        run_python_process(workspace.path, format_open("unchanged")),
    ):
        (note,) = assert_restore_succeeds(workspace, "undo")["notes"]
    assert note.startswith(f"process {writer.pid} (")
    assert "previous f open" in note


@pytest.mark.fuse_only
def test_write_to_file_locked_under_mount_fails_with_ebusy_and_is_reported(workspace):
    workspace.populate_and_mount(f"echo 0 | tee {' '.join(LOCK_STATEMENTS)}")
    with run_python_process(workspace.path) as writer:
        for name, statement in LOCK_STATEMENTS.items():
            with run_python_process(workspace.backing_path) as holder:
                assert writer.run_statement(f"{format_open(name)}; {statement}; os.write(fd, b'1')") == ""
                workspace.send_request("status")  # outlasts the interval in which writes share a check
                assert holder.run_statement(f"{format_open(name)}; {statement}") == ""
                assert writer.run_statement("os.write(fd, b'2')") == "EBUSY"
                assert writer.run_statement(f"open({name!r}, 'w')") == "EBUSY"
                assert f"{name}, which process {holder.pid} (" in workspace.run_cli("status").stdout
            assert writer.run_statement("os.write(fd, b'3')") == ""
    assert set(workspace.read_text_files().values()) == {"13"}


@pytest.mark.fuse_only
def test_run_reports_write_refused_with_ebusy(workspace):
    workspace.populate_and_mount("echo 0 >f")
    with run_python_process(workspace.backing_path, format_open("f"), LOCK_STATEMENTS["flock"]) as holder:
        process = workspace.run_cli("run", "--", "sh", "-c", "echo 1 >f || true")
    assert f"f, which process {holder.pid} (" in process.stderr
    assert "EBUSY" not in workspace.run_cli("run", "--", "sh", "-c", "echo 1 >f").stderr
