"""Each harness's settings files, and the entries that turnback adds to them."""

import dataclasses
import json
import os
import shlex
from collections.abc import Callable
from importlib import resources
from pathlib import Path
from typing import Any, NamedTuple

from turnback.harnesses.events import HARNESS_SPECS
from turnback.harnesses.install.config_file import ConfigFile
from turnback.harnesses.install.edits import (
    GENERATED_FILE_SIGNATURE,
    HOOK_IMPORT,
    SERVER_ARGUMENTS,
    SERVER_NAME,
    Edit,
    HooksEdit,
    JsonServerEdit,
    TomlServerEdit,
    WholeFileEdit,
)
from turnback.locations import get_interpreter_command

CODEX_CONFIG_FILE = "config.toml"

_HOOK_TIMEOUT_SECONDS = 10  # longer than the hook's own timeout
_CODEX_MAX_TIMEOUT_SECONDS = {"Interrupt": 3, "SessionEnd": 3}

_SLASH_COMMAND_NAME = "the /turnback command"
_SLASH_COMMAND_DESCRIPTION = "List turns, or: steps, log PATH, undo, redo, diff [TURN], restore TURN, rollback [COUNT]"
_SLASH_COMMAND_PROMPT = """\
The user typed: /turnback {arguments}

Make one call to the turnback MCP server, show its answer as it is, and do nothing else:
- no arguments, or `log`: list_turns
- `steps`: list_turns with steps
- `log PATH`: file_history
- `undo`: undo_turn
- `redo`: redo_turn
- `diff [TURN] [PATH...]`: diff_turn
- `restore TURN [PATH...]`: restore_turn, where `start` is turn 0
- `rollback [COUNT]`: rollback_files
TURN may be a step such as 3.2, which is passed as a string.
With `--dry-run`, set dry_run, and with `--before`, set before. For anything else, show this list.
"""


class InstallPlan(NamedTuple):
    """The edits that install turnback for one harness, starting with its hooks, and the steps left to the user."""

    edits: list[Edit]
    manual_steps: list[str]

    def read_files(self) -> dict[Path, ConfigFile]:
        """Read the files of all edits. Edits with the same path share one ConfigFile."""
        return {edit.path: ConfigFile(edit.path) for edit in self.edits}


def build_install_plan(harness: str, project: Path | None) -> InstallPlan:
    """Return the plan for the settings of `harness` in the directory `project`, or for the user's if it is None."""
    return _PLAN_BUILDERS[harness](project)


def build_hook_command(harness: str) -> list[str]:
    """Return an equivalent of `turnback hook HARNESS` that needs neither PATH nor a launcher script's imports.

    Codex asks the user to trust the hooks again whenever this command changes.
    """
    return [*get_interpreter_command(), "-c", f'{HOOK_IMPORT}; main("{harness}", None)']


def get_codex_home() -> Path:
    """Return the directory of the user's Codex settings."""
    return _get_settings_directory("CODEX_HOME", ".codex")


def _build_claude_code_plan(project: Path | None) -> InstallPlan:
    if project:
        directory = project / ".claude"
        # The local settings are not committed, which suits a command that contains a machine-specific path.
        settings_path = directory / "settings.local.json"
        servers_path = project / ".mcp.json"
        manual_steps = ["Trust this directory and approve the MCP server when Claude Code asks."]
    else:
        directory = _get_settings_directory("CLAUDE_CONFIG_DIR", ".claude")
        settings_path = directory / "settings.json"
        servers_path = _get_settings_directory("CLAUDE_CONFIG_DIR", "") / ".claude.json"
        manual_steps = []
    edits: list[Edit] = [
        _build_hooks_edit("claude-code", settings_path, lambda event: {"timeout": _HOOK_TIMEOUT_SECONDS}),
        JsonServerEdit(servers_path, "mcpServers", {"type": "stdio", **_build_server_entry()}),
        _build_markdown_command_edit(directory, extra_front_matter="disable-model-invocation: true\n"),
    ]
    return InstallPlan(edits, manual_steps)


def _build_codex_plan(project: Path | None) -> InstallPlan:
    directory = project / ".codex" if project else get_codex_home()
    hooks_edit = _build_hooks_edit(
        "codex",
        directory / "hooks.json",
        lambda event: {"timeout": _CODEX_MAX_TIMEOUT_SECONDS.get(event, _HOOK_TIMEOUT_SECONDS)},
    )
    # Codex passes an MCP server only the variables in `env_vars`, and a few standard ones such as HOME.
    variable_names = ["TURNBACK_HOME", "TURNBACK_SESSION", "XDG_STATE_HOME"]
    if "-I" not in get_interpreter_command():
        variable_names.append("PYTHONUSERBASE")  # locates the user site, even under -E
    server_edit = TomlServerEdit(directory / CODEX_CONFIG_FILE, {**_build_server_entry(), "env_vars": variable_names})
    manual_steps = ["Trust this project when Codex asks."] if project else []
    manual_steps.append(
        "Trust turnback's hooks when Codex asks, or in its /hooks. Until then it skips them, in `exec` silently."
    )
    return InstallPlan([hooks_edit, server_edit], manual_steps)


def _build_gemini_plan(project: Path | None) -> InstallPlan:
    directory = (project or _get_settings_directory("GEMINI_CLI_HOME", "")) / ".gemini"
    settings_path = directory / "settings.json"
    prompt = _SLASH_COMMAND_PROMPT.format(arguments="{{args}}")
    command_source = (
        f"# {GENERATED_FILE_SIGNATURE}\ndescription = '{_SLASH_COMMAND_DESCRIPTION}'\nprompt = '''\n{prompt}'''\n"
    )
    handler_options = {"name": "turnback", "timeout": _HOOK_TIMEOUT_SECONDS * 1000}  # in milliseconds
    edits: list[Edit] = [
        _build_hooks_edit("gemini", settings_path, lambda event: handler_options),
        JsonServerEdit(settings_path, "mcpServers", _build_server_entry()),
        WholeFileEdit(directory / "commands" / "turnback.toml", _SLASH_COMMAND_NAME, command_source),
    ]
    manual_steps = ["Trust this directory when Gemini CLI asks. It warns once about new hooks."] if project else []
    return InstallPlan(edits, manual_steps)


def _build_opencode_plan(project: Path | None) -> InstallPlan:
    directory = project / ".opencode" if project else _get_settings_directory("XDG_CONFIG_HOME", ".config") / "opencode"
    template = resources.read_text("turnback.harnesses.install", "opencode.js")
    plugin_source = template.replace("HOOK_COMMAND", json.dumps(build_hook_command("opencode")))
    server_entry = {"type": "local", "command": [*get_interpreter_command(), *SERVER_ARGUMENTS]}
    edits: list[Edit] = [
        WholeFileEdit(directory / "plugins" / "turnback.js", "the plugin", plugin_source),
        JsonServerEdit(_find_opencode_settings(directory), "mcp", server_entry),
        _build_markdown_command_edit(directory),
    ]
    return InstallPlan(edits, [])


def _build_copilot_plan(project: Path | None) -> InstallPlan:
    directory = project / ".github" if project else _get_settings_directory("COPILOT_HOME", ".copilot")
    # Unlike .github/hooks, the local settings are neither committed nor run by Copilot's cloud agent.
    hooks_path = directory / ("copilot/settings.local.json" if project else "hooks/turnback.json")
    hooks_edit = _build_hooks_edit("copilot", hooks_path, lambda event: {"timeout": _HOOK_TIMEOUT_SECONDS})
    server_entry = {"type": "local", **_build_server_entry(), "tools": ["*"]}
    edits: list[Edit] = [
        dataclasses.replace(hooks_edit, is_flat=True, version=None if project else 1),
        JsonServerEdit(directory / ("mcp.json" if project else "mcp-config.json"), "mcpServers", server_entry),
        _build_skill_edit(directory),
    ]
    return InstallPlan(edits, ["Trust this directory when Copilot CLI asks."] if project else [])


def _build_qwen_plan(project: Path | None) -> InstallPlan:
    directory = project / ".qwen" if project else _get_settings_directory("QWEN_HOME", ".qwen")
    settings_path = directory / "settings.json"
    edits: list[Edit] = [
        # Every version reads a timeout of at least 1000 as milliseconds.
        _build_hooks_edit("qwen", settings_path, lambda event: {"timeout": _HOOK_TIMEOUT_SECONDS * 1000}),
        JsonServerEdit(settings_path, "mcpServers", _build_server_entry()),
        _build_markdown_command_edit(directory, arguments="{{args}}"),
    ]
    manual_steps = ["Approve the hooks and the MCP server when Qwen Code asks. Until then it skips them."]
    return InstallPlan(edits, manual_steps if project else [])


def _build_cursor_plan(project: Path | None) -> InstallPlan:
    directory = (project or Path.home()) / ".cursor"
    hooks_edit = _build_hooks_edit("cursor", directory / "hooks.json", lambda event: {"timeout": _HOOK_TIMEOUT_SECONDS})
    edits: list[Edit] = [
        dataclasses.replace(hooks_edit, is_flat=True, version=1),
        JsonServerEdit(directory / "mcp.json", "mcpServers", {"type": "stdio", **_build_server_entry()}),
        _build_skill_edit(directory),
    ]
    return InstallPlan(edits, ["Trust this directory and enable the MCP server when Cursor asks."] if project else [])


_PLAN_BUILDERS = {
    "claude-code": _build_claude_code_plan,
    "codex": _build_codex_plan,
    "copilot": _build_copilot_plan,
    "cursor": _build_cursor_plan,
    "gemini": _build_gemini_plan,
    "opencode": _build_opencode_plan,
    "qwen": _build_qwen_plan,
}


def _find_opencode_settings(directory: Path) -> Path:
    """OpenCode merges both files. Prefer the one that has turnback's server, since the other may be created later."""
    candidate_paths = [directory / "opencode.json", directory / "opencode.jsonc"]
    existing_paths = [path for path in candidate_paths if path.exists()]
    installed_paths = [path for path in existing_paths if f'"{SERVER_NAME}"'.encode() in path.read_bytes()]
    return (installed_paths or existing_paths or candidate_paths)[0]


def _build_hooks_edit(harness: str, path: Path, get_handler_options: Callable[[str], dict[str, Any]]) -> HooksEdit:
    # Without `|| true`, Gemini CLI blocks every prompt while the interpreter is missing,
    # and Copilot CLI every tool call.
    command = f"{shlex.join(build_hook_command(harness))} || true"
    handlers = {
        event: {"type": "command", "command": command, **get_handler_options(event)}
        for event in HARNESS_SPECS[harness].operations
    }
    return HooksEdit(path, handlers)


def _build_server_entry() -> dict[str, Any]:
    executable, *flags = get_interpreter_command()
    return {"command": executable, "args": flags + SERVER_ARGUMENTS}


def _build_markdown_command_edit(
    directory: Path, extra_front_matter: str = "", arguments: str = "$ARGUMENTS"
) -> WholeFileEdit:
    front_matter = f'# {GENERATED_FILE_SIGNATURE}\ndescription: "{_SLASH_COMMAND_DESCRIPTION}"\n{extra_front_matter}'
    prompt = _SLASH_COMMAND_PROMPT.format(arguments=arguments)
    content = f"---\n{front_matter}---\n{prompt}"
    return WholeFileEdit(directory / "commands" / "turnback.md", _SLASH_COMMAND_NAME, content)


def _build_skill_edit(directory: Path) -> WholeFileEdit:
    """A skill is a slash command that has no placeholder for its arguments."""
    front_matter = "name: turnback\ndisable-model-invocation: true\n"
    edit = _build_markdown_command_edit(directory, front_matter, arguments="(see their message for the arguments)")
    return dataclasses.replace(edit, path=directory / "skills" / "turnback" / "SKILL.md")


def _get_settings_directory(variable: str, default_in_home: str) -> Path:
    return Path(os.environ.get(variable) or Path.home() / default_in_home).absolute()
