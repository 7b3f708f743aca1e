"""The API for asyncio and trio: each blocking method runs on a worker thread."""

import contextlib
import functools
from collections.abc import AsyncIterator, Callable, Coroutine
from pathlib import Path
from typing import Any, Concatenate, Self

import anyio
from anyio import to_thread

from turnback.api.blocking import AnyPath, HistoryClient, Relation, Session, Workspace
from turnback.client.lifecycle import CaptureChoice


def _make_async_method[**Parameters, Result](
    method: Callable[Concatenate[Any, Parameters], Result],
) -> Callable[Concatenate[Any, Parameters], Coroutine[Any, Any, Result]]:
    """Return a coroutine method that calls `method` on `self.blocking`, on a worker thread."""

    @functools.wraps(method)
    async def call_on_thread(self: Any, /, *args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        return await to_thread.run_sync(functools.partial(method, self.blocking, *args, **kwargs))

    return call_on_thread


async def _run_shielded(function: Callable[[], object]) -> None:
    """Run `function` to completion on a worker thread, even if this task is cancelled."""
    errors: list[Exception] = []

    async def run_function() -> None:
        with anyio.CancelScope(shield=True):
            try:
                await to_thread.run_sync(function)
            except Exception as error:  # the task group would wrap it in an ExceptionGroup
                errors.append(error)

    # A shield does not block asyncio's native cancellation, but a task group still waits for its children.
    async with anyio.create_task_group() as task_group:
        task_group.start_soon(run_function)
    if errors:
        raise errors[0]


@contextlib.asynccontextmanager
async def _enter_on_thread[Result](manager: contextlib.AbstractContextManager[Result]) -> AsyncIterator[Result]:
    """Enter and exit `manager` on worker threads. Once entered it is exited, even if the task is cancelled."""
    stack = contextlib.ExitStack()
    results: list[Result] = []
    try:
        await _run_shielded(lambda: results.append(stack.enter_context(manager)))
        yield results[0]
    finally:
        await _run_shielded(stack.close)


class AsyncHistoryClient[Blocking: HistoryClient]:
    """The asynchronous form of `HistoryClient`. `blocking` is the wrapped object."""

    def __init__(self, blocking: Blocking) -> None:
        self.blocking = blocking

    @property
    def path(self) -> Path:
        """The mount point. Only changes made under it are recorded."""
        return self.blocking.path

    log = _make_async_method(HistoryClient.log)
    path_log = _make_async_method(HistoryClient.path_log)
    changes = _make_async_method(HistoryClient.changes)
    diff = _make_async_method(HistoryClient.diff)
    export = _make_async_method(HistoryClient.export)
    restore = _make_async_method(HistoryClient.restore)
    revert = _make_async_method(HistoryClient.revert)
    undo = _make_async_method(HistoryClient.undo)
    redo = _make_async_method(HistoryClient.redo)
    rollback = _make_async_method(HistoryClient.rollback)


class AsyncSession(AsyncHistoryClient[Session]):
    """The asynchronous form of `Session`."""

    @property
    def name(self) -> str:
        """See `Session.name`."""
        return self.blocking.name

    @property
    def env(self) -> dict[str, str]:
        """See `Session.env`."""
        return self.blocking.env

    def turn(self, label: str = "") -> contextlib.AbstractAsyncContextManager[int]:
        """See `Session.turn`. Cancellation also ends the turn."""
        return _enter_on_thread(self.blocking.turn(label))

    def step(self, tool: str = "", summary: str = "") -> contextlib.AbstractAsyncContextManager[None]:
        """See `Session.step`. Cancellation also ends the step."""
        return _enter_on_thread(self.blocking.step(tool, summary))

    wrap_command = _make_async_method(Session.wrap_command)
    notice = _make_async_method(Session.notice)
    end = _make_async_method(Session.end)


class AsyncWorkspace(AsyncHistoryClient[Workspace]):
    """The asynchronous form of `Workspace`."""

    @classmethod
    def find(cls, directory: AnyPath = ".") -> Self:
        """See `Workspace.find`. It sends no request, so it is not a coroutine."""
        return cls(Workspace.find(directory))

    @classmethod
    @contextlib.asynccontextmanager
    async def mount(
        cls,
        directory: AnyPath = ".",
        *,
        at: AnyPath | None = None,
        allow_other: bool = False,
        capture: CaptureChoice | None = None,
    ) -> AsyncIterator[Self]:
        """See `Workspace.mount`. Cancellation also unmounts."""
        async with _enter_on_thread(
            Workspace.mount(directory, at=at, allow_other=allow_other, capture=capture)
        ) as workspace:
            yield cls(workspace)

    def session(
        self, name: str | None = None, *, parent: str | None = None, relation: Relation = "subagent"
    ) -> AsyncSession:
        """See `Workspace.session`. It sends no request, so it is not a coroutine."""
        return AsyncSession(self.blocking.session(name, parent=parent, relation=relation))

    status = _make_async_method(Workspace.status)
    show = _make_async_method(Workspace.show)
    blame = _make_async_method(Workspace.blame)
    checkpoint = _make_async_method(Workspace.checkpoint)
    list_checkpoints = _make_async_method(Workspace.list_checkpoints)
    delete_checkpoint = _make_async_method(Workspace.delete_checkpoint)
