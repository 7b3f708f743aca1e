"""`turnback mcp`, through the official SDK's client. This process is the harness."""

import os

import pytest
from mcp import Client, StdioServerParameters
from support.workspace import TURNBACK_COMMAND

pytestmark = pytest.mark.any_capture


def connect_to_server(workspace, directory=None, **env):
    executable, *arguments = TURNBACK_COMMAND
    env["TURNBACK_HOME"] = str(workspace.home)
    cwd = directory or workspace.path
    return Client(StdioServerParameters(command=executable, args=[*arguments, "mcp"], cwd=cwd, env=env))


async def call_tool(client, tool, *, meta=None, expect_error=False, **arguments):
    result = await client.call_tool(tool, arguments, meta=meta)
    assert result.is_error == expect_error, result.content
    return result.content[0].text


def run_harness_turn(workspace, script, session="caller", label="edit"):
    """Run `script` as one turn of a session that owns this process."""
    with workspace.turn(session, pid=os.getpid(), label=label):
        workspace.run_shell(script)


async def test_tools_list_diff_roll_back_and_restore(workspace):
    workspace.mount()
    run_harness_turn(workspace, "mkdir sub; echo first > sub/file", label="one\x1b[2J")
    run_harness_turn(workspace, "echo second > sub/file; printf 'caf\\xe9\\n' > latin")
    run_harness_turn(workspace, "echo third > sub/file")

    async with connect_to_server(workspace, workspace.path / "sub") as client:
        assert (await call_tool(client, "list_turns")).splitlines() == [
            r"turn 1: 2 added: one\x1b[2J",
            "turn 2: 1 added, 1 modified: edit",
            "turn 3: 1 modified: edit",
        ]
        assert "-second\n+third" in await call_tool(client, "diff_turn")
        assert "latin" in await call_tool(client, "diff_turn", turn=2)
        patch = await call_tool(client, "diff_turn", turn=2, paths=["file"])
        assert "+second" in patch
        assert "latin" not in patch

        report = await call_tool(client, "rollback_files")
        assert report == f"rollback: restored 1 file mutation(s):\n  restored  {workspace.path}/sub/file"
        assert workspace.run_shell("cat sub/file") == "second\n"

        expected_manifest = workspace.read_manifest()
        assert "dry run" in await call_tool(client, "restore_turn", turn=1, dry_run=True)
        assert workspace.read_manifest() == expected_manifest
        await call_tool(client, "restore_turn", turn=1)
        assert workspace.run_shell("ls; cat sub/file") == "sub\nfirst\n"
        await call_tool(client, "redo_turn")
        assert workspace.read_manifest() == expected_manifest

        assert workspace.send_request("notice", session="caller")["notice"] is None
        workspace.unmount()  # raises if the server keeps the mount busy


async def test_tools_reach_steps_and_file_history_of_caller_only(workspace):
    workspace.mount().run_shell("echo secret > private")
    with workspace.turn("caller", pid=os.getpid()):
        for script in "echo 1 > a", "mv a b":
            workspace.send_request("call_begin", session="caller", tool="Bash", summary=script)
            workspace.run_shell(script)
            workspace.send_request("call_end", session="caller")
    [outside] = workspace.send_request("log")["outside"]
    async with connect_to_server(workspace) as client:
        assert (await call_tool(client, "list_turns", steps=True)).endswith("step 1.2: 1 added, 1 deleted: Bash mv a b")
        history = await call_tool(client, "file_history", path=".")
        assert [(line.split()[0], line.split()[3]) for line in history.splitlines()] == [
            ("1.1", "added"),
            ("1.2", "renamed"),
        ]
        assert "+1" in await call_tool(client, "diff_turn", turn="1.1")
        assert await call_tool(client, "diff_turn", turn=outside["id"]) == "no changes"
        await call_tool(client, "restore_turn", turn="1.2", before=True)
    assert workspace.read_text_files() == {"a": "1", "private": "secret"}


async def test_undo_twice_reverses_two_turns(workspace):
    workspace.mount()
    for number in 1, 2, 3:
        run_harness_turn(workspace, f"echo {number} > file")
    async with connect_to_server(workspace) as client:
        for tool, expected in ("undo_turn", "2\n"), ("undo_turn", "1\n"), ("redo_turn", "2\n"):
            with workspace.turn("caller", label="/turnback"):
                await call_tool(client, tool)
            assert workspace.run_shell("cat file") == expected


async def test_partial_undo_is_finished_by_resume_and_keeps_previous_turn(workspace):
    workspace.mount()
    run_harness_turn(workspace, "echo good > good")
    run_harness_turn(workspace, "mkdir generated; touch generated/file")
    workspace.run_turn("touch generated/foreign", "other")
    async with connect_to_server(workspace) as client:
        assert "undo_turn with resume=true" in await call_tool(client, "undo_turn")
        workspace.run_turn("rm generated/foreign", "other")
        assert "conflict" not in await call_tool(client, "undo_turn", resume=True)
    assert workspace.run_shell("ls") == "good\n"


async def test_tools_cannot_read_or_change_other_sessions(workspace):
    workspace.mount()
    other_turn = workspace.run_turn("echo secret > private", "other")
    run_harness_turn(workspace, "echo caller > shared")
    workspace.run_turn("echo other > shared", "other")
    expected_manifest = workspace.read_manifest()

    async with connect_to_server(workspace) as client:
        assert len((await call_tool(client, "list_turns")).splitlines()) == 1
        await call_tool(client, "diff_turn", turn=other_turn, expect_error=True)
        await call_tool(client, "restore_turn", turn=other_turn, expect_error=True)
        assert "conflict" in await call_tool(client, "restore_turn", turn=0, force=True, all=True, session="other")
        await call_tool(client, "restore_turn", turn=0, paths=["../outside"], expect_error=True)
        for count in 0, -1, "1", 1.5, True:
            await call_tool(client, "rollback_files", count=count, expect_error=True)
    assert workspace.read_manifest() == expected_manifest


async def test_caller_is_identified_for_each_call(workspace):
    workspace.mount()
    async with connect_to_server(workspace, CLAUDE_CODE_SESSION_ID="cleared") as client:
        assert "no session for this agent" in await call_tool(client, "rollback_files", expect_error=True)

        with workspace.turn("cleared", pid=os.getpid(), marker="CLAUDE_CODE_SESSION_ID=cleared"):
            workspace.run_shell("touch old")
        workspace.send_request("session_end", session="cleared")
        run_harness_turn(workspace, "touch new", "current")
        assert "new" in await call_tool(client, "rollback_files", count=9)
        assert workspace.run_shell("ls") == "old\n"

        for session in "current", "concurrent":
            workspace.send_request("call_begin", session=session, pid=os.getpid(), call="c")
        assert "several sessions" in await call_tool(client, "list_turns", expect_error=True)
        codex_metadata = {"sessionId": "cleared", "x-codex-turn-metadata": {"turn_id": "t"}}
        assert "old" in await call_tool(client, "rollback_files", meta=codex_metadata)


@pytest.mark.parametrize(("session", "env"), [("default", {}), ("named", {"TURNBACK_SESSION": "named"})])
async def test_client_without_hooks_uses_configured_or_default_session(workspace, session, env):
    workspace.mount()
    with workspace.turn(session):
        workspace.run_shell("seq 100000 > long")
    async with connect_to_server(workspace, **env) as client:
        patch = await call_tool(client, "diff_turn")
        assert "truncated" in patch
        assert len(patch) < 31_000
        await call_tool(client, "rollback_files")
        assert await call_tool(client, "rollback_files") == "rollback: nothing to restore"
    assert workspace.read_manifest() == {}


async def test_server_outside_workspace_starts_and_returns_error(workspace):
    async with connect_to_server(workspace) as client:
        assert "not in a turnback workspace" in await call_tool(client, "list_turns", expect_error=True)
