"""One struct per operation, and request validation. Tags and field names are the wire format."""

import json
import os
from typing import Annotated, Any, Literal, get_args

import msgspec
from msgspec import Meta, Struct

from turnback.protocol.errors import BadRequestError
from turnback.protocol.framing import PROTOCOL_VERSION
from turnback.protocol.points import POINT_PATTERN

SessionName = Annotated[str, Meta(min_length=1, max_length=200)]
ShortString = Annotated[str, Meta(max_length=500)]
NonNegativeInt = Annotated[int, Meta(ge=0, lt=1 << 62)]
PositiveInt = Annotated[int, Meta(ge=1, lt=1 << 62)]
PointText = Annotated[str, Meta(pattern=rf"\A(?:{POINT_PATTERN})\Z", max_length=200)]

LISTENER_FD_COUNT = 3

_PRINTABLE_FIELDS = ("session", "parent", "marker", "key", "ref")
_MAX_VALIDATION_MESSAGE_LENGTH = 200


class Request(Struct, tag_field="op", forbid_unknown_fields=True, kw_only=True):
    v: int
    progress: bool = False

    @property
    def op(self) -> str:
        return str(self.__struct_config__.tag)


class BoundaryRequest(Request):
    """Begins or ends a session, a turn or a tool call."""

    session: SessionName = "default"
    mirrored: bool = False  # sent by the daemon of a nested workspace, and so not sent on


class SessionIdentityRequest(BoundaryRequest):
    """A boundary that also says which processes the session owns."""

    pid: Annotated[int, Meta(ge=1, lt=1 << 31)] | None = None
    marker: Annotated[str, Meta(pattern=r"^\w+=.+$", max_length=500)] | None = None
    parent: SessionName | None = None
    relation: Literal["subagent", "fork"] = "subagent"


class TurnBeginRequest(SessionIdentityRequest, tag="turn_begin"):
    label: str = ""
    command_steps: bool = False  # each command that a child of `pid` starts is a step
    unnamed_run: bool = False  # the session is one `turnback run` without --session
    key: ShortString = ""


class TurnEndRequest(BoundaryRequest, tag="turn_end"):
    ref: ShortString | int = ""


class CallBeginRequest(SessionIdentityRequest, tag="call_begin"):
    call: ShortString = ""
    tool: str = ""
    summary: str = ""
    in_process: bool = True  # the process `pid` may itself write during the call


class CallEndRequest(BoundaryRequest, tag="call_end"):
    call: ShortString = ""


class SessionBeginRequest(SessionIdentityRequest, tag="session_begin"):
    pass


class SessionEndRequest(BoundaryRequest, tag="session_end"):
    pass


class EditBeginRequest(Request, tag="edit_begin", kw_only=True):
    """The harness's own process, which no capture sees, is about to change the file at the absolute `path`."""

    session: SessionName
    call: ShortString
    path: str
    tool: str = ""
    summary: str = ""


class EditEndRequest(Request, tag="edit_end", kw_only=True):
    session: SessionName
    call: ShortString
    failed: bool = False


class NoticeRequest(Request, tag="notice"):
    session: SessionName = "default"


class GetOwnersRequest(Request, tag="whose"):
    pid: PositiveInt


class GetMountInfoRequest(Request, tag="where"):
    pass


class AcquireLeaseRequest(Request, tag="lease_acquire"):
    """Keeps the workspace mounted while the process `pid` holds `lease`, or without both, until `unmount`."""

    lease: ShortString | None = None
    pid: Annotated[int, Meta(ge=1, lt=1 << 31)] | None = None


class ReleaseLeaseRequest(Request, tag="lease_release", kw_only=True):
    lease: ShortString


class AttachListenerRequest(Request, tag="listener_attach"):
    """Comes with the descriptors of `seccomp.holder.ListenerHolder.open_connection`, by SCM_RIGHTS."""


class ListWorkspacesRequest(Request, tag="workspaces"):
    pass


class StatusRequest(Request, tag="status"):
    pass


class LogRequest(Request, tag="log"):
    session: SessionName | None = None
    limit: PositiveInt | None = None
    before: PositiveInt | None = None
    counts: bool = True
    steps: bool = False


class PathLogRequest(Request, tag="path_log", kw_only=True):
    paths: Annotated[list[str], Meta(min_length=1)]
    session: SessionName | None = None
    limit: PositiveInt | None = None


class BlameRequest(Request, tag="blame"):
    path: str


class FindSessionsRequest(Request, tag="sessions"):
    prefix: str = ""


class CheckpointRequest(Request, tag="checkpoint"):
    name: ShortString


class ListCheckpointsRequest(Request, tag="checkpoints"):
    pass


class DeleteCheckpointRequest(Request, tag="checkpoint_delete"):
    name: ShortString


class RangeRequestBase(Request):
    """Selects the changes of one turn, or those between the ends of two turns."""

    turn: PositiveInt | PointText | None = None
    start: NonNegativeInt | PointText | None = None
    end: PositiveInt | PointText | None = None
    all_sessions: bool = False
    session: SessionName | None = None
    paths: list[str] = []


class ChangesRequest(RangeRequestBase, tag="changes"):
    net: bool = False  # omit what restores undid during `turn`


class DiffRequest(RangeRequestBase, tag="diff"):
    ignored: bool = False


class ExportRequest(RangeRequestBase, tag="export"):
    pass


class ShowRequest(Request, tag="show"):
    turn: NonNegativeInt | PointText
    path: str
    offset: NonNegativeInt = 0


class CheckRequest(Request, tag="check"):
    pass


class RestoreRequestBase(Request):
    """The options of the five restore operations."""

    session: SessionName | None = None
    all: bool = False
    all_sessions: bool = False
    dry_run: bool = False
    force: bool = False
    merge: bool = False
    keep_git: bool = False
    resume: bool = False
    hunks: bool = False
    hunk_ids: Annotated[list[str], Meta(min_length=1)] | None = None
    by_model: bool = False
    notify: bool = True


class RestoreRequest(RestoreRequestBase, tag="restore", kw_only=True):
    turn: NonNegativeInt | PointText
    before: bool = False
    paths: list[str] = []


class RevertRequest(RestoreRequestBase, tag="revert", kw_only=True):
    turn: PositiveInt | PointText
    paths: list[str] = []


class UndoRequest(RestoreRequestBase, tag="undo"):
    pass


class RedoRequest(RestoreRequestBase, tag="redo"):
    pass


class RollbackRequest(RestoreRequestBase, tag="rollback"):
    count: PositiveInt = 1


class GcRequest(Request, tag="gc"):
    pass


class PurgeRequest(Request, tag="purge"):
    paths: list[str] = []


class PrivilegedRequest(Request, tag="order"):
    """Runs the `gc` or `purge` request in the file of the store that `token` names."""

    token: Annotated[str, Meta(pattern=r"^[0-9a-f]{32}$")]


class HookRequest(Request, tag="hook"):
    request: dict[str, Any]


class DshRequest(Request, tag="dsh"):
    request: dict[str, Any]


_AnyRequest = (
    TurnBeginRequest
    | TurnEndRequest
    | CallBeginRequest
    | CallEndRequest
    | SessionBeginRequest
    | SessionEndRequest
    | EditBeginRequest
    | EditEndRequest
    | ListWorkspacesRequest
    | StatusRequest
    | LogRequest
    | PathLogRequest
    | BlameRequest
    | FindSessionsRequest
    | CheckpointRequest
    | ListCheckpointsRequest
    | DeleteCheckpointRequest
    | ChangesRequest
    | DiffRequest
    | ExportRequest
    | ShowRequest
    | CheckRequest
    | NoticeRequest
    | GetOwnersRequest
    | GetMountInfoRequest
    | AcquireLeaseRequest
    | ReleaseLeaseRequest
    | AttachListenerRequest
    | RestoreRequest
    | RevertRequest
    | UndoRequest
    | RedoRequest
    | RollbackRequest
    | GcRequest
    | PurgeRequest
    | PrivilegedRequest
    | HookRequest
    | DshRequest
)
REQUEST_TYPES: frozendict[str, type[Request]] = frozendict(
    {request_type.__struct_config__.tag: request_type for request_type in get_args(_AnyRequest)}
)


def parse_request_line(line: bytes) -> Request:
    """Decode and validate one line of JSON. Raise BadRequestError if it is invalid."""
    try:
        message = json.loads(line)  # msgspec's decoder rejects the lone surrogates that encode non-UTF-8 paths
    except ValueError, RecursionError:
        raise BadRequestError("a request must be one line of JSON; see docs/protocol.md") from None
    return parse_request(message)


def parse_request(message: object) -> Request:
    """Validate a decoded JSON value. A null field counts as absent. Raise BadRequestError if it is invalid."""
    if not isinstance(message, dict) or message.get("v") != PROTOCOL_VERSION:
        raise BadRequestError(f'a request must be a JSON object with "v": {PROTOCOL_VERSION}; see docs/protocol.md')
    op = message.get("op")
    if not isinstance(op, str) or op not in REQUEST_TYPES:
        raise BadRequestError(f'unknown "op"; it must be one of {", ".join(REQUEST_TYPES)}')
    fields = {name: value for name, value in message.items() if value is not None}
    try:
        request = msgspec.convert(fields, REQUEST_TYPES[op])
    except (msgspec.ValidationError, UnicodeError) as error:
        cause = str(error)[:_MAX_VALIDATION_MESSAGE_LENGTH]
        raise BadRequestError(f"bad {op} request: {cause}; see docs/protocol.md") from None
    for name in _PRINTABLE_FIELDS:
        if not str(getattr(request, name, "")).isprintable():
            raise BadRequestError(f"bad {op} request: its {name} must be printable text")
    return request


def parse_workspace_path(path: str) -> bytes:
    """Convert a request's path to the journal's form: normalised, relative, and empty for the root."""
    try:
        encoded_path = os.fsencode(os.path.normpath(path))
    except UnicodeError:
        raise BadRequestError(f"{path!r} cannot be encoded as a file name") from None
    if encoded_path.startswith((b"/", b"../")) or encoded_path == b".." or b"\0" in encoded_path:
        raise BadRequestError(f"{path!r} is not inside the workspace; give a path relative to it")
    return b"" if encoded_path == b"." else encoded_path
