"""Group the target versions by inode, and find the existing inodes that can be reused."""

import collections
import dataclasses
import functools

from turnback.restore.history.path_tree import PathNode, PathTree
from turnback.restore.history.versions import Version
from turnback.restore.planning.targets import RestoreTargets


@dataclasses.dataclass
class HardLinkGroup:
    """Nodes that will share one inode, in `version`. Most groups have one member.

    `link_source` is a node, not necessarily a member, whose current inode already has the content. If it is None, the
    first member is written and the others are linked to it.
    """

    version: Version
    members: list[PathNode]
    link_source: PathNode | None = None

    @property
    def external_link_count(self) -> int:
        """How many links the inode had, in `version`, other than `members`."""
        return self.version.link_count - len(self.members)


def build_hard_link_groups(targets: RestoreTargets) -> list[HardLinkGroup]:
    """Partition the nodes whose target is not a directory. No two groups get the same existing inode."""
    groups = _group_by_inode(targets)
    allocator = _InodeAllocator(targets)
    # Each group can claim its original inode before any group takes a different one.
    for find_link_source in (allocator.find_original_inode, allocator.find_equivalent_inode):
        for group in groups:
            if group.link_source is None and (link_source := find_link_source(group)):
                group.link_source = link_source
                allocator.claim_inode(link_source)
    return groups


def find_modified_external_links(targets: RestoreTargets) -> list[bytes]:
    """Return the restored paths whose inode was modified in place and has links that lie outside the workspace."""
    history = targets.history
    current_versions = {
        version.signature.inode: version
        for version in map(history.get_current_version, targets.versions)
        if version is not None and version.link_count > 1 and not version.signature.is_directory
    }
    return sorted(
        targets.tree.get_path(node)
        for node, version in targets.versions.items()
        if version is not None
        and (current_version := current_versions.get(version.signature.inode))
        and not history.reader.are_versions_equal(version, current_version)
        and current_version.link_count > len(history.reader.paths_by_inode.get(version.signature.inode, ()))
    )


def _group_by_inode(targets: RestoreTargets) -> list[HardLinkGroup]:
    reader = targets.history.reader
    file_versions = {
        node: version
        for node, version in targets.versions.items()
        if version is not None and not version.signature.is_directory
    }
    linked_inodes = {version.signature.inode for version in file_versions.values() if version.link_count > 1}
    groups: list[HardLinkGroup] = []
    groups_by_inode: dict[int, list[HardLinkGroup]] = collections.defaultdict(list)
    for node, version in file_versions.items():
        inode = version.signature.inode
        candidates = groups_by_inode[inode] if inode in linked_inodes and node not in targets.merged_nodes else []
        # Inode numbers are reused, so the members of a group must also be equal.
        group = next((group for group in candidates if reader.are_versions_equal(group.version, version)), None)
        if group is None:
            group = HardLinkGroup(version, [])
            groups.append(group)
            candidates.append(group)
        group.members.append(node)
        if version.link_count > group.version.link_count:
            group.version = version
    return groups


class _InodeAllocator:
    """Assigns existing inodes to groups. An external link is a name of an inode that the restore does not modify."""

    def __init__(self, targets: RestoreTargets) -> None:
        self._targets = targets
        self._history = targets.history
        self._claimed_inodes: set[int] = set()
        current_versions = filter(None, map(self._history.get_current_version, targets.versions))
        self._targeted_link_counts = collections.Counter(version.signature.inode for version in current_versions)

    def claim_inode(self, node: PathNode) -> None:
        if version := self._history.get_current_version(node):
            self._claimed_inodes.add(version.signature.inode)

    def find_original_inode(self, group: HardLinkGroup) -> PathNode | None:
        """Return a member that still has the group's inode, with external links if and only if it had any."""
        for node in group.members:
            version = self._get_unclaimed_version(node)
            if (
                version is not None
                and version.signature.inode == group.version.signature.inode
                and self._has_external_links(version) == (group.external_link_count > 0)
                and self._is_reusable(version, group)
            ):
                return node
        return None

    def find_equivalent_inode(self, group: HardLinkGroup) -> PathNode | None:
        """Return a former external link that has the group's version, or else a member that has its content."""
        for node in self._list_former_external_links(group) if group.external_link_count > 0 else ():
            version = self._get_unclaimed_version(node)
            if version is not None and self._history.reader.are_versions_equal(group.version, version):
                return node
        for node in group.members:
            version = self._get_unclaimed_version(node)
            if version is not None and not self._has_external_links(version) and self._is_reusable(version, group):
                return node
        return None

    def _get_unclaimed_version(self, node: PathNode) -> Version | None:
        version = self._history.get_current_version(node)
        return None if version is None or version.signature.inode in self._claimed_inodes else version

    def _has_external_links(self, current_version: Version) -> bool:
        return current_version.link_count > self._targeted_link_counts[current_version.signature.inode]

    def _is_reusable(self, current_version: Version, group: HardLinkGroup) -> bool:
        """A file with one link needs only equal content: its attributes are set in place, which avoids a copy."""
        reader = self._history.reader
        if current_version.link_count == 1 and current_version.content and group.version.content:
            return reader.are_contents_equal(group.version, current_version)
        return reader.are_versions_equal(group.version, current_version)

    def _list_former_external_links(self, group: HardLinkGroup) -> list[PathNode]:
        """Return the nodes without a target that had the group's inode before the scope changed the group."""
        history = self._history
        inode = group.version.signature.inode
        current_tree = PathTree(history.root)
        current_links = map(current_tree.get_node, history.reader.paths_by_inode.get(inode, ()))
        first_seq = min(self._targets.first_seqs.get(member, 0) for member in group.members)
        return [
            node
            for node in (*self._recorded_nodes_by_inode[inode], *current_links)
            if node not in self._targets.versions
            and (version := history.get_version_before(node, first_seq))
            and version.signature.inode == inode
        ]

    @functools.cached_property
    def _recorded_nodes_by_inode(self) -> dict[int, set[PathNode]]:
        nodes_by_inode: dict[int, set[PathNode]] = collections.defaultdict(set)
        for node, records in self._history.records_by_node.items():
            for record in records:
                for image in record.images:
                    nodes_by_inode[image.signature.inode].add(node)
        return nodes_by_inode
