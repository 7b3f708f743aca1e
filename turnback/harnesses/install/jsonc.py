"""Edit JSON with comments and trailing commas, preserving all text outside the edit.

Comments and trailing commas are masked with spaces. The masked text is standard JSON with the same offsets, so the
standard decoder can locate each value. Removing an item is the exact inverse of appending it.
"""

import json
import re
from typing import Any, NamedTuple

# The object keys and array indices that lead from the root to a value.
type KeyPath = tuple[str | int, ...]

# Group 1 matches a string literal, so that its content is not mistaken for a comment or a comma.
_STRING = r'("(?:[^"\\]|\\.)*+")'
_COMMENT = re.compile(_STRING + r"|//[^\n]*|/\*.*?\*/", re.DOTALL)
_TRAILING_COMMA = re.compile(_STRING + r"|,(?=\s*[]}])")
_SEPARATORS = re.compile(r"[\s,:]*")
_INDENT = re.compile(r"[ \t]*")
_MEMBER_INDENT = re.compile(r'^[ \t]+(?=")', re.MULTILINE)
_DEFAULT_INDENT = "  "
_DECODER = json.JSONDecoder()


class _Item(NamedTuple):
    """The offsets of an object member, including its key, or of an array element."""

    key: str | int
    start: int
    value_start: int
    end: int


class JsoncDocument:
    """A document's `text` and parsed value. Raises ValueError, with the line and column, if `text` is invalid."""

    def __init__(self, text: str) -> None:
        self._set_text(text)

    def _set_text(self, text: str) -> None:
        self.text = text
        self._uncommented_text = _mask_matches(_COMMENT, text)
        self._json_text = _mask_matches(_TRAILING_COMMA, self._uncommented_text)
        self._root_value = json.loads(self._json_text) if self.has_root() else None

    def has_root(self) -> bool:
        """Return False if the document consists of whitespace and comments only."""
        return bool(self._json_text.strip())

    def create_root(self) -> None:
        """Append an empty object to a document that has no root value."""
        has_unterminated_line = bool(self.text.rpartition("\n")[2])
        self._set_text(self.text + ("\n{}" if has_unterminated_line else "{}\n"))

    def remove_root(self) -> None:
        """Remove the root value. This is the inverse of `create_root`."""
        root = self._find_item(())
        prefix = self.text[: root.start]
        suffix = self.text[root.end :]
        self._set_text(prefix + suffix.removeprefix("\n") if suffix else prefix.removesuffix("\n"))

    def get_value(self, key_path: KeyPath) -> Any:
        """Return the parsed value at `key_path`, or None if there is none."""
        value: Any = self._root_value
        for key in key_path:
            try:
                value = value[key]
            except LookupError, TypeError:
                return None
        return value

    def get_source(self, key_path: KeyPath) -> str:
        """Return the source text of the value at `key_path`."""
        item = self._find_item(key_path)
        return self.text[item.value_start : item.end]

    def replace_source(self, key_path: KeyPath, source: str) -> None:
        """Replace the source text of the value at `key_path` with `source`."""
        item = self._find_item(key_path)
        self._set_text(self.text[: item.value_start] + source + self.text[item.end :])

    def append_item(self, container_path: KeyPath, key: str | None, value: Any) -> None:
        """Append the member `key` to the object at `container_path`, or an element to the array if `key` is None."""
        text = self.text
        container = self._find_item(container_path)
        items = self._list_items(container)
        bracket_offset = container.end - 1
        # Insert after any comments, so that each stays next to the item that it describes.
        offset = len(text[:bracket_offset].rstrip())
        source = self._format_item(container, items, key, value)
        if offset == container.value_start + 1:  # the container has neither items nor comments
            self._set_text(f"{text[:offset]}{source}\n{self._get_indent(container.start)}{text[bracket_offset:]}")
        elif not items:
            self._set_text(text[:offset] + source + text[offset:])
        elif self._find_comma_after(items[-1]) is not None:
            self._set_text(f"{text[:offset]}{source},{text[offset:]}")
        else:
            last_item_end = items[-1].end
            self._set_text(f"{text[:last_item_end]},{text[last_item_end:offset]}{source}{text[offset:]}")

    def remove_item(self, key_path: KeyPath) -> None:
        """Remove the member or element at `key_path`, with one adjacent comma and its leading whitespace."""
        text = self.text
        item = self._find_item(key_path)
        start = len(text[: item.start].rstrip())
        end = item.end
        comma_offset = self._find_comma_after(item)
        if comma_offset is None:
            comma_offset = self._find_comma_before(item)
        if comma_offset is not None:
            text = text[:comma_offset] + text[comma_offset + 1 :]
            if comma_offset < start:
                start -= 1
                end -= 1
        # Keep the preceding newline if the rest of this line would otherwise become part of a line comment.
        if _ends_in_line_comment(text[:start]) and text[end:].partition("\n")[0].strip():
            start = end - (item.end - item.start)
        self._set_text(text[:start] + text[end:])

    def _format_item(self, container: _Item, items: list[_Item], key: str | None, value: Any) -> str:
        """Return the source of a new last item, with leading whitespace, in the style of the existing `items`."""
        key_source = "" if key is None else json.dumps(key) + ": "
        if items and "\n" not in self.text[container.value_start : container.end]:
            return " " + key_source + json.dumps(value, ensure_ascii=False)
        indent_match = _MEMBER_INDENT.search(self._json_text)
        indent_unit = indent_match[0] if indent_match else _DEFAULT_INDENT
        indent = self._get_indent(items[-1].start) if items else self._get_indent(container.start) + indent_unit
        value_source = json.dumps(value, indent=indent_unit, ensure_ascii=False)
        return f"\n{key_source}{value_source}".replace("\n", "\n" + indent)

    def _find_item(self, key_path: KeyPath) -> _Item:
        root_start = self._skip_separators(0)
        item = _Item("", root_start, root_start, len(self._json_text.rstrip()))
        for key in key_path:
            # The last of duplicate keys takes effect, as in json.loads.
            item = {child.key: child for child in self._list_items(item)}[key]
        return item

    def _list_items(self, container: _Item) -> list[_Item]:
        is_object = self._json_text[container.value_start] == "{"
        items: list[_Item] = []
        end = container.value_start + 1
        while (start := self._skip_separators(end)) < container.end - 1:
            if is_object:
                key, key_end = _DECODER.raw_decode(self._json_text, start)
                value_start = self._skip_separators(key_end)
            else:
                key = len(items)
                value_start = start
            _, end = _DECODER.raw_decode(self._json_text, value_start)
            items.append(_Item(key, start, value_start, end))
        return items

    def _skip_separators(self, offset: int) -> int:
        return _skip_pattern(_SEPARATORS, self._json_text, offset)

    def _find_comma_after(self, item: _Item) -> int | None:
        offset = self._uncommented_text.find(",", item.end, self._skip_separators(item.end))
        return None if offset < 0 else offset

    def _find_comma_before(self, item: _Item) -> int | None:
        prefix = self._uncommented_text[: item.start].rstrip()
        return len(prefix) - 1 if prefix.endswith(",") else None

    def _get_indent(self, offset: int) -> str:
        """Return the leading whitespace of the line that contains `offset`."""
        line_start = self.text.rfind("\n", 0, offset) + 1
        return self.text[line_start : _skip_pattern(_INDENT, self.text, line_start)]


def _mask_matches(pattern: re.Pattern[str], text: str) -> str:
    """Replace each match of `pattern` outside string literals with spaces, preserving newlines."""
    return pattern.sub(lambda match: match[1] or re.sub(r".", " ", match[0]), text)


def _ends_in_line_comment(text: str) -> bool:
    """Return whether a character appended to `text` would be part of a comment."""
    return _mask_matches(_COMMENT, text + "x").endswith(" ")


def _skip_pattern(pattern: re.Pattern[str], text: str, offset: int) -> int:
    match = pattern.match(text, offset)
    return match.end() if match else offset
