"""What the environment determines: store and configuration paths, and the interpreter command.

The hook imports this module on every tool call, so its imports must stay cheap.
"""

import os
import site
import sys

# Deferred, because `turnback.__main__` imports this module while the workspace may still be on sys.path.
lazy import xxhash

SOCKET_FILE = "socket"
DAEMON_LOG_FILE = "daemon.log"
PROGRESS_FILE = "progress"
WORKSPACE_FILE = "workspace"
CONFIG_FILE = "config.toml"


def get_stores_directory() -> str:
    """Return the absolute path of the directory that contains every store."""
    state_home = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    home = os.environ.get("TURNBACK_HOME") or os.path.join(state_home, "turnback")
    return os.path.join(os.path.abspath(os.path.expanduser(home)), "stores")


def get_store_path(workspace: str) -> str:
    """Return the store of the first workspace at the real path `workspace`, or the alias of an `--at` mount point."""
    return os.path.join(get_stores_directory(), xxhash.xxh3_64_hexdigest(os.fsencode(workspace)))


def get_config_paths(store: str) -> list[str]:
    """Return the configuration files that apply to `store`, in increasing precedence."""
    if os.environ.get("TURNBACK_HOME"):
        user_directory = os.path.dirname(os.path.dirname(store))
    else:
        config_home = os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")
        user_directory = os.path.join(config_home, "turnback")
    return [os.path.join(user_directory, CONFIG_FILE), os.path.join(store, CONFIG_FILE)]


def read_workspace_path(store: str) -> str:
    """Return the last known path of the workspace whose history `store` holds, or "" if that file is corrupt."""
    with open(os.path.join(store, WORKSPACE_FILE), "rb") as file:
        path = os.fsdecode(file.read())
    return path if path.startswith("/") and "\0" not in path else ""


def get_dsh_home() -> str:
    """Return the directory of dsh's profiles and session logs."""
    return os.path.abspath(os.path.expanduser(os.environ.get("DSH_HOME", "").strip() or "~/.dsh"))


def get_socket_address(store_fd: int) -> str:
    """Return the daemon's socket address relative to `store_fd`, because an address is limited to 107 bytes."""
    return f"/proc/self/fd/{store_fd}/{SOCKET_FILE}"


def is_inside(path: str, directory: str) -> bool:
    """Return whether `path` is `directory` or below it. Both must be normalised; the file system is not accessed."""
    return path == directory or path.startswith(directory.rstrip("/") + "/")


def get_interpreter_command() -> list[str]:
    """Return the command prefix that starts Python for turnback's child processes and installed hooks.

    Neither the working directory nor PYTHONPATH reaches `sys.path`, so a workspace cannot shadow a module.
    `-I` means `-E -P -s`; `-s` is omitted if turnback is installed in the user site, which `-s` disables.
    """
    flags = ["-E", "-P"] if _is_installed_in_user_site() else ["-I"]
    return [sys.executable, *flags]


def is_interpreter_isolated() -> bool:
    """Return whether this process runs with the flags of `get_interpreter_command`."""
    return bool(sys.flags.ignore_environment and sys.flags.safe_path)


def _is_installed_in_user_site() -> bool:
    """Test for the distribution's metadata, which an editable installation also puts there."""
    user_site = site.getusersitepackages()
    if not site.ENABLE_USER_SITE or not os.path.isdir(user_site):
        return False
    return any(name.startswith("turnback-") and name.endswith(".dist-info") for name in os.listdir(user_site))


def is_debug_logging_enabled() -> bool:
    """Return whether TURNBACK_LOG is `debug`."""
    return os.environ.get("TURNBACK_LOG", "").strip().lower() == "debug"
