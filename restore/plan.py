"""A restore as an ordered list of file system actions."""

import dataclasses
import enum
from typing import NamedTuple

from turnback.restore.history.subtrees import Subtree
from turnback.restore.history.versions import Version, is_directory
from turnback.restore.reasons import Reason


class ActionKind(enum.Enum):
    """What an action does to its `path`."""

    MAKE_DIRECTORY = enum.auto()
    RENAME = enum.auto()  # from `source_path`; without `expected_version`, both are absent and only the journal changes
    REMOVE = enum.auto()
    WRITE = enum.auto()  # create or replace anything but a directory
    LINK = enum.auto()  # create or replace it as a hard link to `source_path`
    SET_ATTRIBUTES = enum.auto()
    TOUCH = enum.auto()  # update the mtime of each file at or below it that is not ignored


class ReportedPath(NamedTuple):
    """A path as the report names it, which is never a temporary location."""

    path: bytes
    is_directory: bool


class ActionGroup(NamedTuple):
    """The consistency group that is reported as `path`. See `GroupRule.forbids_stale_descriptors`."""

    path: bytes
    forbids_stale_descriptors: bool


@dataclasses.dataclass(slots=True)
class Action:
    """One operation. `path` and `source_path` are valid once all preceding actions are complete."""

    kind: ActionKind
    path: bytes
    expected_version: Version | None = None  # what planning found at `path`, or at `source_path` for RENAME
    target_version: Version | None = None
    source_path: bytes = b""  # for WRITE: the workspace file that `target_version` is layered over, if any
    restores_mtime: bool = False  # set the target version's mtime, not the current time
    written: ReportedPath | None = None
    deleted: ReportedPath | None = None
    replacement: ReportedPath | None = None  # what the rename of an ancestor puts at the path of `deleted`
    group: ActionGroup | None = None  # if one action of a group fails, the others must have no effect
    subtree: Subtree | None = None  # for MAKE_DIRECTORY and REMOVE: the descendants, which have no actions

    @property
    def changes_one_file(self) -> bool:
        """Whether it creates, replaces or deletes a non-directory."""
        is_file_removal = self.kind is ActionKind.REMOVE and not is_directory(self.expected_version)
        return is_file_removal or self.kind in (ActionKind.WRITE, ActionKind.LINK)

    @property
    def requires_lock_check(self) -> bool:
        """Whether it replaces a file of a database, on which a transaction may have begun since planning."""
        if self.group is None or not self.changes_one_file:
            return False
        return self.group.forbids_stale_descriptors or self.path == self.group.path


@dataclasses.dataclass
class Plan:
    """The actions of a restore, and the paths that it leaves unrestored. `Plan()` does nothing."""

    actions: list[Action] = dataclasses.field(default_factory=list)
    conflicts: dict[bytes, Reason] = dataclasses.field(default_factory=dict)
    failures: dict[bytes, Reason] = dataclasses.field(default_factory=dict)
    notes: list[Reason] = dataclasses.field(default_factory=list)
    merged_paths: list[bytes] = dataclasses.field(default_factory=list)
    ignored_roots: set[bytes] = dataclasses.field(default_factory=set)  # of the ignored trees that it modifies
    ignored_problem_roots: dict[bytes, bytes] = dataclasses.field(default_factory=dict)  # by conflict or failure path
    replaced_paths: list[bytes] = dataclasses.field(default_factory=list)  # current paths that it unlinks or overwrites
    undone_record_seqs: list[int] = dataclasses.field(default_factory=list)
    group_roots: list[list[bytes]] = dataclasses.field(default_factory=list)  # of each group that planning examined
    absent_path_parents: set[bytes] = dataclasses.field(default_factory=set)  # of the paths that planning found absent
    omits_hunks: bool = False  # `--patch` has declined part of it
    is_trivial: bool = True  # it has no conflict, failure or user-visible change

    @property
    def revoked_inodes(self) -> list[int]:
        """The replaced inodes that must no longer be read through a descriptor that is open on the mount."""
        return [
            action.expected_version.signature.inode
            for action in self.actions
            if action.group and action.group.forbids_stale_descriptors and action.expected_version
        ]

    @property
    def database_inodes(self) -> set[int]:
        """The inodes that the actions with `requires_lock_check` replace."""
        versions = (action.expected_version for action in self.actions if action.requires_lock_check)
        return {version.signature.inode for version in versions if version}

    @property
    def journal_paths(self) -> set[bytes]:
        """The other roots of each group whose primary root is replaced, such as a database's `-journal` and `-wal`."""
        other_roots = {roots[0]: roots[1:] for roots in self.group_roots}
        return {root for path in self.replaced_paths for root in other_roots.get(path, ())}

    @property
    def has_diagnostics(self) -> bool:
        """Whether there is a conflict, failure or note to report."""
        return bool(self.conflicts or self.failures or self.notes)
