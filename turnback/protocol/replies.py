"""The result of each operation; docs/protocol.md explains the fields. Paths are relative to the workspace."""

from typing import Literal, NotRequired, TypedDict

type CaptureName = Literal["fuse", "seccomp"]
type ChangeKind = Literal["added", "modified", "deleted"]


class Reply(TypedDict):
    """The fields that any result may have. Also the whole result of `call_end` and `session_end`."""

    stopped: NotRequired[float]  # the Unix time at which a daemon died; reported once


class SyncedReply(Reply):
    """The result of an operation that may sync the store."""

    sync_error: NotRequired[str]  # the operation took effect, but the sync failed


class SessionBeginReply(SyncedReply):
    covered: bool


class TurnBeginReply(SessionBeginReply):
    """The result of `turn_begin` and `call_begin`."""

    turn: int


class TurnEndReply(SyncedReply):
    turn: int | None


class NoticeReply(Reply):
    notice: str | None


class OwnersReply(Reply):
    """The result of `whose`."""

    sessions: list[str]
    nearest_sessions: list[str]


class MountLocation(Reply):
    workspace: str
    mountpoint: str | None
    pid: int | None
    capture: CaptureName | None  # None if nothing records
    unrecorded_programs: dict[str, int]  # the numbers of calls whose arguments seccomp could not read


class MountInfoReply(MountLocation):
    """The result of `where`."""

    open_turns: int
    last_refusal_time: float  # the newest `time` in the `refused_writes` of `status`, or 0


class AcquireLeaseReply(TypedDict):
    """The result of `lease_acquire`."""

    was_permanent: bool


class ReleaseLeaseReply(TypedDict):
    """The result of `lease_release`. `leased` is whether another lease remains."""

    unmounted: bool
    leased: bool


class OpenTurnEntry(TypedDict):
    turn: int
    session: str


class IncompleteFileEntry(TypedDict):
    """A large file whose earlier versions need blocks of the live file."""

    path: str
    size: int


class RefusedWriteEntry(TypedDict):
    """A write failed with EBUSY. `pid` and `program` identify the lock's present holder, if there is a known one."""

    path: str
    time: float
    pid: int | None
    program: str | None


class DroppedEntry(TypedDict):
    """The total of one kind of history that retention has dropped."""

    kind: str
    outside: bool
    count: int
    first_turn: int | None
    last_turn: int | None
    paths: list[str]
    time: float
    message: str


class StatusReply(MountLocation):
    store: str
    store_bytes: int
    mounted: bool
    socket: str
    turns: int
    open_turns: list[OpenTurnEntry]
    position: int
    interrupted: str | None
    unwatched: int
    refused_writes: list[RefusedWriteEntry]
    incomplete_files: list[IncompleteFileEntry]
    dropped: list[DroppedEntry]
    retention_warning: str | None
    sync_error: str | None  # None if the latest sync succeeded


class TurnCounts(TypedDict, total=False):
    """Numbers of changed paths. All are present unless the request has `"counts": false`."""

    added: int
    modified: int
    deleted: int
    late: int


class StepCounts(TypedDict):
    """Numbers of changed paths."""

    added: int
    modified: int
    deleted: int


class StepEntry(StepCounts):
    id: str
    tool: str | None
    summary: str | None
    time: float
    undone: bool
    late: bool


class OutsideEntry(StepCounts):
    """The changes that no session made between two boundaries."""

    id: str
    time: float
    after_turn: int
    undone: bool
    paths: list[str]  # the first few


class TurnEntry(TurnCounts):
    steps: NotRequired[list[StepEntry]]
    turn: int
    session: str
    label: str
    time: float
    open: bool
    ref: str | None
    within: int | None
    undone: bool


class RestoreEntry(TypedDict):
    id: str
    command: str
    written: int
    deleted: int
    finished: bool
    session: str | None
    time: float
    after_turn: int
    undone: bool


class LogReply(Reply):
    turns: list[TurnEntry]
    restores: list[RestoreEntry]
    outside: list[OutsideEntry]
    dropped: list[DroppedEntry]
    more: bool
    short_sessions: dict[str, str]  # a unique prefix of each long session name


class PathLogEntry(TypedDict):
    path: str
    kind: ChangeKind | Literal["renamed"]
    old_path: str | None
    directory: bool
    step: str | None
    point: str
    session: str | None
    restore: str | None
    program: str | None
    time: float


class PathLogReply(Reply):
    changes: list[PathLogEntry]
    more: bool
    short_sessions: dict[str, str]


class BlameLineEntry(TypedDict):
    line: int
    step: str | None
    text: str


class BlameStepEntry(TypedDict):
    prompt: str
    session: str
    time: float


class BlameReply(Reply):
    lines: list[BlameLineEntry]
    steps: dict[str, BlameStepEntry]


class SessionsReply(Reply):
    sessions: list[str]


class CheckpointEntry(TypedDict):
    name: str
    time: float


class CheckpointsReply(Reply):
    """The result of `checkpoint`, `checkpoints` and `checkpoint_delete`."""

    checkpoints: list[CheckpointEntry]


class ChangeEntry(TypedDict):
    path: str
    kind: ChangeKind
    directory: bool
    ignored: str | None


class ChangesReply(Reply):
    turn: int | None
    changes: list[ChangeEntry]
    later_sessions: list[str]  # other sessions that have changes in the range


class ProblemEntry(TypedDict):
    """A conflict, a failure, or a path that a patch omits."""

    path: str
    reason: str
    code: str
    remedies: list[str]
    ignored: NotRequired[str]  # for a conflict in an ignored tree, that tree's root


class DiffReply(Reply):
    turn: int | None
    patch: str
    omitted: list[ProblemEntry]
    later_sessions: list[str]


class ExportReply(Reply):
    mbox: str
    commits: int
    omitted: list[ProblemEntry]
    later_sessions: list[str]


class ShowReply(Reply):
    data: str  # base64
    size: int


class IntegrityProblemEntry(TypedDict):
    path: str
    reason: str
    code: str
    turns: list[int]


class CheckReply(Reply):
    records: int
    problems: list[IntegrityProblemEntry]


class HunkEntry(TypedDict):
    path: str
    description: str
    patch: str  # empty unless it is a text file
    parts: dict[str, str]  # the patch of each piece, by id


class RestoreReply(SyncedReply):
    """The result of `restore`, `undo`, `redo`, `revert` and `rollback`."""

    written: list[str]
    deleted: list[str]
    conflicts: list[ProblemEntry]
    failed: list[ProblemEntry]
    merged: list[str]
    ignored: list[str]
    notes: list[str]
    summary: str | None
    session: str | None
    way_back: str | None
    step: NotRequired[str]  # where `way_back` is None, the `@ID` that `revert` takes to reverse it
    mutations: int
    hunks: NotRequired[list[HunkEntry]]
    later_sessions: NotRequired[list[str]]  # other sessions whose changes after the target stay
    dry_run: bool
    retry: NotRequired[list[str]]  # the arguments of `turnback`, without paths, that request the same state again
    next_undo: NotRequired[str | None]  # after an incomplete undo, the summary of the next one


class GcReply(Reply):
    turns: int
    bytes_before: int
    bytes_after: int


class PurgeReply(Reply):
    records: int
    bytes_before: int
    bytes_after: int


class WorkspaceEntry(TypedDict):
    workspace: str
    store: str
    store_bytes: int
    mounted: bool


class WorkspacesReply(TypedDict):
    workspaces: list[WorkspaceEntry]
