"""The files that hold refs in git's `files` format. A ref's value is a hexadecimal object id or `ref: NAME`."""

import re
from collections.abc import Collection

SYMBOLIC_PREFIX = b"ref: "
UNKNOWN_VALUE = b"?"  # the prefix of a value that cannot be read

_OBJECT_ID = re.compile(rb"[0-9a-f]{40}(?:[0-9a-f]{24})?")
_PACKED_REF = re.compile(rb"^([0-9a-f]+) ([^\n]+)\n(?:\^([0-9a-f]+)\n)?", re.MULTILINE)
_LOG_ENTRY = re.compile(rb"^([0-9a-f]+) ([0-9a-f]+) ", re.MULTILINE)


def is_object_id(value: bytes | None) -> bool:
    """Return whether `value` is an object id other than the null id."""
    return value is not None and _OBJECT_ID.fullmatch(value) is not None and bool(value.strip(b"0"))


def parse_packed_refs(data: bytes) -> dict[bytes, bytes]:
    """Return the object id of each ref in a `packed-refs` file, by name."""
    return {name: object_id for object_id, name, _ in _PACKED_REF.findall(data)}


def remove_packed_refs(data: bytes, names: Collection[bytes]) -> bytes:
    """Return the `packed-refs` file `data` without the refs `names`."""
    return _PACKED_REF.sub(lambda match: b"" if match[2] in names else match[0], data)


def parse_reflog(data: bytes) -> list[tuple[bytes, bytes]]:
    """Return the old and the new object id of each entry, oldest first."""
    return _LOG_ENTRY.findall(data)
