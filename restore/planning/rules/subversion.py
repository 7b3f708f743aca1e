"""The metadata of a Subversion working copy: the database `wc.db` and the pristine files that it refers to."""

import contextlib
import logging
from collections.abc import Mapping
from typing import override
lazy import sqlite3

from turnback.restore.history.groups import GroupIndex
from turnback.restore.history.path_tree import PathNode
from turnback.restore.history.reader import READ_ERRORS, VersionReader, log_read_error
from turnback.restore.history.versions import Version
from turnback.restore.planning.rules.snapshot import MemberKind, SnapshotRule

logger = logging.getLogger(__name__)

_DATABASE_PATH = b".svn/wc.db"
_JOURNAL_PATH = b".svn/wc.db-journal"
_PENDING_WORK_QUERY = "SELECT 1 FROM wc_lock UNION ALL SELECT 1 FROM work_queue LIMIT 1"
_MAX_DATABASE_BYTES = 256 << 20
_MAX_QUERY_INSTRUCTIONS = 100_000  # the workspace controls the schema, and a view could run for ever


class SubversionRule(SnapshotRule):
    """The group of a `.svn` directory."""

    state_directories = (b"",)

    @override
    def find_roots(self, index: GroupIndex, node: PathNode) -> tuple[PathNode, ...]:
        return (node,) if index.is_directory_named(node, b".svn") else ()

    @override
    def classify_member(self, path: bytes) -> MemberKind:
        return MemberKind.CACHE if path.startswith(b".svn/tmp/") else MemberKind.STATE

    @override
    def is_in_transaction(self, reader: VersionReader, versions: Mapping[bytes, Version | None]) -> bool:
        """A lock or a queued work item makes svn demand `svn cleanup`."""
        journal = versions.get(_JOURNAL_PATH)
        if journal is not None and journal.signature.size:
            return True
        database = versions.get(_DATABASE_PATH)
        if database is None or not 0 < database.signature.size <= _MAX_DATABASE_BYTES:
            return False
        try:
            with contextlib.closing(sqlite3.connect(":memory:")) as connection:
                connection.deserialize(reader.read_bytes(database))
                connection.set_progress_handler(lambda: 1, _MAX_QUERY_INSTRUCTIONS)
                return connection.execute(_PENDING_WORK_QUERY).fetchone() is not None
        except READ_ERRORS as error:
            log_read_error("reading a version of wc.db", error)
        except sqlite3.DatabaseError as error:
            logger.info("cannot query a version of wc.db: %s", error)
        return False
