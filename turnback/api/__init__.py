"""The public Python API, for programs with their own agent loop. docs/python.md is its manual.

`blocking` has all the logic: it sends requests and converts the replies to the types in `results`. `asynchronous` runs
the same methods on worker threads. The names in `__all__`, and their methods and fields, are stable across releases.
"""

from turnback.api.asynchronous import AsyncSession, AsyncWorkspace
from turnback.api.blocking import RestoreOptions, Session, Workspace
from turnback.api.results import (
    BlamedLine,
    Change,
    Checkpoint,
    Diff,
    DroppedHistory,
    Hunk,
    IncompleteFile,
    Log,
    OpenTurn,
    OutsideChanges,
    PastRestore,
    PathChange,
    Problem,
    RefusedWrite,
    Restored,
    Status,
    Step,
    Turn,
)
from turnback.api.workspaces import WorkspaceInfo, add_workspace, list_workspaces, move_workspace, remove_workspace
from turnback.store.errors import TurnbackError

__all__ = [
    "AsyncSession",
    "AsyncWorkspace",
    "BlamedLine",
    "Change",
    "Checkpoint",
    "Diff",
    "DroppedHistory",
    "Hunk",
    "IncompleteFile",
    "Log",
    "OpenTurn",
    "OutsideChanges",
    "PastRestore",
    "PathChange",
    "Problem",
    "RefusedWrite",
    "RestoreOptions",
    "Restored",
    "Session",
    "Status",
    "Step",
    "Turn",
    "TurnbackError",
    "Workspace",
    "WorkspaceInfo",
    "add_workspace",
    "list_workspaces",
    "move_workspace",
    "remove_workspace",
]
