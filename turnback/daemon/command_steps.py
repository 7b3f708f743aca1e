"""Divide the turn of a `turnback run` into a step for each command that the agent starts.

    turnback run ── launcher ── agent ─┬─ bash -c 'make' ── make ── cc     one step
                                       └─ git commit                       another

The agent's own writes form steps too. A command's first write ends the turn's other steps, as a tool call's start
does. A command that is still running then continues in a new step, which ends no other: otherwise two that write at
the same time would begin a step at every write.
"""

import dataclasses
import itertools
import os
from collections.abc import Hashable
from typing import NamedTuple
lazy import shlex

from turnback.processes.process_cache import ProcessInfo, ProcessKey

MAX_STEPS_PER_TURN = 1000
# These resolve a name to a program, so their child's arguments differ from their own.
_PACKAGE_RUNNERS = frozenset([b"bunx", b"npm", b"npx", b"pipx", b"pnpm", b"pnpx", b"uv", b"uvx", b"yarn"])


class Command(NamedTuple):
    """`key` is equal for all processes of one command. `is_final` is false for a fork that may yet execute."""

    key: Hashable
    tool: str
    summary: str
    is_final: bool = True


_MERGED_COMMANDS = Command("merged", "", f"all commands after the first {MAX_STEPS_PER_TURN - 1:,} steps")


@dataclasses.dataclass
class CommandTracker:
    """The commands of one turn."""

    step_count: int = 0
    known_keys: set[Hashable] = dataclasses.field(default_factory=set)

    def find_command(self, root: ProcessKey | None, process: ProcessInfo | None) -> Command | None:
        """Return the command that `process` is part of, or None if it does not descend from `root`."""
        if self.step_count >= MAX_STEPS_PER_TURN - 1:
            return _MERGED_COMMANDS
        ancestors = process.iter_ancestors() if process else iter(())
        chain = list(itertools.takewhile(lambda ancestor: ancestor.key != root, ancestors))
        if not chain or chain[-1].parent is None:
            return None
        agent = chain.pop()
        is_runner_child = False
        while chain and ((is_runner_child and _is_single_command(agent)) or _is_launched_by(chain[-1], agent)):
            is_runner_child = _is_package_runner(agent)
            agent = chain.pop()
        if not chain:
            # A shell executes its last command in its own process, so the arguments are part of the key.
            return Command((agent.key, agent.arguments), *_describe_process(agent))
        command = chain.pop()
        return Command(command.key, *_describe_process(command), is_final=command.arguments != agent.arguments)


def _is_launched_by(child: ProcessInfo, parent: ProcessInfo) -> bool:
    """Return whether `parent` only passes its arguments on, as the npm wrapper of a native program does."""
    if parent.is_shell or child.arguments == parent.arguments or not child.arguments:
        return False
    if _is_package_runner(parent):
        return True
    if child.is_shell:  # a command of the agent, except as in `timeout 60 sh -c SCRIPT`
        return len(child.arguments) > 1 and parent.arguments[-len(child.arguments) :] == child.arguments
    parent_arguments = parent.arguments[1:]
    child_arguments = child.arguments[1:]
    if parent_arguments and child_arguments[-len(parent_arguments) :] == parent_arguments:
        return True
    prefix = parent.arguments[: len(parent.arguments) - len(child_arguments)]
    names = {os.path.basename(argument).partition(b".")[0] for argument in prefix}
    program = os.path.basename(child.arguments[0]).lstrip(b".")
    return prefix + child_arguments == parent.arguments and program in names


def _is_single_command(process: ProcessInfo) -> bool:
    """Return whether `process` is a shell whose script has no operator, as in the `sh -c codex` that npm starts."""
    return process.is_shell and not set(_describe_process(process)[1]) & set(";&|\n")


def _is_package_runner(process: ProcessInfo) -> bool:
    """npm overwrites its arguments with one title, such as `npm exec codex`."""
    arguments = process.arguments[1:] if process.program == "node" else process.arguments
    return bool(arguments) and os.path.basename(arguments[0].partition(b" ")[0]) in _PACKAGE_RUNNERS


def _describe_process(process: ProcessInfo) -> tuple[str, str]:
    """Return the program's name and its command line or, for `sh -c SCRIPT`, the script."""
    arguments = [argument.decode(errors="replace") for argument in process.arguments]
    if process.is_shell:
        for option, script in itertools.pairwise(arguments[1:]):
            if option.startswith("-") and not option.startswith("--") and "c" in option:
                return process.program, script
    return process.program, shlex.join([process.program, *arguments[1:]])
