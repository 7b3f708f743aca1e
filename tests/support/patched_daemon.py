"""Run a daemon with injected faults."""

import contextlib
import subprocess
import sys

from support.workspace import TIMEOUT_SECONDS

_SCRIPT_TEMPLATE = """
import sys
from pathlib import Path
from turnback.daemon.__main__ import main

store, workspace = sys.argv[1:3]
control_directory = Path(sys.argv[3])
{patch_code}
main(store, workspace, {mountpoint}, allow_other=False, foreground=True, lease=None, lease_pid=None)
"""


@contextlib.contextmanager
def run_patched_daemon(workspace, patch_code, control_directory):
    """Mount `workspace` during the block, with a daemon that first executes the Python source `patch_code`.

    That code can use the Path `control_directory`, through which the test controls the faults.
    """
    workspace.mount().unmount()  # creates the store
    mountpoint = "workspace" if workspace.capture == "fuse" else None
    script = _SCRIPT_TEMPLATE.format(patch_code=patch_code, mountpoint=mountpoint)
    command = [sys.executable, "-Ic", script, workspace.store_path, workspace.path, control_directory]
    with (
        open(workspace.store_path / "daemon.log", "ab") as log_file,
        subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log_file, cwd="/") as daemon,
    ):
        try:
            assert daemon.stdout.readline() == b"ready\n", workspace.read_daemon_log()
            yield
        finally:
            daemon.terminate()
            daemon.wait(TIMEOUT_SECONDS)
