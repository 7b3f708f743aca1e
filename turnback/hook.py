"""`turnback hook HARNESS`: forward one harness event to the daemon, and print the reply in the harness's format.

If no daemon handles the event, `hook_startup` mounts the workspace or tells the user why it cannot.

The hook prints nothing or one JSON object, and always exits with status 0, because any other status can block the
user's prompt. It reports its own failures through `systemMessage`, and logs them to hook.log in turnback's home.

It runs twice per tool call, so import time dominates its cost. It builds its one request itself for that reason:
`turnback.protocol` and `turnback.client` import `typing`.
"""

import json
import os
import socket
import sys
import threading
import time
lazy import traceback
lazy from pathlib import Path
lazy from typing import NoReturn

from turnback.harnesses.hook_payload import InvalidPayloadError, build_event

# These are resolved inside `main`, so that a broken installation is reported like any other exception.
lazy from turnback import locations
lazy from turnback.harnesses import hook_environment, hook_startup
lazy from turnback.store.errors import ForeignStoreError
lazy from turnback.store.linux.ownership import require_own_state_directory
lazy from turnback.text import escape_control_characters
lazy from turnback.workspaces.discovery import find_filtered_workspace, find_mounted_workspace
lazy from turnback.workspaces.tool_environment import get_tool_environment

_DAEMON_TIMEOUT_SECONDS = 3
_TOTAL_TIMEOUT_SECONDS = 5
_MOUNTING_TIMEOUT_SECONDS = 9  # replaces the total; a harness kills the hook after 10
_READ_BYTES = 1 << 16
_MAX_PAYLOAD_BYTES = 256 << 20
_MAX_LOG_BYTES = 1 << 20
_MAX_MARKER_NAME_LENGTH = 200
_LOG_FILE = "hook.log"
_MARKER_DIRECTORY = "unrecorded"
_ENVIRONMENT_EVENTS = ("SessionStart", "sessionStart", "chat.message")

# Acquired by the first thread to finish and never released, so that at most one object is printed.
_exit_lock = threading.Lock()
# Held once the hook has begun to mount.
_mounting_lock = threading.Lock()


class _NoDaemonError(Exception):
    """The event's directory is not mounted, or its daemon has exited."""


class _RequestError(Exception):
    """The daemon did not handle the event. The message has the cause and the fix."""


def main(harness: str, directory: str | None) -> NoReturn:
    """Handle the event on standard input. `directory` overrides the session's. Installed settings call this by name."""
    output = ""
    try:
        threading.Thread(target=_exit_after_timeout, daemon=True).start()
        try:
            output = _handle_event(build_event(harness, _read_stdin(), directory))
        except InvalidPayloadError as error:
            _write_diagnostic(f"ignored a payload from {harness!a}: {error}\n")
    except Exception as error:
        output = _build_message_output(_report_exception(error))
    finally:
        _print_and_exit(output)


def _exit_after_timeout() -> NoReturn:
    """Only an exit interrupts every wait: a read of an open stdin, or a lookup in a mount whose daemon hangs."""
    time.sleep(_TOTAL_TIMEOUT_SECONDS)
    if _mounting_lock.locked():
        time.sleep(_MOUNTING_TIMEOUT_SECONDS - _TOTAL_TIMEOUT_SECONDS)
    message = (
        "turnback: the hook timed out, so recording is affected: this turn or tool call boundary is missing. "
        "Run `turnback doctor` in the workspace."
    )
    _print_and_exit(_build_message_output(message))


def _build_message_output(message: str) -> str:
    return json.dumps({"systemMessage": message})


def _print_and_exit(output: str) -> NoReturn:
    """Uses os._exit because interpreter finalization would add over a tenth to the hook's run time."""
    _exit_lock.acquire()
    try:
        if output:
            os.write(sys.stdout.fileno(), output.encode() + b"\n")
    finally:
        os._exit(0)


def _read_stdin() -> bytearray:
    data = bytearray()
    while chunk := os.read(sys.stdin.fileno(), _READ_BYTES):
        data += chunk
        if len(data) > _MAX_PAYLOAD_BYTES:
            raise InvalidPayloadError(f"it exceeds {_MAX_PAYLOAD_BYTES} bytes")
    return data


def _handle_event(event: dict[str, str]) -> str:
    """Send `event` to the daemon of its workspace, starting that if necessary. Return the output to print."""
    request = {**event, "pid": os.getpid()}
    marker_path = _get_marker_path(event["session_id"])
    try:
        try:
            return _send_event(event, marker_path, is_new_mount=False)
        except _NoDaemonError:
            # A mount that was refused is tried again at the next prompt, not at every tool call.
            if ("tool_name" in event or "tool_use_id" in event) and os.path.exists(marker_path):
                return ""
        _mounting_lock.acquire()
        return hook_startup.mount_and_resend(
            request, marker_path, lambda: _send_event(event, marker_path, is_new_mount=True)
        )
    except _NoDaemonError:
        return hook_startup.report_problem(request, marker_path, "its daemon has exited; run `turnback doctor` there")
    except _RequestError as error:
        return hook_startup.report_problem(request, marker_path, str(error))


def _get_marker_path(session: str) -> str:
    """The marker exists from the first event of `session` that is not recorded until one is."""
    name = session.encode(errors="surrogatepass").hex()[-_MAX_MARKER_NAME_LENGTH:]
    return os.path.join(os.path.dirname(locations.get_stores_directory()), _MARKER_DIRECTORY, name)


def _send_event(event: dict[str, str], marker_path: str, *, is_new_mount: bool) -> str:
    """Return the output from `hook_handler.handle_hook_request`. Raise _NoDaemonError or _RequestError."""
    mount = find_mounted_workspace(event["directory"])
    workspace = mount or find_filtered_workspace(event["directory"])
    if workspace is None:
        raise _NoDaemonError
    request = {**event, "pid": os.getpid(), "is_new_mount": is_new_mount}
    request_line = json.dumps({"v": 1, "op": "hook", "request": request})
    try:
        reply = json.loads(_exchange_lines(workspace.store, request_line))
    except FileNotFoundError, ConnectionError:
        raise _NoDaemonError from None
    except OSError as error:
        raise _RequestError(f"its daemon does not reply ({error}); run `turnback doctor` there") from None
    if not reply["ok"]:
        raise _RequestError(reply["error"])
    if os.path.exists(marker_path):
        hook_startup.remove_marker(marker_path)
    output: str = reply["result"]["output"]
    if mount and event["hook_event_name"] in _ENVIRONMENT_EVENTS and (variables := get_tool_environment(mount.root)):
        return hook_environment.add_environment({**event, "pid": os.getpid()}, output, variables)
    return output


def _exchange_lines(store: str, request_line: str) -> str:
    """Both descriptors are closed at exit."""
    connection = socket.socket(socket.AF_UNIX)
    connection.settimeout(_DAEMON_TIMEOUT_SECONDS)
    connection.connect(locations.get_socket_address(os.open(store, os.O_PATH)))
    connection.sendall(request_line.encode() + b"\n")
    reply_line = b""
    while not reply_line.endswith(b"\n"):
        if not (chunk := connection.recv(_READ_BYTES)):
            raise ConnectionResetError
        reply_line += chunk
    return reply_line.decode()


def _report_exception(error: Exception) -> str:
    """Log the traceback of `error`. Return a message for the user."""
    destination = _write_diagnostic("".join(traceback.format_exception(error)))
    return escape_control_characters(
        f"turnback: the hook failed with {type(error).__name__}: {error}. Recording is affected: turn and tool call "
        f"boundaries may be missing. The traceback is in {destination}"
    )


def _write_diagnostic(text: str) -> str:
    """Write `text` to the log, or to standard error if the log is unavailable. Return the destination's name."""
    try:
        return _append_log(text)
    except (OSError, ImportError, ForeignStoreError) as log_error:
        print(f"{text}cannot write {_LOG_FILE}: {log_error}", file=sys.stderr, flush=True)
        return "the hook's standard error"


def _append_log(text: str) -> str:
    """Append `text` to the hook's log, truncating it first if it exceeds its size limit. Return the log's path."""
    home = os.path.dirname(locations.get_stores_directory())
    require_own_state_directory(Path(home))
    os.makedirs(home, 0o700, exist_ok=True)
    log_path = os.path.join(home, _LOG_FILE)
    log_fd = os.open(log_path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
    with open(log_fd, "a", errors="backslashreplace") as log_file:
        if log_file.tell() > _MAX_LOG_BYTES:
            log_file.truncate(0)
        log_file.write(f"{time.strftime('%Y-%m-%d %H:%M:%S')} {text}")
    return log_path
