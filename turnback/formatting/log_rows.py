"""Fields of log rows that the command line and the timeline share."""

lazy from turnback.protocol import replies


def format_step_summary(step: replies.StepEntry, root: str) -> str:
    """Omit the workspace's path `root` from the summary, since truncation would otherwise leave little else."""
    return (step["summary"] or "").replace(f"{root}/", "")


def select_restored_paths(change: replies.PathLogEntry, paths: list[str]) -> list[str]:
    """For a renamed directory that contains some of `paths`, return only those, to preserve their siblings."""
    directories = [f"{change['old_path']}/", f"{change['path']}/"] if change["old_path"] else []
    descendants = [
        f"{change['path']}/{path.removeprefix(directory)}"
        for path in paths
        for directory in directories
        if path.startswith(directory)
    ]
    return list(dict.fromkeys(descendants)) or [change["path"]]
