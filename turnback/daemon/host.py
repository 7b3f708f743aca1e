"""What a capture needs from the daemon: the step of each mutation, and disk space."""

from collections.abc import Sequence

import trio

from turnback.daemon.attribution import Attribution
from turnback.daemon.locks import DaemonLocks
from turnback.daemon.nesting import NestedMounts
from turnback.daemon.trash import TrashForwarder
from turnback.service import disk_space
from turnback.service.workspace import OpenWorkspace
from turnback.store.records import StepRecord

_UNKNOWN_CALLER = (None, "")


class ActivityFlag:
    """Set by each mutation and boundary. Background work waits for it, so an idle daemon never wakes up."""

    def __init__(self) -> None:
        self.is_active = False
        self._event = trio.Event()

    def mark_active(self) -> None:
        self.is_active = True
        self._event.set()

    def clear(self) -> None:
        self.is_active = False
        self._event = trio.Event()

    async def wait(self) -> None:
        await self._event.wait()


class DaemonHost:
    """Implements `overlayfs.operations.context.MountHost` and `seccomp.context.CaptureHost`."""

    def __init__(
        self,
        workspace: OpenWorkspace,
        attribution: Attribution,
        locks: DaemonLocks,
        activity: ActivityFlag,
        nested_mounts: NestedMounts,
        trash: TrashForwarder,
    ) -> None:
        self._workspace = workspace
        self._recorder = workspace.recorder
        self._attribution = attribution
        self._locks = locks
        self._activity = activity
        self._nested_mounts = nested_mounts
        self._trash = trash
        self._reclaim_count = 0

    def get_step_for_thread(self, tid: int) -> StepRecord | None:
        if not self._activity.is_active:
            self._activity.mark_active()
        caller_tid = self._forward_caller(tid) if self._nested_mounts.is_nested else tid
        step, program = self._attribution.stable_callers.get(caller_tid, _UNKNOWN_CALLER)
        if step is None or step.end_seq:
            step = self._attribution.get_step_for_thread(caller_tid)
            if step is None:
                self._nested_mounts.load_outer_daemons()
                caller_tid = self._forward_caller(tid)
                if self._attribution.try_load_thread(caller_tid):
                    step = self._attribution.get_step_for_thread(caller_tid)
            program = self._attribution.get_program(caller_tid)
        self._recorder.set_program(program)
        return step

    def get_step_for_threads(self, tids: Sequence[int], *, may_be_outside: bool) -> StepRecord | None:
        self._activity.mark_active()
        self._recorder.set_program(self._attribution.get_program(tids[0]))
        return self._attribution.get_step_for_threads(tids, may_be_outside=may_be_outside)

    def load_thread_now(self, tid: int) -> None:
        self._attribution.load_thread_now(tid)

    def mark_active(self) -> None:
        self._activity.mark_active()

    async def load_thread(self, tid: int) -> None:
        await self._attribution.load_thread(self._nested_mounts.resolve_caller(tid))

    def get_step_for_mapping(self, inode: int) -> StepRecord | None:
        self._activity.mark_active()
        self._nested_mounts.publish_caller(0)
        self._recorder.set_program("")
        return self._attribution.get_step_for_mapping(inode)

    async def load_mapping_writers(self, inode: int) -> None:
        await self._attribution.load_mapping_writers(inode)

    def record_resize(self, inode: int, tid: int) -> None:
        self._attribution.record_resize(inode, tid)

    def prepare_rename(self, step: StepRecord, target_path: bytes) -> None:
        self._trash.prepare_rename(step, target_path)

    async def reclaim_space(self, pre_image_bytes: int | None) -> bool:
        initial_count = self._reclaim_count
        async with self._locks.database:
            if self._reclaim_count > initial_count:  # another request reclaimed space while this one waited
                return True
            self._recorder.flush()
            has_reclaimed = await trio.to_thread.run_sync(disk_space.reclaim_space, self._workspace, pre_image_bytes)
            if has_reclaimed:
                self._reclaim_count += 1
            return has_reclaimed

    def _forward_caller(self, tid: int) -> int:
        """Return the thread for which `tid` makes its request, and publish that to the inner daemons."""
        caller_tid = self._nested_mounts.resolve_caller(tid)
        self._nested_mounts.publish_caller(caller_tid)
        return caller_tid
