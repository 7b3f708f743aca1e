"""CPython's file system tests give the same results on the mount and off it."""

import concurrent.futures
import os
import re
import subprocess

import pytest
from support.workspace import TIMEOUT_SECONDS

# Distributions package the test suite. Other builds often omit it.
SYSTEM_PYTHON = "/usr/bin/python3"


def run_cpython_tests(directory):
    """Return (test name, result) pairs."""
    directory.mkdir()
    command = [SYSTEM_PYTHON, "-m", "test", "-v", "--tempdir", directory, "test_os", "test_shutil", "test_posix"]
    options = {"cwd": directory, "env": {**os.environ, "TMPDIR": str(directory)}, "stdin": subprocess.DEVNULL}
    process = subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT_SECONDS, **options)
    return re.findall(r"^(test\w+ \(.*\))(?:\n.*)? \.\.\. (ok|FAIL|ERROR|skipped)", process.stdout, re.MULTILINE)


@pytest.mark.unprivileged
def test_cpython_suite_on_mount_matches_plain_directory(workspace, tmp_path):
    with concurrent.futures.ThreadPoolExecutor() as pool:
        plain, mounted = pool.map(run_cpython_tests, [tmp_path / "plain", workspace.mount().path / "mounted"])
    assert len(plain) > 400, f"install the test suite of {SYSTEM_PYTHON}"
    assert mounted == plain
