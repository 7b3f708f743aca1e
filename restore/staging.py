"""Execute a batch: build all of its files in a staging directory, and then swap them into place together."""

import dataclasses
import os
import stat
from collections.abc import Callable, Sequence

from turnback.restore.errors import ConcurrentModificationError
from turnback.restore.history.versions import Version, is_regular_file
from turnback.restore.plan import Action, ActionKind
from turnback.store.capture.recorder import Recorder
from turnback.store.capture.staging import StagingDirectory
from turnback.store.linux.backing_tree import PathHandle
from turnback.store.linux.files import closing_fd
from turnback.store.linux.locks import is_file_locked
from turnback.store.records import StepRecord


@dataclasses.dataclass
class BatchExecutor:
    """`create_file(handle, action)` builds the result of a WRITE or LINK. `verify_unchanged` raises on a mismatch."""

    recorder: Recorder
    step: StepRecord
    create_file: Callable[[PathHandle, Action], None]
    verify_unchanged: Callable[[PathHandle, Version | None], object]

    def execute_batch(self, actions: Sequence[Action], staging_directory: PathHandle) -> None:
        """Execute all `actions`, or none. Their paths are distinct, and `staging_directory` is absent."""
        actions_by_path = {action.path: action for action in actions}
        os.mkdir(staging_directory.name, stat.S_IRWXU, dir_fd=staging_directory.directory_fd)
        staging = StagingDirectory(self.recorder.tree, staging_directory)
        try:
            self._stage_files(actions, staging)
            self.recorder.swapper.swap_entries(
                self.step,
                staging,
                list(actions_by_path),
                lambda handle: self._verify_member(handle, actions_by_path[handle.path]),
            )
        finally:
            for old_signature, new_signature in staging.delete_directory():
                self.recorder.post_images.record_signature_update(old_signature, new_signature)

    def _stage_files(self, actions: Sequence[Action], staging: StagingDirectory) -> None:
        staged_paths: dict[bytes, bytes] = {}
        for index, action in enumerate(actions):
            if action.kind is not ActionKind.REMOVE:
                handle = staging.get_entry(index)
                link_source = staged_paths.get(action.source_path) if action.kind is ActionKind.LINK else None
                self.create_file(handle, dataclasses.replace(action, source_path=link_source or action.source_path))
                staged_paths[action.path] = handle.path

    def _verify_member(self, handle: PathHandle, action: Action) -> None:
        """A process under the mount, or any process without one, may have opened a database since planning."""
        self.verify_unchanged(handle, action.expected_version)
        if action.requires_lock_check and is_regular_file(action.expected_version):
            with closing_fd(self.recorder.tree.open_file(handle, os.O_RDONLY)) as fd:
                if is_file_locked(fd):
                    raise ConcurrentModificationError(handle.path)
