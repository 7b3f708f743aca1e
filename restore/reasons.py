"""Why a path was not restored: one class for each kind of conflict, failure and note.

A reason is data. Code branches on its class, clients branch on its `code` and `remedies`, and only the service calls
`format_message`, when it builds a reply. Codes and remedy values are part of the protocol; messages may change.
"""

import abc
import enum
import os
from dataclasses import dataclass
from typing import ClassVar, Literal, override

from turnback.store.errors import TurnbackError
from turnback.store.records import StepRecord

_OUT_OF_BAND = "out-of-band (in the backing directory or while unmounted)"
_MAX_NAMED_ENTRIES = 5


def format_first_path(paths: tuple[bytes, ...]) -> str:
    """Return the first of `paths`, with the count of the others if there are any."""
    others = f" (and {len(paths) - 1:,} more)" if len(paths) > 1 else ""
    return f"{os.fsdecode(paths[0])}{others}"


class Remedy(enum.StrEnum):
    """An action that avoids a conflict or failure. The first three are named after the request fields to set."""

    MERGE = "merge"
    FORCE = "force"
    KEEP_GIT = "keep_git"
    RETRY = "retry"  # request the same target state again, after any external cause is removed
    MOVE_ENTRY = "move_entry"  # move the named entry out of the directory
    SELECT_REPOSITORY = "select_repository"  # pass the reported path of the consistency group
    CHECK = "check"  # run `turnback check`


@dataclass(frozen=True)
class Actor:
    """The author of a change. `step` is None if the change was made out-of-band or its step is not retained."""

    step: StepRecord | None
    is_out_of_band: bool = False

    def format_phrase(self) -> str:
        """Return an adverbial phrase, such as "by session review in turn 4"."""
        if self.is_out_of_band:
            return _OUT_OF_BAND
        if self.step is not None and self.step.restore is not None:
            return f"by `turnback {self.step.restore.command}`"
        if self.step is None or not self.step.owners:
            return "outside any session"
        return "by " + " or ".join(f"session {owner.session} in turn {owner.turn}" for owner in self.step.owners)


class Reason(abc.ABC):
    """Base class of conflicts, failures and notes."""

    code: ClassVar[str]
    default_remedies: ClassVar[tuple[Remedy, ...]] = ()

    @property
    def remedies(self) -> tuple[Remedy, ...]:
        """The applicable remedies, least destructive first."""
        return self.default_remedies

    @abc.abstractmethod
    def format_message(self) -> str:
        """Return one line of text. For a conflict or failure, the caller displays the affected path before it."""


# Conflicts: restoring the path would overwrite or move another actor's changes.


@dataclass(frozen=True)
class ChangedAfterwards(Reason):
    """`actor` changed the path later. `is_mergeable`: a three-way merge of the two changes succeeds."""

    code = "changed_afterwards"
    actor: Actor
    is_mergeable: bool = False

    @property
    @override
    def remedies(self) -> tuple[Remedy, ...]:
        return (Remedy.MERGE, Remedy.FORCE) if self.is_mergeable else (Remedy.FORCE,)

    @override
    def format_message(self) -> str:
        advice = "try --merge, or --force" if self.is_mergeable else "--force restores it"
        return f"changed afterwards {self.actor.format_phrase()}; {advice}"


@dataclass(frozen=True)
class MergeFailed(Reason):
    """`--merge` was given, but the edits overlap or the path is not a text file."""

    code = "merge_failed"
    default_remedies = (Remedy.FORCE,)
    actor: Actor

    @override
    def format_message(self) -> str:
        return f"changed afterwards {self.actor.format_phrase()}; it cannot be merged; --force restores it"


@dataclass(frozen=True)
class AmbiguousOwner(Reason):
    """The step has several candidate actors, and not all of them are being restored."""

    code = "ambiguous_owner"
    default_remedies = (Remedy.FORCE,)

    @override
    def format_message(self) -> str:
        return "another actor may have made this change, so its owner is ambiguous; --force restores it"


@dataclass(frozen=True)
class RenameSourceConflict(Reason):
    """The file was renamed from `source_path`, which has the conflict or failure `cause`."""

    code = "rename_source_conflict"
    source_path: bytes
    cause: Reason

    @property
    @override
    def remedies(self) -> tuple[Remedy, ...]:
        return self.cause.remedies

    @override
    def format_message(self) -> str:
        return (
            f"it was renamed from {os.fsdecode(self.source_path)}, which stays as it is: {self.cause.format_message()}"
        )


@dataclass(frozen=True)
class RenameBlocked(Reason):
    """Reversing the rename would move `changed_path`, which `actor` changed later."""

    code = "rename_blocked"
    default_remedies = (Remedy.FORCE,)
    changed_path: bytes
    actor: Actor

    @override
    def format_message(self) -> str:
        path = os.fsdecode(self.changed_path)
        return f"{path} was changed afterwards {self.actor.format_phrase()}; --force undoes the rename"


@dataclass(frozen=True)
class RenameNotReversed(Reason):
    """The path can be restored only together with a rename that stays in effect."""

    code = "rename_not_reversed"
    is_forced: bool = False  # `--force` was given, so another conflict prevents the rename

    @property
    @override
    def remedies(self) -> tuple[Remedy, ...]:
        return (Remedy.RETRY,) if self.is_forced else (Remedy.FORCE,)

    @override
    def format_message(self) -> str:
        return "it is affected by a rename that could not be reversed"


@dataclass(frozen=True)
class ParentDirectoryChanged(Reason):
    """`actor` deleted or replaced `directory`, an ancestor of the path."""

    code = "parent_directory_changed"
    default_remedies = (Remedy.FORCE,)
    directory: bytes
    actor: Actor

    @override
    def format_message(self) -> str:
        return (
            f"its parent directory {os.fsdecode(self.directory)} was changed afterwards "
            f"{self.actor.format_phrase()}; --force restores it"
        )


@dataclass(frozen=True)
class DirectoryNotEmpty(Reason):
    """The directory would be removed, but its entries `entry_names` remain."""

    code = "directory_not_empty"
    default_remedies = (Remedy.MOVE_ENTRY,)
    entry_names: tuple[bytes, ...]

    @override
    def format_message(self) -> str:
        names = ", ".join(map(os.fsdecode, self.entry_names[:_MAX_NAMED_ENTRIES]))
        if len(self.entry_names) == 1:
            return f"the directory contains {names}, which is not part of this restore; move that entry elsewhere"
        if len(self.entry_names) > _MAX_NAMED_ENTRIES:
            names += f" and {len(self.entry_names) - _MAX_NAMED_ENTRIES:,} more"
        return f"the directory contains {names}, which are not part of this restore; move those entries elsewhere"


@dataclass(frozen=True)
class RepositoryPartlySelected(Reason):
    """A path argument selects only part of a consistency group."""

    code = "repository_partly_selected"
    default_remedies = (Remedy.SELECT_REPOSITORY,)

    @override
    def format_message(self) -> str:
        return "its files are valid only together, so it is restored only as a whole; name this path"


@dataclass(frozen=True)
class RepositoryChanged(Reason):
    """`actor` moved a ref or staged a change later."""

    code = "repository_changed"
    default_remedies = (Remedy.KEEP_GIT,)
    actor: Actor

    @override
    def format_message(self) -> str:
        return (
            f"changed afterwards {self.actor.format_phrase()}; "
            "a ref or the index was modified, so the repository was not restored"
        )


@dataclass(frozen=True)
class RepositorySettingChanged(Reason):
    """The git directory would be deleted, except for another actor's hook or configuration at `setting_path`."""

    code = "repository_setting_changed"
    default_remedies = (Remedy.KEEP_GIT,)
    setting_path: bytes

    @override
    def format_message(self) -> str:
        path = os.fsdecode(self.setting_path)
        return f"the repository was not restored, because {path} was changed afterwards by another actor"


@dataclass(frozen=True)
class RepositoryObjectsPruned(Reason):
    """The restored refs or index would reference objects that no longer exist."""

    code = "repository_objects_pruned"
    default_remedies = (Remedy.KEEP_GIT,)

    @override
    def format_message(self) -> str:
        return (
            f"the repository was not restored, because its earlier state needs objects that were pruned {_OUT_OF_BAND}"
        )


@dataclass(frozen=True)
class ConcurrentModification(Reason):
    """The path changed out-of-band between planning and applying."""

    code = "concurrent_modification"
    default_remedies = (Remedy.RETRY,)

    @override
    def format_message(self) -> str:
        return "it changed while the restore was running"


# Failures: the path could not be restored.


@dataclass(frozen=True)
class ContentNotRecorded(Reason):
    """The version depends on file content that was overwritten out-of-band."""

    code = "content_not_recorded"

    @override
    def format_message(self) -> str:
        return "the store has no complete pre-image of this version, and the file was modified out-of-band afterwards"


@dataclass(frozen=True)
class VersionNotRecorded(Reason):
    """No record has the requested version, and the next known one was written out-of-band."""

    code = "version_not_recorded"

    @override
    def format_message(self) -> str:
        return f"it was changed {_OUT_OF_BAND} after that turn began, so its content at that time is unknown"


@dataclass(frozen=True)
class ContentUnverifiable(Reason):
    """The version needs blocks of a later one, which a write that a power loss left unrecorded may have changed."""

    code = "content_unverifiable"

    @override
    def format_message(self) -> str:
        return "its pre-image was still partial at a power loss, so the rest of its content cannot be verified"


@dataclass(frozen=True)
class ContentDropped(Reason):
    """The pre-image's content was deleted from the store, or never saved for lack of disk space."""

    code = "content_dropped"

    @override
    def format_message(self) -> str:
        return "its saved content was purged, or dropped to reclaim disk space"


@dataclass(frozen=True)
class RepositoryContentMissing(Reason):
    """The target version of `missing_path`, a file in the git directory, is unavailable because of `cause`."""

    code = "repository_content_missing"
    default_remedies = (Remedy.KEEP_GIT,)
    missing_path: bytes
    cause: Reason

    @override
    def format_message(self) -> str:
        return (
            f"the repository was not restored, because the content of {os.fsdecode(self.missing_path)} "
            f"is unavailable: {self.cause.format_message()}"
        )


@dataclass(frozen=True)
class DependencyFailed(Reason):
    """An earlier action on the path, on an ancestor or on the source of a link or rename did not complete."""

    code = "dependency_failed"

    @override
    def format_message(self) -> str:
        return "it depends on a path that could not be restored"


@dataclass(frozen=True)
class MetadataNotRestored(Reason):
    """The content was restored, but setting `attribute` failed with `error_number`."""

    code = "metadata_not_restored"
    attribute: Literal["owner", "extended attributes"]
    error_number: int

    @override
    def format_message(self) -> str:
        return f"restored, but not its {self.attribute}: {os.strerror(self.error_number)}"


@dataclass(frozen=True)
class SystemCallFailed(Reason):
    """Reading or writing the path raised `error`."""

    code = "os_error"
    default_remedies = (Remedy.RETRY,)
    error: OSError

    @override
    def format_message(self) -> str:
        return self.error.strerror or str(self.error)


@dataclass(frozen=True)
class StoreReadFailed(Reason):
    """Reading the pre-image from the store raised `error`."""

    code = "store_error"
    default_remedies = (Remedy.CHECK,)
    error: TurnbackError

    @override
    def format_message(self) -> str:
        return str(self.error)


@dataclass(frozen=True)
class HistoryCorrupted(Reason):
    """Planning skipped corrupt records. Reported for the workspace root."""

    code = "history_corrupted"
    default_remedies = (Remedy.CHECK,)

    @override
    def format_message(self) -> str:
        return "part of the history is corrupt, so this restore may be incomplete; run `turnback check`"


# Notes: information that does not make the restore incomplete.


@dataclass(frozen=True)
class RepositorySkipped(Reason):
    """`--keep-git` excluded `git_directory`, which would otherwise have been restored."""

    code = "repository_skipped"
    git_directory: bytes

    @override
    def format_message(self) -> str:
        return f"{os.fsdecode(self.git_directory)} was not restored (--keep-git)"


@dataclass(frozen=True)
class ForceInsufficient(Reason):
    """With `--force`, `path` would have the conflict `cause`, which the restore without it does not meet."""

    code = "force_insufficient"
    path: bytes
    cause: Reason

    @override
    def format_message(self) -> str:
        return f"--force alone does not restore {os.fsdecode(self.path)}: {self.cause.format_message()}"


@dataclass(frozen=True)
class RedoSuperseded(Reason):
    """`redo` does nothing, because `actor` changed the workspace after the restore `command`."""

    code = "redo_superseded"
    command: str
    actor: Actor

    @override
    def format_message(self) -> str:
        return (
            f"files were changed {self.actor.format_phrase()} after `{self.command}`, which ends redoing; "
            "--force redoes it and overwrites those changes where they overlap"
        )


@dataclass(frozen=True)
class ExternalLinksModified(Reason):
    """The inodes of `paths` were modified in place, and also have hard links outside the workspace."""

    code = "external_links_modified"
    paths: tuple[bytes, ...]

    @override
    def format_message(self) -> str:
        return (
            f"{format_first_path(self.paths)} had a hard link outside the workspace, as in a package cache; "
            "that link keeps the edit"
        )


@dataclass(frozen=True)
class ExternalRepositoryChanged(Reason):
    """HEAD moved in `git_directory`, which belongs to the workspace's files but lies outside it."""

    code = "external_repository_changed"
    git_directory: bytes

    @override
    def format_message(self) -> str:
        return (
            f"the git directory {os.fsdecode(self.git_directory)} is outside the workspace, so the commits and "
            "checkouts made there since stay; `git reflog` lists them"
        )
