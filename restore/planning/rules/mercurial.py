"""A Mercurial repository. See `hg help internals`."""

import re
import struct
from collections.abc import Mapping
from typing import override

from turnback.restore.history.groups import GroupIndex
from turnback.restore.history.path_tree import PathNode
from turnback.restore.history.reader import READ_ERRORS, VersionReader, log_read_error
from turnback.restore.history.versions import Version
from turnback.restore.planning.rules.snapshot import MemberKind, SnapshotRule

_CACHE_PATH = re.compile(rb"\.hg/(?:w?cache(?:/.*)?|blackbox\.log.*|fsmonitor\.state|last-message\.txt)", re.DOTALL)
_SETTING_PATHS = (b".hg/hgrc", b".hg/hgrc-not-shared")
_JOURNAL_PATHS = (b".hg/store/journal", b".hg/journal")
_DIRSTATE_PATH = b".hg/dirstate"
_DIRSTATE_V2_MARKER = b"dirstate-v2\n"
_PARENTS_BYTES = 40
_ENTRY_HEADER = struct.Struct(">ciiii")  # state, mode, size, mtime, name length
_FROM_SECOND_PARENT = -2  # as the size of an entry


class MercurialRule(SnapshotRule):
    """The group of a `.hg` directory."""

    state_directories = (b"", b"store")

    @override
    def find_roots(self, index: GroupIndex, node: PathNode) -> tuple[PathNode, ...]:
        return (node,) if index.is_directory_named(node, b".hg") else ()

    @override
    def classify_member(self, path: bytes) -> MemberKind:
        if path in _SETTING_PATHS:
            return MemberKind.SETTING
        return MemberKind.CACHE if _CACHE_PATH.fullmatch(path) else MemberKind.STATE

    @override
    def is_in_transaction(self, reader: VersionReader, versions: Mapping[bytes, Version | None]) -> bool:
        return any(map(versions.get, _JOURNAL_PATHS))

    @override
    def are_states_equal(self, reader: VersionReader, path: bytes, left: Version | None, right: Version | None) -> bool:
        if reader.are_versions_equal(left, right):
            return True
        if path != _DIRSTATE_PATH:
            return False
        try:
            return _parse_tracked_state(reader.read_bytes(left)) == _parse_tracked_state(reader.read_bytes(right))
        except READ_ERRORS as error:
            log_read_error("comparing two versions of a dirstate", error)
            return False


def _parse_tracked_state(dirstate: bytes) -> object:
    """Return the content of `dirstate` without the stat data that `hg status` refreshes, or all of it if malformed."""
    if dirstate.startswith(_DIRSTATE_V2_MARKER):
        return dirstate
    entries = set()
    offset = _PARENTS_BYTES
    while offset + _ENTRY_HEADER.size <= len(dirstate):
        state, _, size, _, name_length = _ENTRY_HEADER.unpack_from(dirstate, offset)
        name_offset = offset + _ENTRY_HEADER.size
        offset = name_offset + max(name_length, 0)
        entries.add((dirstate[name_offset:offset], state, size == _FROM_SECOND_PARENT))
    return (dirstate[:_PARENTS_BYTES], entries) if offset == len(dirstate) else dirstate
