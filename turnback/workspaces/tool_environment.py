"""The variables that make tools behave on a mount as they do on the plain directory."""

import os
from pathlib import Path

from turnback.workspaces.repositories import get_git_environment, read_metadata_file

_PNPM_STORE_NAME = ".pnpm-store"
# The store formats of pnpm 9 and 10, which read only npm's variables. npm warns of those that it does not know.
_NPM_CONFIGURED_STORE_FORMATS = ("v3", "v10")


def get_tool_environment(mountpoint: str) -> dict[str, str]:
    """Return the variables for a command that works in `mountpoint`. Most workspaces need none."""
    return get_git_environment(mountpoint) | _get_pnpm_environment(Path(mountpoint))


def _get_pnpm_environment(root: Path) -> dict[str, str]:
    """Off the home directory's disk, pnpm keeps its store above the project, which its probe cannot find on a mount."""
    if not os.path.isfile(root / "package.json") or (store := _find_disk_store(root)) is None:
        return {}
    modules_manifest = read_metadata_file(root / "node_modules/.modules.yaml")
    if modules_manifest and os.fsencode(store) + b"/" not in modules_manifest:  # the user has configured another
        return {}
    variables = {"pnpm_config_store_dir": str(store)}
    if any(os.path.isdir(store / name) for name in _NPM_CONFIGURED_STORE_FORMATS):
        variables["npm_config_store_dir"] = str(store)
    return variables


def _find_disk_store(root: Path) -> Path | None:
    """Return the highest writable store above `root` on its file system, unless the home directory is on that too."""
    device = root.parent.stat().st_dev
    home = os.path.expanduser("~")
    if os.path.isdir(home) and os.stat(home).st_dev == device:
        return None
    stores = (parent / _PNPM_STORE_NAME for parent in reversed(root.parents) if parent.stat().st_dev == device)
    return next((store for store in stores if os.access(store, os.W_OK)), None)
