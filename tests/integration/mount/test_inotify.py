"""inotify watchers on the mount receive events for changes and for restores."""

import contextlib
import os
import subprocess
import sys

import pytest
from support.assertions import assert_restore_succeeds
from support.manifest import read_manifest
from support.stores import write_config
from support.workspace import TIMEOUT_SECONDS

from turnback.overlayfs.helper.commands import Command, encode_command

pytestmark = pytest.mark.unprivileged


@contextlib.contextmanager
def collect_events(workspace, *arguments):
    """Run inotifywait with `arguments`. Yields a set that is filled with (event, path) when the block ends."""
    events = set()
    end_marker = workspace.path.parent / "end_marker"
    end_marker.mkdir(exist_ok=True)
    event_names = "create,delete,modify,attrib,delete_self,move"
    command = ["inotifywait", "-m", "-e", event_names, "--format", "%e %w%f", *arguments, end_marker]
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=workspace.path, **options) as watcher:
        try:
            assert any("established" in line for line in watcher.stderr)
            yield events
            os.utime(end_marker)
            while str(end_marker) not in (line := watcher.stdout.readline()):
                event_flags, path = line.split()
                events.add((event_flags.split(",")[0], os.path.normpath(path)))
        finally:
            watcher.kill()


def test_changes_through_mount_generate_events(workspace):
    with collect_events(workspace.mount(), ".") as events:
        workspace.run_shell("echo a > a; mv a b; rm b")
    assert events >= {("CREATE", "a"), ("MODIFY", "a"), ("MOVED_TO", "b"), ("DELETE", "b")}


def test_watch_added_before_mounting_receives_events(workspace):
    with collect_events(workspace, ".") as events, workspace.mount().turn():
        workspace.run_shell("echo a > a")
    assert ("MODIFY", "a") in events


@pytest.mark.parametrize("settings", [{}, {"max_watches": 0}], ids=["default", "no watches"])
def test_restore_generates_events(workspace, settings):
    write_config(workspace, **settings)
    before = workspace.populate_and_mount(
        "mkdir -p src/tree old; touch src/{edited,removed,mode,same,tree/f} old/f; truncate -s 3M src/large"
    )
    with workspace.turn():
        workspace.run_shell("""
            echo 1 > src/edited; echo 1 >> src/large; chmod +x src/mode; rm -r src/removed src/tree
            touch src/added; mkdir -p created/deep; touch created/deep/f; mv old new""")
    with collect_events(workspace, "-r", ".") as events:
        assert_restore_succeeds(workspace, turn=0, session="default")
    assert events >= {("DELETE", path) for path in ("src/added", "created", "new")}
    assert events >= {("CREATE", path) for path in ("src/removed", "src/tree", "old")}
    assert events >= {("MODIFY", f"src/{name}") for name in ("edited", "large", "mode")}
    assert not [path for _, path in events if "same" in path or "turnback" in path]
    # The event replay has neither changed nor recorded anything.
    assert workspace.read_manifest() == read_manifest(workspace.backing_path) == before
    assert workspace.send_request("restore", turn=0, all=True, dry_run=True)["written"] == []


def test_restore_generates_events_for_watches_on_single_files(workspace):
    workspace.run_shell("mkdir d; touch edited; truncate -s 3M large")
    with workspace.mount().turn():
        workspace.run_shell("echo 1 > edited; echo 1 >> large; touch added; mkdir created")
    with collect_events(workspace, "edited", "large", "added", "created") as events:
        assert_restore_succeeds(workspace, turn=0, session="default")
    assert {path for _, path in events} == {"edited", "large", "added", "created"}


def test_event_replay_does_not_modify_files_outside_mount(workspace, tmp_path):
    """This can be attempted if a symlink replaces a directory, or the mount is removed, just after a restore."""
    outside_directory = tmp_path / "outside"
    outside_directory.mkdir()
    outside_file = outside_directory / "file"
    outside_file.touch()
    workspace.mount().run_shell("ln -s ../outside link")
    for mountpoint, path in ((workspace.path, b"link/file"), (outside_directory, b"file")):
        helper_input = (
            encode_command(Command.DELETE_FILE, path)
            + encode_command(Command.CREATE_FILE, path + b"2")
            + encode_command(Command.QUIT)
        )
        command = [sys.executable, "-I", "-m", "turnback.overlayfs.helper.process", mountpoint, tmp_path / "crashed"]
        subprocess.run(command, input=helper_input, capture_output=True, check=True, timeout=TIMEOUT_SECONDS)
        assert list(outside_directory.iterdir()) == [outside_file]
