"""Corrupt, incomplete and newer stores: the problem is reported, and no wrong content is restored."""

import os
import random
import shutil

import lmdb
import pytest
from support.assertions import assert_one_line_error, assert_restore_succeeds
from support.workspace import Workspace

from turnback.store.storage.blocks import compute_digest

pytestmark = pytest.mark.any_capture

LMDB_PAGE_BYTES = 4096
LMDB_META_PAGE_COUNT = 2
CONTENTS = {"small": b"original\n", "big": random.Random(0).randbytes(3_000_000), "other": b"other\n"}


@pytest.fixture
def recorded_workspace(workspace):
    """An unmounted, empty workspace. Turn 1 deleted `small`, turn 2 `big`, and turn 3 `other`."""
    for name, content in CONTENTS.items():
        (workspace.path / name).write_bytes(content)
    workspace.mount()
    for name in CONTENTS:
        workspace.run_turn(f"rm {name}")
    workspace.unmount()
    return workspace


def flip_byte(data):
    return data[:-1] + bytes([data[-1] ^ 1])


def corrupt_row(workspace, table_name, key=None, transform=flip_byte):
    """Apply `transform` to the row `key` (default: the first row). If it returns None, delete the row."""
    with lmdb.open(str(workspace.store_path / "history.mdb"), subdir=False, lock=False, max_dbs=20) as environment:
        table = environment.open_db(table_name)
        with environment.begin(table, write=True) as transaction:
            if key is None:
                key, _ = next(iter(transaction.cursor()))
            value = transform(transaction.get(key))
            if value is None:
                assert transaction.delete(key)
            else:
                transaction.put(key, value)


def corrupt_pre_image(workspace, name, transform):
    """Apply `transform` to the block of `small` or the blob of `big`. If it returns None, delete that."""
    if name == "small":
        corrupt_row(workspace, b"blocks", compute_digest(CONTENTS["small"]), transform)
        return
    (blob_path,) = workspace.blob_directory.iterdir()
    data = transform(blob_path.read_bytes())
    if data is None:
        blob_path.unlink()
    else:
        blob_path.write_bytes(data)


def verify_restored_files(workspace):
    """Assert that each file in the workspace has its original content. Return the set of their names."""
    names = set(os.listdir(workspace.path))
    assert [name for name in names if (workspace.path / name).read_bytes() != CONTENTS[name]] == []
    return names


@pytest.mark.parametrize(
    "transform", [flip_byte, lambda data: data[:-2], lambda data: None], ids=["flipped", "truncated", "missing"]
)
@pytest.mark.parametrize(("name", "turn_number"), [("small", 1), ("big", 2)])
def test_corrupt_content_is_reported_and_not_restored(recorded_workspace, name, turn_number, transform):
    workspace = recorded_workspace
    corrupt_pre_image(workspace, name, transform)
    problems = workspace.run_cli_json("check", expected_status=1)["problems"]
    assert [(problem["path"], problem["turns"]) for problem in problems] == [(name, [turn_number])]
    (workspace.path / name).write_text("current")
    result = workspace.send_request("restore", turn=0, force=True)
    assert [(failure["path"], failure["code"]) for failure in result["failed"]] == [(name, "store_error")]
    assert sorted(os.listdir(workspace.path)) == ["big", "other", "small"]
    assert (workspace.path / name).read_text() == "current"
    workspace.send_request("purge", paths=[name])
    assert workspace.send_request("check")["problems"] == []


def test_new_pre_image_is_not_deduplicated_against_corrupt_block(recorded_workspace):
    workspace = recorded_workspace
    corrupt_pre_image(workspace, "small", flip_byte)
    (workspace.path / "duplicate").write_bytes(CONTENTS["small"])
    workspace.mount().run_turn("rm duplicate")
    assert_restore_succeeds(workspace, turn=3)
    assert (workspace.path / "duplicate").read_bytes() == CONTENTS["small"]


@pytest.mark.parametrize(
    ("table_name", "expected_names", "expected_failure_codes"),
    [
        (b"records", {"big", "other"}, ["history_corrupted"]),
        (b"steps", {"big", "other"}, ["history_corrupted"]),
        (b"turns", {"big", "other", "small"}, []),
    ],
    ids=["records", "steps", "turns"],
)
def test_corrupt_row_is_reported_and_other_rows_stay_usable(
    recorded_workspace, table_name, expected_names, expected_failure_codes
):
    workspace = recorded_workspace
    corrupt_row(workspace, table_name)
    assert [problem["turns"] for problem in workspace.send_request("check")["problems"]] == [[1]]
    assert workspace.get_turn_numbers()[-2:] == [2, 3]
    result = workspace.send_request("restore", turn=0)
    assert set(result["written"]) == verify_restored_files(workspace) == expected_names
    assert [failure["code"] for failure in result["failed"]] == expected_failure_codes
    workspace.mount().run_turn("echo a > a")
    assert workspace.send_request("undo")["deleted"] == ["a"]
    for operation in ("status", "log", "gc", "purge"):
        workspace.send_request(operation)
    assert workspace.send_request("check")["problems"] == []


DATABASE_TRANSFORMS = {
    "empty": lambda data: b"",
    "partial header": lambda data: data[:100],
    "meta pages only": lambda data: data[: LMDB_META_PAGE_COUNT * LMDB_PAGE_BYTES],
    "overwritten": lambda data: b"\xaa" * len(data),
}


@pytest.mark.parametrize("corruption", [*DATABASE_TRANSFORMS, "metadata row"])
@pytest.mark.fuse_only
def test_unreadable_store_is_named_and_affects_nothing_else(recorded_workspace, tmp_path, corruption):
    workspace = recorded_workspace
    database_path = workspace.store_path / "history.mdb"
    if corruption == "metadata row":
        corrupt_row(workspace, b"ledger")
    else:
        database_path.write_bytes(DATABASE_TRANSFORMS[corruption](database_path.read_bytes()))
    for arguments in (["log"], ["check"], ["mount"], ["restore", "start"]):
        message = assert_one_line_error(workspace.run_cli(*arguments, expected_status=1))
        assert str(workspace.store_path) in message
        assert "move" in message
    assert os.listdir(workspace.path) == []
    other_workspace = Workspace(tmp_path / "other", workspace.home)
    try:
        other_workspace.run_cli("run", "--", "touch", "a")
        assert other_workspace.run_cli_json("undo")["deleted"] == ["a"]
    finally:
        other_workspace.close()
    workspace.store_path.rename(tmp_path / "corrupt_store")
    workspace.run_cli("run", "--", "true")


def corrupt_random_page(database_path, rng):
    page_index = rng.randrange(LMDB_META_PAGE_COUNT, database_path.stat().st_size // LMDB_PAGE_BYTES)
    with open(database_path, "r+b") as file:
        file.seek(page_index * LMDB_PAGE_BYTES + rng.choice([0, 16, 2048]))
        file.write(rng.choice([bytes(2048), rng.randbytes(2048)]))


@pytest.mark.parametrize("seed", range(int(os.environ.get("TURNBACK_TEST_BAD_PAGES", 4))))
def test_corrupt_page_is_harmless_or_reported(recorded_workspace, tmp_path, seed):
    workspace = recorded_workspace
    intact_store = shutil.copytree(workspace.store_path, tmp_path / "intact_store")
    corrupt_random_page(workspace.store_path / "history.mdb", random.Random(seed))
    check_process = workspace.run_cli("check", expected_status=None)
    restore_process = workspace.run_cli("restore", "start", expected_status=None)
    for process in (check_process, restore_process):
        assert process.returncode in (0, 1, 3), process
        assert "Traceback" not in process.stderr, process
    restored_names = verify_restored_files(workspace)
    if check_process.returncode == 0:
        assert restore_process.returncode == 0, restore_process
    if restore_process.returncode == 0:
        assert restored_names == set(CONTENTS)

    # The page must be the only cause of a failure: the same restore succeeds with the intact store.
    workspace.run_shell("rm -f ./*")
    shutil.rmtree(workspace.store_path)
    shutil.move(intact_store, workspace.store_path)
    workspace.run_cli("restore", "start")
    assert verify_restored_files(workspace) == set(CONTENTS)


def read_store_files(workspace):
    return {path: path.read_bytes() for path in workspace.store_path.rglob("*") if path.is_file()}


@pytest.mark.fuse_only
def test_newer_format_is_refused_and_not_modified(recorded_workspace):
    workspace = recorded_workspace
    (workspace.store_path / "format").write_text("99\n")
    initial_files = read_store_files(workspace)
    for command in ("status", "mount", "gc", "purge --all", "undo"):
        message = assert_one_line_error(workspace.run_cli(*command.split(), expected_status=1))
        assert "format 99" in message
        assert "upgrade" in message
    assert read_store_files(workspace) == initial_files


def test_unknown_files_and_partly_created_store_are_tolerated(workspace):
    workspace.store_path.mkdir(parents=True)
    (workspace.store_path / "draft.mdb").write_bytes(b"partial")
    workspace.run_cli("run", "--", "touch", "a")
    for name in ("log/.DS_Store", "kept/7~"):
        (workspace.store_path / name).touch()
    assert workspace.run_cli_json("undo")["deleted"] == ["a"]


@pytest.mark.parametrize(("directory_name", "size"), [("log", 10), ("kept", 3_000_000)], ids=["log", "blob"])
def test_mutation_whose_pre_image_cannot_be_written_fails_with_eio(workspace, directory_name, size):
    path = workspace.path / "f"
    content = os.urandom(size)
    path.write_bytes(content)
    workspace.mount().send_request("turn_begin")
    workspace.send_request("status")  # closes the current log segment
    store_subdirectory = workspace.store_path / directory_name
    moved_directory = store_subdirectory.rename(workspace.home / "moved")
    assert "Input/output error" in workspace.run_shell("! LC_ALL=C rm -f f 2>&1")
    assert path.read_bytes() == content
    moved_directory.rename(store_subdirectory)
    workspace.run_shell("rm f")
    assert_restore_succeeds(workspace, turn=0)
    assert path.read_bytes() == content
