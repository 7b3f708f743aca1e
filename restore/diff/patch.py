"""Format changes as a patch for `git apply`."""

import base64
import hashlib
import stat
import zlib
from collections.abc import Iterator

from turnback.restore.diff.changes import PathChange
from turnback.restore.diff.lines import Edit, diff_lines
from turnback.restore.diff.merge import MAX_TEXT_BYTES, is_text, split_lines
from turnback.restore.errors import FileTooLargeError
from turnback.restore.history.reader import VersionReader
from turnback.restore.history.versions import Version

_CONTEXT_LINES = 3
_BINARY_LINE_BYTES = 52
_LENGTH_LETTERS = b"ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz"  # encode 1 to 52 bytes in a binary line
_NAMED_ESCAPES = frozendict({7: b"\\a", 8: b"\\b", 9: b"\\t", 10: b"\\n", 13: b"\\r", 34: b'\\"', 92: b"\\\\"})
_NULL_OBJECT_ID = b"0" * 40


def format_patch(reader: VersionReader, change: PathChange) -> bytes:
    """Return the patch for `change`. Raises FileTooLargeError, or one of `READ_ERRORS`.

    The patch is empty for what git does not track: directories, special files, owners and most mode bits.
    """
    old = change.before if _get_git_mode(change.before) else None
    new = change.after if _get_git_mode(change.after) else None
    for version in (old, new):
        if version is not None and version.signature.size > MAX_TEXT_BYTES:
            raise FileTooLargeError(version.signature.size, MAX_TEXT_BYTES)
    if old and new and stat.S_IFMT(old.signature.mode) != stat.S_IFMT(new.signature.mode):
        return _format_file_patch(reader, change.path, old, None) + _format_file_patch(reader, change.path, None, new)
    return _format_file_patch(reader, change.path, old, new)


def _get_git_mode(version: Version | None) -> bytes:
    """Return the octal mode that git gives `version`, or b"" if git cannot represent it."""
    if version is None:
        return b""
    if version.content is not None:
        return b"100755" if version.signature.mode & stat.S_IXUSR else b"100644"
    return b"120000" if stat.S_ISLNK(version.signature.mode) else b""


def _format_file_patch(reader: VersionReader, path: bytes, old: Version | None, new: Version | None) -> bytes:
    old_data = reader.read_bytes(old)
    new_data = reader.read_bytes(new)
    old_mode = _get_git_mode(old)
    new_mode = _get_git_mode(new)
    if old_data == new_data and old_mode == new_mode:
        return b""
    old_name = _quote_path(b"a/" + path)
    new_name = _quote_path(b"b/" + path)
    lines = [b"diff --git %s %s\n" % (old_name, new_name)]
    if old is None:
        lines.append(b"new file mode %s\n" % new_mode)
    elif new is None:
        lines.append(b"deleted file mode %s\n" % old_mode)
    elif old_mode != new_mode:
        lines.append(b"old mode %s\nnew mode %s\n" % (old_mode, new_mode))
    if old_data == new_data:
        return b"".join(lines)
    old_id = _compute_blob_id(old_data) if old else _NULL_OBJECT_ID
    new_id = _compute_blob_id(new_data) if new else _NULL_OBJECT_ID
    mode_suffix = b" " + old_mode if old_mode == new_mode else b""
    if is_text(old_data) and is_text(new_data):
        name_terminator = b"\t" if b" " in path else b""
        lines.append(b"index %.7s..%.7s%s\n" % (old_id, new_id, mode_suffix))
        lines.append(b"--- %s\n" % (old_name + name_terminator if old else b"/dev/null"))
        lines.append(b"+++ %s\n" % (new_name + name_terminator if new else b"/dev/null"))
        old_lines = split_lines(old_data)
        lines += format_hunks(old_lines, group_edits(diff_lines(old_lines, split_lines(new_data))))
    else:
        lines.append(b"index %s..%s%s\n" % (old_id, new_id, mode_suffix))
        lines += [b"GIT binary patch\n", *_format_binary_hunk(new_data), *_format_binary_hunk(old_data)]
    return b"".join(lines)


def _quote_path(path: bytes) -> bytes:
    """Quote `path` as git does with `core.quotePath`."""
    escaped = b"".join(
        _NAMED_ESCAPES.get(byte) or (bytes([byte]) if 0x20 <= byte < 0x7F else b"\\%03o" % byte) for byte in path
    )
    return path if escaped == path else b'"%s"' % escaped


def _compute_blob_id(data: bytes) -> bytes:
    return hashlib.sha1(b"blob %d\0%s" % (len(data), data), usedforsecurity=False).hexdigest().encode()


def _format_binary_hunk(data: bytes) -> Iterator[bytes]:
    compressed = zlib.compress(data, level=1)
    yield b"literal %d\n" % len(data)
    for offset in range(0, len(compressed), _BINARY_LINE_BYTES):
        chunk = compressed[offset : offset + _BINARY_LINE_BYTES]
        yield b"%c%s\n" % (_LENGTH_LETTERS[len(chunk) - 1], base64.b85encode(chunk, pad=True))
    yield b"\n"


def group_edits(edits: list[Edit]) -> list[list[Edit]]:
    """Return `edits` as hunks: those whose context lines touch are in one."""
    hunks: list[list[Edit]] = []
    for edit in edits:
        if not hunks or edit.start - hunks[-1][-1].end > 2 * _CONTEXT_LINES:
            hunks.append([])
        hunks[-1].append(edit)
    return hunks


def format_hunks(old: list[bytes], hunks: list[list[Edit]], line_offset: int = 0) -> Iterator[bytes]:
    """Yield the lines of `hunks`. `line_offset` is the new line number minus the old one, before the first."""
    for edits in hunks:
        old_start = max(0, edits[0].start - _CONTEXT_LINES)
        old_end = min(len(old), edits[-1].end + _CONTEXT_LINES)
        added_line_count = sum(len(edit.lines) - (edit.end - edit.start) for edit in edits)
        old_range = _format_range(old_start, old_end - old_start)
        new_range = _format_range(old_start + line_offset, old_end - old_start + added_line_count)
        yield b"@@ -%s +%s @@\n" % (old_range, new_range)
        line_offset += added_line_count
        context_start = old_start
        for edit in edits:
            yield from _prefix_lines(b" ", old[context_start : edit.start])
            yield from _prefix_lines(b"-", old[edit.start : edit.end])
            yield from _prefix_lines(b"+", edit.lines)
            context_start = edit.end
        yield from _prefix_lines(b" ", old[context_start:old_end])


def _format_range(start_index: int, line_count: int) -> bytes:
    """Line numbers start at 1. An empty range names the line before it."""
    if line_count == 1:
        return b"%d" % (start_index + 1)
    return b"%d,%d" % (start_index + 1 if line_count else start_index, line_count)


def _prefix_lines(prefix: bytes, lines: list[bytes]) -> Iterator[bytes]:
    for line in lines:
        yield prefix + line + (b"" if line.endswith(b"\n") else b"\n\\ No newline at end of file\n")
