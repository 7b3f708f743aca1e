"""Lists of changed paths: build rows from a reply, count them, and collapse a directory tree into one group."""

import posixpath
from collections import Counter
from collections.abc import Callable, Collection, Iterable
from typing import Literal, NamedTuple

from turnback.text import pluralize
lazy from turnback.protocol.replies import ChangeEntry, ProblemEntry, RestoreReply, StepEntry, TurnEntry

type RowKind = Literal["added", "written", "modified", "merged", "deleted"]

_KINDS_IN_DISPLAY_ORDER: tuple[RowKind, ...] = ("added", "written", "modified", "merged", "deleted")
_COLLAPSIBLE_PROBLEM_CODES = frozenset(
    {
        "ambiguous_owner",
        "changed_afterwards",
        "content_dropped",
        "directory_not_empty",
        "merge_failed",
        "parent_directory_changed",
        "rename_blocked",
        "rename_not_reversed",
        "rename_source_conflict",
    }
)


class PathRow(NamedTuple):
    """One changed path. In a `changes` reply, the path of a directory ends with a slash."""

    kind: RowKind
    path: str
    ignored_root: str | None  # the root of the ignored tree that contains `path`


class PathGroup(NamedTuple):
    """Rows that are displayed as one line: a single path, or several under the directory `root`."""

    root: str
    rows: list[PathRow]

    @property
    def is_collapsed(self) -> bool:
        return len(self.rows) > 1

    @property
    def path(self) -> str:
        """The directory of a collapsed group, otherwise the path of the only row."""
        return self.root if self.is_collapsed else self.rows[0].path

    @property
    def kind(self) -> RowKind:
        """The kind that all rows share, otherwise `modified`."""
        kind = self.rows[0].kind
        return kind if all(row.kind == kind for row in self.rows) else "modified"

    @property
    def is_ignored_tree(self) -> bool:
        """Whether gitignore rules cover `root`. Replies also list `.git` as an ignored root, so that it collapses."""
        return self.root.rpartition("/")[2] != ".git" and all(row.ignored_root == self.root for row in self.rows)

    def format_label(self, *, mark_ignored: bool = True) -> tuple[str, str]:
        """Return the unescaped path and its suffix, such as `deps/` and ` (51 ignored paths)`.

        The suffix is empty for a single path.
        """
        if not self.is_collapsed:
            return self.path, ""
        noun = "ignored path" if mark_ignored and self.is_ignored_tree else "path"
        return f"{self.root}/", f" ({pluralize(len(self.rows), noun)})"


def build_change_rows(changes: Iterable[ChangeEntry]) -> list[PathRow]:
    """Return one row for each entry of a `changes` reply."""
    return [
        PathRow(change["kind"], f"{change['path']}/" if change["directory"] else change["path"], change["ignored"])
        for change in changes
    ]


def build_restore_rows(result: RestoreReply) -> list[PathRow]:
    """Return one row for each path that a restore wrote, merged or deleted."""
    merged_paths = set(result["merged"])
    ignored_roots = set(result["ignored"])
    written_rows = [
        PathRow("merged" if path in merged_paths else "written", path, find_ignored_root(path, ignored_roots))
        for path in result["written"]
    ]
    deleted_rows = [PathRow("deleted", path, find_ignored_root(path, ignored_roots)) for path in result["deleted"]]
    return written_rows + deleted_rows


def collapse_problems(problems: Iterable[ProblemEntry]) -> list[ProblemEntry]:
    """Merge the conflicts or failures of each ignored tree, under their common directory and commonest reason.

    A problem that needs an action of its own, such as stopping a process, stays separate.
    """
    groups: dict[tuple[str, bool], list[ProblemEntry]] = {}
    for problem in problems:
        root = problem.get("ignored") if problem["code"] in _COLLAPSIBLE_PROBLEM_CODES else None
        groups.setdefault((root or problem["path"], root is not None), []).append(problem)
    return [group[0] if len(group) == 1 else _merge_problems(group) for group in groups.values()]


def _merge_problems(problems: list[ProblemEntry]) -> ProblemEntry:
    directory = posixpath.commonpath([problem["path"] for problem in problems])
    reason_counts = Counter(problem["reason"] for problem in problems)
    typical_problem = max(problems, key=lambda problem: reason_counts[problem["reason"]])
    return {**typical_problem, "path": f"{directory}/ ({pluralize(len(problems), 'ignored path')})"}


def find_ignored_root(path: str, ignored_roots: Collection[str]) -> str | None:
    """Return the member of `ignored_roots` that is `path` or its nearest ancestor, if any."""
    if not ignored_roots:
        return None
    while path and path not in ignored_roots:
        path = path.rpartition("/")[0]
    return path or None


def get_ignored_root_or_path(row: PathRow) -> str:
    """Return the group root that collapses each ignored tree."""
    return row.ignored_root or row.path


def get_top_level_name(row: PathRow) -> str:
    """Return the group root that collapses each top-level directory."""
    return row.path.partition("/")[0]


def group_rows(
    rows: Iterable[PathRow],
    get_root: Callable[[PathRow], str] = get_ignored_root_or_path,
    *,
    split_by_kind: bool = False,
) -> list[PathGroup]:
    """Group the rows for which `get_root` is equal, sorted by root. `split_by_kind` gives each kind its own group."""
    rows_by_key: dict[tuple[str, str], list[PathRow]] = {}
    for row in rows:
        rows_by_key.setdefault((get_root(row), row.kind if split_by_kind else ""), []).append(row)
    return [PathGroup(root, grouped_rows) for (root, _), grouped_rows in sorted(rows_by_key.items())]


def format_turn_counts(turn: TurnEntry | StepEntry) -> str:
    """Return the numbers of paths that `turn` changed, such as `2 added, 1 deleted`; empty if there are none."""
    return ", ".join(f"{turn[kind]} {kind}" for kind in ("added", "modified", "deleted") if turn[kind])


def format_counts(rows: Iterable[PathRow]) -> str:
    """Return the number of rows of each kind, such as `2 added, 1 deleted`; empty if there are no rows."""
    counts = Counter(row.kind for row in rows)
    return ", ".join(f"{counts[kind]:,} {kind}" for kind in _KINDS_IN_DISPLAY_ORDER if counts[kind])
