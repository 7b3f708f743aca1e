"""Hypothesis strategies for file operations on a few colliding paths. An edit is (operation, path, *operands)."""

import errno
import mmap
import os
import shutil

from hypothesis import strategies as st

from turnback.store.linux import syscalls
from turnback.store.linux.files import closing_fd
from turnback.store.records import BLOCK_BYTES, MAX_SMALL_FILE_BYTES

PATHS = st.lists(st.sampled_from("abc"), min_size=1, max_size=3).map("/".join) | st.sampled_from("abc")
CONTENTS = st.sampled_from([b"", b"one\n", b"two\n", b"3" * 5000])
OFFSETS = st.sampled_from([0, 2, BLOCK_BYTES - 1, 5 * BLOCK_BYTES, MAX_SMALL_FILE_BYTES + 7])
EDITS = st.one_of(
    st.tuples(st.sampled_from(["write", "append", "large", "replace", "xattr", "map"]), PATHS, CONTENTS),
    st.tuples(st.just("patch"), PATHS, OFFSETS, CONTENTS),
    st.tuples(st.sampled_from(["truncate", "punch"]), PATHS, OFFSETS),
    st.tuples(st.sampled_from(["mkdir", "remove", "fifo", "touch"]), PATHS),
    st.tuples(st.sampled_from(["rename", "rename", "exchange", "link", "symlink"]), PATHS, PATHS),
    st.tuples(st.just("chmod"), PATHS, st.sampled_from([0o700, 0o755, 0o711])),
)

_EXPECTED_ERRNOS = {errno.ENOENT, errno.EEXIST, errno.ENOTDIR, errno.EISDIR, errno.ENOTEMPTY, errno.EINVAL, errno.EPERM}
# These act on the directory entry, so they neither follow a symlink nor block on a FIFO.
_NAMESPACE_OPERATIONS = ("remove", "rename", "exchange", "link", "symlink", "replace")
_FALLOC_FL_KEEP_SIZE = 1
_FALLOC_FL_PUNCH_HOLE = 2


def apply_edit(root, edit):
    """Apply one of EDITS under `root`. Ignore the errors that a plain directory would also return."""
    operation, path, *operands = edit
    full_path = os.path.join(root, path)
    is_special = os.path.lexists(full_path) and not (os.path.isfile(full_path) or os.path.isdir(full_path))
    if is_special and operation not in _NAMESPACE_OPERATIONS:
        return
    operands = [os.path.join(root, operand) if isinstance(operand, str) else operand for operand in operands]
    try:
        if operation in ("write", "large", "mkdir"):
            os.makedirs(os.path.dirname(full_path), exist_ok=True)
        _OPERATIONS[operation](full_path, *operands)
    except OSError as error:
        if error.errno not in _EXPECTED_ERRNOS:
            raise


def _write_at(path, flags, content, offset=0):
    with closing_fd(os.open(path, os.O_WRONLY | flags, 0o644)) as fd:
        os.pwrite(fd, content, offset)


def _overwrite_file(path, content):
    _write_at(path, os.O_CREAT | os.O_TRUNC, content)


def _replace_file(path, content):
    temporary_path = path + ".new"
    _overwrite_file(temporary_path, content)
    try:
        os.rename(temporary_path, path)
    except IsADirectoryError:
        os.unlink(temporary_path)


def _write_through_mmap(path, content):
    with closing_fd(os.open(path, os.O_RDWR)) as fd:
        if content and os.fstat(fd).st_size >= len(content):
            with mmap.mmap(fd, 0) as mapping:
                mapping[: len(content)] = content


def _punch_hole(path, offset):
    with closing_fd(os.open(path, os.O_RDWR)) as fd:
        syscalls.fallocate(fd, _FALLOC_FL_KEEP_SIZE | _FALLOC_FL_PUNCH_HOLE, offset, BLOCK_BYTES)


def _set_or_clear_xattrs(path, value):
    if value:
        os.setxattr(path, "user.x", value[:9])
        return
    for name in os.listxattr(path):
        os.removexattr(path, name)


def _exchange_paths(left, right):
    cwd = syscalls.AT_FDCWD
    syscalls.renameat2(cwd, os.fsencode(left), cwd, os.fsencode(right), syscalls.RENAME_EXCHANGE)


_OPERATIONS = {
    "write": _overwrite_file,
    "large": lambda path, content: _overwrite_file(path, content + b"0123456" * (MAX_SMALL_FILE_BYTES // 6)),
    "append": lambda path, content: _write_at(path, os.O_APPEND, content),
    "patch": lambda path, offset, content: _write_at(path, 0, content, offset),
    "replace": _replace_file,
    "map": _write_through_mmap,
    "punch": _punch_hole,
    "truncate": os.truncate,
    "xattr": _set_or_clear_xattrs,
    "mkdir": os.mkdir,
    "fifo": os.mkfifo,
    "touch": os.utime,
    "chmod": os.chmod,
    "remove": lambda path: shutil.rmtree(path) if os.path.isdir(path) else os.unlink(path),
    "rename": os.rename,
    "exchange": _exchange_paths,
    "link": lambda source, path: os.link(source, path, follow_symlinks=False),
    "symlink": lambda path, target: os.symlink("nowhere-" + os.path.basename(target), path),
}
