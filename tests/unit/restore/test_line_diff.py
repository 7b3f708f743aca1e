"""Correctness and complexity of the line diff and the merge. Cost is counted in calls, which load cannot affect."""

import cProfile
import pstats

import pytest
from hypothesis import given, settings, strategies

from turnback.restore.diff.lines import Edit, diff_lines
from turnback.restore.diff.merge import merge_lines, split_lines

TEXTS = strategies.lists(strategies.sampled_from([b"a", b"b", b"c"]) | strategies.binary(max_size=1), max_size=120)


class CountedLine(bytes):
    """A line whose comparisons the profiler counts as calls."""

    __hash__ = bytes.__hash__

    def __eq__(self, right):
        return bytes.__eq__(self, right)


def replace_lines(lines, remainders):
    return [b"x\n" if index % 20 in remainders else line for index, line in enumerate(lines)]


@settings(derandomize=True, deadline=None)
@given(TEXTS, TEXTS)
def test_diff_of_any_texts_transforms_old_into_new(old, new):
    patched = list(old)
    for edit in reversed(diff_lines(old, new)):
        patched[edit.start : edit.end] = edit.lines
    assert patched == new


def test_diff_of_separate_changes_yields_minimal_edits():
    old = [b"a", b"b", b"c", b"d", b"e"]
    new = [b"x", b"a", b"c", b"y", b"e"]
    assert diff_lines(old, new) == [Edit(0, 0, [b"x"]), Edit(1, 2, []), Edit(3, 4, [b"y"])]
    assert diff_lines(old, old) == []


@pytest.mark.parametrize("period", [2, 7, 150])
def test_diff_of_repetitive_text_takes_linear_time(period):
    def count_calls(line_count):
        base = [CountedLine(b"%d\n" % (index % period)) for index in range(line_count)]
        left = replace_lines(base, {3})
        assert merge_lines(base, left, replace_lines(base, {9})) == replace_lines(base, {3, 9})
        with cProfile.Profile() as profile:
            diff_lines(base, left)
            diff_lines(base, sorted(base))
        return pstats.Stats(profile).total_calls

    assert count_calls(8000) < 5 * count_calls(2000)


@pytest.mark.parametrize(
    ("base", "left", "right", "expected"),
    [
        pytest.param(b"1\n2\n", b"a\n2\n", b"1\nb\n", b"a\nb\n", id="adjacent edits"),
        pytest.param(b"1\n2\n", b"a\n2\n", b"a\n2\n", b"a\n2\n", id="equal edits"),
        pytest.param(b"1\r\n2\r\n3", b"a\r\n2\r\n3", b"1\r\n2\r\nb", b"a\r\n2\r\nb", id="CRLF"),
        pytest.param(b"1\n2\n", b"a\n2\n", b"b\n2\n", None, id="overlapping edits"),
        pytest.param(b"1\n2\n", b"1\na\n2\n", b"1\nb\n2\n", None, id="insertions at one index"),
        pytest.param(b"1\n2\n", b"1\n2", b"1\n2\n3\n", None, id="append after removed line feed"),
    ],
)
def test_merge_in_either_order_combines_edits_or_returns_none(base, left, right, expected):
    expected_lines = None if expected is None else split_lines(expected)
    assert merge_lines(split_lines(base), split_lines(left), split_lines(right)) == expected_lines
    assert merge_lines(split_lines(base), split_lines(right), split_lines(left)) == expected_lines
