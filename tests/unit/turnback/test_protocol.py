"""Requests, replies, the dispatch table, the client's methods and the API's result types agree."""

import contextlib
import errno
import inspect
import json
import os
import typing

import msgspec
import pytest

from turnback.api import results
from turnback.client.client import Client
from turnback.client.operations import BaseClient
from turnback.daemon.sessions import SessionRegistry
from turnback.protocol import framing, replies, requests
from turnback.protocol.errors import BadRequestError, ConnectionLostError, NotMountedError
from turnback.service.dispatch import ROUTES
from turnback.service.workspace import OpenWorkspace
from turnback.store.errors import TurnbackError

REQUIRED_ARGUMENTS = {"name": "saved", "prefix": "a", "paths": ["."], "turn": 1, "path": "file", "pid": 1, "lease": "a"}


class RecordingClient(BaseClient):
    def __init__(self):
        self.sent_requests = []

    def send_request(self, op, *, on_progress=None, **fields):
        self.sent_requests.append(requests.parse_request_line(framing.encode_request(op, fields)))
        return {}


@pytest.fixture
def client(tmp_path, monkeypatch):
    """An unmounted workspace in which turn 1 has created `file`."""
    monkeypatch.setenv("TURNBACK_HOME", str(tmp_path / "home"))
    root = tmp_path / "workspace"
    root.mkdir()
    store = str(tmp_path / "home/stores/store")
    with contextlib.closing(OpenWorkspace.open(store, str(root))) as workspace:
        registry = SessionRegistry(workspace)
        session = registry.register_session(requests.SessionBeginRequest(v=1), None)
        registry.begin_turn(session)
        recorder = workspace.recorder
        with recorder.tree.open_parent(b"file") as handle:
            recorder.create_entry(registry.get_open_step([session]), handle, (root / "file").touch)
        registry.end_turn(session)
        recorder.post_images.read_pending(1)
        workspace.store.sync()
    return Client(str(root), store)


def assert_matches_type(value, reply_type):
    """msgspec checks the values and the required keys. Its result omits undeclared keys, so equality checks those."""
    assert msgspec.convert(value, reply_type) == value


def test_dispatch_table_has_every_request_type():
    assert set(ROUTES) == set(requests.REQUEST_TYPES.values())


def test_client_methods_send_one_valid_request_per_public_operation():
    client = RecordingClient()
    for name, method in inspect.getmembers(client, inspect.ismethod):
        if name.startswith("_") or name in ("send_request", "read_file_chunks"):
            continue
        parameters = inspect.signature(method).parameters
        method(**{name: value for name, value in REQUIRED_ARGUMENTS.items() if name in parameters})
    expected_operations = set(requests.REQUEST_TYPES) - {
        "order",
        "hook",
        "dsh",
        "listener_attach",
        "edit_begin",
        "edit_end",
    }
    assert sorted(request.op for request in client.sent_requests) == sorted(expected_operations)


@pytest.mark.parametrize(
    "method_name",
    [
        *("get_status", "get_mount_info", "get_log", "get_changes", "get_diff", "read_file", "check_integrity"),
        *("take_notice", "end_turn", "restore", "revert", "undo", "redo", "rollback", "collect_garbage", "purge"),
    ],
)
def test_unmounted_reply_matches_declared_type(client, method_name):
    method = getattr(client, method_name)
    parameters = inspect.signature(method).parameters
    reply = method(**{name: value for name, value in REQUIRED_ARGUMENTS.items() if name in parameters})
    assert_matches_type(reply, typing.get_type_hints(method)["return"])


def test_conflict_entry_has_code_and_remedies(client):
    with open(os.path.join(client.root, "file"), "w") as file:
        file.write("changed out-of-band")
    reply = client.undo()
    assert_matches_type(reply, replies.RestoreReply)
    [conflict] = reply["conflicts"]
    assert (conflict["path"], conflict["code"]) == ("file", "changed_afterwards")
    assert "force" in conflict["remedies"]


@pytest.mark.parametrize(("error_number", "expected_codes"), [(errno.EIO, ["sync_failed"]), (errno.ENOSPC, [])])
def test_restore_with_failed_fsync_reports_it_and_restores(client, monkeypatch, error_number, expected_codes):
    def fail_fsync(fd):
        raise OSError(error_number, os.strerror(error_number))

    client.get_status()  # checkpoints the log, so that only the restore's own sync fails
    monkeypatch.setattr(os, "fsync", fail_fsync)
    reply = client.undo()
    assert reply["deleted"] == ["file"]
    assert os.strerror(error_number) in reply["sync_error"]
    assert [failure["code"] for failure in reply["failed"]] == expected_codes


def test_turn_begin_without_mount_is_rejected(client):
    with pytest.raises(NotMountedError):
        client.begin_turn()


@pytest.mark.parametrize(
    ("result_type", "reply_type"),
    [
        (results.Status, replies.StatusReply),
        (results.OpenTurn, replies.OpenTurnEntry),
        (results.IncompleteFile, replies.IncompleteFileEntry),
        (results.RefusedWrite, replies.RefusedWriteEntry),
        (results.DroppedHistory, replies.DroppedEntry),
        (results.Turn, replies.TurnEntry),
        (results.PastRestore, replies.RestoreEntry),
        (results.Log, replies.LogReply),
        (results.Change, replies.ChangeEntry),
        (results.Problem, replies.ProblemEntry),
        (results.Diff, replies.DiffReply),
        (results.Restored, replies.RestoreReply),
    ],
)
def test_api_result_fields_exist_in_reply(result_type, reply_type):
    assert set(result_type.__struct_fields__) <= set(typing.get_type_hints(reply_type))


def test_api_status_has_every_public_reply_field():
    omitted_fields = {"socket", "stopped"}  # the API reports `stopped` as a warning
    assert {*results.Status.__struct_fields__, *omitted_fields} == set(typing.get_type_hints(replies.StatusReply))


@pytest.mark.parametrize(
    "line",
    [
        b"not json",
        b"[" * 100_000,
        b'{"op": "status"}',
        b'{"v": 1, "op": ["status"]}',
        b'{"v": 1, "op": "status", "unknown": 1}',
        b'{"v": 1, "op": "restore", "turn": -1}',
        b'{"v": 1, "op": "turn_begin", "session": "a\\nb"}',
    ],
    ids=lambda line: line[:50].decode(),
)
def test_malformed_request_is_rejected(line):
    with pytest.raises(BadRequestError):
        requests.parse_request_line(line)


def test_null_field_takes_its_default():
    assert requests.parse_request({"v": 1, "op": "turn_end", "session": None}).session == "default"


@pytest.mark.parametrize(("path", "expected"), [(".", b""), ("a/../b/", b"b"), ("\udcff", b"\xff"), ("..a", b"..a")])
def test_workspace_path_is_normalised(path, expected):
    assert requests.parse_workspace_path(path) == expected


@pytest.mark.parametrize("path", ["/a", "..", "a/../../b", "a\0", "\ud800"])
def test_path_outside_workspace_is_rejected(path):
    with pytest.raises(BadRequestError):
        requests.parse_workspace_path(path)


def test_error_reply_is_one_line_and_raises_its_code():
    line = framing.encode_error(NotMountedError("first\nsecond"))
    assert json.loads(line) == {"ok": False, "error": "first\\nsecond", "code": "not_mounted"}
    with pytest.raises(TurnbackError) as raised:
        framing.decode_reply_line(line, None)
    assert raised.value.code == "not_mounted"


def test_progress_line_calls_callback_and_has_no_result():
    reported_counts = []
    assert (
        framing.decode_reply_line(framing.encode_progress(1, 3), lambda *counts: reported_counts.append(counts)) is None
    )
    assert reported_counts == [(1, 3)]


def test_truncated_reply_is_a_lost_connection():
    with pytest.raises(ConnectionLostError):
        framing.decode_reply_line(framing.encode_result({})[:-1], None)
