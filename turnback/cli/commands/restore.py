"""`undo`, `redo`, `restore`, `revert` and `rollback`."""

import argparse
import os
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
    parse_positive_integer,
)
from turnback.cli.context import CommandContext
from turnback.client.history_selection import find_foreign_repository, find_newest_change
from turnback.client.operations import RestoreOptions
from turnback.store.errors import TurnbackError
from turnback.text import quote_shell_argument
from turnback.workspaces.discovery import Location
lazy from turnback.cli.commands.mount import print_unmount_note
lazy from turnback.cli.hunk_prompt import prompt_for_hunks
lazy from turnback.cli.reports import format_restore_report, is_incomplete
lazy from turnback.client.deleted_workspace import resume_deleted_history
lazy from turnback.protocol.replies import RestoreReply


def register_commands(subparsers: Subparsers) -> None:
    """Add the five restore commands."""
    _add_restore_command(
        subparsers,
        "undo",
        summary="reverse the newest turn that changed something",
        examples=["turnback undo", "turnback undo --dry-run", "turnback undo --session chat-1"],
    )
    _add_restore_command(
        subparsers, "redo", summary="reverse the newest undo or other restore", examples=["turnback redo"]
    )

    parser = _add_restore_command(
        subparsers,
        "restore",
        summary="restore the state at the end of an earlier or later turn",
        examples=[
            "turnback restore 3",
            "turnback restore --before 3.2",
            "turnback restore start",
            "turnback restore 3 src/parser.py",
        ],
    )
    parser.add_argument(
        "turn",
        type=parse_point_argument,
        metavar="TURN",
        help="a turn, a step, a checkpoint, or `start`: before the session's first turn",
    )
    parser.add_argument("--before", action="store_true", help="go to just before TURN, not to its end")
    add_paths_argument(parser, "restore only these files and directories")

    parser = _add_restore_command(
        subparsers,
        "revert",
        summary="reverse one turn and keep the later ones",
        examples=["turnback revert 2", "turnback revert 2 --merge"],
    )
    parser.add_argument("turn", type=_parse_reverted_point, metavar="TURN", help="the turn or step to reverse")
    add_paths_argument(parser, "reverse only its changes to these files and directories")

    parser = _add_restore_command(
        subparsers,
        "rollback",
        summary="undo the newest file mutations, each one path in one step",
        examples=["turnback rollback", "turnback rollback 5"],
    )
    parser.add_argument(
        "count", type=parse_positive_integer, nargs="?", default=1, metavar="COUNT", help="how many (default: 1)"
    )


def _parse_reverted_point(text: str) -> int | str:
    if point_name := parse_point_argument(text):
        return point_name
    raise argparse.ArgumentTypeError(f"`{text}` is not a turn; `turnback restore start` returns to the start")


def _add_restore_command(subparsers: Subparsers, op: str, *, summary: str, examples: list[str]) -> Parser:
    parser = add_command(subparsers, op, run_restore_command, summary=summary, examples=examples)
    parser.set_defaults(op=op, resume=False, patch=False)
    parser.add_argument("--dry-run", action="store_true", help="show the plan and change nothing")
    parser.add_argument("--force", action="store_true", help="also overwrite what others changed since")
    parser.add_argument("--merge", action="store_true", help="keep others' edits to a text file if they do not overlap")
    parser.add_argument("--keep-git", action="store_true", help="do not restore git's commits, branches and index")
    if op in ("undo", "restore", "revert"):
        parser.add_argument("-p", "--patch", action="store_true", help="ask about each hunk, as `git restore -p` does")
    if op in ("undo", "redo"):
        parser.add_argument("--resume", action="store_true", help=f"retry the paths that the previous {op} left")
    scope_group = parser.add_mutually_exclusive_group()
    add_session_option(scope_group, "whose changes (default: the session that last changed something)")
    add_all_sessions_option(scope_group)
    scope_group.add_argument("--all", action="store_true", help="everyone's changes, your own included")
    return parser


def run_restore_command(context: CommandContext, options: argparse.Namespace) -> ExitStatus:
    """Run the restore operation `options.op` and print its report."""
    with resume_deleted_history(context.directory) as was_unmounted:
        if options.op in ("undo", "rollback") and not (options.session or options.all or options.all_sessions):
            options.session = _find_repository_session(context, options.op)
        exit_status = _restore_and_report(context, options)
    if was_unmounted:
        print_unmount_note()
    return exit_status


def _find_repository_session(context: CommandContext, op: str) -> str | None:
    """In a workspace of unrelated repositories, return the session that last changed the command's repository."""
    client = context.client
    repository = find_foreign_repository(Location(client.root, client.store), context.directory)
    if repository is None:
        return None
    path = os.path.relpath(repository, client.root)
    if change := find_newest_change(client, path, lambda entry: entry["session"]):
        return change["session"]
    command = f"`turnback -C {quote_shell_argument(client.root)} {op}`"
    raise TurnbackError(f"no session has changed {repository} under the mount of {client.root}; {command} covers all")


def _restore_and_report(context: CommandContext, options: argparse.Namespace) -> ExitStatus:
    selection = RestoreOptions()
    if options.patch:
        preview = _send_restore_request(context, options, RestoreOptions(dry_run=True, hunks=True))
        if preview["hunks"]:
            selection["hunk_ids"] = prompt_for_hunks(preview["hunks"])
            if not selection["hunk_ids"]:
                output.print_note("No hunk was chosen, so nothing was changed.")
                return ExitStatus.SUCCESS
        else:
            selection["dry_run"] = True  # reports the conflicts, and cannot restore what was never offered
    result = _send_restore_request(context, options, selection)
    if "dry_run" in selection and not (result["written"] or result["deleted"]):
        result["dry_run"] = options.dry_run  # the report is that of a restore in which every path conflicted
    if options.json:
        output.print_json(result)
    else:
        lines = format_restore_report(
            result,
            options.op,
            context,
            output.Styler(sys.stdout),
            paths=options.paths if options.op in ("restore", "revert") else (),
            session_option=options.session,
            is_session_start=options.op == "restore" and options.turn == 0,
        )
        output.print_lines(lines)
    return ExitStatus.INCOMPLETE if is_incomplete(result) else ExitStatus.SUCCESS


def _send_restore_request(
    context: CommandContext, options: argparse.Namespace, overrides: RestoreOptions
) -> RestoreReply:
    client = context.client
    restore_options = RestoreOptions(
        session=options.session,
        all=options.all,
        all_sessions=options.all_sessions or None,
        dry_run=options.dry_run,
        force=options.force,
        merge=options.merge,
        keep_git=options.keep_git,
        resume=options.resume or None,
    )
    restore_options |= overrides
    match options.op:
        case "restore":
            return client.restore(
                options.turn,
                before=options.before or None,
                paths=context.resolve_paths(options.paths),
                **restore_options,
            )
        case "revert":
            return client.revert(options.turn, paths=context.resolve_paths(options.paths), **restore_options)
        case "rollback":
            return client.rollback(options.count, **restore_options)
        case "redo":
            return client.redo(**restore_options)
        case _:
            return client.undo(**restore_options)
