"""Running commands, timing them, and taking medians over contenders that alternate."""

import statistics
import subprocess
import time
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

type Figures = dict[str, float]
type Argument = str | Path

MIB = 1 << 20
GIB = 1 << 30


class BenchmarkError(Exception):
    """The measured work failed, so there is no figure."""


def run_command(
    *command: Argument, cwd: Path | None = None, stdin: bytes | None = None, success_statuses: tuple[int, ...] = (0,)
) -> bytes:
    """Return the command's stdout, or raise BenchmarkError."""
    # Given a pipe, rg would search that. There is no timeout, because subprocess would then poll for the exit.
    default_stdin = subprocess.DEVNULL if stdin is None else None
    result = subprocess.run(command, cwd=cwd, input=stdin, stdin=default_stdin, capture_output=True)
    if result.returncode not in success_statuses:
        command_line = " ".join(map(str, command))[:200]
        stderr = result.stderr.decode(errors="replace")[-1000:]
        raise BenchmarkError(f"`{command_line}` exited with status {result.returncode}: {stderr}")
    return result.stdout


def run_shell(script: str, cwd: Path) -> bytes:
    return run_command("sh", "-ec", script, cwd=cwd)


def time_call(function: Callable[..., object], *arguments: object, **keywords: object) -> float:
    """Return the seconds that `function(*arguments, **keywords)` takes."""
    start = time.perf_counter()
    function(*arguments, **keywords)
    return time.perf_counter() - start


def compute_medians(samples: Iterable[Figures]) -> Figures:
    samples = list(samples)
    return {work: statistics.median(sample[work] for sample in samples) for work in samples[0]}


def run_alternately(contenders: Mapping[str, Callable[[], Figures]], round_count: int) -> dict[str, Figures]:
    """Return {work: {contender: median}}. Each round starts with another contender, so that drift favours none."""
    names = list(contenders)
    samples: dict[str, list[Figures]] = {name: [] for name in names}
    for start in range(round_count):
        for index in range(start, start + len(names)):
            name = names[index % len(names)]
            samples[name].append(contenders[name]())
    figures_by_work: dict[str, Figures] = {}
    for name in names:
        for work, figure in compute_medians(samples[name]).items():
            figures_by_work.setdefault(work, {})[name] = figure
    return figures_by_work


def sync_disk(path: Path) -> None:
    run_command("sync", "-f", path)


def count_files(directory: Path) -> int:
    return sum(len(file_names) for _, _, file_names in directory.walk())


def check_condition(condition: object, error_message: str) -> None:
    if not condition:
        raise BenchmarkError(error_message)
