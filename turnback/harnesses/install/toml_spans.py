"""Locate the source of a table in a TOML document, however it is spelled. tomllib parses each candidate span."""

import re
import tomllib
from collections.abc import Iterator
from typing import Any, NamedTuple

STRING_PATTERN = re.compile(r"""'''.*?'''|\"\"\"(?:\\.|[^\\])*?\"\"\"|'[^'\n]*'|"(?:\\.|[^"\\\n])*\"""", re.DOTALL)


class Statement(NamedTuple):
    """A table header or a key/value pair at `text[start:end]`, without its final newline."""

    start: int
    end: int
    is_header: bool
    document: dict[str, Any]  # what a document that has only this statement, in its table, would contain


def try_parse_toml(source: str) -> dict[str, Any] | None:
    """Return None if `source` is not a valid document."""
    try:
        return tomllib.loads(source)
    except tomllib.TOMLDecodeError:
        return None


def iter_statements(text: str) -> Iterator[Statement]:
    """Yield the statements of the valid document `text`."""
    header = ""
    start = 0
    for line in re.finditer(r"^.*$", text, re.MULTILINE):
        source = text[start : line.end()] + "\n"
        parsed = try_parse_toml(source)
        if parsed is None:
            continue  # a value that spans lines
        if parsed:
            is_header = source.lstrip().startswith("[")
            header = source if is_header else header
            yield Statement(start, line.end(), is_header, parsed if is_header else tomllib.loads(header + source))
        start = line.end() + 1


def find_table_spans(text: str, section: str, name: str) -> list[tuple[int, int]]:
    """Return the spans that define the table `section.name`. Each includes the separator that its removal takes."""
    spans: list[tuple[int, int]] = []
    is_in_table = False
    for start, end, is_header, document in iter_statements(text):
        members = document.get(section, {})
        if is_header:
            is_in_table = name in members
        if name not in members:
            continue
        if is_in_table and not is_header:
            spans[-1] = (spans[-1][0], end)
        elif len(members) > 1:
            spans += _find_inline_member(text, start, end, name)
        else:
            separator = "\n\n" if is_header and text.endswith("\n\n", 0, start) else "\n"
            spans.append((max(start - len(separator), 0), end))
    return spans


def _find_inline_member(text: str, start: int, end: int, name: str) -> list[tuple[int, int]]:
    """Return the span of the member `name`, with one comma, in the inline table that `text[start:end]` assigns."""
    [(section, members)] = tomllib.loads(text[start:end] + "\n").items()
    expected = {section: {key: value for key, value in members.items() if key != name}}
    key_pattern = re.compile(rf"""(,\s*)?["']?{name}["']?\s*=""")
    for key in key_pattern.finditer(text, start, end):
        value_end_pattern = re.compile(r"\}" if key[1] else r"\}\s*,")
        for value_end in value_end_pattern.finditer(text, key.end(), end):
            if try_parse_toml(text[start : key.start()] + text[value_end.end() : end] + "\n") == expected:
                return [(key.start(), value_end.end())]
    return []
