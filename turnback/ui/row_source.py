"""Which rows the timeline shows: the log with its expanded turns, a filtered log, or one path's history."""

import asyncio
import os

from turnback.protocol.points import PointName
from turnback.protocol.replies import CheckpointEntry
from turnback.store.errors import TurnbackError
from turnback.text import escape_control_characters
from turnback.ui import rows
from turnback.ui.connection import TimelineClient
from turnback.ui.log_cache import LogCache
from turnback.ui.rows import Row

_MAX_HISTORY_ROWS = 5000
_NOT_A_PATH_CODES = ("unknown_path", "bad_request")


class RowSource:
    """Call `refresh_rows` after changing `filter_text`, `history_path` or `expanded_turns`. Calls must not overlap."""

    def __init__(self, client: TimelineClient, session: str | None) -> None:
        self._client = client
        self.log_cache = LogCache(client, session)
        self.filter_text = ""
        self.history_path: str | None = None
        self.expanded_turns: set[int] = set()
        self._checkpoints: list[CheckpointEntry] = []
        self._step_rows: list[Row] = []
        self._selected_rows: list[Row] | None = None  # of a filter or a history, which replace the cached log

    @property
    def title(self) -> str:
        session = self.log_cache.session
        title = "Turns" if self.history_path is None else f"History of {self.history_path}"
        if session is not None:
            title += f" of {session}" if self.history_path is None else f" in {session}"
        if self.filter_text and self.history_path is None:
            title += f" matching {self.filter_text}"
        return escape_control_characters(title)

    @property
    def has_older_rows(self) -> bool:
        return self._selected_rows is None and self.log_cache.has_older_turns

    def list_rows(self) -> list[Row]:
        """Return the rows that the latest refresh fetched, newest first."""
        shown_rows = self._selected_rows
        if shown_rows is None:
            shown_rows = self.log_cache.list_rows()
            turn_rows = sorted((row for row in shown_rows if row.kind == "turn"), key=lambda row: row.key)
            shown_rows += self._step_rows + rows.build_checkpoint_rows(self._checkpoints, turn_rows)
        return sorted(shown_rows, key=lambda row: row.key, reverse=True)

    async def refresh_rows(self) -> None:
        """Fetch all that `list_rows` needs."""
        if self.history_path is not None:
            self._selected_rows = await asyncio.to_thread(self._fetch_history, self.history_path)
        elif self.filter_text:
            self._selected_rows = await asyncio.to_thread(self._fetch_matching_rows, self.filter_text)
        else:
            await self.log_cache.fetch_newest_turns()
            self._checkpoints = (await asyncio.to_thread(self._client.list_checkpoints))["checkpoints"]
            self._step_rows = await asyncio.to_thread(self._fetch_step_rows, set(self.expanded_turns))
            self._selected_rows = None

    def _fetch_step_rows(self, turn_numbers: set[int]) -> list[Row]:
        logs = (self._client.get_log(limit=1, before=number + 1, counts=False, steps=True) for number in turn_numbers)
        return [
            row
            for log in logs
            for turn in log["turns"]
            if turn["turn"] in turn_numbers
            for row in rows.build_step_rows(turn, self._client.root)
        ]

    def _fetch_history(self, path: str) -> list[Row]:
        return rows.build_change_rows(
            self._client.get_path_log([path], session=self.log_cache.session, limit=_MAX_HISTORY_ROWS), path
        )

    def _fetch_matching_rows(self, text: str) -> list[Row]:
        """A row matches if it shows `text`, or changed the path `text`. A matching step is shown below its turn."""
        points = self._find_changing_points(text)
        log = self._client.get_log(session=self.log_cache.session, steps=True)

        def is_matching(row: Row) -> bool:
            return row.point in points or text.casefold() in f"{row.origin} {row.label}".casefold()

        matching_rows = []
        for turn in log["turns"]:
            turn_row = rows.build_turn_row(turn, log["short_sessions"])
            step_rows = rows.build_step_rows(turn, self._client.root)
            matching_steps = list(filter(is_matching, step_rows))
            if matching_steps or is_matching(turn_row):
                matching_rows += [turn_row, *(step_rows if turn["turn"] in self.expanded_turns else matching_steps)]
        other_rows = [rows.build_restore_row(restore, log["short_sessions"]) for restore in log["restores"]]
        return matching_rows + list(filter(is_matching, [*other_rows, *map(rows.build_outside_row, log["outside"])]))

    def _find_changing_points(self, text: str) -> set[PointName]:
        try:
            return {change["point"] for change in self._client.get_path_log([os.path.normpath(text)])["changes"]}
        except TurnbackError as error:
            if error.code not in _NOT_A_PATH_CODES:
                raise
            return set()
