"""The UI's client: it reports warnings through a callback, because stderr is the screen."""

from collections.abc import Callable
from typing import Any, override

from turnback.client.client import Client
from turnback.client.operations import BaseClient
from turnback.formatting.units import format_timestamp
from turnback.protocol.framing import JsonObject, ProgressCallback
from turnback.store.errors import TurnbackError


class TimelineClient(BaseClient):
    """Wraps `client`, and raises only TurnbackError. The callbacks run on the thread that sends the request."""

    def __init__(
        self, client: Client, on_warning: Callable[[str], None], on_progress: ProgressCallback | None = None
    ) -> None:
        self._client = client
        self.root = client.root
        self._on_warning = on_warning
        self._on_progress = on_progress

    def copy_with_progress(self, on_progress: ProgressCallback) -> TimelineClient:
        """Return a client that passes the progress of each request to `on_progress`."""
        return TimelineClient(self._client, self._on_warning, on_progress)

    @override
    def send_request(self, op: str, *, on_progress: ProgressCallback | None = None, **fields: Any) -> JsonObject:
        try:
            reply = self._client.send_request(op, on_progress=on_progress or self._on_progress, **fields)
        except OSError as error:
            raise TurnbackError(f"cannot access the history of {self._client.root}: {error}") from error
        if crash_time := reply.get("stopped"):
            self._on_warning(
                f"Recording stopped at {format_timestamp(crash_time)}; changes made while unmounted are not recorded."
            )
        if op != "status" and reply.get("sync_error"):  # the status bar shows that of `status`
            self._on_warning(reply["sync_error"])
        return reply
