"""`--patch` discards single hunks, as one recorded restore."""

import pytest
from support.workspace import GIT_PRELUDE

from turnback.store.errors import TurnbackError

pytestmark = pytest.mark.any_capture


def read_words(workspace):
    return [line for line in (workspace.path / "a").read_text().split() if not line.isdigit()]


def list_hunks(workspace, operation="undo", **arguments):
    return workspace.send_request(operation, dry_run=True, hunks=True, **arguments)["hunks"]


@pytest.fixture
def edited(workspace):
    """One turn has made three edits to `a`, the first two in one hunk, and has created `new/b`."""
    workspace.populate_and_mount("seq 30 > a")
    workspace.run_turn("sed -i '1s/.*/one/; 3s/.*/three/; 30s/.*/thirty/' a; mkdir new; echo b > new/b")
    return workspace


@pytest.mark.parametrize("command", [["undo"], ["revert", 1], ["restore", "start"]], ids=lambda command: command[0])
def test_patch_discards_chosen_hunks_as_one_restore(edited, command):
    after_turn = edited.read_manifest()
    process = edited.run_cli(*command, "--patch", input="?\ns\nN\ny\nn\ny\n")
    assert "-1\n+one\n" in process.stderr
    assert read_words(edited) == ["one", "thirty"]
    assert not (edited.path / "new").exists()
    assert len(edited.send_request("log")["restores"]) == 1
    edited.run_cli("redo")
    assert edited.read_manifest() == after_turn


@pytest.mark.parametrize(
    ("answers", "expected_words", "keeps_new"),
    [
        ("", ["one", "three", "thirty"], True),
        ("y\nq\n", ["thirty"], True),
        ("a\nn\n", [], True),
        ("d\ny\n", ["one", "three", "thirty"], False),
    ],
)
def test_patch_answers_select_as_in_git(edited, answers, expected_words, keeps_new):
    edited.unmount()
    edited.run_cli("undo", "--patch", input=answers)
    assert read_words(edited) == expected_words
    assert (edited.path / "new").exists() == keeps_new


def test_undo_after_partial_patch_discards_remaining_hunks(edited):
    edited.run_cli("undo", "--patch", input="y\nn\nn\n")
    assert [hunk["path"] for hunk in list_hunks(edited)] == ["a", "new/b"]
    edited.run_cli("undo")
    assert read_words(edited) == []
    assert not (edited.path / "new").exists()


def test_patch_with_every_hunk_undoes_turn(edited):
    edited.run_cli("undo", "--patch", input="y\ny\ny\n")
    assert edited.send_request("log")["turns"][0]["undone"]


def test_patch_with_path_touches_no_other_path(workspace):
    workspace.populate_and_mount("mkdir d; seq 30 > d/a; echo 0 > d/b")
    workspace.run_turn("sed -i '1d;$d' d/a; echo 1 > d/b")
    workspace.run_cli("revert", 1, "--patch", "d/a", input="y\nn\n")
    assert workspace.read_text_files() == {"d/a": "\n".join(map(str, range(1, 30))), "d/b": "1"}


def test_hunk_of_file_that_changed_since_listing_is_refused(edited):
    ids = list(list_hunks(edited)[0]["parts"])
    edited.run_shell("echo mine >> a")
    with pytest.raises(TurnbackError) as caught:
        edited.send_request("undo", hunk_ids=ids, force=True)
    assert caught.value.code == "stale_hunk"
    assert read_words(edited) == ["one", "three", "thirty", "mine"]


@pytest.mark.parametrize("declined_path", [".git", "build", "d", "db"])
def test_repository_database_ignored_tree_and_rename_are_each_one_choice(workspace, declined_path):
    workspace.populate_and_mount(
        "git init -q; echo build > .gitignore; mkdir d; echo 0 > d/f; git add .; git commit -qm 0; "
        "sqlite3 db 'create table t (x)'"
    )
    workspace.run_turn(
        f"{GIT_PRELUDE} git commit --allow-empty -qm 1; mkdir -p build/x; touch build/x/1 build/2; "
        "mv d e; echo 1 > e/f; sqlite3 db 'pragma journal_mode = persist; insert into t values (1)'"
    )
    hunks = {hunk["path"]: hunk for hunk in list_hunks(workspace)}
    assert list(hunks) == [".git", "build", "d", "db"]
    ids = [part_id for path, hunk in hunks.items() if path != declined_path for part_id in hunk["parts"]]
    result = workspace.send_request("undo", hunk_ids=ids)
    assert result["conflicts"] == result["failed"] == []
    retained = {
        ".git": workspace.run_shell("git fsck >&2; git log -1 --format=%s") == "1\n",
        "build": (workspace.path / "build").exists(),
        "d": not (workspace.path / "d").exists(),
        "db": workspace.run_shell("sqlite3 db 'select count(*) from t'") == "1\n",
    }
    assert [path for path, is_retained in retained.items() if is_retained] == [declined_path]
