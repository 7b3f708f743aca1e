"""A real DeepSeek Harness in a scratch home, driven through its web API as the browser drives it."""

import http.client
import json
import os
import re
import signal
import subprocess
import uuid

from support import external_tools
from support.harnesses.dsh_model_server import DshModel, build_prompt
from support.polling import wait_until
from support.workspace import TURNBACK_COMMAND

VERSION = "0.1.0-rc.8"
# dsh asks for ranges of these, and does not boot with their later releases.
PINS = {
    "cordis": "4.0.1",
    "cosmokit": "1.8.2",
    "schemastery": "3.18.1",
    "cordis-plugin-group": "1.0.1",
    "cordis-plugin-hmr": "1.0.16",
    "cordis-plugin-include": "1.0.6",
    "cordis-plugin-loader": "1.0.2",
    "cordis-plugin-timer": "1.1.3",
}
TIMEOUT_SECONDS = 60


class Dsh:
    def __init__(self, temporary_directory, turnback_home):
        pins = {f"@deepseek-ai/{name}": version for name, version in PINS.items()}
        programs = external_tools.install_with_pnpm("dsh", [f"@deepseek-ai/dsh@{VERSION}"], overrides=pins)
        path = [programs, external_tools.install_pnpm(), external_tools.get_node_directory(), "/usr/bin", "/bin"]
        self.temporary_directory = temporary_directory
        self.home = temporary_directory / "user" / ".dsh"
        self.home.mkdir(parents=True)
        self.model = DshModel()
        self.process = None
        self.env = {
            "PATH": os.pathsep.join(map(str, path)),
            "HOME": str(self.home.parent),
            "TURNBACK_HOME": str(turnback_home),
            "DEEPSEEK_API_KEY": "dummy",
            "DEEPSEEK_BASE_URL": self.model.url,
            "DEEPSEEK_SEARCH_BASE_URL": self.model.url,
            "DSH_TELEMETRY_DISABLED": "1",
            "pnpm_config_offline": "true",
            "pnpm_config_update_notifier": "false",
        }

    def run_program(self, *command, expected_status=0, cwd=None, **env):
        options = {"stdin": subprocess.DEVNULL, "capture_output": True, "text": True, "timeout": TIMEOUT_SECONDS}
        result = subprocess.run(command, cwd=cwd or self.temporary_directory, env=self.env | env, **options)
        assert result.returncode == expected_status, result.stdout + result.stderr
        return result

    def run_turnback(self, *arguments, **options):
        return self.run_program(*TURNBACK_COMMAND, *arguments, **options)

    def run_headless(self, directory, *calls, **options):
        return self.run_program("dsh", "--profile", "headless", build_prompt(*calls), cwd=directory, **options)

    def configure_plugin(self, profile, **config):
        patch = self.home / "profiles" / profile / "cordis.patch.yml"
        patch.write_text(json.dumps([{"id": "turnback", "config": config}]))

    def start(self):
        command = ["dsh", "--profile", "web", "--no-open", "--host", "127.0.0.1", "--port", "0"]
        with open(self.temporary_directory / "dsh.log", "w") as log:
            self.process = subprocess.Popen(
                command, cwd=self.temporary_directory, env=self.env, stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )

        def find_address():
            assert self.process.poll() is None, self.output
            return re.search(r"http://127\.0\.0\.1:(\d+)\s", self.output)

        self.port = int(wait_until(find_address, TIMEOUT_SECONDS)[1])
        return self

    @property
    def output(self):
        return (self.temporary_directory / "dsh.log").read_text()

    def stop(self, signal_number=signal.SIGTERM):
        if self.process is not None:
            self.process.send_signal(signal_number)
            self.process.wait(TIMEOUT_SECONDS)
            self.process = None

    def close(self):
        self.stop()
        self.model.close()

    def send_rpc(self, method, **payload):
        body = {"type": "client-request", "rpcId": str(uuid.uuid4()), "method": method, "payload": payload}
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=TIMEOUT_SECONDS)
        connection.request("POST", f"/api/{method}", json.dumps(body), {"Content-Type": "application/json"})
        result = json.load(connection.getresponse())["result"]
        connection.close()
        assert result["ok"], result
        return result.get("value")

    def create_session(self, directory, **options):
        return Session(self, self.send_rpc("session.create", cwd=str(directory), **options)["sessionId"])


class Session:
    def __init__(self, dsh, name):
        self.dsh = dsh
        self.id = name

    def get_events(self, kind):
        history = self.dsh.send_rpc("session.history", sessionId=self.id, maxMessages=1000)
        return [entry["event"] for entry in history["events"] if entry["event"]["type"] == kind]

    def begin_turn(self, *calls, **options):
        self._ended_turn_count = len(self.get_events("turn/end"))
        content = [{"type": "text", "text": build_prompt(*calls, **options)}]
        self.dsh.send_rpc("session.prompt", sessionId=self.id, mode="queue", content=content)

    def wait_for_turn_end(self, reason="completed"):
        """Returns the seq of the turn's end."""
        end = wait_until(lambda: self.get_events("turn/end")[self._ended_turn_count :], TIMEOUT_SECONDS)[0]
        assert end["data"]["reason"]["kind"] == reason, end
        return end["seq"]

    def run_turn(self, *calls, **options):
        self.begin_turn(*calls, **options)
        return self.wait_for_turn_end()

    def run_command(self, line, kind="success"):
        result = self.dsh.send_rpc("commands/execute", args={"agentId": self.id, "line": line, "images": []})["result"]
        assert result["kind"] == kind, result
        return result.get("text")

    def create_fork(self, seq):
        return Session(self.dsh, self.dsh.send_rpc("session.fork", sessionId=self.id, atSeq=seq)["sessionId"])

    def get_warnings(self):
        commands = [event["data"] for event in self.get_events("command/done")]
        return [command["text"] for command in commands if command["commandId"].startswith("turnback-")]
