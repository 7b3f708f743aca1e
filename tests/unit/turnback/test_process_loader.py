"""The bounded wait for a new caller's process."""

import errno
import os
import threading

from support.polling import wait_until

from turnback.processes.process_cache import ProcessCache
from turnback.processes.process_loader import ProcessLoader


def test_try_load_within_timeout_caches_process_and_ancestors():
    cache = ProcessCache(set())
    assert ProcessLoader(60).try_load(cache, os.getpid())
    assert cache.processes_by_thread[os.getpid()].parent.key.pid == os.getppid()


def test_try_load_while_blocked_returns_false_and_recovers(monkeypatch):
    can_read = threading.Event()
    monkeypatch.setattr("turnback.processes.procfs.read_environment", lambda pid: can_read.wait(60) and [])
    loader = ProcessLoader(0.001)
    assert not loader.try_load(ProcessCache(set()), os.getpid())
    cache = ProcessCache(set())
    assert not loader.try_load(cache, os.getpid())
    can_read.set()
    wait_until(lambda: loader.try_load(cache, os.getpid()))


def test_try_load_after_os_error_returns_false_and_recovers(monkeypatch):
    def raise_emfile(thread_id):
        raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))

    loader = ProcessLoader(60)
    cache = ProcessCache(set())
    with monkeypatch.context() as patch:
        patch.setattr("turnback.processes.procfs.get_thread_ids", raise_emfile)
        assert not loader.try_load(cache, os.getpid())
    assert loader.try_load(cache, os.getpid())
