"""The few git settings that turnback reads. See git-config(1)."""

import io
import logging
import os
import re
from collections.abc import Iterator
from typing import NamedTuple

lazy from dulwich.config import ConfigFile  # slow to import, and most files have no relevant setting

from turnback.restore.git.files import FileResolver
from turnback.restore.git.patterns import matches_glob

logger = logging.getLogger(__name__)

_MAX_INCLUDED_FILES = 100
_IGNORE_KEYWORDS = re.compile(rb"excludesfile|ignorecase|\[\s*include", re.IGNORECASE)
_FALSE_VALUES = (b"false", b"no", b"off", b"0", b"")


class IgnoreSettings(NamedTuple):
    """`core.excludesFile`, with `~` expanded, and `core.ignoreCase`."""

    excludes_path: bytes
    ignore_case: bool


class _Setting(NamedTuple):
    section: bytes  # lower case
    subsection: bytes
    name: bytes  # lower case
    value: bytes


def get_storage_formats(data: bytes) -> tuple[bytes, bytes]:
    """Return the ref format and the object format that the repository configuration `data` declares."""
    settings = _parse_settings(data) if b"extensions" in data.lower() else ()
    extensions = {setting.name: setting.value for setting in settings if setting.section == b"extensions"}
    return extensions.get(b"refstorage", b"files"), extensions.get(b"objectformat", b"sha1")


def read_ignore_settings(files: FileResolver, git_directory: bytes | None, common_directory: bytes) -> IgnoreSettings:
    """Return the settings of a repository, or with no `git_directory`, those of the system and the user."""
    environment = os.environb
    config_home = environment.get(b"XDG_CONFIG_HOME") or os.path.expanduser(b"~/.config")
    paths = []
    if environment.get(b"GIT_CONFIG_NOSYSTEM", b"").lower() in _FALSE_VALUES:
        paths.append(environment.get(b"GIT_CONFIG_SYSTEM", b"/etc/gitconfig"))
    if b"GIT_CONFIG_GLOBAL" in environment:
        paths.append(environment[b"GIT_CONFIG_GLOBAL"])
    else:
        paths += [config_home + b"/git/config", os.path.expanduser(b"~/.gitconfig")]
    if git_directory is not None:
        paths += [common_directory + b"/config", git_directory + b"/config.worktree"]
    loader = _ConfigLoader(files, git_directory)
    core = {item.name: item.value for path in paths for item in loader.load_file(path) if item.section == b"core"}
    return IgnoreSettings(
        os.path.expanduser(core.get(b"excludesfile", config_home + b"/git/ignore")),
        core.get(b"ignorecase", b"").lower() not in _FALSE_VALUES,
    )


class _ConfigLoader:
    """Expands includes. dulwich would resolve their paths itself, possibly through the mount."""

    def __init__(self, files: FileResolver, git_directory: bytes | None) -> None:
        self._files = files
        self._git_directory = git_directory
        self._include_count = 0

    def load_file(self, path: bytes) -> Iterator[_Setting]:
        data = self._files.read_resolved_file(b"", path)
        directory = os.path.dirname(path)
        for setting in _parse_settings(data) if _IGNORE_KEYWORDS.search(data) else ():
            yield setting
            if setting.name == b"path" and self._is_included(setting, directory):
                self._include_count += 1
                yield from self.load_file(os.path.join(directory, os.path.expanduser(setting.value)))

    def _is_included(self, setting: _Setting, directory: bytes) -> bool:
        if self._include_count >= _MAX_INCLUDED_FILES:
            return False
        if setting.section != b"includeif" or self._git_directory is None:
            return setting.section == b"include"
        keyword, _, glob = setting.subsection.partition(b":")
        if glob.endswith(b"/"):
            glob += b"**"
        if keyword == b"onbranch":
            head = self._files.read_file(self._git_directory + b"/HEAD").strip()
            return matches_glob(b"ref: refs/heads/" + glob, head, ignore_case=False)
        glob = directory + glob[1:] if glob.startswith(b"./") else os.path.expanduser(glob)
        glob = glob[1:] if glob.startswith(b"/") else b"**/" + glob
        is_match = matches_glob(glob, self._git_directory[1:], ignore_case=keyword == b"gitdir/i")
        return keyword in (b"gitdir", b"gitdir/i") and is_match


def _parse_settings(data: bytes) -> list[_Setting]:
    try:
        config = ConfigFile.from_file(io.BytesIO(data), expand_includes=False)
    except ValueError as error:
        logger.warning("parsing a git configuration file failed: %s", error)
        return []
    return [
        _Setting(section[0].lower(), b"".join(section[1:]), name.lower(), value)
        for section in config.sections()
        for name, value in config.items(section)
    ]
