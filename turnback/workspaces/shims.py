"""Find the seccomp run that a process is in. The hook calls this, so it imports next to nothing.

A process is filtered if a shim (see `turnback.shim`) is its ancestor. Unlike an environment variable, that can be
neither dropped by a harness nor inherited through a server such as tmux. A shim that is recording has the name
`SHIM_NAME`, and its store as its working directory.
"""

import os

SHIM_NAME = b"turnback-shim"


def find_enclosing_store(pid: int) -> str | None:
    """Return the real path of the store in which a seccomp run records the commands that `pid` starts."""
    while pid > 0:
        name, parent_pid = _read_name_and_parent(pid)
        if name == SHIM_NAME:
            return _read_store(pid)
        pid = parent_pid
    return None


def is_filtered(pid: int, store: str) -> bool:
    """Return whether a seccomp run records the commands that `pid` starts in `store`."""
    return find_enclosing_store(pid) == os.path.realpath(store)


def list_shim_children(store: str) -> list[int]:
    """Return the topmost processes of all seccomp runs of `store`. A daemon that a shim has restarted is one too."""
    processes = {int(name): _read_name_and_parent(int(name)) for name in os.listdir("/proc") if name.isdigit()}
    real_store = os.path.realpath(store)
    shim_pids = {pid for pid, (name, _) in processes.items() if name == SHIM_NAME and _read_store(pid) == real_store}
    return [pid for pid, (_, parent_pid) in processes.items() if parent_pid in shim_pids]


def _read_name_and_parent(pid: int) -> tuple[bytes, int]:
    try:
        with open(f"/proc/{pid}/stat", "rb", buffering=0) as file:
            prefix, _, fields = file.readall().rpartition(b")")
    except FileNotFoundError, ProcessLookupError, PermissionError:
        return b"", 0
    return prefix.partition(b"(")[2], int(fields.split()[1])


def _read_store(shim_pid: int) -> str | None:
    try:
        return os.readlink(f"/proc/{shim_pid}/cwd")
    except FileNotFoundError, ProcessLookupError, PermissionError:
        return None
