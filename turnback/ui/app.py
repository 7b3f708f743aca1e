"""The main screen: the turns, the selected turn's files, and the selected file's diff."""

import asyncio
import os
import time
from typing import ClassVar, override

from rich.text import Text
from textual import work
from textual.app import App, ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Horizontal
from textual.widgets import Footer, Static

from turnback.client.client import Client
from turnback.formatting.path_list import PathGroup, build_change_rows, format_counts, group_rows
from turnback.protocol.points import PointName
from turnback.store.errors import TurnbackError
from turnback.text import escape_control_characters, pluralize
from turnback.ui import rendering
from turnback.ui.connection import TimelineClient
from turnback.ui.help_screen import HelpScreen
from turnback.ui.log_cache import PAGE_TURN_COUNT
from turnback.ui.plan_screen import PlanScreen, RestoreCommand
from turnback.ui.prompt_screen import PromptScreen
from turnback.ui.rendering import GREY, RED, Line
from turnback.ui.row_source import RowSource
from turnback.ui.rows import Row
from turnback.ui.widgets import SelectableList, VirtualList

_MOUNTED_POLL_SECONDS = 0.5
_UNMOUNTED_POLL_SECONDS = 2  # each request then opens the store
_MIN_IDLE_TO_BUSY_RATIO = 3  # polling a large turn must leave most of the daemon's time to the agent
_DEBOUNCE_SECONDS = 0.05  # while an arrow key repeats, only the final row is requested
_WARNING_TIMEOUT_SECONDS = 60
_PREFETCH_THRESHOLD_ROWS = PAGE_TURN_COUNT // 4
_TITLES_BY_ROW_KIND = frozendict(
    turn="Turn", step="Step", restore="Restore", outside="Outside", checkpoint="Since", change="Step"
)


def run_timeline(client: Client) -> None:
    """Run the UI on the terminal until the user quits."""
    TimelineApp(client).run()


class TurnList(SelectableList[Row]):
    """The list of turns and restores. `End` first fetches all older turns."""

    BINDINGS: ClassVar[list[BindingType]] = [Binding("end", "app.select_oldest_turn", show=False)]


class TimelineApp(App[None]):
    """The timeline of the workspace that `client` addresses, mounted or not."""

    ENABLE_COMMAND_PALETTE = False
    TITLE = "turnback"
    CSS = """
    #status { height: 1; padding: 0 1; background: $panel; }
    #top { height: 2fr; }
    #turns { width: 3fr; }
    #files { width: 2fr; }
    #diff { height: 3fr; }
    .narrow #top { layout: vertical; height: 5fr; }
    .narrow #turns { width: 1fr; height: 4fr; }
    .narrow #files { width: 1fr; height: 3fr; }
    """
    HORIZONTAL_BREAKPOINTS = [(0, "narrow"), (110, "wide")]  # noqa: RUF012
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("r", "plan_point('restore')", "Restore", tooltip="Restore to the end of the row"),
        Binding("b", "plan_point('before')", "Restore to just before the row", show=False),
        Binding("v", "plan_point('revert')", "Revert", tooltip="Revert the row, and keep later ones"),
        Binding("0", "plan_session_start", "Restore to the session's start", show=False),
        Binding("u", "plan_operation('undo')", "Undo"),
        Binding("U", "plan_operation('redo')", "Redo"),
        Binding("e", "toggle_steps", "Steps", tooltip="Expand or collapse the turn's steps"),
        Binding("h", "show_history", "History", tooltip="Show the file's history"),
        Binding("slash", "filter_rows", "Filter", tooltip="Filter by text or path"),
        Binding("escape", "leave_view", "Leave the history or filter", show=False),
        Binding("l", "show_blame", "Blame the file's lines", show=False),
        Binding("c", "create_checkpoint", "Set a checkpoint", show=False),
        Binding("x", "export_row", "Export the row for `git am`", show=False),
        Binding("space", "toggle_mark", "Mark the file, to restore only marked ones", show=False),
        Binding("s", "toggle_session_filter", "This session only", show=False),
        Binding("question_mark", "show_help", "Keys"),
        Binding("q", "quit", "Quit"),
        Binding("enter", "focus_next", "Go to the next pane", show=False),
    ]

    def __init__(self, client: Client) -> None:
        super().__init__()
        self._client = TimelineClient(client, self._show_warning)
        self.row_source = RowSource(self._client, None)
        self._log_lock = asyncio.Lock()  # serialises the fetches of `row_source`
        self._status_bar = Static(id="status")
        self.turn_list = TurnList(rendering.render_row, id="turns")
        self.file_list = SelectableList(self._render_file_row, id="files")
        self.diff_view = VirtualList(rendering.render_line, id="diff")
        self.marked_paths: set[str] = set()
        self._selected_row: Row | None = None  # the row that `file_list` and `diff_view` describe
        self._diff_key: tuple[PointName, str] | None = None  # the point and path in `diff_view`

    @override
    def compose(self) -> ComposeResult:
        yield self._status_bar
        with Horizontal(id="top"):
            yield self.turn_list
            yield self.file_list
        yield self.diff_view
        yield Footer(compact=True)

    def on_mount(self) -> None:
        self.turn_list.focus()
        self._poll_status()

    @override
    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool | None:
        if self.screen.is_modal:
            return action == "quit"
        needs_row = action in ("plan_point", "plan_session_start", "toggle_mark", "toggle_steps", "export_row")
        return None if needs_row and self._selected_row is None else True  # None dims the key in the footer

    def _is_selected_row_open(self) -> bool:
        return self._selected_row is not None and self._selected_row.is_open

    def _show_warning(self, message: str) -> None:
        """Runs on a request's thread; `notify` is thread-safe."""
        text = escape_control_characters(message)
        self.notify(text, severity="warning", timeout=_WARNING_TIMEOUT_SECONDS, markup=False)

    def _show_error(self, error: Exception) -> None:
        self.notify(escape_control_characters(str(error)), severity="error", markup=False)

    @work(group="status")
    async def _poll_status(self) -> None:
        displayed_log_version = None
        interval_seconds = _MOUNTED_POLL_SECONDS
        while True:
            start_time = time.monotonic()
            try:
                status = await asyncio.to_thread(self._client.get_status)
                self._status_bar.update(rendering.render_status(status))
                interval_seconds = _MOUNTED_POLL_SECONDS if status["pid"] else _UNMOUNTED_POLL_SECONDS
                log_version = (status["position"], status["turns"], status["open_turns"])
                if log_version != displayed_log_version:
                    await self._refresh_turns()
                    displayed_log_version = log_version
                elif self._is_selected_row_open():
                    self._load_diff()  # a second write to a file adds no record, so `position` does not change
            except TurnbackError as error:
                self._status_bar.update(rendering.render_error(error))
            # A new request cancels the pending one, so during an active turn a slow reply would never be displayed.
            while any(worker.group in ("files", "diff") and not worker.is_finished for worker in self.workers):
                await asyncio.sleep(_DEBOUNCE_SECONDS)
            busy_seconds = time.monotonic() - start_time
            await asyncio.sleep(max(interval_seconds, _MIN_IDLE_TO_BUSY_RATIO * busy_seconds))

    async def _refresh_turns(self) -> None:
        async with self._log_lock:
            await self.row_source.refresh_rows()
            self._show_turns()
        if self._is_selected_row_open():
            self._load_files()

    def _show_turns(self) -> None:
        rows = self.row_source.list_rows()
        selected_row = self.turn_list.selected_item
        follows_newest = self.turn_list.cursor == 0 and self.turn_list.has_focus and not self.marked_paths
        cursor = 0 if selected_row is None or follows_newest else sum(row.key > selected_row.key for row in rows)
        self.turn_list.set_items_and_cursor(rows, cursor)
        self.turn_list.border_title = Text(self.row_source.title)
        if not rows:
            is_filtered = self.row_source.filter_text or self.row_source.history_path
            message = (
                "Nothing matches. Esc returns."
                if is_filtered
                else "No turns yet. `turnback run -- COMMAND` records one."
            )
            self._show_diff([Line(message, GREY)])

    @work(group="log")
    async def _load_older_turns(self, limit: int | None) -> None:
        """If `limit` is None, load all of them and select the oldest."""
        try:
            async with self._log_lock:
                await self.row_source.log_cache.fetch_older_turns(limit)
                self._show_turns()
        except TurnbackError as error:
            self._show_error(error)
        if limit is None:
            self.turn_list.action_move_to_last()

    def action_select_oldest_turn(self) -> None:
        self._load_older_turns(None)

    @work(group="log")
    async def _reload_rows(self) -> None:
        try:
            await self._refresh_turns()
        except TurnbackError as error:
            self._show_error(error)

    def action_toggle_session_filter(self) -> None:
        session = None
        if self.row_source.log_cache.session is None and self._selected_row is not None:
            session = self._selected_row.session
        self.row_source = RowSource(self._client, session)
        self._reload_rows()

    def action_toggle_steps(self) -> None:
        if (row := self._selected_row) and row.kind in ("turn", "step"):
            self.row_source.expanded_turns ^= {row.key[0]}
            self.turn_list.set_cursor(sum(other.key > (row.key[0], 0, 1, 0) for other in self.turn_list.items))
            self._reload_rows()

    @work
    async def action_filter_rows(self) -> None:
        text = await self.push_screen_wait(PromptScreen("Filter by text or path", self.row_source.filter_text))
        if text is not None:
            self._set_view(text, None)

    def action_show_history(self) -> None:
        if group := self.file_list.selected_item:
            self._set_view(self.row_source.filter_text, group.path.removesuffix("/"))

    def action_leave_view(self) -> None:
        """Return from a file's history to the filtered turns, and from those to all."""
        if self.row_source.history_path is not None or self.row_source.filter_text:
            self._set_view(self.row_source.filter_text if self.row_source.history_path else "", None)

    def _set_view(self, filter_text: str, history_path: str | None) -> None:
        self.row_source.filter_text = filter_text
        self.row_source.history_path = history_path
        self.turn_list.set_items_and_cursor([], 0)
        self.turn_list.focus()
        self._reload_rows()

    @work
    async def action_create_checkpoint(self) -> None:
        if name := await self.push_screen_wait(PromptScreen("Name the present moment")):
            try:
                await asyncio.to_thread(self._client.create_checkpoint, name)
            except TurnbackError as error:
                self._show_error(error)
            self._reload_rows()

    @work
    async def action_export_row(self) -> None:
        row = self._selected_row
        if row is None or not (
            path := await self.push_screen_wait(PromptScreen("Export for `git am` to the new file"))
        ):
            return
        try:
            reply = await asyncio.to_thread(self._client.export_turns, turn=row.point)
            with open(os.path.expanduser(path), "xb") as mbox_file:
                mbox_file.write(reply["mbox"].encode(errors="surrogateescape"))
        except (TurnbackError, OSError, ValueError) as error:
            self._show_error(error)
        else:
            self.notify(f"Exported {pluralize(reply['commits'], 'commit')}.")

    def on_selectable_list_cursor_moved(self, message: SelectableList.CursorMoved) -> None:
        if message.source is self.file_list:
            self._load_diff()
            return
        is_near_end = len(self.turn_list.items) - self.turn_list.cursor < _PREFETCH_THRESHOLD_ROWS
        if is_near_end and self.row_source.has_older_rows and not self._log_lock.locked():
            self._load_older_turns(PAGE_TURN_COUNT)
        self._select_row(self.turn_list.selected_item)

    def _select_row(self, row: Row | None) -> None:
        previous_row = self._selected_row
        if row == previous_row:
            return
        self._selected_row = row
        # With an equal key, only the fields of the same row were updated, and the marks remain valid.
        if row is None or previous_row is None or row.key != previous_row.key:
            self.marked_paths.clear()
            self.file_list.border_title = ""
            self.file_list.border_subtitle = ""
            self.file_list.set_items_and_cursor([], 0)
            self._show_diff([])
            self.refresh_bindings()
        self._load_files()

    @work(group="files", exclusive=True)
    async def _load_files(self) -> None:
        await asyncio.sleep(_DEBOUNCE_SECONDS)
        row = self._selected_row
        if row is None:
            return
        try:
            reply = await asyncio.to_thread(
                self._client.get_changes, turn=row.point, paths=[row.path] if row.path else None
            )
        except TurnbackError as error:
            self._show_diff([Line(str(error), RED)])
            return
        rows = build_change_rows(reply["changes"])
        groups = group_rows(rows)
        self.file_list.border_title = Text(
            f"{_TITLES_BY_ROW_KIND[row.kind]} {row.point}: {format_counts(rows) or 'no changes'}"
        )
        self.file_list.set_items_and_cursor(groups, _choose_file_cursor(groups, self.file_list.selected_item))
        if not groups:
            self._show_diff([])

    @work(group="diff", exclusive=True)
    async def _load_diff(self) -> None:
        await asyncio.sleep(_DEBOUNCE_SECONDS)
        row = self._selected_row
        group = self.file_list.selected_item
        if row is None or group is None:
            return
        if _is_single_file(group):
            try:
                reply = await asyncio.to_thread(self._client.get_diff, turn=row.point, paths=[group.path])
                lines = rendering.build_patch_lines(reply)
            except TurnbackError as error:
                lines = [Line(str(error), RED)]
        else:
            lines = [rendering.build_group_line(PathGroup(path_row.path, [path_row])) for path_row in group.rows]
        self._show_diff(lines, (row.point, group.path))

    @work(group="diff", exclusive=True)
    async def action_show_blame(self) -> None:
        if group := self.file_list.selected_item:
            try:
                lines = rendering.build_blame_lines(await asyncio.to_thread(self._client.get_blame, group.path))
            except TurnbackError as error:
                lines = [Line(str(error), RED)]
            self._show_diff(lines, ("", f"Blame of {group.path}"))

    def action_show_help(self) -> None:
        self.push_screen(HelpScreen(binding for binding in self.BINDINGS if isinstance(binding, Binding)))

    def _show_diff(self, lines: list[Line], diff_key: tuple[PointName, str] | None = None) -> None:
        """`diff_key` is the point and the path, or None for a message. An unchanged key retains the scroll offset."""
        self.diff_view.border_title = Text(escape_control_characters(diff_key[1])) if diff_key else None
        self.diff_view.set_items(lines, width=rendering.measure_width(lines))
        if diff_key != self._diff_key:
            self.diff_view.scroll_to(0, 0, animate=False)
        self._diff_key = diff_key

    def _render_file_row(self, group: PathGroup) -> Text:
        mark = "✓ " if group.path in self.marked_paths else "  "
        return Text(mark) + rendering.render_line(rendering.build_group_line(group))

    def action_toggle_mark(self) -> None:
        if group := self.file_list.selected_item:
            self.marked_paths ^= {group.path}
            self.file_list.border_subtitle = f"{len(self.marked_paths):,} marked" if self.marked_paths else ""
            self.file_list.action_move_rows(1)

    def action_plan_operation(self, op: str) -> None:
        self._show_plan(RestoreCommand(op, self.row_source.log_cache.session))

    def action_plan_point(self, command: str) -> None:
        """`command` is `restore`, `before` or `revert`. A file's history restores that file, whoever changed it."""
        if row := self._selected_row:
            op = "revert" if command == "revert" else "restore"
            paths = (row.path,) if row.path else self._get_marked_paths()
            session = self.row_source.log_cache.session
            all_actors = op == "restore" and row.kind in ("change", "outside")
            self._show_plan(RestoreCommand(op, session, row.point, paths, command == "before", all_actors))

    def action_plan_session_start(self) -> None:
        if (row := self._selected_row) and row.session:
            self._show_plan(RestoreCommand("restore", row.session, 0, self._get_marked_paths()))

    def _get_marked_paths(self) -> tuple[str, ...]:
        return tuple(sorted(path.removesuffix("/") for path in self.marked_paths))

    def _show_plan(self, command: RestoreCommand) -> None:
        self.push_screen(PlanScreen(self._client, command))


def _choose_file_cursor(groups: list[PathGroup], selected_group: PathGroup | None) -> int:
    """Return the index of the path that was selected or, if none was, of the first file. The default is 0."""
    if selected_group is None:
        return next((index for index, group in enumerate(groups) if _is_single_file(group)), 0)
    return next((index for index, group in enumerate(groups) if group.path == selected_group.path), 0)


def _is_single_file(group: PathGroup) -> bool:
    return not group.is_collapsed and not group.path.endswith("/")
