"""Find the process that a thread belongs to, with its ancestors and their session markers."""

import os
from collections.abc import Iterator, Set
from typing import NamedTuple

from turnback.processes import procfs

_MAX_ANCESTOR_DEPTH = 200
_MAX_COMMAND_LINE_BYTES = 4096
_MAX_PROGRAM_CHARACTERS = 32
_SHELLS = frozenset({"sh", "bash", "dash", "zsh", "fish", "ksh", "ash", "mksh", "csh", "tcsh"})


class ProcessKey(NamedTuple):
    """Identifies a process even if its pid is reused."""

    pid: int
    start_time: int

    @property
    def start_order(self) -> procfs.StartOrder:
        return procfs.StartOrder(self.start_time, self.pid)


class ProcessInfo(NamedTuple):
    key: ProcessKey
    markers: frozenset[bytes]  # the NAME=value entries of its environment that can identify a session
    parent: ProcessInfo | None
    group_id: int
    environment_range: bytes = b""
    arguments: tuple[bytes, ...] = ()  # the start of its command line
    program: str = ""

    @property
    def is_shell(self) -> bool:
        return self.program in _SHELLS

    @property
    def has_environment(self) -> bool:
        """False if its markers are unknown, because it is exiting or belongs to another user."""
        return self.environment_range != b"0-0"

    def iter_ancestors(self) -> Iterator[ProcessInfo]:
        """Yield this process, its parent, and so on."""
        process: ProcessInfo | None = self
        while process is not None:
            yield process
            process = process.parent


class ProcessCache:
    """Never invalidated: its owner replaces it, long before a pid can be reused, and when `marker_names` changes."""

    def __init__(self, marker_names: Set[bytes]) -> None:
        self.marker_names = frozenset(marker_names)
        self.processes_by_thread: dict[int, ProcessInfo | None] = {}

    def load_process(self, thread_id: int, depth: int = 0) -> ProcessInfo | None:
        """Return the process of `thread_id`, or None if it has exited.

        Must run on a worker thread: reading a process's environment takes its mmap lock, which that process may hold
        while it waits for the daemon.
        """
        if thread_id not in self.processes_by_thread:
            self.processes_by_thread[thread_id] = self._read_process(thread_id, depth)
        return self.processes_by_thread[thread_id]

    def discard_if_replaced(self, thread_id: int) -> bool:
        """Discard the cached process of `thread_id` and return True if it has executed a program since it was read."""
        process = self.processes_by_thread.get(thread_id)
        if process is None or process.key.pid != thread_id:  # an exec leaves only the thread whose id is the pid
            return False
        process_stat = procfs.read_process_stat(thread_id)
        if process_stat is None or process_stat.environment_range == process.environment_range:
            return False
        del self.processes_by_thread[thread_id]
        return True

    def _read_process(self, thread_id: int, depth: int) -> ProcessInfo | None:
        thread_ids = procfs.get_thread_ids(thread_id)
        if thread_ids is None or depth >= _MAX_ANCESTOR_DEPTH:
            return None
        pid = thread_ids.pid
        if pid != thread_id:
            return self.load_process(pid, depth + 1)
        process_stat = procfs.read_process_stat(pid)
        if process_stat is None:
            return None
        prefixes = tuple(name + b"=" for name in self.marker_names)
        markers = frozenset(entry for entry in procfs.read_environment(pid) if entry.startswith(prefixes))
        parent = self.load_process(thread_ids.parent_pid, depth + 1)
        key = ProcessKey(pid, process_stat.start_time)
        command_line = procfs.read_proc_file(pid, "cmdline")[:_MAX_COMMAND_LINE_BYTES]
        arguments = tuple(command_line.rstrip(b"\0").split(b"\0"))
        # A login shell's name starts with a dash, and a program that sets its title puts it all in one argument.
        program = (
            os.path.basename(arguments[0].partition(b" -")[0])
            .lstrip(b"-")
            .decode(errors="replace")[:_MAX_PROGRAM_CHARACTERS]
        )
        return ProcessInfo(
            key, markers, parent, process_stat.group_id, process_stat.environment_range, arguments, program
        )
