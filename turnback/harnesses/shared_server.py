"""Keep the work of a harness that `turnback run` starts inside that run."""

import os
import subprocess

_NO_DAEMON_OPTION = "--no-daemon"
# A Codex without that option still joins a running server, unless it has a setting on its command line.
_SETTING_OPTIONS = ("-c", "features.daemon_auto_start=false")
_PROBE_TIMEOUT_SECONDS = 10
# With these, Codex either starts no shared server or rejects the option.
_CODEX_EXCLUDED_ARGUMENTS = frozenset(
    {_NO_DAEMON_OPTION, "--remote", "--cloud", "exec", "e", "review", "agents", "queue", "remote-control", "app-server"}
)


def disable_shared_server(command: list[str], directory: str) -> list[str]:
    """Return `command`, which will run in `directory`, with more options if it starts Codex's terminal UI.

    That UI otherwise hands its work to one background server, which outlives the run, keeps the first run's
    environment and working directory, and is no descendant of later runs.
    """
    program, *arguments = command
    names = {argument.partition("=")[0] for argument in arguments}
    if os.path.basename(program) != "codex" or names & _CODEX_EXCLUDED_ARGUMENTS:
        return command
    options = (_NO_DAEMON_OPTION,) if _has_no_daemon_option(program, directory) else _SETTING_OPTIONS
    return [program, *options, *arguments]


def _has_no_daemon_option(program: str, directory: str) -> bool:
    """An older Codex rejects the option, and does so before it handles `--version`."""
    try:
        result = subprocess.run(
            [program, _NO_DAEMON_OPTION, "--version"],
            cwd=directory,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_PROBE_TIMEOUT_SECONDS,
            check=False,
        )
    except OSError, subprocess.TimeoutExpired:  # running the command itself reports the cause
        return False
    return result.returncode == 0
