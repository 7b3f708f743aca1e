"""Real programs work under both captures, and what they did can be undone and redone."""

import contextlib
import io
import json
import os
import sqlite3
import sys
import tarfile
import zipfile

import pytest
import uv
from support.assertions import assert_restore_succeeds
from support.external_tools import get_node_installer_path

pytestmark = pytest.mark.both_captures


@pytest.fixture(autouse=True)
def isolate_home(tmp_path, monkeypatch):
    (home := tmp_path / "user").mkdir()
    (home / ".gitconfig").write_text("[user]\nname = T\nemail = t@example.org\n")
    for name in [name for name in os.environ if name.startswith(("XDG_", "PNPM_", "GIT_"))]:
        monkeypatch.delenv(name)
    # Tools are installed first, with the real home's settings.
    return lambda: monkeypatch.setenv("HOME", str(home))


def assert_undo_and_redo(workspace, script, check_script="true", skip=lambda path: False):
    """Return the output of `script`. `check_script` must succeed after the redo."""
    before = workspace.read_manifest(skip=skip)
    with workspace.mount().turn() as turn:
        output = workspace.run_shell(script)
    after = workspace.read_manifest(skip=skip)
    assert after != before
    for target, expected in ((turn - 1, before), (turn, after)):
        assert_restore_succeeds(workspace, turn=target, session="default", dry_run_first=False)
        assert workspace.read_manifest(skip=skip) == expected
    workspace.run_shell(check_script)
    return output


@pytest.mark.unprivileged
def test_git_workflow_is_undone_and_redone(workspace, isolate_home):
    isolate_home()
    workspace.run_shell(
        "git init -qb main; seq 50 > a; echo out > .gitignore; git add .; git commit -qm 1; touch out loose"
    )
    script = """
        git checkout -qb side; sed -i 1d a; git commit -qam 2; git checkout -q main; echo end >> a; git commit -qam 3
        git rebase -q side; git gc -q --prune=now; git clean -qfdx; git clone -q . nested; git worktree add -q tree side
        git fsck --strict; git log --format=%s"""
    check = "git fsck --strict; git -C nested fsck; git -C tree diff --exit-code"
    assert assert_undo_and_redo(workspace, script, check, lambda path: path.startswith(".git/objects")) == "3\n2\n1\n"


@pytest.mark.unprivileged
@pytest.mark.fuse_only
def test_git_index_stays_fresh_after_mounting(workspace, isolate_home):
    isolate_home()
    workspace.run_shell("git init -q; echo a > a; touch -d yesterday a; git add a")
    assert workspace.mount().run_shell("git diff-files --name-only") == ""  # judges by the index's stat data alone


@pytest.mark.unprivileged
@pytest.mark.fuse_only
def test_sqlite_wal_with_concurrent_writers_is_restored(workspace):
    check = "sqlite3 db 'pragma integrity_check; select count(*) from t'"
    insert = "for i in {1..30}; do sqlite3 -cmd '.timeout 60000' db 'insert into t values (randomblob(30000))'; done"
    workspace.run_shell("sqlite3 db 'pragma journal_mode = wal; create table t (x)'")
    with contextlib.closing(sqlite3.connect(workspace.mount().path / "db", isolation_level=None)) as connection:
        for rows in (61, 122):
            with workspace.turn():
                connection.execute("insert into t values (1)")
                workspace.run_shell(f"{insert} & {insert}; wait $!")
                assert connection.execute("select count(*) from t").fetchone() == (rows,)
        [conflict] = workspace.send_request("restore", turn=1, session="default")["conflicts"]
        assert (conflict["path"], conflict["code"]) == ("db", "file_in_use")
    # Closing the last connection has checkpointed the database, as an outside change.
    assert_restore_succeeds(workspace, turn=1, session="default", force=True, dry_run_first=False)
    assert workspace.run_shell(check) == "ok\n61\n"


@pytest.mark.unprivileged
def test_make_rebuilds_after_restore(workspace):
    (workspace.path / "Makefile").write_text("app: main.o\n\tgcc -o app main.o\n")
    (workspace.path / "main.c").write_text('#include <stdio.h>\nint main() { puts("one"); }\n')
    (workspace.path / ".gitignore").write_text("app\n*.o\n")
    assert assert_undo_and_redo(workspace, "make -s; ./app; make -q", "./app") == "one\n"
    with workspace.turn():
        workspace.run_shell("sed -i s/one/two/ main.c")
    assert workspace.run_turn("make -Bs; ./app | grep two", session="user")
    assert_restore_succeeds(workspace, turn=1, session="default", dry_run_first=False)
    assert workspace.run_shell("make -s; ./app") == "one\n"


@pytest.mark.parametrize("installer", ["pip", "uv"])
@pytest.mark.unprivileged
def test_python_installer_is_undone_and_redone(workspace, tmp_path, isolate_home, installer):
    isolate_home()
    files = {
        "greet.py": "def main(): print('hello')",
        "greet-1.dist-info/METADATA": "Metadata-Version: 2.1\nName: greet\nVersion: 1\n",
        "greet-1.dist-info/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        "greet-1.dist-info/entry_points.txt": "[console_scripts]\ngreet = greet:main\n",
    }
    with zipfile.ZipFile(wheel := tmp_path / "greet-1-py3-none-any.whl", "w") as archive:
        for name, text in files.items():
            archive.writestr(name, text)
        archive.writestr("greet-1.dist-info/RECORD", "".join(f"{name},,\n" for name in files))
    program = uv.find_uv_bin()
    install = {
        "pip": f"{sys.executable} -m venv .venv; .venv/bin/pip install -q --no-index {wheel}",
        "uv": f"{program} venv -qp {sys.executable}; {program} pip install -q --offline -p .venv {wheel}",
    }
    assert assert_undo_and_redo(workspace, f"{install[installer]}; .venv/bin/greet", ".venv/bin/greet") == "hello\n"


def create_node_package(directory, name):
    files = {
        "package.json": json.dumps({"name": name, "version": "1.0.0", "bin": {name: "cli.js"}}),
        "cli.js": f"#!/usr/bin/env node\nconsole.log('{name}')",
    }
    with tarfile.open(path := directory / f"{name}.tgz", "w:gz") as archive:
        for file, text in files.items():
            (member := tarfile.TarInfo(f"package/{file}")).size = len(text)
            archive.addfile(member, io.BytesIO(text.encode()))
    return path


@pytest.mark.network
@pytest.mark.parametrize(
    "manager",
    [pytest.param(name, marks=pytest.mark.unprivileged) for name in ("npm", "pnpm-11")]
    + ["pnpm-9", "pnpm-10", "pnpm-12"],
)
def test_node_installer_is_undone_and_redone(workspace, tmp_path, monkeypatch, isolate_home, manager):
    monkeypatch.setenv("PATH", f"{get_node_installer_path(manager)}:{os.environ['PATH']}")
    monkeypatch.setenv("NO_UPDATE_NOTIFIER", "1")
    monkeypatch.setenv("CI", "1")
    isolate_home()
    add = "npm install --offline --no-audit" if manager == "npm" else "pnpm add --offline"
    (workspace.path / "package.json").write_text('{"private": true}')
    workspace.run_shell(f"{add} {create_node_package(tmp_path, 'first')}; mkdir -p packages/inner")
    script = f"{add} {create_node_package(tmp_path, 'second')} >&2; node_modules/.bin/first; node_modules/.bin/second"
    assert assert_undo_and_redo(workspace, script, "node_modules/.bin/second") == "first\nsecond\n"
    if manager != "npm":
        stores = workspace.run_shell(
            "pnpm store path; cd packages/inner; echo {} > package.json; pnpm store path"
        ).split()
        assert [store.startswith(os.environ["HOME"]) for store in stores] == [True, True], stores


@pytest.mark.parametrize("copy", ["rsync -aHXS --delete ../source/ .", "tar -C ../source -cS --xattrs . | tar -xp"])
@pytest.mark.unprivileged
def test_tree_copy_is_undone_and_redone(workspace, copy):
    workspace.run_shell("""
        mkdir -p d ../source/d/fixed; echo old > a; echo old > d/b; cd ../source
        echo newer > a; ln a d/b; ln -s a link; mkfifo pipe; truncate -s 5M sparse; chmod 555 d/fixed""")
    listing = "find . -mindepth 1 -printf '%p %y %m %n %l %Ts\n' | sort; cat a sparse | cksum"
    assert assert_undo_and_redo(workspace, f"{copy}; {listing}") == workspace.run_shell(f"cd ../source; {listing}")


@pytest.mark.unprivileged
def test_bubblewrap_writes_are_undone_and_redone(workspace):
    workspace.run_shell("mkdir guarded; echo old > f")
    sandbox = 'bwrap --unshare-all --ro-bind / / --bind "$PWD" "$PWD" --ro-bind guarded "$PWD/guarded" --chdir "$PWD"'
    assert assert_undo_and_redo(workspace, f"{sandbox} sh -c 'echo new > f; cat f; ! touch guarded/f'") == "new\n"
