"""`completion`."""

import argparse

lazy import shtab

from turnback.cli.arguments import ExitStatus, Subparsers, add_command
from turnback.cli.context import CommandContext


def register_commands(subparsers: Subparsers) -> None:
    """Add `completion`."""
    parser = add_command(
        subparsers,
        "completion",
        run_completion_command,
        summary="print a shell's completion script",
        examples=[
            "turnback completion bash > ~/.local/share/bash-completion/completions/turnback",
            'turnback completion zsh > "$fpath[1]/_turnback"',
            "turnback completion fish > ~/.config/fish/completions/turnback.fish",
        ],
        supports_json=False,
    )
    parser.add_argument("shell", choices=("bash", "zsh", "fish"), help="the shell")


def run_completion_command(context: CommandContext, options: argparse.Namespace) -> ExitStatus:
    """Print the completion script for `options.shell`."""
    _set_completers(options.root_parser, {"PATH": shtab.FILE, "DIR": shtab.DIRECTORY})
    print(shtab.complete(options.root_parser, options.shell))
    return ExitStatus.SUCCESS


def _set_completers(parser: argparse.ArgumentParser, completers_by_metavar: dict[object, object]) -> None:
    """Set shtab's `complete` attribute recursively. Doing so here spares the other commands the import of shtab."""
    for action in parser._actions:
        if action.metavar in completers_by_metavar:
            vars(action)["complete"] = completers_by_metavar[action.metavar]
        elif isinstance(action.choices, dict):
            for subparser in action.choices.values():
                _set_completers(subparser, completers_by_metavar)
