"""The operations `gc` and `purge`."""

import errno

from turnback.config import load_config
from turnback.protocol import replies, requests
from turnback.restore.history.path_history import PathHistory
from turnback.service.completion import complete_pre_images
from turnback.service.context import RequestContext
from turnback.service.disk_space import enforce_limits
from turnback.service.workspace import OpenWorkspace
from turnback.store.linux.backing_tree import BackingTree
from turnback.store.linux.files import NOT_FOUND_ERRNOS, get_disk_usage, suppress_os_errors
from turnback.store.maintenance.digests import digest_all_blobs
from turnback.store.maintenance.purge import purge_all_records, purge_records
from turnback.store.maintenance.removal import collect_garbage
from turnback.store.records import Image, get_stat_signature
from turnback.store.storage.images import read_full_image, replace_blocks_with_digests


def handle_gc(context: RequestContext, _request: requests.GcRequest) -> replies.GcReply:
    """Complete pre-images, deduplicate blobs, delete unreferenced content, enforce the limits, and compact."""
    workspace = context.workspace
    store = workspace.store
    config = load_config(store.directory)
    bytes_before = get_disk_usage(store.directory)
    store.checkpoint()
    turn_count_before = _count_turns(workspace)
    complete_pre_images(workspace, config.max_bytes, context.report_progress)
    digest_all_blobs(store)
    store.edit(collect_garbage)
    enforce_limits(workspace, config, eagerly=True)
    return {
        "turns": turn_count_before - _count_turns(workspace),
        "bytes_before": bytes_before,
        "bytes_after": get_disk_usage(store.directory),
    }


def _count_turns(workspace: OpenWorkspace) -> int:
    with workspace.store.database.read() as transaction:
        return len(transaction.turns)


def handle_purge(context: RequestContext, request: requests.PurgeRequest) -> replies.PurgeReply:
    """Irreversibly delete the stored content of `paths` and all its copies, or all history if there are no `paths`."""
    workspace = context.workspace
    store = workspace.store
    bytes_before = get_disk_usage(store.directory)
    path_prefixes = [requests.parse_workspace_path(path) for path in request.paths]
    if path_prefixes:
        with workspace.open_snapshot() as snapshot:
            record_seqs = PathHistory(snapshot.reader, 0).find_record_seqs(path_prefixes)
        record_count = purge_records(store, record_seqs, _read_current_images(workspace.recorder.tree, path_prefixes))
    else:
        store.checkpoint_log()
        record_count = purge_all_records(store)
    return {"records": record_count, "bytes_before": bytes_before, "bytes_after": get_disk_usage(store.directory)}


def _read_current_images(tree: BackingTree, paths: list[bytes]) -> list[Image]:
    """Hash the current content of `paths`: a secret that never changed has no record, but its copies may have."""
    images = []
    for path in paths:
        with (
            suppress_os_errors("reading a purged path", *NOT_FOUND_ERRNOS, errno.ELOOP),
            tree.open_parent(path) as handle,
        ):
            stat_result = handle.lstat()
            if stat_result is not None and not get_stat_signature(stat_result).is_large:
                image = read_full_image(tree, handle, stat_result)
                replace_blocks_with_digests(image)
                images.append(image)
    return images
