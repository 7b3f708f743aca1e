"""The daemon's side of `turnback hook`: map a harness's event to a boundary request."""

import json
import uuid
from typing import NamedTuple, TypedDict

from turnback.client.operations import BaseClient, SessionIdentity
from turnback.harnesses.events import (
    BoundaryOperation,
    HarnessSpec,
    HookEvent,
    find_event_spec,
    find_operation,
    parse_hook_event,
)
from turnback.harnesses.hook_output import build_hook_output
from turnback.processes.mount_users import is_bypassing_mount
from turnback.processes.procfs import find_harness_pid
from turnback.protocol.errors import SyncFailedError
from turnback.protocol.framing import JsonObject
from turnback.protocol.replies import Reply
from turnback.store.errors import TurnbackError
from turnback.text import escape_control_characters

_BYPASS_WARNING = (
    "the agent starts programs in a working directory that predates the mount, so their writes to relative paths "
    "bypass the mount and cannot be undone. Quit, and start it again with `turnback run -- COMMAND`"
)
_CRASH_WARNING = "recording was interrupted by a daemon crash. Changes made during the interruption cannot be undone."


class HookResult(TypedDict):
    """The result of the operation `hook`."""

    output: str  # for the hook to print: a JSON object, or nothing


class _Prompt(NamedTuple):
    text: str
    key: str


# Each session's latest event, if that was a prompt without an id.
_pending_prompts: dict[str, _Prompt] = {}


def handle_hook_request(client: BaseClient, request: JsonObject) -> HookResult:
    """Send the boundary that the HookEvent in `request` maps to, if any, and collect the pending notice."""
    event = parse_hook_event(request)
    spec = find_event_spec(event)
    operation = find_operation(event, spec)
    if operation is None:
        return {"output": ""}

    warnings = []
    if operation is BoundaryOperation.TURN_BEGIN and _do_programs_bypass_mount(client, event, spec):
        warnings.append(_BYPASS_WARNING)
    try:
        if event.is_new_mount:  # an event that ends something does not identify the session's processes
            warnings += _list_warnings(client.begin_session(**_build_identity(event, spec)))
        warnings += _list_warnings(_send_boundary(client, operation, event, spec))
    except TurnbackError as error:
        if error.code != SyncFailedError.code:
            raise
        warnings.append(str(error))
    notice = None
    if event.hook_event_name in spec.notice_events and not event.agent_id:
        notice = client.take_notice(session=event.session_id)["notice"]
    message = "\n".join(f"turnback: {escape_control_characters(warning)}" for warning in warnings)
    output = build_hook_output(spec, event.hook_event_name, notice=notice or "", message=message)
    return {"output": json.dumps(output) if output else ""}


def _do_programs_bypass_mount(client: BaseClient, event: HookEvent, spec: HarnessSpec) -> bool:
    """A harness's own working directory is irrelevant if it gives its programs, such as this hook, an absolute one."""
    if spec.enters_new_mount or event.is_new_mount:
        return False
    mount_info = client.get_mount_info()
    return mount_info["mountpoint"] is not None and is_bypassing_mount(event.pid, mount_info["workspace"])


def _send_boundary(client: BaseClient, operation: BoundaryOperation, event: HookEvent, spec: HarnessSpec) -> Reply:
    call_id = event.tool_use_id or None
    if operation not in (BoundaryOperation.SESSION_BEGIN, BoundaryOperation.TURN_BEGIN):
        _pending_prompts.pop(event.session_id, None)
    match operation:
        case BoundaryOperation.SESSION_BEGIN:
            return client.begin_session(**_build_identity(event, spec))
        case BoundaryOperation.TURN_BEGIN:
            label = _format_label(event.prompt) or None
            return client.begin_turn(label=label, key=_get_turn_key(event), **_build_identity(event, spec))
        case BoundaryOperation.CALL_BEGIN:
            identity = _build_identity(event, spec)
            return client.begin_call(call=call_id, tool=event.tool_name, summary=event.tool_summary, **identity)
        case BoundaryOperation.CALL_END:
            return client.end_call(session=event.session_id, call=call_id)
        case BoundaryOperation.TURN_END:
            return client.end_turn(session=event.session_id)
        case BoundaryOperation.SESSION_END:
            return client.end_session(session=event.session_id)


def _get_turn_key(event: HookEvent) -> str:
    """Return one key for every delivery of a prompt, since a harness may load the hook from several settings files."""
    if event.turn_key:
        return event.turn_key
    new_prompt = _Prompt(event.prompt, uuid.uuid4().hex)
    prompt = _pending_prompts.setdefault(event.session_id, new_prompt)  # atomic, as the deliveries may be concurrent
    if prompt.text != event.prompt:
        prompt = _pending_prompts[event.session_id] = new_prompt
    return prompt.key


def _build_identity(event: HookEvent, spec: HarnessSpec) -> SessionIdentity:
    marker = f"{spec.session_variable}={event.session_id}" if spec.session_variable else None
    parent = event.parent_agent_id or None
    return {"session": event.session_id, "pid": find_harness_pid(event.pid), "marker": marker, "parent": parent}


def _list_warnings(reply: Reply) -> list[str]:
    warnings = [_CRASH_WARNING] if "stopped" in reply else []
    if sync_error := reply.get("sync_error"):
        warnings.append(str(sync_error))
    return warnings


def _format_label(prompt: str) -> str:
    # A prompt from a JavaScript harness may contain an unpaired surrogate.
    return " ".join(prompt.split()).encode(errors="replace").decode()
