"""The retry scheduler: resolution of each WouldBlock, failure and cleanup. Its collaborators are mocks."""

import errno
from unittest import mock

import pytest
import trio
import trio.testing

from turnback.overlayfs.inodes.table import make_os_error
from turnback.overlayfs.operations import errors
from turnback.overlayfs.operations.context import MountHost, MutationGate
from turnback.overlayfs.protocol.abi import FUSE_IN_HEADER, Opcode
from turnback.overlayfs.server.device import FuseDevice
from turnback.overlayfs.server.handler import AsyncReply
from turnback.overlayfs.server.retry import RetryScheduler
from turnback.store.capture.errors import CopyInProgress, CopyRequired, StoreFullError

UNIQUE = 12
NODE_ID = 34


def make_request(opcode=Opcode.UNLINK):
    return memoryview(bytearray(FUSE_IN_HEADER.pack(0, opcode, UNIQUE, NODE_ID, 0, 0, 0) + b"body"))


class MockServer:
    def __init__(self):
        self.device = mock.create_autospec(FuseDevice, instance=True)
        self.files = mock.Mock()
        self.host = mock.create_autospec(MountHost, instance=True)
        self.copy_cache = mock.Mock()
        self.closer = mock.AsyncMock(completed_count=0)
        self.closer.wait_for_freed_blocks.return_value = False
        self.context = mock.AsyncMock(host=self.host, closer=self.closer, gate=MutationGate(self.host, mock.Mock()))
        self.context.nodes = mock.Mock()
        self.context.recorder.copy_cache = self.copy_cache

    def make_scheduler(self, nursery):
        return RetryScheduler(nursery, mock.Mock(), self.device, self.context, self.files)

    async def handle_error(self, error, request=None):
        async with trio.open_nursery() as nursery:
            return self.make_scheduler(nursery).handle_error(request or make_request(), error)

    async def send_async_reply(self, error, fallback_body=None):
        async with trio.open_nursery() as nursery:
            reply = AsyncReply(mock.AsyncMock(side_effect=error, return_value=b"body"), fallback_body)
            self.make_scheduler(nursery).start_async_reply(make_request(), reply)

    def assert_requeued(self):
        assert self.device.mock_calls == [mock.call.requeue_request(make_request())]

    def assert_failed(self, error_number):
        assert self.device.mock_calls == [mock.call.send_reply(UNIQUE, error_number=error_number)]


@pytest.fixture
def server():
    return MockServer()


async def test_os_error_is_sent_as_errno(server):
    assert not await server.handle_error(make_os_error(errno.ENOENT))
    server.assert_failed(errno.ENOENT)


async def test_unexpected_error_gives_eio_and_logs_traceback(server, caplog):
    error = KeyError("key")
    await server.handle_error(error)
    server.assert_failed(errno.EIO)
    with trio.fail_after(10):
        while not caplog.records:  # it is logged on a thread
            await trio.sleep(0.001)
    assert caplog.records[0].exc_info[1] is error


async def test_unknown_caller_is_loaded_then_requeued(server):
    assert await server.handle_error(errors.CallerUnknown(56))
    server.host.load_thread.assert_awaited_once_with(56)
    server.assert_requeued()


async def test_unknown_mapping_writers_are_loaded_then_requeued(server):
    await server.handle_error(errors.MappingWritersUnknown(78))
    server.host.load_mapping_writers.assert_awaited_once_with(78)
    server.assert_requeued()


async def test_expired_hard_link_index_is_rebuilt_then_requeued(server):
    await server.handle_error(errors.HardLinkIndexExpired())
    server.context.hard_links.rebuild_index.assert_awaited_once_with()
    server.assert_requeued()


async def test_unlinked_file_is_copied_then_requeued(server):
    await server.handle_error(errors.UnlinkedCopyRequired(NODE_ID))
    server.context.unlinked_inodes.copy_on_write.assert_awaited_once_with(server.context.nodes.get_node(NODE_ID))
    server.assert_requeued()


async def test_copy_in_progress_is_requeued(server):
    await server.handle_error(CopyInProgress(1))
    server.assert_requeued()


async def test_paused_request_survives_buffer_reuse_and_is_requeued_on_resume(server):
    request = make_request()
    async with trio.open_nursery() as nursery:
        with server.context.gate.pause_mutations():
            server.make_scheduler(nursery).handle_error(request, errors.MutationsPaused())
            request[:] = bytes(len(request))
            await trio.testing.wait_all_tasks_blocked()
            assert server.device.mock_calls == []
    server.assert_requeued()


async def test_required_copy_is_made_then_requeued(server):
    await server.handle_error(CopyRequired(9))
    server.copy_cache.make_copy.assert_called_once_with(9)
    server.assert_requeued()


async def test_required_copy_on_full_disk_reclaims_its_size(server):
    server.copy_cache.make_copy.side_effect = StoreFullError(4096)
    await server.handle_error(CopyRequired(9))
    server.host.reclaim_space.assert_awaited_once_with(4096)
    server.assert_requeued()


async def test_required_copy_is_cancelled_with_its_task(server):
    server.closer.wait_until_closed.side_effect = trio.sleep_forever
    with trio.move_on_after(0.01):
        await server.handle_error(CopyRequired(9))
    assert server.copy_cache.mock_calls == [mock.call.cancel_copy(9)]


@pytest.mark.parametrize(("error", "pre_image_bytes"), [(StoreFullError(7), 7), (make_os_error(errno.EDQUOT), None)])
async def test_full_disk_without_reclaimable_space_fails_with_original_errno(server, error, pre_image_bytes):
    server.host.reclaim_space.return_value = False
    await server.handle_error(error)
    server.host.reclaim_space.assert_awaited_once_with(pre_image_bytes)
    server.assert_failed(error.errno)


async def test_full_disk_waits_for_deleted_files_once_before_evicting(server):
    server.closer.wait_for_freed_blocks.return_value = True
    await server.handle_error(make_os_error(errno.ENOSPC))
    server.host.reclaim_space.assert_not_called()
    (requeued_request,) = server.device.requeue_request.call_args.args
    await server.handle_error(make_os_error(errno.ENOSPC), requeued_request)
    server.host.reclaim_space.assert_awaited_once_with(None)


async def test_deferred_write_is_aborted_only_on_final_failure(server):
    await server.handle_error(errors.CallerUnknown(1), make_request(Opcode.WRITE))
    server.files.abort_write.assert_not_called()
    server.host.load_thread.side_effect = make_os_error(errno.EMFILE)
    await server.handle_error(errors.CallerUnknown(1), make_request(Opcode.WRITE))
    server.files.abort_write.assert_called_once_with(UNIQUE, NODE_ID)


async def test_async_reply_sends_computed_body(server):
    await server.send_async_reply(error=None)
    assert server.device.mock_calls == [mock.call.send_reply(UNIQUE, b"body")]


async def test_async_reply_with_enospc_fails_without_retry(server):
    await server.send_async_reply(make_os_error(errno.ENOSPC))
    server.assert_failed(errno.ENOSPC)


async def test_async_reply_with_fallback_cancels_required_copy(server):
    await server.send_async_reply(CopyRequired(9), fallback_body=b"short")
    assert server.copy_cache.mock_calls == [mock.call.cancel_copy(9)]
    assert server.device.mock_calls == [mock.call.send_reply(UNIQUE, b"short")]
