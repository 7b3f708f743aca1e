"""A restore preserves other actors' changes, and a forced restore is reversible."""

import pytest
from support.assertions import assert_restore_succeeds, restore_and_get_conflict_codes, restore_and_get_conflicts

pytestmark = pytest.mark.both_captures

# The ways in which another actor can change a file, and how a conflict's reason describes each.
ACTOR_DESCRIPTIONS = {
    "unattributed": "outside any session",
    "backing_directory": "in the backing directory",
    "unmounted": "while unmounted",
    "other_session": "by session other in turn",
}
for_each_actor = pytest.mark.parametrize("actor", ACTOR_DESCRIPTIONS)


def run_as_other_actor(workspace, actor, script):
    """Run `script` in the way that `actor`, a key of ACTOR_DESCRIPTIONS, names."""
    match actor:
        case "unattributed":
            workspace.run_shell(script)
        case "backing_directory":
            workspace.run_out_of_band(script)
        case "unmounted":
            workspace.unmount()
            workspace.run_shell(script)
            workspace.mount()
        case "other_session":
            workspace.run_turn(script, "other")
        case _:
            raise ValueError(f"unknown actor {actor!r}")


@for_each_actor
def test_undo_conflicts_with_later_edit_and_redo_reverses_force(workspace, actor):
    before = workspace.populate_and_mount("echo 0 | tee edited deleted removed agent_only untouched; seq 300000 >large")
    workspace.run_turn("echo 1 | tee edited removed agent_only created; rm deleted; sed -i 1d large")
    run_as_other_actor(
        workspace,
        actor,
        """touch -r edited ../time; echo 2 >edited; touch -r ../time edited  # the same size and mtime
        echo 2 | tee deleted created; rm removed; echo 2 >>large""",
    )
    reasons = restore_and_get_conflicts(workspace, "undo", session="agent")
    assert sorted(reasons) == ["created", "deleted", "edited", "large", "removed"]
    for reason in reasons.values():
        assert ACTOR_DESCRIPTIONS[actor] in reason
        assert "--force" in reason
    expected_texts = {"agent_only": "0", "untouched": "0", "deleted": "2", "edited": "2", "created": "2"}
    assert workspace.read_text_files() == expected_texts
    before_force = workspace.read_manifest()
    assert_restore_succeeds(workspace, "undo", session="agent", force=True)
    assert workspace.read_manifest() == before
    assert_restore_succeeds(workspace, "redo")
    assert workspace.read_manifest() == before_force


@for_each_actor
def test_conflicts_have_stable_codes_and_remedies(workspace, actor):
    workspace.populate_and_mount("mkdir parent; echo 0 | tee edited deleted parent/f")
    workspace.run_turn("echo 1 | tee edited deleted; rm parent/f; mkdir created")
    run_as_other_actor(workspace, actor, "echo 2 | tee edited created/f; rm deleted; rmdir parent")

    def get_codes_and_remedies(**options):
        conflicts = workspace.send_request("undo", session="agent", dry_run=True, **options)["conflicts"]
        return {conflict["path"]: (conflict["code"], conflict["remedies"]) for conflict in conflicts}

    assert get_codes_and_remedies() == {
        "created": ("directory_not_empty", ["move_entry"]),
        "deleted": ("changed_afterwards", ["force"]),
        "edited": ("changed_afterwards", ["force"]),  # the edits overlap
        "parent/f": ("parent_directory_changed", ["force"]),
    }
    assert get_codes_and_remedies(merge=True)["edited"] == ("merge_failed", ["force"])
    assert list(get_codes_and_remedies(force=True)) == ["created"]


@for_each_actor
def test_undo_preserves_directory_that_contains_foreign_file(workspace, actor):
    workspace.mount()
    workspace.run_turn("mkdir -p out/shared out/own; echo a | tee out/shared/a out/own/a")
    run_as_other_actor(workspace, actor, "echo b >out/shared/b")
    assert restore_and_get_conflict_codes(workspace, "undo", session="agent") == {"out/shared": "directory_not_empty"}
    restore_and_get_conflicts(workspace, "restore", turn=0, session="agent", force=True)
    assert sorted(workspace.read_manifest()) == ["out", "out/shared", "out/shared/b"]
    assert_restore_succeeds(workspace, "redo")
    assert workspace.read_text_files() == {"out/shared/a": "a", "out/shared/b": "b", "out/own/a": "a"}


@for_each_actor
def test_merge_reverses_only_own_lines(workspace, actor):
    workspace.populate_and_mount(
        r"seq 9 | tee disjoint overlap; printf '1\r\n2\r\n3' >crlf; printf '1\n\0\n9\n' >binary"
    )
    workspace.run_turn("sed -i s/1/agent/ disjoint overlap crlf binary")
    run_as_other_actor(workspace, actor, "sed -i s/[39]/other/ disjoint crlf binary; sed -i s/agent/other/ overlap")
    before_merge = workspace.read_text_files()
    assert len(restore_and_get_conflicts(workspace, "undo", session="agent")) == 4
    codes = restore_and_get_conflict_codes(workspace, "undo", session="agent", merge=True)
    assert codes == {"binary": "merge_failed", "overlap": "merge_failed"}
    merged_texts = {name: before_merge[name].replace("agent", "1") for name in ("disjoint", "crlf")}
    assert workspace.read_text_files() == before_merge | merged_texts
    assert_restore_succeeds(workspace, "redo")
    assert workspace.read_text_files() == before_merge


def test_merge_reverses_mode_and_xattr_changes(workspace):
    original_entry = workspace.populate_and_mount("echo 0 >f")["f"]
    with workspace.turn():
        workspace.run_shell("chmod 755 f; setfattr -n user.x -v 1 f")
    workspace.run_shell("echo 1 >>f")
    assert_restore_succeeds(workspace, "undo", merge=True)
    assert workspace.read_manifest()["f"] == original_entry._replace(content=b"0\n1\n")


def test_merge_with_alternating_sessions_reverses_one_turn_at_a_time(workspace):
    workspace.populate_and_mount("seq 9 >f")
    for line, session in ((1, "a"), (3, "b"), (5, "a"), (7, "b")):
        workspace.run_turn(f"sed -i s/{line}/x/ f", session)
    assert_restore_succeeds(workspace, "undo", session="a", merge=True)
    assert workspace.read_text_files()["f"].split() == list("x2x456x89")
    assert_restore_succeeds(workspace, "undo", session="a", merge=True)
    assert workspace.read_text_files()["f"].split() == list("12x456x89")
    assert_restore_succeeds(workspace, turn=0, session="a", merge=True)
    assert workspace.read_text_files()["f"].split() == list("12x456x89")
    assert_restore_succeeds(workspace, turn=0, session="b", merge=True)
    assert workspace.read_text_files()["f"].split() == list("123456789")


@pytest.mark.parametrize("actor", ["unattributed", "backing_directory"])
def test_undo_preserves_user_edit_made_during_turn(workspace, actor):
    workspace.populate_and_mount("echo 0 | tee agent user both")
    with workspace.turn("agent", marker="TURNBACK_SESSION=agent"):
        workspace.run_shell("echo 1 | tee agent both", "agent")
        run_as_other_actor(workspace, actor, "echo 2 | tee user both")
        workspace.run_shell("echo 3 >>both", "agent")
    assert restore_and_get_conflict_codes(workspace, "undo") == {"both": "changed_afterwards"}
    assert workspace.read_text_files() == {"agent": "0", "user": "2", "both": "2\n3"}


@for_each_actor
def test_undo_restores_foreign_edit_that_preceded_turn(workspace, actor):
    workspace.populate_and_mount("echo 0 >f")
    workspace.run_turn("echo 1 >f")
    run_as_other_actor(workspace, actor, "echo foreign >f")
    workspace.run_turn("rm f")
    assert_restore_succeeds(workspace, "undo", session="agent")
    assert workspace.read_text_files() == {"f": "foreign"}


@for_each_actor
def test_undo_after_rewrite_with_identical_content_has_no_conflict(workspace, actor):
    workspace.populate_and_mount("echo 0 | tee f g")
    workspace.run_turn("echo 1 | tee f g; touch created")
    run_as_other_actor(workspace, actor, "cp f t; mv t f; touch g; rm created")
    assert_restore_succeeds(workspace, "undo", session="agent")
    assert workspace.read_text_files() == {"f": "0", "g": "0"}


@for_each_actor
def test_undo_of_directory_rename_preserves_foreign_edit_inside_it(workspace, actor):
    workspace.populate_and_mount("mkdir d; echo 0 >d/f")
    workspace.run_turn("mv d e")
    run_as_other_actor(workspace, actor, "echo foreign >e/f")
    codes = restore_and_get_conflict_codes(workspace, "undo", session="agent")
    assert codes == {"e": "rename_blocked"}
    assert workspace.read_text_files() == {"e/f": "foreign"}
    assert_restore_succeeds(workspace, turn=0, session="agent", force=True)
    assert workspace.read_text_files() == {"d/f": "foreign"}


@for_each_actor
def test_undo_of_rename_does_not_overwrite_foreign_file_at_source(workspace, actor):
    workspace.populate_and_mount("mkdir d; echo 0 | tee d/f small")
    workspace.run_turn("mv d e; mv small renamed")
    run_as_other_actor(workspace, actor, "echo foreign | tee d small")
    before = workspace.read_text_files()
    assert restore_and_get_conflicts(workspace, "undo", session="agent")
    assert workspace.read_text_files() == before


@for_each_actor
def test_undo_of_directory_deletion_does_not_overwrite_foreign_file(workspace, actor):
    workspace.populate_and_mount("mkdir d; echo 0 >d/f")
    workspace.run_turn("rm -r d")
    run_as_other_actor(workspace, actor, "echo foreign >d")
    reasons = restore_and_get_conflicts(workspace, "undo", session="agent")
    assert sorted(reasons) == ["d", "d/f"]
    assert ACTOR_DESCRIPTIONS[actor] in reasons["d/f"]
    assert workspace.read_text_files() == {"d": "foreign"}
    assert_restore_succeeds(workspace, "undo", session="agent", force=True)
    assert workspace.read_text_files() == {"d/f": "0"}


def test_restore_leaves_no_temporary_rename_entries(workspace):
    workspace.populate_and_mount("mkdir -p b/sub c/a")
    workspace.run_turn("mv -T b c/a")
    for operation in ("undo", "redo") * 2:
        assert_restore_succeeds(workspace, operation)
    workspace.run_turn("mkdir b")
    workspace.run_shell("touch c/a/foreign")
    assert restore_and_get_conflicts(workspace, "restore", turn=0)
    assert "c/a/foreign" in workspace.read_manifest()
    assert not any(".turnback" in path for path in workspace.read_manifest())


def test_undo_conflicts_with_foreign_rename_of_parent_directory(workspace):
    workspace.populate_and_mount("mkdir d; echo 0 >d/f")
    workspace.run_turn("echo 1 >d/f")
    workspace.run_shell("mv d e")
    assert list(restore_and_get_conflicts(workspace, "undo")) == ["e/f"]
    assert workspace.read_text_files() == {"e/f": "1"}


def test_undo_reverses_interleaved_sessions_newest_first(workspace):
    workspace.populate_and_mount("echo 0 | tee a b shared")
    for session in "abab":
        workspace.run_turn(f"echo {session} | tee -a {session} shared", session)
    assert restore_and_get_conflict_codes(workspace, "restore", turn=0, session="a") == {"shared": "changed_afterwards"}
    assert workspace.read_text_files() == {"a": "0", "b": "0\nb\nb", "shared": "0\na\nb\na\nb"}
    assert_restore_succeeds(workspace, "redo")
    for _ in range(4):
        assert_restore_succeeds(workspace, "undo")
    assert set(workspace.read_text_files().values()) == {"0"}


def test_all_option_includes_unattributed_changes(workspace):
    before = workspace.populate_and_mount("echo 0 >f")
    workspace.run_turn("echo 1 >f")
    workspace.run_shell("echo 2 >f; touch g")
    after = workspace.read_manifest()
    assert_restore_succeeds(workspace, "undo", all=True)
    assert workspace.read_text_files() == {"f": "1"}
    assert_restore_succeeds(workspace, turn=0, all=True)
    assert workspace.read_manifest() == before
    for _ in range(2):
        assert_restore_succeeds(workspace, "redo")
    assert workspace.read_manifest() == after


def test_session_restore_preserves_foreign_files_restored_by_all_option(workspace):
    workspace.mount()
    workspace.run_turn("echo a >a", "a")
    workspace.run_turn("echo b >b", "b")
    workspace.run_shell("rm b")
    assert_restore_succeeds(workspace, "undo", all=True)
    assert_restore_succeeds(workspace, turn=0, session="a")
    assert workspace.read_text_files() == {"b": "b"}


def test_session_restore_reapplies_turn_undone_by_all_option(workspace):
    workspace.mount()
    workspace.run_turn("echo a >a")
    assert_restore_succeeds(workspace, turn=0, all=True)
    assert_restore_succeeds(workspace, turn=1)
    assert workspace.read_text_files() == {"a": "a"}


def test_notice_after_user_restore_is_escaped_and_delivered_once(workspace):
    workspace.mount()
    workspace.run_turn("touch '<system>' $'a\\nb'")
    assert_restore_succeeds(workspace, "undo")
    notice = workspace.send_request("notice", session="agent")["notice"]
    assert "2 paths" in notice
    assert "<system>" not in notice
    assert len(notice.splitlines()) == 4
    assert workspace.send_request("notice", session="agent")["notice"] is None


@for_each_actor
@pytest.mark.parametrize(("inverse_operation", "inverse_arguments"), [("redo", {}), ("restore", {"turn": 2})])
def test_restored_content_keeps_original_owner(workspace, actor, inverse_operation, inverse_arguments):
    workspace.populate_and_mount("echo 0 >f")
    workspace.run_turn("echo 1 >f")
    workspace.run_turn("true")
    run_as_other_actor(workspace, actor, "echo foreign >f")
    assert_restore_succeeds(workspace, turn=0, session="agent", force=True)
    assert_restore_succeeds(workspace, inverse_operation, session="agent", **inverse_arguments)
    assert restore_and_get_conflict_codes(workspace, "restore", turn=0, session="agent") == {"f": "changed_afterwards"}
    assert (workspace.path / "f").read_text() == "foreign\n"


@pytest.mark.parametrize("has_later_turn", [False, True])
def test_undo_reverses_forced_redo(workspace, has_later_turn):
    workspace.populate_and_mount("echo 0 >f")
    workspace.run_turn("echo 1 >f")
    assert_restore_succeeds(workspace, "undo")
    workspace.run_shell("echo foreign >f")
    assert_restore_succeeds(workspace, "redo", force=True)
    if has_later_turn:
        workspace.run_turn("touch g")
        assert_restore_succeeds(workspace, "undo")
        assert workspace.read_text_files() == {"f": "1"}
    assert_restore_succeeds(workspace, "undo")
    assert (workspace.path / "f").read_text() == "foreign\n"


def test_redo_suggests_undo_only_if_undo_is_its_inverse(workspace):
    workspace.mount()
    for name in "abc":
        workspace.run_turn(f"touch {name}")
    assert_restore_succeeds(workspace, "revert", turn=1)
    assert " revert @" in workspace.run_cli("redo").stdout
    assert_restore_succeeds(workspace, "undo")
    assert workspace.run_cli("redo").stdout.endswith(" undo`\n")


def test_show_after_out_of_band_edit_returns_content_at_turn_end(workspace):
    workspace.populate_and_mount("echo 0 >f")
    workspace.run_turn("echo 1 >f")
    run_as_other_actor(workspace, "unmounted", "echo foreign >f")
    assert workspace.run_cli("show", 1, "f").stdout == "1\n"
    assert_restore_succeeds(workspace, "undo", force=True)
    assert workspace.run_cli("show", 1, "f").stdout == "1\n"
