"""The directory that each store belongs to: its last known path, and an identity that survives a rename.

The identity is the inode number and the birth time. It omits st_dev, which changes between boots, and needs the birth
time because a new directory often reuses the inode number of a deleted one.
"""

import contextlib
import errno
import itertools
import os
from typing import NamedTuple
lazy from pathlib import Path

from turnback import locations
from turnback.store.linux.files import (
    NOT_FOUND_ERRNOS,
    NOT_FOUND_ERRORS,
    PERMISSION_ERRNOS,
    closing_fd,
    write_file_atomically,
)
lazy from turnback.store.linux import syscalls

_IDENTITY_FILE = "identity"
_EXPLICIT_MARKER_FILE = "explicit"
_INACCESSIBLE_ERRNOS = frozenset(
    {*NOT_FOUND_ERRNOS, *PERMISSION_ERRNOS, errno.ELOOP, errno.ENAMETOOLONG, errno.ENOTCONN, errno.ECONNABORTED}
)


class Identity(NamedTuple):
    """`birth_time_ns` is 0 on a file system that reports none, such as a turnback mount."""

    inode: int
    birth_time_ns: int


class Binding(NamedTuple):
    """`identity` is None in a store that no release since 0.1.0 has opened. `path` is empty if it is unknown."""

    store: str
    path: str
    identity: Identity | None

    def matches(self, path: str, identity: Identity | None) -> bool:
        """Return whether this is the store of the directory at `path`, which has `identity`."""
        if self.identity is None or identity is None:
            return self.identity is None and self._has_path(path)
        if self.identity.birth_time_ns and identity.birth_time_ns:
            return identity == self.identity
        return self._has_path(path) and identity.inode == self.identity.inode

    def _has_path(self, path: str) -> bool:
        if self.path:
            return path == self.path
        return os.path.basename(self.store) == os.path.basename(locations.get_store_path(path))


def read_identity(path: str) -> Identity | None:
    """Return the identity of the directory at `path`, or None if there is none or it is inaccessible."""
    try:
        with closing_fd(os.open(path, os.O_PATH | os.O_DIRECTORY)) as fd:
            return Identity(os.fstat(fd).st_ino, syscalls.get_birth_time_ns(fd))
    except OSError as error:
        if error.errno not in _INACCESSIBLE_ERRNOS:
            raise
        return None


def read_binding(store: str) -> Binding:
    """Raise FileNotFoundError if `store` is not a store. A corrupt identity leaves the store bound by its path."""
    identity = None
    with contextlib.suppress(FileNotFoundError, ValueError), open(os.path.join(store, _IDENTITY_FILE), "rb") as file:
        inode, birth_time_ns = map(int, file.read().split())
        identity = Identity(inode, birth_time_ns)
    return Binding(store, locations.read_workspace_path(store), identity)


def list_bindings() -> list[Binding]:
    """Return the binding of every store that this user can read."""
    all_bindings = []
    with (
        contextlib.suppress(*NOT_FOUND_ERRORS, PermissionError),
        os.scandir(locations.get_stores_directory()) as stores,
    ):
        for store in stores:
            if not is_alias(store.path):
                with contextlib.suppress(*NOT_FOUND_ERRORS, PermissionError):
                    all_bindings.append(read_binding(store.path))
    return all_bindings


def is_alias(store: str) -> bool:
    """Return whether `store` is the symlink of an `--at` mount point, and not a store that the user has relocated."""
    return os.path.islink(store) and "/" not in os.readlink(store)


def find_binding(all_bindings: list[Binding], path: str, *, include_deleted: bool) -> Binding | None:
    """Return the binding of the directory at `path`.

    With `include_deleted`, a missing or empty directory gets that of the last workspace that was deleted from `path`.
    """
    identity = read_identity(path)
    if matching_bindings := [binding for binding in all_bindings if binding.matches(path, identity)]:
        # A copy of a store has the same identity, and a released store at this path has none.
        return max(matching_bindings, key=lambda binding: (binding.identity is not None, binding.path == path))
    previous_bindings = [binding for binding in all_bindings if binding.path == path]
    if not include_deleted or not previous_bindings or not is_missing_or_empty(path):
        return None
    return find_newest_binding([binding for binding in previous_bindings if find_directory(binding) is None])


def find_newest_binding(candidates: list[Binding]) -> Binding | None:
    """Return the one of `candidates` whose store was modified last."""
    return max(candidates, key=lambda binding: os.stat(binding.store).st_mtime_ns, default=None)


def find_directory(binding: Binding) -> str | None:
    """Return the path of `binding`'s directory, if it is unchanged or only its last component has been renamed."""
    if os.path.isdir(binding.path) and binding.matches(binding.path, read_identity(binding.path)):
        return binding.path
    if binding.identity is None:
        return None
    with contextlib.suppress(*NOT_FOUND_ERRORS, PermissionError), os.scandir(os.path.dirname(binding.path)) as siblings:
        for sibling in siblings:
            if sibling.inode() == binding.identity.inode and binding.matches(sibling.path, read_identity(sibling.path)):
                return sibling.path
    return None


def locate_directory(binding: Binding, root: str) -> str | None:
    """Return the path of `binding`'s directory, given the `root` at which it was discovered.

    If it was deleted, that is its last path, or None if another directory with content is there now.
    """
    if binding.matches(root, read_identity(root)):
        return root
    return find_directory(binding) or (binding.path if is_missing_or_empty(binding.path) else None)


def is_missing_or_empty(path: str) -> bool:
    """Return whether `path` does not exist, or is a directory with no entries."""
    try:
        with os.scandir(path) as entries:
            return next(entries, None) is None
    except OSError as error:
        if error.errno not in _INACCESSIBLE_ERRNOS:
            raise
        return error.errno in NOT_FOUND_ERRNOS


def get_unused_store_path(workspace: str) -> str:
    """Return the store for a new workspace. It has a suffix if an earlier directory at that path has a store."""
    base_path = locations.get_store_path(workspace)
    candidates = itertools.chain([base_path], (f"{base_path}-{number}" for number in itertools.count(2)))
    return next(store for store in candidates if not os.path.exists(os.path.join(store, locations.WORKSPACE_FILE)))


def write_binding(store: str, path: str, identity: Identity) -> None:
    """Bind `store`, whose lock the caller holds, to the directory at `path`. Writes only what has changed."""
    binding = read_binding(store)
    if identity != binding.identity and (identity.birth_time_ns or not binding.matches(path, identity)):
        write_file_atomically(Path(store, _IDENTITY_FILE), b"%d %d\n" % identity)
    if path != binding.path:
        write_file_atomically(Path(store, locations.WORKSPACE_FILE), os.fsencode(path))


def is_explicit(store: str) -> bool:
    """Return whether `workspace add` has made the workspace of `store`."""
    return os.path.exists(os.path.join(store, _EXPLICIT_MARKER_FILE))


def mark_explicit(store: str) -> None:
    """Make `is_explicit` true."""
    Path(store, _EXPLICIT_MARKER_FILE).touch(0o600)
