"""Large trees that a turn created or deleted as a whole, which a restore moves with one rename."""

import contextlib
import errno
import os
import subprocess

import pytest
from support.assertions import assert_restore_succeeds, restore_and_get_conflict_codes
from support.disks import MIB
from support.patched_daemon import run_patched_daemon
from support.polling import wait_until
from support.processes import has_exited

from turnback.store.errors import TurnbackError

pytestmark = pytest.mark.any_capture

ENTRY_COUNT = 250
CREATE_TREE = """
mkdir -p tree/{a,b,c}; for path in tree/{a,b,c}/{1..80}; do echo "text of $path" > $path; done
ln -s a/1 tree/link; mkfifo tree/a/fifo; head -c 1200000 /dev/urandom > tree/b/large; chmod 750 tree/c tree/c/1
echo '*.o' > tree/.gitignore; touch -d 2001-01-01 tree/a/built.o; mkdir tree/empty
"""
# Defines a function that makes the daemon kill itself before or after the first call of `owner.name`.
CRASH_PATCH = """
import os
from turnback.store.capture import subtrees
from turnback.store.storage.detached_trees import DetachedTrees

def crash_at(owner, name, is_before):
    original = getattr(owner, name)
    def run_and_crash(*arguments, **options):
        if not is_before:
            original(*arguments, **options)
        os.kill(os.getpid(), 9)
    setattr(owner, name, run_and_crash)
"""


def list_stored_files(workspace):
    return [path for path in (workspace.store_path / "trees").rglob("*") if path.is_file()]


@pytest.fixture
def manifest(workspace):
    """The manifest after turn 1, which has created `tree` on the mounted `workspace`."""
    workspace.mount().run_turn(CREATE_TREE)
    return workspace.read_manifest()


@pytest.mark.unprivileged
@pytest.mark.parametrize("is_mounted", [True, False])
def test_undo_and_redo_of_new_tree_move_it_and_restore_it_exactly(workspace, manifest, is_mounted):
    if not is_mounted:
        workspace.unmount()
    old_stat, old_ignored_stat = (workspace.path / "tree/a/1").stat(), (workspace.path / "tree/a/built.o").stat()
    for _ in range(2):
        assert assert_restore_succeeds(workspace, "undo")["deleted"] == sorted(manifest)
        assert workspace.read_manifest() == {}
        workspace.send_request("status")  # waits for the packing, which renames the tree
        assert len(list_stored_files(workspace)) > 240
        result = assert_restore_succeeds(workspace, "redo")
        assert (result["written"], result["ignored"]) == (sorted(manifest), ["tree/a/built.o"])
        assert workspace.read_manifest() == manifest
    assert (workspace.path / "tree/a/1").stat().st_mtime_ns > old_stat.st_mtime_ns
    assert (workspace.path / "tree/a/built.o").stat().st_mtime_ns == old_ignored_stat.st_mtime_ns
    assert len(manifest) == ENTRY_COUNT
    assert workspace.send_request("check")["problems"] == []


def test_history_of_moved_tree_is_complete_and_independent_of_workspace(workspace, manifest):
    assert_restore_succeeds(workspace, "undo")
    assert_restore_succeeds(workspace, "redo")
    (workspace.backing_path / "tree/b/2").write_text("out-of-band")
    assert workspace.run_cli("show", 1, "tree/b/2").stdout == "text of tree/b/2\n"
    assert "+text of tree/b/2" in workspace.run_cli("diff", 1).stdout
    changes = workspace.run_cli_json("log", "tree/c/3")["changes"]
    assert [change["kind"] for change in changes] == ["added", "deleted", "added"]
    assert len(assert_restore_succeeds(workspace, "revert", turn=1, paths=["tree/c"])["deleted"]) == 81
    assert assert_restore_succeeds(workspace, "revert", turn=1, paths=["tree/a/7"])["deleted"] == ["tree/a/7"]
    assert_restore_succeeds(workspace, turn=1)
    assert workspace.read_manifest() | {"tree/b/2": manifest["tree/b/2"]} == manifest


@pytest.mark.usefixtures("manifest")
def test_undo_with_foreign_changes_in_tree_keeps_only_those(workspace):
    workspace.run_shell("echo user > tree/a/1; ln tree/a/2 link")
    (workspace.backing_path / "tree/b/1").write_text("out-of-band")
    (workspace.backing_path / "tree/b/new").write_text("out-of-band")
    assert restore_and_get_conflict_codes(workspace, "undo") == {
        "tree/a/1": "changed_afterwards",
        "tree/b": "directory_not_empty",
        "tree/b/1": "changed_afterwards",
    }
    assert workspace.read_text_files() == {
        "link": "text of tree/a/2",
        "tree/a/1": "user",
        "tree/b/1": "out-of-band",
        "tree/b/new": "out-of-band",
    }
    workspace.send_request("status")
    assert len(list_stored_files(workspace)) == 80  # of tree/c


@pytest.mark.unprivileged
def test_undo_of_deleted_tree_restores_it_exactly(workspace):
    script = "ln tree/a/1 tree/b/hard; mkdir tree/ro; touch tree/ro/f; chmod 500 tree/ro; cp -r tree/c tree/d"
    expected_manifest = workspace.populate_and_mount(CREATE_TREE + script)
    workspace.run_turn("chmod -R u+w tree/ro; rm -rf tree")
    for _ in range(2):
        assert assert_restore_succeeds(workspace, "undo")["written"] == sorted(expected_manifest)
        assert workspace.read_manifest() == expected_manifest
        assert_restore_succeeds(workspace, "redo")
        assert workspace.read_manifest() == {}


def test_undo_of_clone_with_keep_git_leaves_repository(workspace):
    workspace.populate_and_mount(CREATE_TREE + "cd tree; rm a/fifo; git init -q; git add .; git commit -qm tree")
    workspace.run_turn("git clone -q --no-local tree clone; git clone -q --bare --no-local tree bare")
    expected_manifest = workspace.read_manifest()
    assert_restore_succeeds(workspace, "undo", keep_git=True)
    assert os.listdir(workspace.path / "clone") == [".git"]
    workspace.run_shell("git -C clone fsck; git -C bare fsck")
    assert_restore_succeeds(workspace, "redo")
    assert workspace.read_manifest() == expected_manifest


@pytest.mark.parametrize("is_mounted", [True, False])
def test_process_in_tree_cannot_reach_store_after_undo(workspace, manifest, is_mounted):
    if not is_mounted:
        workspace.unmount()
    script = "exec 3< ../b/1; echo; read; cat <&3; echo late > 1; echo late > ../c/1"
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL, "text": True}
    with subprocess.Popen(["bash", "-c", script], cwd=workspace.path / "tree/a", **options) as shell:
        shell.stdout.readline()
        assert_restore_succeeds(workspace, "undo")
        assert shell.communicate("\n", timeout=30)[0] == "text of tree/b/1\n"
        assert shell.returncode == 1
    assert_restore_succeeds(workspace, "redo")
    assert workspace.read_manifest() == manifest


@pytest.mark.fuse_only
def test_undetected_descriptors_on_mount_are_stale_after_undo(workspace, tmp_path):
    patch_code = """
from turnback.processes.file_uses import FileUseScanner
FileUseScanner.find_open_paths = FileUseScanner.find_locks_and_descriptors = lambda self: []
"""
    with run_patched_daemon(workspace, patch_code, tmp_path):
        workspace.run_turn(CREATE_TREE)
        expected_manifest = workspace.read_manifest()
        directory_fds = [os.open(workspace.path / path, os.O_RDONLY) for path in ("tree", "tree/a")]
        with open(workspace.path / "tree/a/1", "r+b", buffering=0) as file:
            assert_restore_succeeds(workspace, "undo")
            with pytest.raises(OSError, match=os.strerror(errno.ESTALE)):
                file.write(b"late")
        for fd, name in zip(directory_fds, ["a/2", "2"], strict=True):
            with pytest.raises(OSError, check=lambda error: error.errno in (errno.ESTALE, errno.ENOENT)):
                os.write(os.open(name, os.O_WRONLY, dir_fd=fd), b"late")
            os.close(fd)
        assert os.listdir(workspace.store_path / "trees")
        assert_restore_succeeds(workspace, "redo")
        assert workspace.read_manifest() == expected_manifest


@pytest.mark.parametrize("command", [["purge", "tree/a/1"], ["purge", "--all"], ["gc"]], ids=" ".join)
@pytest.mark.usefixtures("manifest")
def test_purge_and_gc_delete_moved_tree(workspace, command):
    workspace.unmount()
    assert_restore_succeeds(workspace, "undo")
    assert list_stored_files(workspace)
    workspace.run_cli(*command)
    assert os.listdir(workspace.store_path / "trees") == []


def test_moved_tree_is_deleted_after_next_change_and_stays_restorable(workspace, manifest):
    assert_restore_succeeds(workspace, "undo")
    workspace.run_turn("touch other")
    wait_until(lambda: os.listdir(workspace.store_path / "trees") == [])
    assert_restore_succeeds(workspace, turn=1)
    assert workspace.read_manifest() == manifest


def test_undo_and_redo_with_store_on_other_file_system_are_exact(disks):
    workspace = disks.create_workspace(disks.create_file_system("tmpfs", 32), disks.create_file_system("tmpfs", 32))
    workspace.mount().run_turn(CREATE_TREE)
    expected_manifest = workspace.read_manifest()
    assert (workspace.path / "tree/b/large").stat().st_size > MIB
    assert assert_restore_succeeds(workspace, "undo")["deleted"] == sorted(expected_manifest)
    assert (workspace.read_manifest(), list_stored_files(workspace)) == ({}, [])
    assert_restore_succeeds(workspace, "redo")
    assert workspace.read_manifest() == expected_manifest


@pytest.mark.parametrize(
    ("operations", "crash_point"),
    [
        (["undo"], "os, 'rename', is_before=True"),
        (["undo"], "os, 'rename', is_before=False"),
        (["undo", "status"], "DetachedTrees, 'pack_batch', is_before=False"),
        (["undo", "status"], "DetachedTrees, 'mark_packed', is_before=True"),
        (["undo", "redo"], "subtrees.TemporaryTree, 'install_tree', is_before=True"),
        (["undo", "redo"], "subtrees.TemporaryTree, 'install_tree', is_before=False"),
    ],
)
def test_crash_while_tree_is_moved_loses_nothing(workspace, tmp_path, operations, crash_point):
    with run_patched_daemon(workspace, f"{CRASH_PATCH}\ncrash_at({crash_point})", tmp_path):
        workspace.run_turn(CREATE_TREE)
        expected_manifest = workspace.read_manifest()
        daemon_pid = workspace.get_daemon_pid()
        with contextlib.suppress(TurnbackError):  # background packing may crash before or between the requests
            for operation in operations:
                workspace.send_request(operation)
        wait_until(lambda: has_exited(daemon_pid))
    workspace.send_request("status")
    assert not [name for name in os.listdir(workspace.path) if name.startswith(".turnback")]
    assert_restore_succeeds(workspace, turn=1)
    assert workspace.read_manifest() == expected_manifest
    assert_restore_succeeds(workspace, turn=0)
    assert workspace.read_manifest() == {}
    assert workspace.send_request("check")["problems"] == []
