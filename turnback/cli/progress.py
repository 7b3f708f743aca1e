"""The command line's client: it shows a progress bar for a slow request, and prints the warnings in a reply."""

import contextlib
import sys
import time
from typing import Any, Self, override
lazy import threading

lazy from rich.console import Console
lazy from rich.progress import Progress

from turnback.cli import output
from turnback.client.client import Client
from turnback.formatting.units import format_timestamp
from turnback.protocol.errors import ConnectionLostError
from turnback.protocol.framing import JsonObject, ProgressCallback
from turnback.store.errors import TurnbackError

_DISPLAY_DELAY_SECONDS = 0.3
_REFRESH_INTERVAL_SECONDS = 0.1
_NOTE_DELAY_SECONDS = 2.0
_LABELS_BY_OPERATION = frozendict(
    dict.fromkeys(("restore", "undo", "redo", "revert", "rollback"), "Restoring"),
    gc="Collecting",
    check="Checking",
    purge="Purging",
)


class InteractiveClient(Client):
    """A client that reports progress and warnings on stderr, and accepts a unique prefix of a session's name."""

    @override
    def send_request(self, op: str, *, on_progress: ProgressCallback | None = None, **fields: Any) -> JsonObject:
        try:
            return self._send_with_reports(op, on_progress, fields)
        except TurnbackError as error:
            if error.code != "unknown_session" or not (names := self.find_sessions(fields["session"])["sessions"]):
                raise
        if len(names) > 1:
            message = (
                f"the session prefix {fields['session']!r} is ambiguous: {names[-1]} and {names[-2]} start with it"
            )
            raise TurnbackError(f"{message}; give more of the name", code="ambiguous_session")
        return self._send_with_reports(op, on_progress, fields | {"session": names[0]})

    def _send_with_reports(self, op: str, on_progress: ProgressCallback | None, fields: JsonObject) -> JsonObject:
        try:
            if op in _LABELS_BY_OPERATION and output.is_terminal(sys.stderr):
                with ProgressBar(_LABELS_BY_OPERATION[op]) as progress_bar:
                    reply = super().send_request(op, on_progress=progress_bar.set_progress, **fields)
            elif on_progress is None and op not in _LABELS_BY_OPERATION:  # only crash recovery reports any
                with CompletionProgress() as progress:
                    reply = super().send_request(op, on_progress=progress.set_progress, **fields)
            else:
                reply = super().send_request(op, on_progress=on_progress, **fields)
        except ConnectionError as error:  # `main` would take a BrokenPipeError for a closed stdout
            raise ConnectionLostError from error
        if crash_time := reply.get("stopped"):
            output.print_warning(
                f"recording had stopped at {format_timestamp(crash_time)}, when the daemon died. "
                "Earlier history is safe; changes made while unmounted were not recorded."
            )
        if op != "status" and reply.get("sync_error"):  # in `status` it is part of the result
            output.print_warning(reply["sync_error"])
        return reply


class CompletionProgress(contextlib.ExitStack):
    """Shows the completion of large pre-images once it reports progress: as a bar, or without a terminal as a note."""

    def __init__(self) -> None:
        super().__init__()
        self._progress_bar: ProgressBar | None = None
        self._note_time: float | None = time.monotonic() + _NOTE_DELAY_SECONDS

    def set_progress(self, completed_count: int, total_count: int) -> None:
        """Display the counts."""
        if output.is_terminal(sys.stderr):
            self._progress_bar = self._progress_bar or self.enter_context(ProgressBar("Saving large files"))
            self._progress_bar.set_progress(completed_count, total_count)
        elif self._note_time is not None and time.monotonic() > self._note_time:
            self._note_time = None
            output.print_note(f"Saving the history of large files: {completed_count / max(total_count, 1):.0%} done.")


class ProgressBar:
    """A context manager that draws a bar on stderr if its block outlasts `_DISPLAY_DELAY_SECONDS`.

    It draws on its own thread, so that it also appears while a request reports no progress, as during planning.
    """

    def __init__(self, label: str) -> None:
        self._label = label
        self._completed_count = 0
        self._total_count: int | None = None
        self._finished = threading.Event()
        self._thread = threading.Thread(target=self._draw_until_finished)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *exception_info: object) -> None:
        self._finished.set()
        self._thread.join()

    def set_progress(self, completed_count: int, total_count: int) -> None:
        """Set the counts that the next refresh displays."""
        self._completed_count = completed_count
        self._total_count = total_count

    def _draw_until_finished(self) -> None:
        if self._finished.wait(_DISPLAY_DELAY_SECONDS):
            return
        with Progress(console=Console(stderr=True), transient=True) as display:
            task_id = display.add_task(self._label, total=None)
            while not self._finished.wait(_REFRESH_INTERVAL_SECONDS):
                display.update(task_id, completed=self._completed_count, total=self._total_count)
