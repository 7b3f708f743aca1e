"""The interface of a format's rule for restoring its consistency groups. `planning.groups` runs the rules."""

import abc
from typing import ClassVar

from turnback.restore.history.groups import ConsistencyGroup, GroupFormat
from turnback.restore.history.path_tree import PathNode
from turnback.restore.planning.group_reasons import GroupMemberNotRestored
from turnback.restore.planning.targets import RestoreTargets


class GroupRule(GroupFormat):
    """Recognises the groups of one format, and decides their outcome."""

    is_repository: ClassVar[bool] = True  # `--keep-git` skips the group
    allows_force: ClassVar[bool] = False  # `--force` discards other actors' later changes to the group

    @abc.abstractmethod
    def has_significant_changes(self, targets: RestoreTargets, group: ConsistencyGroup) -> bool:
        """Return whether the scope changed more of `group` than a read-only command of its tool does."""

    @abc.abstractmethod
    def resolve_group(self, targets: RestoreTargets, group: ConsistencyGroup) -> None:
        """Replace the per-node outcomes of `group`, which the scope changed and the options select as a whole.

        Either leave targets that form a valid state, or call `add_group_conflict` or `add_group_failure`.
        """

    def is_independent(self, targets: RestoreTargets, group: ConsistencyGroup, node: PathNode) -> bool:
        """Return whether `group` is valid whether or not its member `node` is restored, as for a git hook.

        If any other member cannot be restored, at planning or while applying, none is.
        """
        return False

    def forbids_stale_descriptors(self, targets: RestoreTargets, group: ConsistencyGroup) -> bool:
        """Return whether a process that keeps using a replaced member of `group` could corrupt the restored ones."""
        return False


def get_rule(group: ConsistencyGroup) -> GroupRule:
    """Return the rule that recognised `group`."""
    assert isinstance(group.format, GroupRule)
    return group.format


def report_member_problem(targets: RestoreTargets, group: ConsistencyGroup, member: PathNode) -> None:
    """Skip `group`, and move the conflict or failure of `member` to its primary root."""
    is_failure = member in targets.failures
    reason = (targets.failures if is_failure else targets.conflicts).pop(member)
    if member is not group.primary_root:
        reason = GroupMemberNotRestored(targets.tree.get_path(member), reason)
    (targets.add_group_failure if is_failure else targets.add_group_conflict)(group, reason)
