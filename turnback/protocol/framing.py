"""The line encoding and the reply envelope. Each message is one line of ASCII JSON."""

import json
from collections.abc import Callable, Mapping
from typing import Any

from turnback.protocol.errors import ConnectionLostError
from turnback.store.errors import TurnbackError

PROTOCOL_VERSION = 1
MAX_REQUEST_BYTES = 1 << 20
# A privileged request is passed in the file of the store that has this prefix, followed by a random token.
PRIVILEGED_REQUEST_PREFIX = "order-"
SESSION_LEASE_PREFIX = "session "  # followed by the name of the session whose end also ends the lease

type JsonObject = dict[str, Any]
type ProgressCallback = Callable[[int, int], None]  # (completed count, total count)


def ignore_progress(_completed_count: int, _total_count: int) -> None:
    """The ProgressCallback of a caller that displays no progress."""


def build_request(op: str, fields: Mapping[str, object]) -> JsonObject:
    """Return the request message for the operation `op`."""
    return {"v": PROTOCOL_VERSION, "op": op, **fields}


def encode_request(op: str, fields: Mapping[str, object]) -> bytes:
    """Return the request line for the operation `op`."""
    return _encode_line(build_request(op, fields))


def encode_result(result: Mapping[str, object]) -> bytes:
    """Return the reply line of a successful request."""
    return _encode_line({"ok": True, "result": result})


def encode_error(error: TurnbackError) -> bytes:
    """Return the reply line of a failed request."""
    return _encode_line({"ok": False, "error": str(error).replace("\n", "\\n"), "code": error.code})


def encode_progress(completed_count: int, total_count: int) -> bytes:
    """Return a progress line, which may precede the reply line."""
    return _encode_line({"progress": [completed_count, total_count]})


def _encode_line(message: Mapping[str, object]) -> bytes:
    return json.dumps(message).encode() + b"\n"


def decode_reply_line(line: bytes, on_progress: ProgressCallback | None) -> JsonObject | None:
    """Return the result in a reply line, or None after passing a progress line to `on_progress`.

    Raise TurnbackError with the reply's code for an error reply, and ConnectionLostError for an incomplete line.
    """
    if not line.endswith(b"\n"):
        raise ConnectionLostError
    message = json.loads(line)
    if "progress" in message:
        if on_progress is not None:
            on_progress(*message["progress"])
        return None
    if not message["ok"]:
        # A daemon that was started before an upgrade sends no code.
        raise TurnbackError(message["error"], code=message.get("code"))
    result: JsonObject = message["result"]
    return result
