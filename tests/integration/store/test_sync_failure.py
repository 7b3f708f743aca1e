"""A failed fsync of the store is reported to the caller and in `status`, and is retried."""

import errno
import os

import pytest
from support.assertions import assert_one_line_error, assert_restore_succeeds
from support.patched_daemon import run_patched_daemon
from support.polling import wait_until

from turnback.protocol.errors import SyncFailedError
from turnback.store.errors import TurnbackError

# While the file `errno` exists, fsync fails with its content. Each call appends its path to `failed` or `synced`.
FAILING_FSYNC_PATCH = """
import os

real_fsync = os.fsync

def fsync_or_fail(fd):
    try:
        error_number = int((control_directory / "errno").read_text())
    except FileNotFoundError:
        error_number = 0
        real_fsync(fd)
    with open(control_directory / ("failed" if error_number else "synced"), "a") as call_log:
        print(os.readlink(f"/proc/self/fd/{fd}"), file=call_log)
    if error_number:
        raise OSError(error_number, os.strerror(error_number))

os.fsync = fsync_or_fail
"""


class FsyncFault:
    """The test's side of FAILING_FSYNC_PATCH."""

    def __init__(self, control_directory):
        self._directory = control_directory

    def start_failing(self, error_number):
        temporary_path = self._directory / "errno.new"
        temporary_path.write_text(str(error_number))
        temporary_path.rename(self._directory / "errno")
        (self._directory / "synced").write_text("")

    def stop_failing(self):
        (self._directory / "errno").unlink(missing_ok=True)

    def read_failed_paths(self):
        return set((self._directory / "failed").read_text().splitlines())

    def read_synced_paths(self):
        return set((self._directory / "synced").read_text().splitlines())


@pytest.fixture
def fsync_fault(workspace, tmp_path):
    """Mounts the workspace, which contains the small file `small` and the large file `large`."""
    workspace.run_shell("echo old > small; head -c 3M /dev/urandom > large")
    fault = FsyncFault(tmp_path)
    with run_patched_daemon(workspace, FAILING_FSYNC_PATCH, tmp_path):
        yield fault
        fault.stop_failing()


def get_sync_error(workspace):
    return workspace.send_request("status")["sync_error"]


def assert_turn_end_fails(workspace):
    """Assert that `turn_end` fails with the code sync_failed. Return the error."""
    with pytest.raises(TurnbackError, check=lambda error: error.code == SyncFailedError.code) as exception_info:
        workspace.send_request("turn_end")
    return exception_info.value


def run_turn_with_failing_fsync(workspace, fsync_fault, script):
    workspace.send_request("turn_begin")
    fsync_fault.start_failing(errno.EIO)
    workspace.run_shell(script)
    return assert_turn_end_fails(workspace)


@pytest.mark.parametrize("name", ["small", "large"])
def test_failed_fsync_fails_turn_end_and_appears_in_status_and_log(workspace, fsync_fault, name):
    assert get_sync_error(workspace) is None
    error = run_turn_with_failing_fsync(workspace, fsync_fault, f"echo new > {name}")
    assert os.strerror(errno.EIO) in str(error)
    status = workspace.send_request("status")
    assert os.strerror(errno.EIO) in status["sync_error"]
    assert status["open_turns"] == []
    assert os.strerror(errno.EIO) in workspace.run_cli("status", expected_status=None).stdout
    assert os.strerror(errno.EIO) in workspace.read_daemon_log()


def test_failed_fsync_fails_turn_end_command(workspace, fsync_fault):
    workspace.run_cli("turn", "begin")
    fsync_fault.start_failing(errno.EIO)
    workspace.run_shell("echo new > small")
    assert os.strerror(errno.EIO) in assert_one_line_error(workspace.run_cli("turn", "end", expected_status=1))


def test_failed_log_fsync_is_retried_by_next_turn_end(workspace, fsync_fault):
    before = workspace.read_manifest()
    run_turn_with_failing_fsync(workspace, fsync_fault, "echo new > small")
    assert_turn_end_fails(workspace)
    fsync_fault.stop_failing()
    assert "sync_error" not in workspace.send_request("turn_end")
    # A file that no longer exists was a log segment that a checkpoint has made redundant.
    assert set(filter(os.path.exists, fsync_fault.read_failed_paths())) <= fsync_fault.read_synced_paths()
    assert fsync_fault.read_synced_paths()
    assert get_sync_error(workspace) is None
    assert_restore_succeeds(workspace, turn=0)
    assert workspace.read_manifest() == before


def test_failed_log_fsync_is_retried_in_background(workspace, fsync_fault):
    run_turn_with_failing_fsync(workspace, fsync_fault, "echo new > small")
    fsync_fault.stop_failing()
    wait_until(fsync_fault.read_synced_paths)
    wait_until(lambda: get_sync_error(workspace) is None)


def test_failed_blob_fsync_is_retried_and_stays_reported(workspace, fsync_fault):
    """Linux marks the pages clean after a failed write-back, so a later fsync does not prove that the blob is saved."""
    run_turn_with_failing_fsync(workspace, fsync_fault, "echo new > large")
    (blob_path,) = workspace.blob_directory.iterdir()
    fsync_fault.stop_failing()
    assert "turnback check" in str(assert_turn_end_fails(workspace))
    assert str(blob_path) in fsync_fault.read_synced_paths()
    assert str(blob_path) in get_sync_error(workspace)
    workspace.unmount()
    assert workspace.send_request("check")["problems"] == []
    assert get_sync_error(workspace) is None


def test_application_fsync_syncs_log_first_after_each_new_pre_image(workspace, fsync_fault, tmp_path):
    for name in "small", "new":
        (tmp_path / "synced").write_text("")
        workspace.run_shell(f"echo changed > {name}; sync {name}")
        parents = [os.path.dirname(path) for path in (tmp_path / "synced").read_text().splitlines()]
        assert parents.index(str(workspace.store_path / "log")) < parents.index(str(workspace.path))


def test_application_fsync_reports_failure_of_backing_file(workspace, fsync_fault):
    fsync_fault.start_failing(errno.EIO)
    with open(workspace.path / "small") as file, pytest.raises(OSError, check=lambda error: error.errno == errno.EIO):
        os.fsync(file.fileno())


def test_fsync_failing_with_enospc_is_a_warning_in_turn_end(workspace, fsync_fault):
    """A full disk must not stop the harness."""
    workspace.send_request("turn_begin")
    fsync_fault.start_failing(errno.ENOSPC)
    workspace.run_shell("echo new > small")
    result = workspace.send_request("turn_end")
    assert result["turn"] == 1
    assert os.strerror(errno.ENOSPC) in result["sync_error"]


def test_failed_fsync_after_restore_is_reported_as_failure(workspace, fsync_fault):
    workspace.run_turn("echo new > small")
    workspace.send_request("status")  # causes the checkpoint that the restore would otherwise begin with
    fsync_fault.start_failing(errno.EIO)
    result = workspace.send_request("undo")
    assert result["written"] == ["small"]
    assert [(failure["path"], failure["code"]) for failure in result["failed"]] == [(".", SyncFailedError.code)]
    assert (workspace.path / "small").read_text() == "old\n"
