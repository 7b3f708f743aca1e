"""Pure functions on normalised byte paths relative to the workspace, whose root is b""."""

from collections.abc import Iterator

PATH_MAX_BYTES = 4096  # the kernel's limit for a path argument, its terminator included


def join_path(directory: bytes, name: bytes) -> bytes:
    """Return the path of the entry `name` in `directory`."""
    return directory + b"/" + name if directory else name


def is_within(path: bytes, prefix: bytes) -> bool:
    """Return whether `path` is `prefix` or one of its descendants."""
    return not prefix or path == prefix or path.startswith(prefix + b"/")


def iter_ancestors(path: bytes) -> Iterator[bytes]:
    """Yield the ancestors of `path`, nearest first, without the root."""
    while path := path.rpartition(b"/")[0]:
        yield path


def is_selected(prefixes: frozenset[bytes], path: bytes) -> bool:
    """Return whether `path` is within any of `prefixes`. An empty set selects every path."""
    return not prefixes or not prefixes.isdisjoint([path, b"", *iter_ancestors(path)])
