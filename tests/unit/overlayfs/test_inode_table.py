"""Names, lookup counts and node ids in the node table."""

import errno
import stat
import types

import pytest

from turnback.overlayfs.inodes.table import Node, NodeTable

ROOT_DEVICE = 5


def make_stat_result(inode, device=ROOT_DEVICE):
    return types.SimpleNamespace(st_ino=inode, st_dev=device)


@pytest.fixture
def table():
    return NodeTable(make_stat_result(2))


def add_node(table, parent, name, file_type=stat.S_IFREG):
    node = Node(max(table.by_id) + 1, file_type)
    node.lookup_count = 1
    table.by_id[node.id] = node
    table.link(parent, name, node)
    return node


def test_get_node_with_unknown_id_raises_estale(table):
    with pytest.raises(OSError, check=lambda error: error.errno == errno.ESTALE):
        table.get_node(99)


def test_node_id_is_inode_number_unless_it_would_collide(table):
    assert table.get_node_id(make_stat_result(10)) == 10
    stat_results = [make_stat_result(10), make_stat_result(10, 6), make_stat_result(10, 7), make_stat_result(1)]
    node_ids = [table.get_node_id(stat_result) for stat_result in stat_results]
    assert len({*node_ids, table.root.id}) == 5
    assert [table.get_node_id(stat_result) for stat_result in stat_results] == node_ids


def test_child_path_follows_rename_and_unlink_of_ancestor(table):
    outer = add_node(table, table.root, b"old", stat.S_IFDIR)
    inner = add_node(table, outer, b"inner", stat.S_IFDIR)
    assert table.get_child_path(inner, b"file") == b"old/inner/file"
    table.link(table.root, b"new", outer)
    assert table.get_child_path(inner, b"file") == b"new/inner/file"
    table.unlink(table.root, b"new")
    assert table.get_child_path(inner, b"file") is None
    assert table.get_child_path(table.root, b"file") == b"file"


def test_directory_link_moves_its_subtree(table):
    directory = add_node(table, table.root, b"old", stat.S_IFDIR)
    file = add_node(table, directory, b"file")
    table.link(table.root, b"new", directory)
    assert table.get_path(file) == b"new/file"
    assert table.find_node(b"new/file") is file
    assert table.find_node(b"old/file") is None


def test_file_link_adds_name_and_unlink_promotes_it(table):
    file = add_node(table, table.root, b"first")
    table.link(table.root, b"second", file)
    assert file.names == ((table.root, b"first"), (table.root, b"second"))
    assert table.unlink(table.root, b"first") is file
    assert file.names == ((table.root, b"second"),)


def test_link_over_existing_name_detaches_previous_node(table):
    previous = add_node(table, table.root, b"name")
    add_node(table, table.root, b"name")
    assert previous.names == ()
    assert table.get_path(previous) is None


def test_link_below_own_descendant_creates_no_cycle(table):
    outer = add_node(table, table.root, b"outer", stat.S_IFDIR)
    inner = add_node(table, outer, b"inner", stat.S_IFDIR)
    table.link(inner, b"outer", outer)
    assert inner.parent is None
    assert list(inner.walk_subtree()) == [inner, outer]


def test_forget_removes_node_only_at_zero_lookups(table):
    file = add_node(table, table.root, b"file")
    file.lookup_count = 3
    assert table.forget(file.id, 2) == []
    assert table.forget(file.id, 1) == [file]
    assert table.root.children == {}
    assert table.forget(file.id, 1) == []


def test_forget_retains_directory_until_last_child_is_removed(table):
    directory = add_node(table, table.root, b"directory", stat.S_IFDIR)
    file = add_node(table, directory, b"file")
    assert table.forget(directory.id, 1) == []
    assert table.get_path(file) == b"directory/file"
    assert table.forget(file.id, 1) == [file, directory]
    assert list(table.by_id.values()) == [table.root]
