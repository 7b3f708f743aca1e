"""Reimplementations of two harnesses' git snapshots. Where they differ from the originals, they are cheaper."""

import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Protocol

from benchmarks.timing import MIB, Argument, run_command

OPENCODE = "OpenCode's git"
DSH_ROLLBACK = "dsh-rollback's git"

_OPENCODE_CONFIG = """
[core]
autocrlf = false
longpaths = true
symlinks = true
fsmonitor = false
untrackedCache = true
[feature]
manyFiles = true
[index]
version = 4
threads = true
"""


class Snapshots(Protocol):
    def take_snapshot(self) -> None: ...

    def restore(self, index: int, paths: list[str]) -> None:
        """Return files that have been modified to what they were at that snapshot, counted from 0."""


class _ShadowRepository:
    def __init__(self, tree: Path, shadow: Path) -> None:
        self.tree = tree
        self.shadow = shadow
        self.run_git("init", "-q")
        (shadow / "objects/info/alternates").write_text(f"{tree}/.git/objects\n")

    def run_git(self, *arguments: Argument, stdin: bytes | None = None) -> bytes:
        return run_command(
            "git", "--git-dir", self.shadow, "--work-tree", self.tree, *arguments, cwd=self.tree, stdin=stdin
        )


class OpenCode(_ShadowRepository):
    """Seeded with the real repository's objects and index. The original stages three times a step, and this once."""

    def __init__(self, tree: Path, shadow: Path) -> None:
        super().__init__(tree, shadow)
        with open(shadow / "config", "a") as config:
            config.write(_OPENCODE_CONFIG)
        shutil.copy2(tree / ".git/index", shadow / "index")
        self._trees: list[str] = []

    def take_snapshot(self) -> None:
        self._trees.append(self._write_tree())

    def _write_tree(self) -> str:
        with ThreadPoolExecutor(1) as pool:
            changed = pool.submit(self.run_git, "diff-files", "--name-only", "-z", "--", ".")
            untracked = self.run_git("ls-files", "--full-name", "--others", "--exclude-standard", "-z", "--", ".")
        if listed := changed.result() + untracked:
            check = ("git", "check-ignore", "--no-index", "--stdin", "-z")
            excluded = set(_split_names(run_command(*check, cwd=self.tree, stdin=listed, success_statuses=(0, 1))))
            excluded.update(name for name in _split_names(untracked) if (self.tree / name).lstat().st_size > 2 * MIB)
            if pathspecs := "\0".join(name for name in _split_names(listed) if name not in excluded):
                add = ("add", "--all", "--sparse", "--pathspec-from-file=-", "--pathspec-file-nul")
                self.run_git(*add, stdin=os.fsencode(pathspecs))
        return self.run_git("write-tree").decode().strip()

    def restore(self, index: int, paths: list[str]) -> None:
        self._write_tree()  # what redo returns to
        present = _split_names(self.run_git("ls-tree", "-z", "--name-only", self._trees[index], "--", *paths))
        self.run_git("checkout", self._trees[index], "--", *present)


class DshRollback(_ShadowRepository):
    """The original hashes the whole tree first, and lists it twice a call. This reads the index and lists once."""

    def __init__(self, tree: Path, shadow: Path) -> None:
        super().__init__(tree, shadow)
        entries = (entry.split("\t", 1) for entry in _split_names(run_command("git", "ls-files", "-sz", cwd=tree)))
        self._blobs = {name: fields.split()[1] for fields, name in entries}
        self._signatures = self._stat_files()
        self._previous_blobs: list[dict[str, str | None]] = []

    def _stat_files(self) -> dict[str, tuple[int, int]]:
        signatures = {}
        root = os.open(self.tree, os.O_PATH)
        for name in _split_names(run_command("git", "ls-files", "-coz", "--exclude-standard", cwd=self.tree)):
            try:
                stat_result = os.lstat(name, dir_fd=root)
            except FileNotFoundError:
                continue
            signatures[name] = stat_result.st_mtime_ns, stat_result.st_size
        os.close(root)
        return signatures

    def take_snapshot(self) -> None:
        signatures = self._stat_files()
        changed = [name for name, signature in signatures.items() if self._signatures.get(name) != signature]
        previous_blobs = {
            name: self._blobs.get(name) for name in [*changed, *(self._signatures.keys() - signatures.keys())]
        }
        if changed:
            names = os.fsencode("\n".join(changed))
            blobs = self.run_git("hash-object", "-w", "--no-filters", "--stdin-paths", stdin=names).decode().split()
            self._blobs.update(zip(changed, blobs, strict=True))
        with open(self.shadow / "journal.jsonl", "a") as journal:
            journal.writelines(json.dumps(record) + "\n" for record in previous_blobs.items())
        self._signatures = signatures
        self._previous_blobs.append(previous_blobs)

    def restore(self, index: int, paths: list[str]) -> None:
        for path in paths:
            blob = next(
                previous_blobs[path] for previous_blobs in self._previous_blobs[index + 1 :] if path in previous_blobs
            )
            temporary_file = self.tree / f"{path}.tmp"
            temporary_file.write_bytes(self.run_git("cat-file", "blob", str(blob)))
            shutil.copymode(self.tree / path, temporary_file)
            temporary_file.replace(self.tree / path)


def _split_names(output: bytes) -> list[str]:
    return os.fsdecode(output).split("\0")[:-1]
