"""When the server busy-waits for a request. A pipe stands in for the device, and the clock is simulated."""

import itertools
import os
import types

import pytest

from turnback.overlayfs.server import spin

TICK_SECONDS = 10e-6


@pytest.fixture
def device(monkeypatch):
    """Each reading of the clock takes one tick. `arrival_tick` is the tick at which a request is written."""
    read_fd, write_fd = os.pipe2(os.O_NONBLOCK)
    device = types.SimpleNamespace(buffer=memoryview(bytearray(16)), arrival_tick=None, tick=0)
    ticks = itertools.count(1)

    def get_time():
        device.tick = next(ticks)
        if device.tick == device.arrival_tick:
            os.write(write_fd, b"request")
        return device.tick * TICK_SECONDS

    monkeypatch.setattr(spin, "time", types.SimpleNamespace(monotonic=get_time))
    device.reader = spin.SpinReader(read_fd, device.buffer)
    yield device
    os.close(read_fd)
    os.close(write_fd)


def test_read_with_prompt_request_returns_its_size(device):
    device.arrival_tick = 2
    assert device.buffer[: device.reader.read()] == b"request"


@pytest.mark.parametrize(("thread_count", "expected_size"), [(1, len(b"request")), (100_000, 0)])
def test_read_with_late_request_waits_only_if_no_thread_needs_the_core(
    device, monkeypatch, thread_count, expected_size
):
    monkeypatch.setattr(os, "pread", lambda *arguments: b"0.10 0.20 0.30 %d/200000 4321\n" % thread_count)
    device.arrival_tick = 20
    assert device.reader.read() == expected_size


def test_read_without_requests_spins_in_few_calls(device):
    has_spun = []
    for _ in range(64):
        previous_tick = device.tick
        assert device.reader.read() == 0
        has_spun.append(device.tick > previous_tick)
    assert list(itertools.compress(itertools.count(), has_spun)) == [0, 1, 32, 33]
