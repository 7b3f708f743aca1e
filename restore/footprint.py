"""The paths that a plan depends on. Other programs can change all other paths while it is applied."""

from collections.abc import Iterable

from turnback.restore.plan import ActionKind, Plan
from turnback.store.linux.paths import iter_ancestors

# The start of every name that a restore uses temporarily.
_TEMPORARY_NAME_PREFIX = b".turnback-"


class Footprint:
    """The paths that `plan` changes or reports, their ancestors, and their whole consistency groups."""

    def __init__(self, plan: Plan) -> None:
        self._subtrees: set[bytes] = set()
        self._entries: set[bytes] = set()  # without their descendants, but with all their ancestors
        for action in plan.actions:
            if action.kind is ActionKind.SET_ATTRIBUTES:
                self._add_entry(action.path)
            else:
                self._add_subtrees([action.path, action.source_path] if action.source_path else [action.path])
        # A path that needs no action because it is absent may be so only because an ancestor has just been renamed.
        for path in [*plan.conflicts, *plan.failures, *plan.absent_path_parents]:
            self._add_entry(path)
        for roots in plan.group_roots:
            if any(root in self for root in roots):
                self._add_subtrees(roots)

    def __contains__(self, path: bytes) -> bool:
        if path in self._entries or _TEMPORARY_NAME_PREFIX in path:
            return True
        return not self._subtrees.isdisjoint([path, b"", *iter_ancestors(path)])

    def _add_subtrees(self, paths: Iterable[bytes]) -> None:
        for path in paths:
            self._subtrees.add(path)
            self._add_entry(path.rpartition(b"/")[0])

    def _add_entry(self, path: bytes) -> None:
        while path not in self._entries:
            self._entries.add(path)
            path = path.rpartition(b"/")[0]
