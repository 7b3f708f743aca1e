"""Calls that race each other, a signal or a restore."""

import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from support.assertions import assert_restore_succeeds
from support.interpreter import begin_turn, start_interpreter
from support.patched_daemon import run_patched_daemon
from support.polling import wait_until

pytestmark = [pytest.mark.seccomp_only, pytest.mark.unprivileged]

RANDOM_CALLS = """
import random, signal

def run_random_calls(seed):
    generator = random.Random(seed)
    choose_path = lambda: '/'.join(generator.choices('abc', k=generator.randint(1, 3)))
    def append(path):
        with open(path, 'ab') as file:
            file.write(generator.randbytes(3))
    calls = [os.mkdir, os.mkdir, os.rmdir, os.unlink, append, append, os.utime, lambda path: os.chmod(path, 0o700)]
    calls += [lambda path: os.rename(path, choose_path()), lambda path: os.link(path, choose_path())]
    signal.signal(signal.SIGALRM, lambda *_: None)
    signal.setitimer(signal.ITIMER_REAL, 0.002, 0.002)
    for _ in range(200):
        try:
            generator.choice(calls)(choose_path())
        except OSError:
            pass

for seed in range({0}, {0} + 4):
    if not os.fork():
        run_random_calls(seed)
        os._exit(0)
result = [os.wait()[1] for _ in range(4)]
"""


def test_racing_and_interrupted_calls_are_undone_exactly(workspace):
    manifests = [workspace.populate_and_mount("mkdir -p a/a b/c; echo 1 > a/b; echo 2 > b/c/a; echo 3 > c")]
    with start_interpreter(workspace) as run_code:
        for seed in (0, 4):
            with begin_turn(workspace):
                assert run_code(RANDOM_CALLS.format(seed)) == [0] * 4
            manifests.append(workspace.read_manifest())
    for turn in (1, 0):
        assert_restore_succeeds(workspace, turn=turn, session="agent")
        assert workspace.read_manifest() == manifests[turn]


def test_open_file_checked_during_a_call_of_another_step_is_undone(workspace):
    manifest = workspace.populate_and_mount("echo f > f")
    # The call stays pending for as long as its thread spins.
    source = "import os; os.rename('f', 'g'); sum(range(10**7))"
    script = 'exec 3>>f; ln f link; echo 1 >>link; "$0" -Ic "$1" 3>&-; :'
    workspace.run_cli("run", "--", "bash", "-c", script, sys.executable, source)
    assert_restore_succeeds(workspace, "undo")
    assert workspace.read_manifest() == manifest


def test_call_of_a_thread_that_never_sleeps_is_finished_by_the_boundary(workspace):
    manifest = workspace.populate_and_mount("echo f > f")
    with start_interpreter(workspace) as run_code:
        with begin_turn(workspace) as turn:
            run_code("""
if not (pid := os.fork()):
    os.unlink('f')
    while True: pass
while os.path.exists('f'): pass""")
        assert workspace.get_change_kinds(turn) == {"f": "deleted"}
        run_code("os.kill(pid, 9); os.wait()")
    assert_restore_succeeds(workspace, "undo", session="agent")
    assert workspace.read_manifest() == manifest


def test_call_waits_for_a_restore_of_its_path_and_other_calls_continue(workspace, tmp_path):
    patch_code = """
import time
from turnback.store.capture.recorder import Recorder
remove_entry = Recorder.remove_entry
def remove_entry_later(*arguments, **options):
    (control_directory / "paused").touch()
    while (control_directory / "paused").exists():
        time.sleep(0.005)
    remove_entry(*arguments, **options)
Recorder.remove_entry = remove_entry_later
"""
    with run_patched_daemon(workspace, patch_code, tmp_path), ThreadPoolExecutor(1) as executor:
        workspace.run_turn("echo agent > f")
        with begin_turn(workspace, "other") as turn, start_interpreter(workspace, "other") as run_code:
            undo = executor.submit(workspace.send_request, "undo", session="agent")
            wait_until((tmp_path / "paused").exists)
            thread_id = run_code("""
import threading
(thread := threading.Thread(target=lambda: open('f', 'a').write('other'))).start()
result = thread.native_id""")
            wait_until(lambda: "seccomp" in Path(f"/proc/{thread_id}/wchan").read_text())
            run_code("os.mkdir('d'); os.unlink('../paused'); thread.join()")
            assert undo.result()["deleted"] == ["f"]
        assert (workspace.path / "f").read_text() == "other"
        assert workspace.get_change_kinds(turn) == {"f": "added", "d": "added"}


def test_fsync_in_the_workspace_waits_for_the_store(workspace, tmp_path):
    patch_code = """
from turnback.store.store import Store
sync_store = Store.sync
def sync_unless_failing(store):
    if (control_directory / "failing").exists():
        raise OSError(122, "quota")
    sync_store(store)
Store.sync = sync_unless_failing
"""
    with run_patched_daemon(workspace, patch_code, tmp_path), start_interpreter(workspace) as run_code:
        (tmp_path / "failing").touch()
        sync_file = "result = libc.fsync(os.open('{}', os.O_WRONLY | os.O_CREAT))"
        assert (run_code(sync_file.format("f")), run_code(sync_file.format("../f"))) == (-1, 0)
        (tmp_path / "failing").unlink()
        assert run_code(sync_file.format("f")) == 0
