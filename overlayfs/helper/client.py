"""The daemon's side of the mount helper: start it, send it commands, and restart it if it exits."""

import contextlib
import fcntl
import logging
import os
import select
import socket
import subprocess
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import trio

from turnback.overlayfs.helper.commands import Command, encode_command
from turnback.overlayfs.mount_table import MountPoint
from turnback.overlayfs.prefetch.messages import WorkerConnection
from turnback.store.linux.files import closing_fd, suppress_os_errors
from turnback.store.linux.syscalls import pidfd_open

logger = logging.getLogger(__name__)

_HELPER_MODULE = "turnback.overlayfs.helper.process"
# Popen blocks until the child has called exec. The interpreter may be on the mount, which this thread serves, so a
# shell execs it. Another thread cannot start the helper: its exit would trigger the helper's parent-death signal.
_EXEC_WRAPPER = ("/bin/sh", "-c", 'exec "$@"', "sh")
_ACK = encode_command(Command.ACK)
_FLUSH_AND_ACK = encode_command(Command.FLUSH) + _ACK
_MAX_SEND_ATTEMPTS = 3
_MIN_RESTART_INTERVAL_SECONDS = 0.1
_MAX_RESTART_INTERVAL_SECONDS = 60.0
_QUIT_TIMEOUT_MS = 10_000


class _HelperProcess:
    """One instance of the helper, with its command socket."""

    def __init__(
        self, command: Sequence[str], inherited_fds: Sequence[int], log_fd: int, worker_connection: WorkerConnection
    ) -> None:
        self.start_time = time.monotonic()
        parent_socket, child_socket = socket.socketpair()
        with parent_socket, child_socket, worker_connection.replace_socket() as worker_socket:
            self.process = subprocess.Popen(
                [*_EXEC_WRAPPER, *command],
                stdin=child_socket.fileno(),
                stdout=worker_socket.fileno(),
                stderr=log_fd,
                pass_fds=inherited_fds,
                cwd="/",
                start_new_session=True,
            )
            self.socket = parent_socket.dup()
        self.stream = trio.SocketStream(trio.socket.from_stdlib_socket(self.socket.dup()))

    async def send_and_wait(self, data: bytes) -> bool:
        """Send `data`, which ends with ACK. Return False if the helper exits before it acknowledges."""
        try:
            await self.stream.send_all(data)
            return bool(await self.stream.receive_some())
        except trio.BrokenResourceError:
            return False

    async def wait_for_exit(self) -> None:
        if self.process.returncode is None:  # not reaped, so the pid cannot have been reused
            with closing_fd(pidfd_open(self.process.pid)) as pidfd:
                await trio.lowlevel.wait_readable(pidfd)
            self.process.wait()

    def close(self) -> None:
        self.socket.close()
        os.close(self.stream.socket.detach())  # its own close() works only inside trio.run


class HelperClient:
    """Starts the helper. Use it on the main thread only, whose exit the helper treats as a crash of the daemon."""

    def __init__(
        self,
        mountpoint: MountPoint,
        *,
        python_command: Sequence[str],
        lock_path: Path,
        crash_marker_path: Path,
        log_path: Path,
    ) -> None:
        # -B: the package may be on the mount, where the helper's requests create only synthetic entries.
        self._command = [*python_command, "-B", "-m", _HELPER_MODULE, mountpoint.proc_path, str(crash_marker_path)]
        # Each helper inherits this lock and holds it until it exits, so it can never remove a later daemon's mount.
        self._lock_fd = os.open(lock_path, os.O_RDONLY | os.O_CREAT, 0o600)
        fcntl.flock(self._lock_fd, fcntl.LOCK_EX)
        self._inherited_fds = (self._lock_fd, mountpoint.parent_fd)
        crash_marker_path.unlink(missing_ok=True)
        self._log_fd = os.open(log_path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        self._command_lock = trio.Lock()  # protects the command socket, and the replacement of `_helper`
        self.worker_connection = WorkerConnection()
        self._helper = _HelperProcess(self._command, self._inherited_fds, self._log_fd, self.worker_connection)
        self.pid: int | None = self._helper.process.pid

    async def supervise_helper(self) -> None:
        """Restart the helper whenever it exits, with exponential backoff. Runs until cancelled."""
        interval_seconds = _MIN_RESTART_INTERVAL_SECONDS
        while True:
            helper = self._helper
            await helper.wait_for_exit()
            if time.monotonic() - helper.start_time > _MAX_RESTART_INTERVAL_SECONDS:
                interval_seconds = _MIN_RESTART_INTERVAL_SECONDS
            async with self._command_lock:
                if self._helper is helper:  # else `send_commands` has restarted it
                    await self._restart_helper()
            await trio.sleep(interval_seconds)
            interval_seconds = min(2 * interval_seconds, _MAX_RESTART_INTERVAL_SECONDS)

    async def send_commands(self, encoded_commands: Sequence[bytes]) -> bool:
        """Wait until the helper has executed `encoded_commands`. If it exits first, restart it and resend them all.

        Return False, after logging an error, if no helper executes them.
        """
        if not encoded_commands:
            return True
        data = b"".join([*encoded_commands, _ACK])
        async with self._command_lock:
            for _ in range(_MAX_SEND_ATTEMPTS):
                if await self._helper.send_and_wait(data):
                    return True
                await self._restart_helper()
        logger.error("the mount helper exited on %d attempts; its commands were not executed", _MAX_SEND_ATTEMPTS)
        return False

    async def try_idle_flush(self, poll_without_requests: Callable[[int], bool]) -> bool:
        """Send FLUSH. Return True only if it completed without causing a FUSE request, so no page was dirty.

        In that usual case this does not yield to trio. `poll_without_requests` is the method of FuseDevice.
        """
        if self._command_lock.locked():
            return False
        self._command_lock.acquire_nowait()
        helper = self._helper
        try:
            helper.socket.send(_FLUSH_AND_ACK)
            if poll_without_requests(helper.socket.fileno()):
                return bool(helper.socket.recv(1))
            await helper.stream.receive_some()
        except (ConnectionError, trio.BrokenResourceError) as error:
            logger.debug("the mount helper exited during FLUSH: %s", error)
        finally:
            self._command_lock.release()
        return False

    def close(self) -> None:
        """Make the helper exit without removing the mount, and wait for it."""
        process = self._helper.process
        if process.poll() is None:
            with closing_fd(pidfd_open(process.pid)) as pidfd:
                with contextlib.suppress(ConnectionError):
                    self._helper.socket.send(encode_command(Command.QUIT))
                poller = select.poll()
                poller.register(pidfd, select.POLLIN)
                if not poller.poll(_QUIT_TIMEOUT_MS):  # it may be blocked on the mount, which is no longer served
                    logger.warning("the mount helper (pid %d) did not exit on QUIT; killing it", process.pid)
                    process.kill()
            process.wait()
        self._helper.close()
        self.worker_connection.close()
        os.close(self._log_fd)
        os.close(self._lock_fd)

    async def _restart_helper(self) -> None:
        """Replace the helper, which is exiting. If no process can be started, leave that to the next call."""
        # Until it has exited, a request of the old helper may be in flight, and `pid` must identify it as a replay.
        previous = self._helper
        await previous.wait_for_exit()
        self.pid = None
        process = previous.process
        logger.warning("mount helper (pid %d) exited with status %d; restarting", process.pid, process.returncode)
        with suppress_os_errors("restarting the mount helper"):
            self._helper = _HelperProcess(self._command, self._inherited_fds, self._log_fd, self.worker_connection)
            self.pid = self._helper.process.pid
            previous.close()
