"""The public result types. Their fields are those of `protocol.replies`. Paths are relative to the workspace."""

from typing import Literal

from msgspec import Struct


class OpenTurn(Struct, frozen=True):
    """A turn that has not ended."""

    turn: int
    session: str


class IncompleteFile(Struct, frozen=True):
    """A large file whose earlier versions need blocks of the live file."""

    path: str
    size: int


class RefusedWrite(Struct, frozen=True):
    """A write that failed with EBUSY. `pid` and `program` identify the lock's present holder, if it is known."""

    path: str
    time: float
    pid: int | None
    program: str | None


class DroppedHistory(Struct, frozen=True):
    """The total of one kind of history that retention has dropped. `paths` are examples."""

    kind: str
    outside: bool
    count: int
    first_turn: int | None
    last_turn: int | None
    paths: list[str]
    time: float
    message: str


class Status(Struct, frozen=True):
    """The state of the mount and the store. `sync_error` is None unless the latest fsync of the store failed."""

    workspace: str
    store: str
    store_bytes: int
    mounted: bool
    pid: int | None
    mountpoint: str | None
    turns: int
    position: int
    interrupted: str | None
    sync_error: str | None = None
    open_turns: list[OpenTurn] = []
    unwatched: int = 0
    incomplete_files: list[IncompleteFile] = []
    refused_writes: list[RefusedWrite] = []
    dropped: list[DroppedHistory] = []
    retention_warning: str | None = None
    capture: Literal["fuse", "seccomp"] | None = None
    unrecorded_programs: dict[str, int] = {}


class Step(Struct, frozen=True):
    """A step that changed a path. `id` is `TURN.N`, and `summary` the start of the tool's command or path."""

    id: str
    tool: str | None
    summary: str | None
    time: float
    undone: bool
    added: int
    modified: int
    deleted: int


class Turn(Struct, frozen=True):
    """A turn and its counts of changed paths. `late` counts the paths that its processes changed after it ended."""

    turn: int
    session: str
    label: str
    time: float
    open: bool
    undone: bool
    within: int | None
    added: int
    modified: int
    deleted: int
    late: int
    steps: list[Step] = []


class PastRestore(Struct, frozen=True):
    """A restore in the log, with the numbers of paths that it wrote and deleted."""

    command: str
    session: str | None
    time: float
    after_turn: int
    written: int
    deleted: int
    finished: bool
    undone: bool


class OutsideChanges(Struct, frozen=True):
    """What was changed outside any session between two boundaries. `paths` has the first few."""

    id: str
    time: float
    after_turn: int
    undone: bool
    paths: list[str]
    added: int
    modified: int
    deleted: int


class Log(Struct, frozen=True):
    """Turns and restores, oldest first. `more` is true if older turns exist."""

    turns: list[Turn]
    restores: list[PastRestore]
    more: bool
    outside: list[OutsideChanges] = []


class PathChange(Struct, frozen=True):
    """One step's change to one path. `point` names that step in `restore` and `show`, also if `step` is None."""

    path: str
    kind: Literal["added", "modified", "deleted", "renamed"]
    old_path: str | None
    step: str | None
    point: str
    session: str | None
    restore: str | None
    program: str | None
    time: float


class BlamedLine(Struct, frozen=True):
    """A line, numbered from 1. `step` and `prompt` are None if no session wrote it."""

    line: int
    text: str
    step: str | None
    prompt: str | None


class Checkpoint(Struct, frozen=True):
    """A named moment."""

    name: str
    time: float


class Change(Struct, frozen=True):
    """A changed path. `ignored` is the root of the ignored tree that contains it, if any."""

    path: str
    kind: Literal["added", "modified", "deleted"]
    directory: bool
    ignored: str | None


class Problem(Struct, frozen=True):
    """A conflict, a failure, or a path that a patch omits.

    `reason` is for people and may change between releases. `code` and `remedies` are stable: see docs/protocol.md.
    """

    path: str
    reason: str
    code: str = "error"
    remedies: tuple[str, ...] = ()


class Diff(Struct, frozen=True):
    """A patch that `git apply` accepts, and the paths that it omits."""

    patch: str
    omitted: list[Problem]


class Hunk(Struct, frozen=True):
    """A change that a restore would discard. The keys of `parts` are what `hunk_ids` takes."""

    path: str
    description: str
    patch: str
    parts: dict[str, str]


class Restored(Struct, frozen=True):
    """What a restore did or, with `dry_run`, would do. `summary` is None if there was nothing to do."""

    summary: str | None
    written: list[str]
    deleted: list[str]
    merged: list[str]
    conflicts: list[Problem]
    failed: list[Problem]
    ignored: list[str]
    notes: list[str]
    dry_run: bool
    hunks: list[Hunk] = []
    retry: list[str] = []  # if it is not complete, the arguments of `turnback` that request the same state again

    @property
    def complete(self) -> bool:
        """Whether no path conflicted or failed, and no later change prevented a `redo`."""
        return not (self.conflicts or self.failed or self.retry)
