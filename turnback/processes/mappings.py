"""Read from /proc which processes can have caused a writeback of mapped pages."""

import os
import re
from collections.abc import Iterable
from typing import NamedTuple

from turnback.locations import is_inside
from turnback.processes import procfs

# Kernel functions, as /proc/PID/wchan names them, in which a thread waits for the writeback of a page.
_PAGE_WAIT_PATTERN = re.compile(rb"folio_wait|wait_on_page|fuse_set_nowrite|fuse_wait_on")


class PageWait(NamedTuple):
    """One wait of a thread for a page. A later wait of the same thread has a higher `switch_count`."""

    pid: int
    thread_id: int
    switch_count: bytes


def find_page_waits(pids: Iterable[int]) -> list[PageWait]:
    """Return the threads of `pids` that wait for a page, which may be of any file."""
    waits = (get_page_wait(pid, int(name)) for pid in pids for name in _list_proc_directory(pid, "task"))
    return [wait for wait in waits if wait is not None]


def get_page_wait(pid: int, thread_id: int) -> PageWait | None:
    """Return the current wait of the thread `thread_id` of `pid`, or None if it does not wait for a page."""
    if not _PAGE_WAIT_PATTERN.search(procfs.read_proc_file(thread_id, "wchan")):
        return None
    status = procfs.read_proc_file(thread_id, "status")
    if procfs.parse_field(status, b"Kthread") == b"1":
        return None
    return PageWait(pid, thread_id, procfs.parse_field(status, b"voluntary_ctxt_switches"))


def read_mapped_inodes(pid: int, device: int) -> set[int]:
    """Return the inodes on `device` of which `pid` has a shared writable mapping. Takes that process's mmap lock."""
    pattern = rb" .w.s \w+ %02x:%02x (\d+) " % (os.major(device), os.minor(device))
    return set(map(int, re.findall(pattern, procfs.read_proc_file(pid, "maps"))))


def read_mappable_inodes(pid: int, mountpoint: str) -> set[int]:
    """Return the inodes under `mountpoint` that `pid` has open with O_RDWR, which a shared writable mapping needs."""
    inodes = set()
    for name in _list_proc_directory(pid, "fd"):
        if is_inside(procfs.read_proc_link(pid, f"fd/{name}"), mountpoint):
            fd_info = procfs.read_proc_file(pid, f"fdinfo/{name}")
            inode = procfs.parse_field(fd_info, b"ino")  # absent before Linux 5.14
            if inode and int(procfs.parse_field(fd_info, b"flags"), 8) & os.O_ACCMODE == os.O_RDWR:
                inodes.add(int(inode))
    return inodes


def _list_proc_directory(pid: int, name: str) -> list[str]:
    try:
        return os.listdir(f"/proc/{pid}/{name}")
    except procfs.UNAVAILABLE_PROCESS_ERRORS:
        return []
