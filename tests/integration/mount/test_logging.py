"""The daemon's log, with and without TURNBACK_LOG=debug."""

import re

import pytest

from turnback.store.errors import TurnbackError

LABEL = "text-of-a-prompt"


def record_turn_and_read_log(workspace):
    """Mount, and cause successful and failing requests on both the mount and the socket."""
    workspace.mount().run_turn("mkdir d; echo a > d/a; ! rmdir d", session="example", label=LABEL)
    with pytest.raises(TurnbackError):
        workspace.send_request("restore", turn=99)
    workspace.unmount()
    return workspace.read_daemon_log()


def test_debug_log_has_each_request_and_boundary(workspace, monkeypatch):
    monkeypatch.setenv("TURNBACK_LOG", "debug")
    log_text = record_turn_and_read_log(workspace)
    expected_patterns = [
        r"FUSE MKDIR .*: ok",
        r"FUSE WRITE .*: ok",
        r"FUSE RMDIR .*: ENOTEMPTY",
        r"request turn_begin: ok",
        r"request turn_end: ok",
        r"request restore: (?!ok)\w+",
        r"boundary turn_begin, session 'example'",
        r"boundary turn_end, session 'example'",
    ]
    assert [pattern for pattern in expected_patterns if not re.search(pattern, log_text)] == [], log_text
    assert LABEL not in log_text


def test_default_log_is_empty_after_normal_use(workspace, monkeypatch):
    monkeypatch.delenv("TURNBACK_LOG", raising=False)
    assert record_turn_and_read_log(workspace) == ""
