"""Run the mount manager for one dsh process, and release its mounts when it exits or is killed.

The plugin writes requests, `{"directory": ..., "session": ...}`, as JSON lines to standard input, and reads replies
from standard output. End of file means that dsh has exited. Standard error is dsh's.
"""

import contextlib
import json
import logging
import os
import sys
from collections.abc import Iterator
from pathlib import Path

from turnback import locations
from turnback.client.client import Client
from turnback.client.lifecycle import MountResult, mount_workspace, release_mount
from turnback.client.seccomp_probe import require_seccomp
from turnback.config import ConfigError, load_config
from turnback.harnesses.mount_manager import AutoMountDisabledError, SharedDirectoryError, mount_automatically
from turnback.protocol.errors import MountRefusedError
from turnback.seccomp.filter import SeccompUnavailableError
from turnback.store.errors import TurnbackError
from turnback.text import escape_control_characters
from turnback.workspaces import discovery
from turnback.workspaces.repositories import get_git_environment, is_in_git_repository

logger = logging.getLogger(__name__)

_SHELL_MODULE = "turnback.harnesses.dsh.shell"


class SessionMounts:
    """The mounts that the sessions of one dsh process have leased."""

    def __init__(self) -> None:
        self._mounts: list[tuple[str, MountResult]] = []

    def mount_for_session(self, directory: str, session: str) -> dict[str, object]:
        """Lease the mount of `directory`. Return its store, and the variables that the session's commands need.

        If mounting fails, return its cause. A seccomp daemon then records the commands that start with `commandPrefix`.
        Unless it `hasDaemon`, `root` and `store` are the arguments of `turnback.daemon.edit_recorder`.
        """
        directory = os.path.realpath(directory)
        try:
            mount = mount_automatically(directory)
        except TurnbackError as error:
            if isinstance(error, AutoMountDisabledError | ConfigError) or not os.path.isdir(directory):
                raise
            return self._record_without_mount(directory, session, error)
        self._mounts.append((session, mount))
        return {"store": mount.client.store, "environment": get_git_environment(mount.mountpoint)}

    def _record_without_mount(self, directory: str, session: str, mount_error: TurnbackError) -> dict[str, object]:
        root, store = discovery.select_workspace(directory)
        client = Client(root, store)
        has_daemon = os.path.exists(store) and client.is_mounted()
        if has_daemon and client.get_mount_info()["mountpoint"] is not None:
            raise mount_error
        is_shared = isinstance(mount_error, SharedDirectoryError)
        cause = f"{root} is already being recorded through seccomp" if has_daemon and not is_shared else mount_error
        result: dict[str, object] = {"root": root, "store": store, "isShared": is_shared}
        result["mountError"] = escape_control_characters(str(cause))
        # In a shared directory, most of what commands change is caches and other programs' state.
        is_project = not is_shared or is_in_git_repository(directory)
        if has_daemon or (is_project and load_config(Path(store)).capture != "fuse"):
            with contextlib.suppress(SeccompUnavailableError, MountRefusedError):  # the edit tools are still recorded
                self._mounts.append((session, mount_workspace(directory, capture="seccomp", is_leased=True)))
                result["hasDaemon"] = True
                require_seccomp()  # joining a daemon does not check that this process's commands can be filtered
                result["commandPrefix"] = [*locations.get_interpreter_command(), "-m", _SHELL_MODULE, store]
        return result

    def close(self) -> None:
        """End each session, and release the leases. Failures are logged."""
        for session, mount in self._mounts:
            with _log_errors(f"cannot end session {session}"):
                if mount.client.is_mounted():
                    mount.client.end_session(session=session)
        for _, mount in self._mounts:
            with _log_errors(f"cannot unmount {mount.mountpoint}"):
                release_mount(mount)


@contextlib.contextmanager
def _log_errors(description: str) -> Iterator[None]:
    try:
        yield
    except (TurnbackError, OSError) as error:
        logger.warning("turnback: %s", escape_control_characters(f"{description}: {error}"))


def main() -> None:
    """Serve requests until standard input closes."""
    with contextlib.closing(SessionMounts()) as mounts:
        for line in sys.stdin.buffer:
            try:
                reply = {"ok": True, "result": mounts.mount_for_session(**json.loads(line))}
            except (TurnbackError, OSError) as error:
                reply = {"ok": False, "error": escape_control_characters(str(error))}
            with contextlib.suppress(BrokenPipeError):  # dsh has exited
                os.write(sys.stdout.fileno(), json.dumps(reply).encode() + b"\n")


if __name__ == "__main__":
    main()
