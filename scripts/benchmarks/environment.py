"""One run's settings and temporary directories, and each contender's access to a directory."""

import contextlib
import functools
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks import trees
from benchmarks.table import BINDFS, FUSE, NATIVE, RELEASED, SECCOMP
from benchmarks.timing import (
    Argument,
    BenchmarkError,
    Figures,
    check_condition,
    run_alternately,
    run_command,
    run_shell,
)
from turnback.client.client import Client

SESSION = "bench"
# Prints its pid, then runs each line of stdin as a script and prints the exit status.
_SCRIPT_SERVER = 'echo $$; while read -r script; do sh -ec "$script" </dev/null >/dev/null; echo $?; done'


@dataclass(frozen=True)
class Shell:
    """Runs one-line scripts in `path`."""

    path: Path

    def run_script(self, script: str) -> None:
        run_shell(script, self.path)


@dataclass(frozen=True)
class RecordedWorkspace(Shell):
    """A workspace with a daemon. The process `pid` and its descendants, which include the scripts, are one session."""

    client: Client
    pid: int

    def send_session_request(self, op: str, **fields: Any) -> dict[str, Any]:
        return self.client.send_request(op, session=SESSION, **fields)

    def begin_boundary(self, op: str = "turn_begin") -> int:
        turn: int = self.send_session_request(op, pid=self.pid)["turn"]
        return turn

    @contextlib.contextmanager
    def open_turn(self) -> Iterator[int]:
        yield self.begin_boundary()
        self.send_session_request("turn_end")

    def get_status_field(self, field: str) -> int:
        value: int = self.client.send_request("status")[field]
        return value

    def read_memory_bytes(self, field: str = "VmRSS") -> float:
        lines = Path(f"/proc/{self.get_status_field('pid')}/status").read_text().splitlines()
        return 1024 * next(int(line.split()[1]) for line in lines if line.startswith(field))


@dataclass(frozen=True)
class _SeccompWorkspace(RecordedWorkspace):
    """Only descendants of `turnback run` are recorded, so a shell inside the run starts the scripts."""

    process: subprocess.Popen[str]

    def run_script(self, script: str) -> None:
        assert self.process.stdout is not None
        print(script, file=self.process.stdin, flush=True)
        exit_status = self.process.stdout.readline().strip()
        check_condition(exit_status == "0", f"`{script}` exited with status {exit_status} under seccomp")


@dataclass(frozen=True)
class Environment:
    work_directory: Path
    tree_names: list[str]
    is_smoke_test: bool
    released_venv: Path | None
    skipped_columns: frozenset[str]
    row_pattern: str
    round_count: int | None  # overrides each group's own

    def choose_size(self, full_size: int, smoke_size: int = 1) -> int:
        return smoke_size if self.is_smoke_test else full_size

    def is_selected(self, *works: str) -> bool:
        return any(self.row_pattern in work for work in works)

    def get_venv(self, column: str) -> Path:
        return self.released_venv if column == RELEASED and self.released_venv else Path(sys.prefix)

    def run_turnback(self, directory: Path, *arguments: Argument, column: str = FUSE) -> bytes:
        return run_command(self.get_venv(column) / "bin/turnback", "-C", directory, *arguments)

    def prepare_tree(self, name: str) -> trees.Tree:
        return trees.TREE_FACTORIES[name](self.work_directory)

    def iterate_trees(self) -> Iterator[trees.Tree]:
        return map(self.prepare_tree, self.tree_names)

    def ensure_subtree_archive(self, tree: trees.Tree) -> Path:
        return tree.ensure_archive(tree.smoke_directory if self.is_smoke_test else tree.subtree_directory)

    @contextlib.contextmanager
    def create_temporary_directory(self) -> Iterator[Path]:
        with tempfile.TemporaryDirectory(dir=self.work_directory, prefix="temporary-") as directory:
            yield Path(directory)

    @contextlib.contextmanager
    def _create_mountpoint(self) -> Iterator[Path]:
        path = Path(tempfile.mkdtemp(dir=self.work_directory, prefix="mount-"))
        try:
            yield path
        finally:
            path.rmdir()  # never recursive: after a failed unmount, that would empty the tree

    @contextlib.contextmanager
    def mount_workspace(
        self, directory: Path, column: str = FUSE, *, separate_mountpoint: bool = False
    ) -> Iterator[RecordedWorkspace]:
        """Mount with an empty store. `separate_mountpoint` leaves the directory's own path to the other contenders."""
        with contextlib.ExitStack() as stack:
            path = stack.enter_context(self._create_mountpoint()) if separate_mountpoint else directory
            self.run_turnback(directory, "mount", *(["--at", str(path)] if separate_mountpoint else []), column=column)
            client = Client.find(str(directory))
            try:
                check_condition(os.path.ismount(path), f"{path} is not mounted")
                yield RecordedWorkspace(path, client, os.getpid())
            finally:
                self.run_turnback(directory, "unmount", column=column)
                shutil.rmtree(client.store)

    @contextlib.contextmanager
    def _start_seccomp_run(self, directory: Path) -> Iterator[RecordedWorkspace]:
        command: list[Argument] = [self.get_venv(SECCOMP) / "bin/turnback", "-C", directory, "run", "--capture=seccomp"]
        with contextlib.ExitStack() as stack:
            stderr = stack.enter_context(tempfile.TemporaryFile("w+"))
            cleanup = stack.enter_context(contextlib.ExitStack())  # unwinds after the run has exited
            process = stack.enter_context(
                subprocess.Popen(
                    [*command, "--", "sh", "-c", _SCRIPT_SERVER],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=stderr,
                    text=True,
                )
            )
            assert process.stdout is not None
            if not (pid := process.stdout.readline()):
                stderr.seek(0)
                raise BenchmarkError(f"`turnback run --capture=seccomp` failed: {stderr.read()}")
            client = Client.find(str(directory))
            cleanup.callback(shutil.rmtree, client.store)
            yield _SeccompWorkspace(directory, client, int(pid), process)

    def record_workspace(self, column: str, directory: Path) -> contextlib.AbstractContextManager[RecordedWorkspace]:
        return self._start_seccomp_run(directory) if column == SECCOMP else self.mount_workspace(directory, column)

    @contextlib.contextmanager
    def open_shell(self, column: str, directory: Path) -> Iterator[Shell]:
        """Yield a shell in `directory` as `column` serves it: on a new mount, and for turnback inside a turn."""
        if column == NATIVE:
            yield Shell(directory)
        elif column == BINDFS:
            with self._create_mountpoint() as path:
                run_command("bindfs", "--no-allow-other", *_get_bindfs_options(), directory, path)
                try:
                    yield Shell(path)
                finally:
                    run_command("fusermount3", "-u", path)
        else:
            with self.record_workspace(column, directory) as workspace, workspace.open_turn():
                yield workspace

    def compare(self, contenders: Mapping[str, Callable[[], Figures]], round_count: int) -> dict[str, Figures]:
        """Return {work: {contender: median}} for the contenders that are not skipped."""
        selected = {name: measure for name, measure in contenders.items() if name not in self.skipped_columns}
        return run_alternately(selected, self.round_count or self.choose_size(round_count))

    def compare_file_systems(self, measure: Callable[[str], Figures], round_count: int) -> dict[str, Figures]:
        columns = FUSE, RELEASED, BINDFS, SECCOMP, NATIVE
        return self.compare({column: functools.partial(measure, column) for column in columns}, round_count)


@functools.cache
def _get_bindfs_options() -> list[str]:
    """On libfuse 2, bindfs writes 4 KiB at a time by default, an unfair baseline. libfuse 3 has no such option."""
    libraries = run_command("ldd", shutil.which("bindfs") or "bindfs")
    return ["-o", "big_writes"] if b"libfuse.so.2" in libraries else []
