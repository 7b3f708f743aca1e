"""The mount's own reasons to retry a request. Like the store's, they carry data only; `server.retry` resolves them."""

from collections.abc import Callable

from turnback.store.capture.errors import WouldBlock


class MutationsPaused(WouldBlock):
    """A restore or a purge has exclusive use of the recorder."""

    def __init__(self, is_refused: Callable[[], bool] = lambda: False) -> None:
        super().__init__()
        self.is_refused = is_refused  # after the pause: whether the request must fail instead of being retried


class CallerUnknown(WouldBlock):
    """The host has not yet read /proc for thread `tid`."""

    def __init__(self, tid: int) -> None:
        self.tid = tid


class MappingWritersUnknown(WouldBlock):
    """The host has not yet found the processes that have `inode` mapped for writing."""

    def __init__(self, inode: int) -> None:
        self.inode = inode


class RangeCopyUnfinished(WouldBlock):
    """A copy_file_range has copied one chunk, and lets other requests run before the next."""


class HardLinkIndexExpired(WouldBlock):
    """The inode has names that the node table lacks, and the index of them must be rebuilt."""


class UnlinkedCopyRequired(WouldBlock):
    """The unlinked file `node_id` shares its inode with a blob, so it must be copied before it is modified."""

    def __init__(self, node_id: int) -> None:
        self.node_id = node_id
