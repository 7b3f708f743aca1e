"""copy_file_range within the mount copies everything in one call, and is recorded like a write."""

import mmap
import random

import pytest
from support.assertions import assert_restore_succeeds
from support.disks import MIB

from turnback.store.linux.syscalls import copy_file_range

pytestmark = pytest.mark.unprivileged

SOURCE_BYTES = 9 * MIB + 123  # more than two of the daemon's chunks


@pytest.mark.parametrize(
    ("target_name", "source_offset", "target_offset", "length"),
    [
        ("empty", 0, 0, 1 << 30),
        ("small", 7, 3, 100),
        ("large", 1, 5, 9 * MIB),
        ("large", SOURCE_BYTES - 10, 11 * MIB, 100),
        ("source", 0, 5 * MIB, 5 * MIB),
    ],
)
def test_copy_is_complete_visible_and_undone(workspace, target_name, source_offset, target_offset, length):
    generator = random.Random(0)
    for name, size in ("source", SOURCE_BYTES), ("large", 10 * MIB), ("small", 50), ("empty", 0):
        (workspace.path / name).write_bytes(generator.randbytes(size))
    before = workspace.populate_and_mount()
    source_path, target_path = workspace.path / "source", workspace.path / target_name
    data = source_path.read_bytes()[source_offset : source_offset + length]
    expected = bytearray(target_path.read_bytes().ljust(target_offset, b"\0"))  # this also fills the page cache
    expected[target_offset : target_offset + len(data)] = data
    with workspace.turn(), open(source_path, "rb") as source, open(target_path, "r+b") as target:
        assert copy_file_range(source.fileno(), source_offset, target.fileno(), target_offset, length) == len(data)
    assert target_path.read_bytes() == (workspace.backing_path / target_name).read_bytes() == expected
    assert_restore_succeeds(workspace, turn=0, session="default")
    assert workspace.read_manifest() == before


def test_copy_from_deleted_file_includes_its_dirty_mapped_pages(workspace):
    workspace.populate_and_mount("echo old > source")
    with open(workspace.path / "source", "r+b") as source, mmap.mmap(source.fileno(), 0) as mapping:
        (workspace.path / "source").unlink()
        mapping[:3] = b"new"
        with open(workspace.path / "target", "wb") as target:
            assert copy_file_range(source.fileno(), 0, target.fileno(), 0, 100) == 4
    assert (workspace.path / "target").read_text() == "new\n"
