"""`turn begin` and `turn end`."""

import argparse

from turnback.cli import output
from turnback.cli.arguments import (
    ExitStatus,
    Subparsers,
    add_command,
    add_session_option,
    parse_nonempty_string,
    parse_positive_integer,
)
from turnback.cli.context import CommandContext
from turnback.client.operations import SessionIdentity

_BEGIN_EXAMPLE = 'turnback turn begin --label "try the new parser"'
_END_EXAMPLE = "turnback turn end"
_SESSION_HELP = "the turn's session (default: `default`)"


def register_commands(subparsers: Subparsers) -> None:
    """Add `turn` and its two subcommands."""
    turn_parser = add_command(
        subparsers,
        "turn",
        None,
        summary="mark a turn's boundaries manually",
        examples=[_BEGIN_EXAMPLE, _END_EXAMPLE],
        supports_json=False,
    )
    turn_subparsers = turn_parser.add_subparsers(title="commands", metavar="begin|end", required=True)

    parser = add_command(
        turn_subparsers,
        "begin",
        run_turn_begin_command,
        summary="open a turn",
        examples=[_BEGIN_EXAMPLE, "turnback turn begin --session chat-1 --pid $$"],
    )
    add_session_option(parser, _SESSION_HELP)
    parser.add_argument("--label", metavar="TEXT", help="what `log` shows for it")
    parser.add_argument(
        "--pid", type=parse_positive_integer, help="the session owns only this process and its descendants"
    )
    lineage_group = parser.add_mutually_exclusive_group()
    lineage_group.add_argument(
        "--parent", type=parse_nonempty_string, metavar="S", help="a new session is a subagent of S, undone with it"
    )
    lineage_group.add_argument(
        "--fork-of", type=parse_nonempty_string, metavar="S", help="a new session inherits the history of S so far"
    )

    parser = add_command(
        turn_subparsers, "end", run_turn_end_command, summary="close the session's open turn", examples=[_END_EXAMPLE]
    )
    add_session_option(parser, _SESSION_HELP)


def run_turn_begin_command(context: CommandContext, options: argparse.Namespace) -> ExitStatus:
    """Begin a turn and print its number."""
    identity = SessionIdentity(session=options.session, pid=options.pid)
    if options.parent:
        identity |= {"parent": options.parent, "relation": "subagent"}
    elif options.fork_of:
        identity |= {"parent": options.fork_of, "relation": "fork"}
    reply = context.client.begin_turn(label=options.label, **identity)
    if options.json:
        output.print_json(reply)
    else:
        print(f"Began turn {reply['turn']}.")
    if options.pid is None and not options.json:
        output.print_note("Until `turn end`, it claims every change here, yours too, that no other session owns.")
    if not reply["covered"] and context.client.get_mount_info()["mountpoint"] is None:
        output.print_warning(
            f"seccomp records this workspace, and process {options.pid} is in no run, so its changes are not recorded; "
            "start it with `turnback run`"
        )
    elif not reply["covered"]:
        output.print_warning(
            f"the working directory of process {options.pid} bypasses the mount, so its changes are not recorded; "
            'run `cd "$PWD"` in it'
        )
    return ExitStatus.SUCCESS


def run_turn_end_command(context: CommandContext, options: argparse.Namespace) -> ExitStatus:
    """End the session's open turn, if it has one."""
    reply = context.client.end_turn(session=options.session)
    if options.json:
        output.print_json(reply)
    else:
        print("No turn was open." if reply["turn"] is None else f"Ended turn {reply['turn']}.")
    return ExitStatus.SUCCESS
