"""A dialog that asks for one line of text."""

from typing import ClassVar, override

from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.screen import ModalScreen
from textual.widgets import Input


class PromptScreen(ModalScreen[str | None]):
    """Its result is the text without surrounding spaces, or None if it was cancelled."""

    DEFAULT_CSS = (
        "PromptScreen { align: center middle; & > Input { width: 70; max-width: 90%; border: round $primary; } }"
    )
    BINDINGS: ClassVar[list[BindingType]] = [Binding("escape", "dismiss", "Cancel")]

    def __init__(self, question: str, initial_text: str = "") -> None:
        super().__init__()
        self._input = Input(initial_text)
        self._input.border_title = question

    @override
    def compose(self) -> ComposeResult:
        yield self._input

    def on_input_submitted(self, message: Input.Submitted) -> None:
        self.dismiss(message.value.strip())
