"""The command line that requests the target state of an incomplete restore again.

Repeating the command would not do: after a partial `undo`, `redo` or `rollback`, it goes on to earlier changes.
"""

from turnback.protocol import requests
from turnback.restore.planning.commands import PreparedRestore


def build_retry_arguments(
    request: requests.RestoreRequestBase, prepared: PreparedRestore | None, *, is_recorded: bool
) -> list[str]:
    """Return the arguments of `turnback`, without the request's paths. `is_recorded`: the restore is now a step."""
    arguments = _select_command(request, prepared, is_recorded=is_recorded)
    session = request.session
    if prepared is not None and (arguments[0] == "rollback" or arguments == ["restore", "start"]):
        session = prepared.session  # the default, the session that last changed something, may differ by then
    if request.all:
        arguments.append("--all")
    elif request.all_sessions:
        arguments.append("--all-sessions")
    elif session is not None:
        arguments += [f"--session={session}"] if session.startswith("-") else ["--session", session]
    flags = {"--keep-git": request.keep_git, "--merge": request.merge, "--force": request.force}
    flags["--patch"] = prepared is not None and prepared.plan.omits_hunks
    return arguments + [flag for flag, is_set in flags.items() if is_set]


def _select_command(
    request: requests.RestoreRequestBase, prepared: PreparedRestore | None, *, is_recorded: bool
) -> list[str]:
    match request:
        case requests.RestoreRequest(before=True):
            return [request.op, "--before", str(request.turn or "start")]
        case requests.RestoreRequest() | requests.RevertRequest():
            return [request.op, str(request.turn or "start")]
        case requests.RollbackRequest():
            remaining_count = prepared.count_remaining_mutations() if prepared and is_recorded else request.count
            return [request.op, str(remaining_count)]
    if prepared is not None and prepared.undone_turn is not None:
        return ["revert", str(prepared.undone_turn)]
    return (
        [request.op, "--resume"]
        if (is_recorded and not (prepared and prepared.plan.omits_hunks)) or (prepared and prepared.is_resumed)
        else [request.op]
    )
