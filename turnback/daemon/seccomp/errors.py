"""The reasons why a suspended call has to wait, or cannot be recorded."""

from turnback.store.capture.errors import WouldBlock


class MutationsPaused(WouldBlock):
    """A restore or maintenance is using the call's path or the recorder."""


class CallerUnknown(WouldBlock):
    """The processes of `thread_ids` have to be read from /proc."""

    def __init__(self, *thread_ids: int) -> None:
        super().__init__(*thread_ids)
        self.thread_ids = thread_ids


class PathBusy(WouldBlock):
    """Another thread's call that involves the same path has not returned yet."""


class HardLinkIndexExpired(WouldBlock):
    """The other names of a file have to be searched."""


class StateOutdated(WouldBlock):
    """What has been read about the call's paths may have changed since. It can be retried at once."""


class CallerUnreadableError(Exception):
    """The daemon may not read the caller's memory or descriptors."""


class MissingParentError(Exception):
    """A directory in the workspace lacks the next component of a path, which `error_number` reports."""

    def __init__(self, error_number: int) -> None:
        super().__init__(error_number)
        self.error_number = error_number
