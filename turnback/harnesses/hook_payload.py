"""Reduce the payload on a hook's standard input to the fields of `events.HookEvent`.

The hook imports this module on every tool call, so its imports must stay cheap.
"""

import json
import os
lazy from typing import Any

_MAX_FIELD_CHARACTERS = 1000
_MAX_SUMMARY_CHARACTERS = 200
_REQUIRED_FIELDS = ("hook_event_name", "session_id")
_OPTIONAL_FIELDS = (
    *("agent_id", "tool_name", "tool_use_id", "prompt", "prompt_id", "turn_id", "generation_id"),
    *("source", "timestamp", "transcript_path", "cursor_version", "parent_agent_id"),
)
# Cursor's name for a field, and those of older versions of VS Code.
_FIELD_ALIASES = {"conversation_id": "session_id", "sessionId": "session_id", "hookEventName": "hook_event_name"}
# The arguments that hold a tool's command, patch or path, in order of preference.
_SUMMARY_ARGUMENTS = ("command", "cmd", "patchText", "input", "file_path", "filePath", "notebook_path", "path", "files")
_PATCH_HEADER = "*** Begin Patch"
_PATCH_PATH_PREFIXES = ("*** Add File: ", "*** Update File: ", "*** Delete File: ", "*** Move to: ")


class InvalidPayloadError(Exception):
    """Standard input is not a hook event."""


def build_event(harness: str, data: bytearray, directory: str | None) -> dict[str, str]:
    """Return the string fields of the event whose payload is `data`. `directory` overrides the session's."""
    payload = _parse_payload(data)
    for alias, name in _FIELD_ALIASES.items():
        if not payload.get(name) and alias in payload:
            payload[name] = payload[alias]
    event = {
        name: value.lstrip()[:_MAX_FIELD_CHARACTERS]
        for name in _REQUIRED_FIELDS + _OPTIONAL_FIELDS
        if isinstance(value := payload.get(name), str)
    }
    for name in _REQUIRED_FIELDS:
        if not event.get(name):
            raise InvalidPayloadError(f"{name} is missing or not a string")
    try:
        real_directory = os.path.realpath(directory or _get_root_directory(harness, payload))
    except ValueError as error:  # a NUL or an unpaired surrogate
        raise InvalidPayloadError(f"the directory is not a valid path: {error}") from None
    summary = _summarize_tool_input(payload.get("tool_input"))[:_MAX_SUMMARY_CHARACTERS]
    return {**event, "harness": harness, "directory": real_directory, "tool_summary": summary}


def _parse_payload(data: bytearray) -> dict[str, Any]:
    # Members that are discarded may hold control characters, or more digits than int() accepts.
    decoder = json.JSONDecoder(strict=False, parse_int=float)
    try:
        payload, _ = decoder.raw_decode(data.decode(errors="surrogateescape").lstrip("\ufeff \t\r\n"))
    except (ValueError, RecursionError) as error:
        raise InvalidPayloadError(f"it is not valid JSON: {error}") from None
    if not isinstance(payload, dict):
        raise InvalidPayloadError("it is not a JSON object")
    return payload


def _get_root_directory(harness: str, payload: dict[str, Any]) -> str:
    """In Claude Code and Cursor, `cwd` follows the shell's `cd`, which may leave the project."""
    workspace_roots = payload.get("workspace_roots")
    candidates = (
        payload.get("session_root_dir"),
        workspace_roots[0] if isinstance(workspace_roots, list) and workspace_roots else None,
        os.environ.get("CLAUDE_PROJECT_DIR") if harness in ("claude-code", "copilot", "qwen") else None,
        payload.get("cwd"),
    )
    return next((path for path in candidates if path and isinstance(path, str)), ".")


def _summarize_tool_input(tool_input: object) -> str:
    """Return a tool call's command or paths. For a patch, return the paths that it changes."""
    if isinstance(tool_input, dict):
        tool_input = next((tool_input[name] for name in _SUMMARY_ARGUMENTS if tool_input.get(name)), None)
    if isinstance(tool_input, list):
        return " ".join(item for item in tool_input if isinstance(item, str))
    if not isinstance(tool_input, str):
        return ""
    if not tool_input.lstrip().startswith(_PATCH_HEADER):
        return tool_input
    path_lines = (line for line in tool_input.splitlines() if line.startswith(_PATCH_PATH_PREFIXES))
    return " ".join(line.partition(": ")[2].strip() for line in path_lines)
