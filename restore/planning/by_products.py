"""Tell the mutations that `rollback` counts from by-products, and find the by-products that must be undone with them.

A by-product is a change that nobody asked for by name: an ignored file that a command wrote, a late write by a
background job, or a repository's state. An edit tool's change to an ignored file counts, and so does the deletion of
an ignored file or a repository that the session did not create.
"""

import dataclasses
import os
import re
from collections.abc import Iterable
from typing import NamedTuple

from turnback.restore.diff.changes import PathChange
from turnback.restore.git.ignore import IgnoreRules
from turnback.restore.history.path_history import OBSERVATION_STEP, ChangeEvent, PathHistory
from turnback.restore.history.path_tree import PathNode
from turnback.restore.history.reader import VersionReader
from turnback.restore.history.timeline import Timeline, is_late_step
from turnback.restore.history.versions import Version
from turnback.restore.planning.mutations import Mutation
from turnback.store.lineage import SessionLineage
from turnback.store.linux.paths import iter_ancestors
from turnback.store.records import MAX_LABEL_LENGTH, StepRecord

# Matches the file tools of the supported harnesses, and those of MCP servers, which have a prefix.
_EDIT_TOOL_PATTERN = re.compile(r"edit|patch|replace|(write|create)(_?file)?$", re.IGNORECASE)
# These are by-products even where no rule ignores them.
_GENERATED_DIRECTORY_PATTERN = re.compile(rb"(.*?/)??(node_modules|__pycache__)(?=/|$)", re.DOTALL)


class StepMutations(NamedTuple):
    """The mutations of one step. `counted` is sorted newest first."""

    counted: list[Mutation]
    by_products: list[Mutation]


class MutationClassifier:
    """Classifies the steps of `lineage` (None: all actors), which must be passed newest first."""

    def __init__(self, timeline: Timeline, reader: VersionReader, lineage: SessionLineage | None) -> None:
        self._timeline = timeline
        self._reader = reader
        self._lineage = lineage
        self._rule_file_versions: dict[bytes, Version | None] = {}  # before the steps passed so far
        self._ignore_rules = self._build_ignore_rules()
        self._late_paths: set[bytes] = set()
        self._session_history: PathHistory | None = None
        self._nodes_by_seq: dict[int, PathNode] = {}
        self._has_named_calls: dict[str, bool] = {}  # by session

    def classify_mutations(self, step: StepRecord, mutations: list[Mutation]) -> StepMutations:
        """Split `mutations`, which `step` made. The mutations in one ignored tree are merged."""
        rules_after = self._ignore_rules
        self._rewind_ignore_rules(mutations)
        if self._is_late(step):
            self._late_paths.update(path for mutation in mutations for path in mutation.paths)
            return StepMutations([], mutations)
        result = StepMutations([], [])
        edited = _select_edited_mutations(step, mutations)
        ignored_mutations: dict[bytes, list[Mutation]] = {}  # by ignored root
        for mutation in mutations:
            if mutation in edited:
                result.counted.append(dataclasses.replace(mutation, group_root=None, is_repository=False))
            elif self._is_background_write(step, mutation, has_edits=bool(edited)):
                result.by_products.append(mutation)
            elif mutation.is_repository:
                self._add_ignored_mutation(result, step, mutation)
            elif ignored_root := _find_common_ignored_root(mutation, self._ignore_rules, rules_after):
                ignored_mutations.setdefault(ignored_root, []).append(mutation)
            else:
                result.counted.append(mutation)
        for tree_mutations in ignored_mutations.values():
            self._add_ignored_mutation(result, step, _merge_mutations(tree_mutations))
        result.counted.sort(key=lambda mutation: max(mutation.record_seqs), reverse=True)
        return result

    def _add_ignored_mutation(self, result: StepMutations, step: StepRecord, mutation: Mutation) -> None:
        """Add `mutation` as a by-product, unless it deletes something that the session did not generate."""
        # Tools delete files within a consistency group in normal use.
        deletions = (
            change
            for change in (*mutation.changes, *mutation.implicit_directories)
            if change.kind == "deleted" and mutation.group_root in (None, change.path)
        )
        is_counted = not all(self._is_generated(step, change) for change in deletions)
        (result.counted if is_counted else result.by_products).append(mutation)

    def _build_ignore_rules(self) -> IgnoreRules:
        versions = dict(self._rule_file_versions)
        get_current_version = self._reader.get_current_version
        return IgnoreRules(self._reader, lambda path: versions[path] if path in versions else get_current_version(path))

    def _rewind_ignore_rules(self, mutations: list[Mutation]) -> None:
        versions = {
            change.path: change.before
            for mutation in mutations
            for change in mutation.changes
            if os.path.basename(change.path) == b".gitignore"
        }
        if versions:
            self._rule_file_versions |= versions
            self._ignore_rules = self._build_ignore_rules()

    def _is_late(self, step: StepRecord) -> bool:
        turns = [self._timeline.transaction.turns.find(owner.turn) for owner in step.owners]
        return bool(turns) and all(turn is not None and is_late_step(step, turn) for turn in turns)

    def _is_background_write(self, step: StepRecord, mutation: Mutation, *, has_edits: bool) -> bool:
        """Return whether a job that still wrote to `mutation`'s paths after the turn made it, and not a tool call."""
        if not self._late_paths.issuperset(mutation.paths):
            return False
        if step.tool or not step.owners:
            return has_edits
        session = step.owners[0].session
        if session not in self._has_named_calls:
            self._has_named_calls[session] = any(
                other_step.tool and other_step.owners[0].session == session
                for other_step in self._timeline.iter_steps_newest_first()
            )
        return self._has_named_calls[session]

    def _is_generated(self, step: StepRecord, change: PathChange) -> bool:
        """Return whether a command of the lineage created the file that `change`, of `step`, deletes."""
        if self._lineage is None:
            return False
        if self._session_history is None:
            first_seq = min(self._timeline.sessions[member].created_seq for member in self._lineage.members)
            self._session_history = PathHistory(self._reader, first_seq, step.end_seq or None)
            self._nodes_by_seq = {
                event.record.seq: event.node if isinstance(event, ChangeEvent) else event.moved_node
                for event in self._session_history.events
            }
        node = self._nodes_by_seq.get(change.record_seqs[0])
        first_record = self._session_history.records_by_node[node][-1] if node else None
        if first_record is None or first_record.step_id == OBSERVATION_STEP or first_record.pre_image is not None:
            return False
        first_step = self._timeline.transaction.steps.find(first_record.step_id)
        if first_step is None or not self._lineage.may_own(first_step):
            return False
        return not (_has_edit_tool(first_step) and _is_named_by_summary(first_step, first_record.path))


def _has_edit_tool(step: StepRecord) -> bool:
    return _EDIT_TOOL_PATTERN.search(step.tool) is not None


def _is_named_by_summary(step: StepRecord, path: bytes) -> bool:
    """An empty or truncated summary may omit any path."""
    return not 0 < len(step.summary) < MAX_LABEL_LENGTH or os.fsdecode(os.path.basename(path)) in step.summary


def _select_edited_mutations(step: StepRecord, mutations: list[Mutation]) -> set[Mutation]:
    """Return the `mutations` that an edit tool made. A background job may have made the others during its call."""
    if not _has_edit_tool(step):
        return set()
    named = {mutation for mutation in mutations if any(_is_named_by_summary(step, path) for path in mutation.paths)}
    return named or set(mutations)  # the summary may name a symlink


def _find_common_ignored_root(mutation: Mutation, rules_before: IgnoreRules, rules_after: IgnoreRules) -> bytes | None:
    """Return the ignored root of `mutation`'s first path, if each of its versions is ignored while it exists."""
    roots = [
        _find_ignored_root(rules, change)
        for change in mutation.changes
        for version, rules in ((change.before, rules_before), (change.after, rules_after))
        if version is not None
    ]
    return roots[0] if all(roots) else None


def _find_ignored_root(rules: IgnoreRules, change: PathChange) -> bytes | None:
    if generated_directory := _GENERATED_DIRECTORY_PATTERN.match(change.path):
        return generated_directory[0]
    return rules.find_ignored_root(change.path, is_directory=change.is_directory)


def _merge_mutations(mutations: list[Mutation]) -> Mutation:
    if len(mutations) == 1:
        return mutations[0]
    directories = {change.path: change for mutation in mutations for change in mutation.implicit_directories}
    changes = [change for mutation in mutations for change in mutation.changes]
    return Mutation(mutations[0].step, changes, list(directories.values()))


class DependencySet:
    """The paths that a restore modifies and the directories that it removes. Add mutations oldest first.

    The directories above the paths of `retained_mutations`, which stay in effect, are not removed.
    """

    def __init__(self, retained_mutations: Iterable[Mutation] = ()) -> None:
        self._paths: set[bytes] = set()
        self._removed_directories: set[bytes] = set()
        self._retained_directories = {
            ancestor for mutation in retained_mutations for path in mutation.paths for ancestor in iter_ancestors(path)
        }

    def add_mutations(self, mutations: Iterable[Mutation]) -> None:
        """Record that the restore undoes `mutations`."""
        for mutation in mutations:
            self._paths.update(mutation.paths)
            self._removed_directories.update(
                change.path
                for change in (*mutation.changes, *mutation.implicit_directories)
                if change.kind == "added" and change.is_directory and change.path not in self._retained_directories
            )

    def is_dependent(self, mutation: Mutation) -> bool:
        """Return whether the newer `mutation` conflicts with the restore unless it is undone too."""
        return any(
            path in self._paths or not self._removed_directories.isdisjoint(iter_ancestors(path))
            for path in mutation.paths
        )
