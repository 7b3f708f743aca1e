"""The operation `export`: turns as an mbox for `git am`."""

import itertools
from collections.abc import Iterator
lazy import base64
lazy import email.header
lazy import email.utils
lazy import textwrap

from turnback.protocol import replies, requests
from turnback.restore.diff.changes import PathChange
from turnback.restore.git.paths import find_git_directory
from turnback.restore.history.versions import Version
from turnback.service.context import RequestContext
from turnback.service.patches import PatchBuilder, load_ignore_rules
from turnback.service.selection import select_steps
from turnback.service.turn_changes import compute_step_changes
from turnback.service.workspace import HistorySnapshot
from turnback.store.records import StepRecord, TurnRecord
from turnback.text import escape_control_characters, truncate_label

# git recognises the start of a message by this fixed date.
_MESSAGE_START = f"From {'0' * 40} Mon Sep 17 00:00:00 2001"
_MAX_LINE_COLUMNS = 72
_INTERVENING_SUBJECT = "Changes made outside the exported turns"


def handle_export(context: RequestContext, request: requests.ExportRequest) -> replies.ExportReply:
    """Return a commit for each turn in effect, without ignored paths, which may hold secrets."""
    with context.workspace.open_snapshot() as snapshot:
        builder = PatchBuilder(snapshot.reader)
        selection = select_steps(snapshot, request)
        steps = selection.steps if selection.turn else _drop_cancelled_steps(selection.steps)
        prefixes = [requests.parse_workspace_path(path) for path in request.paths]
        exported_versions: dict[bytes, Version | None] = {}
        messages = []
        for turn, commit_steps in _group_by_turn(snapshot, steps, selection.turn):
            changes = compute_step_changes(snapshot, commit_steps, prefixes, with_content=True)
            changes = _omit_ignored_paths(snapshot, changes, builder)
            # Another actor's edit since the previous commit would keep this one from applying.
            intervening = [
                PathChange(change.path, exported_versions[change.path], change.before)
                for change in changes
                if change.path in exported_versions
            ]
            exported_versions.update((change.path, change.after) for change in changes)
            first_step = commit_steps[0]
            for subject, commit_changes in (
                (_INTERVENING_SUBJECT, intervening),
                (_get_subject(turn, first_step), changes),
            ):
                if patch := builder.format_changes(commit_changes):
                    messages.append(_format_message(subject, first_step.time, patch))
    mbox = b"".join(messages).decode(errors="surrogateescape")
    return {
        "mbox": mbox,
        "commits": len(messages),
        "omitted": builder.omitted,
        "later_sessions": selection.later_sessions,
    }


def _drop_cancelled_steps(steps: list[StepRecord]) -> list[StepRecord]:
    """Remove each step that a restore among `steps` undid, and each restore that undid nothing but such steps."""
    step_ids = {step.id for step in steps}
    cancelled_ids: set[int] = set()
    for step in reversed(steps):
        undone_ids = step.restore.undone_step_ids if step.restore and not step.restore.unrestored_count else None
        if undone_ids and step.id not in cancelled_ids and step_ids.issuperset(undone_ids):
            cancelled_ids.update([step.id, *undone_ids])
    return [step for step in steps if step.id not in cancelled_ids]


def _group_by_turn(
    snapshot: HistorySnapshot, steps: list[StepRecord], selected_turn: TurnRecord | None
) -> Iterator[tuple[TurnRecord | None, list[StepRecord]]]:
    """A subagent's step belongs to its parent's turn. Restores between turns have no turn."""

    def find_turn(step: StepRecord) -> TurnRecord | None:
        turns = snapshot.transaction.iter_step_turns(step)
        return selected_turn or next((turn for turn in turns if not turn.parent_turn), None)

    return ((turn, list(turn_steps)) for turn, turn_steps in itertools.groupby(steps, find_turn))


def _omit_ignored_paths(
    snapshot: HistorySnapshot, changes: list[PathChange], builder: PatchBuilder
) -> list[PathChange]:
    ignore_rules = load_ignore_rules(snapshot.reader, changes)
    retained = []
    for change in changes:
        if find_git_directory(change.path):
            continue
        if ignored_root := ignore_rules.find_ignored_root(change.path, is_directory=change.is_directory):
            builder.omit_path(ignored_root, "git ignores it", "ignored")
        else:
            retained.append(change)
    return retained


def _get_subject(turn: TurnRecord | None, step: StepRecord) -> str:
    if turn is not None:
        return " ".join(turn.label.split()) or f"Turn {turn.number}"
    return f"turnback {step.restore.command}" if step.restore else _INTERVENING_SUBJECT


def _format_message(prompt: str, unix_seconds: float, patch: bytes) -> bytes:
    prompt = escape_control_characters(prompt)
    subject = truncate_label(prompt, _MAX_LINE_COLUMNS)
    # The quotation prefix keeps `git am` from parsing a line of the prompt as a header or as the start of the patch.
    prompt_lines = [] if subject == prompt else textwrap.wrap(prompt, _MAX_LINE_COLUMNS, break_on_hyphens=False)
    description = "".join(f"> {line}\n" for line in prompt_lines)
    # git would decode an encoded word in a prompt, unless the prompt is itself encoded.
    header = email.header.Header(subject, "ascii" if subject.isascii() and "=?" not in subject else "utf-8")
    body = f"{description}---\n".encode() + patch
    is_encoded = b"\r" in body  # `git am` strips carriage returns from a plain body
    headers = [
        _MESSAGE_START,
        "From: turnback <turnback@localhost>",
        f"Date: {email.utils.formatdate(unix_seconds, localtime=True)}",
        f"Subject: [PATCH] {header.encode()}",
        "MIME-Version: 1.0",
        "Content-Type: text/plain; charset=UTF-8",
        f"Content-Transfer-Encoding: {'base64' if is_encoded else '8bit'}",
    ]
    return "\n".join(headers).encode() + b"\n\n" + (base64.encodebytes(body) if is_encoded else body) + b"\n"
