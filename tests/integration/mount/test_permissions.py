"""Behaviour that root would hide: access by other users, and a rerun of selected tests as an ordinary user."""

import sys

import pytest
from support.assertions import assert_restore_succeeds
from support.external_tools import get_node_directory, get_node_installer_path
from support.unprivileged import run_unprivileged

pytestmark = pytest.mark.root


def assert_tests_pass_unprivileged(marker_expression, home_directory, capture, **options):
    """Run the quick tests that have the marker `unprivileged` and match `marker_expression`, as an ordinary user.

    Those of seccomp run without /dev/fuse and capabilities, which skips the others.
    """
    command = [sys.executable, "-m", "pytest", "-q", "-o", f"cache_dir={home_directory}/cache"]
    command += ["--basetemp", home_directory / "t"]
    command += ["-m", f"unprivileged and not root and not slow and {marker_expression}"]
    command += ["-k", "not seccomp"] if capture == "fuse" else []
    process = run_unprivileged(command, home_directory, is_container=capture == "seccomp", **options)
    # pytest's exit status is 5 if no test is selected.
    assert process.returncode == 0, process.stdout + process.stderr
    assert " passed" in process.stdout
    assert ("skipped because they need FUSE" in process.stdout) == (capture == "seccomp")


@pytest.mark.slow
@pytest.mark.both_captures
@pytest.mark.timeout(900)
def test_unprivileged_tests_pass_for_ordinary_user(tmp_path, capture):
    assert_tests_pass_unprivileged("not network", tmp_path, capture)


@pytest.mark.slow
@pytest.mark.network
@pytest.mark.both_captures
@pytest.mark.timeout(900)
def test_unprivileged_network_tests_pass_for_ordinary_user(tmp_path, capture):
    get_node_installer_path("pnpm-11")  # installs it into .cache/, where that user cannot write
    assert_tests_pass_unprivileged("network", tmp_path, capture, program_directories=[get_node_directory()])


@pytest.mark.parametrize(
    ("mount_options", "expected_output"),
    [([], ""), (["--allow-other"], "public\n123:456\n123:456\n")],
    ids=["default", "allow-other"],
)
def test_other_user_needs_allow_other_and_is_subject_to_modes(workspace, mount_options, expected_output):
    workspace.run_shell("chmod 777 .; echo public > public; echo secret > secret; chmod 600 secret")
    before = workspace.read_manifest()
    workspace.run_cli("mount", *mount_options)
    script = "cat public; cat secret; echo x > public; mkdir new; touch new/f; stat -c %u:%g new new/f"
    with workspace.turn():
        output = workspace.run_shell(f"setpriv --reuid=123 --regid=456 --clear-groups sh -c '{script}'", check=False)
    assert output == expected_output
    assert_restore_succeeds(workspace, turn=0, session="default")
    assert workspace.read_manifest() == before
