"""The daemon restarts a killed mount helper, and the new helper takes over all its tasks."""

import mmap

import pytest
from support.assertions import assert_restore_succeeds
from support.disks import is_mounted
from support.polling import wait_until
from support.processes import kill_process, wait_for_only_child

pytestmark = pytest.mark.unprivileged


def kill_helper(daemon_pid):
    helper_pid = wait_for_only_child(daemon_pid)
    kill_process(helper_pid)
    return helper_pid


def test_killed_helper_is_restarted_and_logged(workspace):
    daemon_pid = workspace.mount().get_daemon_pid()
    old_helper_pid = kill_helper(daemon_pid)
    new_helper_pid = wait_for_only_child(daemon_pid)
    assert new_helper_pid != old_helper_pid
    wait_for_only_child(new_helper_pid)  # the prefetch worker
    assert f"mount helper (pid {old_helper_pid})" in workspace.read_daemon_log()
    workspace.unmount()
    assert not is_mounted(workspace.path)


def test_boundary_after_helper_is_killed_flushes_mmap_pages(workspace):
    path = workspace.path / "f"
    contents = [bytes([byte]) * mmap.PAGESIZE for byte in range(4)]
    path.write_bytes(contents[0])
    daemon_pid = workspace.mount().get_daemon_pid()
    with open(path, "r+b") as file, mmap.mmap(file.fileno(), 0) as mapping:
        for content in contents[1:]:
            with workspace.turn():
                mapping[:] = content
                kill_helper(daemon_pid)
            assert (workspace.backing_path / "f").read_bytes() == content
    for turn_number in (2, 1, 0, 3):
        assert_restore_succeeds(workspace, turn=turn_number)
        assert path.read_bytes() == contents[turn_number]


def test_event_replay_by_restarted_helper_changes_and_records_nothing(workspace):
    before = workspace.populate_and_mount("echo old > edited; echo old > deleted")
    workspace.run_turn("echo new > edited; rm deleted; touch added")
    kill_helper(workspace.get_daemon_pid())
    assert_restore_succeeds(workspace, turn=0)
    assert workspace.read_manifest() == before
    plan = workspace.send_request("restore", turn=0, all=True, dry_run=True)
    assert plan["written"] == plan["deleted"] == []


def test_restarted_helper_removes_mount_of_killed_daemon(workspace):
    daemon_pid = workspace.mount().get_daemon_pid()
    kill_helper(daemon_pid)
    workspace.run_turn("echo a > a")
    kill_process(daemon_pid)
    wait_until(lambda: not is_mounted(workspace.path))
    assert workspace.send_request("status")["stopped"]
