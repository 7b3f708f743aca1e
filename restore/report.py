"""The result of a restore or of a dry run."""

from collections.abc import Container

from turnback.restore.history.versions import is_directory
from turnback.restore.plan import Action, ActionKind, Plan


class RestoreReport:
    """Starts with the diagnostics of `plan` and no completed actions.

    `written` and `deleted` map each path to whether it is a directory. A replaced path is in both. They omit the
    descendants of subtrees, which `written_paths` and `removed_paths` include.
    """

    def __init__(self, plan: Plan) -> None:
        self.conflicts = dict(plan.conflicts)
        self.failures = dict(plan.failures)
        self.notes = list(plan.notes)
        self.written: dict[bytes, bool] = {}
        self.deleted: dict[bytes, bool] = {}
        self._updated_directories: set[bytes] = set()
        self._written_descendants: list[bytes] = []
        self._removed_descendants: list[bytes] = []

    @property
    def written_paths(self) -> list[bytes]:
        """The paths that were created or changed."""
        return [*self.written, *self._written_descendants]

    @property
    def removed_paths(self) -> list[bytes]:
        """The paths that were deleted and not replaced."""
        return [*(self.deleted.keys() - self.written.keys()), *self._removed_descendants]

    @property
    def created(self) -> dict[bytes, bool]:
        """`written`, without the existing directories of which only the attributes were set."""
        return {path: self.written[path] for path in self.written if path not in self._updated_directories}

    def add_action(self, action: Action, excluded_paths: Container[bytes] = ()) -> None:
        """Record that `action` is complete, also for the descendants in its subtree other than `excluded_paths`."""
        if action.subtree is not None:
            descendants = self._removed_descendants if action.kind is ActionKind.REMOVE else self._written_descendants
            descendants += [path for path, _ in action.subtree.iter_entries() if path not in excluded_paths]
        self.written.update(filter(None, (action.written, action.replacement)))
        if action.deleted is not None:
            self.deleted[action.deleted.path] = action.deleted.is_directory
        if action.kind is ActionKind.SET_ATTRIBUTES and is_directory(action.expected_version):
            self._updated_directories.add(action.path)


def preview_plan(plan: Plan) -> RestoreReport:
    """Return the report that applying `plan` produces if every action succeeds."""
    report = RestoreReport(plan)
    for action in plan.actions:
        report.add_action(action)
    return report
