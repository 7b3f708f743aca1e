"""The calls that have been allowed to continue, and are not yet known to have returned."""

import logging
import re
from collections.abc import Callable, Sequence

import msgspec

from turnback.daemon.seccomp.errors import PathBusy, StateOutdated
from turnback.daemon.seccomp.locator import InodeKey
from turnback.processes import procfs
from turnback.store.linux.paths import is_within

logger = logging.getLogger(__name__)

_USER_TIME_INDEX = 11  # among the fields of /proc/PID/stat that follow the command name
# The kernel estimates how run time divides into user and system time, so one tick proves nothing.
_MIN_USER_TICKS = 3
# A file system call sleeps uninterruptibly, except in these kernel functions: for a lease, or for a server's reply.
_FILE_SYSTEM_WAIT_PATTERN = re.compile(rb"break_lease|break_deleg|request_wait_answer|fuse_|p9_|rpc_|nfs|smb|cifs|ceph")


class PendingCall(msgspec.Struct, eq=False):
    """`finish` is called once the call has returned. With `moves_directory`, it involves all below `paths` too."""

    paths: Sequence[bytes]
    inode_keys: Sequence[InodeKey]
    moves_directory: bool = False
    is_shared: bool = False  # it has no records of its own, but relies on those of an open file
    finish: Callable[[], object] | None = None
    opened_key: InodeKey | None = None  # the open file whose records cover it, at the latest after `finish`
    initial_user_ticks: int | None = None

    def overlaps(self, other: PendingCall) -> bool:
        """Return whether the effect of one call could be taken for that of the other."""
        if self.is_shared and other.is_shared:
            return False
        if not (set(self.paths).isdisjoint(other.paths) and set(self.inode_keys).isdisjoint(other.inode_keys)):
            return True
        if not (self.moves_directory or other.moves_directory):
            return False
        return any(
            is_within(path, prefix)
            for outer, inner in ((self, other), (other, self))
            if outer.moves_directory
            for prefix in outer.paths
            for path in inner.paths
        )


class PendingCalls:
    def __init__(self) -> None:
        self.by_thread: dict[int, PendingCall] = {}
        self.directory_rename: PendingCall | None = None  # the latest, which may have been finished

    def finish_directory_rename(self) -> None:
        """Raise WouldBlock while a directory is being renamed, because no path can be resolved reliably then."""
        if self.directory_rename is not None:
            for thread_id, call in list(self.by_thread.items()):
                if call is self.directory_rename:
                    self._finish_or_raise(thread_id, call)
            self.directory_rename = None

    def finish_call(self, thread_id: int) -> PendingCall | None:
        """Finish and return the call of `thread_id`, if it has one. It must have returned."""
        call = self.by_thread.pop(thread_id, None)
        if call is not None and (finish := call.finish) is not None:
            call.finish = None  # a cycle would keep descriptors open until the next garbage collection
            try:
                finish()
            except OSError as error:  # its pre-images are saved, and a restore reports its paths as conflicts
                logger.warning("reading the result of a call of thread %d failed: %s", thread_id, error)
        return call

    def finish_returned_calls(self) -> None:
        """Finish every call that has returned."""
        for thread_id, call in list(self.by_thread.items()):
            if _has_returned(thread_id, call):
                self.finish_call(thread_id)

    def require_no_overlap(self, new_call: PendingCall) -> None:
        """Raise PathBusy if `new_call` overlaps a pending call, or StateOutdated after finishing all such."""
        overlapping_calls = [item for item in self.by_thread.items() if item[1].overlaps(new_call)]
        for thread_id, call in overlapping_calls:
            self._finish_or_raise(thread_id, call)
        if overlapping_calls:
            raise StateOutdated

    def _finish_or_raise(self, thread_id: int, call: PendingCall) -> None:
        if not _has_returned(thread_id, call):
            raise PathBusy
        self.finish_call(thread_id)


def _has_returned(thread_id: int, call: PendingCall) -> bool:
    """The answer made the thread runnable. So it has returned if it has since slept, exited or run in user mode."""
    fields = procfs.read_proc_file(thread_id, "stat").rpartition(b")")[2].split()
    if not fields:
        return True
    if fields[0] == b"S":
        return not _FILE_SYSTEM_WAIT_PATTERN.search(procfs.read_proc_file(thread_id, "wchan"))
    if fields[0] not in (b"R", b"D"):
        return True
    user_ticks = int(fields[_USER_TIME_INDEX])
    if call.initial_user_ticks is None:
        call.initial_user_ticks = user_ticks
    return user_ticks >= call.initial_user_ticks + _MIN_USER_TICKS
