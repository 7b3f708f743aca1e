"""Refuse to write to a file that is locked in the backing directory.

The kernel keeps the locks on the mount apart from those under it, so a process on each side can get the same lock.
"""

import errno
import logging
import time

from turnback.overlayfs.inodes.table import Node, NodeTable, make_os_error
from turnback.store.linux.locks import is_file_locked

logger = logging.getLogger(__name__)

# Consecutive writes to one file share a check for this long, which keeps its three system calls off the fast path.
_CHECK_INTERVAL_SECONDS = 0.001
_MAX_REPORTED_PATHS = 20


class BackingLockGuard:
    def __init__(self, nodes: NodeTable) -> None:
        self._nodes = nodes
        self._unlocked_node: Node | None = None
        self._next_check_time = 0.0
        self.refusal_times: dict[bytes, float] = {}  # the latest time.time() by path, most recently added last

    def require_unlocked(self, node: Node, fd: int) -> None:
        """Raise EBUSY if a process that bypasses the mount has locked `node`, whose backing file is `fd`."""
        if node is self._unlocked_node and time.monotonic() < self._next_check_time:
            return
        if is_file_locked(fd):
            self._record_refusal(self._nodes.get_path(node) or node.name)
            raise make_os_error(errno.EBUSY)
        self.mark_unlocked(node)

    def mark_unlocked(self, node: Node) -> None:
        """Note that `node` has no lock at this moment, because it has just been checked or created."""
        self._unlocked_node = node
        self._next_check_time = time.monotonic() + _CHECK_INTERVAL_SECONDS

    def _record_refusal(self, path: bytes) -> None:
        if path not in self.refusal_times:
            logger.warning("refused a write to %r with EBUSY: a process that bypasses the mount has locked it", path)
        # Replaced, not modified, because other threads read it.
        self.refusal_times = dict([*(self.refusal_times | {path: time.time()}).items()][-_MAX_REPORTED_PATHS:])
