"""Virtualised lists: only the rows in view are rendered, so the cost is independent of the length."""

from collections.abc import Callable, Sequence
from typing import ClassVar, override

from rich.text import Text
from textual import events
from textual.binding import Binding, BindingType
from textual.geometry import Region, Size
from textual.message import Message
from textual.scroll_view import ScrollView
from textual.strip import Strip


class VirtualList[Item](ScrollView, can_focus=True):
    """A scrollable list with one row per item, which `render_item` renders."""

    DEFAULT_CSS = """
    VirtualList {
        background: $background;
        border: round $panel-lighten-2;
        border-title-color: $text-muted;
        border-subtitle-color: $text-muted;
        overflow: auto auto;
        scrollbar-size: 1 1;
        &:focus { border: round $primary; border-title-color: $text; }
    }
    """
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("j", "scroll_down", show=False),
        Binding("k", "scroll_up", show=False),
    ]

    def __init__(self, render_item: Callable[[Item], Text], *, id: str) -> None:
        super().__init__(id=id)
        self._render_item = render_item
        self.items: Sequence[Item] = ()

    def set_items(self, items: Sequence[Item], *, width: int = 0) -> None:
        """Replace the items. The list scrolls horizontally if `width` exceeds its own."""
        self.items = items
        self.virtual_size = Size(width, len(items))
        self.refresh()

    def render_row(self, index: int) -> Text:
        """Return the row of `items[index]`."""
        return self._render_item(self.items[index])

    @override
    def render_line(self, y: int) -> Strip:
        index = self.scroll_offset.y + y
        start_column = self.scroll_offset.x
        end_column = start_column + self.size.width
        text = self.render_row(index) if index < len(self.items) else Text()
        text.truncate(end_column, pad=True)
        return Strip(text.render(self.app.console)).apply_style(self.rich_style).crop(start_column, end_column)


class SelectableList[Item](VirtualList[Item]):
    """A `VirtualList` with a cursor, which is an index into `items`."""

    COMPONENT_CLASSES: ClassVar[set[str]] = {"selectable-list--cursor"}
    DEFAULT_CSS = """
    SelectableList {
        & > .selectable-list--cursor { background: $panel; }
        &:focus > .selectable-list--cursor { background: $primary 45%; }
    }
    """
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("down,j", "move_rows(1)", show=False),
        Binding("up,k", "move_rows(-1)", show=False),
        Binding("pagedown", "move_pages(1)", show=False),
        Binding("pageup", "move_pages(-1)", show=False),
        Binding("home", "move_to_first", show=False),
        Binding("end", "move_to_last", show=False),
    ]

    class CursorMoved(Message):
        """Posted whenever the cursor of `source` is set, even to the same index."""

        def __init__(self, source: object) -> None:
            super().__init__()
            self.source = source

    def __init__(self, render_item: Callable[[Item], Text], *, id: str) -> None:
        super().__init__(render_item, id=id)
        self.cursor = 0

    @property
    def selected_item(self) -> Item | None:
        """The item at the cursor; None if the list is empty."""
        return self.items[self.cursor] if self.cursor < len(self.items) else None

    def set_items_and_cursor(self, items: Sequence[Item], cursor: int) -> None:
        """Replace the items, and scroll so that the cursor stays on the same screen row."""
        first_visible_index = self.scroll_offset.y + cursor - self.cursor
        self.set_items(items)
        self.scroll_to(y=first_visible_index, animate=False, immediate=True)
        self.set_cursor(cursor)

    def set_cursor(self, index: int) -> None:
        """Select the item at `index`, clamped to the list, and scroll it into view."""
        self.cursor = max(0, min(index, len(self.items) - 1))
        self.scroll_to_region(Region(0, self.cursor, 1, 1), animate=False, force=True, immediate=True)
        self.refresh()
        self.post_message(self.CursorMoved(self))

    def action_move_rows(self, row_count: int) -> None:
        self.set_cursor(self.cursor + row_count)

    def action_move_pages(self, page_count: int) -> None:
        self.action_move_rows(page_count * self.size.height)

    def action_move_to_first(self) -> None:
        self.set_cursor(0)

    def action_move_to_last(self) -> None:
        self.set_cursor(len(self.items) - 1)

    def on_click(self, event: events.Click) -> None:
        if (offset := event.get_content_offset(self)) is not None:
            self.set_cursor(self.scroll_offset.y + offset.y)

    @override
    def render_row(self, index: int) -> Text:
        text = super().render_row(index)
        if index == self.cursor:
            text.truncate(self.size.width, pad=True)
            text.stylize(self.get_component_rich_style("selectable-list--cursor").background_style)
        return text
