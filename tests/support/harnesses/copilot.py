"""Real Copilot CLI, in its offline mode, which needs no account."""

from support.external_tools import install_with_npm
from support.harnesses.agents import Agent


class Copilot(Agent):
    name = "copilot"

    def build_settings(self):
        self.env |= {
            "PATH": f"{install_with_npm('copilot', ['@github/copilot@1.0.102'])}:{self.env['PATH']}",
            "COPILOT_OFFLINE": "true",
            "COPILOT_PROVIDER_BASE_URL": f"{self.model.url}/v1",
            "COPILOT_PROVIDER_API_KEY": "dummy",
            "COPILOT_MODEL": "mock",
            "COPILOT_ALLOW_ALL": "true",  # also trusts the directory
        }
        return ".copilot/settings.json", "{}"

    def build_command(self, text, *, resume):
        return ["copilot", *(["--continue"] if resume else []), "-p", text]

    def call_shell(self, script):
        return {"name": "bash", "arguments": {"command": script, "description": "edit"}}

    def call_edit(self, path, line):
        return {"name": "create", "arguments": {"path": str(self.workspace.path / path), "file_text": f"{line}\n"}}

    def call_subagent(self):
        arguments = {"name": "help", "description": "help", "prompt": "help out", "agent_type": "general-purpose"}
        return {"name": "task", "arguments": arguments}

    def call_mcp_tool(self, tool, **arguments):
        return {"name": f"turnback-{tool}", "arguments": arguments}
