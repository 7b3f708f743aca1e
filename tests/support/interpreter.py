"""A recorded Python process that runs one statement at a time, so that a test decides what happens between them."""

import contextlib
import subprocess
import sys

from support.workspace import TIMEOUT_SECONDS

_SCRIPT = """
import ctypes, errno, mmap, os, sys
libc = ctypes.CDLL(None, use_errno=True)
for line in sys.stdin:
    result = None
    exec(eval(line))
    print(repr(result), flush=True)
"""


@contextlib.contextmanager
def start_interpreter(workspace, session="agent"):
    """Yield `run_code(source)`, which returns the value that `source` has assigned to `result`."""
    command = workspace.wrap_command(sys.executable, "-Ic", _SCRIPT)
    env = workspace.env | {"TURNBACK_SESSION": session}
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=workspace.path, env=env, **options) as process:

        def run_code(source):
            print(repr(source), file=process.stdin, flush=True)
            line = process.stdout.readline()
            assert line, f"the interpreter has exited in: {source}"
            return eval(line)

        run_code("")
        yield run_code
        process.stdin.close()
        assert process.wait(TIMEOUT_SECONDS) == 0


def begin_turn(workspace, session="agent"):
    """Return a context manager for a turn of `session`, which owns its interpreters."""
    return workspace.turn(session, marker=f"TURNBACK_SESSION={session}")
