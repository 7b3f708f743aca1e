"""Run a command as an ordinary user, from a test that runs as root.

The command gets a private mount namespace. In that namespace alone, every user can open /dev/fuse and reach the
repository, the interpreter and the directories on its PATH. Or it resembles a default container, with no /dev/fuse
and no capabilities.
"""

import os
import stat
import subprocess
import sys
from pathlib import Path

NOBODY_ID = 65534
_CONTAINER_DEVICES = ("null", "zero", "full", "random", "urandom", "tty", "pts", "shm")
REPOSITORY = Path(__file__).parents[2]


def run_unprivileged(
    command, home_directory, *, program_directories=(), is_container=False, user_id=NOBODY_ID, **options
):
    """Run `command` as `user_id` in the repository, with a minimal environment. Return the completed process.

    That user becomes the owner of `home_directory`. `program_directories` are the bin directories of further
    installations to put on PATH. `options` go to `subprocess.run`.
    """
    env = {
        "PATH": os.pathsep.join([*map(str, program_directories), os.defpath]),
        "HOME": str(home_directory),
        "LANG": "C.UTF-8",
    }
    options = {"env": env, "capture_output": True, "text": True} | options
    arguments = [home_directory, str(user_id), "container" if is_container else "host", *command]
    return subprocess.run(["unshare", "-m", sys.executable, "-I", __file__, *arguments], **options)


def _run_mount(*arguments, pass_fds=()):
    subprocess.run(["mount", "--no-canonicalize", *map(str, arguments)], check=True, pass_fds=pass_fds)


def _make_paths_reachable(paths):
    """Cover each ancestor that others cannot search (such as /root) with a tmpfs that holds only `paths`."""
    path_fds = {path: os.open(path, os.O_PATH) for path in paths}
    for path, path_fd in sorted(path_fds.items()):
        for ancestor in reversed(path.parents):
            if ancestor.exists() and not ancestor.stat().st_mode & stat.S_IXOTH:
                _run_mount("-t", "tmpfs", "-o", "mode=755", "none", ancestor)
        if not path.exists():
            path.mkdir(parents=True)
            _run_mount("--rbind", f"/proc/self/fd/{path_fd}", path, pass_fds=[path_fd])
        os.close(path_fd)


def _make_fuse_device_writable(device_directory):
    device_directory.mkdir(exist_ok=True)
    _run_mount("-t", "tmpfs", "none", device_directory)
    os.mknod(device_directory / "fuse", stat.S_IFCHR, os.stat("/dev/fuse").st_rdev)
    os.chmod(device_directory / "fuse", 0o666)
    _run_mount("--bind", device_directory / "fuse", "/dev/fuse")


def _hide_fuse_device(device_directory):
    device_directory.mkdir(exist_ok=True)
    _run_mount("-t", "tmpfs", "-o", "mode=755", "none", device_directory)
    for name in _CONTAINER_DEVICES:
        target = device_directory / name
        target.mkdir() if Path("/dev", name).is_dir() else target.touch()
        _run_mount("--rbind", f"/dev/{name}", target)
    for name, link_target in {"fd": "/proc/self/fd", "stdin": "fd/0", "stdout": "fd/1", "stderr": "fd/2"}.items():
        (device_directory / name).symlink_to(link_target)
    os.mknod(device_directory / "ptmx", stat.S_IFCHR, os.stat("/dev/ptmx").st_rdev)
    os.chmod(device_directory / "ptmx", 0o666)
    _run_mount("--move", device_directory, "/dev")


def main(home_directory, user_id, machine, *command):
    os.umask(0o022)
    os.chown(home_directory, int(user_id), int(user_id))
    installation_prefixes = [sys.prefix, sys.base_prefix, *map(os.path.dirname, os.get_exec_path())]
    paths = {Path(path) for path in (REPOSITORY, home_directory, *installation_prefixes)}
    # Both forms are needed: a prefix can be a symlink in a private directory, as with pyenv.
    _make_paths_reachable(paths | {path.resolve() for path in paths})
    options = [f"--reuid={user_id}", f"--regid={user_id}", "--clear-groups"]
    if machine == "container":
        _hide_fuse_device(Path(home_directory, "devices"))
        options += ["--bounding-set=-all", "--inh-caps=-all"]
    else:
        _make_fuse_device_writable(Path(home_directory, "devices"))
    os.chdir(REPOSITORY)
    os.execvp("setpriv", ["setpriv", *options, *command])


if __name__ == "__main__":
    main(*sys.argv[1:])
