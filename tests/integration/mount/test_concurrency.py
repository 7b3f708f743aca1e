"""No request blocks another, descriptor use is bounded, and an idle daemon uses no CPU."""

import fcntl
import os
import signal
import subprocess
import sys
import time

import psutil
import pytest
from support.patched_daemon import run_patched_daemon
from support.polling import wait_until
from support.workspace import TIMEOUT_SECONDS, TURNBACK_COMMAND

pytestmark = pytest.mark.unprivileged

# While the file `pause` exists, each blob copy and each fsync creates the file `paused` and waits.
SLOW_DISK_PATCH = """
import os, time
from turnback.store.storage import blobs

def make_pausable(function):
    def call_when_resumed(*arguments):
        if (control_directory / "pause").exists():
            (control_directory / "paused").touch()
        while (control_directory / "pause").exists():
            time.sleep(0.01)
        return function(*arguments)
    return call_when_resumed

blobs.copy_file = make_pausable(blobs.copy_file)
os.fsync = make_pausable(os.fsync)
"""


def test_lock_waiters_block_no_other_request_and_are_interruptible(workspace):
    try_lock = [sys.executable, "-Ic", "import fcntl; fcntl.lockf(open('lock', 'a'), fcntl.LOCK_EX | fcntl.LOCK_NB)"]
    with open(workspace.mount().path / "lock", "w") as lock_file:
        fcntl.flock(lock_file, fcntl.LOCK_EX)
        fcntl.lockf(lock_file, fcntl.LOCK_EX)
        assert b"BlockingIOError" in subprocess.run(try_lock, cwd=workspace.path, capture_output=True).stderr
        command = ["flock", "lock", "-c", "echo >> acquired"]
        interrupted_waiter, *waiters = [subprocess.Popen(command, cwd=workspace.path) for _ in range(33)]
        assert workspace.run_shell("echo text > other; cat other; ls") == "text\nlock\nother\n"
        interrupted_waiter.terminate()
        assert interrupted_waiter.wait(TIMEOUT_SECONDS) == -signal.SIGTERM
    assert [waiter.wait(TIMEOUT_SECONDS) for waiter in waiters] == [0] * 32
    assert (workspace.path / "acquired").read_text() == "\n" * 32


@pytest.mark.parametrize("slow_script", ["echo small > large", "sync large"], ids=["copy", "fsync"])
def test_slow_copy_or_fsync_blocks_no_other_request(workspace, tmp_path, slow_script):
    workspace.run_shell("head -c 4M /dev/urandom > large")
    with run_patched_daemon(workspace, SLOW_DISK_PATCH, tmp_path):
        (tmp_path / "pause").touch()
        with subprocess.Popen(["sh", "-c", slow_script], cwd=workspace.path) as slow_process:
            try:
                wait_until((tmp_path / "paused").exists)
                assert workspace.run_shell("mkdir d; echo text > d/f; cat d/f; rm -r d") == "text\n"
                assert slow_process.poll() is None
            finally:
                (tmp_path / "pause").unlink()
            assert slow_process.wait(TIMEOUT_SECONDS) == 0


@pytest.mark.slow
def test_200000_files_are_served_with_1024_descriptors(workspace):
    for directory_index in range(2000):
        directory = workspace.path / str(directory_index)
        directory.mkdir()
        for file_index in range(100):
            os.mknod(f"{directory}/{file_index}")
    try:
        subprocess.run(["prlimit", "--nofile=1024:1024", *TURNBACK_COMMAND, "-C", workspace.path, "mount"], check=True)
        assert workspace.run_shell("find . -type f -size 0 | wc -l") == "200000\n"
        # A write, an unlink and a failed rmdir must not leak a descriptor.
        workspace.run_shell("rmdir --ignore-fail-on-non-empty *; for d in *; do echo $d > $d/0; done; rm */1")
        assert workspace.run_shell("cat */0 | wc -l") == "2000\n"
        workspace.unmount()
    finally:
        subprocess.run(["find", f"{workspace.backing_path}/", "-mindepth", "1", "-delete"], check=True)


@pytest.mark.slow
def test_idle_daemon_does_not_wake_up(workspace):
    workspace.mount().run_shell("echo a > a; cat a")
    daemon = psutil.Process(workspace.send_request("status")["pid"])

    def is_daemon_idle():
        initial_state = (daemon.status(), daemon.num_ctx_switches())
        time.sleep(1.2)  # longer than the interval of the periodic sync
        return initial_state == (psutil.STATUS_SLEEPING, daemon.num_ctx_switches())

    wait_until(is_daemon_idle)
