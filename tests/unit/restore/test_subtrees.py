"""A subtree that is restored as a whole gives the same result as its paths restored one by one."""

import os
import random
import shutil

import pytest
from support.manifest import read_manifest

from turnback.restore.history.subtrees import Effect
from turnback.restore.reasons import ConcurrentModification
from turnback.restore.report import preview_plan

SEEDS = range(*map(int, os.environ.get("TURNBACK_DIRECTORY_CASES", "40").split(":")))
NAMES = ["a", "b", "c", "d.log"]

pytestmark = pytest.mark.timeout(60 + len(SEEDS))


@pytest.fixture(autouse=True)
def _allow_small_subtrees(monkeypatch):
    monkeypatch.setattr("turnback.restore.planning.subtrees.MIN_HISTORY_RECORDS", 1)
    monkeypatch.setattr("turnback.restore.planning.subtrees.MIN_SUBTREE_ENTRIES", 1)


def list_paths(root):
    return sorted(str(path.relative_to(root)) for path in root.rglob("*"))


def create_tree(writer, path, generator):
    writer.make_directory(path)
    for name in generator.sample([*NAMES, ".gitignore"], generator.randint(1, 4)):
        if name == ".gitignore":
            writer.write_file(f"{path}/{name}", generator.choice(["*.log", "a/", "*"]))
        elif path.count("/") < 2 and generator.random() < 0.5:
            create_tree(writer, f"{path}/{name}", generator)
        else:
            writer.write_file(f"{path}/{name}", str(generator.random()))


def pin_inodes(root, fds_by_inode):
    """Prevent the reuse of inode numbers, which would differ between two runs of one case."""
    for path in root.rglob("*"):
        if path.stat().st_ino not in fds_by_inode:
            fds_by_inode[path.stat().st_ino] = os.open(path, os.O_PATH)


def edit_randomly(root, writer, generator, fds_by_inode):
    pin_inodes(root, fds_by_inode)
    paths = list_paths(root)
    parent = generator.choice(["", "", *(path for path in paths if (root / path).is_dir())])
    new_path = os.path.join(parent, generator.choice(NAMES))
    path = generator.choice(paths or [None])
    operation = generator.choice(["create", "create", "remove", "remove", "write", "rename", "chmod"])
    print(operation, path, new_path)
    if operation == "create" and not (root / new_path).exists():
        create_tree(writer, new_path, generator)
    elif path is None:
        return
    elif operation == "remove":
        for entry in sorted([root / path, *(root / path).rglob("*")], reverse=True):
            writer.remove_entry(str(entry.relative_to(root)))
    elif operation == "write" and (root / path).is_file():
        writer.write_file(path, str(generator.random()))
    elif operation == "rename" and not (root / new_path).exists() and not f"{new_path}/".startswith(f"{path}/"):
        writer.rename_entry(path, new_path)
    elif operation == "chmod":
        writer.modify_attributes(path, lambda absolute_path: absolute_path.chmod(0o750))


class OutOfBandWriter:
    """Has the methods of a StepWriter, and records nothing."""

    def __init__(self, root):
        self._root = root

    def make_directory(self, path):
        (self._root / path).mkdir()

    def write_file(self, path, text):
        (self._root / path).write_text(text)

    def remove_entry(self, path):
        (os.rmdir if (self._root / path).is_dir() else os.unlink)(self._root / path)

    def rename_entry(self, source_path, target_path):
        (self._root / source_path).rename(self._root / target_path)

    def modify_attributes(self, path, operation):
        operation(self._root / path)


def summarize_plan(plan):
    report = preview_plan(plan)
    return {
        "written": sorted(report.written_paths),
        "removed": sorted(report.removed_paths),
        "conflicts": {path: reason.code for path, reason in report.conflicts.items()},
        "failures": report.failures.keys(),
        "ignored": plan.ignored_roots,
    }


def run_random_case(recorded, generator, fds_by_inode):
    """Return the plan, the failures and the manifest of each restore, and the effects of the planned subtrees."""
    root = recorded.path
    results = []
    effects = set()

    def record_plan(plan):
        results.append(summarize_plan(plan))
        effects.update(action.subtree.effect for action in plan.actions if action.subtree)

    with recorded.record_step() as writer:
        create_tree(writer, "a", generator)
    for turn_count in range(1, 4):
        with recorded.record_turn() as writer:
            for _ in range(generator.randint(1, 3)):
                edit_randomly(root, writer, generator, fds_by_inode)
        for _ in range(generator.randint(0, 4)):
            event = generator.choice(["undo", "undo", "redo", "redo", "restore", "revert", "user", "out-of-band"])
            print(event)
            if event == "user":
                with recorded.record_step() as writer:
                    edit_randomly(root, writer, generator, fds_by_inode)
            elif event == "out-of-band":
                edit_randomly(root, OutOfBandWriter(root), generator, fds_by_inode)
            else:
                options = {"force": generator.random() < 0.2}
                arguments = [] if event in ("undo", "redo") else [generator.randint(1, turn_count)]
                if arguments and generator.random() < 0.4:
                    options["paths"] = frozenset(
                        {"/".join(generator.choices("ab", k=generator.randint(1, 2))).encode()}
                    )
                pin_inodes(root, fds_by_inode)
                report = recorded.run_command(event, *arguments, after_planning=record_plan, **options)
                results.append((report and report.failures, read_manifest(root)))
    return results, effects


def test_random_history_gives_same_restores_with_and_without_subtrees(open_recorded, tmp_path, capsys, monkeypatch):
    all_effects = set()
    for seed in SEEDS:
        capsys.readouterr()
        print(f"To reproduce: TURNBACK_DIRECTORY_CASES={seed}:{seed + 1}")
        results_by_threshold = {}
        for threshold in (1, 1_000_000):
            monkeypatch.setattr("turnback.restore.planning.subtrees.MIN_HISTORY_RECORDS", threshold)
            fds_by_inode = {}
            with open_recorded(tmp_path / "case") as recorded:
                results_by_threshold[threshold], effects = run_random_case(recorded, random.Random(seed), fds_by_inode)
            for fd in fds_by_inode.values():
                os.close(fd)
            all_effects |= effects
            shutil.rmtree(tmp_path / "case")
        for result, expected_result in zip(*results_by_threshold.values(), strict=True):
            assert result == expected_result
    assert len(SEEDS) < 10 or all_effects == {Effect.CREATE, Effect.REMOVE}


@pytest.fixture
def new_tree(recorded):
    """A workspace in which turn 1 has created three files below `tree`."""
    with recorded.record_turn() as writer:
        for directory in "tree", "tree/a", "tree/b":
            writer.make_directory(directory)
            writer.write_file(f"{directory}/file", directory)
    assert [action.subtree.entry_count for action in recorded.plan_command("undo").actions] == [5]
    return recorded


@pytest.mark.parametrize("path", ["tree/a/file", "tree/a/new"])
def test_undo_with_write_after_planning_keeps_that_file(new_tree, path):
    report = new_tree.run_command("undo", before_apply=lambda: new_tree.write_files({path: "concurrent"}))
    assert new_tree.read_files() == {path: "concurrent"}
    assert report.conflicts == ({b"tree/a/file": ConcurrentModification()} if path == "tree/a/file" else {})
    assert b"tree/a" in report.failures
    assert b"tree/b/file" in report.removed_paths


def test_write_through_descriptor_after_undo_does_not_alter_history(new_tree):
    expected_files = new_tree.read_files()
    with open(new_tree.path / "tree/a/file", "r+b", buffering=0) as file:
        new_tree.run_command("undo")
        file.write(b"late")
    new_tree.run_command("redo")
    assert new_tree.read_files() == expected_files


def test_redo_with_modified_packed_tree_restores_recorded_content(new_tree):
    expected_manifest = read_manifest(new_tree.path)
    reused_inode = (new_tree.path / "tree/file").stat().st_ino
    new_tree.run_command("undo")
    new_tree.store.checkpoint()
    packed_tree = new_tree.store.detached_trees.find_packed_tree(b"tree")
    (packed_tree / "a/file").write_text("tree/A")
    (packed_tree / "extra/directory").mkdir(parents=True)
    shutil.rmtree(packed_tree / "b")
    (packed_tree / "b").symlink_to("a")
    assert not new_tree.run_command("redo").failures
    assert read_manifest(new_tree.path) == expected_manifest
    assert (new_tree.path / "tree/file").stat().st_ino == reused_inode


def test_packing_in_batches_on_low_disk_frees_space_and_records_every_entry(new_tree, monkeypatch):
    expected_manifest = read_manifest(new_tree.path)
    new_tree.run_command("undo")
    monkeypatch.setattr("turnback.store.storage.disk_space.DiskSpace.is_low", lambda self, after_bytes=0: True)
    monkeypatch.setattr("turnback.store.store.SEGMENT_BYTES", 1)
    new_tree.store.checkpoint_log()
    entry_counts = []
    while new_tree.store.pack_tree_batch():
        entry_counts.append(len(list(new_tree.store.detached_trees.directory.glob("[0-9]*/**"))))
    assert entry_counts == [5, 4, 3, 2, 1, 0]
    assert not new_tree.run_command("redo").failures
    assert read_manifest(new_tree.path) == expected_manifest


def test_redo_with_path_created_after_planning_records_nothing(new_tree):
    new_tree.run_command("undo")
    report = new_tree.run_command("redo", before_apply=lambda: new_tree.write_files({"tree": "concurrent"}))
    assert new_tree.read_files() == {"tree": "concurrent"}
    assert (report.written_paths, len(report.failures)) == ([], 6)


def test_restored_mtimes_keep_their_order_inside_and_outside_subtree(recorded):
    paths = ["tree/0", "1", "tree/2", "tree/3", "4", "tree/5"]
    recorded.write_files(dict.fromkeys(paths, "text"))
    for index, path in enumerate(paths):
        os.utime(recorded.path / path, (0, 1000 + index))
    with recorded.record_turn() as writer:
        for path in [*paths, "tree"]:
            writer.remove_entry(path)
    assert any(action.subtree for action in recorded.plan_command("undo").actions)
    deletion_time_ns = recorded.path.stat().st_mtime_ns
    recorded.run_command("undo")
    mtimes = [deletion_time_ns, *((recorded.path / path).stat().st_mtime_ns for path in paths)]
    assert mtimes == sorted(set(mtimes))
