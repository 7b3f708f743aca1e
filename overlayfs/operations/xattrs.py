"""getxattr, listxattr, setxattr and removexattr."""

import errno
import os
from collections.abc import Callable

from turnback.overlayfs.inodes.descriptors import PATH_ACCESS
from turnback.overlayfs.operations.context import MountContext
from turnback.overlayfs.operations.modify import InodeModifier
from turnback.store.capture.recorder import EMPTY_RANGE


class XattrOperations:
    def __init__(self, context: MountContext, modifier: InodeModifier) -> None:
        self._gate = context.gate
        self._nodes = context.nodes
        self._descriptors = context.descriptors
        self._modifier = modifier

    def getxattr(self, node_id: int, name: bytes) -> bytes | None:
        """Return the value of `name`, or None if the inode has no such attribute."""
        try:
            return os.getxattr(self._descriptors.get_fd_or_proc_path(self._nodes.get_node(node_id)), name)
        except OSError as error:
            if error.errno == errno.ENODATA:
                return None
            raise

    def listxattr(self, node_id: int) -> list[bytes]:
        """Return the names of all extended attributes."""
        file = self._descriptors.get_fd_or_proc_path(self._nodes.get_node(node_id))
        return [os.fsencode(name) for name in os.listxattr(file)]

    def setxattr(self, tid: int, node_id: int, name: bytes, value: bytes) -> None:
        """Create or replace `name`."""
        self._modify_xattrs(tid, node_id, lambda file: os.setxattr(file, name, value))

    def removexattr(self, tid: int, node_id: int, name: bytes) -> None:
        """Remove `name`, or raise ENODATA."""
        self._modify_xattrs(tid, node_id, lambda file: os.removexattr(file, name))

    def _modify_xattrs(self, tid: int, node_id: int, operation: Callable[[int | bytes], None]) -> None:
        node = self._nodes.get_node(node_id)
        step = self._gate.get_step(tid, node)
        self._modifier.modify_inode(
            step, node, EMPTY_RANGE, lambda _: operation(self._descriptors.get_fd_or_proc_path(node)), PATH_ACCESS
        )
