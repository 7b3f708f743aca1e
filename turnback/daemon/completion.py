"""Run the completion of partial pre-images while the workspace is mounted, and report its progress at shutdown."""

import contextlib
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from pathlib import Path

import trio

from turnback import locations
from turnback.daemon.daemon import Daemon
from turnback.service.completion import (
    MAX_BACKGROUND_FILE_BYTES,
    Access,
    CompletionOptions,
    PreImageCompleter,
    complete_pre_images,
)
from turnback.store.linux.files import NO_SPACE_ERRNOS, suppress_os_errors

# Enough pauses to read a whole file while it is being written, one batch per pause.
CONTENT_OPTIONS = CompletionOptions(
    max_file_bytes=MAX_BACKGROUND_FILE_BYTES, max_content_bytes=MAX_BACKGROUND_FILE_BYTES, max_pause_count=24
)
DIGEST_OPTIONS = CompletionOptions(min_file_bytes=MAX_BACKGROUND_FILE_BYTES, max_content_bytes=0, max_pause_count=1)

_PROGRESS_INTERVAL_SECONDS = 0.1


async def complete_in_background(
    daemon: Daemon, options: CompletionOptions, wait_until_idle: Callable[[], Awaitable[None]]
) -> None:
    """Run each stage on a worker thread, after `wait_until_idle`, with the locks that it needs."""
    stages = PreImageCompleter(daemon.workspace, daemon.config.max_bytes, options).iter_stages()
    access = next(stages, None)
    while access is not None:
        await wait_until_idle()
        async with _acquire_access(daemon, access):
            access = await trio.to_thread.run_sync(next, stages, None)


@contextlib.asynccontextmanager
async def _acquire_access(daemon: Daemon, access: Access) -> AsyncIterator[None]:
    async with contextlib.AsyncExitStack() as stack:
        if access is Access.EXCLUSIVE:
            await stack.enter_async_context(daemon.locks.acquire_both())
            await stack.enter_async_context(daemon.capture.pause_mutations())
        elif access is Access.DATABASE:
            await stack.enter_async_context(daemon.locks.database)
        if access is not Access.NONE:
            daemon.recorder.flush()
        yield


def complete_before_exit(daemon: Daemon) -> None:
    """The socket is closed by now, so the command that waits for the exit reads the progress from a file."""
    progress_path = Path(daemon.workspace.store.directory, locations.PROGRESS_FILE)
    next_write_time = time.monotonic() + _PROGRESS_INTERVAL_SECONDS

    def write_progress(completed_count: int, total_count: int) -> None:
        nonlocal next_write_time
        if time.monotonic() >= next_write_time:
            next_write_time = time.monotonic() + _PROGRESS_INTERVAL_SECONDS
            with suppress_os_errors("writing the progress file", *NO_SPACE_ERRNOS):
                progress_path.write_text(f"{completed_count} {total_count}\n")

    try:
        complete_pre_images(daemon.workspace, daemon.config.max_bytes, write_progress)
    finally:
        progress_path.unlink(missing_ok=True)
