"""The store's `format` file, and the migration from older formats."""

import logging
from pathlib import Path

from turnback.store.errors import UnreadableStoreError, UnsupportedFormatError
from turnback.store.linux.files import write_file_atomically
from turnback.store.records import FORMAT_VERSION

logger = logging.getLogger(__name__)

FORMAT_FILE = "format"

_MIN_FORMAT_VERSION = 1
_MAX_FORMAT_DIGITS = 9


def write_format_version(directory: Path) -> None:
    """Mark the store in `directory` as having the current format, atomically and durably."""
    write_file_atomically(directory / FORMAT_FILE, b"%d\n" % FORMAT_VERSION)


def migrate_store(directory: Path) -> None:
    """Bring the locked store in `directory` to the current format, or raise and modify nothing.

    Format 2 only adds tables, record tags and trailing fields with defaults, so every row and log frame of format 1
    is valid in it, and opening the database creates the missing tables. The number is raised first: after a crash,
    an older release must not open a store that holds anything of format 2.
    """
    format_path = directory / FORMAT_FILE
    version_text = format_path.read_bytes().strip()[:_MAX_FORMAT_DIGITS]
    if not version_text.isdigit():
        raise UnreadableStoreError(str(directory), f"{format_path} holds no number")
    version = int(version_text)
    if not _MIN_FORMAT_VERSION <= version <= FORMAT_VERSION:
        raise UnsupportedFormatError(str(directory), version, FORMAT_VERSION)
    if version < FORMAT_VERSION:
        write_format_version(directory)
        logger.info("migrated %s from format %d to format %d", directory, version, FORMAT_VERSION)
