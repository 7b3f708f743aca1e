"""The step that last wrote each line of a file."""

from collections.abc import Iterator
from typing import NamedTuple

import xxhash

from turnback.restore.diff.lines import diff_lines
from turnback.restore.diff.merge import MAX_TEXT_BYTES, split_lines
from turnback.restore.history.file_history import PathRecordFinder
from turnback.restore.history.path_history import ChangeEvent, PathHistory, Transition
from turnback.restore.history.reader import READ_ERRORS, VersionReader, log_read_error
from turnback.restore.history.versions import Version, is_regular_file
from turnback.store.records import StepRecord


class BlamedLine(NamedTuple):
    """`step` is None if the line predates the history, was written out-of-band, or its version is unavailable."""

    text: bytes
    step: StepRecord | None


def blame_file(reader: VersionReader, path: bytes) -> list[BlamedLine]:
    """Return the current lines of the regular file `path`. A version that a restore brings back keeps its authors."""
    records = sorted(PathRecordFinder(reader.transaction, [path]), key=lambda record: record.seq)
    history = PathHistory(reader, records=records)
    lines: list[bytes] = []
    authors: list[StepRecord | None] = []
    authors_by_digest: dict[bytes, list[StepRecord | None]] = {}
    is_previous_known = True
    for step_id, version in reversed(list(_iter_versions(history, path))):
        content = _read_content(reader, version)
        if content is None:
            is_previous_known = False
            continue
        step = reader.transaction.steps.find(step_id) if step_id > 0 and is_previous_known else None
        new_lines = split_lines(content)
        digest = xxhash.xxh3_128_digest(content)
        if step is not None and step.restore is not None:
            authors = authors_by_digest.get(digest) or _apply_edits(lines, new_lines, authors, None)
        else:
            authors = _apply_edits(lines, new_lines, authors, step)
        authors_by_digest[digest] = authors
        lines = new_lines
        is_previous_known = True
    return [BlamedLine(text, step) for text, step in zip(lines, authors, strict=True)]


def _iter_versions(history: PathHistory, path: bytes) -> Iterator[tuple[int, Version | None]]:
    """Yield each version of the file with the id of the step that wrote it, newest first. The oldest has the id 0."""
    node = history.get_node_before(path, history.reader.transaction.metadata.last_seq + 1)
    nodes = {
        (event.record.step_id, event.record.path): event.node
        for event in history.events
        if isinstance(event, ChangeEvent)
    }
    transitions = list(history.get_transitions(node))
    oldest_version = history.get_current_version(node)
    while transitions:
        transition = transitions.pop()
        yield transition.step_id, transition.after
        oldest_version = transition.before
        if source_node := nodes.get((transition.step_id, _get_rename_source(transition))):
            transitions = list(history.get_transitions(source_node))
            while transitions[-1].step_id != transition.step_id:
                transitions.pop()
            oldest_version = transitions.pop().before
    yield 0, oldest_version


def _get_rename_source(transition: Transition) -> bytes:
    return transition.records[-1].renamed_from if transition.records else b""


def _read_content(reader: VersionReader, version: Version | None) -> bytes | None:
    """Return None if the content is unavailable. Anything but a regular file has no lines."""
    if version is None or not is_regular_file(version):
        return b""
    if version.signature.size > MAX_TEXT_BYTES:
        return None
    try:
        return reader.read_bytes(version)
    except READ_ERRORS as error:
        log_read_error("reading a version for blame", error)
        return None


def _apply_edits(
    old_lines: list[bytes], new_lines: list[bytes], authors: list[StepRecord | None], author: StepRecord | None
) -> list[StepRecord | None]:
    new_authors = []
    position = 0
    for edit in diff_lines(old_lines, new_lines):
        new_authors += authors[position : edit.start] + [author] * len(edit.lines)
        position = edit.end
    return new_authors + authors[position:]
