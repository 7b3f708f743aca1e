"""Lines about the history that a store cannot guarantee."""

from turnback.formatting.units import format_size
from turnback.text import escape_control_characters
lazy from turnback.protocol.replies import IncompleteFileEntry

_MAX_LISTED_FILES = 10


def format_incomplete_files(entries: list[IncompleteFileEntry]) -> list[str]:
    """Return a line for each of the first `entries`, and one that counts the rest."""
    lines = [
        f"{escape_control_characters(entry['path'])} ({format_size(entry['size'])}) is not saved in full: "
        "overwriting or deleting it while unmounted loses its earlier versions"
        for entry in entries[:_MAX_LISTED_FILES]
    ]
    if len(entries) > _MAX_LISTED_FILES:
        lines.append(f"{len(entries) - _MAX_LISTED_FILES:,} more like these; `turnback status --json` lists them")
    return lines
