"""The formatters that the command line, the terminal UI, the MCP server and dsh share."""

import pytest

from turnback.formatting.chat import collapse_paths, format_patch_for_model, format_patch_for_user, truncate_entries
from turnback.formatting.patch import PatchLineKind, classify_patch_lines
from turnback.formatting.path_list import PathRow, format_counts, get_top_level_name, group_rows
from turnback.formatting.units import format_size

ROWS = [
    PathRow("modified", "src/main.py", None),
    PathRow("added", "src/deps/a", "src/deps"),
    PathRow("added", "src/deps/b", "src/deps"),
    PathRow("deleted", "src/deps/c", "src/deps"),
    PathRow("added", ".git/HEAD", ".git"),
    PathRow("added", ".git/index", ".git"),
]


def format_groups(groups):
    return [f"{group.kind} {''.join(group.format_label())}" for group in groups]


def test_group_rows_collapses_ignored_trees():
    assert format_groups(group_rows(ROWS)) == [
        "added .git/ (2 paths)",
        "modified src/deps/ (3 ignored paths)",
        "modified src/main.py",
    ]


def test_group_rows_split_by_kind_shows_single_path_in_full():
    assert format_groups(group_rows(ROWS[1:4], split_by_kind=True)) == [
        "added src/deps/ (2 ignored paths)",
        "deleted src/deps/c",
    ]


def test_group_rows_by_top_level_name_is_not_marked_ignored():
    assert format_groups(group_rows(ROWS[:4], get_top_level_name)) == ["modified src/ (4 paths)"]


def test_format_counts_lists_kinds_in_fixed_order():
    assert format_counts(ROWS) == "4 added, 1 modified, 1 deleted"


def test_collapse_paths_long_list_puts_ignored_trees_last():
    paths = [*(f"deps/{index}" for index in range(50)), "src/main.py"]
    assert collapse_paths(paths, ["deps"]) == ["src/main.py", "deps/ (50 paths)"]
    assert collapse_paths(paths[:40], ["deps"]) == paths[:40]


def test_truncate_entries_long_list_counts_omitted_entries():
    assert truncate_entries(["a\n"] * 41) == [r"a\n"] * 39 + ["... and 2 more"]


def test_classify_patch_lines_uses_position_for_ambiguous_prefixes():
    expected_lines = [
        (PatchLineKind.FILE_HEADER, "diff --git a/image b/image"),
        (PatchLineKind.FILE_METADATA, "new file mode 100644"),
        (PatchLineKind.BINARY_HEADER, "GIT binary patch"),
        (PatchLineKind.BINARY_DATA, "literal 2"),
        (PatchLineKind.FILE_HEADER, "diff --git a/query.sql b/query.sql"),
        (PatchLineKind.FILE_HEADER, "--- a/query.sql"),
        (PatchLineKind.FILE_HEADER, "+++ b/query.sql"),
        (PatchLineKind.HUNK_HEADER, "@@ -1,2 +1,2 @@"),
        (PatchLineKind.CONTEXT, " diff \f\r"),
        (PatchLineKind.REMOVED, "--- a comment"),
        (PatchLineKind.ADDED, "+++ counter"),
        (PatchLineKind.NO_NEWLINE_MARKER, "\\ No newline at end of file"),
    ]
    patch = "".join(f"{text}\n" for _, text in expected_lines)
    assert list(classify_patch_lines(patch)) == expected_lines


def test_chat_patch_is_escaped_for_user_and_exact_for_model():
    reply = {"patch": "+\ta\x1b\udcff\r\n", "omitted": []}
    assert format_patch_for_user(reply) == r"+       a\x1b\xff"
    assert format_patch_for_model(reply) == "+\ta\x1b\\udcff\r\n"


@pytest.mark.parametrize("format_patch", [format_patch_for_user, format_patch_for_model])
def test_chat_patch_too_long_is_truncated_before_omitted_paths(format_patch):
    text = format_patch({"patch": "+line\n" * 100_000, "omitted": [{"path": "large.bin", "reason": "too large"}]})
    *_, marker, omitted_line = text.splitlines()
    assert len(text) < 51_000
    assert "truncated" in marker
    assert omitted_line.endswith("large.bin: too large")
    assert format_patch({"patch": "", "omitted": []}) == "no changes"


@pytest.mark.parametrize(
    ("byte_count", "expected_text"),
    [(1023, "1023 B"), (1024, "1.0 KiB"), (3 << 19, "1.5 MiB"), (1 << 50, "1024.0 TiB")],
)
def test_format_size_uses_binary_prefix(byte_count, expected_text):
    assert format_size(byte_count) == expected_text
