"""`python -I -m turnback.harnesses.dsh.shell STORE COMMAND...`: run one of dsh's commands under the seccomp filter.

dsh takes this process for the command, so it ends with dsh, and in the same way as the command.
"""

import os
import resource
import signal
import sys
from collections.abc import Callable

from turnback import locations
from turnback.processes.supervisor import SpawnError
from turnback.shim.supervisor import create_supervisor
from turnback.store.linux import syscalls
lazy from turnback.client.client import Client
lazy from turnback.text import escape_control_characters


def _create_daemon_callback(store: str) -> Callable[[], int]:
    """Return the shim's `begin_turn`. It begins no turn, but identifies the session to each restarted daemon.

    The plugin does that only with its next request, so the command's changes until then would count as the user's.
    """
    dsh_pid = os.getppid()
    is_restart = False

    def identify_session() -> int:
        nonlocal is_restart
        if is_restart:
            session = os.environ["DSH_SESSION_ID"]
            client = Client(locations.read_workspace_path(store), store)
            client.begin_session(session=session, pid=dsh_pid, marker=f"DSH_SESSION_ID={session}")
        is_restart = True
        return 0

    return identify_session


def main(store: str, *command: str) -> int:
    """Return the command's exit status, or die of its signal."""
    # bubblewrap's --die-with-parent refers to the shim, which outlives dsh. The supervisor forwards this signal.
    syscalls.set_parent_death_signal(signal.SIGTERM)
    try:
        status = create_supervisor(store, _create_daemon_callback(store)).run(list(command), None, {})
    except SpawnError as error:
        print(f"turnback: {escape_control_characters(str(error))}", file=sys.stderr)
        return error.exit_status
    if status < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        if status != -signal.SIGKILL:
            signal.signal(-status, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {-status})
        signal.raise_signal(-status)
    return status


if __name__ == "__main__":
    os._exit(main(*sys.argv[1:]))  # skips interpreter finalization
