"""The commands that the daemon sends to the mount helper: one byte, an optional relative path, and a NUL."""

import enum

TERMINATOR = b"\0"


class Command(bytes, enum.Enum):
    FLUSH = b"s"  # start write-back of dirty mmap pages
    BARRIER = b"b"  # wait until the daemon has read the FUSE requests that are queued now
    ACK = b"a"  # reply with this byte, which acknowledges all earlier commands
    QUIT = b"q"  # exit without removing the mount
    DELETE_FILE = b"f"
    DELETE_DIRECTORY = b"d"
    CREATE_FILE = b"F"
    CREATE_DIRECTORY = b"D"


def encode_command(command: Command, path: bytes = b"") -> bytes:
    """Encode one command with its terminator. Encoded commands can be concatenated."""
    return command + path + TERMINATOR


def decode_command(data: bytes) -> tuple[Command, bytes]:
    """Return the command and the path in `data`, which excludes the terminator."""
    return Command(data[:1]), data[1:]
