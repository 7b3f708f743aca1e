"""`log`."""

import argparse
import sys

from turnback.cli import output
from turnback.cli.arguments import (
    ExitStatus,
    Subparsers,
    add_command,
    add_paths_argument,
    add_session_option,
    parse_positive_integer,
)
from turnback.cli.context import CommandContext
from turnback.cli.output import Style, Styler
from turnback.cli.table import Cell, TableRow, format_table
from turnback.formatting.log_rows import format_step_summary, select_restored_paths
from turnback.formatting.units import format_short_timestamp
lazy from turnback.protocol import replies

_DEFAULT_ROW_COUNT = 50
_MAX_PROGRAM_CHARACTERS = 12
_OUTSIDE = "(outside)"


def register_commands(subparsers: Subparsers) -> None:
    """Add `log`."""
    parser = add_command(
        subparsers,
        "log",
        run_log_command,
        summary="list turns, restores and outside changes, or the history of some paths, newest first",
        examples=["turnback log", "turnback log --steps -n 3", "turnback log src/parser.py", "turnback log --json"],
    )
    add_paths_argument(parser, "list the changes to these files and directories, across renames")
    parser.add_argument("--steps", action="store_true", help="list each turn's steps too, as TURN.N")
    add_session_option(parser, "only this session's history")
    limit_group = parser.add_mutually_exclusive_group()
    limit_group.add_argument(
        "-n",
        "--limit",
        type=parse_positive_integer,
        metavar="N",
        help=f"the newest N turns, or changes to PATH (default: {_DEFAULT_ROW_COUNT}; JSON: all)",
    )
    limit_group.add_argument("--all-turns", action="store_true", help="everything that is retained")


def run_log_command(context: CommandContext, options: argparse.Namespace) -> ExitStatus:
    """Print a table of turns or, with PATH arguments, of changes."""
    limit = options.limit or (None if options.json or options.all_turns else _DEFAULT_ROW_COUNT)
    reply: replies.LogReply | replies.PathLogReply
    footer: list[str] = []
    if options.paths:
        paths = [context.resolve_path(path) for path in options.paths]
        reply = context.client.get_path_log(paths, session=options.session, limit=limit)
        lines = [] if options.json else _format_path_log(reply, paths, context)
        empty_message = "No changes to those paths are recorded."
    else:
        reply = context.client.get_log(session=options.session, limit=limit, steps=options.steps)
        lines = [] if options.json else format_table(_build_rows(reply, context.client.root))
        empty_message = f"No turns yet. {context.format_command('run', '--', 'COMMAND')} records one."
        footer = [f"Retention dropped {entry['message']}." for entry in reply.get("dropped", [])]
    if options.json:
        output.print_json(reply)
        return ExitStatus.SUCCESS
    if reply["more"]:
        hint = f"Older {'changes' if options.paths else 'turns'} are omitted; add --all-turns to see them."
        lines.append(Styler(sys.stdout).apply_style(hint, Style.DIM))
    lines += (Styler(sys.stdout).apply_style(line, Style.YELLOW) for line in footer)
    output.print_paged(lines or [empty_message])
    return ExitStatus.SUCCESS


def _build_rows(reply: replies.LogReply, root: str) -> list[TableRow]:
    """Return the rows newest first. A turn's steps follow it."""
    names = reply["short_sessions"]
    groups = [(turn["turn"], 0.0, _build_turn_rows(turn, names, root)) for turn in reply["turns"]]
    groups += [(entry["after_turn"], entry["time"], [_build_restore_row(entry, names)]) for entry in reply["restores"]]
    groups += [(entry["after_turn"], entry["time"], [_build_outside_row(entry)]) for entry in reply["outside"]]
    groups.sort(key=lambda group: group[:2], reverse=True)
    return [row for _, _, rows in groups for row in rows]


def _build_turn_rows(turn: replies.TurnEntry, short_sessions: dict[str, str], root: str) -> list[TableRow]:
    suffix = " (open)" * turn["open"] + " (undone)" * turn["undone"]
    if turn["within"]:
        suffix += f" (within turn {turn['within']})"
    if turn["late"]:
        suffix += f" ({turn['late']} more after it ended)"
    session = short_sessions.get(turn["session"], turn["session"])
    cells = [(str(turn["turn"]), Style.BOLD), *_build_origin_cells(turn["time"], session), *_build_count_cells(turn)]
    turn_row = TableRow(cells, (turn["label"], Style.DIM if turn["undone"] else None), suffix)
    return [turn_row, *(_build_step_row(step, root) for step in reversed(turn.get("steps", [])))]


def _build_step_row(step: replies.StepEntry, root: str) -> TableRow:
    cells = [
        (f"  {step['id']}", None),
        *_build_origin_cells(step["time"], (step["tool"] or "")[:_MAX_PROGRAM_CHARACTERS]),
        *_build_count_cells(step),
    ]
    suffix = " (undone)" * step["undone"] + " (after the turn)" * step["late"]
    return TableRow(cells, (format_step_summary(step, root), Style.DIM if step["undone"] else None), suffix)


def _build_restore_row(restore: replies.RestoreEntry, short_sessions: dict[str, str]) -> TableRow:
    label = f"{restore['command']}: {restore['written']:,} written, {restore['deleted']:,} deleted"
    suffix = " (interrupted)" * (not restore["finished"]) + " (undone)" * restore["undone"]
    session = short_sessions.get(restore["session"] or "", restore["session"] or "(all)")
    cells = [("<", Style.MAGENTA), *_build_origin_cells(restore["time"], session)]
    return TableRow(cells, (label, None), suffix)


def _build_outside_row(entry: replies.OutsideEntry) -> TableRow:
    cells = [(entry["id"], None), *_build_origin_cells(entry["time"], _OUTSIDE), *_build_count_cells(entry)]
    return TableRow(cells, (", ".join(entry["paths"]), Style.DIM), " (undone)" * entry["undone"])


def _build_origin_cells(unix_seconds: float, origin: str) -> list[Cell]:
    return [(format_short_timestamp(unix_seconds), Style.DIM), (origin, Style.CYAN)]


def _build_count_cells(counts: replies.TurnCounts | replies.StepCounts) -> list[Cell]:
    columns = [
        ("+", counts["added"], Style.GREEN),
        ("~", counts["modified"], Style.YELLOW),
        ("-", counts["deleted"], Style.RED),
    ]
    return [(f"{sign}{count}", style if count else Style.DIM) for sign, count, style in columns]


def _format_path_log(reply: replies.PathLogReply, paths: list[str], context: CommandContext) -> list[str]:
    """Return two lines for each change, newest first: what happened, and the command that brings the version back."""
    changes = reply["changes"][::-1]
    styler = Styler(sys.stdout)
    oldest_changes = {change["path"]: change for change in changes}
    rows = [_build_change_row(change, reply["short_sessions"]) for change in changes]
    lines = []
    for change, line in zip(changes, format_table(rows), strict=True):
        hints = []
        if change["kind"] != "deleted":
            restored_paths = select_restored_paths(change, paths)
            hints.append(f"this version: {_format_restore_command(context, change, restored_paths)}")
        if change["kind"] == "deleted" or (change["kind"] == "modified" and oldest_changes[change["path"]] is change):
            hints.append(f"before it:    {_format_restore_command(context, change, [change['path']], '--before')}")
        lines += [line, *(styler.apply_style(f"    {hint}", Style.DIM) for hint in hints)]
    return lines


def _build_change_row(change: replies.PathLogEntry, short_sessions: dict[str, str]) -> TableRow:
    session = change["session"] or ("(all)" if change["restore"] else _OUTSIDE)
    program = change["restore"].partition(" ")[0] if change["restore"] else change["program"] or ""
    cells = [
        (change["point"], Style.BOLD),
        *_build_origin_cells(change["time"], short_sessions.get(session, session)),
        (program[:_MAX_PROGRAM_CHARACTERS], Style.MAGENTA if change["restore"] else None),
        (change["kind"], None),
    ]
    source = f"{change['old_path']} -> " if change["old_path"] else ""
    return TableRow(cells, ("", None), source + change["path"] + "/" * change["directory"])


def _format_restore_command(
    context: CommandContext, change: replies.PathLogEntry, paths: list[str], *options: str
) -> str:
    return context.format_command("restore", "--all", *options, change["point"], *map(context.format_path, paths))
