"""restore, undo, redo, revert, rollback, diff and show, with a single session."""

import os
import shutil
import subprocess
import sys
import sysconfig
import threading

import pytest
from support.assertions import assert_restore_succeeds, restore_and_get_conflict_codes, restore_and_get_conflicts
from support.manifest import read_manifest
from support.polling import wait_until
from support.workspace import GIT_PRELUDE

from turnback.store.errors import TurnbackError

pytestmark = pytest.mark.both_captures

MUTATION_SCRIPTS = {
    "shell edits": f"sed -i s/a/x/ a; cat >new <<E\nhi\nE\n{sys.executable} -c \"open('b', 'a').write('more')\"",
    "delete a tree": "rm -rf d empty",
    "rename": "mv a c",
    "rename over": "mv a b",
    "swap": "mv a t; mv b a; mv t b",
    "swap directories": "mv d t; mv empty d; mv t empty",
    "rename a directory, edit a child": "mv d e; echo x >>e/f; mkdir d; echo y >d/f",
    "rename a directory over an empty one": "mv -T d empty",
    "move a directory below its child": "mv d/sub s; mv d s/d",
    "file to directory, directory to file": "rm a; mkdir a; echo x >a/f; rm -r d; echo y >d",
    "delete files with restrictive modes": "rm -rf secret private readonly",
    "modes only": "chmod 777 secret; chmod 500 d; chmod +x a",
    "mode of the root": "chmod 700 .; touch new",
    "links": "rm hardlink; ln a hardlink; ln -sfn b symlink; echo x >>d/f",
    "write through a hard link": "echo x >>hardlink",
    "directory to symlink": "rm -r d; ln -s empty d",
}


@pytest.mark.slow
@pytest.mark.fuse_only
def test_restore_of_standard_library_tree_reaches_each_boundary(workspace):
    excluded = shutil.ignore_patterns("site-packages", "__pycache__", "test", "config-*", "lib-dynload")
    shutil.copytree(sysconfig.get_path("stdlib"), workspace.path / "lib", ignore=excluded, symlinks=True)
    workspace.populate_and_mount(
        "echo .venv >.gitignore; git init -q; git add .; git commit -qm one; echo user >untracked"
    )

    def read_manifest_without_index():
        # Read-only git commands rewrite the index to refresh its stat data.
        return workspace.read_manifest(skip=lambda path: path == ".git/index")

    manifests = [read_manifest_without_index()]
    for script in (
        f"sed -i s/import/IMPORT/ lib/*.py; {sys.executable} -m venv --without-pip .venv",
        "mv lib/email lib/mail; echo '# moved' >>lib/mail/utils.py; git status >/dev/null",
        "git clean -qfdx; rm -rf lib .git",
    ):
        workspace.run_turn(GIT_PRELUDE + script)
        manifests.append(read_manifest_without_index())
    for turn in (2, 1, 0, 3, 1, 3, 0):
        assert_restore_succeeds(workspace, turn=turn)
        assert read_manifest_without_index() == manifests[turn]
    assert workspace.run_shell(GIT_PRELUDE + "git fsck; git status --short") == "?? untracked\n"


def test_undo_and_redo_reverse_each_kind_of_mutation(workspace):
    before = workspace.populate_and_mount(
        """echo a >a; echo b >b; mkdir -p d/sub empty; echo f >d/f; ln d/f hardlink; ln -s a symlink
        echo s >secret; chmod 600 secret; mkdir -m 700 private; echo r >readonly; chmod 444 readonly"""
    )
    for description, script in MUTATION_SCRIPTS.items():
        workspace.run_turn(script)
        after = workspace.read_manifest()
        for operation, expected in (("undo", before), ("redo", after), ("undo", before)):
            assert_restore_succeeds(workspace, operation)
            assert workspace.read_manifest() == expected, (description, operation)


def test_restore_with_special_characters_and_long_paths_preserves_bytes(workspace):
    deep_directory = b"/".join([b"x" * 200] * 15)
    paths = ["日本語".encode(), b"new\nline", b"-rf", b"\xff\xfe", b" ", b'q"\\*', b"n" * 255, deep_directory + b"/f"]
    root = os.fsencode(workspace.path) + b"/"
    os.makedirs(root + deep_directory)

    def write_files(content):
        for path in paths:
            with open(root + path, "wb") as file:
                file.write(content)

    write_files(b"\xef\xbb\xbfone\r\ntwo\r\n\0\xff")
    before = workspace.populate_and_mount()
    with workspace.turn():
        workspace.call_recorded(write_files, b"changed")
    after = workspace.read_manifest()
    workspace.run_turn("find . -mindepth 1 -delete", "default")
    assert_restore_succeeds(workspace, turn=1)
    assert workspace.read_manifest() == after
    result = workspace.run_cli_json("restore", "start")
    assert sorted(map(os.fsencode, result["written"])) == sorted(paths)
    assert workspace.read_manifest() == before


def test_turn_includes_concurrent_writers_that_start_at_its_boundary(workspace):
    workspace.mount()
    turn = workspace.run_turn("for w in $(seq 8); do (for n in $(seq 10); do echo x >$w-$n; done) & done; wait")
    assert len(workspace.get_change_kinds(turn)) == 80
    assert_restore_succeeds(workspace, "undo")
    assert workspace.read_manifest() == {}


def test_undo_without_git_on_path_succeeds(workspace, tmp_path):
    workspace.run_shell("echo a >a")
    bin_directory = tmp_path / "bin"
    bin_directory.mkdir()
    (bin_directory / "fusermount3").symlink_to(shutil.which("fusermount3"))
    env = workspace.env | {"PATH": str(bin_directory)}
    workspace.run_cli("run", "--", shutil.which("rm"), "a", env=env)
    workspace.run_cli("undo", env=env)
    assert workspace.read_text_files() == {"a": "a"}


def test_undo_never_modifies_paths_outside_workspace(workspace, tmp_path):
    workspace.run_shell("mkdir ../sibling d; echo old >../sibling/f; echo user >d/f; ln -s ../sibling out")
    process = workspace.run_cli("run", "--", "sh", "-c", "echo new >out/f; echo new >../sibling/g; rm d/f")
    assert "nothing outside it is recorded" in process.stderr
    workspace.run_shell("rmdir d; ln -s ../sibling d")
    assert restore_and_get_conflict_codes(workspace, "undo") == {"d/f": "parent_directory_changed"}
    assert_restore_succeeds(workspace, "undo", force=True)
    assert workspace.read_text_files() == {"d/f": "user"}
    assert [path.read_text() for path in (tmp_path / "sibling").iterdir()] == ["new\n"] * 2


def test_turns_after_restore_stay_reachable_and_keep_their_numbers(workspace):
    workspace.mount()
    for turn in (1, 2, 3):
        workspace.run_turn(f"echo {turn} >f")
    for turn in (3, 1, 3, 2):
        assert_restore_succeeds(workspace, turn=turn)
        assert workspace.read_text_files() == {"f": str(turn)}
    assert workspace.run_turn("echo 4 >f; echo 4 >g") == 4
    assert_restore_succeeds(workspace, turn=3)
    assert workspace.read_text_files() == {"f": "3"}
    log = workspace.send_request("log")
    assert [entry["undone"] for entry in log["turns"]] == [False, False, False, True]
    assert [entry["command"] for entry in log["restores"]] == ["restore 1", "restore 3", "restore 2", "restore 3"]


def test_undo_and_redo_stacks_skip_empty_turns_and_persist_across_remounts(workspace):
    workspace.populate_and_mount("echo 0 >f")
    for script in ("echo 1 >f", "cat f", "echo 2 >f", "touch t; rm t", "echo 3 >f"):
        workspace.run_turn(script)

    def run_operations(*operations):
        """Return the concatenation of the content of `f` after each operation."""
        contents = []
        for operation in operations:
            assert_restore_succeeds(workspace, operation)
            contents.append(workspace.read_text_files()["f"])
        return "".join(contents)

    assert run_operations("undo", "undo", "redo", "undo", "undo", "undo") == "212100"
    workspace.unmount()
    assert run_operations("redo") == "1"
    workspace.mount()
    assert run_operations("redo", "redo", "redo", "undo") == "2332"
    workspace.run_turn("echo 4 >f")
    assert run_operations("redo", "undo", "undo", "redo", "redo") == "42124"


def test_undo_after_restore_continues_from_restored_turn(workspace):
    workspace.populate_and_mount("echo 0 >f")
    for turn in (1, 2, 3):
        workspace.run_turn(f"echo {turn} >f")
    assert_restore_succeeds(workspace, turn=1)
    assert_restore_succeeds(workspace, turn=2)
    for expected in ("1", "0"):
        assert_restore_succeeds(workspace, "undo")
        assert workspace.read_text_files() == {"f": expected}


def test_revert_preserves_later_turns(workspace):
    workspace.populate_and_mount("seq 9 >f")
    workspace.run_turn("sed -i s/1/one/ f; touch a")
    workspace.run_turn("sed -i s/9/nine/ f; touch b")
    assert "in turn 2" in restore_and_get_conflicts(workspace, "revert", turn=1)["f"]
    assert_restore_succeeds(workspace, "revert", turn=1, merge=True)
    assert workspace.read_text_files() == {"b": "", "f": "1\n2\n3\n4\n5\n6\n7\n8\nnine"}
    assert_restore_succeeds(workspace, "revert", turn=1)


def test_restore_with_paths_modifies_only_those_paths(workspace):
    before = workspace.populate_and_mount("mkdir d e; echo 0 | tee a b d/f d/g e/f e/g")
    workspace.run_turn("echo 1 | tee a b; rm -r d; mv e moved; mkdir new; echo 1 | tee new/f new/g")
    expected = workspace.read_text_files() | {"a": "0", "d/f": "0", "e/g": "0"}
    del expected["new/f"]
    assert_restore_succeeds(workspace, turn=0, paths=["a", "d/f", "e/g", "new/f"])
    assert workspace.read_text_files() == expected
    with pytest.raises(TurnbackError, match="not inside the workspace") as raised:
        workspace.send_request("restore", turn=0, paths=["../a"])
    assert raised.value.code == "bad_request"
    assert_restore_succeeds(workspace, turn=0)
    assert workspace.read_manifest() == before


def test_undo_after_partial_revert_restores_remaining_paths(workspace):
    before = workspace.populate_and_mount("mkdir d; echo 0 | tee a b d/f d/g")
    workspace.run_turn("echo 1 | tee a b; rm -r d")
    assert_restore_succeeds(workspace, "revert", turn=1, paths=["a", "d/f"])
    assert_restore_succeeds(workspace, "undo")
    assert workspace.read_manifest() == before


def test_rollback_reverses_one_path_of_one_step_per_count(workspace):
    workspace.populate_and_mount("echo 0 >a; mkdir d; echo 0 >d/f")
    with workspace.turn():
        for script in ("echo 1 >a; echo 2 >a", "mkdir -p n/m; echo 1 >n/m/b; echo 3 >a", "mv d e"):
            workspace.send_request("call_begin")
            workspace.run_shell(script)
            workspace.send_request("call_end")
    for expected in ({"a": "3", "n/m/b": "1"}, {"a": "2", "n/m/b": "1"}, {"a": "2"}):
        assert workspace.send_request("rollback")["mutations"] == 1
        assert workspace.read_text_files() == expected | {"d/f": "0"}
    assert not (workspace.path / "n").exists()
    assert_restore_succeeds(workspace, "redo")
    assert workspace.send_request("rollback", count=9)["mutations"] == 2
    assert workspace.read_text_files() == {"a": "0", "d/f": "0"}
    assert workspace.send_request("rollback")["summary"] is None


@pytest.mark.parametrize("initial_bytes", [0, 2 << 20])
def test_restore_with_concurrent_appender_loses_no_append(workspace, initial_bytes):
    workspace.populate_and_mount(f"head -c {initial_bytes} /dev/zero >log")
    workspace.run_turn("echo agent >>log; for n in $(seq 50); do echo $n >f$n; done")
    appended_lines = []
    stop_event = threading.Event()

    def append_lines():
        while not stop_event.is_set():
            line = b"%d\n" % len(appended_lines)
            with open(workspace.path / "log", "ab") as file:
                file.write(line)
            appended_lines.append(line)

    def wait_for_append():
        line_count = len(appended_lines)
        wait_until(lambda: len(appended_lines) > line_count)

    writer = threading.Thread(target=append_lines)
    writer.start()
    try:
        for operation in ("undo", "redo") * 3:
            wait_for_append()
            assert workspace.send_request(operation, session="agent")["failed"] == []
    finally:
        stop_event.set()
        writer.join()
    assert (workspace.path / "log").read_bytes() == bytes(initial_bytes) + b"agent\n" + b"".join(appended_lines)


@pytest.mark.parametrize(("target", "ignore_pattern"), [("out", "out"), ("out", "nothing"), ("../out", "nothing")])
@pytest.mark.parametrize(
    "edit_script", ["echo new >src/in", "mv src old; mkdir src; echo new >src/in", "mv src/in x; echo new >src/in"]
)
def test_make_after_restore_rebuilds_stale_target(workspace, target, ignore_pattern, edit_script):
    (workspace.path / "Makefile").write_text(f"{target}: src/in\n\tcp src/in {target}\n")
    build_script = f"sleep 0.02; make -s; cat {target}; sleep 0.02"  # timestamps come from the kernel's coarse clock
    workspace.populate_and_mount(f"echo {ignore_pattern} >.gitignore; mkdir src; echo old >src/in; {build_script}")
    workspace.run_turn(f"{edit_script}; {build_script}" if target == "out" else edit_script)
    assert workspace.run_shell(build_script) == "new\n"
    for operation, expected in (("undo", "old\n"), ("redo", "new\n")):
        workspace.send_request(operation)
        assert workspace.run_shell(build_script) == expected


def test_undo_restores_mtime_of_ignored_files_only(workspace):
    workspace.populate_and_mount("echo '*.o' >.gitignore; touch -d 2001-01-01 a.c a.o")
    original_mtime_ns = (workspace.path / "a.o").stat().st_mtime_ns
    workspace.run_turn("echo x | tee a.c a.o")
    assert_restore_succeeds(workspace, "undo")
    assert (workspace.path / "a.o").stat().st_mtime_ns == original_mtime_ns
    assert (workspace.path / "a.c").stat().st_mtime_ns > original_mtime_ns


def test_diff_output_applies_with_git_in_both_directions(workspace, tmp_path):
    before = workspace.populate_and_mount(
        r"""seq 50 >long; printf 'a\r\nb\r\n' >crlf; printf x >no_newline; printf '\0\1' >binary; touch empty deleted
        mkdir d; echo f >d/f; ln -s long link; echo x | tee 'sp ace' $'t\tab' $'\xff' 日本 script retyped"""
    )
    copy_directory = tmp_path / "copy"
    workspace.run_shell(f"cp -a . {copy_directory}")
    workspace.run_turn(
        r"""sed -i '1d; 20s/$/x/; 25d; 50a end' long; printf 'a\r\nc\r\n' >crlf; printf y >no_newline
        printf '\0' >binary; echo x >empty; rm deleted; touch added; mv d e; echo g >>e/f; ln -sf crlf link
        chmod +x script; ln -sf long retyped; echo y | tee 'sp ace' $'t\tab' $'\xff' 日本"""
    )
    after = workspace.read_manifest()
    workspace.run_turn("rm -r ./*")
    patch = workspace.run_cli("diff", 1, text=False, errors=None).stdout
    for options, expected in (([], after), (["-R"], before)):
        subprocess.run(["git", "apply", *options], input=patch, cwd=copy_directory, check=True, capture_output=True)
        assert read_manifest(copy_directory) == expected


def test_show_follows_path_through_renames_and_partial_writes(workspace):
    workspace.populate_and_mount("mkdir d; seq 300000 >d/large; echo 0 >d/f")
    original_text = (workspace.path / "d/large").read_text()
    workspace.run_turn("echo 1 >d/f; printf X | dd of=d/large conv=notrunc status=none")
    workspace.run_turn("mv d e; echo end >>e/large; mkdir d; echo 2 >d/f")
    workspace.run_turn("rm -r d e")
    assert [workspace.run_cli("show", turn, "d/f").stdout for turn in (0, 1, 2)] == ["0\n", "1\n", "2\n"]
    assert workspace.run_cli("show", 0, "d/large").stdout == original_text
    assert workspace.run_cli("show", 2, "e/large").stdout == f"X{original_text[1:]}end\n"
    assert "absent" in workspace.run_cli("show", 3, "d/f", expected_status=1).stderr
    assert "a directory" in workspace.run_cli("show", 1, "d", expected_status=1).stderr
