"""Wait for a condition that another process makes true."""

import time

POLL_INTERVAL_SECONDS = 0.005


def wait_until(predicate, timeout_seconds=30):
    """Poll `predicate` and return its first truthy result. Fail the test after `timeout_seconds`."""
    deadline = time.monotonic() + timeout_seconds
    while not (result := predicate()):
        assert time.monotonic() < deadline, f"{predicate} still returns {result!r} after {timeout_seconds} s"
        time.sleep(POLL_INTERVAL_SECONDS)
    return result
