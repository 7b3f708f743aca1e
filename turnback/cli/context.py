"""The directory that a command acts on, its workspace, and the resolution of PATH arguments."""

import functools
import os
import stat

from turnback import locations
from turnback.cli.progress import InteractiveClient
from turnback.client.history_selection import select_history
from turnback.store.errors import TurnbackError
from turnback.text import quote_shell_argument
from turnback.workspaces.discovery import find_workspace


class CommandContext:
    """`directory_option` is the value of `-C`, if given.

    The directory and the client are resolved on first use, since some commands need neither and `mount` creates the
    workspace.
    """

    def __init__(self, directory_option: str | None) -> None:
        self._directory_option = directory_option

    @functools.cached_property
    def directory(self) -> str:
        """The real path of `-C`, or of the working directory."""
        if self._directory_option is None:
            return _get_working_directory()
        path = self._directory_option
        if not os.path.isabs(path):
            path = os.path.join(_get_working_directory(), path)
        if not _may_be_directory(path):
            raise TurnbackError(f"{self._directory_option} is not a directory; give -C one that exists")
        return os.path.realpath(path)

    @functools.cached_property
    def client(self) -> InteractiveClient:
        """A client for the directory's history. Raises NotAWorkspaceError if there is none."""
        return InteractiveClient.find(self.directory)

    def is_in_workspace(self) -> bool:
        """Return whether a workspace contains the command's directory."""
        return select_history(self.directory, InteractiveClient) is not None

    def select_nearest_workspace(self) -> None:
        """Make `client` that of the nearest workspace, even if one above it has recorded the directory since."""
        if self.is_in_workspace() and (location := find_workspace(self.directory)):
            self.client = InteractiveClient(*location)

    def get_absolute_path(self, path: str) -> str:
        """Return `path` joined to the command's directory."""
        return os.path.join(self.directory, path)

    def resolve_path(self, path: str) -> str:
        """Return a PATH argument relative to the workspace root. A final symlink is not followed."""
        if not path:
            raise TurnbackError("an empty PATH names nothing; use `.` for this directory")
        parent, name = os.path.split(self.get_absolute_path(path).rstrip("/") or "/")
        real_path = os.path.normpath(os.path.join(os.path.realpath(parent), name))
        for root in (self.client.root, locations.read_workspace_path(self.client.store)):
            if root and locations.is_inside(real_path, root):
                return os.path.relpath(real_path, root)
        # The path may be under an `--at` mount point of this workspace.
        if location := find_workspace(os.path.dirname(real_path)):
            root, store = location
            if os.path.samefile(store, self.client.store):
                return os.path.relpath(real_path, root)
        raise TurnbackError(f"{path} is outside the workspace {self.client.root}; only paths in it are recorded")

    def resolve_paths(self, paths: list[str]) -> list[str] | None:
        """Return the `paths` field of a request for PATH arguments. None selects the whole workspace."""
        relative_paths = [self.resolve_path(path) for path in paths]
        return relative_paths if relative_paths and "." not in relative_paths else None

    def format_path(self, path: str) -> str:
        """Return the PATH argument for `path`, which is relative to the workspace root."""
        argument = os.path.relpath(os.path.join(self.client.root, path), self.directory)
        return f"./{argument}" if argument.startswith("-") else argument

    def format_command(self, *arguments: object) -> str:
        """Return a turnback command, in backticks, that acts on this workspace when pasted into the calling shell."""
        prefix = ["turnback"] if self._directory_option is None else ["turnback", "-C", self._directory_option]
        return f"`{' '.join(map(quote_shell_argument, [*prefix, *map(str, arguments)]))}`"

    def chdir_to_root(self) -> str:
        """Change to `/`, so that this process does not keep a mount busy. Return the command's directory."""
        directory = self.directory
        for variable in ("TURNBACK_HOME", "XDG_STATE_HOME"):
            value = os.environ.get(variable)
            if value and not os.path.isabs(os.path.expanduser(value)):
                os.environ[variable] = os.path.abspath(value)
        os.chdir("/")
        return directory


def _may_be_directory(path: str) -> bool:
    try:
        return stat.S_ISDIR(os.stat(path).st_mode)
    except OSError as error:
        # A disconnected mount fails with ENOTCONN, and the command may unmount it. Other errors recur on first use.
        return not isinstance(error, FileNotFoundError | NotADirectoryError)


def _get_working_directory() -> str:
    try:
        return os.getcwd()
    except OSError as error:
        # The turn to be undone may have deleted it, or its mount is disconnected or unmounted.
        shell_directory = os.environ.get("PWD", "")
        if os.path.isabs(shell_directory):
            return os.path.realpath(shell_directory)
        raise TurnbackError(
            f"cannot get the working directory ({error.strerror}); `cd` to the workspace, or name it with -C"
        ) from None
