"""What git's binary formats share."""

import struct

from turnback.store.errors import TurnbackError

# What decoding truncated or corrupt data raises.
DECODE_ERRORS = (ValueError, IndexError, struct.error)


class MalformedGitFileError(TurnbackError):
    """A file in a git directory is not in its format, or names a file that is absent."""

    code = "malformed_git_file"


def decode_varint(data: bytes, offset: int) -> tuple[int, int]:
    """Return the integer in git's offset encoding at `offset`, and the offset after it."""
    value = data[offset] & 0x7F
    while data[offset] & 0x80:
        offset += 1
        value = (value + 1) << 7 | data[offset] & 0x7F
    return value, offset + 1


def encode_varint(value: int) -> bytes:
    """Return `value` in git's offset encoding."""
    encoded = [value & 0x7F]
    while value := value >> 7:
        value -= 1
        encoded.append(0x80 | value & 0x7F)
    return bytes(reversed(encoded))
