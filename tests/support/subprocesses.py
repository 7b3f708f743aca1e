"""A Python process that holds files open, and that a test drives one statement at a time."""

import contextlib
import subprocess
import sys

from support.workspace import TIMEOUT_SECONDS

_SCRIPT = """
import errno, fcntl, mmap, os, sqlite3, struct, sys
for line in sys.stdin:
    try:
        exec(line)
    except OSError as error:
        print(errno.errorcode[error.errno], end="")
    except sqlite3.Error as error:
        print(error.sqlite_errorname, end="")
    print(flush=True)
"""


class PythonProcess:
    def __init__(self, process):
        self._process = process
        self.pid = process.pid

    def run_statement(self, statement):
        """Execute `statement`. Return the name of its errno or SQLite error code, or "" if it succeeds."""
        self._process.stdin.write(statement + "\n")
        self._process.stdin.flush()
        line = self._process.stdout.readline()
        assert line, f"the process exited in {statement!r}"
        return line.strip()

    def kill_process(self):
        self._process.kill()
        self._process.wait(TIMEOUT_SECONDS)


@contextlib.contextmanager
def run_python_process(directory, *statements, prefix=()):
    """Yield a PythonProcess that has run `statements` in `directory`. It exits normally at the end of the block.

    `prefix` is that of `Workspace.wrap_command`.
    """
    command = [*prefix, sys.executable, "-Ic", _SCRIPT]
    with subprocess.Popen(command, cwd=directory, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        python_process = PythonProcess(process)
        for statement in statements:
            assert python_process.run_statement(statement) == "", statement
        yield python_process
