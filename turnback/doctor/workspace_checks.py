"""Checks of one workspace: its mount, its store and its hooks."""

import os
import shlex
from collections.abc import Iterator
from pathlib import Path

from turnback import locations
from turnback.client.client import Client
from turnback.config import ConfigError, load_config
from turnback.doctor.finding import Finding
from turnback.harnesses.install.diagnosis import diagnose_harnesses
from turnback.overlayfs import mount_table
from turnback.overlayfs.mount_table import FILESYSTEM_TYPE
from turnback.processes.mount_users import describe_bypassing_processes
from turnback.protocol.replies import StatusReply
from turnback.store.errors import TurnbackError
from turnback.workspaces.discovery import select_workspace


class WorkspaceChecks:
    """The checks of the workspace that contains `directory`, or that mounting there would create.

    `status` is None unless a daemon replied.
    """

    def __init__(self, directory: str) -> None:
        self.root, self._store = select_workspace(directory)
        self.status: StatusReply | None = None
        self._status_error: Exception | None = None
        client = Client(self.root, self._store)
        try:
            # Without a daemon, the request would run crash recovery and so modify the store.
            if os.path.exists(self._store) and client.is_mounted():
                self.status = client.get_status()
        except (TurnbackError, OSError) as error:
            self._status_error = error
        self.mountpoint = (self.status["mountpoint"] if self.status else None) or self.root
        self.mount_entry = mount_table.find_turnback_mount(self.mountpoint)

    @property
    def uses_seccomp(self) -> bool:
        """Whether seccomp records the workspace now, or is the capture that its settings name."""
        if self.status:
            return self.status["mountpoint"] is None
        try:
            return load_config(Path(self._store)).capture == "seccomp"
        except ConfigError:  # recording would fail with that error
            return False

    def run_checks(self) -> Iterator[Finding]:
        """Yield the findings. If the workspace's mount is disconnected, report only disconnected mounts."""
        disconnected_paths = [
            entry.path
            for entry in mount_table.read_mount_table()
            if entry.type == FILESYSTEM_TYPE and mount_table.is_disconnected(entry.path)
        ]
        yield from map(self._build_disconnected_finding, disconnected_paths)
        if self.mountpoint in disconnected_paths:
            return
        yield self._check_mount()
        if self.status:
            if self.status["mounted"]:
                yield self._check_bypassing_processes(self.status["pid"])
            if sync_error := self.status.get("sync_error"):
                fix = f"check the free space and the kernel log for the disk of {self._store}"
                yield Finding("store sync", "problem", sync_error, fix)
        yield self._check_store_location()
        for diagnosis in diagnose_harnesses(self.root):
            check = f"{diagnosis.harness} hooks"
            if diagnosis.is_healthy:
                yield Finding(check, "ok", diagnosis.message)
            else:
                yield Finding(check, "warning", "not in effect", diagnosis.message)

    def _build_disconnected_finding(self, path: str) -> Finding:
        fix = f"fusermount3 -uz {shlex.quote(path)}, then mount again; the history is safe"
        return Finding(
            "dead mount", "problem" if path == self.mountpoint else "warning", f"no daemon serves {path}", fix
        )

    def _check_mount(self) -> Finding:
        if self._status_error is not None:
            fix = f"see {locations.DAEMON_LOG_FILE} in {self._store}, then mount again"
            return Finding("mount", "problem", str(self._status_error), fix)
        if self.status:
            scope = "" if self.status["mounted"] else " through seccomp, only inside `turnback run`"
            return Finding("mount", "ok", f"{self.mountpoint} is being recorded{scope}")
        if self.mount_entry:
            fix = "use the user and the TURNBACK_HOME that mounted it"
            return Finding("mount", "problem", f"{self.root} is mounted with a store other than {self._store}", fix)
        detail = f"{self.root} is not mounted; `turnback mount` or `turnback run` starts recording"
        return Finding("mount", "ok", detail)

    def _check_bypassing_processes(self, daemon_pid: int | None) -> Finding:
        names = describe_bypassing_processes(self.mountpoint, {daemon_pid})
        if not names:
            return Finding("processes", "ok", "none has a working directory that bypasses the mount")
        detail = f"these have a working directory that bypasses the mount, so their changes are not recorded: {names}"
        return Finding("processes", "warning", detail, 'run `cd "$PWD"` in each shell, and restart the other programs')

    def _check_store_location(self) -> Finding:
        workspace = Path(self.status["workspace"] if self.status else self.root)
        store = Path(os.path.realpath(self._store))
        if store.is_relative_to(workspace):
            fix = "set TURNBACK_HOME to a directory outside it"
            return Finding("store", "problem", f"{store} would be inside the workspace", fix)
        if _find_backing_mount_id(store) == _find_backing_mount_id(workspace):
            return Finding("store", "ok", f"{store} is on the workspace's file system")
        fix = "set TURNBACK_HOME to a directory on the workspace's file system, outside the workspace"
        return Finding("store", "warning", f"{store} is on another device, so deleting a large file copies it", fix)


def _find_backing_mount_id(path: Path) -> int | None:
    """Return the id of the innermost mount that contains `path`, ignoring turnback mounts.

    Comparing st_dev is insufficient: link(2) fails between two mounts of one device, and a turnback mount has its own.
    """
    containing_mounts = [
        entry
        for entry in mount_table.read_mount_table()
        if entry.type != FILESYSTEM_TYPE and path.is_relative_to(entry.path)
    ]
    return max(reversed(containing_mounts), key=lambda entry: len(entry.path)).id if containing_mounts else None
