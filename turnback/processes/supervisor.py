"""Run a command with its caller's terminal, signals and exit status, as the subreaper of all its descendants."""

import contextlib
import errno
import os
import signal
from collections.abc import Callable, Iterator

from turnback.store.errors import TurnbackError
from turnback.store.linux import syscalls
from turnback.store.linux.files import suppress_errnos
lazy from turnback.processes import procfs

_SI_KERNEL = 0x80
_FORWARDED_SIGNALS = frozenset(
    {signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2}
)
_BLOCKED_SIGNALS = _FORWARDED_SIGNALS | {signal.SIGCHLD}
_SIGNALS_IGNORED_BY_PYTHON = (signal.SIGPIPE, signal.SIGXFSZ)
_NOT_FOUND_EXIT_STATUS = 127
_NOT_EXECUTABLE_EXIT_STATUS = 126


class SpawnError(TurnbackError):
    """The command was not executed. `exit_status` is the one that a shell would report."""

    code = "spawn_failed"

    def __init__(self, message: str, exit_status: int = _NOT_EXECUTABLE_EXIT_STATUS) -> None:
        super().__init__(message)
        self.exit_status = exit_status


class Child:
    """A forked process that calls `prepare` and then executes `command` in `directory`, if that is not None."""

    def __init__(
        self, command: list[str], directory: str | None, environment: dict[str, str], prepare: Callable[[], object]
    ) -> None:
        self._error_fd, write_fd = os.pipe()
        self.pid = os.fork()
        if self.pid:
            os.close(write_fd)
            return
        try:
            prepare()
            _execute_command(command, directory, environment)
        except OSError as error:
            is_missing = isinstance(error, FileNotFoundError)
            reason = "command not found; check its name and PATH" if is_missing else f"cannot be run: {error.strerror}"
            name = directory if error.filename == directory is not None else command[0]
            os.write(write_fd, os.fsencode(f"{name}: {reason}"))
            os._exit(_NOT_FOUND_EXIT_STATUS if is_missing else _NOT_EXECUTABLE_EXIT_STATUS)
        except TurnbackError as error:
            os.write(write_fd, os.fsencode(str(error)))
        finally:
            os._exit(_NOT_EXECUTABLE_EXIT_STATUS)

    def wait_for_exec(self) -> None:
        """Return once the command is running. Otherwise reap the process, and raise SpawnError."""
        with open(self._error_fd, "rb") as error_pipe:
            if message := error_pipe.read():
                raise SpawnError(os.fsdecode(message), os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1]))


def _execute_command(command: list[str], directory: str | None, environment: dict[str, str]) -> None:
    if directory is not None:
        os.chdir(directory)
    with suppress_errnos(errno.ENOEXEC):
        os.execvpe(command[0], command, environment)
    # Like execvp, let the shell interpret a file that has no `#!` line.
    os.execve("/bin/sh", ["/bin/sh", "-c", 'exec "$@"', "sh", *command], environment)


class Supervisor:
    """Blocks signals from construction on, and forwards them only in `run`, so that none interrupts later cleanup.

    `begin_turn` is called before the command starts, in the command's parent process. `turns` has its results.
    """

    def __init__(self, begin_turn: Callable[[], int] | None = None) -> None:
        self._begin_turn = begin_turn
        self.turns: list[int] = []
        self.is_recording_lost = False  # known to be; a mount's supervisor cannot tell
        # Orphans are reparented to this process, so a detached grandchild is still attributed to the session.
        syscalls.set_child_subreaper()
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        self._original_signal_mask = signal.pthread_sigmask(signal.SIG_BLOCK, _BLOCKED_SIGNALS)

    def run(self, command: list[str], directory: str | None, variables: dict[str, str]) -> int:
        """Run `command` in `directory` with `variables` added. Return its exit status, or minus its fatal signal."""
        command_pid = self._spawn_command(command, directory, _get_caller_environment() | variables)
        while True:
            signal_info = signal.sigwaitinfo(_BLOCKED_SIGNALS)
            if signal_info.si_signo != signal.SIGCHLD:
                if not _was_sent_to_process_group(signal_info):
                    _send_signal(command_pid, signal_info.si_signo)
                continue
            for wait_status in self._iter_wait_statuses(command_pid):
                if not os.WIFSTOPPED(wait_status):
                    return os.waitstatus_to_exitcode(wait_status)
                if os.isatty(0):
                    # A full-screen program stops only itself, but the shell waits for this process.
                    signal.raise_signal(signal.SIGTSTP)
                    _send_signal(command_pid, signal.SIGCONT)

    def _spawn_command(self, command: list[str], directory: str | None, environment: dict[str, str]) -> int:
        """Return the pid of the running command, or raise SpawnError."""
        if self._begin_turn is not None:
            self.turns.append(self._begin_turn())
        child = Child(command, directory, environment, self._restore_signals)
        child.wait_for_exec()
        return child.pid

    def _restore_signals(self) -> None:
        for signal_number in _SIGNALS_IGNORED_BY_PYTHON:
            signal.signal(signal_number, signal.SIG_DFL)
        if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
            signal.signal(signal.SIGINT, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_SETMASK, self._original_signal_mask)

    def _iter_wait_statuses(self, command_pid: int) -> Iterator[int]:
        """Reap every child that has exited, and yield each new state of `command_pid`."""
        while (result := os.waitpid(-1, os.WNOHANG | os.WUNTRACED))[0]:
            if result[0] == command_pid:
                yield result[1]


def propagate_exit_status(status: int) -> int:
    """Convert a result of `Supervisor.run` to this process's exit status. For SIGINT, die of that signal instead."""
    if status == -signal.SIGINT:
        # A shell breaks out of a loop on Ctrl-C only if the command was killed by SIGINT.
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGINT})
        signal.raise_signal(signal.SIGINT)
    return status if status >= 0 else 128 - status


def _send_signal(pid: int, signal_number: int) -> None:
    with contextlib.suppress(ProcessLookupError):  # a shim has just reaped it
        os.kill(pid, signal_number)


def _get_caller_environment() -> dict[str, str]:
    """Omit the LC_CTYPE that Python sets in the C locale, which would change how the command decodes text."""
    environment = dict(os.environ)
    if "LC_CTYPE" in environment and not any(
        entry.startswith(b"LC_CTYPE=") for entry in procfs.read_environment(os.getpid())
    ):
        del environment["LC_CTYPE"]
    return environment


def _was_sent_to_process_group(signal_info: signal.struct_siginfo) -> bool:
    """A terminal signals its whole foreground process group, except that a hangup goes only to the session leader."""
    is_hangup_for_leader = signal_info.si_signo == signal.SIGHUP and os.getsid(0) == os.getpid()
    return signal_info.si_code == _SI_KERNEL and not is_hangup_for_leader
