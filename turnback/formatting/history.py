"""Steps and file history as plain lines, for a chat or a model."""

from turnback.formatting.path_list import format_turn_counts
from turnback.formatting.units import format_timestamp
from turnback.text import escape_control_characters, truncate_label
lazy from turnback.protocol.replies import LogReply, PathLogEntry, PathLogReply, StepEntry, TurnEntry

_MAX_LABEL_COLUMNS = 200


def format_turn_log(log: LogReply) -> str:
    """Return a line for each turn, oldest first, followed by those of its steps if `log` has them."""
    lines = ["(older turns exist)"] if log["more"] else []
    for turn in log["turns"]:
        lines += [_format_turn(turn), *map(_format_step, turn.get("steps", []))]
    return "\n".join(map(escape_control_characters, lines)) or "no turns yet"


def format_path_log(log: PathLogReply) -> str:
    """Return a line for each change, oldest first, starting with the name by which a restore can return to it."""
    lines = ["(older changes exist)"] if log["more"] else []
    lines += map(_format_change, log["changes"])
    return "\n".join(map(escape_control_characters, lines)) or "no changes to those paths are recorded"


def _format_turn(turn: TurnEntry) -> str:
    states = "".join(f" ({state})" for state in ("open", "undone") if turn[state])
    label = truncate_label(turn["label"], _MAX_LABEL_COLUMNS) or "no label"
    return f"turn {turn['turn']}{states}: {format_turn_counts(turn) or 'no changes'}: {label}"


def _format_step(step: StepEntry) -> str:
    counts = format_turn_counts(step)
    tool, summary = step["tool"] or "", step["summary"] or ""
    call = summary if summary.startswith(f"{tool} ") else f"{tool} {summary}".strip() or "no summary"
    return f"  step {step['id']}{' (undone)' * step['undone']}: {counts}: {call}"


def _format_change(change: PathLogEntry) -> str:
    source = f"{change['old_path']} -> " if change["old_path"] else ""
    actor = change["restore"] or change["program"] or "an unknown program"
    if change["session"] is None and change["restore"] is None:
        actor += ", outside any session"
    return (
        f"{change['point']} {format_timestamp(change['time'])} {change['kind']} {source}{change['path']} (by {actor})"
    )
