"""A SQLite database with its write-ahead log, that log's index and its rollback journal.

See https://www.sqlite.org/fileformat.html and https://www.sqlite.org/howtocorrupt.html.
"""

from collections.abc import Iterator
from typing import override

from turnback.restore.history.groups import ConsistencyGroup, GroupIndex
from turnback.restore.history.path_tree import PathNode
from turnback.restore.history.reader import READ_ERRORS, VersionReader, log_read_error
from turnback.restore.history.versions import Version
from turnback.restore.planning.rules.snapshot import MemberKind, SnapshotRule
from turnback.restore.planning.targets import RestoreTargets

_WAL_SUFFIX = b"-wal"
_INDEX_SUFFIX = b"-shm"
_JOURNAL_SUFFIX = b"-journal"
_SUFFIXES = (_WAL_SUFFIX, _INDEX_SUFFIX, _JOURNAL_SUFFIX)
_DATABASE_MAGIC = b"SQLite format 3\0"
_WAL_MAGICS = (b"\x37\x7f\x06\x82", b"\x37\x7f\x06\x83")
_WAL_MODE_HEADER_SLICE = slice(18, 19)  # the "write version" byte
_WAL_MODE = b"\x02"
_MIN_PAGE_BYTES = 512
_MAX_DATABASE_NAME_BYTES = 255 - len(_JOURNAL_SUFFIX)


class SqliteRule(SnapshotRule):
    """Recognises a database by its header or, if it is encrypted, by that of its write-ahead log."""

    is_repository = False
    allows_force = True

    @override
    def find_roots(self, index: GroupIndex, node: PathNode) -> tuple[PathNode, ...]:
        name = index.get_name(node)
        if name.endswith(_SUFFIXES) and (database_name := name.rpartition(b"-")[0]):
            database = index.get_sibling(node, database_name)
            wal = index.get_sibling(node, database_name + _WAL_SUFFIX)
            if _is_database(index, database) or _has_magic(index, wal, _WAL_MAGICS):
                return _list_roots(index, database)
        return _list_roots(index, node) if _is_database(index, node) else ()

    @override
    def classify_member(self, path: bytes) -> MemberKind:
        return MemberKind.CACHE if path.endswith(_INDEX_SUFFIX) else MemberKind.STATE

    @override
    def are_states_equal(self, reader: VersionReader, path: bytes, left: Version | None, right: Version | None) -> bool:
        # A read-only connection leaves an empty log.
        is_empty = all(version is None or version.signature.size == 0 for version in (left, right))
        return (is_empty and path.endswith(_SUFFIXES)) or reader.are_versions_equal(left, right)

    @override
    def forbids_stale_descriptors(self, targets: RestoreTargets, group: ConsistencyGroup) -> bool:
        # In the other journal modes, SQLite refuses to write to a database file that was replaced.
        versions = (
            targets.history.get_current_version(group.primary_root),
            targets.get_target_version(group.primary_root),
        )
        headers = (_read_header(targets.history.reader, version) for version in versions if version is not None)
        has_wal = any(targets.history.get_current_version(root) for root in group.roots[1:3])
        return has_wal or any(header[_WAL_MODE_HEADER_SLICE] == _WAL_MODE for header in headers)


def _list_roots(index: GroupIndex, database: PathNode) -> tuple[PathNode, ...]:
    name = index.get_name(database)
    suffixes = _SUFFIXES if len(name) <= _MAX_DATABASE_NAME_BYTES else ()
    return (database, *(index.get_sibling(database, name + suffix) for suffix in suffixes))


def _is_database(index: GroupIndex, node: PathNode) -> bool:
    """The size rules out nearly every other file, without reading it or building its history."""
    records = index.history.records_by_node.get(node)
    if records is not None:
        signatures = (image.signature for record in records for image in record.images)
        if not any(signature.is_regular and _is_database_size(signature.size) for signature in signatures):
            return False
    return _has_magic(index, node, (_DATABASE_MAGIC,))


def _is_database_size(size: int) -> bool:
    return size > 0 and size % _MIN_PAGE_BYTES == 0


def _has_magic(index: GroupIndex, node: PathNode, magics: tuple[bytes, ...]) -> bool:
    reader = index.history.reader
    return any(_read_header(reader, version).startswith(magics) for version in _iter_known_versions(index, node))


def _iter_known_versions(index: GroupIndex, node: PathNode) -> Iterator[Version]:
    """A history that ends before the present may have no readable version, so the workspace's is the last resort."""
    has_missing_content = False
    for version in index.iter_versions(node):
        has_missing_content |= version.missing_reason is not None
        yield version
    if has_missing_content and (current_version := index.history.reader.get_current_version(node.path)):
        yield current_version


def _read_header(reader: VersionReader, version: Version) -> bytes:
    """Return the first block of `version`, or b"" if it has none or it cannot be read."""
    if version.content is None or not version.content.size:
        return b""
    try:
        return b"".join(reader.read_blocks(version.content, [0]))
    except READ_ERRORS as error:
        log_read_error("reading a file's header", error)
        return b""
