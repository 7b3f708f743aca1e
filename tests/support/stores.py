"""Inspect and configure a store without the product's code."""

import subprocess


def get_disk_usage(path):
    """Return the bytes allocated to the tree at `path`."""
    # No check: du exits with 1 if the daemon deletes a file during the walk, and still prints the total.
    process = subprocess.run(["du", "-sB1", path], capture_output=True, text=True)
    return int(process.stdout.split()[0])


def write_config(workspace, **settings):
    """Replace the config.toml in the workspace's TURNBACK_HOME with `settings`."""
    workspace.home.mkdir(exist_ok=True)
    (workspace.home / "config.toml").write_text("".join(f"{key} = {value}\n" for key, value in settings.items()))
