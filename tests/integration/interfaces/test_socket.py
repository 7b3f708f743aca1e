"""The daemon's socket: invalid requests, error codes, concurrent clients and permissions."""

import concurrent.futures
import json
import os
import socket
import stat
import subprocess

import pytest
from support.assertions import assert_restore_succeeds
from support.workspace import TIMEOUT_SECONDS

from turnback.client.client import Client
from turnback.store.errors import TurnbackError

pytestmark = pytest.mark.any_capture

INVALID_REQUESTS = [
    b"",
    b"hello",
    b"\xff\xfe\x00",
    b"[" * 100_000,
    b"[]",
    b"null",
    b'{"op": "status"}',
    b'{"v": 2, "op": "status"}',
    b'{"v": true, "op": "status"}',
    b'{"v": 1, "op": ["status"]}',
    b'{"v": 1, "op": "unknown"}',
    b'{"v": 1, "op": "status", "ex\\ntra": 1}',
    b'{"v": 1, "op": "status", "\\udc80": 1}',
    b'{"v": 1, "op": "restore"}',
    b'{"v": 1, "op": "restore", "turn": -1}',
    b'{"v": 1, "op": "restore", "turn": NaN}',
    b'{"v": 1, "op": "restore", "turn": %s}' % (b"9" * 5000),
    b'{"v": 1, "op": "restore", "turn": 0, "paths": "a"}',
    b'{"v": 1, "op": "restore", "turn": 0, "paths": ["../a"]}',
    b'{"v": 1, "op": "restore", "turn": 0, "paths": ["a\\u0000"]}',
    b'{"v": 1, "op": "show", "turn": 1, "path": "\\ud800"}',
    b'{"v": 1, "op": "show", "turn": 1, "path": "%s"}' % (b"n" * 5000),
    b'{"v": 1, "op": "turn_begin", "session": ""}',
    b'{"v": 1, "op": "turn_begin", "session": "\\udc80"}',
    b'{"v": 1, "op": "turn_begin", "pid": 0}',
    b'{"v": 1, "op": "hook", "request": {}}',
    b'{"v": 1, "op": "dsh", "request": {}}',
    b'{"v": 1, "op": "order", "token": "../format"}',
    b'{"v": 1, "op": "order", "token": "%s"}' % (b"0" * 32),
]
# Well-formed requests that cannot be satisfied, and their codes.
REFUSED_REQUESTS = [
    ("restore", {"turn": 99}, "unknown_turn"),
    ("diff", {"turn": 99}, "unknown_turn"),
    ("undo", {"session": "missing"}, "unknown_session"),
    ("restore", {"turn": 2, "session": "agent"}, "turn_not_in_session"),
    ("show", {"turn": 1, "path": "d"}, "not_a_file"),
    ("show", {"turn": 1, "path": "missing"}, "not_a_file"),
    ("undo", {"session": "agent", "by_model": True, "force": True}, "bad_request"),
]
STATUS_REQUEST = b'{"v": 1, "op": "status"}'
NOBODY_UID = 65534


@pytest.fixture
def connection(workspace):
    """A socket connected to the daemon. Teardown asserts that the test did not change the history."""
    workspace.mount().run_turn("echo a > a")
    position = workspace.send_request("status")["position"]
    with Client.find(str(workspace.path)).connect() as connection:
        connection.settimeout(TIMEOUT_SECONDS)
        yield connection
    assert workspace.send_request("status")["position"] == position
    assert assert_restore_succeeds(workspace, turn=0)["deleted"] == ["a"]


@pytest.fixture
def replies(connection):
    """An iterator of the decoded replies on `connection`."""
    with connection.makefile("rb") as file:
        yield map(json.loads, file)


def test_invalid_request_gets_one_line_error_with_code_and_connection_stays_open(connection, replies):
    for line in INVALID_REQUESTS:
        connection.sendall(line + b"\n")
        reply = next(replies)
        assert reply.keys() == {"ok", "error", "code"}, line[:80]
        assert reply["ok"] is False, line[:80]
        assert reply["code"] == "bad_request", (line[:80], reply)
        assert reply["error"].isprintable(), (line[:80], reply)
    connection.sendall(STATUS_REQUEST + b"\r\n" + STATUS_REQUEST)
    connection.shutdown(socket.SHUT_WR)
    assert [reply["ok"] for reply in replies] == [True, True]


@pytest.mark.parametrize("is_mounted", [True, False])
def test_refused_request_has_same_code_mounted_and_unmounted(workspace, is_mounted):
    workspace.mount().run_turn("mkdir d; echo a > a")
    workspace.run_turn("echo b > b", "other")
    if not is_mounted:
        workspace.unmount()
    for operation, arguments, expected_code in REFUSED_REQUESTS:
        with pytest.raises(TurnbackError) as raised:
            workspace.send_request(operation, **arguments)
        assert raised.value.code == expected_code, (operation, arguments, raised.value)


@pytest.mark.parametrize("terminator", [b"", b"\n"])
def test_oversized_request_is_refused(connection, replies, terminator):
    connection.sendall(b'{"v": 1, "op": "turn_begin", "label": "%s"}' % (b"x" * (1 << 20)) + terminator)
    [reply] = replies
    assert not reply["ok"]
    assert reply["code"] == "bad_request"
    assert "1 MiB" in reply["error"]


def test_gc_and_purge_without_request_file_are_refused(workspace, connection, replies):
    for request in ({"op": "gc"}, {"op": "purge"}, {"op": "purge", "paths": ["a"]}):
        connection.sendall(json.dumps({"v": 1, **request}).encode() + b"\n")
        assert next(replies)["code"] == "privilege_required"
    workspace.send_request("gc")
    assert list(workspace.store_path.glob("order-*")) == []


@pytest.mark.fuse_only
def test_stalled_and_disconnected_clients_do_not_block_others(workspace, connection):
    connection.sendall(b'{"v": 1, "op": "sta')
    for _ in range(20):
        with Client.find(str(workspace.path)).connect() as short_connection:
            short_connection.sendall(b'{"v": 1, "op": "check", "progress": true}\n')
    assert workspace.send_request("status")["mounted"]


def test_concurrent_sessions_and_commands_succeed_mounted_and_unmounted(workspace):
    workspace.mount()

    def run_session(session):
        for index, operation in enumerate(["gc", "log", "check", "diff", "status"]):
            script = f"mkdir -p {session}; echo {index} > {session}/f; seq 300000 > {session}/large"
            workspace.run_turn(script, session)
            workspace.send_request(operation)
        assert_restore_succeeds(workspace, "undo", dry_run_first=False, session=session)
        return (workspace.path / session / "f").read_text()

    sessions = [f"s{index}" for index in range(6)]
    commands = [("restore", "start", "--session", session) for session in sessions] + [("gc",), ("check",), ("log",)]
    with concurrent.futures.ThreadPoolExecutor(12) as executor:
        assert list(executor.map(run_session, sessions)) == ["3\n"] * 6
        workspace.unmount()
        list(executor.map(lambda command: workspace.run_cli(*command), commands))
    assert workspace.read_manifest() == {}
    assert workspace.get_turn_numbers() == list(range(1, 31))


def test_log_succeeds_while_daemon_starts_and_stops(workspace):
    workspace.populate_and_mount("echo a > a; head -c 3000000 /dev/urandom > large; echo b > b")
    for name in ("a", "large", "b"):
        workspace.run_turn(f"rm {name}")
    workspace.unmount()

    def remount_repeatedly():
        for _ in range(5):
            workspace.mount().unmount()

    with concurrent.futures.ThreadPoolExecutor() as executor:
        future = executor.submit(remount_repeatedly)
        while not future.done():
            assert len(workspace.run_cli_json("log")["turns"]) == 3
        future.result()


@pytest.mark.root
def test_store_and_socket_are_inaccessible_to_other_users(disks, monkeypatch):
    disk = disks.create_file_system("tmpfs", 64)
    workspace = disks.create_workspace(disk)
    workspace.home = disk / "state/of/turnback"
    monkeypatch.setenv("TURNBACK_HOME", str(workspace.home))
    workspace.populate_and_mount("head -c 2000000 /dev/urandom > large; chmod 666 large")
    workspace.run_turn("rm large")
    for path in (disk / "state", *(disk / "state").rglob("*")):
        assert stat.S_IMODE(path.lstat().st_mode) & 0o077 == 0, path
    os.chmod(workspace.store_path, 0o755)  # the next mount must reset this mode
    workspace.unmount()
    workspace.mount()
    # With `stores` as the working directory, only the mode of the store's own directory denies access.
    os.chmod(workspace.home / "stores", 0o755)
    for file_name in ("history.mdb", "socket"):
        process = subprocess.run(
            ["stat", f"{workspace.store_path.name}/{file_name}"],
            cwd=workspace.home / "stores",
            user=NOBODY_UID,
            group=NOBODY_UID,
            extra_groups=[],
            env={"LC_ALL": "C"},
            capture_output=True,
            text=True,
            timeout=TIMEOUT_SECONDS,
        )
        assert "Permission denied" in process.stderr
