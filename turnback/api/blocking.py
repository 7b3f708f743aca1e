"""Workspace and Session. The asynchronous classes run these methods on worker threads."""

import contextlib
import errno
import os
import uuid
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Literal, Self, TypedDict, Unpack, override

from msgspec import convert

from turnback import locations
from turnback.api.results import BlamedLine, Change, Checkpoint, Diff, Log, PathChange, Problem, Restored, Status
from turnback.api.working_directory import enter_mount, leave_mount
from turnback.client.client import Client
from turnback.client.lifecycle import CaptureChoice, mount_workspace, release_mount
from turnback.client.operations import ChangeRange, SessionIdentity
from turnback.protocol.errors import NotMountedError
from turnback.protocol.framing import JsonObject, ProgressCallback
from turnback.protocol.points import PointName
from turnback.workspaces.discovery import select_workspace
from turnback.workspaces.shims import is_filtered
from turnback.workspaces.tool_environment import get_tool_environment

type AnyPath = str | os.PathLike[str]
type TurnRange = PointName | tuple[PointName, PointName | None] | None
type Relation = Literal["subagent", "fork"]

# A warning is attributed to the first frame outside these files, which is the caller of the API.
_INTERNAL_FILE_PREFIXES = (
    os.path.join(os.path.dirname(locations.__file__), ""),
    contextlib.__file__.removesuffix("py"),
)
_UNUSABLE_DIRECTORY_ERRNOS = frozenset(
    {errno.ENOENT, errno.ENOTDIR, errno.EACCES, errno.ELOOP, errno.ENAMETOOLONG, errno.ENOTCONN, errno.ECONNABORTED}
)


class RestoreOptions(TypedDict, total=False):
    """The keyword arguments of the restore methods: see docs/protocol.md."""

    dry_run: bool
    force: bool
    merge: bool
    keep_git: bool
    hunks: bool
    hunk_ids: list[str]
    resume: bool
    all: bool
    all_sessions: bool
    by_model: bool
    notify: bool


class _ScopedClient(Client):
    """Adds `session`, if given, to every request, and issues the warnings in a reply through `warnings`."""

    def __init__(self, client: Client, session: str | None) -> None:
        super().__init__(client.root, client.store)
        self._session_field = {} if session is None else {"session": session}

    @override
    def send_request(self, op: str, *, on_progress: ProgressCallback | None = None, **fields: Any) -> JsonObject:
        reply = super().send_request(op, on_progress=on_progress, **self._session_field, **fields)
        if reply.get("stopped"):
            _issue_warning(f"recording of {self.root} had stopped; later changes were not recorded")
        if op != "status" and reply.get("sync_error"):  # in `status` it is part of the result
            _issue_warning(reply["sync_error"])
        return reply


def _issue_warning(message: str) -> None:
    warnings.warn(message, skip_file_prefixes=_INTERNAL_FILE_PREFIXES)


class HistoryClient:
    """Queries and restores, for one session or, if `session` is None, for the whole workspace.

    A path argument is absolute or relative to the workspace. A refused request raises TurnbackError.
    """

    def __init__(self, client: Client, session: str | None = None) -> None:
        self._client = _ScopedClient(client, session)

    @property
    def path(self) -> Path:
        """The mount point. Only changes made under it are recorded."""
        return Path(self._client.root)

    def _resolve_path(self, path: AnyPath) -> str:
        return os.path.relpath(self.path / path, self.path)

    def _resolve_paths(self, paths: tuple[AnyPath, ...]) -> list[str] | None:
        return [self._resolve_path(path) for path in paths] or None

    def _build_change_range(self, turns: TurnRange, paths: tuple[AnyPath, ...]) -> ChangeRange:
        if isinstance(turns, tuple):
            return ChangeRange(start=turns[0], end=turns[1], paths=self._resolve_paths(paths))
        return ChangeRange(turn=turns, paths=self._resolve_paths(paths))

    def log(self, *, limit: int | None = None, before: int | None = None, steps: bool = False) -> Log:
        """Return the newest `limit` turns before turn `before`, oldest first. `steps` fills each turn's `steps`."""
        return convert(self._client.get_log(limit=limit, before=before, steps=steps), Log)

    def path_log(self, path: AnyPath, *paths: AnyPath, limit: int | None = None) -> list[PathChange]:
        """Return the newest `limit` changes to those files and directories, across renames, oldest first."""
        reply = self._client.get_path_log(list(map(self._resolve_path, (path, *paths))), limit=limit)
        return convert(reply["changes"], list[PathChange])

    def changes(self, turns: TurnRange = None, *paths: AnyPath, all_sessions: bool = False) -> list[Change]:
        """Return the paths changed in one turn, or between the ends of two.

        The default is the newest turn that changed a path.
        """
        change_range = self._build_change_range(turns, paths) | {"all_sessions": all_sessions}
        return convert(self._client.get_changes(**change_range)["changes"], list[Change])

    def diff(self, turns: TurnRange = None, *paths: AnyPath, all_sessions: bool = False, ignored: bool = False) -> Diff:
        """Return the changes that `changes` lists, as a patch that `git apply` accepts."""
        change_range = self._build_change_range(turns, paths) | {"all_sessions": all_sessions}
        return convert(self._client.get_diff(ignored=ignored, **change_range), Diff)

    def export(self, turns: TurnRange = None, *paths: AnyPath, all_sessions: bool = False) -> Diff:
        """Return as `patch` an mbox that `git am` accepts, with a commit per turn."""
        change_range = self._build_change_range(turns, paths) | {"all_sessions": all_sessions}
        reply = self._client.export_turns(**change_range)
        return Diff(reply["mbox"], convert(reply["omitted"], list[Problem]))

    def restore(
        self, turn: PointName, *paths: AnyPath, before: bool = False, **options: Unpack[RestoreOptions]
    ) -> Restored:
        """Restore `paths` (default: all) to their state at the end of `turn`, or just `before` it. 0 is the start."""
        return convert(self._client.restore(turn, before=before, paths=self._resolve_paths(paths), **options), Restored)

    def revert(self, turn: PointName, *paths: AnyPath, **options: Unpack[RestoreOptions]) -> Restored:
        """Reverse the changes of `turn` to `paths` (default: all), and retain those of later turns."""
        return convert(self._client.revert(turn, paths=self._resolve_paths(paths), **options), Restored)

    def undo(self, **options: Unpack[RestoreOptions]) -> Restored:
        """Reverse the newest turn that changed a path."""
        return convert(self._client.undo(**options), Restored)

    def redo(self, **options: Unpack[RestoreOptions]) -> Restored:
        """Reverse the newest restore."""
        return convert(self._client.redo(**options), Restored)

    def rollback(self, count: int = 1, **options: Unpack[RestoreOptions]) -> Restored:
        """Reverse the newest `count` file mutations. A mutation is one path in one step."""
        return convert(self._client.rollback(count, **options), Restored)


class Session(HistoryClient):
    """One conversation. It owns the changes of this process and its descendants."""

    def __init__(
        self,
        client: Client,
        name: str,
        *,
        parent: str | None = None,
        relation: Relation = "subagent",
        wraps_commands: bool = False,
    ) -> None:
        super().__init__(client, name)
        self._wraps_commands = wraps_commands
        self.name = name
        self._lineage = SessionIdentity() if parent is None else SessionIdentity(parent=parent, relation=relation)

    @property
    def env(self) -> dict[str, str]:
        """Environment variables that attribute a child process to this session, and let git find its repository."""
        return {"TURNBACK_SESSION": self.name, **get_tool_environment(self._client.root)}

    def _get_capture(self) -> str | None:
        client = Client(self._client.root, self._client.store)  # `where` takes no session
        if not client.is_mounted():
            return None
        return "seccomp" if client.get_mount_info()["mountpoint"] is None else "fuse"

    def wrap_command(self, command: Sequence[AnyPath]) -> list[str]:
        """Return the arguments that run `command` so that it is recorded. On a mount, those are its own."""
        arguments = [os.fspath(argument) for argument in command]
        if self._get_capture() != "seccomp":
            return arguments
        return [*locations.get_interpreter_command(), "-m", "turnback.shim", self._client.store, *arguments]

    def _prepare_recording(self) -> SessionIdentity:
        """Ensure that this process's writes go through the mount, and return the identity to begin a turn or step."""
        if self._get_capture() == "fuse":
            enter_mount(self._client.root)
        elif not (self._wraps_commands or is_filtered(os.getpid(), self._client.store)):
            raise NotMountedError(f"{self.path} is not mounted, so nothing would be recorded; use `Workspace.mount`")
        return self._lineage | {"pid": os.getpid()}

    @contextlib.contextmanager
    def turn(self, label: str = "") -> Iterator[int]:
        """Record the block as a turn, and yield its number. An exception ends the turn and undoes nothing."""
        turn_number = self._client.begin_turn(label=label, **self._prepare_recording())["turn"]
        try:
            yield turn_number
        finally:
            self._client.end_turn()

    @contextlib.contextmanager
    def step(self, tool: str = "", summary: str = "") -> Iterator[None]:
        """Record the block as one tool call within a turn. Steps may overlap. The log shows `tool` and `summary`."""
        call_id = uuid.uuid4().hex
        self._client.begin_call(call=call_id, tool=tool, summary=summary, **self._prepare_recording())
        try:
            yield
        finally:
            self._client.end_call(call=call_id)

    def notice(self) -> str | None:
        """Return text for the model on what restores have changed since the previous call, if anything."""
        return self._client.take_notice()["notice"]

    def end(self) -> None:
        """Stop attributing this process's changes to the session. The history is retained."""
        self._client.end_session()


class Workspace(HistoryClient):
    """A recorded directory. Create one with `find` or `mount`."""

    _wraps_commands = False  # the caller has accepted a capture that records only `Session.wrap_command`

    @classmethod
    def find(cls, directory: AnyPath = ".") -> Self:
        """Return the nearest workspace at or above `directory`, mounted or not."""
        return cls(Client.find(os.fspath(directory)))

    @classmethod
    @contextlib.contextmanager
    def mount(
        cls,
        directory: AnyPath = ".",
        *,
        at: AnyPath | None = None,
        allow_other: bool = False,
        capture: CaptureChoice | None = None,
    ) -> Iterator[Self]:
        """Mount the workspace of `directory` if needed. A mount made for it ends once nothing else uses it.

        A `capture` of "seccomp" or "auto" may mount nothing. Then only the commands of `Session.wrap_command` are
        recorded.
        """
        if capture not in (None, "auto", "fuse", "seccomp"):
            raise ValueError(f"capture must be 'auto', 'fuse' or 'seccomp', not {capture!r}")
        if capture in ("auto", "seccomp") and (at is not None or allow_other):
            raise ValueError(f"`at` and `allow_other` need a mount, so capture must be 'fuse', not {capture!r}")
        directory = os.fspath(directory)
        with _open_workspace_root(directory) as backing_fd:
            result = mount_workspace(
                directory,
                capture=capture,
                at=None if at is None else os.fspath(at),
                allow_other=allow_other,
                is_leased=True,
            )
            try:
                enter_mount(result.mountpoint)
                workspace = cls(Client(result.mountpoint, result.client.store))
                workspace._wraps_commands = capture in ("auto", "seccomp")
                yield workspace
            finally:
                with contextlib.ExitStack() as stack:
                    if result.started and result.capture == "fuse" and backing_fd is not None:
                        stack.enter_context(leave_mount(result.mountpoint, backing_fd))
                    release_mount(result)

    def session(
        self, name: str | None = None, *, parent: str | None = None, relation: Relation = "subagent"
    ) -> Session:
        """Return the session called `name`, or a new one. `parent` and `relation` apply only if it is new."""
        name = name or f"python-{uuid.uuid4().hex[:8]}"
        return Session(self._client, name, parent=parent, relation=relation, wraps_commands=self._wraps_commands)

    def status(self) -> Status:
        """Return the state of the mount and the store."""
        return convert(self._client.get_status(), Status)

    def show(self, turn: PointName, path: AnyPath) -> bytes:
        """Return the content of the file `path` at the end of `turn`."""
        return b"".join(self._client.read_file_chunks(turn, self._resolve_path(path)))

    def blame(self, path: AnyPath) -> list[BlamedLine]:
        """Return each line of the text file `path`, with the step and the prompt that last wrote it."""
        reply = self._client.get_blame(self._resolve_path(path))
        prompts: dict[str | None, str] = {name: step["prompt"] for name, step in reply["steps"].items()}
        return [BlamedLine(**line, prompt=prompts.get(line["step"])) for line in reply["lines"]]

    def checkpoint(self, name: str) -> None:
        """Name the present moment. The name is then usable wherever a turn is."""
        self._client.create_checkpoint(name)

    def list_checkpoints(self) -> list[Checkpoint]:
        """Return all checkpoints, oldest first."""
        return convert(self._client.list_checkpoints()["checkpoints"], list[Checkpoint])

    def delete_checkpoint(self, name: str) -> None:
        """Delete a checkpoint. A process that a session owns is refused."""
        self._client.delete_checkpoint(name)


@contextlib.contextmanager
def _open_workspace_root(directory: str) -> Iterator[int | None]:
    """Yield an O_PATH descriptor of the directory that a mount would cover, or None if it cannot be opened."""
    with contextlib.ExitStack() as stack:
        root_fd = None
        try:
            root_fd = os.open(select_workspace(directory).root, os.O_PATH)
        except OSError as error:
            # `mount_workspace` then reports the same condition as a TurnbackError, or clears a disconnected mount.
            if error.errno not in _UNUSABLE_DIRECTORY_ERRNOS:
                raise
        else:
            stack.callback(os.close, root_fd)
        yield root_fd
