"""Patches of path changes, which `diff` and `export` share."""

import os
from collections.abc import Iterable

from turnback.protocol import replies
from turnback.restore.diff.changes import PathChange
from turnback.restore.diff.patch import format_patch
from turnback.restore.git.ignore import IgnoreRules
from turnback.restore.git.paths import find_git_directory
from turnback.restore.history.reader import VersionReader
from turnback.service.errors import SystemCallError
from turnback.store.errors import TurnbackError

_MAX_PATCH_BYTES = 128 << 20


def load_ignore_rules(reader: VersionReader, changes: Iterable[PathChange]) -> IgnoreRules:
    """Return the current rules, and those of each .gitignore that `changes` deleted with its directory."""
    old_ignore_files = {change.path: change.before for change in changes if change.path.endswith(b".gitignore")}
    return IgnoreRules(reader, lambda path: reader.get_current_version(path) or old_ignore_files.get(path))


class PatchBuilder:
    """Formats patches up to a total size, and collects the paths that it leaves out."""

    def __init__(self, reader: VersionReader) -> None:
        self._reader = reader
        self._total_bytes = 0
        self._omitted_by_path: dict[bytes, replies.ProblemEntry] = {}

    @property
    def omitted(self) -> list[replies.ProblemEntry]:
        return list(self._omitted_by_path.values())

    def omit_path(self, path: bytes, reason: str, code: str) -> None:
        """Report `path` once."""
        self._omitted_by_path[path] = {"path": os.fsdecode(path), "reason": reason, "code": code, "remedies": []}

    def format_changes(self, changes: Iterable[PathChange]) -> bytes:
        """Return the git patch of `changes`. It has no path in a git directory, since `git apply` rejects those."""
        return b"".join(self._format_change(change) for change in changes if not find_git_directory(change.path))

    def _format_change(self, change: PathChange) -> bytes:
        patch = b""
        if self._total_bytes > _MAX_PATCH_BYTES:
            reason = f"the patch exceeds {_MAX_PATCH_BYTES >> 20} MiB; name the paths to include"
            self.omit_path(change.path, reason, "patch_too_large")
            return patch
        try:
            patch = format_patch(self._reader, change)
        except TurnbackError as error:
            self.omit_path(change.path, str(error), error.code)
        except OSError as error:
            self.omit_path(change.path, str(error), SystemCallError.code)
        self._total_bytes += len(patch)
        return patch
