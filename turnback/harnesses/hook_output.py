"""Build the JSON object that a hook prints, in the format of the harness that runs it."""

from collections.abc import Mapping

from turnback.harnesses.events import HarnessSpec, OutputFormat


def build_hook_output(spec: HarnessSpec, event_name: str, *, notice: str = "", message: str = "") -> dict[str, object]:
    """Return the output that adds `notice` to the model's context and shows `message` to the user."""
    output: dict[str, object]
    match spec.output_format:
        case OutputFormat.CLAUDE | OutputFormat.VS_CODE:
            context = {"hookEventName": event_name, "additionalContext": notice} if notice else None
            output = {"hookSpecificOutput": context, "systemMessage": message}
        case OutputFormat.CURSOR:
            output = {"additional_context": notice, "user_message": message}
        case OutputFormat.COPILOT if notice:
            output = {"additionalContext": notice}
        case OutputFormat.COPILOT:
            # A progress line is the only output that Copilot CLI shows to the user.
            output = {"type": "progress", "message": message} if message else {}
    return {name: value for name, value in output.items() if value}


def build_stop_output(spec: HarnessSpec, reason: str) -> Mapping[str, object]:
    """Return the output that keeps a prompt from the model, and shows `reason` to the user."""
    match spec.output_format:
        case OutputFormat.VS_CODE:
            return {"continue": False, "stopReason": reason}
        case OutputFormat.CURSOR:
            return {"continue": False, "user_message": reason}
        case _:
            return {"decision": "block", "reason": reason}
