"""Run git in a workspace as the user or as the agent, and read its state."""

from support.external_tools import find_conda_program
from support.workspace import GIT_PRELUDE

INIT_SCRIPT = "git init -q; echo 0 | tee f g; echo '*.o' >.gitignore; git add .; git commit -qm base; git branch side\n"
COMMIT_SCRIPT = "echo 1 >f; git commit -qam agent"
GC_SCRIPT = "git reflog expire --expire=now --all; git gc -q --prune=now"


def use_reftable_git(monkeypatch, ref_format):
    """Put a git that has reftable and `refs migrate` on PATH, and make it create repositories in `ref_format`."""
    monkeypatch.setenv("PATH", str(find_conda_program("git", "git", (2, 48))), prepend=":")
    monkeypatch.setenv("GIT_DEFAULT_REF_FORMAT", ref_format)


def run_as_user(workspace, script):
    return workspace.run_shell(GIT_PRELUDE + script)


def run_as_agent(workspace, script):
    workspace.run_turn(GIT_PRELUDE + script)


def verify_and_read_state(workspace, repositories=(".",)):
    """Assert that each repository passes fsck. Return their refs, status and index, and the text files."""
    script = "git fsck --no-dangling >&2; git show-ref --head; git --no-optional-locks status -bs; git ls-files -s"
    return [run_as_user(workspace, f"cd {path}; {script}") for path in repositories], workspace.read_text_files()


def verify_and_read_refs(workspace, repository="."):
    """Assert that `repository` passes fsck. Return the value of `HEAD` and each ref, and the ids of all stashes."""
    script = f"""cd {repository}; git fsck --no-dangling >&2
    git for-each-ref --format='%(refname) %(if)%(symref)%(then)%(symref)%(else)%(objectname)%(end)'
    echo HEAD $(git symbolic-ref -q HEAD || git rev-parse HEAD)
    if git show-ref -q refs/stash; then echo stashes $(git log -g --format=%H refs/stash); fi"""
    return dict(line.split(" ", 1) for line in run_as_user(workspace, script).splitlines() if " " in line)
