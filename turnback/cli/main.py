"""Build the parser, run the selected command, and convert each expected failure to one line and an exit status."""

import argparse
import importlib
import io
import os
import sys
from typing import Any, NoReturn, override
lazy import signal
lazy from importlib import metadata

from turnback.cli import output
from turnback.cli.arguments import ExitStatus, Parser, add_paths_argument, parse_nonempty_string
from turnback.cli.context import CommandContext
from turnback.store.errors import TurnbackError

# The modules of `cli.commands` in the order of `--help`, each with the commands that need no other module's parsers.
_COMMANDS_BY_MODULE = frozendict(
    run=("run",),
    mount=("mount", "unmount"),
    turn=("turn",),
    status=("status",),
    log=("log",),
    diff=("diff", "export"),
    show=("show",),
    blame=("blame",),
    checkpoint=("checkpoint",),
    restore=("undo", "redo", "restore", "revert", "rollback"),
    workspace=("workspace",),
    maintenance=("gc", "check", "purge"),
    doctor=("doctor",),
    integrations=("install", "uninstall", "hook", "mcp", "ui"),
    completion=(),
)
_SIGNAL_EXIT_STATUS_BASE = 128
_EPILOG = """\
examples:
  turnback install codex          record that agent from now on, wherever you start it
  turnback run -- COMMAND         record everything that a program changes here
  turnback log                    list the turns
  turnback diff                   show what the latest turn changed
  turnback undo                   reverse that turn; `turnback redo` reapplies it
  turnback restore start          restore the state before the session's first turn

exit status: 0 done, 1 error, 2 usage, 3 some paths conflicted or failed"""


class _VersionAction(argparse.Action):
    """Like argparse's `version` action, but reads the package metadata only if the option is given."""

    @override
    def __call__(self, parser: argparse.ArgumentParser, *args: Any, **kwargs: Any) -> NoReturn:
        print("turnback", metadata.version("turnback"))
        parser.exit()


def build_parser(command_name: str | None = None) -> Parser:
    """Return a parser for `command_name`, or for all commands. The parsed options include it as `root_parser`."""
    parser = Parser(
        prog="turnback",
        description="Undo for everything a coding agent does to a workspace.",
        epilog=_EPILOG,
    )
    parser.set_defaults(root_parser=parser)
    parser.add_argument(
        "-C", dest="directory", type=parse_nonempty_string, metavar="DIR", help="act as if started in DIR"
    )
    parser.add_argument("--version", action=_VersionAction, nargs=0, help="print the version and exit")
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    module_names = [module_name for module_name, names in _COMMANDS_BY_MODULE.items() if command_name in names]
    for module_name in module_names or _COMMANDS_BY_MODULE:
        importlib.import_module(f"turnback.cli.commands.{module_name}").register_commands(subparsers)
    return parser


def parse_arguments(arguments: list[str]) -> argparse.Namespace:
    """Return the parsed options. Raise SystemExit after printing help or a usage error."""
    # Building every command's parser would take a fifth of a short command's time.
    parser = build_parser(next(iter(arguments[2:] if arguments[:1] == ["-C"] else arguments), None))
    if not arguments:
        parser.print_help(sys.stderr)
        parser.exit(ExitStatus.USAGE)
    options, unparsed_arguments = parser.parse_known_args(arguments)
    if unparsed_arguments and "paths" in options:
        # argparse consumes only the first run of paths, which leaves `b` in `restore 3 a --force b`.
        paths_parser = Parser(prog=options.parser.prog)
        add_paths_argument(paths_parser, "")
        options.paths = options.paths + paths_parser.parse_args(unparsed_arguments).paths
    elif unparsed_arguments:
        options.parser.error(f"unrecognized arguments: {' '.join(unparsed_arguments)}")
    return options


def run_command_line(arguments: list[str]) -> int:
    """Run the command in `arguments`, which exclude the program name, and return its exit status."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        options = parse_arguments(arguments)
        exit_status = int(options.handler(CommandContext(options.directory), options))
        print(end="", flush=True)  # unlike sys.stdout.flush(), this accepts a closed stdout
    except BrokenPipeError:
        # The interpreter flushes stdout again at exit, and would print the same error.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _SIGNAL_EXIT_STATUS_BASE + signal.SIGPIPE
    except KeyboardInterrupt:
        return _SIGNAL_EXIT_STATUS_BASE + signal.SIGINT
    except TurnbackError as error:
        output.print_error(str(error))
        return ExitStatus.ERROR
    except OSError as error:
        output.print_error(f"{error}; run `turnback doctor`")
        return ExitStatus.ERROR
    return exit_status
