"""Notice that an unrecorded process has had a file open for writing at the same time as a recorded one.

inotify does not name the process that closes a file. But every recorded open is counted, so any further close is
another process's. Events are merged and a watch starts late, so this can miss such a close, but does not invent one.
"""

import errno
import os

from turnback.daemon.seccomp.open_files import OpenFile, OpenFiles
from turnback.overlayfs.cache.inotify import IN_CLOSE_WRITE, Inotify
from turnback.store.linux.files import (
    NOT_FOUND_ERRNOS,
    PERMISSION_ERRNOS,
    closing_fd,
    get_proc_path,
    suppress_os_errors,
)

_WATCH_ERRNOS = (*NOT_FOUND_ERRNOS, *PERMISSION_ERRNOS, errno.EMFILE, errno.ENOSPC)  # the last two: inotify's limits


class OutsideWriterDetector:
    def __init__(self, open_files: OpenFiles) -> None:
        self._open_files = open_files
        self._inotify: Inotify | None = None
        self._watches: dict[OpenFile, int | None] = {}  # None if adding it has failed
        self._previous_files: set[OpenFile] = set()

    def close(self) -> None:
        if self._inotify is not None:
            os.close(self._inotify.fd)
        self._inotify = None
        self._watches.clear()
        self._previous_files.clear()

    def process_events(self) -> None:
        """Count the closes since the previous call."""
        if self._inotify is None or not self._watches:
            return
        events = self._inotify.read_events()
        for file, watch in self._watches.items():
            if watch is not None and events.get((watch, b""), 0) & IN_CLOSE_WRITE:
                file.writers.count_close()

    def update_watches(self, *, is_thorough: bool) -> None:
        """Watch the files that were open at the previous call too, or with `is_thorough` all. Most close at once."""
        files = {file for file in self._open_files.by_inode.values() if file.writers.open_count is not None}
        for file in self._watches.keys() - files:
            if (watch := self._watches.pop(file)) is not None and self._inotify is not None:
                self._inotify.remove_watch(watch)
        for file in (files if is_thorough else files & self._previous_files) - self._watches.keys():
            self._watches[file] = None
            with (
                suppress_os_errors("watching an open file", *_WATCH_ERRNOS),
                closing_fd(file.handle.open_path_fd()) as fd,
            ):
                self._inotify = self._inotify or Inotify()
                self._watches[file] = self._inotify.add_watch(os.fsencode(get_proc_path(fd)), IN_CLOSE_WRITE)
        self._previous_files = files
