"""Split a step into mutations, the unit that `rollback` counts: one path, renamed directory or consistency group."""

import dataclasses

from turnback.restore.diff.changes import PathChange, compute_changes
from turnback.restore.history.groups import ConsistencyGroup
from turnback.restore.history.path_history import PathHistory
from turnback.restore.history.path_tree import PathTree
from turnback.restore.history.reader import VersionReader
from turnback.restore.planning.group_rule import get_rule
from turnback.restore.planning.groups import build_group_index
from turnback.store.linux.paths import iter_ancestors
from turnback.store.records import StepRecord


@dataclasses.dataclass(eq=False)
class Mutation:
    """The `changes` that `rollback` undoes together, and the ancestor directories that `step` created or removed."""

    step: StepRecord
    changes: list[PathChange]
    implicit_directories: list[PathChange]
    group_root: bytes | None = None  # for a consistency group, the path of its primary root
    is_repository: bool = False
    undone_seqs: frozenset[int] = frozenset()  # the records that a restore has already undone

    @property
    def record_seqs(self) -> list[int]:
        return [seq for change in self.changes for seq in change.record_seqs if seq not in self.undone_seqs]

    @property
    def paths(self) -> list[bytes]:
        """The changed paths, and `group_root`."""
        return [change.path for change in self.changes] + ([self.group_root] if self.group_root else [])


def list_mutations(reader: VersionReader, step: StepRecord) -> list[Mutation]:
    """Return the net mutations of `step`, newest first."""
    history = PathHistory(reader, step.id, step.end_seq or None)
    changes = compute_changes(history, {step.id})
    group_index = build_group_index(history, PathTree(history.root))
    parent_paths = {ancestor for change in changes for ancestor in iter_ancestors(change.path)}
    parent_changes = {
        change.path: change
        for change in changes
        if change.path in parent_paths and change.is_directory and change.kind != "modified"
    }
    groups: dict[ConsistencyGroup | int, list[PathChange]] = {}
    for change in changes:
        consistency_group = group_index.find_group(group_index.tree.get_node(change.path))
        if consistency_group or change.path not in parent_changes:
            # The old and the new path of a renamed directory have the same last record.
            groups.setdefault(consistency_group or max(change.record_seqs), []).append(change)
    mutations = []
    for key, group in groups.items():
        parents = [parent_changes[path] for path in iter_ancestors(group[0].path) if path in parent_changes]
        mutation = Mutation(step, group, parents)
        if isinstance(key, ConsistencyGroup):
            mutation.group_root = group_index.tree.get_path(key.primary_root)
            mutation.is_repository = get_rule(key).is_repository
        mutations.append(mutation)
    return sorted(mutations, key=lambda mutation: max(mutation.record_seqs), reverse=True)
