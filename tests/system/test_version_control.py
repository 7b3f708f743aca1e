"""jj, Mercurial and Subversion metadata returns to one moment or stays whole, and passes the tool's own check."""

import shlex
from typing import NamedTuple

import pytest
from support.assertions import assert_restore_succeeds, restore_and_get_conflict_codes
from support.external_tools import find_conda_program
from support.workspace import GIT_PRELUDE, TURNBACK_COMMAND

pytestmark = pytest.mark.any_capture


class Tool(NamedTuple):
    """Shell scripts. `commit` commits the file $1, and `verify` fails for a corrupt repository and prints its log."""

    directory: str
    create: str
    commit: str
    status: str
    verify: str


def build_jj_tool(option):
    verify = "jj op log --ignore-working-copy >/dev/null; jj log -r '::@-' --no-graph -T description"
    return Tool(
        ".jj", f"jj git init {option}", 'jj commit -m "$1"', "jj status", verify + "; test ! -e .git || git fsck >&2"
    )


TOOLS = {
    "jj-colocated": build_jj_tool("--colocate"),
    "jj": build_jj_tool("--no-colocate"),
    "hg": Tool(
        ".hg", "hg init", 'hg commit -Am "$1" "$1"', "hg status; hg tags", "hg verify -q; hg log -T '{desc}\\n'"
    ),
    "svn": Tool(
        ".svn",
        'svnadmin create ../server; svn checkout "file://$HOME/server" .',
        'svn add --force "$1"; svn commit -m "edit $1" "$1"',
        "svn status",
        "svn diff >/dev/null; svn cat f g >/dev/null; svn info -R --show-item revision | sort",
    ),
}


class Repository:
    """A mounted workspace that has a repository of `tool`, in which the files `f` and `g` are committed."""

    def __init__(self, workspace, tool):
        self.workspace = workspace
        self.tool = tool
        self._prelude = f"""{GIT_PRELUDE}
            export HOME={workspace.path.parent} JJ_USER=A JJ_EMAIL=a@example.com HGUSER=A HGRCPATH= HGPLAIN=1
            unset XDG_CONFIG_HOME
            commit() {{ {tool.commit}; }}
        """
        if tool.directory == ".jj":
            self._prelude += f"PATH={find_conda_program('jj', 'jujutsu', (0, 40))}:$PATH\n"
        workspace.populate_and_mount(f"{self._prelude} {tool.create}; echo 0 >f; commit f; echo 0 >g; commit g")

    def run_as_user(self, script):
        return self.workspace.run_shell(self._prelude + script)

    def run_as_agent(self, script):
        return self.workspace.run_turn(self._prelude + script)

    def verify_and_read_log(self):
        return self.run_as_user(self.tool.verify)

    def read_metadata(self):
        return self.workspace.read_manifest(skip=lambda path: not path.startswith("."))


@pytest.fixture(params=TOOLS)
def repository(request, workspace):
    return Repository(workspace, TOOLS[request.param])


def test_commit_followed_by_status_is_undone_and_redone(repository):
    workspace = repository.workspace
    initial_log = repository.verify_and_read_log()
    repository.run_as_agent("echo 1 >f; commit f")
    committed_log = repository.verify_and_read_log()
    repository.run_as_user("touch -d yesterday g; " + repository.tool.status)

    assert_restore_succeeds(workspace, "undo")
    assert repository.verify_and_read_log() == initial_log != committed_log
    assert_restore_succeeds(workspace, "redo")
    assert repository.verify_and_read_log() == committed_log


def test_commit_followed_by_foreign_commit_leaves_repository_whole(repository):
    workspace = repository.workspace
    directory = repository.tool.directory
    repository.run_as_agent("echo 1 >new; commit new; echo 1 >f")
    repository.run_as_user("echo 2 >g; commit g")
    metadata = repository.read_metadata()

    for operation, options in [("rollback", {"count": 9}), ("revert", {"turn": 1, "force": True, "merge": True})]:
        assert restore_and_get_conflict_codes(workspace, operation, **options) == {directory: "group_changed"}
    member = min(path for path in metadata if path.startswith(directory + "/"))
    conflicts = restore_and_get_conflict_codes(workspace, "revert", turn=1, paths=[member])
    assert conflicts == {directory: "repository_partly_selected"}
    assert repository.read_metadata() == metadata
    assert (workspace.path / "f").read_text() == "0\n"
    repository.verify_and_read_log()


def test_hg_commit_followed_by_out_of_band_bookmark_leaves_repository_whole(workspace):
    repository = Repository(workspace, TOOLS["hg"])
    repository.run_as_agent("echo 1 >f; commit f")
    workspace.unmount()
    repository.run_as_user("hg bookmark mine")

    assert list(restore_and_get_conflict_codes(workspace, "undo", force=True)) == [".hg"]
    assert repository.run_as_user("hg log -r mine -T '{rev}'") == "2"


@pytest.mark.parametrize("tool_name", ["hg", "svn"])
def test_step_that_ends_inside_commit_is_not_restored(workspace, tool_name):
    repository = Repository(workspace, TOOLS[tool_name])
    # In the middle of the commit, this hook makes a checkpoint, which ends the step.
    request = shlex.join([*TURNBACK_COMMAND, "-C", str(workspace.path), "checkpoint", "inside"])
    hook_path = workspace.path.parent / "hook"
    hook_path.write_text(f"#!/bin/sh\nTURNBACK_HOME={workspace.home} {request} >&2\n")
    hook_path.chmod(0o755)
    scripts = {
        "hg": f"hg commit -m edit --config hooks.pretxncommit={hook_path}",
        "svn": f"cp {hook_path} ../server/hooks/pre-commit; svn commit -m edit",
    }
    repository.run_as_agent("echo 1 >f; " + scripts[tool_name])
    log = repository.verify_and_read_log()

    conflicts = restore_and_get_conflict_codes(workspace, "restore", turn="inside", force=True)
    assert conflicts == {repository.tool.directory: "group_in_transaction"}
    assert repository.verify_and_read_log() == log
    assert_restore_succeeds(workspace, "undo")
    assert repository.verify_and_read_log() != log


def test_deleted_hg_directory_is_restored_exactly(workspace):
    repository = Repository(workspace, TOOLS["hg"])
    manifest = workspace.read_manifest()
    repository.run_as_agent("rm -r .hg")

    assert_restore_succeeds(workspace, "rollback", count=1)
    assert workspace.read_manifest() == manifest


def test_jj_directory_as_path_restores_colocated_git_and_secondary_workspace(workspace):
    repository = Repository(workspace, TOOLS["jj-colocated"])
    repository.run_as_user("echo /second >>.git/info/exclude; jj workspace add second")
    read_state = "git rev-parse HEAD; jj log --ignore-working-copy -T commit_id; cd second; jj status"
    initial_state = repository.run_as_user(read_state)
    repository.run_as_agent("jj new -m a; jj new -m b; cd second; jj new -m c")

    assert_restore_succeeds(workspace, "revert", turn=1, paths=[".jj"])
    assert repository.run_as_user(read_state) == initial_state
