"""Give the agent's shell the variables of `turnback.workspaces.tool_environment`."""

import json
import os
import shlex
from collections.abc import Mapping

from turnback.harnesses.events import find_event_spec, parse_hook_event
from turnback.harnesses.hook_output import build_hook_output


def can_set_environment(harness: str) -> bool:
    """Return whether `add_environment` reaches the shell of `harness`, and not only its model."""
    return harness == "opencode" or (harness == "claude-code" and bool(os.environ.get("CLAUDE_ENV_FILE")))


def add_environment(request: Mapping[str, object], output: str, variables: Mapping[str, str]) -> str:
    """Pass on `variables` from the event that begins a session. Return `output`, with what that adds to it."""
    event = parse_hook_event(request)
    assignments = " ".join(f"{name}={shlex.quote(value)}" for name, value in variables.items())
    if event.harness == "opencode":
        addition: Mapping[str, object] = {"environment": variables}
    elif can_set_environment(event.harness):
        with open(os.environ["CLAUDE_ENV_FILE"], "a") as script:
            script.write(f"export {assignments}\n")
        return output
    else:
        # The other harnesses give a hook no access to the shell's environment.
        notice = f"git and pnpm do not search above this mounted directory. Run them after `export {assignments}`."
        addition = build_hook_output(find_event_spec(event), event.hook_event_name, notice=notice)
    return json.dumps({**json.loads(output or "{}"), **addition})
