"""Find the repository that contains a directory, from the file system alone: no version-control program is run."""

import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path

_SUBMODULE_PATH_PATTERN = re.compile(rb'^\s*path\s*=\s*"?(.*?)/?"?\s*$', re.MULTILINE | re.IGNORECASE)
_MAX_METADATA_FILE_BYTES = 16 << 20


def find_repository_root(directory: str, *, is_eligible: Callable[[str], bool]) -> str | None:
    """Return the root of the git, jj or hg repository of the real path `directory`; for a submodule, its superproject.

    The search ends at a root for which `is_eligible` is false.
    """
    root = None
    for candidate in _iter_repository_roots(Path(directory)):
        if not is_eligible(str(candidate)) or (root is not None and not _is_submodule(root, candidate)):
            break
        root = candidate
    return None if root is None else str(root)


def get_git_environment(mountpoint: str) -> dict[str, str]:
    """Return the variables that git needs to find a repository above `mountpoint`, since it stops at a mount point."""
    path = Path(mountpoint)
    if _is_git_root(path) or not is_in_git_repository(str(path.parent)):
        return {}
    return {"GIT_DISCOVERY_ACROSS_FILESYSTEM": "1"}


def is_in_git_repository(directory: str) -> bool:
    """Return whether the real path `directory` is in a git work tree."""
    return any(map(_is_git_root, _iter_repository_roots(Path(directory))))


def _iter_repository_roots(directory: Path) -> Iterator[Path]:
    """Yield the roots at or above `directory`, nearest first. Like git, stay on one file system."""
    for path in (directory, *directory.parents):
        if _is_git_root(path) or os.path.exists(path / ".jj/repo") or os.path.exists(path / ".hg/requires"):
            yield path
        if os.path.ismount(path):
            return


def _is_git_root(directory: Path) -> bool:
    return os.path.isfile(directory / ".git") or os.path.lexists(directory / ".git/HEAD")


def _is_submodule(root: Path, superproject: Path) -> bool:
    """A submodule's git directory is in that of its superproject, unless it was cloned before it was added."""
    git_directory = read_metadata_file(root / ".git").removeprefix(b"gitdir:").strip()
    if git_directory and Path(os.path.normpath(root / os.fsdecode(git_directory))).is_relative_to(
        superproject / ".git/modules"
    ):
        return True
    submodule_paths = _SUBMODULE_PATH_PATTERN.findall(read_metadata_file(superproject / ".gitmodules"))
    return os.fsencode(root.relative_to(superproject)) in submodule_paths


def read_metadata_file(path: Path) -> bytes:
    """Return no bytes unless `path` is a readable regular file."""
    if not os.path.isfile(path) or not os.access(path, os.R_OK):
        return b""
    with path.open("rb") as file:
        return file.read(_MAX_METADATA_FILE_BYTES)
