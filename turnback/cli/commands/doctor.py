"""`doctor`."""

import argparse
import sys

from turnback.cli import output
from turnback.cli.arguments import ExitStatus, Subparsers, add_command
from turnback.cli.context import CommandContext
from turnback.cli.output import Style, Styler
lazy from turnback.doctor import run_checks

_STYLES_BY_LEVEL = frozendict(ok=Style.GREEN, warning=Style.YELLOW, problem=Style.RED)
_LEVEL_COLUMN_WIDTH = 8


def register_commands(subparsers: Subparsers) -> None:
    """Add `doctor`."""
    add_command(
        subparsers,
        "doctor",
        run_doctor_command,
        summary="check the system and the workspace, and print the fix for each problem",
        examples=["turnback doctor"],
    )


def run_doctor_command(context: CommandContext, options: argparse.Namespace) -> ExitStatus:
    """Print each check's finding. Fail if any has the level `problem`."""
    findings = run_checks(context.directory)
    if options.json:
        output.print_json({"findings": [finding._asdict() for finding in findings]})
    else:
        styler = Styler(sys.stdout)
        for finding in findings:
            level = styler.apply_style(finding.level.ljust(_LEVEL_COLUMN_WIDTH), _STYLES_BY_LEVEL[finding.level])
            print(level, styler.apply_style(f"{finding.check}: {finding.detail}"))
            if finding.fix:
                indent = " " * _LEVEL_COLUMN_WIDTH
                print(indent, styler.apply_style("fix:", Style.BOLD), styler.apply_style(finding.fix))
    return ExitStatus.ERROR if any(finding.level == "problem" for finding in findings) else ExitStatus.SUCCESS
