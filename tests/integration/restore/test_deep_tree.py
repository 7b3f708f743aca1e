"""A tree that is deeper than Python's recursion limit, with paths longer than PATH_MAX, is recorded and restored."""

import pytest
from support.assertions import assert_restore_succeeds

DEPTH = 1100
DEEP_DIRECTORY = "deep/" * DEPTH


def list_tree(workspace):
    return workspace.run_shell(r"find . -printf '%d %y %f\n' -type f -execdir cat {} +")


@pytest.mark.parametrize("script", ["mv deep moved; rm -rf moved", "find . -type f -execdir sed -i s/old/new/ {} +"])
def test_deep_tree_is_restored_and_watchers_are_notified(workspace, script):
    workspace.run_shell(f"mkdir -p {DEEP_DIRECTORY}; find . -empty -execdir sh -c 'echo old >$0/file' {{}} ';'")
    try:
        original_listing = list_tree(workspace.mount())
        workspace.run_turn(script)
        assert list_tree(workspace) != original_listing
        assert_restore_succeeds(workspace, "undo", dry_run_first=False)
        assert list_tree(workspace) == original_listing
        assert "WARNING" not in workspace.read_daemon_log()
    finally:  # pytest's own clean-up fails at this depth
        workspace.run_shell(f"cd {workspace.backing_path}; rm -rf deep moved")
