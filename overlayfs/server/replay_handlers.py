"""Handlers for the mount helper's requests. They answer with synthetic entries, and never mutate the workspace.

Every public method is a `Handler`.
"""

import errno
import stat

from turnback.overlayfs.helper.event_replay import SyntheticEntries
from turnback.overlayfs.inodes.table import NodeTable
from turnback.overlayfs.protocol import replies
from turnback.overlayfs.protocol.abi import IN_HEADER_BYTES
from turnback.overlayfs.server.native_handlers import NativeHandlers


class ReplayHandlers:
    def __init__(self, nodes: NodeTable, synthetic_entries: SyntheticEntries, native_handlers: NativeHandlers) -> None:
        self._nodes = nodes
        self._synthetic_entries = synthetic_entries
        self._native_handlers = native_handlers

    def handle_lookup(self, node_id: int, tid: int, request: memoryview) -> bytes:
        entry = self._synthetic_entries.lookup(node_id, bytes(request[IN_HEADER_BYTES:-1]))
        return entry or self._native_handlers.handle_lookup(node_id, tid, request)

    def handle_getxattr(self, node_id: int, tid: int, request: memoryview) -> bytes | int:
        if node_id not in self._nodes.by_id:
            return errno.ENODATA
        return self._native_handlers.handle_getxattr(node_id, tid, request)

    def handle_setattr(self, node_id: int, tid: int, request: memoryview) -> bytes:
        return self._native_handlers.handle_getattr(node_id, tid, request)

    def handle_create(self, node_id: int, tid: int, request: memoryview) -> bytes:
        return replies.encode_open_reply(self._synthetic_entries.create(stat.S_IFREG))

    def handle_mkdir(self, node_id: int, tid: int, request: memoryview) -> bytes:
        return self._synthetic_entries.create(stat.S_IFDIR)

    def handle_remove(self, node_id: int, tid: int, request: memoryview) -> bytes:
        self._synthetic_entries.remove_entry(node_id, bytes(request[IN_HEADER_BYTES:-1]))
        return b""
