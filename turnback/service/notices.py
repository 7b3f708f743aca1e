"""Notices, which tell a model that the user has restored files since it last read them."""

import os

from turnback.protocol import replies, requests
from turnback.service.context import RequestContext
from turnback.service.workspace import OpenWorkspace
from turnback.store.lineage import get_root_session
from turnback.text import escape_control_characters, pluralize

_MAX_LISTED_PATHS = 25
_MAX_PATH_LENGTH = 120


def queue_notice(workspace: OpenWorkspace, session_names: set[str], paths: list[bytes]) -> None:
    """Add `paths` to the pending notice of each named session and of its root session."""
    root_names = {get_root_session(workspace.sessions, name) for name in session_names}
    for name in session_names | root_names:
        if session := workspace.sessions.get(name):
            new_paths = [path for path in paths if path not in session.restored_paths]
            session.restored_paths = (session.restored_paths + new_paths)[:_MAX_LISTED_PATHS]
            session.restored_count += len(new_paths)
            workspace.store.log.enqueue(session)


def handle_notice(context: RequestContext, request: requests.NoticeRequest) -> replies.NoticeReply:
    """Return and clear the session's pending notice. The caller must flush the intent log."""
    session = context.workspace.sessions.get(request.session)
    if session is None or not session.restored_count:
        return {"notice": None}
    notice = _format_notice(session.restored_paths, session.restored_count)
    session.restored_paths = []
    session.restored_count = 0
    context.workspace.store.log.enqueue(session)
    return {"notice": notice}


def _format_notice(paths: list[bytes], total_count: int) -> str:
    lines = [f"turnback: the user restored files, which changed or deleted {pluralize(total_count, 'path')}:"]
    lines += [f"- {_quote_path(path)}" for path in paths]
    if total_count > len(paths):
        lines.append(f"- and {total_count - len(paths):,} more")
    lines.append("What you saw of them is out of date. Read them again before you use or edit them.")
    return "\n".join(lines)


def _quote_path(path: bytes) -> str:
    escaped = escape_control_characters(os.fsdecode(path).replace("\\", "\\\\")).replace('"', '\\"')
    escaped = escaped.replace("<", "\\x3c").replace(">", "\\x3e")  # harnesses wrap context in tags
    if len(escaped) > _MAX_PATH_LENGTH:
        # Truncation may separate a quote from its backslash.
        escaped = "…" + escaped[-_MAX_PATH_LENGTH:].lstrip('"')
    return f'"{escaped}"'
