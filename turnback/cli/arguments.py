"""What the command declarations share: the parser class, common options, value types and exit statuses."""

import argparse
import enum
import functools
import re
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, override

from turnback.cli import output
from turnback.cli.context import CommandContext
from turnback.protocol.points import MAX_NUMBER_DIGITS, POINT_PATTERN, PointName


class ExitStatus(enum.IntEnum):
    """The exit statuses of docs/commands.md."""

    SUCCESS = 0
    ERROR = 1
    USAGE = 2
    INCOMPLETE = 3  # a restore had conflicts or failures


class Parser(argparse.ArgumentParser):
    """Rejects abbreviated options, and reports a usage error in one escaped line."""

    def __init__(self, **kwargs: Any) -> None:
        # add_argument creates a formatter. One without a width imports shutil, which is a tenth of the start-up time.
        fixed_width_formatter = functools.partial(argparse.HelpFormatter, width=80)
        super().__init__(formatter_class=fixed_width_formatter, allow_abbrev=False, **kwargs)

    @override
    def print_help(self, file: Any = None) -> None:
        self.formatter_class = argparse.RawDescriptionHelpFormatter  # wraps at the terminal's width
        super().print_help(file)

    @override
    def error(self, message: str) -> NoReturn:
        output.print_error(f"{message}; see `{self.prog} --help`")
        self.exit(ExitStatus.USAGE)


type Handler = Callable[[CommandContext, argparse.Namespace], int]
type Subparsers = argparse._SubParsersAction[Parser]


def add_command(
    subparsers: Subparsers,
    name: str,
    handler: Handler | None,
    *,
    summary: str,
    examples: Sequence[str],
    supports_json: bool = True,
) -> Parser:
    """Add the command `name` and return its parser. `handler` is None if it only groups subcommands.

    The parsed options include `handler` and `parser`.
    """
    parser = subparsers.add_parser(
        name,
        help=summary,
        description=f"{summary[0].upper()}{summary[1:]}.",
        epilog="examples:\n" + "\n".join(f"  {example}" for example in examples),
    )
    parser.set_defaults(handler=handler, parser=parser)
    if supports_json:
        parser.add_argument("--json", action="store_true", help="print the whole result as JSON")
    return parser


def add_paths_argument(parser: Parser, help_text: str) -> None:
    """Add any number of PATH arguments, as `paths`."""
    parser.add_argument("paths", nargs="*", default=[], metavar="PATH", help=help_text)


def add_session_option(parser: argparse._ActionsContainer, help_text: str) -> None:
    """Add `--session` to a parser or an argument group."""
    parser.add_argument("--session", type=parse_nonempty_string, metavar="S", help=help_text)


def add_all_sessions_option(parser: argparse._ActionsContainer) -> None:
    """Add `--all-sessions` to a parser or an argument group."""
    parser.add_argument("--all-sessions", action="store_true", help="every session's changes, but not outside ones")


def parse_nonempty_string(text: str) -> str:
    """Reject the empty string, so that an unset shell variable cannot select a default session or directory."""
    if not text:
        raise argparse.ArgumentTypeError("must not be empty")
    return text


def parse_positive_integer(text: str) -> int:
    """Return `text` as an integer of at least 1."""
    if not _is_decimal_number(text) or int(text) == 0:
        raise argparse.ArgumentTypeError(f"expected a positive integer, not {text!r}")
    return int(text)


def parse_point_argument(text: str) -> PointName:
    """Return a turn number, 0 for `start`, or the name of a step or a checkpoint."""
    if not re.fullmatch(POINT_PATTERN, text):
        raise argparse.ArgumentTypeError(
            f"expected a turn or step from `turnback log`, a checkpoint or `start`, not {text!r}"
        )
    if text == "start":
        return 0
    return int(text) if _is_decimal_number(text) else text


def _is_decimal_number(text: str) -> bool:
    return text.isascii() and text.isdigit() and len(text) <= MAX_NUMBER_DIGITS
