"""Run a program on a pseudo-terminal."""

import errno
import fcntl
import os
import pty
import select
import struct
import subprocess
import termios

TIMEOUT_SECONDS = 60
COLUMN_COUNT = 120


class Terminal:
    """A process with its own controlling terminal. `text` holds the output that has been read so far."""

    def __init__(self, command, env, row_count=24):
        self._master_fd, slave_fd = pty.openpty()
        fcntl.ioctl(slave_fd, termios.TIOCSWINSZ, struct.pack("4H", row_count, COLUMN_COUNT, 0, 0))
        env = {name: value for name, value in env.items() if name not in ("LINES", "COLUMNS")} | {"TERM": "xterm"}
        # A test run in the background inherits SIG_IGN for SIGINT.
        launcher = ["setsid", "--ctty", "env", "--default-signal"]
        self.process = subprocess.Popen(
            [*launcher, *command], env=env, stdin=slave_fd, stdout=slave_fd, stderr=slave_fd
        )
        os.close(slave_fd)
        self.text = ""

    def __enter__(self):
        return self

    def __exit__(self, *_):
        os.close(self._master_fd)
        self.process.kill()
        self.process.wait(TIMEOUT_SECONDS)

    def send_keys(self, keys):
        os.write(self._master_fd, keys.encode())

    def wait_for_text(self, text):
        while text not in self.text:
            assert self._read_output(), f"the output ended without {text!r}: {self.text!r}"

    def wait_for_exit(self):
        """Read the remaining output and return the exit status."""
        while self._read_output():
            pass
        return self.process.wait(TIMEOUT_SECONDS)

    def _read_output(self):
        """Append one chunk of output to `text`. Return False at end of file."""
        readable, _, _ = select.select([self._master_fd], [], [], TIMEOUT_SECONDS)
        assert readable, f"no output for {TIMEOUT_SECONDS} s after {self.text!r}"
        try:
            data = os.read(self._master_fd, 65536)
        except OSError as error:
            if error.errno != errno.EIO:  # EIO means that the slave side is closed
                raise
            return False
        self.text += data.decode(errors="surrogateescape")
        return bool(data)
