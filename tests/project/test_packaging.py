"""The ways to install: a wheel, `uv tool`, pipx, `pip install --user`, and scripts/turnback."""

import json
import os
import shlex
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import uv
from support.unprivileged import run_unprivileged
from support.workspace import GIT_PRELUDE

ROOT = Path(__file__).parents[2]
SOURCE_DIRECTORIES = ("store", "overlayfs", "restore", "turnback")
BASE_PYTHON = Path(sys.base_prefix, "bin/python3")
PIP = [sys.executable, "-m", "pip"]


def run_command(*command, expected_status=0, **options):
    process = subprocess.run([*map(str, command)], capture_output=True, text=True, timeout=500, **options)
    assert process.returncode == expected_status, process.stdout + process.stderr
    return process


@pytest.fixture
def repository(tmp_path):
    """A git repository whose one commit holds the working tree's source."""
    path = tmp_path / "repository"
    for name in SOURCE_DIRECTORIES:
        shutil.copytree(ROOT / name, path / name, symlinks=True, ignore=shutil.ignore_patterns("__pycache__"))
    for name in "pyproject.toml", "README.md":
        shutil.copy(ROOT / name, path)
    run_command("bash", "-ec", f"{GIT_PRELUDE} git init -q; git add .; git commit -qm source", cwd=path)
    return path


def list_expected_wheel_files(repository):
    names = run_command("git", "ls-files", *SOURCE_DIRECTORIES, cwd=repository).stdout.split()
    files = [name for name in names if not (repository / name).is_symlink()]
    return {name if name.startswith("turnback/") else f"turnback/{name}" for name in files}


def assert_installation_records_and_undoes(program, workspace, env):
    """Run a job, a hook and a restore with the executable `program`, beside modules that must not be imported."""
    workspace.run_shell(f"{GIT_PRELUDE} git init -q; echo data > file; git add .; git commit -qm first")
    for name in "store", "lmdb", "argparse", "json":
        (workspace.path / f"{name}.py").write_text("raise SystemExit('imported from the workspace')")
    before = workspace.read_text_files()
    options = {"cwd": workspace.path, "env": env}
    job = f"{GIT_PRELUDE} echo more >> file; git commit -qam second; rm lmdb.py"
    run_command(program, "run", "--", "bash", "-ec", job, **options)
    assert workspace.read_text_files()["file"] == "data\nmore"
    run_command(program, "undo", **options)
    assert workspace.read_text_files() == before
    assert workspace.run_shell("git log --format=%s") == "first\n"

    run_command(program, "install", "claude-code", "--project", **options)
    settings = json.loads((workspace.path / ".claude/settings.local.json").read_text())
    hook_command = settings["hooks"]["UserPromptSubmit"][0]["hooks"][0]["command"]
    run_command(program, "mount", **options)
    event = {"hook_event_name": "UserPromptSubmit", "session_id": "s", "prompt": "hooked", "cwd": str(workspace.path)}
    hook = run_command("sh", "-c", hook_command, input=json.dumps(event), **options)
    assert hook.stderr == ""
    assert json.loads(run_command(program, "log", "--json", **options).stdout)["turns"][-1]["label"] == "hooked"
    assert run_command(program, "-C", workspace.path, "unmount", env=env).stderr == ""
    assert not os.path.ismount(workspace.path)


@pytest.mark.network
@pytest.mark.timeout(600)
def test_wheel_built_from_sdist_works_outside_checkout(workspace, repository, tmp_path):
    output_directory = tmp_path / "dist"
    run_command(uv.find_uv_bin(), "build", "--python", sys.executable, "-o", output_directory, repository)
    [wheel] = output_directory.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        packed = {name for name in archive.namelist() if ".dist-info/" not in name}
    assert packed == list_expected_wheel_files(repository)
    assert any("/dsh/" in name and name.endswith("/package.json") for name in packed)

    venv = tmp_path / "venv"
    run_command(sys.executable, "-m", "venv", "--without-pip", venv)
    run_command(*PIP, "--python", venv / "bin/python", "install", "--no-compile", wheel)
    assert_installation_records_and_undoes(venv / "bin/turnback", workspace, workspace.env)
    # The lazily imported parts find their dependencies too.
    modules = "turnback.ui.app, turnback.harnesses.mcp_server, turnback.doctor.system_checks, turnback.hook, shtab"
    run_command(venv / "bin/python", "-Ic", f"import {modules}")


@pytest.mark.network
@pytest.mark.timeout(600)
@pytest.mark.parametrize("installer", ["uv", "pipx", "pip-user"])
def test_install_from_git_url_works(workspace, repository, tmp_path, installer):
    prefix = tmp_path / "prefix"
    url = f"git+{repository.as_uri()}"
    uv_options = {"UV_TOOL_DIR": prefix / "tools", "UV_TOOL_BIN_DIR": prefix / "bin"}
    pipx_options = {"PIPX_HOME": prefix, "PIPX_BIN_DIR": prefix / "bin", "PIPX_MAN_DIR": prefix / "man"}
    user_options = {"PYTHONUSERBASE": prefix, "PIP_BREAK_SYSTEM_PACKAGES": 1}
    command, variables = {
        "uv": ([uv.find_uv_bin(), "tool", "install", "--python", BASE_PYTHON], uv_options),
        "pipx": ([sys.executable, "-m", "pipx", "install", "--python", BASE_PYTHON], pipx_options),
        "pip-user": ([*PIP, "--python", BASE_PYTHON, "install", "--user", "--no-compile"], user_options),
    }[installer]
    env = workspace.env | {name: str(value) for name, value in variables.items()}
    run_command(*command, url, env=env)
    assert_installation_records_and_undoes(prefix / "bin/turnback", workspace, env)


def write_shell_programs(programs):
    for path, body in programs.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"#!/bin/sh\n{body}\n")
        path.chmod(0o755)


@pytest.fixture
def checkout(tmp_path):
    """The scripts alone, in a directory with a space in its name."""
    path = tmp_path / "check out"
    shutil.copytree(ROOT / "scripts", path / "scripts")
    shutil.copy(ROOT / ".python-version", path)
    (path / "pyproject.toml").write_text("one")
    return path


@pytest.mark.usefixtures("capture")  # skips it where there is no FUSE
def test_script_installs_once_under_concurrent_calls_and_again_after_edit(checkout, tmp_path):
    mock_directory = tmp_path / "mocks"
    log = tmp_path / "log"
    write_shell_programs(
        {
            mock_directory
            / "dpkg-query": f'[ "$3" != libfuse3-dev ] || grep -qs libfuse3-dev {log} && printf installed',
            mock_directory / "apt-get": f'echo "apt-get $*" >> {log}',
            mock_directory / "sudo": 'exec "$@"',
            checkout / ".venv/bin/python": f"""case "$*" in
                *"pip install"*) echo "pip install" >> {log}; echo noise; sleep 0.3;;
                *"-m turnback"*) shift 3; printf '%s|' "$@"; cat;;
            esac""",
        }
    )
    link = tmp_path / "turnback"
    link.symlink_to(checkout / "scripts/turnback")
    env = os.environ | {"PATH": f"{mock_directory}:{os.environ['PATH']}"}

    first = run_command("sh", "-c", 'for n in 1 2 3; do "$0" "a b" & done; wait', link, env=env)
    assert first.stdout == "a b|" * 3
    assert first.stderr.count("apt-get: libfuse3-dev\n") == 1
    second = run_command(link, "log", env=env, input="typed")
    assert (second.stdout, second.stderr) == ("log|typed", "")
    assert log.read_text().count("pip install") == 1
    (checkout / "pyproject.toml").write_text("two")
    run_command(link, env=env, input="")
    assert log.read_text().count("pip install") == 2
    assert log.read_text().count("libfuse3-dev") == 1


@pytest.mark.root
def test_script_without_fuse_device_installs_neither_pyfuse3_nor_system_package(checkout, tmp_path):
    shutil.copy(ROOT / "pyproject.toml", checkout)
    log = tmp_path / "log"
    write_shell_programs(
        {
            tmp_path / "mocks/apt-get": f'echo "apt-get $*" >> {log}',
            checkout / ".venv/bin/python": f"""case "$*" in
                *"pip install"*" -r "*) for path; do :; done; cat "$path" >> {log};;
                *tomllib*) exec {sys.executable} "$@";;
                *"-m turnback"*) echo started;;
            esac""",
        }
    )
    options = {"is_container": True, "user_id": 0, "program_directories": [tmp_path / "mocks"], "timeout": 60}
    first, second = (run_unprivileged([checkout / "scripts/turnback", "log"], tmp_path, **options) for _ in range(2))
    assert "without FUSE support" in first.stderr
    assert (first.stdout, second.stdout, second.stderr) == ("started\n", "started\n", "")
    assert log.read_text().count("lmdb") == 1
    assert "pyfuse3" not in log.read_text()
    assert "apt-get" not in log.read_text()


def test_script_with_old_python_names_required_version(checkout, tmp_path):
    old_python = '[ "$1" = -V ] && echo Python 3.11.2'
    write_shell_programs({tmp_path / "mocks/python3": old_python, tmp_path / "mocks/python3.15": "exit 127"})
    env = os.environ | {"PATH": f"{tmp_path}/mocks:{os.environ['PATH']}"}
    [message] = run_command(checkout / "scripts/turnback", "log", env=env, expected_status=1).stderr.splitlines()
    assert "Python 3.15 or newer is required, but python3 is Python 3.11.2" in message
    assert "uv python install 3.15" in message
    assert not (checkout / ".venv").exists()


def test_script_with_old_node_names_required_version(checkout, tmp_path):
    write_shell_programs({tmp_path / "mocks/node": "echo v24.1.0"})
    env = os.environ | {"PATH": f"{tmp_path}/mocks:{os.environ['PATH']}"}
    script = f"source {shlex.quote(str(checkout))}/scripts/setup.sh; require_node"
    [message] = run_command("bash", "-c", script, env=env, expected_status=1).stderr.splitlines()
    assert "Node.js 26 or newer is required, with npm, but node is v24.1.0" in message
