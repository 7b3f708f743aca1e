"""Read and write the tables of git's `reftable` format. dulwich reads neither their logs nor several blocks.

See https://git-scm.com/docs/reftable. Ref values are as in `refs`.
"""

import dataclasses
import re
import struct
import zlib
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

from turnback.restore.git.encoding import DECODE_ERRORS, MalformedGitFileError, decode_varint, encode_varint
from turnback.restore.git.refs import SYMBOLIC_PREFIX, UNKNOWN_VALUE, is_object_id

_SIGNATURE = b"REFT"
_TABLE_NAME = re.compile(rb"0x[0-9a-f]+-0x([0-9a-f]+)")  # minimum and maximum update index
_HEADER = struct.Struct(">4sB3sQQ")  # signature, version, block size, minimum and maximum update index
_FOOTER_POSITIONS = struct.Struct(">5Q")  # ref index, objects, object index, logs, log index
_CHECKSUM_BYTES = 4
_BLOCK_HEADER_BYTES = 4
_HASH_ID_BYTES = 4  # follows the header in version 2
_SHA256_ID = b"s256"
_MIN_BLOCK_BYTES = 4096
_RESTART_INTERVAL = 16
_UPDATE_INDEX_BYTES = 8

_DELETION, _OBJECT_ID, _PEELED_OBJECT_ID, _SYMBOLIC = range(4)
_LOG_UPDATE = 1


class LogEntry(NamedTuple):
    """A reflog entry. `details` is the encoded committer, time and message."""

    old_id: bytes
    new_id: bytes
    details: bytes


type LogKey = tuple[bytes, int]  # ref name, update index
type _Record = tuple[bytes, int, bytes]  # key, value type, encoded value


@dataclasses.dataclass
class Table:
    """One table, or a merged stack. None marks a deletion of what an earlier table has."""

    refs: dict[bytes, bytes | None] = dataclasses.field(default_factory=dict)
    logs: dict[LogKey, LogEntry | None] = dataclasses.field(default_factory=dict)
    peeled_ids: dict[bytes, bytes] = dataclasses.field(default_factory=dict)  # by the id of an annotated tag
    update_indexes: dict[bytes, int] = dataclasses.field(default_factory=dict)  # of the last change to each ref
    max_update_index: int = 0
    hash_bytes: int = 20


def merge_tables(tables: Iterable[Table]) -> Table:
    """Return the stack of `tables`, which are in the order of `tables.list`."""
    stack = Table()
    for table in tables:
        stack.refs |= table.refs
        stack.logs |= table.logs
        stack.update_indexes |= table.update_indexes
        stack.peeled_ids |= table.peeled_ids
        stack.max_update_index = table.max_update_index
        stack.hash_bytes = table.hash_bytes
    return stack


def reconstruct_table(name: bytes, current_stack: Table, recorded_tables: Iterable[Table]) -> Table:
    """Return a substitute for the table `name` and those below it, which were compacted into `current_stack`.

    A ref that has changed since gets the old id of its next reflog entry, or else `UNKNOWN_VALUE`.
    """
    match = _TABLE_NAME.match(name)
    if match is None:
        raise MalformedGitFileError(f"the reftable {name!r} is absent")
    table = Table(max_update_index=int(match[1], 16), hash_bytes=current_stack.hash_bytes)
    table.peeled_ids = current_stack.peeled_ids
    table.logs = {key: entry for key, entry in current_stack.logs.items() if key[1] <= table.max_update_index}
    later_tables = [
        item for item in (*recorded_tables, current_stack) if item.max_update_index > table.max_update_index
    ]
    later_logs = [item for later_table in later_tables for item in later_table.logs.items()]
    old_ids = {
        ref_name: entry.old_id
        for (ref_name, update_index), entry in sorted(later_logs, key=lambda item: -item[0][1])
        if entry is not None and update_index > table.max_update_index
    }
    # The log of a symbolic ref has no names, and that of a deleted ref has lost entries.
    unlogged_names = {b"HEAD", *(ref_name for (ref_name, _), entry in later_logs if entry is None)}
    table.refs = dict(current_stack.refs)
    for later_table in later_tables:
        for ref_name, update_index in later_table.update_indexes.items():
            if update_index > table.max_update_index:
                old_id = None if ref_name in unlogged_names else old_ids.get(ref_name)
                table.refs[ref_name] = UNKNOWN_VALUE if old_id is None else old_id if is_object_id(old_id) else None
    return table


def parse_table(data: bytes) -> Table:
    """Parse one table, or raise MalformedGitFileError."""
    try:
        return _TableParser(data).parse_sections()
    except (*DECODE_ERRORS, zlib.error) as error:
        raise MalformedGitFileError(f"a reftable is malformed or absent: {error}") from error


def encode_table(table: Table) -> tuple[bytes, bytes]:
    """Return the file name and the content of `table`, whose refs all have the update index `max_update_index`."""
    is_sha256 = table.hash_bytes == 32
    header_bytes = _HEADER.size + (_HASH_ID_BYTES if is_sha256 else 0)
    ref_records = [_encode_ref(name, value, table.peeled_ids) for name, value in sorted(table.refs.items())]
    ref_block = b"".join(_encode_block(b"r", ref_records, header_bytes)) if ref_records else b""
    log_records = sorted(_encode_log(key, entry) for key, entry in table.logs.items())
    log_header, log_body = _encode_block(b"g", log_records, 0 if ref_block else header_bytes)
    block_bytes = max(_MIN_BLOCK_BYTES, header_bytes + len(ref_block), header_bytes + len(log_header + log_body))
    index = table.max_update_index
    header = _HEADER.pack(_SIGNATURE, 1 + is_sha256, block_bytes.to_bytes(3), index, index)
    header += _SHA256_ID if is_sha256 else b""
    log_position = header_bytes + len(ref_block) if ref_block and log_records else 0
    footer = header + _FOOTER_POSITIONS.pack(0, 0, 0, log_position, 0)
    data = header + ref_block + (log_header + zlib.compress(log_body) if log_records else b"")
    data += footer + zlib.crc32(footer).to_bytes(_CHECKSUM_BYTES)
    return b"0x%012x-0x%012x-%08x.ref" % (index, index, zlib.adler32(data)), data


class _TableParser:
    def __init__(self, data: bytes) -> None:
        signature, version, block_bytes, self._min_update_index, max_update_index = _HEADER.unpack_from(data)
        if signature != _SIGNATURE or version not in (1, 2):
            raise ValueError(f"its signature is {signature!r} and its version {version}")
        self._data = data
        self._block_bytes = int.from_bytes(block_bytes)
        self._header_bytes = _HEADER.size + (_HASH_ID_BYTES if version == 2 else 0)
        is_sha256 = data[_HEADER.size : self._header_bytes] == _SHA256_ID
        self._table = Table(max_update_index=max_update_index, hash_bytes=32 if is_sha256 else 20)

    def parse_sections(self) -> Table:
        footer_offset = len(self._data) - _CHECKSUM_BYTES - _FOOTER_POSITIONS.size
        footer = self._data[footer_offset - self._header_bytes : -_CHECKSUM_BYTES]
        if zlib.crc32(footer) != int.from_bytes(self._data[-_CHECKSUM_BYTES:]):
            raise ValueError("the checksum of its footer is wrong")
        self._parse_blocks(0, b"r", self._parse_ref)
        self._parse_blocks(_FOOTER_POSITIONS.unpack_from(self._data, footer_offset)[3], b"g", self._parse_log)
        return self._table

    def _parse_blocks(
        self, start: int, block_type: bytes, parse_value: Callable[[bytes, int, bytes, int], int]
    ) -> None:
        data = self._data
        while data.startswith(block_type, type_offset := start or self._header_bytes):  # the first includes the header
            body_offset = type_offset + _BLOCK_HEADER_BYTES
            end = start + int.from_bytes(data[type_offset + 1 : body_offset])
            if end <= body_offset:
                raise ValueError(f"the block at offset {start} is empty")
            if block_type == b"g":
                decompressor = zlib.decompressobj()
                body = decompressor.decompress(data[body_offset:], end - body_offset + 1)
                start = len(data) - len(decompressor.unused_data)
            else:
                body = data[body_offset:end]
                start = end if data[end] else max(end, start + self._block_bytes)  # skips the padding
            records_end = len(body) - 2 - 3 * int.from_bytes(body[-2:])  # the restart offsets and their count follow
            key = b""
            offset = 0
            while offset < records_end:
                prefix_bytes, offset = decode_varint(body, offset)
                suffix_and_type, offset = decode_varint(body, offset)
                value_offset = offset + (suffix_and_type >> 3)
                key = key[:prefix_bytes] + body[offset:value_offset]
                offset = parse_value(key, suffix_and_type & 7, body, value_offset)

    def _parse_ref(self, name: bytes, value_type: int, body: bytes, offset: int) -> int:
        update_index_delta, offset = decode_varint(body, offset)
        self._table.update_indexes[name] = self._min_update_index + update_index_delta
        value = None
        if value_type == _SYMBOLIC:
            length, offset = decode_varint(body, offset)
            value = SYMBOLIC_PREFIX + body[offset : offset + length]
            offset += length
        elif value_type != _DELETION:
            value, offset = self._read_object_id(body, offset)
            if value_type == _PEELED_OBJECT_ID:
                self._table.peeled_ids[value], offset = self._read_object_id(body, offset)
        self._table.refs[name] = value
        return offset

    def _parse_log(self, key: bytes, value_type: int, body: bytes, offset: int) -> int:
        entry = None
        if value_type != _DELETION:
            old_id, offset = self._read_object_id(body, offset)
            new_id, details_offset = self._read_object_id(body, offset)
            name_bytes, offset = decode_varint(body, details_offset)
            email_bytes, offset = decode_varint(body, offset + name_bytes)
            _, offset = decode_varint(body, offset + email_bytes)  # the time, followed by a two-byte time zone
            message_bytes, offset = decode_varint(body, offset + 2)
            offset += message_bytes
            entry = LogEntry(old_id, new_id, body[details_offset:offset])
        update_index = ~int.from_bytes(key[-_UPDATE_INDEX_BYTES:], signed=True)
        self._table.logs[key[: -_UPDATE_INDEX_BYTES - 1], update_index] = entry
        return offset

    def _read_object_id(self, body: bytes, offset: int) -> tuple[bytes, int]:
        end = offset + self._table.hash_bytes
        return body[offset:end].hex().encode(), end


def _encode_ref(name: bytes, value: bytes | None, peeled_ids: Mapping[bytes, bytes]) -> _Record:
    update_index_delta = encode_varint(0)
    if value is None:
        return name, _DELETION, update_index_delta
    if value.startswith(SYMBOLIC_PREFIX):
        target = value.removeprefix(SYMBOLIC_PREFIX)
        return name, _SYMBOLIC, update_index_delta + encode_varint(len(target)) + target
    value_type = _PEELED_OBJECT_ID if value in peeled_ids else _OBJECT_ID
    return name, value_type, update_index_delta + bytes.fromhex(value + peeled_ids.get(value, b""))


def _encode_log(log_key: LogKey, entry: LogEntry | None) -> _Record:
    name, update_index = log_key
    key = name + b"\0" + (~update_index).to_bytes(_UPDATE_INDEX_BYTES, signed=True)
    if entry is None:
        return key, _DELETION, b""
    return key, _LOG_UPDATE, bytes.fromhex(entry.old_id + entry.new_id) + entry.details


def _encode_block(block_type: bytes, records: list[_Record], header_bytes: int) -> tuple[bytes, bytes]:
    """Return the block's header and its body. `header_bytes` of the file's header count as part of it."""
    body = bytearray()
    restart_offsets = []
    for position, (key, value_type, value) in enumerate(records):
        if position % _RESTART_INTERVAL == 0:
            restart_offsets.append((header_bytes + _BLOCK_HEADER_BYTES + len(body)).to_bytes(3))
        body += encode_varint(0) + encode_varint(len(key) << 3 | value_type) + key + value
    body += b"".join(restart_offsets) + len(restart_offsets).to_bytes(2)
    return block_type + (header_bytes + _BLOCK_HEADER_BYTES + len(body)).to_bytes(3), bytes(body)
