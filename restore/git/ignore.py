"""gitignore rules. They only collapse listings and select mtimes: ignored paths are recorded like all others."""

import bisect
import functools
import logging
import stat
from collections.abc import Callable
from typing import NamedTuple

from turnback.restore.git.config import read_ignore_settings
from turnback.restore.git.encoding import MalformedGitFileError
from turnback.restore.git.files import FileResolver
from turnback.restore.git.index import parse_index
from turnback.restore.git.patterns import PatternList
from turnback.restore.history.reader import VersionReader
from turnback.restore.history.versions import Version

logger = logging.getLogger(__name__)


class _RuleFile(NamedTuple):
    directory: bytes  # absolute; the patterns are relative to it
    patterns: PatternList


class _Worktree:
    """The working tree at the absolute path `root`. Without a `git_directory`, it is in no repository."""

    def __init__(self, files: FileResolver, root: bytes, git_directory: bytes | None) -> None:
        self._files = files
        self._root = root
        self._git_directory = git_directory
        common_directory = b""
        if git_directory is not None:
            common_directory = files.resolve_path(git_directory, files.read_file(git_directory + b"/commondir").strip())
        excludes_path, self._ignore_case = read_ignore_settings(files, git_directory, common_directory)
        local_excludes = files.read_resolved_file(common_directory, b"info/exclude") if git_directory else b""
        user_excludes = files.read_resolved_file(root, excludes_path)
        self.rule_files = self.parse_rules(root, local_excludes) + self.parse_rules(root, user_excludes)

    def parse_rules(self, directory: bytes, data: bytes) -> tuple[_RuleFile, ...]:
        """Return the rule file with the content `data`, or nothing if that is empty."""
        return (_RuleFile(directory, PatternList(data, ignore_case=self._ignore_case)),) if data else ()

    def is_tracked(self, path: bytes) -> bool:
        """Return whether the index has an entry at or below the absolute `path`."""
        tracked_paths = self._tracked_paths
        prefix = path[len(self._root) + 1 :] + b"/"
        position = bisect.bisect_left(tracked_paths, prefix)
        return position < len(tracked_paths) and tracked_paths[position].startswith(prefix)

    @functools.cached_property
    def _tracked_paths(self) -> list[bytes]:
        """Sorted, each with a trailing slash."""
        if self._git_directory is None:
            return []
        read_file = functools.partial(self._files.read_resolved_file, self._git_directory)
        try:
            index = parse_index(read_file(b"index"), read_file)
        except MalformedGitFileError as error:
            logger.info("reading the tracked files of %r failed: %s", self._root, error)
            return []
        return sorted(entry.path + b"/" for entry, _ in index.entries)


class _Directory(NamedTuple):
    """What decides about the entries of one directory."""

    worktree: _Worktree
    rule_files: tuple[_RuleFile, ...]  # highest precedence first
    is_excluded: bool = False  # then so is every entry, whatever the rules say
    ignored_root: bytes | None = None  # absolute
    is_git_metadata: bool = False


class IgnoreRules:
    """The rules of one state of the workspace. `get_version` returns the version of a path in that state.

    As in git, the innermost repository decides, and neither a tracked file nor a directory that has one is ignored.
    """

    def __init__(self, reader: VersionReader, get_version: Callable[[bytes], Version | None]) -> None:
        self._files = FileResolver(reader, get_version)
        self._directories: dict[bytes, _Directory] = {}  # by absolute path

    def find_ignored_root(self, path: bytes, *, is_directory: bool) -> bytes | None:
        """Return the outermost ignored path among `path` and its ancestors, if any. `.git` counts as ignored."""
        absolute_path = self._files.workspace_path + b"/" + path if path else self._files.workspace_path
        if is_directory:
            ignored_root = self._get_directory(absolute_path).ignored_root
        else:
            parent = self._get_directory(absolute_path.rpartition(b"/")[0])
            ignored_root = parent.ignored_root
            if ignored_root is None and _is_excluded(parent, absolute_path, is_directory=False):
                ignored_root = None if parent.worktree.is_tracked(absolute_path) else absolute_path
        return ignored_root and self._files.get_relative_path(ignored_root)

    def _get_directory(self, path: bytes) -> _Directory:
        directories = self._directories
        if not directories:
            directories[self._files.workspace_path] = self._load_workspace_root()
        missing_paths = []
        while path not in directories:
            missing_paths.append(path)
            path = path.rpartition(b"/")[0]
        directory = directories[path]
        for missing_path in reversed(missing_paths):
            directory = directories[missing_path] = self._load_subdirectory(directory, missing_path)
        return directory

    def _load_workspace_root(self) -> _Directory:
        """An enclosing repository applies unless it ignores the whole workspace, as one for dotfiles may."""
        path = self._files.workspace_path
        inner_paths = []
        while (git_directory := self._find_git_directory(path)) is None and path:
            inner_paths.append(path)
            path = path.rpartition(b"/")[0]
        if git_directory is not None:
            directory = self._load_worktree(path, git_directory)
            for inner_path in reversed(inner_paths):
                directory = self._load_subdirectory(directory, inner_path)
            if directory.ignored_root is None:
                return directory
        return self._load_worktree(self._files.workspace_path, None)

    def _load_subdirectory(self, parent: _Directory, path: bytes) -> _Directory:
        if parent.is_git_metadata:
            return parent
        if path.endswith(b"/.git"):
            return parent._replace(ignored_root=parent.ignored_root or path, is_git_metadata=True)
        if (git_directory := self._find_git_directory(path)) is not None:
            return self._load_worktree(path, git_directory)
        if parent.ignored_root is not None:
            return parent
        worktree = parent.worktree
        is_excluded = _is_excluded(parent, path, is_directory=True)
        rule_files = () if is_excluded else self._read_gitignore(worktree, path)
        # A virtual environment or a cache often ignores all its entries, and is then listed as one.
        is_excluded = is_excluded or any(rule_file.patterns.excludes_everything for rule_file in rule_files)
        ignored_root = path if is_excluded and not worktree.is_tracked(path) else None
        return _Directory(worktree, rule_files + parent.rule_files, is_excluded, ignored_root)

    def _load_worktree(self, path: bytes, git_directory: bytes | None) -> _Directory:
        worktree = _Worktree(self._files, path, git_directory)
        return _Directory(worktree, self._read_gitignore(worktree, path) + worktree.rule_files)

    def _read_gitignore(self, worktree: _Worktree, directory: bytes) -> tuple[_RuleFile, ...]:
        return worktree.parse_rules(directory, self._files.read_file(directory + b"/.gitignore"))

    def _find_git_directory(self, worktree_path: bytes) -> bytes | None:
        """Return what `.git` in `worktree_path` is or names, if that has a `HEAD`."""
        files = self._files
        if not files.get_mode(worktree_path + b"/.git"):
            return None
        path = files.resolve_path(worktree_path, b".git")
        if stat.S_ISREG(files.get_mode(path)):
            path = files.resolve_path(worktree_path, files.read_file(path).removeprefix(b"gitdir:").strip())
        return path if files.get_mode(path + b"/HEAD") else None


def _is_excluded(parent: _Directory, path: bytes, *, is_directory: bool) -> bool:
    """Return whether the rules exclude `path`, an entry of `parent`, whether or not it is tracked."""
    if parent.is_excluded or path.endswith(b"/.git"):
        return True
    for directory, patterns in parent.rule_files:
        is_excluded = patterns.match_path(path[len(directory) + 1 :], is_directory=is_directory)
        if is_excluded is not None:
            return is_excluded
    return False
