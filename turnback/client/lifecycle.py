"""Start and stop a workspace's daemon."""

import contextlib
import json
import os
import select
import signal
import subprocess
import time
from collections.abc import Iterable, Mapping
from typing import Literal, NamedTuple

from turnback import locations
from turnback.client.client import Client
from turnback.client.mount_safety import (
    build_capture_conflict,
    check_mount_safety,
    check_seccomp_safety,
    describe_process,
    require_directory,
)
from turnback.overlayfs import fusermount, mount_table
from turnback.processes import mount_users, procfs
from turnback.protocol import framing
from turnback.protocol.errors import ConnectionLostError, MountBusyError, MountUnavailableError, NotMountedError
from turnback.store.errors import StoreBusyError, TurnbackError
from turnback.workspaces import bindings, discovery, shims
lazy from turnback.client.seccomp_probe import require_seccomp
lazy from turnback.store.linux import syscalls

type CaptureChoice = Literal["auto", "fuse", "seccomp"]

_DAEMON_LISTEN_TIMEOUT_SECONDS = 5
_CONTENTION_TIMEOUT_SECONDS = 30
_DAEMON_EXIT_TIMEOUT_SECONDS = 600  # without progress
_PROGRESS_POLL_SECONDS = 0.2
_TRANSIENT_USE_TIMEOUT_SECONDS = 2
_RETRY_INTERVAL_SECONDS = 0.02
_MAX_LISTED_PROCESSES = 5
_LEASE_NAME_BYTES = 8
_DAEMON_EXITED_CODES = (ConnectionLostError.code, NotMountedError.code)


class MountResult(NamedTuple):
    """`started` is false if the daemon was running already. For seccomp, `mountpoint` is the workspace."""

    client: Client
    workspace: str
    mountpoint: str
    started: bool
    lease: str | None = None  # for `release_mount`
    was_permanent: bool = False  # `turnback mount` had mounted it already
    capture: Literal["fuse", "seccomp"] = "fuse"
    fallback_reason: str = ""  # why `auto` could not mount


class Lease(NamedTuple):
    """Keeps a workspace mounted until it is released or the process `pid` exits."""

    name: str
    pid: int


class _MountRaceError(Exception):
    """A concurrent mount caused `error`, and ended before this process could join it."""

    def __init__(self, error: TurnbackError) -> None:
        super().__init__(error)
        self.error = error


def mount_workspace(
    directory: str,
    *,
    capture: CaptureChoice | None = None,
    at: str | None = None,
    allow_other: bool = False,
    foreground: bool = False,
    is_leased: bool = False,
    lease: Lease | None = None,
) -> MountResult:
    """Mount the workspace that `discovery.select_workspace` selects for `directory`, unless it is mounted.

    `at` is a separate mount point. With `foreground`, return only after the daemon has exited. The mount becomes
    permanent unless `is_leased`, in which case this process needs it only until it exits or calls `release_mount`.
    `lease` takes the place of that lease, for a mount that must outlive this process.

    A `capture` of "seccomp" starts a daemon without a mount, and "auto" does so if it cannot mount. Both join any
    running daemon, which "fuse" does only for a mount. The default is "fuse", except inside a seccomp run.
    """
    if is_leased and lease is None:
        lease = Lease(os.urandom(_LEASE_NAME_BYTES).hex(), os.getpid())
    directory = os.path.realpath(directory)
    deadline = time.monotonic() + _CONTENTION_TIMEOUT_SECONDS
    while True:
        try:
            return _mount_or_join(directory, lease, capture, at=at, allow_other=allow_other, foreground=foreground)
        except _MountRaceError as race:
            if time.monotonic() > deadline:
                raise race.error from None


def _mount_or_join(
    directory: str,
    lease: Lease | None,
    capture: CaptureChoice | None,
    *,
    at: str | None,
    allow_other: bool,
    foreground: bool,
) -> MountResult:
    if mount := discovery.find_mounted_workspace(directory):
        mount_users.unmount_if_disconnected(mount.root)
    require_directory(directory)
    workspace, store = location = discovery.select_workspace(directory)
    is_in_run = mount is None and discovery.find_filtered_workspace(directory) is not None
    capture = capture or ("seccomp" if is_in_run and at is None else "fuse")
    if existing_mount := _join_existing_mount(location, lease, capture):
        return existing_mount
    if is_in_run and shims.find_enclosing_store(os.getppid()):  # not the shim itself
        # A daemon started from here would inherit the filter, and wait for itself.
        time.sleep(_RETRY_INTERVAL_SECONDS)
        raise _MountRaceError(NotMountedError(f"the daemon of {workspace} has not restarted; run `turnback doctor`"))
    with contextlib.suppress(FileNotFoundError):  # a new workspace has no store
        binding = bindings.read_binding(store)
        workspace = bindings.locate_directory(binding, location.root) or binding.path
    mountpoint = workspace if at is None else os.path.realpath(at)
    daemon_arguments = {"store": store, "workspace": workspace, "allow_other": allow_other, "foreground": foreground}
    lease_name, lease_pid = lease or (None, None)
    daemon_arguments |= {"lease": lease_name, "lease_pid": lease_pid}
    try:
        fallback_reason = _start_capture(daemon_arguments, workspace, mountpoint, capture)
    except TurnbackError as error:
        was_mounted = mount is not None or discovery.find_mounted_workspace(directory) is not None
        if existing_mount := _wait_for_concurrent_mount(directory, lease, capture):
            return existing_mount
        if error.code == StoreBusyError.code or (was_mounted and discovery.find_mounted_workspace(directory) is None):
            raise _MountRaceError(error) from None
        raise
    result = MountResult(Client(mountpoint, store), workspace, mountpoint, started=True, lease=lease_name)
    return result if fallback_reason is None else result._replace(capture="seccomp", fallback_reason=fallback_reason)


def _start_capture(
    arguments: Mapping[str, object], workspace: str, mountpoint: str, capture: CaptureChoice
) -> str | None:
    """Start the daemon. Return None if it has mounted, or else why it could not, which is empty if it did not try."""
    reason = ""
    if capture != "seccomp":
        try:
            check_mount_safety(workspace, mountpoint)
            fusermount.require_fuse(mountpoint)
            _start_daemon({**arguments, "mountpoint": mountpoint})
        except TurnbackError as error:
            if capture == "fuse" or not (reason := get_fallback_reason(error)):
                raise
        else:
            return None
    check_seccomp_safety(workspace)
    require_seccomp(reason)
    _start_daemon({**arguments, "mountpoint": None})
    return reason


def get_fallback_reason(error: TurnbackError) -> str:
    """Return the cause of a failure to mount if seccomp may record instead, or else an empty string."""
    if isinstance(error, MountUnavailableError | fusermount.MountError):
        return error.reason
    return str(error) if error.code == fusermount.MountError.code else ""  # from the daemon


def _join_existing_mount(
    location: discovery.Location, lease: Lease | None, capture: CaptureChoice
) -> MountResult | None:
    """If `location` has a daemon, acquire `lease`, or a permanent one if that is None."""
    client = Client(*location)
    if not os.path.exists(client.store) or not client.is_mounted():
        return None
    mount_info = client.get_mount_info()
    if mount_info["pid"] is None:
        return None
    if mount_info["mountpoint"] is None and capture == "fuse":
        _release_lease(client, "", framing.ignore_progress)  # an unused daemon then exits without further delay
        if client.is_mounted():
            raise build_capture_conflict(mount_info["workspace"])
        return None
    lease_name, lease_pid = lease or (None, None)
    try:
        reply = client.acquire_lease(lease=lease_name, pid=lease_pid)
    except TurnbackError as error:
        if error.code not in _DAEMON_EXITED_CODES:
            raise
        return None
    return MountResult(
        client,
        mount_info["workspace"],
        mount_info["mountpoint"] or mount_info["workspace"],
        started=False,
        lease=lease_name,
        was_permanent=reply["was_permanent"],
        capture="fuse" if mount_info["mountpoint"] else "seccomp",
    )


def _wait_for_concurrent_mount(directory: str, lease: Lease | None, capture: CaptureChoice) -> MountResult | None:
    """Return the mount that another command has made meanwhile. Its daemon listens only shortly after mounting."""
    deadline = time.monotonic() + _DAEMON_LISTEN_TIMEOUT_SECONDS
    while not (existing_mount := _join_existing_mount(discovery.select_workspace(directory), lease, capture)):
        if time.monotonic() > deadline or discovery.find_mounted_workspace(directory) is None:
            break
        time.sleep(_RETRY_INTERVAL_SECONDS)
    return existing_mount


def _start_daemon(daemon_arguments: Mapping[str, object]) -> None:
    """Run the daemon until it closes its stdout, whose last line is `ready` or an error reply."""
    encoded_arguments = json.dumps(daemon_arguments)
    foreground = daemon_arguments["foreground"]
    environment = dict(os.environ)
    if environment.get("TURNBACK_HOME"):
        # A relative path would resolve differently in the daemon's working directory.
        environment["TURNBACK_HOME"] = os.path.dirname(locations.get_stores_directory())
    with subprocess.Popen(
        [*locations.get_interpreter_command(), "-m", "turnback.daemon", encoded_arguments],
        env=environment,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=None if foreground else subprocess.STDOUT,
        cwd="/",
    ) as daemon:
        if foreground:
            for signal_number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
                signal.signal(signal_number, lambda *_: daemon.terminate())
        output, _ = daemon.communicate()
    last_line = output.strip().rpartition(b"\n")[2]
    if last_line == b"ready":
        return
    if last_line.startswith(b"{"):
        framing.decode_reply_line(last_line + b"\n", None)  # raises the daemon's error
    # The interpreter failed, and this is the last line of its traceback.
    message = os.fsdecode(last_line) or "no output"
    raise TurnbackError(f"the daemon did not start ({message}); run `turnback doctor`", code="daemon_start_failed")


def unmount_workspace(client: Client, on_progress: framing.ProgressCallback = framing.ignore_progress) -> bool:
    """Unmount and wait for the daemon to exit. Return whether the workspace was mounted.

    Raise MountBusyError if a process uses the mount, except as the working directory of this process or an ancestor.
    """
    return _stop_daemon(client, on_progress)


def release_mount(mount: MountResult, on_progress: framing.ProgressCallback = framing.ignore_progress) -> bool:
    """Release the lease of `mount`. If it was the last and the mount is idle, wait for the daemon to unmount and exit.

    Return False if only a busy mount or an open turn keeps it mounted. The daemon then unmounts when that ends.
    """
    if mount.lease is None or not mount.client.is_mounted():
        mount_users.unmount_if_disconnected(mount.mountpoint)
        return True
    return _release_lease(mount.client, mount.lease, on_progress)


def _release_lease(client: Client, lease: str, on_progress: framing.ProgressCallback) -> bool:
    if (daemon_pid := client.get_mount_info()["pid"]) is None:
        return True
    try:
        pidfd = syscalls.pidfd_open(daemon_pid)
    except ProcessLookupError:  # a concurrent command has stopped it
        return True
    try:
        try:
            reply = client.release_lease(lease)
            if not reply["unmounted"]:
                return reply["leased"]
        except TurnbackError as error:
            if error.code not in _DAEMON_EXITED_CODES:
                raise
        _wait_for_exit(pidfd, client.store, on_progress)
    finally:
        os.close(pidfd)
    return True


def unmount_unless_busy(mountpoint: str) -> bool:
    """Unmount from a worker thread of the daemon, unless a process uses the mount. Return whether it did."""
    try:
        _unmount_or_raise(mountpoint, os.getpid(), allow_caller_cwd=False)
    except MountBusyError:
        return False
    return True


def _stop_daemon(client: Client, on_progress: framing.ProgressCallback) -> bool:
    mount_info = client.get_mount_info()
    mountpoint = mount_info["mountpoint"]
    daemon_pid = mount_info["pid"]
    if daemon_pid is None:
        mount_users.unmount_if_disconnected(client.root)
        return False
    if mountpoint is None:
        if pids := [pid for pid in shims.list_shim_children(client.store) if pid != daemon_pid]:
            raise _build_busy_error(mount_info["workspace"], map(describe_process, pids[:_MAX_LISTED_PROCESSES]))
    elif outer_mount := mount_table.find_covering_mount(mountpoint):
        raise MountBusyError(f"{mountpoint} is in use by the mount of {outer_mount.path}; unmount that first")
    try:
        pidfd = syscalls.pidfd_open(daemon_pid)
    except ProcessLookupError:  # a concurrent command has stopped it
        return True
    try:
        if mountpoint is not None:
            _unmount_or_raise(mountpoint, daemon_pid, allow_caller_cwd=True)
        # Another mount namespace may hold a copy of the mount, in which case unmounting does not stop the daemon.
        with contextlib.suppress(ProcessLookupError):
            syscalls.pidfd_send_signal(pidfd, signal.SIGTERM)
        _wait_for_exit(pidfd, client.store, on_progress)
    finally:
        os.close(pidfd)
    return True


def _wait_for_exit(pidfd: int, store: str, on_progress: framing.ProgressCallback) -> None:
    """The daemon completes the pre-images of large files before it exits, and writes its progress to a file."""
    deadline = time.monotonic() + _DAEMON_EXIT_TIMEOUT_SECONDS
    previous_text = ""
    while not select.select([pidfd], [], [], _PROGRESS_POLL_SECONDS)[0] and time.monotonic() < deadline:
        with contextlib.suppress(FileNotFoundError), open(os.path.join(store, locations.PROGRESS_FILE)) as file:
            text = file.read()
            if text.endswith("\n") and text != previous_text:  # it is empty while it is being rewritten
                previous_text = text
                deadline = time.monotonic() + _DAEMON_EXIT_TIMEOUT_SECONDS
                on_progress(*map(int, text.split()))


def _unmount_or_raise(mountpoint: str, daemon_pid: int, *, allow_caller_cwd: bool) -> None:
    """If only allowed working directories keep the mount busy, leave it for the daemon to unmount lazily."""
    deadline = time.monotonic() + _TRANSIENT_USE_TIMEOUT_SECONDS
    while mount_table.find_turnback_mount(mountpoint):
        error_message = fusermount.unmount(mountpoint)
        if error_message is None:
            return
        links_by_pid = {
            pid: links
            for pid, links in mount_users.find_mount_users(mountpoint).items()
            if daemon_pid not in procfs.get_ancestor_pids(pid)
        }
        ignored_pids = set(procfs.get_ancestor_pids(os.getpid())) if allow_caller_cwd else set()
        blocking_pids = [pid for pid, links in links_by_pid.items() if pid not in ignored_pids or links != ["cwd"]]
        if blocking_pids:
            raise _build_busy_error(mountpoint, map(describe_process, blocking_pids[:_MAX_LISTED_PROCESSES]))
        if links_by_pid:
            return
        # No user is visible, so the cause is probably one system call, such as a stat by an editor.
        if time.monotonic() > deadline:
            raise _build_busy_error(mountpoint, [f"a process that is not visible in /proc ({error_message})"])
        time.sleep(_RETRY_INTERVAL_SECONDS)


def _build_busy_error(mountpoint: str, process_descriptions: Iterable[str]) -> MountBusyError:
    processes = ", ".join(process_descriptions)
    return MountBusyError(f"{mountpoint} is in use by {processes}; leave or stop that, then unmount again")
