"""Recording edit tools with no mount, in a home directory that contains the store."""

import os
import subprocess

import pytest
from support.workspace import TURNBACK_COMMAND

from turnback.client.client import Client
from turnback.daemon.edit_recorder import EditRecorder
from turnback.protocol.errors import NotAWorkspaceError
from turnback.protocol.framing import build_request
from turnback.workspaces.discovery import select_workspace


class HomeSession:
    def __init__(self, home):
        self.home = home
        self.client = Client(*select_workspace(str(home)))
        self.recorder = EditRecorder(self.client)
        self.send_request("session_begin")
        self.send_request("turn_begin")

    def send_request(self, op, **fields):
        return self.recorder.handle_message(build_request(op, {"session": "agent", **fields}))

    def begin_edit(self, name):
        self.send_request("edit_begin", call="1", tool="write", summary=name, path=str(self.home / name))

    def write_file(self, name, content, *, failed=False):
        self.begin_edit(name)
        (self.home / name).write_bytes(content)
        self.send_request("edit_end", call="1", failed=failed)


@pytest.fixture
def session(tmp_path, monkeypatch):
    home = tmp_path / "home"
    home.mkdir()
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.setenv("TURNBACK_HOME", str(home / ".local/state/turnback"))
    return HomeSession(home)


@pytest.mark.parametrize("size", [0, 10, 3 << 20])
def test_edits_of_one_turn_are_undone_together(session, size):
    original = os.urandom(size)
    (session.home / "file").write_bytes(original)
    session.write_file("file", b"first")
    session.write_file("file", b"second")
    session.send_request("turn_end", ref="7")
    (turn,) = session.client.get_log()["turns"]
    assert turn["ref"] == "7"
    session.client.undo()
    assert (session.home / "file").read_bytes() == original
    assert session.client.send_request("check")["problems"] == []


def test_edit_through_symlink_records_its_target(session):
    (session.home / "target").write_bytes(b"old")
    (session.home / "link").symlink_to("target")
    session.write_file("link", b"new")
    assert session.client.rollback(1)["written"] == ["target"]
    assert (session.home / "link").read_bytes() == b"old"


def test_later_user_edit_is_a_conflict(session):
    session.write_file("file", b"agent")
    (session.home / "file").write_bytes(b"the user")
    assert [conflict["path"] for conflict in session.client.rollback(1)["conflicts"]] == ["file"]


def test_change_during_failed_call_is_not_undone_silently(session):
    session.write_file("file", b"the user", failed=True)
    assert [conflict["path"] for conflict in session.client.rollback(1, session="agent")["conflicts"]] == ["file"]


@pytest.mark.parametrize("size", [10, 3 << 20])
def test_call_that_changed_nothing_is_not_counted(session, size):
    (session.home / "unchanged").write_bytes(os.urandom(size))
    session.write_file("file", b"agent")
    session.begin_edit("unchanged")
    session.send_request("edit_end", call="1", failed=True)
    session.begin_edit("missing/parent")
    assert session.client.rollback(1)["deleted"] == ["file"]


def test_home_workspace_does_not_extend_into_project(session):
    (session.home / "project").mkdir()
    assert select_workspace(str(session.home / "project")).root == str(session.home / "project")
    session.write_file("profile", b"agent")
    with pytest.raises(NotAWorkspaceError):
        Client.find(str(session.home / "project"))
    session.write_file("project/file", b"agent")
    assert Client.find(str(session.home / "project")).root == str(session.home)


def test_status_in_home_suggests_run_instead_of_mount(session):
    output = subprocess.check_output([*TURNBACK_COMMAND, "status"], cwd=session.home, text=True)
    assert "`turnback run --capture seccomp -- COMMAND` starts it" in output
