"""Find consistency groups: sets of files that are valid only together, such as a repository or a database."""

import abc
import dataclasses
import functools
from collections.abc import Iterator, Sequence

from turnback.restore.history.path_history import PathHistory
from turnback.restore.history.path_tree import PathNode, PathTree
from turnback.restore.history.versions import Version, is_directory


class GroupFormat(abc.ABC):
    """Recognises the groups of one file format."""

    @abc.abstractmethod
    def find_roots(self, index: GroupIndex, node: PathNode) -> tuple[PathNode, ...]:
        """Return all roots of the group of which `node` is a root, the primary one first; () if there is none.

        This is called once for each recorded node and each of its ancestors, outermost first, so it must be cheap.
        """


@dataclasses.dataclass(eq=False)
class ConsistencyGroup:
    """The members are `roots` and their descendants. `nodes` lists those that have records."""

    format: GroupFormat
    roots: tuple[PathNode, ...]
    nodes: list[PathNode] = dataclasses.field(default_factory=list)

    @property
    def primary_root(self) -> PathNode:
        """The node under which the group is reported, and whose path selects the whole group."""
        return self.roots[0]


class GroupIndex:
    """The groups of `history` at their positions in `tree`. The outermost group wins, then the first of `formats`."""

    def __init__(self, history: PathHistory, tree: PathTree, formats: Sequence[GroupFormat]) -> None:
        self.history = history
        self.tree = tree
        self._formats = formats
        self._groups_by_node: dict[PathNode, ConsistencyGroup | None] = {tree.root: None}
        self._create_group(tree.root)  # the workspace can be a bare repository

    @functools.cached_property
    def recorded_groups(self) -> list[ConsistencyGroup]:
        """The groups in which a node has records. `ConsistencyGroup.nodes` is empty until this is first read."""
        groups: dict[ConsistencyGroup, None] = {}
        for node in self.history.records_by_node:
            if group := self.find_group(node):
                group.nodes.append(node)
                groups[group] = None
        return list(groups)

    def find_group(self, node: PathNode) -> ConsistencyGroup | None:
        """Return the group of which `node` is a member, if any."""
        unclassified_nodes = []
        while node not in self._groups_by_node:
            unclassified_nodes.append(node)
            node = self.tree.get_entry_key(node)[0]
        group = self._groups_by_node[node]
        for descendant in reversed(unclassified_nodes):
            group = self._groups_by_node[descendant] = group or self._create_group(descendant)
        return group

    def get_name(self, node: PathNode) -> bytes:
        """Return the entry name of `node` in `tree`."""
        return self.tree.get_entry_key(node)[1]

    def get_sibling(self, node: PathNode, name: bytes) -> PathNode:
        """Return the node at entry `name` of the directory that contains `node`."""
        return self.tree.get_node_at(self.tree.get_entry_key(node)[0], name)

    def iter_versions(self, node: PathNode) -> Iterator[Version]:
        """Yield each version in which `node` exists or existed, newest first."""
        if current_version := self.history.get_current_version(node):
            yield current_version
        yield from filter(None, (transition.before for transition in reversed(self.history.get_transitions(node))))

    def has_directory_version(self, node: PathNode) -> bool:
        """Return whether `node` is a directory, or was one at some point of the history."""
        return any(map(is_directory, self.iter_versions(node)))

    def is_directory_named(self, node: PathNode, name: bytes) -> bool:
        """Return whether `node` has the entry name `name`, and is or was a directory."""
        return self.get_name(node) == name and self.has_directory_version(node)

    def copy_membership(self, source_index: GroupIndex, source_node: PathNode, node: PathNode) -> None:
        """Put `node` in the group that has the same root paths here as that of `source_node` in `source_index`."""
        if source_group := source_index.find_group(source_node):
            roots = tuple(self.tree.get_node(source_index.tree.get_path(root)) for root in source_group.roots)
            group = self._register_roots(source_group.format, roots)
            group.nodes.append(node)
            if group not in self.recorded_groups:
                self.recorded_groups.append(group)

    def _create_group(self, node: PathNode) -> ConsistencyGroup | None:
        for group_format in self._formats:
            if roots := group_format.find_roots(self, node):
                return self._register_roots(group_format, roots)
        return None

    def _register_roots(self, group_format: GroupFormat, roots: tuple[PathNode, ...]) -> ConsistencyGroup:
        """Create a group, or add `roots` to the one that already has their primary root."""
        group = self._groups_by_node.get(roots[0]) or ConsistencyGroup(group_format, roots)
        group.roots = tuple(dict.fromkeys([*group.roots, *roots]))
        self._groups_by_node.update(dict.fromkeys(roots, group))
        return group
