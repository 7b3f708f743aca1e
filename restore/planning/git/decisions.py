"""Decide which refs and staged paths of one repository return to their earlier values."""

import dataclasses
from collections.abc import Mapping

from turnback.restore.git.index import IndexEntry
from turnback.restore.git.paths import OPERATION_REFS, TRANSIENT_REFS
from turnback.restore.git.reasons import (
    IndexChanged,
    ObjectsPruned,
    RefChanged,
    RefConflict,
    RefInUse,
    RefNameTaken,
    RefValueUnknown,
)
from turnback.restore.git.refs import SYMBOLIC_PREFIX, UNKNOWN_VALUE, is_object_id
from turnback.restore.git.snapshot import (
    OPERATION_BRANCH_KEYS,
    OPERATION_KEYS,
    STASH_LOG_KEY,
    STASH_REF,
    UNREADABLE_KEY,
)
from turnback.restore.planning.git.directory import DirectorySkippedError
from turnback.restore.planning.git.object_store import ObjectStore
from turnback.restore.planning.git.recovery import find_index_recovery, find_ref_recovery
from turnback.restore.planning.git.timeline import GitTimeline, Run, find_foreign_run
from turnback.restore.reasons import Actor, Reason, RepositoryChanged
from turnback.store.linux.paths import iter_ancestors

_OPERATION_STATE_KEYS = (*OPERATION_KEYS, *OPERATION_REFS)
_CHECKOUT_KEYS = (b"HEAD", *_OPERATION_STATE_KEYS)
_STASH_KEYS = (STASH_REF, STASH_LOG_KEY)


class Decision:
    """The outcome for one git directory. `values` and `entries` hold what changes; None deletes."""

    def __init__(self, timeline: GitTimeline, objects: ObjectStore) -> None:
        self.timeline = timeline
        self.values: dict[bytes, bytes | None] = {}  # by key of `GitSnapshot.state`
        self.entries: dict[bytes, tuple[IndexEntry, ...] | None] = {}  # by staged path
        self.conflicts: dict[bytes, Reason] = {}  # by path in the git directory
        self.keeps_checkout = False
        self._objects = objects
        self._current = timeline.directory.current

    def decide_refs(self) -> None:
        """Revert each key that only the scope changed, if its earlier value is usable."""
        state = self.timeline.state
        unreadable_change = state.find_foreign_change([UNREADABLE_KEY], self.timeline.start)
        if unreadable_change and state.own_changes:
            raise DirectorySkippedError(RepositoryChanged(self._get_actor(unreadable_change.run)))
        self.values = {key: changes[0].before for key, changes in state.own_changes.items()}
        for key, changes in state.own_changes.items():
            value = changes[0].before or b""
            if foreign_run := find_foreign_run(changes):
                self.reject_key(key, RefChanged(self._get_actor(foreign_run)))
            elif value.startswith(UNKNOWN_VALUE) and key != UNREADABLE_KEY:
                self.reject_key(key, RefValueUnknown())
            elif key not in TRANSIENT_REFS and not self._is_complete(key, value):
                self.reject_key(key, ObjectsPruned())
        stash_start = state.find_own_start(_STASH_KEYS)
        if stash_start and (stash_change := state.find_foreign_change(_STASH_KEYS, stash_start)):
            self.reject_key(STASH_REF, RefChanged(self._get_actor(stash_change.run)))

    def reject_colliding_names(self) -> None:
        """Git cannot store both `refs/heads/a` and `refs/heads/a/b`."""
        names = [name for name, value in (self._current.state | self.values).items() if value is not None]
        for name, other_name in _find_collisions([name for name in names if name.startswith(b"refs/")]):
            for rejected_name, existing_name in ((name, other_name), (other_name, name)):
                if rejected_name in self.values and rejected_name not in self._current.state:
                    self.reject_key(rejected_name, RefNameTaken(existing_name))

    def decide_checkout(self, shared: Decision) -> None:
        """Revert `HEAD`, the index and an unfinished operation together. `shared` decides about the branches."""
        state = self.timeline.state
        branch = _get_branch(self._current.state)
        branches = {name for name in (branch, _get_branch(self._current.state | self.values)) if name}
        staged = self.timeline.staged
        starts = [
            state.find_own_start(_CHECKOUT_KEYS),
            shared.timeline.state.find_own_start(branches),
            staged.find_own_start(staged.own_changes),
        ]
        start = min(filter(None, starts), default=None)
        if start is None:
            return
        head_change = state.find_foreign_change([b"HEAD"], start)
        operation_change = state.find_foreign_change(_OPERATION_STATE_KEYS, start)
        branch_change = shared.timeline.state.find_foreign_change(sorted(branches), start)
        is_switched = branch is not None and (head_change is not None or self._is_switched_out_of_band(branch, shared))
        is_reported = any(name in shared.conflicts for name in branches) or b"HEAD" in self.conflicts
        change = head_change or operation_change or branch_change
        if not (change or is_switched or is_reported or self.conflicts.keys() & _CHECKOUT_KEYS):
            self._decide_entries()
            return
        self.keeps_checkout = True
        is_reported |= shared.keep_checked_out_branches(self._current.state, is_busy=operation_change is not None)
        for key in _CHECKOUT_KEYS:
            self.values.pop(key, None)
        if change is None or is_reported:
            return
        if b"HEAD" in state.own_changes:
            self.reject_key(b"HEAD", RefChanged(self._get_actor(change.run)))
        elif not is_switched and (paths := list(self.timeline.staged.own_changes)):
            self._report_index_conflict(change.run, paths)

    def keep_checked_out_branches(self, checkout_state: Mapping[bytes, bytes], *, is_busy: bool) -> bool:
        """Do not delete the branch of a checkout that stays, nor move it if `is_busy`. Return whether one was kept."""
        names = {_get_branch(checkout_state), *map(checkout_state.get, OPERATION_BRANCH_KEYS)}
        rejected_names = [name for name in self.values if name in names and (is_busy or self.values[name] is None)]
        for name in rejected_names:
            self.reject_key(name, RefInUse())
        return bool(rejected_names)

    def reject_key(self, key: bytes, conflict: RefConflict) -> None:
        """Keep the current value of `key`, and report `conflict` with the command that recovers its earlier value."""
        keys = _STASH_KEYS if key in _STASH_KEYS else (key,)
        for rejected_key in keys:
            self.values.pop(rejected_key, None)
        if key not in TRANSIENT_REFS:
            recovery = find_ref_recovery(self.timeline, self._objects, keys[-1])
            self.conflicts.setdefault(keys[0], dataclasses.replace(conflict, recovery=recovery))

    def _decide_entries(self) -> None:
        own_changes = self.timeline.staged.own_changes
        foreign_runs = {path: run for path, changes in own_changes.items() if (run := find_foreign_run(changes))}
        self.entries = {path: changes[0].before for path, changes in own_changes.items() if path not in foreign_runs}
        start = self.timeline.staged.find_own_start(own_changes)
        if start is None:
            return
        current_entries = self._current.staged_entries
        paths = [path for path, entries in {**current_entries, **self.entries}.items() if entries is not None]
        if change := self.timeline.staged.find_foreign_change(self.timeline.staged.changes, start):
            # Entries of different indexes do not combine if one is unreadable or sparse, or if their paths collide.
            is_sparse = self._current.index.is_sparse or any(path.endswith(b"/") for path in paths)
            if UNREADABLE_KEY in self.timeline.staged.changes or is_sparse or _find_collisions(paths):
                foreign_runs = dict.fromkeys(own_changes, change.run)
                self.entries = {}
        if foreign_runs:
            self._report_index_conflict(next(iter(foreign_runs.values())), list(foreign_runs))
        entries = (entry for entries in self.entries.values() for entry in entries or () if entry.needs_object)
        if not self._objects.are_present({entry.object_id for entry in entries if is_object_id(entry.object_id)}):
            self.entries = {}
            self.conflicts[b"index"] = ObjectsPruned()

    def _is_switched_out_of_band(self, branch: bytes, shared: Decision) -> bool:
        """The earlier value of a `HEAD` without records is unknown, unless the scope moved the branch that it names."""
        is_rewritten = self.timeline.is_unrecorded_write(self._current.get_node(b"HEAD"))
        moved_branches = {name for name in shared.timeline.state.own_changes if name.startswith(b"refs/heads/")}
        return is_rewritten and bool(moved_branches) and branch not in moved_branches

    def _is_complete(self, key: bytes, value: bytes) -> bool:
        return self._objects.are_complete(value.split(), self._current.list_logged_ids(key) if value else ())

    def _report_index_conflict(self, run: Run, paths: list[bytes]) -> None:
        recovery = find_index_recovery(self.timeline, self._objects, paths)
        self.conflicts[b"index"] = IndexChanged(self._get_actor(run), paths[0], len(paths), recovery)

    def _get_actor(self, run: Run) -> Actor:
        return self.timeline.directory.targets.history.get_actor(run.step_id)


def _get_branch(state: Mapping[bytes, bytes | None]) -> bytes | None:
    head = state.get(b"HEAD") or b""
    return head.removeprefix(SYMBOLIC_PREFIX) if head.startswith(SYMBOLIC_PREFIX) else None


def _find_collisions(paths: list[bytes]) -> list[tuple[bytes, bytes]]:
    """Return the pairs of `paths` of which the second is an ancestor of the first."""
    path_set = set(paths)
    return [(path, ancestor) for path in paths for ancestor in iter_ancestors(path) if ancestor in path_set]
