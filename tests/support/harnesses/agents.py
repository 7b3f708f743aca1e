"""Real Codex, Gemini CLI and OpenCode, headless, each with a scratch home, a dummy key and a scripted model."""

import json
import shutil
import subprocess

from support.external_tools import get_node_directory, install_with_npm
from support.workspace import TIMEOUT_SECONDS

PACKAGES = ["@openai/codex@0.182.0", "@google/gemini-cli@0.72.0", "opencode-ai@1.19.6"]


class Agent:
    name = None

    def __init__(self, workspace, model, temporary_directory):
        self.workspace = workspace
        self.model = model
        self.home = temporary_directory / "user"
        (temporary_directory / "tmp").mkdir()
        self.env = {
            "HOME": str(self.home),
            "TMPDIR": str(temporary_directory / "tmp"),
            "PATH": f"{install_with_npm('harnesses', PACKAGES)}:{get_node_directory()}:/usr/bin:/bin",
            "SHELL": "/bin/bash",
            "TURNBACK_HOME": str(workspace.home),
            # Any request that the settings do not disable goes to the scripted model, which refuses it.
            "HTTPS_PROXY": model.url,
            "NO_PROXY": "127.0.0.1,localhost",
        }
        path, text = self.build_settings()
        (self.home / path).parent.mkdir(parents=True)
        (self.home / path).write_text(text)
        self._started = False

    def run_turnback(self, *arguments):
        return self.workspace.run_cli(*arguments, env=self.env, stdin=subprocess.DEVNULL)

    def send_prompt(self, text, *calls, under_run=True, subdirectory=".", expects_stop=False):
        """One turn of one conversation. Returns the model's requests, and what the harness printed."""
        self.model.script[:] = calls
        self.model.requests.clear()
        command = self.build_command(text, resume=self._started)
        self._started |= not expects_stop
        if under_run:
            result = self.run_turnback("run", "--", *command)
        else:
            options = {"stdin": subprocess.DEVNULL, "capture_output": True, "text": True, "timeout": TIMEOUT_SECONDS}
            result = subprocess.run(command, cwd=self.workspace.path / subdirectory, env=self.env, **options)
        assert expects_stop or (result.returncode == 0 and not self.model.script), result.stdout + result.stderr
        return list(self.model.requests), result.stdout + result.stderr


class Codex(Agent):
    name = "codex"

    def build_settings(self):
        self.env["MOCK_KEY"] = "dummy"
        settings = f"""
            model = "mock"
            model_provider = "mock"
            sandbox_mode = "workspace-write"
            check_for_update_on_startup = false
            analytics.enabled = false
            feedback.enabled = false
            features = {{ plugins = false, apps = false, daemon_updates = false }}
            [model_providers.mock]
            name = "mock"
            base_url = "{self.model.url}/v1"
            env_key = "MOCK_KEY"
            wire_api = "responses"
        """
        return ".codex/config.toml", settings

    def build_command(self, text, *, resume):
        # The first two replace the approvals that a person gives in the terminal UI.
        options = [
            "--dangerously-bypass-hook-trust",
            "-c",
            'mcp_servers.turnback.default_tools_approval_mode="approve"',
            # The scripted model answers at once, and Codex does not otherwise wait for an MCP server to start.
            "-c",
            "mcp_servers.turnback.required=true",
        ]
        return ["codex", "exec", *(["resume", "--last"] if resume else []), *options, "--skip-git-repo-check", text]

    def call_shell(self, script):
        return {"name": "exec_command", "arguments": {"cmd": script}}

    def call_edit(self, path, line):
        """Codex recognises this command, and applies the patch itself as for its `apply_patch` tool."""
        return self.call_shell(
            f"apply_patch <<'END'\n*** Begin Patch\n*** Add File: {path}\n+{line}\n*** End Patch\nEND"
        )

    def call_mcp_tool(self, tool, **arguments):
        return {"namespace": "mcp__turnback", "name": tool, "arguments": arguments}


class Gemini(Agent):
    name = "gemini"

    def build_settings(self):
        self.env |= {
            "GEMINI_API_KEY": "dummy",
            "GOOGLE_GEMINI_BASE_URL": self.model.url,
            "GEMINI_CLI_TRUST_WORKSPACE": "true",
        }
        settings = {
            "security": {"auth": {"selectedType": "gemini-api-key"}},
            "telemetry": {"enabled": False},
            "privacy": {"usageStatisticsEnabled": False},
            "general": {"enableAutoUpdate": False, "enableAutoUpdateNotification": False},
        }
        return ".gemini/settings.json", "// mine\n" + json.dumps(settings, indent=2)

    def build_command(self, text, *, resume):
        options = ["--resume", "latest"] if resume else []
        return ["gemini", "-m", "gemini-2.5-flash", "--approval-mode", "yolo", *options, "-p", text]

    def call_shell(self, script):
        return {"name": "run_shell_command", "arguments": {"command": script}}

    def call_edit(self, path, line):
        return {"name": "write_file", "arguments": {"file_path": path, "content": f"{line}\n"}}

    def call_mcp_tool(self, tool, **arguments):
        return {"name": f"mcp_turnback_{tool}", "arguments": arguments}


class OpenCode(Agent):
    name = "opencode"

    def build_settings(self):
        features = "AUTOUPDATE", "MODELS_FETCH", "LSP_DOWNLOAD", "DEFAULT_PLUGINS", "CLAUDE_CODE"
        self.env |= {f"OPENCODE_DISABLE_{feature}": "1" for feature in features} | {"npm_config_offline": "true"}
        provider = {
            "npm": "@ai-sdk/openai-compatible",
            "options": {"baseURL": f"{self.model.url}/v1", "apiKey": "dummy"},
            "models": {"m": {"tool_call": True}},
        }
        settings = {
            "model": "mock/m",
            "small_model": "mock/m",
            "autoupdate": False,
            "share": "disabled",
            "enabled_providers": ["mock"],
            "permission": {"*": "allow"},
            "provider": {"mock": provider},
        }
        return ".config/opencode/opencode.jsonc", "// mine\n" + json.dumps(settings, indent=2)

    def build_command(self, text, *, resume):
        # If OpenCode exits during its background install, the next start waits a minute for the stale lock.
        shutil.rmtree(self.home / ".local/state/opencode/locks", ignore_errors=True)
        words = ["--command", *text[1:].split()] if text.startswith("/") else text.split()
        return ["opencode", "run", *(["--continue"] if resume else []), *words]

    def call_shell(self, script):
        return {"name": "bash", "arguments": {"command": script, "description": "edit"}}

    def call_edit(self, path, line):
        return {"name": "write", "arguments": {"filePath": path, "content": f"{line}\n"}}

    def call_mcp_tool(self, tool, **arguments):
        return {"name": f"turnback_{tool}", "arguments": arguments}
