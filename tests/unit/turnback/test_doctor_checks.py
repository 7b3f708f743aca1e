"""The system checks of `turnback doctor`, on a fake root directory."""

import os
import sys

import pytest

from turnback import locations
from turnback.doctor.system_checks import SystemChecks, check_daemon_imports, check_fusermount, check_trial_mount
from turnback.overlayfs.mount_table import FILESYSTEM_TYPE, MountEntry

APPARMOR_PROFILE = """profile fusermount3 /usr/bin/fusermount3 {
  mount fstype=@{fuse_types} options=(nosuid,nodev) -> @{HOME}/**/,
  mount fstype=@{fuse_types} options=(nosuid,nodev) -> /mnt/{,**/},
}"""
DOCKER_DEFAULT_CAPABILITIES = "00000000a80425fb"
ALL_CAPABILITIES = "000001ffffffffff"


@pytest.fixture
def build_checks(tmp_path):
    """Adds {path: text} to the fake root, where earlier files remain, and returns its SystemChecks."""

    def add_files(files):
        for path, text in files.items():
            (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / path).write_text(text)
        return SystemChecks(tmp_path)

    return add_files


@pytest.fixture
def unprivileged_euid(monkeypatch):
    monkeypatch.setattr(os, "geteuid", lambda: 1000)


@pytest.fixture
def fake_fusermount(tmp_path, monkeypatch):
    """A fusermount3 that always fails, in the only directory on the search path."""
    program = tmp_path / "bin/fusermount3"
    program.parent.mkdir()
    program.write_text("#!/bin/sh\necho 'mount failed; Operation not permitted' >&2; exit 1")
    program.chmod(0o755)
    monkeypatch.setenv("PATH", str(program.parent))
    monkeypatch.setattr(os, "defpath", str(program.parent))
    return program


def test_fuse_device_missing_or_unopenable_suggests_fix(build_checks):
    assert "modprobe" in build_checks({}).check_fuse_device().fix
    assert "--device /dev/fuse" in build_checks({".dockerenv": ""}).check_fuse_device().fix
    assert "chmod 666" in build_checks({"dev/fuse/not-openable": ""}).check_fuse_device().fix


def test_fusermount_missing_suggests_package(fake_fusermount):
    fake_fusermount.unlink()
    assert "install fuse3" in check_fusermount("/workspace").fix
    assert check_trial_mount().detail == "fusermount3 is not installed"


def test_fusermount_inside_mountpoint_is_ignored(fake_fusermount, tmp_path):
    assert check_fusermount(str(tmp_path)).detail == "not installed"


def test_fusermount_without_setuid_suggests_chmod(fake_fusermount, unprivileged_euid):
    assert check_fusermount("/workspace").fix == f"sudo chmod u+s {fake_fusermount}"


def test_trial_mount_failure_reports_cause_without_advice(fake_fusermount):
    finding = check_trial_mount()
    assert finding.level == "problem"
    assert finding.detail.endswith("(mount failed; Operation not permitted)")


def test_daemon_imports_with_working_installation_is_ok():
    assert check_daemon_imports().level == "ok"


def test_daemon_imports_with_package_hidden_from_interpreter_is_problem(monkeypatch):
    monkeypatch.setattr(locations, "get_interpreter_command", lambda: [sys.executable, "-I", "-S"])
    finding = check_daemon_imports()
    assert finding.level == "problem"
    assert "No module named 'turnback'" in finding.detail


def test_capability_unavailable_suggests_fix(build_checks, unprivileged_euid):
    def check_capability(bounding_set, no_new_privs):
        status = f"CapBnd:\t{bounding_set}\nNoNewPrivs:\t{no_new_privs}\n"
        return build_checks({"proc/self/status": status}).check_capability()

    assert "--cap-add SYS_ADMIN" in check_capability(DOCKER_DEFAULT_CAPABILITIES, 0).fix
    assert "sandbox" in check_capability(ALL_CAPABILITIES, 1).fix
    assert check_capability(ALL_CAPABILITIES, 0).level == "ok"


def test_apparmor_profile_without_matching_rule_suggests_rule(build_checks, monkeypatch):
    monkeypatch.setenv("HOME", "/home/user")
    assert build_checks({"etc/apparmor.d/fusermount3": APPARMOR_PROFILE}).check_apparmor("/srv/app").level == "ok"
    checks = build_checks({"sys/module/apparmor/parameters/enabled": "Y\n"})
    levels = [checks.check_apparmor(path).level for path in ("/home/user/app", "/mnt", "/mntx")]
    assert levels == ["ok", "ok", "warning"]
    suggested_rule = checks.check_apparmor("/srv/app").fix.split("`")[1]
    assert build_checks({"etc/apparmor.d/local/fusermount3": suggested_rule}).check_apparmor("/srv/app").level == "ok"


def test_apparmor_docker_profile_suggests_unconfined(build_checks):
    checks = build_checks({"proc/self/attr/current": "docker-default (enforce)\n"})
    assert "unconfined" in checks.check_apparmor("/mnt").fix


def test_other_users_with_docker_suggests_allow_other(build_checks, unprivileged_euid):
    assert "--allow-other" in build_checks({}).check_other_users("/workspace", None).detail
    checks = build_checks({"run/docker.sock": "", "etc/fuse.conf": "#user_allow_other\n"})
    finding = checks.check_other_users("/workspace", None)
    assert finding.level == "warning"
    assert "user_allow_other" in finding.fix
    assert "--allow-other" in finding.fix
    checks = build_checks({"etc/fuse.conf": " user_allow_other\r\n"})
    assert "user_allow_other" not in checks.check_other_users("/workspace", None).fix
    mount_entry = MountEntry("/workspace", FILESYSTEM_TYPE, "rw,allow_other", 0, 0)
    assert checks.check_other_users("/workspace", mount_entry).level == "ok"


def test_watch_limit_low_or_exhausted_suggests_larger_limit(build_checks):
    limit_path = "proc/sys/fs/inotify/max_user_watches"
    assert "max_user_watches=524288" in build_checks({limit_path: "8192\n"}).check_watch_limit(0).fix
    assert build_checks({limit_path: "524288\n"}).check_watch_limit(0).level == "ok"
    assert "max_user_watches=1048776" in build_checks({}).check_watch_limit(100).fix
