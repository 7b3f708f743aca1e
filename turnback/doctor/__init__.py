"""`turnback doctor`: find what prevents or limits recording, and the fix for each cause.

`system_checks` tests whether this machine and user can record at all, and `workspace_checks` tests one workspace's
mount, store and hooks. No check modifies the workspace or the store.
"""

from pathlib import Path

from turnback.doctor.finding import Finding
from turnback.doctor.system_checks import (
    SystemChecks,
    check_daemon_imports,
    check_fusermount,
    check_seccomp,
    check_trial_mount,
)
from turnback.doctor.workspace_checks import WorkspaceChecks


def run_checks(directory: str) -> list[Finding]:
    """Check the system, and the workspace that contains `directory` or that mounting there would create."""
    workspace = WorkspaceChecks(directory)
    system = SystemChecks(Path("/"))
    if workspace.uses_seccomp:
        return [check_seccomp(is_required=True), check_daemon_imports(needs_fuse=False), *workspace.run_checks()]
    mount_findings = [
        system.check_fuse_device(),
        check_fusermount(workspace.mountpoint),
        system.check_capability(),
        system.check_apparmor(workspace.mountpoint),
        check_trial_mount(),
        check_daemon_imports(),
    ]
    return [
        *mount_findings,
        check_seccomp(is_required=any(finding.level == "problem" for finding in mount_findings)),
        system.check_other_users(workspace.root, workspace.mount_entry),
        system.check_watch_limit(workspace.status["unwatched"] if workspace.status else 0),
        *workspace.run_checks(),
    ]
