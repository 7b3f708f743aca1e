"""`status`."""

import argparse
import os
import sys
from collections.abc import Iterator, Mapping

from turnback.cli import output
from turnback.cli.arguments import ExitStatus, Subparsers, add_command
from turnback.cli.commands.mount import warn_if_shell_bypasses_mount
from turnback.cli.context import CommandContext
from turnback.cli.output import Style, Styler
from turnback.formatting.store_state import format_incomplete_files
from turnback.formatting.units import format_size, format_timestamp
from turnback.text import pluralize
from turnback.workspaces.discovery import find_mount_exclusion
lazy from turnback.protocol.replies import RefusedWriteEntry, StatusReply


def register_commands(subparsers: Subparsers) -> None:
    """Add `status`."""
    add_command(
        subparsers,
        "status",
        run_status_command,
        summary="show whether the workspace is being recorded",
        examples=["turnback status"],
    )


def run_status_command(context: CommandContext, options: argparse.Namespace) -> ExitStatus:
    """Print the state of the mount and the store."""
    status = context.client.get_status()
    if options.json:
        output.print_json(status)
        return ExitStatus.SUCCESS
    output.print_lines(f"{title:<12}{text}" for title, text in _format_fields(status, context, Styler(sys.stdout)))
    if status["mountpoint"] is not None:
        warn_if_shell_bypasses_mount(status["mountpoint"])
    return ExitStatus.SUCCESS


def format_refused_write(entry: RefusedWriteEntry) -> str:
    """Return one unescaped line that explains an EBUSY."""
    summary = f"a write failed with EBUSY at {format_timestamp(entry['time'])}: {entry['path']}"
    if entry["pid"] is None:
        return f"{summary}, which was locked by a process that bypasses the mount"
    return (
        f"{summary}, which process {entry['pid']} ({entry['program']}) has locked under the mount; restart that process"
    )


def format_unrecorded_programs(call_counts: Mapping[str, int]) -> str:
    """Return one unescaped line on the programs whose system calls seccomp could not read."""
    programs = ", ".join(f"{name} ({pluralize(count, 'call')})" for name, count in call_counts.items())
    return f"{programs}: their memory is unreadable, so any changes that they made cannot be undone"


def _format_recording_state(status: StatusReply, context: CommandContext, styler: Styler) -> str:
    if status["pid"] is None:
        can_mount = os.path.exists("/dev/fuse") and find_mount_exclusion(status["workspace"]) is None
        arguments = ["mount"] if can_mount else ["run", "--capture", "seccomp", "--", "COMMAND"]
        detail = f", not mounted; {context.format_command(*arguments)} starts it"
        return styler.apply_style("off", Style.YELLOW) + detail
    capture = f"mounted at {status['mountpoint']}" if status["mounted"] else "only inside runs, through seccomp,"
    return styler.apply_style("on", Style.GREEN) + styler.apply_style(f", {capture} by process {status['pid']}")


def _format_fields(status: StatusReply, context: CommandContext, styler: Styler) -> Iterator[tuple[str, str]]:
    """Yield the title and the styled text of each line."""
    yield "Workspace", styler.apply_style(status["workspace"])
    yield "Recording", _format_recording_state(status, context, styler)
    yield "History", f"{pluralize(status['turns'], 'turn')}, {format_size(status['store_bytes'])}"
    yield "Store", styler.apply_style(status["store"])
    for dropped_entry in status.get("dropped", []):
        yield "Dropped", styler.apply_style(dropped_entry["message"])
    if retention_warning := status.get("retention_warning"):
        yield "Retention", styler.apply_style(retention_warning, Style.YELLOW)
    for line in format_incomplete_files(status.get("incomplete_files", [])):
        yield "Large file", styler.apply_style(line, Style.YELLOW)
    if sync_error := status.get("sync_error"):
        yield "Sync failed", styler.apply_style(sync_error, Style.RED)
    for entry in status.get("refused_writes", ()):
        yield "Refused", styler.apply_style(format_refused_write(entry), Style.YELLOW)
    if programs := status.get("unrecorded_programs"):
        yield "Unrecorded", styler.apply_style(format_unrecorded_programs(programs), Style.YELLOW)
    for turn in status["open_turns"]:
        yield "Open turn", styler.apply_style(f"{turn['turn']} (session {turn['session']})")
    if command := status["interrupted"]:
        alternative = "" if command == "redo" else f", or reverse it with {context.format_command('redo')}"
        detail = f"`{command}` did not finish. Repeat it to finish{alternative}."
        yield "Interrupted", styler.apply_style(detail, Style.YELLOW)
    if status["unwatched"]:
        detail = f"over the limit, so reads are slower; see {context.format_command('doctor')}"
        yield "Watches", styler.apply_style(detail, Style.YELLOW)
