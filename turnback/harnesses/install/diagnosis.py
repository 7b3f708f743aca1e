"""The checks of `turnback doctor` that concern harnesses. None modifies a file."""

import os
import shutil
import tomllib
from pathlib import Path
from typing import NamedTuple

from turnback.harnesses.dsh.installer import is_plugin_current, list_installed_profiles
from turnback.harnesses.errors import translate_os_errors, translate_parse_errors
from turnback.harnesses.events import HARNESS_SPECS
from turnback.harnesses.install.config_file import ConfigFile
from turnback.harnesses.install.edits import Edit, HooksEdit, NameConflictError, TomlServerEdit, has_entry
from turnback.harnesses.install.jsonc import JsoncDocument
from turnback.harnesses.install.targets import CODEX_CONFIG_FILE, InstallPlan, build_install_plan, get_codex_home
from turnback.store.errors import TurnbackError
from turnback.text import escape_control_characters


class Diagnosis(NamedTuple):
    """The state of one installation. `message` is escaped, and names the remedy unless `is_healthy`."""

    harness: str
    is_healthy: bool
    message: str


def diagnose_harnesses(project: str) -> list[Diagnosis]:
    """Diagnose each harness that is on PATH, or has turnback in the user's settings or those of `project`."""
    return [diagnosis for harness in (*HARNESS_SPECS, "dsh") for diagnosis in diagnose_harness(harness, project)]


def diagnose_harness(harness: str, project: str) -> list[Diagnosis]:
    """Return a Diagnosis for each installation in `harness`, or one for its absence if the harness is on PATH."""
    try:
        with translate_os_errors():
            diagnoses = _diagnose_dsh_profiles() if harness == "dsh" else _diagnose_scopes(harness, Path(project))
    except TurnbackError as error:
        return [Diagnosis(harness, is_healthy=False, message=str(error))]
    program = "dsh" if harness == "dsh" else HARNESS_SPECS[harness].program
    if not diagnoses and shutil.which(program):
        return [Diagnosis(harness, is_healthy=False, message=f"not set up; run `turnback install {harness}`")]
    return diagnoses


def _diagnose_dsh_profiles() -> list[Diagnosis]:
    diagnoses = []
    for profile in list_installed_profiles():
        is_current = is_plugin_current(profile)
        if is_current:
            message = f"set up in the profile {profile}"
        else:
            message = f"out of date; run `turnback install dsh --profile {profile}`"
        diagnoses.append(Diagnosis("dsh", is_current, escape_control_characters(message)))
    return diagnoses


def _diagnose_scopes(harness: str, project: Path) -> list[Diagnosis]:
    user_plan = build_install_plan(harness, None)
    project_plan = build_install_plan(harness, project.absolute())
    diagnoses = [_diagnose_plan(harness, user_plan, is_project=False)]
    if project_plan.edits[0].path != user_plan.edits[0].path:  # they are equal if `project` is the home directory
        diagnoses.append(_diagnose_plan(harness, project_plan, is_project=True))
    return [diagnosis for diagnosis in diagnoses if diagnosis is not None]


def _diagnose_plan(harness: str, plan: InstallPlan, *, is_project: bool) -> Diagnosis | None:
    """Return None if none of the plan's entries is installed."""
    files = plan.read_files()
    is_installed = False
    is_outdated = False
    for edit in plan.edits:
        with translate_parse_errors(edit.path):
            is_installed |= has_entry(edit, files[edit.path].text)
            is_outdated |= _needs_update(edit, files[edit.path].text)
    if not is_installed:
        return None

    problem = None
    if is_outdated:
        problem = f"incomplete or out of date; run `turnback install {harness}{' --project' if is_project else ''}`"
    elif disabled_message := find_disabled_hooks(plan):
        problem = disabled_message
    elif harness == "codex" and not _is_trusted_by_codex(plan.edits[0].path):
        problem = "its hooks are not trusted yet; type /hooks in Codex"
    if problem:
        return Diagnosis(harness, is_healthy=False, message=escape_control_characters(problem))
    return Diagnosis(harness, is_healthy=True, message="set up for this project" if is_project else "set up")


def _needs_update(edit: Edit, text: str) -> bool:
    try:
        return edit.add_entry(text, {}) != text
    except NameConflictError:
        return False


def find_disabled_hooks(plan: InstallPlan) -> str | None:
    """Return a message with the remedy, if a setting in one of the files of `plan` turns all hooks off."""
    if not isinstance(plan.edits[0], HooksEdit):
        return None
    hooks_path = plan.edits[0].path
    settings = JsoncDocument(ConfigFile(hooks_path).text)
    if settings.get_value(("disableAllHooks",)) is True or settings.get_value(("hooksConfig", "enabled")) is False:
        return f"hooks are disabled in {hooks_path}; enable them"
    for path in (edit.path for edit in plan.edits if isinstance(edit, TomlServerEdit)):
        features = tomllib.loads(ConfigFile(path).text).get("features")
        # `codex_hooks` is the setting's deprecated name.
        if isinstance(features, dict) and features.get("hooks", features.get("codex_hooks")) is False:
            return f"hooks are disabled under [features] in {path}; enable them"
    return None


def _is_trusted_by_codex(hooks_path: Path) -> bool:
    """Return whether the user has approved any hook in `hooks_path`. Only Codex can verify an approval's hash."""
    config_path = get_codex_home() / CODEX_CONFIG_FILE
    with translate_parse_errors(config_path):
        approvals = tomllib.loads(ConfigFile(config_path).text).get("hooks", {}).get("state", {})
    # Each key is PATH:EVENT:GROUP_INDEX:HANDLER_INDEX.
    return os.path.realpath(hooks_path) in {os.path.realpath(key.rsplit(":", 3)[0]) for key in approvals}
