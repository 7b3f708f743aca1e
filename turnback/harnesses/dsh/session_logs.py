"""Repair the session logs in which turnback 0.1.0 wrote a source kind that dsh 0.1.5 refuses to migrate."""

import json
import os
import shutil
from compression import zstd
from pathlib import Path

from turnback.harnesses.errors import InstallError
from turnback.locations import get_dsh_home
from turnback.text import pluralize

# Inside a JSON string the quotation marks would be escaped, so these match no text of a conversation.
_REPLACEMENTS = {
    b'"source":{"kind":"turnback"}': b'"source":{"kind":"user"}',
    b'"source":{"kind":"turnback",': b'"source":{"kind":"plugin","plugin":"turnback",',
}
_FIRST_VERSION_WITHOUT_PLUGIN_KIND = 4


def repair_session_logs() -> list[str]:
    """Rewrite each affected log, after copying it to a backup directory. Return unescaped lines that report it."""
    sessions_directory = Path(get_dsh_home(), "sessions")
    backup_directory = Path(get_dsh_home(), "turnback", "log-backups")
    lines = []
    repaired_count = 0
    for path in sorted(sessions_directory.rglob("session*.jsonl*")):
        if path.suffix not in (".jsonl", ".zstd"):
            continue
        try:
            repaired_count += _repair_log(path, backup_directory / path.relative_to(sessions_directory))
        except (zstd.ZstdError, ValueError) as error:
            lines.append(f"skipped {path}, which is not a valid log: {error}")
    backup_note = f"; the originals are in {backup_directory}" if repaired_count else ""
    return [*lines, f"repaired {pluralize(repaired_count, 'session log')}{backup_note}"]


def _repair_log(path: Path, backup_path: Path) -> bool:
    """Return whether the log needed a repair."""
    content = path.read_bytes()
    repaired_content = _repair_frames(content) if path.suffix == ".zstd" else _repair_events(content)
    if repaired_content == content:
        return False
    with (zstd.open if path.suffix == ".zstd" else open)(path, "rb") as log:
        if json.loads(log.readline()).get("version", 0) >= _FIRST_VERSION_WITHOUT_PLUGIN_KIND:
            return False
    backup_path.parent.mkdir(0o700, parents=True, exist_ok=True)
    shutil.copy2(path, backup_path)
    temporary_path = path.with_name(".turnback-repair")
    try:
        shutil.copy(path, temporary_path)  # for its mode
        with open(temporary_path, "wb") as file:
            file.write(repaired_content)
            file.flush()
            os.fsync(file.fileno())
        if path.stat().st_size != len(content):
            raise InstallError(f"{path} changed during its repair; stop dsh and try again")
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)
    return True


def _repair_frames(content: bytes) -> bytes:
    """dsh requires the header in a frame of its own, so frames are preserved. It recovers an incomplete last one."""
    frames = []
    remainder = memoryview(content)
    while remainder:
        try:
            frame_size = zstd.get_frame_size(remainder)
        except zstd.ZstdError:
            break
        frame = bytes(remainder[:frame_size])
        remainder = remainder[frame_size:]
        events = zstd.decompress(frame)
        if (repaired_events := _repair_events(events)) != events:
            frame = zstd.compress(repaired_events, options={zstd.CompressionParameter.checksum_flag: 1})
        frames.append(frame)
    return b"".join([*frames, remainder])


def _repair_events(events: bytes) -> bytes:
    for old_source, new_source in _REPLACEMENTS.items():
        events = events.replace(old_source, new_source)
    return events
