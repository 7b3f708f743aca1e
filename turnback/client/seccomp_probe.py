"""Test whether a child of this process could be recorded through seccomp."""

import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from turnback.processes import procfs
from turnback.seccomp.filter import SeccompUnavailableError, install_filter

_PTRACE_SCOPE_PATH = Path("/proc/sys/kernel/yama/ptrace_scope")
_ADMIN_ONLY_SCOPE = 2
_CAP_SYS_PTRACE = 19


def require_seccomp(mount_failure: str = "") -> None:
    """Raise SeccompUnavailableError if it could not. The message includes `mount_failure`, if that is not empty."""
    # A filter and no_new_privs apply only to the thread that sets them, and end with it.
    with ThreadPoolExecutor(1) as executor:
        try:
            _require_readable_memory()
            os.close(executor.submit(install_filter).result())
        except SeccompUnavailableError as error:
            if not mount_failure:
                raise
            raise SeccompUnavailableError(f"{mount_failure}. Recording without a mount failed too: {error}") from None


def _require_readable_memory() -> None:
    """The path of a call is in its process's memory, which a strict Yama forbids even an ancestor to read."""
    scope = int(_PTRACE_SCOPE_PATH.read_text()) if _PTRACE_SCOPE_PATH.exists() else 0
    capabilities = int(procfs.parse_field(procfs.read_proc_file(os.getpid(), "status"), b"CapEff"), 16)
    if scope > _ADMIN_ONLY_SCOPE or (scope == _ADMIN_ONLY_SCOPE and not capabilities & (1 << _CAP_SYS_PTRACE)):
        raise SeccompUnavailableError(
            f"kernel.yama.ptrace_scope is {scope}, so the command's memory cannot be read", "set it to 1, or use FUSE"
        )
