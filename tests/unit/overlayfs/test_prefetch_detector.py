"""The scan detector's thresholds, with a fake clock and a fake worker."""

import os
import stat

import pytest

from turnback.overlayfs.inodes.table import UNWATCHED, Node, NodeTable
from turnback.overlayfs.prefetch import detector, messages
from turnback.overlayfs.prefetch.messages import PrefetchCommand

READER_TID = 100
WORKER_PID = 200
SCAN_FILE_COUNT = 65  # the smallest scan that makes the budget positive


class FakeScan:
    """Stands in for the clock and the worker connection."""

    worker_pid = WORKER_PID

    def __init__(self):
        self.time = 1.0
        self.messages = []
        self.nodes = NodeTable(os.stat("/"))
        self.detector = detector.ScanDetector(self.nodes, self, get_time=lambda: self.time)

    def send(self, message):
        self.messages.append(messages.decode_message(message))
        return True

    def add_directory(self, name, file_count):
        directory = Node(0, stat.S_IFDIR)
        directory.watch = 1
        directory.file_count = file_count
        self.nodes.link(self.nodes.root, name, directory)
        for index in range(file_count):
            self.nodes.link(directory, b"%d" % index, Node(0, stat.S_IFREG))
        return directory

    def read_files(self, directory, count=None, tid=READER_TID):
        for node in list(directory.children.values())[:count]:
            self.detector.record_read(node, 0, tid)

    def get_commanded_paths(self, command=PrefetchCommand.READ_AHEAD):
        return [message.directory_path for message in self.messages if message.command is command]


@pytest.fixture
def scan():
    return FakeScan()


@pytest.mark.parametrize(("file_count", "expected_paths"), [(SCAN_FILE_COUNT - 1, []), (SCAN_FILE_COUNT, [b"next"])])
def test_read_ahead_starts_once_budget_is_positive(scan, file_count, expected_paths):
    scan.read_files(scan.add_directory(b"first", file_count), count=file_count - file_count // 4)
    scan.read_files(scan.add_directory(b"next", 4), count=1)
    assert scan.get_commanded_paths() == expected_paths


def test_read_ahead_is_sent_once_with_file_names(scan):
    scan.read_files(scan.add_directory(b"first", 100), count=75)
    scan.read_files(scan.add_directory(b"next", 4))
    deadline = scan.time + detector.COMMAND_TIMEOUT_SECONDS
    assert scan.messages == [(PrefetchCommand.READ_AHEAD, deadline, b"next", [b"0", b"1", b"2", b"3"])]


def test_partial_scan_adds_no_budget(scan):
    scan.read_files(scan.add_directory(b"first", 100), count=74)
    scan.read_files(scan.add_directory(b"next", 10), count=1)
    assert scan.messages == []


def test_idle_period_resets_budget(scan):
    scan.read_files(scan.add_directory(b"first", 100), count=75)
    scan.time += 2 * detector.SCAN_IDLE_SECONDS
    scan.read_files(scan.add_directory(b"next", 10), count=1)
    assert scan.messages == []


def test_read_ahead_stops_when_budget_is_spent(scan):
    scan.read_files(scan.add_directory(b"first", SCAN_FILE_COUNT), count=49)
    for name in (b"a", b"b", b"c"):
        scan.read_files(scan.add_directory(name, detector.BUDGET_PER_FILE // 2), count=1)
    assert scan.get_commanded_paths() == [b"a", b"b"]


def test_unwatched_directory_is_not_prefetched(scan):
    scan.read_files(scan.add_directory(b"first", 100), count=75)
    directory = scan.add_directory(b"next", 10)
    directory.watch = UNWATCHED
    scan.read_files(directory, count=1)
    assert scan.messages == []


def test_refresh_is_sent_after_threshold_for_directories_with_enough_reads(scan):
    large_directory = scan.add_directory(b"large", 1000)
    scan.read_files(scan.add_directory(b"small", 10), count=2)
    scan.read_files(large_directory, count=detector.READS_PER_REFRESH - 3)
    assert scan.messages == []
    scan.read_files(large_directory, count=1)
    assert scan.get_commanded_paths(PrefetchCommand.REFRESH_ATTRIBUTES) == [b"large"]
    assert len(scan.detector.get_stale_nodes(large_directory)) == detector.READS_PER_REFRESH - 3


def test_worker_reads_are_stale_but_trigger_no_command(scan):
    directory = scan.add_directory(b"directory", 300)
    scan.read_files(directory, tid=WORKER_PID)
    assert scan.messages == []
    assert len(scan.detector.get_stale_nodes(directory)) == 300


def test_oversized_message_drops_whole_names():
    names = [b"%099d" % index for index in range(1000)]
    data = messages.encode_message(PrefetchCommand.READ_AHEAD, 0.0, b"path", names)
    assert len(data) == messages.MAX_MESSAGE_BYTES
    assert messages.decode_message(data).names == names[:327]
