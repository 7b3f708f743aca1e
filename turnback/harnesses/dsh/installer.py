"""Pack the plugin, and add it to or remove it from dsh's profiles."""

import hashlib
import io
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tarfile
from importlib import resources
from pathlib import Path

from turnback.harnesses.errors import InstallError
from turnback.locations import get_dsh_home, get_interpreter_command

_PACKAGE_NAME = "dsh-turnback"
_DEFAULT_PROFILES = ("web", "headless")
# These packages register the same commands, and dsh does not start if a command name is duplicated.
_CONFLICTING_PACKAGES = ("dsh-rollback", "@antst/roller")
_DSH_PACKAGE = "@deepseek-ai/dsh"
_PATCH_FILE = "cordis.patch.yml"
# dsh-rollback's row in a patch file, in YAML's block or flow style, outside a comment.
_ROLLBACK_ROW_PATTERN = re.compile(r"""^[^#\n]*\bid["']?\s*:\s*["']?rollback["']?\s*(?:[,}#]|$)""", re.MULTILINE)


def install_plugin(profile: str | None) -> list[str]:
    """Add the plugin to `profile`, or to dsh's default profiles. Return unescaped lines that report it."""
    profiles = _DEFAULT_PROFILES if profile is None else (profile,)
    for name in profiles:
        _check_conflicting_packages(name)
    _build_dsh_command()  # fails before the archive is written
    archive_path = _write_archive()
    for name in profiles:
        _run_dsh_plugin(name, "add", "--prefer-offline", str(archive_path))
    _remove_unused_archives()
    lines = [f"added {_PACKAGE_NAME} to dsh's profile {name}" for name in profiles]
    return [*lines, *_report_rollback_settings(profiles), "restart dsh to load it"]


def uninstall_plugin(profile: str | None) -> list[str]:
    """Remove the plugin from `profile`, or from every profile. Return unescaped lines that report it."""
    profiles = [name for name in list_installed_profiles() if profile in (None, name)]
    for name in profiles:
        _run_dsh_plugin(name, "remove", _PACKAGE_NAME)
    _remove_unused_archives()
    if not profiles:
        return [f"{_PACKAGE_NAME} is not installed" + (f" in dsh's profile {profile}" if profile else "")]
    return [f"removed {_PACKAGE_NAME} from dsh's profile {name}" for name in profiles]


def list_installed_profiles() -> list[str]:
    """Return the sorted names of the profiles that depend on the plugin."""
    profiles = sorted(path.parent.name for path in Path(get_dsh_home()).glob("profiles/*/package.json"))
    return [profile for profile in profiles if _PACKAGE_NAME in _read_dependencies(profile)]


def is_plugin_current(profile: str) -> bool:
    """Return whether the plugin in `profile` is what `install_plugin` would install now."""
    directory = Path(get_dsh_home()) / "profiles" / profile / "node_modules" / _PACKAGE_NAME
    try:
        return all((directory / name).read_bytes() == content for name, content in read_plugin_files().items())
    except FileNotFoundError:
        return False


def read_plugin_files() -> dict[str, bytes]:
    """Return the plugin's files by name. They include this interpreter's path, so turnback need not be on PATH."""
    directory = resources.files("turnback.harnesses.dsh") / "plugin"
    files = {file.name: file.read_bytes() for file in sorted(directory.iterdir(), key=lambda file: file.name)}
    executable, *flags = get_interpreter_command()
    if sys.prefix != sys.base_prefix:
        # `python` and `python3` of one virtual environment must produce the same files.
        executable = str(Path(executable).with_name("python"))
    return files | {"installation.json": json.dumps({"python": executable, "flags": flags}).encode()}


def _check_conflicting_packages(profile: str) -> None:
    dependencies = _read_dependencies(profile)
    packages = [package for package in _CONFLICTING_PACKAGES if package in dependencies]
    if packages:
        command = shlex.join([*_build_dsh_command(), "plugin", "--profile", profile, "remove", *packages])
        raise InstallError(f"turnback replaces the commands of {' and '.join(packages)}; first run `{command}`")


def _report_rollback_settings(profiles: tuple[str, ...]) -> list[str]:
    """Return a line for each patch file that still configures dsh-rollback."""
    home = Path(get_dsh_home())
    paths = [home / _PATCH_FILE, *(home / "profiles" / profile / _PATCH_FILE for profile in profiles)]
    return [
        f"{path} has settings under `id: rollback`, which no longer apply; to keep storeDir and notifyModel, "
        "change that to `id: turnback` and delete its `name`"
        for path in paths
        if path.is_file() and _ROLLBACK_ROW_PATTERN.search(path.read_text(errors="replace"))
    ]


def _read_dependencies(profile: str) -> dict[str, str]:
    manifest_path = Path(get_dsh_home()) / "profiles" / profile / "package.json"
    try:
        dependencies: dict[str, str] = json.loads(manifest_path.read_bytes()).get("dependencies", {})
    except FileNotFoundError:
        return {}
    except (OSError, ValueError) as error:
        raise InstallError(f"cannot read {manifest_path} ({error}); repair it and try again") from None
    return dependencies


def _write_archive() -> Path:
    """pnpm rereads the archive whenever a profile changes and caches it by name, so it persists under its digest."""
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for name, content in read_plugin_files().items():
            member = tarfile.TarInfo(f"package/{name}")
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    digest = hashlib.sha256(buffer.getvalue()).hexdigest()[:12]
    archive_path = Path(get_dsh_home()) / "turnback" / f"{_PACKAGE_NAME}-{digest}.tar"
    archive_path.parent.mkdir(parents=True, exist_ok=True)
    archive_path.write_bytes(buffer.getvalue())
    return archive_path


def _remove_unused_archives() -> None:
    used_names = {Path(_read_dependencies(profile)[_PACKAGE_NAME]).name for profile in list_installed_profiles()}
    for archive_path in Path(get_dsh_home()).glob(f"turnback/{_PACKAGE_NAME}-*.tar"):
        if archive_path.name not in used_names:
            archive_path.unlink()


def _build_dsh_command() -> list[str]:
    """Return the command that runs dsh with pnpm on its PATH. npx supplies whichever of them is not installed."""
    profiles_directory = Path(get_dsh_home(), "profiles")
    # At each start dsh links its own installation here, which is in npm's cache if npx started it.
    manifest_path = profiles_directory / "node_modules" / _DSH_PACKAGE / "package.json"
    packages = [] if shutil.which("pnpm") else ["pnpm"]
    if shutil.which("dsh"):
        command = ["dsh"]
    elif manifest_path.exists() and shutil.which("node"):
        command = ["node", str(manifest_path.parent / json.loads(manifest_path.read_bytes())["bin"]["dsh"])]
    elif profiles_directory.exists() and shutil.which("npx"):
        command = ["dsh"]
        packages.append(_DSH_PACKAGE)
    else:
        raise InstallError(f"dsh is not on PATH; install it, or start it once with `npx {_DSH_PACKAGE} web`")
    if not packages:
        return command
    if not shutil.which("npx"):
        raise InstallError("pnpm is not on PATH, and dsh's plugins are managed with it; install it first")
    return ["npx", "--yes", *(f"--package={package}" for package in packages), "--", *command]


def _run_dsh_plugin(profile: str, subcommand: str, *arguments: str) -> None:
    command = [*_build_dsh_command(), "plugin", f"--profile={profile}", subcommand, *arguments]
    # npx would apply the settings and packages of a project in the working directory.
    process = subprocess.run(
        command,
        cwd="/",
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
        env=os.environ | {"DSH_HOME": get_dsh_home()},
    )
    if process.returncode != 0:
        cause = _find_error_line(process.stdout + process.stderr) or f"exit status {process.returncode}"
        raise InstallError(f"`dsh plugin --profile {profile} {subcommand}` failed: {cause}")


def _find_error_line(output: str) -> str:
    """Return the first error line of dsh's and pnpm's `output`, or else its last line."""
    lines = [line.strip() for line in output.strip().splitlines()]
    for line in lines:
        if "ERR_" in line or line.startswith(("Error:", "error:")):
            return line
    return lines[-1] if lines else ""
