"""Detect a directory scan, and send commands to the prefetch worker."""

import collections
import stat
import time
from collections.abc import Callable

from turnback.overlayfs.inodes.table import UNWATCHED, Node, NodeTable
from turnback.overlayfs.prefetch.messages import PrefetchCommand, WorkerConnection, encode_message

SCAN_IDLE_SECONDS = 0.25  # a gap this long between first reads ends a scan
COMMAND_TIMEOUT_SECONDS = 0.5
MIN_FILES_PER_COMMAND = 3
MAX_DIRECTORY_ENTRIES = 4096  # each refresh makes the kernel search the whole cached listing for REFRESH_OFFSET
READS_PER_REFRESH = 256
# Prefetch hits are not observable, so prefetching is limited by a budget. Reading 75% of a directory without prefetch
# adds BUDGET_PER_FILE for each of its files; each prefetched file subtracts 1.
BUDGET_PER_FILE = 32
INITIAL_BUDGET = -64 * BUDGET_PER_FILE
MAX_BUDGET = 4096


class ScanDetector:
    def __init__(
        self, nodes: NodeTable, connection: WorkerConnection, get_time: Callable[[], float] = time.monotonic
    ) -> None:
        self._nodes = nodes
        self._connection = connection
        self._get_time = get_time
        # By directory, the nodes whose cached attributes a read has invalidated: since the last batch of refresh
        # commands, and in that batch.
        self._stale_attribute_nodes: dict[Node, set[Node]] = collections.defaultdict(set)
        self._refreshing_nodes: dict[Node, set[Node]] = {}
        self._stale_count = 0
        self._first_read_counts: dict[Node, int] = {}  # by directory, in the current scan
        self._prefetch_budget = INITIAL_BUDGET
        self._scan_deadline = 0.0

    def record_read(self, node: Node, offset: int, tid: int) -> None:
        """Account for a READ or READDIRPLUS of `node` by thread `tid`, and send the commands that are then due."""
        directory = node.parent
        if directory is None:
            return
        self._stale_attribute_nodes[directory].add(node)
        if tid == self._connection.worker_pid:
            return
        if directory.file_count and not offset and node.file_type == stat.S_IFREG:
            self._record_first_read(directory)
        self._stale_count += 1
        if self._stale_count >= READS_PER_REFRESH:
            self._request_refreshes()

    def is_worker(self, tid: int) -> bool:
        """Return whether thread `tid` is the prefetch worker."""
        return tid == self._connection.worker_pid

    def get_stale_nodes(self, directory: Node) -> set[Node]:
        """Return the nodes to refresh in `directory`. The caller removes those that it refreshes from the set."""
        stale_nodes = self._refreshing_nodes.setdefault(directory, set())
        stale_nodes |= self._stale_attribute_nodes.pop(directory, set())
        return stale_nodes

    def _record_first_read(self, directory: Node) -> None:
        now = self._get_time()
        if now > self._scan_deadline:
            self._first_read_counts.clear()
            self._prefetch_budget = INITIAL_BUDGET
        self._scan_deadline = now + SCAN_IDLE_SECONDS
        read_count = self._first_read_counts.get(directory, 0) + 1
        self._first_read_counts[directory] = read_count
        file_count = directory.file_count
        if read_count == file_count - file_count // 4:
            self._prefetch_budget = min(MAX_BUDGET, self._prefetch_budget + BUDGET_PER_FILE * file_count)
        elif (
            0 < read_count <= file_count - MIN_FILES_PER_COMMAND
            and self._prefetch_budget > 0
            and self._send_command(PrefetchCommand.READ_AHEAD, directory)
        ):
            self._prefetch_budget -= file_count
            # Cancel out the remaining reads in this directory: they must neither add budget nor prefetch it again.
            self._first_read_counts[directory] = -file_count

    def _request_refreshes(self) -> None:
        self._refreshing_nodes = self._stale_attribute_nodes
        self._stale_attribute_nodes = collections.defaultdict(set)
        self._stale_count = 0
        for directory, stale_nodes in self._refreshing_nodes.items():
            if len(stale_nodes) >= MIN_FILES_PER_COMMAND:
                self._send_command(PrefetchCommand.REFRESH_ATTRIBUTES, directory)

    def _send_command(self, command: PrefetchCommand, directory: Node) -> bool:
        """Return whether the command was sent. An unwatched directory is skipped: its cache timeout is too short."""
        path = self._nodes.get_path(directory)
        if path is None or directory.watch == UNWATCHED or len(directory.children) > MAX_DIRECTORY_ENTRIES:
            return False
        names = []
        if command is PrefetchCommand.READ_AHEAD:
            names = [name for name, node in directory.children.items() if node.file_type == stat.S_IFREG]
        return self._connection.send(encode_message(command, self._get_time() + COMMAND_TIMEOUT_SECONDS, path, names))
