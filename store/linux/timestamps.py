"""Whether a file system's ctime shows every change."""

import logging
import os

from turnback.store.linux.files import closing_fd

logger = logging.getLogger(__name__)

_PROBE_COUNT = 8  # consecutive changes, which take far less than a clock tick each


def has_coarse_ctime(directory_fd: int) -> bool:
    """Return whether two changes to a file in `directory_fd` can leave the same ctime, with an fstat between them.

    That is so before Linux 6.13, and on file systems without multigrain timestamps. The probe's file has no name.
    """
    try:
        with closing_fd(os.open(".", os.O_TMPFILE | os.O_WRONLY, 0o600, dir_fd=directory_fd)) as fd:
            ctimes = set()
            for _ in range(_PROBE_COUNT):
                ctimes.add(os.fstat(fd).st_ctime_ns)
                os.utime(fd)
    except OSError as error:
        logger.info("probing the ctime resolution failed, so it is assumed to be coarse: %s", error)
        return True
    return len(ctimes) < _PROBE_COUNT
