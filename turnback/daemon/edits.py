"""Record the one file that an edit tool names, when neither a mount nor a filter sees the harness's own writes."""

import os
import stat
from typing import NamedTuple

from turnback import locations
from turnback.daemon.sessions import ActiveSession, SessionRegistry, ToolCall
from turnback.protocol.requests import EditBeginRequest, EditEndRequest
from turnback.service.workspace import OpenWorkspace
from turnback.store.capture.post_images import CapturedPath
from turnback.store.linux.paths import iter_ancestors
from turnback.store.records import StepRecord


class _PendingEdit(NamedTuple):
    step: StepRecord
    captures: list[CapturedPath]


class PendingEdits:
    """The edits that have begun. The caller has exclusive use of the workspace's recorder."""

    def __init__(self) -> None:
        self._edits: dict[tuple[str, str], _PendingEdit] = {}  # by session and call

    def begin_edit(
        self, workspace: OpenWorkspace, registry: SessionRegistry, session: ActiveSession, request: EditBeginRequest
    ) -> None:
        """Save the file and note its missing parents, in a step of their own. A path outside is ignored."""
        real_path = os.path.realpath(request.path)
        is_in_store = locations.is_inside(real_path, os.path.realpath(locations.get_stores_directory()))
        if is_in_store or not locations.is_inside(real_path, workspace.path):
            return
        path = os.fsencode(os.path.relpath(real_path, workspace.path))
        recorder = workspace.recorder
        stat_result = recorder.tree.stat_path(path)
        if stat_result is not None and not stat.S_ISREG(stat_result.st_mode):
            return
        missing_parents = [parent for parent in iter_ancestors(path) if recorder.tree.stat_path(parent) is None]
        registry.begin_call(session, ToolCall("", request.tool, request.summary))
        try:
            step = registry.get_open_step([session])
            captures = [recorder.capture_external_change(step, each) for each in (*sorted(missing_parents), path)]
        finally:
            registry.end_call(session, "")
        recorder.flush()
        self._edits[request.session, request.call] = _PendingEdit(step, captures)

    def end_edit(self, workspace: OpenWorkspace, request: EditEndRequest) -> None:
        """Record the result of the edit, if it has begun."""
        edit = self._edits.pop((request.session, request.call), None)
        if edit is None:
            return
        workspace.recorder.finish_external_change(edit.step, edit.captures)
        if request.failed:  # the user may have changed the file while the call waited for approval
            edit.step.may_be_outside = True
            workspace.store.log.enqueue(edit.step)
        workspace.recorder.flush()
