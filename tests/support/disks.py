"""Small loop and tmpfs file systems, and workspaces on them. Creating one requires root."""

import contextlib
import errno
import os
import subprocess
from pathlib import Path

from support.workspace import TIMEOUT_SECONDS, Workspace

MIB = 1 << 20
MKFS_COMMANDS = {
    "ext4": ["mkfs.ext4", "-qF", "-m0", "-b4096"],
    "ext4_coarse": ["mkfs.ext4", "-qF", "-I128"],  # such inodes store times in whole seconds
    "xfs": ["mkfs.xfs", "-qf", "-mreflink=1"],
}


class Disks(contextlib.ExitStack):
    """Creates file systems under `directory`, and unmounts them on exit."""

    def __init__(self, directory, monkeypatch, capture="fuse"):
        super().__init__()
        self._directory = directory
        self._monkeypatch = monkeypatch
        self._capture = capture
        self._disk_count = 0

    def create_file_system(self, file_system_type, size_mebibytes):
        """Mount an empty file system and return its mount point. A loop device's image is MOUNTPOINT.img."""
        self._disk_count += 1
        mountpoint = self._directory / f"disk{self._disk_count}"
        mountpoint.mkdir()
        if file_system_type == "tmpfs":
            run_command("mount", "-t", "tmpfs", "-o", f"size={size_mebibytes}m", "tmpfs", mountpoint)
        else:
            image_path = mountpoint.with_suffix(".img")
            with open(image_path, "wb") as image:
                image.truncate(size_mebibytes * MIB)
            self.callback(image_path.unlink)
            run_command(*MKFS_COMMANDS[file_system_type], image_path)
            run_command("mount", "-o", "loop", image_path, mountpoint)
        self.callback(subprocess.run, ["umount", "-l", mountpoint], capture_output=True, timeout=TIMEOUT_SECONDS)
        return mountpoint

    def create_workspace(self, disk, store_disk=None):
        """Return an unmounted workspace on `disk`, with its store on `store_disk` (default: `disk`)."""
        workspace = Workspace(disk / "work", (store_disk or disk) / "home", self._capture)
        self._monkeypatch.setenv("TURNBACK_HOME", str(workspace.home))
        self._monkeypatch.delenv("TURNBACK_SESSION", raising=False)
        self.callback(workspace.close)
        return workspace


def run_command(*command):
    process = subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT_SECONDS)
    assert process.returncode == 0, f"{command} failed (this test needs root and loop devices): {process.stderr}"


def is_mounted(path):
    return f" {path} " in Path("/proc/self/mountinfo").read_text()


def get_free_bytes(path):
    statvfs_result = os.statvfs(path)
    return statvfs_result.f_bavail * statvfs_result.f_frsize


def fill_disk(path, remaining_bytes=0):
    """Append to the file at `path` until its file system has only `remaining_bytes` free."""
    with open(path, "ab", buffering=0) as file:
        for chunk_bytes in (MIB, 4096):
            try:
                while file.write(b"x" * chunk_bytes):
                    pass
            except OSError as error:
                assert error.errno == errno.ENOSPC
        file.truncate(file.tell() - remaining_bytes)
