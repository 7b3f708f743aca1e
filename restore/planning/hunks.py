"""Divide a plan into the parts that `--patch` offers, and turn a selection of them into paths and contents.

A text file that is rewritten has one part for each run of changed lines. Anything else is selected whole: a path, an
ignored tree, a consistency group, or the renamed directories with all changes in them.
"""

import dataclasses
from collections.abc import Collection, Iterable, Iterator, Set

import xxhash

from turnback.restore.diff.changes import PathChange
from turnback.restore.diff.lines import Edit, diff_lines
from turnback.restore.diff.merge import MAX_TEXT_BYTES, is_text, split_lines
from turnback.restore.diff.patch import format_hunks, group_edits
from turnback.restore.errors import StaleHunkError
from turnback.restore.history.reader import READ_ERRORS, VersionReader, log_read_error
from turnback.restore.history.versions import Version, is_directory
from turnback.restore.plan import Action, ActionKind, Plan
from turnback.store.linux.paths import iter_ancestors


@dataclasses.dataclass
class Hunk:
    """`patch` shows the change that the restore would discard. `parts` has, by id, the pieces it can be split into."""

    path: bytes
    description: str
    patch: bytes
    parts: dict[str, bytes]


@dataclasses.dataclass
class _Unit:
    """Actions that are selected together, unless `edits` divides them. The edits lead from the target to now."""

    path: bytes
    actions: list[Action]
    target_lines: list[bytes] = dataclasses.field(default_factory=list)
    edits: list[Edit] = dataclasses.field(default_factory=list)

    @property
    def paths(self) -> set[bytes]:
        return {path for action in self.actions for path in _list_action_paths(action)}

    @property
    def is_divisible(self) -> bool:
        return bool(self.edits and self.actions[0].expected_version and self.actions[0].target_version)

    def compute_ids(self) -> list[str]:
        """An id stops matching if the path, or what the restore would do to it, changes."""
        state = [
            (action.path, _get_signature(action.expected_version), _get_signature(action.target_version))
            for action in self.actions
        ]
        digest = xxhash.xxh3_64_hexdigest(repr(state).encode())
        return [f"{digest}-{index}" for index in range(len(self.edits) if self.is_divisible else 1)]


def list_hunks(plan: Plan, reader: VersionReader) -> list[Hunk]:
    """Return the hunks of `plan`, by path."""
    hunks = []
    for unit in _list_units(plan, reader):
        ids = iter(unit.compute_ids())
        description = _describe_unit(unit)
        if not unit.is_divisible:
            patch = b"".join(format_hunks(unit.target_lines, [unit.edits])) if unit.edits else b""
            hunks.append(Hunk(unit.path, description, patch, {next(ids): patch}))
            continue
        line_offset = 0
        for edits in group_edits(unit.edits):
            patch = b"".join(format_hunks(unit.target_lines, [edits], line_offset))
            parts = {}
            for edit in edits:
                parts[next(ids)] = b"".join(format_hunks(unit.target_lines, [[edit]], line_offset))
                line_offset += len(edit.lines) - (edit.end - edit.start)
            hunks.append(Hunk(unit.path, description, patch, parts))
    return hunks


def select_hunks(
    plan: Plan, reader: VersionReader, hunk_ids: Set[str], path_arguments: Collection[bytes]
) -> tuple[frozenset[bytes], dict[bytes, Version]] | None:
    """Return the paths to restore, and the versions of those that are partly restored. None means the whole plan."""
    unknown_ids = set(hunk_ids)
    declined_paths: set[bytes] = set()
    partial_versions = {}
    for unit in _list_units(plan, reader):
        ids = unit.compute_ids()
        unknown_ids.difference_update(ids)
        if hunk_ids.isdisjoint(ids):
            declined_paths |= unit.paths
        elif not hunk_ids >= set(ids) and (version := unit.actions[0].expected_version):
            retained_edits = [edit for edit, edit_id in zip(unit.edits, ids, strict=True) if edit_id not in hunk_ids]
            partial_versions[unit.path] = version.replace_content(_apply_edits(unit.target_lines, retained_edits))
    if unknown_ids:
        raise StaleHunkError
    if not declined_paths and not partial_versions:
        return None
    # Select the highest directories that hold nothing declined, so that those which the scope created go too.
    excluded = declined_paths | {
        ancestor for path in (*declined_paths, *path_arguments) for ancestor in iter_ancestors(path)
    }
    planned_paths = {path for action in plan.actions for path in _list_action_paths(action)}
    candidates = {*planned_paths, *plan.conflicts, *plan.failures} - excluded - {b""}
    chains = ([path, *iter_ancestors(path)] for path in candidates)
    selected = (min(set(chain) - excluded, key=len) for chain in chains if declined_paths.isdisjoint(chain))
    return frozenset(selected), partial_versions


def _list_units(plan: Plan, reader: VersionReader) -> list[_Unit]:
    renamed_paths = {
        path for action in plan.actions if action.kind is ActionKind.RENAME for path in _list_action_paths(action)
    }
    actions_by_path: dict[bytes, list[Action]] = {}
    for action in plan.actions:
        if paths := list(_list_action_paths(action)):
            actions_by_path.setdefault(_find_unit_path(action, paths, renamed_paths, plan.ignored_roots), []).append(
                action
            )
    # A directory that is only created or removed follows the paths in it.
    parents = {ancestor for path in actions_by_path for ancestor in iter_ancestors(path)}
    units = [
        _Unit(path, actions)
        for path, actions in sorted(actions_by_path.items())
        if path not in parents or not all(map(_creates_or_removes_directory, actions))
    ]
    for unit in units:
        if len(unit.actions) == 1 and unit.actions[0].group is None and unit.actions[0].changes_one_file:
            _load_edits(unit, reader)
    return units


def _find_unit_path(action: Action, paths: list[bytes], renamed_paths: Set[bytes], ignored_roots: Set[bytes]) -> bytes:
    """All renames form one unit, since each can depend on the others."""
    chain = [ancestor for path in paths for ancestor in (path, *iter_ancestors(path))]
    if action.group is not None and renamed_paths.isdisjoint(iter_ancestors(action.group.path)):
        chain = [action.group.path, *iter_ancestors(action.group.path)]
    elif not renamed_paths.isdisjoint(chain):
        return min(renamed_paths)
    return next((path for path in chain if path in ignored_roots), chain[0])


def _list_action_paths(action: Action) -> Iterator[bytes]:
    for reported in action.written, action.deleted:
        if reported is not None and reported.path:
            yield reported.path


def _creates_or_removes_directory(action: Action) -> bool:
    return action.kind is ActionKind.MAKE_DIRECTORY or (
        action.kind is ActionKind.REMOVE and is_directory(action.expected_version)
    )


def _get_signature(version: Version | None) -> object:
    return None if version is None else version.signature


def _load_edits(unit: _Unit, reader: VersionReader) -> None:
    """Leave `unit` whole unless each side is absent or a text file with one name."""
    versions = (unit.actions[0].target_version, unit.actions[0].expected_version)
    for version in filter(None, versions):
        if version.content is None or version.content.size > MAX_TEXT_BYTES or version.link_count > 1:
            return
    try:
        target_content, current_content = map(reader.read_bytes, versions)
    except READ_ERRORS as error:
        log_read_error("reading a file for its hunks", error)
        return
    if is_text(target_content) and is_text(current_content):
        unit.target_lines = split_lines(target_content)
        unit.edits = diff_lines(unit.target_lines, split_lines(current_content))


def _describe_unit(unit: _Unit) -> str:
    """Say what happened to the unit, which is the opposite of what the restore does."""
    if any(action.kind is ActionKind.RENAME for action in unit.actions):
        return f"renamed or changed with a rename ({len(unit.paths):,} paths)"
    if len(unit.paths) > 1:
        return f"changed as a whole ({len(unit.paths):,} paths)"
    before, after = unit.actions[-1].target_version, unit.actions[0].expected_version
    kind = PathChange(unit.path, before, after).kind
    if before and after and before.signature.mode != after.signature.mode:
        return f"{kind}, mode {before.signature.mode:o} -> {after.signature.mode:o}"
    return kind


def _apply_edits(lines: list[bytes], edits: Iterable[Edit]) -> bytes:
    result = []
    position = 0
    for edit in edits:
        result += lines[position : edit.start] + edit.lines
        position = edit.end
    return b"".join(result + lines[position:])
