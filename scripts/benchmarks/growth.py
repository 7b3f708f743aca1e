"""How cost grows with the length of history and the size of a file."""

import contextlib
import os
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from benchmarks.environment import Environment, RecordedWorkspace
from benchmarks.table import FUSE, Row
from benchmarks.timing import GIB, MIB, Figures, check_condition, compute_medians, time_call
from benchmarks.tools import write_random_file

_SHORT_HISTORY_TURNS = 100


def create_history(workspace: RecordedWorkspace, turn_count: int) -> None:
    for index in range(turn_count):
        with workspace.open_turn():
            (workspace.path / f"file-{index % 50}.txt").write_text(f"turn {index}\n" * 20)
    check_condition(workspace.get_status_field("turns") == turn_count, f"the store did not retain {turn_count:,} turns")


def _time_queries(workspace: RecordedWorkspace, turn_count: int) -> Figures:
    send_request = workspace.client.send_request
    return {
        "`log --steps -n 20`": time_call(send_request, "log", limit=20, steps=True),
        "`log PATH`": time_call(send_request, "path_log", paths=["new.txt"]),
        "`diff` from a checkpoint": time_call(send_request, "diff", start="saved"),
        "planning a restore": time_call(workspace.send_session_request, "restore", turn=turn_count, dry_run=True),
    }


def measure_history_scaling(environment: Environment) -> Iterator[Row]:
    """queries over the socket, with 10,000 turns in one session against 100"""
    long_history_turns = environment.choose_size(10_000, 200)
    baseline = f"{_SHORT_HISTORY_TURNS} turns"
    with contextlib.ExitStack() as stack:
        contenders = {}
        for name, turn_count in (FUSE, long_history_turns), (baseline, _SHORT_HISTORY_TURNS):
            directory = stack.enter_context(environment.create_temporary_directory())
            workspace = stack.enter_context(environment.mount_workspace(directory))
            create_history(workspace, turn_count)
            workspace.client.create_checkpoint("saved")
            for index in range(5):
                with workspace.open_turn():
                    (directory / "new.txt").write_text(f"{index}\n")
            contenders[name] = partial(_time_queries, workspace, turn_count)
        results = environment.compare(contenders, 21)
    for name, figures in results.items():
        yield Row(f"{name} with {long_history_turns:,} turns", figures, baseline)


def _change_byte(path: Path) -> None:
    with open(path, "r+b") as file:
        os.pwrite(file.fileno(), os.urandom(1), path.stat().st_size // 2)


def _time_change(workspace: RecordedWorkspace, name: str, apply_change: Callable[[Path], None]) -> Figures:
    """The turn's end is timed too, so that deferred work counts."""
    workspace.begin_boundary()
    seconds = time_call(apply_change, workspace.path / "file")
    return {name: seconds + time_call(workspace.send_session_request, "turn_end")}


def measure_file_size_scaling(environment: Environment) -> Iterator[Row]:
    """changing and deleting a 1 GiB file against a 1 MiB one"""

    def time_changes(size: int) -> Figures:
        with environment.create_temporary_directory() as directory:
            write_random_file(directory / "file", size)
            with environment.mount_workspace(directory) as workspace:
                figures = compute_medians(
                    _time_change(workspace, "changing one byte of", _change_byte) for _ in range(5)
                )
                return figures | _time_change(workspace, "deleting", Path.unlink)

    large_size = environment.choose_size(GIB, 32 * MIB)
    baseline = "1 MiB file"
    contenders = {FUSE: partial(time_changes, large_size), baseline: partial(time_changes, MIB)}
    for name, figures in environment.compare(contenders, 3).items():
        yield Row(f"{name} a {large_size // MIB:,} MiB file", figures, baseline)
