"""Errors that abort a restore or a query. Problems with a single path are `reasons`, and abort nothing."""

import os

from turnback.store.errors import TurnbackError
lazy from turnback.restore.reasons import Reason


class UnknownSessionError(TurnbackError):
    """The store has no session named `session`."""

    code = "unknown_session"

    def __init__(self, session: str) -> None:
        super().__init__(f"there is no session {session!r}; `turnback log` lists the sessions")
        self.session = session


class UnknownTurnError(TurnbackError):
    """The store has no turn numbered `turn`."""

    code = "unknown_turn"

    def __init__(self, turn: int) -> None:
        super().__init__(f"there is no turn {turn}; `turnback log` lists the turns")
        self.turn = turn


class TurnNotInSessionError(TurnbackError):
    """`turn` exists, but is not in the lineage of `session`."""

    code = "turn_not_in_session"

    def __init__(self, turn: int, session: str) -> None:
        super().__init__(f"turn {turn} is not in the history of session {session}; `turnback log` lists its turns")
        self.turn = turn
        self.session = session


class PointWithoutChangesError(TurnbackError):
    """The command needs a turn or a step, but `name` is a checkpoint or the start."""

    code = "not_a_turn"

    def __init__(self, name: str, description: str) -> None:
        super().__init__(f"{description} has no changes of its own; `turnback restore {name}` returns to it")
        self.name = name


class TurnEvictedError(TurnbackError):
    """Retention has evicted `turn`. `oldest_turn` is the next turn that is retained."""

    code = "turn_evicted"

    def __init__(self, turn: int, oldest_turn: int) -> None:
        super().__init__(f"turn {turn} is no longer retained; the oldest reachable turn is {oldest_turn}")
        self.turn = turn
        self.oldest_turn = oldest_turn


class HistoryEvictedError(TurnbackError):
    """Retention has evicted records that the request needs. `oldest_turn` is the oldest reachable turn, if any."""

    code = "history_evicted"

    def __init__(self, oldest_turn: int | None) -> None:
        remedy = "no turn is reachable" if oldest_turn is None else f"the oldest reachable turn is {oldest_turn}"
        super().__init__(f"the requested history is no longer retained; {remedy}")
        self.oldest_turn = oldest_turn


class UnknownPathError(TurnbackError):
    """`path` does not exist, and no retained record shows that it ever did."""

    code = "unknown_path"

    def __init__(self, path: bytes) -> None:
        super().__init__(
            f"{os.fsdecode(path)!r} does not exist and has no history; `turnback diff --stat` lists the changed paths"
        )
        self.path = path


class ContentUnavailableError(TurnbackError):
    """A version's content is neither in the store nor in the workspace, because of `reason`."""

    code = "content_unavailable"

    def __init__(self, reason: Reason) -> None:
        super().__init__(reason.format_message())
        self.reason = reason


class ConcurrentModificationError(TurnbackError):
    """`path` changed out-of-band after the planner or the reader examined it."""

    code = "concurrent_modification"

    def __init__(self, path: bytes) -> None:
        super().__init__("it changed while it was being read; try again")
        self.path = path


class StaleHunkError(TurnbackError):
    """A selected hunk is not in the current plan."""

    code = "stale_hunk"

    def __init__(self) -> None:
        super().__init__("the files changed after their hunks were listed, so nothing was restored; choose again")


class FileTooLargeError(TurnbackError):
    """A file of `size_bytes` exceeds `limit_bytes`, the maximum for a patch."""

    code = "file_too_large"

    def __init__(self, size_bytes: int, limit_bytes: int) -> None:
        super().__init__(
            f"its size, {size_bytes:,} bytes, is larger than {limit_bytes >> 20} MiB; `turnback show` prints it"
        )
        self.size_bytes = size_bytes
        self.limit_bytes = limit_bytes
