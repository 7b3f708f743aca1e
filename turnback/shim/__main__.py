"""`python -I -m turnback.shim STORE COMMAND...`: record one command in the open step of the session that owns it.

It starts no turn and prints only errors. Without a daemon for STORE it starts one, which is slow: a caller that runs
many commands should hold a lease.
"""

import os
import sys

from turnback.processes.supervisor import SpawnError, propagate_exit_status
from turnback.shim.supervisor import create_supervisor
lazy from turnback.text import escape_control_characters

_USAGE_EXIT_STATUS = 2


def main(arguments: list[str]) -> int:
    """Return the command's exit status, or that of a SpawnError."""
    if len(arguments) < 2:
        print("usage: python -I -m turnback.shim STORE COMMAND...", file=sys.stderr)
        return _USAGE_EXIT_STATUS
    store, *command = arguments
    try:
        return propagate_exit_status(create_supervisor(os.path.abspath(store)).run(command, None, {}))
    except SpawnError as error:
        print(f"turnback: {escape_control_characters(str(error))}", file=sys.stderr)
        return error.exit_status


if __name__ == "__main__":
    os._exit(main(sys.argv[1:]))  # skips interpreter finalization
