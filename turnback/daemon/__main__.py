"""Start-up and shutdown. Prints `ready` once it records, or else an error reply of the protocol."""

import contextlib
import functools
import gc
import importlib
import json
import logging
import os
import resource
import shutil
import signal
import sys
import time
from pathlib import Path
from typing import NoReturn, TextIO

from turnback.daemon import library_imports

if __name__ == "__main__":
    gc.disable()  # imports create no garbage, and collections are a tenth of their time
    library_imports.import_trio()

import trio

from turnback import locations
from turnback.client.client import Client
from turnback.config import load_config
from turnback.daemon import logs, server
from turnback.daemon.background import run_background_tasks
from turnback.daemon.completion import complete_before_exit
from turnback.daemon.daemon import Daemon
from turnback.overlayfs import fusermount, mount_table
from turnback.protocol import framing
from turnback.service.completion import complete_pre_images
from turnback.service.disk_space import enforce_limits
from turnback.service.errors import translate_os_errors
from turnback.service.workspace import OpenWorkspace
from turnback.store.errors import StoreBusyError, TurnbackError
from turnback.store.maintenance.digests import digest_blobs_before_exit
from turnback.store.maintenance.recovery import CRASH_MARKER_FILE, HEARTBEAT_FILE, create_heartbeat_file
from turnback.workspaces.bindings import is_alias

logger = logging.getLogger("turnback.daemon")

_STORE_BUSY_TIMEOUT_SECONDS = 60
_STORE_BUSY_POLL_SECONDS = 0.02
_COVERED_POLL_SECONDS = 0.2


def main(
    store: str,
    workspace: str,
    mountpoint: str | None,
    *,
    allow_other: bool,
    foreground: bool,
    lease: str | None,
    lease_pid: int | None,
) -> NoReturn:
    """Serve `workspace` at `mountpoint` until it is unmounted or the daemon receives SIGTERM, SIGINT or SIGHUP.

    If `mountpoint` is None, mount nothing, and record the processes whose seccomp listeners the daemon is sent.
    `lease` and `lease_pid` are the mount's first lease, which is permanent if they are None.
    """
    if not foreground:
        if os.fork():
            os._exit(0)
        os.setsid()
    try:
        _import_capture(mountpoint)
        _configure_process()
        with translate_os_errors("mount"):
            is_new_store = not os.path.exists(store)
            config = load_config(Path(store))
            open_workspace = _open_workspace(store, workspace)
            log_stream = sys.stderr if foreground else logs.open_log_file(open_workspace.store)
            logs.configure_logging(log_stream)
            if mountpoint is not None:
                _redirect_import_paths(workspace, open_workspace.recorder.tree.root_fd)
            if open_workspace.has_pending_crash_report:
                complete_pre_images(open_workspace, config.max_bytes)
            try:
                daemon = Daemon(open_workspace, config, mountpoint, allow_other=allow_other)
            except BaseException:
                if is_new_store and not open_workspace.last_turn:  # a failed first mount must create no workspace
                    shutil.rmtree(store)
                raise
            daemon.leases.add_lease(lease, lease_pid)
            trio.run(_serve_workspace, daemon, None if foreground else log_stream)
    except TurnbackError as error:
        print(framing.encode_error(error).decode(), end="", flush=True)
    os._exit(0)  # a worker thread may be blocked on a process whose requests are no longer served


def _import_capture(mountpoint: str | None) -> None:
    """Import only the capture in use, so that seccomp needs neither pyfuse3 nor libfuse."""
    if mountpoint is None:
        importlib.import_module("turnback.daemon.seccomp.capture")
        return
    try:
        with library_imports.skip_version_lookups():
            importlib.import_module("turnback.overlayfs.mount")
    except ImportError as error:
        raise fusermount.MountError(f"cannot load FUSE support ({error})", "`turnback doctor` names the fix") from None


def _configure_process() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, [])  # a shim blocks all signals
    os.umask(0)  # the kernel has already applied each caller's umask
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
    # The event loop releases the GIL at every system call, and must reacquire it quickly.
    sys.setswitchinterval(0.0001)
    # The inode table holds many long-lived objects, so full collections would stall the mount and free nothing.
    gc.freeze()
    gc.set_threshold(50_000, 20, 100)
    gc.enable()


def _redirect_import_paths(workspace: str, root_fd: int) -> None:
    """Make later imports bypass the mount, in case turnback or a library is installed inside `workspace`.

    Symlinks are resolved now, because one that leaves `root_fd` through `..` or an absolute path re-enters the mount.
    """

    def redirect_path(path: str) -> str:
        real_path = os.path.realpath(path)
        if locations.is_inside(real_path, workspace):
            return f"/proc/self/fd/{root_fd}{real_path.removeprefix(workspace)}"
        return real_path

    package_paths = [getattr(module, "__path__", None) for module in list(sys.modules.values())]
    for search_path in (sys.path, *package_paths):
        if isinstance(search_path, list):
            search_path[:] = map(redirect_path, search_path)


def _open_workspace(store: str, workspace: str) -> OpenWorkspace:
    """Wait for a command that has the store open, but not for another daemon."""
    deadline = time.monotonic() + _STORE_BUSY_TIMEOUT_SECONDS
    while True:
        try:
            return OpenWorkspace.open(store, workspace)
        except StoreBusyError:
            if time.monotonic() > deadline or Client(workspace, store).is_mounted():
                raise
            time.sleep(_STORE_BUSY_POLL_SECONDS)


async def _serve_workspace(daemon: Daemon, log_file: TextIO | None) -> None:
    store = daemon.workspace.store
    (store.directory / CRASH_MARKER_FILE).unlink(missing_ok=True)  # a slow shim may create it after the recovery
    create_heartbeat_file(store)
    with trio.open_signal_receiver(signal.SIGTERM, signal.SIGINT, signal.SIGHUP) as signals:
        async with trio.open_nursery() as nursery:

            async def serve_until_unmounted() -> None:
                await daemon.capture.serve()
                nursery.cancel_scope.cancel()

            async def stop_after_last_lease() -> None:
                await daemon.leases.unmount_after_last_lease()
                await stop_serving()  # another mount namespace may still hold a copy of the mount

            async def stop_serving() -> None:
                if daemon.seccomp is None:
                    nursery.cancel_scope.cancel()
                    return
                # Calls that have been continued must finish before their steps end.
                async with daemon.locks.acquire_both(), daemon.seccomp.pause_mutations():
                    daemon.registry.end_steps()
                    nursery.cancel_scope.cancel()

            nursery.start_soon(serve_until_unmounted)
            if daemon.mount:
                await daemon.mount.wait_until_initialized()
            if store_alias := _get_store_alias(daemon):
                store_alias.unlink(missing_ok=True)
                store_alias.symlink_to(store.directory.name)
            store.disk_space.refill_reserve()
            serve_connection = functools.partial(server.serve_connection, daemon)
            nursery.start_soon(trio.serve_listeners, serve_connection, [server.create_listener(store.directory)])
            nursery.start_soon(run_background_tasks, daemon)
            nursery.start_soon(stop_after_last_lease)
            _report_ready(log_file)
            await anext(signals)
            await _unmount_lazily(daemon)
            await stop_serving()
        # Signals are still caught here, so a second one cannot interrupt the shutdown.
        with translate_os_errors("unmount"):
            _shut_down(daemon)


def _get_store_alias(daemon: Daemon) -> Path | None:
    """Return the symlink through which clients inside an `--at` mount point find the store."""
    if daemon.mountpoint is None:
        return None
    store_alias = locations.get_store_path(daemon.mountpoint)
    is_available = is_alias(store_alias) or not os.path.lexists(store_alias)
    return Path(store_alias) if is_available and daemon.mountpoint != daemon.workspace.path else None


def _report_ready(log_file: TextIO | None) -> None:
    """In the background, also close the pipe to the parent, which reads it to the end, and write to `log_file`."""
    if log_file is not None:
        os.dup2(log_file.fileno(), sys.stderr.fileno())
    with contextlib.suppress(BrokenPipeError):  # a hook has timed out
        os.write(sys.stdout.fileno(), b"ready\n")
    if log_file is not None:
        os.dup2(log_file.fileno(), sys.stdout.fileno())


async def _unmount_lazily(daemon: Daemon) -> None:
    if (mount := daemon.mount) is None:
        return
    # A covered mount cannot be unmounted, and without a daemon it would fail every request of the outer one.
    while mount_table.find_covering_mount(mount.mountpoint.path):
        await trio.sleep(_COVERED_POLL_SECONDS)
    async with daemon.locks.recorder:
        await mount.synchronize()
        if not mount_table.find_turnback_mount(mount.mountpoint.path):
            return
        unmount = functools.partial(fusermount.unmount, mount.mountpoint.path, lazy=True)
        if error_message := await trio.to_thread.run_sync(unmount):
            logger.warning("unmounting %s failed: %s", daemon.mountpoint, error_message)


def _shut_down(daemon: Daemon) -> None:
    store = daemon.workspace.store
    (store.directory / locations.SOCKET_FILE).unlink(missing_ok=True)
    if store_alias := _get_store_alias(daemon):
        store_alias.unlink(missing_ok=True)
    daemon.capture.close()
    daemon.workspace.bind_store()
    daemon.trash.forward_entries()
    for session in daemon.registry.active_sessions.values():
        daemon.registry.end_turn(session)
    daemon.registry.end_steps()
    post_images = daemon.recorder.post_images
    post_images.read_pending(post_images.pending_count)
    store.sync()  # if this fails, the heartbeat file remains, and the next command recovers and reports a crash
    complete_before_exit(daemon)  # before the heartbeat file is deleted, so that a power loss until then is detected
    (store.directory / HEARTBEAT_FILE).unlink()
    try:
        store.checkpoint()
        digest_blobs_before_exit(store)
        enforce_limits(daemon.workspace, daemon.config)
    except (OSError, TurnbackError) as error:
        logger.warning("maintenance at exit failed: %s", error)


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
