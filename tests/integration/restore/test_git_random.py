"""Random git commands by the agent and the user, mounted or not, followed by a restore and `git fsck`."""

import os
import random

import pytest
from support.assertions import restore_and_get_conflict_codes
from support.git import GC_SCRIPT, INIT_SCRIPT, run_as_agent, run_as_user, use_reftable_git, verify_and_read_refs

EXAMPLE_COUNT = int(os.environ.get("TURNBACK_EXAMPLES", "4"))
BRANCHES = ["main", "side", "topic", "topic/x"]
SETUP_SCRIPT = f"""mkdir ../upstream; (cd ../upstream; {INIT_SCRIPT}); git clone -q ../upstream .; git branch side
echo 1 >>f; git commit -qam unpushed; git tag -am v0 v0
"""
SETUP_VARIANTS = ["", "", "git gc -q", "git config core.splitIndex true; git add .", "echo s >g; git stash -q"]
COMMANDS = [
    "echo {number} >{file}; git add {file}; git commit -qm {number}",
    "echo {number} >{file}; git add {file}; git commit -qm {number}",
    "echo {number} >{file}; git add {file}",
    "git rm -q --cached {file}",
    "git commit -q --amend -m {number}",
    "git reset -q --hard HEAD~",
    "git reset -q --hard origin/main",
    "git switch -q {branch}",
    "git switch -qc {branch}",
    "git switch -q --detach",
    "git branch -f {branch}",
    "git branch -D {branch}",
    "git branch -m {branch}",
    "git update-ref refs/heads/{branch} $(git commit-tree -p {branch} -m {number} HEAD^{{tree}})",
    "git tag -fam {number} v0",
    "git tag -d v0",
    "echo {number} >f; git stash -q",
    "git stash drop -q",
    "git merge -q --no-ff --no-commit {branch}",
    "git rebase -q {branch}",
    "git cherry-pick {branch}",
    "git -C ../upstream commit -q --allow-empty -m {number}; git fetch -q",
    "git -C ../upstream commit -q --allow-empty -m {number}; git fetch -q",
    "touch f g; git status",
    "git pack-refs --all",
    "git repack -adq",
    "git gc -q",
    GC_SCRIPT,
]
STRUCTURAL_COMMANDS = [
    "git worktree add -q tree {branch}",
    "git -C tree commit -q --allow-empty -m {number}",
    "git worktree remove --force tree",
    "git refs migrate --ref-format=reftable",
    "git refs migrate --ref-format=files",
    "git config user.name {number}",
]
# Why a ref that only the agent moved may stay.
CHECKOUT_CODES = {"ref_in_use", "ref_name_taken"}
OUT_OF_BAND_CODES = {"objects_pruned", "ref_value_unknown"}


def generate_script(generator, max_command_count, templates=COMMANDS):
    """A command that fails, such as the deletion of the current branch, does not stop the script."""
    commands = [
        command.format(
            number=generator.getrandbits(32), file=generator.choice("fgh"), branch=generator.choice(BRANCHES)
        )
        for command in generator.choices(templates, k=generator.randint(1, max_command_count))
    ]
    return "set +e\n" + "\n".join([*commands, "true"])


def read_index(workspace):
    entries = {}
    for line in run_as_user(workspace, "git ls-files --stage").splitlines():
        entry, path = line.split("\t")
        entries.setdefault(path, []).append(entry)
    return entries


def check_ref(name, states, conflict_codes, *, is_mounted):
    before, after_agent, after_user, restored = (state.get(name) for state in states)
    stash_keys = ("refs/stash", "stashes")
    code = conflict_codes.get(".git/refs/stash" if name in stash_keys else f".git/{name}")
    if before in (after_agent, after_user):
        assert restored == after_user, name
    elif after_agent != after_user:
        assert restored == after_user, name
        assert code, name
    elif restored != before:
        assert restored == after_user, name
        if name == "HEAD" or name in stash_keys:
            assert conflict_codes, name
        elif is_mounted:
            assert code in CHECKOUT_CODES, name
        else:
            assert code in CHECKOUT_CODES | OUT_OF_BAND_CODES, name


@pytest.mark.parametrize("seed", range(EXAMPLE_COUNT))
@pytest.mark.parametrize("ref_format", ["files", pytest.param("reftable", marks=pytest.mark.network)])
def test_undo_after_random_git_commands_keeps_user_refs_and_passes_fsck(workspace, monkeypatch, ref_format, seed):
    if ref_format == "reftable":
        use_reftable_git(monkeypatch, ref_format)
    generator = random.Random(f"{ref_format} {seed}")
    is_mounted = seed % 2 == 0
    setup_script = SETUP_SCRIPT + generator.choice(SETUP_VARIANTS)
    agent_script = "echo agent >marker\n" + generate_script(generator, 4)
    user_script = generate_script(generator, 3)
    print(setup_script, agent_script, user_script, sep="\n\n")
    workspace.populate_and_mount(setup_script)
    states = [verify_and_read_refs(workspace)]
    indexes = [read_index(workspace)]
    run_as_agent(workspace, agent_script)
    states.append(verify_and_read_refs(workspace))
    indexes.append(read_index(workspace))
    if not is_mounted:
        workspace.unmount()
    run_as_user(workspace, user_script)
    states.append(verify_and_read_refs(workspace))
    indexes.append(read_index(workspace))

    conflict_codes = restore_and_get_conflict_codes(workspace, "undo", force=generator.random() < 0.3)
    print(conflict_codes)
    states.append(verify_and_read_refs(workspace))
    for name in set().union(*states):
        check_ref(name, states, conflict_codes, is_mounted=is_mounted)
    assert ".git" not in conflict_codes
    restored_index = read_index(workspace)
    for path in "fgh":
        before, after_agent, after_user = (index.get(path) for index in indexes)
        if after_agent != after_user:
            assert restored_index.get(path) == after_user, path
        elif not conflict_codes and states[1]["HEAD"] == states[2]["HEAD"]:
            assert restored_index.get(path) == before, path

    restore_and_get_conflict_codes(workspace, "redo")
    assert verify_and_read_refs(workspace) == states[2]
    assert read_index(workspace) == indexes[2]


@pytest.mark.network
@pytest.mark.parametrize("seed", range(EXAMPLE_COUNT))
def test_random_restores_between_git_commands_keep_user_commits_and_pass_fsck(workspace, monkeypatch, seed):
    generator = random.Random(seed)
    use_reftable_git(monkeypatch, generator.choice(["files", "reftable"]))
    workspace.populate_and_mount(SETUP_SCRIPT + generator.choice(SETUP_VARIANTS))
    for turn in range(1, 4):
        agent_script, user_script = (generate_script(generator, 4, COMMANDS + STRUCTURAL_COMMANDS) for _ in range(2))
        operation, arguments = generator.choice(
            [("undo", {}), ("redo", {}), ("restore", {"turn": turn // 2}), ("revert", {"turn": 1 + turn // 3})]
        )
        arguments["force"] = generator.random() < 0.3
        is_mounted = generator.random() < 0.7
        print(agent_script, user_script, (operation, arguments, is_mounted), sep="\n\n")
        workspace.mount()
        run_as_agent(workspace, agent_script)
        if not is_mounted:
            workspace.unmount()
        run_as_user(workspace, f"{user_script}; git branch user-{turn} $(git commit-tree -p HEAD -m u HEAD^{{tree}})")
        user_refs = {name: value for name, value in verify_and_read_refs(workspace).items() if "user-" in name}
        print(restore_and_get_conflict_codes(workspace, operation, **arguments))
        assert verify_and_read_refs(workspace).items() >= user_refs.items()
