"""Short forms of session names, which harnesses often make UUIDs."""

import itertools
import operator
from collections.abc import Collection, Iterable

_MAX_WHOLE_NAME_CHARACTERS = 16
_MIN_PREFIX_CHARACTERS = 8


def shorten_session_names(all_names: Collection[str], names: Iterable[str | None]) -> dict[str, str]:
    """Map each long name in `names` to its shortest prefix that no other of `all_names` has."""
    prefixes = {}
    for name in names:
        if name is not None and len(name) > _MAX_WHOLE_NAME_CHARACTERS:
            start = name[:_MIN_PREFIX_CHARACTERS]
            similar_names = (other for other in all_names if other.startswith(start) and other != name)
            lengths = (
                sum(itertools.takewhile(bool, map(operator.eq, name, other, strict=False))) + 1
                for other in similar_names
            )
            prefixes[name] = name[: max(lengths, default=_MIN_PREFIX_CHARACTERS)]
    return prefixes
