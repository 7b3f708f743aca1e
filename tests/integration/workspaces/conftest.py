"""The fixture for tests that drive the command line from a shell script."""

import subprocess

import pytest
from support.workspace import GIT_PRELUDE, TIMEOUT_SECONDS, TURNBACK_COMMAND, run_bash

from turnback.workspaces.discovery import list_mounted_workspaces


@pytest.fixture
def run_script(workspace):
    """Run a bash script, which has the function `turnback`, in the empty `workspace`. No mount outlives the test."""
    prelude = f'{GIT_PRELUDE}\nturnback() {{ {" ".join(TURNBACK_COMMAND)} "$@"; }}\n'
    yield lambda script: run_bash(prelude + script, workspace.path, workspace.env)
    for root in sorted(mount.root for mount in list_mounted_workspaces()):
        subprocess.run(["fusermount3", "-uqz", root], check=True, timeout=TIMEOUT_SECONDS)
