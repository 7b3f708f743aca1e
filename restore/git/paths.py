"""Recognise a git directory, and classify the paths in it. See gitrepository-layout(5)."""

import enum
import re

from turnback.restore.git.index import parse_index
from turnback.restore.history.groups import GroupIndex
from turnback.restore.history.path_tree import PathNode
from turnback.restore.history.reader import READ_ERRORS, VersionReader, log_read_error
from turnback.restore.history.versions import Version

_GIT_COMPONENT = re.compile(rb"(?:^|/)\.git(?=/|$)")
_HEAD_CONTENT = re.compile(rb"(?:ref:\s*)?refs/|[0-9a-f]{40}")
# Every git command that changes a repository changes one of these entries, or something below one.
_ENTRY_NAMES = frozenset(
    b"HEAD config index logs modules objects packed-refs refs reftable shallow worktrees".split(),
)

# Refs outside `refs/`.
TRANSIENT_REFS = (b"ORIG_HEAD", b"AUTO_MERGE", b"REBASE_HEAD")
OPERATION_REFS = (b"CHERRY_PICK_HEAD", b"REVERT_HEAD", b"BISECT_HEAD", b"BISECT_EXPECTED_REV", b"MERGE_AUTOSTASH")
ROOT_REFS = (b"HEAD", *TRANSIENT_REFS, *OPERATION_REFS)

# Matches a path relative to the git directory. The groups are named after the values of GitPathKind.
_RELATIVE_PATH = re.compile(
    rb"""
      (?P<lock> (?:[^/]+|(?:refs|logs|reftable|objects|info)/.+)\.lock | packed-refs\.new )
    | (?P<objects> (?:objects|lfs|annex/objects)(?:/.*)? | shallow | sharedindex\.[^/]+ )
    | (?P<refs> %s | packed-refs | refs(?:/.*)? )
    | (?P<reftable> reftable(?:/.*)? )
    | (?P<log> logs(?:/.*)? )
    | (?P<index> index )
    | (?P<operation> (?:MERGE|BISECT)_[A-Z_]+ | SQUASH_MSG | (?:rebase-merge|rebase-apply|sequencer)(?:/.*)? )
    | (?P<transient> FETCH_HEAD | [A-Z]+_EDITMSG | info/refs | gc\.(?:log|pid) | gitk\.cache | ref_migration\..+ )
    """
    % b"|".join(ROOT_REFS),
    re.DOTALL | re.VERBOSE,
)
_OBJECT_FILE = re.compile(
    rb"objects/(?:[0-9a-f]{2}/[0-9a-f]+|pack/(?:pack|loose)-[^/]+|info/alternates)|shallow|sharedindex\.[^/]+"
)


class GitPathKind(enum.Enum):
    """The role of a path in a git directory."""

    LOCK = "lock"  # the temporary file through which git replaces another
    OBJECTS = "objects"  # content that refs and the index name
    REFS = "refs"
    REFTABLE = "reftable"
    LOG = "log"
    INDEX = "index"
    OPERATION = "operation"  # the state of an unfinished merge, rebase, cherry-pick or bisection
    TRANSIENT = "transient"  # overwritten by the next command of its kind
    OTHER = "other"  # configuration, hooks, and the files of other programs


def classify_git_path(relative_path: bytes) -> GitPathKind:
    """Classify a path that is relative to the nearest git directory."""
    match = _RELATIVE_PATH.fullmatch(relative_path)
    return GitPathKind.OTHER if match is None else GitPathKind(match.lastgroup)


def is_object_file(relative_path: bytes) -> bool:
    """Return whether git needs the file to read an object or the index, unlike a commit graph or a temporary file."""
    return _OBJECT_FILE.fullmatch(relative_path) is not None


def is_git_directory(index: GroupIndex, node: PathNode) -> bool:
    """Return whether `node` is or was a git directory. One that is not named `.git` must have git's layout."""
    if index.get_name(node) == b".git":
        return index.has_directory_version(node)
    if _ENTRY_NAMES.isdisjoint(node.children):
        return False
    head, objects, refs, commondir = (
        index.tree.get_node_at(node, name) for name in (b"HEAD", b"objects", b"refs", b"commondir")
    )
    try:
        return any(_is_valid_head(index.history.reader, version) for version in index.iter_versions(head)) and (
            (index.has_directory_version(objects) and index.has_directory_version(refs))
            or any(index.iter_versions(commondir))
        )
    except READ_ERRORS as error:
        log_read_error(f"looking for a repository in {node.path!r}", error)
        return False


def find_git_directory(path: bytes) -> bytes | None:
    """Return the outermost `.git` among `path` and its ancestors, if any."""
    match = _GIT_COMPONENT.search(path) if b".git" in path else None
    return None if match is None else path[: match.end()]


def is_index_refresh(reader: VersionReader, path: bytes, before: Version | None, after: Version | None) -> bool:
    """Return whether a change to `path` only updated the stat data in a git index, as `git status` does."""
    if not path.endswith(b"/index") or find_git_directory(path) is None:
        return False

    def read_sibling(name: bytes) -> bytes:
        return reader.read_bytes(reader.get_current_version(path.removesuffix(b"index") + name))

    try:
        old_index, new_index = (parse_index(reader.read_bytes(version), read_sibling) for version in (before, after))
    except READ_ERRORS as error:
        log_read_error(f"comparing two versions of {path!r}", error)
        return False
    return [entry for entry, _ in old_index.entries] == [entry for entry, _ in new_index.entries]


def _is_valid_head(reader: VersionReader, version: Version) -> bool:
    if version.signature.is_large:
        return False
    return version.missing_reason is not None or _HEAD_CONTENT.match(reader.read_bytes(version)) is not None
