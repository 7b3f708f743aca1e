"""The shared fixtures, and the handling of tests that need root or FUSE."""

import collections
import os

import pytest

pytest.register_assert_rewrite("support")

from support.disks import Disks  # noqa: E402
from support.workspace import Workspace  # noqa: E402

ROOT_SKIP_REASON = "needs root"
FUSE_SKIP_REASON = "needs FUSE"
ADVICE_BY_SKIP_REASON = {
    ROOT_SKIP_REASON: "They mount file systems or act as other users. Run the tests as root to include them.",
    FUSE_SKIP_REASON: "They need a mount, and this machine has no /dev/fuse. The seccomp tests have run.",
}


def pytest_generate_tests(metafunc):
    definition = metafunc.definition
    if definition.get_closest_marker("both_captures") and not definition.get_closest_marker("fuse_only"):
        metafunc.parametrize("capture", ["fuse", "seccomp"], indirect=True)


@pytest.fixture
def capture(request):
    """The capture of the test's workspaces. Where /dev/fuse exists, a test that cannot mount fails."""
    has_fuse = os.path.exists("/dev/fuse")
    marker_names = {marker.name for marker in request.node.iter_markers()}
    is_portable = "any_capture" in marker_names or request.path.is_relative_to(request.config.rootpath / "tests/unit")
    default_name = (
        "seccomp"
        if "seccomp_only" in marker_names or (is_portable and not has_fuse and "fuse_only" not in marker_names)
        else "fuse"
    )
    name = getattr(request, "param", default_name)
    if name == "fuse" and not has_fuse:
        pytest.skip(FUSE_SKIP_REASON)
    return name


@pytest.fixture
def workspace(tmp_path, monkeypatch, capture):
    """An empty, unmounted directory with its own TURNBACK_HOME. No mount outlives the test."""
    monkeypatch.setenv("TURNBACK_HOME", str(tmp_path / "home"))
    for variable in ("TURNBACK_SESSION", "CLAUDE_PROJECT_DIR", "CLAUDE_ENV_FILE"):
        monkeypatch.delenv(variable, raising=False)
    workspace = Workspace(tmp_path / "work", tmp_path / "home", capture)
    yield workspace
    workspace.close()


@pytest.fixture
def disks(tmp_path, monkeypatch, capture):
    """Creates small file systems, and workspaces on them. A test that uses it gets the marker `root`."""
    with Disks(tmp_path, monkeypatch, capture) as disks:
        yield disks


def pytest_itemcollected(item):
    if "disks" in item.fixturenames:
        item.add_marker(pytest.mark.root)
    if item.get_closest_marker("root") and os.geteuid() != 0:
        item.add_marker(pytest.mark.skip(reason=ROOT_SKIP_REASON))


def pytest_terminal_summary(terminalreporter):
    """List, by file, the tests that were skipped because they need root or FUSE."""
    for reason, advice in ADVICE_BY_SKIP_REASON.items():
        skip_counts = collections.Counter(
            report.nodeid.partition("::")[0]
            for report in terminalreporter.stats.get("skipped", [])
            if report.longrepr[2].endswith(reason)
        )
        if skip_counts:
            terminalreporter.section(
                f"skipped because they {reason.replace('needs', 'need')}: {skip_counts.total()} tests"
            )
            for path, skip_count in sorted(skip_counts.items()):
                terminalreporter.line(f"{skip_count:4} {path}")
            terminalreporter.line(advice)
