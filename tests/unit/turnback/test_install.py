"""`turnback install`, `uninstall` and the harness diagnosis, on settings files in the formats that users have."""

import errno
import json
import os
import shlex
import site
import sys
import tomllib

import pytest
import xxhash
from support.manifest import read_manifest

from turnback.harnesses.dsh.installer import read_plugin_files
from turnback.harnesses.install.diagnosis import diagnose_harnesses
from turnback.harnesses.install.installer import install_harness, uninstall_harness
from turnback.harnesses.install.jsonc import JsoncDocument
from turnback.store.errors import TurnbackError

HARNESSES = ["claude-code", "codex", "copilot", "cursor", "gemini", "opencode", "qwen"]
GEMINI_SETTINGS = ".gemini/settings.json"
CODEX_CONFIG = ".codex/config.toml"


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    home_variables = ("CODEX_HOME", "COPILOT_HOME", "DSH_HOME", "GEMINI_CLI_HOME", "QWEN_HOME", "XDG_CONFIG_HOME")
    for variable in "CLAUDE_CONFIG_DIR", *home_variables:
        monkeypatch.delenv(variable, raising=False)
    monkeypatch.setenv("HOME", str(tmp_path / "user"))
    monkeypatch.setenv("TURNBACK_HOME", str(tmp_path / "home"))
    (tmp_path / "user").mkdir()
    return tmp_path / "user"


def run_install(harness, project=None):
    return "\n".join(install_harness(harness, project=project and str(project), profile=None))


def run_uninstall(harness, project=None):
    return "\n".join(uninstall_harness(harness, project=project and str(project), profile=None))


def write_text(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text.encode(errors="surrogateescape"))
    return path


def read_text(path):
    return path.read_bytes().decode("utf-8-sig", errors="surrogateescape")


def read_all_text(directory):
    return "".join(read_text(path) for path in directory.rglob("*") if path.is_file())


def simulate_user_site_installation(monkeypatch, user_site):
    (user_site / "turnback-0.1.0.dist-info").mkdir(parents=True, exist_ok=True)
    monkeypatch.setattr(site, "ENABLE_USER_SITE", True)
    monkeypatch.setattr(site, "USER_SITE", str(user_site))


def assert_diagnosed_as_outdated(harness, project):
    expected = (harness, False, f"incomplete or out of date; run `turnback install {harness}`")
    assert expected in diagnose_harnesses(str(project))


@pytest.mark.parametrize("harness", HARNESSES)
@pytest.mark.parametrize("scope", ["user", "project"])
def test_install_is_idempotent_and_uninstall_removes_everything(harness, scope, home, workspace):
    project = workspace.path if scope == "project" else None
    modified_directory = project or home
    unmodified_directory = home if project else workspace.path

    assert "Added the MCP server" in run_install(harness, project)
    installed_manifest = read_manifest(modified_directory)
    assert installed_manifest
    assert not read_manifest(unmodified_directory)
    assert "nothing was changed" in run_install(harness, project)
    assert read_manifest(modified_directory) == installed_manifest

    assert "Removed the MCP server" in run_uninstall(harness, project)
    assert not read_manifest(modified_directory)
    assert "Nothing to remove" in run_uninstall(harness, project)


def test_install_command_prints_manual_steps(workspace):
    assert "/hooks" in workspace.run_cli("install", "codex").stdout
    assert "Removed hooks" in workspace.run_cli("uninstall", "codex").stdout


def test_claude_code_with_config_directory_gets_documented_structure(tmp_path, monkeypatch):
    directory = tmp_path / "config"
    monkeypatch.setenv("CLAUDE_CONFIG_DIR", str(directory))
    run_install("claude-code")

    hooks = json.loads(read_text(directory / "settings.json"))["hooks"]
    assert {"UserPromptSubmit", "PreToolUse", "PostToolUse", "PostToolUseFailure", "Stop"} < set(hooks)
    assert [(hook["type"], hook["timeout"]) for group in hooks["Stop"] for hook in group["hooks"]] == [("command", 10)]
    assert json.loads(read_text(directory / ".claude.json"))["mcpServers"]["turnback"]["command"] == sys.executable
    assert "disable-model-invocation: true" in read_text(directory / "commands/turnback.md")


def test_installed_commands_outside_user_site_equal_released_strings(home):
    """Codex asks for trust again if the hook command changes, and uninstallation searches for these strings."""
    run_install("codex")
    [group] = json.loads(read_text(home / ".codex/hooks.json"))["hooks"]["Stop"]
    assert group["hooks"][0]["command"] == (
        f"""{shlex.quote(sys.executable)} -I -c 'from turnback.hook import main; main("codex", None)' || true"""
    )
    assert tomllib.loads(read_text(home / CODEX_CONFIG))["mcp_servers"]["turnback"] == {
        "command": sys.executable,
        "args": ["-I", "-m", "turnback", "mcp"],
        "env_vars": ["TURNBACK_HOME", "TURNBACK_SESSION", "XDG_STATE_HOME"],
    }


def test_uninstall_with_released_receipt_restores_empty_container(home, tmp_path):
    server = {"command": "/old/python", "args": ["-I", "-m", "turnback", "mcp"]}
    settings_path = write_text(home / GEMINI_SETTINGS, json.dumps({"mcpServers": {"turnback": server}}))
    receipt = {"existed": True, "empties": {"/mcpServers": "{ }"}, "made_directories": []}
    receipt_path = tmp_path / "home/installs" / xxhash.xxh3_64_hexdigest(bytes(settings_path))
    write_text(receipt_path, json.dumps(receipt))

    run_uninstall("gemini")
    assert read_text(settings_path) == '{"mcpServers": { }}'
    assert not receipt_path.exists()


def test_uninstall_with_corrupt_receipt_names_it_and_changes_nothing(home, tmp_path):
    run_install("gemini")
    installed_manifest = read_manifest(home)
    for receipt_path in (tmp_path / "home/installs").iterdir():
        receipt_path.write_text("[]")
    with pytest.raises(TurnbackError, match=r"cannot parse .*/installs/"):
        run_uninstall("gemini")
    assert read_manifest(home) == installed_manifest


COMMENTED_JSON = """\
// my settings
{
    "url": "http://example.invalid/*not a comment*/", // why
    "hooks": {
        "BeforeTool": [
            {"matcher": "x", "hooks": [{"type": "command", "command": "lint \\"a\\",]"}]} // mine
        ],
        "AfterTool": [ /* none yet */ ]
    },
    "mcpServers": {"other": {"command": "é"}}
    /* the end */
}
"""
JSON_FILES = {
    "commented": COMMENTED_JSON,
    "crlf and bom": "\ufeff" + COMMENTED_JSON.replace("\n", "\r\n"),
    "mixed line endings": COMMENTED_JSON.replace("\n", "\r\n", 3),
    "tabs": COMMENTED_JSON.replace("    ", "\t"),
    "latin-1": COMMENTED_JSON.replace("why", "caf\udce9"),
    "trailing commas": '{\n  "hooks": {\n    "BeforeTool": [],\n  },\n  "a": 1e+5, // last\n}',
    "one line": '{"a":1,"hooks":{"Other":[]}}',
    "empty containers": '{\n  "hooks": {\n  },\n  "mcpServers": { }\n}\n',
    "duplicate key": '{"hooks": {"a": []}, "hooks": {"b": []}}',
    "empty object": "{}\n",
    "empty file": "",
    "only a comment": "// nothing yet",
}


@pytest.mark.parametrize("text", JSON_FILES.values(), ids=JSON_FILES)
def test_json_install_preserves_every_byte_and_uninstall_restores_file(text, home):
    path = write_text(home / GEMINI_SETTINGS, text)
    original_bytes = path.read_bytes()

    run_install("gemini")
    document = JsoncDocument(read_text(path))
    assert "turnback.hook" in document.get_value(("hooks", "BeforeTool", -1, "hooks", 0, "command"))
    assert document.get_value(("mcpServers", "turnback", "command")) == sys.executable
    installed_bytes = iter(path.read_bytes())
    assert all(byte in installed_bytes for byte in original_bytes), "the original is not a subsequence"

    run_uninstall("gemini")
    assert path.read_bytes() == original_bytes


def test_json_install_follows_indentation_and_line_endings(home):
    settings = {"theme": "dark", "hooks": {"BeforeTool": [{"hooks": []}]}}
    path = write_text(home / GEMINI_SETTINGS, json.dumps(settings, indent="\t").replace("\n", "\r\n"))
    run_install("gemini")
    text = read_text(path)
    assert text == json.dumps(json.loads(text), indent="\t").replace("\n", "\r\n")


TOML_FILES = {
    "commented": '# mine\nmodel = "m" # why\n\n[mcp_servers.other]\ncommand = "x"\n\n# about tui\n[tui]\n# the end\n\n',
    "crlf and bom": '\ufeff# mine\r\nmodel = "m"\r\n',
    "mixed line endings": '# mine\nmodel = "m"\r\n',
    "dotted keys": 'mcp_servers.other.command = "x"\nmodel = "m"\n',
    "no final newline": 'model = "m"',
    "empty table": "[mcp_servers]\n",
    "TOML 1.1": 'tui = {\n  prefix = "\\e", # why\n}\ntime = 10:30\n',
    "inline table": 'mcp_servers = {\n  other = { command = "x" }, # mine\n}\n',
    "header in a string": 'text = """\n[mcp_servers.turnback]\n"""\n',
    "blank": "\n",
    "empty file": "",
}


@pytest.mark.parametrize("text", TOML_FILES.values(), ids=TOML_FILES)
def test_toml_install_preserves_settings_and_uninstall_restores_file(text, home):
    path = write_text(home / CODEX_CONFIG, text)
    original_bytes = path.read_bytes()
    original_settings = tomllib.loads(read_text(path))

    run_install("codex")
    settings = tomllib.loads(read_text(path))
    assert settings["mcp_servers"].pop("turnback")["command"] == sys.executable
    assert settings == {"mcp_servers": {}} | original_settings

    run_uninstall("codex")
    assert path.read_bytes() == original_bytes


@pytest.mark.parametrize("text", ["{}\n", '{"version": 1, "hooks": {"stop": [{"command": "mine"}]}}\n'])
def test_cursor_hooks_are_flat_and_versioned_and_uninstall_restores_file(text, home):
    path = write_text(home / ".cursor/hooks.json", text)
    run_install("cursor")
    settings = json.loads(read_text(path))
    assert settings["version"] == 1
    assert 'main("cursor"' in settings["hooks"]["stop"][-1]["command"]
    run_uninstall("cursor")
    assert read_text(path) == text


SERVER_FIELDS = ["command = '/old/python'", "args = ['-E', '-P', '-m', 'turnback', 'mcp']"]
SERVER_SPELLINGS = {
    "quoted": '[mcp_servers."turnback"]\n{}\n{}\n',
    "spaced": "[ 'mcp_servers' . turnback ] # mine\n{}\n{}\nmatrix = [\n[1],\n]\n",
    "dotted": "mcp_servers.turnback.{}\nmcp_servers.turnback.{}\n",
    "inline": "[mcp_servers]\nturnback = {{\n  {},\n  {},\n}}\n",
    "last inline member": "mcp_servers = {{ other = {{ command = '/old/python' }}, turnback = {{ {}, {} }} }}\n",
}


@pytest.mark.parametrize("template", SERVER_SPELLINGS.values(), ids=SERVER_SPELLINGS)
def test_toml_server_in_any_spelling_is_updated_and_removed(template, home):
    path = write_text(home / CODEX_CONFIG, 'model = "m"\n' + template.format(*SERVER_FIELDS) + "[tui]\n")
    assert "Updated the MCP server" in run_install("codex")
    settings = tomllib.loads(read_text(path))
    server = settings["mcp_servers"].pop("turnback")
    assert (server["command"], server["args"][:2]) == (sys.executable, ["-I", "-m"])
    run_uninstall("codex")
    assert {"mcp_servers": {}} | tomllib.loads(read_text(path)) == settings


@pytest.mark.parametrize("harness", HARNESSES)
def test_uninstall_keeps_targets_of_files_symlinked_after_install(harness, home, tmp_path):
    run_install(harness)
    paths = [path for path in home.rglob("*") if path.is_file()]
    for index, path in enumerate(paths):
        path.symlink_to(path.rename(tmp_path / f"dotfile-{index}"))
    run_uninstall(harness)
    assert len(list(tmp_path.glob("dotfile-*"))) == len(paths)
    for path in filter(os.path.lexists, paths):
        assert read_text(path) == ("{}\n" if path.suffix == ".json" else "")


def test_uninstall_preserves_entries_added_after_install(home):
    run_install("codex")
    config_path = home / CODEX_CONFIG
    hooks_path = home / ".codex/hooks.json"
    user_table = '\n# keep me\n[tui]\ntheme = "dark"\n'
    approval_table = '\n[mcp_servers.turnback.tools.undo_turn]\napproval_mode = "approve"\n'
    write_text(config_path, read_text(config_path) + user_table + approval_table)
    hooks = json.loads(read_text(hooks_path))
    hooks["hooks"]["Stop"][0]["hooks"].append({"command": "sibling"})
    hooks["hooks"]["PreToolUse"].append({"hooks": [{"command": "group"}]})
    write_text(hooks_path, json.dumps(hooks, indent=2))

    run_uninstall("codex")

    assert read_text(config_path) == user_table.lstrip()
    assert json.loads(read_text(hooks_path)) == {
        "hooks": {"PreToolUse": [{"hooks": [{"command": "group"}]}], "Stop": [{"hooks": [{"command": "sibling"}]}]}
    }


@pytest.mark.parametrize("harness", HARNESSES)
def test_moved_interpreter_is_diagnosed_and_updated_in_place(harness, home, tmp_path, monkeypatch):
    run_install(harness)
    expected_manifest = read_manifest(home)
    run_uninstall(harness)
    with monkeypatch.context() as patch:
        patch.setattr(sys, "executable", "/old path/it's/python")
        run_install(harness)

    assert_diagnosed_as_outdated(harness, tmp_path)
    assert "Updated the MCP server" in run_install(harness)
    assert read_manifest(home) == expected_manifest
    run_uninstall(harness)
    assert not read_manifest(home)


@pytest.mark.parametrize("harness", HARNESSES)
def test_move_to_and_from_user_site_updates_interpreter_flags(harness, home, tmp_path, monkeypatch):
    run_install(harness)
    with monkeypatch.context() as patch:
        simulate_user_site_installation(patch, tmp_path / "user-site")
        assert_diagnosed_as_outdated(harness, tmp_path)
        assert "Updated the MCP server" in run_install(harness)
        assert "nothing was changed" in run_install(harness)
        assert '"-I"' not in read_all_text(home)
        assert " -I " not in read_all_text(home)

    assert_diagnosed_as_outdated(harness, tmp_path)
    assert "Updated the MCP server" in run_install(harness)
    assert '"-E"' not in read_all_text(home)
    assert " -E " not in read_all_text(home)
    run_uninstall(harness)
    assert not read_manifest(home)


@pytest.mark.parametrize("harness", HARNESSES)
def test_entries_from_user_site_are_removed_by_another_installation(harness, home, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        simulate_user_site_installation(patch, tmp_path / "user-site")
        run_install(harness)
    assert '"-E"' in read_all_text(home)
    run_uninstall(harness)
    assert not read_manifest(home)


def test_dsh_plugin_in_user_site_does_not_disable_user_site(tmp_path, monkeypatch):
    assert json.loads(read_plugin_files()["installation.json"])["flags"] == ["-I"]
    simulate_user_site_installation(monkeypatch, tmp_path / "user-site")
    assert json.loads(read_plugin_files()["installation.json"])["flags"] == ["-E", "-P"]


@pytest.mark.parametrize(
    ("harness", "path", "text", "cause"),
    [
        ("gemini", GEMINI_SETTINGS, '{\n"a": 1\n"b": 2}', "line 3"),
        ("gemini", GEMINI_SETTINGS, "[]", "the top level is not an object"),
        ("gemini", GEMINI_SETTINGS, '{"hooks": {"AfterAgent": {}}}', "hooks.AfterAgent is not an array"),
        ("gemini", GEMINI_SETTINGS, '{"mcpServers": null}', "mcpServers is not an object"),
        ("gemini", GEMINI_SETTINGS, '{"mcpServers": {"turnback": null}}', "mcpServers.turnback is not an object"),
        ("claude-code", ".claude.json", '{"truncated": "val', "line 1"),
        ("codex", CODEX_CONFIG, "a = 1\nb = \n", "line 2"),
    ],
)
def test_install_with_unparsable_file_changes_nothing(harness, path, text, cause, home):
    write_text(home / path, text)
    original_manifest = read_manifest(home)
    with pytest.raises(TurnbackError, match=f"{path}.*{cause}.*nothing was changed"):
        run_install(harness)
    assert read_manifest(home) == original_manifest


def test_user_entries_named_turnback_are_preserved(home):
    write_text(home / GEMINI_SETTINGS, '{"mcpServers": {"turnback": {"command": "mine"}}}')
    write_text(home / ".gemini/commands/turnback.toml", "prompt = 'mine'")
    original_manifest = read_manifest(home)
    assert run_install("gemini").count("Kept your own") == 2
    assert read_text(home / GEMINI_SETTINGS).count("mine") == 1
    run_uninstall("gemini")
    assert read_manifest(home) == original_manifest


def test_opencode_uninstall_with_two_settings_files_edits_installed_one(home):
    jsonc_path = write_text(home / ".config/opencode/opencode.jsonc", "{} // mine")
    run_install("opencode")
    assert "turnback" in read_text(jsonc_path)
    write_text(jsonc_path.with_suffix(".json"), "{}")
    run_uninstall("opencode")
    assert read_text(jsonc_path) == "{} // mine"


def test_symlinked_settings_keep_symlink_and_mode(home):
    target_path = write_text(home / "dotfiles/gemini.json", '{"a": 1}')
    target_path.chmod(0o640)
    (home / ".gemini").mkdir()
    (home / GEMINI_SETTINGS).symlink_to("../dotfiles/gemini.json")
    original_manifest = read_manifest(home)

    run_install("gemini")
    assert (home / GEMINI_SETTINGS).is_symlink()
    assert "turnback" in read_text(target_path)
    assert target_path.stat().st_mode & 0o777 == 0o640
    run_uninstall("gemini")
    assert read_manifest(home) == original_manifest


def test_failed_write_leaves_settings_unchanged(home, monkeypatch):
    write_text(home / GEMINI_SETTINGS, COMMENTED_JSON)
    original_manifest = read_manifest(home)

    def fail_fsync_of_settings(fd):
        if ".gemini" in os.readlink(f"/proc/self/fd/{fd}"):
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", fail_fsync_of_settings)
    with pytest.raises(TurnbackError, match="No space left"):
        run_install("gemini")
    assert read_manifest(home) == original_manifest


def test_diagnosis_reports_each_missing_setup_step(home, tmp_path, monkeypatch):
    write_text(tmp_path / "bin/codex", "").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    project = str(tmp_path)

    assert diagnose_harnesses(project) == [("codex", False, "not set up; run `turnback install codex`")]
    run_install("codex")
    assert diagnose_harnesses(project) == [("codex", False, "its hooks are not trusted yet; type /hooks in Codex")]
    approval_table = f'[hooks.state."{home}/.codex/hooks.json:stop:0:0"]\ntrusted_hash = "x"\n'
    write_text(home / CODEX_CONFIG, read_text(home / CODEX_CONFIG) + approval_table)
    assert diagnose_harnesses(project) == [("codex", True, "set up")]

    write_text(home / ".claude/settings.json", '{"disableAllHooks": true}')
    run_install("claude-code")
    assert "hooks are disabled" in diagnose_harnesses(project)[0].message
    write_text(home / ".claude/settings.json", "{")
    assert "cannot parse" in diagnose_harnesses(project)[0].message


def test_install_with_inapplicable_options_is_refused(tmp_path):
    with pytest.raises(TurnbackError, match="for dsh only"):
        install_harness("codex", project=None, profile="web")
    with pytest.raises(TurnbackError, match="--profile"):
        install_harness("dsh", project=str(tmp_path), profile=None)
    with pytest.raises(TurnbackError, match="not a directory"):
        run_install("codex", tmp_path / "missing")


@pytest.mark.parametrize(
    ("harness", "name", "text"),
    [
        ("claude-code", ".claude/settings.json", '{"disableAllHooks": true}'),
        ("gemini", GEMINI_SETTINGS, '{"hooksConfig": {"enabled": false}}'),
        ("codex", CODEX_CONFIG, "[features]\nhooks = false\n"),
    ],
)
def test_install_with_hooks_disabled_says_that_nothing_is_recorded(home, harness, name, text):
    path = write_text(home / name, text)
    last_line = run_install(harness).splitlines()[-1]
    assert last_line.startswith("Nothing is recorded yet: hooks are disabled")
    assert str(path) in last_line


def test_install_with_utf16_settings_names_the_encoding(home):
    path = write_text(home / GEMINI_SETTINGS, "")
    path.write_text("{}", encoding="utf-16")
    with pytest.raises(TurnbackError, match="save it as UTF-8"):
        run_install("gemini")
