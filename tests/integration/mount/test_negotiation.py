"""A kernel that lacks a required FUSE feature is refused."""

import json
import subprocess
import sys

from support.workspace import TIMEOUT_SECONDS

from turnback.overlayfs.mount_table import find_turnback_mount

# Clears one flag in the INIT request, as an older kernel would.
DAEMON_SCRIPT = """
import sys
from turnback.daemon.__main__ import main
from turnback.overlayfs.protocol import abi
from turnback.overlayfs.server.device import FuseDevice

read_request = FuseDevice.read_request

def read_init_request(device):
    request = read_request(device)
    *fields, flags = abi.FUSE_INIT_IN.unpack_from(request, abi.IN_HEADER_BYTES)
    abi.FUSE_INIT_IN.pack_into(request, abi.IN_HEADER_BYTES, *fields, flags & ~abi.FUSE_NO_OPENDIR_SUPPORT)
    return request

FuseDevice.read_request = read_init_request
store, workspace = sys.argv[1:]
main(store, workspace, workspace, allow_other=False, foreground=True, lease=None, lease_pid=None)
"""


def test_mount_without_required_feature_is_refused_and_leaves_nothing(workspace):
    command = [sys.executable, "-Ic", DAEMON_SCRIPT, workspace.store_path, workspace.path]
    reply = json.loads(subprocess.check_output(command, cwd="/", timeout=TIMEOUT_SECONDS))
    assert reply["code"] == "mount_failed"
    assert "lacks FUSE_NO_OPENDIR_SUPPORT" in reply["error"]
    assert not find_turnback_mount(str(workspace.path))
    assert not workspace.store_path.exists()
