"""Blame against `git blame`."""

import random
from collections.abc import Iterator

from benchmarks.environment import Environment
from benchmarks.table import FUSE, Row
from benchmarks.timing import check_condition, run_command, run_shell, time_call
from benchmarks.trees import COMMIT_SCRIPT

_LINE_COUNT = 2000
_EDITS_PER_VERSION = 3


def measure_blame(environment: Environment) -> Iterator[Row]:
    """blame of a 2,000-line file with 200 versions"""
    version_count = environment.choose_size(200, 5)
    generator = random.Random(0)
    lines = [f"value_{index} = {generator.random()}\n" for index in range(_LINE_COUNT)]
    with (
        environment.create_temporary_directory() as repository,
        environment.create_temporary_directory() as directory,
        environment.mount_workspace(directory) as workspace,
    ):
        run_shell("git init -q", repository)
        for _ in range(version_count):
            for index in generator.sample(range(_LINE_COUNT), _EDITS_PER_VERSION):
                lines[index] = f"value_{index} = {generator.random()}\n"
            with workspace.open_turn():
                (directory / "file").write_text("".join(lines))
            (repository / "file").write_text("".join(lines))
            run_shell(f"git add .; {COMMIT_SCRIPT}", repository)
        check_condition(all(line["step"] for line in workspace.client.get_blame("file")["lines"]), "a line has no step")

        contenders = {
            FUSE: lambda: {"blame": time_call(environment.run_turnback, directory, "blame", "file")},
            "`git blame`": lambda: {"blame": time_call(run_command, "git", "blame", "file", cwd=repository)},
        }
        figures = environment.compare(contenders, 7)["blame"]
    yield Row(f"`turnback blame` of {_LINE_COUNT:,} lines with {version_count} versions", figures, "`git blame`")
