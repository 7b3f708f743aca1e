"""Create the files of a restore from their versions, and set their metadata."""

import contextlib
import errno
import os
import stat
from collections.abc import Iterator
from typing import Literal

from turnback.restore.errors import ConcurrentModificationError
from turnback.restore.git.ignore import IgnoreRules
from turnback.restore.history.reader import VersionReader
from turnback.restore.history.versions import BlobRef, Content, Version, WorkspaceFile
from turnback.restore.mtimes import MtimeAllocator
from turnback.restore.plan import Action, ActionKind
from turnback.restore.reasons import (
    MetadataNotRestored,
)
from turnback.restore.report import RestoreReport
from turnback.store.capture.recorder import Recorder
from turnback.store.linux.backing_tree import PathHandle
from turnback.store.linux.files import (
    NOT_FOUND_ERRNOS,
    PERMISSION_ERRNOS,
    closing_fd,
    get_proc_path,
    suppress_errnos,
    write_all,
)
from turnback.store.linux.sparse import copy_file, is_zero_block
from turnback.store.records import BLOCK_BYTES, get_stat_signature

# chown fails with EINVAL for an id that the user namespace does not map.
_METADATA_REFUSED_ERRNOS = (errno.EPERM, errno.EACCES, errno.EINVAL, errno.ENOTSUP)


class FileBuilder:
    """Metadata that cannot be set is added to the failures of `report`."""

    def __init__(
        self, recorder: Recorder, reader: VersionReader, report: RestoreReport, mtimes: MtimeAllocator
    ) -> None:
        self._recorder = recorder
        self._backing_tree = recorder.tree
        self._reader = reader
        self._report = report
        self.mtimes = mtimes

    def build_entry(self, handle: PathHandle, action: Action) -> None:
        """Create the result of the WRITE or LINK `action` at the temporary location `handle`."""
        version = action.target_version
        if action.kind is ActionKind.LINK:
            self._create_hard_link(handle, action.source_path)
        elif version is not None:
            mtime_ns = version.signature.mtime_ns
            mtime_ns = mtime_ns if action.restores_mtime else self.mtimes.allocate_mtime(mtime_ns)
            self.create_file(handle, version, mtime_ns, action.path, action.source_path)

    def touch_files(self, prefix: bytes) -> None:
        """Give a new mtime to each file at or below `prefix` that is not ignored and has one name."""
        ignore_rules = IgnoreRules(self._reader, self._reader.get_current_version)
        for path in [prefix, *(path for path, _ in self._backing_tree.walk_files(prefix))]:
            with suppress_errnos(*PERMISSION_ERRNOS, *NOT_FOUND_ERRNOS), self._backing_tree.open_path(path) as path_fd:
                stat_result = os.fstat(path_fd)
                if (
                    stat.S_ISREG(stat_result.st_mode)
                    and stat_result.st_nlink == 1
                    and ignore_rules.find_ignored_root(path, is_directory=False) is None
                ):
                    os.utime(get_proc_path(path_fd), ns=(stat_result.st_atime_ns, self.mtimes.get_current_time()))
                    self._recorder.post_images.record_signature_update(
                        get_stat_signature(stat_result), get_stat_signature(os.fstat(path_fd))
                    )

    def has_incomplete_metadata(self, path: bytes) -> bool:
        """Return whether `apply_metadata` was refused some attribute of the reported `path`."""
        return path in self._report.failures

    def _create_hard_link(self, handle: PathHandle, source_path: bytes) -> None:
        with self._backing_tree.open_path(source_path) as path_fd:
            old_signature = get_stat_signature(os.fstat(path_fd))
            os.link(get_proc_path(path_fd), handle.name, dst_dir_fd=handle.directory_fd, follow_symlinks=True)
            self._recorder.post_images.record_signature_update(old_signature, get_stat_signature(os.fstat(path_fd)))

    def create_file(
        self, handle: PathHandle, version: Version, mtime_ns: int, reported_path: bytes, source_path: bytes = b""
    ) -> None:
        """Create the non-directory `version`. `source_path` is that of a WRITE action."""
        mode = version.signature.mode
        if version.content is not None:
            fd = os.open(handle.name, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=handle.directory_fd)
            try:
                self._write_content(fd, version.content, source_path)
                open_handle = PathHandle(handle.directory_fd, handle.name, handle.path, entry_fd=fd)
                self._set_metadata(open_handle, fd, version, mtime_ns, reported_path)
            finally:
                os.close(fd)
            return
        if stat.S_ISLNK(mode):
            os.symlink(version.symlink_target or b"", handle.name, dir_fd=handle.directory_fd)
        else:
            os.mknod(handle.name, stat.S_IFMT(mode) | 0o600, version.device, dir_fd=handle.directory_fd)
        self.apply_metadata(handle, version, mtime_ns, reported_path)

    def _write_content(self, fd: int, content: Content, source_path: bytes) -> None:
        source, block_keys = content.flattened
        if isinstance(source, bytes):
            write_all(fd, source, 0)
            return
        if isinstance(source, BlobRef):
            self._reader.verify_blob(source)
        elif isinstance(source, WorkspaceFile):
            source = WorkspaceFile(source_path, source.signature)  # an earlier action may have renamed it
        if isinstance(source, WorkspaceFile | BlobRef):
            with self._reader.open_source(source) as source_fd:
                copy_file(source_fd, fd)
        end = 0
        for index, key in block_keys.items():
            block = self._reader.transaction.blocks.get(key)
            if source is not None or not is_zero_block(block):  # in a new file, a block of zeros stays a hole
                write_all(fd, block, index * BLOCK_BYTES)
                end = max(end, index * BLOCK_BYTES + len(block))
        if source is not None or end != content.size:
            os.ftruncate(fd, content.size)

    def apply_metadata(self, handle: PathHandle, version: Version, mtime_ns: int | None, reported_path: bytes) -> None:
        """Set the owner, xattrs, mtime and mode of `version` on `handle`."""
        with closing_fd(handle.open_path_fd()) as path_fd:
            self._set_metadata(handle, path_fd, version, mtime_ns, reported_path)

    def _set_metadata(
        self, handle: PathHandle, fd: int, version: Version, mtime_ns: int | None, reported_path: bytes
    ) -> None:
        """`fd` is `handle.entry_fd`, or else an O_PATH descriptor.

        The owner is first, because chown clears set-id bits and capabilities. The mode is last, because it may remove
        the permissions that the other calls need.
        """
        signature = version.signature
        file = get_proc_path(fd) if handle.entry_fd is None else fd
        stat_result = os.fstat(fd)
        if stat.S_IFMT(stat_result.st_mode) != stat.S_IFMT(signature.mode):
            raise ConcurrentModificationError(reported_path)
        if stat_result.st_uid != signature.uid or stat_result.st_gid != signature.gid:
            with self._report_permission_errors(reported_path, "owner"):
                os.chown(file, signature.uid, signature.gid)
        if version.xattrs is not None:
            self._apply_xattrs(handle, fd, version.xattrs, reported_path)
        if mtime_ns is not None:
            os.utime(file, ns=(stat_result.st_atime_ns, mtime_ns))
        if not stat.S_ISLNK(signature.mode):
            os.chmod(file, stat.S_IMODE(signature.mode))

    def _apply_xattrs(self, handle: PathHandle, path_fd: int, xattrs: dict[bytes, bytes], reported_path: bytes) -> None:
        current_xattrs = self._backing_tree.read_xattrs(handle)
        if xattrs == current_xattrs:
            return
        with self._backing_tree.grant_permissions(path_fd, stat.S_IWUSR):
            for name in current_xattrs.keys() | xattrs.keys():
                with self._report_permission_errors(reported_path, "extended attributes"):
                    if name not in xattrs:
                        os.removexattr(get_proc_path(path_fd), name)
                    elif current_xattrs.get(name) != xattrs[name]:
                        os.setxattr(get_proc_path(path_fd), name, xattrs[name])

    @contextlib.contextmanager
    def _report_permission_errors(
        self, path: bytes, attribute: Literal["owner", "extended attributes"]
    ) -> Iterator[None]:
        """Report a refusal to set `attribute` as a failure of `path`, and let the action continue."""
        try:
            yield
        except OSError as error:
            if error.errno not in _METADATA_REFUSED_ERRNOS:
                raise
            self._report.failures[path] = MetadataNotRestored(attribute, error.errno)
