"""Save the pre-images for a rename, which with no mount can also move a tree into or out of the workspace."""

import errno
import os
import stat
from collections.abc import Iterator

import msgspec

from turnback.daemon.seccomp.arguments import CallArguments
from turnback.daemon.seccomp.changes import make_os_error, refuse_root_change
from turnback.daemon.seccomp.errors import PathBusy
from turnback.daemon.seccomp.locator import Entry
from turnback.daemon.seccomp.operation import CaptureContext, Operation
from turnback.daemon.seccomp.pending_calls import PendingCall
from turnback.store.capture.external import NO_DIRECTORY_FD, get_signature
from turnback.store.linux.backing_tree import BackingTree
from turnback.store.linux.files import get_proc_path
from turnback.store.linux.paths import is_within
from turnback.store.linux.syscalls import RENAME_EXCHANGE, RENAME_NOREPLACE
from turnback.store.records import get_stat_signature


def record_rename(context: CaptureContext, arguments: CallArguments) -> PendingCall | None:
    """See the module `changes`, and `Recorder.rename_entry` for the kinds of record."""
    source = arguments.resolve_name()
    target = arguments.resolve_name(is_target=True)
    refuse_root_change(context, source)
    refuse_root_change(context, target)
    if source is None or target is None or not (source.is_inside or target.is_inside):
        return None
    if source.directory is not target.directory and _is_on_other_device(source, target):
        return None
    is_exchange = bool(arguments.flags & RENAME_EXCHANGE)
    if source.stat_result is None or (is_exchange and target.stat_result is None):
        raise make_os_error(errno.ENOENT)
    if target.stat_result is not None and arguments.flags & RENAME_NOREPLACE:
        raise make_os_error(errno.EEXIST)
    moves_directory = _is_directory(source) or _is_directory(target)
    if moves_directory and context.hard_links.is_rebuilding:  # or continual renames would keep restarting that
        raise PathBusy
    is_internal = source.is_inside and target.is_inside
    with Operation(context, arguments.thread_id, [source, target], moves_directory=moves_directory) as operation:
        has_open_file = operation.is_open(source) or (is_exchange and operation.is_open(target))
        if target.stat_result is not None and os.path.samestat(source.stat_result, target.stat_result):
            operation.call.finish = operation.finish_change  # it does nothing
        elif is_internal and not has_open_file and (is_exchange or _needs_exchange_record(operation, source)):
            _capture_exchange(context, operation, source, target, is_exchange=is_exchange)
        else:
            _capture_move(context, operation, source, target, is_exchange=is_exchange)
    if moves_directory:
        context.pending_calls.directory_rename = operation.call
    return operation.call


def _is_on_other_device(source: Entry, target: Entry) -> bool:
    return os.fstat(source.directory.fd).st_dev != os.fstat(target.directory.fd).st_dev


def _is_directory(entry: Entry) -> bool:
    return entry.stat_result is not None and stat.S_ISDIR(entry.stat_result.st_mode)


def _needs_exchange_record(operation: Operation, source: Entry) -> bool:
    signature = get_signature(source.stat_result)
    return signature is not None and operation.change.needs_exchange_record(source.handle, signature)


def _capture_exchange(
    context: CaptureContext, operation: Operation, source: Entry, target: Entry, *, is_exchange: bool
) -> None:
    assert source.stat_result is not None
    if target.stat_result is not None and not is_exchange:
        _capture_replaced_entry(operation, target)
    target_signature = get_signature(target.stat_result) if is_exchange else None
    operation.change.capture_exchange(
        source.handle, target.handle, get_stat_signature(source.stat_result), target_signature
    )

    def finish_call() -> None:
        if not operation.finish_change():
            return
        if operation.call.moves_directory:
            context.locator.invalidate_paths()
            _exchange_open_files(context, source.handle.path, target.handle.path)
        _update_hard_links(context, operation, source, target)

    operation.call.finish = finish_call


def _exchange_open_files(context: CaptureContext, source_path: bytes, target_path: bytes) -> None:
    for file in context.open_files.by_inode.values():
        new_paths = {
            path: new_prefix + path[len(old_prefix) :]
            for path in file.names
            for old_prefix, new_prefix in ((source_path, target_path), (target_path, source_path))
            if is_within(path, old_prefix)
        }
        if new_paths:
            file.captures = {new_paths.get(path, path): capture for path, capture in file.captures.items()}
            file.names = {
                (new_path := new_paths.get(path, path)): msgspec.structs.replace(
                    entry, handle=context.locator.make_handle(entry.directory.fd, entry.handle.name, new_path)
                )
                for path, entry in file.names.items()
            }


def _capture_replaced_entry(operation: Operation, entry: Entry) -> None:
    if entry.stat_result is not None and entry.stat_result.st_nlink > 1:
        operation.pin_inode(entry)
    operation.capture_entry(entry, unlinking=True)


def _capture_move(
    context: CaptureContext, operation: Operation, source: Entry, target: Entry, *, is_exchange: bool
) -> None:
    """Record the rename as a change to every path in the workspace that it affects."""
    moves = [(source, target), (target, source)] if is_exchange else [(source, target)]
    subpaths = [subpath for origin, _ in moves if _is_directory(origin) for subpath in _iter_subpaths(origin)]
    for origin, _ in moves:
        _require_snapshots(context, origin)
        if origin.stat_result is not None and origin.stat_result.st_nlink > 1:
            operation.pin_inode(origin)
    if source.is_inside:
        _capture_subpaths(context, operation, source, list(reversed(subpaths)))
        operation.capture_entry(source, is_whole=True)
    if target.is_inside:
        if is_exchange:
            operation.capture_entry(target, is_whole=True)
        else:
            _capture_replaced_entry(operation, target)
        _capture_subpaths(context, operation, target, subpaths)
    is_internal = source.is_inside and target.is_inside

    def finish_call() -> None:
        if not operation.finish_change(may_import=not is_internal):
            return
        if is_internal and not is_exchange:
            operation.change.link_rename()
        if operation.call.moves_directory:
            context.locator.clear_cache()
        _update_hard_links(context, operation, source, target)

    operation.call.finish = finish_call


def _iter_subpaths(directory: Entry) -> Iterator[bytes]:
    """Yield the path of everything in `directory`, relative to it. A directory precedes its entries."""
    tree = BackingTree(os.fsdecode(get_proc_path(directory.directory.fd)))
    try:
        pending_paths = [directory.handle.name]
        while pending_paths:
            parent_path = pending_paths.pop()
            for name, _, is_directory in tree.list_directory(parent_path):
                yield (path := parent_path + b"/" + name).partition(b"/")[2]
                if is_directory:
                    pending_paths.append(path)
    finally:
        tree.close()


def _require_snapshots(context: CaptureContext, directory: Entry) -> None:
    """Have all large files in `directory` read at once. Otherwise each would restart the whole capture."""
    if not directory.is_inside or not _is_directory(directory):
        return
    tree = context.recorder.tree
    stat_results = {path: tree.stat_path(path) for path, _ in tree.walk_files(directory.handle.path)}
    context.snapshots.require_snapshots({path: result for path, result in stat_results.items() if result})


def _capture_subpaths(context: CaptureContext, operation: Operation, root: Entry, subpaths: list[bytes]) -> None:
    """Capture `subpaths` below `root`. Their handles are not kept, because there can be any number of them."""
    tree = context.recorder.tree
    for subpath in dict.fromkeys(subpaths):
        path = root.handle.path + b"/" + subpath
        context.gate.require_admitted([path])
        if not _is_directory(root) or tree.stat_path(path) is None:
            operation.change.capture_path(context.locator.make_handle(NO_DIRECTORY_FD, b"", path), None)
            continue
        with tree.open_parent(path) as parent_handle:
            handle = context.locator.make_handle(parent_handle.directory_fd, parent_handle.name, path)
            entry = Entry(root.directory, handle, handle.lstat(), is_inside=True)
            operation.add_open_file(entry)
            operation.capture_entry(entry, is_whole=True)
            operation.change.release_last_handle()


def _update_hard_links(context: CaptureContext, operation: Operation, source: Entry, target: Entry) -> None:
    if operation.call.moves_directory:
        context.hard_links.mark_expired()
        return
    for origin, destination in ((source, target), (target, source)):
        if origin.stat_result is not None and origin.stat_result.st_nlink > 1 and destination.is_inside:
            context.hard_links.add_path(origin.stat_result.st_ino, destination.handle.path)
