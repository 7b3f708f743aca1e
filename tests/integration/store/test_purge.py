"""`purge` removes every copy of a file's content from the store."""

from compression import zstd

import pytest
from support.assertions import assert_restore_succeeds

pytestmark = pytest.mark.any_capture

SECRET = "hunter2-Zq8xK3vW"
ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"
MAX_FRAME_BYTES = 70_000


def store_contains_secret(workspace):
    """Search the raw bytes of every file in the store, and every zstd frame in the database, free pages included."""
    store_path = workspace.store_path
    if any(path.is_file() and SECRET.encode() in path.read_bytes() for path in store_path.rglob("*")):
        return True
    _, *frame_bodies = (store_path / "history.mdb").read_bytes().split(ZSTD_MAGIC)
    return any(SECRET.encode() in try_decompress(ZSTD_MAGIC + body[:MAX_FRAME_BYTES]) for body in frame_bodies)


def try_decompress(data):
    try:
        return zstd.ZstdDecompressor().decompress(data)
    except zstd.ZstdError:
        return b""


@pytest.mark.parametrize("mount_state", ["mounted", "unmounted"])
@pytest.mark.parametrize(
    "paths",
    [["conf"], ["conf/.env", "conf/big", "conf/log", "conf/link", "conf/idle"], ["--all"]],
    ids=["tree", "files", "all"],
)
def test_purge_leaves_no_copy_of_secret(workspace, mount_state, paths):
    workspace.populate_and_mount(f"""
        mkdir conf; yes {SECRET} | head -99 > conf/.env; yes {SECRET} | head -c 3000000 > conf/big; echo 0 > public
        cp conf/big conf/log; echo {SECRET}2 > conf/idle
        ln -s {SECRET} conf/link; setfattr -n user.key -v {SECRET} conf/.env""")
    workspace.run_turn("cp conf/.env copy; cp conf/big bigcopy; cp conf/idle idlecopy; echo 1 > public")
    workspace.run_turn(f"sed -i 1d conf/.env; echo {SECRET} >> conf/.env; echo x 1<> conf/log", label=f"use {SECRET}")
    with workspace.turn("agent"):
        workspace.send_request("call_begin", session="agent", tool="Bash", summary=f"unset {SECRET}")
        workspace.run_shell("mv conf old; rm -r old copy bigcopy", "agent")
    if mount_state == "unmounted":
        workspace.unmount()
    assert store_contains_secret(workspace)
    workspace.run_cli("purge", *paths)
    assert not store_contains_secret(workspace)
    assert workspace.send_request("check")["problems"] == []
    if paths != ["--all"]:
        result = workspace.send_request("restore", turn=0)
        assert ("conf/.env", "content_dropped") in [(failure["path"], failure["code"]) for failure in result["failed"]]
        assert (workspace.path / "public").read_text() == "0\n"
    assert workspace.mount().run_turn("echo new > new") == 4
    assert assert_restore_succeeds(workspace, "undo")["deleted"] == ["new"]


def test_purge_of_unmodified_file_removes_its_copies(workspace):
    workspace.run_shell(f"echo {SECRET} > .env")
    workspace.mount().run_turn("cp .env copy")
    workspace.run_turn("rm copy")
    assert store_contains_secret(workspace)
    workspace.send_request("purge", paths=[".env"])
    assert not store_contains_secret(workspace)


@pytest.mark.parametrize("paths", [["secret"], ["--all"]])
def test_recording_continues_after_purge_during_turn(workspace, paths):
    with workspace.mount().turn("agent", marker="TURNBACK_SESSION=agent"):
        workspace.run_shell("echo 1 > secret; echo 1 > f", "agent")
        workspace.run_cli("purge", *paths)
        workspace.run_shell("echo a > a", "agent")
    assert "a" in assert_restore_succeeds(workspace, "undo")["deleted"]
