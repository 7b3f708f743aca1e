"""Sizes and timestamps."""

import time

_BINARY_PREFIX_FACTOR = 1024


def format_size(byte_count: int) -> str:
    """Return `byte_count` with a binary prefix, such as `512 B` or `1.5 MiB`."""
    if byte_count < _BINARY_PREFIX_FACTOR:
        return f"{byte_count} B"
    value = byte_count / _BINARY_PREFIX_FACTOR
    for unit in ("KiB", "MiB", "GiB"):
        if value < _BINARY_PREFIX_FACTOR:
            return f"{value:.1f} {unit}"
        value /= _BINARY_PREFIX_FACTOR
    return f"{value:.1f} TiB"


def format_timestamp(unix_seconds: float) -> str:
    """Return `unix_seconds` as a local date and time."""
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(unix_seconds))


def format_short_timestamp(unix_seconds: float) -> str:
    """Return `unix_seconds` as a local day and time or, for another year than this one, as a date."""
    local_time = time.localtime(unix_seconds)
    return time.strftime("%b %d %H:%M" if local_time.tm_year == time.localtime().tm_year else "%Y-%m-%d", local_time)
