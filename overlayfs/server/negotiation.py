"""The features and limits that the INIT exchange agrees with the kernel."""

import os

import trio

from turnback.overlayfs.fusermount import MountError
from turnback.overlayfs.protocol import abi
from turnback.overlayfs.server.device import MAX_WRITE_BYTES

_COMMON_FLAGS = (
    abi.FUSE_ASYNC_READ
    | abi.FUSE_BIG_WRITES
    | abi.FUSE_DONT_MASK
    | abi.FUSE_AUTO_INVAL_DATA
    | abi.FUSE_DO_READDIRPLUS
    | abi.FUSE_PARALLEL_DIROPS
    | abi.FUSE_MAX_PAGES
    | abi.FUSE_CACHE_SYMLINKS
)
# The mount would fail or give wrong results without these. The others only make it faster.
_REQUIRED_FEATURES = (
    "FUSE_NO_OPEN_SUPPORT",
    "FUSE_NO_OPENDIR_SUPPORT",
    "FUSE_DO_READDIRPLUS",
    "FUSE_AUTO_INVAL_DATA",
    "FUSE_DONT_MASK",
)
_MIN_DIRECT_WRITE_MINOR = 39  # the protocol of Linux 6.6, from which a direct write invalidates cached pages
_MAX_BACKGROUND_REQUESTS = 1024
_TIME_GRANULARITY_NS = 1


class InitNegotiation:
    """pyfuse3 has no options for these features, so its INIT request and reply are edited in transit."""

    def __init__(self, *, allow_other: bool) -> None:
        # For other users' requests, the kernel must check ACLs and clear set-ID bits itself.
        self._flags = _COMMON_FLAGS | (abi.FUSE_POSIX_ACL if allow_other else abi.FUSE_HANDLE_KILLPRIV_V2)
        self._allow_other = allow_other
        self.supports_direct_writes = False
        self.completed = trio.Event()

    def require_features(self, request: memoryview) -> None:
        """Raise MountError if the kernel's INIT `request` lacks a required feature."""
        *_, kernel_flags = abi.FUSE_INIT_IN.unpack_from(request, abi.IN_HEADER_BYTES)
        required_features = (*_REQUIRED_FEATURES, "FUSE_POSIX_ACL") if self._allow_other else _REQUIRED_FEATURES
        if missing_features := [name for name in required_features if not kernel_flags & getattr(abi, name)]:
            reason = f"the FUSE driver of kernel {os.uname().release} lacks {', '.join(missing_features)}"
            raise MountError(reason, "use Linux 6.1 or newer, outside any sandbox that emulates the kernel")

    def edit_request(self, request: memoryview) -> None:
        """Reduce the kernel's flags in `request` to those that this file system uses."""
        major, minor, max_readahead, kernel_flags = abi.FUSE_INIT_IN.unpack_from(request, abi.IN_HEADER_BYTES)
        self.supports_direct_writes = not self._allow_other and minor >= _MIN_DIRECT_WRITE_MINOR
        self._flags &= kernel_flags
        abi.FUSE_INIT_IN.pack_into(request, abi.IN_HEADER_BYTES, major, minor, max_readahead, self._flags)

    def edit_reply(self, reply: memoryview) -> None:
        """Put the agreed flags and this file system's limits into `reply`."""
        major, minor, max_readahead, *_ = abi.FUSE_INIT_OUT.unpack_from(reply, abi.OUT_HEADER_BYTES)
        abi.FUSE_INIT_OUT.pack_into(
            reply,
            abi.OUT_HEADER_BYTES,
            major,
            minor,
            max_readahead,
            self._flags,
            _MAX_BACKGROUND_REQUESTS,
            _MAX_BACKGROUND_REQUESTS,  # congestion_threshold
            MAX_WRITE_BYTES,
            _TIME_GRANULARITY_NS,
            MAX_WRITE_BYTES // os.sysconf("SC_PAGESIZE"),
        )
        self.completed.set()
