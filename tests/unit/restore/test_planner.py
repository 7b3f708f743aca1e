"""The planner yields each kind of conflict and failure, and its remedies resolve them."""

import errno
import os

import pytest

from turnback.restore import reasons
from turnback.restore.errors import TurnNotInSessionError, UnknownTurnError
from turnback.restore.git.reasons import RefConflict
from turnback.restore.plan import ActionKind
from turnback.restore.reasons import Remedy
from turnback.store.maintenance.purge import purge_records
from turnback.store.records import MAX_SMALL_FILE_BYTES, Owner

LARGE_TEXT = "x" * (MAX_SMALL_FILE_BYTES + 1)
OLD_COMMIT = "a" * 40
NEW_COMMIT = "b" * 40
BRANCH = ".git/refs/heads/main"
OLD_COMMIT_LOG = ".git/logs/refs/heads/main"  # a commit in a reflog counts as complete


def get_only_reason(reasons_by_path, path, code, remedies):
    """Assert that only `path` is reported, with `code` and `remedies`. Return its reason."""
    assert {path: reason.code for path, reason in reasons_by_path.items()} == {path: code}
    assert list(reasons_by_path[path].remedies) == remedies
    return reasons_by_path[path]


def list_actions(plan):
    return [(action.kind, action.path) for action in plan.actions]


def record_commit(recorded):
    """Create a minimal repository, and record a turn that edits `file` and moves the branch."""
    log_entry = f"{OLD_COMMIT} {OLD_COMMIT} A <a@example.com> 0 +0000\n"
    recorded.write_files(
        {"file": "old", ".git/HEAD": "ref: refs/heads/main", BRANCH: OLD_COMMIT, OLD_COMMIT_LOG: log_entry}
    )
    with recorded.record_turn() as agent:
        agent.write_file("file", "new")
        agent.write_file(BRANCH, NEW_COMMIT)


def record_edit_and_rename(recorded):
    """Record the example in the docstring of `turnback.restore`."""
    recorded.write_files({"src/a": "1", "src/b": "1"})
    with recorded.record_turn() as agent:
        agent.write_file("src/a", "2")
        agent.rename_entry("src", "lib")
        agent.write_file("lib/a", "3")


def test_plan_with_edit_and_rename_renames_then_writes(recorded):
    record_edit_and_rename(recorded)
    assert list_actions(recorded.plan_command("undo")) == [(ActionKind.RENAME, b"src"), (ActionKind.WRITE, b"src/a")]
    assert recorded.read_files() == {"lib/a": "3", "lib/b": "1"}
    recorded.run_command("undo")
    assert recorded.read_files() == {"src/a": "1", "src/b": "1"}


def test_plan_with_blocked_rename_of_changed_directory_names_cause(recorded):
    recorded.write_files({"src/a": "1"})
    with recorded.record_turn() as agent:
        agent.modify_attributes("src", lambda absolute_path: absolute_path.chmod(0o700))
        agent.rename_entry("src", "lib")
    with recorded.record_step() as user:
        user.write_file("lib/a", "2")
    assert recorded.plan_command("undo").conflicts[b"lib"].code == "rename_blocked"


def test_plan_with_foreign_edit_in_renamed_directory_blocks_rename(recorded):
    record_edit_and_rename(recorded)
    with recorded.record_step() as user:
        user.write_file("lib/b", "4")
    plan = recorded.plan_command("undo")
    assert plan.actions == []
    assert {path: reason.code for path, reason in plan.conflicts.items()} == {
        b"lib": "rename_blocked",
        b"lib/a": "rename_not_reversed",
    }
    assert plan.conflicts[b"lib"].changed_path == b"lib/b"
    assert plan.conflicts[b"lib"].remedies == (Remedy.FORCE,)
    recorded.run_command("undo", force=True)
    assert recorded.read_files() == {"src/a": "1", "src/b": "4"}


def test_plan_with_path_in_renamed_directory_copies_only_that_path(recorded):
    record_edit_and_rename(recorded)
    recorded.run_command("restore", 0, paths=frozenset([b"src/a"]))
    assert recorded.read_files() == {"src/a": "1", "lib/a": "3", "lib/b": "1"}


@pytest.mark.parametrize(
    ("actor", "expected_phrase"),
    [("session", "by session other in turn 2"), ("user", "outside any session"), ("out-of-band", "out-of-band")],
)
def test_plan_with_later_edit_names_actor_and_merges(recorded, actor, expected_phrase):
    recorded.write_files({"file": "1\n2\n3\n"})
    with recorded.record_turn() as agent:
        agent.write_file("file", "agent\n2\n3\n")
    if actor == "out-of-band":
        recorded.write_files({"file": "agent\n2\nlater\n"})
    else:
        with recorded.record_turn("other") if actor == "session" else recorded.record_step() as writer:
            writer.write_file("file", "agent\n2\nlater\n")
    conflicts = recorded.plan_command("undo").conflicts
    conflict = get_only_reason(conflicts, b"file", "changed_afterwards", [Remedy.MERGE, Remedy.FORCE])
    assert expected_phrase in conflict.format_message()
    recorded.run_command("undo", merge=True)
    assert recorded.read_files() == {"file": "1\n2\nlater\n"}


def test_plan_with_later_edit_of_created_file_offers_only_force(recorded):
    with recorded.record_turn() as agent:
        agent.write_file("--merge", "agent")
    with recorded.record_step() as user:
        user.write_file("--merge", "user")
    get_only_reason(recorded.plan_command("undo").conflicts, b"--merge", "changed_afterwards", [Remedy.FORCE])
    recorded.run_command("undo", force=True)
    assert recorded.read_files() == {}


def test_plan_with_reverted_foreign_edit_has_no_conflict(recorded):
    recorded.write_files({"file": "old"})
    with recorded.record_turn() as agent:
        agent.write_file("file", "agent")
    for text in ("user", "agent"):
        with recorded.record_step() as user:
            user.write_file("file", text)
    assert recorded.run_command("undo").conflicts == {}
    assert recorded.read_files() == {"file": "old"}


def test_plan_with_overlapping_edits_reports_merge_failed(recorded):
    recorded.write_files({"file": "old\n"})
    with recorded.record_turn() as agent:
        agent.write_file("file", "agent\n")
    with recorded.record_step() as user:
        user.write_file("file", "user\n")
    get_only_reason(recorded.plan_command("undo", merge=True).conflicts, b"file", "merge_failed", [Remedy.FORCE])
    recorded.run_command("undo", force=True)
    assert recorded.read_files() == {"file": "old\n"}


def test_plan_with_two_candidate_owners_reports_ambiguous_owner(recorded):
    with recorded.record_turn("agent", "other") as writer:
        writer.write_file("file", "new")
    get_only_reason(recorded.plan_command("undo").conflicts, b"file", "ambiguous_owner", [Remedy.FORCE])
    recorded.run_command("undo", force=True)
    assert recorded.read_files() == {}


def test_plan_with_reused_source_name_keeps_renamed_file(recorded):
    recorded.write_files({"old": "original"})
    with recorded.record_turn() as agent:
        agent.rename_entry("old", "new")
    with recorded.record_step() as user:
        user.write_file("old", "user")
    plan = recorded.plan_command("undo")
    assert plan.actions == []
    assert plan.conflicts[b"new"] == reasons.RenameSourceConflict(b"old", plan.conflicts[b"old"])
    assert plan.conflicts[b"new"].remedies == plan.conflicts[b"old"].remedies == (Remedy.FORCE,)


def test_plan_with_deleted_parent_reports_parent_directory_changed(recorded):
    recorded.write_files({"directory/file": "old"})
    with recorded.record_turn() as agent:
        agent.remove_entry("directory/file")
    with recorded.record_step() as user:
        user.remove_entry("directory")
    conflicts = recorded.plan_command("undo").conflicts
    conflict = get_only_reason(conflicts, b"directory/file", "parent_directory_changed", [Remedy.FORCE])
    assert conflict.directory == b"directory"
    recorded.run_command("undo", force=True)
    assert recorded.read_files() == {"directory/file": "old"}


def test_plan_with_deleted_parent_of_rename_source_keeps_rename(recorded):
    recorded.write_files({"parent/directory/file": "old"})
    with recorded.record_turn() as agent:
        agent.rename_entry("parent/directory", "moved")
    with recorded.record_step() as user:
        user.remove_entry("parent")
    plan = recorded.plan_command("undo")
    get_only_reason(plan.conflicts, b"moved", "parent_directory_changed", [Remedy.FORCE])
    assert plan.actions == []


@pytest.mark.parametrize("force", [False, True])
def test_plan_with_foreign_entry_reports_directory_not_empty(recorded, force):
    with recorded.record_turn() as agent:
        agent.make_directory("output")
    with recorded.record_step() as user:
        user.write_file("output/notes", "user")
    conflicts = recorded.plan_command("undo", force=force).conflicts
    assert get_only_reason(conflicts, b"output", "directory_not_empty", [Remedy.MOVE_ENTRY]).entry_names == (b"notes",)
    with recorded.record_step() as user:
        user.rename_entry("output/notes", "notes")
    assert recorded.run_command("undo").deleted == {b"output": True}


def test_plan_with_commit_restores_ref_and_files(recorded):
    record_commit(recorded)
    assert set(recorded.run_command("undo").written) == {b"file", BRANCH.encode()}
    assert recorded.read_files()[BRANCH] == OLD_COMMIT


def test_plan_with_path_inside_repository_reports_partial_selection(recorded):
    record_commit(recorded)
    plan = recorded.plan_command("restore", 0, paths=frozenset([b".git/refs"]))
    get_only_reason(plan.conflicts, b".git", "repository_partly_selected", [Remedy.SELECT_REPOSITORY])
    assert plan.actions == []
    plan = recorded.plan_command("restore", 0, paths=frozenset([b".git"]))
    assert list_actions(plan) == [(ActionKind.WRITE, BRANCH.encode())]


def test_plan_with_foreign_ref_update_skips_that_ref(recorded):
    record_commit(recorded)
    with recorded.record_step() as user:
        user.write_file(BRANCH, "c" * 40)
    plan = recorded.plan_command("undo", force=True)
    get_only_reason(plan.conflicts, BRANCH.encode(), "ref_changed", [])
    assert list_actions(plan) == [(ActionKind.WRITE, b"file")]
    plan = recorded.plan_command("undo", keep_git=True)
    assert plan.conflicts == {}
    assert plan.notes == [reasons.RepositorySkipped(b".git")]


def test_plan_with_foreign_pack_refs_restores_repository(recorded):
    record_commit(recorded)
    with recorded.record_step() as user:
        user.write_file(".git/packed-refs", f"{NEW_COMMIT} refs/heads/main\n")
        user.remove_entry(BRANCH)
    assert recorded.run_command("undo").conflicts == {}
    assert recorded.read_files()[BRANCH] == OLD_COMMIT + "\n"
    assert recorded.read_files()[".git/packed-refs"] == f"{NEW_COMMIT} refs/heads/main\n"


def test_plan_with_foreign_config_in_created_repository_skips_repository(recorded):
    with recorded.record_turn() as agent:
        agent.make_directory(".git")
        agent.write_file(".git/HEAD", "ref: refs/heads/main")
    with recorded.record_step() as user:
        user.write_file(".git/config", "[user]")
    plan = recorded.plan_command("undo")
    conflict = get_only_reason(plan.conflicts, b".git", "repository_setting_changed", [Remedy.KEEP_GIT])
    assert conflict.setting_path == b".git/config"
    assert plan.actions == []


def test_plan_with_object_pruned_out_of_band_skips_ref(recorded):
    record_commit(recorded)
    (recorded.path / OLD_COMMIT_LOG).unlink()
    plan = recorded.plan_command("undo")
    get_only_reason(plan.conflicts, BRANCH.encode(), "objects_pruned", [])
    assert list_actions(plan) == [(ActionKind.WRITE, b"file")]


def test_plan_with_purged_pre_images_reports_failures(recorded):
    record_commit(recorded)
    record_seqs = set(recorded.plan_command("undo").undone_record_seqs)
    purge_records(recorded.store, record_seqs, [])
    plan = recorded.plan_command("undo")
    assert plan.actions == []
    assert plan.failures == {
        b"file": reasons.ContentDropped(),
        b".git": reasons.RepositoryContentMissing(BRANCH.encode(), reasons.ContentDropped()),
    }


def test_plan_with_partial_pre_image_and_out_of_band_edit_reports_failure(recorded):
    recorded.write_files({"large": LARGE_TEXT})
    with recorded.record_turn() as agent:
        agent.write_file("large", "agent", offset=0)
    recorded.write_files({"large": "replaced"})
    get_only_reason(recorded.plan_command("undo", force=True).failures, b"large", "content_not_recorded", [])


def test_apply_with_out_of_band_edit_after_planning_reports_conflict(recorded):
    with recorded.record_turn() as agent:
        agent.make_directory("directory")
        agent.write_file("directory/file", "agent")
    report = recorded.run_command("undo", before_apply=lambda: recorded.write_files({"directory/file": "concurrent"}))
    get_only_reason(report.conflicts, b"directory/file", "concurrent_modification", [Remedy.RETRY])
    failure = get_only_reason(report.failures, b"directory", "os_error", [Remedy.RETRY])
    assert failure.error.errno == errno.ENOTEMPTY
    assert recorded.read_files() == {"directory/file": "concurrent"}


def test_apply_with_failed_parent_reports_dependent_paths(recorded):
    recorded.write_files({"directory/file": "old"})
    with recorded.record_turn() as agent:
        agent.remove_entry("directory/file")
        agent.remove_entry("directory")
    report = recorded.run_command("undo", before_apply=lambda: recorded.write_files({"directory": "concurrent"}))
    assert {path: reason.code for path, reason in report.failures.items()} == {
        b"directory": "os_error",
        b"directory/file": "dependency_failed",
    }
    assert recorded.read_files() == {"directory": "concurrent"}


def test_apply_with_missing_blob_reports_store_error(recorded):
    recorded.write_files({"large": LARGE_TEXT})
    with recorded.record_turn() as agent:
        agent.remove_entry("large")
    (action,) = recorded.plan_command("undo").actions
    recorded.store.blobs.get_path(action.target_version.content.base.blob_id).unlink()
    get_only_reason(recorded.run_command("undo").failures, b"large", "store_error", [Remedy.CHECK])
    assert recorded.read_files() == {}


def test_apply_with_refused_xattr_restores_content_and_reports_failure(recorded, monkeypatch):
    def refuse_call(*arguments):
        raise OSError(errno.EPERM, os.strerror(errno.EPERM))

    recorded.write_files({"file": "old"})
    os.setxattr(recorded.path / "file", "user.key", b"value")
    with recorded.record_turn() as agent:
        agent.remove_entry("file")
    monkeypatch.setattr(os, "setxattr", refuse_call)
    failures = recorded.run_command("undo").failures
    assert failures == {b"file": reasons.MetadataNotRestored("extended attributes", errno.EPERM)}
    assert recorded.read_files() == {"file": "old"}


def test_undo_after_forced_redo_returns_overwritten_version(recorded):
    """The example in the docstring of `turnback.restore.planning.commands`."""
    for text in ("one", "two"):
        with recorded.record_turn() as agent:
            agent.write_file("f", text)
    recorded.run_command("undo")
    with recorded.record_step() as user:
        user.write_file("f", "user")
    assert list(recorded.run_command("redo").conflicts) == [b"f"]
    recorded.run_command("redo", force=True)
    assert recorded.read_files() == {"f": "two"}
    recorded.run_command("undo")
    assert recorded.read_files() == {"f": "user"}


def test_rollback_of_one_file_keeps_directory_that_is_still_used(recorded):
    with recorded.record_turn() as agent:
        agent.make_directory("directory")
        agent.write_file("directory/first", "1")
        agent.write_file("directory/second", "2")
    assert recorded.run_command("rollback", 1).deleted == {b"directory/second": False}
    assert recorded.run_command("rollback", 1).deleted == {b"directory/first": False, b"directory": True}
    assert recorded.run_command("rollback", 1) is None


def test_revert_of_invalid_turn_raises_typed_error(recorded):
    with recorded.record_turn("other") as other:
        other.write_file("file", "other")
    with pytest.raises(TurnNotInSessionError, match="turn 1 is not in the history of session agent"):
        recorded.plan_command("revert", 1)
    with pytest.raises(UnknownTurnError, match="there is no turn 2"):
        recorded.plan_command("revert", 2)


def test_reason_codes_are_unique():
    reason_classes = {*reasons.Reason.__subclasses__(), *RefConflict.__subclasses__()} - {RefConflict}
    codes = [reason_class.code for reason_class in reason_classes]
    assert len(codes) == len(set(codes)) > 1


def test_redo_after_undo_of_nested_directory_renames_terminates(recorded):
    recorded.write_files({"a/a/f": "1", "b/g": "2"})
    with recorded.record_turn() as agent:
        agent.rename_entry("a", "b/a")
        agent.rename_entry("b", "a")
        for path in ("a/a/a/f", "a/a/a", "a/a", "a/g", "a"):
            agent.remove_entry(path)
        agent.make_directory("b")
    recorded.run_command("undo")
    assert recorded.read_files() == {"a/a/f": "1", "b/g": "2"}
    recorded.run_command("redo")
    assert list(recorded.path.rglob("*")) == [recorded.path / "b"]


def test_undo_of_directory_that_took_another_directorys_name_has_no_conflict(recorded):
    with recorded.record_turn() as agent:
        agent.make_directory("d")
        agent.make_directory("e")
        agent.modify_attributes("e", lambda path: os.setxattr(path, "user.key", b"1"))
        agent.rename_entry("d", "x")
        agent.rename_entry("e", "d")
    assert recorded.run_command("undo").conflicts == {}
    assert list(recorded.path.iterdir()) == []


def test_plan_with_file_in_place_of_deleted_tree_reports_every_descendant(recorded):
    recorded.write_files({"a/b/f": "old"})
    with recorded.record_turn() as agent:
        for path in ("a/b/f", "a/b", "a"):
            agent.remove_entry(path)
    with recorded.record_step() as user:
        user.write_file("a", "user")
    plan = recorded.plan_command("undo")
    assert (plan.actions, sorted(plan.conflicts)) == ([], [b"a", b"a/b", b"a/b/f"])


def test_renamed_file_stays_if_directory_of_old_name_was_deleted(recorded):
    recorded.write_files({"directory/old": "only copy"})
    with recorded.record_turn() as agent:
        agent.rename_entry("directory/old", "new")
    with recorded.record_step() as user:
        user.remove_entry("directory")
    assert recorded.run_command("undo").conflicts[b"new"].code == "rename_source_conflict"
    assert recorded.read_files() == {"new": "only copy"}
    recorded.run_command("undo", force=True)
    assert recorded.read_files() == {"directory/old": "only copy"}


def test_renamed_file_stays_with_force_if_old_name_is_nonempty_directory(recorded):
    recorded.write_files({"old": "only copy"})
    with recorded.record_turn() as agent:
        agent.rename_entry("old", "new")
    recorded.write_files({"old/foreign": "user"})
    assert recorded.run_command("undo", force=True).conflicts.keys() == {b"old", b"new"}
    assert recorded.read_files() == {"new": "only copy", "old/foreign": "user"}


def test_rollback_of_overlapping_steps_includes_later_writes_of_earlier_step(recorded):
    recorded.write_files({"file": "0"})
    with recorded.record_turn() as earlier:
        earlier.write_file("file", "1")
        with recorded.record_step(Owner("agent", 1)) as later:
            later.write_file("file", "2")
            earlier.write_file("file", "3")
            later.write_file("file", "4")
    for expected_text in "1", "0":
        assert not recorded.run_command("rollback", 1).conflicts
        assert recorded.read_files() == {"file": expected_text}


def test_rollback_omits_database_writes_that_previous_rollback_undid(recorded):
    pages = [f"SQLite format 3\0{number}".ljust(512) for number in range(4)]
    recorded.write_files({"database": pages[0]})
    with recorded.record_turn() as earlier:
        earlier.write_file("database", pages[0])
        with recorded.record_step(Owner("agent", 1)) as later:
            later.write_file("database", pages[1])
            earlier.write_file("database", pages[2])
            later.write_file("database", pages[3])
    for _ in range(2):
        assert not recorded.run_command("rollback", 1).conflicts
        assert recorded.read_files() == {"database": pages[0]}
