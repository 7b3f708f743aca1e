"""One recorded workspace: runs each request with the isolation that the dispatch table requires."""

import contextlib
import dataclasses
import functools
import os
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from typing import Any

import trio

from turnback import locations
from turnback.client.operations import BaseClient
from turnback.config import Config, load_config
from turnback.daemon.attribution import Attribution
from turnback.daemon.boundaries import POST_IMAGE_BATCH_SIZE, BoundaryHandler
from turnback.daemon.edits import PendingEdits
from turnback.daemon.host import ActivityFlag, DaemonHost
from turnback.daemon.leases import MountLeases
from turnback.daemon.lifetime import ListenerLifetime, MountLifetime
from turnback.daemon.locks import DaemonLocks
from turnback.daemon.logs import log_request
from turnback.daemon.nesting import NestedMounts
from turnback.daemon.owners import find_identified_sessions, find_owners
from turnback.daemon.restore_isolation import PlanOutdatedError, RestoreIsolation, wait_for_stale_transactions
from turnback.daemon.sessions import SessionRegistry
from turnback.daemon.trash import TrashForwarder
from turnback.protocol import framing, replies, requests
from turnback.protocol.errors import BadRequestError, SyncFailedError
from turnback.protocol.framing import JsonObject, ProgressCallback
from turnback.service.context import RequestContext
from turnback.service.dispatch import ROUTES, Isolation, Route
from turnback.service.errors import translate_os_errors
from turnback.service.file_uses import begin_file_use_scan
from turnback.service.workspace import OpenWorkspace
from turnback.store.errors import TurnbackError
lazy from turnback.daemon.seccomp.capture import SeccompCapture

# Deferred to shorten start-up: a daemon usually serves at most one harness. Resolved on a worker thread.
lazy from turnback.harnesses.dsh.commands import handle_dsh_request
lazy from turnback.harnesses.hook_handler import handle_hook_request
lazy from turnback.overlayfs.mount import Mount, ReplacedNodes
lazy from turnback.restore.footprint import Footprint
lazy from turnback.restore.plan import Plan
lazy from turnback.restore.report import RestoreReport

type RequestHandler = Callable[[requests.Request, ProgressCallback], Awaitable[JsonObject]]

_MAX_ADAPTER_THREADS = 32


class Daemon:
    """Constructing it mounts the workspace. If `mountpoint` is None, it records through seccomp instead.

    `capture` is whichever of `mount` and `seccomp` is not None. Implements `service.context.MountState`.
    """

    def __init__(self, workspace: OpenWorkspace, config: Config, mountpoint: str | None, *, allow_other: bool) -> None:
        self.workspace = workspace
        self.config = config
        self.recorder = workspace.recorder
        self.locks = DaemonLocks()
        self.activity = ActivityFlag()
        self.registry = SessionRegistry(workspace)
        self.attribution = Attribution(self.registry, mountpoint or workspace.path)
        self._nested_mounts = NestedMounts(workspace.store.directory, mountpoint)
        self.trash = TrashForwarder(workspace)
        host = DaemonHost(workspace, self.attribution, self.locks, self.activity, self._nested_mounts, self.trash)
        self._restore_count = 0  # of the requests in progress
        self.mount: Mount | None = None
        self.seccomp: SeccompCapture | None = None
        self.capture: Mount | SeccompCapture
        if mountpoint is None:
            stores_directory = os.path.realpath(locations.get_stores_directory())
            self.capture = self.seccomp = seccomp = SeccompCapture(self.recorder, host, stores_directory)
            lifetime = ListenerLifetime(lambda: seccomp.listener_count, lambda: self._restore_count)
            self.leases = MountLeases(lifetime, self.count_active_turns)
        else:
            self.capture = self.mount = mount = Mount(
                self.recorder,
                host,
                mountpoint,
                allow_other=allow_other,
                max_watches=config.max_watches,
                python_command=locations.get_interpreter_command(),
                log_path=workspace.store.directory / locations.DAEMON_LOG_FILE,
            )
            self.leases = MountLeases(MountLifetime(lambda: mount.mountpoint.path), self.count_active_turns)
        self._boundaries = BoundaryHandler(
            workspace, self.capture, self.seccomp, self.registry, self.attribution, self.locks
        )
        self._edits = PendingEdits()
        # Adapters wait for requests that need worker threads, so they must not exhaust trio's default limiter.
        self._adapter_limiter = trio.CapacityLimiter(_MAX_ADAPTER_THREADS)

    @property
    def mountpoint(self) -> str | None:
        """The current path of the mount point, which changes if an ancestor is renamed."""
        return self.mount.mountpoint.path if self.mount else None

    @property
    def unwatched_directory_count(self) -> int:
        return self.mount.unwatched_directory_count if self.mount else 0

    @property
    def refused_write_times(self) -> Mapping[bytes, float]:
        return self.mount.refused_write_times if self.mount else {}

    @property
    def unrecorded_programs(self) -> Mapping[str, int]:
        return self.seccomp.unrecorded_programs if self.seccomp else {}

    def count_active_turns(self) -> int:
        return self.registry.count_active_turns()

    async def attach_listener(self, fds: list[int], shim_pid: int) -> JsonObject:
        """Record the processes of the seccomp listener in `fds`, whose ownership passes to the daemon."""
        await self.leases.wait_for_unmount_attempt()
        if self.seccomp is None:
            for fd in fds:
                os.close(fd)
            raise TurnbackError(f"{self.workspace.path} is mounted, so it needs no filter", code="capture_conflict")
        self.activity.mark_active()
        await self.seccomp.add_listener(fds, shim_pid)
        return {}

    async def handle_request(self, request: requests.Request, report_progress: ProgressCallback) -> JsonObject:
        """Return the result of `request`, or raise TurnbackError."""
        route = ROUTES[type(request)]
        with log_request(request), translate_os_errors(request.op):
            if route.isolation is not Isolation.NONE:
                await self.forward_trash()
            reply = dict(await self._run_route(route, request, report_progress))
            # No caller shows the user the reply to a lease request.
            is_lease_request = isinstance(request, requests.AcquireLeaseRequest | requests.ReleaseLeaseRequest)
            if (
                self.workspace.has_pending_crash_report
                and route.isolation is not Isolation.NONE
                and not is_lease_request
            ):
                reply |= await self._run_with_database(self.workspace.take_crash_report)
            return reply

    async def forward_trash(self) -> None:
        """Move what was trashed on the mount to the home trash. Call this before the open steps may end."""
        if self.trash.pending_steps:
            async with self.locks.acquire_both():
                async with self.capture.pause_mutations():
                    await trio.to_thread.run_sync(self.trash.forward_entries)
                await self.capture.synchronize()

    async def _run_route(
        self, route: Route, request: requests.Request, report_progress: ProgressCallback
    ) -> Mapping[str, object]:
        context = RequestContext(self.workspace, self, report_progress)
        match route.isolation:
            case Isolation.NONE:
                return route.run_handler(context, request)
            case Isolation.RECORDER:
                async with self.locks.recorder:
                    reply = route.run_handler(context, request)
                    self.recorder.flush()
                return reply
            case Isolation.DATABASE:
                return await self._run_with_database(lambda: route.run_handler(context, request))
            case Isolation.RESTORE:
                self._restore_count += 1
                try:
                    return await self._run_restore(route, context, request)
                finally:
                    self._restore_count -= 1
            case Isolation.PRIVILEGED:
                message = "the socket cannot destroy history; use `turnback gc` or `turnback purge`"
                raise TurnbackError(message, code="privilege_required")
            case Isolation.DAEMON:
                return await self._handle_daemon_request(context, request)

    async def _handle_daemon_request(self, context: RequestContext, request: requests.Request) -> Mapping[str, object]:
        match request:
            case requests.BoundaryRequest():
                await self.leases.update_session_lease(request)
                self.activity.mark_active()
                try:
                    reply = await self._boundaries.handle_boundary(request)
                except SyncFailedError:  # the turn has ended nevertheless
                    await self._nested_mounts.mirror_boundary(request)
                    raise
                await self._nested_mounts.mirror_boundary(request)
                return reply
            case requests.EditBeginRequest() | requests.EditEndRequest():
                if self.seccomp:  # a mount sees the edit itself
                    self.activity.mark_active()
                    async with self.locks.acquire_both(), self.seccomp.pause_mutations():
                        await trio.to_thread.run_sync(self._record_edit, request)
                return {}
            case requests.AcquireLeaseRequest():
                return await self.leases.handle_acquire(request)
            case requests.ReleaseLeaseRequest():
                return await self.leases.handle_release(request)
            case requests.GetOwnersRequest():
                self.activity.mark_active()  # the periodic sync expires the process cache
                process = await self.attribution.find_process(request.pid)
                return replies.OwnersReply(
                    sessions=[session.name for session in find_owners(self.registry, process).sessions],
                    nearest_sessions=[session.name for session in find_identified_sessions(self.registry, process)],
                )
            case requests.PrivilegedRequest():
                return await self._handle_privileged_request(context, request)
            case requests.HookRequest() | requests.DshRequest():
                return await trio.to_thread.run_sync(self._run_adapter, request, limiter=self._adapter_limiter)
        raise NotImplementedError(f"the daemon has no handler for {request.op}")

    def _record_edit(self, request: requests.EditBeginRequest | requests.EditEndRequest) -> None:
        if isinstance(request, requests.EditEndRequest):
            self._edits.end_edit(self.workspace, request)
        elif session := self.registry.active_sessions.get(request.session):
            self._edits.begin_edit(self.workspace, self.registry, session, request)
        else:
            raise BadRequestError(f"the session {request.session} has not begun; send `call_begin` first")

    async def _run_with_database[Result](self, function: Callable[[], Result]) -> Result:
        async with (
            self.locks.database,
            self.seccomp.hide_unchanged_files() if self.seccomp else contextlib.nullcontext(),
        ):
            await self._flush_post_images()
            return await trio.to_thread.run_sync(function)

    async def _flush_post_images(self, *, for_restore: bool = False) -> None:
        """Write the pending post-images to the intent log. Requires the database lock, which excludes restores."""
        post_images = self.recorder.post_images
        while post_images.pending_content_count if for_restore else post_images.pending_count:
            post_images.read_pending(POST_IMAGE_BATCH_SIZE)
            await trio.lowlevel.checkpoint()
        self.recorder.flush()

    @contextlib.asynccontextmanager
    async def _quiesce_mount(self, *, for_restore: bool = False) -> AsyncIterator[None]:
        """Pause mutations, end all steps and log all post-images. Requires both locks."""
        # What a large step has left to do is done before the pause.
        await self.capture.synchronize()
        self.registry.end_steps()
        await self._flush_post_images(for_restore=for_restore)
        if self.workspace.store.log.sealed_segments:
            await trio.to_thread.run_sync(self.workspace.store.checkpoint)
        async with self.capture.pause_mutations():
            self.registry.end_steps()
            await self._flush_post_images(for_restore=for_restore)
            yield

    async def _run_restore(
        self, route: Route, context: RequestContext, request: requests.Request
    ) -> Mapping[str, object]:
        isolation = RestoreIsolation(self.capture.narrow_pause)
        replaced_nodes: ReplacedNodes = {}
        revoked_inodes: list[int] = []
        journal_paths: set[bytes] = set()
        database_inodes: set[int] = set()
        reports: list[RestoreReport] = []  # stays empty if the handler applies no plan

        def end_planning(plan: Plan) -> None:
            trio.from_thread.run_sync(isolation.end_planning, Footprint(plan))

        def prepare_mount(plan: Plan) -> None:
            if self.mount:
                replaced_nodes.update(trio.from_thread.run_sync(self.mount.prepare_restore, plan.replaced_paths))
                revoked_inodes.extend(plan.revoked_inodes)
                journal_paths.update(plan.journal_paths)
                database_inodes.update(plan.database_inodes)

        def run_handler() -> Mapping[str, object]:
            with self.workspace.open_worker_view() as workspace:
                return route.run_handler(dataclasses.replace(context, workspace=workspace), request)

        self.activity.mark_active()
        async with self.locks.acquire_both():
            context = dataclasses.replace(
                context,
                before_planning=lambda: trio.from_thread.run_sync(isolation.begin_planning),
                after_planning=end_planning,
                before_apply=prepare_mount,
                after_apply=reports.append,
            )
            while True:
                finish_scan = await trio.to_thread.run_sync(begin_file_use_scan, context)
                context = dataclasses.replace(context, finish_file_use_scan=finish_scan)
                with contextlib.suppress(PlanOutdatedError):
                    async with self._quiesce_mount(for_restore=True):
                        try:
                            reply = await trio.to_thread.run_sync(run_handler)
                        finally:
                            if self.mount:
                                self.mount.finish_restore(replaced_nodes, revoked_inodes)
                            self.registry.end_steps()  # a step must not span the restore of one of its paths
                        if self.mount:
                            self.mount.refuse_journal_writes(journal_paths)
                    break
            for report in reports:
                self.recorder.post_images.cancel_reads(set(report.removed_paths))
                if self.mount:
                    wait = functools.partial(wait_for_stale_transactions, self.mount.device_number, database_inodes)
                    await self.mount.notify_restore(report.deleted, report.created, replaced_nodes, wait)
        return reply

    async def _handle_privileged_request(
        self, context: RequestContext, privileged_request: requests.PrivilegedRequest
    ) -> Mapping[str, object]:
        """Run the request in the file that the token names. Creating that file required write access to the store."""
        store_directory = self.workspace.store.directory
        path = store_directory / (framing.PRIVILEGED_REQUEST_PREFIX + privileged_request.token)
        try:
            request = requests.parse_request_line(path.read_bytes())
        except FileNotFoundError:
            raise BadRequestError(f"{path} does not exist; write the request to that file first") from None
        path.unlink()
        route = ROUTES[type(request)]
        if route.isolation is not Isolation.PRIVILEGED:
            raise BadRequestError(f"an order must be for gc or purge, not {request.op}")
        # Background maintenance uses the new limits from now on.
        self.config = await trio.to_thread.run_sync(load_config, store_directory)
        async with self.locks.acquire_both(), self._quiesce_mount():
            return await trio.to_thread.run_sync(route.run_handler, context, request)

    def _run_adapter(self, request: requests.HookRequest | requests.DshRequest) -> Mapping[str, object]:
        """Let a harness's adapter translate its own request to those of the protocol. Runs on a worker thread."""
        client = _InProcessClient(self.handle_request)
        if isinstance(request, requests.HookRequest):
            return handle_hook_request(client, request.request)
        return handle_dsh_request(client, request.request)


class _InProcessClient(BaseClient):
    """Sends requests from one of the daemon's worker threads to its event loop."""

    def __init__(self, handle_request: RequestHandler) -> None:
        self._handle_request = handle_request

    def send_request(self, op: str, *, on_progress: ProgressCallback | None = None, **fields: Any) -> JsonObject:
        request = requests.parse_request(framing.build_request(op, fields))
        return trio.from_thread.run(self._handle_request, request, on_progress or framing.ignore_progress)
