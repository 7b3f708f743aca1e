"""Forward trashed files to the user's home trash, where they would go without the mount.

By the freedesktop.org Trash specification, a file on another file system than the home directory goes to `.Trash-UID`
at the top of its own, which here is the workspace. So the daemon hides that directory from git at once. Before the step
ends, it copies each entry to the home trash and deletes it, which leaves a plain deletion in the history.
"""

import errno
import itertools
import os
import re
import shutil
import stat
from pathlib import Path
lazy import urllib.parse

from turnback import locations
from turnback.service.workspace import OpenWorkspace
from turnback.store.capture.errors import CopyRequired
from turnback.store.linux.files import closing_fd, suppress_errnos, suppress_os_errors
from turnback.store.linux.syscalls import is_mount_root
from turnback.store.records import StepRecord

_INFO_SUFFIX = b".trashinfo"
_MAX_INFO_BYTES = 1 << 16
_PATH_LINE_PATTERN = re.compile(rb"^Path=(?!/)", re.MULTILINE)


class TrashForwarder:
    """Both methods use the recorder, so the caller must exclude its other users."""

    def __init__(self, workspace: OpenWorkspace) -> None:
        self._workspace = workspace
        self._recorder = workspace.recorder
        self._tree = workspace.recorder.tree
        self._trash_path = b".Trash-%d" % os.getuid()
        self._files_prefix = self._trash_path + b"/files/"
        self._ignore_path = self._trash_path + b"/.gitignore"
        data_home = os.environ.get("XDG_DATA_HOME") or os.path.expanduser("~/.local/share")
        self._home_trash = Path(os.path.abspath(data_home), "Trash")
        self.pending_steps: dict[bytes, StepRecord] = {}  # by the name of the entry

    def prepare_rename(self, step: StepRecord, target_path: bytes) -> None:
        """Call this before each rename. It may raise WouldBlock."""
        if not target_path.startswith(self._files_prefix):
            return
        name = target_path.removeprefix(self._files_prefix)
        # At the top of a file system, the trash is in the workspace without turnback too.
        if b"/" in name or is_mount_root(self._tree.root_fd):
            return
        with self._tree.open_parent(self._ignore_path) as handle, suppress_errnos(errno.EEXIST):
            self._recorder.create_entry(step, handle, lambda: _create_file(handle.proc_path, b"*\n"))
        self.pending_steps[name] = step

    def forward_entries(self) -> None:
        """An entry that fails stays in the workspace's trash."""
        pending_steps, self.pending_steps = self.pending_steps, {}
        if locations.is_inside(str(self._home_trash), self._workspace.path):
            return
        for name, trashing_step in pending_steps.items():
            step = self._recorder.begin_step(trashing_step.owners) if trashing_step.end_seq else trashing_step
            with suppress_os_errors(f"forwarding {name!r} to the home trash", errno.ENOENT):
                self._forward_entry(step, name)
            if step is not trashing_step:
                self._recorder.end_step(step)
        self._recorder.flush()

    def _forward_entry(self, step: StepRecord, name: bytes) -> None:
        info_path = b"%s/info/%s%s" % (self._trash_path, name, _INFO_SUFFIX)
        with self._tree.open_parent(info_path) as handle, closing_fd(self._tree.open_file(handle, os.O_RDONLY)) as fd:
            info = os.read(fd, _MAX_INFO_BYTES)
        absolute_prefix = urllib.parse.quote(os.fsencode(self._workspace.path) + b"/").encode()
        with self._tree.open_parent(self._files_prefix + name) as handle:
            self._copy_to_home_trash(handle.proc_path, name, _PATH_LINE_PATTERN.sub(b"Path=" + absolute_prefix, info))
        self._remove_tree(step, self._files_prefix + name)
        self._remove_tree(step, info_path)
        if not any(self._tree.list_directory(self._trash_path + part) for part in (b"/info", b"/files")):
            self._remove_tree(step, self._trash_path)

    def _copy_to_home_trash(self, source_path: bytes, name: bytes, info: bytes) -> None:
        """As the specification requires, reserve a unique name by creating its info file first."""
        for directory in (self._home_trash, self._home_trash / "info", self._home_trash / "files"):
            directory.mkdir(0o700, parents=True, exist_ok=True)
        for number in itertools.count(1):
            unique_name = name if number == 1 else b"%s.%d" % (name, number)
            info_path = self._home_trash / "info" / os.fsdecode(unique_name + _INFO_SUFFIX)
            target_path = self._home_trash / "files" / os.fsdecode(unique_name)
            with suppress_errnos(errno.EEXIST):
                if not os.path.lexists(target_path):
                    _create_file(bytes(info_path), info)
                    break
        try:
            _copy_tree(os.fsdecode(source_path), str(target_path))
        except OSError:
            if not os.path.lexists(target_path):  # a partial copy remains visible, so that it can be deleted
                info_path.unlink()
            raise

    def _remove_tree(self, step: StepRecord, root_path: bytes) -> None:
        paths = [root_path]
        for path in paths:  # breadth first, so the reverse order has children before their parents
            paths += [path + b"/" + name for name, _, _ in self._tree.list_directory(path)]
        for path in reversed(paths):
            with self._tree.open_parent(path, stat.S_IWUSR | stat.S_IXUSR) as handle:
                while stat_result := handle.lstat():
                    try:
                        self._recorder.remove_entry(step, handle, stat_result)
                    except CopyRequired as error:
                        self._recorder.copy_cache.make_copy(error.copy_id)


def _create_file(path: bytes, content: bytes) -> None:
    with closing_fd(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)) as fd:
        os.write(fd, content)


def _copy_tree(source: str, target: str) -> None:
    if stat.S_ISDIR(os.lstat(source).st_mode):
        shutil.copytree(source, target, symlinks=True, copy_function=_copy_file)
    else:
        _copy_file(source, target)


def _copy_file(source: str, target: str) -> None:
    """Recreate a special file, which must not be read. The daemon's umask is 0, but the trash is owner-only."""
    stat_result = os.lstat(source)
    if stat.S_ISREG(stat_result.st_mode) or stat.S_ISLNK(stat_result.st_mode):
        shutil.copy2(source, target, follow_symlinks=False)
    else:
        os.mknod(target, stat_result.st_mode, stat_result.st_rdev)
