"""The operations `checkpoint`, `checkpoints` and `checkpoint_delete`."""

import re
import time

from turnback.protocol import points, replies, requests
from turnback.protocol.errors import BadRequestError
from turnback.service.context import RequestContext
from turnback.store.errors import TurnbackError
from turnback.store.records import CheckpointRecord
from turnback.store.storage.tables import Transaction


def get_checkpoint(transaction: Transaction, name: str) -> CheckpointRecord:
    """Return the checkpoint `name`, or raise TurnbackError."""
    if checkpoint := _find_checkpoint(transaction, name):
        return checkpoint
    message = f"there is no turn, step or checkpoint {name!r}; see `turnback log` and `turnback checkpoint --list`"
    raise TurnbackError(message, code="unknown_checkpoint")


def _find_checkpoint(transaction: Transaction, name: str) -> CheckpointRecord | None:
    return next((checkpoint for checkpoint in transaction.checkpoints.iter_range() if checkpoint.name == name), None)


def handle_create(context: RequestContext, request: requests.CheckpointRequest) -> replies.CheckpointsReply:
    """Name the present moment. No step may be open."""
    name = request.name
    if len(name) > points.MAX_CHECKPOINT_CHARACTERS or not re.fullmatch(points.CHECKPOINT_PATTERN, name):
        raise BadRequestError(f"{name!r} cannot name a checkpoint; use {points.CHECKPOINT_RULE}")
    store = context.workspace.store
    store.checkpoint()  # the records before the checkpoint must be as durable as it is
    checkpoint = CheckpointRecord(store.next_seq(), name, time.time())

    def insert_checkpoint(transaction: Transaction) -> replies.CheckpointsReply:
        if _find_checkpoint(transaction, name):
            remedy = f"choose another name, or run `turnback checkpoint --delete {name}` first"
            raise TurnbackError(f"the checkpoint {name} exists; {remedy}", code="checkpoint_exists")
        transaction.checkpoints.put(checkpoint.seq, checkpoint)
        transaction.metadata.last_seq = max(transaction.metadata.last_seq, checkpoint.seq)
        return _build_reply(transaction)

    return store.edit(insert_checkpoint)


def handle_delete(context: RequestContext, request: requests.DeleteCheckpointRequest) -> replies.CheckpointsReply:
    """Delete a name. Retention may then evict the history that only it needed."""

    def delete_checkpoint(transaction: Transaction) -> replies.CheckpointsReply:
        transaction.checkpoints.delete_row(get_checkpoint(transaction, request.name).seq)
        return _build_reply(transaction)

    return context.workspace.store.edit(delete_checkpoint)


def handle_list(context: RequestContext, _request: requests.ListCheckpointsRequest) -> replies.CheckpointsReply:
    """Return all checkpoints, oldest first."""
    with context.workspace.store.database.read() as transaction:
        return _build_reply(transaction)


def _build_reply(transaction: Transaction) -> replies.CheckpointsReply:
    return {"checkpoints": [{"name": row.name, "time": row.time} for row in transaction.checkpoints.iter_range()]}
