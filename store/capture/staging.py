"""A staging directory: files that are about to be swapped into the workspace, and those that they have displaced.

While swaps are in progress it holds a manifest, from which they can be reversed, after a crash too.
"""

import errno
import logging
import os
import stat
from collections.abc import Sequence
from typing import NamedTuple

import msgspec

from turnback.store.linux.backing_tree import DIRECTORY_FLAGS, BackingTree, PathHandle
from turnback.store.linux.files import closing_fd, get_proc_path, write_all
from turnback.store.linux.syscalls import RENAME_EXCHANGE, renameat2
from turnback.store.records import StatSignature, get_stat_signature

logger = logging.getLogger(__name__)

type SignatureChange = tuple[StatSignature, StatSignature]  # old, new

_MANIFEST_NAME = b"manifest"


class EntrySwap(NamedTuple):
    """Exchange the non-directories at `path` and at staged entry `number`. A signature is None for an absent one."""

    path: bytes
    number: int
    old_signature: StatSignature | None
    new_signature: StatSignature | None


class StagingDirectory:
    """The existing directory `handle`. Staged entries are named by number."""

    def __init__(self, tree: BackingTree, handle: PathHandle) -> None:
        self._tree = tree
        self._handle = handle
        self._fd = os.open(handle.name, DIRECTORY_FLAGS, dir_fd=handle.directory_fd)

    def get_entry(self, number: int) -> PathHandle:
        """Return the handle of staged entry `number`, which need not exist."""
        return self._get_handle(b"%d" % number)

    def write_manifest(self, swaps: Sequence[EntrySwap]) -> None:
        """Call this before the first of `swaps`."""
        with closing_fd(os.open(_MANIFEST_NAME, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600, dir_fd=self._fd)) as fd:
            write_all(fd, msgspec.msgpack.encode(swaps), 0)

    def delete_manifest(self) -> None:
        """Call this after the last swap. It is the commit point."""
        os.unlink(_MANIFEST_NAME, dir_fd=self._fd)

    def read_manifest(self) -> list[EntrySwap]:
        """Return the swaps that were in progress. A truncated manifest means that none had begun."""
        try:
            with open(self._tree.open_file(self._get_handle(_MANIFEST_NAME), os.O_RDONLY), "rb") as manifest_file:
                return msgspec.msgpack.decode(manifest_file.read(), type=list[EntrySwap])
        except FileNotFoundError, msgspec.DecodeError:
            return []

    def exchange_entries(self, swap: EntrySwap) -> None:
        """Perform `swap`, or reverse it if it is complete."""
        staged = self.get_entry(swap.number)
        with self._tree.open_parent(swap.path, stat.S_IRWXU) as handle:
            if staged.lstat() is None:
                _rename_entry(handle, staged)
            elif handle.lstat() is None:
                _rename_entry(staged, handle)
            else:
                _exchange_existing_entries(staged, handle)

    def reverse_swaps(self, swaps: Sequence[EntrySwap]) -> bool:
        """Reverse the complete ones of `swaps`. If that would discard a later change, do nothing and return False."""
        completed_swaps = [
            swap for swap in swaps if _is_same_file(self.get_entry(swap.number).lstat(), swap.old_signature)
        ]
        expected_signatures = {swap.path: swap.old_signature for swap in swaps}
        expected_signatures |= {swap.path: swap.new_signature for swap in completed_swaps}
        for path, signature in expected_signatures.items() if completed_swaps else ():
            if not _is_same_file(self._tree.stat_path(path), signature):
                logger.warning("an interrupted restore was not reversed, because %r has changed since", path)
                return False
        for swap in reversed(completed_swaps):
            self.exchange_entries(swap)
        return True

    def delete_directory(self) -> list[SignatureChange]:
        """Delete the directory with its files, and close it. Return the changes to the signatures of other names."""
        with closing_fd(self._fd):
            changes = [unlink_temporary_file(self._get_handle(name)) for name in os.listdir(get_proc_path(self._fd))]
        os.rmdir(self._handle.name, dir_fd=self._handle.directory_fd)
        return list(filter(None, changes))

    def _get_handle(self, name: bytes) -> PathHandle:
        return PathHandle(self._fd, name, self._handle.path + b"/" + name)


def unlink_temporary_file(handle: PathHandle) -> SignatureChange | None:
    """Unlink a file that has no history. If it has other names, return the change to their signature."""
    with closing_fd(handle.open_path_fd()) as path_fd:
        old_signature = get_stat_signature(os.fstat(path_fd))
        os.unlink(handle.name, dir_fd=handle.directory_fd)
        stat_result = os.fstat(path_fd)
    return (old_signature, get_stat_signature(stat_result)) if stat_result.st_nlink else None


def _is_same_file(stat_result: os.stat_result | None, signature: StatSignature | None) -> bool:
    """The ctime is ignored, because a rename changes it."""
    if stat_result is None or signature is None:
        return stat_result is None and signature is None
    return is_unmodified(stat_result, signature)


def is_unmodified(stat_result: os.stat_result, signature: StatSignature) -> bool:
    """Return whether `stat_result` has the inode, size and mtime of `signature`."""
    expected = (signature.inode, signature.size, signature.mtime_ns)
    return (stat_result.st_ino, stat_result.st_size, stat_result.st_mtime_ns) == expected


def _rename_entry(source: PathHandle, target: PathHandle, flags: int = 0) -> None:
    renameat2(source.directory_fd, source.name, target.directory_fd, target.name, flags)


def _exchange_existing_entries(staged: PathHandle, handle: PathHandle) -> None:
    try:
        _rename_entry(staged, handle, RENAME_EXCHANGE)
    except OSError as error:
        if error.errno != errno.EINVAL:  # NFS and some FUSE file systems lack RENAME_EXCHANGE
            raise
        backup = staged._replace(name=staged.name + b".old")
        _rename_entry(handle, backup)
        try:
            _rename_entry(staged, handle)
        except OSError:
            _rename_entry(backup, handle)
            raise
        _rename_entry(backup, staged)
