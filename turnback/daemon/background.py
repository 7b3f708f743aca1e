"""Periodic sync, checkpoints and retention. All are triggered by activity, so an idle daemon does no work."""

import contextlib
import logging
import math
import time
from collections.abc import Awaitable

import trio

from turnback.daemon.completion import CONTENT_OPTIONS, DIGEST_OPTIONS, complete_in_background
from turnback.daemon.daemon import Daemon
from turnback.daemon.logs import log_exception
from turnback.service.disk_space import enforce_limits
from turnback.store.errors import TurnbackError
from turnback.store.linux.files import NO_SPACE_ERRNOS, suppress_os_errors
from turnback.store.maintenance.digests import BlobDigester
from turnback.store.maintenance.recovery import HEARTBEAT_FILE
from turnback.store.storage.disk_space import is_background_work

logger = logging.getLogger(__name__)

# Bounds the history that a power loss can destroy.
_SYNC_INTERVAL_SECONDS = 1.0
# Maintenance competes with the mount for the GIL, so it waits until the mount has been idle this long.
_IDLE_PERIOD_SECONDS = 0.1
# A development server may never be idle, and the limits must still be enforced.
_MAX_DEFERRAL_SECONDS = 10.0
_MAX_BACKLOG_SEGMENTS = 1024
_POST_IMAGE_BATCH_SIZE = 20
# A huge file that changes in every step is hashed for at most a tenth of the time.
_HASHING_DELAY_FACTOR = 9


async def run_background_tasks(daemon: Daemon) -> None:
    """Run until cancelled."""
    is_background_work.set(True)  # child tasks and worker threads inherit it
    send_channel, receive_channel = trio.open_memory_channel[None](1)
    hashing_send_channel, hashing_receive_channel = trio.open_memory_channel[None](1)
    async with trio.open_nursery() as nursery:
        nursery.start_soon(_sync_periodically, daemon, send_channel)
        nursery.start_soon(_run_maintenance_loop, daemon, receive_channel, hashing_send_channel)
        nursery.start_soon(_run_hashing_loop, daemon, hashing_receive_channel)


async def _sync_periodically(daemon: Daemon, maintenance_triggers: trio.MemorySendChannel[None]) -> None:
    store = daemon.workspace.store
    while True:
        await daemon.activity.wait()
        await trio.sleep(_SYNC_INTERVAL_SECONDS)
        daemon.activity.clear()
        await daemon.forward_trash()
        daemon.attribution.invalidate_processes()
        async with daemon.locks.recorder:
            daemon.recorder.flush()
            daemon.recorder.copy_cache.drop_expired()
        if daemon.mount:
            with suppress_os_errors("closing write descriptors", *NO_SPACE_ERRNOS):
                daemon.mount.close_write_descriptors()
        with suppress_os_errors("updating the heartbeat file", *NO_SPACE_ERRNOS):
            (store.directory / HEARTBEAT_FILE).touch()
        failure = await trio.to_thread.run_sync(daemon.workspace.sync_store)
        if failure is not None and not failure.is_permanent:
            daemon.activity.mark_active()  # retry after the next interval
        elif not daemon.locks.database.locked():  # its holder may be using the reserve
            store.disk_space.refill_reserve()
        _send_trigger(maintenance_triggers)


def _send_trigger(triggers: trio.MemorySendChannel[None]) -> None:
    with contextlib.suppress(trio.WouldBlock):  # a trigger is already pending
        triggers.send_nowait(None)


async def _run_maintenance_loop(
    daemon: Daemon, triggers: trio.MemoryReceiveChannel[None], hashing_triggers: trio.MemorySendChannel[None]
) -> None:
    async for _ in triggers:
        await _log_failure(_MaintenancePass(daemon).run())
        _send_trigger(hashing_triggers)


async def _run_hashing_loop(daemon: Daemon, triggers: trio.MemoryReceiveChannel[None]) -> None:
    """Huge files have their own task, so that they delay no other maintenance."""
    async for _ in triggers:
        elapsed_seconds = await _log_failure(_MaintenancePass(daemon).hash_huge_files())
        await trio.sleep(_HASHING_DELAY_FACTOR * elapsed_seconds)


async def _log_failure(maintenance: Awaitable[None]) -> float:
    """Return the duration of `maintenance`. A failure does not stop the mount: the next trigger repeats the work."""
    start_time = time.monotonic()
    try:
        await maintenance
    except (OSError, TurnbackError) as error:
        logger.warning("background maintenance failed: %s", error)
    except Exception as error:
        await log_exception("background maintenance", error)
    return time.monotonic() - start_time


class _MaintenancePass:
    """Works in small batches and releases its lock between them, so that requests are not delayed."""

    def __init__(self, daemon: Daemon) -> None:
        self._daemon = daemon
        self._store = daemon.workspace.store
        self._locks = daemon.locks
        self._deferral_deadline = time.monotonic() + _MAX_DEFERRAL_SECONDS

    async def run(self) -> None:
        await self._read_post_images()
        await self._checkpoint_log()
        await _log_failure(complete_in_background(self._daemon, CONTENT_OPTIONS, self._wait_until_idle))
        await self._digest_blobs()
        await self._wait_until_idle()
        async with self._locks.database:
            await trio.to_thread.run_sync(enforce_limits, self._daemon.workspace, self._daemon.config)
            self._store.disk_space.refill_reserve()

    async def hash_huge_files(self) -> None:
        await complete_in_background(self._daemon, DIGEST_OPTIONS, self._wait_until_idle)

    async def _wait_until_idle(self) -> None:
        """Return early if the pass is overdue or the intent log has grown too long."""
        capture = self._daemon.capture
        while time.monotonic() < min(self._deferral_deadline, capture.last_request_time + _IDLE_PERIOD_SECONDS):
            if len(self._store.log.sealed_segments) >= _MAX_BACKLOG_SEGMENTS:
                return
            await trio.sleep(_IDLE_PERIOD_SECONDS)

    async def _read_post_images(self) -> None:
        post_images = self._daemon.recorder.post_images
        for _ in range(math.ceil(post_images.pending_count / _POST_IMAGE_BATCH_SIZE)):
            await self._wait_until_idle()
            async with self._locks.recorder:
                post_images.read_pending(_POST_IMAGE_BATCH_SIZE)

    async def _checkpoint_log(self) -> None:
        """Checkpoint the segments that exist now. Later ones are left to the next pass."""
        intent_log = self._store.log
        await self._wait_until_idle()
        intent_log.seal_segment()
        last_segment = intent_log.newest_segment
        while intent_log.has_sealed_segments(last_segment):
            await self._wait_until_idle()
            async with self._locks.database:
                await trio.to_thread.run_sync(self._store.checkpoint_batch)
        has_packed = True
        while has_packed:
            await self._wait_until_idle()
            async with self._locks.database:
                has_packed = await trio.to_thread.run_sync(self._store.pack_tree_batch)

    async def _digest_blobs(self) -> None:
        digester = BlobDigester(self._store)
        async with self._locks.database:
            blob_ids = await trio.to_thread.run_sync(digester.find_pending)
        for blob_id in blob_ids:
            digest = await trio.to_thread.run_sync(digester.compute_digest, blob_id, abandon_on_cancel=True)
            async with self._locks.database:
                await trio.to_thread.run_sync(digester.save_digest, blob_id, digest)
