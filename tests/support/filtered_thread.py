"""Record a function of the test process through seccomp. A filter applies only to the thread that installs it."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor

from turnback.client.connection import attach_listener
from turnback.seccomp.filter import install_filter
from turnback.seccomp.holder import ListenerHolder


def call_on_filtered_thread(store, function, *arguments):
    """Return `function(*arguments)`, whose calls the daemon of `store` records."""
    with ThreadPoolExecutor(1) as executor:
        holder = ListenerHolder(executor.submit(install_filter).result())
        fds = holder.open_connection()
        holder_thread = threading.Thread(target=holder.serve_daemon, daemon=True)
        holder_thread.start()
        is_attached = attach_listener(store, fds)
        for fd in fds:
            os.close(fd)
        assert is_attached
        future = executor.submit(function, *arguments)
    holder_thread.join()
    holder.close()
    return future.result()
