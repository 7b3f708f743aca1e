"""Codex's real terminal UI with its defaults, which hand the work to one shared background server."""

import contextlib
import os
import subprocess
import time

import psutil
import pytest
from support.harnesses.agents import Codex
from support.harnesses.model_server import ScriptedModel
from support.polling import wait_until
from support.workspace import TIMEOUT_SECONDS, TURNBACK_COMMAND

pytestmark = [pytest.mark.network, pytest.mark.timeout(600)]  # the first test installs Codex

# Codex takes an Enter that closely follows other keys for a pasted newline.
PASTE_DETECTION_SECONDS = 0.3
POLL_INTERVAL_SECONDS = 0.1


class CodexTerminal:
    """Runs the UI in a private tmux server, which answers its terminal queries."""

    def __init__(self, agent, socket_path):
        self.agent = agent
        self._tmux_command = ["tmux", "-f", "/dev/null", "-S", socket_path]
        self._run_tmux("start-server", ";", "set", "-g", "exit-empty", "off")

    def _run_tmux(self, *arguments):
        options = {"env": self.agent.env, "cwd": "/", "text": True, "timeout": TIMEOUT_SECONDS}
        return subprocess.check_output([*self._tmux_command, *arguments], **options)

    def read_screen(self):
        return self._run_tmux("capture-pane", "-p", "-J")

    def wait_for_text(self, text):
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while text not in (screen := self.read_screen()):
            assert time.monotonic() < deadline, screen
            time.sleep(POLL_INTERVAL_SECONDS)

    def start_program(self, *command):
        script = 'cd "$0"; "$@"; cd /; echo program exited; read line'
        directory = self.agent.workspace.path / "sub"
        self._run_tmux("new-session", "-d", "-x", "200", "-y", "50", "sh", "-c", script, directory, *command)

    def submit_line(self, text):
        self._run_tmux("send-keys", "-l", text)
        self.wait_for_text(text)
        time.sleep(PASTE_DETECTION_SECONDS)
        self._run_tmux("send-keys", "Enter")

    def choose_option(self, number, text):
        """A menu that has just appeared can discard a key, so the number is typed until it is marked."""
        self.wait_for_text(text)

        def type_number():
            self._run_tmux("send-keys", "-l", str(number))
            time.sleep(PASTE_DETECTION_SECONDS)
            return f"› {number}. {text}" in self.read_screen()  # noqa: RUF001

        wait_until(type_number, TIMEOUT_SECONDS)
        self._run_tmux("send-keys", "Enter")

    def run_prompt(self, text, script):
        self.agent.model.script[:] = [self.agent.call_shell(script)]
        self.wait_for_text("mock default")
        self.submit_line(text)
        self.wait_for_text("• done")

    def quit_program(self):
        """Return the final screen."""
        self.submit_line("/quit")
        self.wait_for_text("program exited")
        screen = self.read_screen()
        self._run_tmux("kill-session")
        return screen

    def stop_shared_server(self):
        """Codex copies the server's program into its home, which is this test's."""
        for process in psutil.process_iter(["exe"]):
            if (process.info["exe"] or "").startswith(f"{self.agent.home}/"):
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()

    def close(self):
        self._run_tmux("kill-server")
        self.stop_shared_server()


@pytest.fixture
def terminal(workspace, tmp_path):
    workspace.run_shell("git init -q; mkdir sub; echo secret > sub/.env")
    model = ScriptedModel()
    agent = Codex(workspace, model, tmp_path)
    with open(agent.home / ".codex/config.toml", "a") as settings:
        settings.write(f'[projects."{workspace.path}"]\ntrust_level = "trusted"\n')
    with contextlib.closing(model), contextlib.closing(CodexTerminal(agent, tmp_path / "tmux")) as terminal:
        yield terminal


def test_plain_starts_on_shared_server_are_separate_sessions(terminal, workspace):
    terminal.agent.run_turnback("install", "codex")
    terminal.start_program("codex")
    terminal.choose_option(2, "Trust all and continue")
    terminal.run_prompt("first edit", "touch first")
    terminal.quit_program()
    terminal.start_program("codex")
    terminal.run_prompt("second edit", "rm .env")
    assert "To reconnect" in terminal.quit_program(), "the shared server was not used"

    workspace.run_cli("undo")
    assert workspace.read_text_files() == {"sub/.env": "secret", "sub/first": ""}
    terminal.stop_shared_server()
    wait_until(lambda: not os.path.ismount(workspace.path))


def test_runs_without_hooks_are_separate_turns_and_leave_no_mount(terminal, workspace):
    for name in ("first", "second"):
        terminal.start_program(*TURNBACK_COMMAND, "run", "--", "codex")
        terminal.run_prompt(f"{name} edit", f"touch {name}")
        assert f"sub/{name}" in terminal.quit_program()
        assert not os.path.ismount(workspace.path)

    workspace.run_cli("undo")
    assert workspace.read_text_files() == {"sub/.env": "secret", "sub/first": ""}
