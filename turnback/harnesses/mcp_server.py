"""`turnback mcp`: stdio tools with which a model inspects and undoes its own session's changes.

A sandboxed shell often cannot connect to the daemon's socket, but a harness starts MCP servers outside its sandbox.
"""

import contextlib
import os
from collections.abc import Iterator, Mapping
from importlib import metadata
from typing import Annotated, Any, NamedTuple

from mcp.server.mcpserver import Context, MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from mcp.types import ToolAnnotations
from pydantic import Field

from turnback.client.client import Client
from turnback.client.operations import RestoreOptions
from turnback.formatting.chat import format_patch_for_model, format_restore_lines, format_rollback_report
from turnback.formatting.history import format_path_log, format_turn_log
from turnback.formatting.remedies import PURPOSES_BY_FLAG_REMEDY, format_remedy_flag
from turnback.processes.procfs import find_harness_pid, read_proc_file
from turnback.protocol.replies import RestoreReply
from turnback.store.errors import TurnbackError
from turnback.text import escape_control_characters, quote_shell_argument

_QUERY_ANNOTATIONS = ToolAnnotations(read_only_hint=True, open_world_hint=False)
_RESTORE_ANNOTATIONS = ToolAnnotations(read_only_hint=False, destructive_hint=True, open_world_hint=False)
_SESSION_VARIABLE = "TURNBACK_SESSION"
_DEFAULT_SESSION = "default"
_UNKNOWN_SESSION_CODE = "unknown_session"

# Not `type` statements: pydantic would emit those as $ref, and the tools' schemas should stay flat.
PositiveInt = Annotated[int, Field(ge=1, strict=True)]
NonNegativeInt = Annotated[int, Field(ge=0, strict=True)]
StepName = Annotated[str, Field(description="A step from list_turns, such as 3.2, or a checkpoint")]
Paths = Annotated[tuple[str, ...], Field(description="Only these files or directories")]
DryRun = Annotated[bool, Field(description="Only report what would change")]
Resume = Annotated[bool, Field(description="Only retry the paths that the previous call left")]


class UnknownCallerError(TurnbackError):
    """A tool call cannot be attributed to exactly one session."""

    code = "unknown_caller"


class _Caller(NamedTuple):
    """The session that made a tool call."""

    client: Client
    session: str
    directory: str

    def resolve_paths(self, paths: tuple[str, ...]) -> list[str] | None:
        """Convert `paths` from relative to the server's directory to relative to the workspace."""
        return [os.path.relpath(os.path.join(self.directory, path), self.client.root) for path in paths] or None

    def build_restore_options(self, *, dry_run: bool, resume: bool = False) -> RestoreOptions:
        """With `by_model`, the daemon confines a restore to the session and rejects `force`."""
        return {"session": self.session, "by_model": True, "dry_run": dry_run, "resume": resume or None}

    def format_restore_result(self, result: RestoreReply, finishing_call: str, paths: tuple[str, ...] = ()) -> str:
        """`finishing_call` is the tool call that retries what `result` left, and `paths` are the call's argument."""
        heading = f"{result['summary']}:" if result["summary"] else "nothing to restore"
        if result["summary"] is None and "retry" in result:
            heading = "nothing was restored:"
        if result["dry_run"]:
            heading = f"dry run, nothing was changed; {heading}"
        lines = [escape_control_characters(heading), *format_restore_lines(result, self.client.root)]
        lines += self.format_advice(result, finishing_call, paths)
        if next_undo := result.get("next_undo"):
            lines.append(escape_control_characters(f"another undo_turn would {next_undo}"))
        return "\n".join(lines)

    def format_advice(self, result: RestoreReply, finishing_call: str, paths: tuple[str, ...] = ()) -> list[str]:
        """Return how the model, and how the user, can finish an incomplete restore."""
        if "retry" not in result or result["dry_run"]:
            return []
        remedies = {remedy for problem in (*result["conflicts"], *result["failed"]) for remedy in problem["remedies"]}
        lines = [f"to finish, once the cause is removed: {finishing_call}"] if result["summary"] else []
        for remedy, purpose in PURPOSES_BY_FLAG_REMEDY.items():
            if remedy in (remedies if result["summary"] else {"force"}):
                arguments = ["turnback", "-C", self.directory, *result["retry"], format_remedy_flag(remedy)]
                command = " ".join(map(quote_shell_argument, [*arguments, "--", *paths] if paths else arguments))
                lines.append(f"Only the user can run this. {purpose}: `{command}`")
        return lines


def _format_resuming_call(tool: str, result: RestoreReply, *, resume: bool) -> str:
    """A call that changed nothing is not recorded, so there is nothing to resume."""
    return f"{tool} with resume=true" if resume or result["written"] or result["deleted"] else f"{tool} again"


class _Tools:
    """Each public method is an MCP tool. Its name, parameters and docstring are sent to the model."""

    def __init__(self, directory: str) -> None:
        self._directory = directory

    def list_turns(self, context: Context, *, limit: PositiveInt = 20, steps: bool = False) -> str:
        """List this session's newest turns, oldest first, with their file counts. `steps` adds their tool calls."""
        with self._identify_caller(context) as caller:
            log = caller.client.get_log(session=caller.session, limit=limit, steps=steps)
        return format_turn_log(log)

    def file_history(self, context: Context, *, path: str, limit: PositiveInt = 20) -> str:
        """List this session's newest changes to a file or directory, across renames, each with its step."""
        with self._identify_caller(context) as caller:
            log = caller.client.get_path_log(caller.resolve_paths((path,)) or [], session=caller.session, limit=limit)
        return format_path_log(log)

    def diff_turn(self, context: Context, *, turn: PositiveInt | StepName | None = None, paths: Paths = ()) -> str:
        """Show what one of this session's turns or steps changed, as a patch. By default the newest changing turn."""
        with self._identify_caller(context) as caller:
            diff = caller.client.get_diff(session=caller.session, turn=turn, paths=caller.resolve_paths(paths))
        return format_patch_for_model(diff)

    def rollback_files(self, context: Context, *, count: PositiveInt = 1, dry_run: DryRun = False) -> str:
        """Undo this session's newest `count` file mutations (one file in one tool call), shell commands included."""
        with self._identify_caller(context) as caller:
            result = caller.client.rollback(count, **caller.build_restore_options(dry_run=dry_run))
        _, remaining_count, *_ = result.get("retry") or ("rollback", count)
        advice = caller.format_advice(result, f"rollback_files with count={remaining_count}")
        return "\n".join([format_rollback_report(result, caller.client.root), *advice])

    def restore_turn(
        self,
        context: Context,
        *,
        turn: NonNegativeInt | StepName,
        before: bool = False,
        paths: Paths = (),
        dry_run: DryRun = False,
    ) -> str:
        """Restore this session's files to the end of `turn` (0: the start), or `before` it. Others' changes stay."""
        with self._identify_caller(context) as caller:
            options = caller.build_restore_options(dry_run=dry_run)
            result = caller.client.restore(turn, before=before, paths=caller.resolve_paths(paths), **options)
        return caller.format_restore_result(result, "restore_turn again, with the same arguments", paths)

    def undo_turn(self, context: Context, *, dry_run: DryRun = False, resume: Resume = False) -> str:
        """Undo this session's newest turn that changed files."""
        with self._identify_caller(context) as caller:
            result = caller.client.undo(**caller.build_restore_options(dry_run=dry_run, resume=resume))
        return caller.format_restore_result(result, _format_resuming_call("undo_turn", result, resume=resume))

    def redo_turn(self, context: Context, *, dry_run: DryRun = False, resume: Resume = False) -> str:
        """Reverse this session's last undo or restore."""
        with self._identify_caller(context) as caller:
            result = caller.client.redo(**caller.build_restore_options(dry_run=dry_run, resume=resume))
        return caller.format_restore_result(result, _format_resuming_call("redo_turn", result, resume=resume))

    @contextlib.contextmanager
    def _identify_caller(self, context: Context) -> Iterator[_Caller]:
        """Yield the caller, and convert a TurnbackError to a ToolError.

        The result is not cached, because the server outlives a conversation that the user clears or switches from.
        """
        try:
            client = Client.find(self._directory)
            yield _Caller(client, _find_session(client, context.request_context.meta or {}), self._directory)
        except TurnbackError as error:
            raise ToolError(escape_control_characters(str(error))) from None


def run_mcp_server(directory: str) -> None:
    """Serve the tools for the workspace that contains `directory`, until standard input closes."""
    tools = _Tools(os.path.realpath(directory))
    server = MCPServer("turnback", version=metadata.version("turnback"), log_level="WARNING")
    for query_tool in (tools.list_turns, tools.file_history, tools.diff_turn):
        server.add_tool(query_tool, annotations=_QUERY_ANNOTATIONS, structured_output=False)
    for restore_tool in (tools.rollback_files, tools.restore_turn, tools.undo_turn, tools.redo_turn):
        server.add_tool(restore_tool, annotations=_RESTORE_ANNOTATIONS, structured_output=False)
    os.chdir("/")  # a working directory in the workspace would prevent unmounting
    server.run()


def _find_session(client: Client, request_metadata: Mapping[str, Any]) -> str:
    """Return the caller's session, by the rules in docs/harnesses.md."""
    codex_session = request_metadata.get("sessionId") if "x-codex-turn-metadata" in request_metadata else None
    # If Codex skips untrusted hooks, the session that it names has never been registered.
    if isinstance(codex_session, str) and _has_turns(client, codex_session):
        return codex_session
    harness_pid = find_harness_pid(os.getpid())
    if configured_session := _get_configured_session(harness_pid):
        return configured_session
    # Query the harness's pid: the marker that this process inherited may name a conversation that has ended.
    owners = client.get_owners(harness_pid)
    sessions = owners["nearest_sessions"] or owners["sessions"]
    if len(sessions) == 1:
        return sessions[0]
    if sessions:
        raise UnknownCallerError(
            f"several sessions share this agent's process (pid {harness_pid}), so the caller is ambiguous; "
            "ask the user to run the command in a terminal"
        )
    # During a `turnback turn begin` without options, this session owns all unattributed changes.
    if _has_turns(client, _DEFAULT_SESSION):
        return _DEFAULT_SESSION
    raise UnknownCallerError(
        "turnback has no session for this agent; ask the user to start it with `turnback run -- COMMAND`"
    )


def _has_turns(client: Client, session: str) -> bool:
    try:
        return bool(client.get_log(session=session, limit=1, counts=False)["turns"])
    except TurnbackError as error:
        if error.code != _UNKNOWN_SESSION_CODE:
            raise
        return False


def _get_configured_session(harness_pid: int) -> str | None:
    """Return TURNBACK_SESSION if the server's configuration sets it, but not if it is inherited from the harness."""
    session = os.environ.get(_SESSION_VARIABLE)
    harness_environment = read_proc_file(harness_pid, "environ")
    if not session or not harness_environment:
        return None
    is_inherited = os.fsencode(f"{_SESSION_VARIABLE}={session}") in harness_environment.split(b"\0")
    return None if is_inherited else session
