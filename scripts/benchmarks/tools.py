"""Package managers, git, SQLite, a compiler and large files."""

import json
import os
import shlex
import shutil
import sys
import sysconfig
from collections.abc import Iterator
from pathlib import Path

from benchmarks.environment import Environment
from benchmarks.table import NATIVE, SECCOMP, Bound, Row
from benchmarks.timing import MIB, run_command, run_shell
from benchmarks.trees import PACKED_COMMIT_SCRIPT, ensure_input
from benchmarks.workloads import Workload, measure_workloads

_NPM_PACKAGES = ("eslint", "express")
_PYTHON_PACKAGES = ("mcp", "textual")
_NPM_OPTIONS = "--no-audit --no-fund --no-update-notifier --ignore-scripts"
_UV = shlex.join([str(Path(sys.prefix, "bin/uv")), "sync", "-q", "--python", sys.executable])
_C_LIBRARIES = ("tools/lib/subcmd", "tools/lib/api", "tools/lib/perf")
_C_BUILD_INPUTS = ("tools/lib", "tools/include", "tools/build", "tools/scripts", "tools/arch", "scripts")


def _create_npm_project(path: Path) -> None:
    path.mkdir()
    (path / "package.json").write_text('{"private": true}')
    run_shell(f"npm install {_NPM_OPTIONS} --cache cache {shlex.join(_NPM_PACKAGES)}", path)
    run_shell(f"npm ci {_NPM_OPTIONS} --cache cache; rm -r node_modules", path)  # it may request other metadata


def _create_uv_project(path: Path) -> None:
    path.mkdir()
    project = f'[project]\nname = "bench"\nversion = "0"\ndependencies = {json.dumps(_PYTHON_PACKAGES)}\n'
    (path / "pyproject.toml").write_text(project)
    run_shell(f"{_UV} --cache-dir cache; rm -r .venv", path)


def _create_versions_repository(environment: Environment, path: Path) -> None:
    """Commit the distribution's standard library as `old`, and this interpreter's as `new`."""
    run_command("git", "init", "-q", path)
    libraries = {"new": Path(sysconfig.get_path("stdlib")), "old": environment.prepare_tree("medium").path}
    for tag, library in libraries.items():
        run_shell("git rm -rq --ignore-unmatch .", path)
        excluded = shutil.ignore_patterns(".git", "__pycache__", "site-packages", "config-3*", "lib-dynload", "test")
        shutil.copytree(library, path, symlinks=True, ignore=excluded, dirs_exist_ok=True)
        run_shell(f"{PACKED_COMMIT_SCRIPT}; git tag {tag}", path)


def write_random_file(path: Path, size: int) -> None:
    block = os.urandom(MIB)
    with open(path, "wb") as file:
        for index in range(size // MIB):
            file.write(index.to_bytes(8) + block[8:])  # no two blocks are equal, so none can be shared
        file.flush()
        os.fsync(file.fileno())


def measure_tools(environment: Environment) -> Iterator[Row]:
    """npm ci, uv sync, git checkout, SQLite commits and a C build"""
    inputs = environment.work_directory / "inputs"
    npm = shlex.quote(str(ensure_input(inputs / "npm", _create_npm_project)))
    uv = shlex.quote(str(ensure_input(inputs / "uv", _create_uv_project)))
    versions = ensure_input(inputs / "versions", lambda path: _create_versions_repository(environment, path))
    commit_count = environment.choose_size(2000, 20)
    workloads = [
        Workload(
            "`uv sync` from a warm cache",
            f"cp {uv}/pyproject.toml {uv}/uv.lock .",
            f"{_UV} --offline --frozen --cache-dir {uv}/cache",
            [Bound(SECCOMP, 3, NATIVE)],
        ),
        Workload(
            "`git checkout` between distant commits",
            f"cp -a {shlex.quote(str(versions))}/. .; git status --short",
            "git checkout -q new",
        ),
    ]
    yield from measure_workloads(environment, workloads, 3)
    # These take seconds each, so one round is stable enough for rows that have no bound.
    workloads = [
        Workload(
            "`npm ci` from a warm cache",
            f"cp {npm}/package*.json .",
            f"npm ci --offline {_NPM_OPTIONS} --cache {npm}/cache",
        ),
        Workload(
            f"{commit_count:,} SQLite commits",
            "sqlite3 data.db 'create table items (value)'; "
            f"yes 'insert into items values (randomblob(100));' | head -n {commit_count} > commits.sql",
            "sqlite3 -bail data.db < commits.sql",
        ),
    ]
    if "large" in environment.tree_names:
        archive = shlex.quote(str(environment.prepare_tree("large").ensure_archive(*_C_BUILD_INPUTS)))
        build_script = "; ".join(f"make -s -j{os.cpu_count()} -C {library} WERROR=0" for library in _C_LIBRARIES)
        workloads.append(Workload("building three C libraries", f"tar -xf {archive}", build_script))
    yield from measure_workloads(environment, workloads, 1)


def measure_large_files(environment: Environment) -> Iterator[Row]:
    """writing, copying and reading a 128 MiB file"""
    mebibytes = environment.choose_size(128, 8)
    source = environment.work_directory / f"inputs/random-{mebibytes}"
    path = shlex.quote(str(ensure_input(source, lambda path: write_random_file(path, mebibytes * MIB))))
    workloads = [
        Workload(
            f"writing and syncing {mebibytes} MiB", f"cat {path} > /dev/null", f"dd if={path} of=file bs=1M conv=fsync"
        ),
        Workload(f"`cp` of {mebibytes} MiB", f"cp {path} file", "cp file copy"),
        Workload(
            f"reading {mebibytes} MiB from the disk",
            f"dd if={path} of=file bs=1M conv=fsync; dd if=file iflag=nocache count=0",
            "dd if=file of=/dev/null bs=1M",
        ),
    ]
    return measure_workloads(environment, workloads, 3)
