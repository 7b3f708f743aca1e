"""The questions of `--patch`."""

import collections
import sys

from turnback.cli import output
from turnback.cli.output import Style, Styler
from turnback.cli.reports import format_patch_lines
from turnback.protocol.replies import HunkEntry
from turnback.text import escape_control_characters

_HELP = """\
y - discard this hunk
n - keep this hunk
a - discard this hunk and all later hunks in the file
d - keep this hunk and all later hunks in the file
s - split this hunk into smaller ones
q - keep this hunk and all later ones, and restore what was chosen
Ctrl-C changes nothing."""


def prompt_for_hunks(hunks: list[HunkEntry]) -> list[str]:
    """Ask about each hunk on stderr, and return the ids of those to discard. The end of the input counts as `q`."""
    styler = Styler(sys.stderr)
    pending = collections.deque(hunks)
    selected_ids: list[str] = []
    answers_by_path: dict[str, str] = {}
    while pending:
        hunk = pending.popleft()
        answer = answers_by_path.get(hunk["path"]) or _prompt_for_hunk(hunk, len(pending), styler)
        if answer == "q":
            break
        if answer == "s":
            parts = reversed(hunk["parts"].items())
            pending.extendleft(hunk | {"patch": patch, "parts": {part_id: patch}} for part_id, patch in parts)
        if answer in ("a", "d"):
            answers_by_path[hunk["path"]] = answer
        if answer in ("y", "a"):
            selected_ids += hunk["parts"]
    return selected_ids


def _prompt_for_hunk(hunk: HunkEntry, remaining_count: int, styler: Styler) -> str:
    heading = styler.apply_style(f"{escape_control_characters(hunk['path'])}: {hunk['description']}", Style.BOLD)
    output.print_lines([heading, *format_patch_lines(hunk["patch"], styler)], sys.stderr)
    answers = ["y", "n", "a", "d", *["s"] * (len(hunk["parts"]) > 1), "q"]
    question = (
        f"Discard this {'hunk' if hunk['patch'] else 'change'} ({remaining_count} more) [{','.join(answers)},?]? "
    )
    while True:
        print(styler.apply_style(question, Style.CYAN), end="", file=sys.stderr, flush=True)
        line = sys.stdin.buffer.readline() if sys.stdin else b""
        if not line or not output.is_terminal(sys.stdin):
            print(file=sys.stderr)  # no echo has ended the line
        answer = line.decode(errors="replace").strip().lower()[:1] if line else "q"
        if answer in answers:
            return answer
        print(_HELP, file=sys.stderr)
