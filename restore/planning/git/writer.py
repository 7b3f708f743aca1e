"""Turn the decision for one git directory into targets for its files."""

from turnback.restore.git import reftable
from turnback.restore.git.index import encode_index
from turnback.restore.git.paths import GitPathKind
from turnback.restore.git.refs import remove_packed_refs
from turnback.restore.git.snapshot import (
    FORMAT_KEY,
    OPERATION_KEYS,
    STASH_LOG_KEY,
    STASH_REF,
    TABLE_LIST,
    UNREADABLE_KEY,
    GitSnapshot,
    StagedEntries,
)
from turnback.restore.history.path_history import OUT_OF_BAND_STEP
from turnback.restore.history.versions import is_directory, is_regular_file
from turnback.restore.planning.git.decisions import Decision
from turnback.restore.planning.git.directory import DirectorySkippedError
from turnback.restore.planning.git.object_store import ObjectStore
from turnback.restore.reasons import RepositoryChanged, RepositorySettingChanged

_FILE_KEYS = (FORMAT_KEY, *OPERATION_KEYS)  # the keys of the state that are not in the ref storage


class DecisionWriter:
    """Corrects the per-file targets, which restore each file that only the scope changed."""

    def __init__(self, decision: Decision, objects: ObjectStore) -> None:
        self._decision = decision
        self._objects = objects
        self._timeline = decision.timeline
        self._directory = decision.timeline.directory
        self._current = self._directory.current
        state = self._current.state | decision.values
        self._expected_state = {key: value for key, value in state.items() if value is not None}

    def write_decision(self) -> None:
        """Set the targets of the refs, reflogs, index and operation files, and report the conflicts."""
        if self._decision.keeps_checkout:
            self._keep_paths(GitPathKind.OPERATION)
        if self._directory.read_target().state.get(FORMAT_KEY) != self._expected_state.get(FORMAT_KEY):
            raise DirectorySkippedError(RepositorySettingChanged(self._directory.current.get_node(b"config").path))
        if self._current.uses_reftable:
            self._write_tables()
        else:
            if self._timeline.has_foreign_transitions(GitPathKind.REFTABLE):
                self._keep_paths(GitPathKind.REFTABLE)
            self._write_ref_files()
            self._write_logs()
        self._write_index()
        if self._list_differences(self._directory.read_target()):
            raise DirectorySkippedError(RepositoryChanged(self._directory.targets.history.get_actor(OUT_OF_BAND_STEP)))
        for path, conflict in self._decision.conflicts.items():
            self._directory.add_conflict(path, conflict)

    def _list_differences(self, snapshot: GitSnapshot) -> list[bytes]:
        keys = {key for key, _ in snapshot.state.items() ^ self._expected_state.items()}
        return sorted(keys.difference(_FILE_KEYS))

    def _keep_paths(self, *kinds: GitPathKind) -> None:
        for path in self._directory.list_paths(*kinds):
            self._directory.keep_path(path)

    def _write_ref_files(self) -> None:
        directory = self._directory
        names = [name for name in self._list_differences(directory.read_target()) if name != STASH_LOG_KEY]
        if UNREADABLE_KEY in (*names, *self._expected_state):
            return
        # A ref whose files only the scope wrote can still be one that stays.
        for name in names:
            directory.keep_path(name)
        target = directory.read_target()
        names = [name for name in names if target.state.get(name) != self._expected_state.get(name)]
        deleted_names = {name for name in names if name not in self._expected_state}
        for name in deleted_names:
            if not is_directory(target.get_version(name)):
                directory.set_version(name, None)
        if deleted_names & directory.parser.read_packed_refs(target.get_version(b"packed-refs")).keys():
            packed_refs = remove_packed_refs(target.read_file(b"packed-refs"), deleted_names)
            directory.write_file(b"packed-refs", packed_refs, b"packed-refs")
        for name in names:
            if name not in deleted_names:
                directory.write_file(name, self._expected_state[name] + b"\n", b"HEAD")

    def _write_logs(self) -> None:
        """A reflog that only the scope wrote is restored if its ref is, and if all its commits exist."""
        directory = self._directory
        target = directory.read_target()
        for path in directory.list_paths(GitPathKind.LOG):
            version = directory.targets.versions.get(target.get_node(path))
            name = path.removeprefix(b"logs/")
            is_skipped = name in self._decision.conflicts or (name == b"HEAD" and self._decision.keeps_checkout)
            if is_skipped or (is_regular_file(version) and not self._is_log_complete(target, name)):
                directory.keep_path(path)
        if self._expected_state.get(STASH_LOG_KEY) != directory.read_target().state.get(STASH_LOG_KEY):
            directory.set_version(STASH_LOG_KEY, self._read_stash_source().get_version(STASH_LOG_KEY))

    def _is_log_complete(self, target: GitSnapshot, name: bytes | None) -> bool:
        return self._objects.are_complete(target.list_logged_ids(name), self._current.list_logged_ids(name))

    def _read_stash_source(self) -> GitSnapshot:
        """Return a snapshot that has the expected stashes."""
        if STASH_LOG_KEY not in self._decision.values:
            return self._current
        return self._timeline.read_snapshot(self._timeline.state.own_changes[STASH_LOG_KEY][0].run.position)

    def _write_tables(self) -> None:
        """Restore the earlier tables if nobody else has touched them. Otherwise add one to the stack."""
        directory = self._directory
        if not self._timeline.has_foreign_transitions(GitPathKind.REFTABLE):
            target = directory.read_target()
            if not self._list_differences(target) and self._is_log_complete(target, None):
                return
        self._keep_paths(GitPathKind.REFTABLE, GitPathKind.REFS, GitPathKind.LOG)
        keys = self._list_differences(self._current)
        if not keys or UNREADABLE_KEY in (*keys, *self._expected_state):
            return
        stack = self._current.table_stack
        table = reftable.Table(max_update_index=stack.max_update_index + 1, hash_bytes=stack.hash_bytes)
        table.refs = {key: self._expected_state.get(key) for key in keys if key != STASH_LOG_KEY}
        table.peeled_ids = stack.peeled_ids | self._timeline.read_snapshot(self._timeline.start).table_stack.peeled_ids
        if STASH_LOG_KEY in keys:
            earlier_logs = self._read_stash_source().table_stack.logs
            table.logs = {key: earlier_logs.get(key) for key in (*stack.logs, *earlier_logs) if key[0] == STASH_REF}
        name, data = reftable.encode_table(table)
        directory.write_file(b"reftable/" + name, data, TABLE_LIST)
        directory.write_file(TABLE_LIST, self._current.read_file(TABLE_LIST) + name + b"\n", TABLE_LIST)

    def _write_index(self) -> None:
        """Use an index that git wrote if one has the expected entries, since it also has git's caches."""
        directory = self._directory
        target = directory.read_target()
        if not self._decision.entries:
            is_unchanged = target.get_version(b"index") is self._current.get_version(b"index")
            if not is_unchanged and not self._is_usable_index(target, self._current.staged_entries):
                directory.keep_path(b"index")
            return
        merged_entries = {**self._current.staged_entries, **self._decision.entries}
        expected_entries = {path: entries for path, entries in merged_entries.items() if entries is not None}
        if self._is_usable_index(target, expected_entries):
            return
        start = self._timeline.staged.find_own_start(self._decision.entries)
        earlier = self._timeline.read_snapshot(start or self._timeline.start)
        directory.set_version(b"index", earlier.get_version(b"index"))
        if not self._is_usable_index(directory.read_target(), expected_entries):
            entries = (entry for entries in expected_entries.values() for entry in entries)
            directory.write_file(b"index", encode_index(entries, self._current.index), b"index")

    def _is_usable_index(self, snapshot: GitSnapshot, expected_entries: StagedEntries) -> bool:
        if snapshot.staged_entries != expected_entries:
            return False
        return self._objects.are_present(snapshot.index.list_extension_ids() - self._current.index.list_extension_ids())
