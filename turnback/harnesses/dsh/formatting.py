"""The output of the slash commands. dsh shows the first line, and the rest when the user expands the row."""

from turnback.formatting.chat import collapse_paths, format_restore_lines, format_restore_notes, truncate_entries
from turnback.formatting.remedies import PURPOSES_BY_FLAG_REMEDY, format_remedy_flag
from turnback.harnesses.dsh.turns import TurnIndex, is_subagent_turn
from turnback.protocol.replies import RestoreReply, TurnEntry
from turnback.text import escape_control_characters, pluralize

MAX_LISTED_TURNS = 50
_MAX_LABEL_CHARACTERS = 60


def format_roller_report(result: RestoreReply, seq: int, turn_index: TurnIndex) -> str:
    """Return `result` in the format of the roller plugin. It has no conflicts, so they are listed as failures."""
    unrecorded_notes = [] if seq else format_unrecorded_turns(turn_index)
    boundary = "the start of recording" if unrecorded_notes else "session start"
    if seq:
        dsh_turn = turn_index.get_dsh_turn(seq)
        boundary = f"turn/end {seq} (turn {dsh_turn})" if dsh_turn else f"turn/end {seq}"
    failures = [f"{conflict['path']}: conflict: {conflict['reason']}" for conflict in result["conflicts"]]
    failures += [f"{failure['path']}: restore: {failure['reason']}" for failure in result["failed"]]
    lines = [
        f"{'Would restore' if result['dry_run'] else 'Restored'} files to {boundary}.",
        *_format_section("Written", len(result["written"]), collapse_paths(result["written"], result["ignored"])),
        *_format_section("Deleted", len(result["deleted"]), collapse_paths(result["deleted"], result["ignored"])),
        *_format_section("Failed", len(failures), failures),
        *format_restore_notes(result),
        *unrecorded_notes,
        *format_advice(result, f"/roller-restore {seq or 'start'}"),
    ]
    return "\n".join(lines)


def format_unrecorded_turns(turn_index: TurnIndex) -> list[str]:
    """Return a line that qualifies a restore to the start, if the session is older than its recording."""
    event = turn_index.find_last_event_before_recording()
    if event is None:
        return []
    return [f"Recording began after turn/end {event.seq} (turn {event.dsh_turn}); changes until then are not undone."]


def format_advice(result: RestoreReply, command: str) -> list[str]:
    """Return `command` with each flag that avoids a conflict in `result`, one per line."""
    remedies = {remedy for problem in (*result["conflicts"], *result["failed"]) for remedy in problem["remedies"]}
    return [
        f"{purpose}: {command} {format_remedy_flag(remedy)}"
        for remedy, purpose in PURPOSES_BY_FLAG_REMEDY.items()
        if remedy in remedies
    ]


def _format_section(heading: str, path_count: int, entries: list[str]) -> list[str]:
    return [f"{heading} ({path_count}):", *(f"- {entry}" for entry in truncate_entries(entries) or ["none"])]


def format_restore_report(subcommand: str, result: RestoreReply, root: str) -> str:
    """Return the `result` of `/turnback SUBCOMMAND`, with absolute paths under `root`."""
    lines = format_restore_lines(result, root)
    if result["summary"] is None:
        return "\n".join([f"{'could not' if 'retry' in result else 'nothing to'} {subcommand}", *lines])
    heading = f"{result['summary']}: {len(result['written']):,} restored, {len(result['deleted']):,} deleted"
    unrestored_count = len(result["conflicts"]) + len(result["failed"])
    if unrestored_count:
        heading += f", {unrestored_count:,} not restored"
    if result["dry_run"]:
        heading += " (dry run: nothing was changed)"
    if result["conflicts"]:
        lines.append("--merge keeps both sides' edits, and --force overwrites the other side's.")
    is_partial = unrestored_count and (result["written"] or result["deleted"]) and not result["dry_run"]
    if is_partial and subcommand != "restore":
        lines.append(f"To finish, once the cause is removed: /turnback {subcommand} --resume")
    return "\n".join([escape_control_characters(heading), *lines])


def format_turn_list(turns: list[TurnEntry], seqs_by_turn: dict[int, int], session: str) -> str:
    """Return a table of the newest MAX_LISTED_TURNS of `turns`, which are the history of `session`."""
    if not turns:
        return "no turns recorded in this session yet"
    heading = f"the newest {MAX_LISTED_TURNS} turns" if len(turns) > MAX_LISTED_TURNS else pluralize(len(turns), "turn")
    lines = [f"{heading}; go back with /turnback restore SEQ", _format_row("seq", "turn", "changes", "prompt")]
    for turn in turns[-MAX_LISTED_TURNS:]:
        counts = {"+": turn["added"], "~": turn["modified"], "-": turn["deleted"]}
        changes = " ".join(f"{symbol}{count}" for symbol, count in counts.items() if count) or "none"
        flags = {"subagent": is_subagent_turn(turn, session), "running": turn["open"], "undone": turn["undone"]}
        prefix = "".join(f"[{flag}] " for flag, is_set in flags.items() if is_set)
        label = escape_control_characters(turn["label"][:_MAX_LABEL_CHARACTERS])
        lines.append(_format_row(seqs_by_turn.get(turn["turn"], "-"), turn["turn"], changes, prefix + label))
    return "\n".join(lines)


def _format_row(seq: int | str, turn: int | str, changes: str, prompt: str) -> str:
    return f"{seq:>7} {turn:>5}  {changes:<16} {prompt}".rstrip()
