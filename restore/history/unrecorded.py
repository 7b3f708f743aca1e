"""Detect out-of-band changes to paths that have no post-image to compare with, by their timestamps."""

from collections.abc import Collection, Iterator

from turnback.restore.history.path_history import PathHistory
from turnback.restore.history.path_tree import PathNode
from turnback.restore.history.reader import log_read_error
from turnback.restore.history.versions import Version
from turnback.store.linux.paths import join_path
from turnback.store.records import StatSignature, get_stat_signature

_NANOSECONDS_PER_SECOND = 1e9


def get_change_time(history: PathHistory, version: Version) -> float:
    """Return the ctime of `version` as a Unix time, disregarding the recorded links and renames that advanced it."""
    return history.get_original_signature(version.signature).ctime_ns / _NANOSECONDS_PER_SECOND


def find_unrecorded_change(
    history: PathHistory, directory: PathNode, since: float, excluded_nodes: Collection[PathNode]
) -> tuple[bytes, float] | None:
    """Return the path and time of an entry below `directory` that was added or written out-of-band after `since`.

    `history` must begin before `since`. The subtrees of `excluded_nodes` and of `.git` directories are skipped. A new
    ctime alone counts only in a directory whose entries have changed, since a link from elsewhere also advances it.
    """
    since_ns = since * _NANOSECONDS_PER_SECOND
    version = history.get_current_version(directory)
    pending: list[tuple[bytes, PathNode | None, StatSignature]] = []
    if version is not None and version.signature.is_directory:
        pending.append((directory.path, directory, version.signature))
    while pending:
        parent_path, parent, parent_signature = pending.pop()
        for name, current_signature in _iter_entries(history, parent_path):
            node = None if parent is None else parent.children.get(name)
            if node in excluded_nodes:
                continue
            path = join_path(parent_path, name)
            if current_signature.is_directory:
                pending.append((path, node, current_signature))
            signature = _find_unrecorded_signature(history, node, current_signature)
            if signature is None or signature.ctime_ns <= since_ns:
                continue
            if signature.mtime_ns > since_ns or parent_signature.mtime_ns > since_ns:
                return path, signature.ctime_ns / _NANOSECONDS_PER_SECOND
    return None


def _iter_entries(history: PathHistory, path: bytes) -> Iterator[tuple[bytes, StatSignature]]:
    try:
        stat_results = history.reader.stat_entries(path)
    except OSError as error:
        log_read_error(f"listing {path!r}", error)
        return
    yield from ((name, get_stat_signature(stat_results[name])) for name in sorted(stat_results) if name != b".git")


def _find_unrecorded_signature(
    history: PathHistory, node: PathNode | None, current_signature: StatSignature
) -> StatSignature | None:
    """Return the signature that `node` had before its first record, or None if records explain its timestamps."""
    records_by_node = history.records_by_node
    if node is None:
        return history.get_original_signature(current_signature)
    if current_signature.is_directory:  # its times advance with each change to an entry
        is_recorded = node in records_by_node or not records_by_node.keys().isdisjoint(node.children.values())
        return None if is_recorded else current_signature
    version = history.get_version_before(node, 0)
    if version is None or version.signature.is_directory:
        return None
    return history.get_original_signature(version.signature)
