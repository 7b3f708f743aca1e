"""Three-way merge: revert one change to a text file and preserve the changes made after it."""

import dataclasses
import io

import msgspec

from turnback.restore.diff.lines import Edit, diff_lines
from turnback.restore.history.reader import READ_ERRORS, VersionReader, log_read_error
from turnback.restore.history.versions import Version

MAX_TEXT_BYTES = 16 << 20


def is_text(data: bytes) -> bool:
    """Return whether `data` has no NUL byte."""
    return b"\0" not in data


def split_lines(data: bytes) -> list[bytes]:
    """Split `data` after each line feed. Unlike `bytes.splitlines`, a carriage return does not end a line."""
    return io.BytesIO(data).readlines()


def merge_lines(base: list[bytes], left: list[bytes], right: list[bytes]) -> list[bytes] | None:
    """Return `base` with the edits of both `left` and `right`, or None if they conflict. Equal edits apply once."""
    merged: list[bytes] = []
    previous_edit: Edit | None = None
    base_index = 0
    for edit in sorted(diff_lines(base, left) + diff_lines(base, right)):
        if edit == previous_edit:
            continue
        if previous_edit is not None and _are_edits_conflicting(previous_edit, edit):
            return None
        merged += base[base_index : edit.start] + edit.lines
        base_index = edit.end
        previous_edit = edit
    merged += base[base_index:]
    # A last line without a line feed must not be joined to a line that the other side appended.
    return merged if all(line.endswith(b"\n") for line in merged[:-1]) else None


def revert_change(
    reader: VersionReader, before: Version | None, after: Version | None, current: Version | None
) -> Version | None:
    """Return `current` without the change from `before` to `after`, in content, mode, owner and xattrs.

    Return None if the edits conflict, or if any version is not a readable text file of at most `MAX_TEXT_BYTES`.
    """
    if before is None or after is None or current is None:
        return None
    versions = (after, before, current)  # `after` is the merge base
    if not all(version.content and version.content.size <= MAX_TEXT_BYTES for version in versions):
        return None
    try:
        texts = [reader.read_bytes(version) for version in versions]
    except READ_ERRORS as error:
        log_read_error("reading a version to merge", error)
        return None
    merged_lines = merge_lines(*map(split_lines, texts)) if all(map(is_text, texts)) else None
    if merged_lines is None:
        return None
    reverted_fields = {
        field: getattr(before.signature, field)
        for field in ("mode", "uid", "gid")
        if getattr(current.signature, field) == getattr(after.signature, field)
    }
    signature = msgspec.structs.replace(current.signature, **reverted_fields)
    xattrs = before.xattrs if current.xattrs == after.xattrs else current.xattrs
    return dataclasses.replace(current, signature=signature, xattrs=xattrs).replace_content(b"".join(merged_lines))


def _are_edits_conflicting(earlier: Edit, later: Edit) -> bool:
    """Return whether two edits overlap, or both insert at one index, which leaves their order undefined."""
    return later.start < earlier.end or earlier.start == earlier.end == later.start == later.end
