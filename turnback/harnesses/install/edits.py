"""Reversible edits of a harness's settings. Each edit adds one of turnback's entries to a file's text, or removes it.

turnback's entries are identified by the constants below, whichever interpreter they run.
Users' settings contain these strings, so they must not change.
"""

import json
import re
import tomllib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from turnback.harnesses.install.jsonc import JsoncDocument, KeyPath
from turnback.harnesses.install.toml_spans import STRING_PATTERN, find_table_spans, iter_statements, try_parse_toml

SERVER_NAME = "turnback"
HOOK_IMPORT = "from turnback.hook import main"
SERVER_ARGUMENTS = ["-m", "turnback", "mcp"]  # these follow the interpreter command
GENERATED_FILE_SIGNATURE = "Written by `turnback install`"
# The flags that `locations.get_interpreter_command` may return.
_INTERPRETER_FLAG_LISTS = (["-I"], ["-E", "-P"])
_VERSION_PATH = ("version",)
_CODEX_SECTION = "mcp_servers"
_INLINE_SECTION_PATTERN = re.compile(rf"""\s*["']?{_CODEX_SECTION}["']?\s*=\s*\{{""")

# The source text of each JSON object or array that was empty before installation, by its formatted key path.
# Uninstallation restores these, and removes any other container that it leaves empty.
type EmptyContainers = dict[str, str]


class NameConflictError(Exception):
    """The user has an entry or a file of their own under turnback's name."""


class Edit(Protocol):
    """Both methods raise ValueError if `text` has invalid syntax or an unexpected structure."""

    path: Path
    description: str

    def add_entry(self, text: str, empty_containers: EmptyContainers) -> str:
        """Return `text` with the entry added or updated, and fill `empty_containers`. May raise NameConflictError."""

    def remove_entry(self, text: str, empty_containers: EmptyContainers) -> str:
        """Return `text` without the entry, or unchanged if it has none."""


@dataclass
class HooksEdit:
    """Command hooks in JSON. Each event has a list of groups of handlers, or a list of handlers if `is_flat`."""

    path: Path
    handlers: dict[str, dict[str, Any]]  # by event name
    is_flat: bool = False
    version: int | None = None  # the top-level `version` that the harness requires
    description: str = "hooks"

    def add_entry(self, text: str, empty_containers: EmptyContainers) -> str:
        document = JsoncDocument(text)
        if self.version is not None and document.get_value(_VERSION_PATH) is None:
            _ensure_container(document, (), dict, empty_containers)
            document.append_item((), *_VERSION_PATH, self.version)
            empty_containers[_format_key_path(_VERSION_PATH)] = ""  # it was absent
        for event, handler in self.handlers.items():
            handler_paths = list(_find_turnback_handlers(document, event))
            if not handler_paths:
                _ensure_container(document, ("hooks", event), list, empty_containers)
                document.append_item(("hooks", event), None, handler if self.is_flat else {"hooks": [handler]})
            for handler_path in handler_paths:
                _update_value(document, (*handler_path, "command"), handler["command"])
        return document.text

    def remove_entry(self, text: str, empty_containers: EmptyContainers) -> str:
        document = JsoncDocument(text)
        for event in self.handlers:
            for handler_path in reversed(list(_find_turnback_handlers(document, event))):
                is_entire_group = handler_path[-2] == "hooks" and len(document.get_value(handler_path[:-1])) == 1
                _remove_and_prune(document, handler_path[:-2] if is_entire_group else handler_path, empty_containers)
        is_version_unused = document.get_value(_VERSION_PATH) is not None and not document.get_value(("hooks",))
        if is_version_unused and _format_key_path(_VERSION_PATH) in empty_containers:
            _remove_and_prune(document, _VERSION_PATH, empty_containers)
        return document.text


@dataclass
class JsonServerEdit:
    """An MCP server in the object `section` of a JSON file."""

    path: Path
    section: str
    entry: dict[str, Any]
    description: str = "the MCP server"

    def add_entry(self, text: str, empty_containers: EmptyContainers) -> str:
        document = JsoncDocument(text)
        server_path = (self.section, SERVER_NAME)
        existing_entry = document.get_value(server_path)
        if existing_entry is None:
            _ensure_container(document, (self.section,), dict, empty_containers)
            if SERVER_NAME in document.get_value((self.section,)):
                raise ValueError(f"{self.section}.{SERVER_NAME} is not an object")
            document.append_item((self.section,), SERVER_NAME, self.entry)
        elif _is_turnback_server(existing_entry):
            for key in ("command", "args"):
                if key in self.entry and key in existing_entry:
                    _update_value(document, (*server_path, key), self.entry[key])
        else:
            raise NameConflictError
        return document.text

    def remove_entry(self, text: str, empty_containers: EmptyContainers) -> str:
        document = JsoncDocument(text)
        server_path = (self.section, SERVER_NAME)
        if _is_turnback_server(document.get_value(server_path)):
            _remove_and_prune(document, server_path, empty_containers)
        return document.text


@dataclass
class TomlServerEdit:
    """An MCP server in Codex's config.toml.

    This edits the text and verifies the result with tomllib, because tomlkit drops the comments after a deleted table.
    """

    path: Path
    entry: dict[str, Any]
    description: str = "the MCP server"

    def add_entry(self, text: str, empty_containers: EmptyContainers) -> str:
        existing_entry, other_settings = _parse_codex_settings(text)
        if existing_entry is None:
            new_text = self._append_table(text)
            expected_entry = self.entry
        elif _is_turnback_server(existing_entry):
            new_text = _edit_server_source(text, lambda source: self._update_table(source, existing_entry))
            expected_entry = existing_entry | {"command": self.entry["command"], "args": self.entry["args"]}
        else:
            raise NameConflictError
        _verify_codex_settings(new_text, expected_entry, other_settings)
        return new_text

    def remove_entry(self, text: str, empty_containers: EmptyContainers) -> str:
        existing_entry, other_settings = _parse_codex_settings(text)
        if not _is_turnback_server(existing_entry):
            return text
        new_text = _edit_server_source(text, lambda source: "")
        if not text.startswith("\n"):
            new_text = new_text.lstrip("\n")
        _verify_codex_settings(new_text, None, other_settings)
        return new_text

    def _append_table(self, text: str) -> str:
        lines = [f"{key} = {_format_value(value)}" for key, value in self.entry.items()]
        for start, end, is_header, document in iter_statements(text):
            if is_header:
                break
            if _CODEX_SECTION in document and (opening := _INLINE_SECTION_PATTERN.match(text, start, end)):
                # No header can extend an inline table.
                member = f"{SERVER_NAME} = {{ {', '.join(lines)} }}{',' if document[_CODEX_SECTION] else ''}"
                return text[: opening.end()] + member + text[opening.end() :]
        table = "\n".join([f"[mcp_servers.{SERVER_NAME}]", *lines])
        if not text:
            return f"{table}\n"
        content = text.rstrip("\n")
        trailing_newlines = text[len(content) :]
        return f"{content}\n\n{table}{trailing_newlines}"

    def _update_table(self, source: str, existing_entry: dict[str, Any]) -> str:
        def update_command(string: re.Match[str]) -> str:
            is_command = try_parse_toml(f"value = {string[0]}") == {"value": existing_entry["command"]}
            return _format_value(self.entry["command"]) if is_command else string[0]

        if existing_entry["command"] != self.entry["command"]:
            source = STRING_PATTERN.sub(update_command, source)
        if existing_entry.get("args", self.entry["args"]) == self.entry["args"]:
            return source
        arguments_pattern = r"\s*,\s*".join(f"[\"']{re.escape(argument)}[\"']" for argument in existing_entry["args"])
        return re.sub(arguments_pattern, ", ".join(map(_format_value, self.entry["args"])), source, count=1)


@dataclass
class WholeFileEdit:
    """A file that turnback generates. `content` must contain GENERATED_FILE_SIGNATURE."""

    path: Path
    description: str
    content: str

    def add_entry(self, text: str, empty_containers: EmptyContainers) -> str:
        if text and GENERATED_FILE_SIGNATURE not in text:
            raise NameConflictError
        return self.content

    def remove_entry(self, text: str, empty_containers: EmptyContainers) -> str:
        return "" if GENERATED_FILE_SIGNATURE in text else text


def has_entry(edit: Edit, text: str) -> bool:
    """Return whether `text` contains any version of the entry of `edit`."""
    return edit.remove_entry(text, {}) != text


def _is_turnback_server(entry: object) -> bool:
    if not isinstance(entry, dict) or entry.get("command") is None:
        return False
    # OpenCode has the program and its arguments in one list.
    arguments = entry["command"][1:] if isinstance(entry["command"], list) else entry.get("args")
    return any(arguments == flags + SERVER_ARGUMENTS for flags in _INTERPRETER_FLAG_LISTS)


def _format_value(value: object) -> str:
    """Return JSON source. For strings and lists of strings it is also valid TOML."""
    return json.dumps(value, ensure_ascii=False)


def _edit_server_source(text: str, edit_source: Callable[[str], str]) -> str:
    """Apply `edit_source` to each span of the TOML `text` that defines turnback's server."""
    for start, end in reversed(find_table_spans(text, _CODEX_SECTION, SERVER_NAME)):
        text = text[:start] + edit_source(text[start:end]) + text[end:]
    return text


def _parse_codex_settings(text: str) -> tuple[Any, dict[str, Any]]:
    """Return turnback's server entry or None, and all other settings."""
    settings = tomllib.loads(text)
    servers = settings.setdefault(_CODEX_SECTION, {})
    if not isinstance(servers, dict):
        raise ValueError("mcp_servers is not a table")
    return servers.pop(SERVER_NAME, None), settings


def _verify_codex_settings(text: str, expected_entry: object, expected_other_settings: dict[str, Any]) -> None:
    try:
        is_valid = _parse_codex_settings(text) == (expected_entry, expected_other_settings)
    except tomllib.TOMLDecodeError:
        is_valid = False
    if not is_valid:
        raise ValueError("each MCP server must be a table of its own, under [mcp_servers.NAME]")


def _find_turnback_handlers(document: JsoncDocument, event: str) -> Iterator[KeyPath]:
    for group_path in _list_element_paths(document, ("hooks", event)):
        for handler_path in (group_path, *_list_element_paths(document, (*group_path, "hooks"))):
            if HOOK_IMPORT in str(document.get_value((*handler_path, "command"))):
                yield handler_path


def _list_element_paths(document: JsoncDocument, array_path: KeyPath) -> list[KeyPath]:
    array = document.get_value(array_path)
    return [(*array_path, index) for index in range(len(array))] if isinstance(array, list) else []


def _ensure_container(
    document: JsoncDocument, key_path: tuple[str, ...], container_type: type, empty_containers: EmptyContainers
) -> None:
    """Create a `container_type` at `key_path`, and its parent objects, unless they exist."""
    if key_path:
        parent_path = key_path[:-1]
        _ensure_container(document, parent_path, dict, empty_containers)
        if key_path[-1] not in document.get_value(parent_path):
            document.append_item(parent_path, key_path[-1], container_type())
            return
    elif not document.has_root():
        document.create_root()
        return

    container = document.get_value(key_path)
    if not isinstance(container, container_type):
        expected_type = "an object" if container_type is dict else "an array"
        raise ValueError(f"{'.'.join(key_path) or 'the top level'} is not {expected_type}")
    if not container:
        empty_containers[_format_key_path(key_path)] = document.get_source(key_path)


def _update_value(document: JsoncDocument, key_path: KeyPath, value: object) -> None:
    """Set the value at `key_path`. An array of unchanged length keeps its formatting."""
    current_value = document.get_value(key_path)
    if isinstance(current_value, list) and isinstance(value, list) and len(current_value) == len(value):
        for index, element in enumerate(value):
            _update_value(document, (*key_path, index), element)
    elif current_value != value:
        document.replace_source(key_path, _format_value(value))


def _remove_and_prune(document: JsoncDocument, key_path: KeyPath, empty_containers: EmptyContainers) -> None:
    """Remove an item, and each ancestor that installation created and that has no items or comments left."""
    document.remove_item(key_path)
    parent_path = key_path[:-1]
    if document.get_source(parent_path)[1:-1].strip():
        return
    original_source = empty_containers.get(_format_key_path(parent_path))
    if original_source is not None:
        document.replace_source(parent_path, original_source)
    elif parent_path:
        _remove_and_prune(document, parent_path, empty_containers)
    else:
        document.remove_root()


def _format_key_path(key_path: KeyPath) -> str:
    return "/" + "/".join(map(str, key_path))
