"""Execute a plan in the backing directory. Every action goes through the recorder, so a restore can be undone."""

import collections
import contextlib
import dataclasses
import functools
import itertools
import logging
import os
import stat
from collections.abc import Callable, Iterator, Sequence

from turnback.restore.errors import ConcurrentModificationError
from turnback.restore.file_builder import FileBuilder
from turnback.restore.history.reader import VersionReader
from turnback.restore.history.subtrees import Effect, Subtree
from turnback.restore.history.versions import Version
from turnback.restore.mtimes import MtimeAllocator
from turnback.restore.plan import Action, ActionGroup, ActionKind, Plan
from turnback.restore.planning.group_reasons import GroupMemberNotRestored
from turnback.restore.planning.renames import TEMPORARY_NAME_PREFIX
from turnback.restore.reasons import (
    ConcurrentModification,
    DependencyFailed,
    Reason,
    StoreReadFailed,
    SystemCallFailed,
)
from turnback.restore.report import RestoreReport
from turnback.restore.staging import BatchExecutor
from turnback.restore.subtrees import SubtreeBuilder, detach_subtree, iter_removals
from turnback.store.capture.errors import CopyRequired
from turnback.store.capture.recorder import EMPTY_RANGE, Recorder
from turnback.store.errors import TurnbackError
from turnback.store.linux.backing_tree import PathHandle
from turnback.store.linux.files import (
    closing_fd,
)
from turnback.store.linux.paths import iter_ancestors, join_path
from turnback.store.linux.syscalls import RENAME_NOREPLACE
from turnback.store.records import StepRecord, get_stat_signature

logger = logging.getLogger(__name__)


def apply_plan(
    plan: Plan, recorder: Recorder, reader: VersionReader, step: StepRecord, report_progress: Callable[[int, int], None]
) -> RestoreReport:
    """Execute `plan` as `step`, calling `report_progress(completed_count, total_count)` before each action.

    A failed action is reported, and so are the later actions that depend on it; all others still run. If an
    action of a consistency group fails, that group is left as it was.
    Nothing else may use `recorder` until this returns. The subtrees of `plan` are empty afterwards.
    """
    return _Applier(plan, recorder, reader, step, report_progress).apply_actions()


def _has_failed_dependency(action: Action, failed_paths: set[bytes]) -> bool:
    paths = [action.path, action.source_path] if action.kind in (ActionKind.RENAME, ActionKind.LINK) else [action.path]
    return any(path in failed_paths or not failed_paths.isdisjoint(iter_ancestors(path)) for path in paths)


def _iter_batches(actions: Sequence[Action]) -> Iterator[list[Action]]:
    """Yield each run of one group's file actions, and every other action alone."""
    for group, run in itertools.groupby(actions, lambda action: action.group if action.changes_one_file else None):
        batch = list(run)
        yield from ([action] for action in batch) if group is None else [batch]


def _select_reported_path(batch: list[Action], error_path: object) -> bytes:
    """An error may name a temporary file or the source of a copy, which the report does not."""
    return next((action.path for action in batch if action.path == error_path), batch[0].path)


class _Applier:
    def __init__(
        self,
        plan: Plan,
        recorder: Recorder,
        reader: VersionReader,
        step: StepRecord,
        report_progress: Callable[[int, int], None],
    ) -> None:
        self._actions = plan.actions
        self._report = RestoreReport(plan)
        self._recorder = recorder
        self._backing_tree = recorder.tree
        self._reader = reader
        self._step = step
        self._temporary_name = b".turnback-%d.tmp" % step.id
        self._logged_temporary_path: bytes | None = None
        subtrees = [action.subtree for action in plan.actions if action.subtree is not None]
        mtimes = MtimeAllocator(mtime_ns for subtree in subtrees for mtime_ns in subtree.iter_file_mtimes())
        self._builder = FileBuilder(recorder, reader, self._report, mtimes)
        self._report_progress = report_progress
        self._completed_count = 0
        self._total_count = len(plan.actions) + sum(subtree.entry_count for subtree in subtrees)
        self._batch_executor = BatchExecutor(recorder, step, self._builder.build_entry, self._verify_unchanged)
        self._failed_paths: set[bytes] = set()
        self._failed_groups: set[ActionGroup] = set()
        # Completed actions that precede the group's batch. They are reported once they can no longer be reversed.
        self._preparatory_actions: dict[ActionGroup, list[Action]] = collections.defaultdict(list)

    def apply_actions(self) -> RestoreReport:
        for batch in _iter_batches(self._actions):
            if (subtree := batch[0].subtree) is None:
                self._apply_batch(batch)
                continue
            apply_subtree = self._remove_subtree if subtree.effect is Effect.REMOVE else self._create_subtree
            apply_subtree(batch[0], subtree)
            subtree.listings.clear()  # frees memory for the reply
        for action in itertools.chain.from_iterable(self._preparatory_actions.values()):
            self._report.add_action(action)
        return self._report

    def _advance_progress(self, count: int) -> None:
        self._report_progress(self._completed_count, self._total_count)
        self._completed_count += count

    def _apply_batch(self, batch: list[Action]) -> None:
        self._advance_progress(len(batch))
        if batch[0].group in self._failed_groups:
            self._mark_failed(batch)
        elif problem := self._try_batch(batch, self._execute_batch):
            self._report_problem(batch, *problem)
        else:
            self._report_success(batch)

    def _remove_subtree(self, action: Action, subtree: Subtree) -> None:
        """Move `subtree` into the store. If that is impossible, or it has changed, remove its entries one by one."""

        def detach_root(_batch: list[Action]) -> None:
            with self._open_parent(action.path) as handle:
                self._verify_unchanged(handle, action.expected_version)
                if not detach_subtree(self._recorder, self._step, handle, subtree):
                    raise ConcurrentModificationError(action.path)

        for removal in iter_removals(subtree, large_files=True):  # each becomes a blob
            self._apply_batch([removal])
        if self._try_batch([action], detach_root) is None:
            self._advance_progress(subtree.entry_count + 1)
            self._report.add_action(action, self._report.deleted)
            return
        for removal in itertools.chain(
            iter_removals(subtree, large_files=False), [dataclasses.replace(action, subtree=None)]
        ):
            self._apply_batch([removal])

    def _create_subtree(self, action: Action, subtree: Subtree) -> None:
        builder = SubtreeBuilder(self._recorder, self._reader, self._builder, subtree, self._advance_progress)

        def create_root(_batch: list[Action]) -> None:
            with self._open_parent(action.path) as handle:
                builder.create_subtree(self._step, handle)

        self._advance_progress(1)
        self._logged_temporary_path = None  # the builder logs its own
        if problem := self._try_batch([action], create_root):
            self._report_problem([action], *problem)
            self._report.failures |= {path: DependencyFailed() for path, _ in subtree.iter_entries()}
        else:
            self._report.add_action(action, builder.missing_paths)
            self._report.failures |= builder.missing_paths

    def _execute_batch(self, batch: list[Action]) -> None:
        if len(batch) > 1 or batch[0].requires_lock_check:
            with self._open_parent(batch[0].path) as handle:
                self._batch_executor.execute_batch(batch, self._log_temporary_entry(handle))
        else:
            self._retry_after_copy(functools.partial(self._execute_action, batch[0]))

    def _try_batch(self, batch: list[Action], execute: Callable[[list[Action]], None]) -> tuple[bytes, Reason] | None:
        """Call `execute(batch)`. If it fails, return the path that caused that, and the reason."""
        first_action = batch[0]
        logger.debug("restore step %d: %s %r", self._step.id, first_action.kind, first_action.path)
        for action in batch if self._failed_paths else ():
            if _has_failed_dependency(action, self._failed_paths):
                return action.path, DependencyFailed()
        try:
            execute(batch)
        except ConcurrentModificationError as error:
            return _select_reported_path(batch, error.path), ConcurrentModification()
        except OSError as error:
            return _select_reported_path(batch, error.filename), SystemCallFailed(error)
        except TurnbackError as error:
            return first_action.path, StoreReadFailed(error)
        return None

    def _report_success(self, batch: list[Action]) -> None:
        action = batch[0]
        if action.group is not None and action.kind in (ActionKind.MAKE_DIRECTORY, ActionKind.RENAME):
            self._preparatory_actions[action.group].append(action)
            return
        earlier_actions = [] if action.group is None else self._preparatory_actions.pop(action.group, [])
        for completed_action in [*earlier_actions, *batch]:
            self._report.add_action(completed_action)

    def _report_problem(self, batch: list[Action], path: bytes, reason: Reason) -> None:
        self._mark_failed(batch)
        reasons = self._report.conflicts if isinstance(reason, ConcurrentModification) else self._report.failures
        action = batch[0]
        # A group is valid without the removals of directories and the attributes, which follow its batch.
        is_required = action.changes_one_file or action.kind in (ActionKind.MAKE_DIRECTORY, ActionKind.RENAME)
        if action.group is not None and is_required:
            self._failed_groups.add(action.group)
            self._reverse_preparatory_actions(action.group)
            for failed_action in batch:
                self._report.failures.pop(failed_action.path, None)  # MetadataNotRestored no longer holds
            if path != action.group.path:
                path, reason = action.group.path, GroupMemberNotRestored(path, reason)
        reasons.setdefault(path, reason)

    def _mark_failed(self, actions: list[Action]) -> None:
        self._failed_paths.update(action.path for action in actions)
        self._failed_paths.update(action.source_path for action in actions if action.kind is ActionKind.RENAME)

    def _reverse_preparatory_actions(self, group: ActionGroup) -> None:
        """Remove the directories and reverse the renames of the failed `group`, as far as that is possible."""
        # Reversing a rename would not bring back the entry that was moved out of its way.
        if any(TEMPORARY_NAME_PREFIX in action.path for action in self._actions):
            return
        actions = self._preparatory_actions[group]
        while actions:
            action = actions[-1]
            if action.kind is ActionKind.RENAME:
                inverse = dataclasses.replace(action, path=action.source_path, source_path=action.path)
            else:
                inverse = Action(ActionKind.REMOVE, action.path, self._reader.get_current_version(action.path))
            try:
                self._execute_action(inverse)
            except (OSError, TurnbackError) as error:
                logger.warning("reversing %s of %r failed: %s", action.kind, action.path, error)
                return
            self._mark_failed([actions.pop()])

    def _retry_after_copy(self, operation: Callable[[], None]) -> None:
        """Call `operation`, and make any copy of a large pre-image that it requires on this thread."""
        while True:
            try:
                return operation()
            except CopyRequired as error:
                self._recorder.copy_cache.make_copy(error.copy_id)

    def _execute_action(self, action: Action) -> None:
        match action.kind:
            case ActionKind.MAKE_DIRECTORY:
                self._make_directory(action)
            case ActionKind.RENAME:
                self._rename_entry(action)
            case ActionKind.REMOVE:
                self._remove_entry(action)
            case ActionKind.WRITE | ActionKind.LINK:
                self._replace_entry(action)
            case ActionKind.SET_ATTRIBUTES:
                self._set_attributes(action)
            case ActionKind.TOUCH:
                self._builder.touch_files(action.path)

    def _open_parent(self, path: bytes) -> contextlib.AbstractContextManager[PathHandle]:
        return self._backing_tree.open_parent(path, stat.S_IRWXU)

    def _verify_unchanged(self, handle: PathHandle, expected_version: Version | None) -> os.stat_result | None:
        """Return the stat result of `handle`, or raise ConcurrentModificationError if it is not `expected_version`.

        The mount defers writes during a restore, but out-of-band writes continue.
        """
        stat_result = handle.lstat()
        expected_signature = None if expected_version is None else expected_version.signature
        actual_signature = None if stat_result is None else get_stat_signature(stat_result)
        if not self._recorder.post_images.is_same_state(expected_signature, actual_signature):
            raise ConcurrentModificationError(handle.path)
        return stat_result

    def _make_directory(self, action: Action) -> None:
        with self._open_parent(action.path) as handle:
            create_callback = functools.partial(os.mkdir, handle.name, stat.S_IRWXU, dir_fd=handle.directory_fd)
            self._recorder.create_entry(self._step, handle, create_callback)

    def _rename_entry(self, action: Action) -> None:
        version = action.expected_version
        if version is None:
            self._recorder.exchange_absent_paths(self._step, action.source_path, action.path)
            return
        with (
            self._open_parent(action.source_path) as source,
            self._open_parent(action.path) as target,
            closing_fd(source.open_path_fd()) as path_fd,
        ):
            self._verify_unchanged(source, version)
            # Renaming a directory rewrites its `..` entry, which requires write permission.
            with self._backing_tree.grant_permissions(path_fd, stat.S_IWUSR if version.signature.is_directory else 0):
                self._recorder.rename_entry(self._step, source, target, RENAME_NOREPLACE, force_exchange=True)

    def _remove_entry(self, action: Action) -> None:
        with self._open_parent(action.path) as handle:
            if handle.lstat() is None:
                return
            if stat_result := self._verify_unchanged(handle, action.expected_version):
                self._recorder.remove_entry(self._step, handle, stat_result)

    def _set_attributes(self, action: Action) -> None:
        with self._open_parent(action.path) as handle:
            # A directory that this restore created has no expected version.
            expected_version = action.expected_version
            stat_result = self._verify_unchanged(handle, expected_version) if expected_version else handle.lstat()
            if stat_result is None:
                raise ConcurrentModificationError(action.path)
            version = action.target_version
            assert version is not None
            mtime_ns = version.signature.mtime_ns if action.restores_mtime else None
            operation = functools.partial(self._builder.apply_metadata, handle, version, mtime_ns, action.path)
            self._recorder.modify_inode(self._step, [handle], stat_result, EMPTY_RANGE, operation)

    def _replace_entry(self, action: Action) -> None:
        """Build the file under a temporary name in the same directory, then rename it over `action.path`."""
        with self._open_parent(action.path) as handle, self._reserve_temporary_file(handle) as temporary_file:
            self._builder.build_entry(temporary_file, action)
            # Retrying here, and not the whole action, avoids building the temporary file twice.
            self._retry_after_copy(functools.partial(self._install_temporary_file, handle, action.expected_version))

    def _log_temporary_entry(self, sibling: PathHandle) -> PathHandle:
        """Return a handle for an entry to create next to `sibling`, which crash recovery deletes."""
        path = join_path(sibling.path.rpartition(b"/")[0], self._temporary_name)
        if path != self._logged_temporary_path:
            self._recorder.log_temporary_file(path)
            self._logged_temporary_path = path
        return PathHandle(sibling.directory_fd, self._temporary_name, path)

    @contextlib.contextmanager
    def _reserve_temporary_file(self, sibling: PathHandle) -> Iterator[PathHandle]:
        """Yield a handle for a file to create next to `sibling`. After an error or a crash, the file is deleted."""
        temporary_file = self._log_temporary_entry(sibling)
        try:
            yield temporary_file
        except BaseException:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(self._temporary_name, dir_fd=sibling.directory_fd)
            raise

    def _install_temporary_file(self, handle: PathHandle, expected_version: Version | None) -> None:
        self._verify_unchanged(handle, expected_version)
        self._recorder.install_temporary_file(self._step, self._temporary_name, handle)
