"""Queries on one path: whether the history knows it, and which version it had at the end of a turn."""

import dataclasses
from collections.abc import Collection, Iterable

from turnback.restore.errors import UnknownPathError
from turnback.restore.history.path_history import PathHistory
from turnback.restore.history.points import Point
from turnback.restore.history.reader import VersionReader
from turnback.restore.history.timeline import Timeline
from turnback.restore.history.unrecorded import get_change_time
from turnback.restore.history.versions import Content, Version
from turnback.restore.reasons import VersionNotRecorded
from turnback.store.linux.paths import is_within
from turnback.store.records import ChangeRecord, ExchangeRecord


def require_known_paths(reader: VersionReader, paths: Iterable[bytes], changed_paths: Collection[bytes]) -> None:
    """Raise UnknownPathError unless each of `paths` exists, or the retained history shows that it once did.

    `changed_paths` are known to have records. They spare most requests a scan of the whole history.
    """
    for path in paths:
        if reader.get_current_version(path) is None and path not in changed_paths:
            _require_recorded_path(reader, path)


def _require_recorded_path(reader: VersionReader, path: bytes) -> None:
    # A file in a renamed directory has no record under its old path, so follow `path` through each rename.
    aliases = {path}
    for record in reader.transaction.records.iter_range(0):
        if isinstance(record, ChangeRecord):
            if any(is_within(record.path, alias) for alias in aliases):
                return
        elif isinstance(record, ExchangeRecord):
            if is_within(record.source, path) or is_within(record.target, path):
                return
            aliases = {path, *(_apply_exchange(record, alias) for alias in aliases)}
    if all(reader.get_current_version(alias) is None for alias in aliases):
        raise UnknownPathError(path)


def _apply_exchange(record: ExchangeRecord, path: bytes) -> bytes:
    for old_prefix, new_prefix in ((record.source, record.target), (record.target, record.source)):
        if is_within(path, old_prefix):
            return new_prefix + path.removeprefix(old_prefix)
    return path


def find_version_at(timeline: Timeline, reader: VersionReader, path: bytes, point: Point) -> Version | None:
    """Return the version of `path` at the end of `point`.

    If no change during `point` was recorded, that is the next known version. If that one may have been written
    out-of-band afterwards, it is returned without its content.
    """
    seq = point.end_seq
    history = PathHistory(reader, point.begin_position)
    node = history.get_node_before(path, seq)
    if transition := history.find_recorded_transition(node, seq):
        return transition.after
    version = history.get_version_before(node, seq)
    reference_time = point.time or next((turn.time for turn in timeline.transaction.turns.iter_range()), None)
    is_open = point.has_duration and seq > timeline.transaction.metadata.last_seq
    if version is None or version.signature.is_directory or reference_time is None or is_open:
        return version
    if get_change_time(history, version) <= reference_time:
        return version
    # Only the timestamps may have changed, which an earlier post-image can show.
    full_history = PathHistory(reader, 0)
    transition = full_history.find_recorded_transition(full_history.get_node_before(path, seq), seq)
    if transition is None or transition.after is None or not reader.are_contents_equal(transition.after, version):
        return dataclasses.replace(version, content=Content(version.signature.size, VersionNotRecorded()))
    return version
