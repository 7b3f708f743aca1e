"""Cancel the parts of a chain of transitions that have no net effect."""

import functools
from collections.abc import Callable, Hashable

from turnback.restore.history.path_history import Transition
from turnback.restore.history.reader import VersionReader
from turnback.restore.history.versions import Version

# Bounds the comparisons for each transition, which keeps the running time linear.
_MAX_COMPARISONS = 8


def remove_cycles(reader: VersionReader, transitions: list[Transition]) -> list[Transition]:
    """Return `transitions` without any run that ends at the version where it began, such as a change and its undo.

    A restore that returns to a version inside a removed cycle is replaced by the transitions that first led to that
    version, so the content keeps its original owner: `A -edit-> B -undo-> A -redo-> B` becomes `A -edit-> B`.
    """
    # A fingerprint reads the content. For a short chain, comparing all versions of equal size is cheaper.
    is_long = len(transitions) > _MAX_COMPARISONS
    chain = _AcyclicChain(reader, functools.cache(reader.compute_fingerprint) if is_long else _get_size)
    for transition in transitions:
        chain.add_transition(transition)
    return chain.transitions


def _get_size(version: Version | None) -> int | None:
    if version is None:
        return None
    return version.content.size if version.content else 0


class _AcyclicChain:
    """A stack of transitions. `get_key` must return the same value for equal versions."""

    def __init__(self, reader: VersionReader, get_key: Callable[[Version | None], Hashable]) -> None:
        self.transitions: list[Transition] = []
        self._reader = reader
        self._get_key = get_key
        self._indexes_by_key: dict[Hashable, list[int]] = {}  # by the key of each transition's `before`
        # For each removed transition, by the same key: a snapshot of the chain that contained it, and its index there.
        self._removed_by_key: dict[Hashable, list[tuple[list[Transition], int]]] = {}

    def add_transition(self, transition: Transition) -> None:
        self._push_transition(transition)
        start_index = self._find_cycle_start(transition.after)
        if start_index is None:
            self._reinstate_removed_chain(transition)
        else:
            self._remove_cycle(start_index)

    def _push_transition(self, transition: Transition) -> None:
        self._indexes_by_key.setdefault(self._get_key(transition.before), []).append(len(self.transitions))
        self.transitions.append(transition)

    def _find_cycle_start(self, version: Version | None) -> int | None:
        indexes = self._indexes_by_key.get(self._get_key(version), [])
        if len(indexes) > _MAX_COMPARISONS:
            # Large files of one size share a key. A cycle that this misses is reported as a conflict.
            indexes = [indexes[0], *indexes[-_MAX_COMPARISONS:]]
        for index in indexes:
            if self._reader.are_versions_equal(self.transitions[index].before, version):
                return index
        return None

    def _remove_cycle(self, start_index: int) -> None:
        snapshot = self.transitions.copy()
        while len(self.transitions) > start_index:
            key = self._get_key(self.transitions.pop().before)
            self._indexes_by_key[key].pop()
            self._removed_by_key.setdefault(key, []).append((snapshot, len(self.transitions)))

    def _reinstate_removed_chain(self, transition: Transition) -> None:
        """If `transition` is a restore to a removed version, replace the chain with the one that led to it."""
        candidates = self._removed_by_key.get(self._get_key(transition.after))
        if not candidates:
            return
        step = self._reader.transaction.steps.find(transition.step_id)
        if step is None or step.restore is None:
            return
        for snapshot, index in reversed(candidates[-_MAX_COMPARISONS:]):
            if self._reader.are_versions_equal(snapshot[index].before, transition.after):
                self.transitions.clear()
                self._indexes_by_key.clear()
                for original_transition in snapshot[:index]:
                    self._push_transition(original_transition)
                return
