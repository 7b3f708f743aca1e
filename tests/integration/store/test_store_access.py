"""The store stays usable with an unusual home, a corrupt `workspace` file, root as the caller, and a full disk."""

import contextlib
import os
import signal

import pytest
from support.assertions import assert_restore_succeeds
from support.disks import fill_disk
from support.patched_daemon import run_patched_daemon
from support.polling import wait_until
from support.unprivileged import NOBODY_ID
from support.workspace import Workspace

from turnback.client.client import Client

pytestmark = pytest.mark.any_capture


def test_home_that_is_not_utf8_holds_history(tmp_path, monkeypatch):
    home = tmp_path / os.fsdecode(b"home\xe9")
    monkeypatch.setenv("TURNBACK_HOME", str(home))
    with contextlib.closing(Workspace(tmp_path / "work", home)) as workspace:
        workspace.run_cli("run", "--", "touch", "a", "b")
        for arguments in (["status"], ["status", "--json"], ["check"], ["purge", "b"], ["gc"], ["undo"]):
            workspace.run_cli(*arguments)
        assert "a" not in workspace.read_text_files()


@pytest.mark.parametrize(("content", "has_identity"), [(b"\0" * 20, False), (b"/a\0b", True)])
def test_corrupt_workspace_file_is_repaired(workspace, content, has_identity):
    workspace.run_cli("run", "--", "touch", "file")
    (workspace.store_path / "workspace").write_bytes(content)
    if not has_identity:
        (workspace.store_path / "identity").unlink()
    assert workspace.run_cli_json("gc", "--delete-orphans")["orphans"] == []
    assert assert_restore_succeeds(workspace, "undo")["deleted"] == ["file"]
    assert (workspace.store_path / "workspace").read_bytes() == bytes(workspace.path)


@pytest.mark.root
@pytest.mark.parametrize("has_store", [True, False])
@pytest.mark.fuse_only
def test_root_in_home_of_other_user_is_refused_and_creates_nothing(workspace, tmp_path, has_store):
    workspace.home = tmp_path / "user/state"
    workspace.home.parent.mkdir()
    if has_store:
        workspace.run_cli("run", "--", "touch", "file")
    paths = {workspace.home.parent, *workspace.home.parent.rglob("*")}
    for path in paths:
        os.chown(path, NOBODY_ID, NOBODY_ID)
    env = workspace.env | {"HOME": str(workspace.home.parent)}
    for arguments in (["mount"], ["undo"] if has_store else ["run", "true"]):
        assert "run turnback as that user" in workspace.run_cli(*arguments, env=env, expected_status=1).stderr
    assert {workspace.home.parent, *workspace.home.parent.rglob("*")} == paths
    assert {path.stat().st_uid for path in paths} == {NOBODY_ID}


@pytest.mark.parametrize("has_crashed", [False, True])
def test_status_succeeds_when_checkpoint_has_no_space(disks, tmp_path, has_crashed):
    store_disk = disks.create_file_system("tmpfs", 16)
    workspace = disks.create_workspace(tmp_path, store_disk)
    workspace.run_shell("for name in 1 2 3 4 5 6; do head -c 900000 /dev/urandom >$name; done")
    patch_code = "from turnback.daemon import background; background._SYNC_INTERVAL_SECONDS = 1000"
    with run_patched_daemon(workspace, patch_code, tmp_path):
        workspace.send_request("turn_begin")
        workspace.run_shell("rm ?")
        if has_crashed:
            client = Client.find(str(workspace.path))
            os.kill(workspace.get_daemon_pid(), signal.SIGKILL)
            wait_until(lambda: not client.is_mounted())
        (workspace.store_path / "reserve").unlink()
        fill_disk(store_disk / "filler")
        assert "full" in workspace.run_cli_json("status")["sync_error"]
        (store_disk / "filler").unlink()
    assert len(assert_restore_succeeds(workspace, "undo")["written"]) == 6
