"""The objects of one repository after the restore. They are only added, so that no actor's ref loses its history."""

import functools
from collections.abc import Iterable

from turnback.restore.git.files import FileResolver
from turnback.restore.git.paths import GitPathKind, is_object_file
from turnback.restore.git.refs import is_object_id
from turnback.restore.git.snapshot import GitSnapshot
from turnback.restore.history.versions import Version, is_directory, is_regular_file
from turnback.restore.planning.git.directory import GitDirectory
lazy from turnback.restore.git.objects import ConnectivityChecker, ObjectDatabase  # most restores need no check

_EXTERNAL_CONTENT_PREFIXES = (b"lfs/objects/", b"annex/objects/")  # named by blobs, which are not read


def resolve_object_files(directory: GitDirectory) -> None:
    """Keep every object file that exists, unless the scope damaged it, and restore those that the scope deleted."""
    targets = directory.targets
    for path in directory.list_paths(GitPathKind.OBJECTS):
        node = directory.get_node(path)
        version = targets.versions.get(node)
        current_version = targets.history.get_current_version(node)
        is_content = is_object_file(path) or path.startswith(_EXTERNAL_CONTENT_PREFIXES)
        if current_version is None:
            is_restored = is_content or is_directory(version)
        else:  # commits that were added to `shallow` lack their parents
            is_restored = is_content and path != b"shallow" and not targets.is_current_version(node, version)
        if version is None or not is_restored:
            targets.discard_target(node)


class ObjectStore:
    """Checks ids against the target of `directory`. The refs and reflogs of `valid_snapshots` are assumed complete.

    The objects that other actors pruned are restored only when a check fails without them: they may be large.
    """

    def __init__(self, directory: GitDirectory, valid_snapshots: list[GitSnapshot]) -> None:
        self._directory = directory
        self._valid_snapshots = valid_snapshots
        self._database: ObjectDatabase | None = None
        self._checker: ConnectivityChecker | None = None
        self._has_restored_pruned_files = False

    def close(self) -> None:
        """Close the packs that the checks have opened."""
        if self._database is not None:
            self._database.close()
        self._database = None
        self._checker = None

    def are_complete(self, object_ids: Iterable[bytes], logged_ids: Iterable[bytes] = ()) -> bool:
        """Return whether all that `object_ids` reach will exist. `logged_ids` are in a current reflog, so complete."""
        unknown_ids = sorted(set(filter(is_object_id, object_ids)).difference(self._valid_ids, logged_ids))

        def check_ids() -> bool:
            return all(self._get_checker(object_id).is_complete(object_id) for object_id in unknown_ids)

        return check_ids() or (self._restore_pruned_files() and check_ids())

    def are_present(self, object_ids: set[bytes]) -> bool:
        """Return whether the blobs `object_ids` will exist."""

        def check_ids() -> bool:
            return all(self._get_checker(object_id).has_object(object_id) for object_id in object_ids)

        return check_ids() or (self._restore_pruned_files() and check_ids())

    def restore_external_content(self) -> None:
        """Restore the LFS and annex objects that any actor deleted."""
        paths = self._directory.list_paths(GitPathKind.OBJECTS)
        self._restore_deleted_files(path for path in paths if path.startswith(_EXTERNAL_CONTENT_PREFIXES))

    @functools.cached_property
    def _valid_ids(self) -> set[bytes]:
        valid_ids: set[bytes] = set()
        for snapshot in self._valid_snapshots:
            refs = (value for name, value in snapshot.state.items() if name == b"HEAD" or name.startswith(b"refs/"))
            valid_ids.update(filter(is_object_id, refs), snapshot.list_logged_ids(b"HEAD"))
        return valid_ids

    def _get_checker(self, sample_id: bytes) -> ConnectivityChecker:
        if self._checker is None:
            targets = self._directory.targets
            tree = targets.tree
            files = FileResolver(targets.history.reader, lambda path: targets.get_target_version(tree.get_node(path)))

            def list_names(path: bytes) -> list[bytes]:
                return [
                    tree.get_entry_key(node)[1] for node in targets.history.list_children(tree, tree.get_node(path))
                ]

            path = self._directory.absolute_path
            self._database = ObjectDatabase(
                files, list_names, files.resolve_path(path, b"objects"), len(sample_id) // 2
            )
            shallow_ids = set(files.read_file(path + b"/shallow").split())
            self._checker = ConnectivityChecker(self._database, self._valid_ids, shallow_ids)
        return self._checker

    def _restore_pruned_files(self) -> bool:
        """Return whether this call added an object file."""
        if self._has_restored_pruned_files:
            return False
        self._has_restored_pruned_files = True
        self.close()
        return self._restore_deleted_files(filter(is_object_file, self._directory.list_paths(GitPathKind.OBJECTS)))

    def _restore_deleted_files(self, paths: Iterable[bytes]) -> bool:
        directory = self._directory
        has_restored_file = False
        for path in paths:
            node = directory.get_node(path)
            versions: Iterable[Version] = directory.targets.groups.iter_versions(node)
            version = next((item for item in versions if is_regular_file(item) and not item.missing_reason), None)
            if version is not None and directory.targets.get_target_version(node) is None:
                directory.set_version(path, version)
                has_restored_file = True
        return has_restored_file
