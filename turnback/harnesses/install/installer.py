"""`turnback install` and `turnback uninstall`."""

import errno
import logging
import os
from collections.abc import Iterable
from pathlib import Path

from turnback.harnesses.dsh.installer import install_plugin, uninstall_plugin
from turnback.harnesses.errors import InstallError, translate_os_errors, translate_parse_errors
from turnback.harnesses.events import get_harness_spec
from turnback.harnesses.install.config_file import ConfigFile
from turnback.harnesses.install.diagnosis import find_disabled_hooks
from turnback.harnesses.install.edits import (
    Edit,
    HooksEdit,
    JsonServerEdit,
    NameConflictError,
    WholeFileEdit,
    has_entry,
)
from turnback.harnesses.install.receipts import Receipt, create_receipt, delete_receipt, load_receipt, save_receipt
from turnback.harnesses.install.targets import InstallPlan, build_install_plan
from turnback.text import escape_control_characters

logger = logging.getLogger(__name__)


def install_harness(harness: str, *, project: str | None, profile: str | None) -> list[str]:
    """Add or update turnback in the settings of `harness`, and return escaped lines that report it.

    `project` selects that directory's settings instead of the user's. `profile` selects one of dsh's profiles.
    Raise TurnbackError, before any file is written, if a file cannot be parsed or is read-only.
    """
    _validate_options(harness, project, profile)
    with translate_os_errors():
        lines = install_plugin(profile) if harness == "dsh" else _apply_plan(harness, _build_plan(harness, project))
    return [escape_control_characters(line) for line in lines]


def uninstall_harness(harness: str, *, project: str | None, profile: str | None) -> list[str]:
    """Reverse `install_harness`, which describes the parameters and the result. The user's entries are preserved."""
    _validate_options(harness, project, profile)
    with translate_os_errors():
        lines = uninstall_plugin(profile) if harness == "dsh" else _reverse_plan(_build_plan(harness, project))
    if not lines:
        scope = "project" if project else "user"
        lines = [f"Nothing to remove: turnback is not in the {scope} settings of {harness}."]
    return [escape_control_characters(line) for line in lines]


def _validate_options(harness: str, project: str | None, profile: str | None) -> None:
    if harness == "dsh":
        if project:
            raise InstallError("dsh has plugins per profile, not per project; use --profile instead of --project")
        return
    get_harness_spec(harness)
    if profile:
        raise InstallError(f"--profile is for dsh only; omit it for {harness}")
    if project and not os.path.isdir(project):
        raise InstallError(f"{project} is not a directory; run this in the project")


def _build_plan(harness: str, project: str | None) -> InstallPlan:
    return build_install_plan(harness, Path(project).absolute() if project else None)


def _apply_plan(harness: str, plan: InstallPlan) -> list[str]:
    files = plan.read_files()
    receipts = {path: create_receipt(file) for path, file in files.items()}
    lines = [_apply_edit(edit, files[edit.path], receipts) for edit in plan.edits]
    modified_files = _check_modified_files(files.values())
    for file in modified_files:
        save_receipt(file.path, receipts[file.path])
        file.write()
    if not modified_files:
        lines.append("Already installed: nothing was changed.")
    if disabled_message := find_disabled_hooks(plan):
        return [*lines, *plan.manual_steps, f"Nothing is recorded yet: {disabled_message}."]
    return [*lines, *plan.manual_steps, f"Start `{get_harness_spec(harness).program}` as usual: it is recorded."]


def _apply_edit(edit: Edit, file: ConfigFile, receipts: dict[Path, Receipt]) -> str:
    """Update `file.text` and the file's receipt in memory. Return the line that reports it."""
    previous_text = file.text
    try:
        with translate_parse_errors(edit.path):
            was_installed = has_entry(edit, previous_text)
            file.text = edit.add_entry(previous_text, receipts[edit.path].original_empty_containers)
    except NameConflictError:
        return f"Kept your own entry named turnback in {edit.path}, instead of {edit.description}"
    if not was_installed:
        return f"Added {edit.description} in {edit.path}"
    # Only the receipt of the first installation describes the file without turnback's entries.
    receipts[edit.path] = load_receipt(edit.path)
    verb = "Found" if file.text == previous_text else "Updated"
    return f"{verb} {edit.description} in {edit.path}"


def _reverse_plan(plan: InstallPlan) -> list[str]:
    files = plan.read_files()
    receipts = {path: load_receipt(path) for path in files}
    lines = []
    for edit in plan.edits:
        file = files[edit.path]
        previous_text = file.text
        with translate_parse_errors(edit.path):
            file.text = edit.remove_entry(previous_text, receipts[edit.path].original_empty_containers)
        if file.text != previous_text:
            lines.append(f"Removed {edit.description} from {edit.path}")
            if not file.text and file.path.is_symlink() and isinstance(edit, HooksEdit | JsonServerEdit):
                file.text = "{}\n"  # the link's target stays, so it must be valid JSON
    generated_paths = {edit.path for edit in plan.edits if isinstance(edit, WholeFileEdit)}
    for file in _check_modified_files(files.values()):
        is_linked_settings = file.path.is_symlink() and file.path not in generated_paths
        if file.text or receipts[file.path].file_existed or is_linked_settings:
            file.write()
        else:
            file.path.unlink()  # never the target of a symlink
        delete_receipt(file.path)
    _remove_empty_directories({path for receipt in receipts.values() for path in receipt.created_directories})
    return lines


def _check_modified_files(files: Iterable[ConfigFile]) -> list[ConfigFile]:
    """Return those of `files` that are modified, after checking that all of them can be written."""
    modified_files = [file for file in files if file.is_modified()]
    for file in modified_files:
        file.check_writable()
    return modified_files


def _remove_empty_directories(directories: set[str]) -> None:
    for directory in sorted(directories, reverse=True):  # children first
        try:
            os.rmdir(directory)
        except OSError as error:
            if error.errno not in (errno.ENOTEMPTY, errno.ENOENT, errno.ENOTDIR):
                logger.warning("cannot remove the directory %r: %s", directory, error.strerror)
