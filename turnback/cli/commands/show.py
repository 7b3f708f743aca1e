"""`show`."""

import argparse
import sys
lazy import base64

from turnback.cli import output
from turnback.cli.arguments import ExitStatus, Subparsers, add_command, parse_point_argument
from turnback.cli.context import CommandContext


def register_commands(subparsers: Subparsers) -> None:
    """Add `show`."""
    parser = add_command(
        subparsers,
        "show",
        run_show_command,
        summary="print a file as it was at the end of a turn",
        examples=["turnback show 3 src/parser.py", "turnback show start logo.png > /tmp/old-logo.png"],
    )
    parser.add_argument(
        "turn", type=parse_point_argument, metavar="TURN", help="a turn, a step, a checkpoint or `start`"
    )
    parser.add_argument("path", metavar="PATH", help="the file")


def run_show_command(context: CommandContext, options: argparse.Namespace) -> ExitStatus:
    """Print a version of a file: escaped on a terminal, and byte for byte to a pipe."""
    path = context.resolve_path(options.path)
    chunks = context.client.read_file_chunks(options.turn, path)
    if options.json:
        content = b"".join(chunks)
        output.print_json({"path": path, "size": len(content), "data": base64.b64encode(content).decode()})
    elif output.is_terminal(sys.stdout):
        styler = output.Styler(sys.stdout)
        text = b"".join(chunks).decode(errors="surrogateescape")
        output.print_paged([styler.apply_style(line) for line in text.removesuffix("\n").split("\n")])
    else:
        for chunk in chunks:
            output.write_bytes(chunk)
    return ExitStatus.SUCCESS
