"""Read and write the index. See gitformat-index(5). dulwich does not read a split index.

Object ids are hexadecimal bytes, SHA-1 or SHA-256.
"""

import dataclasses
import hashlib
import re
import struct
from collections.abc import Callable, Iterable
from typing import NamedTuple

lazy from dulwich.bitmap import EWAHBitmap  # slow to import, and few indexes are split

from turnback.restore.git.encoding import DECODE_ERRORS, MalformedGitFileError, decode_varint

_HASH_NAMES = {20: "sha1", 32: "sha256"}  # by size in bytes

_SIGNATURE = b"DIRC"
_HEADER = struct.Struct(">4sII")  # signature, version, entry count
_EXTENSION_HEADER = struct.Struct(">4sI")  # signature, size
_FLAGS = struct.Struct(">H")
_STAT_BYTES = 40
_MODE_START = 24
_MODE_END = 28
_EXTENDED_FLAG = 0x4000
_STAGE_MASK = 0x3000
_NAME_LENGTH_MASK = 0xFFF
_INTENT_TO_ADD_FLAG = 0x2000  # in the extended flags
_GITLINK_MODE = 0o160000
_PREFIX_COMPRESSED_VERSION = 4

_SPLIT_EXTENSION = b"link"
_SPARSE_EXTENSION = b"sdir"
_CACHE_TREE_HEADER = re.compile(rb"[^\0]*\0(-?\d+) \d+\n")
_RESOLVE_UNDO_HEADER = re.compile(rb"[^\0]*\0(\d+)\0(\d+)\0(\d+)\0")


class IndexEntry(NamedTuple):
    """An index entry without its cached stat data."""

    path: bytes
    mode: int
    flags: int  # the stage and assume-unchanged
    extended_flags: int  # intent-to-add, skip-worktree
    object_id: bytes

    @property
    def needs_object(self) -> bool:
        """Whether `object_id` must be in the repository's object database."""
        return self.mode != _GITLINK_MODE and not self.extended_flags & _INTENT_TO_ADD_FLAG


@dataclasses.dataclass
class Index:
    """The entries of an index, including those of its shared index, each with its cached stat data."""

    entries: list[tuple[IndexEntry, bytes]] = dataclasses.field(default_factory=list)
    extensions: dict[bytes, bytes] = dataclasses.field(default_factory=dict)
    hash_bytes: int = 20

    @property
    def is_sparse(self) -> bool:
        """Whether an entry may stand for a whole directory."""
        return _SPARSE_EXTENSION in self.extensions

    @property
    def shared_index_name(self) -> bytes | None:
        """The name of the file that holds the remaining entries of a split index."""
        shared_id = self.extensions.get(_SPLIT_EXTENSION, b"")[: self.hash_bytes]
        return b"sharedindex." + shared_id.hex().encode() if any(shared_id) else None

    def group_entries(self) -> dict[bytes, tuple[IndexEntry, ...]]:
        """Return the entries of each path: one, or up to three stages of an unresolved merge."""
        entries_by_path: dict[bytes, tuple[IndexEntry, ...]] = {}
        for entry, _ in self.entries:
            entries_by_path[entry.path] = (*entries_by_path.get(entry.path, ()), entry)
        return entries_by_path

    def list_extension_ids(self) -> set[bytes]:
        """Return the objects that the cache tree and the resolve-undo extension name, which `git fsck` requires."""
        object_ids = set()
        for signature, header in ((b"TREE", _CACHE_TREE_HEADER), (b"REUC", _RESOLVE_UNDO_HEADER)):
            data = self.extensions.get(signature, b"")
            offset = 0
            while match := header.match(data, offset):
                offset = match.end()
                for field in match.groups():
                    if field != (b"-1" if signature == b"TREE" else b"0"):
                        object_ids.add(data[offset : offset + self.hash_bytes].hex().encode())
                        offset += self.hash_bytes
        return object_ids


def parse_index(data: bytes, read_sibling: Callable[[bytes], bytes]) -> Index:
    """Parse an index of version 2 to 4, or raise MalformedGitFileError. Empty `data` has no entries.

    `read_sibling(name)` returns the content of a shared index.
    """
    if not data:
        return Index()
    # The file does not name its hash algorithm, but the wrong hash size fails the length checks.
    for hash_bytes in _HASH_NAMES:
        try:
            index = _parse_file(data, hash_bytes)
            if name := index.shared_index_name:
                _merge_shared_index(index, _parse_file(read_sibling(name), hash_bytes))
        except DECODE_ERRORS:
            continue
        return index
    raise MalformedGitFileError("the index is malformed, or its shared index is absent")


def encode_index(entries: Iterable[IndexEntry], current_index: Index) -> bytes:
    """Return an index that is not split. Entries that `current_index` also has keep their cached stat data."""
    stat_data_by_entry = dict(current_index.entries)
    sorted_entries = sorted(entries, key=_get_sort_key)
    version = 3 if any(entry.extended_flags for entry in sorted_entries) else 2
    chunks = [_HEADER.pack(_SIGNATURE, version, len(sorted_entries))]
    hash_bytes = current_index.hash_bytes
    for entry in sorted_entries:
        stat_data = stat_data_by_entry.get(entry, bytes(_STAT_BYTES))
        object_id = bytes.fromhex(entry.object_id.decode())
        hash_bytes = len(object_id)
        flags = entry.flags | min(len(entry.path), _NAME_LENGTH_MASK) | (_EXTENDED_FLAG if entry.extended_flags else 0)
        encoded = stat_data[:_MODE_START] + entry.mode.to_bytes(4) + stat_data[_MODE_END:] + object_id
        encoded += _FLAGS.pack(flags) + (_FLAGS.pack(entry.extended_flags) if entry.extended_flags else b"")
        encoded += entry.path
        chunks.append(encoded + bytes(8 - len(encoded) % 8))
    if current_index.is_sparse:
        chunks.append(_EXTENSION_HEADER.pack(_SPARSE_EXTENSION, 0))
    data = b"".join(chunks)
    return data + hashlib.new(_HASH_NAMES[hash_bytes], data).digest()


def _get_sort_key(entry: IndexEntry) -> tuple[bytes, int]:
    return entry.path, entry.flags & _STAGE_MASK


def _parse_file(data: bytes, hash_bytes: int) -> Index:
    signature, version, entry_count = _HEADER.unpack_from(data)
    if signature != _SIGNATURE:
        raise ValueError(f"index signature is {signature!r}, expected {_SIGNATURE!r}")
    index = Index(hash_bytes=hash_bytes)
    offset = _HEADER.size
    path = b""
    for _ in range(entry_count):
        entry_offset = offset
        stat_data = data[offset : offset + _STAT_BYTES]
        offset += _STAT_BYTES + hash_bytes
        object_id = data[offset - hash_bytes : offset].hex().encode()
        (flags,) = _FLAGS.unpack_from(data, offset)
        offset += _FLAGS.size
        extended_flags = 0
        if flags & _EXTENDED_FLAG:
            (extended_flags,) = _FLAGS.unpack_from(data, offset)
            offset += _FLAGS.size
        if version == _PREFIX_COMPRESSED_VERSION:
            stripped_bytes, offset = decode_varint(data, offset)
            terminator_offset = data.index(0, offset)
            path = path[: len(path) - stripped_bytes] + data[offset:terminator_offset]
            offset = terminator_offset + 1
        else:
            terminator_offset = data.index(0, offset)
            path = data[offset:terminator_offset]
            offset = entry_offset + (terminator_offset - entry_offset + 8) // 8 * 8  # 1 to 8 NUL bytes of padding
        if flags & _NAME_LENGTH_MASK != min(len(path), _NAME_LENGTH_MASK):
            raise ValueError(f"index entry at offset {entry_offset} has an inconsistent name length")
        mode = int.from_bytes(stat_data[_MODE_START:_MODE_END])
        flags &= ~(_NAME_LENGTH_MASK | _EXTENDED_FLAG)
        index.entries.append((IndexEntry(path, mode, flags, extended_flags, object_id), stat_data))
    while offset < len(data) - hash_bytes:
        signature, size = _EXTENSION_HEADER.unpack_from(data, offset)
        offset += _EXTENSION_HEADER.size + size
        index.extensions[signature] = data[offset - size : offset]
    if offset != len(data) - hash_bytes:
        raise ValueError(f"index checksum is at offset {offset}, expected {len(data) - hash_bytes}")
    return index


def _merge_shared_index(index: Index, shared_index: Index) -> None:
    """Two bitmaps mark the shared entries that are deleted, and those that the first entries of `index` replace."""
    bitmaps = index.extensions[_SPLIT_EXTENSION][index.hash_bytes :]
    second_bitmap_offset = 12 + 8 * int.from_bytes(bitmaps[4:8])
    entries = list(shared_index.entries)
    deleted_positions = EWAHBitmap(bitmaps, len(entries)).bits
    replaced_positions = sorted(EWAHBitmap(bitmaps[second_bitmap_offset:], len(entries)).bits)
    for position, (entry, stat_data) in zip(replaced_positions, index.entries, strict=False):
        entries[position] = (entry._replace(path=entries[position][0].path), stat_data)
    entries = [item for position, item in enumerate(entries) if position not in deleted_positions]
    by_key = {_get_sort_key(item[0]): item for item in entries + index.entries[len(replaced_positions) :]}
    index.entries = [by_key[key] for key in sorted(by_key)]
