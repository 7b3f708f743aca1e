"""Current build tools work under both captures, and rebuild after a restore."""

import os
import shutil

import pytest
import uv
from support.assertions import assert_restore_succeeds
from support.external_tools import CACHE_DIRECTORY, find_conda_program

pytestmark = [pytest.mark.network, pytest.mark.both_captures]


def assert_build_follows_restore(workspace, setup_script, source_path, build_script):
    """`build_script` prints the word that is in `source_path`, which is "first" after `setup_script`."""
    workspace.populate_and_mount(f"git init -q; {setup_script}")
    workspace.run_turn(f'test "$({build_script})" = first')
    workspace.run_turn(f'sed -i s/first/second/ {source_path}; test "$({build_script})" = second')
    assert_restore_succeeds(workspace, turn=1, session="agent", dry_run_first=False)
    assert workspace.run_shell(build_script) == "first\n"


def test_cargo_rebuilds_after_restore(workspace, monkeypatch):
    monkeypatch.setenv("PATH", f"{find_conda_program('cargo', 'rust', (1, 95))}:{os.environ['PATH']}")
    setup_script = """cargo init -q --name app; echo 'fn main() { println!("first"); }' > src/main.rs"""
    assert_build_follows_restore(workspace, setup_script, "src/main.rs", "cargo run -q --offline")


def test_go_rebuilds_after_restore(workspace, tmp_path, monkeypatch):
    if not shutil.which("go"):  # it has no --version
        monkeypatch.setenv("PATH", f"{find_conda_program('go', 'go-nocgo', (1, 26))}:{os.environ['PATH']}")
    monkeypatch.setenv("GOCACHE", str(CACHE_DIRECTORY / "go-cache"))  # compiling the runtime takes many seconds
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    setup_script = """go mod init example.org/app; echo 'package main; func main() { println("first") }' > main.go"""
    assert_build_follows_restore(workspace, setup_script, "main.go", "go build && ./app 2>&1")


def test_uv_project_runs_after_restore(workspace, tmp_path, monkeypatch):
    monkeypatch.setenv("UV_CACHE_DIR", str(tmp_path / "uv-cache"))
    monkeypatch.setenv("UV_OFFLINE", "1")
    program = uv.find_uv_bin()
    setup_script = f"""{program} init -q --bare --name app; echo 'print("first")' > main.py"""
    assert_build_follows_restore(workspace, setup_script, "main.py", f"{program} run -q main.py")
