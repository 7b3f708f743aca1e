"""The frozen store of each format version stays restorable, even if its migration is interrupted."""

import itertools
import signal
import subprocess
import sys

import pytest
from support.assertions import assert_restore_succeeds
from support.frozen_stores import SCRIPTS, extract_frozen_store, run_script
from support.workspace import TIMEOUT_SECONDS

from turnback.store.maintenance.integrity import find_problems
from turnback.store.records import FORMAT_VERSION
from turnback.store.store import Store

pytestmark = pytest.mark.any_capture

# Opens the store argv[1], and kills itself before call number argv[2] of the functions that order its writes.
INTERRUPTED_OPEN_SCRIPT = """
import itertools, os, pathlib, signal, sys, lmdb
from turnback.store.store import Store
call_numbers = itertools.count()
def patch_function(module, name):
    function = getattr(module, name)
    def kill_or_call(*args, **kwargs):
        if next(call_numbers) == int(sys.argv[2]):
            os.kill(os.getpid(), signal.SIGKILL)
        return function(*args, **kwargs)
    setattr(module, name, kill_or_call)
for module, name in [(os, "pwrite"), (os, "fsync"), (os, "replace"), (os, "unlink"), (lmdb, "open")]:
    patch_function(module, name)
Store.open(pathlib.Path(sys.argv[1]), "/work").close()
"""


def read_verified_rows(store_path):
    with Store.open(store_path, "/work") as store, store.database.read() as transaction:
        assert list(find_problems(transaction, store.blobs, lambda checked_count, record_count: None)) == []
        tables = (transaction.records, transaction.steps, transaction.turns, transaction.sessions, transaction.blobs)
        return [list(table.iter_range()) for table in tables]


@pytest.mark.parametrize("format_version", range(1, FORMAT_VERSION + 1))
@pytest.mark.root  # the archives record root as the owner of each file
def test_frozen_store_restores_every_turn(workspace, format_version):
    expected_manifests = []
    for script in SCRIPTS:
        run_script(workspace, script)
        expected_manifests.append(workspace.read_manifest())
    extract_frozen_store(format_version, workspace.store_path, workspace.path)
    assert any((workspace.store_path / "log").iterdir())
    assert any(workspace.blob_directory.iterdir())
    assert workspace.send_request("check")["problems"] == []
    assert (workspace.store_path / "format").read_text() == f"{FORMAT_VERSION}\n"
    assert [entry["label"] for entry in workspace.send_request("log")["turns"]] == ["turn 1", "turn 2", "turn 3"]
    for turn_number in (2, 1, 0, 3):
        assert_restore_succeeds(workspace, turn=turn_number)
        assert workspace.read_manifest() == expected_manifests[turn_number], turn_number


def test_migration_killed_at_any_write_loses_no_row(tmp_path):
    extract_frozen_store(1, tmp_path / "uninterrupted", "/work")
    original_database = (tmp_path / "uninterrupted/history.mdb").read_bytes()
    expected_rows = read_verified_rows(tmp_path / "uninterrupted")
    versions_after_kill = set()
    for call_number in itertools.count():
        store_path = tmp_path / str(call_number)
        extract_frozen_store(1, store_path, "/work")
        command = [sys.executable, "-I", "-c", INTERRUPTED_OPEN_SCRIPT, store_path, str(call_number)]
        exit_status = subprocess.run(command, timeout=TIMEOUT_SECONDS).returncode
        if exit_status == 0:
            break
        assert exit_status == -signal.SIGKILL
        version = int((store_path / "format").read_text())
        versions_after_kill.add(version)
        assert version == FORMAT_VERSION or (store_path / "history.mdb").read_bytes() == original_database
        assert read_verified_rows(store_path) == expected_rows
    assert versions_after_kill == {1, FORMAT_VERSION}
