"""The reasons why a change cannot proceed yet. They carry data only: no descriptor and no callback."""

import errno

from turnback.store.linux.files import NO_SPACE_ERRNOS


class WouldBlock(Exception):
    """The operation has changed nothing, and can be retried once the cause is resolved. Other layers add causes."""


class CopyRequired(WouldBlock):
    """A large file must be copied first. The catcher must pass `copy_id` to `CopyCache.make_copy` or `cancel_copy`."""

    def __init__(self, copy_id: int) -> None:
        super().__init__(copy_id)
        self.copy_id = copy_id


class CopyInProgress(WouldBlock):
    """Changing `inode` now would invalidate a copy that another request is waiting for. Retry after a short delay."""

    def __init__(self, inode: int) -> None:
        super().__init__(inode)
        self.inode = inode


class StoreFullError(WouldBlock, OSError):
    """A pre-image does not fit on the store's disk. To a caller that cannot reclaim space, this is ENOSPC.

    `required_bytes` is the size of a large pre-image, or 0 if space for one log frame is enough.
    """

    def __init__(self, required_bytes: int = 0) -> None:
        super().__init__(errno.ENOSPC, "no space in the store to save its current state")
        self.required_bytes = required_bytes


def convert_store_error(error: OSError, required_bytes: int = 0) -> OSError:
    """Return StoreFullError or EIO for an `error` in the store, whose errno would mislead: `rm -f` ignores ENOENT."""
    if error.errno in NO_SPACE_ERRNOS:
        return StoreFullError(required_bytes)
    return OSError(errno.EIO, f"its current state cannot be saved: {error.strerror}")
