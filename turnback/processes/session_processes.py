"""Which processes a session started during its turns, and a log of that which outlives the daemon."""

import bisect
import dataclasses
import functools
import logging
import os
from pathlib import Path

import msgspec

from turnback.processes.process_cache import ProcessInfo, ProcessKey
from turnback.processes.procfs import StartOrder
from turnback.store.linux.files import NO_SPACE_ERRNOS, closing_fd, suppress_os_errors

logger = logging.getLogger(__name__)

SESSION_VARIABLE = b"TURNBACK_SESSION"

_LOG_FILE = "turn-processes"
_MAX_LOG_ENTRIES = 2000


@dataclasses.dataclass(eq=False, kw_only=True)
class SessionProcesses:
    """What identifies the processes of one session."""

    root_process: ProcessKey | None = None  # the harness: this process and its descendants
    marker: bytes | None = None  # the processes that have this NAME=value in their environment
    # Ascending. A turn begins at each even index and ends at the next.
    turn_boundaries: list[StartOrder] = dataclasses.field(default_factory=list)
    logged_boundary_count: int = 0

    @property
    def is_in_turn(self) -> bool:
        return len(self.turn_boundaries) % 2 == 1

    def count_boundaries_before(self, key: ProcessKey) -> int:
        """Return the number of turn boundaries that precede the start of the process `key`."""
        return bisect.bisect_left(self.turn_boundaries, key.start_order)

    def is_job_of_turn(self, process: ProcessInfo) -> bool:
        """Return whether `process` was started during a turn, or by such a process within its own process group.

        The group separates the commands of a background script from the shells of a server such as tmux.
        """
        for ancestor in process.iter_ancestors():
            if ancestor.key == self.root_process or ancestor.group_id != process.group_id:
                break
            if self.count_boundaries_before(ancestor.key) % 2:
                return True
        return False

    def can_own(self, process: ProcessInfo) -> bool:
        """Return whether the session owns `process` now, given that its root process or marker identifies it."""
        return self.is_in_turn or self.is_job_of_turn(process)


class _LogEntry(msgspec.Struct, array_like=True):
    """One line of the log: a turn began or ended."""

    boot_id: str
    session: str
    root_process: ProcessKey | None
    marker: bytes | None
    boundary: StartOrder
    is_in_turn: bool


def append_turn_boundaries(store: Path, name: str, processes: SessionProcesses) -> None:
    """Log the new turn boundaries of the session `name`. The log is not synced, since no process survives a reboot."""
    first_index = processes.logged_boundary_count
    processes.logged_boundary_count = len(processes.turn_boundaries)
    entries = [
        _LogEntry(_read_boot_id(), name, processes.root_process, processes.marker, boundary, index % 2 == 0)
        for index, boundary in enumerate(processes.turn_boundaries[first_index:], first_index)
    ]
    if entries:
        _write_entries(store, entries, os.O_APPEND)


def load_session_processes(store: Path) -> dict[str, SessionProcesses]:
    """Return the sessions that have had a turn since boot, by name. A turn that an unmount ended is still open here."""
    sessions: dict[str, SessionProcesses] = {}
    for entry in _read_entries(store):
        processes = sessions.setdefault(entry.session, SessionProcesses())
        if entry.is_in_turn and processes.is_in_turn:  # the previous turn's end was not logged
            processes.turn_boundaries.append(entry.boundary)
        if entry.is_in_turn != processes.is_in_turn:
            processes.turn_boundaries.append(entry.boundary)
        processes.root_process = entry.root_process or processes.root_process
        processes.marker = entry.marker or processes.marker
    return sessions


def truncate_log(store: Path) -> None:
    """Delete the entries of earlier boots, and all but the newest `_MAX_LOG_ENTRIES`."""
    _write_entries(store, _read_entries(store)[-_MAX_LOG_ENTRIES:], os.O_TRUNC)


def find_owning_session(sessions: dict[str, SessionProcesses], process: ProcessInfo) -> str | None:
    """Return the name of one of `sessions` that owns `process`, without the daemon's rules for nested sessions."""
    ancestors = list(process.iter_ancestors())
    for name, processes in sessions.items():
        markers = {processes.marker, SESSION_VARIABLE + b"=" + os.fsencode(name)}
        is_identified = any(
            ancestor.key == processes.root_process or not markers.isdisjoint(ancestor.markers) for ancestor in ancestors
        )
        if is_identified and processes.can_own(process):
            return name
    return None


def get_marker_names(sessions: dict[str, SessionProcesses]) -> frozenset[bytes]:
    """Return the names of the environment variables that identify `sessions`."""
    markers = (processes.marker for processes in sessions.values() if processes.marker)
    return frozenset({SESSION_VARIABLE, *(marker.partition(b"=")[0] for marker in markers)})


def _read_entries(store: Path) -> list[_LogEntry]:
    try:
        lines = (store / _LOG_FILE).read_bytes().splitlines()
    except FileNotFoundError:
        return []
    decoder = msgspec.json.Decoder(_LogEntry)
    entries = []
    for line in lines:
        try:
            entries.append(decoder.decode(line))
        except (msgspec.DecodeError, UnicodeDecodeError) as error:  # truncated by a full disk or a power failure
            logger.debug("skipped a line of %s: %s", store / _LOG_FILE, error)
    return [entry for entry in entries if entry.boot_id == _read_boot_id()]


def _write_entries(store: Path, entries: list[_LogEntry], open_flag: int) -> None:
    with (
        suppress_os_errors(f"writing {_LOG_FILE}", *NO_SPACE_ERRNOS),
        closing_fd(os.open(store / _LOG_FILE, os.O_WRONLY | os.O_CREAT | open_flag, 0o600)) as fd,
    ):
        os.write(fd, msgspec.json.Encoder().encode_lines(entries))


@functools.cache
def _read_boot_id() -> str:
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
