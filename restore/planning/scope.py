"""The input of the planner: which records to undo, and the user's options."""

import dataclasses
from collections.abc import Callable, Iterable
from typing import NamedTuple

from turnback.restore.history.cycles import remove_cycles
from turnback.restore.history.path_history import PathHistory, Transition
from turnback.restore.history.path_tree import PathNode
from turnback.restore.history.timeline import Ownership
from turnback.store.linux.locks import FileUse
from turnback.store.linux.paths import is_selected, is_within

type FileUses = frozendict[int, tuple[FileUse, ...]]  # by inode


class ProcessFiles(NamedTuple):
    """What running processes do with the workspace's files. `ProcessFiles()` has no processes."""

    uses: FileUses = frozendict()
    find_open_paths: Callable[[], Iterable[bytes]] = tuple  # every path that is open, mapped or a working directory


NO_FILE_USES = ProcessFiles()


@dataclasses.dataclass
class RestoreScope:
    """The steps to undo, by id. All other steps, and all out-of-band changes, are foreign."""

    steps: dict[int, Ownership]
    record_seqs: set[int] | None = None  # if not None, the other records of `steps` are foreign too
    # Records of directories that are created or removed only as far as the files in them require.
    implicit_directory_seqs: set[int] = dataclasses.field(default_factory=set)

    def get_ownership(self, step_id: int, seq: int) -> Ownership:
        """Classify record `seq` of step `step_id`."""
        if self.record_seqs is not None and seq not in self.record_seqs:
            return Ownership.FOREIGN
        return self.steps.get(step_id, Ownership.FOREIGN)

    def is_own(self, transition: Transition) -> bool:
        """Return whether `transition` is to be undone."""
        return self.get_ownership(transition.step_id, transition.seq) is Ownership.OWN

    def is_foreign(self, transition: Transition) -> bool:
        """Return whether `transition` is to be preserved."""
        return self.get_ownership(transition.step_id, transition.seq) is Ownership.FOREIGN

    def is_ambiguous(self, transition: Transition) -> bool:
        """Return whether `transition` is to be undone only with `--force`, because it may be another session's."""
        return self.get_ownership(transition.step_id, transition.seq) is Ownership.AMBIGUOUS

    def compute_net_transitions(self, history: PathHistory, node: PathNode, first_seq: int) -> list[Transition]:
        """Return the transitions of `node` from `first_seq` on, without those that cancel each other."""
        transitions = [transition for transition in history.get_transitions(node) if transition.seq >= first_seq]
        if len(transitions) > 1 and all(map(self.is_own, transitions)):
            transitions = [dataclasses.replace(transitions[0], after=transitions[-1].after)]
        # Coalesce consecutive foreign transitions. Otherwise an editor that saves by deleting and recreating a file
        # would seem to cancel the scope's creation of that file.
        coalesced: list[Transition] = []
        for transition in transitions:
            if coalesced and self.is_foreign(transition) and self.is_foreign(coalesced[-1]):
                coalesced[-1] = dataclasses.replace(transition, before=coalesced[-1].before)
            else:
                coalesced.append(transition)
        return remove_cycles(history.reader, coalesced)


@dataclasses.dataclass(frozen=True, kw_only=True)
class PlanOptions:
    """The command's `PATH` arguments (empty for the entire workspace), `--force`, `--merge` and `--keep-git`."""

    paths: frozenset[bytes] = frozenset()
    force: bool = False
    merge: bool = False
    keep_git: bool = False
    hunk_ids: frozenset[str] | None = None  # with `--patch`, the parts to restore
    file_uses: FileUses = frozendict()  # this and the next are the fields of a ProcessFiles
    find_open_paths: Callable[[], Iterable[bytes]] = tuple
    allows_subtrees: bool = True  # False if the caller needs an action for each path

    def is_path_selected(self, path: bytes) -> bool:
        """Return whether `path` is at or below one of `paths`, or `paths` is empty."""
        return is_selected(self.paths, path)

    def has_path_within(self, directory: bytes) -> bool:
        """Return whether one of `paths` is at or below `directory`."""
        return any(is_within(path, directory) for path in self.paths)
