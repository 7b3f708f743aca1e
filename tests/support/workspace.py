"""A workspace under test, driven through the real command line and socket."""

import contextlib
import json
import os
import signal
import stat
import subprocess
import sys
from pathlib import Path

from support.filtered_thread import call_on_filtered_thread
from support.manifest import read_manifest
from turnback import locations
from turnback.client.client import Client
from turnback.client.lifecycle import mount_workspace, unmount_workspace
from turnback.workspaces.shims import list_shim_children

TIMEOUT_SECONDS = 100
TURNBACK_COMMAND = [sys.executable, "-I", "-m", "turnback"]
# Shell code that makes git independent of the user's configuration.
GIT_PRELUDE = """
export GIT_CONFIG_GLOBAL=/dev/null GIT_CONFIG_SYSTEM=/dev/null
export GIT_AUTHOR_NAME=A GIT_AUTHOR_EMAIL=a@example.com GIT_COMMITTER_NAME=A GIT_COMMITTER_EMAIL=a@example.com
git() { command git -c init.defaultBranch=main -c protocol.file.allow=always -c maintenance.auto=false "$@"; }
"""


def run_bash(script, directory, env, *, check=True, prefix=()):
    """Run `script` with `set -e` in `directory`, which is also its $0, after the arguments `prefix`. Return stdout."""
    command = [*prefix, "bash", "-ec", f'cd "$0"\n{script}', directory]
    process = subprocess.run(command, env=env, capture_output=True, text=True, timeout=TIMEOUT_SECONDS)
    if check:
        assert process.returncode == 0, process.stdout + process.stderr
    return process.stdout


class Workspace:
    """The directory `path`, with `home` as its TURNBACK_HOME.

    Requests are sent from this process, so its own TURNBACK_HOME must be `home` too. The fixtures ensure that.

    If `capture` is "seccomp", `mount` starts a daemon that mounts nothing. It records only `run_shell`, the commands of
    `wrap_command`, `call_recorded` and `turnback run`. This process's other writes are out-of-band.
    """

    def __init__(self, path, home, capture="fuse"):
        path.mkdir(parents=True, exist_ok=True)
        self.path = path
        self.home = home
        self.capture = capture
        self._is_in_filtered_call = False
        self.expects_traceback = False
        self._backing_fd = os.open(path, os.O_RDONLY)
        # Reaches the backing directory even while the mount covers it.
        self.backing_path = Path(f"/proc/{os.getpid()}/fd/{self._backing_fd}")

    @property
    def env(self):
        return {**os.environ, "TURNBACK_HOME": str(self.home)}

    @property
    def store_path(self):
        return Path(locations.get_store_path(str(self.path)))

    @property
    def blob_directory(self):
        return self.store_path / "kept"

    def build_cli_command(self, *arguments):
        if arguments[:1] == ("run",) and self.capture == "seccomp":
            arguments = ("run", "--capture", "seccomp", *arguments[1:])
        return [*TURNBACK_COMMAND, *map(str, ("-C", self.path, *arguments))]

    def run_cli(self, *arguments, expected_status=0, **options):
        """Run turnback and return the completed process. An `expected_status` of None accepts any exit status."""
        options = {"capture_output": True, "text": True, "errors": "surrogateescape", "env": self.env, **options}
        process = subprocess.run(self.build_cli_command(*arguments), timeout=TIMEOUT_SECONDS, **options)
        if expected_status is not None:
            assert process.returncode == expected_status, (process.stdout, process.stderr)
        return process

    def run_cli_json(self, *arguments, expected_status=0):
        return json.loads(self.run_cli(*arguments, "--json", expected_status=expected_status).stdout)

    def send_request(self, operation, **arguments):
        """Send one protocol request, mounted or not, and return its result. An error reply raises TurnbackError."""
        return Client.find(str(self.path)).send_request(operation, **arguments)

    def mount(self):
        mount_workspace(str(self.path), capture=self.capture)
        return self

    def has_daemon(self):
        return self.store_path.exists() and Client(str(self.path), str(self.store_path)).is_mounted()

    def wrap_command(self, *command):
        """Return the arguments that run `command` so that a running daemon records it."""
        needs_filter = self.capture == "seccomp" and not self._is_in_filtered_call and self.has_daemon()
        return [*((sys.executable, "-I", "-m", "turnback.shim", self.store_path) if needs_filter else ()), *command]

    def call_recorded(self, function, *arguments):
        """Call `function` in this process, so that the running daemon records its changes."""
        if self.capture == "fuse":
            return function(*arguments)
        self._is_in_filtered_call = True
        try:
            return call_on_filtered_thread(str(self.store_path), function, *arguments)
        finally:
            self._is_in_filtered_call = False

    def unmount(self):
        unmount_workspace(Client.find(str(self.path)))

    def populate_and_mount(self, script=""):
        """Run `script` unrecorded, then mount. Return the manifest."""
        self.run_shell(GIT_PRELUDE + script)
        return self.mount().read_manifest()

    def synchronize_mount(self):
        """Cause a boundary, which flushes dirty pages and makes out-of-band changes visible."""
        self.send_request("turn_end", session="nobody")

    def run_shell(self, script, session=None, *, check=True):
        """Run a bash script in the workspace and return its stdout. `session` sets TURNBACK_SESSION for it."""
        env = self.env | ({"TURNBACK_SESSION": session} if session else {})
        return run_bash(script, self.path, env, check=check, prefix=self.wrap_command())

    def run_out_of_band(self, script):
        """Run a bash script whose changes neither capture sees."""
        return run_bash(script, self.backing_path, self.env)

    @contextlib.contextmanager
    def turn(self, session="default", **identity):
        """Run the block as one turn of `session`. Yields the turn number."""
        yield self.send_request("turn_begin", session=session, **identity)["turn"]
        self.send_request("turn_end", session=session)

    def run_turn(self, script, session="agent", **identity):
        """Run `script` as one turn of a session that owns only its own processes. Return the turn number."""
        with self.turn(session, marker=f"TURNBACK_SESSION={session}", **identity) as turn_number:
            self.run_shell(script, session)
        return turn_number

    def read_manifest(self, **options):
        return read_manifest(self.path, **options)

    def read_text_files(self):
        """Return {path: stripped text} for the small regular files outside .git."""
        manifest = self.read_manifest(skip=lambda path: ".git" in path.split("/"))
        return {
            path: os.fsdecode(entry.content).strip()
            for path, entry in manifest.items()
            if entry.file_type == stat.S_IFREG and isinstance(entry.content, bytes)
        }

    def get_change_kinds(self, turn):
        return {change["path"]: change["kind"] for change in self.send_request("changes", turn=turn)["changes"]}

    def get_turn_numbers(self):
        return [entry["turn"] for entry in self.send_request("log", counts=False)["turns"]]

    def get_daemon_pid(self):
        return self.send_request("where")["pid"]

    def read_daemon_log(self):
        return (self.store_path / "daemon.log").read_text()

    def _stop_seccomp_daemon(self):
        """A shim would restart the daemon, so its processes are killed first."""
        if not self.has_daemon():
            return
        client = Client(str(self.path), str(self.store_path))
        daemon_pid = client.get_mount_info()["pid"]
        while pids := set(list_shim_children(client.store)) - {daemon_pid}:
            for pid in pids:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
        unmount_workspace(client)

    def close(self):
        """Unmount, and assert that no daemon has logged a traceback unless `expects_traceback` is set."""
        os.close(self._backing_fd)
        if self.capture == "seccomp":
            self._stop_seccomp_daemon()
        if os.path.exists("/dev/fuse"):
            subprocess.run(["fusermount3", "-uqz", self.path], capture_output=True, timeout=TIMEOUT_SECONDS)
        if not self.expects_traceback:
            for log_path in self.home.glob("stores/*/daemon.log"):
                log_text = log_path.read_text()
                assert "Traceback" not in log_text, log_text
