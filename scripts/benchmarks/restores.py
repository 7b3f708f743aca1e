"""Large restores: against `git checkout`, and 100,000 files against 10,000."""

import itertools
import os
import shlex
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple

from benchmarks.environment import Environment
from benchmarks.table import FUSE, UNMOUNTED, Bound, Row, format_megabytes
from benchmarks.timing import Figures, check_condition, count_files, run_command, run_shell, sync_disk, time_call
from benchmarks.trees import PACKED_COMMIT_SCRIPT, ensure_input

_GIT = "`git checkout`"
_COPY_COUNT = 5
_FILES_PER_DIRECTORY = 100
_WRITE_INTERVAL_SECONDS = 0.05


class _Restore(NamedTuple):
    work: str
    command: str
    git_tag: str  # checking it out makes the same change
    limit: float | None  # the required ratio to that


class _Turn(NamedTuple):
    script: str
    restores: list[_Restore]


def _create_repository(untar_script: str, path: Path) -> None:
    """Commit a tree without the copies as `without`, and with them as `with`."""
    path.mkdir()
    commit_script = f"{PACKED_COMMIT_SCRIPT}; git tag"
    run_shell(f"git init -q; touch README; {commit_script} without; {untar_script}; {commit_script} with", path)


def _time_checkouts(repository: Path) -> Figures:
    def time_checkout(tag: str) -> float:
        sync_disk(repository)
        return time_call(run_command, "git", "checkout", "-q", tag, cwd=repository)

    run_command("git", "checkout", "-qf", "with", cwd=repository)
    return {tag: time_checkout(tag) for tag in ("without", "with")}


def _time_restores(
    environment: Environment, setup_script: str, turns: list[_Turn], file_count: int, column: str
) -> Figures:
    """Record each of `turns`, and time its restores. The last of them must leave `file_count` files."""
    figures = {}
    with environment.create_temporary_directory() as directory:
        run_shell(setup_script, directory)
        with environment.mount_workspace(directory) as workspace:
            for script, restores in turns:
                environment.run_turnback(directory, "mount", "--if-needed")
                with workspace.open_turn():
                    workspace.run_script(script)
                if column == UNMOUNTED:
                    environment.run_turnback(directory, "unmount")
                for restore in restores:
                    was_empty = not any(directory.iterdir())
                    sync_disk(environment.work_directory)
                    figures[restore.work] = time_call(environment.run_turnback, directory, restore.command)
                    check_condition(any(directory.iterdir()) == was_empty, f"the {restore.work} changed nothing")
        check_condition(count_files(directory) == file_count, f"{directory} does not have {file_count} files again")
    return figures


def measure_large_restores(environment: Environment) -> Iterator[Row]:
    """undo and redo of five new copies of a subtree, and undo of their deletion, from the command line"""
    for tree in environment.iterate_trees():
        archive = environment.ensure_subtree_archive(tree)
        quoted_archive = shlex.quote(str(archive))
        untar = "; ".join(f"mkdir {index}; tar -xf {quoted_archive} -C {index}" for index in range(_COPY_COUNT))
        copies = f"{_COPY_COUNT} copies of {tree.subtree_name}"
        undo = _Restore(f"undo of creating {copies}", "undo", "without", 1.5)
        redo = _Restore(f"redo of creating {copies}", "redo", "with", 1)
        creation = _Turn(untar, [undo, redo])
        deletion = _Turn("rm -rf ./*", [_Restore(f"undo of deleting {copies}", "undo", "with", None)])
        turns = [
            turn
            for turn in (creation, deletion)
            if environment.is_selected(*(restore.work for restore in turn.restores))
        ]
        if not turns:
            continue
        repository = ensure_input(archive.with_suffix(".copies"), partial(_create_repository, untar))
        git = environment.compare({_GIT: partial(_time_checkouts, repository)}, 3)
        file_count = _COPY_COUNT * count_files(repository / "1")
        measure = partial(_time_restores, environment, "" if creation in turns else untar, turns, file_count)
        results = environment.compare({column: partial(measure, column) for column in (FUSE, UNMOUNTED)}, 1)
        for restore in itertools.chain.from_iterable(turn.restores for turn in turns):
            bounds = [Bound(column, restore.limit, _GIT) for column in (FUSE, UNMOUNTED)] if restore.limit else []
            yield Row(restore.work, results.get(restore.work, {}) | git[restore.git_tag], _GIT, bounds)


def _create_files(directory: Path, file_count: int) -> None:
    for index in range(file_count):
        parent = directory / str(index // _FILES_PER_DIRECTORY)
        if index % _FILES_PER_DIRECTORY == 0:
            parent.mkdir(parents=True)
        (parent / f"{index}.txt").write_bytes(os.urandom(256).hex().encode())


def _undo_beside_writer(environment: Environment, directory: Path) -> Figures:
    """Return the time of an undo, and that of the slowest write to an unrelated file during it."""
    delays: list[float] = []
    with ThreadPoolExecutor(1) as pool:
        undo = pool.submit(time_call, environment.run_turnback, directory, "undo")
        while not undo.done():
            delays.append(time_call((directory / "unrelated").write_text, str(len(delays))))
            time.sleep(_WRITE_INTERVAL_SECONDS)
    return {"time": undo.result(), "delay": max(delays, default=0)}


def _time_large_turn(environment: Environment, verb: str, file_count: int) -> Figures:
    with environment.create_temporary_directory() as directory:
        tree = directory / "tree"
        if verb == "deleting":
            _create_files(tree, file_count)
        sync_disk(directory)
        with environment.mount_workspace(directory) as workspace:
            start = time.perf_counter()
            with workspace.open_turn():
                if verb == "deleting":
                    workspace.run_script("rm -rf tree")
                else:
                    _create_files(tree, file_count)
            turn_seconds = time.perf_counter() - start
            sync_disk(environment.work_directory)
            figures = _undo_beside_writer(environment, directory)
            figures["time"] += turn_seconds
            figures["memory"] = workspace.read_memory_bytes("VmHWM")
        expected_count = file_count if verb == "deleting" else 0
        check_condition(count_files(tree) == expected_count, f"`undo` did not leave {expected_count} files in {tree}")
    return figures


def measure_file_count_scaling(environment: Environment) -> Iterator[Row]:
    """a turn that deletes or creates 100,000 files and its undo, against 10,000: time, memory, delay of other writes"""
    file_count = environment.choose_size(100_000, 1000)
    baseline = f"{file_count // 10:,} files"
    for verb in "deleting", "creating":
        work = f"{verb} {file_count:,} files and its undo"
        works = {
            "time": work,
            "memory": f"{work}: peak memory",
            "delay": f"{work}: longest delay of an unrelated write",
        }
        if not environment.is_selected(*works.values()):
            continue
        measure = partial(_time_large_turn, environment, verb)
        # The large figure is already a sum over many files; the noise is in the small one.
        small = environment.compare({baseline: partial(measure, file_count // 10)}, 3)
        large = environment.compare({FUSE: partial(measure, file_count)}, 1)
        figures = {name: small[name] | large.get(name, {}) for name in works}
        yield Row(works["time"], figures["time"], baseline, [Bound(FUSE, 11, baseline)])
        yield Row(works["memory"], figures["memory"], baseline, [Bound(FUSE, 200e6)], format_megabytes)
        yield Row(works["delay"], figures["delay"], baseline, [Bound(FUSE, 1)])
