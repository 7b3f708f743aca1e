"""Keep a session from erasing history. Every command that destroys history calls `require_outside_caller` first."""

import os
from pathlib import Path

from turnback.client.connection import connect_to_daemon, exchange_messages
from turnback.processes.process_cache import ProcessCache
from turnback.processes.session_processes import find_owning_session, get_marker_names, load_session_processes
from turnback.protocol.errors import CallerOwnedError
from turnback.workspaces.bindings import list_bindings


def require_outside_caller(store: str | None) -> None:
    """Raise CallerOwnedError if a session of any workspace, mounted or not, owns this process.

    `store` is the one whose history is to be destroyed, if there is only one. No store is opened or locked.
    """
    for binding in list_bindings():
        is_target = store is not None and os.path.realpath(binding.store) == os.path.realpath(store)
        if session := _query_owner(binding.store) if is_target else _find_logged_owner(binding.store):
            raise CallerOwnedError(session)


def _query_owner(store: str) -> str | None:
    """Prefer the daemon's answer, which accounts for nested sessions and for a `turn begin` that claims everything."""
    if connection := connect_to_daemon(store):
        with connection:
            reply = exchange_messages(connection, store, "whose", {"pid": os.getpid()}, None)
        if reply["sessions"] or reply.get("nearest_sessions"):
            return next(iter(reply["sessions"]), None)
    return _find_logged_owner(store)


def _find_logged_owner(store: str) -> str | None:
    sessions = load_session_processes(Path(store))
    process = ProcessCache(get_marker_names(sessions)).load_process(os.getpid()) if sessions else None
    return find_owning_session(sessions, process) if process else None
