"""`checkpoint`."""

import argparse

from turnback.cli import output
from turnback.cli.arguments import ExitStatus, Subparsers, add_command
from turnback.cli.context import CommandContext
from turnback.formatting.units import format_timestamp


def register_commands(subparsers: Subparsers) -> None:
    """Add `checkpoint`."""
    parser = add_command(
        subparsers,
        "checkpoint",
        run_checkpoint_command,
        summary="name the present moment, for `restore`, `diff` and `show`",
        examples=[
            "turnback checkpoint tests-pass",
            "turnback diff tests-pass..",
            "turnback restore tests-pass",
            "turnback checkpoint --delete tests-pass",
        ],
    )
    action_group = parser.add_mutually_exclusive_group(required=True)
    action_group.add_argument("name", nargs="?", metavar="NAME", help="the new checkpoint's name")
    action_group.add_argument("--list", action="store_true", help="list the checkpoints, newest first")
    action_group.add_argument("--delete", metavar="NAME", help="delete that checkpoint; no file changes")


def run_checkpoint_command(context: CommandContext, options: argparse.Namespace) -> ExitStatus:
    """Create, list or delete checkpoints."""
    if options.list:
        reply = context.client.list_checkpoints()
        lines = [f"{format_timestamp(entry['time'])}  {entry['name']}" for entry in reversed(reply["checkpoints"])]
        lines = lines or [f"No checkpoints. {context.format_command('checkpoint', 'NAME')} creates one."]
    elif options.delete is not None:
        reply = context.client.delete_checkpoint(options.delete)
        lines = [f"Deleted checkpoint {options.delete}."]
    else:
        reply = context.client.create_checkpoint(options.name)
        lines = [
            f"Created checkpoint {options.name}. To return to it: {context.format_command('restore', options.name)}"
        ]
    if options.json:
        output.print_json(reply)
    else:
        for line in lines:
            output.print_text(line)
    return ExitStatus.SUCCESS
