"""The state that the planning passes share, and the first pass: a target version or a conflict for each node."""

import itertools

from turnback.restore.diff.merge import revert_change
from turnback.restore.history.groups import ConsistencyGroup, GroupIndex
from turnback.restore.history.path_history import PathHistory, RenameEvent, Transition
from turnback.restore.history.path_tree import PathNode, PathTree
from turnback.restore.history.reader import log_read_error
from turnback.restore.history.versions import Version
from turnback.restore.planning.scope import PlanOptions, RestoreScope
from turnback.restore.reasons import AmbiguousOwner, ChangedAfterwards, MergeFailed, Reason, SystemCallFailed


class RestoreTargets:
    """The position and version that each node should have after the restore. Initially, the current workspace."""

    def __init__(self, history: PathHistory, scope: RestoreScope, options: PlanOptions) -> None:
        self.history = history
        self.scope = scope
        self.options = options
        self.tree = PathTree(history.root)
        self.groups = GroupIndex(history, self.tree, ())  # replaced by `resolve_groups`, once `tree` is final
        self.skipped_groups: set[ConsistencyGroup] = set()
        self.versions: dict[PathNode, Version | None] = {}  # None deletes the node; an omitted node is not modified
        self.conflicts: dict[PathNode, Reason] = {}
        self.failures: dict[PathNode, Reason] = {}
        self.notes: list[Reason] = []
        self.first_seqs: dict[PathNode, int] = {}  # the scope's first record, for each node that it changed
        self.merged_nodes: set[PathNode] = set()
        self.implicit_directories: set[PathNode] = set()  # see `RestoreScope.implicit_directory_seqs`
        self.skipped_nodes: set[PathNode] = set()  # not restored, for a reason that is reported on another node
        self.reversed_renames: list[RenameEvent] = []
        # Nodes that `tree` does not return to the path at which the scope changed them, with the seq of that change.
        self.displaced_nodes: dict[PathNode, int] = {}

    def get_target_version(self, node: PathNode) -> Version | None:
        """Return the version that `node` will have: its target if it has one, otherwise its current version."""
        return self.versions[node] if node in self.versions else self.history.get_current_version(node)

    def is_current_version(self, node: PathNode, version: Version | None) -> bool:
        """Return whether `node` already has `version` in the workspace."""
        return self.history.reader.are_versions_equal(version, self.history.get_current_version(node))

    def discard_target(self, node: PathNode) -> None:
        """Leave `node` at its current version, without reporting it."""
        self.versions.pop(node, None)
        self.merged_nodes.discard(node)

    def skip_node(self, node: PathNode) -> None:
        """Leave `node` at its current version, because of a conflict or failure that the caller reports elsewhere."""
        self.discard_target(node)
        self.skipped_nodes.add(node)

    def add_conflict(self, node: PathNode, reason: Reason) -> None:
        """Leave `node` at its current version, and report a conflict."""
        self.discard_target(node)
        self.conflicts[node] = reason

    def add_failure(self, node: PathNode, reason: Reason) -> None:
        """Leave `node` at its current version, and report a failure."""
        self.discard_target(node)
        self.failures[node] = reason

    def skip_group(self, group: ConsistencyGroup) -> None:
        """Leave every member of `group` at its current version, and drop the members' own conflicts and failures."""
        self.skipped_groups.add(group)
        for node in group.nodes:
            self.skip_node(node)
            self.conflicts.pop(node, None)
            self.failures.pop(node, None)

    def add_group_conflict(self, group: ConsistencyGroup, reason: Reason) -> None:
        """Skip `group`, and report one conflict for it."""
        self.skip_group(group)
        self.conflicts[group.primary_root] = reason

    def add_group_failure(self, group: ConsistencyGroup, reason: Reason) -> None:
        """Skip `group`, and report one failure for it."""
        self.skip_group(group)
        self.failures[group.primary_root] = reason


def resolve_targets(targets: RestoreTargets) -> None:
    """Pass: decide the outcome of each node that the scope changed, from that node's history alone."""
    for node, records in targets.history.records_by_node.items():
        if any(record.step_id in targets.scope.steps for record in records):
            try:
                _resolve_target(targets, node)
            except OSError as error:
                log_read_error(f"planning the restore of {node.path!r}", error)
                targets.add_failure(node, SystemCallFailed(error))


def fail_unavailable_targets(targets: RestoreTargets) -> None:
    """Pass: report a failure for each node whose target version cannot be recreated."""
    for node, version in list(targets.versions.items()):
        reason = None if version is None else version.missing_reason
        if reason is not None and not targets.is_current_version(node, version):
            targets.add_failure(node, reason)


def _resolve_target(targets: RestoreTargets, node: PathNode) -> None:
    scope = targets.scope
    in_scope = list(itertools.filterfalse(scope.is_foreign, targets.history.get_transitions(node)))
    if not in_scope:
        return
    targets.first_seqs[node] = in_scope[0].seq
    if all(transition.seq in scope.implicit_directory_seqs for transition in in_scope):
        targets.implicit_directories.add(node)
    net_transitions = scope.compute_net_transitions(targets.history, node, in_scope[0].seq)
    if not net_transitions:
        # This equals the current version, but it may belong to a different hard link group.
        targets.versions[node] = in_scope[0].before
        return
    net_transitions = list(itertools.dropwhile(scope.is_foreign, net_transitions))
    if not net_transitions:
        return
    if all(map(scope.is_own, net_transitions)):
        targets.versions[node] = net_transitions[0].before
    else:
        _resolve_shared_node(targets, node, net_transitions)


def _resolve_shared_node(targets: RestoreTargets, node: PathNode, net_transitions: list[Transition]) -> None:
    """Merge, overwrite or report a node of which not every net transition is the scope's own."""
    options = targets.options
    # Without --merge too, the merge result shows whether another actor has already reverted the scope's change.
    merged_version = _merge_transitions(targets, net_transitions) if options.merge or not options.force else None
    if merged_version is not None and targets.is_current_version(node, merged_version):
        return
    if merged_version is not None and options.merge:
        targets.versions[node] = merged_version
        targets.merged_nodes.add(node)
    elif options.force:
        targets.versions[node] = net_transitions[0].before
    else:
        targets.add_conflict(node, _build_conflict(targets, net_transitions, is_mergeable=merged_version is not None))


def _build_conflict(targets: RestoreTargets, net_transitions: list[Transition], *, is_mergeable: bool) -> Reason:
    conflicting_transition = next(itertools.filterfalse(targets.scope.is_own, reversed(net_transitions)))
    if targets.scope.is_ambiguous(conflicting_transition):
        return AmbiguousOwner()
    actor = targets.history.get_actor(conflicting_transition.step_id)
    if targets.options.merge:
        return MergeFailed(actor)
    return ChangedAfterwards(actor, is_mergeable=is_mergeable)


def _merge_transitions(targets: RestoreTargets, net_transitions: list[Transition]) -> Version | None:
    """Return the last version with each run of own transitions reverted, or None if they cannot be merged."""
    if any(map(targets.scope.is_ambiguous, net_transitions)):
        return None
    own_runs = [list(run) for is_own, run in itertools.groupby(net_transitions, targets.scope.is_own) if is_own]
    version = net_transitions[-1].after
    for run in reversed(own_runs):
        version = revert_change(targets.history.reader, run[0].before, run[-1].after, version)
    return version
