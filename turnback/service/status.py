"""The operations `where`, `status` and `check`."""

import os

from turnback import locations
from turnback.protocol import replies, requests
from turnback.service.completion import list_incomplete_files
from turnback.service.context import RequestContext
from turnback.service.evictions import describe_retention_obstacle, list_dropped_history
from turnback.service.file_uses import list_refused_writes
from turnback.service.workspace import HistorySnapshot
from turnback.store.linux.files import NO_SPACE_ERRNOS, get_disk_usage
from turnback.store.maintenance.integrity import find_problems


def handle_mount_info(context: RequestContext, _request: requests.GetMountInfoRequest) -> replies.MountInfoReply:
    """Report where the workspace is mounted. Does not use the store."""
    mount = context.mount
    open_turn_count = mount.count_active_turns() if mount else 0
    refusal_time = max(mount.refused_write_times.values(), default=0.0) if mount else 0.0
    return {**_get_mount_location(context), "open_turns": open_turn_count, "last_refusal_time": refusal_time}


def _get_mount_location(context: RequestContext) -> replies.MountLocation:
    mount = context.mount
    return {
        "workspace": context.workspace.path,
        "mountpoint": mount.mountpoint if mount else None,
        "pid": os.getpid() if mount else None,
        "capture": None if mount is None else "fuse" if mount.mountpoint else "seccomp",
        "unrecorded_programs": dict(mount.unrecorded_programs) if mount else {},
    }


def handle_status(context: RequestContext, _request: requests.StatusRequest) -> replies.StatusReply:
    """Report the state of the mount and the store; after a sync failure or on a full disk, at the last checkpoint."""
    store = context.workspace.store
    checkpoint_error = None
    try:
        store.checkpoint()
    except OSError as error:
        if error.errno in NO_SPACE_ERRNOS:
            checkpoint_error = f"the disk of {store.directory} is full, so the latest changes are not counted here"
        elif store.sync_failure is None:
            raise
    with store.database.read() as transaction:
        snapshot = context.workspace.create_snapshot(transaction)
        open_turns = filter(None, map(transaction.turns.find, sorted(transaction.metadata.open_turns)))
        sync_failure = store.sync_failure
        store_bytes = get_disk_usage(store.directory)
        return {
            **_get_mount_location(context),
            "store": str(store.directory),
            "store_bytes": store_bytes,
            "mounted": context.mount is not None and context.mount.mountpoint is not None,
            "socket": str(store.directory / locations.SOCKET_FILE),
            "turns": len(transaction.turns),
            "open_turns": [{"turn": turn.number, "session": turn.session} for turn in open_turns],
            "position": transaction.metadata.last_seq,
            "interrupted": _find_interrupted_command(snapshot),
            "unwatched": context.mount.unwatched_directory_count if context.mount else 0,
            "incomplete_files": list_incomplete_files(transaction),
            "refused_writes": list_refused_writes(context),
            "dropped": list_dropped_history(transaction),
            "retention_warning": describe_retention_obstacle(store, transaction, store_bytes),
            "sync_error": sync_failure.message if sync_failure else checkpoint_error,
        }


def _find_interrupted_command(snapshot: HistorySnapshot) -> str | None:
    """Return the command of an unfinished restore, unless a session or another restore has changed files since."""
    for step in snapshot.timeline.iter_steps_newest_first():
        if step.restore is not None:
            return None if step.restore.finished else step.restore.command
        if step.owners:
            break
    return None


def handle_check(context: RequestContext, _request: requests.CheckRequest) -> replies.CheckReply:
    """Verify the database, every record and all stored content."""
    store = context.workspace.store
    with context.workspace.open_snapshot() as snapshot:
        store.database.verify()
        problems = find_problems(snapshot.transaction, store.blobs, context.report_progress)
        entries: list[replies.IntegrityProblemEntry] = [
            {"path": os.fsdecode(problem.path), "reason": problem.reason, "code": problem.code, "turns": problem.turns}
            for problem in problems
        ]
        return {"records": len(snapshot.transaction.records), "problems": entries}
