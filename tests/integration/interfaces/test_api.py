"""The public Python API, blocking and asynchronous."""

import asyncio
import os
import re
import subprocess
import sys
from pathlib import Path

import anyio
import pytest
from support.workspace import TIMEOUT_SECONDS

from turnback.api import AsyncWorkspace, TurnbackError, Workspace

REPOSITORY_ROOT = Path(__file__).parents[3]
MANUAL_TEXT = (REPOSITORY_ROOT / "docs/python.md").read_text()
# (code, expected output) of each example.
MANUAL_EXAMPLES = re.findall(r"```python\n(.*?)```\n\n```text\n(.*?)```", MANUAL_TEXT, re.DOTALL)
ILL_TYPED_CODE = """
async def misuse_api(workspace: AsyncWorkspace) -> None:
    await workspace.undo(forse=True)
    (await workspace.log()).tuns
"""
SUBPACKAGE_NAMES = ["store", "restore", "overlayfs"]
# The last undo runs unmounted, so it loads the store and restore packages into the program's own process.
PROGRAM_WITH_OWN_MODULES = """
{first_import}
{second_import}

with turnback.api.Workspace.mount(".") as workspace, workspace.session().turn():
    (workspace.path / "created").touch()
print(workspace.undo().deleted, store.OWNER, restore.OWNER, overlayfs.OWNER)
"""


def run_python(workspace, *arguments):
    """Run the interpreter in the workspace, assert that it succeeds without warnings, and return its stdout."""
    process = subprocess.run(
        [sys.executable, "-W", "error", *arguments],
        cwd=workspace.path,
        env=workspace.env,
        capture_output=True,
        text=True,
        timeout=TIMEOUT_SECONDS,
    )
    assert process.stderr == ""
    assert process.returncode == 0
    return process.stdout


@pytest.mark.parametrize("example_index", range(MANUAL_TEXT.count("```python")))
def test_manual_example_prints_documented_output(workspace, example_index):
    code, expected_output = MANUAL_EXAMPLES[example_index]
    assert run_python(workspace, "-I", "-c", code) == expected_output
    assert not os.path.ismount(workspace.path)


@pytest.mark.slow
def test_mypy_accepts_manual_examples_and_rejects_misspelled_names(tmp_path):
    program_path = tmp_path / "agent.py"
    program_path.write_text("".join(code for code, _ in MANUAL_EXAMPLES) + ILL_TYPED_CODE)
    options = ["--strict", "--follow-imports=silent", "--cache-dir", tmp_path / "cache"]
    command = [sys.executable, "-m", "mypy", *options, program_path]
    report = subprocess.run(command, cwd=REPOSITORY_ROOT, capture_output=True, text=True).stdout
    assert re.findall(r"error: .*\[(.*)\]", report) == ["call-arg", "attr-defined"], report


@pytest.mark.parametrize("path_template", ["{}.py", "{}/__init__.py"], ids=["module", "package"])
@pytest.mark.parametrize("imports_api_first", [True, False])
def test_api_works_beside_user_modules_named_like_its_subpackages(workspace, path_template, imports_api_first):
    for name in SUBPACKAGE_NAMES:
        module_path = workspace.path / path_template.format(name)
        module_path.parent.mkdir(exist_ok=True)
        module_path.write_text("OWNER = 'user'\n")
    imports = ["import turnback.api", "import store, restore, overlayfs"]
    first_import, second_import = imports if imports_api_first else reversed(imports)
    program = PROGRAM_WITH_OWN_MODULES.format(first_import=first_import, second_import=second_import)
    (workspace.path / "agent.py").write_text(program)
    assert run_python(workspace, "agent.py") == "['created'] user user user\n"


def test_installation_does_not_shadow_user_namespace_packages(workspace):
    # A directory without __init__.py has lower precedence than a regular package anywhere on sys.path.
    for name in SUBPACKAGE_NAMES:
        (workspace.path / name).mkdir()
        (workspace.path / name / "models.py").write_text("OWNER = 'user'\n")
    program = PROGRAM_WITH_OWN_MODULES.format(
        first_import="import turnback.api",
        second_import="import store.models as store, restore.models as restore, overlayfs.models as overlayfs",
    )
    (workspace.path / "agent.py").write_text(program)
    assert run_python(workspace, "agent.py") == "['created'] user user user\n"


def test_queries_and_restores_return_typed_results_mounted_and_unmounted(workspace):
    non_utf8_name = os.fsdecode(b"caf\xe9\n")
    large_content = os.urandom(5 << 20)
    with Workspace.mount(workspace.path) as mounted:
        session = mounted.session("chat")
        with session.turn("one") as first_turn:
            (mounted.path / "a").write_text("1\n")
            (mounted.path / non_utf8_name).write_bytes(large_content)
        with session.turn("two") as second_turn:
            for text in ("2\n", "3\n"):
                with session.step():
                    (mounted.path / "a").write_text(text)
            with session.step():
                (mounted.path / non_utf8_name).unlink()

        assert [(turn.turn, turn.label, turn.open) for turn in session.log().turns] == [
            (first_turn, "one", False),
            (second_turn, "two", False),
        ]
        assert mounted.log(limit=1).more
        assert [(change.path, change.kind) for change in session.changes((0, None))] == [("a", "added")]
        assert "-1\n+3\n" in session.diff(second_turn, mounted.path / "a").patch
        assert mounted.show(first_turn, non_utf8_name) == large_content

        assert session.rollback(2).written == ["a", non_utf8_name]
        assert (mounted.path / "a").read_text() == "2\n"
        assert "a" in session.notice()
        assert session.notice() is None
        session.redo()
        assert session.revert(second_turn, "a", dry_run=True).written == ["a"]
        assert (mounted.path / "a").read_text() == "3\n"

    unmounted = Workspace.find(workspace.path)
    assert not unmounted.status().mounted
    assert unmounted.restore(0).deleted == ["a"]
    assert unmounted.log().restores[-1].deleted == 1
    assert workspace.read_manifest() == {}


def test_mount_moves_working_directory_into_mount_and_back(workspace, monkeypatch):
    subdirectory = workspace.path / "sub"
    subdirectory.mkdir()
    monkeypatch.chdir(subdirectory)
    with Workspace.mount("..") as mounted, mounted.session().turn():
        Path("created").touch()
    assert not os.path.ismount(workspace.path)
    assert Path.cwd() == subdirectory
    assert os.listdir() == ["created"]
    assert Workspace.find().undo().deleted == ["sub/created"]


def test_existing_mount_is_entered_and_left_mounted(workspace, monkeypatch):
    monkeypatch.chdir(workspace.path)
    workspace.mount()
    session = Workspace.find().session()
    with session.turn():
        Path("created").touch()
    with Workspace.mount():
        assert session.undo().deleted == ["created"]
    assert os.path.ismount(workspace.path)


def test_mount_at_separate_mountpoint_records_changes(workspace, tmp_path):
    mountpoint = tmp_path / "mountpoint"
    mountpoint.mkdir()
    with Workspace.mount(workspace.path, at=mountpoint) as mounted:
        assert mounted.path == mountpoint
        with mounted.session().turn():
            (mountpoint / "created").touch()
        assert mounted.undo().deleted == ["created"]
    assert not os.path.ismount(mountpoint)


def test_sessions_in_one_process_own_separate_changes(workspace):
    with Workspace.mount(workspace.path) as mounted:
        left = mounted.session()
        right = mounted.session()
        subagent = mounted.session(parent=left.name)
        with left.turn(), right.turn():
            with left.step():
                (mounted.path / "left").touch()
            with subagent.turn(), subagent.step():
                (mounted.path / "subagent").touch()
            with left.step(), right.step():
                subprocess.run(["touch", mounted.path / "right"], env=os.environ | right.env, check=True)
        for session in (left, right, subagent):
            session.end()
        (mounted.path / "right").write_text("user")
        assert left.restore(0).deleted == ["left", "subagent"]
        result = right.restore(0)
        assert not result.complete
        assert [(conflict.path, conflict.code) for conflict in result.conflicts] == [("right", "changed_afterwards")]


def test_exception_in_turn_ends_turn_and_preserves_changes(workspace):
    with pytest.raises(KeyError), Workspace.mount(workspace.path) as mounted, mounted.session().turn():
        (mounted.path / "created").touch()
        raise KeyError
    assert [(turn.open, turn.added) for turn in mounted.log().turns] == [(False, 1)]
    assert (workspace.path / "created").exists()


def test_turnback_error_has_stable_code(workspace):
    with pytest.raises(TurnbackError) as raised:
        Workspace.find(workspace.path)
    assert raised.value.code == "not_a_workspace"

    with pytest.raises(TurnbackError, match="missing") as raised, Workspace.mount(workspace.path / "missing"):
        pass
    assert raised.value.code == "mount_refused"

    with Workspace.mount(workspace.path) as mounted, pytest.raises(TurnbackError, match="99") as raised:
        mounted.restore(99)
    assert raised.value.code == "unknown_turn"

    unmounted = Workspace.find(workspace.path)
    with pytest.raises(TurnbackError, match="99") as raised:
        unmounted.restore(99)
    assert raised.value.code == "unknown_turn"

    with pytest.raises(TurnbackError, match="not mounted") as raised, unmounted.session().turn():
        pass
    assert raised.value.code == "not_mounted"


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
def test_cancelled_task_ends_its_turn(workspace, backend):
    async def run_agent():
        with pytest.raises(TurnbackError, match="missing") as raised:
            async with AsyncWorkspace.mount(workspace.path / "missing"):
                pass
        assert raised.value.code == "mount_refused"
        async with AsyncWorkspace.mount(workspace.path) as mounted:
            session = mounted.session()
            with anyio.CancelScope() as scope:
                async with session.turn("cancelled"), session.step():
                    await anyio.run_process(["touch", mounted.path / "created"])
                    scope.cancel()
                    await anyio.sleep_forever()
            assert [turn.open for turn in (await session.log()).turns] == [False]
            assert (await session.undo()).deleted == ["created"]

    anyio.run(run_agent, backend=backend)
    assert not os.path.ismount(workspace.path)


def test_asyncio_cancellation_during_mount_leaves_no_mount(workspace):
    async def run_agent():
        async with asyncio.timeout(0.05), AsyncWorkspace.mount(workspace.path):
            await asyncio.Event().wait()

    with pytest.raises(TimeoutError):
        asyncio.run(run_agent())
    assert not Workspace.find(workspace.path).status().mounted
