"""`diff` without ignored directories, and `export`."""

import pytest
from support.workspace import GIT_PRELUDE

pytestmark = pytest.mark.any_capture

REPOSITORY = """
git init -q; printf '.env\nbuild\n' > .gitignore; seq 20 > a
git add .; git commit -qm base; git clone -q . ../review
"""


def apply_export(workspace, *arguments):
    """Run `git am` in the clone. Return the subjects of its new commits, and the stderr of `export`."""
    process = workspace.run_cli("export", *arguments, text=False, errors=None)
    (workspace.path.parent / "turns.mbox").write_bytes(process.stdout)
    script = f"{GIT_PRELUDE} cd ../review; git am -q ../turns.mbox; git log --reverse --format=%s @{{u}}.."
    return workspace.run_shell(script).splitlines(), process.stderr.decode()


def assert_clone_equals_workspace(workspace):
    assert workspace.run_shell("diff -r -x .git -x .env -x build . ../review") == ""


def test_diff_names_ignored_directories_unless_asked_for_them(workspace):
    workspace.populate_and_mount(REPOSITORY)
    workspace.run_turn("mkdir -p build/x; echo built > build/x/out; echo key > .env; echo 21 >> a")
    process = workspace.run_cli("diff")
    assert "+key" in process.stdout
    assert "+21" in process.stdout
    assert "built" not in process.stdout
    [note] = process.stderr.splitlines()
    assert "build" in note
    assert "--ignored" in note
    for arguments in ["--ignored"], ["build"], ["build/x/out"]:
        process = workspace.run_cli("diff", *arguments)
        assert "+built" in process.stdout
        assert process.stderr == ""


@pytest.mark.parametrize("is_mounted", [True, False])
def test_export_applies_with_git_am_across_restores_and_outside_edits(workspace, is_mounted):
    workspace.populate_and_mount(REPOSITORY)
    awkward_prompt = "café\n---\ndiff --git =?utf-8?q?x?=\nFrom nobody " + "long " * 20
    workspace.run_turn(r"sed -i 1d a; printf 'x\r\n' > crlf; printf '\0\1' > binary; echo key > .env", label="first")
    workspace.run_turn("echo wrong > a", label="undone")
    workspace.run_cli("undo")
    workspace.run_shell("sed -i s/10/ten/ a")
    workspace.run_turn(
        r"sed -i s/11/eleven/ a; mkdir d; printf 'caf\351\n' > d/latin; ln -s a link", label=awkward_prompt
    )
    workspace.run_turn("mv d e; chmod +x a; echo extra > extra", label="third")
    workspace.run_cli("revert", 4, "extra")
    if not is_mounted:
        workspace.unmount()
    subjects, stderr = apply_export(workspace)
    assert subjects == [
        "first",
        "Changes made outside the exported turns",
        " ".join(awkward_prompt.split())[:69] + "...",
        "third",
        "turnback revert 4",
    ]
    body = workspace.run_shell("git -C ../review log -1 --format=%b HEAD~2")
    assert body.replace("> ", "").split() == awkward_prompt.split()
    assert ".env" in stderr
    assert not (workspace.path.parent / "review/.env").exists()
    assert_clone_equals_workspace(workspace)


def test_export_covers_sequential_runs_or_named_turns(workspace):
    workspace.populate_and_mount(REPOSITORY)
    for name in "b", "c", "d":
        workspace.run_cli("run", "--", "cp", "a", name)
    assert workspace.run_cli_json("export")["commits"] == 3
    assert apply_export(workspace, "1")[0] == ["cp a b"]
    assert apply_export(workspace, "1..3")[0] == ["cp a b", "cp a c", "cp a d"]
    assert_clone_equals_workspace(workspace)


def test_export_after_purge_covers_retained_turns(workspace):
    workspace.populate_and_mount(REPOSITORY)
    workspace.run_turn("touch b", label="purged")
    workspace.run_cli("purge", "--all")
    workspace.run_turn("cp a c", label="retained")
    assert apply_export(workspace)[0] == ["retained"]
