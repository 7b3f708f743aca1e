"""Signal processes, wait for their exit, and read their counters."""

import contextlib
import re
import select
import signal
from pathlib import Path

import psutil

from support.polling import wait_until
from turnback.store.linux import syscalls
from turnback.store.linux.files import closing_fd


@contextlib.contextmanager
def watch_process(pid):
    """Yield `wait_for_exit(timeout_seconds=30)`, which returns whether `pid` exited in time. Safe from pid reuse."""
    with closing_fd(syscalls.pidfd_open(pid)) as pidfd:

        def wait_for_exit(timeout_seconds=30):
            readable, _, _ = select.select([pidfd], [], [], timeout_seconds)
            return bool(readable)

        yield wait_for_exit


def kill_process(pid, signal_number=signal.SIGKILL):
    """Send `signal_number` to `pid`, which need not be a child, and wait until it has exited."""
    with watch_process(pid) as wait_for_exit:
        psutil.Process(pid).send_signal(signal_number)
        assert wait_for_exit(), f"process {pid} did not exit after signal {signal_number}"


def has_exited(pid):
    """Return whether `pid` is a zombie or does not exist."""
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def wait_for_only_child(pid):
    """Wait until `pid` has exactly one running child, and return the child's pid."""

    def find_only_child():
        child_pids = [child.pid for child in psutil.Process(pid).children() if not has_exited(child.pid)]
        return child_pids[0] if len(child_pids) == 1 else None

    return wait_until(find_only_child)


def read_proc_counter(pid, file_name, field_name):
    """Return the integer `field_name` of /proc/PID/`file_name`."""
    text = Path(f"/proc/{pid}/{file_name}").read_text()
    return int(re.search(rf"^{field_name}:\s*(\d+)", text, re.MULTILINE)[1])
