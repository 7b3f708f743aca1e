"""Read /proc. Any process may have exited, or may deny access, by the time it is read; the result is then empty.

psutil supplies names. The other functions read /proc directly: psutil does not expose their fields (Tgid, wchan,
fdinfo), calls stat on paths that may be in the daemon's own mount, or takes too long to import for `mount`.
"""

import errno
import os
import time
from collections.abc import Iterator
from typing import NamedTuple

lazy import psutil

from turnback.locations import is_inside

# The process has exited (ENOENT, ESRCH), or belongs to another user (EACCES, EPERM).
UNAVAILABLE_PROCESS_ERRORS = (FileNotFoundError, ProcessLookupError, PermissionError)

_WRAPPER_PROGRAMS = frozenset(
    {"sh", "ash", "bash", "busybox", "dash", "fish", "ksh", "mksh", "tcsh", "zsh", "timeout", "uv", "uvx"}
)
# Indexes among the fields of /proc/PID/stat that follow the command name.
_GROUP_ID_INDEX = 2
_START_TIME_INDEX = 19
_ENVIRONMENT_RANGE = slice(47, 49)
_NANOSECONDS_PER_TICK = 10**9 // os.sysconf("SC_CLK_TCK")


class StartOrder(NamedTuple):
    """Orders processes by their start. Pids are allocated in ascending order, so they break a tie within one tick."""

    start_time: int
    pid: int


class ProcessStat(NamedTuple):
    """Fields of /proc/PID/stat."""

    start_time: int  # in clock ticks since boot; it distinguishes processes that reuse a pid
    group_id: int
    environment_range: bytes  # the addresses of the environment, which an exec changes


class ThreadIds(NamedTuple):
    """The process that a thread belongs to, and that process's parent."""

    pid: int
    parent_pid: int


def list_pids() -> list[int]:
    """Return the pid of every visible process."""
    return [int(name) for name in os.listdir("/proc") if name.isdigit()]


def is_process_alive(pid: int) -> bool:
    """Return whether `pid` exists. A zombie does."""
    return os.path.exists(f"/proc/{pid}")


def is_process_stopped(pid: int) -> bool:
    """Return whether a signal has stopped `pid`."""
    return parse_field(read_proc_file(pid, "status"), b"State").startswith(b"T")


def read_proc_file(pid: int, name: str) -> bytes:
    """Return the content of /proc/`pid`/`name`."""
    try:
        with open(f"/proc/{pid}/{name}", "rb", buffering=0) as file:
            return file.readall()
    except UNAVAILABLE_PROCESS_ERRORS:
        return b""


def read_proc_link(pid: int, name: str) -> str:
    """Return the target of the symlink /proc/`pid`/`name`."""
    try:
        return os.readlink(f"/proc/{pid}/{name}")
    except UNAVAILABLE_PROCESS_ERRORS:
        return ""
    except OSError as error:
        if error.errno != errno.ENAMETOOLONG:  # the target is longer than PATH_MAX
            raise
        return ""


def parse_field(content: bytes, name: bytes) -> bytes:
    """Return the value in the line `name: value` of a status or fdinfo file. The first line is not searched."""
    return content.partition(b"\n" + name + b":")[2].partition(b"\n")[0].strip()


def get_thread_ids(thread_id: int) -> ThreadIds | None:
    """Return the process and parent of `thread_id`, or None if it has exited."""
    status = read_proc_file(thread_id, "status")
    if not status:
        return None
    return ThreadIds(int(parse_field(status, b"Tgid")), int(parse_field(status, b"PPid")))


def read_process_stat(pid: int) -> ProcessStat | None:
    """Return the fields of the process or thread `pid`, or None if it has exited. Does not take its mmap lock."""
    fields = read_proc_file(pid, "stat").rpartition(b")")[2].split()
    if not fields:
        return None
    environment_range = b"-".join(fields[_ENVIRONMENT_RANGE])
    return ProcessStat(int(fields[_START_TIME_INDEX]), int(fields[_GROUP_ID_INDEX]), environment_range)


def get_current_start_order() -> StartOrder:
    """Return a value that no existing process exceeds, and that every later process does."""
    with open("/proc/loadavg", "rb", buffering=0) as file:
        last_pid = int(file.readall().split()[-1])
    return StartOrder(time.clock_gettime_ns(time.CLOCK_BOOTTIME) // _NANOSECONDS_PER_TICK, last_pid)


def read_environment(pid: int) -> list[bytes]:
    """Return the initial environment of `pid` as NAME=value entries. Takes that process's mmap lock."""
    return read_proc_file(pid, "environ").split(b"\0")


def get_parent_pid(pid: int) -> int:
    """Return the parent of `pid`, or 0."""
    thread_ids = get_thread_ids(pid)
    return thread_ids.parent_pid if thread_ids else 0


def get_process_name(pid: int) -> str:
    """Return the command name of `pid`."""
    try:
        return psutil.Process(pid).name()
    except psutil.NoSuchProcess, psutil.AccessDenied:
        return ""


def get_ancestor_pids(pid: int) -> Iterator[int]:
    """Yield `pid`, its parent, and so on. Excludes init, which is an ancestor of every process."""
    while pid > 1:
        yield pid
        pid = get_parent_pid(pid)


def has_cwd_in(pid: int, directory: str) -> bool:
    """Return whether the working directory of `pid` is `directory` or below it."""
    return is_inside(read_proc_link(pid, "cwd"), directory)


def find_harness_pid(pid: int) -> int:
    """Return the nearest ancestor of a hook or MCP server `pid` that is not a wrapper, or else the topmost one."""
    harness_pid = pid
    for harness_pid in get_ancestor_pids(pid):
        if harness_pid != pid and not _is_wrapper(harness_pid):
            break
    return harness_pid


def _is_wrapper(pid: int) -> bool:
    # Use the executable, because the command name of a script's process is the script's name.
    program = os.path.basename(read_proc_link(pid, "exe")).removesuffix(" (deleted)")
    if program not in _WRAPPER_PROGRAMS:
        return False
    # A shell that reads a terminal is interactive, and its ancestors also run the user's other programs.
    stdin_path = read_proc_link(pid, "fd/0")
    return bool(stdin_path) and not stdin_path.startswith(("/dev/pts/", "/dev/tty"))
