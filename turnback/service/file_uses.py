"""The uses of the workspace's files by running processes, which a restore has to respect."""

import os
from collections.abc import Callable

from turnback.processes.file_uses import FileUseScanner, index_uses_by_inode
from turnback.protocol.replies import RefusedWriteEntry
from turnback.service.context import RequestContext
from turnback.store.linux.locks import FileUseKind
lazy from turnback.restore.planning.scope import ProcessFiles


def begin_file_use_scan(context: RequestContext) -> Callable[[], ProcessFiles]:
    """Scan what requires that mutations are not paused. Return a function that scans the rest, for `PlanOptions`."""
    scanner = _create_scanner(context)
    mappings = scanner.find_mappings()
    return lambda: ProcessFiles(
        index_uses_by_inode([*mappings, *scanner.find_locks_and_descriptors()]), scanner.find_open_paths
    )


def list_refused_writes(context: RequestContext) -> list[RefusedWriteEntry]:
    """Return the latest paths to which the mount refused a write, because they were locked under it."""
    refusal_times = context.mount.refused_write_times if context.mount else {}
    if not refusal_times:
        return []
    workspace = context.workspace
    uses = _create_scanner(context).find_locks_and_descriptors()
    holders_by_inode = {
        use.inode: use for use in uses if use.kind is FileUseKind.LOCK and use.pid and not use.is_on_mount
    }
    entries: list[RefusedWriteEntry] = []
    for path, refusal_time in refusal_times.items():
        stat_result = workspace.recorder.tree.stat_path(path)
        holder = None if stat_result is None else holders_by_inode.get(stat_result.st_ino)
        pid, program = (holder.pid, holder.process_name) if holder else (None, None)
        entries.append({"path": os.fsdecode(path), "time": refusal_time, "pid": pid, "program": program})
    return entries


def _create_scanner(context: RequestContext) -> FileUseScanner:
    workspace = context.workspace
    mountpoint = context.mount.mountpoint if context.mount else None
    return FileUseScanner(workspace.recorder.tree, workspace.path, mountpoint, is_daemon=context.mount is not None)
