"""The summaries of a restore and of a run, as lines that are escaped and styled for a terminal."""

from collections.abc import Sequence

from turnback.cli.advice import build_advice
from turnback.cli.context import CommandContext
from turnback.cli.output import Style, Styler
from turnback.formatting import path_list
from turnback.formatting.path_list import PathGroup, PathRow
from turnback.text import escape_control_characters
lazy from turnback.formatting.patch import PatchLineKind, classify_patch_lines
lazy from turnback.protocol.replies import ChangesReply, ProblemEntry, RestoreReply

_MAX_RESTORE_PATH_LINES = 40
_MAX_RUN_PATH_LINES = 12
_MAX_LISTED_SESSIONS = 5
_STYLES_BY_KIND = frozendict(
    added=Style.GREEN,
    written=Style.GREEN,
    modified=Style.YELLOW,
    merged=Style.YELLOW,
    deleted=Style.RED,
    conflict=Style.YELLOW,
    failed=Style.RED,
)


def format_path_lines(
    rows: list[PathRow], styler: Styler, *, max_line_count: int | None = None, truncation_hint: str = ""
) -> list[str]:
    """Return one line per path, or per ignored tree and kind.

    If that exceeds `max_line_count`, collapse top-level directories too, truncate, and append `truncation_hint`.
    """
    line_count = len({(path_list.get_ignored_root_or_path(row), row.kind) for row in rows})
    if max_line_count is None or line_count <= max_line_count:
        return [_format_group(group, styler) for group in path_list.group_rows(rows, split_by_kind=True)]
    groups = path_list.group_rows(rows, path_list.get_top_level_name, split_by_kind=True)
    lines = [_format_group(group, styler) for group in groups[:max_line_count]]
    omitted_count = sum(len(group.rows) for group in groups[max_line_count:])
    footer = f"  ... and {omitted_count:,} more; {truncation_hint}" if omitted_count else f"  ({truncation_hint})"
    return [*lines, styler.apply_style(footer, Style.DIM)]


def _format_group(group: PathGroup, styler: Styler) -> str:
    path, suffix = group.format_label()
    return _format_path_line(group.kind, path, styler) + styler.apply_style(suffix, Style.DIM)


def _format_problem(kind: str, problem: ProblemEntry, styler: Styler) -> str:
    return f"{_format_path_line(kind, problem['path'], styler)}: {styler.apply_style(problem['reason'])}"


def _format_path_line(kind: str, path: str, styler: Styler) -> str:
    return f"  {styler.apply_style(kind.ljust(8), _STYLES_BY_KIND[kind])} {escape_control_characters(path)}"


def format_run_report(reply: ChangesReply, session: str, context: CommandContext, styler: Styler) -> list[str]:
    """Return the paths that the turn of a `run` changed, and the command that reverts it."""
    turn = reply["turn"]
    rows = path_list.build_change_rows(reply["changes"])
    counts = path_list.format_counts(rows) or "no changes"
    truncation_hint = f"{context.format_command('revert', turn, '--dry-run')} lists them all"
    lines = [
        styler.apply_style(f"turnback: turn {turn} (session {session}): {counts}", Style.BOLD),
        *format_path_lines(rows, styler, max_line_count=_MAX_RUN_PATH_LINES, truncation_hint=truncation_hint),
    ]
    if rows:
        lines.append(styler.apply_style(f"To undo: {context.format_command('revert', turn)}", Style.DIM))
    return lines


def format_restore_report(
    result: RestoreReply,
    op: str,
    context: CommandContext,
    styler: Styler,
    *,
    paths: Sequence[str] = (),
    session_option: str | None = None,
    is_session_start: bool = False,
) -> list[str]:
    """Return the paths that the restore operation `op` changed or skipped, and the next steps.

    `paths` and `session_option` are the command's PATH arguments and `--session`, which follow-up commands repeat.
    `is_session_start` is true for `restore start`, whose summary already names the session.
    """
    notes = [
        styler.apply_style(note) for note in (*result["notes"], *format_later_sessions(result.get("later_sessions")))
    ]
    if result["summary"] is None:
        advice = [styler.apply_style(line, Style.DIM) for line in build_advice(result, context, paths)]
        prefix = "Could not" if is_incomplete(result) else "Nothing to"
        return [f"{prefix} {'roll back' if op == 'rollback' else op}.", *notes, *advice]
    rows = path_list.build_restore_rows(result)
    counts = path_list.format_counts(rows) or "no path changed"
    heading = f"{_get_heading_prefix(result)} {result['summary']}"
    session_suffix = f" (session {result['session']})" if result["session"] and not is_session_start else ""
    # The purpose of a dry run is to review the plan, so it is never truncated.
    max_line_count = None if result["dry_run"] else _MAX_RESTORE_PATH_LINES
    truncation_hint = "--dry-run and --json list them all"
    return [
        styler.apply_style(heading, Style.BOLD) + styler.apply_style(f"{session_suffix}: {counts}"),
        *format_path_lines(rows, styler, max_line_count=max_line_count, truncation_hint=truncation_hint),
        *(_format_problem("conflict", problem, styler) for problem in path_list.collapse_problems(result["conflicts"])),
        *(_format_problem("failed", problem, styler) for problem in path_list.collapse_problems(result["failed"])),
        *notes,
        *(styler.apply_style(hint, Style.DIM) for hint in _build_hints(result, context, paths, session_option)),
    ]


def format_later_sessions(session_names: list[str] | None) -> list[str]:
    """Return the line, if any, that names the sessions whose later changes a command has left out."""
    if not session_names:
        return []
    omitted_count = len(session_names) - _MAX_LISTED_SESSIONS
    names = ", ".join(session_names[:_MAX_LISTED_SESSIONS]) + (
        f" and {omitted_count} more" if omitted_count > 0 else ""
    )
    return [f"Other sessions have later changes: {names}. Add --all-sessions to include them."]


def is_incomplete(result: RestoreReply) -> bool:
    """Return whether any path conflicted or failed, or later changes prevented a `redo`."""
    return bool(result["conflicts"] or result["failed"] or result.get("retry"))


def _has_changed_paths(result: RestoreReply) -> bool:
    return bool(result["written"] or result["deleted"])


def _get_heading_prefix(result: RestoreReply) -> str:
    if result["dry_run"]:
        return "Would"
    if not is_incomplete(result):
        return "Done:"
    return "Partly done:" if _has_changed_paths(result) else "Could not"


def _build_hints(
    result: RestoreReply, context: CommandContext, paths: Sequence[str], session_option: str | None
) -> list[str]:
    hints = build_advice(result, context, paths)
    if result["dry_run"]:
        hints.append("Nothing was changed. Omit --dry-run to apply this plan.")
    elif _has_changed_paths(result):
        inverse_op = result["way_back"]
        inverse_arguments = [inverse_op] if inverse_op else ["revert", result["step"]]
        if session := session_option if inverse_op else result["session"]:  # `@ID` implies no session
            inverse_arguments += [f"--session={session}"] if session.startswith("-") else ["--session", session]
        hints.append(f"To take this back: {context.format_command(*inverse_arguments)}")
    return hints


def format_patch_lines(patch: str, styler: Styler) -> list[str]:
    """Return the lines of `patch`, escaped and coloured."""
    styles_by_kind = {
        PatchLineKind.FILE_HEADER: Style.BOLD,
        PatchLineKind.FILE_METADATA: Style.BOLD,
        PatchLineKind.HUNK_HEADER: Style.CYAN,
        PatchLineKind.ADDED: Style.GREEN,
        PatchLineKind.REMOVED: Style.RED,
    }
    return [styler.apply_style(line.text, styles_by_kind.get(line.kind)) for line in classify_patch_lines(patch)]
