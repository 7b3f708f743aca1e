"""The dialog that chooses which hunks of a plan to discard."""

from collections.abc import Set
from typing import ClassVar, override

from rich.text import Text
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.screen import ModalScreen
from textual.widgets import Footer

from turnback.protocol.replies import HunkEntry
from turnback.ui import rendering
from turnback.ui.rendering import Line
from turnback.ui.widgets import SelectableList, VirtualList


class HunkScreen(ModalScreen[frozenset[str] | None]):
    """Its result is the ids of the checked parts, or None if it was cancelled. `selected_ids` of None checks all."""

    DEFAULT_CSS = "HunkScreen { background: $background; & #hunks { height: 2fr; } & #hunk { height: 3fr; } }"
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("space", "toggle_hunk", "Toggle"),
        Binding("a", "toggle_all", "All or none"),
        Binding("enter", "accept_selection", "Plan these"),
        Binding("escape,q", "dismiss", "Cancel", key_display="esc"),
    ]

    def __init__(self, hunks: list[HunkEntry], selected_ids: Set[str] | None) -> None:
        super().__init__()
        self._hunks_by_id = {part_id: hunk for hunk in hunks for part_id in hunk["parts"]}
        self._selected_ids = {
            part_id for part_id in self._hunks_by_id if selected_ids is None or part_id in selected_ids
        }
        self._hunk_list = SelectableList(self._render_hunk_row, id="hunks")
        self._patch_view = VirtualList(rendering.render_line, id="hunk")

    @override
    def compose(self) -> ComposeResult:
        yield self._hunk_list
        yield self._patch_view
        yield Footer(compact=True)

    def on_mount(self) -> None:
        self._hunk_list.border_title = Text("Checked changes are discarded")
        self._hunk_list.set_items_and_cursor(list(self._hunks_by_id), 0)
        self._hunk_list.focus()

    def _render_hunk_row(self, part_id: str) -> Text:
        hunk = self._hunks_by_id[part_id]
        position = hunk["parts"][part_id].partition("\n")[0]
        mark = "x" if part_id in self._selected_ids else " "
        return rendering.render_line(Line(f"[{mark}] {hunk['path']}: {hunk['description']} {position}"))

    def on_selectable_list_cursor_moved(self, message: SelectableList.CursorMoved) -> None:
        message.stop()
        if part_id := self._hunk_list.selected_item:
            lines = rendering.build_hunk_lines(self._hunks_by_id[part_id]["parts"][part_id])
            self._patch_view.set_items(lines, width=rendering.measure_width(lines))

    def action_toggle_hunk(self) -> None:
        if part_id := self._hunk_list.selected_item:
            self._selected_ids ^= {part_id}
            self._hunk_list.action_move_rows(1)

    def action_toggle_all(self) -> None:
        self._selected_ids = set() if self._selected_ids else set(self._hunks_by_id)
        self._hunk_list.refresh()

    def action_accept_selection(self) -> None:
        if self._selected_ids:
            self.dismiss(frozenset(self._selected_ids))
        else:
            self.notify("No hunk is checked, so there is nothing to restore.", severity="warning")
