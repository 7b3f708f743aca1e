"""Check that objects exist together with all that they reference. dulwich reads the packs and the objects."""

import contextlib
import functools
import heapq
import logging
import os
import stat
import zlib
from collections.abc import Callable, Collection, Iterator

from dulwich.errors import ApplyDeltaError, ChecksumMismatch, FileFormatException
from dulwich.object_format import SHA1, SHA256
from dulwich.objects import S_IFGITLINK, Commit, ObjectID, ShaFile, Tag, Tree
from dulwich.pack import Pack, PackData, load_pack_index_file

from turnback.restore.git.encoding import DECODE_ERRORS
from turnback.restore.git.files import FileResolver
from turnback.restore.history.reader import READ_ERRORS

logger = logging.getLogger(__name__)

# dulwich asserts on a corrupt pack, and raises KeyError for an absent object.
_OBJECT_ERRORS = (
    *READ_ERRORS,
    *DECODE_ERRORS,
    ApplyDeltaError,
    AssertionError,
    ChecksumMismatch,
    FileFormatException,
    KeyError,
    zlib.error,
)


class ObjectDatabase:
    """The objects in the resolved `directory` and its alternates. `list_names` lists a directory of the workspace."""

    def __init__(
        self, files: FileResolver, list_names: Callable[[bytes], list[bytes]], directory: bytes, hash_bytes: int
    ) -> None:
        self._files = files
        self._list_names = list_names
        self._object_format = SHA256 if hash_bytes == SHA256.oid_length else SHA1
        self._exit_stack = contextlib.ExitStack()
        self._directories = [directory]
        for known_directory in self._directories:  # grows while it is iterated
            for line in files.read_file(known_directory + b"/info/alternates").splitlines():
                if (alternate := files.resolve_path(known_directory, line)) not in self._directories:
                    self._directories.append(alternate)

    def close(self) -> None:
        """Close the packs."""
        self._exit_stack.close()

    @property
    def is_partial_clone(self) -> bool:
        """Whether git fetches absent trees and blobs on demand."""
        return any(path.endswith(b".promisor") for path in self._pack_paths)

    def has_object(self, object_id: bytes) -> bool:
        """Return whether the object exists, loose or packed."""
        return self._find_pack(object_id) is not None or self._find_loose_path(object_id) is not None

    def read_object(self, object_id: bytes) -> ShaFile | None:
        """Return the object, or None if it is absent or corrupt."""
        try:
            if (pack := self._find_pack(object_id)) is not None:
                type_number, data = pack.get_raw(ObjectID(object_id))
                return ShaFile.from_raw_string(type_number, data, object_format=self._object_format)
            if path := self._find_loose_path(object_id):
                with self._files.open_file(path) as file:
                    return ShaFile.from_file(file, object_format=self._object_format)
        except _OBJECT_ERRORS as error:
            logger.warning("reading the git object %s failed: %r", object_id.decode(), error)
        return None

    def _find_loose_path(self, object_id: bytes) -> bytes | None:
        paths = (b"/".join([directory, object_id[:2], object_id[2:]]) for directory in self._directories)
        return next(filter(self._files.get_mode, paths), None)

    def _find_pack(self, object_id: bytes) -> Pack | None:
        if len(object_id) != self._object_format.hex_length:
            return None
        return next((pack for pack in self._packs if ObjectID(object_id) in pack), None)

    @functools.cached_property
    def _pack_paths(self) -> list[bytes]:
        paths: list[bytes] = []
        for directory in filter(self._files.get_mode, (directory + b"/pack" for directory in self._directories)):
            relative_path = self._files.get_relative_path(directory)
            names = os.listdir(directory) if relative_path is None else self._list_names(relative_path)
            paths += filter(self._files.get_mode, (directory + b"/" + name for name in names))
        return paths

    @functools.cached_property
    def _packs(self) -> list[Pack]:
        packs = []
        for path in self._pack_paths:
            if path.endswith(b".pack"):
                try:
                    packs.append(self._open_pack(path))
                except _OBJECT_ERRORS as error:
                    logger.warning("opening the git pack %r failed: %r", path, error)
        return packs

    def _open_pack(self, path: bytes) -> Pack:
        enter_context = self._exit_stack.enter_context
        name = os.fsdecode(path)

        def load_data() -> PackData:
            return PackData(name, self._object_format, enter_context(self._files.open_file(path)))

        index_file = enter_context(self._files.open_file(path.removesuffix(b".pack") + b".idx"))
        index = load_pack_index_file(name, index_file, self._object_format)
        return enter_context(Pack.from_lazy_objects(load_data, lambda: index))


class ConnectivityChecker:
    """Whatever `complete_ids` reach is assumed to exist. The parents of `shallow_ids` need not exist."""

    def __init__(
        self, database: ObjectDatabase, complete_ids: Collection[bytes], shallow_ids: Collection[bytes]
    ) -> None:
        self._database = database
        self._complete_ids = set(complete_ids)
        self._shallow_ids = shallow_ids
        self._unvisited_tips = list(complete_ids)
        self._frontier: list[tuple[int, list[ObjectID]]] = []  # negated commit time and parents of complete commits

    def is_complete(self, object_id: bytes) -> bool:
        """Return whether `object_id` and every object that it reaches exist."""
        visited_ids = set()
        pending = [object_id]
        while pending:
            current_id = pending.pop()
            if current_id in visited_ids or current_id in self._complete_ids:
                continue
            visited_ids.add(current_id)
            match self._database.read_object(current_id):
                case None:
                    return False
                case Tag() as tag:
                    pending.append(tag.object[1])
                case Tree() if not self._is_tree_complete(current_id, None):
                    return False
                case Commit() as commit if not self._is_known_ancestor(current_id, commit):
                    parents = [] if current_id in self._shallow_ids else commit.parents
                    parent = self._database.read_object(parents[0]) if parents else None
                    if not self._is_tree_complete(commit.tree, parent.tree if isinstance(parent, Commit) else None):
                        return False
                    pending += parents
        self._complete_ids |= visited_ids
        return True

    def has_object(self, object_id: bytes) -> bool:
        """Return whether a tree or blob exists, or git can fetch it."""
        return self._database.is_partial_clone or self._database.has_object(object_id)

    def _is_known_ancestor(self, commit_id: bytes, commit: Commit) -> bool:
        """Walk the complete history back to the time of `commit`, as `git rev-list --not` does."""
        while self._unvisited_tips:
            self._extend_frontier(self._unvisited_tips.pop())
        while self._frontier and -self._frontier[0][0] >= commit.commit_time and commit_id not in self._complete_ids:
            for parent_id in heapq.heappop(self._frontier)[1]:
                if parent_id not in self._complete_ids:
                    self._extend_frontier(parent_id)
        return commit_id in self._complete_ids

    def _extend_frontier(self, object_id: bytes) -> None:
        commit = self._database.read_object(object_id)
        if isinstance(commit, Commit):
            self._complete_ids.add(object_id)
            heapq.heappush(self._frontier, (-commit.commit_time, commit.parents))

    def _is_tree_complete(self, tree_id: bytes, base_tree_id: bytes | None) -> bool:
        """Check only what differs from `base_tree_id`, the tree of a commit that the caller also checks."""
        if self._database.is_partial_clone:
            return True
        visited_ids = set()
        pending = [(tree_id, base_tree_id)]
        while pending:
            tree_id, base_tree_id = pending.pop()
            if tree_id == base_tree_id or tree_id in visited_ids:
                continue
            visited_ids.add(tree_id)
            tree = self._database.read_object(tree_id)
            if not isinstance(tree, Tree):
                return False
            base_ids = dict(self._iter_tree_ids(base_tree_id))
            for name, mode, entry_id in tree.iteritems(name_order=True):
                if stat.S_ISDIR(mode):
                    pending.append((entry_id, base_ids.get(name)))
                elif mode != S_IFGITLINK and entry_id != base_ids.get(name) and not self.has_object(entry_id):
                    return False
        return True

    def _iter_tree_ids(self, tree_id: bytes | None) -> Iterator[tuple[bytes, bytes]]:
        tree = self._database.read_object(tree_id) if tree_id else None
        if isinstance(tree, Tree):
            yield from ((entry.path, entry.sha) for entry in tree.iteritems(name_order=True))
