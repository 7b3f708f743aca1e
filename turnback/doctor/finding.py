"""The result of one check."""

from typing import Literal, NamedTuple


class Finding(NamedTuple):
    """One entry of `doctor --json`. A problem prevents reliable recording; a warning limits or slows it."""

    check: str
    level: Literal["ok", "warning", "problem"]
    detail: str
    fix: str | None = None  # set for every warning and problem
