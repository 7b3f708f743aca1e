"""`gc`, `check` and `purge`."""

import argparse
import sys

from turnback.cli import output
from turnback.cli.arguments import ExitStatus, Subparsers, add_command, add_paths_argument
from turnback.cli.context import CommandContext
from turnback.cli.output import Style, Styler
from turnback.formatting.units import format_size
from turnback.text import escape_control_characters, pluralize
lazy from turnback.client.history_guard import require_outside_caller
lazy from turnback.protocol.replies import CheckReply, GcReply, PurgeReply
lazy from turnback.service.workspaces import Orphan, delete_store, find_orphans


def register_commands(subparsers: Subparsers) -> None:
    """Add `gc`, `check` and `purge`."""
    parser = add_command(
        subparsers,
        "gc",
        run_gc_command,
        summary="apply retention now, and find stores whose workspace no longer exists",
        examples=["turnback gc", "turnback gc --delete-orphans"],
    )
    parser.add_argument("--delete-orphans", action="store_true", help="delete those stores")

    add_command(
        subparsers,
        "check",
        run_check_command,
        summary="verify the history, and list any corrupt paths",
        examples=["turnback check"],
    )

    parser = add_command(
        subparsers,
        "purge",
        run_purge_command,
        summary="irreversibly delete the history of paths",
        examples=["turnback purge .env", "turnback purge --all"],
    )
    add_paths_argument(parser, "the files and directories whose history to delete")
    parser.add_argument("--all", action="store_true", help="delete the whole history of the workspace")


def run_gc_command(context: CommandContext, options: argparse.Namespace) -> ExitStatus:
    """Collect garbage in the current workspace, if there is one, and list or delete orphaned stores."""
    orphans = find_orphans()
    reply = None
    if context.is_in_workspace() and all(orphan.store != context.client.store for orphan in orphans):
        reply = context.client.collect_garbage()
    if options.delete_orphans:
        require_outside_caller(None if reply is None else context.client.store)
        for orphan in orphans:
            delete_store(orphan.store)
    if options.json:
        orphan_entries = [{**orphan._asdict(), "deleted": options.delete_orphans} for orphan in orphans]
        output.print_json({**(reply or {}), "orphans": orphan_entries})
    else:
        _print_gc_report(reply, orphans, orphans_deleted=options.delete_orphans)
    return ExitStatus.SUCCESS


def _print_gc_report(reply: GcReply | None, orphans: list[Orphan], *, orphans_deleted: bool) -> None:
    if reply is not None:
        print(f"Dropped {pluralize(reply['turns'], 'turn')}. {_format_size_change(reply)}")
    elif not orphans:
        print("Nothing to do: this is not a workspace, and every store's workspace still exists.")
    verb = "Deleted" if orphans_deleted else "Found"
    for orphan in orphans:
        size = format_size(orphan.bytes)
        output.print_text(f"{verb} the store of {orphan.workspace}, which no longer exists: {orphan.store} ({size})")
    if orphans and not orphans_deleted:
        print("If those workspaces were removed permanently, `turnback gc --delete-orphans` deletes their history.")


def run_check_command(context: CommandContext, options: argparse.Namespace) -> ExitStatus:
    """Verify the store. Fail if anything is corrupt."""
    reply = context.client.check_integrity()
    if options.json:
        output.print_json(reply)
    else:
        _print_check_report(reply, context)
    return ExitStatus.ERROR if reply["problems"] else ExitStatus.SUCCESS


def _print_check_report(reply: CheckReply, context: CommandContext) -> None:
    problems = reply["problems"]
    print(f"Checked {pluralize(reply['records'], 'record')}: {len(problems) or 'none'} corrupt.")
    prefix = Styler(sys.stdout).apply_style("corrupt", Style.RED)
    for problem in problems:
        turns = f" (turns: {', '.join(map(str, problem['turns']))})" if problem["turns"] else ""
        print(" ", prefix, escape_control_characters(f"{problem['path']}: {problem['reason']}{turns}"))
    if problems:
        purge_command = context.format_command("purge", "PATH")
        print(f"Everything else can still be restored. {purge_command} deletes the history of a corrupt path.")


def run_purge_command(context: CommandContext, options: argparse.Namespace) -> ExitStatus:
    """Delete the history of the given paths, or with `--all` all history."""
    if options.all == bool(options.paths):
        options.parser.error("name the paths whose history to delete, or else use --all for the whole history")
    if options.all:  # a workspace above this one also has the history of other projects
        context.select_nearest_workspace()
    paths = context.resolve_paths(options.paths)
    if paths is None and not options.all:
        options.parser.error("PATH is the whole workspace; use --all to delete the whole history")
    reply = context.client.purge(paths=paths)
    if options.json:
        output.print_json(reply)
    else:
        records = pluralize(reply["records"], "record")
        print(f"Purged {records}; the workspace's files are untouched. {_format_size_change(reply)}")
    return ExitStatus.SUCCESS


def _format_size_change(reply: GcReply | PurgeReply) -> str:
    return f"The store went from {format_size(reply['bytes_before'])} to {format_size(reply['bytes_after'])}."
