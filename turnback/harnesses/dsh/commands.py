"""The daemon's side of dsh's slash commands and of the model's tool."""

import argparse
import os
import re
import shlex
from typing import Annotated, Any, Literal, NoReturn, TypedDict

import msgspec

from turnback.client.operations import BaseClient, RestoreOptions
from turnback.formatting.chat import format_patch_for_user, format_rollback_report
from turnback.formatting.history import format_path_log, format_turn_log
from turnback.harnesses.dsh import formatting
from turnback.harnesses.dsh.turns import MAX_NUMBER_DIGITS, TurnEndEvent, TurnIndex, parse_number
from turnback.protocol.errors import BadRequestError
from turnback.protocol.framing import JsonObject
from turnback.protocol.points import STEP_PATTERN, PointName
from turnback.store.errors import TurnbackError
from turnback.text import escape_control_characters

_MAX_TURNS_WITH_STEPS = 10
_RESTORE_FLAGS = ("--dry-run", "--force", "--merge", "--keep-git")
_FLAGS_USAGE = " ".join(f"[{flag}]" for flag in _RESTORE_FLAGS)
_ROLLBACK_USAGE = f"Usage: /rollback [count] {_FLAGS_USAGE}, where count is 1 or more"
_ROLLER_RESTORE_USAGE = f"Usage: /roller-restore <turn-end-seq|start|0> {_FLAGS_USAGE}"
_TURNBACK_USAGE = (
    "Usage: /turnback [steps | log PATH... | diff [SEQ|STEP [PATH...]] | undo|redo [--resume] | "
    f"restore [--before] SEQ|STEP|start [PATH...]] {_FLAGS_USAGE}"
)


class RestoreRefusedError(TurnbackError):
    """The dsh session is read-only, or a turn is running."""

    code = "restore_refused"


class CommandRequest(msgspec.Struct, forbid_unknown_fields=True):
    """The `request` field of the operation `dsh`, as plugin/commands.js sends it."""

    command: Literal["rollback", "rollback_files", "roller-restore", "turnback"]
    session: str
    directory: str  # the session's working directory
    line: str = ""  # the text after a slash command's name
    arguments: Any = {}  # those of the model's tool
    turn_ends: list[TurnEndEvent] = []
    read_only: bool = False
    busy: Literal["agent", "subagent"] | None = None  # which of them is in a turn
    notify: bool = True


class CommandResult(TypedDict):
    """The result of the operation `dsh`."""

    text: str


class _RollbackToolArguments(msgspec.Struct, forbid_unknown_fields=True):
    count: Annotated[int, msgspec.Meta(ge=1, lt=10**MAX_NUMBER_DIGITS)] = 1


def handle_dsh_request(client: BaseClient, request: JsonObject) -> CommandResult:
    """Execute the CommandRequest in `request`. Raise TurnbackError for invalid arguments or a refused restore."""
    try:
        command_request = msgspec.convert(request, CommandRequest)
    except msgspec.ValidationError as error:
        raise BadRequestError(f"bad request from the dsh plugin ({error}); run `turnback install dsh` again") from None
    return {"text": _CommandRunner(client, command_request).run_command()}


class _CommandRunner:
    """Executes one request. Each `run` method returns the command's output."""

    def __init__(self, client: BaseClient, request: CommandRequest) -> None:
        self._client = client
        self._request = request

    def run_command(self) -> str:
        match self._request.command:
            case "rollback":
                return self._run_rollback(*_parse_rollback_arguments(self._request.line))
            case "rollback_files":
                return self._run_rollback(_parse_tool_count(self._request.arguments), {"by_model": True})
            case "roller-restore":
                return self._run_roller_restore()
            case "turnback":
                return self._run_turnback()

    def _run_rollback(self, count: int, options: RestoreOptions) -> str:
        result = self._client.rollback(count, **self._authorize_restore(options))
        lines = [format_rollback_report(result, self._get_mountpoint())]
        if retry_arguments := result.get("retry"):
            remaining_count = retry_arguments[1]
            advice = formatting.format_advice(result, f"/rollback {remaining_count}")
            lines += [f"Only the user can run this. {line}" for line in advice] if options.get("by_model") else advice
        return "\n".join(lines)

    def _run_roller_restore(self) -> str:
        seq_argument, options = _split_restore_flags(self._request.line)
        seq = _parse_seq(seq_argument, _ROLLER_RESTORE_USAGE)
        turn_index = self._load_turn_index()
        result = self._client.restore(turn_index.find_turn(seq), **self._authorize_restore(options))
        return formatting.format_roller_report(result, seq, turn_index)

    def _run_turnback(self) -> str:
        arguments = _parse_turnback_arguments(self._request.line)
        match arguments.subcommand:
            case None:
                return self._run_turn_list()
            case "steps":
                log = self._client.get_log(session=self._request.session, limit=_MAX_TURNS_WITH_STEPS, steps=True)
                return format_turn_log(log)
            case "log":
                paths = self._resolve_paths(arguments.paths) or []
                return format_path_log(self._client.get_path_log(paths, limit=formatting.MAX_LISTED_TURNS))
            case "diff":
                return self._run_diff(arguments)
            case _:
                return self._run_restore(arguments)

    def _run_turn_list(self) -> str:
        session = self._request.session
        # The additional turn shows whether the list is truncated.
        turns = self._client.get_log(session=session, limit=formatting.MAX_LISTED_TURNS + 1)["turns"]
        return formatting.format_turn_list(turns, self._load_turn_index().get_seqs_by_turn(), session)

    def _run_diff(self, arguments: argparse.Namespace) -> str:
        turn = None if arguments.seq is None else self._resolve_turn(arguments.seq)
        paths = self._resolve_paths(arguments.paths)
        if turn == 0:
            diff = self._client.get_diff(session=self._request.session, start=0, paths=paths)
        else:
            diff = self._client.get_diff(session=self._request.session, turn=turn, paths=paths)
        return format_patch_for_user(diff)

    def _run_restore(self, arguments: argparse.Namespace) -> str:
        options = _build_restore_options(arguments.flags)
        notes = []
        match arguments.subcommand:
            case "undo":
                result = self._client.undo(**self._authorize_restore(options | {"resume": arguments.resume or None}))
            case "redo":
                result = self._client.redo(**self._authorize_restore(options | {"resume": arguments.resume or None}))
            case _:
                turn = self._resolve_turn(arguments.seq)
                paths = self._resolve_paths(arguments.paths)
                result = self._client.restore(
                    turn, before=arguments.before, paths=paths, **self._authorize_restore(options)
                )
                notes = [] if turn else formatting.format_unrecorded_turns(self._load_turn_index())
        return "\n".join(
            [formatting.format_restore_report(arguments.subcommand, result, self._get_mountpoint()), *notes]
        )

    def _authorize_restore(self, options: RestoreOptions) -> RestoreOptions:
        """Return `options` with the session's added. Raise RestoreRefusedError if files must not change now."""
        if not options.get("dry_run"):
            if self._request.read_only:
                raise RestoreRefusedError(
                    "This session is read-only, so nothing was restored. Change its permissions first."
                )
            if self._request.busy:
                actor = "The agent" if self._request.busy == "agent" else "A subagent"
                raise RestoreRefusedError(
                    f"{actor} is in the middle of a turn and would continue with stale file contents. Stop it or wait."
                )
        return {**options, "session": self._request.session, "notify": self._request.notify}

    def _load_turn_index(self) -> TurnIndex:
        turns = self._client.get_log(session=self._request.session, counts=False)["turns"]
        return TurnIndex(self._request.session, turns, self._request.turn_ends)

    def _resolve_turn(self, seq_argument: str) -> PointName:
        if re.fullmatch(STEP_PATTERN, seq_argument):
            return seq_argument
        seq = _parse_seq(seq_argument, _TURNBACK_USAGE)
        return self._load_turn_index().find_turn(seq)

    def _resolve_paths(self, paths: list[str]) -> list[str] | None:
        """Convert `paths` from relative to the session's directory to relative to the workspace."""
        if not paths:
            return None
        directory = os.path.realpath(self._request.directory)
        mountpoint = self._get_mountpoint()
        return [os.path.relpath(os.path.join(directory, path), mountpoint) for path in paths]

    def _get_mountpoint(self) -> str:
        mount_info = self._client.get_mount_info()
        return mount_info["mountpoint"] or mount_info["workspace"]


def _split_restore_flags(line: str) -> tuple[str, RestoreOptions]:
    """Return `line` without its flags, and the options that they set."""
    words = line.split()
    return " ".join(word for word in words if word not in _RESTORE_FLAGS), _build_restore_options(words)


def _build_restore_options(flags: list[str]) -> RestoreOptions:
    return {
        "dry_run": "--dry-run" in flags,
        "force": "--force" in flags,
        "merge": "--merge" in flags,
        "keep_git": "--keep-git" in flags,
    }


def _parse_rollback_arguments(line: str) -> tuple[int, RestoreOptions]:
    count_argument, options = _split_restore_flags(line)
    count = parse_number(count_argument or "1")
    if not count:
        raise BadRequestError(_ROLLBACK_USAGE)
    return count, options


def _parse_tool_count(tool_arguments: object) -> int:
    try:
        return msgspec.convert(tool_arguments, _RollbackToolArguments).count
    except msgspec.ValidationError as error:
        message = f"rollback_files takes only `count`, a positive integer: {error}"
        raise BadRequestError(escape_control_characters(message)) from None


def _parse_seq(text: str, usage: str) -> int:
    seq = 0 if text == "start" else parse_number(text)
    if seq is None:
        raise BadRequestError(usage)
    return seq


class _TurnbackArgumentParser(argparse.ArgumentParser):
    """Raises an exception where ArgumentParser would exit, because it runs in the daemon."""

    def error(self, message: str) -> NoReturn:
        raise BadRequestError(_TURNBACK_USAGE)


def _parse_turnback_arguments(line: str) -> argparse.Namespace:
    parser = _TurnbackArgumentParser(add_help=False)
    subparsers = parser.add_subparsers(dest="subcommand")
    subparsers.add_parser("steps", add_help=False)
    subparsers.add_parser("log", add_help=False).add_argument("paths", nargs="+")
    for subcommand in ("diff", "undo", "redo", "restore"):
        subparser = subparsers.add_parser(subcommand, add_help=False, allow_abbrev=False)
        if subcommand in ("diff", "restore"):
            subparser.add_argument("seq", nargs="?" if subcommand == "diff" else None)
            subparser.add_argument("paths", nargs="*")
        if subcommand == "restore":
            subparser.add_argument("--before", action="store_true")
        if subcommand in ("undo", "redo"):
            subparser.add_argument("--resume", action="store_true")
        if subcommand != "diff":
            for flag in _RESTORE_FLAGS:
                subparser.add_argument(flag, dest="flags", action="append_const", const=flag, default=[])
    try:
        words = shlex.split(line)
    except ValueError:
        raise BadRequestError(f"A quotation mark is not closed. {_TURNBACK_USAGE}") from None
    return parser.parse_args(words)
