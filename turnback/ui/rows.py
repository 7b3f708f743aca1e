"""The rows of the timeline's first pane. Each names a point that can be inspected and restored."""

import bisect
import dataclasses
from collections.abc import Iterable
from typing import Literal

from turnback.formatting.log_rows import format_step_summary, select_restored_paths
from turnback.protocol import replies
from turnback.protocol.points import PointName

type RowKind = Literal["turn", "step", "restore", "outside", "checkpoint", "change"]
# The preceding turn, the time since, 1 for the turn itself, and the step's ordinal. Rows are shown in descending order.
type RowKey = tuple[int, float, int, int]
type Counts = tuple[int, int, int]  # added, modified, deleted


@dataclasses.dataclass(frozen=True, kw_only=True)
class Row:
    """`origin` is the session or the tool. `path` is set in a file's history."""

    kind: RowKind
    key: RowKey
    point: PointName
    time: float
    session: str | None
    origin: str
    label: str
    counts: Counts = (0, 0, 0)
    is_open: bool = False
    is_undone: bool = False
    path: str | None = None


def build_turn_row(turn: replies.TurnEntry, short_sessions: dict[str, str]) -> Row:
    """Return the row of a turn, whose entry has counts."""
    prefix = f"in {turn['within']}: " if turn["within"] else ""
    suffix = f" ({turn['late']:,} more after it ended)" if turn["late"] else ""
    return Row(
        kind="turn",
        key=(turn["turn"], 0, 1, 0),
        point=turn["turn"],
        time=turn["time"],
        session=turn["session"],
        origin=short_sessions.get(turn["session"], turn["session"]),
        label=prefix + turn["label"] + suffix,
        counts=_get_counts(turn),
        is_open=turn["open"],
        is_undone=turn["undone"],
    )


def build_step_rows(turn: replies.TurnEntry, root: str) -> list[Row]:
    """Return the rows of the steps that the entry `turn` has."""
    return [
        Row(
            kind="step",
            key=(turn["turn"], 0, 0, ordinal),
            point=step["id"],
            time=step["time"],
            session=turn["session"],
            origin=step["tool"] or "",
            label=format_step_summary(step, root),
            counts=_get_counts(step),
            is_undone=step["undone"],
        )
        for ordinal, step in enumerate(turn.get("steps", []))
    ]


def build_restore_row(restore: replies.RestoreEntry, short_sessions: dict[str, str]) -> Row:
    """Return the row of a restore."""
    state = "" if restore["finished"] else " (interrupted)"
    return Row(
        kind="restore",
        key=(restore["after_turn"], restore["time"], 0, 0),
        point=restore["id"],
        time=restore["time"],
        session=restore["session"],
        origin=short_sessions.get(restore["session"] or "", restore["session"] or "(all)"),
        label=f"{restore['command']}{state}: {restore['written']:,} written, {restore['deleted']:,} deleted",
        is_undone=restore["undone"],
    )


def build_outside_row(entry: replies.OutsideEntry) -> Row:
    """Return the row of the changes that no session made."""
    return Row(
        kind="outside",
        key=(entry["after_turn"], entry["time"], 0, 0),
        point=entry["id"],
        time=entry["time"],
        session=None,
        origin="(outside)",
        label=", ".join(entry["paths"]),
        counts=_get_counts(entry),
        is_undone=entry["undone"],
    )


def build_checkpoint_rows(checkpoints: Iterable[replies.CheckpointEntry], turn_rows: list[Row]) -> list[Row]:
    """Return a row for each checkpoint, which follows the last of the ascending `turn_rows` that began before it."""
    rows = []
    for checkpoint in checkpoints:
        index = bisect.bisect(turn_rows, checkpoint["time"], key=lambda row: row.time)
        key = (turn_rows[index - 1].key[0] if index else 0, checkpoint["time"], 0, 0)
        name = checkpoint["name"]
        rows.append(
            Row(
                kind="checkpoint",
                key=key,
                point=name,
                time=checkpoint["time"],
                session=None,
                origin="checkpoint",
                label=name,
            )
        )
    return rows


def build_change_rows(log: replies.PathLogReply, path: str) -> list[Row]:
    """Return the rows of the history of `path`."""
    rows = []
    for index, change in enumerate(log["changes"]):
        source = f"{change['old_path']} -> " if change["old_path"] else ""
        actor = change["restore"] or change["program"]
        session = change["session"] or ("(all)" if change["restore"] else "(outside)")
        rows.append(
            Row(
                kind="change",
                key=(0, change["time"], 0, index),
                point=change["point"],
                time=change["time"],
                session=change["session"],
                origin=log["short_sessions"].get(session, session),
                label=f"{change['kind']} {source}{change['path']}" + (f" ({actor})" if actor else ""),
                path=select_restored_paths(change, [path])[0],
            )
        )
    return rows


def _get_counts(entry: replies.TurnEntry | replies.StepCounts) -> Counts:
    return entry["added"], entry["modified"], entry["deleted"]
