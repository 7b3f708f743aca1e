"""Struct sizes and field offsets, compared with include/uapi/linux/fuse.h."""

import os
import struct

import pytest

from turnback.overlayfs.protocol import abi, replies


@pytest.mark.parametrize(
    ("name", "expected_bytes"),
    [
        ("FUSE_IN_HEADER", 40),
        ("FUSE_OUT_HEADER", 16),
        ("FUSE_ENTRY_OUT", 128),
        ("FUSE_SETATTR_IN", 84),  # without the trailing padding
        ("FUSE_READ_IN", 40),
        ("FUSE_WRITE_IN", 40),
        ("FUSE_WRITE_OUT", 8),
        ("FUSE_CREATE_IN", 16),
        ("FUSE_OPEN_OUT", 16),
        ("FUSE_FALLOCATE_IN", 32),
        ("FUSE_LSEEK_IN", 24),
        ("FUSE_FSYNC_IN", 16),
        ("FUSE_GETXATTR_IN", 8),
        ("FUSE_BATCH_FORGET_IN", 8),
        ("FUSE_FORGET_ONE", 16),
        ("FUSE_DIRENT", 24),
        ("FUSE_NOTIFY_INVAL_INODE_OUT", 24),
        ("FUSE_NOTIFY_INVAL_ENTRY_OUT", 16),
    ],
)
def test_struct_size_matches_kernel(name, expected_bytes):
    assert getattr(abi, name).size == expected_bytes


def test_setattr_layout_skips_unused_fields():
    # valid, padding, fh, size, lock_owner, atime, mtime, ctime, the three nsec, mode, unused4, uid, gid, unused5
    request = struct.pack("=IIQQQQQQIIIIIIII", *range(1, 17))
    assert abi.FUSE_SETATTR_IN.unpack_from(request) == (1, 4, 6, 7, 9, 10, 12, 14, 15)


def test_write_layout_skips_unused_fields():
    # fh, offset, size, write_flags, lock_owner, flags, padding
    assert abi.FUSE_WRITE_IN.unpack(struct.pack("=QQIIQII", *range(1, 8))) == (2, 3, 4, 6)


def test_attribute_reply_has_attribute_timeout_and_stat_fields(tmp_path):
    path = tmp_path / "file"
    path.write_bytes(b"12345")
    os.utime(path, ns=(1_000_000_002, 3_000_000_004))
    stat_result = path.stat()
    entry = replies.encode_entry(7, 8, 9, stat_result, 2, entry_timeout=(10, 11), attribute_timeout=(12, 13))
    reply = replies.encode_attributes(entry)
    assert len(reply) == 104
    assert struct.unpack_from("=QI4xQQ8xqq8xII4xII", reply) == (12, 13, 9, 5, 1, 3, 2, 4, stat_result.st_mode, 2)


def test_negative_entry_has_node_id_zero_and_entry_timeout():
    node_id, _, entry_valid, _, entry_valid_nsec, *_ = abi.FUSE_ENTRY_OUT.unpack(replies.encode_negative_entry((5, 6)))
    assert (node_id, entry_valid, entry_valid_nsec) == (0, 5, 6)


@pytest.mark.parametrize(("name", "padded_name"), [(b"a", b"a" + bytes(7)), (b"12345678", b"12345678")])
def test_directory_entry_is_padded_to_eight_bytes(name, padded_name):
    reply = replies.encode_directory_entries([(replies.NAME_ONLY_ENTRY, name, 3, 0o040000, 4)])
    assert reply == bytes(128) + struct.pack("=QQII", 3, 4, len(name), 4) + padded_name


def test_opcode_name_falls_back_to_number():
    assert [abi.get_opcode_name(opcode) for opcode in (1, 4096)] == ["LOOKUP", "opcode 4096"]
