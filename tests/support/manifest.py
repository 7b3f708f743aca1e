"""A snapshot of a directory tree, read without the product's code."""

import hashlib
import os
import stat
from typing import NamedTuple

MAX_INLINE_CONTENT_BYTES = 199


class ManifestEntry(NamedTuple):
    file_type: int
    mode: str  # in octal, so that assertion output is readable
    content: bytes | str | None  # a small file's bytes, a large file's SHA-1 in hex, or a symlink's target
    xattrs: dict[str, bytes]
    hard_links: set[str]  # all the paths of this inode


def read_manifest(root, skip=lambda path: False):
    """Return {relative path: ManifestEntry} for every path under `root` for which `skip(path)` is false."""
    root = os.fsencode(root)
    manifest = {}
    paths_by_inode = {}
    for directory, directory_names, file_names in os.walk(root):
        for name in directory_names + file_names:
            full_path = os.path.join(directory, name)
            path = os.fsdecode(os.path.relpath(full_path, root))
            if skip(path):
                continue
            stat_result = os.lstat(full_path)
            hard_links = paths_by_inode.setdefault((stat_result.st_dev, stat_result.st_ino), set())
            hard_links.add(path)
            manifest[path] = ManifestEntry(
                file_type=stat.S_IFMT(stat_result.st_mode),
                mode=oct(stat.S_IMODE(stat_result.st_mode)),
                content=_read_content(full_path, stat_result),
                xattrs=_read_xattrs(full_path),
                hard_links=hard_links,
            )
    return manifest


def _read_content(path, stat_result):
    if stat.S_ISLNK(stat_result.st_mode):
        return os.readlink(path)
    if not stat.S_ISREG(stat_result.st_mode):
        return None
    with open(path, "rb") as file:
        if stat_result.st_size <= MAX_INLINE_CONTENT_BYTES:
            return file.read()
        return hashlib.file_digest(file, "sha1").hexdigest()


def _read_xattrs(path):
    names = os.listxattr(path, follow_symlinks=False)
    return {name: os.getxattr(path, name, follow_symlinks=False) for name in names}
