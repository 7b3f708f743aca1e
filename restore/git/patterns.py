"""gitignore patterns, compiled to regular expressions that match in linear time. See gitignore(5).

A wildcard followed by fixed text can always take the first occurrence of that text, as long as another wildcard of the
same kind follows. Each such pair is an atomic group, so the regular expression engine never backtracks into it.
"""

import codecs
import functools
import re
from collections.abc import Iterator
from typing import NamedTuple

from dulwich.wildmatch import MalformedPattern, translate_bracket_expression

_STAR = b"*"  # not the translation of any other token
_SEPARATOR = b"/"
_GLOBSTAR = b"**"
_LINE_WITHOUT_TRAILING_SPACES = re.compile(rb"(?: *+(?:\\.?|[^ \\]))*+", re.DOTALL)


class _Pattern(NamedTuple):
    regex: bytes
    is_negated: bool
    is_directory_only: bool
    last_byte: bytes | None  # in lower case, if every match ends with it


type _Matcher = tuple[re.Pattern[bytes], list[_Pattern]]  # the regex has one group for each pattern


class PatternList:
    """The patterns of one ignore file, whose content is `data`."""

    def __init__(self, data: bytes, *, ignore_case: bool) -> None:
        self._patterns = list(_parse_patterns(data))[::-1]  # the last pattern that matches decides
        self._flags = re.DOTALL | (re.IGNORECASE if ignore_case else re.NOFLAG)
        self._matchers: dict[tuple[bytes, bool], _Matcher] = {}  # by a path's last byte, and whether it is a directory

    @functools.cached_property
    def excludes_everything(self) -> bool:
        """Whether a `*` follows every negation, as in the file with which a cache ignores itself."""
        catch_all = _parse_pattern(b"*")
        decisive = (pattern for pattern in self._patterns if pattern.is_negated or pattern == catch_all)
        return next(decisive, None) == catch_all

    def match_path(self, relative_path: bytes, *, is_directory: bool) -> bool | None:
        """Return whether `relative_path` is excluded, or None if no pattern matches it."""
        key = (relative_path[-1:].lower(), is_directory)
        regex, patterns = self._matchers.get(key) or self._matchers.setdefault(key, self._compile_matcher(key))
        match = regex.fullmatch(relative_path)
        if match is None or match.lastindex is None:
            return None
        return not patterns[match.lastindex - 1].is_negated

    def _compile_matcher(self, key: tuple[bytes, bool]) -> _Matcher:
        """Most patterns end with fixed text, so only a few can match a path that ends with a given byte."""
        last_byte, is_directory = key
        patterns = [
            pattern
            for pattern in self._patterns
            if pattern.last_byte in (None, last_byte) and (is_directory or not pattern.is_directory_only)
        ]
        # The empty group is last: entering group N costs O(N), which only the matching alternative may pay.
        return re.compile(b"|".join(pattern.regex + rb"\Z()" for pattern in patterns), self._flags), patterns


def matches_glob(glob: bytes, path: bytes, *, ignore_case: bool) -> bool:
    """Return whether all of `path` matches `glob`. A malformed `glob` matches nothing."""
    regex = _translate_glob(glob)
    flags = re.DOTALL | (re.IGNORECASE if ignore_case else re.NOFLAG)
    return regex is not None and re.fullmatch(regex, path, flags) is not None


def _parse_patterns(data: bytes) -> Iterator[_Pattern]:
    for line in data.removeprefix(codecs.BOM_UTF8).split(b"\n"):
        match = _LINE_WITHOUT_TRAILING_SPACES.match(line.removesuffix(b"\r"))
        if match and not line.startswith(b"#") and (pattern := _parse_pattern(match[0])):
            yield pattern


def _parse_pattern(line: bytes) -> _Pattern | None:
    glob = line.removeprefix(b"!").removesuffix(b"/")
    regex = _translate_glob(glob.removeprefix(b"/"))
    if not regex:
        return None
    if b"/" not in glob:
        regex = b"(?:.*/)?+" + regex  # matches the last component, at any depth
    last_byte = glob[-1:].lower() if glob[-1:].isalnum() else None
    return _Pattern(regex, line.startswith(b"!"), line.endswith(b"/"), last_byte)


def _translate_glob(glob: bytes) -> bytes | None:
    """Return a regular expression for `glob`, or None if it is malformed."""
    try:
        tokens = list(_tokenize_glob(glob))
    except MalformedPattern:
        return None
    components = list(map(_translate_component, _split_tokens(tokens, _SEPARATOR)))
    if components[-1] == _GLOBSTAR:
        components.append(b"[^/]*")  # a final `**` matches at least one component
    first_run, *runs = (b"/".join(run) for run in _split_tokens(components, _GLOBSTAR))
    if not runs:
        return first_run
    prefix = b"" if components[0] == _GLOBSTAR else first_run + b"/"
    middle = b"".join(b"(?>(?:[^/]*+/)*?%s/)" % run for run in runs[:-1] if run)
    return prefix + middle + b"(?:[^/]*+/)*" + runs[-1]


def _translate_component(tokens: list[bytes]) -> bytes:
    if len(tokens) > 1 and set(tokens) == {_STAR}:
        return _GLOBSTAR
    first_run, *runs = map(b"".join, _split_tokens(tokens, _STAR))
    if not runs:
        return first_run or b"(?!)"  # no path has an empty component
    middle = b"".join(b"(?>[^/]*?%s)" % run for run in runs[:-1] if run)
    return b"%s%s(?>[^/]*%s(?![^/]))" % (first_run, middle, runs[-1])


def _tokenize_glob(glob: bytes) -> Iterator[bytes]:
    """Yield `_STAR`, `_SEPARATOR`, or a regular expression for one byte."""
    index = 0
    while index < len(glob):
        character = glob[index : index + 1]
        index += 1
        if character == b"[":
            index, regex = translate_bracket_expression(glob, index)
            yield regex
        elif character == b"\\":
            if index == len(glob):
                raise MalformedPattern(glob)
            yield re.escape(glob[index : index + 1])
            index += 1
        else:
            yield {b"?": b"[^/]", b"*": _STAR}.get(character) or re.escape(character)


def _split_tokens(tokens: list[bytes], separator: bytes) -> list[list[bytes]]:
    runs: list[list[bytes]] = [[]]
    for token in tokens:
        if token == separator:
            runs.append([])
        else:
            runs[-1].append(token)
    return runs
