"""Where `run` mounts, what it can start, and what it reports."""

import subprocess

import pytest


@pytest.mark.parametrize("setup", ["true", "turnback workspace add packages/ui >&2"])
def test_run_in_subdirectory_of_repository_finds_git_and_retains_directory(workspace, run_script, setup):
    run_script(f"git init -q; mkdir -p packages/ui; {setup}")
    output = run_script("cd packages/ui; turnback run -- git rev-parse --show-toplevel --show-prefix")
    assert output.split() == [str(workspace.path), "packages/ui/"]


@pytest.mark.parametrize("command", ["./bin/tool", "tool"])
def test_run_script_without_interpreter_line_uses_shell(run_script, command):
    run_script("mkdir bin; echo 'echo \"$1\"; exit 7' > bin/tool; chmod +x bin/tool")
    assert run_script(f"PATH=$PWD/bin:$PATH turnback run -- {command} 'a  b' || echo $?") == "a  b\n7\n"


@pytest.mark.parametrize(
    ("restores", "expected_lines"),
    [
        ("turnback restore start a", ["deleted b"]),
        ("turnback undo; echo new > a", ["modified a"]),
        ("turnback undo; turnback redo", ["deleted a", "deleted b"]),
        ("turnback revert 1", ["deleted a", "deleted b"]),
    ],
)
def test_run_summary_after_restores_shows_net_change(run_script, restores, expected_lines):
    run_script("echo 1 > a; echo 2 > b; turnback run -- touch earlier")
    summary = run_script(f"export -f turnback; turnback run -- bash -ec 'rm a b; {restores}' 2>&1 >/dev/null")
    assert [" ".join(line.split()) for line in summary.splitlines() if line.startswith("  ")] == expected_lines


def test_run_names_programs_that_bypass_the_mount_but_not_its_shell(workspace, run_script):
    assert "bypass" not in run_script("turnback run -- true 2>&1")
    with subprocess.Popen(["cat"], cwd=workspace.path, stdin=subprocess.PIPE) as process:
        assert f"not recorded: cat ({process.pid});" in run_script("turnback run -- true 2>&1")
