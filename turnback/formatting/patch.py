"""Split a git patch into classified lines, which each front end styles or filters."""

import enum
from collections.abc import Iterator
from typing import NamedTuple


class PatchLineKind(enum.Enum):
    """The role of a line in a git patch."""

    FILE_HEADER = enum.auto()  # `diff`, `index`, `---` and `+++`: these only identify the file
    FILE_METADATA = enum.auto()  # the other header lines, such as `new file mode 100644`
    HUNK_HEADER = enum.auto()
    CONTEXT = enum.auto()
    ADDED = enum.auto()
    REMOVED = enum.auto()
    NO_NEWLINE_MARKER = enum.auto()
    BINARY_HEADER = enum.auto()
    BINARY_DATA = enum.auto()


class PatchLine(NamedTuple):
    """A line of a patch, unescaped and without its line feed."""

    kind: PatchLineKind
    text: str


_FILE_HEADER_PREFIXES = ("diff ", "index ", "--- ", "+++ ")
_BINARY_HEADER = "GIT binary patch"
_HUNK_KINDS_BY_PREFIX = frozendict(
    {
        "@": PatchLineKind.HUNK_HEADER,
        "+": PatchLineKind.ADDED,
        "-": PatchLineKind.REMOVED,
        "\\": PatchLineKind.NO_NEWLINE_MARKER,
    }
)


def classify_patch_lines(patch: str) -> Iterator[PatchLine]:
    """Yield each line of `patch` with its kind. Only a line feed ends a line; the last line may lack one."""
    kind = PatchLineKind.CONTEXT
    for text in patch.removesuffix("\n").split("\n") if patch else ():
        kind = _classify_line(text, kind)
        yield PatchLine(kind, text)


def _classify_line(text: str, previous_kind: PatchLineKind) -> PatchLineKind:
    # The prefix alone is ambiguous: `--- a` is a header line, or the removal of the line `-- a`.
    if text.startswith("diff "):
        return PatchLineKind.FILE_HEADER
    if previous_kind in (PatchLineKind.BINARY_HEADER, PatchLineKind.BINARY_DATA):
        return PatchLineKind.BINARY_DATA
    if previous_kind in (PatchLineKind.FILE_HEADER, PatchLineKind.FILE_METADATA) and not text.startswith("@@"):
        if text == _BINARY_HEADER:
            return PatchLineKind.BINARY_HEADER
        return PatchLineKind.FILE_HEADER if text.startswith(_FILE_HEADER_PREFIXES) else PatchLineKind.FILE_METADATA
    return _HUNK_KINDS_BY_PREFIX.get(text[:1], PatchLineKind.CONTEXT)


def truncate_patch(patch: str, max_characters: int, marker: str) -> str:
    """Return `patch`, or if it exceeds `max_characters`, that many of its characters and `marker` on its own line."""
    if len(patch) <= max_characters:
        return patch
    return patch[:max_characters].removesuffix("\n") + f"\n{marker}\n"
