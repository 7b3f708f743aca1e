"""Read files by absolute path, as git's configuration names them, without a request to the workspace's own mount."""

import contextlib
import io
import os
import stat
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO

from turnback.restore.history.reader import READ_ERRORS, VersionReader, log_read_error
from turnback.restore.history.versions import BlobRef, Version, WorkspaceFile
from turnback.store.linux.paths import is_within

_MAX_SYMLINKS = 40
_MAX_FILE_BYTES = 256 << 20


class FileResolver:
    """Paths in the workspace are read through `get_version`, which takes a relative path; all others directly."""

    def __init__(self, reader: VersionReader, get_version: Callable[[bytes], Version | None]) -> None:
        self._reader = reader
        self._get_version = get_version
        self.workspace_path = reader.workspace_path

    def get_relative_path(self, path: bytes) -> bytes | None:
        """Return the resolved `path` relative to the workspace, or None if it is outside."""
        return path[len(self.workspace_path) + 1 :] if is_within(path, self.workspace_path) else None

    def get_mode(self, path: bytes) -> int:
        """Return the mode of the resolved `path`, or 0 if it is absent or inaccessible."""
        relative_path = self.get_relative_path(path)
        try:
            if relative_path is None:
                return os.lstat(path).st_mode
            version = self._get_version(relative_path)
        except READ_ERRORS as error:
            log_read_error(f"examining {path!r}", error)
            return 0
        return 0 if version is None else version.signature.mode

    def resolve_path(self, directory: bytes, path: bytes) -> bytes:
        """Return `path` without symlinks and `..`. If it is relative, it starts at the resolved `directory`."""
        resolved = b"" if path.startswith(b"/") else directory
        names = path.split(b"/")[::-1]
        symlink_count = 0
        while names:
            name = names.pop()
            if name == b"..":
                resolved = resolved.rpartition(b"/")[0]
            elif name in (b"", b"."):
                continue
            elif symlink_count < _MAX_SYMLINKS and stat.S_ISLNK(self.get_mode(resolved + b"/" + name)):
                symlink_count += 1
                target = self._read_content(resolved + b"/" + name, os.readlink)
                resolved = b"" if target.startswith(b"/") else resolved
                names += target.split(b"/")[::-1]
            else:
                resolved += b"/" + name
        return resolved

    def read_file(self, path: bytes) -> bytes:
        """Return the content of the resolved `path`, or b"" unless it is a readable regular file."""
        return self._read_content(path, _read_host_file) if stat.S_ISREG(self.get_mode(path)) else b""

    def read_resolved_file(self, directory: bytes, path: bytes) -> bytes:
        """Like `read_file`, but follow symlinks in `path`."""
        return self.read_file(self.resolve_path(directory, path))

    @contextlib.contextmanager
    def open_file(self, path: bytes) -> Iterator[BinaryIO]:
        """Open the resolved `path`, a regular file of any size. Raises one of `READ_ERRORS`."""
        relative_path = self.get_relative_path(path)
        if relative_path is None:
            with open(path, "rb") as file:
                yield file
            return
        version = self._get_version(relative_path)
        content = version.content.flattened if version and version.content else None
        if content and isinstance(content.source, WorkspaceFile | BlobRef) and not content.block_keys:
            with self._reader.open_source(content.source) as fd, open(fd, "rb", closefd=False) as file:
                yield file
        else:
            yield io.BytesIO(self._reader.read_bytes(version))

    def _read_content(self, path: bytes, read_outside: Callable[[bytes], bytes]) -> bytes:
        relative_path = self.get_relative_path(path)
        try:
            if relative_path is None:
                return read_outside(path)
            version = self._get_version(relative_path)
            return self._reader.read_bytes(version) if version and version.signature.size <= _MAX_FILE_BYTES else b""
        except READ_ERRORS as error:
            log_read_error(f"reading {path!r}", error)
            return b""


def _read_host_file(path: bytes) -> bytes:
    host_path = Path(os.fsdecode(path))
    return host_path.read_bytes() if host_path.stat().st_size <= _MAX_FILE_BYTES else b""
