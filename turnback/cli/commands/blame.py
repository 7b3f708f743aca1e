"""`blame`."""

import argparse
import sys

from turnback.cli import output
from turnback.cli.arguments import ExitStatus, Subparsers, add_command
from turnback.cli.context import CommandContext
from turnback.cli.output import Style, Styler
from turnback.text import count_columns, truncate_label

_MAX_PROMPT_COLUMNS = 24


def register_commands(subparsers: Subparsers) -> None:
    """Add `blame`."""
    parser = add_command(
        subparsers,
        "blame",
        run_blame_command,
        summary="print each line of a file with the step and the prompt that last wrote it",
        examples=["turnback blame src/parser.py"],
    )
    parser.add_argument("path", metavar="PATH", help="a text file")


def run_blame_command(context: CommandContext, options: argparse.Namespace) -> ExitStatus:
    """Print the file. A line that no session wrote has `-` as its step."""
    reply = context.client.get_blame(context.resolve_path(options.path))
    if options.json:
        output.print_json(reply)
        return ExitStatus.SUCCESS
    styler = Styler(sys.stdout)
    prompts: dict[str | None, str] = {None: ""}
    for name, step in reply["steps"].items():
        prompts[name] = truncate_label(step["prompt"], _MAX_PROMPT_COLUMNS)
    name_width = max(map(len, reply["steps"]), default=1)
    prompt_width = max(map(count_columns, prompts.values()))
    number_width = len(str(len(reply["lines"])))
    prefixes = {
        name: f"{styler.apply_style((name or '-').ljust(name_width), Style.BOLD)}  "
        + styler.apply_style(prompt + " " * (prompt_width - count_columns(prompt)), Style.CYAN)
        for name, prompt in prompts.items()
    }
    texts = (styler.apply_style(line["text"].removesuffix("\r")) for line in reply["lines"])
    output.print_paged(
        [
            f"{prefixes[line['step']]}  {line['line']:{number_width}}) {text}"
            for line, text in zip(reply["lines"], texts, strict=True)
        ]
    )
    return ExitStatus.SUCCESS
