"""The requests that begin or end a session, a turn or a tool call."""

import logging

import trio

from turnback.daemon.attribution import Attribution
from turnback.daemon.command_steps import CommandTracker
from turnback.daemon.locks import DaemonLocks
from turnback.daemon.sessions import ActiveSession, SessionRegistry, ToolCall
from turnback.processes import mount_users
from turnback.processes.process_cache import ProcessInfo
from turnback.processes.session_processes import append_turn_boundaries
from turnback.protocol import replies, requests
from turnback.protocol.errors import SyncFailedError
from turnback.service.workspace import OpenWorkspace
from turnback.store.errors import TurnbackError
from turnback.store.linux.files import NO_SPACE_ERRNOS
from turnback.workspaces import shims
lazy from turnback.daemon.seccomp.capture import SeccompCapture
lazy from turnback.overlayfs.mount import Mount

logger = logging.getLogger(__name__)

# The number of files that are hashed before a boundary returns. Background maintenance hashes the rest.
POST_IMAGE_BATCH_SIZE = 32


class BoundaryHandler:
    """When a boundary returns, every earlier write is in an earlier step, and the mount shows out-of-band changes."""

    def __init__(
        self,
        workspace: OpenWorkspace,
        capture: Mount | SeccompCapture,
        seccomp: SeccompCapture | None,
        registry: SessionRegistry,
        attribution: Attribution,
        locks: DaemonLocks,
    ) -> None:
        self._workspace = workspace
        self._capture = capture
        self._seccomp = seccomp
        self._registry = registry
        self._attribution = attribution
        self._locks = locks

    async def handle_boundary(self, request: requests.BoundaryRequest) -> replies.SyncedReply:
        """Apply `request`, and sync the store if it ends a turn."""
        process = await self._find_process(request)
        recorder = self._workspace.recorder
        async with self._locks.recorder:
            await self._capture.synchronize()
            session = self._registry.active_sessions.get(request.session)
            previous_turn = session.open_turn if session else None
            if isinstance(request, requests.SessionIdentityRequest):
                reply = self._apply_begin(request, process)
            else:
                reply = self._apply_end(request, session)
            if session := self._registry.active_sessions.get(request.session):
                append_turn_boundaries(self._workspace.store.directory, session.name, session)
            self._attribution.invalidate_steps()
            recorder.post_images.read_pending(POST_IMAGE_BATCH_SIZE)
            recorder.flush()
        if self._seccomp:  # without the recorder lock, since reclaiming space takes the database lock
            await self._seccomp.save_open_files()
        logger.debug("boundary %s, session %r: %s", request.op, request.session, reply)
        has_ended_turn = previous_turn is not None and previous_turn.end_seq != 0
        is_sync_retry = isinstance(request, requests.TurnEndRequest) and self._workspace.store.sync_failure is not None
        if has_ended_turn or is_sync_retry:
            await self._sync_store(request, reply)
        return reply

    async def _find_process(self, request: requests.BoundaryRequest) -> ProcessInfo | None:
        if not isinstance(request, requests.SessionIdentityRequest) or request.pid is None:
            return None
        process = await self._attribution.find_process(request.pid)
        if process is None:
            message = f"there is no process {request.pid}; give the pid of the harness"
            raise TurnbackError(message, code="unknown_process")
        return process

    def _apply_begin(
        self, request: requests.SessionIdentityRequest, process: ProcessInfo | None
    ) -> replies.SyncedReply:
        session = self._register_session(request, process)
        match request:
            case requests.TurnBeginRequest():
                turn = self._registry.begin_turn(session, request.label, request.key)
                if request.command_steps:
                    session.command_tracker = session.command_tracker or CommandTracker()
            case requests.CallBeginRequest():
                call = ToolCall(request.call, request.tool, request.summary, request.in_process)
                turn = self._registry.begin_call(session, call)
            case _:
                return replies.SessionBeginReply(covered=session.is_covered)
        return replies.TurnBeginReply(covered=session.is_covered, turn=turn.number)

    def _register_session(self, request: requests.SessionIdentityRequest, process: ProcessInfo | None) -> ActiveSession:
        existing_session = self._registry.active_sessions.get(request.session)
        previous_root = existing_session.root_process if existing_session else None
        session = self._registry.register_session(request, process)
        # A process that is on the mount stays on it, so /proc need not be read at every boundary.
        if request.pid is not None and (session.root_process != previous_root or not session.is_covered):
            session.is_covered = self._is_process_covered(request.pid)
        return session

    def _is_process_covered(self, pid: int) -> bool:
        if self._seccomp:
            return shims.is_filtered(pid, str(self._workspace.store.directory))
        return not mount_users.is_bypassing_mount(pid, self._workspace.path)

    def _apply_end(self, request: requests.BoundaryRequest, session: ActiveSession | None) -> replies.SyncedReply:
        match request:
            case requests.TurnEndRequest():
                turn = self._registry.end_turn(session, str(request.ref)) if session else None
                return replies.TurnEndReply(turn=turn.number if turn else None)
            case requests.CallEndRequest() if session:
                self._registry.end_call(session, request.call)
            case requests.SessionEndRequest() if session:
                self._registry.end_session(session)
        return {}

    async def _sync_store(self, request: requests.BoundaryRequest, reply: replies.SyncedReply) -> None:
        """A failure fails only `turn_end`, whose purpose is durability. A full disk must not stop the harness."""
        failure = await trio.to_thread.run_sync(self._workspace.sync_store)
        if failure is None:
            return
        if isinstance(request, requests.TurnEndRequest) and failure.errno not in NO_SPACE_ERRNOS:
            remedy = ", and unmount and mount to clear this error" if failure.is_permanent else ""
            raise SyncFailedError(f"the turn has ended, but {failure.message}{remedy}")
        reply["sync_error"] = failure.message
