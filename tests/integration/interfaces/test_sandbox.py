"""The command line inside bubblewrap, configured as agents' sandboxes configure it."""

import errno
import platform
import struct
import subprocess

import pytest
from support.workspace import TIMEOUT_SECONDS, TURNBACK_COMMAND

SYSTEM_CALL_NUMBERS = {"x86_64": {"socket": 41, "connect": 42}, "aarch64": {"socket": 198, "connect": 203}}


def build_seccomp_filter(system_call):
    """Return a BPF program that fails `system_call` with EPERM."""
    instructions = [
        (0x20, 0, 0, 0),  # load the system call's number
        (0x15, 0, 1, SYSTEM_CALL_NUMBERS[platform.machine()][system_call]),  # skip one instruction unless equal
        (0x06, 0, 0, 0x00050000 | errno.EPERM),  # SECCOMP_RET_ERRNO
        (0x06, 0, 0, 0x7FFF0000),  # SECCOMP_RET_ALLOW
    ]
    return b"".join(struct.pack("HBBI", *instruction) for instruction in instructions)


@pytest.mark.parametrize(
    ("restriction", "expected_cause"),
    [
        ("socket", "Operation not permitted"),
        ("connect", "Operation not permitted"),
        ("hidden_store", "is mounted, but its store is not in"),
        ("read_only_store", "read-only file system"),
    ],
)
def test_undo_in_sandbox_names_cause_and_mcp_tools(workspace, restriction, expected_cause):
    workspace.populate_and_mount()
    workspace.run_turn("echo 1 > file")
    command = ["bwrap", "--ro-bind", "/", "/", "--bind", workspace.path, workspace.path, "--chdir", workspace.path]
    seccomp_filter = b""
    if restriction == "hidden_store":
        command += ["--tmpfs", workspace.home]
    elif restriction == "read_only_store":
        workspace.run_cli("unmount")
    else:
        command += ["--seccomp", "0"]
        seccomp_filter = build_seccomp_filter(restriction)
    options = {"input": seccomp_filter, "env": workspace.env, "capture_output": True, "timeout": TIMEOUT_SECONDS}
    result = subprocess.run([*command, *TURNBACK_COMMAND, "undo"], **options)
    (message,) = result.stderr.decode().splitlines()
    assert result.returncode == 1
    assert expected_cause in message
    assert "MCP tools" in message
    assert (workspace.path / "file").exists()
