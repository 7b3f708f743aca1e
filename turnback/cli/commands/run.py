"""`run`."""

import argparse
import os
import re
import shlex
import sys
from collections import Counter
lazy from pathlib import Path

from turnback import locations
from turnback.cli import output
from turnback.cli.arguments import Subparsers, add_command, add_session_option
from turnback.cli.commands.mount import warn_if_shell_bypasses_mount
from turnback.cli.commands.status import format_refused_write, format_unrecorded_programs
from turnback.cli.context import CommandContext
from turnback.cli.output import Style, Styler
from turnback.cli.progress import CompletionProgress
from turnback.protocol.errors import SyncFailedError
from turnback.store.errors import TurnbackError
from turnback.text import escape_control_characters
lazy from turnback.cli.reports import format_restore_report, format_run_report
lazy from turnback.client.lifecycle import CaptureChoice, MountResult, mount_workspace, release_mount
lazy from turnback.config import load_config
lazy from turnback.formatting.path_list import format_turn_counts
lazy from turnback.harnesses.shared_server import disable_shared_server
lazy from turnback.processes.mount_users import describe_bypassing_processes
lazy from turnback.processes.procfs import get_ancestor_pids
lazy from turnback.processes.supervisor import SpawnError, Supervisor, propagate_exit_status
lazy from turnback.protocol.replies import MountInfoReply
lazy from turnback.shim.supervisor import create_supervisor
lazy from turnback.workspaces import discovery
lazy from turnback.workspaces.tool_environment import get_tool_environment

_MAX_LABEL_CHARACTERS = 200
_MAX_CONCURRENT_TURNS = 10
_MAX_SESSION_PREFIX_CHARACTERS = 16
_SESSION_SUFFIX_CHARACTERS = 7
_SESSION_SUFFIX_ALPHABET = "abcdefghjkmnpqrstuvwxyz23456789"  # without the confusable i, l, o, 0 and 1


def register_commands(subparsers: Subparsers) -> None:
    """Add `run`."""
    parser = add_command(
        subparsers,
        "run",
        run_recorded_command,
        summary="run a command as one turn, recording all that it changes in the workspace",
        examples=["turnback run -- claude", "turnback run --restore-on-failure -- sh -c './migrate.sh && make test'"],
        supports_json=False,
    )
    parser.usage = "%(prog)s [-h] [--session S] [--capture MODE] [--restore-on-failure] -- COMMAND ..."
    add_session_option(parser, "add the turn to this session (default: a new one)")
    parser.add_argument(
        "--capture",
        choices=("auto", "fuse", "seccomp"),
        metavar="MODE",
        help="record through fuse or seccomp; auto, the default, uses seccomp where it cannot mount",
    )
    parser.add_argument("--restore-on-failure", action="store_true", help="undo the turn unless the command exits 0")
    parser.add_argument("command", nargs=argparse.REMAINDER, metavar="COMMAND", help="the program and its arguments")


def run_recorded_command(context: CommandContext, options: argparse.Namespace) -> int:
    """Mount if necessary, record the child command as one turn, and return the child's exit status."""
    command = options.command[1:] if options.command[:1] == ["--"] else options.command
    if not command or not command[0]:
        options.parser.error("name a command, as in `turnback run -- make`")
    directory = context.chdir_to_root()
    capture = options.capture or _load_capture_setting(directory)
    mount = mount_workspace(directory, capture=capture, is_leased=True)
    try:
        _print_capture_note(mount, capture, directory)
        return_code = _record_command(
            context, mount, command, options.session, restore_on_failure=options.restore_on_failure
        )
    finally:
        with CompletionProgress() as progress:
            is_released = release_mount(mount, progress.set_progress)
        if not is_released and mount.started and mount.capture == "seccomp":
            output.print_note("Processes of the command are still running, and are recorded until they exit.")
        elif not is_released and mount.started:
            unmount_command = context.format_command("unmount")
            output.print_note(
                f"The workspace is still in use, so it stays mounted until that ends, or until {unmount_command}."
            )
            warn_if_shell_bypasses_mount(mount.mountpoint)
    return propagate_exit_status(return_code)


def _load_capture_setting(directory: str) -> CaptureChoice:
    store = discovery.select_workspace(directory).store
    # Loading imports more than the rest of this command does.
    return load_config(Path(store)).capture if any(map(os.path.exists, locations.get_config_paths(store))) else "auto"


def _print_capture_note(mount: MountResult, capture: CaptureChoice, directory: str) -> None:
    """Say why the capture is not the one that `capture` prefers."""
    if capture == "seccomp" and mount.capture == "fuse":
        output.print_note(f"Recording through FUSE, because {mount.workspace} is mounted already.")
    elif capture == "auto" and mount.capture == "seccomp" and not discovery.find_filtered_workspace(directory):
        reason = mount.fallback_reason or "another run in this workspace does"
        output.print_note(f"Recording through seccomp, without a mount: {reason}.")


def _record_command(
    context: CommandContext,
    mount: MountResult,
    command: list[str],
    session_option: str | None,
    *,
    restore_on_failure: bool,
) -> int:
    """Run `command` in a new turn and print the summary. Return its exit status, or its negated signal number."""
    client = context.client
    directory = _translate_to_mountpoint(context.directory, mount)
    spawned_command = disable_shared_server(command, directory)
    label = shlex.join(command)[:_MAX_LABEL_CHARACTERS]
    session = session_option or _generate_session_name(command[0])
    initial_mount_info = client.get_mount_info()

    def begin_turn() -> int:
        return client.begin_turn(
            session=session, pid=os.getpid(), label=label, command_steps=True, unnamed_run=session_option is None
        )["turn"]

    variables = {"TURNBACK_SESSION": session, "PWD": directory}
    # A supervisor blocks signals, so that none can prevent the end of the turn.
    if mount.capture == "seccomp":
        supervisor = create_supervisor(client.store, begin_turn, mount.lease)
    else:
        supervisor = Supervisor(begin_turn)
        variables |= get_tool_environment(mount.mountpoint)
        _warn_of_bypassing_processes(mount)
    try:
        return_code = supervisor.run(spawned_command, directory, variables)
    except SpawnError as error:
        output.print_error(str(error))
        _end_session(context, session)
        return error.exit_status
    try:
        _end_session(context, session)
        mount_info = client.get_mount_info()
        _warn_of_recording_gaps(supervisor, initial_mount_info, mount_info)
        previous_refusal_time = initial_mount_info.get("last_refusal_time", 0)
        if mount_info.get("last_refusal_time", 0) > previous_refusal_time:
            _warn_of_refused_writes(context, previous_refusal_time)
        _print_run_summary(context, session, supervisor.turns, revert=restore_on_failure and return_code != 0)
    except TurnbackError as error:  # the caller must still receive the command's exit status
        output.print_error(str(error))
    return return_code


def _warn_of_bypassing_processes(mount: MountResult) -> None:
    if names := describe_bypassing_processes(mount.workspace, {*get_ancestor_pids(os.getpid())}):
        output.print_warning(
            f"these programs bypass the mount, so their changes are not recorded: {names}; "
            'restart them, or run `cd "$PWD"` in a shell'
        )


def _warn_of_recording_gaps(supervisor: Supervisor, initial_info: MountInfoReply, final_info: MountInfoReply) -> None:
    is_same_daemon = final_info["pid"] is not None and final_info["pid"] == initial_info["pid"]
    if len(supervisor.turns) > 1 and final_info["pid"] is not None and not supervisor.is_recording_lost:
        output.print_warning("the daemon stopped while the command ran; it was restarted, and began a new turn")
    elif not is_same_daemon:
        output.print_warning("recording stopped while the command ran; what it changed after that cannot be undone")
    initial_counts = Counter(initial_info.get("unrecorded_programs") if is_same_daemon else None)
    if new_counts := Counter(final_info.get("unrecorded_programs")) - initial_counts:
        output.print_warning(f"not recorded: {format_unrecorded_programs(new_counts)}")


def _warn_of_refused_writes(context: CommandContext, after_time: float) -> None:
    for entry in context.client.get_status()["refused_writes"]:
        if entry["time"] > after_time:
            output.print_warning(format_refused_write(entry))


def _end_session(context: CommandContext, session: str) -> None:
    try:
        context.client.end_session(session=session)
    except TurnbackError as error:
        if error.code != SyncFailedError.code:
            raise
        output.print_warning(str(error))  # the turn has ended, and can be summarised and reverted


def _print_run_summary(context: CommandContext, session: str, turns: list[int], *, revert: bool) -> None:
    """Print the changes of `turns` or, with `revert`, revert them and print the result."""
    styler = Styler(sys.stderr)
    lines = []
    for turn in sorted(turns, reverse=revert):
        if revert:
            result = context.client.revert(turn, session=session)
            lines += [
                styler.apply_style(f"turnback: the command failed, so turn {turn} is being undone", Style.BOLD),
                *format_restore_report(result, "restore", context, styler),
            ]
        else:
            changes = context.client.get_changes(session=session, turn=turn, net=True)
            lines += format_run_report(changes, session, context, styler)
    lines += _format_concurrent_turns(context, turns[-1])
    scope_note = f"Only {context.client.root} is covered: nothing outside it is recorded or undone."
    output.print_lines([*lines, styler.apply_style(scope_note, Style.DIM)], sys.stderr)


def _format_concurrent_turns(context: CommandContext, turn: int) -> list[str]:
    """If `turn` changed nothing, list the later turns that did: the command may have left its work to a server."""
    latest_turn = context.client.get_log(limit=1, counts=False)["turns"][-1]["turn"]
    if latest_turn == turn or context.client.get_changes(turn=turn)["changes"]:
        return []
    entries = context.client.get_log(limit=min(latest_turn - turn, _MAX_CONCURRENT_TURNS))["turns"]
    return [
        escape_control_characters(f"Meanwhile, turn {entry['turn']} (session {entry['session']}): {counts}")
        for entry in entries
        if (counts := format_turn_counts(entry))
    ]


def _generate_session_name(program: str) -> str:
    name = re.sub(r"\W+", "-", os.path.basename(program), flags=re.ASCII)
    prefix = name[:_MAX_SESSION_PREFIX_CHARACTERS].strip("-") or "run"
    random_bytes = os.urandom(_SESSION_SUFFIX_CHARACTERS)
    suffix = "".join(_SESSION_SUFFIX_ALPHABET[byte % len(_SESSION_SUFFIX_ALPHABET)] for byte in random_bytes)
    return f"{prefix}-{suffix}"


def _translate_to_mountpoint(directory: str, mount: MountResult) -> str:
    """Return the path of `directory` under the mount point, which differs from the workspace after `mount --at`."""
    if locations.is_inside(directory, mount.mountpoint):
        return directory
    return os.path.normpath(os.path.join(mount.mountpoint, os.path.relpath(directory, mount.workspace)))
