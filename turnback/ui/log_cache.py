"""The fetched part of the log: the newest page of turns, and older pages on demand."""

import asyncio

from turnback.client.operations import BaseClient
from turnback.protocol.replies import LogReply
from turnback.ui import rows
from turnback.ui.rows import Row, RowKey

PAGE_TURN_COUNT = 200


class LogCache:
    """The turns and restores of `session`, or of all sessions if it is None. Fetches must not overlap."""

    def __init__(self, client: BaseClient, session: str | None) -> None:
        self._client = client
        self.session = session
        self.has_older_turns = False
        self._turns: dict[int, Row] = {}
        self._other_rows: dict[RowKey, Row] = {}  # restores and outside changes

    def list_rows(self) -> list[Row]:
        """Return the cached rows, in no particular order."""
        return [*self._turns.values(), *self._other_rows.values()]

    async def fetch_newest_turns(self) -> None:
        """Fetch the newest page again, and the cached older turns only if they may have changed."""
        page = await self._fetch_page(limit=PAGE_TURN_COUNT)
        if len(self._turns) > PAGE_TURN_COUNT and page["more"]:
            if self._can_merge_page(page):
                await self._merge_newest_page(page)
                return
            page = await self._fetch_page(limit=page["turns"][-1]["turn"] - min(self._turns) + 1)
        self._turns.clear()
        self._other_rows.clear()
        self._add_page(page)
        self.has_older_turns = page["more"]

    async def fetch_older_turns(self, limit: int | None) -> None:
        """Fetch up to `limit` turns before the oldest cached one, or all of them if `limit` is None."""
        if self.has_older_turns:
            page = await self._fetch_page(limit=limit, before=min(self._turns))
            self._add_page(page)
            self.has_older_turns = page["more"]

    def _can_merge_page(self, page: LogReply) -> bool:
        """A restore may change `undone` in any older turn, and a page that does not overlap would leave a gap."""
        has_new_restore = any(self._other_rows.get(row.key) != row for row in _build_restore_rows(page))
        return not has_new_restore and page["turns"][0]["turn"] <= max(self._turns)

    async def _merge_newest_page(self, page: LogReply) -> None:
        self._add_page(page)
        first_number = page["turns"][0]["turn"]
        older_open_numbers = [number for number, turn in self._turns.items() if number < first_number and turn.is_open]
        for number in older_open_numbers:
            self._add_page(await self._fetch_page(limit=1, before=number + 1))

    async def _fetch_page(self, *, limit: int | None, before: int | None = None) -> LogReply:
        return await asyncio.to_thread(self._client.get_log, session=self.session, limit=limit, before=before)

    def _add_page(self, page: LogReply) -> None:
        self._turns.update((turn["turn"], rows.build_turn_row(turn, page["short_sessions"])) for turn in page["turns"])
        other_rows = [*_build_restore_rows(page), *map(rows.build_outside_row, page["outside"])]
        self._other_rows.update((row.key, row) for row in other_rows)


def _build_restore_rows(page: LogReply) -> list[Row]:
    return [rows.build_restore_row(restore, page["short_sessions"]) for restore in page["restores"]]
