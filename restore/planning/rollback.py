"""Select what `rollback` undoes, and what a model's `undo` does with a current turn that has only by-products."""

import dataclasses
from collections.abc import Iterator

from turnback.restore.history.reader import VersionReader
from turnback.restore.history.timeline import Ownership, Timeline, get_ownership, select_owned_steps
from turnback.restore.planning.by_products import DependencySet, MutationClassifier, StepMutations
from turnback.restore.planning.mutations import Mutation, list_mutations
from turnback.restore.planning.scope import RestoreScope
from turnback.store.lineage import SessionLineage
from turnback.store.records import ChangeRecord, StepRecord


@dataclasses.dataclass
class RollbackSelection:
    """The mutations that a rollback counts, and the by-products that it undoes with them."""

    counted: list[Mutation] = dataclasses.field(default_factory=list)
    by_products: list[Mutation] = dataclasses.field(default_factory=list)
    interleaved_steps: dict[int, StepRecord] = dataclasses.field(default_factory=dict)  # by the seq of a record to undo

    def build_scope(self, lineage: SessionLineage | None) -> RestoreScope:
        """Return the scope that undoes the selection."""
        mutations = self.counted + self.by_products
        directories = (change for mutation in mutations for change in mutation.implicit_directories)
        directory_seqs = {seq for change in directories for seq in change.record_seqs}
        record_seqs = {seq for mutation in mutations for seq in mutation.record_seqs} | directory_seqs
        steps = [*(mutation.step for mutation in mutations), *self.interleaved_steps.values()]
        return RestoreScope(
            select_owned_steps(steps, lineage), record_seqs | self.interleaved_steps.keys(), directory_seqs
        )


def select_rollback(
    timeline: Timeline, reader: VersionReader, lineage: SessionLineage | None, count: int
) -> RollbackSelection:
    """Return the newest `count` counted mutations of `lineage` that are in effect, or all if there are fewer."""
    steps: list[StepMutations] = []
    retained: list[Mutation] = []  # the counted mutations of the oldest selected step that exceed `count`
    for counted, by_products in _iter_mutations_in_effect(timeline, reader, lineage):
        steps.append(StepMutations(counted[:count], by_products))
        retained = counted[count:]
        count -= len(counted)
        if count <= 0:
            break
    selection = RollbackSelection()
    dependencies = DependencySet(retained)
    for index, (counted, by_products) in enumerate(reversed(steps)):
        dependencies.add_mutations(counted)
        # A command such as `git switch` changes files and the repository together.
        includes_repositories = bool(counted) and not (index == 0 and retained)
        required = [
            mutation
            for mutation in by_products
            if (includes_repositories and mutation.is_repository) or dependencies.is_dependent(mutation)
        ]
        dependencies.add_mutations(required)
        selection.counted += counted
        selection.by_products += required
    selection.interleaved_steps = _find_interleaved_steps(timeline, lineage, selection.counted + selection.by_products)
    return selection


def _find_interleaved_steps(
    timeline: Timeline, lineage: SessionLineage | None, mutations: list[Mutation]
) -> dict[int, StepRecord]:
    """Return the step of each record with which an earlier, still open step changed a path after one of `mutations`."""
    starts_by_path: dict[bytes, tuple[int, int]] = {}  # the first seq and the step's id
    for mutation in mutations:
        start = (min(mutation.record_seqs), mutation.step.id)
        for path in mutation.paths:
            starts_by_path[path] = min(start, starts_by_path.get(path, start))
    steps_by_seq = {}
    for record in timeline.transaction.records.iter_range(min(starts_by_path.values())[0]) if mutations else ():
        if not isinstance(record, ChangeRecord) or record.path not in starts_by_path:
            continue
        first_seq, step_id = starts_by_path[record.path]
        step = timeline.transaction.steps.find(record.step_id) if record.step_id < step_id else None
        if record.seq > first_seq and step is not None and get_ownership(step, lineage) is Ownership.OWN:
            steps_by_seq[record.seq] = step
    return steps_by_seq


def has_counted_mutations(
    timeline: Timeline, reader: VersionReader, lineage: SessionLineage | None, steps: list[StepRecord]
) -> bool:
    """Return whether `steps`, which are the newest of `lineage`, oldest first, made more than by-products."""
    classifier = MutationClassifier(timeline, reader, lineage)
    return any(classifier.classify_mutations(step, list_mutations(reader, step)).counted for step in reversed(steps))


def add_dependent_steps(reader: VersionReader, steps: list[StepRecord], later: list[StepRecord]) -> list[StepRecord]:
    """Return `steps`, and those of the `later` steps that would conflict with undoing them. All are oldest first."""
    dependencies = DependencySet()
    for step in steps:
        dependencies.add_mutations(list_mutations(reader, step))
    selected_steps = list(steps)
    for step in later:
        mutations = list_mutations(reader, step)
        if any(map(dependencies.is_dependent, mutations)):
            dependencies.add_mutations(mutations)
            selected_steps.append(step)
    return selected_steps


def _iter_mutations_in_effect(
    timeline: Timeline, reader: VersionReader, lineage: SessionLineage | None
) -> Iterator[StepMutations]:
    """Yield the mutations of each step of `lineage`, newest first, except those that a partial restore has undone."""
    classifier = MutationClassifier(timeline, reader, lineage)
    undone_seqs: set[int] = set()

    def omit_undone(mutations: list[Mutation]) -> list[Mutation]:
        for mutation in mutations:
            mutation.undone_seqs = frozenset(undone_seqs.intersection(mutation.record_seqs))
        return [mutation for mutation in mutations if mutation.record_seqs]

    for step in timeline.iter_steps_newest_first():
        if not timeline.is_in_effect(step, lineage):
            continue
        if step.restore is not None:
            undone_seqs.update(step.restore.undone_record_seqs)
        elif get_ownership(step, lineage) is not Ownership.FOREIGN:
            counted, by_products = classifier.classify_mutations(step, list_mutations(reader, step))
            yield StepMutations(omit_undone(counted), omit_undone(by_products))
