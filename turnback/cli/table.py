"""Aligned columns for a terminal."""

import itertools
import sys
lazy import shutil

from turnback.cli import output
from turnback.cli.output import Style, Styler
from turnback.text import count_columns, escape_control_characters, truncate_label

_DEFAULT_WIDTH = 80
_MIN_LABEL_COLUMNS = 8
_COLUMN_SEPARATOR = "  "

type Cell = tuple[str, Style | None]


class TableRow:
    """`cells` are aligned. `label` follows the last one, truncated to fit the line, and `suffix` is printed whole."""

    def __init__(self, cells: list[Cell], label: Cell, suffix: str = "") -> None:
        self.cells = [(escape_control_characters(text), style) for text, style in cells]
        self.label = label
        self.suffix = escape_control_characters(suffix)


def format_table(rows: list[TableRow]) -> list[str]:
    """Return the escaped and styled lines of `rows`, for the terminal's width or else 80 columns."""
    styler = Styler(sys.stdout)
    line_width = shutil.get_terminal_size().columns if output.is_terminal(sys.stdout) else _DEFAULT_WIDTH
    columns = itertools.zip_longest(*(row.cells for row in rows), fillvalue=("", None))
    widths = [max(count_columns(text) for text, _ in column) for column in columns]
    lines = []
    for row in rows:
        sized_cells = [(cell, width) for cell, width in zip(row.cells, widths, strict=False) if width]
        cells = [
            styler.apply_style(text + " " * (width - count_columns(text)), style)
            for (text, style), width in sized_cells
        ]
        used_width = sum(width + len(_COLUMN_SEPARATOR) for _, width in sized_cells) + count_columns(row.suffix)
        text, style = row.label
        label = truncate_label(text, max(line_width - used_width, _MIN_LABEL_COLUMNS)) + row.suffix
        lines.append(_COLUMN_SEPARATOR.join([*cells, styler.apply_style(label.strip(), style)]).rstrip())
    return lines
