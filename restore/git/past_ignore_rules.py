"""The ignore rules as they were when a step began, which a later edit or deletion of a rule file does not affect."""

import math

from turnback.restore.git.ignore import IgnoreRules
from turnback.restore.history.reader import VersionReader
from turnback.restore.history.versions import Version, build_version
from turnback.store.records import ChangeRecord

# Listings collapse these like ignored directories, but they hold work that no build can recreate.
_VERSION_CONTROL_DIRECTORIES = frozenset({b".git", b".jj", b".hg", b".svn"})


class PastIgnoreRules:
    """Answers for ascending step ids. The rules are parsed again only after a file that they use has changed."""

    def __init__(self, reader: VersionReader) -> None:
        self._reader = reader
        self._rules: IgnoreRules | None = None
        self._step_id = 0
        self._next_change_seq: float = math.inf

    def find_ignored_root(self, step_id: int, path: bytes) -> bytes | None:
        """Return the outermost path at or above the file `path` that git ignored before step `step_id`, if any."""
        self._step_id = step_id
        if self._rules is None or step_id > self._next_change_seq:
            self._rules = IgnoreRules(self._reader, self._get_version)
            self._next_change_seq = math.inf
        root = self._rules.find_ignored_root(path, is_directory=False)
        return None if root is None or root.rpartition(b"/")[2] in _VERSION_CONTROL_DIRECTORIES else root

    def _get_version(self, path: bytes) -> Version | None:
        transaction = self._reader.transaction
        later_seqs = (seq for seq in transaction.path_index.find_seqs(path) if seq > self._step_id)
        for record in map(transaction.records.find, later_seqs):
            if isinstance(record, ChangeRecord) and record.path == path:
                self._next_change_seq = min(self._next_change_seq, record.seq)
                version = build_version(record.pre_image)
                if version is None or not version.missing_reason:
                    return version
        return self._reader.get_current_version(path)
