"""Why one ref, or the index, was not restored. Each is reported under the path that git's `files` format gives it."""

import abc
import os
from dataclasses import dataclass, field
from typing import NamedTuple, override

from turnback.restore.reasons import Actor, Reason, Remedy


class Recovery(NamedTuple):
    """A shell `command` that resolves a conflict. `purpose` ends in a phrase such as "to delete it"."""

    purpose: str
    command: str

    def format_clause(self) -> str:
        """Return the text that follows the cause of the conflict."""
        return f"{self.purpose}, run `{self.command}`"


@dataclass(frozen=True)
class RefConflict(Reason):
    """The ref keeps its current value. `recovery` is None if its earlier value is not usable."""

    recovery: Recovery | None = field(default=None, kw_only=True)

    @abc.abstractmethod
    def format_cause(self) -> str:
        """Return the message without the recovery."""

    @override
    def format_message(self) -> str:
        if self.recovery is None:
            return self.format_cause()
        return f"{self.format_cause()}; {self.recovery.format_clause()}"


@dataclass(frozen=True)
class RefChanged(RefConflict):
    """`actor` also moved the ref, or the checkout to which it belongs."""

    code = "ref_changed"
    actor: Actor

    @override
    def format_cause(self) -> str:
        return f"changed afterwards {self.actor.format_phrase()}"


@dataclass(frozen=True)
class RefInUse(RefConflict):
    """The branch is checked out in a working tree whose state another actor has changed."""

    code = "ref_in_use"

    @override
    def format_cause(self) -> str:
        return "it is checked out where someone else has since switched branches, or begun a merge or rebase"


@dataclass(frozen=True)
class RefNameTaken(RefConflict):
    """The ref cannot exist beside `other_name`, because one name is a directory of the other."""

    code = "ref_name_taken"
    other_name: bytes

    @override
    def format_cause(self) -> str:
        return f"its name collides with {os.fsdecode(self.other_name)}"


@dataclass(frozen=True)
class RefValueUnknown(RefConflict):
    """The earlier value was only in a file that was overwritten out-of-band."""

    code = "ref_value_unknown"

    @override
    def format_cause(self) -> str:
        return "its earlier value was not recorded, because git compacted the refs out-of-band; see `git reflog`"


@dataclass(frozen=True)
class ObjectsPruned(RefConflict):
    """The earlier value of the ref or the index needs objects that no longer exist."""

    code = "objects_pruned"

    @override
    def format_cause(self) -> str:
        return "its earlier state needs objects that were pruned out-of-band"


@dataclass(frozen=True)
class IndexChanged(Reason):
    """`actor` staged or committed over the scope's changes to `path_count` paths, of which `first_path` is one."""

    code = "index_changed"
    actor: Actor
    first_path: bytes
    path_count: int
    recovery: Recovery

    @override
    def format_message(self) -> str:
        other_paths = f" and {self.path_count - 1:,} more" if self.path_count > 1 else ""
        return (
            f"changed afterwards {self.actor.format_phrase()}, so {os.fsdecode(self.first_path)}{other_paths} "
            f"stayed as staged; {self.recovery.format_clause()}"
        )


@dataclass(frozen=True)
class EarlierChangesSkipped(Reason):
    """The scope deleted or converted the git directory, which `actor` had used after the scope's earlier changes."""

    code = "earlier_changes_skipped"
    default_remedies = (Remedy.RETRY,)
    actor: Actor

    @override
    def format_message(self) -> str:
        return (
            f"restored only as it was when deleted or converted, since it was changed {self.actor.format_phrase()}; "
            "the earlier changes need a second pass"
        )
