"""Requests to one workspace: over the socket while it is mounted, and otherwise handled in this process."""

import os
import socket
import time
from typing import Any, Self

from turnback import locations
from turnback.client.connection import PRIVILEGED_OPERATIONS, connect_to_daemon, exchange_messages
from turnback.client.history_selection import select_history
from turnback.client.operations import BaseClient
from turnback.overlayfs.mount_table import find_covering_mount
from turnback.protocol.errors import ConnectionLostError, NotAWorkspaceError, NotMountedError, SandboxedError
from turnback.protocol.framing import JsonObject, ProgressCallback, build_request
from turnback.store.errors import StoreBusyError

# Importing the store's libraries takes longer than a daemon takes to reply.
lazy from turnback.client.history_guard import require_outside_caller
lazy from turnback.service.offline import handle_request_offline

_RETRY_TIMEOUT_SECONDS = 120
_RETRY_INTERVAL_SECONDS = 0.02
# These are sent again if the daemon exits before it replies, as when another command unmounts.
_IDEMPOTENT_OPERATIONS = frozenset(
    {"where", "status", "log", "path_log", "blame", "changes", "diff", "export", "show", "checkpoints", "check"}
    | {"turn_end", "call_end", "session_end"}
)


class Client(BaseClient):
    """`root` is the workspace or its `--at` mount point, and `store` is the store's directory."""

    def __init__(self, root: str, store: str) -> None:
        self.root = root
        self.store = store

    @classmethod
    def find(cls, directory: str) -> Self:
        """Return a client for the workspace that has the history of `directory`, or raise NotAWorkspaceError."""
        location = select_history(directory, cls)
        if location is None:
            raise NotAWorkspaceError(_describe_missing_workspace(directory))
        return cls(*location)

    def connect(self) -> socket.socket:
        """Return a connection to the daemon, or raise NotMountedError."""
        connection = connect_to_daemon(self.store)
        if connection is None:
            raise NotMountedError(f"{self.root} is not mounted; run `turnback mount` there")
        return connection

    def is_mounted(self) -> bool:
        """Return whether a daemon accepts connections."""
        connection = connect_to_daemon(self.store)
        if connection is not None:
            connection.close()
        return connection is not None

    def send_request(self, op: str, *, on_progress: ProgressCallback | None = None, **fields: Any) -> JsonObject:
        """Send the operation `op` and return its result. Wait while another process has the store open."""
        if op in PRIVILEGED_OPERATIONS:
            require_outside_caller(self.store)
        deadline = time.monotonic() + _RETRY_TIMEOUT_SECONDS
        while True:
            try:
                return self._send_once(op, fields, on_progress)
            except StoreBusyError:
                if time.monotonic() > deadline:
                    raise
                time.sleep(_RETRY_INTERVAL_SECONDS)
            except ConnectionLostError:
                if op not in _IDEMPOTENT_OPERATIONS or time.monotonic() > deadline:
                    raise

    def _send_once(self, op: str, fields: JsonObject, on_progress: ProgressCallback | None) -> JsonObject:
        connection = connect_to_daemon(self.store)
        if connection is None:
            if os.statvfs(self.store).f_flag & os.ST_RDONLY:
                raise SandboxedError(f"the store {self.store} is on a read-only file system")
            return handle_request_offline(self.root, self.store, build_request(op, fields), on_progress)
        with connection:
            return exchange_messages(connection, self.store, op, fields, on_progress)


def _describe_missing_workspace(directory: str) -> str:
    if mount := find_covering_mount(os.path.join(os.path.realpath(directory), "")):
        stores_directory = locations.get_stores_directory()
        problem = f"{mount.path} is mounted, but its store is not in {stores_directory}"
        return f"{SandboxedError(problem)}, as the user and with the TURNBACK_HOME that mounted it"
    return (
        f"{os.path.abspath(directory)} is not in a turnback workspace; "
        "start one with `turnback mount` or `turnback run -- COMMAND`"
    )
