"""`turnback doctor` on this machine and on real mounts."""

import json
import os
import subprocess
import tempfile

from support.workspace import TIMEOUT_SECONDS

from turnback.overlayfs import fusermount


def run_doctor(workspace, expected_status=0, **variables):
    """Return {check: finding}, after asserting that every warning and problem has a fix."""
    env = workspace.env | {"HOME": str(workspace.home.parent / "user")} | variables
    process = workspace.run_cli("doctor", "--json", expected_status=expected_status, env=env)
    findings = json.loads(process.stdout)["findings"]
    assert all(finding["fix"] for finding in findings if finding["level"] != "ok")
    # Tests that run concurrently may have disconnected mounts of their own.
    return {
        finding["check"]: finding
        for finding in findings
        if finding["check"] != "dead mount" or str(workspace.path) in finding["fix"]
    }


def test_doctor_on_healthy_machine_finds_no_problem_and_creates_no_store(workspace):
    findings = run_doctor(workspace)
    assert findings["trial mount"]["level"] == findings["store"]["level"] == "ok"
    assert not workspace.home.exists()
    assert "ok       FUSE device" in workspace.run_cli("doctor").stdout


def test_doctor_lists_processes_with_cwd_in_backing_directory(workspace):
    with subprocess.Popen(["cat"], cwd=workspace.path, stdin=subprocess.PIPE) as process:
        workspace.mount()
        assert f"cat ({process.pid})" in run_doctor(workspace)["processes"]["detail"]
    assert run_doctor(workspace)["processes"]["level"] == "ok"


def test_suggested_fix_removes_disconnected_mount(workspace):
    os.close(fusermount.mount(str(workspace.path), allow_other=False))
    fix_command = run_doctor(workspace, expected_status=1)["dead mount"]["fix"].partition(",")[0]
    subprocess.run(fix_command, shell=True, check=True, timeout=TIMEOUT_SECONDS)
    assert "dead mount" not in run_doctor(workspace)


def test_doctor_reports_store_on_other_device(workspace):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as home_directory:
        assert "another device" in run_doctor(workspace, TURNBACK_HOME=home_directory)["store"]["detail"]


def test_doctor_exits_1_for_store_inside_workspace(workspace):
    findings = run_doctor(workspace, expected_status=1, TURNBACK_HOME=str(workspace.path / "home"))
    assert "inside" in findings["store"]["detail"]
