"""`mount` and `unmount`."""

import argparse
import os
lazy import shlex

from turnback import locations
from turnback.cli import output
from turnback.cli.arguments import ExitStatus, Subparsers, add_command, parse_nonempty_string
from turnback.cli.context import CommandContext
from turnback.cli.progress import CompletionProgress, InteractiveClient
from turnback.formatting.store_state import format_incomplete_files
from turnback.store.errors import TurnbackError
lazy from turnback.client.lifecycle import mount_workspace, unmount_workspace
lazy from turnback.processes.mount_users import is_bypassing_mount
lazy from turnback.workspaces.tool_environment import get_tool_environment


def register_commands(subparsers: Subparsers) -> None:
    """Add `mount` and `unmount`."""
    parser = add_command(
        subparsers,
        "mount",
        run_mount_command,
        summary="start recording the workspace",
        examples=['turnback mount && cd "$PWD"', "turnback -C ~/project mount --at ~/project-recorded"],
    )
    parser.add_argument(
        "--at", type=parse_nonempty_string, metavar="PATH", help="mount there, and not over the workspace's own path"
    )
    parser.add_argument("--foreground", action="store_true", help="do not return until unmounted; Ctrl-C unmounts")
    parser.add_argument("--allow-other", action="store_true", help="give other users access, as Docker and sudo need")
    parser.add_argument("--if-needed", action="store_true", help="succeed if it is mounted already")

    add_command(
        subparsers,
        "unmount",
        run_unmount_command,
        summary="stop recording; the history is retained",
        examples=["turnback unmount"],
    )


def run_mount_command(context: CommandContext, options: argparse.Namespace) -> ExitStatus:
    """Start the daemon. Return once it is recording or, with `--foreground`, once it has exited."""
    directory = context.chdir_to_root()
    mountpoint = context.get_absolute_path(options.at) if options.at else None
    result = mount_workspace(
        directory, capture="fuse", at=mountpoint, allow_other=options.allow_other, foreground=options.foreground
    )
    has_mount_options = options.at or options.allow_other or options.foreground
    if not result.started and not options.if_needed and (result.was_permanent or has_mount_options):
        raise TurnbackError(f"{result.workspace} is already mounted; {context.format_command('unmount')} unmounts it")
    if options.foreground and result.started:
        return ExitStatus.SUCCESS
    # Without --json too: this reply reports the crash of an earlier daemon.
    status = InteractiveClient(result.client.root, result.client.store).get_status()
    if options.json:
        output.print_json(status)
    else:
        suffix = "" if result.mountpoint == result.workspace else f" through {result.mountpoint}"
        output.print_text(f"Recording {result.workspace}{suffix}.")
    warn_if_shell_bypasses_mount(result.mountpoint)
    for name, value in get_tool_environment(result.mountpoint).items():
        if name not in os.environ:
            output.print_warning(f"git and pnpm do not search above a mount; run `export {name}={shlex.quote(value)}`")
    return ExitStatus.SUCCESS


def run_unmount_command(context: CommandContext, options: argparse.Namespace) -> ExitStatus:
    """Stop the daemon. Succeed if there is none."""
    shell_directory = os.environ.get("PWD", "")
    context.chdir_to_root()
    root = context.client.root
    with CompletionProgress() as progress:
        was_mounted = unmount_workspace(context.client, progress.set_progress)
    incomplete_files = context.client.get_status()["incomplete_files"] if was_mounted else []
    if options.json:
        output.print_json({"unmounted": was_mounted})
    elif was_mounted:
        output.print_text(f"Stopped recording {root}. Its history is retained, and can still be restored.")
    else:
        output.print_text(f"{root} is not mounted.")
    for line in format_incomplete_files(incomplete_files):
        output.print_warning(line)
    if was_mounted and os.path.isabs(shell_directory) and locations.is_inside(os.path.realpath(shell_directory), root):
        print_unmount_note()
    return ExitStatus.SUCCESS


def print_unmount_note() -> None:
    """Tell the user how to leave a mount that has been removed."""
    output.print_note('Run `cd "$PWD"` in each shell whose working directory was in the mount.')


def warn_if_shell_bypasses_mount(mountpoint: str) -> None:
    """Print a warning if the parent process's working directory is in the backing directory under `mountpoint`."""
    if is_bypassing_mount(os.getppid(), mountpoint):
        output.print_warning(
            "this shell's working directory bypasses the mount, so its changes are not recorded; "
            'run `cd "$PWD"` to enter the mount'
        )
