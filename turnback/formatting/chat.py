"""Restore results and patches as bounded text for a harness's chat. A restore result never includes file content."""

import os

from turnback.formatting.patch import classify_patch_lines, truncate_patch
from turnback.formatting.path_list import PathRow, collapse_problems, find_ignored_root, group_rows
from turnback.protocol.errors import SyncFailedError
from turnback.protocol.replies import DiffReply, ProblemEntry, RestoreReply
from turnback.text import escape_control_characters

# The limit applies to each list. A report may enter the model's context, and `npm install` changes thousands of paths.
_MAX_ENTRY_COUNT = 40
_MAX_USER_PATCH_CHARACTERS = 50_000
_MAX_MODEL_PATCH_CHARACTERS = 30_000


def format_rollback_report(result: RestoreReply, root: str) -> str:
    """Return the result of `rollback` in the format of the dsh-rollback plugin, with paths under `root`."""
    if result["summary"] is None:
        heading = "rollback: nothing to restore"
    else:
        verb = "would restore" if result["dry_run"] else "restored"
        heading = f"rollback: {verb} {result['mutations']} file mutation(s):"
    return "\n".join([heading, *format_restore_lines(result, root)])


def format_restore_lines(result: RestoreReply, root: str) -> list[str]:
    """Return an escaped line for each path of a restore, as an absolute path under `root`, followed by its notes."""
    entries_by_action = {
        "restored": collapse_paths(result["written"], result["ignored"]),
        "deleted": collapse_paths(result["deleted"], result["ignored"]),
        "conflict": [_format_problem(problem) for problem in collapse_problems(result["conflicts"])],
        "failed": [_format_problem(problem) for problem in collapse_problems(result["failed"])],
    }
    lines = []
    for action, entries in entries_by_action.items():
        absolute_entries = [os.path.join(root, entry) for entry in entries]
        lines += [f"  {action:<9} {entry}" for entry in truncate_entries(absolute_entries)]
    return lines + format_restore_notes(result)


def format_restore_notes(result: RestoreReply) -> list[str]:
    """Return the escaped notes of a restore, and its `sync_error` unless `failed` already lists that."""
    notes = list(result["notes"])
    sync_error = result.get("sync_error")
    if sync_error and not any(problem["code"] == SyncFailedError.code for problem in result["failed"]):
        notes.append(sync_error)
    return [escape_control_characters(note) for note in notes]


def truncate_entries(entries: list[str]) -> list[str]:
    """Return `entries` escaped. If there are too many for a chat, the last one returned counts those omitted."""
    if len(entries) > _MAX_ENTRY_COUNT:
        shown_count = _MAX_ENTRY_COUNT - 1
        entries = [*entries[:shown_count], f"... and {len(entries) - shown_count:,} more"]
    return [escape_control_characters(entry) for entry in entries]


def collapse_paths(paths: list[str], ignored_roots: list[str]) -> list[str]:
    """Return `paths`, unescaped. If `truncate_entries` would omit any, each ignored tree becomes one entry.

    Those entries come last, so that truncation removes them before any source file.
    """
    if len(paths) <= _MAX_ENTRY_COUNT:
        return paths
    root_set = set(ignored_roots)
    groups = group_rows(PathRow("modified", path, find_ignored_root(path, root_set)) for path in paths)
    groups.sort(key=lambda group: group.root in root_set)
    return ["".join(group.format_label(mark_ignored=False)) for group in groups]


def format_patch_for_user(reply: DiffReply) -> str:
    """Return a `diff` reply for a person to read in a chat: truncated, with tabs expanded and controls escaped."""
    marker = "... truncated; `turnback diff` in a terminal prints the whole patch"
    patch = truncate_patch(reply["patch"], _MAX_USER_PATCH_CHARACTERS, marker)
    lines = [
        escape_control_characters(line.text.removesuffix("\r").expandtabs()) for line in classify_patch_lines(patch)
    ]
    omitted_entries = [f"not shown: {_format_problem(problem)}" for problem in reply["omitted"]]
    return "\n".join(lines + truncate_entries(omitted_entries)) or "no changes"


def format_patch_for_model(reply: DiffReply) -> str:
    """Return a `diff` reply as a tool result: truncated, with whitespace unchanged."""
    patch = truncate_patch(reply["patch"], _MAX_MODEL_PATCH_CHARACTERS, "[truncated: request fewer paths]")
    # A patch may contain bytes that are not UTF-8, which JSON-RPC cannot encode.
    encodable_patch = patch.encode(errors="backslashreplace").decode()
    omitted_entries = [f"omitted {_format_problem(problem)}" for problem in reply["omitted"]]
    return encodable_patch + "\n".join(truncate_entries(omitted_entries)) or "no changes"


def _format_problem(problem: ProblemEntry) -> str:
    return f"{problem['path']}: {problem['reason']}"
