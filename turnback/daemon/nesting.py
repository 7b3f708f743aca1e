"""Cooperation between the daemon of a workspace and that of one that is mounted later, above it.

The outer mount covers the inner one and passes requests to it, so both record a change in the inner workspace. For both
to attribute it alike, the outer daemon publishes the thread id of each mutation's caller, and each daemon mirrors its
sessions' boundaries to the other. No workspace is ever mounted inside a mounted one, which serves it already.
"""

import contextlib
import logging
import os
import shutil
import struct
from pathlib import Path

import msgspec
import trio

from turnback import locations
from turnback.client.connection import connect_to_daemon, exchange_messages
from turnback.protocol import requests
from turnback.store.errors import TurnbackError
from turnback.workspaces.discovery import list_mounted_workspaces

logger = logging.getLogger(__name__)

_CALLER_FILE = "caller"
_OUTER_DIRECTORY = "outer"  # has a symlink to the store of each outer daemon, named after its pid
_THREAD_ID = struct.Struct("=i")
_MIRROR_TIMEOUT_SECONDS = 2


class NestedMounts:
    """The daemons whose mounts are inside or above this one's. Construct it before mounting at `mountpoint`.

    A daemon without a mount, whose `mountpoint` is None, has none.
    """

    def __init__(self, store_directory: Path, mountpoint: str | None) -> None:
        self._outer_directory = store_directory / _OUTER_DIRECTORY
        with contextlib.suppress(FileNotFoundError):
            shutil.rmtree(self._outer_directory)
        self._inner_stores = [
            mount.store
            for mount in list_mounted_workspaces()
            if mountpoint and locations.is_inside(mount.root, mountpoint)
        ]
        self._outer_stores_by_pid: dict[int, str] = {}
        self._caller_fds_by_pid: dict[int, int] = {}
        self._informed_stores: set[str] = set()
        # For each session that identifies its processes, the requests that began its open turn and calls.
        self._begin_requests: dict[str, list[requests.BoundaryRequest]] = {}
        self._caller_fd: int | None = None
        self.is_nested = bool(self._inner_stores)  # while false, no caller needs to be published or resolved
        if self._inner_stores:
            self._caller_fd = os.open(store_directory / _CALLER_FILE, os.O_WRONLY | os.O_CREAT, 0o600)
            self.publish_caller(0)
        for store in self._inner_stores:
            link_path = Path(store, _OUTER_DIRECTORY, str(os.getpid()))
            link_path.parent.mkdir(0o700, exist_ok=True)
            link_path.unlink(missing_ok=True)
            link_path.symlink_to(store_directory)

    def publish_caller(self, tid: int) -> None:
        """Tell the inner daemons that the next changes by this thread are made for thread `tid`; 0 is for none."""
        if self._caller_fd is not None:
            os.pwrite(self._caller_fd, _THREAD_ID.pack(tid), 0)

    def resolve_caller(self, tid: int) -> int:
        """Return the thread for which `tid` makes its request: `tid` itself, unless it serves an outer mount."""
        if (caller_fd := self._caller_fds_by_pid.get(tid)) is None:
            return tid
        return int(_THREAD_ID.unpack(os.pread(caller_fd, _THREAD_ID.size, 0))[0]) or tid

    def load_outer_daemons(self) -> None:
        """Find the daemons that have mounted above this one since the previous call."""
        with contextlib.suppress(FileNotFoundError):
            for name in os.listdir(self._outer_directory):
                link_path = self._outer_directory / name
                if (pid := int(name)) not in self._caller_fds_by_pid:
                    self._caller_fds_by_pid[pid] = os.open(link_path / _CALLER_FILE, os.O_RDONLY)
                    self.is_nested = True
                    self._outer_stores_by_pid[pid] = str(link_path.readlink())
                    self._informed_stores.discard(self._outer_stores_by_pid[pid])

    async def mirror_boundary(self, request: requests.BoundaryRequest) -> None:
        """Send `request`, which this daemon has applied, to the others. A new one first gets the open turns."""
        self.load_outer_daemons()
        stores = {*self._inner_stores, *self._outer_stores_by_pid.values()}
        new_stores = stores - self._informed_stores
        self._informed_stores |= new_stores
        earlier_requests = [begin for begins in self._begin_requests.values() for begin in begins] if new_stores else []
        is_mirrored = not request.mirrored and self._track_boundary(request)
        for store in stores:
            pending_requests = (earlier_requests if store in new_stores else []) + ([request] if is_mirrored else [])
            if pending_requests:
                await trio.to_thread.run_sync(_send_boundaries, store, pending_requests)

    def _track_boundary(self, request: requests.BoundaryRequest) -> bool:
        """Return False for a session that identifies no process, which would own all changes in the other workspace."""
        if isinstance(request, requests.SessionIdentityRequest) and (request.pid or request.marker):
            self._begin_requests.setdefault(request.session, [])
        begins = self._begin_requests.get(request.session)
        if begins is None:
            return False
        match request:
            case requests.TurnBeginRequest():
                begins[:] = [request]
            case requests.CallBeginRequest():
                begins.append(request)
            case requests.CallEndRequest():
                begins[:] = [begin for begin in begins if getattr(begin, "call", None) != request.call]
            case requests.TurnEndRequest():
                begins.clear()
            case requests.SessionEndRequest():
                del self._begin_requests[request.session]
        return True


def _send_boundaries(store: str, boundaries: list[requests.BoundaryRequest]) -> None:
    for request in boundaries:
        try:
            if (connection := connect_to_daemon(store)) is None:
                return
            with connection:
                connection.settimeout(_MIRROR_TIMEOUT_SECONDS)
                fields = {**msgspec.structs.asdict(request), "mirrored": True}
                exchange_messages(connection, store, request.op, fields, None)
        except (OSError, TurnbackError) as error:
            logger.warning("mirroring %s of session %r to %s failed: %s", request.op, request.session, store, error)
