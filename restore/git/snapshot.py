"""What a git directory holds at one moment, independent of how git has stored it."""

import functools
from collections.abc import Callable, Iterator, Mapping

from turnback.restore.git import reftable
from turnback.restore.git.config import get_storage_formats
from turnback.restore.git.index import Index, IndexEntry, parse_index
from turnback.restore.git.paths import ROOT_REFS, GitPathKind, classify_git_path
from turnback.restore.git.refs import UNKNOWN_VALUE, is_object_id, parse_packed_refs, parse_reflog
from turnback.restore.history.path_history import PathHistory
from turnback.restore.history.path_tree import PathNode, PathTree
from turnback.restore.history.reader import READ_ERRORS, log_read_error
from turnback.restore.history.versions import Version, is_directory
from turnback.store.linux.paths import join_path

STASH_REF = b"refs/stash"
TABLE_LIST = b"reftable/tables.list"

# The keys of `GitSnapshot.state` other than refs.
FORMAT_KEY = b"config"  # the ref format and the object format; absent if there is no repository
STASH_LOG_KEY = b"logs/refs/stash"  # the ids of all stashes
OPERATION_BRANCH_KEYS = (b"rebase-merge/head-name", b"rebase-apply/head-name")
OPERATION_KEYS = (*OPERATION_BRANCH_KEYS, b"MERGE_HEAD", b"rebase-apply/next", b"sequencer/head", b"BISECT_LOG")
UNREADABLE_KEY = b""  # present, in `state` or `staged_entries`, if the refs or the index cannot be read at all

type StagedEntries = Mapping[bytes, tuple[IndexEntry, ...]]


class GitFileParser:
    """Parses each version of a file once, for all the snapshots that share it."""

    def __init__(self, history: PathHistory) -> None:
        self.history = history
        read_bytes = history.reader.read_bytes
        self.read_value = functools.cache(self._read_value)
        self.read_formats = functools.cache(self._read_formats)
        self.read_packed_refs = functools.lru_cache(4)(lambda version: parse_packed_refs(read_bytes(version)))
        self.read_table = functools.cache(lambda version: reftable.parse_table(read_bytes(version)))

    def _read_formats(self, config: Version | None) -> bytes:
        return b" ".join(get_storage_formats(self._read_value(config) if config else b""))

    def _read_value(self, version: Version) -> bytes:
        if version.missing_reason is not None:
            return build_unknown_value(version)
        return self.history.reader.read_bytes(version).strip()


def build_unknown_value(version: Version | None) -> bytes:
    """Return a value that equals only that of the same file."""
    return UNKNOWN_VALUE + repr(version and version.signature).encode()


class GitSnapshot:
    """The git directory `root`, with nodes placed as in `tree`.

    `packed_overrides` corrects `packed-refs`, and `reconstruct_table` replaces a table that was not recorded.
    """

    def __init__(
        self,
        parser: GitFileParser,
        tree: PathTree,
        root: PathNode,
        get_node_version: Callable[[PathNode], Version | None],
        packed_overrides: Mapping[bytes, bytes | None] = frozendict(),
        reconstruct_table: Callable[[bytes], reftable.Table] | None = None,
    ) -> None:
        self._parser = parser
        self._tree = tree
        self._root = root
        self._get_node_version = get_node_version
        self._packed_overrides = packed_overrides
        self._reconstruct_table = reconstruct_table

    def get_node(self, path: bytes) -> PathNode:
        """Return the node at `path`, which like every path here is relative to the git directory."""
        return functools.reduce(self._tree.get_node_at, path.split(b"/") if path else (), self._root)

    def get_version(self, path: bytes) -> Version | None:
        """Return the version at `path`, or None if it is absent."""
        return self._get_node_version(self.get_node(path))

    def read_file(self, path: bytes) -> bytes:
        """Return the content of `path`, or b"" if it is absent. Raises one of `READ_ERRORS`."""
        return self._parser.history.reader.read_bytes(self.get_version(path))

    def walk_entries(self, directory: bytes) -> Iterator[tuple[bytes, Version]]:
        """Yield each path that exists below `directory`, with its version."""
        pending = [(directory, self.get_node(directory))]
        while pending:
            parent_path, parent = pending.pop()
            for node in self._parser.history.list_children(self._tree, parent):
                if version := self._get_node_version(node):
                    path = join_path(parent_path, self._tree.get_entry_key(node)[1])
                    yield path, version
                    if is_directory(version):
                        pending.append((path, node))

    @functools.cached_property
    def uses_reftable(self) -> bool:
        """Whether the refs are in tables. Otherwise they are in loose files and `packed-refs`."""
        return self.get_version(TABLE_LIST) is not None

    @functools.cached_property
    def table_stack(self) -> reftable.Table:
        """The merged tables. Raises one of `READ_ERRORS`."""
        return reftable.merge_tables(map(self._read_table, self.read_file(TABLE_LIST).split()))

    @functools.cached_property
    def state(self) -> dict[bytes, bytes]:
        """The value of each ref, by name, and the other keys that this module defines."""
        state = self._read_values(OPERATION_KEYS)
        if self.get_version(b"HEAD") is not None:
            state[FORMAT_KEY] = self._parser.read_formats(self.get_version(b"config"))
        try:
            refs = self.table_stack.refs if self.uses_reftable else self._read_file_refs()
            state |= {name: value for name, value in refs.items() if value is not None}
            if stash_log := self.read_log(STASH_REF):
                state[STASH_LOG_KEY] = b" ".join(new_id for _, new_id in stash_log)
        except READ_ERRORS as error:
            log_read_error(f"reading the refs in {self._root.path!r}", error)
            state[UNREADABLE_KEY] = build_unknown_value(
                self.get_version(TABLE_LIST) or self.get_version(b"packed-refs")
            )
        return state

    @functools.cached_property
    def index(self) -> Index:
        """The index. If it cannot be read, it has one entry, at `UNREADABLE_KEY`."""
        try:
            return parse_index(self.read_file(b"index"), self.read_file)
        except READ_ERRORS as error:
            log_read_error(f"reading the index in {self._root.path!r}", error)
            return Index([(IndexEntry(UNREADABLE_KEY, 0, 0, 0, build_unknown_value(self.get_version(b"index"))), b"")])

    @functools.cached_property
    def staged_entries(self) -> StagedEntries:
        """The entries of `index`, by path."""
        return self.index.group_entries()

    def read_log(self, name: bytes) -> list[tuple[bytes, bytes]]:
        """Return the old and the new id of each reflog entry of the ref `name`, oldest first."""
        if not self.uses_reftable:
            return parse_reflog(self.read_file(b"logs/" + name))
        logs = self.table_stack.logs
        return [entry[:2] for key in sorted(key for key in logs if key[0] == name) if (entry := logs[key])]

    def list_logged_ids(self, name: bytes | None = None) -> set[bytes]:
        """Return the object ids in the reflog of `name`, or in all reflogs of a table stack. Empty if unreadable."""
        try:
            if name is not None:
                entries = self.read_log(name)
            else:
                entries = [entry[:2] for entry in self.table_stack.logs.values() if entry]
        except READ_ERRORS as error:
            log_read_error(f"reading a reflog in {self._root.path!r}", error)
            return set()
        return set(filter(is_object_id, {object_id for entry in entries for object_id in entry}))

    def _read_table(self, name: bytes) -> reftable.Table:
        version = self.get_version(b"reftable/" + name)
        if self._reconstruct_table is not None and (version is None or version.missing_reason is not None):
            return self._reconstruct_table(name)
        return self._parser.read_table(version)

    def _read_file_refs(self) -> dict[bytes, bytes | None]:
        loose_refs = {
            path: self._parser.read_value(version)
            for path, version in self.walk_entries(b"refs")
            if not is_directory(version) and classify_git_path(path) is GitPathKind.REFS
        }
        packed_refs = self._parser.read_packed_refs(self.get_version(b"packed-refs"))
        return {**packed_refs, **self._packed_overrides, **loose_refs, **self._read_values(ROOT_REFS)}

    def _read_values(self, paths: tuple[bytes, ...]) -> dict[bytes, bytes]:
        return {path: self._parser.read_value(version) for path in paths if (version := self.get_version(path))}
