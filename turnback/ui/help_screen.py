"""A dialog that lists the keys."""

from collections.abc import Iterable
from typing import ClassVar, override

from rich.text import Text
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import VerticalScroll
from textual.screen import ModalScreen
from textual.widgets import Static


class HelpScreen(ModalScreen[None]):
    """Shows each of `bindings` with its tooltip or else its description."""

    DEFAULT_CSS = """
    HelpScreen {
        align: center middle;
        & > VerticalScroll { width: 56; height: auto; max-height: 100%; padding: 0 1; border: round $primary; }
    }
    """
    BINDINGS: ClassVar[list[BindingType]] = [Binding("escape,question_mark,q", "dismiss", "Close")]

    def __init__(self, bindings: Iterable[Binding]) -> None:
        super().__init__()
        self._listed_bindings = list(bindings)

    @override
    def compose(self) -> ComposeResult:
        with VerticalScroll() as container:
            container.border_title = "Keys"
            for binding in self._listed_bindings:
                key = self.app.get_key_display(binding)
                yield Static(Text.assemble((f"{key:7}", "bold"), binding.tooltip or binding.description))
