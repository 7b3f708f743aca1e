"""Frozen stores: tests/data has an archive of each format version, with a turn that is still in the intent log.

Write the archive of the current format with `PYTHONPATH=tests python -m support.frozen_stores`.
Never replace the archive of a released format.
"""

import os
import shutil
import tarfile
import tempfile
from pathlib import Path

from support.processes import kill_process
from support.workspace import Workspace
from turnback.store.records import FORMAT_VERSION

DATA_DIRECTORY = Path(__file__).parents[1] / "data"
# The initial state, then one script per turn. The archives depend on this text. The last turn deletes everything, so
# that a restore needs no inode of the original workspace.
SCRIPTS = [
    r"""
    mkdir -m 750 src empty; seq 30000 > src/long; printf 'a\r\n\0\377' > $'src/odd\n\xff'; echo one > a; ln a hard
    chmod 400 src/long; setfattr -n user.note -v kept a; ln -s src/long link; mkfifo pipe
    echo head > big; truncate -s 1100000 big
    """,
    "echo two >> a; echo new > b; printf x | dd of=big bs=1 seek=70000 conv=notrunc status=none",
    "mv src lib; rm link; rmdir empty; chmod 600 b",
    "rm -r ./*",
]


def run_script(workspace, script):
    workspace.run_shell(f"umask 022\n{script}")


def extract_frozen_store(format_version, store_path, workspace_path):
    """Create the store `store_path` from the archive of `format_version`, for the workspace at `workspace_path`."""
    with tarfile.open(DATA_DIRECTORY / f"format-{format_version}.tar.xz") as archive:
        archive.extractall(store_path, filter="fully_trusted")
    (store_path / "workspace").write_bytes(os.fsencode(workspace_path))


def create_store_archive(temporary_directory):
    os.environ["TURNBACK_HOME"] = str(temporary_directory / "home")
    workspace = Workspace(temporary_directory / "work", temporary_directory / "home")
    run_script(workspace, SCRIPTS[0])
    daemon_pid = workspace.mount().get_daemon_pid()
    for turn_number, script in enumerate(SCRIPTS[1:], 1):
        workspace.send_request("status")  # causes a checkpoint, so that only the last turn remains in the intent log
        with workspace.turn(label=f"turn {turn_number}"):
            run_script(workspace, script)
    kill_process(daemon_pid)
    workspace.close()
    archive_root = temporary_directory / "archive"
    archive_root.mkdir()
    for name in ("format", "history.mdb", "log", "kept"):
        (workspace.store_path / name).rename(archive_root / name)
    shutil.make_archive(DATA_DIRECTORY / f"format-{FORMAT_VERSION}", "xztar", archive_root)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        create_store_archive(Path(directory))
