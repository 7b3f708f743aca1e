"""Rich text for the status bar, log entries, paths, patches and plans. User text is escaped, never parsed as markup."""

import os
import time
import zlib
from typing import NamedTuple

from rich.text import Text

from turnback.formatting.patch import PatchLineKind, classify_patch_lines
from turnback.formatting.path_list import PathGroup, build_restore_rows, collapse_problems, group_rows
from turnback.formatting.units import format_size
from turnback.protocol.replies import BlameReply, DiffReply, RestoreReply, StatusReply
from turnback.text import escape_control_characters, pluralize
from turnback.ui.rows import Row

GREEN = "#8ad48a"
YELLOW = "#e8c468"
RED = "#f08080"
BLUE = "#7ab8f5"
PURPLE = "#d49af0"
GREY = "#909090"

_SESSION_COLOURS = ("#6cd4d4", BLUE, "#f0a878", "#f09ac0", "#b8d47a", "#b0a8f8")
_COLOURS_BY_ROW_KIND = frozendict(added=GREEN, written=GREEN, modified=YELLOW, merged=YELLOW, deleted=RED)
# Kinds that are not listed are not displayed.
_COLOURS_BY_PATCH_LINE_KIND = frozendict(
    {
        PatchLineKind.FILE_METADATA: GREY,
        PatchLineKind.HUNK_HEADER: BLUE,
        PatchLineKind.CONTEXT: "",
        PatchLineKind.ADDED: GREEN,
        PatchLineKind.REMOVED: RED,
        PatchLineKind.NO_NEWLINE_MARKER: GREY,
    }
)
_SYMBOLS_BY_ROW_KIND = frozendict(restore="<", checkpoint="*")
_POINT_COLUMN_WIDTH = 6
_PROMPT_COLUMN_WIDTH = 20
_SESSION_COLUMN_WIDTH = 12
_COUNTS_COLUMN_WIDTH = 11
_KIND_COLUMN_WIDTH = 9
_TAB_WIDTH = 4
_MAX_LINE_CHARACTERS = 2000


class Line(NamedTuple):
    """Unescaped text and its Rich style. It is converted to `Text` only when it is in view."""

    text: str
    style: str = ""


def render_line(line: Line) -> Text:
    """Return `line` escaped, and truncated if it is very long."""
    text = line.text if len(line.text) <= _MAX_LINE_CHARACTERS else line.text[:_MAX_LINE_CHARACTERS] + "…"
    return Text.assemble((escape_control_characters(text.expandtabs(_TAB_WIDTH)), line.style))


def measure_width(lines: list[Line]) -> int:
    """Return the width, in characters, that `lines` need for horizontal scrolling."""
    max_width = max((len(line.text.expandtabs(_TAB_WIDTH)) for line in lines), default=0)
    return min(max_width, _MAX_LINE_CHARACTERS + 1)


def render_error(error: Exception) -> Text:
    """Return the message of `error`, escaped and in red."""
    return Text(escape_control_characters(str(error)), RED)


def render_status(status: StatusReply) -> Text:
    """Return the content of the status bar."""
    name = escape_control_characters(os.path.basename(status["workspace"]))
    state = ("● recording", GREEN) if status["pid"] else ("○ not mounted", YELLOW)
    text = Text.assemble((name, "bold"), "  ", state)
    text.append(f"  {pluralize(status['turns'], 'turn')}, {format_size(status['store_bytes'])}", GREY)
    if status["interrupted"]:
        text.append(f"  interrupted: {escape_control_characters(status['interrupted'])}", RED)
    if sync_error := status.get("sync_error"):
        text.append(f"  {escape_control_characters(sync_error)}", RED)
    return text


def render_row(row: Row) -> Text:
    """Return a row of the first pane."""
    name = _SYMBOLS_BY_ROW_KIND.get(row.kind, str(row.point))
    text = Text.assemble((f"{name:>{_POINT_COLUMN_WIDTH}}", "" if row.kind == "step" else "bold"))
    text.append(f" {_format_short_time(row.time)} ", GREY)
    text.append_text(_render_session(row.origin))
    counts = zip("+~-", row.counts, (GREEN, YELLOW, RED), strict=True)
    count_text = Text.assemble(" ", *((f"{sign}{count} ", colour) for sign, count, colour in counts if count))
    if row.kind in ("turn", "step", "outside"):
        count_text.pad_right(max(0, _COUNTS_COLUMN_WIDTH - len(count_text)))
    text.append_text(count_text)
    text.append("● running " * row.is_open, GREEN)
    text.append("undone " * row.is_undone, PURPLE)
    label = escape_control_characters(" ".join(row.label.split())[:_MAX_LINE_CHARACTERS])
    text.append(label, GREY if row.is_undone else PURPLE if row.kind in _SYMBOLS_BY_ROW_KIND else "")
    return text


def _format_short_time(unix_seconds: float) -> str:
    local_time = time.localtime(unix_seconds)
    is_today = local_time[:3] == time.localtime()[:3]
    return time.strftime("%H:%M " if is_today else "%b %d", local_time)


def _render_session(session: str) -> Text:
    colour = _SESSION_COLOURS[zlib.crc32(ascii(session).encode()) % len(_SESSION_COLOURS)]
    text = Text.assemble((escape_control_characters(session), colour))
    text.truncate(_SESSION_COLUMN_WIDTH, overflow="ellipsis", pad=True)
    return text


def build_group_line(group: PathGroup) -> Line:
    """Return the line for one path or one collapsed tree."""
    path, suffix = group.format_label()
    kind = group.kind
    return Line(f"{kind:{_KIND_COLUMN_WIDTH}}{path}{suffix}", _COLOURS_BY_ROW_KIND[kind])


def build_patch_lines(reply: DiffReply) -> list[Line]:
    """Return the diff of one file, without the header lines that only name it."""
    lines = []
    for kind, text in classify_patch_lines(reply["patch"]):
        if kind is PatchLineKind.BINARY_HEADER:
            lines.append(Line("Binary content changed.", YELLOW))
            break
        if kind in _COLOURS_BY_PATCH_LINE_KIND:
            lines.append(Line(text.removesuffix("\r"), _COLOURS_BY_PATCH_LINE_KIND[kind]))
    lines += [Line(f"Not shown: {problem['reason']}", YELLOW) for problem in reply["omitted"]]
    return lines or [Line("The content is the same.", GREY)]


def build_hunk_lines(patch: str) -> list[Line]:
    """Return the lines of one hunk, which has no file header."""
    colours_by_prefix = {"+": GREEN, "-": RED, "@": BLUE}
    lines = [Line(text.removesuffix("\r"), colours_by_prefix.get(text[0], "")) for text in patch.split("\n") if text]
    return lines or [Line("This change is kept or discarded as a whole.", GREY)]


def build_blame_lines(reply: BlameReply) -> list[Line]:
    """Return a file's lines, each after its step and prompt."""
    prompts = {name: " ".join(step["prompt"].split()) for name, step in reply["steps"].items()}
    width = _PROMPT_COLUMN_WIDTH
    return [
        Line(
            f"{line['step'] or '-':>{_POINT_COLUMN_WIDTH}} {prompts.get(line['step'] or '', ''):{width}.{width}} "
            + line["text"].removesuffix("\r"),
            "" if line["step"] else GREY,
        )
        for line in reply["lines"]
    ]


def build_plan_lines(plan: RestoreReply) -> list[Line]:
    """Return the lines of a restore's plan or result. Problems come first, so that a long plan cannot hide them."""
    lines = []
    conflicts = collapse_problems(plan["conflicts"])
    failures = collapse_problems(plan["failed"])
    for kind, problems, colour in (("conflict", conflicts, YELLOW), ("failed", failures, RED)):
        for problem in problems:
            lines.append(Line(f"{kind:{_KIND_COLUMN_WIDTH}}{problem['path']}", f"bold {colour}"))
            lines.append(Line(" " * _KIND_COLUMN_WIDTH + problem["reason"], colour))
    lines += [Line(note, GREY) for note in plan["notes"]]
    if later_sessions := plan.get("later_sessions"):
        lines.append(Line(f"Other sessions have later changes: {', '.join(later_sessions)}. s includes them.", YELLOW))
    return lines + [build_group_line(group) for group in group_rows(build_restore_rows(plan))]
