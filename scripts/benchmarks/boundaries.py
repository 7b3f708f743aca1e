"""Boundaries and small restores, against git snapshots."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from benchmarks.dsh_plugin import measure_call_overhead
from benchmarks.environment import Environment, RecordedWorkspace
from benchmarks.git_snapshots import DSH_ROLLBACK, OPENCODE, DshRollback, OpenCode, Snapshots
from benchmarks.table import FUSE, Row
from benchmarks.timing import Figures, check_condition, run_shell, time_call
from benchmarks.trees import Tree

_RESTORED_FILE_COUNT = 10


def _edit_files(root: Path, paths: list[str]) -> None:
    for path in paths:
        with open(root / path, "a") as file:
            file.write("\n")


def read_files(root: Path, paths: list[str]) -> list[bytes]:
    return [(root / path).read_bytes() for path in paths]


def _get_fastest_git(figures: Figures) -> str:
    return min(OPENCODE, DSH_ROLLBACK, key=figures.__getitem__)


def _time_turnback_round(workspace: RecordedWorkspace, paths: list[str]) -> Figures:
    def send_boundary(kind: str) -> None:
        workspace.send_session_request(f"{kind}_end")
        workspace.begin_boundary(f"{kind}_begin")

    turn = workspace.begin_boundary("call_begin")
    figures = {}
    for kind in "call", "turn":
        _edit_files(workspace.path, paths[:1])
        figures[kind] = time_call(send_boundary, kind)
    original_contents = read_files(workspace.path, paths)
    _edit_files(workspace.path, paths)
    workspace.send_session_request("turn_end")
    figures["restore"] = time_call(workspace.send_session_request, "restore", turn=turn)
    check_condition(read_files(workspace.path, paths) == original_contents, "turnback did not restore the files")
    return figures


class _GitRoundTimer:
    def __init__(self, snapshots: Snapshots, root: Path, paths: list[str]) -> None:
        self.snapshots = snapshots
        self.root = root
        self.paths = paths
        self.snapshot_count = 0

    def __call__(self) -> Figures:
        self.snapshots.take_snapshot()  # absorbs the other contenders' edits, untimed
        _edit_files(self.root, self.paths[:1])
        snapshot_seconds = time_call(self.snapshots.take_snapshot)
        original_contents = read_files(self.root, self.paths)
        _edit_files(self.root, self.paths)
        self.snapshots.take_snapshot()
        restore_seconds = time_call(self.snapshots.restore, self.snapshot_count + 1, self.paths)
        check_condition(read_files(self.root, self.paths) == original_contents, "git did not restore the files")
        self.snapshot_count += 3
        return {"call": snapshot_seconds, "turn": snapshot_seconds, "restore": restore_seconds}


def _create_git_contenders(tree: Tree, shadow_directory: Path, paths: list[str]) -> dict[str, _GitRoundTimer]:
    return {
        OPENCODE: _GitRoundTimer(OpenCode(tree.path, shadow_directory / "opencode"), tree.path, paths[::2]),
        DSH_ROLLBACK: _GitRoundTimer(DshRollback(tree.path, shadow_directory / "dsh"), tree.path, paths[1::2]),
    }


def measure_boundaries(environment: Environment) -> Iterator[Row]:
    """a boundary (an end and the next begin) after one edit, and restoring 10 files, over the socket"""
    for tree in environment.iterate_trees():
        tree.discard_changes()
        paths = tree.sample_sources(3 * _RESTORED_FILE_COUNT)
        with (
            environment.create_temporary_directory() as shadow_directory,
            environment.mount_workspace(tree.path, separate_mountpoint=True) as workspace,
        ):
            run_shell("git status --short", workspace.path)  # as in real use, every inode is cached
            contenders: dict[str, Callable[[], Figures]] = {
                FUSE: partial(_time_turnback_round, workspace, paths[:_RESTORED_FILE_COUNT]),
                **_create_git_contenders(tree, shadow_directory, paths[_RESTORED_FILE_COUNT:]),
            }
            results = environment.compare(contenders, 9 if tree.name == "medium" else 3)
        tree.discard_changes()
        for kind, name in ("call", "tool-call"), ("turn", "turn"):
            work = f"a {name} boundary, {tree.name}"
            yield Row(work, results[kind], _get_fastest_git(results[kind]))
        work = f"restoring {_RESTORED_FILE_COUNT} files, {tree.name}"
        yield Row(work, results["restore"], OPENCODE)


def measure_dsh_plugin(environment: Environment) -> Iterator[Row]:
    """the time that the dsh plugin adds to a tool call"""
    tree = environment.prepare_tree("medium")
    # The plugin's requests are private to one version, so the released daemon has no figure here.
    with environment.mount_workspace(tree.path):
        overhead_seconds = measure_call_overhead(tree.path)
    with environment.create_temporary_directory() as shadow_directory:
        contenders = _create_git_contenders(tree, shadow_directory, tree.sample_sources(2))
        figures = environment.compare(contenders, 9)["call"]
    tree.discard_changes()
    work = "time that the dsh plugin adds to a tool call, medium"
    yield Row(work, figures | {FUSE: overhead_seconds}, _get_fastest_git(figures))
