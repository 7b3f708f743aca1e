"""The commands that finish an incomplete restore, as lines that can be pasted into the calling shell."""

import os
from collections.abc import Sequence

from turnback.cli.context import CommandContext
from turnback.formatting.remedies import PURPOSES_BY_FLAG_REMEDY, format_remedy_flag
from turnback.text import escape_control_characters, pluralize
lazy from turnback.protocol.replies import RestoreReply


def build_advice(result: RestoreReply, context: CommandContext, paths: Sequence[str]) -> list[str]:
    """Return the unrestored paths' count, and a command for each remedy. `paths` are the command's PATH arguments."""
    retry_arguments = result.get("retry")
    if retry_arguments is None:
        return []

    def format_retry(*flags: str, retry_paths: Sequence[str] = paths) -> str:
        separator = ["--"] if any(path.startswith("-") for path in retry_paths) else []
        new_flags = [flag for flag in flags if flag not in retry_arguments]
        return context.format_command(*retry_arguments, *new_flags, *separator, *retry_paths)

    if result["summary"] is None:
        return [f"To redo regardless: {format_retry('--force')}"]
    problems = [*result["conflicts"], *result["failed"]]
    remedies = {remedy for problem in problems for remedy in problem["remedies"]}
    counts = {"left untouched": len(result["conflicts"]), "failed": len(result["failed"])}
    lines = [", ".join(f"{pluralize(count, 'path')} {state}" for state, count in counts.items() if count) + "."]
    lines += [
        f"{purpose}: {format_retry(format_remedy_flag(remedy))}"
        for remedy, purpose in PURPOSES_BY_FLAG_REMEDY.items()
        if remedy in remedies
    ]
    if "select_repository" in remedies:
        group_paths = [
            os.path.relpath(os.path.join(context.client.root, problem["path"]), context.directory)
            for problem in problems
            if "select_repository" in problem["remedies"]
        ]
        lines.append(f"To restore it as a whole: {format_retry(retry_paths=[*paths, *group_paths])}")
    if "check" in remedies:
        lines.append(f"To examine the store: {context.format_command('check')}")
    if remedies - {*PURPOSES_BY_FLAG_REMEDY, "select_repository", "check"}:
        lines.append(f"To finish, once the cause is removed: {format_retry()}")
    if "next_undo" in result:
        next_undo = escape_control_characters(result["next_undo"] or "do nothing")
        lines.append(f"Another undo would {next_undo}.")
    return lines
