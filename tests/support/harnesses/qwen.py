"""Real Qwen Code, with an OpenAI-compatible scripted model."""

import json

from support.external_tools import install_with_npm
from support.harnesses.agents import Agent


class Qwen(Agent):
    name = "qwen"

    def build_settings(self):
        self.env |= {
            "PATH": f"{install_with_npm('qwen', ['@qwen-code/qwen-code@0.35.1'])}:{self.env['PATH']}",
            "OPENAI_API_KEY": "dummy",
            "OPENAI_BASE_URL": f"{self.model.url}/v1",
            "OPENAI_MODEL": "mock",
        }
        settings = {
            "security": {"auth": {"selectedType": "openai"}},
            "privacy": {"usageStatisticsEnabled": False},
            "general": {"enableAutoUpdate": False},
            "memory": {"enableManagedAutoMemory": False},
        }
        return ".qwen/settings.json", json.dumps(settings, indent=2)

    def build_command(self, text, *, resume):
        return ["qwen", "--approval-mode", "yolo", *(["--continue"] if resume else []), "-p", text]

    def call_shell(self, script):
        return {"name": "run_shell_command", "arguments": {"command": script}}

    def call_edit(self, path, line):
        return {
            "name": "write_file",
            "arguments": {"file_path": str(self.workspace.path / path), "content": f"{line}\n"},
        }

    def call_mcp_tool(self, tool, **arguments):
        return {"name": f"mcp__turnback__{tool}", "arguments": arguments}
