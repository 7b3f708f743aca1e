"""The choice of a new workspace's root."""

import pytest

from turnback.client.workspaces import add_workspace
from turnback.workspaces.discovery import find_mount_exclusion, select_workspace
from turnback.workspaces.repositories import get_git_environment
from turnback.workspaces.tool_environment import get_tool_environment


def create_files(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)


@pytest.mark.parametrize(
    ("files", "expected_root"),
    [
        ({}, "a/b/c"),
        ({"a/.git/HEAD": ""}, "a"),
        ({"a/.git/stray": ""}, "a/b/c"),
        ({"a/.jj/repo": ""}, "a"),
        ({"a/.hg/requires": ""}, "a"),
        ({"a/.git/HEAD": "", "a/b/.git/HEAD": ""}, "a/b"),
        ({"a/.git/HEAD": "", "a/b/.git": "gitdir: ../.git/worktrees/b\n"}, "a/b"),
        ({"a/.git/HEAD": "", "a/b/.git": "gitdir: ../.git/modules/b\n"}, "a"),
        ({"a/.git/HEAD": "", "a/b/.git/HEAD": "", "a/.gitmodules": '[submodule "x"]\r\n\tpath = b\r\n'}, "a"),
        (
            {
                "a/.git/HEAD": "",
                "a/b/.git": "",
                "a/b/c/.git": "",
                "a/.gitmodules": "path=b",
                "a/b/.gitmodules": "path=c",
            },
            "a",
        ),
    ],
)
def test_new_workspace_is_root_of_repository_or_superproject(workspace, files, expected_root):
    create_files(workspace.path, {"a/b/c/file": "", **files})
    assert select_workspace(str(workspace.path / "a/b/c")).root == str(workspace.path / expected_root)


def test_repository_in_home_directory_is_not_selected_and_git_gets_a_variable(workspace, monkeypatch):
    monkeypatch.setenv("HOME", str(workspace.path))
    create_files(workspace.path, {".git/HEAD": "", "project/file": ""})
    root = select_workspace(str(workspace.path / "project")).root
    assert (root, find_mount_exclusion(root)) == (str(workspace.path / "project"), None)
    assert find_mount_exclusion(str(workspace.path)) == "your home directory"
    assert get_git_environment(root) == {"GIT_DISCOVERY_ACROSS_FILESYSTEM": "1"}


@pytest.mark.parametrize("added_path", [".", "a/b"])
def test_added_workspace_overrides_repository_root(workspace, added_path):
    create_files(workspace.path, {"a/.git/HEAD": "", "a/b/c/file": ""})
    add_workspace(str(workspace.path / added_path))
    assert select_workspace(str(workspace.path / "a/b/c")).root == str(workspace.path / added_path)


def test_pnpm_store_on_another_disk_than_home_is_passed_unless_project_uses_another(tmp_path, monkeypatch):
    store = tmp_path / ".pnpm-store"
    create_files(tmp_path, {".pnpm-store/v11/index": "", "project/package.json": "{}"})
    monkeypatch.setenv("HOME", str(tmp_path))
    assert get_tool_environment(str(tmp_path / "project")) == {}
    monkeypatch.setenv("HOME", "/proc")
    for store_in_use, expected_variables in ((store, {"pnpm_config_store_dir": str(store)}), ("/configured", {})):
        create_files(tmp_path, {"project/node_modules/.modules.yaml": f"storeDir: {store_in_use}/v11"})
        assert get_tool_environment(str(tmp_path / "project")) == expected_variables
