"""Save the pre-images for the calls that open, create, link, remove or change one entry.

Each function returns the pending call, or None if the call changes nothing in the workspace. It may raise WouldBlock,
or an OSError that the call is to fail with.
"""

import errno
import functools
import os
import stat

from turnback.daemon.seccomp.arguments import AT_SYMLINK_FOLLOW, AT_SYMLINK_NOFOLLOW, CallArguments
from turnback.daemon.seccomp.locator import Entry, get_inode_key
from turnback.daemon.seccomp.open_files import OpenFile
from turnback.daemon.seccomp.operation import CaptureContext, Operation
from turnback.daemon.seccomp.pending_calls import PendingCall
from turnback.daemon.seccomp.resolver import read_descriptor_key
from turnback.daemon.seccomp.writers import FileWriters
from turnback.seccomp.filter import WRITE_FLAGS
from turnback.seccomp.syscall_table import CallKind
from turnback.store.capture.external import ExternalChange
from turnback.store.records import get_stat_signature

_EXCLUSIVE_CREATE_FLAGS = os.O_CREAT | os.O_EXCL


def make_os_error(error_number: int) -> OSError:
    return OSError(error_number, os.strerror(error_number))


def refuse_root_change(context: CaptureContext, entry: Entry | None) -> None:
    """Fail as a mount point does if `entry` is the workspace. A new directory at its path would not be recorded."""
    if entry is not None and entry.stat_result and get_inode_key(entry.stat_result) == context.locator.root_key:
        raise make_os_error(errno.EBUSY)


def record_open(context: CaptureContext, arguments: CallArguments) -> PendingCall | None:
    """Record an open for writing, a creat or a truncate."""
    open_flags = arguments.read_open_flags()
    if open_flags is None or not (flags := open_flags.flags) & WRITE_FLAGS or flags & os.O_PATH:
        return None
    if not (path := arguments.read_path()):
        return None
    is_exclusive = flags & _EXCLUSIVE_CREATE_FLAGS == _EXCLUSIVE_CREATE_FLAGS
    follow_symlink = not is_exclusive and not flags & os.O_NOFOLLOW
    entry = arguments.resolve_path(path, follow_symlink=follow_symlink, is_fd_root=open_flags.is_fd_root)
    if entry is None:
        return None
    is_mappable = flags & os.O_ACCMODE == os.O_RDWR
    if entry.stat_result is None:
        if not entry.is_inside:
            return None
        if not flags & os.O_CREAT:
            raise make_os_error(errno.ENOENT)
        return _record_new_file(context, arguments.thread_id, entry, is_mappable=is_mappable)
    if is_exclusive and entry.is_inside:
        raise make_os_error(errno.EEXIST)
    return None if is_exclusive else _record_existing_file(context, arguments.thread_id, entry, is_mappable=is_mappable)


def _record_new_file(context: CaptureContext, thread_id: int, entry: Entry, *, is_mappable: bool) -> PendingCall:
    call, step = context.admit_call(thread_id, [entry])
    change = ExternalChange(context.recorder, step)
    capture = change.capture_path(entry.handle, None)

    def finish_call() -> None:
        stat_result = change.read_stat_result(entry.handle)
        if stat_result is None or not stat.S_ISREG(stat_result.st_mode):
            change.cancel()
            return
        change.set_post_image(capture, stat_result)
        call.opened_key = get_inode_key(stat_result)
        writers = FileWriters(call.opened_key, [thread_id], is_mappable, open_count=1)
        path = entry.handle.path
        context.open_files.add_file(OpenFile(writers, {path: entry}, step, {path: capture}))

    call.finish = finish_call
    return call


def _record_existing_file(
    context: CaptureContext, thread_id: int, entry: Entry, *, is_mappable: bool
) -> PendingCall | None:
    stat_result = entry.stat_result
    assert stat_result is not None
    if not stat.S_ISREG(
        stat_result.st_mode
    ):  # it changes nothing, provided that no other call replaces the entry first
        return context.admit_call(thread_id, [entry])[0] if entry.is_inside else None
    if not (names := _find_names(context, thread_id, entry)):
        if entry.has_unknown_name and _is_blob(context, stat_result):
            raise make_os_error(errno.ETXTBSY)
        return None
    file = context.open_files.by_inode.get(get_inode_key(stat_result))
    if file is not None and names[0].handle.path in file.names and (call := _join_open_file(context, thread_id, file)):
        file.writers.add_thread(thread_id, is_mappable=is_mappable)
        return call
    call, step = context.admit_call(thread_id, names)
    file = context.open_files.find_open_file(stat_result, step)
    if file is None:
        file = OpenFile(FileWriters(get_inode_key(stat_result), [thread_id], is_mappable, open_count=1), {})
    else:
        thread_ids = [thread_id, *file.writers.thread_ids]
        step = context.gate.get_shared_step(thread_ids, may_be_outside=file.writers.has_outside_writer)
        file.writers.add_thread(thread_id, is_mappable=is_mappable)
    if file.step is not step or file.needs_saving:
        file.names = {name.handle.path: name for name in names}
        context.open_files.save_file(file, step, stat_result)
    return file.begin_call(call)


def _is_blob(context: CaptureContext, stat_result: os.stat_result) -> bool:
    """A deleted file's inode may have become its pre-image, which /proc/self/fd could still open."""
    return any(blob.inode == stat_result.st_ino for blob in context.recorder.store.blobs.get_allocations().values())


def _join_open_file(context: CaptureContext, thread_id: int, file: OpenFile) -> PendingCall | None:
    """Return a pending call that needs no new record, if `file` is saved in the step of `thread_id`."""
    if not file.captures or context.gate.resumed is not None:
        return None
    call = file.describe_call(is_shared=True)
    if context.pending_calls.by_thread:
        context.pending_calls.require_no_overlap(call)
    if file.step is not context.gate.get_step(thread_id):
        return None
    return file.begin_call(call)


def _find_names(context: CaptureContext, thread_id: int, entry: Entry) -> list[Entry]:
    if not entry.is_inside:
        entry = context.locator.locate_mount_root(thread_id, entry)
    return context.hard_links.find_names(entry)


def record_attributes(context: CaptureContext, arguments: CallArguments) -> PendingCall | None:
    """Record a change of mode, owner, times or extended attributes."""
    thread_id = arguments.thread_id
    if (path := arguments.read_path()) is None:
        return None
    if not path and (inode_key := read_descriptor_key(thread_id, arguments.get_fd())):
        file = context.open_files.by_inode.get(inode_key)
        if file is not None and (call := _join_open_file(context, thread_id, file)):
            file.prevent_cancellation()
            return call
    follow_symlink = arguments.syscall.follows_symlink and not arguments.flags & AT_SYMLINK_NOFOLLOW
    entry = arguments.resolve_path(path, follow_symlink=follow_symlink or path.endswith(b"/"))
    if entry is not None and entry.stat_result is None and entry.is_inside:
        raise make_os_error(errno.ENOENT)
    if entry is None or entry.stat_result is None or not (names := _find_names(context, thread_id, entry)):
        return None
    with Operation(context, thread_id, names) as operation:
        for name in names:
            operation.capture_entry(name)
    may_cancel = not context.open_files.is_ctime_recent(entry.stat_result.st_ctime_ns)
    operation.call.finish = functools.partial(operation.finish_change, is_in_place=True, may_cancel=may_cancel)
    return operation.call


def record_attributes_after_open(
    context: CaptureContext, thread_id: int, fd: int, previous_call: PendingCall
) -> PendingCall | None:
    """The fast path of `record_attributes` for a descriptor, as tar and cp use it after they have written a file.

    Return None unless `fd` is the file of the thread's `previous_call`, which has been finished just now.
    """
    inode_key = previous_call.opened_key
    if inode_key is None or read_descriptor_key(thread_id, fd) != inode_key or context.gate.resumed is not None:
        return None
    file = context.open_files.by_inode.get(inode_key)
    if file is None or file.needs_saving:
        return None
    file.prevent_cancellation()
    previous_call.inode_keys = (inode_key,)
    previous_call.initial_user_ticks = None
    return file.begin_call(previous_call)


def record_mapping(context: CaptureContext, arguments: CallArguments) -> None:
    """Note a shared, writable mapping. The open of its descriptor has saved the file."""
    inode_key = read_descriptor_key(arguments.thread_id, arguments.get_fd())
    if inode_key is not None and (file := context.open_files.by_inode.get(inode_key)):
        file.writers.was_mapped = True


def record_creation(context: CaptureContext, arguments: CallArguments) -> PendingCall | None:
    """Record a mkdir, a mknod, a symlink, or the bind of a Unix socket."""
    entry = arguments.resolve_name()
    if entry is None or not entry.is_inside:
        return None
    if entry.stat_result is not None:
        raise make_os_error(errno.EADDRINUSE if arguments.syscall.kind is CallKind.BIND else errno.EEXIST)
    with Operation(context, arguments.thread_id, [entry]) as operation:
        operation.capture_entry(entry)
    operation.call.finish = operation.finish_change
    return operation.call


def record_link(context: CaptureContext, arguments: CallArguments) -> PendingCall | None:
    """Record a hard link. One whose new name is outside the workspace changes only a ctime."""
    if (path := arguments.read_path()) is None:
        return None
    source = arguments.resolve_path(path, follow_symlink=bool(arguments.flags & AT_SYMLINK_FOLLOW))
    target = arguments.resolve_name(is_target=True)
    if source is None or target is None or not (source.is_inside or target.is_inside):
        return None
    if source.stat_result is None:
        raise make_os_error(errno.ENOENT)
    if target.stat_result is not None:
        raise make_os_error(errno.EEXIST)
    with Operation(context, arguments.thread_id, [source, target]) as operation:
        if target.is_inside:
            operation.capture_entry(target)
        else:
            operation.pin_inode(source)
    operation.call.finish = functools.partial(_finish_link, context, operation, source, target)
    return operation.call


def _finish_link(context: CaptureContext, operation: Operation, source: Entry, target: Entry) -> None:
    assert source.stat_result is not None
    if not operation.finish_change(may_cancel=target.is_inside, may_import=not source.is_inside):
        return
    if target.is_inside and (source.is_inside or source.stat_result.st_nlink > 1):
        old_signature = get_stat_signature(source.stat_result)
        operation.change.record_signature_update(old_signature, operation.change.paths[0].new_signature)
    for entry in (source, target):
        if entry.is_inside:
            context.hard_links.add_path(source.stat_result.st_ino, entry.handle.path)


def _record_outside_removal(context: CaptureContext, thread_id: int, entry: Entry) -> PendingCall | None:
    """Removing the outside name of a recorded hard link changes the ctime of the file in the workspace."""
    if entry.stat_result is None or not context.hard_links.is_recorded_link(entry.stat_result):
        return None
    with Operation(context, thread_id, [entry]) as operation:
        operation.pin_inode(entry)

    def finish_removal() -> None:
        operation.finish_change(may_cancel=False)

    operation.call.finish = finish_removal
    return operation.call


def record_removal(context: CaptureContext, arguments: CallArguments) -> PendingCall | None:
    """Record an unlink or an rmdir."""
    entry = arguments.resolve_name()
    if entry is None or not entry.is_inside:
        refuse_root_change(context, entry)
        return None if entry is None else _record_outside_removal(context, arguments.thread_id, entry)
    if entry.stat_result is None:
        raise make_os_error(errno.ENOENT)
    is_directory = stat.S_ISDIR(entry.stat_result.st_mode)
    with Operation(context, arguments.thread_id, [entry], moves_directory=is_directory) as operation:
        if entry.stat_result.st_nlink > 1:
            operation.pin_inode(entry)
        operation.capture_entry(entry, unlinking=True)
    operation.call.finish = operation.finish_change
    return operation.call
