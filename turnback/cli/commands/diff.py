"""`diff` and `export`."""

import argparse
import os
import re
import sys

from turnback.cli import output
from turnback.cli.arguments import (
    ExitStatus,
    Parser,
    Subparsers,
    add_all_sessions_option,
    add_command,
    add_paths_argument,
    add_session_option,
    parse_point_argument,
)
from turnback.cli.context import CommandContext
from turnback.cli.output import Styler
from turnback.client.operations import ChangeRange
from turnback.protocol.points import CHECKPOINT_PATTERN, POINT_PATTERN
lazy from turnback.cli.reports import format_later_sessions, format_patch_lines, format_path_lines
lazy from turnback.formatting import path_list
lazy from turnback.protocol.replies import ChangesReply, DiffReply, ExportReply

_RANGE_PATTERN = rf"(?P<turn>{POINT_PATTERN})|(?P<start>{POINT_PATTERN})?\.\.(?P<end>{POINT_PATTERN})?"


def register_commands(subparsers: Subparsers) -> None:
    """Add `diff` and `export`."""
    parser = add_command(
        subparsers,
        "diff",
        run_diff_command,
        summary="print what turns changed, as a patch that `git apply` accepts",
        examples=[
            "turnback diff                  the newest turn that changed something",
            "turnback diff 3 src            turn 3, in src only",
            "turnback diff 3..5             from the end of turn 3 to the end of turn 5",
            "turnback diff 3.2              one step",
            "turnback diff tests-pass..     all sessions' changes since that checkpoint",
            "turnback diff start.. --stat   the paths that the session has changed so far",
        ],
    )
    parser.usage = (
        "%(prog)s [-h] [--json] [--stat] [--ignored] [--session S | --all-sessions] [TURN[..TURN]] [PATH ...]"
    )
    add_paths_argument(parser, "only these files and directories; write ./3 for one named like a turn")
    parser.add_argument("--stat", action="store_true", help="list the changed paths instead")
    parser.add_argument("--ignored", action="store_true", help="include ignored directories, such as node_modules")
    _add_scope_options(parser)

    parser = add_command(
        subparsers,
        "export",
        run_export_command,
        summary="print turns as an mbox that `git am` accepts, with a commit per turn",
        examples=["turnback export > turns.mbox", "turnback export 3..5 | git -C ../review am"],
    )
    parser.usage = "%(prog)s [-h] [--json] [--session S | --all-sessions] [TURN[..TURN]] [PATH ...]"
    add_paths_argument(parser, "only these files and directories")
    _add_scope_options(parser)


def _add_scope_options(parser: Parser) -> None:
    scope_group = parser.add_mutually_exclusive_group()
    add_session_option(scope_group, "only this session's changes")
    add_all_sessions_option(scope_group)


def run_diff_command(context: CommandContext, options: argparse.Namespace) -> ExitStatus:
    """Print a patch or, with `--stat`, the changed paths."""
    change_range = _build_change_range(context, options)
    empty_message = "No changes to those paths." if change_range["paths"] else "No changes."
    if options.stat:
        changes = context.client.get_changes(**change_range)
        if options.json:
            output.print_json(changes)
        else:
            _print_changes(changes, empty_message)
    elif options.json:
        output.print_json(context.client.get_diff(ignored=options.ignored or None, **change_range))
    else:
        diff = context.client.get_diff(ignored=options.ignored or None, **change_range)
        _print_patch(diff["patch"], diff, empty_message)
    return ExitStatus.SUCCESS


def run_export_command(context: CommandContext, options: argparse.Namespace) -> ExitStatus:
    """Print an mbox."""
    reply = context.client.export_turns(**_build_change_range(context, options))
    if options.json:
        output.print_json(reply)
    else:
        _print_patch(reply["mbox"], reply, "No changes.")
    return ExitStatus.SUCCESS


def _build_change_range(context: CommandContext, options: argparse.Namespace) -> ChangeRange:
    change_range, paths = _split_range_and_paths(context, options.paths)
    if change_range.get("turn") == 0:
        options.parser.error("`start` is not a turn; `start..` selects all changes since the start")
    change_range["session"] = options.session
    change_range["all_sessions"] = options.all_sessions or None
    change_range["paths"] = context.resolve_paths(paths)
    return change_range


def _split_range_and_paths(context: CommandContext, arguments: list[str]) -> tuple[ChangeRange, list[str]]:
    """Parse the first argument as `TURN` or `[TURN]..[TURN]` if it has that form. `..` alone is a path."""
    match = re.fullmatch(_RANGE_PATTERN, arguments[0]) if arguments and arguments[0] != ".." else None
    if match is None or _is_path_argument(context, match):
        return ChangeRange(), arguments
    turns = {name: parse_point_argument(text) for name, text in match.groupdict().items() if text}
    return ChangeRange(turn=turns.get("turn"), start=turns.get("start"), end=turns.get("end")), arguments[1:]


def _is_path_argument(context: CommandContext, match: re.Match[str]) -> bool:
    """A checkpoint's name is also a valid path. It means the path if that exists, or if it is no checkpoint's."""
    names = {text for text in match.groups() if text and re.fullmatch(CHECKPOINT_PATTERN, text)}
    if not names:
        return False
    if os.path.lexists(context.get_absolute_path(match[0])):
        return True
    return bool(match["turn"]) and all(
        entry["name"] not in names for entry in context.client.list_checkpoints()["checkpoints"]
    )


def _print_changes(reply: ChangesReply, empty_message: str) -> None:
    if rows := path_list.build_change_rows(reply["changes"]):
        output.print_paged([*format_path_lines(rows, Styler(sys.stdout)), path_list.format_counts(rows)])
    else:
        output.print_note(empty_message)
    _print_later_sessions(reply["later_sessions"])


def _print_patch(patch: str, reply: DiffReply | ExportReply, empty_message: str) -> None:
    if not patch and not reply["omitted"]:
        output.print_note(empty_message)
    elif output.is_terminal(sys.stdout):
        output.print_paged(format_patch_lines(patch, Styler(sys.stdout)))
    else:
        output.write_bytes(patch.encode(errors="surrogateescape"))
    for problem in reply["omitted"]:
        output.print_note(f"Not in the patch: {problem['path']}: {problem['reason']}")
    _print_later_sessions(reply["later_sessions"])


def _print_later_sessions(session_names: list[str]) -> None:
    if session_names:  # spares the usual diff the import
        for line in format_later_sessions(session_names):
            output.print_note(line)
