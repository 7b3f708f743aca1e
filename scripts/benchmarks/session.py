"""The time that recording adds to a whole agent session."""

import contextlib
import shlex
import time
from collections.abc import Callable, Iterator
from functools import partial

from benchmarks.boundaries import read_files
from benchmarks.environment import Environment, RecordedWorkspace, Shell
from benchmarks.git_snapshots import OPENCODE, OpenCode, Snapshots
from benchmarks.table import FUSE, NATIVE, SECCOMP, Bound, Row, format_seconds
from benchmarks.timing import Figures, check_condition, run_shell, time_call
from benchmarks.trees import INSTALL_SCRIPT, SEARCH_SCRIPT, Tree

_REQUIRED_RATIOS = frozendict(medium={FUSE: 1, SECCOMP: 0.5}, large={FUSE: 0.3, SECCOMP: 0.1})
_FILES_PER_EDIT = 2


class _Recorder:
    """The calls that a harness makes around the work. This base class records nothing."""

    def begin_turn(self) -> None: ...

    def begin_call(self) -> None: ...

    def end_call(self) -> None: ...

    def end_turn(self) -> None: ...

    def undo_turn(self, paths: list[str]) -> None: ...


class _TurnbackRecorder(_Recorder):
    def __init__(self, workspace: RecordedWorkspace) -> None:
        self.workspace = workspace

    def begin_turn(self) -> None:
        self.workspace.begin_boundary()

    def begin_call(self) -> None:
        self.workspace.begin_boundary("call_begin")

    def end_call(self) -> None:
        self.workspace.send_session_request("call_end")

    def end_turn(self) -> None:
        self.workspace.send_session_request("turn_end")

    def undo_turn(self, paths: list[str]) -> None:
        self.workspace.send_session_request("undo")


class _GitRecorder(_Recorder):
    def __init__(self, snapshots: Snapshots, *, per_call: bool) -> None:
        self.snapshots = snapshots
        self.per_call = per_call
        self.seconds = time_call(snapshots.take_snapshot)
        self.newest_index = 0
        self.turn_start_index = 0

    def _take_snapshot(self) -> None:
        self.seconds += time_call(self.snapshots.take_snapshot)
        self.newest_index += 1

    def begin_turn(self) -> None:
        self.turn_start_index = self.newest_index

    def end_call(self) -> None:
        if self.per_call:
            self._take_snapshot()

    def end_turn(self) -> None:
        if not self.per_call:
            self._take_snapshot()

    def undo_turn(self, paths: list[str]) -> None:
        self.seconds += time_call(self.snapshots.restore, self.turn_start_index, paths)


def _run_session(tree: Tree, sources: list[str], recorder: _Recorder, run_script: Callable[[str], None]) -> bool:
    """Each turn searches, edits and checks. One installs, and one is undone. Return whether the undo worked."""
    turn_count = len(sources) // _FILES_PER_EDIT
    is_undone = False
    for turn in range(turn_count):
        paths = sources[turn::turn_count]
        original_contents = read_files(tree.path, paths)
        search = f"{SEARCH_SCRIPT} {tree.search_directory} || test $? = 1" if turn % 2 else SEARCH_SCRIPT
        check = tree.test_script if turn % 2 else "git status --short"
        if turn == turn_count // 4:
            check = INSTALL_SCRIPT
        recorder.begin_turn()
        for script in search, f"sed -i '$G' {shlex.join(paths)}", check:
            recorder.begin_call()
            run_script(script)
            recorder.end_call()
        recorder.end_turn()
        if turn == turn_count // 2:
            edited_contents = read_files(tree.path, paths)
            recorder.undo_turn(paths)
            is_undone = read_files(tree.path, paths) == original_contents != edited_contents
    return is_undone


def _time_session(environment: Environment, tree: Tree, sources: list[str], column: str) -> Figures:
    with contextlib.ExitStack() as stack:
        start = time.perf_counter()
        recorder, shell = _Recorder(), Shell(tree.path)
        if column != NATIVE:
            shell = stack.enter_context(environment.record_workspace(column, tree.path))
            recorder = _TurnbackRecorder(shell)
        is_undone = _run_session(tree, sources, recorder, shell.run_script)
        seconds = time.perf_counter() - start
    check_condition(is_undone == (column != NATIVE), f"{column} did not undo the turn")
    tree.discard_changes()
    return {"session": seconds}


def _time_git_snapshots(environment: Environment, tree: Tree, sources: list[str], *, per_call: bool) -> float:
    """Git runs between the calls, so its time is summed directly, and one pass is stable. Set-up is not counted."""

    def run_unless_search(script: str) -> None:
        if not script.startswith(SEARCH_SCRIPT):  # a search changes nothing that git sees
            run_shell(script, tree.path)

    with environment.create_temporary_directory() as shadow_directory:
        recorder = _GitRecorder(OpenCode(tree.path, shadow_directory), per_call=per_call)
        check_condition(_run_session(tree, sources, recorder, run_unless_search), "git did not undo the turn")
    tree.discard_changes()
    return recorder.seconds


def measure_session(environment: Environment) -> Iterator[Row]:
    """the time added to 20 turns and 60 calls, starting the daemon included"""
    turn_count = environment.choose_size(20, 4)
    for tree in environment.iterate_trees():
        tree.discard_changes()
        run_shell(SEARCH_SCRIPT, tree.path)  # fills the page cache, so that no contender waits for the disk
        sources = tree.sample_sources(turn_count * _FILES_PER_EDIT)
        contenders = {
            name: partial(_time_session, environment, tree, sources, name) for name in (FUSE, SECCOMP, NATIVE)
        }
        totals = environment.compare(contenders, 5 if tree.name == "medium" else 3)["session"]
        native_seconds = totals.pop(NATIVE)
        overheads = {column: seconds - native_seconds for column, seconds in totals.items()}
        bounds = [Bound(column, limit, OPENCODE) for column, limit in _REQUIRED_RATIOS[tree.name].items()]
        for interval in "call", "turn":
            work = f"time added to a session of {format_seconds(native_seconds)}, {tree.name}; git once a {interval}"
            if environment.is_selected(work):
                git_seconds = _time_git_snapshots(environment, tree, sources, per_call=interval == "call")
                yield Row(work, overheads | {OPENCODE: git_seconds}, OPENCODE, bounds if interval == "call" else [])
