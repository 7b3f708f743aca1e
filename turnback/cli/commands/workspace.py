"""`workspace list`, `add`, `move` and `remove`."""

import argparse

from turnback.cli import output
from turnback.cli.arguments import ExitStatus, Subparsers, add_command, parse_nonempty_string
from turnback.cli.context import CommandContext
from turnback.formatting.units import format_size
lazy from turnback.client import workspaces
lazy from turnback.workspaces.discovery import Location

_LIST_EXAMPLE = "turnback workspace list"
_ADD_EXAMPLE = "turnback workspace add packages/ui"


def register_commands(subparsers: Subparsers) -> None:
    """Add `workspace` and its subcommands."""
    workspace_parser = add_command(
        subparsers,
        "workspace",
        None,
        summary="list, add, move or remove workspaces",
        examples=[_LIST_EXAMPLE, _ADD_EXAMPLE],
        supports_json=False,
    )
    commands = workspace_parser.add_subparsers(title="commands", metavar="list|add|move|remove", required=True)
    add_command(
        commands,
        "list",
        run_list_command,
        summary="list every workspace, with the size of its history",
        examples=[_LIST_EXAMPLE],
    )

    parser = add_command(
        commands,
        "add",
        run_add_command,
        summary="make exactly DIR a workspace, even inside a repository or above several",
        examples=[_ADD_EXAMPLE],
    )
    parser.add_argument("path", type=parse_nonempty_string, metavar="DIR", help="an existing directory")

    parser = add_command(
        commands,
        "move",
        run_move_command,
        summary="attach a history to another directory, such as a copy on another disk",
        examples=["turnback workspace move ~/project /data/project"],
    )
    parser.add_argument("old_path", type=parse_nonempty_string, metavar="OLD", help="the workspace, or its store")
    parser.add_argument("new_path", type=parse_nonempty_string, metavar="NEW", help="the directory with its files now")

    parser = add_command(
        commands,
        "remove",
        run_remove_command,
        summary="irreversibly delete a workspace's history; its files are untouched",
        examples=["turnback workspace remove ~/code"],
    )
    parser.add_argument("path", type=parse_nonempty_string, metavar="DIR", help="the workspace, or its store")


def run_list_command(context: CommandContext, options: argparse.Namespace) -> ExitStatus:
    """Print one line for each workspace."""
    states = workspaces.list_workspaces()
    if options.json:
        output.print_json({"workspaces": states})
        return ExitStatus.SUCCESS
    if not states:
        print("There are no workspaces.")
    for state in states:
        label = "mounted" if state["mounted"] else "missing" if state["missing"] else ""
        output.print_text(f"{format_size(state['store_bytes']):>10}  {label:7}  {state['workspace']}")
    if any(state["missing"] for state in states):
        output.print_note(
            f"A missing workspace was moved or deleted. {context.format_command('workspace', 'move', 'OLD', 'NEW')} "
            f"reattaches its history, and {context.format_command('workspace', 'remove', 'OLD')} deletes it."
        )
    return ExitStatus.SUCCESS


def run_add_command(context: CommandContext, options: argparse.Namespace) -> ExitStatus:
    """Create the store, without mounting."""
    location = workspaces.add_workspace(context.get_absolute_path(options.path))
    return _print_result(location, f"{location.root} is a workspace.", options)


def run_move_command(context: CommandContext, options: argparse.Namespace) -> ExitStatus:
    """Rebind the store."""
    location = workspaces.move_workspace(*map(context.get_absolute_path, (options.old_path, options.new_path)))
    return _print_result(location, f"The history now belongs to {location.root}.", options)


def run_remove_command(context: CommandContext, options: argparse.Namespace) -> ExitStatus:
    """Delete the store."""
    location = workspaces.remove_workspace(context.get_absolute_path(options.path))
    return _print_result(location, f"Deleted the history of {location.root}; its files are untouched.", options)


def _print_result(location: Location, message: str, options: argparse.Namespace) -> ExitStatus:
    if options.json:
        output.print_json({"workspace": location.root, "store": location.store})
    else:
        output.print_text(message)
    return ExitStatus.SUCCESS
