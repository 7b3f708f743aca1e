"""The refs and staged paths that only the agent changed are restored, and everyone else's stay."""

import re

import pytest
from support.assertions import assert_restore_succeeds, restore_and_get_conflict_codes, restore_and_get_conflicts
from support.git import (
    COMMIT_SCRIPT,
    GC_SCRIPT,
    INIT_SCRIPT,
    run_as_agent,
    run_as_user,
    use_reftable_git,
    verify_and_read_refs,
    verify_and_read_state,
)

pytestmark = pytest.mark.any_capture

MAIN = "refs/heads/main"
CLONE_SCRIPT = f"""mkdir ../upstream; (cd ../upstream; {INIT_SCRIPT}); git clone -q ../upstream .
echo 1 >unpushed; git add .; git commit -qm unpushed
"""
FETCH_SCRIPT = "git -C ../upstream commit -q --allow-empty -m colleague; git fetch -q"
RESET_SCRIPT = "git reset -q --hard origin/main"


@pytest.fixture(params=["files", pytest.param("reftable", marks=pytest.mark.network)])
def ref_format(request, monkeypatch):
    if request.param == "reftable":
        use_reftable_git(monkeypatch, request.param)
    return request.param


def run_both_actors(workspace, setup_script, agent_script, user_script, *, is_mounted=True):
    """Return the refs before the agent's turn, and those after the user's script."""
    workspace.populate_and_mount(setup_script)
    refs_before = verify_and_read_refs(workspace)
    run_as_agent(workspace, agent_script)
    if not is_mounted:
        workspace.unmount()
    run_as_user(workspace, user_script)
    return refs_before, verify_and_read_refs(workspace)


@pytest.mark.parametrize(
    ("user_script", "is_mounted", "expected_status"),
    [
        (FETCH_SCRIPT, True, ""),
        (f"{FETCH_SCRIPT}; git gc -q", False, ""),
        ("git switch -qc other; git commit -q --allow-empty -m user", False, "?? unpushed\n"),
    ],
    ids=["fetch", "fetch-and-gc", "commit"],
)
def test_undo_of_reset_keeps_other_refs(workspace, ref_format, user_script, is_mounted, expected_status):
    setup_script = CLONE_SCRIPT + "git gc -q"
    before, after = run_both_actors(workspace, setup_script, RESET_SCRIPT, user_script, is_mounted=is_mounted)
    assert_restore_succeeds(workspace, "undo")
    assert verify_and_read_refs(workspace) == after | {MAIN: before[MAIN]}
    assert run_as_user(workspace, "git status -s") == expected_status


def test_undo_keeps_fetch_that_ran_between_two_packings_of_one_step(workspace):
    workspace.populate_and_mount(CLONE_SCRIPT)
    before = verify_and_read_refs(workspace)
    with workspace.turn("agent", marker="TURNBACK_SESSION=agent"):
        workspace.run_shell(f"{RESET_SCRIPT}; git pack-refs --all", "agent")
        run_as_user(workspace, FETCH_SCRIPT)
        workspace.run_shell("git pack-refs --all", "agent")
    after = verify_and_read_refs(workspace)
    assert_restore_succeeds(workspace, "undo")
    assert verify_and_read_refs(workspace) == after | {MAIN: before[MAIN]}


def test_ref_moved_by_both_actors_reports_working_recovery_command_even_with_force(workspace):
    user_script = f"git commit -q --allow-empty -m user; {GC_SCRIPT}"
    before, after = run_both_actors(workspace, CLONE_SCRIPT, f"{RESET_SCRIPT}; git tag agent", user_script)
    conflicts = restore_and_get_conflicts(workspace, "undo", force=True)
    assert list(conflicts) == [f".git/{MAIN}"]
    assert before[MAIN] in conflicts[f".git/{MAIN}"]
    run_as_user(workspace, "cd /; " + re.search(r"`(git .*)`", conflicts[f".git/{MAIN}"])[1])
    del after["refs/tags/agent"]
    assert verify_and_read_refs(workspace) == after | {f"refs/heads/recovered-main-{before[MAIN][:8]}": before[MAIN]}


def test_stash_dropped_below_user_stash_reports_working_recovery_command(workspace):
    setup_script = INIT_SCRIPT + "for n in 1 2; do echo $n >f; git stash -q; done"
    before, after = run_both_actors(workspace, setup_script, "git stash drop -q stash@{1}", "echo u >g; git stash -q")
    conflicts = restore_and_get_conflicts(workspace, "undo")
    run_as_user(workspace, re.search(r"`(git .*)`", conflicts[".git/refs/stash"])[1])
    assert verify_and_read_refs(workspace)["stashes"].split() == [
        before["stashes"].split()[1],
        *after["stashes"].split(),
    ]


@pytest.mark.parametrize(
    ("agent_script", "user_script"),
    [
        ("git switch -qc new; echo 1 >f; git commit -qam agent", "git commit -q --allow-empty -m user"),
        ("git branch new; git tag v1", "git switch -q new; git tag -fam user v1 >/dev/null"),
        ("git switch -q side", "git switch -q --detach"),
        (
            "echo 1 | tee f \"it's\"$'\\t'; git add .",
            "echo 2 | tee f it*; git add .; echo 0 >f; rm it*",
        ),
        ("touch $(seq 21); git add .", "echo user | tee $(seq 21); git add .; rm $(seq 21)"),
    ],
    ids=["created-and-switched", "created", "head", "index", "many-paths"],
)
def test_printed_git_commands_resolve_conflicts(workspace, agent_script, user_script):
    before, _ = run_both_actors(workspace, INIT_SCRIPT, agent_script, user_script)
    conflicts = restore_and_get_conflicts(workspace, "undo")
    assert conflicts
    for reason in conflicts.values():
        run_as_user(workspace, "cd /; " + re.search(r"`(git .*)`", reason)[1])
    assert verify_and_read_refs(workspace).keys() == before.keys()
    assert run_as_user(workspace, "git status -s") == ""


def test_stash_created_below_user_stash_reports_command_that_drops_it(workspace):
    agent_script = "echo 1 >f; git stash -q"
    _, after = run_both_actors(workspace, INIT_SCRIPT, agent_script, "echo u >g; git stash -q")
    conflicts = restore_and_get_conflicts(workspace, "undo")
    run_as_user(workspace, "cd /; " + re.search(r"`(git .*)`", conflicts[".git/refs/stash"])[1])
    assert verify_and_read_refs(workspace)["stashes"].split() == after["stashes"].split()[:1]


def test_undo_restores_stashes_and_annotated_tags_beside_many_user_refs(workspace, ref_format):
    create_refs = "seq -f 'create refs/heads/{}-%g HEAD' 400 | git update-ref --stdin"
    setup_script = INIT_SCRIPT + f"git tag -am v1 v1; for n in 1 2; do echo $n >f; git stash -q; done; {create_refs}"
    agent_script = (
        "git stash clear; git tag -d v1; git branch -qD $(git branch --list 'old-*'); echo 3 >g; git stash -q"
    )
    before, after = run_both_actors(workspace, setup_script.format("old"), agent_script, "git branch user")
    assert_restore_succeeds(workspace, "undo")
    assert verify_and_read_refs(workspace) == before | {"refs/heads/user": after["refs/heads/user"]}
    assert run_as_user(workspace, "git describe") == "v1\n"


@pytest.mark.parametrize(
    ("agent_script", "user_script", "expected_codes"),
    [
        (
            COMMIT_SCRIPT,
            "git merge -q --no-ff --no-commit $(git commit-tree -p side -m u side^{tree})",
            {f".git/{MAIN}": "ref_in_use"},
        ),
        ("git branch new", "git switch -q new", {".git/refs/heads/new": "ref_in_use"}),
        ("git branch -qD side", "git branch side/user", {".git/refs/heads/side": "ref_name_taken"}),
    ],
    ids=["merge", "checkout", "name"],
)
def test_undo_keeps_ref_that_user_state_depends_on(workspace, agent_script, user_script, expected_codes):
    _, after = run_both_actors(workspace, INIT_SCRIPT, agent_script, user_script)
    status = run_as_user(workspace, "git ls-files -s; cat .git/MERGE_HEAD || true")
    assert restore_and_get_conflict_codes(workspace, "undo") == expected_codes
    assert verify_and_read_refs(workspace) == after
    assert run_as_user(workspace, "git ls-files -s; cat .git/MERGE_HEAD || true") == status


@pytest.mark.parametrize("setup_script", ["", "git config core.splitIndex true; git update-index --split-index"])
def test_undo_restores_index_path_by_path(workspace, setup_script):
    agent_script = "echo 1 | tee f new; git add .; git commit -qm agent"
    user_script = "git rm -q --cached g; echo u >new; git add new"
    before, _ = run_both_actors(workspace, INIT_SCRIPT + setup_script, agent_script, user_script)
    codes = restore_and_get_conflict_codes(workspace, "undo")
    assert codes == {".git/index": "index_changed", "new": "changed_afterwards"}
    assert verify_and_read_refs(workspace) == before
    assert run_as_user(workspace, "git status -s") == "D  g\nA  new\n?? g\n"


def test_undo_with_large_index_keeps_path_that_user_staged(workspace):
    # Above 1 MiB, git's rename of index.lock is recorded as an exchange.
    add_entries = f'seq -f "100644 $(git rev-parse :f)\t{"n" * 200}%g" 5000 | git update-index --index-info'
    setup_script = f"{INIT_SCRIPT}{add_entries}; git commit -qm large"
    run_both_actors(workspace, setup_script, "echo 1 >f; git add f; git commit -qm agent", "echo u >g; git add g")
    query_script = "git fsck --no-dangling >&2; git diff --cached --name-only; git log -1 --format=%s; ls .git/index*"
    for command, expected_subject in [("undo", "large"), ("redo", "agent")]:
        assert_restore_succeeds(workspace, command)
        assert run_as_user(workspace, query_script) == f"g\n{expected_subject}\n.git/index\n"


def test_undo_keeps_user_files_and_reflog_entries_in_git_directory(workspace):
    user_script = """git config --worktree user.email user@example.com; mkdir .git/keys; echo secret >.git/keys/default
    git switch -q side; git switch -q main"""
    setup_script = INIT_SCRIPT + "git config extensions.worktreeConfig true"
    before, _ = run_both_actors(workspace, setup_script, COMMIT_SCRIPT, user_script)
    assert_restore_succeeds(workspace, "undo")
    assert verify_and_read_refs(workspace) == before
    query_script = "git config user.email; cat .git/keys/default; git reflog | grep -c checkout; git status -s"
    assert run_as_user(workspace, query_script) == "user@example.com\nsecret\n2\n"


@pytest.mark.parametrize("missing_object", ["side~", "side~^{tree}", "side~:h"])
def test_ref_with_incomplete_history_is_not_restored(workspace, missing_object):
    setup_script = f"""{INIT_SCRIPT} git switch -q side; echo 1 >h; git add h; git commit -qm one; git rm -q h
    git commit -qm two; git switch -q main; git reflog expire --expire=now --all
    git rev-parse '{missing_object}' | sed 's,..,.git/objects/&/,' >../object_path"""
    agent_script = "git branch -qD side; git tag agent"
    before, _ = run_both_actors(workspace, setup_script, agent_script, "rm -f $(cat ../object_path)", is_mounted=False)
    assert restore_and_get_conflict_codes(workspace, "undo") == {".git/refs/heads/side": "objects_pruned"}
    del before["refs/heads/side"]
    assert verify_and_read_refs(workspace) == before


@pytest.mark.parametrize(
    ("setup_script", "repository"),
    [
        ("git clone -q --bare . backup", "backup"),
        ("git clone -q --shared --bare . backup", "backup"),
        ("git clone -q --separate-git-dir metadata . tree", "metadata"),
        ("git clone -q . ../library; git submodule -q add ../library src/hooks", ".git/modules/src/hooks"),
    ],
)
def test_git_directory_with_any_name_is_restored_ref_by_ref(workspace, setup_script, repository):
    commit_script = (
        f"cd {repository}; git update-ref refs/heads/$name $(git commit-tree -p $parent -m $name HEAD^{{tree}})"
    )
    workspace.populate_and_mount(f"{INIT_SCRIPT}{setup_script}; name=old parent=HEAD; {commit_script}")
    before = verify_and_read_refs(workspace, repository)
    run_as_agent(workspace, f"name=agent parent=HEAD; {commit_script}; git branch -qD old")
    run_as_user(workspace, f"name=user parent=agent; {commit_script}; git pack-refs --all")
    user_id = verify_and_read_refs(workspace, repository)["refs/heads/user"]
    assert_restore_succeeds(workspace, "undo")
    assert verify_and_read_refs(workspace, repository) == before | {"refs/heads/user": user_id}


@pytest.mark.parametrize(
    "script",
    [
        "echo junk | tee .git/index .git/HEAD",
        "rm -r .git/refs .git/objects",
        "rm -rf .git; git init -q --object-format=sha256",
    ],
)
def test_undo_repairs_repository_that_agent_damaged(workspace, script):
    workspace.populate_and_mount(INIT_SCRIPT + "git gc -q")
    before = verify_and_read_state(workspace)
    run_as_agent(workspace, script)
    run_as_user(workspace, "git status || true")
    assert_restore_succeeds(workspace, "undo")
    assert verify_and_read_state(workspace) == before


@pytest.mark.network
@pytest.mark.parametrize(("old_format", "new_format"), [("files", "reftable"), ("reftable", "files")])
def test_refs_migrate_is_undone_with_its_configuration_or_not_at_all(workspace, monkeypatch, old_format, new_format):
    use_reftable_git(monkeypatch, old_format)
    migrate_script = f"git refs migrate --ref-format={new_format}"
    format_script = "git rev-parse --show-ref-format"
    before, _ = run_both_actors(workspace, INIT_SCRIPT, f"{COMMIT_SCRIPT}; {migrate_script}", "git gc -q")
    assert_restore_succeeds(workspace, "undo")
    assert (verify_and_read_refs(workspace), run_as_user(workspace, format_script).strip()) == (before, old_format)

    run_as_agent(workspace, migrate_script)
    run_as_user(workspace, "git config pull.rebase true")
    assert restore_and_get_conflict_codes(workspace, "undo") == {".git": "repository_setting_changed"}
    assert (verify_and_read_refs(workspace), run_as_user(workspace, format_script).strip()) == (before, new_format)

    run_as_agent(workspace, COMMIT_SCRIPT)
    run_as_user(workspace, f"git refs migrate --ref-format={old_format}")
    assert_restore_succeeds(workspace, "undo")
    assert (verify_and_read_refs(workspace), run_as_user(workspace, format_script).strip()) == (before, old_format)

    run_as_user(workspace, "git refs migrate --ref-format=files || true")
    run_as_agent(workspace, COMMIT_SCRIPT)
    workspace.unmount()
    run_as_user(workspace, "git refs migrate --ref-format=reftable")
    assert restore_and_get_conflict_codes(workspace, "undo") == {".git": "repository_changed"}
    assert run_as_user(workspace, "git fsck --no-dangling >&2; git log -1 --format=%s") == "agent\n"


def test_workspace_that_is_bare_repository_is_restored_ref_by_ref(workspace):
    setup_script = f"mkdir ../source; (cd ../source; {INIT_SCRIPT}); git clone -q --bare ../source ."
    agent_script = "git branch -f side $(git commit-tree -p side -m agent side^{tree})"
    before, after = run_both_actors(workspace, setup_script, agent_script, "git branch user side")
    assert_restore_succeeds(workspace, "undo")
    assert verify_and_read_refs(workspace) == before | {"refs/heads/user": after["refs/heads/user"]}


def test_restore_across_deletion_of_repository_keeps_earlier_user_ref(workspace):
    before, after = run_both_actors(workspace, INIT_SCRIPT, COMMIT_SCRIPT, "git tag user")
    run_as_agent(workspace, "rm -rf .git")
    assert restore_and_get_conflict_codes(workspace, "restore", turn=0) == {".git": "earlier_changes_skipped"}
    assert verify_and_read_refs(workspace) == after
    assert_restore_succeeds(workspace, "restore", turn=0)
    assert verify_and_read_refs(workspace) == after | before
