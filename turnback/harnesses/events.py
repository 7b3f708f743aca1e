"""Each harness's hook events, and the protocol operations that they map to."""

import enum
from collections.abc import Mapping
from typing import Annotated, NamedTuple

import msgspec

from turnback.protocol.errors import BadRequestError
from turnback.store.errors import TurnbackError
from turnback.text import escape_control_characters


class UnknownHarnessError(TurnbackError):
    """A name is not in HARNESS_SPECS."""

    code = "unknown_harness"


class BoundaryOperation(enum.Enum):
    """The protocol operations that mark a boundary."""

    SESSION_BEGIN = enum.auto()
    TURN_BEGIN = enum.auto()
    CALL_BEGIN = enum.auto()
    CALL_END = enum.auto()
    TURN_END = enum.auto()
    SESSION_END = enum.auto()


class OutputFormat(enum.Enum):
    """The JSON object that a harness expects from a hook. `hook_output` builds each."""

    CLAUDE = enum.auto()
    VS_CODE = enum.auto()
    CURSOR = enum.auto()
    COPILOT = enum.auto()


class HarnessSpec(NamedTuple):
    """How a harness reports its boundaries."""

    program: str
    session_variable: str | None  # the environment variable that holds the session id in the agent's shell
    operations: Mapping[str, BoundaryOperation]  # by event name
    notice_events: tuple[str, ...]  # the events whose hook output is added to the model's context
    output_format: OutputFormat = OutputFormat.CLAUDE
    can_stop_prompt: bool = True
    # True if a test of the real program shows that its tools enter a mount that is newer than its working directory.
    enters_new_mount: bool = False


_CLAUDE_STYLE_OPERATIONS = {
    "SessionStart": BoundaryOperation.SESSION_BEGIN,
    "UserPromptSubmit": BoundaryOperation.TURN_BEGIN,
    "PreToolUse": BoundaryOperation.CALL_BEGIN,
    "PostToolUse": BoundaryOperation.CALL_END,
    "Stop": BoundaryOperation.TURN_END,
    "SessionEnd": BoundaryOperation.SESSION_END,
}

HARNESS_SPECS = {
    "claude-code": HarnessSpec(
        program="claude",
        session_variable="CLAUDE_CODE_SESSION_ID",
        operations={
            **_CLAUDE_STYLE_OPERATIONS,
            "PostToolUseFailure": BoundaryOperation.CALL_END,
            "StopFailure": BoundaryOperation.TURN_END,
            "Interrupt": BoundaryOperation.TURN_END,
        },
        notice_events=("UserPromptSubmit", "PostToolUse"),
    ),
    "codex": HarnessSpec(
        program="codex",
        session_variable="CODEX_SESSION_ID",
        operations={**_CLAUDE_STYLE_OPERATIONS, "Interrupt": BoundaryOperation.TURN_END},
        notice_events=("UserPromptSubmit", "PostToolUse"),
        enters_new_mount=True,
    ),
    "copilot": HarnessSpec(
        program="copilot",
        session_variable="COPILOT_AGENT_SESSION_ID",
        operations={**_CLAUDE_STYLE_OPERATIONS, "PostToolUseFailure": BoundaryOperation.CALL_END},
        notice_events=("PostToolUse",),
        output_format=OutputFormat.COPILOT,
        can_stop_prompt=False,
        enters_new_mount=True,
    ),
    "cursor": HarnessSpec(
        program="cursor-agent",
        session_variable=None,
        operations={
            "sessionStart": BoundaryOperation.SESSION_BEGIN,
            "beforeSubmitPrompt": BoundaryOperation.TURN_BEGIN,
            "preToolUse": BoundaryOperation.CALL_BEGIN,
            "postToolUse": BoundaryOperation.CALL_END,
            "postToolUseFailure": BoundaryOperation.CALL_END,
            "stop": BoundaryOperation.TURN_END,
            "sessionEnd": BoundaryOperation.SESSION_END,
        },
        notice_events=("postToolUse",),
        output_format=OutputFormat.CURSOR,
    ),
    "gemini": HarnessSpec(
        program="gemini",
        session_variable=None,
        operations={
            "SessionStart": BoundaryOperation.SESSION_BEGIN,
            "BeforeAgent": BoundaryOperation.TURN_BEGIN,
            "BeforeTool": BoundaryOperation.CALL_BEGIN,
            "AfterTool": BoundaryOperation.CALL_END,
            "AfterAgent": BoundaryOperation.TURN_END,
            "SessionEnd": BoundaryOperation.SESSION_END,
        },
        notice_events=("BeforeAgent", "AfterTool"),
        enters_new_mount=True,
    ),
    # OpenCode has no command hooks: install/opencode.js sends these events and sets the variable.
    "opencode": HarnessSpec(
        program="opencode",
        session_variable="TURNBACK_SESSION",
        operations={
            "chat.message": BoundaryOperation.TURN_BEGIN,
            "tool.execute.before": BoundaryOperation.CALL_BEGIN,
            "tool.execute.after": BoundaryOperation.CALL_END,
            "tool.error": BoundaryOperation.CALL_END,
            "session.idle": BoundaryOperation.TURN_END,
        },
        notice_events=("chat.message", "tool.execute.after"),
        enters_new_mount=True,
    ),
    "qwen": HarnessSpec(
        program="qwen",
        session_variable="QWEN_CODE_SESSION_ID",
        operations={
            **_CLAUDE_STYLE_OPERATIONS,
            "PostToolUseFailure": BoundaryOperation.CALL_END,
            "StopFailure": BoundaryOperation.TURN_END,
        },
        notice_events=("UserPromptSubmit", "PostToolUse"),
        enters_new_mount=True,
    ),
}

# VS Code, Copilot CLI and Cursor also run the hooks of other harnesses. `find_event_spec` recognises their payloads.
_VS_CODE_SPEC = HarnessSpec(
    program="code",
    session_variable=None,
    operations=_CLAUDE_STYLE_OPERATIONS,
    notice_events=("PostToolUse",),
    output_format=OutputFormat.VS_CODE,
)


class HookEvent(msgspec.Struct, forbid_unknown_fields=True):
    """The `request` field of the operation `hook`. A field with no comment is the harness's own."""

    harness: str
    pid: Annotated[int, msgspec.Meta(gt=1)]  # of the hook process
    hook_event_name: str
    session_id: Annotated[str, msgspec.Meta(min_length=1)]
    directory: str = ""  # the real path of the session's root directory
    is_new_mount: bool = False  # this hook process has mounted the workspace
    tool_summary: str = ""  # the first 200 characters of the tool's command or path
    tool_name: str = ""
    tool_use_id: str = ""
    agent_id: str = ""  # set only in a subagent's events
    parent_agent_id: str = ""  # in Copilot CLI, where a subagent has a session of its own
    prompt: str = ""
    prompt_id: str = ""
    turn_id: str = ""
    generation_id: str = ""
    source: str = ""  # in Claude Code, the author of a prompt
    timestamp: str = ""
    transcript_path: str = ""
    cursor_version: str = ""

    @property
    def turn_key(self) -> str:
        """The harness's id for the turn, if it has one."""
        return self.prompt_id or self.turn_id or self.generation_id


def parse_hook_event(request: Mapping[str, object]) -> HookEvent:
    """Validate `request`, or raise BadRequestError."""
    try:
        return msgspec.convert(request, HookEvent)
    except msgspec.ValidationError as error:
        raise BadRequestError(f"the hook's event is malformed: {error}") from None


def find_event_spec(event: HookEvent) -> HarnessSpec:
    """Return the specification of the program that sent `event`, which need not be the one that was installed for."""
    if event.harness in ("claude-code", "copilot"):
        if event.cursor_version or event.hook_event_name in HARNESS_SPECS["cursor"].operations:
            return HARNESS_SPECS["cursor"]
        # Claude Code always sends a transcript, and never a timestamp. Copilot CLI sends a transcript only on Stop.
        if event.timestamp:
            return _VS_CODE_SPEC if event.transcript_path or event.tool_use_id else HARNESS_SPECS["copilot"]
    return get_harness_spec(event.harness)


def find_operation(event: HookEvent, spec: HarnessSpec) -> BoundaryOperation | None:
    """Return the boundary that `event` marks, if any."""
    operation = spec.operations.get(event.hook_event_name)
    # A subagent in its parent's session runs within that turn, so only its tool calls are boundaries.
    shares_session = event.agent_id and not event.parent_agent_id
    if shares_session and operation not in (BoundaryOperation.CALL_BEGIN, BoundaryOperation.CALL_END):
        return None
    # Claude Code reports such a prompt when it is enqueued, possibly during another turn.
    if operation is BoundaryOperation.TURN_BEGIN and event.source == "poll_event":
        return None
    return operation


def get_harness_spec(harness: str) -> HarnessSpec:
    """Return the specification of `harness`, or raise UnknownHarnessError."""
    if harness not in HARNESS_SPECS:
        raise UnknownHarnessError(
            f"there are no hooks for '{escape_control_characters(harness)}'; choose from {', '.join(HARNESS_SPECS)}"
        )
    return HARNESS_SPECS[harness]
