"""Read a new caller from /proc while its request waits, which costs half as much as deferring that request."""

import errno
import queue
import threading

from turnback.processes.process_cache import ProcessCache
from turnback.store.linux.files import suppress_os_errors


class ProcessLoader:
    """Runs `ProcessCache.load_process` on its own thread, because that call can block until the daemon replies."""

    def __init__(self, timeout_seconds: float) -> None:
        self._timeout_seconds = timeout_seconds
        self._jobs: queue.SimpleQueue[tuple[ProcessCache, int]] = queue.SimpleQueue()
        self._job_lock = threading.Lock()  # held from the submission of a job until its end
        threading.Thread(target=self._run_jobs, name="process-loader", daemon=True).start()

    def try_load(self, cache: ProcessCache, thread_id: int) -> bool:
        """Return whether `thread_id` is in `cache` within the timeout. While an earlier load blocks, do not wait."""
        if self._job_lock.acquire(blocking=False):
            self._jobs.put((cache, thread_id))
            if self._job_lock.acquire(timeout=self._timeout_seconds):
                self._job_lock.release()
        return thread_id in cache.processes_by_thread

    def _run_jobs(self) -> None:
        while True:
            cache, thread_id = self._jobs.get()
            with suppress_os_errors("reading a caller from /proc", errno.EMFILE):
                cache.load_process(thread_id)
            self._job_lock.release()
