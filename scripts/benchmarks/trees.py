"""The two real source trees, created once as git checkouts in the work directory."""

import os
import shutil
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from benchmarks.timing import BenchmarkError, run_command, run_shell

SYSTEM_PYTHON = "/usr/bin/python3"
SEARCH_SCRIPT = "rg --count-matches deadlock"
COMMIT_SCRIPT = "git -c user.name=bench -c user.email=bench@localhost -c maintenance.auto=false commit -qm version"
# With this threshold `add` writes one pack, as a clone would have.
PACKED_COMMIT_SCRIPT = f"git -c core.bigFileThreshold=1 -c pack.compression=1 add -f .; {COMMIT_SCRIPT}"
# The wheels that Debian ships for `venv`: about 750 files.
INSTALL_SCRIPT = (
    f"{SYSTEM_PYTHON} -I -m pip --isolated --disable-pip-version-check install --quiet --no-index --no-compile "
    "--ignore-installed --prefix .venv /usr/share/python-wheels/*.whl"
)


@dataclass(frozen=True)
class Tree:
    name: str
    path: Path
    source_pattern: str
    search_directory: str  # what a narrow search covers
    subtree_directory: str  # what bulk writes and restores copy
    subtree_name: str
    smoke_directory: str  # replaces `subtree_directory` in a smoke test
    test_script: str

    def list_files(self, pattern: str = ".") -> list[str]:
        return run_command("git", "ls-files", "-z", "--", pattern, cwd=self.path).decode().split("\0")[:-1]

    def sample_sources(self, count: int) -> list[str]:
        """Return `count` source files, spread evenly over the tree."""
        sources = [name for name in self.list_files(self.source_pattern) if not (self.path / name).is_symlink()]
        return sources[:: max(1, len(sources) // count)][:count]

    def ensure_archive(self, *directories: str) -> Path:
        """Return a tar archive of `directories`."""

        def create_archive(path: Path) -> None:
            run_command("git", "archive", "--format=tar", "-o", path, "HEAD", *directories, cwd=self.path)

        name = "-".join([self.name, *directories]).replace("/", "-")
        return ensure_input(self.path.parent / "inputs" / f"{name}.tar", create_archive)

    def discard_changes(self) -> None:
        run_shell("git checkout -q -- . && git clean -qfdx && git status --short && sync -f .", self.path)


def _prepare_medium_tree(work_directory: Path) -> Tree:
    path = _ensure_checkout(work_directory / "medium", _copy_standard_library)
    test_script = f"{SYSTEM_PYTHON} -m doctest difflib.py statistics.py"
    return Tree("medium", path, "*.py", "asyncio", ".", "medium", "asyncio", test_script)


def _prepare_large_tree(work_directory: Path) -> Tree:
    path = _ensure_checkout(work_directory / "large", _unpack_linux)
    test_script = f"{SYSTEM_PYTHON} tools/testing/kunit/kunit_tool_test.py KconfigTest LineStreamTest"
    return Tree("large", path, "*.c", "fs", "include", "`include/`", "include/crypto", test_script)


TREE_FACTORIES = frozendict(medium=_prepare_medium_tree, large=_prepare_large_tree)


def ensure_input(path: Path, create: Callable[[Path], None]) -> Path:
    """Create the file or directory `path` unless it exists. An interrupted `create` leaves no partial input."""
    if not path.exists():
        print(f"Preparing {path} (once)", file=sys.stderr)
        path.parent.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent, prefix="temporary-") as directory:
            create(Path(directory, path.name))
            Path(directory, path.name).rename(path)
    return path


def _ensure_checkout(path: Path, populate: Callable[[Path], None]) -> Path:
    def create_checkout(temporary_path: Path) -> None:
        populate(temporary_path)
        with open(temporary_path / ".gitignore", "a") as ignore_file:
            ignore_file.write("__pycache__/\n/.venv/\n")
        run_shell(f"git init -q; {PACKED_COMMIT_SCRIPT}", temporary_path)

    return ensure_input(path, create_checkout)


def _copy_standard_library(path: Path) -> None:
    library = run_command(SYSTEM_PYTHON, "-Ic", "import sysconfig; print(sysconfig.get_path('stdlib'), end='')")
    excluded = shutil.ignore_patterns("__pycache__", "site-packages", "dist-packages", "config-3*")
    shutil.copytree(os.fsdecode(library), path, symlinks=True, ignore=excluded)


def _unpack_linux(path: Path) -> None:
    archives = sorted(Path("/usr/src").glob("linux-source-*.tar.*"))
    if not archives:
        raise BenchmarkError("/usr/src has no Linux source archive; install the package linux-source")
    path.mkdir()
    run_command("tar", "-xf", archives[-1], "--strip-components=1", "-C", path)
    # Debian's packaging ignores the whole top level, which would leave rg and git with nothing to do.
    run_command("sed", "-i", r"\|^/\*$|d", path / ".gitignore")
