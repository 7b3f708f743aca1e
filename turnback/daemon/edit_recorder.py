"""Record the edit tools of dsh sessions in a workspace that has no daemon, such as the home directory.

The plugin runs this with a workspace and its store as arguments. It sends the daemon's requests to standard input,
and `edit_begin` and `edit_end` around each call of an edit tool. Only the path that such a call names is recorded.

The store is open only during a request, so that commands and other dsh processes can use it. Every request therefore
leaves its step and its turn ended, and the next request of that turn moves the turn's end.
"""

import contextlib
import json
import os
import sys
import time
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from turnback.client.client import Client
from turnback.config import load_config
from turnback.daemon.edits import PendingEdits
from turnback.daemon.sessions import ActiveSession, SessionRegistry, ToolCall
from turnback.harnesses.dsh.commands import handle_dsh_request
from turnback.protocol import framing, requests
from turnback.protocol.framing import JsonObject
from turnback.service.disk_space import enforce_limits
from turnback.service.errors import translate_os_errors
from turnback.service.workspace import OpenWorkspace
from turnback.store.errors import StoreBusyError, TurnbackError

_STORE_BUSY_TIMEOUT_SECONDS = 60
_STORE_BUSY_POLL_SECONDS = 0.02


class WorkspaceMountedError(TurnbackError):
    """Another program has mounted the workspace. The plugin then sends the request to the daemon."""

    code = "workspace_mounted"


class EditRecorder:
    """Handles the requests of one dsh process for the workspace of `client`."""

    def __init__(self, client: Client) -> None:
        self._client = client
        self._sessions_in_turn: set[str] = set()
        self._edits = PendingEdits()

    def handle_message(self, message: JsonObject) -> Mapping[str, object]:
        """Return the result of the request in `message`, or raise TurnbackError."""
        self._require_unmounted()
        return self._handle_daemon_request(requests.parse_request(message))

    def _require_unmounted(self) -> None:
        if os.path.exists(self._client.store) and self._client.is_mounted():
            raise WorkspaceMountedError(f"{self._client.root} has been mounted")

    def _handle_daemon_request(self, request: requests.Request) -> Mapping[str, object]:
        match request:
            case requests.DshRequest():
                return handle_dsh_request(self._client, request.request)
            case requests.NoticeRequest():
                return self._client.send_request(request.op, session=request.session)
            case requests.SessionBeginRequest():
                with self._open_workspace() as workspace:
                    SessionRegistry(workspace).register_session(request, None)
            case requests.TurnBeginRequest():
                self._sessions_in_turn.discard(request.session)
                with self._open_workspace() as workspace, self._resume_turn(workspace, request.session) as turn:
                    turn.registry.begin_turn(turn.session, request.label)
                self._sessions_in_turn.add(request.session)
            case requests.EditBeginRequest():
                with self._open_workspace() as workspace, self._resume_turn(workspace, request.session) as turn:
                    turn.registry.begin_call(turn.session, ToolCall(request.call, request.tool, request.summary))
                    self._edits.begin_edit(workspace, turn.registry, turn.session, request)
                self._sessions_in_turn.add(request.session)
            case requests.EditEndRequest():
                with self._open_workspace() as workspace:
                    self._edits.end_edit(workspace, request)
            case requests.TurnEndRequest():
                with self._open_workspace() as workspace:
                    with self._resume_turn(workspace, request.session) as turn:
                        turn.registry.end_turn(turn.session, str(request.ref))
                    self._sessions_in_turn.discard(request.session)
                    workspace.store.checkpoint()
                    enforce_limits(workspace, load_config(workspace.store.directory))
        return {}

    @contextlib.contextmanager
    def _resume_turn(self, workspace: OpenWorkspace, session_name: str) -> Iterator[_TurnContext]:
        """Reopen the turn of the session `session_name`, if it is in one. End its open turn on exit."""
        registry = SessionRegistry(workspace)
        identity = requests.SessionBeginRequest(v=framing.PROTOCOL_VERSION, session=session_name)
        session = registry.register_session(identity, None)
        if session_name in self._sessions_in_turn:
            with workspace.store.database.read() as transaction:
                session.open_turn = transaction.turns.find(session.record.last_turn)
        try:
            yield _TurnContext(registry, session)
        finally:
            registry.end_turn(session)

    @contextlib.contextmanager
    def _open_workspace(self) -> Iterator[OpenWorkspace]:
        """Wait for a command that has the store open, but not for a daemon. Sync the store on exit."""
        deadline = time.monotonic() + _STORE_BUSY_TIMEOUT_SECONDS
        while True:
            try:
                workspace = OpenWorkspace.open(self._client.store, self._client.root)
                break
            except StoreBusyError:
                self._require_unmounted()
                if time.monotonic() > deadline:
                    raise
                time.sleep(_STORE_BUSY_POLL_SECONDS)
        with contextlib.closing(workspace):
            yield workspace
            workspace.recorder.flush()
            workspace.store.sync()


class _TurnContext(NamedTuple):
    registry: SessionRegistry
    session: ActiveSession


def main(root: str, store: str) -> None:
    """Serve requests until standard input closes."""
    edit_recorder = EditRecorder(Client(root, store))
    for line in sys.stdin.buffer:
        message = json.loads(line)
        try:
            with translate_os_errors(message["op"]):
                reply_line = framing.encode_result(edit_recorder.handle_message(message))
        except TurnbackError as error:
            reply_line = framing.encode_error(error)
        try:
            sys.stdout.buffer.write(reply_line)
            sys.stdout.buffer.flush()
        except BrokenPipeError:  # dsh has exited
            os._exit(0)


if __name__ == "__main__":
    main(*sys.argv[1:])
