"""Third-party programs that tests run, installed once into the repository's `.cache/`."""

import fcntl
import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

CACHE_DIRECTORY = Path(__file__).resolve().parents[2] / ".cache" / "tools"
INSTALL_TIMEOUT_SECONDS = 600
PNPM_VERSIONS = frozendict({"pnpm-9": "9.15.9", "pnpm-10": "10.18.0", "pnpm-11": "11.7.0", "pnpm-12": "12.31.0"})


def get_node_directory():
    """Return the directory of `node` and `npm`, for tests that build their own PATH."""
    node = shutil.which("node")
    assert node, "these tests need Node.js 26 on PATH"
    return Path(node).resolve().parent


def install_with_npm(name, packages):
    """Return the directory with the programs of `packages`."""

    def install_packages(directory):
        _run_installer(["npm", "install", "--no-audit", "--no-fund", "--prefix", directory, *packages], directory)

    return _install_once(name, packages, install_packages) / "node_modules" / ".bin"


def install_pnpm(name="pnpm-12"):
    return install_with_npm(name, [f"pnpm@{PNPM_VERSIONS[name]}"])


def get_node_installer_path(name):
    """Return a PATH that holds `npm`, or the version of pnpm that `name` selects."""
    return str(get_node_directory()) if name == "npm" else f"{install_pnpm(name)}:{get_node_directory()}"


def install_with_pnpm(name, packages, **settings):
    """Like `install_with_npm`, for dependency trees that npm takes minutes to resolve. `settings` are pnpm's."""

    def install_packages(directory):
        (directory / "package.json").write_text('{"private": true}')
        (directory / "pnpm-workspace.yaml").write_text(json.dumps({"updateNotifier": False, **settings}))
        _run_installer([install_pnpm() / "pnpm", "add", "--ignore-scripts", *packages], directory)

    return _install_once(name, [packages, settings], install_packages) / "node_modules" / ".bin"


def find_conda_program(name, package, min_version):
    """Return the directory of the program `name`: from PATH if it is new enough, else from conda-forge's `package`."""
    if program := shutil.which(name):
        output = subprocess.run([program, "--version"], capture_output=True, text=True, check=True).stdout
        if tuple(map(int, re.search(r"(\d+)\.(\d+)", output).groups())) >= min_version:
            return Path(program).parent
    specification = f"{package}>={'.'.join(map(str, min_version))}"
    if not shutil.which("micromamba") and not (CACHE_DIRECTORY / package / "installed.json").exists():
        pytest.skip(f"needs {specification} on PATH, or micromamba to install it")

    def install_packages(directory):
        command = ["micromamba", "create", "--yes", "--prefix", directory / "env", "-c", "conda-forge", specification]
        _run_installer(command, directory)

    return _install_once(package, specification, install_packages) / "env" / "bin"


def _install_once(name, specification, install_packages):
    CACHE_DIRECTORY.mkdir(parents=True, exist_ok=True)
    directory = CACHE_DIRECTORY / name
    marker = directory / "installed.json"
    expected_marker = json.dumps(specification)
    # Opened read-only, so that a user who cannot write here can use what is installed.
    with open(os.open(CACHE_DIRECTORY / f"{name}.lock", os.O_RDONLY | os.O_CREAT, 0o666)) as lock_file:
        fcntl.flock(lock_file, fcntl.LOCK_EX)
        if not marker.exists() or marker.read_text() != expected_marker:
            if directory.exists():
                shutil.rmtree(directory)
            directory.mkdir()
            install_packages(directory)
            marker.write_text(expected_marker)
    return directory


def _run_installer(command, directory):
    result = subprocess.run(command, cwd=directory, capture_output=True, text=True, timeout=INSTALL_TIMEOUT_SECONDS)
    assert result.returncode == 0, f"{command[0]} failed in {directory}:\n{result.stdout}{result.stderr}"
