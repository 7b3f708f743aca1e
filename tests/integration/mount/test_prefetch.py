"""Prefetching and attribute refresh during a directory scan, measured by the daemon's I/O counters."""

import contextlib
import os
import random
import signal
import subprocess
import threading
import time

import psutil
import pytest
from support.assertions import assert_restore_succeeds
from support.disks import MIB, is_mounted
from support.polling import wait_until
from support.processes import read_proc_counter, wait_for_only_child, watch_process
from support.workspace import TIMEOUT_SECONDS

pytestmark = pytest.mark.unprivileged

DIRECTORY_COUNT = 20
FILES_PER_DIRECTORY = 40
FILE_COUNT = DIRECTORY_COUNT * FILES_PER_DIRECTORY
FILE_BYTES = 4096


@pytest.fixture
def tree(workspace):
    """Populates the unmounted workspace. The value has one list of file paths per directory."""
    paths_by_directory = []
    for directory_index in range(DIRECTORY_COUNT):
        directory = workspace.path / f"d{directory_index}"
        directory.mkdir()
        paths = [directory / f"f{file_index}" for file_index in range(FILES_PER_DIRECTORY)]
        for path in paths:
            path.write_bytes(os.urandom(FILE_BYTES))
        paths_by_directory.append(paths)
    return paths_by_directory


def scan_files(*path_lists):
    """For each list of sibling paths, list their directory and then read them, as a search tool does."""
    for paths in path_lists:
        os.listdir(paths[0].parent)
        for path in paths:
            with open(path, "rb", buffering=0) as file:  # a buffered file calls isatty, which is a FUSE request
                file.read()


def trigger_prefetch_of_last_directory(tree):
    scan_files(*tree[:3], tree[-1][:1])


def read_stable_counter(workspace, field_name):
    """Return a field of the daemon's /proc/PID/io once it stops changing, which means that prefetching is done."""
    daemon_pid = workspace.get_daemon_pid()
    previous_value = None
    while (value := read_proc_counter(daemon_pid, "io", field_name)) != previous_value:
        previous_value = value
        time.sleep(0.1)
    return value


def get_prefetch_pid(workspace):
    helper_pid = wait_for_only_child(workspace.get_daemon_pid())
    return wait_for_only_child(helper_pid)


def mount_and_wait_for_worker(workspace):
    worker = psutil.Process(get_prefetch_pid(workspace.mount()))
    wait_until(lambda: worker.status() == psutil.STATUS_SLEEPING)
    return worker


def count_fuse_replies(workspace, function):
    initial_count = read_stable_counter(workspace, "syscw")
    function()
    return read_stable_counter(workspace, "syscw") - initial_count


def test_stat_after_scan_is_mostly_served_from_cache(workspace, tree):
    mount_and_wait_for_worker(workspace)
    workspace.run_shell("rg -ac . > /dev/null < /dev/null")
    assert count_fuse_replies(workspace, lambda: workspace.run_shell("stat */*")) < FILE_COUNT / 3


def test_scan_prefetches_rest_of_current_directory_only(workspace, tree):
    mount_and_wait_for_worker(workspace)
    trigger_prefetch_of_last_directory(tree)
    assert count_fuse_replies(workspace, lambda: scan_files(tree[-1])) < FILES_PER_DIRECTORY / 4
    assert count_fuse_replies(workspace, lambda: scan_files(tree[-2])) >= FILES_PER_DIRECTORY


def test_prefetch_of_unread_files_leaves_atime_and_no_descriptor(workspace, tree):
    unread_paths = tree[-1][1:]
    for path in unread_paths:
        os.utime(path, (7, time.time()))
    mount_and_wait_for_worker(workspace)
    initial_read_bytes = read_stable_counter(workspace, "rchar")
    trigger_prefetch_of_last_directory(tree)
    assert read_stable_counter(workspace, "rchar") - initial_read_bytes > 3.5 * FILES_PER_DIRECTORY * FILE_BYTES
    open_paths = {file.path for file in psutil.Process(workspace.get_daemon_pid()).open_files()}
    assert open_paths.isdisjoint(map(str, unread_paths))
    workspace.unmount()
    assert {path.stat().st_atime for path in unread_paths} == {7}


@pytest.mark.parametrize("access_pattern", ["partial_scan", "no_readdir"])
def test_other_access_patterns_trigger_no_prefetch(workspace, tree, access_pattern):
    mount_and_wait_for_worker(workspace)
    initial_read_bytes = read_stable_counter(workspace, "rchar")
    if access_pattern == "partial_scan":  # like `rg --type`
        scan_files(*(paths[::2] for paths in tree))
    else:  # like a compiler
        for index, paths in enumerate(tree):
            for path in paths if index < DIRECTORY_COUNT / 2 else paths[:1]:
                path.read_bytes()
    assert read_stable_counter(workspace, "rchar") - initial_read_bytes < 0.6 * FILE_COUNT * FILE_BYTES


def test_prefetch_reads_only_start_of_regular_files(workspace, tree, tmp_path):
    directory = tree[-1][0].parent
    os.mkfifo(tmp_path / "fifo")
    workspace.run_shell(
        f"cd {directory}; truncate -s 1G huge; mkfifo fifo; ln -s {tmp_path}/fifo link\n"
        "touch unreadable; chmod 0 unreadable"
    )
    mount_and_wait_for_worker(workspace)
    # Each exits as soon as anything opens its FIFO for reading.
    writers = [subprocess.Popen(["sh", "-c", ': > "$0"', fifo]) for fifo in (directory / "fifo", tmp_path / "fifo")]
    try:
        initial_read_bytes = read_stable_counter(workspace, "rchar")
        trigger_prefetch_of_last_directory(tree)
        read_bytes_after_scan = read_stable_counter(workspace, "rchar")
        assert read_bytes_after_scan - initial_read_bytes > 4 * FILES_PER_DIRECTORY * FILE_BYTES
        with open(directory / "huge", "rb", buffering=0) as file:
            os.pread(file.fileno(), FILE_BYTES, MIB // 2)
        assert read_stable_counter(workspace, "rchar") - read_bytes_after_scan >= FILE_BYTES
        assert [writer.poll() for writer in writers] == [None, None]
    finally:
        for writer in writers:
            writer.kill()
            writer.wait(TIMEOUT_SECONDS)


def test_file_replaced_by_fifo_is_not_left_open(workspace, tree):
    worker = mount_and_wait_for_worker(workspace)
    os.mkfifo(workspace.path / "fifo")
    scan_files(*tree[:3])
    worker.suspend()
    try:
        scan_files(tree[-1][:1])
        os.rename(workspace.path / "fifo", tree[-1][-1])
    finally:
        worker.resume()
    assert count_fuse_replies(workspace, lambda: scan_files(tree[-1][:-1])) < FILES_PER_DIRECTORY / 2
    workspace.unmount()


def mutate_and_verify(path, rng):
    match rng.randrange(4):
        case 0:
            content = rng.randbytes(rng.randrange(2 * FILE_BYTES))
            path.write_bytes(content)
            assert path.read_bytes() == content
        case 1:
            path.rename(path.with_suffix(".moved"))
            assert not path.exists()
        case 2:
            path.unlink()
            assert not path.exists()
        case 3:
            path.chmod(0o600)
            assert path.stat().st_mode & 0o777 == 0o600


def test_mutations_during_scans_are_visible_and_restorable(workspace, tree):
    initial_manifest = workspace.read_manifest()
    mount_and_wait_for_worker(workspace)
    stop_requested = threading.Event()
    rng = random.Random(4)

    def scan_repeatedly():
        while not stop_requested.is_set():
            workspace.run_shell("rg -ac . < /dev/null", check=False)

    with workspace.turn():
        scan_thread = threading.Thread(target=scan_repeatedly)
        scan_thread.start()
        try:
            for path in rng.sample([path for paths in tree for path in paths], 400):
                mutate_and_verify(path, rng)
        finally:
            stop_requested.set()
            scan_thread.join(TIMEOUT_SECONDS)
    mounted_manifest = workspace.read_manifest()
    workspace.unmount()
    assert workspace.read_manifest() == mounted_manifest
    assert_restore_succeeds(workspace, turn=0, session="default")
    assert workspace.read_manifest() == initial_manifest


def test_out_of_band_change_invalidates_prefetched_pages(workspace, tree):
    mount_and_wait_for_worker(workspace)
    trigger_prefetch_of_last_directory(tree)
    for path in tree[-1]:
        (workspace.backing_path / path.relative_to(workspace.path)).write_bytes(b"u" * FILE_BYTES)
    workspace.synchronize_mount()
    assert {path.read_bytes() for path in tree[-1]} == {b"u" * FILE_BYTES}


@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGSTOP], ids=["SIGKILL", "SIGSTOP"])
def test_killed_or_stopped_prefetch_worker_blocks_nothing(workspace, tree, signal_number):
    initial_manifest = workspace.read_manifest()
    worker = mount_and_wait_for_worker(workspace)
    worker.send_signal(signal_number)
    try:
        scan_files(*tree)
        with workspace.turn():
            workspace.run_shell("rm -r d1")
        assert_restore_succeeds(workspace, turn=0, session="default")
        assert workspace.read_manifest() == initial_manifest
        workspace.unmount()
    finally:
        with contextlib.suppress(psutil.NoSuchProcess):
            worker.kill()


@pytest.mark.parametrize("cause", ["unmount", "crash"])
def test_busy_prefetch_worker_exits_with_the_mount(workspace, tree, cause):
    workspace.run_shell("mkdir many; cd many; seq 4000 | xargs truncate -s 100K")
    worker = mount_and_wait_for_worker(workspace)
    daemon_pid = workspace.get_daemon_pid()
    with watch_process(worker.pid) as wait_for_exit:
        scan_files(*tree[:3], [workspace.path / "many/1"])
        if cause == "unmount":
            workspace.unmount()
        else:
            os.kill(daemon_pid, signal.SIGKILL)
        assert wait_for_exit(TIMEOUT_SECONDS)
    wait_until(lambda: not is_mounted(workspace.path))
    assert len(os.listdir(workspace.path / "many")) == 4000
