"""One typed method per operation of docs/protocol.md, independent of the transport."""

import abc
from collections.abc import Iterator, Sequence
from typing import Any, Literal, TypedDict, Unpack, cast
lazy import base64

from turnback.protocol.framing import JsonObject, ProgressCallback
lazy from turnback.protocol import replies
lazy from turnback.protocol.points import PointName


class SessionIdentity(TypedDict, total=False):
    """A session's name, the processes that it owns, and its parent."""

    session: str | None
    pid: int | None
    marker: str | None
    parent: str | None
    relation: Literal["subagent", "fork"] | None


class ChangeRange(TypedDict, total=False):
    """One `turn`, or the range from the end of turn `start` to the end of turn `end`."""

    turn: PointName | None
    start: PointName | None
    end: PointName | None
    all_sessions: bool | None
    session: str | None
    paths: Sequence[str] | None


class RestoreOptions(TypedDict, total=False):
    """The options of the five restore operations."""

    session: str | None
    all: bool | None
    all_sessions: bool | None
    dry_run: bool | None
    force: bool | None
    merge: bool | None
    keep_git: bool | None
    hunks: bool | None
    hunk_ids: Sequence[str] | None
    resume: bool | None
    by_model: bool | None
    notify: bool | None


class BaseClient(abc.ABC):
    """Subclasses implement `send_request`. An argument that is None takes the protocol's default."""

    @abc.abstractmethod
    def send_request(self, op: str, *, on_progress: ProgressCallback | None = None, **fields: Any) -> JsonObject:
        """Send the operation `op` and return its result. Raise TurnbackError, with a `code`, if it fails."""

    def _send_fields(self, op: str, **fields: Any) -> object:
        return self.send_request(op, **{name: value for name, value in fields.items() if value is not None})

    def begin_session(self, **identity: Unpack[SessionIdentity]) -> replies.SessionBeginReply:
        """Register a session without beginning a turn."""
        return cast("replies.SessionBeginReply", self._send_fields("session_begin", **identity))

    def end_session(self, *, session: str | None = None) -> replies.SyncedReply:
        """End the session's open turn and release its process."""
        return cast("replies.SyncedReply", self._send_fields("session_end", session=session))

    def begin_turn(
        self,
        *,
        label: str | None = None,
        key: str | None = None,
        unnamed_run: bool | None = None,
        command_steps: bool | None = None,
        **identity: Unpack[SessionIdentity],
    ) -> replies.TurnBeginReply:
        """End the session's open turn and begin another, unless `key` is that of the open turn."""
        return cast(
            "replies.TurnBeginReply",
            self._send_fields(
                "turn_begin", label=label, key=key, unnamed_run=unnamed_run, command_steps=command_steps, **identity
            ),
        )

    def end_turn(self, *, session: str | None = None, ref: str | int | None = None) -> replies.TurnEndReply:
        """End the session's open turn and sync the store. After a `sync_failed` error the turn has still ended."""
        return cast("replies.TurnEndReply", self._send_fields("turn_end", session=session, ref=ref))

    def begin_call(
        self,
        *,
        call: str | None = None,
        tool: str | None = None,
        summary: str | None = None,
        **identity: Unpack[SessionIdentity],
    ) -> replies.TurnBeginReply:
        """Begin the call of `tool` whose id is `call`, and a turn if none is open. `summary` is its command or path."""
        result = self._send_fields("call_begin", call=call, tool=tool, summary=summary, **identity)
        return cast("replies.TurnBeginReply", result)

    def end_call(self, *, session: str | None = None, call: str | None = None) -> replies.Reply:
        """End the tool call whose id is `call`."""
        return cast("replies.Reply", self._send_fields("call_end", session=session, call=call))

    def take_notice(self, *, session: str | None = None) -> replies.NoticeReply:
        """Return and clear the session's pending notice for the model."""
        return cast("replies.NoticeReply", self._send_fields("notice", session=session))

    def list_workspaces(self) -> replies.WorkspacesReply:
        """Return every workspace that has the same TURNBACK_HOME as this one."""
        return cast("replies.WorkspacesReply", self._send_fields("workspaces"))

    def get_status(self) -> replies.StatusReply:
        """Return the state of the mount and the store."""
        return cast("replies.StatusReply", self._send_fields("status"))

    def get_mount_info(self) -> replies.MountInfoReply:
        """Return the mount point and the daemon's pid, without waiting for the daemon's locks."""
        return cast("replies.MountInfoReply", self._send_fields("where"))

    def get_owners(self, pid: int) -> replies.OwnersReply:
        """Return the sessions that would own a change made by the process `pid` now."""
        return cast("replies.OwnersReply", self._send_fields("whose", pid=pid))

    def acquire_lease(self, *, lease: str | None = None, pid: int | None = None) -> replies.AcquireLeaseReply:
        """Keep the workspace mounted while the process `pid` holds `lease`, or without both, until it is unmounted."""
        return cast("replies.AcquireLeaseReply", self._send_fields("lease_acquire", lease=lease, pid=pid))

    def release_lease(self, lease: str) -> replies.ReleaseLeaseReply:
        """End `lease`. If the daemon then unmounts, it may close the connection instead of replying."""
        return cast("replies.ReleaseLeaseReply", self._send_fields("lease_release", lease=lease))

    def get_log(
        self,
        *,
        session: str | None = None,
        limit: int | None = None,
        before: int | None = None,
        counts: bool = True,
        steps: bool = False,
    ) -> replies.LogReply:
        """Return the newest `limit` turns before turn `before`, oldest first, and the restores between them."""
        result = self._send_fields(
            "log", session=session, limit=limit, before=before, counts=counts, steps=steps or None
        )
        return cast("replies.LogReply", result)

    def get_path_log(
        self, paths: Sequence[str], *, session: str | None = None, limit: int | None = None
    ) -> replies.PathLogReply:
        """Return the newest `limit` changes at or below `paths`, across renames, oldest first."""
        return cast("replies.PathLogReply", self._send_fields("path_log", paths=paths, session=session, limit=limit))

    def get_blame(self, path: str) -> replies.BlameReply:
        """Return each line of the text file `path`, with the step that last wrote it."""
        return cast("replies.BlameReply", self._send_fields("blame", path=path))

    def find_sessions(self, prefix: str) -> replies.SessionsReply:
        """Return the names of the sessions that start with `prefix`."""
        return cast("replies.SessionsReply", self._send_fields("sessions", prefix=prefix))

    def create_checkpoint(self, name: str) -> replies.CheckpointsReply:
        """Name the present moment."""
        return cast("replies.CheckpointsReply", self._send_fields("checkpoint", name=name))

    def list_checkpoints(self) -> replies.CheckpointsReply:
        """Return all checkpoints, oldest first."""
        return cast("replies.CheckpointsReply", self._send_fields("checkpoints"))

    def delete_checkpoint(self, name: str) -> replies.CheckpointsReply:
        """Delete a checkpoint, so that retention may evict what it needed."""
        return cast("replies.CheckpointsReply", self._send_fields("checkpoint_delete", name=name))

    def get_changes(self, *, net: bool | None = None, **change_range: Unpack[ChangeRange]) -> replies.ChangesReply:
        """Return the changed paths. The default range is the newest turn that changed a path."""
        return cast("replies.ChangesReply", self._send_fields("changes", net=net, **change_range))

    def get_diff(self, *, ignored: bool | None = None, **change_range: Unpack[ChangeRange]) -> replies.DiffReply:
        """Return the changes as a git patch. `ignored` includes ignored directories."""
        return cast("replies.DiffReply", self._send_fields("diff", ignored=ignored, **change_range))

    def export_turns(self, **change_range: Unpack[ChangeRange]) -> replies.ExportReply:
        """Return an mbox with a commit per turn. The default range is the history of the newest changing turn."""
        return cast("replies.ExportReply", self._send_fields("export", **change_range))

    def read_file(self, turn: PointName, path: str, *, offset: int = 0) -> replies.ShowReply:
        """Return up to 4 MiB, from `offset`, of the content that `path` had at the end of `turn`."""
        return cast("replies.ShowReply", self._send_fields("show", turn=turn, path=path, offset=offset))

    def read_file_chunks(self, turn: PointName, path: str) -> Iterator[bytes]:
        """Yield the whole content that `path` had at the end of `turn`, one request per chunk."""
        offset = 0
        while True:
            reply = self.read_file(turn, path, offset=offset)
            chunk = base64.b64decode(reply["data"])
            yield chunk
            offset += len(chunk)
            if not chunk or offset >= reply["size"]:
                return

    def check_integrity(self) -> replies.CheckReply:
        """Verify every record and all content in the store."""
        return cast("replies.CheckReply", self._send_fields("check"))

    def restore(
        self,
        turn: PointName,
        *,
        before: bool | None = None,
        paths: Sequence[str] | None = None,
        **options: Unpack[RestoreOptions],
    ) -> replies.RestoreReply:
        """Restore `paths` (default: all) to their state at the end of `turn`. Turn 0 is the session's start."""
        return cast(
            "replies.RestoreReply", self._send_fields("restore", turn=turn, before=before, paths=paths, **options)
        )

    def revert(
        self, turn: PointName, *, paths: Sequence[str] | None = None, **options: Unpack[RestoreOptions]
    ) -> replies.RestoreReply:
        """Reverse the changes of `turn` and retain those of later turns."""
        return cast("replies.RestoreReply", self._send_fields("revert", turn=turn, paths=paths, **options))

    def undo(self, **options: Unpack[RestoreOptions]) -> replies.RestoreReply:
        """Reverse the newest turn that changed a path."""
        return cast("replies.RestoreReply", self._send_fields("undo", **options))

    def redo(self, **options: Unpack[RestoreOptions]) -> replies.RestoreReply:
        """Reverse the newest restore."""
        return cast("replies.RestoreReply", self._send_fields("redo", **options))

    def rollback(self, count: int = 1, **options: Unpack[RestoreOptions]) -> replies.RestoreReply:
        """Reverse the newest `count` file mutations."""
        return cast("replies.RestoreReply", self._send_fields("rollback", count=count, **options))

    def collect_garbage(self) -> replies.GcReply:
        """Enforce the configured limits and compact the store."""
        return cast("replies.GcReply", self._send_fields("gc"))

    def purge(self, *, paths: Sequence[str] | None = None) -> replies.PurgeReply:
        """Irreversibly delete the stored content of `paths`, or all history if there are none."""
        return cast("replies.PurgeReply", self._send_fields("purge", paths=paths))
