"""Scripts that are timed natively, on bindfs and under each capture."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from benchmarks.environment import Environment
from benchmarks.table import NATIVE, Bound, Row
from benchmarks.timing import Figures, run_shell, sync_disk, time_call


@dataclass(frozen=True)
class Workload:
    """Both scripts run in a new directory. `setup_script` precedes the recording, so its files need pre-images."""

    work: str
    setup_script: str
    script: str
    bounds: Sequence[Bound] = ()


def measure_workloads(environment: Environment, workloads: Iterable[Workload], round_count: int) -> Iterator[Row]:
    """In each round, a contender runs all `workloads` on one new mount."""
    selected = [workload for workload in workloads if environment.is_selected(workload.work)]

    def time_workloads(column: str) -> Figures:
        figures = {}
        with environment.create_temporary_directory() as directory:
            for index, workload in enumerate(selected):
                run_shell(f"mkdir {index}; cd {index}; {workload.setup_script}", directory)
            with environment.open_shell(column, directory) as shell:
                for index, workload in enumerate(selected):
                    sync_disk(environment.work_directory)
                    figures[workload.work] = time_call(shell.run_script, f"cd {index}; {workload.script}")
        return figures

    if selected:
        results = environment.compare_file_systems(time_workloads, round_count)
        for workload in selected:
            yield Row(workload.work, results[workload.work], NATIVE, workload.bounds)
