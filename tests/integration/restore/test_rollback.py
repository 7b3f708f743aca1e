"""What `rollback` counts, and restores between a fork and its parent."""

import subprocess

import pytest
from support.assertions import assert_restore_succeeds
from support.workspace import GIT_PRELUDE, TIMEOUT_SECONDS

pytestmark = pytest.mark.any_capture

PROJECT_SCRIPT = """
printf '*.log\\n*.pyc\\n.env\\ndist\\n' > .gitignore; echo good > app.py; echo key > .env
mkdir dist; echo 0 > dist/a.js; echo 0 > dist/b.js
git init -q; git add -A; git commit -qm first
"""
MARKER = "TURNBACK_SESSION=agent"


@pytest.fixture
def project(workspace):
    workspace.populate_and_mount(PROJECT_SCRIPT)
    return workspace


def run_call(workspace, script, tool="bash", summary=None):
    """Run `script` as one tool call of the session "agent", in its open turn or a new one."""
    workspace.send_request("call_begin", session="agent", marker=MARKER, tool=tool, summary=summary or script)
    workspace.run_shell(GIT_PRELUDE + script, "agent")
    workspace.send_request("call_end", session="agent")


def end_turn(workspace, late_script=None):
    """End the turn. A background job of that turn then runs `late_script`."""
    if late_script is None:
        workspace.send_request("turn_end", session="agent")
        return
    environment = workspace.env | {"TURNBACK_SESSION": "agent"}
    with subprocess.Popen(["bash", "-e"], cwd=workspace.path, env=environment, stdin=subprocess.PIPE) as job:
        workspace.send_request("turn_end", session="agent")
        job.communicate(late_script.encode(), timeout=TIMEOUT_SECONDS)
    assert job.returncode == 0


def run_rollback(workspace, count=1):
    """Return the number of mutations, and the written and the deleted paths outside .git."""
    result = assert_restore_succeeds(workspace, "rollback", count=count, session="agent")
    written, deleted = ([path for path in result[key] if ".git/" not in path] for key in ("written", "deleted"))
    return result["mutations"], written, deleted


def test_rollback_after_by_products_undoes_only_the_edit(project):
    run_call(project, "echo bad > app.py; echo 1 >> dev.log", "edit", "app.py")
    run_call(project, "mkdir .cache node_modules; echo '*' > .cache/.gitignore; touch a.pyc .cache/x node_modules/x")
    run_call(project, "echo 1 > dist/a.js; git commit -qam second")
    run_call(project, "rm -r a.pyc .cache")
    end_turn(project, "echo 2 >> dev.log; echo late > late.txt")
    assert run_rollback(project) == (1, ["app.py"], [])
    assert project.run_shell("git log -1 --format=%s; cat app.py") == "second\ngood\n"
    assert project.send_request("rollback")["summary"] is None


@pytest.mark.fuse_only
def test_rollback_skips_background_job_that_no_rule_ignores(workspace):
    workspace.populate_and_mount("echo good > app.py")
    run_call(workspace, "echo bad > app.py; echo 1 >> server.out", "Write", "/work/app.py")
    workspace.run_shell("echo 2 >> server.out", "agent")
    end_turn(workspace, "echo 3 >> server.out")
    assert run_rollback(workspace) == (1, ["app.py"], [])


def test_rollback_counts_edit_and_deletion_of_ignored_files(project):
    before = project.read_manifest()
    run_call(project, "echo other > .env", "edit", ".env")
    run_call(project, "echo 1 > new.log", "write_file", "new.log")
    run_call(project, "rm .env")
    run_call(project, "rm new.log")
    run_call(project, "rm dist/*; echo 1 > dist/c.js")
    assert run_rollback(project) == (1, ["dist/a.js", "dist/b.js"], ["dist/c.js"])
    assert run_rollback(project, 2) == (2, [".env", "new.log"], [])
    assert run_rollback(project, 9) == (2, [".env"], ["new.log"])
    assert project.read_manifest() == before


def test_rollback_counts_deletion_of_repository(project):
    run_call(project, "rm -rf .git")
    assert run_rollback(project)[0] == 1
    assert project.run_shell("git fsck; git status -s") == ""


@pytest.mark.fuse_only
def test_rollback_includes_by_products_that_depend_on_it(project):
    before = project.read_manifest()
    run_call(project, "mkdir pkg; echo 1 > pkg/a.py; echo 1 > pkg/b.py; echo bad > app.py")
    run_call(project, "touch pkg/a.pyc")
    end_turn(project, "echo formatted > app.py")
    assert run_rollback(project, 2) == (2, ["app.py"], ["pkg/b.py"])
    assert run_rollback(project) == (1, [], ["pkg", "pkg/a.py", "pkg/a.pyc"])
    assert project.read_manifest() == before


def test_rollback_of_last_file_of_git_command_restores_repository(workspace):
    workspace.populate_and_mount(
        PROJECT_SCRIPT + "git switch -qc topic; touch a b; git add a b; git commit -qm topic; git switch -q main"
    )
    run_call(workspace, "git switch -q topic")
    run_rollback(workspace)
    assert workspace.run_shell("git branch --show-current") == "topic\n"
    run_rollback(workspace)
    assert workspace.run_shell("git branch --show-current; git status -s") == "main\n"


def test_rollback_with_conflict_counts_only_restored_mutations(project):
    run_call(project, "echo bad > app.py; touch new")
    end_turn(project)
    project.run_shell("echo mine > app.py")
    result = project.send_request("rollback", count=2)
    assert (result["mutations"], len(result["conflicts"])) == (1, 1)


def test_model_undo_skips_current_turn_with_only_by_products(project):
    run_call(project, "echo bad > app.py; echo 1 > app.pyc")
    end_turn(project)
    run_call(project, "echo 2 > app.pyc")
    run_call(project, "touch test.log")
    assert project.send_request("undo", session="agent", dry_run=True)["summary"] == "undo turn 2"
    result = assert_restore_succeeds(project, "undo", session="agent", by_model=True)
    assert (result["summary"], result["written"], result["deleted"]) == ("undo turn 1", ["app.py"], ["app.pyc"])
    run_call(project, "touch new")
    assert project.send_request("undo", session="agent", by_model=True)["summary"] == "undo turn 2"


@pytest.mark.parametrize(
    ("operation", "arguments"), [("restore", {"turn": 1}), ("undo", {}), ("rollback", {"count": 1})]
)
def test_parent_restore_goes_forward_after_fork_rewinds(workspace, operation, arguments):
    workspace.populate_and_mount()
    workspace.run_turn("echo 1 > f", "parent")
    second_turn = workspace.run_turn("echo 2 > f", "parent")
    workspace.send_request("session_begin", session="fork", parent="parent", relation="fork")
    assert_restore_succeeds(workspace, operation, session="fork", **arguments)
    assert '"f"' in workspace.send_request("notice", session="parent")["notice"]
    workspace.run_turn("echo fork > g", "fork")
    for _ in range(2):
        assert_restore_succeeds(workspace, "restore", session="parent", turn=second_turn)
        assert workspace.read_text_files() == {"f": "2", "g": "fork"}
    assert '"f"' in workspace.send_request("notice", session="parent")["notice"]


@pytest.mark.parametrize(("is_redone", "expected"), [(False, {"f": "2"}), (True, {"f": "2", "g": "fork"})])
def test_parent_restore_preserves_state_of_fork_work(workspace, is_redone, expected):
    workspace.populate_and_mount()
    workspace.run_turn("echo 1 > f", "parent")
    second_turn = workspace.run_turn("echo 2 > f", "parent")
    workspace.run_turn("echo fork > g", "fork", parent="parent", relation="fork")
    assert_restore_succeeds(workspace, "restore", session="fork", turn=1)
    if is_redone:
        assert_restore_succeeds(workspace, "redo", session="fork")
    assert_restore_succeeds(workspace, "restore", session="parent", turn=second_turn)
    assert workspace.read_text_files() == expected


def test_rollback_retry_after_conflict_removes_directory_that_the_conflict_kept(project):
    run_call(project, "mkdir new")
    run_call(project, "echo bad > app.py; echo agent > new/file")
    project.run_shell("echo user > new/file")
    result = project.send_request("rollback", count=3, session="agent")
    assert (result["mutations"], result["retry"][:2]) == (1, ["rollback", "2"])
    assert_restore_succeeds(project, "rollback", count=2, session="agent", force=True)
    assert not (project.path / "new").exists()
