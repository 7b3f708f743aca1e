"""Errors of the protocol and its clients. Each `code` is stable; the messages may change."""

from turnback.store.errors import TurnbackError


class BadRequestError(TurnbackError):
    """A request is malformed, or its fields are invalid."""

    code = "bad_request"


class InternalError(TurnbackError):
    """A request handler raised an unexpected exception."""

    code = "internal_error"


class SyncFailedError(TurnbackError):
    """The store could not be written to stable storage, so a power loss may lose recent history."""

    code = "sync_failed"


class CallerOwnedError(TurnbackError):
    """A process that `session` owns has asked to destroy history."""

    code = "caller_owned"

    def __init__(self, session: str) -> None:
        super().__init__(
            f"this process belongs to session {session}, and a session cannot destroy history; "
            "the user can run the command in a terminal of their own (after a bare `turn begin`, end that turn first)"
        )
        self.session = session


class NotAWorkspaceError(TurnbackError):
    """No workspace contains the directory."""

    code = "not_a_workspace"


class NotMountedError(TurnbackError):
    """No daemon listens on the workspace's socket."""

    code = "not_mounted"


class SandboxedError(TurnbackError):
    """This process may not connect to the daemon's socket, or cannot see or write the store."""

    code = "sandboxed"

    def __init__(self, problem: str) -> None:
        super().__init__(
            f"{problem}, as happens in an agent's sandbox; "
            "use turnback's MCP tools (list_turns, diff_turn, rollback_files, restore_turn, undo_turn, redo_turn), "
            "or run this command in a terminal outside the sandbox"
        )


class MountRefusedError(TurnbackError):
    """A directory cannot be mounted safely."""

    code = "mount_refused"


class MountUnavailableError(MountRefusedError):
    """A directory cannot be mounted now, but seccomp can record it. `reason` is the message without the remedy."""

    def __init__(self, reason: str, remedy: str) -> None:
        super().__init__(f"{reason}; {remedy}")
        self.reason = reason


class MountBusyError(TurnbackError):
    """Processes that use the mount prevent unmounting."""

    code = "mount_busy"


class ConnectionLostError(TurnbackError):
    """The daemon closed the connection before the reply was complete."""

    code = "connection_lost"

    def __init__(self) -> None:
        super().__init__("the turnback daemon stopped before it replied; run `turnback status`")
