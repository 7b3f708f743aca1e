"""Who owns a write through mmap, whose writeback request names no process."""

import subprocess
import sys

import pytest
from support.assertions import assert_restore_succeeds, restore_and_get_conflict_codes
from support.workspace import TIMEOUT_SECONDS

FILE_COUNT = 5
# Arguments: the statement that follows each write, then the files. Python's own mmap would keep a descriptor.
WRITER_PROGRAM = """
import ctypes, mmap, os, sys
libc = ctypes.CDLL(None)
libc.mmap.restype = ctypes.c_void_p
for path in sys.argv[2:]:
    fd = os.open(path, os.O_RDWR)
    if "resize" in sys.argv[1]:
        os.ftruncate(fd, 3)
    address = ctypes.c_void_p(libc.mmap(None, 3, mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED, fd, 0))
    os.close(fd)
    ctypes.memmove(address, b"new", 3)
    exec(sys.argv[1])
os._exit(0)
"""
SYNC = "libc.msync(address, 3, 4); libc.munmap(address, 3)"
UNMAP = "libc.munmap(address, 3)"
WAIT = "print(flush=True); input()"


def start_writer(workspace, statement, names, session=None):
    env = workspace.env | ({"TURNBACK_SESSION": session} if session else {})
    command = [sys.executable, "-ISc", WRITER_PROGRAM, statement, *(workspace.path / name for name in names)]
    return subprocess.Popen(command, env=env, cwd="/", stdin=subprocess.PIPE, stdout=subprocess.PIPE)


def wait_for_writer(process):
    process.communicate(b"\n", TIMEOUT_SECONDS)
    assert process.returncode == 0


def list_names(prefix):
    return [f"{prefix}{index}" for index in range(FILE_COUNT)]


def begin_agent_turn(workspace):
    return workspace.turn("agent", marker="TURNBACK_SESSION=agent")


@pytest.mark.parametrize("mapping_session", [None, "agent"])
def test_synced_mmap_write_is_not_given_to_other_busy_actor(workspace, mapping_session):
    workspace.populate_and_mount(f"printf old | tee {' '.join(list_names('mapped'))}")
    env = workspace.env | ({} if mapping_session else {"TURNBACK_SESSION": "agent"})
    script = "echo >busy; echo; until [ -e ../stop ]; do echo >busy; done"
    with (
        begin_agent_turn(workspace),
        subprocess.Popen(["sh", "-c", script], env=env, cwd=workspace.path, stdout=subprocess.PIPE) as busy_process,
    ):
        try:
            busy_process.stdout.readline()
            wait_for_writer(start_writer(workspace, SYNC, list_names("mapped"), mapping_session))
        finally:
            (workspace.path.parent / "stop").touch()
    assert_restore_succeeds(workspace, "undo")
    files = workspace.read_text_files()
    assert {files[name] for name in list_names("mapped")} == {"old" if mapping_session else "new"}


@pytest.mark.parametrize("statement", [SYNC, UNMAP, "pass"])
def test_concurrent_mmap_writes_are_attributed_or_listed(workspace, statement):
    workspace.populate_and_mount(f"printf old | tee {' '.join(list_names('agent') + list_names('user'))}")
    with begin_agent_turn(workspace):
        agent = start_writer(workspace, statement, list_names("agent"), "agent")
        wait_for_writer(start_writer(workspace, statement, list_names("user")))
        wait_for_writer(agent)
    conflicts = restore_and_get_conflict_codes(workspace, "undo")
    files = workspace.read_text_files()
    assert {files[name] for name in list_names("user")} == {"new"}
    assert {name for name in list_names("agent") if files[name] == "new"} <= conflicts.keys()
    assert set(conflicts.values()) <= {"ambiguous_owner"}


@pytest.mark.parametrize("statement", [f"{UNMAP}  # resize", "# resize"])
def test_write_to_resized_file_is_undone_after_unmap_or_exit(workspace, statement):
    workspace.populate_and_mount("printf old >file")
    with begin_agent_turn(workspace):
        wait_for_writer(start_writer(workspace, statement, ["file"], "agent"))
    assert_restore_succeeds(workspace, "undo")
    assert workspace.read_text_files() == {"file": "old"}


def test_file_mapped_by_user_and_session_is_conflict_until_forced(workspace):
    workspace.populate_and_mount("printf old >file")
    with begin_agent_turn(workspace):
        writers = [start_writer(workspace, WAIT, ["file"], session) for session in ("agent", None)]
        for writer in writers:
            writer.stdout.readline()
    for writer in writers:
        wait_for_writer(writer)
    assert restore_and_get_conflict_codes(workspace, "undo") == {"file": "ambiguous_owner"}
    assert workspace.read_text_files() == {"file": "new"}
    assert_restore_succeeds(workspace, "undo", force=True)
    assert workspace.read_text_files() == {"file": "old"}


def test_evidence_of_earlier_writeback_is_not_reused(workspace):
    workspace.populate_and_mount("printf old >file")
    with begin_agent_turn(workspace):
        wait_for_writer(start_writer(workspace, SYNC, ["file"], "agent"))
        wait_for_writer(start_writer(workspace, f"ctypes.memmove(address, b'own', 3); {SYNC}", ["file"]))
    assert restore_and_get_conflict_codes(workspace, "undo") == {"file": "changed_afterwards"}
    assert workspace.read_text_files() == {"file": "own"}
