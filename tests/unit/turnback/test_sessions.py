"""Turns, calls and the attribution rules, on a real store and fake process trees."""

import contextlib
import itertools
import os

import pytest

from turnback.daemon.owners import find_owners
from turnback.daemon.sessions import SessionRegistry, ToolCall
from turnback.processes import procfs
from turnback.processes.process_cache import ProcessCache, ProcessInfo, ProcessKey
from turnback.protocol.errors import BadRequestError
from turnback.protocol.requests import SessionBeginRequest
from turnback.service.workspace import OpenWorkspace
from turnback.store.records import Owner, Relation

# Above the kernel's maximum, so that no such process exists.
FAKE_PIDS = itertools.count(1 << 23)


@pytest.fixture
def registry(tmp_path, monkeypatch):
    monkeypatch.setattr(procfs, "get_current_start_order", lambda: procfs.StartOrder(1, next(FAKE_PIDS)))
    (tmp_path / "workspace").mkdir()
    with contextlib.closing(OpenWorkspace.open(str(tmp_path / "store"), str(tmp_path / "workspace"))) as workspace:
        yield SessionRegistry(workspace)


def make_process(parent=None, marker=None, *, is_group_leader=False):
    markers = parent.markers if parent else frozenset()
    if marker is not None:
        markers |= {marker.encode()}
    pid = next(FAKE_PIDS)
    return ProcessInfo(ProcessKey(pid, 1), markers, parent, pid if is_group_leader or not parent else parent.group_id)


def register_session(registry, name, process=None, /, **fields):
    return registry.register_session(SessionBeginRequest(v=1, session=name, **fields), process)


def get_owner_names(registry, process):
    return [session.name for session in find_owners(registry, process).sessions]


def test_session_with_pid_owns_only_its_descendants(registry):
    shell = make_process()
    harness = make_process(shell)
    registry.begin_turn(register_session(registry, "agent", harness))
    assert get_owner_names(registry, make_process(make_process(harness))) == ["agent"]
    assert get_owner_names(registry, make_process(shell)) == []
    assert get_owner_names(registry, None) == []


def test_process_with_reused_pid_has_no_owner(registry):
    harness = make_process()
    registry.begin_turn(register_session(registry, "agent", harness))
    assert get_owner_names(registry, harness._replace(key=ProcessKey(harness.key.pid, 2))) == []


def test_session_without_pid_or_marker_owns_unclaimed_processes_during_its_turn(registry):
    harness = make_process()
    registry.begin_turn(register_session(registry, "agent", harness))
    fallback = register_session(registry, "default")
    assert get_owner_names(registry, make_process()) == []
    registry.begin_turn(fallback)
    assert get_owner_names(registry, make_process()) == ["default"]
    assert get_owner_names(registry, harness) == ["agent"]
    registry.end_turn(fallback)
    assert get_owner_names(registry, make_process()) == []


@pytest.mark.parametrize("marker", ["CHAT=a", "TURNBACK_SESSION=a"])
def test_marker_after_session_end_identifies_only_jobs_of_its_turns(registry, marker):
    harness = make_process()
    session = register_session(registry, "a", harness, marker="CHAT=a")
    registry.begin_turn(session)
    job = make_process(marker=marker)
    registry.end_session(session)
    assert get_owner_names(registry, job) == ["a"]
    assert get_owner_names(registry, make_process(job)) == ["a"]
    for process in (harness, make_process(marker=marker), make_process(job, is_group_leader=True)):
        assert get_owner_names(registry, process) == []


def test_process_started_between_turns_is_not_owned_in_next_turn(registry):
    harness = make_process()
    session = register_session(registry, "a", harness, marker="CHAT=a")
    mcp_server = make_process(harness, "CHAT=a")
    registry.begin_turn(session)
    tmux_server = make_process(marker="CHAT=a")
    registry.end_turn(session)
    user_shell = make_process(tmux_server, is_group_leader=True)
    user_job = make_process(harness, "CHAT=a")
    registry.begin_turn(session)
    assert find_owners(registry, make_process(user_shell)) == ([], False)
    assert find_owners(registry, make_process(user_job)) == ([session], True)
    for process in (mcp_server, make_process(tmux_server, is_group_leader=True)):
        assert find_owners(registry, process) == ([session], False)


def test_marker_of_idle_session_is_not_given_to_session_in_same_harness(registry):
    harness = make_process()
    register_session(registry, "idle", harness, marker="CHAT=idle")
    registry.begin_call(register_session(registry, "busy", harness, marker="CHAT=busy"), ToolCall("1"))
    assert get_owner_names(registry, make_process(harness, "CHAT=idle")) == []


def test_idle_harness_below_tool_call_belongs_to_calling_session(registry):
    harness = make_process()
    registry.begin_call(register_session(registry, "outer", harness), ToolCall("1"))
    inner_harness = make_process(harness, "TURNBACK_SESSION=outer")
    register_session(registry, "inner", inner_harness)
    assert get_owner_names(registry, inner_harness) == ["outer"]


def test_inherited_marker_does_not_override_nearer_root_process(registry):
    registry.begin_turn(register_session(registry, "outer", marker="CHAT=outer"))
    inner_harness = make_process(make_process(marker="CHAT=outer"))
    registry.begin_turn(register_session(registry, "inner", inner_harness))
    assert get_owner_names(registry, make_process(inner_harness)) == ["inner"]


def test_sessions_sharing_a_process_are_narrowed_by_call_then_turn(registry):
    harness = make_process()
    first, second = (register_session(registry, name, harness) for name in ("first", "second"))
    assert get_owner_names(registry, harness) == []
    registry.begin_turn(second)
    assert get_owner_names(registry, harness) == ["second"]
    registry.begin_call(first, ToolCall("1"))
    assert get_owner_names(registry, harness) == ["first"]
    registry.begin_call(second, ToolCall("2"))
    assert get_owner_names(registry, harness) == ["first", "second"]


def test_subagent_in_call_is_preferred_to_its_waiting_parent(registry):
    harness = make_process()
    parent_turn = registry.begin_call(register_session(registry, "parent", harness), ToolCall("task"))
    child_turn = registry.begin_call(register_session(registry, "child", harness, parent="parent"), ToolCall("edit"))
    assert get_owner_names(registry, harness) == ["child"]
    assert child_turn.parent_turn == parent_turn.number


def test_hosted_session_owns_detached_processes_of_its_host_only_during_turns(registry, monkeypatch):
    monkeypatch.setattr(procfs, "is_process_alive", lambda pid: True)
    supervisor = make_process()
    host_turn = registry.begin_turn(register_session(registry, "run", supervisor))
    harness = make_process(supervisor, "TURNBACK_SESSION=run")
    hosted = register_session(registry, "chat", harness)
    assert (hosted.record.parent, hosted.record.relation) == ("run", Relation.HOSTED)
    detached = make_process(supervisor, "TURNBACK_SESSION=run")
    assert get_owner_names(registry, detached) == get_owner_names(registry, harness) == []
    assert registry.begin_call(hosted, ToolCall("1")).host_turn == host_turn.number
    assert get_owner_names(registry, make_process(supervisor, "TURNBACK_SESSION=run")) == ["chat"]


def test_session_as_its_own_parent_is_rejected(registry):
    with pytest.raises(BadRequestError, match="own parent"):
        register_session(registry, "a", parent="a")
    assert registry.active_sessions == {}


def test_begin_turn_is_idempotent_only_for_the_open_key(registry):
    session = register_session(registry, "a")
    turn = registry.begin_turn(session, key="k")
    assert registry.begin_turn(session, key="k") is turn
    assert registry.begin_turn(session, key="other").number == turn.number + 1
    assert turn.end_seq > turn.begin_seq


def test_calls_are_deduplicated_by_id_and_counted_without_one(registry):
    session = register_session(registry, "a")
    for call_id in ("x", "x", "", ""):
        registry.begin_call(session, ToolCall(call_id))
    for call_id in ("x", "", "unknown"):
        registry.end_call(session, call_id)
    assert session.open_calls == [""]


def test_step_records_newest_open_call_with_truncated_summary(registry):
    session = register_session(registry, "a")
    registry.begin_call(session, ToolCall("outer", "Task"))
    registry.begin_call(session, ToolCall("inner", "Bash", "\ud800" + "x" * 300, is_in_process=False))
    step = registry.get_open_step([session])
    assert (step.tool, step.summary) == ("Bash", "?" + "x" * 199)
    assert session.open_calls == ["outer"]
    registry.end_call(session, "inner")
    assert registry.get_open_step([session]).tool == "Task"


def test_call_boundary_ends_own_steps_and_turn_boundary_ends_all(registry):
    first, second = (register_session(registry, name) for name in ("first", "second"))
    turn = registry.begin_turn(first)
    own_step, other_step = (registry.get_open_step([session]) for session in (first, second))
    assert own_step.owners == (Owner("first", turn.number),)
    registry.begin_call(first, ToolCall("1"))
    assert own_step.end_seq
    assert registry.get_open_step([second]) is other_step
    registry.end_turn(first)
    assert 0 < other_step.end_seq < turn.end_seq


def test_open_turn_of_exited_process_is_not_active(registry):
    registry.begin_turn(register_session(registry, "exited", make_process()))
    assert registry.count_active_turns() == 0
    registry.begin_turn(register_session(registry, "running", ProcessCache(set()).load_process(os.getpid())))
    assert registry.count_active_turns() == 1
