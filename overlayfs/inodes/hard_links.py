"""An expiring index from inode number to paths, for hard links that the kernel has not looked up."""

import time
from collections.abc import Sequence

import trio

from turnback.store.linux.backing_tree import BackingTree

_MIN_LIFETIME_SECONDS = 2.0
_LIFETIME_PER_BUILD_SECOND = 20  # building walks the whole tree, so it may take at most 5% of the time


class HardLinkIndex:
    def __init__(self, tree: BackingTree) -> None:
        self._tree = tree
        self._paths_by_inode: dict[int, list[bytes]] = {}
        self._expiry_time = 0.0

    def is_expired(self) -> bool:
        """Return whether `rebuild_index` must run before `get_paths` is used."""
        return time.monotonic() > self._expiry_time

    def mark_expired(self) -> None:
        """Expire the index, after a rename or a restore has changed paths."""
        self._expiry_time = 0.0

    def get_paths(self, inode: int) -> Sequence[bytes]:
        """Return the paths that `inode` had when the index was built."""
        return self._paths_by_inode.get(inode, ())

    async def rebuild_index(self) -> None:
        """Walk the backing tree on a worker thread."""
        start_time = time.monotonic()
        self._paths_by_inode = await trio.to_thread.run_sync(self._tree.index_paths_by_inode)
        end_time = time.monotonic()
        self._expiry_time = end_time + max(_MIN_LIFETIME_SECONDS, _LIFETIME_PER_BUILD_SECOND * (end_time - start_time))
