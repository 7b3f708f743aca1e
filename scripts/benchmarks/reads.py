"""Reading through the mount, and the cost of being mounted."""

import itertools
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from benchmarks.environment import Environment, RecordedWorkspace
from benchmarks.table import BINDFS, FUSE, NATIVE, RELEASED, SECCOMP, Bound, Row, format_megabytes
from benchmarks.timing import Figures, check_condition, run_command, run_shell, sync_disk, time_call
from benchmarks.trees import SEARCH_SCRIPT

_READ_SCRIPTS = frozendict({"rg": SEARCH_SCRIPT, "git status": "git status --short"})
_IDLE_SECONDS = 2
_IDLE_INTERVAL_COUNT = 4


def _time_reads(path: Path) -> Figures:
    return {name: time_call(run_shell, script, path) for name, script in _READ_SCRIPTS.items()}


def _collect_outputs(path: Path) -> list[list[bytes]]:
    return [sorted(run_shell(script, path).splitlines()) for script in _READ_SCRIPTS.values()]


def measure_warm_reads(environment: Environment) -> Iterator[Row]:
    """rg and git status once they have run before; then the daemon's memory, and its CPU time while idle"""
    for tree in environment.iterate_trees():
        is_medium = tree.name == "medium"
        tree.discard_changes()
        with environment.mount_workspace(tree.path, separate_mountpoint=True) as workspace, workspace.open_turn():
            path = workspace.path
            check_condition(_collect_outputs(path) == _collect_outputs(tree.path), f"results differ on {path}")
            _time_reads(path)
            contenders = {FUSE: partial(_time_reads, path), NATIVE: partial(_time_reads, tree.path)}
            results = environment.compare(contenders, 41 if is_medium else 7)
            daemon_rows = list(_measure_daemon(workspace, tree.name)) if tree.name == environment.tree_names[-1] else []
        if is_medium:
            with environment.open_shell(BINDFS, tree.path) as shell:
                _time_reads(shell.path)
                for name, figures in environment.compare({BINDFS: partial(_time_reads, shell.path)}, 3).items():
                    results[name] |= figures
        for name, figures in results.items():
            yield Row(f"warm `{name}`, {tree.name}", figures, NATIVE, [Bound(FUSE, 1.1, NATIVE)])
        yield from daemon_rows


def _measure_daemon(workspace: RecordedWorkspace, tree_name: str) -> Iterator[Row]:
    memory_bytes = workspace.read_memory_bytes()
    yield Row(f"daemon memory after those reads, {tree_name}", {FUSE: memory_bytes}, format_figure=format_megabytes)
    clock = ~workspace.get_status_field("pid") << 3 | 2  # its CPU clock, as clock_getcpuclockid(3) computes it
    readings = [time.clock_gettime(clock)]
    for _ in range(_IDLE_INTERVAL_COUNT):
        time.sleep(_IDLE_SECONDS)
        readings.append(time.clock_gettime(clock))
    # The reads trigger background work, and the daemon is not idle while the kernel evicts cached inodes.
    seconds = min(end - start for start, end in itertools.pairwise(readings))
    yield Row(f"daemon CPU time in {_IDLE_SECONDS} idle seconds, {tree_name}", {FUSE: seconds}, bounds=[Bound(FUSE, 0)])


def measure_first_read(environment: Environment) -> Iterator[Row]:
    """the first rg after recording starts"""

    def time_search(directory: Path, column: str) -> Figures:
        with environment.open_shell(column, directory) as shell:
            return {"rg": time_call(shell.run_script, f"{SEARCH_SCRIPT} || test $? = 1")}

    def measure_search(work: str, directory: Path, round_count: int, bounds: list[Bound]) -> Row:
        time_search(directory, NATIVE)  # fills the page cache, so that no contender waits for the disk
        return Row(
            work, environment.compare_file_systems(partial(time_search, directory), round_count)["rg"], NATIVE, bounds
        )

    for tree in environment.iterate_trees():
        if environment.is_selected(work := f"first `rg`, {tree.subtree_name}"):
            with environment.create_temporary_directory() as directory:
                run_command("tar", "-xf", environment.ensure_subtree_archive(tree), "-C", directory)
                sync_disk(directory)
                yield measure_search(work, directory, 5, [Bound(FUSE, 0.5, RELEASED), Bound(SECCOMP, 1.2, NATIVE)])
        if (
            tree.name == "large"
            and not environment.is_smoke_test
            and environment.is_selected(work := "first `rg`, large")
        ):
            yield measure_search(work, tree.path, 1, [])
