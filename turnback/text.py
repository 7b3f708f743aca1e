"""Escaping, truncation and pluralisation."""

import os
lazy import shlex
lazy import unicodedata

_UNESCAPED_BYTES = frozenset(range(0x20, 0x7F)) - frozenset(b"'\\")


def escape_control_characters(text: str) -> str:
    """Escape control characters, direction overrides and non-UTF-8 bytes, for a terminal or a model's context."""
    if text.isprintable():
        return text
    return "".join(character if character.isprintable() else _escape_character(character) for character in text)


def count_columns(text: str) -> int:
    """Return the width of the printable `text` on a terminal, where an East Asian character takes two columns."""
    if text.isascii():
        return len(text)
    return len(text) + sum(unicodedata.east_asian_width(character) in ("W", "F") for character in text)


def truncate_label(text: str, max_columns: int) -> str:
    """Return `text` as one escaped line of at most `max_columns`."""
    label = escape_control_characters(" ".join(text.split()))
    if count_columns(label) <= max_columns:
        return label
    label = label[: max_columns - 3]
    while count_columns(label) > max_columns - 3:
        label = label[:-1]
    return f"{label}..."


def quote_shell_argument(argument: str) -> str:
    """Return printable text that a shell reads as `argument`. Unprintable characters need the `$'...'` syntax."""
    if argument.isprintable():
        return shlex.quote(argument)
    escaped_bytes = (chr(byte) if byte in _UNESCAPED_BYTES else f"\\{byte:03o}" for byte in os.fsencode(argument))
    return f"$'{''.join(escaped_bytes)}'"


def _escape_character(character: str) -> str:
    if "\udc80" <= character <= "\udcff":  # a byte that the surrogateescape handler decoded
        return f"\\x{ord(character) - 0xDC00:02x}"
    return character.encode("unicode_escape").decode()


def pluralize(count: int, noun: str) -> str:
    """Return `count` followed by `noun`, such as "1 path" or "2,000 paths"."""
    suffix = "" if count == 1 else "s"
    return f"{count:,} {noun}{suffix}"
