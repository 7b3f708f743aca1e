"""Keep root from creating files that only it can use in another user's turnback home."""

import os
import pwd
from pathlib import Path

from turnback.store.errors import ForeignStoreError


def require_own_state_directory(directory: Path) -> None:
    """Raise ForeignStoreError if root is about to write to another user's `directory`, or create it in their home.

    `sudo -E` retains HOME and TURNBACK_HOME.
    """
    if os.geteuid() != 0:  # file permissions refuse everyone else
        return
    existing_path = next(path for path in (directory, *directory.parents) if path.exists())
    owner_id = existing_path.stat().st_uid
    user_home = Path.home()
    is_caller_environment = str(owner_id) == os.environ.get("SUDO_UID") or (
        user_home.exists() and user_home.stat().st_uid == owner_id
    )
    if owner_id != 0 and (is_caller_environment or existing_path in (directory, directory.parent)):
        raise ForeignStoreError(str(existing_path), _get_user_name(owner_id))


def _get_user_name(user_id: int) -> str:
    try:
        return pwd.getpwuid(user_id).pw_name
    except KeyError:
        return str(user_id)
