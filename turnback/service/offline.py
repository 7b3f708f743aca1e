"""Handle one request in the caller's process, while no daemon has the store open."""

import contextlib
import logging
import os
from pathlib import Path

from turnback.config import Config, ConfigError, load_config
from turnback.protocol.framing import JsonObject, ProgressCallback, ignore_progress
from turnback.protocol.requests import Request, StatusRequest, parse_request
from turnback.service.completion import complete_pre_images
from turnback.service.context import RequestContext
from turnback.service.dispatch import ROUTES, Isolation
from turnback.service.errors import translate_os_errors
from turnback.service.workspace import OpenWorkspace
from turnback.store.linux.files import NO_SPACE_ERRNOS
from turnback.store.store import Store

logger = logging.getLogger(__name__)


def handle_request_offline(
    root: str, store: str, message: JsonObject, on_progress: ProgressCallback | None
) -> JsonObject:
    """Open `store`, handle `message` and close it again. Raise StoreBusyError if another process has it open."""
    request = parse_request(message)
    route = ROUTES[type(request)]
    store = os.path.realpath(store)
    with (
        translate_os_errors(request.op),
        contextlib.closing(_open_workspace(store, root, request)) as workspace,
    ):
        logger.debug("request %s: no daemon, handled in process %d", request.op, os.getpid())
        # An empty directory at the path of a deleted workspace becomes the workspace only if it is restored into.
        context = RequestContext(
            workspace, None, on_progress or ignore_progress, before_apply=lambda _plan: workspace.bind_store()
        )
        _complete_pre_images(context)  # those of a daemon that crashed, or of format 1
        reply = dict(route.run_handler(context, request))
        if route.isolation is Isolation.RESTORE:
            _complete_pre_images(context)
        if route.isolation is Isolation.RECORDER:
            workspace.store.sync()
        if route.isolation is not Isolation.NONE:
            reply |= workspace.take_crash_report()
        return reply


def _open_workspace(store: str, root: str, request: Request) -> OpenWorkspace:
    """Recovery after a crash needs disk space, but `status` must work without it."""
    try:
        return OpenWorkspace.open(store, root)
    except OSError as error:
        if error.errno not in NO_SPACE_ERRNOS or not isinstance(request, StatusRequest):
            raise
    return OpenWorkspace(root, Store.open(Path(store), root, replay_log=False), None)


def _complete_pre_images(context: RequestContext) -> None:
    """Nothing records the workspace now, so no pre-image should depend on it."""
    try:
        config = load_config(context.workspace.store.directory)
    except ConfigError as error:  # a restore must work regardless; `mount` and `gc` report it
        logger.info("using the default size limit, because: %s", error)
        config = Config()
    complete_pre_images(context.workspace, config.max_bytes, context.report_progress)
