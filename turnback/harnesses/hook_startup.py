"""The hook's work when no daemon has handled its event: mount the workspace, or tell the user why it cannot.

This module is not imported for a tool call that is recorded, nor for one in a session that is known not to be.
"""

import contextlib
import errno
import json
import os
import threading
import time
from collections.abc import Callable, Mapping
from pathlib import Path
lazy import hashlib
lazy import tempfile

from turnback import locations
from turnback.harnesses.events import (
    BoundaryOperation,
    HarnessSpec,
    HookEvent,
    UnknownHarnessError,
    find_event_spec,
    find_operation,
    parse_hook_event,
)
from turnback.harnesses.hook_environment import can_set_environment
from turnback.harnesses.hook_output import build_hook_output, build_stop_output
from turnback.harnesses.mount_manager import AutoMountDisabledError, SharedDirectoryError, mount_automatically
from turnback.processes import procfs
from turnback.protocol.framing import SESSION_LEASE_PREFIX
from turnback.store.errors import ForeignStoreError, TurnbackError
from turnback.text import escape_control_characters
from turnback.workspaces import discovery
lazy from turnback.client.lifecycle import Lease, get_fallback_reason
lazy from turnback.store.linux.files import closing_fd, suppress_os_errors
lazy from turnback.store.linux.ownership import require_own_state_directory

_MOUNT_TIMEOUT_SECONDS = 6
_MARKER_LIFETIME_SECONDS = 24 * 3600
_STOPPED = "stopped"
# Claude Code's other sources are timers and notifications, which nobody would send again.
_HUMAN_PROMPT_SOURCES = ("", "user", "sdk")
# ENXIO: the stream is a socket, which cannot be opened again.
_UNAVAILABLE_STREAM_ERRNOS = (errno.ENOENT, errno.EACCES, errno.ENXIO, errno.EAGAIN, errno.EPIPE)
_UNWRITABLE_ERRNOS = (errno.ENOTDIR, errno.EEXIST, errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOSPC, errno.EDQUOT)
_END_OPERATIONS = (BoundaryOperation.CALL_END, BoundaryOperation.TURN_END)


def mount_and_resend(request: Mapping[str, object], marker_path: str, resend: Callable[[], str]) -> str:
    """Mount the workspace of the HookEvent in `request`, and return `resend()`, or else the output for the failure.

    `marker_path` is the file that exists while the session is not being recorded.
    """
    event = parse_hook_event(request)
    try:
        operation = find_operation(event, find_event_spec(event))
    except UnknownHarnessError as error:
        return report_problem(request, marker_path, str(error))
    if operation in (None, BoundaryOperation.SESSION_END):
        return ""
    # Such an event can outlive its harness, and so its mount.
    if operation in _END_OPERATIONS and not _has_daemon_crashed(event.directory):
        return ""
    try:
        _mount_within_timeout(event)
    except AutoMountDisabledError as error:
        if _has_daemon_crashed(event.directory):
            return report_problem(request, marker_path, f"its daemon has died, and {error}", may_stop_prompt=False)
        _write_marker(marker_path, "")
        return ""
    except SharedDirectoryError as error:
        return report_problem(request, marker_path, str(error), may_stop_prompt=False)
    except TurnbackError as error:
        problem = str(error)
        if reason := get_fallback_reason(error):
            command = f"turnback run -- {find_event_spec(event).program}"
            problem = f"{reason}; quit, and start the agent with `{command}`, which needs no mount"
        return report_problem(request, marker_path, problem)
    except OSError as error:
        return report_problem(request, marker_path, f"{error}; run `turnback doctor` there")
    return resend()


def _has_daemon_crashed(directory: str) -> bool:
    """A daemon that exits normally removes its socket."""
    workspaces = [discovery.find_workspace(directory), *discovery.list_histories(directory)]
    return any(os.path.exists(os.path.join(store, locations.SOCKET_FILE)) for _, store in filter(None, workspaces))


def _mount_within_timeout(event: HookEvent) -> None:
    """A harness discards the output of a hook that it kills, and would then run the prompt with no warning."""
    errors: list[Exception] = []

    def run_mount() -> None:
        try:
            # The session's own lease, so that a mount that comes up after this hook has exited still records it.
            lease = Lease(SESSION_LEASE_PREFIX + event.session_id, procfs.find_harness_pid(event.pid))
            mount_automatically(event.directory, lease, can_set_environment=can_set_environment(event.harness))
        except Exception as error:
            errors.append(error)

    thread = threading.Thread(target=run_mount, daemon=True)
    thread.start()
    thread.join(_MOUNT_TIMEOUT_SECONDS)
    if thread.is_alive():
        message = f"mounting takes over {_MOUNT_TIMEOUT_SECONDS} seconds; wait until `turnback status` shows the mount"
        raise TurnbackError(message, code="mount_timeout")
    if errors:
        raise errors[0]


def report_problem(
    request: Mapping[str, object], marker_path: str, problem: str, *, may_stop_prompt: bool = True
) -> str:
    """Return the output that stops the session's first prompt, or that warns: on each prompt, and otherwise once."""
    event = parse_hook_event(request)
    try:
        spec = find_event_spec(event)
    except UnknownHarnessError as error:
        return json.dumps({"systemMessage": f"turnback is not recording this session: {error}."})
    operation = find_operation(event, spec)
    # A harness may discard the output of the events that end something, which would lose a single warning.
    if operation in (None, BoundaryOperation.SESSION_END, *_END_OPERATIONS):
        return ""
    message = escape_control_characters(f"turnback is not recording this session in {event.directory}: {problem}.")
    is_prompt = operation is BoundaryOperation.TURN_BEGIN
    if is_prompt and may_stop_prompt and _should_stop_prompt(event, spec, marker_path):
        reason = f"{message} This prompt was not sent. Send it again to continue without undo."
        _print_in_codex_exec(event, reason)
        return json.dumps(build_stop_output(spec, reason))
    if is_prompt:
        _print_in_codex_exec(event, message)
    if _read_marker(marker_path) is None:
        _write_marker(marker_path, "")
    elif not is_prompt:
        return ""
    return json.dumps(build_hook_output(spec, event.hook_event_name, message=message))


def _print_in_codex_exec(event: HookEvent, message: str) -> None:
    """`codex exec` prints neither a hook's message nor why it stopped a prompt, so write to its standard error."""
    if event.harness != "codex":
        return
    harness_pid = procfs.find_harness_pid(event.pid)
    program, *arguments = procfs.read_proc_file(harness_pid, "cmdline").split(b"\0")
    if not os.path.basename(program).startswith(b"codex") or not {b"exec", b"e"} & set(arguments):
        return
    flags = os.O_WRONLY | os.O_APPEND | os.O_NOCTTY | os.O_NONBLOCK
    with (
        suppress_os_errors("writing to codex exec", *_UNAVAILABLE_STREAM_ERRNOS),
        closing_fd(os.open(f"/proc/{harness_pid}/fd/2", flags)) as stderr_fd,
    ):
        os.write(stderr_fd, f"{message}\n".encode())


def _should_stop_prompt(event: HookEvent, spec: HarnessSpec, marker_path: str) -> bool:
    """Return True once per session, and only if that is remembered, so that the user can always continue."""
    if not spec.can_stop_prompt or event.source not in _HUMAN_PROMPT_SOURCES or _read_marker(marker_path) == _STOPPED:
        return False
    if not _write_marker(marker_path, _STOPPED):
        return False
    # A headless harness exits when its prompt is stopped, so it sends the prompt again in a new session.
    prompt_digest = hashlib.sha256(ascii((event.directory, event.prompt)).encode()).hexdigest()
    prompt_marker_path = os.path.join(os.path.dirname(marker_path), f"prompt-{prompt_digest}")
    stopped_pid = _read_marker(prompt_marker_path) or ""
    if stopped_pid.isdecimal() and not procfs.is_process_alive(int(stopped_pid)):
        return False
    return _write_marker(prompt_marker_path, str(procfs.find_harness_pid(event.pid)))


def remove_marker(path: str) -> None:
    """Record that the session of the marker `path` is being recorded again."""
    Path(path).unlink(missing_ok=True)


def _get_fallback_path(path: str) -> Path:
    """The cause of the problem may be that turnback's home is not writable."""
    return Path(tempfile.gettempdir(), f"turnback-{os.getuid()}-{hashlib.sha256(os.fsencode(path)).hexdigest()}")


def _read_marker(path: str) -> str | None:
    for candidate in (Path(path), _get_fallback_path(path)):
        with contextlib.suppress(FileNotFoundError, NotADirectoryError, PermissionError):
            stat_result = candidate.lstat()
            if stat_result.st_uid == os.getuid() and time.time() - stat_result.st_mtime < _MARKER_LIFETIME_SECONDS:
                return candidate.read_text(errors="replace")
    return None


def _write_marker(path: str, content: str) -> bool:
    """Return False if no location is writable. The session is reported as unrecorded in either case."""
    for candidate in (Path(path), _get_fallback_path(path)):
        with contextlib.suppress(ForeignStoreError), suppress_os_errors(f"writing {candidate}", *_UNWRITABLE_ERRNOS):
            if candidate == Path(path):
                _prepare_marker_directory(candidate.parent)
            _create_marker(candidate, content)
            return True
    return False


def _create_marker(path: Path, content: str) -> None:
    path.unlink(missing_ok=True)
    marker_fd = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
    try:
        with open(marker_fd, "w") as marker_file:
            marker_file.write(content)
    except OSError:
        path.unlink(missing_ok=True)  # a full disk leaves an empty marker, which would hide the fallback
        raise


def _prepare_marker_directory(directory: Path) -> None:
    """Create `directory`, and delete its expired markers."""
    require_own_state_directory(directory)
    directory.parent.mkdir(0o700, parents=True, exist_ok=True)
    directory.mkdir(0o700, exist_ok=True)
    for marker in directory.iterdir():
        with contextlib.suppress(FileNotFoundError):  # a concurrent hook has deleted it
            if time.time() - marker.lstat().st_mtime > _MARKER_LIFETIME_SECONDS:
                marker.unlink()
