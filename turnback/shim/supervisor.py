"""The parent of a shim, which forwards signals to the command and exits with it."""

import json
import os
import signal
import socket
from collections.abc import Callable, Iterator

from turnback.processes.supervisor import SpawnError, Supervisor
from turnback.shim.process import MAX_EVENT_BYTES, Shim
from turnback.workspaces.shims import is_filtered
lazy from turnback.processes import procfs


def create_supervisor(
    store: str, begin_turn: Callable[[], int] | None = None, lease_name: str | None = None
) -> Supervisor:
    """Return a supervisor whose command is recorded in `store` by seccomp. Inside such a run it inherits the filter.

    `lease_name` is that of this process's lease, which a restarted daemon is given too.
    """
    return Supervisor(begin_turn) if is_filtered(os.getpid(), store) else ShimSupervisor(store, begin_turn, lease_name)


class ShimSupervisor(Supervisor):
    """Runs the command below a shim. `turns` gains an entry whenever the shim has restarted the daemon."""

    def __init__(self, store: str, begin_turn: Callable[[], int] | None, lease_name: str | None) -> None:
        super().__init__(begin_turn)
        self._store = store
        self._lease_name = lease_name
        self._events, self._shim_events = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._shim_pid = 0

    def _spawn_command(self, command: list[str], directory: str | None, environment: dict[str, str]) -> int:
        self._shim_pid = os.fork()
        if not self._shim_pid:
            self._events.close()
            Shim(self._store, self._shim_events, self._begin_turn, self._lease_name).run(
                command, directory, environment, self._restore_signals
            )
        self._shim_events.close()
        for event in self._iter_events():
            match event:
                case ["started", int(command_pid)]:
                    self._events.settimeout(0)
                    return command_pid
                case ["failed", str(message), int(exit_status)]:
                    os.waitpid(self._shim_pid, 0)
                    raise SpawnError(message, exit_status)
        raise SpawnError("the process that holds the seccomp listener exited at start-up; run `turnback doctor`")

    def _iter_wait_statuses(self, command_pid: int) -> Iterator[int]:
        """The shim sends SIGCHLD after each event. If it is killed, the command becomes a child of this process."""
        for event in self._iter_events():
            match event:
                case ["status", int(wait_status), bool(is_last_process)]:
                    if is_last_process:  # an init that reaps nothing would otherwise collect a zombie per run
                        os.waitpid(self._shim_pid, 0)
                    # After Ctrl-Z this process was stopped too, and reads the event only once both have resumed.
                    if not os.WIFSTOPPED(wait_status) or procfs.is_process_stopped(command_pid):
                        yield wait_status
        try:
            yield from super()._iter_wait_statuses(command_pid)
        except ChildProcessError:  # the shim has exited since the events were read
            statuses = [event[1] for event in self._iter_events() if event[0] == "status"]
            yield from (status for status in statuses if isinstance(status, int))
            yield signal.SIGKILL

    def _iter_events(self) -> Iterator[list[object]]:
        """Yield the events that this method does not handle itself, until there is none to read."""
        while True:
            try:
                packet = self._events.recv(MAX_EVENT_BYTES)
            except BlockingIOError:
                return
            if not packet:
                return
            match event := json.loads(packet):
                case ["turn", int(turn)]:
                    self.turns.append(turn)
                case ["unrecorded"]:
                    self.is_recording_lost = True
                case _:
                    yield event
