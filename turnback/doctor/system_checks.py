"""Checks of whether this machine, user and installation can record, and of who can access a mount."""

import logging
import os
import re
import shlex
import stat
import subprocess
import tempfile
from pathlib import Path

from turnback import locations
from turnback.client.seccomp_probe import require_seccomp
from turnback.doctor.finding import Finding
from turnback.overlayfs import fusermount
from turnback.overlayfs.mount_table import MountEntry
from turnback.seccomp.filter import SeccompUnavailableError
from turnback.workspaces.shims import find_enclosing_store

_logger = logging.getLogger(__name__)

_CAP_SYS_ADMIN = 21
_CONTAINER_FLAGS = "--device /dev/fuse --cap-add SYS_ADMIN --security-opt apparmor=unconfined"
_CONTAINER_FIX = f"start the container with {_CONTAINER_FLAGS}"
_WATCH_LIMIT_THRESHOLD = 65536
_MIN_RECOMMENDED_WATCH_LIMIT = 524288
_IMPORT_TIMEOUT_SECONDS = 60


class SystemChecks:
    """The checks that read /dev, /etc, /proc, /run and /sys. Those paths are resolved under `root`."""

    def __init__(self, root: Path) -> None:
        self._root = root

    def check_fuse_device(self) -> Finding:
        """Check that this user can open /dev/fuse."""
        device = self._root / "dev/fuse"
        if not device.exists():
            fix = _CONTAINER_FIX if self._is_container() else "sudo modprobe fuse"
            return Finding("FUSE device", "problem", "/dev/fuse does not exist", fix)
        try:
            os.close(os.open(device, os.O_RDWR))
        except OSError as error:
            fix = "sudo chmod 666 /dev/fuse, the usual mode; a container also needs --device /dev/fuse"
            return Finding("FUSE device", "problem", f"/dev/fuse cannot be opened: {error.strerror}", fix)
        return Finding("FUSE device", "ok", "/dev/fuse opens")

    def check_capability(self) -> Finding:
        """Check that fusermount3 can acquire CAP_SYS_ADMIN."""
        fields = dict(line.split(":", 1) for line in self._read_file("proc/self/status").splitlines())
        if not int(fields["CapBnd"], 16) & (1 << _CAP_SYS_ADMIN):
            detail = "the capability bounding set lacks CAP_SYS_ADMIN, which mounts need"
            return Finding("capability", "problem", detail, f"{_CONTAINER_FIX}, or run turnback outside it")
        if not _is_root() and int(fields["NoNewPrivs"]):
            fix = "run `turnback mount` outside this sandbox"
            return Finding("capability", "problem", "no_new_privs disables the setuid bit of fusermount3", fix)
        return Finding("capability", "ok", "mounting is permitted")

    def check_apparmor(self, mountpoint: str) -> Finding:
        """Check that no AppArmor profile forbids a mount on `mountpoint`."""
        if self._read_file("proc/self/attr/current").startswith("docker-default (enforce)"):
            return Finding("AppArmor", "problem", "Docker's default profile forbids mounts", _CONTAINER_FIX)
        profile = self._read_file("etc/apparmor.d/fusermount3")
        is_enabled = self._read_file("sys/module/apparmor/parameters/enabled").strip() == "Y"
        if not is_enabled or not profile or (self._root / "etc/apparmor.d/disable/fusermount3").exists():
            return Finding("AppArmor", "ok", "no profile confines fusermount3")
        # Only the literal prefix of each rule's destination is compared, so a mismatch is only a warning.
        rules = profile + "\n" + self._read_file("etc/apparmor.d/local/fusermount3")
        rules = rules.replace("@{HOME}", os.path.expanduser("~")).replace("@{run}", "/run")
        allowed_prefixes = re.findall(r'^\s*mount .*-> "?(/[^*?{@\[",]*)', rules, re.MULTILINE)
        if f"{mountpoint}/".startswith(tuple(allowed_prefixes)):
            return Finding("AppArmor", "ok", f"fusermount3 may mount on {mountpoint}")
        fix = (
            f'add `mount fstype=fuse.turnback -> "{mountpoint}/",` and `umount "{mountpoint}/",` to '
            "/etc/apparmor.d/local/fusermount3, then run `sudo apparmor_parser -r /etc/apparmor.d/fusermount3`; "
            "or mount with --at under your home directory"
        )
        return Finding("AppArmor", "warning", f"the fusermount3 profile allows no mount on {mountpoint}", fix)

    def check_other_users(self, workspace: str, mount_entry: MountEntry | None) -> Finding:
        """Check whether a user who probably needs access to `workspace` lacks it without `--allow-other`."""
        if mount_entry is not None and "allow_other" in mount_entry.options.split(","):
            return Finding("other users", "ok", "they can access the mount")
        fix = "mount with `turnback mount --allow-other`, after `turnback unmount` if it is mounted"
        if _is_root():
            owner_uid = _get_owner_uid(workspace)
            if not owner_uid:
                return Finding("other users", "ok", "without --allow-other, only root can access a mount made by root")
            detail = f"the workspace's owner, uid {owner_uid}, cannot access a mount made by root"
            return Finding("other users", "warning", detail, fix)
        if not re.search(r"^\s*user_allow_other\s*(#.*)?$", self._read_file("etc/fuse.conf"), re.MULTILINE):
            fix = f"add the line user_allow_other to /etc/fuse.conf, then {fix}"
        if (self._root / "run/docker.sock").exists():
            return Finding("other users", "warning", "Docker's bind mounts and sudo cannot access the mount", fix)
        return Finding("other users", "ok", f"to give sudo or Docker access to the mount, {fix}")

    def check_watch_limit(self, unwatched_count: int) -> Finding:
        """Check the inotify watch limit. `unwatched_count` is the number of directories that got no watch."""
        limit = int(self._read_file("proc/sys/fs/inotify/max_user_watches") or 0)
        if not unwatched_count and limit >= _WATCH_LIMIT_THRESHOLD:
            return Finding("watch limit", "ok", f"{limit:,} inotify watches")
        recommended_limit = max(_MIN_RECOMMENDED_WATCH_LIMIT, 2 * (limit + unwatched_count))
        fix = (
            f"sudo sysctl fs.inotify.max_user_watches={recommended_limit} (persist it in /etc/sysctl.d), "
            "then mount again"
        )
        effect = f"directories are unwatched ({unwatched_count:,})" if unwatched_count else "a large tree needs more"
        return Finding("watch limit", "warning", f"with {limit:,} inotify watches {effect}, which slows reads", fix)

    def _is_container(self) -> bool:
        return any((self._root / marker).exists() for marker in (".dockerenv", "run/.containerenv"))

    def _read_file(self, path: str) -> str:
        """Return "" if the file is unreadable: most are optional, and /proc/self/attr fails without an LSM."""
        try:
            return (self._root / path).read_text(errors="replace")
        except OSError as error:
            _logger.debug("cannot read %s: %s", path, error)
            return ""


def check_fusermount(mountpoint: str) -> Finding:
    """Check the fusermount3 that a mount on `mountpoint` would run."""
    try:
        program = fusermount.find_fusermount(mountpoint)
    except fusermount.FusermountNotFoundError:
        return Finding("fusermount3", "problem", "not installed", "sudo apt-get install fuse3")
    if not _is_root() and not os.stat(program).st_mode & stat.S_ISUID:
        fix = f"sudo chmod u+s {shlex.quote(program)}"
        return Finding("fusermount3", "problem", f"{program} is not setuid root", fix)
    return Finding("fusermount3", "ok", program)


def check_trial_mount() -> Finding:
    """Mount a temporary directory, which detects what the other checks cannot, such as a seccomp filter."""
    with tempfile.TemporaryDirectory(prefix="turnback-doctor-") as temporary_directory:
        try:
            os.close(fusermount.mount(temporary_directory, allow_other=False))
        except fusermount.MountError as error:
            fix = f"use `turnback run`, or apply the fixes above; a container needs {_CONTAINER_FLAGS}"
            return Finding("trial mount", "problem", error.reason, fix)
        fusermount.unmount(temporary_directory, lazy=True)
    return Finding("trial mount", "ok", "an empty directory was mounted and unmounted")


def check_seccomp(*, is_required: bool) -> Finding:
    """Install the filter on a temporary thread. A failure is a problem only if that capture `is_required`."""
    if find_enclosing_store(os.getpid()):
        return Finding("seccomp", "ok", "this process is inside a run that records through it")
    try:
        require_seccomp()
    except SeccompUnavailableError as error:
        fix = "run turnback outside this sandbox, or make FUSE available and use the capture fuse"
        return Finding("seccomp", "problem" if is_required else "warning", str(error), fix)
    return Finding("seccomp", "ok", "`turnback run` can record without a mount; sudo does not work inside such a run")


def check_daemon_imports(*, needs_fuse: bool = True) -> Finding:
    """Import the daemon with the interpreter command that mounting uses.

    That command ignores PYTHONPATH, and only the daemon loads libfuse3 and LMDB, so it can fail where `doctor` runs.
    """
    interpreter_command = locations.get_interpreter_command()
    command_text = shlex.join(interpreter_command)
    capture_module = "turnback.overlayfs.mount" if needs_fuse else "turnback.daemon.seccomp.capture"
    try:
        result = subprocess.run(
            [*interpreter_command, "-c", f"import turnback.daemon.__main__, {capture_module}"],
            cwd="/",
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_IMPORT_TIMEOUT_SECONDS,
        )
    except subprocess.TimeoutExpired:
        cause = f"timeout after {_IMPORT_TIMEOUT_SECONDS} s"
    else:
        if result.returncode == 0:
            return Finding("daemon imports", "ok", f"`{command_text}` imports the daemon and its libraries")
        last_traceback_line = os.fsdecode(result.stderr).strip().rpartition("\n")[2]
        cause = last_traceback_line or f"exit status {result.returncode}"
    fix = "install libfuse3, then reinstall turnback with its dependencies, for example with `pipx install`"
    return Finding("daemon imports", "problem", f"`{command_text}` cannot import the daemon: {cause}", fix)


def _is_root() -> bool:
    return os.geteuid() == 0


def _get_owner_uid(path: str) -> int | None:
    try:
        return os.stat(path).st_uid
    except OSError as error:  # such as a disconnected mount, which another check reports
        _logger.debug("cannot stat %s: %s", path, error)
        return None
