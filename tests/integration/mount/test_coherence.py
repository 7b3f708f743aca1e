"""Out-of-band changes to the backing directory become visible on the mount, although the kernel caches everything."""

import errno
import os
import signal
from pathlib import Path

import psutil
import pytest
from support.assertions import assert_restore_succeeds
from support.manifest import read_manifest
from support.polling import wait_until
from support.stores import write_config
from support.workspace import run_bash

from turnback.store.linux.files import suppress_errnos

pytestmark = pytest.mark.unprivileged

SETUP_SCRIPT = "mkdir -p d/e; echo one > d/e/f; echo two > d/g; echo top > h; ln -s h link; ln h ../outside"
# Prints all attributes and content, and so loads them into the kernel's caches, negative entries included.
LIST_SCRIPT = "find . -printf '%p %y %m %n %s %T@ %l\n' | sort; grep -r . . | sort; ls d/e/new new 2>&1 || true"
MUTATION_SCRIPTS = [
    "echo longer >> d/e/f",
    "cp -p d/g ../times; echo TWO > d/g; touch -r ../times d/g",
    "echo replaced > d/e/temporary; mv d/e/temporary d/e/f",
    "echo new > d/e/new; mkdir new",
    "chmod 700 d/e d/g .",
    "echo through another name >> ../outside",
    "rm link; ln -s d link; ln d/g d/e/hard",
    "mv d/e new/e; mv d new/e/d; mv new d",
    "rm -r d; mkdir -p d/e; echo again > d/e/f",
    "echo more >> d/e/f",
    "rm -r d; echo file > d",
]


def limit_watches(workspace, max_watches):
    if max_watches is not None:
        write_config(workspace, max_watches=max_watches)


def run_out_of_band(workspace, script):
    """Run `script` in the backing directory, without any request to the daemon."""
    return run_bash(script.replace("../", f"{workspace.path.parent}/"), workspace.backing_path, workspace.env)


@pytest.mark.parametrize("max_watches", [None, 1, 0])
@pytest.mark.parametrize("trigger", ["boundary", pytest.param("none", marks=pytest.mark.slow)])
def test_out_of_band_change_becomes_visible(workspace, max_watches, trigger):
    limit_watches(workspace, max_watches)
    workspace.run_shell(SETUP_SCRIPT)
    workspace.mount().run_shell(LIST_SCRIPT)
    assert workspace.send_request("status")["unwatched"] == (0 if max_watches is None else 3 - max_watches)
    for script in MUTATION_SCRIPTS:
        workspace.run_shell(LIST_SCRIPT)
        run_out_of_band(workspace, script)
        expected = run_out_of_band(workspace, LIST_SCRIPT)
        if trigger == "boundary":
            workspace.synchronize_mount()
            assert workspace.run_shell(LIST_SCRIPT) == expected, script
        else:
            wait_until(lambda expected=expected: workspace.run_shell(LIST_SCRIPT, check=False) == expected)


def test_out_of_band_change_after_inotify_overflow_becomes_visible(workspace):
    workspace.run_shell(f"{SETUP_SCRIPT}; mkdir busy recreated; touch busy/0 busy/1")
    workspace.mount().run_shell(LIST_SCRIPT)
    max_queued_events = int(Path("/proc/sys/fs/inotify/max_queued_events").read_text())
    daemon = psutil.Process(workspace.get_daemon_pid())
    daemon.send_signal(signal.SIGSTOP)
    try:
        wait_until(lambda: daemon.status() == psutil.STATUS_STOPPED)
        for index in range(max_queued_events + 1):
            os.utime(f"{workspace.backing_path}/busy/{index % 2}")  # inotify merges consecutive equal events
        os.rmdir(workspace.backing_path / "recreated")
        os.mkdir(workspace.backing_path / "recreated")
        run_out_of_band(workspace, "; ".join(MUTATION_SCRIPTS[:5]))
    finally:
        daemon.send_signal(signal.SIGCONT)
    for script in ("true", "echo watched again > recreated/f"):
        run_out_of_band(workspace, script)
        workspace.synchronize_mount()
        assert workspace.run_shell(LIST_SCRIPT) == run_out_of_band(workspace, LIST_SCRIPT)


@pytest.mark.parametrize("max_watches", [None, 0])
def test_write_after_out_of_band_rename_is_recorded_under_new_path(workspace, max_watches):
    limit_watches(workspace, max_watches)
    workspace.run_shell("mkdir old; echo before > old/f")
    with open(workspace.mount().path / "old/f", "r+b", buffering=0) as file:
        file.read()
        run_out_of_band(workspace, "mv old new")
        before = read_manifest(workspace.backing_path)
        with workspace.turn():
            file.write(b"after")
    assert assert_restore_succeeds(workspace, turn=0, session="default")["written"] == ["new/f"]
    assert workspace.read_manifest() == before


def test_stale_descriptor_does_not_reach_file_with_reused_inode_number(workspace):
    workspace.run_shell("echo old > f")
    fd = os.open(workspace.mount().path / "f", os.O_RDWR)
    try:
        for script in ("rm f", "for i in {1..20}; do echo unrelated > $i; done"):
            run_out_of_band(workspace, script)
            workspace.synchronize_mount()
        assert workspace.run_shell("cat * | uniq") == "unrelated\n"
        with pytest.raises(OSError, check=lambda error: error.errno in (errno.ESTALE, errno.EIO)):
            os.write(fd, b"stale")
    finally:
        with suppress_errnos(errno.ESTALE, errno.EIO):
            os.close(fd)
    assert run_out_of_band(workspace, "cat * | uniq") == "unrelated\n"


@pytest.mark.parametrize("max_watches", [None, 0])
def test_restore_is_visible_immediately(workspace, max_watches):
    limit_watches(workspace, max_watches)
    workspace.run_shell(SETUP_SCRIPT)
    with workspace.mount().turn():
        workspace.run_shell("echo ONE > d/e/f; rm d/g; ln -sfn d link; mv d/e new; mkdir d/e; echo x > d/e/new")
    for turn_number in (0, 1, 0):
        workspace.run_shell(LIST_SCRIPT)
        assert_restore_succeeds(workspace, turn=turn_number, session="default")
        assert workspace.run_shell(LIST_SCRIPT) == run_out_of_band(workspace, LIST_SCRIPT)
