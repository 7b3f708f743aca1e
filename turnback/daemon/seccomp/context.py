"""What the parts of the capture share: the daemon, the pause for a restore, and the names of hard links."""

import contextlib
import os
import stat
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Protocol

import trio

from turnback.daemon.seccomp.errors import CallerUnknown, HardLinkIndexExpired, MutationsPaused
from turnback.daemon.seccomp.locator import Entry, WorkspaceLocator, get_inode_key
from turnback.overlayfs.inodes.hard_links import HardLinkIndex
from turnback.store.linux.backing_tree import BackingTree
from turnback.store.records import StepRecord


class CaptureHost(Protocol):
    """What the capture needs from the daemon. The synchronous methods do not block."""

    def get_step_for_thread(self, tid: int) -> StepRecord | None:
        """Return the step for a change by thread `tid`, or None if `load_thread_now` must run first."""

    def get_step_for_threads(self, tids: Sequence[int], *, may_be_outside: bool) -> StepRecord | None:
        """The same for a change that any one of `tids` may make."""

    def mark_active(self) -> None:
        """Note a change that has come with no call."""

    def load_thread_now(self, tid: int) -> None:
        """Read what the other methods need about `tid` from /proc."""

    async def reclaim_space(self, pre_image_bytes: int | None) -> bool:
        """Free space for a pre-image. Return whether any was freed."""


class CallGate:
    """Admits a change by giving it the step to record it in."""

    def __init__(self, host: CaptureHost) -> None:
        self._host = host
        self.resumed: trio.Event | None = None  # not None during a pause
        self._must_wait: Callable[[bytes | None], bool] | None = None  # not None once the pause has been narrowed
        self.is_recorder_shared = True  # False while another thread may be using the recorder

    @contextlib.contextmanager
    def pause_mutations(self) -> Iterator[None]:
        """Admit no change until the block exits."""
        self.resumed = trio.Event()
        try:
            yield
        finally:
            self.resumed.set()
            self.resumed = self._must_wait = None
            self.is_recorder_shared = True

    def narrow_pause(self, must_wait: Callable[[bytes | None], bool]) -> None:
        """For the rest of the pause, admit the changes to paths for which `must_wait` is false."""
        assert self.resumed is not None
        self._must_wait = must_wait
        self.is_recorder_shared = True
        self.resumed.set()
        self.resumed = trio.Event()

    async def wait_until_resumed(self) -> None:
        """Wait until the current pause, if any, ends or is narrowed."""
        if self.resumed is not None:
            await self.resumed.wait()

    def require_admitted(self, paths: Iterable[bytes]) -> None:
        """Raise MutationsPaused if a change to `paths` has to wait."""
        if self.resumed is not None and (self._must_wait is None or any(map(self._must_wait, paths))):
            raise MutationsPaused

    def get_step(self, thread_id: int) -> StepRecord:
        """Return the step for a change by `thread_id`, or raise CallerUnknown."""
        step = self._host.get_step_for_thread(thread_id)
        if step is None:
            raise CallerUnknown(thread_id)
        return step

    def get_shared_step(self, thread_ids: Sequence[int], *, may_be_outside: bool) -> StepRecord:
        """Return the step for a change that any one of `thread_ids` may make, or raise CallerUnknown."""
        step = self._host.get_step_for_threads(thread_ids, may_be_outside=may_be_outside)
        if step is None:
            raise CallerUnknown(*thread_ids)
        return step


class HardLinks:
    """Finds all names of a file. The recorded links are added to the index, so that they cause no new search."""

    def __init__(self, tree: BackingTree, locator: WorkspaceLocator) -> None:
        self._locator = locator
        self._index = HardLinkIndex(tree)
        self._added_paths: dict[int, set[bytes]] = {}
        self._rebuild_lock = trio.Lock()
        self._expiry_count = 0

    @property
    def is_rebuilding(self) -> bool:
        return self._rebuild_lock.locked()

    def add_path(self, inode: int, path: bytes) -> None:
        self._added_paths.setdefault(inode, set()).add(path)

    def is_recorded_link(self, stat_result: os.stat_result) -> bool:
        """Return whether a recorded call has linked the file of `stat_result` into or out of the workspace."""
        is_linked = stat_result.st_nlink > 1 and stat_result.st_dev == self._locator.device
        return is_linked and stat_result.st_ino in self._added_paths

    def mark_expired(self) -> None:
        """Call this after the paths of unknown files have changed."""
        self._index.mark_expired()
        self._added_paths.clear()
        self._expiry_count += 1

    async def rebuild_index(self) -> None:
        async with self._rebuild_lock:
            if self._index.is_expired():
                expiry_count = self._expiry_count
                await self._index.rebuild_index()
                if expiry_count != self._expiry_count:  # the search may have missed what was moved meanwhile
                    self._index.mark_expired()

    def find_names(self, entry: Entry) -> list[Entry]:
        """Return the entries in the workspace of the existing `entry`'s inode, or raise HardLinkIndexExpired."""
        stat_result = entry.stat_result
        assert stat_result is not None
        names = [entry] if entry.is_inside else []
        if stat.S_ISDIR(stat_result.st_mode) or (stat_result.st_nlink <= 1 and not entry.has_unknown_name):
            return names
        if not entry.is_inside and stat_result.st_dev != self._locator.device:
            return names
        paths = {*self._index.get_paths(stat_result.st_ino), *self._added_paths.get(stat_result.st_ino, ())}
        for path in sorted(paths.difference(name.handle.path for name in names)):
            if other_name := self._locator.find_entry(path, get_inode_key(stat_result)):
                names.append(other_name)
        if len(names) < stat_result.st_nlink and self._index.is_expired():
            raise HardLinkIndexExpired
        return names
