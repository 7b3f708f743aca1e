"""Find out whether a file is open for writing, and by which processes."""

import contextlib
import os
import re
import stat
from collections.abc import Iterable, Iterator, Sequence, Set
from typing import NamedTuple

import msgspec

from turnback.daemon.seccomp.locator import InodeKey, get_inode_key
from turnback.processes import procfs
from turnback.store.linux.locks import is_open_for_writing
from turnback.store.linux.syscalls import get_file_system_type

_NO_DESCRIPTOR = -1
_OVERLAYFS_SUPER_MAGIC = 0x794C7630

# A read-only shared mapping counts too, because mprotect can make it writable.
_SHARED_MAPPING_LINE = re.compile(rb" ...s \w+ \w+:\w+ (\d+) +(/.*)")


class _Writer(NamedTuple):
    """A process with the descriptor `fd`, or with only a shared mapping if that is _NO_DESCRIPTOR."""

    pid: int
    fd: int

    def has_file(self, inode_key: InodeKey) -> bool:
        """Return whether the process still has that descriptor or mapping for `inode_key`."""
        if self.fd == _NO_DESCRIPTOR:
            return inode_key[1] in read_shared_mappings(self.pid)
        return _stat_writable_descriptor(self.pid, self.fd) == inode_key


def has_writers(fd: int, *, was_mapped: bool) -> bool | None:
    """Return whether any process can write to the file of the read-only `fd`, or None if the kernel does not say."""
    is_open = is_open_for_writing(fd)
    # A mapping on overlayfs refers only to the underlying file, which a lease does not see.
    return None if was_mapped and not is_open and get_file_system_type(fd) == _OVERLAYFS_SUPER_MAGIC else is_open


class FileWriters(msgspec.Struct, eq=False):
    """What is known about the processes that can write to one file."""

    inode_key: InodeKey
    thread_ids: list[int]  # of recorded processes, the latest first
    is_mappable: bool = True  # it may have been opened with O_RDWR
    was_mapped: bool = False
    has_outside_writer: bool = False
    open_count: int | None = None  # an upper bound on the recorded opens that have not been closed; None if unknown
    has_outside_close: bool = False
    _writers: list[_Writer] = []  # for `thread_ids`, once they are verified
    _has_been_checked: bool = False
    _has_been_searched: bool = False
    _has_visible_writer: bool = True

    def add_thread(self, thread_id: int, *, is_mappable: bool) -> None:
        """Note that `thread_id` opens the file too."""
        if thread_id not in self.thread_ids:
            self.thread_ids.insert(0, thread_id)
            self._writers = []
        self.is_mappable |= is_mappable
        if self.open_count is not None:
            self.open_count += 1

    def count_close(self) -> None:
        """Note that some writer has closed the file. Set `has_outside_close` if it cannot have been a recorded one."""
        if self.open_count is None:
            return
        if self.open_count > 1 or (self.open_count == 1 and not self._is_held_by_recorded_process()):
            self.open_count -= 1
        else:
            self.has_outside_close = True

    def _is_held_by_recorded_process(self) -> bool:
        """A descriptor or mapping leaves /proc before its close is reported."""
        return bool(_find_writers(self.thread_ids, [self]))

    def verify_writers(self, *, is_thorough: bool) -> bool:
        """Return whether some of `thread_ids` still have the file, so that no other process has to be searched."""
        if not (self._has_been_checked or is_thorough):  # most files are closed before their second check
            self._has_been_checked = True
            return True
        if is_thorough and not self._has_been_searched:
            return False
        if not self._has_visible_writer:
            return not is_thorough
        if self._writers and all(writer.has_file(self.inode_key) for writer in self._writers):
            return True
        self._writers = _find_writers(self.thread_ids, [self]).get(self.inode_key, [])
        self.thread_ids = [writer.pid for writer in self._writers] or self.thread_ids
        return bool(self._writers)

    def set_writers(self, recorded_writers: list[_Writer], other_pids: Set[int], waiting_pids: Set[int]) -> None:
        """Take the result of a search of all processes."""
        self._has_been_searched = True
        self._has_visible_writer = bool(recorded_writers or other_pids)
        self._writers = recorded_writers
        self.has_outside_writer = not other_pids <= waiting_pids
        self.thread_ids = [writer.pid for writer in reversed(recorded_writers)] or self.thread_ids

    def is_unused(self, *, is_open: bool) -> bool:
        """After a search, return whether no recorded process has the file. `is_open` means that some process has."""
        return not self._writers and (self._has_visible_writer or not is_open)

    def has_mapping(self) -> bool:
        """Return whether a writer has a shared mapping of the file, or may have."""
        inode = self.inode_key[1]
        return not self._writers or any(inode in read_shared_mappings(writer.pid) for writer in self._writers)


class WriterFinder:
    def __init__(self) -> None:
        self.shim_pids: list[int] = []  # the recorded processes are their descendants

    def search_processes(self, files: Sequence[FileWriters]) -> None:
        """Search every process for each of `files`."""
        if not files:
            return
        writers_by_inode = _find_writers((pid for pid in procfs.list_pids() if pid != os.getpid()), files)
        # A run's redirected output is open in its shim and in the user's shell too, which do not write meanwhile.
        waiting_pids = {pid for shim_pid in self.shim_pids for pid in procfs.get_ancestor_pids(shim_pid)}
        pids = {writer.pid for writers in writers_by_inode.values() for writer in writers}
        recorded_pids = {pid for pid in pids if is_descendant(pid, self.shim_pids)}
        for file in files:
            writers = writers_by_inode.get(file.inode_key, [])
            recorded_pids.update(ids.pid for tid in file.thread_ids if (ids := procfs.get_thread_ids(tid)))
            other_pids = {writer.pid for writer in writers} - recorded_pids
            file.set_writers([writer for writer in writers if writer.pid in recorded_pids], other_pids, waiting_pids)


def is_descendant(pid: int, ancestor_pids: Sequence[int]) -> bool:
    """Return whether `pid` descends from one of `ancestor_pids`. A shim may have restarted the daemon."""
    ancestors = procfs.get_ancestor_pids(procfs.get_parent_pid(pid))
    return pid != os.getpid() and any(ancestor in ancestor_pids for ancestor in ancestors)


def list_descendants(pid: int) -> list[int]:
    """Return the descendants of the shim `pid`, except for the daemon."""
    children_by_pid: dict[int, list[int]] = {}
    has_children_files = os.path.exists("/proc/thread-self/children")
    for other_pid in () if has_children_files else procfs.list_pids():
        children_by_pid.setdefault(procfs.get_parent_pid(other_pid), []).append(other_pid)
    descendants = [pid]
    for parent_pid in descendants:
        children = _read_children(parent_pid) if has_children_files else children_by_pid.get(parent_pid, [])
        descendants.extend(child for child in children if child != os.getpid())
    return descendants[1:]


def _read_children(pid: int) -> list[int]:
    with contextlib.suppress(*procfs.UNAVAILABLE_PROCESS_ERRORS):
        contents = [procfs.read_proc_file(pid, f"task/{name}/children") for name in os.listdir(f"/proc/{pid}/task")]
        return [int(child) for content in contents for child in content.split()]
    return []


def _find_writers(pids: Iterable[int], files: Sequence[FileWriters]) -> dict[InodeKey, list[_Writer]]:
    inode_keys = {file.inode_key for file in files}
    mappable_keys = {file.inode_key for file in files if file.is_mappable}
    writers: dict[InodeKey, list[_Writer]] = {}
    for pid in pids:
        fds = {key: fd for fd, key in iter_writable_descriptors(pid) if key in inode_keys}
        if mappable_keys - fds.keys():
            mappings = read_shared_mappings(pid)  # by inode alone: btrfs and overlayfs show another device here
            fds = {key: _NO_DESCRIPTOR for key in mappable_keys if key[1] in mappings} | fds
        for key, fd in fds.items():
            writers.setdefault(key, []).append(_Writer(pid, fd))
    return writers


def iter_writable_descriptors(pid: int) -> Iterator[tuple[int, InodeKey]]:
    """Yield each descriptor of `pid` that is open for writing to a regular file."""
    with contextlib.suppress(*procfs.UNAVAILABLE_PROCESS_ERRORS):
        for fd in map(int, os.listdir(f"/proc/{pid}/fd")):
            if inode_key := _stat_writable_descriptor(pid, fd):
                yield fd, inode_key


def read_shared_mappings(pid: int) -> dict[int, bytes]:
    """Return the path of each file of which `pid` has a shared mapping, by inode."""
    lines = _SHARED_MAPPING_LINE.findall(procfs.read_proc_file(pid, "maps"))
    return {int(inode): path.replace(b"\\012", b"\n") for inode, path in lines}


def _stat_writable_descriptor(pid: int, fd: int) -> InodeKey | None:
    link = f"/proc/{pid}/fd/{fd}"
    try:
        if not os.lstat(link).st_mode & stat.S_IWUSR:  # the link's mode is the descriptor's
            return None
        stat_result = os.stat(link)
    except OSError:  # it has been closed, or is on some unrelated file system that fails
        return None
    return get_inode_key(stat_result) if stat.S_ISREG(stat_result.st_mode) else None
