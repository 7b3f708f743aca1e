"""Short commands load nothing heavy. import-linter checks the layers."""

import subprocess
import sys
from pathlib import Path

import pytest

HEAVY_MODULES = {"trio", "msgspec", "rich", "lmdb", "pyfuse3", "inspect", "ctypes", "turnback.protocol.replies"}


def list_imported_modules(workspace, command):
    code = "import sys, turnback.__main__ as entry; assert entry.main() == 0; print(*sys.modules, file=sys.stderr)"
    arguments = [sys.executable, "-Ic", code, "-C", workspace.path, command]
    return set(subprocess.run(arguments, capture_output=True, text=True, check=True, timeout=60).stderr.split())


def test_entry_point_imports_nothing_before_command_is_known():
    code = "import sys; before = set(sys.modules); import turnback.__main__; print(*sorted(set(sys.modules) - before))"
    imported = subprocess.check_output([sys.executable, "-Ic", code], text=True).split()
    assert imported == ["turnback", "turnback.__main__"]


@pytest.mark.parametrize("command", ["status", "log", "diff", "undo"])
def test_mounted_command_imports_no_heavy_module(workspace, command):
    workspace.mount().run_turn("echo a > a")
    imported = list_imported_modules(workspace, command)
    assert "argparse" in imported
    assert imported & HEAVY_MODULES == set()
    assert "turnback.cli.commands.run" not in imported


def test_unmounted_status_imports_no_planner(workspace):
    workspace.mount().run_turn("echo a > a")
    workspace.unmount()
    imported = list_imported_modules(workspace, "status")
    assert "lmdb" in imported
    assert imported & {"turnback.restore.reasons", "turnback.restore.planning"} == set()


def test_daemon_loads_no_unused_library(workspace):
    mapped_files = Path(f"/proc/{workspace.mount().get_daemon_pid()}/maps").read_text()
    assert "pyfuse3" in mapped_files
    assert "/_ssl." not in mapped_files


def test_library_imports_skip_unused_modules_that_load_on_demand():
    code = """
import sys
from turnback.daemon import library_imports
library_imports.import_trio()
with library_imports.skip_version_lookups():
    import pyfuse3, trio
assert not {"ssl", "hmac", "importlib.metadata"} & set(sys.modules)
import importlib.metadata
print(trio.SSLStream.__name__, importlib.metadata.version("pyfuse3")[0])
"""
    assert subprocess.check_output([sys.executable, "-Ic", code], text=True, timeout=60) == "SSLStream 3\n"
