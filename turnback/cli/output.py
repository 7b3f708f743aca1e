"""Write to a terminal or a pipe. Colour and the pager are used only on a terminal."""

import enum
import json
import os
import sys
from collections.abc import Iterable
from typing import TextIO
lazy import shutil
lazy import signal
lazy import subprocess

from turnback.text import escape_control_characters


class Style(enum.StrEnum):
    """Parameters of the SGR escape sequence."""

    BOLD = "1"
    DIM = "2"
    RED = "31"
    GREEN = "32"
    YELLOW = "33"
    MAGENTA = "35"
    CYAN = "36"


def is_terminal(stream: TextIO | None) -> bool:
    """Return whether `stream` is a terminal. A standard stream is None if its descriptor was closed at start-up."""
    return stream is not None and stream.isatty()


class Styler:
    """Escapes text for `stream`, and colours it if that is a terminal that allows colour."""

    def __init__(self, stream: TextIO | None) -> None:
        self._uses_colour = is_terminal(stream) and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"

    def apply_style(self, text: str, style: Style | None = None) -> str:
        """Return `text` in `style`, with control characters escaped. Tabs are retained, because a diff needs them."""
        escaped_text = "\t".join(map(escape_control_characters, text.split("\t")))
        if style and escaped_text and self._uses_colour:
            return f"\x1b[{style}m{escaped_text}\x1b[0m"
        return escaped_text


def print_json(result: object) -> None:
    """Print `result` as one line of ASCII JSON."""
    print(json.dumps(result))


def print_text(text: str) -> None:
    """Print one line to stdout, escaped."""
    print(escape_control_characters(text))


def print_lines(lines: Iterable[str], stream: TextIO | None = None) -> None:
    """Print `lines`, which must be escaped already, to `stream` or stdout."""
    print(_join_lines(lines), end="", file=stream)


def write_bytes(data: bytes) -> None:
    """Write `data` to stdout unchanged."""
    sys.stdout.buffer.write(data)


def print_note(message: str) -> None:
    """Print one line to stderr, escaped."""
    print(escape_control_characters(message), file=sys.stderr)


def print_warning(message: str) -> None:
    """Print `message` to stderr as a warning, escaped."""
    _print_diagnostic("turnback: warning:", Style.YELLOW, message)


def print_error(message: str) -> None:
    """Print `message` to stderr as an error, escaped."""
    _print_diagnostic("turnback:", Style.RED, message)


def print_paged(lines: list[str]) -> None:
    """Print `lines`, which must be escaped already. Use the pager if they exceed the terminal's height."""
    pager = None
    if is_terminal(sys.stdout) and len(lines) >= shutil.get_terminal_size().lines:
        pager = os.environ.get("PAGER", "less" if shutil.which("less") else None)
    if not pager:
        print_lines(lines)
        return
    with subprocess.Popen(
        pager, shell=True, stdin=subprocess.PIPE, errors="backslashreplace", env={"LESS": "FRX", **os.environ}
    ) as process:
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # the pager handles Ctrl-C
        process.communicate(_join_lines(lines))


def _print_diagnostic(prefix: str, style: Style, message: str) -> None:
    print(Styler(sys.stderr).apply_style(prefix, style), escape_control_characters(message), file=sys.stderr)


def _join_lines(lines: Iterable[str]) -> str:
    return "".join(f"{line}\n" for line in lines)
