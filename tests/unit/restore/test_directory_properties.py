"""Random renames, exchanges, deletions and attribute changes of directories, restored with no mount.

Case N uses the seed N. TURNBACK_DIRECTORY_CASES is the number of cases, or the range of seeds as FIRST:END.
"""

import itertools
import os
import random
import shutil

import pytest
from support.manifest import read_manifest

from turnback.restore.reasons import Remedy
from turnback.store.linux.syscalls import RENAME_EXCHANGE

SEEDS = range(*map(int, os.environ.get("TURNBACK_DIRECTORY_CASES", "40").split(":")))
REGRESSION_SEEDS = (4989, 7909)  # consecutive restores that each need a temporary name
NAMES = "abc"  # few, so that a name is often reused
INITIAL_FILES = {"a/a/f": "1", "a/b/f": "2", "b/g": "3", "b/a/c/f": "4"}

pytestmark = pytest.mark.timeout(60 + len(SEEDS))


class RandomEditor:
    """Makes valid random changes through a StepWriter, and prints each for the report of a failure."""

    def __init__(self, root, generator):
        self._root = root
        self._generator = generator
        self._version_numbers = itertools.count()

    def edit_tree(self, writer):
        edits = [self._rename_entry] * 4 + [self._exchange_entries, self._remove_tree, self._make_directory] * 2
        edits += [self._write_file, self._change_mode, self._set_xattr]
        for edit in self._generator.choices(edits, k=self._generator.randint(1, 6)):
            paths = sorted(str(path.relative_to(self._root)) for path in self._root.rglob("*"))
            directories = [path for path in paths if (self._root / path).is_dir()]
            new_path = os.path.join(self._generator.choice(["", "", *directories]), self._generator.choice(NAMES))
            if directories:
                edit(writer, self._generator.choice(directories + paths), new_path)
            else:
                self._make_directory(writer, None, new_path)

    def _rename_entry(self, writer, path, new_path):
        source, target = self._root / path, self._root / new_path
        is_replaceable = not any(target.iterdir()) and source.is_dir() if target.is_dir() else source.is_file()
        if not target.is_relative_to(source) and (is_replaceable or not target.exists()):
            print("mv -T", path, new_path)
            writer.rename_entry(path, new_path)

    def _exchange_entries(self, writer, path, new_path):
        source, target = self._root / path, self._root / new_path
        if target.exists() and not target.is_relative_to(source) and not source.is_relative_to(target):
            print("mv --exchange", path, new_path)
            writer.rename_entry(path, new_path, RENAME_EXCHANGE)

    def _remove_tree(self, writer, path, _):
        print("rm -r", path)
        for entry in sorted([self._root / path, *(self._root / path).rglob("*")], reverse=True):
            writer.remove_entry(str(entry.relative_to(self._root)))

    def _make_directory(self, writer, _, new_path):
        if not (self._root / new_path).exists():
            print("mkdir", new_path)
            writer.make_directory(new_path)

    def _write_file(self, writer, path, new_path):
        file_path = path if (self._root / path).is_file() else new_path
        if not (self._root / file_path).is_dir():
            print("write", file_path)
            writer.write_file(file_path, f"version {next(self._version_numbers)}")

    def _change_mode(self, writer, path, _):
        mode = self._generator.choice([0o700, 0o750, 0o755])
        print(f"chmod {mode:o}", path)
        writer.modify_attributes(path, lambda absolute_path: absolute_path.chmod(mode))

    def _set_xattr(self, writer, path, _):
        value = b"%d" % next(self._version_numbers)
        print("setfattr", path)
        writer.modify_attributes(path, lambda absolute_path: os.setxattr(absolute_path, "user.key", value))


def run_and_verify(recorded, command, *arguments, **options):
    """Run a restore, and verify that its report is true. Return the report and the resulting manifest."""
    print(command, *arguments, options)
    report = recorded.run_command(command, *arguments, **options)
    manifest = read_manifest(recorded.path)
    if report is not None:
        assert not report.failures
        assert set(map(os.fsdecode, report.written)) <= manifest.keys()
        assert manifest.keys().isdisjoint(map(os.fsdecode, report.removed_paths))
    assert not [path for path in manifest if ".turnback" in path]
    return report, manifest


def assert_restores(recorded, expected_manifest, command, *arguments):
    report, manifest = run_and_verify(recorded, command, *arguments)
    assert report is None or not report.conflicts
    assert manifest == expected_manifest


def record_random_turns(recorded, editor, turn_count):
    """Return the manifest at the start and after each turn. Each turn has a net change."""
    manifests = [read_manifest(recorded.path)]
    for _ in range(turn_count):
        print("turn", len(manifests))
        with recorded.record_turn() as writer:
            while read_manifest(recorded.path) == manifests[-1]:
                editor.edit_tree(writer)
        manifests.append(read_manifest(recorded.path))
    return manifests


def list_contents(*manifests):
    return {entry.content for manifest in manifests for entry in manifest.values() if entry.content is not None}


def check_single_actor(recorded, generator):
    manifests = record_random_turns(recorded, RandomEditor(recorded.path, generator), generator.randint(1, 3))
    for _ in range(2):
        for expected_manifest in reversed(manifests[:-1]):
            assert_restores(recorded, expected_manifest, "undo")
        for expected_manifest in manifests[1:]:
            assert_restores(recorded, expected_manifest, "redo")
    for turn_number in generator.choices(range(len(manifests)), k=3):
        assert_restores(recorded, manifests[turn_number], "restore", turn_number)


def check_two_actors(recorded, generator):
    """An undo keeps what the user wrote and is reversible, and `--force` resolves each conflict that offers it."""
    editor = RandomEditor(recorded.path, generator)
    earlier_contents = list_contents(*record_random_turns(recorded, editor, 1))
    print("user")
    with recorded.record_step() as writer:
        editor.edit_tree(writer)
    manifest_before_undo = read_manifest(recorded.path)
    report, manifest = run_and_verify(recorded, "undo")
    assert list_contents(manifest_before_undo) - earlier_contents <= list_contents(manifest)
    if generator.random() < 0.5:
        if manifest != manifest_before_undo:
            assert_restores(recorded, manifest_before_undo, "redo")
    elif report is not None and report.conflicts:
        report, _ = run_and_verify(recorded, "revert", 1, force=True)
        assert report is None or not [reason for reason in report.conflicts.values() if Remedy.FORCE in reason.remedies]


@pytest.mark.parametrize("check_case", [check_single_actor, check_two_actors])
def test_random_directory_changes_restore_exactly(open_recorded, tmp_path, capsys, check_case):
    for seed in (*REGRESSION_SEEDS, *SEEDS):
        capsys.readouterr()
        print(f"To reproduce: TURNBACK_DIRECTORY_CASES={seed}:{seed + 1}")
        with open_recorded(tmp_path / "case") as recorded:
            recorded.write_files(INITIAL_FILES)
            check_case(recorded, random.Random(seed))
        shutil.rmtree(tmp_path / "case")
