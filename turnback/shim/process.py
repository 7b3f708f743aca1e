"""The shim: starts the filtered command, reaps its descendants, and keeps a daemon attached to their listener."""

import contextlib
import json
import os
import signal
import socket
import threading
import time
from collections.abc import Callable
lazy import traceback
lazy from pathlib import Path
lazy from typing import NoReturn

from turnback import locations
from turnback.client.connection import attach_listener
from turnback.processes.supervisor import Child, SpawnError
from turnback.seccomp.filter import install_filter
from turnback.seccomp.holder import ListenerHolder
from turnback.store.errors import TurnbackError
from turnback.store.linux import syscalls
from turnback.store.linux.files import NO_SPACE_ERRNOS, NOT_FOUND_ERRNOS, suppress_os_errors
from turnback.workspaces.shims import SHIM_NAME
lazy from turnback.client.lifecycle import Lease, mount_workspace

MAX_EVENT_BYTES = 1 << 16

# A daemon that keeps dying must not stall the filtered processes indefinitely.
_MAX_RESTART_COUNT = 10
_RESTART_WINDOW_SECONDS = 10
_UNRECORDED_NAME = b"turnback-off"
# That of `store.maintenance.recovery`, a layer that clients do not import.
_CRASH_MARKER_FILE = "died"
_STDERR_FD = 2


class Shim:
    """Sends its parent a JSON array on `events` for each event. `begin_turn` is called once for each daemon."""

    def __init__(
        self, store: str, events: socket.socket, begin_turn: Callable[[], int] | None, lease_name: str | None
    ) -> None:
        self._store = store
        self._events = events
        self._begin_turn = begin_turn
        self._lease_name = lease_name
        self._parent_pid = os.getppid()
        self._restart_times: list[float] = []
        # Held while there is no daemon, so that the parent does not summarise the run then.
        self._restart_lock = threading.Lock()
        self._has_command_exited = threading.Event()

    def run(
        self,
        command: list[str],
        directory: str | None,
        environment: dict[str, str],
        restore_signals: Callable[[], None],
    ) -> NoReturn:
        """Call this in a forked process. It exits after the last filtered process."""
        try:
            syscalls.set_child_subreaper()
            # The shim must survive whatever ends or stops the command's process group.
            signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
            try:
                self._run_command(command, directory, environment, restore_signals)
            except (TurnbackError, OSError) as error:
                spawn_error = error if isinstance(error, SpawnError) else SpawnError(str(error))
                self._send_event("failed", str(spawn_error), spawn_error.exit_status)
        except Exception:
            self._append_log(traceback.format_exc())
        finally:
            os._exit(0)

    def _run_command(
        self,
        command: list[str],
        directory: str | None,
        environment: dict[str, str],
        restore_signals: Callable[[], None],
    ) -> None:
        self._open_turn()
        shim_socket, child_socket = socket.socketpair()

        def prepare_child() -> None:
            shim_socket.close()
            socket.send_fds(child_socket, [b"\0"], [install_filter()])
            if not child_socket.recv(1):  # no daemon has accepted the listener
                os._exit(1)
            restore_signals()

        inherited_fds = _list_inheritable_fds()
        child = Child(command, directory, environment, prepare_child)
        child_socket.close()
        with shim_socket:
            listener_fds = socket.recv_fds(shim_socket, 1, 1)[1]
            if not listener_fds:
                child.wait_for_exec()  # raises the cause
            os.set_inheritable(listener_fds[0], False)  # noqa: FBT003
            holder = ListenerHolder(listener_fds[0])
            os.chdir(self._store)
            _set_process_name(SHIM_NAME)
            _close_inherited_fds(inherited_fds)
            daemon_thread = self._attach_daemon(holder)
            shim_socket.send(b"\0")
        child.wait_for_exec()
        self._send_event("started", child.pid)
        threading.Thread(target=self._reap_children, args=(child.pid,), daemon=True).start()
        self._keep_daemon_attached(holder, daemon_thread)
        self._has_command_exited.wait()

    def _open_turn(self) -> None:
        if self._begin_turn is not None and not self._has_command_exited.is_set():
            self._send_event("turn", self._begin_turn())

    def _attach_daemon(self, holder: ListenerHolder) -> _DaemonThread:
        """Send the listener to the daemon, which is started if there is none."""
        fds = holder.open_connection()
        try:
            daemon_thread = _DaemonThread(holder)  # the daemon may need it before it replies
            if not attach_listener(self._store, fds):
                self._start_daemon()
                if not attach_listener(self._store, fds):
                    raise TurnbackError(f"the daemon of {self._store} has exited; run `turnback doctor`")
        finally:
            for fd in fds:
                os.close(fd)
        return daemon_thread

    def _start_daemon(self) -> None:
        stores_directory = os.path.dirname(self._store)
        if os.path.realpath(locations.get_stores_directory()) != os.path.realpath(stores_directory):
            os.environ["TURNBACK_HOME"] = os.path.dirname(stores_directory)  # the caller's environment has another
        has_parent = os.getppid() == self._parent_pid
        lease = Lease(self._lease_name, self._parent_pid) if self._lease_name and has_parent else None
        mount_workspace(locations.read_workspace_path(self._store), capture="seccomp", is_leased=True, lease=lease)

    def _keep_daemon_attached(self, holder: ListenerHolder, daemon_thread: _DaemonThread) -> None:
        """Return when no filtered process is left. Their calls wait while there is no daemon."""
        while daemon_thread.wait_for_disconnect():
            with self._restart_lock:
                try:
                    daemon_thread = self._restart_daemon(holder)
                    continue
                except (TurnbackError, OSError) as error:
                    _set_process_name(_UNRECORDED_NAME)
                    self._append_log(f"cannot restart the daemon, so the run continues unrecorded: {error}\n")
                    self._send_event("unrecorded")
            holder.continue_calls()
            return

    def _restart_daemon(self, holder: ListenerHolder) -> _DaemonThread:
        if os.path.exists(locations.SOCKET_FILE):  # a daemon that exits normally removes it
            with suppress_os_errors("creating the crash marker", *NOT_FOUND_ERRNOS, *NO_SPACE_ERRNOS):
                Path(_CRASH_MARKER_FILE).touch(0o600)
        now = time.monotonic()
        self._restart_times = [*(past for past in self._restart_times if now - past < _RESTART_WINDOW_SECONDS), now]
        if len(self._restart_times) > _MAX_RESTART_COUNT:
            raise TurnbackError(f"it has died {_MAX_RESTART_COUNT} times in {_RESTART_WINDOW_SECONDS} seconds")
        self._start_daemon()
        self._open_turn()
        return self._attach_daemon(holder)

    def _reap_children(self, command_pid: int) -> None:
        with contextlib.suppress(ChildProcessError):
            while True:
                pid, wait_status = os.waitpid(-1, os.WUNTRACED)
                if pid != command_pid:
                    continue
                if os.WIFSTOPPED(wait_status):
                    self._send_event("status", wait_status, False)  # noqa: FBT003
                    continue
                with self._restart_lock:
                    os.setsid()  # background jobs may outlive the process group and the terminal
                    self._send_event("status", wait_status, not _has_children())
                    self._has_command_exited.set()

    def _send_event(self, *event: object) -> None:
        with contextlib.suppress(ConnectionError, ProcessLookupError):  # the parent has exited
            self._events.send(json.dumps(event).encode())
            os.kill(self._parent_pid, signal.SIGCHLD)

    def _append_log(self, text: str) -> None:
        log_path = os.path.join(self._store, locations.DAEMON_LOG_FILE)
        with suppress_os_errors("writing the log"), open(log_path, "a", errors="backslashreplace") as log_file:
            log_file.write(f"{time.strftime('%Y-%m-%d %H:%M:%S')} WARNING shim: {text}")


class _DaemonThread(threading.Thread):
    """Serves one daemon's requests to `holder`."""

    def __init__(self, holder: ListenerHolder) -> None:
        super().__init__(daemon=True)
        self._holder = holder
        self._has_processes = True
        self.start()

    def run(self) -> None:
        self._has_processes = self._holder.serve_daemon()

    def wait_for_disconnect(self) -> bool:
        """Return True if the daemon has disconnected, or False if no filtered process is left."""
        self.join()
        return self._has_processes


def _has_children() -> bool:
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return False
    return True


def _set_process_name(name: bytes) -> None:
    with open("/proc/self/comm", "wb", buffering=0) as file:
        file.write(name)


def _list_inheritable_fds() -> list[int]:
    """Return the descriptors that this process has from its caller."""
    fds = map(int, os.listdir("/proc/self/fd"))
    return [fd for fd in fds if os.path.lexists(f"/proc/self/fd/{fd}") and os.get_inheritable(fd)]


def _close_inherited_fds(fds: list[int]) -> None:
    """The reader of a pipe must get its end of file when the command closes it."""
    null_fd = os.open(os.devnull, os.O_RDWR)
    for fd in fds:
        if fd > _STDERR_FD:
            os.close(fd)
        else:
            os.dup2(null_fd, fd)
    os.close(null_fd)
