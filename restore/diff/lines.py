"""A line diff whose running time is nearly linear in the input. That of difflib is quadratic or worse.

Lines that occur exactly once in each text anchor the result, as in patience diff. Myers' greedy search runs between
anchors, to a bounded depth. Where it reaches that bound, the result is still correct but may not be minimal.
"""

import bisect
import collections
from collections.abc import Iterator
from typing import NamedTuple

_MAX_SEARCH_DEPTH = 32

type _Match = tuple[int, int]  # the indexes of two equal lines, in the old and in the new text
type _Snake = tuple[int, int, int]  # consecutive matches: old start index, old end index, new end index


class Edit(NamedTuple):
    """Replace `old[start:end]` with `lines`."""

    start: int
    end: int
    lines: list[bytes]


def diff_lines(old: list[bytes], new: list[bytes]) -> list[Edit]:
    """Return ascending, non-overlapping edits that transform `old` into `new`. All indexes refer to `old`."""
    edits = []
    old_start = new_start = 0
    for old_index, new_index in (*_find_matches(old, new, use_anchors=True), (len(old), len(new))):
        if old_index > old_start or new_index > new_start:
            edits.append(Edit(old_start, old_index, new[new_start:new_index]))
        old_start = old_index + 1
        new_start = new_index + 1
    return edits


def _find_matches(old: list[bytes], new: list[bytes], *, use_anchors: bool) -> Iterator[_Match]:
    """Match the common prefix and suffix directly, and search only the lines between them."""
    min_length = min(len(old), len(new))
    prefix_length = next((index for index in range(min_length) if old[index] != new[index]), min_length)
    max_suffix_length = min_length - prefix_length
    suffix_length = next(
        (index for index in range(max_suffix_length) if old[-1 - index] != new[-1 - index]), max_suffix_length
    )
    old_end = len(old) - suffix_length
    new_end = len(new) - suffix_length
    yield from enumerate(range(prefix_length))
    if suffix_length < max_suffix_length:
        match_lines = _match_around_anchors if use_anchors else _match_shared_lines
        for old_index, new_index in match_lines(old[prefix_length:old_end], new[prefix_length:new_end]):
            yield prefix_length + old_index, prefix_length + new_index
    yield from zip(range(old_end, len(old)), range(new_end, len(new)), strict=True)


def _match_around_anchors(old: list[bytes], new: list[bytes]) -> Iterator[_Match]:
    old_start = new_start = 0
    for old_anchor, new_anchor in (*_find_anchors(old, new), (len(old), len(new))):
        if old_anchor > old_start and new_anchor > new_start:
            matches = _find_matches(old[old_start:old_anchor], new[new_start:new_anchor], use_anchors=False)
            yield from ((old_start + old_index, new_start + new_index) for old_index, new_index in matches)
        if old_anchor < len(old):
            yield old_anchor, new_anchor
        old_start = old_anchor + 1
        new_start = new_anchor + 1


def _find_anchors(old: list[bytes], new: list[bytes]) -> list[_Match]:
    """Return the longest common subsequence of the lines that are unique in both texts, by patience sorting."""
    old_counts = collections.Counter(old)
    new_counts = collections.Counter(new)
    new_indexes = {line: index for index, line in enumerate(new) if new_counts[line] == 1 == old_counts[line]}
    old_indexes = [index for index, line in enumerate(old) if line in new_indexes]
    matched_indexes = [new_indexes[old[index]] for index in old_indexes]
    matches = list(zip(old_indexes, matched_indexes, strict=True))
    if matched_indexes == sorted(matched_indexes):
        return matches  # no line moved, as in most edits
    pile_tops: list[int] = []
    piles: list[list[_Match]] = []
    for old_index, new_index in matches:
        pile_index = bisect.bisect(pile_tops, new_index)
        if pile_index == len(piles):
            pile_tops.append(new_index)
            piles.append([])
        pile_tops[pile_index] = new_index
        piles[pile_index].append((old_index, new_index))
    anchors = []
    new_limit = len(new)
    for pile in reversed(piles):
        anchor = next(match for match in pile if match[1] < new_limit)
        anchors.append(anchor)
        new_limit = anchor[1]
    return anchors[::-1]


def _match_shared_lines(old: list[bytes], new: list[bytes]) -> Iterator[_Match]:
    """Run Myers' search repeatedly, on only the lines that occur in both texts."""
    shared_lines = set(old) & set(new)
    old_indexes = [index for index, line in enumerate(old) if line in shared_lines]
    new_indexes = [index for index, line in enumerate(new) if line in shared_lines]
    old_shared = [old[index] for index in old_indexes]
    new_shared = [new[index] for index in new_indexes]
    old_position = new_position = 0
    while old_position < len(old_shared) and new_position < len(new_shared):
        snakes = _find_furthest_path(old_shared, new_shared, old_position, new_position)
        for old_start, old_end, new_end in snakes:
            new_start = new_end - (old_end - old_start)
            yield from zip(old_indexes[old_start:old_end], new_indexes[new_start:new_end], strict=True)
        _, old_position, new_position = snakes[-1]


def _find_furthest_path(old: list[bytes], new: list[bytes], old_position: int, new_position: int) -> list[_Snake]:
    """Return the snakes of the edit-graph path that advances furthest within `_MAX_SEARCH_DEPTH` edits.

    Both dictionaries are keyed by diagonal, which is the old index minus the new index.
    """
    old_length = len(old)
    new_length = len(new)
    paths: dict[int, list[_Snake]] = {}
    frontier: dict[int, tuple[int, list[_Snake]]] = {old_position - new_position: (old_position, [])}
    for _ in range(_MAX_SEARCH_DEPTH):
        paths = {}
        for diagonal, (old_start, path) in frontier.items():
            old_end = old_start
            new_end = old_start - diagonal
            while old_end < old_length and new_end < new_length and old[old_end] == new[new_end]:
                old_end += 1
                new_end += 1
            paths[diagonal] = [*path, (old_start, old_end, new_end)]
            if old_end == old_length and new_end == new_length:
                return paths[diagonal]
        frontier = {}
        for diagonal, path in paths.items():
            _, old_end, new_end = path[-1]
            deletion = (diagonal + 1, old_end + 1, old_end < old_length)
            insertion = (diagonal - 1, old_end, new_end < new_length)
            for next_diagonal, old_start, is_in_bounds in (deletion, insertion):
                if is_in_bounds and (next_diagonal not in frontier or frontier[next_diagonal][0] < old_start):
                    frontier[next_diagonal] = (old_start, path)
    return max(paths.values(), key=lambda path: path[-1][1] + path[-1][2])
