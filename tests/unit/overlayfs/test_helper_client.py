"""Restarting the mount helper. It runs on a plain directory, where FLUSH and BARRIER need no mount."""

import contextlib
import os
import signal
import sys

import trio

from turnback.overlayfs.helper.client import HelperClient
from turnback.overlayfs.helper.commands import Command, encode_command
from turnback.overlayfs.mount_table import MountPoint

BARRIER = [encode_command(Command.BARRIER)]


def start_helper(directory, python_command=(sys.executable, "-P")):
    return contextlib.closing(
        HelperClient(
            MountPoint(str(directory)),
            python_command=python_command,
            lock_path=directory / "lock",
            crash_marker_path=directory / "crashed",
            log_path=directory / "log",
        )
    )


async def test_commands_pending_when_helper_is_killed_are_resent(tmp_path):
    results = []

    async def send_barrier():
        results.append(await helper.send_commands(BARRIER))

    with start_helper(tmp_path) as helper:
        first_pid = helper.pid
        os.kill(first_pid, signal.SIGSTOP)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(send_barrier)
            await trio.sleep(0.01)
            os.kill(first_pid, signal.SIGKILL)
        assert results == [True]
        assert helper.pid != first_pid
    assert not (tmp_path / "crashed").exists()


async def test_idle_helper_is_restarted_by_supervisor(tmp_path, caplog):
    with start_helper(tmp_path) as helper, trio.fail_after(30):
        async with trio.open_nursery() as nursery:
            nursery.start_soon(helper.supervise_helper)
            first_pid = helper.pid
            os.kill(first_pid, signal.SIGKILL)
            while helper.pid in (first_pid, None):
                await trio.sleep(0.01)
            assert await helper.send_commands(BARRIER)
            nursery.cancel_scope.cancel()
    assert caplog.messages == [f"mount helper (pid {first_pid}) exited with status -9; restarting"]


async def test_helper_that_cannot_start_makes_send_fail_and_log(tmp_path, caplog):
    with start_helper(tmp_path, python_command=[str(tmp_path / "missing")]) as helper:
        assert not await helper.send_commands(BARRIER)
    assert caplog.records[-1].levelname == "ERROR"
    assert "missing" in (tmp_path / "log").read_text()
