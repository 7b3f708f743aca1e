"""Errors in reading and changing a harness's settings."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from turnback.store.errors import TurnbackError
from turnback.text import escape_control_characters


class InstallError(TurnbackError):
    """A harness's settings cannot be changed. The message is escaped, because it may contain paths."""

    code = "install_failed"

    def __init__(self, message: str) -> None:
        super().__init__(escape_control_characters(message))


@contextlib.contextmanager
def translate_parse_errors(path: Path) -> Iterator[None]:
    """Convert a failure to parse the file at `path` to an InstallError."""
    try:
        yield
    except (ValueError, RecursionError) as error:
        raise InstallError(f"cannot parse {path}: {error}; nothing was changed, so correct it and try again") from None


@contextlib.contextmanager
def translate_os_errors() -> Iterator[None]:
    """Convert an OSError to an InstallError."""
    try:
        yield
    except OSError as error:
        path = error.filename or "the settings"
        raise InstallError(f"cannot access {path}: {error.strerror}; correct that and try again") from None
