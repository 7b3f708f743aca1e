"""Assertions on restore results and error output."""


def assert_restore_succeeds(workspace, operation="restore", *, dry_run_first=True, **arguments):
    """Send a restore request, assert that it has no conflict and no failure, and return its result.

    With `dry_run_first`, also assert that a dry run predicts the result.
    """
    if dry_run_first:
        result = _restore_after_dry_run(workspace, operation, arguments)
    else:
        result = workspace.send_request(operation, **arguments)
    assert result["conflicts"] == [], result
    assert result["failed"] == [], result
    return result


def restore_and_get_conflicts(workspace, operation, **arguments):
    """Send a restore request that must match its dry run and have no failure. Return {path: reason text}."""
    result = _restore_after_dry_run(workspace, operation, arguments)
    return {conflict["path"]: conflict["reason"] for conflict in result["conflicts"]}


def restore_and_get_conflict_codes(workspace, operation, **arguments):
    """Like `restore_and_get_conflicts`, but return {path: code}."""
    result = _restore_after_dry_run(workspace, operation, arguments)
    return {conflict["path"]: conflict["code"] for conflict in result["conflicts"]}


def assert_one_line_error(process):
    """Assert that the completed `process` wrote one line and no traceback to stderr. Return that line."""
    assert process.stderr.count("\n") == 1, process.stderr
    assert "Traceback" not in process.stderr, process.stderr
    return process.stderr


def _restore_after_dry_run(workspace, operation, arguments):
    plan = workspace.send_request(operation, dry_run=True, **arguments)
    plan.pop("stopped", None)  # only the first reply after a crash reports it
    result = workspace.send_request(operation, **arguments)
    # What finishes an incomplete restore depends on whether it has run.
    next_commands = {key: result[key] for key in ("retry", "next_undo", "step") if key in result}
    assert plan | {"dry_run": False} | next_commands == result, (plan, result)
    assert result["failed"] == [], result
    return result
