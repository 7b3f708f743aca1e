"""Vite's development server serves what a restore has put in place, and continues to watch it."""

import os
import re
import socket
import subprocess
import urllib.request

import pytest
from support.external_tools import install_with_npm
from support.polling import wait_until
from support.workspace import TIMEOUT_SECONDS


def fetch_version(port, name):
    """Return the version marker in the module `name`, or None if the server does not deliver it."""
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with opener.open(f"http://127.0.0.1:{port}/src/lib/{name}", timeout=TIMEOUT_SECONDS) as response:
            match = re.search(r"version-(\w+)", response.read().decode())
    except urllib.error.HTTPError as error:
        error.close()
        return None
    except urllib.error.URLError:
        return None
    return match and match[1]


@pytest.fixture
def vite_port(workspace):
    workspace.populate_and_mount("mkdir -p src/lib src/next; echo '\"version-first\"' >src/lib/a.js")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    command = [
        install_with_npm("vite", ["vite@8"]) / "vite",
        "--host",
        "127.0.0.1",
        "--port",
        str(port),
        "--strictPort",
    ]
    environment = {"PATH": os.environ["PATH"], "HOME": str(workspace.home)}
    options = {"stdin": subprocess.DEVNULL, "stdout": subprocess.DEVNULL, "env": environment}
    with subprocess.Popen(command, cwd=workspace.path, **options) as server:
        try:
            yield port
        finally:
            server.kill()


@pytest.mark.parametrize("replace_script", ["mkdir src/lib", "mv src/next src/lib"])
def test_vite_serves_restored_files_after_undo_of_replaced_directory(workspace, vite_port, replace_script):
    def wait_for_version(name, expected_version):
        wait_until(lambda: fetch_version(vite_port, name) == expected_version)

    def write_version(name, version):
        """Repeat the write, since the watcher may not have added its watch yet."""

        def write_and_compare():
            (workspace.path / "src/lib" / name).write_text(f'"version-{version}"')
            return fetch_version(vite_port, name) == version

        wait_until(write_and_compare)

    wait_for_version("a.js", "first")
    write_version("a.js", "original")
    workspace.run_turn(f"mv src/lib src/old; sleep 1; {replace_script}; echo '\"version-agent\"' >src/lib/a.js")
    wait_for_version("a.js", "agent")
    workspace.send_request("undo")
    wait_for_version("a.js", "original")
    for name, version in (("a.js", "edited"), ("b.js", "created"), ("b.js", "edited")):
        write_version(name, version)
