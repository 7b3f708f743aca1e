"""Decide which mutations wait for a restore. Planning is optimistic: it is repeated if its paths changed meanwhile."""

from collections.abc import Callable, Set

import trio

from turnback.processes.file_uses import has_lock_on_mount
lazy from turnback.restore.footprint import Footprint

type MutationFilter = Callable[[bytes | None], bool]

# After this many outdated plans, all mutations wait, so that the restore terminates.
_MAX_OPTIMISTIC_ATTEMPTS = 2
_TRANSACTION_TIMEOUT_SECONDS = 5
_TRANSACTION_POLL_SECONDS = 0.01


class PlanOutdatedError(Exception):
    """A path of the plan was changed during planning. Nothing has been restored."""


class RestoreIsolation:
    """The state of one restore over all of its attempts. Only the event loop uses it.

    `narrow_pause(must_wait)` makes the current pause defer only the mutations of paths for which `must_wait` is true.
    The path None stands for a file that has no name.
    """

    def __init__(self, narrow_pause: Callable[[MutationFilter], None]) -> None:
        self._narrow_pause = narrow_pause
        self._attempt_count = 0
        self._changed_paths: set[bytes] = set()
        self._footprint: Footprint | tuple[()] = ()

    def begin_planning(self) -> None:
        """Admit mutations, except to the paths of an outdated plan. The history has been read up to now."""
        self._attempt_count += 1
        self._changed_paths.clear()
        if self._attempt_count <= _MAX_OPTIMISTIC_ATTEMPTS:
            self._narrow_pause(self._must_wait_for_planning)

    def end_planning(self, footprint: Footprint) -> None:
        """Defer the mutations within `footprint`. Raise PlanOutdatedError if one has already been admitted."""
        self._footprint = footprint
        if any(path in footprint for path in self._changed_paths):
            raise PlanOutdatedError
        # A file without a name may be one that the restore has just replaced.
        self._narrow_pause(lambda path: path is None or path in footprint)

    def _must_wait_for_planning(self, path: bytes | None) -> bool:
        if path is None:
            return False
        if path in self._footprint:
            return True
        self._changed_paths.add(path)
        return False


async def wait_for_stale_transactions(mount_device: int, replaced_inodes: Set[int]) -> None:
    """Wait until the replaced databases are unlocked. SQLite holds its lock from before it checks for a replacement."""
    if not replaced_inodes:
        return
    with trio.move_on_after(_TRANSACTION_TIMEOUT_SECONDS):
        while await trio.to_thread.run_sync(has_lock_on_mount, mount_device, replaced_inodes):
            await trio.sleep(_TRANSACTION_POLL_SECONDS)
