"""Notice promptly when calls have returned and files are closed: a later change by anyone else is out-of-band."""

import contextlib
import logging
import os
import time
from collections.abc import Callable, Iterator

import trio

from turnback.daemon.seccomp import writers
from turnback.daemon.seccomp.context import CaptureHost
from turnback.daemon.seccomp.errors import CallerUnreadableError, MissingParentError, MutationsPaused, PathBusy
from turnback.daemon.seccomp.locator import get_inode_key
from turnback.daemon.seccomp.open_files import OpenFile
from turnback.daemon.seccomp.operation import CaptureContext
from turnback.daemon.seccomp.outside_writers import OutsideWriterDetector
from turnback.daemon.seccomp.resolver import PathResolver
from turnback.daemon.seccomp.retry import RetryResolver
from turnback.store.capture.errors import WouldBlock
from turnback.store.linux.files import NOT_FOUND_ERRNOS, suppress_os_errors
from turnback.store.linux.syscalls import AT_FDCWD

logger = logging.getLogger(__name__)

# After a call, checks start at the shortest interval, which doubles while a file stays open.
_MIN_INTERVAL_SECONDS = 0.001
_MAX_INTERVAL_SECONDS = 0.25
_INTERVAL_PER_CHECK_SECOND = 4  # so that many open files take at most a fifth of the time
_CALL_TIMEOUT_SECONDS = 10


class ChangeTracker:
    def __init__(
        self, context: CaptureContext, host: CaptureHost, resolver: PathResolver, retries: RetryResolver
    ) -> None:
        self._context = context
        self._host = host
        self._resolver = resolver
        self._retries = retries
        self._wakeup = trio.Event()
        self._withdrawal_count = 0
        self._saving_files: set[OpenFile] = set()
        self._outside_writers = OutsideWriterDetector(context.open_files)

    def close(self) -> None:
        self._outside_writers.close()

    def schedule_check(self) -> None:
        """Have `run_checks` run again soon."""
        self._wakeup.set()

    async def run_checks(self) -> None:
        """Run until cancelled. With no pending call and no open file, this does not wake up."""
        context = self._context
        interval = _MIN_INTERVAL_SECONDS
        async with trio.open_nursery() as nursery:
            while True:
                is_idle = not context.pending_calls.by_thread and not context.open_files.by_inode
                with trio.move_on_after(_MAX_INTERVAL_SECONDS if is_idle else interval):
                    await self._wakeup.wait()
                if not self._wakeup.is_set() and (is_idle or interval == _MAX_INTERVAL_SECONDS):
                    context.locator.clear_cache()  # its descriptors would keep mounts busy
                    if is_idle:
                        await self._wakeup.wait()
                interval = _MIN_INTERVAL_SECONDS if self._wakeup.is_set() else min(2 * interval, _MAX_INTERVAL_SECONDS)
                self._wakeup = trio.Event()
                start_time = time.monotonic()
                self.check_changes()
                check_seconds = time.monotonic() - start_time
                for file in self._list_unsaved_files():
                    self._saving_files.add(file)
                    nursery.start_soon(self._save_in_background, file)
                await trio.sleep(_INTERVAL_PER_CHECK_SECOND * check_seconds)

    def check_changes(self, *, is_thorough: bool = False) -> None:
        """Set the post-images of the calls that have returned and of all open files, and log them."""
        context = self._context
        if not context.gate.is_recorder_shared:
            return
        open_files = context.open_files
        write_count = open_files.write_count
        context.pending_calls.finish_returned_calls()
        with suppress_os_errors("checking the open files"):
            self._outside_writers.process_events()
            open_files.check_files(list(open_files.by_inode.values()), is_thorough=is_thorough)
            self._outside_writers.update_watches(is_thorough=is_thorough)
        context.snapshots.drop_expired()
        context.recorder.flush()
        if open_files.write_count != write_count:
            self._host.mark_active()

    async def synchronize(self) -> None:
        """Wait for the calls that are pending now, and check the open files."""
        pending_calls = self._context.pending_calls
        initial_calls = list(pending_calls.by_thread.values())
        with trio.move_on_after(_CALL_TIMEOUT_SECONDS):
            while initial_calls:
                if self._context.gate.is_recorder_shared:
                    pending_calls.finish_returned_calls()
                if initial_calls := [call for call in pending_calls.by_thread.values() if call in initial_calls]:
                    await self._retries.resolve_cause(PathBusy())
        self.check_changes(is_thorough=True)

    @contextlib.contextmanager
    def withdraw_unchanged_files(self) -> Iterator[None]:
        """Keep the pre-images of the open files that have not been written only in memory, until the block exits."""
        self._withdrawal_count += 1
        try:
            if self._context.gate.is_recorder_shared:
                self._context.open_files.withdraw_unchanged_files()
            yield
        finally:
            self._withdrawal_count -= 1
            self.schedule_check()

    async def save_open_files(self) -> None:
        """Save each open file whose step has ended."""
        for file in [file for file in self._context.open_files.by_inode.values() if file.needs_saving]:
            await self._save_file(file)
        self.schedule_check()

    async def add_inherited_files(self, shim_pid: int) -> None:
        """Save the files that the descendants of `shim_pid` have open or mapped for writing."""
        for pid in writers.list_descendants(shim_pid):
            references = [(fd, b"") for fd, _ in writers.iter_writable_descriptors(pid)]
            references += [(AT_FDCWD, path) for path in writers.read_shared_mappings(pid).values()]
            for fd, path in references:
                with contextlib.suppress(CallerUnreadableError, MissingParentError):
                    await self._retry_operation(lambda: self._add_inherited_file(pid, fd, path))  # noqa: B023
        await self.save_open_files()

    def _add_inherited_file(self, pid: int, fd: int, path: bytes) -> None:
        context = self._context
        entry = self._resolver.resolve_path(pid, fd, path, follow_symlink=False)
        if entry is None or entry.stat_result is None or not (names := context.hard_links.find_names(entry)):
            return
        inode_key = get_inode_key(entry.stat_result)
        new_file = OpenFile(writers.FileWriters(inode_key, [pid]), {name.handle.path: name for name in names})
        file = context.open_files.by_inode.setdefault(inode_key, new_file)
        file.writers.add_thread(pid, is_mappable=True)
        file.writers.was_mapped = True
        file.writers.open_count = None
        file.step = None

    def _list_unsaved_files(self) -> list[OpenFile]:
        if self._withdrawal_count or self._context.gate.resumed is not None:
            return []
        files = self._context.open_files.by_inode.values()
        return [file for file in files if file.needs_saving and file not in self._saving_files]

    async def _save_in_background(self, file: OpenFile) -> None:
        if not await self._save_file(file):
            await trio.sleep(_MAX_INTERVAL_SECONDS)
        self._saving_files.discard(file)

    async def _save_file(self, file: OpenFile) -> bool:
        """Return whether `file` needs no further attempt. After a failure its writes stay in its earlier records."""
        context = self._context

        def save_if_needed() -> None:
            if not context.gate.is_recorder_shared:
                raise MutationsPaused
            if context.open_files.by_inode.get(file.inode_key) is file and file.needs_saving:
                context.pending_calls.require_no_overlap(file.describe_call())
                context.open_files.save_for_writers(file)

        with suppress_os_errors(f"saving the open file {os.fsdecode(file.handle.path)!r}", *NOT_FOUND_ERRNOS):
            await self._retry_operation(save_if_needed)
            return True
        return False

    async def _retry_operation(self, operation: Callable[[], None]) -> None:
        while True:
            try:
                return operation()
            except WouldBlock as error:
                cause = error
            await self._retries.resolve_cause(cause)
