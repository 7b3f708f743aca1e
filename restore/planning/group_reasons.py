"""The conflicts, failures and notes about consistency groups and running processes. See `turnback.restore.reasons`."""

import os
from dataclasses import dataclass
from typing import override

from turnback.restore.reasons import Actor, Reason, Remedy, format_first_path
from turnback.store.linux.locks import FileUse, FileUseKind

_MAX_NAMED_PROCESSES = 5
_VERBS_BY_KIND = frozendict({FileUseKind.LOCK: "locked", FileUseKind.MAPPING: "mapped for writing"})


@dataclass(frozen=True)
class GroupChanged(Reason):
    """`actor` changed a repository whose state cannot be divided between actors."""

    code = "group_changed"
    default_remedies = (Remedy.KEEP_GIT,)
    actor: Actor

    @override
    def format_message(self) -> str:
        return f"changed afterwards {self.actor.format_phrase()}, so the repository was not restored"


@dataclass(frozen=True)
class GroupChangedOutOfBand(Reason):
    """The member `member_path` changed out-of-band, and its earlier version has no record."""

    code = "group_changed_out_of_band"
    member_path: bytes

    @override
    def format_message(self) -> str:
        phrase = Actor(None, is_out_of_band=True).format_phrase()
        return (
            f"{os.fsdecode(self.member_path)} was changed afterwards {phrase} and has no pre-image; "
            "restoring the related files without it would corrupt them"
        )


@dataclass(frozen=True)
class GroupInTransaction(Reason):
    """At the target moment, the repository's tool was part of the way through a command."""

    code = "group_in_transaction"
    default_remedies = (Remedy.KEEP_GIT,)

    @override
    def format_message(self) -> str:
        return (
            "at that moment a command had only partly updated the repository, so it was not restored; "
            "choose a step before or after that command from `turnback log --steps`"
        )


@dataclass(frozen=True)
class GroupMemberNotRestored(Reason):
    """The group stays as it is, because its member `member_path` has the conflict or failure `cause`."""

    code = "group_member_not_restored"
    member_path: bytes
    cause: Reason

    @property
    @override
    def remedies(self) -> tuple[Remedy, ...]:
        return self.cause.remedies

    @override
    def format_message(self) -> str:
        return f"it is restored only together with {os.fsdecode(self.member_path)}: {self.cause.format_message()}"


@dataclass(frozen=True)
class FileInUse(Reason):
    """`uses`, strongest first, prevent replacing the file. `requires_force`: it will conflict once they have ended."""

    code = "file_in_use"
    uses: tuple[FileUse, ...]
    requires_force: bool = False

    @property
    @override
    def remedies(self) -> tuple[Remedy, ...]:
        return (Remedy.FORCE,) if self.requires_force else (Remedy.RETRY,)

    @override
    def format_message(self) -> str:
        processes = list(dict.fromkeys(_format_process(use.pid, use.process_name) for use in self.uses))
        omitted_count = len(processes) - _MAX_NAMED_PROCESSES
        names = ", ".join(processes[:_MAX_NAMED_PROCESSES]) + (
            f" and {omitted_count} more" if omitted_count > 0 else ""
        )
        verb = _VERBS_BY_KIND.get(min(self.uses).kind, "held open")
        pronoun = "them" if len(processes) > 1 else "it"
        return f"{verb} by {names}; stop {pronoun} first" + (", then use --force" if self.requires_force else "")


@dataclass(frozen=True)
class ReplacedFilesOpen(Reason):
    """A note: the process `pid` has descriptors of the files that the restore replaces or deletes at `paths`."""

    code = "replaced_files_open"
    pid: int
    process_name: str
    paths: tuple[bytes, ...]

    @override
    def format_message(self) -> str:
        return (
            f"{_format_process(self.pid, self.process_name)} keeps the previous {format_first_path(self.paths)} "
            "open, so its reads and writes do not reach the workspace; restart it"
        )


@dataclass(frozen=True)
class ExternalRepositorySkipped(Reason):
    """A note: the jj workspace metadata at `path` was not restored, because its repository is elsewhere."""

    code = "external_repository_skipped"
    path: bytes

    @override
    def format_message(self) -> str:
        return f"{os.fsdecode(self.path)} belongs to a repository outside the workspace, so its jj operations stay"


def _format_process(pid: int, process_name: str) -> str:
    if not pid:
        return "another process"
    return f"process {pid} ({process_name})" if process_name else f"process {pid}"
