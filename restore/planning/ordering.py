"""Convert targets into actions, in an order that the file system permits."""

import itertools

from turnback.restore.git.ignore import IgnoreRules
from turnback.restore.git.paths import find_git_directory, is_index_refresh
from turnback.restore.history.path_tree import PathNode, PathTree
from turnback.restore.history.subtrees import Effect
from turnback.restore.history.versions import Version, WorkspaceFile, build_version, is_directory
from turnback.restore.plan import Action, ActionKind, Plan, ReportedPath
from turnback.restore.planning.hard_links import HardLinkGroup, build_hard_link_groups, find_modified_external_links
from turnback.restore.planning.renames import TEMPORARY_NAME_PREFIX
from turnback.restore.planning.targets import RestoreTargets
from turnback.restore.reasons import ExternalLinksModified
from turnback.store.linux.paths import iter_ancestors


def build_plan(targets: RestoreTargets) -> Plan:
    """Return the plan that transforms the workspace into `targets`, on which the consistency passes must have run."""
    orderer = _ActionOrderer(targets)
    orderer.add_all_actions()
    reader = targets.history.reader
    is_trivial = not (targets.conflicts or targets.failures) and all(
        (action.kind is ActionKind.RENAME and action.expected_version is None)
        or is_index_refresh(reader, action.path, action.expected_version, action.target_version)
        for action in orderer.actions
    )
    linked_paths = tuple(find_modified_external_links(targets))
    return Plan(
        actions=orderer.actions,
        conflicts={_get_conflict_path(targets, node): reason for node, reason in targets.conflicts.items()},
        failures={targets.tree.get_path(node): reason for node, reason in targets.failures.items()},
        notes=[*targets.notes, ExternalLinksModified(linked_paths)] if linked_paths else targets.notes,
        merged_paths=[targets.tree.get_path(node) for node in targets.merged_nodes],
        ignored_roots=orderer.ignored_roots,
        ignored_problem_roots=orderer.find_ignored_problem_roots(),
        replaced_paths=orderer.replaced_paths,
        undone_record_seqs=_list_undone_records(targets),
        is_trivial=is_trivial,
    )


def _get_conflict_path(targets: RestoreTargets, node: PathNode) -> bytes:
    """An absent node is reported under its last recorded path: later renames moved it without any visible effect."""
    history = targets.history
    if history.get_current_version(node) is None and (recorded_paths := history.list_recorded_paths(node)):
        return recorded_paths[0]
    return targets.tree.get_path(node)


def _list_undone_records(targets: RestoreTargets) -> list[int]:
    excluded_nodes = {*targets.conflicts, *targets.failures, *targets.implicit_directories}
    # Otherwise nodes were skipped only on request, as by --keep-git, and the next `rollback` must get past them.
    if targets.conflicts or targets.failures:
        excluded_nodes |= targets.skipped_nodes
    seqs = [rename.record.seq for rename in targets.reversed_renames]
    for node in targets.first_seqs.keys() - excluded_nodes:
        for transition in filter(targets.scope.is_own, targets.history.get_transitions(node)):
            seqs += [record.seq for record in transition.records]
        if (subtree := targets.history.subtrees.get(node.path)) is not None:
            seqs += subtree.record_seqs
    return seqs


class _ActionOrderer:
    """Appends actions and simulates their effect, so that each one has the paths that are valid when it runs."""

    def __init__(self, targets: RestoreTargets) -> None:
        self.actions: list[Action] = []
        self.ignored_roots: set[bytes] = set()
        self.replaced_paths: list[bytes] = []
        self._targets = targets
        self._history = targets.history
        self._current_tree = PathTree(targets.history.root)
        self._simulated_tree = PathTree(targets.history.root)
        self._simulated_versions: dict[PathNode, Version | None] = {}
        self._temporary_name_numbers = itertools.count()
        self._ignore_rules = IgnoreRules(targets.history.reader, self._find_target_version)

    def add_all_actions(self) -> None:
        targets = self._targets
        groups = sorted(build_hard_link_groups(targets), key=lambda group: group.version.signature.mtime_ns)
        moved_nodes = targets.tree.list_moved_nodes()
        directories = [node for node, version in targets.versions.items() if is_directory(version)]
        subtree_roots = {node for node in directories if node.path in self._history.subtrees}
        self._build_directory_tree({*directories, *filter(targets.get_target_version, moved_nodes)} - subtree_roots)
        # Writes precede removals where possible, because a write may copy blocks from a file that is to be removed.
        blocked_groups = list(filter(self._replaces_directory, groups))
        self._write_groups(list(itertools.filterfalse(self._replaces_directory, groups)))
        self._remove_obsolete_nodes()
        self._write_groups(blocked_groups)
        self._build_directory_tree(subtree_roots)  # after the writes, as `MtimeAllocator` requires
        for node in sorted(moved_nodes, key=targets.tree.get_path):  # the absent nodes remain to be moved
            self._move_to_target(node)
        self._touch_exchanged_nodes(moved_nodes)
        self._set_directory_attributes(directories)
        self._mark_replaced_paths()

    def find_ignored_problem_roots(self) -> dict[bytes, bytes]:
        """Return the root of the ignored tree for each conflict or failure in one, by path. `.git` does not count."""
        roots = {}
        targets = self._targets
        for node in (*targets.conflicts, *targets.failures):
            path = _get_conflict_path(targets, node) if node in targets.conflicts else targets.tree.get_path(node)
            version = self._history.get_current_version(node)
            root = self._ignore_rules.find_ignored_root(path, is_directory=is_directory(version))
            if root is not None and not find_git_directory(path):
                roots[path] = root
        return roots

    def _build_directory_tree(self, nodes: set[PathNode]) -> None:
        """Move `nodes` to their target paths and create the directories among them, parents first."""
        for node in sorted(nodes, key=self._targets.tree.get_path):
            self._move_to_target(node)
            if is_directory(self._targets.get_target_version(node)) and not self._is_simulated_directory(node):
                self._remove_node(node)
                self._attach_subtree(self._add_action(ActionKind.MAKE_DIRECTORY, node), node)

    def _attach_subtree(self, action: Action, node: PathNode) -> None:
        """If `node` is the root of a subtree, make `action` cover its descendants."""
        action.subtree = self._history.subtrees.get(node.path)
        for path, summary in action.subtree.iter_entries() if action.subtree else ():
            summary.is_ignored = self._track_ignored_root(path, is_directory=summary.is_directory)

    def _find_target_version(self, path: bytes) -> Version | None:
        targets = self._targets
        subtrees = self._history.subtrees
        subtree = next(filter(None, map(subtrees.get, iter_ancestors(path))), None) if subtrees else None
        if subtree is None or not targets.options.is_path_selected(subtree.path):
            return targets.get_target_version(targets.tree.get_node(path))
        summary = subtree.find_entry(path) if subtree.effect is Effect.CREATE else None
        return None if summary is None else build_version(self._history.reader.get_pre_image(summary.first_seq))

    def _remove_obsolete_nodes(self) -> None:
        """Remove the deleted nodes and the directories that become files, children first."""
        nodes = [
            node
            for node, version in self._targets.versions.items()
            if version is None or (self._is_simulated_directory(node) and not is_directory(version))
        ]
        for node in sorted(nodes, key=self._simulated_tree.get_path, reverse=True):
            self._remove_node(node)

    def _touch_exchanged_nodes(self, moved_nodes: list[PathNode]) -> None:
        """A node that moves to an occupied path needs new mtimes: outputs may have been built from its predecessor."""
        get_current_version = self._history.get_current_version
        for node in filter(get_current_version, moved_nodes):
            path = self._targets.tree.get_path(node)
            if get_current_version(self._current_tree.get_node(path)) is not None:
                self.actions.append(Action(ActionKind.TOUCH, path))

    def _set_directory_attributes(self, directories: list[PathNode]) -> None:
        """This is done last and children first, because a restored mode may deny access to the directory."""
        targets = self._targets
        for node in sorted(directories, key=targets.tree.get_path, reverse=True):
            if not targets.is_current_version(node, targets.versions[node]):
                current_version = self._history.get_current_version(node)
                action = self._add_action(ActionKind.SET_ATTRIBUTES, node)
                action.expected_version = current_version if is_directory(current_version) else None

    def _mark_replaced_paths(self) -> None:
        """Find the deleted paths that a renamed directory supplies again, although no action writes them."""
        targets = self._targets
        written_paths = {action.written.path for action in self.actions if action.written is not None}
        for action in self.actions if targets.reversed_renames else ():
            if action.deleted is not None and action.deleted.path not in written_paths:
                version = targets.get_target_version(targets.tree.get_node(action.deleted.path))
                if version is not None:
                    action.replacement = ReportedPath(action.deleted.path, is_directory(version))

    def _write_groups(self, groups: list[HardLinkGroup]) -> None:
        # Git objects precede the refs that name them, so that an interrupted restore leaves a valid repository.
        for group in sorted(groups, key=self._is_git_metadata):
            reused_inode = None
            link_source = group.link_source
            if link_source is None:
                link_source = group.members[0]
                self._write_file(link_source, group.version)
            elif (current_version := self._history.get_current_version(link_source)) is not None:
                reused_inode = current_version.signature.inode
                if link_source in group.members and self._needs_attributes(link_source, current_version, group.version):
                    self._add_action(ActionKind.SET_ATTRIBUTES, link_source)
            for node in group.members:
                version = self._get_simulated_version(node)
                if node is not link_source and (version is None or version.signature.inode != reused_inode):
                    self._add_action(ActionKind.LINK, node).source_path = self._simulated_tree.get_path(link_source)

    def _write_file(self, node: PathNode, version: Version) -> None:
        action = self._add_action(ActionKind.WRITE, node)
        source = None if version.content is None else version.content.flattened.source
        if isinstance(source, WorkspaceFile):
            action.source_path = self._simulated_tree.get_path(self._current_tree.get_node(source.path))

    def _needs_attributes(self, node: PathNode, current_version: Version, target_version: Version) -> bool:
        """Return whether a reused inode differs from its target. The mtime counts only for an ignored build output."""
        if current_version.signature.mtime_ns != target_version.signature.mtime_ns and current_version.link_count == 1:
            path = self._targets.tree.get_path(node)
            if not find_git_directory(path) and self._ignore_rules.find_ignored_root(path, is_directory=False):
                return True
        return not self._history.reader.are_versions_equal(target_version, current_version)

    def _is_git_metadata(self, group: HardLinkGroup) -> bool:
        node = group.members[0]
        return self._targets.groups.find_group(node) is not None and b"/objects/" not in self._targets.tree.get_path(
            node
        )

    def _replaces_directory(self, group: HardLinkGroup) -> bool:
        return any(map(self._is_simulated_directory, group.members))

    def _is_simulated_directory(self, node: PathNode) -> bool:
        return is_directory(self._get_simulated_version(node))

    def _get_simulated_version(self, node: PathNode) -> Version | None:
        if node in self._simulated_versions:
            return self._simulated_versions[node]
        return self._history.get_current_version(node)

    def _add_action(self, kind: ActionKind, node: PathNode) -> Action:
        """Append and return an action that gives `node` its target version."""
        path = self._simulated_tree.get_path(node)
        expected_version = self._get_simulated_version(node)
        target_version = self._targets.get_target_version(node)
        written = ReportedPath(path, is_directory(target_version))
        is_ignored = self._track_ignored_root(path, is_directory=written.is_directory)
        action = Action(kind, path, expected_version, target_version, restores_mtime=is_ignored, written=written)
        if expected_version is not None and kind in (ActionKind.WRITE, ActionKind.LINK):
            action.deleted = ReportedPath(node.path, is_directory=False)
            self.replaced_paths.append(node.path)
        self._simulated_versions[node] = target_version
        self.actions.append(action)
        return action

    def _remove_node(self, node: PathNode) -> None:
        version = self._get_simulated_version(node)
        if version is None:
            return
        deleted = ReportedPath(node.path, is_directory(version))
        self._track_ignored_root(node.path, is_directory=deleted.is_directory)
        self.actions.append(Action(ActionKind.REMOVE, self._simulated_tree.get_path(node), version, deleted=deleted))
        self._attach_subtree(self.actions[-1], node)
        self.replaced_paths.append(node.path)
        self._simulated_versions[node] = None

    def _track_ignored_root(self, path: bytes, *, is_directory: bool) -> bool:
        """Return whether `path` is ignored, and if so add its root to `ignored_roots`."""
        ignored_root = self._ignore_rules.find_ignored_root(path, is_directory=is_directory)
        if ignored_root is not None:
            self.ignored_roots.add(ignored_root)
        return ignored_root is not None

    def _move_to_target(self, node: PathNode) -> None:
        """Rename `node` to its target parent and name. That parent must already be at its own target path."""
        tree = self._simulated_tree
        if node is tree.root:
            return
        parent, name = self._targets.tree.get_entry_key(node)
        destination = tree.get_node_at(parent, name)
        if destination is node:
            return
        if self._get_simulated_version(destination) is not None or destination in tree.walk_to_root(node):
            self._rename_node(destination, self._allocate_temporary_node(parent))
        action = self._rename_node(node, tree.get_node_at(parent, name))
        if action.expected_version is not None:
            action.written = ReportedPath(action.path, is_directory(action.expected_version))
            action.deleted = ReportedPath(node.path, is_directory(action.expected_version))

    def _allocate_temporary_node(self, parent: PathNode) -> PathNode:
        """Return a new, absent node with a temporary name in `parent`.

        No two restores use one name. Reusing it would move the earlier restore's node, which may have descendants,
        and whose position must be unchanged for that restore to be reversed.
        """
        last_seq = self._history.reader.transaction.metadata.last_seq
        name = b"%s%d-%d" % (TEMPORARY_NAME_PREFIX, last_seq, next(self._temporary_name_numbers))
        while name in parent.children or self._history.get_current_version(parent.get_child(name)) is not None:
            name += b"-"
        return parent.get_child(name)

    def _rename_node(self, node: PathNode, destination: PathNode) -> Action:
        """Append and return an action that exchanges `node` with the absent node `destination`."""
        tree = self._simulated_tree
        version = self._get_simulated_version(node)
        action = Action(ActionKind.RENAME, tree.get_path(destination), version, source_path=tree.get_path(node))
        self.actions.append(action)
        tree.exchange_nodes(node, destination)
        return action
