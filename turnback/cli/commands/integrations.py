"""`install`, `uninstall`, `hook`, `mcp` and `ui`."""

import argparse
import sys

from turnback.cli import output
from turnback.cli.arguments import ExitStatus, Parser, Subparsers, add_command, parse_nonempty_string
from turnback.cli.context import CommandContext
from turnback.client.client import Client
from turnback.store.errors import TurnbackError
lazy from turnback import hook
lazy from turnback.harnesses.dsh.session_logs import repair_session_logs
lazy from turnback.harnesses.install.installer import install_harness, uninstall_harness
lazy from turnback.harnesses.mcp_server import run_mcp_server
lazy from turnback.ui.app import run_timeline

_HARNESS_NAMES = ("dsh", "claude-code", "codex", "copilot", "cursor", "gemini", "opencode", "qwen")


def register_commands(subparsers: Subparsers) -> None:
    """Add `install`, `uninstall`, `hook`, `mcp` and `ui`."""
    for name, summary in (
        ("install", "make a harness report its turns and tool calls"),
        ("uninstall", "remove turnback from a harness's settings"),
    ):
        parser = add_command(
            subparsers,
            name,
            run_installer_command,
            summary=summary,
            examples=[f"turnback {name} claude-code", f"turnback {name} codex --project"],
            supports_json=False,
        )
        parser.set_defaults(uninstall=name == "uninstall", repair_logs=False)
        _add_harness_argument(parser)
        parser.add_argument("--project", action="store_true", help="in this directory's settings, not in the user's")
        parser.add_argument("--profile", type=parse_nonempty_string, metavar="NAME", help="the profile, for dsh")
        if name == "install":
            parser.add_argument("--repair-logs", action="store_true", help="for dsh: repair logs that 0.1.0 wrote to")

    parser = add_command(
        subparsers,
        "hook",
        run_hook_command,
        summary="read one harness event from stdin",
        examples=["turnback hook claude-code < event.json"],
        supports_json=False,
    )
    _add_harness_argument(parser)

    add_command(
        subparsers,
        "mcp",
        run_mcp_command,
        summary="serve history and undo to a model over MCP",
        examples=["claude mcp add turnback -- turnback mcp"],
        supports_json=False,
    )
    add_command(
        subparsers,
        "ui",
        run_ui_command,
        summary="browse and restore turns in a terminal timeline",
        examples=["turnback ui"],
        supports_json=False,
    )


def _add_harness_argument(parser: Parser) -> None:
    parser.add_argument("harness", choices=_HARNESS_NAMES, metavar="HARNESS", help=", ".join(_HARNESS_NAMES))


def run_installer_command(context: CommandContext, options: argparse.Namespace) -> ExitStatus:
    """Add turnback to a harness's settings, or remove it, and print what changed."""
    if options.repair_logs and options.harness != "dsh":
        raise TurnbackError(f"--repair-logs is for dsh only; omit it for {options.harness}")
    edit_settings = uninstall_harness if options.uninstall else install_harness
    project = context.directory if options.project else None
    lines = repair_session_logs() if options.repair_logs else []
    lines += edit_settings(options.harness, project=project, profile=options.profile)
    output.print_lines(map(output.Styler(sys.stdout).apply_style, lines))
    return ExitStatus.SUCCESS


def run_hook_command(context: CommandContext, options: argparse.Namespace) -> int:
    """Run the hook. `turnback.__main__` does so directly, except for unusual spellings such as `-CDIR`."""
    return hook.main(options.harness, options.directory)


def run_mcp_command(context: CommandContext, options: argparse.Namespace) -> ExitStatus:
    """Serve MCP on stdin and stdout until the client disconnects."""
    # Codex does not wait for a slow server. The SDK imports its client and its HTTP transports, which stay unused.
    sys.set_lazy_imports_filter(lambda importer, _name, _fromlist: (importer or "").partition(".")[0] == "mcp")
    sys.set_lazy_imports("all")
    run_mcp_server(context.directory)
    return ExitStatus.SUCCESS


def run_ui_command(context: CommandContext, options: argparse.Namespace) -> ExitStatus:
    """Run the terminal UI until the user quits."""
    client = Client.find(context.directory)  # `context.client` would print over the screen
    if not (output.is_terminal(sys.stdin) and output.is_terminal(sys.stdout)):
        raise TurnbackError(f"the timeline needs a terminal; {context.format_command('log')} prints the same turns")
    context.chdir_to_root()
    run_timeline(client)
    return ExitStatus.SUCCESS
