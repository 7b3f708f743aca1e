"""A file that is trashed on the mount reaches the home trash."""

import os

import pytest
from support.assertions import assert_restore_succeeds
from support.polling import wait_until


@pytest.fixture
def home_trash(tmp_path, monkeypatch):
    (tmp_path / "user").mkdir()
    monkeypatch.setenv("HOME", str(tmp_path / "user"))
    monkeypatch.setenv("GIO_USE_VFS", "local")
    monkeypatch.delenv("XDG_DATA_HOME", raising=False)
    return tmp_path / "user/.local/share/Trash"


@pytest.mark.unprivileged
def test_trashed_files_reach_home_trash_and_are_undone(workspace, home_trash):
    before = workspace.populate_and_mount("""
        git init -q; echo /.env > .gitignore; echo secret > .env; mkdir -p 'a b/c'; ln -s .. 'a b/link'
        head -c 2000000 /dev/urandom > 'a b/c/large'; mkfifo 'a b/pipe'; mkdir d; echo other > d/.env""")
    with workspace.turn():
        status = workspace.run_shell("gio trash .env 'a b' d/.env; GIT_OPTIONAL_LOCKS=0 git status --porcelain -uall")
    assert status == "?? .gitignore\n"
    assert sorted(os.listdir(workspace.path)) == [".git", ".gitignore", "d"]
    assert not any("Trash" in path for path in workspace.get_change_kinds(1))
    assert (home_trash / "files/.env").read_text() == "secret\n"
    assert len(os.listdir(home_trash / "files")) == 3
    assert f"Path={workspace.path}/a%20b\n" in (home_trash / "info/a b.trashinfo").read_text()
    assert_restore_succeeds(workspace, turn=0, session="default")
    assert workspace.read_manifest() == before


def test_trash_outside_a_turn_is_forwarded_when_idle_or_on_unmount(workspace, home_trash):
    workspace.populate_and_mount("touch a b")
    workspace.run_shell("gio trash a")
    wait_until(lambda: os.listdir(workspace.path) == ["b"])
    workspace.run_shell("gio trash b")
    workspace.unmount()
    assert (os.listdir(workspace.path), sorted(os.listdir(home_trash / "files"))) == ([], ["a", "b"])
