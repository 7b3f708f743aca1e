"""diff and restore are linear in the size of the history. Cost is counted in function calls, not in time."""

import cProfile
import os
import pstats

import pytest

# Both exceed the number of files that a boundary hashes synchronously, below which `diff` has less to do.
SMALL_CHANGE_COUNT = 80
LARGE_CHANGE_COUNT = 4 * SMALL_CHANGE_COUNT
MAX_COST_RATIO = 5


def count_function_calls(workspace, operation, **arguments):
    with cProfile.Profile() as profile:
        workspace.send_request(operation, **arguments)
    return pstats.Stats(profile).total_calls


def rename_directories(workspace, count, session="agent"):
    with workspace.turn(session):
        for index in range(count):
            (workspace.path / f"d{index}").rename(workspace.path / f"d{index}x")


def rename_one_directory_repeatedly(workspace, count):
    directory = workspace.path / "d0"
    with workspace.turn("agent"):
        for index in range(count):
            directory = directory.rename(workspace.path / f"d0{index + 1}")
            (directory / str(index)).write_text("changed")


def edit_files_then_rename_as_other_session(workspace, count):
    with workspace.turn("agent"):
        for index in range(count):
            (workspace.path / f"d{index}/f").write_text("changed")
    rename_directories(workspace, count, "other")


def rename_directories_then_edit_as_other_session(workspace, count):
    rename_directories(workspace, count)
    with workspace.turn("other"):
        for index in range(count):
            (workspace.path / f"d{index}x/f").write_text("changed")


def edit_file_with_alternating_owners(workspace, count):
    for session in ("agent", "other"):
        workspace.send_request("turn_begin", session=session, marker=f"TURNBACK_SESSION={session}")
    for index in range(count):
        workspace.send_request("call_begin", session="agent", pid=os.getpid())
        (workspace.path / "d0/f").write_text(f"a{index:05}")
        workspace.send_request("session_end", session="agent")
        (workspace.path / "d0/f").write_text(f"b{index:05}")


def measure_request_costs(workspace, run_workload, count):
    """Record `run_workload` on `count` directories. Return {request: number of function calls}."""
    workspace.run_shell(f"rm -rf ./*; mkdir d{{0..{count}}}; echo d{{0..{count}}}/f | xargs touch")
    workspace.mount()
    with workspace.turn("agent") as start_turn:
        pass
    run_workload(workspace, count)
    workspace.unmount()  # so that this process handles the requests
    assert workspace.send_request("diff", start=start_turn)["omitted"] == []
    return {
        "diff": count_function_calls(workspace, "diff", start=start_turn),
        "plan restore": count_function_calls(workspace, "restore", turn=start_turn, dry_run=True),
        "plan rollback": count_function_calls(workspace, "rollback", session="agent", count=count, dry_run=True),
        "restore": count_function_calls(workspace, "restore", turn=start_turn, force=True),
    }


@pytest.mark.parametrize(
    "run_workload",
    [
        rename_directories,
        rename_one_directory_repeatedly,
        edit_files_then_rename_as_other_session,
        rename_directories_then_edit_as_other_session,
        edit_file_with_alternating_owners,
    ],
)
def test_request_cost_is_linear_in_change_count(workspace, run_workload):
    small_costs = measure_request_costs(workspace, run_workload, SMALL_CHANGE_COUNT)
    large_costs = measure_request_costs(workspace, run_workload, LARGE_CHANGE_COUNT)
    for request, small_cost in small_costs.items():
        assert large_costs[request] < MAX_COST_RATIO * small_cost, (request, small_costs, large_costs)
