"""The dispatch table: for each request type, its handler and the isolation that the handler needs."""

import enum
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, NoReturn

from turnback.protocol import replies, requests
from turnback.protocol.errors import NotMountedError
from turnback.service.context import RequestContext
lazy from turnback.service import (
    changes,
    checkpoints,
    export,
    log,
    maintenance,
    notices,
    path_log,
    restore,
    status,
    workspaces,
)


class Isolation(enum.Enum):
    """How the daemon runs a handler. `daemon.locks` describes the locks."""

    # On the event loop, with no lock.
    NONE = enum.auto()
    # On the event loop, with the recorder lock. The intent log is flushed afterwards.
    RECORDER = enum.auto()
    # On a worker thread, with the database lock.
    DATABASE = enum.auto()
    # On a worker thread, with both locks and mutations paused. The mount is notified of the changes afterwards.
    RESTORE = enum.auto()
    # On a worker thread, with both locks and mutations paused. Accepted only inside a privileged request.
    PRIVILEGED = enum.auto()
    # The daemon implements the operation itself, and the handler runs only while the workspace is not mounted.
    DAEMON = enum.auto()


class Route(NamedTuple):
    """`load_handler` defers the import of the handler's module, so that mounting does not wait for the planner's."""

    load_handler: Callable[[], Callable[[RequestContext, Any], Mapping[str, object]]]
    isolation: Isolation

    def run_handler(self, context: RequestContext, request: requests.Request) -> Mapping[str, object]:
        """Return the result of `request`. The caller provides the isolation."""
        return self.load_handler()(context, request)


def _reject_unmounted(context: RequestContext, _request: requests.Request) -> NoReturn:
    cause = ", because its daemon died and recording stopped" if context.workspace.take_crash_report() else ""
    raise NotMountedError(f"{context.workspace.path} is not mounted{cause}; run `turnback mount` there first")


def _reject_lease(context: RequestContext, _request: requests.Request) -> NoReturn:
    """The caller does not show this error, so the report of a crash is left for the next request."""
    raise NotMountedError(f"{context.workspace.path} is not mounted; run `turnback mount` there first")


def _report_no_open_turn(_context: RequestContext, _request: requests.Request) -> replies.TurnEndReply:
    """Unmounting has ended every session, turn and call."""
    return {"turn": None}


ROUTES: frozendict[type[requests.Request], Route] = frozendict(
    {
        requests.GetMountInfoRequest: Route(lambda: status.handle_mount_info, Isolation.NONE),
        requests.NoticeRequest: Route(lambda: notices.handle_notice, Isolation.RECORDER),
        requests.ListWorkspacesRequest: Route(lambda: workspaces.handle_workspaces, Isolation.DATABASE),
        requests.StatusRequest: Route(lambda: status.handle_status, Isolation.DATABASE),
        requests.CheckRequest: Route(lambda: status.handle_check, Isolation.DATABASE),
        requests.LogRequest: Route(lambda: log.handle_log, Isolation.DATABASE),
        requests.PathLogRequest: Route(lambda: path_log.handle_path_log, Isolation.DATABASE),
        requests.BlameRequest: Route(lambda: path_log.handle_blame, Isolation.DATABASE),
        requests.FindSessionsRequest: Route(lambda: log.handle_find_sessions, Isolation.RECORDER),
        requests.CheckpointRequest: Route(lambda: checkpoints.handle_create, Isolation.RESTORE),
        requests.ListCheckpointsRequest: Route(lambda: checkpoints.handle_list, Isolation.DATABASE),
        requests.DeleteCheckpointRequest: Route(lambda: checkpoints.handle_delete, Isolation.PRIVILEGED),
        requests.ChangesRequest: Route(lambda: changes.handle_changes, Isolation.DATABASE),
        requests.DiffRequest: Route(lambda: changes.handle_diff, Isolation.DATABASE),
        requests.ExportRequest: Route(lambda: export.handle_export, Isolation.DATABASE),
        requests.ShowRequest: Route(lambda: changes.handle_show, Isolation.DATABASE),
        requests.RestoreRequest: Route(lambda: restore.handle_restore, Isolation.RESTORE),
        requests.RevertRequest: Route(lambda: restore.handle_restore, Isolation.RESTORE),
        requests.UndoRequest: Route(lambda: restore.handle_restore, Isolation.RESTORE),
        requests.RedoRequest: Route(lambda: restore.handle_restore, Isolation.RESTORE),
        requests.RollbackRequest: Route(lambda: restore.handle_restore, Isolation.RESTORE),
        requests.GcRequest: Route(lambda: maintenance.handle_gc, Isolation.PRIVILEGED),
        requests.PurgeRequest: Route(lambda: maintenance.handle_purge, Isolation.PRIVILEGED),
        requests.SessionBeginRequest: Route(lambda: _reject_unmounted, Isolation.DAEMON),
        requests.TurnBeginRequest: Route(lambda: _reject_unmounted, Isolation.DAEMON),
        requests.CallBeginRequest: Route(lambda: _reject_unmounted, Isolation.DAEMON),
        requests.SessionEndRequest: Route(lambda: _report_no_open_turn, Isolation.DAEMON),
        requests.TurnEndRequest: Route(lambda: _report_no_open_turn, Isolation.DAEMON),
        requests.CallEndRequest: Route(lambda: _report_no_open_turn, Isolation.DAEMON),
        requests.EditBeginRequest: Route(lambda: _reject_unmounted, Isolation.DAEMON),
        requests.EditEndRequest: Route(lambda: _reject_unmounted, Isolation.DAEMON),
        requests.AcquireLeaseRequest: Route(lambda: _reject_lease, Isolation.DAEMON),
        requests.ReleaseLeaseRequest: Route(lambda: _reject_lease, Isolation.DAEMON),
        requests.AttachListenerRequest: Route(lambda: _reject_unmounted, Isolation.DAEMON),
        requests.GetOwnersRequest: Route(lambda: _reject_unmounted, Isolation.DAEMON),
        requests.PrivilegedRequest: Route(lambda: _reject_unmounted, Isolation.DAEMON),
        requests.HookRequest: Route(lambda: _reject_unmounted, Isolation.DAEMON),
        requests.DshRequest: Route(lambda: _reject_unmounted, Isolation.DAEMON),
    }
)
