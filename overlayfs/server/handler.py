"""The signature of a request handler."""

from collections.abc import Awaitable, Callable
from typing import NamedTuple


class AsyncReply(NamedTuple):
    """A reply body that a background task computes. Unlike after WouldBlock, the request is not retried."""

    compute_body: Callable[[], Awaitable[bytes]]
    fallback_body: bytes | None = None  # if set, sent instead of an error reply


class ThreadReply(NamedTuple):
    """An empty reply that a worker thread sends after it has called `function`, which may block."""

    function: Callable[[], None]


# A reply's body; an errno that is too frequent to raise; or None if the opcode has no reply or the handler has sent it.
type Reply = bytes | int | AsyncReply | ThreadReply | None
# Takes the node id, the caller's thread id, and the request with its header, which is valid only during the call.
type Handler = Callable[[int, int, memoryview], Reply]
