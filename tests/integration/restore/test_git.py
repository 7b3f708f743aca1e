"""A git repository is restored with the files, and passes fsck afterwards."""

import pytest
from support.assertions import assert_restore_succeeds, restore_and_get_conflict_codes
from support.git import COMMIT_SCRIPT, GC_SCRIPT, INIT_SCRIPT, run_as_agent, run_as_user, verify_and_read_state

pytestmark = pytest.mark.any_capture

NESTED_INIT_SCRIPT = f"""mkdir ../library; (cd ../library; {INIT_SCRIPT})
{INIT_SCRIPT} git submodule -q add ../library sub; git commit -qm sub
git clone -q ../library clone; git worktree add -q tree side
"""


@pytest.mark.parametrize(
    "script",
    [
        COMMIT_SCRIPT,
        "for n in 1 2 3; do echo $n >f; git commit -qam $n; done",
        "git stash -q; git switch -qc feature/x; echo 1 >f; git commit -qam x; git branch -qD main",
        "git clean -qfdx; git reset -q --hard",
        f"git commit -q --amend -m other; git branch -qD side; {GC_SCRIPT}",
        "git add -A",
        "rm -rf .git",
        "rm -rf .git; git init -q; git add .; git commit -qm new",
        "mv .git old.git",
    ],
)
@pytest.mark.both_captures
def test_undo_and_redo_reverse_all_git_commands_of_turn(workspace, script):
    workspace.populate_and_mount(
        INIT_SCRIPT + "echo staged >g; git add g; echo unstaged >>g; echo u | tee untracked a.o"
    )
    before = verify_and_read_state(workspace)
    run_as_agent(workspace, script)
    has_repository = (workspace.path / ".git").exists()

    def read_state_after_turn():
        return verify_and_read_state(workspace) if has_repository else workspace.read_text_files()

    after = read_state_after_turn()
    assert_restore_succeeds(workspace, "undo")
    assert verify_and_read_state(workspace) == before
    assert_restore_succeeds(workspace, "redo")
    assert read_state_after_turn() == after
    assert_restore_succeeds(workspace, "undo")
    assert verify_and_read_state(workspace) == before


def test_undo_git_init_leaves_empty_workspace(workspace):
    workspace.mount()
    run_as_agent(workspace, INIT_SCRIPT)
    run_as_user(workspace, "touch f; git status")
    assert_restore_succeeds(workspace, "undo")
    assert workspace.read_manifest() == {}


@pytest.mark.parametrize(
    "maintenance_script", ["sleep 0.02; touch f g; git status", "git gc -q", GC_SCRIPT, "git pack-refs --all"]
)
@pytest.mark.parametrize("script", [COMMIT_SCRIPT, "git branch -qD side; git commit -q --amend -m other"])
def test_undo_after_git_maintenance_has_no_conflict(workspace, script, maintenance_script):
    workspace.populate_and_mount(INIT_SCRIPT)
    before = verify_and_read_state(workspace)
    run_as_agent(workspace, script)
    after = verify_and_read_state(workspace)
    run_as_user(workspace, maintenance_script)
    assert_restore_succeeds(workspace, "undo")
    assert verify_and_read_state(workspace) == before
    run_as_user(workspace, maintenance_script)
    assert_restore_succeeds(workspace, "redo")
    assert verify_and_read_state(workspace) == after


@pytest.mark.parametrize(
    ("script", "expected_paths"),
    [
        ("git commit -q --amend -m other; git branch -qD side", [".git/refs/heads/main", ".git/refs/heads/side"]),
        ("git reset -q --hard", [".git/index"]),
    ],
)
def test_undo_after_unmounted_prune_conflicts_and_leaves_repository_valid(workspace, script, expected_paths):
    workspace.populate_and_mount(INIT_SCRIPT + "echo staged >g; git add g")
    run_as_agent(workspace, script)
    workspace.unmount()
    run_as_user(workspace, "git reflog expire --expire=now --all; git prune")
    assert restore_and_get_conflict_codes(workspace, "undo") == dict.fromkeys(expected_paths, "objects_pruned")
    verify_and_read_state(workspace)


def test_undo_ignores_index_refresh_by_git_status(workspace):
    workspace.populate_and_mount(INIT_SCRIPT)
    run_as_agent(workspace, "echo 1 >f; touch g; git status")
    run_as_agent(workspace, "sleep 0.02; touch g; git status")
    run_as_user(workspace, "echo u >u; git add u; git commit -qm user")
    head = run_as_user(workspace, "git rev-parse HEAD")
    assert_restore_succeeds(workspace, "undo")
    assert run_as_user(workspace, "git fsck >&2; git rev-parse HEAD; git status -s") == head


def test_undo_with_keep_git_restores_only_working_tree(workspace):
    workspace.populate_and_mount(INIT_SCRIPT)
    run_as_agent(workspace, COMMIT_SCRIPT)
    assert "--keep-git" in workspace.send_request("undo", keep_git=True)["notes"][0]
    assert run_as_user(workspace, "git fsck; git log -1 --format=%s; git status -s") == "agent\n M f\n"


def test_path_filter_and_rollback_never_restore_part_of_repository(workspace):
    workspace.populate_and_mount(INIT_SCRIPT)
    before = verify_and_read_state(workspace)
    run_as_agent(workspace, COMMIT_SCRIPT)
    after = verify_and_read_state(workspace)
    codes = restore_and_get_conflict_codes(workspace, "restore", turn=0, paths=[".git/refs"])
    assert codes == {".git": "repository_partly_selected"}
    assert verify_and_read_state(workspace) == after
    for _ in range(2):
        assert_restore_succeeds(workspace, "rollback")
        verify_and_read_state(workspace)
    assert verify_and_read_state(workspace) == before


def test_commits_are_undone_in_order_and_revert_of_older_commit_conflicts(workspace):
    workspace.populate_and_mount(INIT_SCRIPT)
    states = [verify_and_read_state(workspace)]
    for name in "abc":
        run_as_agent(workspace, f"echo 1 >{name}; git add .; git commit -qm {name}")
        states.append(verify_and_read_state(workspace))
    assert restore_and_get_conflict_codes(workspace, "revert", turn=1) == {".git/refs/heads/main": "ref_changed"}
    assert_restore_succeeds(workspace, "redo")
    for expected in reversed(states[:-1]):
        assert_restore_succeeds(workspace, "undo")
        assert verify_and_read_state(workspace) == expected
    for turn in (3, 1, 2):
        assert_restore_succeeds(workspace, turn=turn)
        assert verify_and_read_state(workspace) == states[turn]


@pytest.mark.parametrize(
    "script",
    [
        f"for r in sub clone tree .; do (cd $r; {COMMIT_SCRIPT}); done",
        "git rm -qf sub; rm -rf .git/modules clone; git worktree remove tree",
        "git worktree add -q tree2; git submodule -q add ../library sub2; git mv sub moved; mv clone renamed",
    ],
)
def test_undo_restores_submodules_nested_clones_and_linked_worktrees(workspace, script):
    repositories = [".", "sub", "clone", "tree"]
    workspace.populate_and_mount(NESTED_INIT_SCRIPT)
    before = verify_and_read_state(workspace, repositories)
    run_as_agent(workspace, script)
    run_as_user(workspace, GC_SCRIPT + "; git submodule foreach -q git gc -q --prune=now")
    assert_restore_succeeds(workspace, "undo")
    assert verify_and_read_state(workspace, repositories) == before


def test_undo_of_new_worktree_and_clone_preserves_user_commits(workspace):
    workspace.populate_and_mount(INIT_SCRIPT)
    run_as_agent(workspace, "git worktree add -q tree side; git clone -q . clone")
    run_as_user(workspace, "for r in tree clone; do (cd $r; echo u >g; git commit -qam user); done")
    codes = restore_and_get_conflict_codes(workspace, "undo")
    assert codes[".git/worktrees/tree"] == codes["clone/.git"] == "repository_changed"
    for path in ("tree", "clone"):
        assert run_as_user(workspace, f"cd {path}; git fsck >&2; git log -1 --format=%s; cat g") == "user\nu\n"


def test_undo_git_init_conflicts_with_user_config(workspace):
    workspace.mount()
    run_as_agent(workspace, INIT_SCRIPT)
    run_as_user(workspace, "git remote add origin ../remote")
    assert restore_and_get_conflict_codes(workspace, "undo") == {".git": "repository_setting_changed"}
    assert run_as_user(workspace, "git fsck >&2; git remote") == "origin\n"


def test_diff_and_undo_execute_no_command_from_git_config(workspace, tmp_path):
    workspace.populate_and_mount(INIT_SCRIPT)
    run_as_agent(workspace, f"{COMMIT_SCRIPT}; git config core.fsmonitor 'touch {tmp_path}/executed'")
    workspace.run_cli("diff")
    workspace.run_cli("undo")
    assert "fsmonitor" not in (workspace.path / ".git/config").read_text()
    assert not (tmp_path / "executed").exists()


@pytest.mark.parametrize("file_count", [300, pytest.param(5000, marks=pytest.mark.slow)])
def test_undo_ignores_out_of_band_refresh_of_small_and_large_index(workspace, file_count):
    name_prefix = "n" * 200  # so that an index of 5,000 entries exceeds 1 MiB
    workspace.populate_and_mount(f"seq -f {name_prefix}%g {file_count} | xargs touch")
    run_as_agent(workspace, "git init -q; git add .; git commit -qm first")
    workspace.unmount()
    original_index = (workspace.path / ".git/index").read_bytes()
    run_as_user(workspace, f"touch -d yesterday {name_prefix}1; git status -s")
    assert (workspace.path / ".git/index").read_bytes() != original_index
    assert_restore_succeeds(workspace, "undo")
    assert not (workspace.path / ".git").exists()
