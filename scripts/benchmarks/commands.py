"""Short commands, against the start-up time of the interpreter."""

import contextlib
import json
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path

from benchmarks.environment import Environment
from benchmarks.growth import create_history
from benchmarks.table import FUSE, RELEASED, UNMOUNTED, Bound, Row
from benchmarks.timing import Figures, check_condition, run_command, time_call
from turnback.harnesses.install.targets import build_hook_command

_INTERPRETER = "`python -c pass`"
_TURN_COUNT = 100
# In this order, each restore changes a file and the round ends in the state in which it began.
_COMMANDS = (
    "status",
    "log",
    "log --steps",
    "log file-0.txt",
    "diff",
    "show 99 file-0.txt",
    "blame file-0.txt",
    "export 90..100",
    "checkpoint saved",
    "undo",
    "redo",
    "revert 99",
    "rollback",
    "restore 100",
    "checkpoint --delete saved",
    "workspace list",
    "check",
    "gc",
    "purge absent.txt",
    "run -- true",
)
_UNREPORTED_COMMANDS = frozenset({"checkpoint --delete saved"})
_RELEASED_COMMANDS = frozenset({"status", "log", "diff", "show 99 file-0.txt", "undo", "redo", "run -- true"})


def _time_interpreter(environment: Environment, names: Iterable[str]) -> Figures:
    python = environment.get_venv(FUSE) / "bin/python"
    return {name: time_call(run_command, python, "-I", "-c", "pass") for name in names}


def measure_commands(environment: Environment) -> Iterator[Row]:
    """each command on a history of 100 turns, mounted and unmounted"""

    def time_commands(directory: Path, column: str) -> Figures:
        def time_command(command: str) -> float:
            return time_call(environment.run_turnback, directory, *command.split(), column=column)

        commands = [command for command in _COMMANDS if column != RELEASED or command in _RELEASED_COMMANDS]
        figures = {command: time_command(command) for command in commands}
        if column == UNMOUNTED:
            return figures | {"mount": time_command("mount")} | {"unmount": time_command("unmount")}
        return figures

    with contextlib.ExitStack() as stack:
        contenders = {_INTERPRETER: partial(_time_interpreter, environment, [*_COMMANDS, "mount", "unmount"])}
        for column in {FUSE, RELEASED, UNMOUNTED} - environment.skipped_columns:
            directory = stack.enter_context(environment.create_temporary_directory())
            create_history(stack.enter_context(environment.mount_workspace(directory, column)), _TURN_COUNT)
            if column == UNMOUNTED:
                environment.run_turnback(directory, "unmount")
            contenders[column] = partial(time_commands, directory, column)
        results = environment.compare(contenders, 3)
    if UNMOUNTED in results["unmount"]:
        results["unmount"][FUSE] = results["unmount"].pop(UNMOUNTED)
    for command, figures in results.items():
        if command not in _UNREPORTED_COMMANDS:
            yield Row(f"`turnback {command}`", figures, _INTERPRETER)


def measure_hook(environment: Environment) -> Iterator[Row]:
    """the hook as `install` sets it up, before and after a tool call"""
    events = ["PreToolUse", "PostToolUse"]
    command = [environment.get_venv(FUSE) / "bin/python", *build_hook_command("claude-code")[1:]]
    with environment.create_temporary_directory() as directory, environment.mount_workspace(directory) as workspace:

        def time_event(event: str) -> float:
            call = {"tool_name": "Bash", "tool_use_id": "call", "tool_input": {"command": "true"}}
            payload = json.dumps({"hook_event_name": event, "session_id": "hooked", "cwd": str(directory), **call})
            return time_call(run_command, *command, cwd=directory, stdin=payload.encode())

        def time_events() -> Figures:
            return {event: time_event(event) for event in events}

        contenders: dict[str, Callable[[], Figures]] = {
            FUSE: time_events,
            _INTERPRETER: partial(_time_interpreter, environment, events),
        }
        results = environment.compare(contenders, 31)
        check_condition(workspace.get_status_field("turns"), "the hook did not reach the daemon")
    for event, figures in results.items():
        yield Row(f"`turnback hook claude-code`, {event}", figures, _INTERPRETER, [Bound(FUSE, 2, _INTERPRETER)])
