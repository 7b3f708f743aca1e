"""Finding a moment, a file and a line: steps, file history, blame, checkpoints and runs as one history."""

import re
import shlex
import uuid

import pytest
from support.assertions import assert_one_line_error

from turnback import api

pytestmark = pytest.mark.any_capture

MOUNT_STATES = pytest.mark.parametrize("is_mounted", [True, False], ids=["mounted", "unmounted"])


def run_steps(workspace, *scripts, session="agent", label=""):
    """Run one turn with a tool call for each script."""
    identity = {"session": session, "marker": f"TURNBACK_SESSION={session}"}
    workspace.send_request("turn_begin", label=label, **identity)
    for script in scripts:
        workspace.send_request("call_begin", tool="Bash", summary=script, **identity)
        workspace.run_shell(script, session)
        workspace.send_request("call_end", session=session)
    workspace.send_request("turn_end", session=session)


def list_changes(workspace, *paths):
    changes = workspace.run_cli_json("log", *paths)["changes"]
    return [(change["step"], change["kind"], change["path"]) for change in changes]


def list_blamed_steps(workspace, path):
    return [line["step"] for line in workspace.run_cli_json("blame", path)["lines"]]


@MOUNT_STATES
def test_steps_are_listed_and_usable_as_turns(workspace, is_mounted):
    workspace.populate_and_mount("echo 0 > a; echo 0 > b")
    run_steps(workspace, "echo 1 > a", "cat a; touch tmp; rm tmp", "rm b", "echo 2 > a")
    if not is_mounted:
        workspace.unmount()
    [turn] = workspace.run_cli_json("log", "--steps")["turns"]
    steps = [(step["id"], step["tool"], step["summary"]) for step in turn["steps"]]
    assert steps == [("1.1", "Bash", "echo 1 > a"), ("1.2", "Bash", "rm b"), ("1.3", "Bash", "echo 2 > a")]
    assert re.search(r"1\.2 .* Bash .*-1 +rm b", workspace.run_cli("log", "--steps").stdout)
    assert workspace.run_cli("show", "1.1", "a").stdout == "1\n"
    assert workspace.run_cli("diff", "1.3").stdout.endswith("-1\n+2\n")
    assert [change["path"] for change in workspace.run_cli_json("diff", "1.1..1.2", "--stat")["changes"]] == ["b"]
    for arguments, expected in [
        (["restore", "--before", "1.2"], {"a": "1", "b": "0"}),
        (["restore", "1.2"], {"a": "1"}),
        (["restore", "1"], {"a": "2"}),
        (["revert", "1.2"], {"a": "2", "b": "0"}),
        (["restore", "--before", "1"], {"a": "0", "b": "0"}),
    ]:
        workspace.run_cli(*arguments)
        assert workspace.read_text_files() == expected, arguments


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["restore", "1.2"], "its last is 1.1"),
        (["restore", "1.0"], "its last is 1.1"),
        (["show", "@999", "a"], "no step @999"),
        (["restore", "missing"], "no turn, step or checkpoint"),
        (["diff", "missing.."], "no turn, step or checkpoint"),
        (["revert", "saved"], "turnback restore saved"),
        (["checkpoint", "saved"], "exists"),
        (["checkpoint", "3.2"], "cannot name a checkpoint"),
        (["checkpoint", "a..b"], "cannot name a checkpoint"),
        (["checkpoint", "--delete", "missing"], "no turn, step or checkpoint"),
        (["log", "missing"], "no history"),
        (["blame", "missing"], "does not exist"),
        (["blame", "binary"], "is binary"),
    ],
)
def test_unusable_name_gives_one_line_error(workspace, arguments, expected):
    workspace.populate_and_mount(r"printf '\0' > binary")
    run_steps(workspace, "echo 1 > a")
    workspace.send_request("checkpoint", name="saved")
    assert expected in assert_one_line_error(workspace.run_cli(*arguments, expected_status=1))


@MOUNT_STATES
def test_path_log_follows_renames_and_each_printed_command_works(workspace, is_mounted):
    workspace.populate_and_mount("mkdir d; echo 0 > d/a; echo 0 > other")
    run_steps(workspace, "sed -i s/0/1/ d/a other", "mv d/a d/b", "mv d 'e e'")
    workspace.run_shell("echo 2 > 'e e/b'")
    run_steps(workspace, "rm 'e e/b'")
    workspace.run_cli("undo")
    if not is_mounted:
        workspace.unmount()
    assert list_changes(workspace, "e e/b") == [
        ("1.1", "modified", "d/a"),
        ("1.2", "renamed", "d/b"),
        ("1.3", "renamed", "e e"),
        (None, "modified", "e e/b"),
        ("2.1", "deleted", "e e/b"),
        (None, "added", "e e/b"),
    ]
    changes = workspace.run_cli_json("log", "e e/b")["changes"]
    assert [change["session"] for change in changes[2:4]] == ["agent", None]
    assert changes[-1]["restore"] == "undo"
    assert len(workspace.run_cli_json("log", "e e", "-n", 2)["changes"]) == 2

    commands = [shlex.split(command) for command in re.findall("`(.*)`", workspace.run_cli("log", "e e/b").stdout)]
    restored_texts = []
    for command in commands:
        workspace.run_cli(*command[3:])
        restored_texts.append((workspace.path / command[-1]).read_text())
    assert restored_texts == ["2\n"] * 3 + ["1\n"] * 4 + ["0\n"]


def test_path_log_of_large_file_saved_by_rename_omits_temporary_file(workspace):
    workspace.populate_and_mount("seq 400000 > large")
    run_steps(workspace, "sed -i 1d large", "mv large moved")
    assert list_changes(workspace, "moved") == [("1.1", "modified", "large"), ("1.2", "renamed", "moved")]


def test_path_log_of_long_paths_with_one_prefix_keeps_them_apart(workspace):
    directory = "/".join(["d" * 200] * 3)
    workspace.populate_and_mount(f"mkdir -p {directory}")
    run_steps(workspace, f"touch {directory}/a", f"touch {directory}/b")
    assert list_changes(workspace, f"{directory}/b") == [("1.2", "added", f"{directory}/b")]
    assert len(list_changes(workspace, directory)) == len(list_changes(workspace, ".")) == 2


def test_log_lists_outside_changes(workspace):
    workspace.populate_and_mount("echo 0 > notes")
    workspace.run_shell("rm notes")
    [line] = workspace.run_cli("log").stdout.splitlines()
    assert re.search(r"\(outside\) .*-1 +notes", line)
    workspace.run_cli("revert", line.split()[0])
    assert workspace.read_text_files() == {"notes": "0"}


def test_log_fits_80_columns_and_short_session_names_are_accepted(workspace):
    workspace.mount()
    prefix = str(uuid.UUID(int=1))[:12]
    for index in range(2):
        run_steps(workspace, f"touch {index} # {'y' * 200}", session=f"{prefix}{index}-{'0' * 20}", label="x" * 200)
    lines = workspace.run_cli("log", "--steps").stdout.splitlines()
    assert max(map(len, lines)) == 80
    assert f" {prefix}0 " in lines[2]
    assert "ambiguous" in assert_one_line_error(workspace.run_cli("undo", "--session", prefix, expected_status=1))
    workspace.run_cli("undo", "--session", f"{prefix}0")
    assert list(workspace.read_text_files()) == ["1"]
    run_steps(workspace, f"touch {workspace.path}/2", "touch 3", label="宽" * 100)
    workspace.run_cli("restore", "--before", "3.2")
    workspace.run_cli("redo")
    table = workspace.run_cli("log", "--steps").stdout
    assert max(len(line) + line.count("宽") for line in table.splitlines()) == 80
    assert " touch 2\n" in table


def test_file_history_command_for_renamed_parent_preserves_siblings(workspace):
    workspace.populate_and_mount("mkdir d; echo 0 > d/a; echo 0 > d/b")
    run_steps(workspace, "mv d e", "echo 1 > e/a; echo 1 > e/b")
    command = re.findall(r"`turnback (.*)`", workspace.run_cli("log", "e/a").stdout)[-1]
    workspace.run_cli(*shlex.split(command))
    assert workspace.read_text_files() == {"e/a": "0", "e/b": "1"}


def test_restores_to_checkpoint_across_directory_rename_do_not_conflict(workspace):
    workspace.populate_and_mount("mkdir d; echo 0 > d/a")
    run_steps(workspace, "touch b", "mv d e", "echo 1 > e/a")
    workspace.run_cli("checkpoint", "good")
    for point in "1.1", "good", "good", "1.1":
        workspace.run_cli("restore", point)
        assert workspace.read_text_files() == ({"b": "", "e/a": "1"} if point == "good" else {"b": "", "d/a": "0"})


def test_patch_with_only_conflicts_is_not_reported_as_dry_run(workspace):
    workspace.mount()
    run_steps(workspace, "echo 1 > a")
    workspace.run_shell("echo mine > a")
    assert workspace.run_cli("undo", "--patch", expected_status=3).stdout.startswith("Could not")


@MOUNT_STATES
def test_blame_follows_renames_and_restores(workspace, is_mounted):
    workspace.populate_and_mount("mkdir d; seq 5 > d/a")
    run_steps(workspace, "sed -i s/1/one/ d/a", "mv d/a d/b; sed -i s/2/two/ d/b", label="spell it")
    workspace.run_shell("sed -i s/3/three/ d/b")
    run_steps(workspace, "mv d e", "echo six >> e/b", label="add six")
    run_steps(workspace, "echo ruined > e/b")
    workspace.run_cli("undo")
    if not is_mounted:
        workspace.unmount()
    (workspace.backing_path / "e/b").write_text("one\ntwo\nthree\nfour\n5\nsix\n")
    assert list_blamed_steps(workspace, "e/b") == ["1.1", "1.2", None, None, None, "2.2"]
    lines = workspace.run_cli("blame", "e/b").stdout.splitlines()
    assert [lines[0].split(), lines[2].split()] == [["1.1", "spell", "it", "1)", "one"], ["-", "3)", "three"]]


def test_blame_after_purge_attributes_no_line_wrongly(workspace):
    workspace.populate_and_mount("echo 0 > a")
    run_steps(workspace, "echo 1 >> a", "echo 2 >> a")
    workspace.run_cli("purge", "a")
    run_steps(workspace, "echo 3 >> a")
    assert list_blamed_steps(workspace, "a") == [None, None, None, "2.1"]


@MOUNT_STATES
def test_checkpoint_covers_every_session_but_not_outside_changes(workspace, is_mounted):
    workspace.populate_and_mount("echo 0 > a")
    run_steps(workspace, "echo 1 > a")
    if not is_mounted:
        workspace.unmount()
    workspace.run_cli("checkpoint", "v1.0-good")
    workspace.mount()
    run_steps(workspace, "echo 2 > a")
    workspace.run_shell("echo mine > mine")
    run_steps(workspace, "echo 3 > a; touch b", session="other")
    if not is_mounted:
        workspace.unmount()
    assert [entry["name"] for entry in workspace.run_cli_json("checkpoint", "--list")["checkpoints"]] == ["v1.0-good"]
    for argument in "v1.0-good..", "v1.0-good":
        assert [change["path"] for change in workspace.run_cli_json("diff", argument, "--stat")["changes"]] == [
            "a",
            "b",
        ]
    assert workspace.run_cli("show", "v1.0-good", "a").stdout == "1\n"
    workspace.run_cli("restore", "v1.0-good")
    assert workspace.read_text_files() == {"a": "1", "mine": "mine"}
    workspace.run_cli("redo")
    assert workspace.read_text_files() == {"a": "3", "b": "", "mine": "mine"}
    assert workspace.run_cli_json("checkpoint", "--delete", "v1.0-good")["checkpoints"] == []


def test_checkpoint_inside_open_turn_splits_it(workspace):
    workspace.mount()
    with workspace.turn():
        workspace.run_shell("echo 1 > a")
        workspace.run_cli("checkpoint", "middle")
        workspace.run_shell("echo 2 > a")
    workspace.run_cli("restore", "middle")
    assert workspace.read_text_files() == {"a": "1"}


def test_unnamed_sequential_runs_are_one_history(workspace):
    workspace.mount()
    for number in 1, 2, 3:
        workspace.run_cli("run", "--", "sh", "-c", f"echo {number} > a")
    assert workspace.run_cli("diff", "1..").stdout.endswith("-1\n+3\n")
    for turn in 1, 3, 2:
        workspace.run_cli("restore", turn)
        assert workspace.read_text_files() == {"a": str(turn)}


def test_later_changes_of_other_sessions_are_named_with_all_sessions(workspace):
    workspace.mount()
    run_steps(workspace, "echo 1 > a", session="first")
    run_steps(workspace, "echo 2 > a", session="second")
    workspace.run_shell("echo mine > mine")
    for message in workspace.run_cli("restore", 1).stdout, workspace.run_cli("diff", "1..").stderr:
        assert "second" in message
        assert "--all-sessions" in message
    assert workspace.run_cli("diff", "1..", "--all-sessions").stdout.endswith("-1\n+2\n")
    assert "--all-sessions" not in workspace.run_cli("restore", 1, "--all-sessions").stdout
    assert workspace.read_text_files() == {"a": "1", "mine": "mine"}
    assert "--all-sessions" not in workspace.run_cli("restore", 1).stdout


def test_api_has_steps_file_history_blame_and_checkpoints(workspace):
    with api.Workspace.mount(workspace.path) as mounted:
        session = mounted.session()
        with session.turn("write"):
            for text in "1\n", "1\n2\n":
                with session.step(tool="write", summary="a"):
                    (mounted.path / "a").write_text(text)
        mounted.checkpoint("both")
        assert [(step.id, step.tool) for step in session.log(steps=True).turns[0].steps] == [
            ("1.1", "write"),
            ("1.2", "write"),
        ]
        assert [(change.step, change.kind) for change in mounted.path_log("a")] == [
            ("1.1", "added"),
            ("1.2", "modified"),
        ]
        assert [(line.step, line.prompt) for line in mounted.blame("a")] == [("1.1", "write"), ("1.2", "write")]
        assert session.restore("1.2", before=True).written == ["a"]
        assert mounted.restore("both").written == ["a"]
        assert mounted.show("1.1", "a") == b"1\n"
        assert [checkpoint.name for checkpoint in mounted.list_checkpoints()] == ["both"]
        session.end()
        mounted.delete_checkpoint("both")
        assert mounted.list_checkpoints() == []
