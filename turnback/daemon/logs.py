"""The daemon's log: daemon.log in the store, or stderr in the foreground."""

import contextlib
import functools
import logging
import os
import time
from collections.abc import Iterator
from typing import TextIO

import trio

from turnback import locations
from turnback.protocol.requests import Request
from turnback.store.errors import TurnbackError
from turnback.store.store import Store

logger = logging.getLogger(__name__)


def open_log_file(store: Store) -> TextIO:
    """Open the store's log for appending, even on a full disk."""
    path = store.directory / locations.DAEMON_LOG_FILE
    fd = store.disk_space.run_with_reserve(lambda: os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600))
    return open(fd, "a", errors="backslashreplace")


def configure_logging(stream: TextIO) -> None:
    """Log warnings to `stream`, and with TURNBACK_LOG=debug each request and boundary too."""
    logging.basicConfig(stream=stream, format="%(asctime)s %(levelname)s %(message)s")
    # Otherwise a failed write, as on a full disk, prints a traceback from the event loop. See `log_exception`.
    logging.raiseExceptions = False
    if locations.is_debug_logging_enabled():
        logging.getLogger("turnback").setLevel(logging.DEBUG)


@contextlib.contextmanager
def log_request(request: Request) -> Iterator[None]:
    """Log the outcome and duration of `request`. Its fields are omitted, because they may contain a prompt."""
    start_time = time.monotonic()
    outcome = "interrupted"
    try:
        yield
        outcome = "ok"
    except TurnbackError as error:
        outcome = error.code
        raise
    finally:
        logger.debug("request %s: %s, %.1f ms", request.op, outcome, (time.monotonic() - start_time) * 1000)


async def log_exception(operation: str, error: Exception) -> None:
    """Log a traceback on a worker thread: formatting it reads source files, which may be on the daemon's mount."""
    await trio.to_thread.run_sync(functools.partial(logger.error, "%s failed", operation, exc_info=error))
