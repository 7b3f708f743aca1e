"""Random sequences of edits and restores with each capture, checked against independently read manifests.

The seed changes with the source. A failure is shrunk to a short sequence of steps, and reported with that seed:
pass it to pytest as `--hypothesis-seed` to repeat the run. TURNBACK_EXAMPLES sets the number of sequences.
"""

import base64
import contextlib
import hashlib
import itertools
import os
import shutil
import stat
import sys
import tempfile
import zlib
from pathlib import Path
from typing import NamedTuple

import pytest
from hypothesis import HealthCheck, Phase, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule, run_state_machine_as_test
from support.assertions import assert_restore_succeeds
from support.manifest import MAX_INLINE_CONTENT_BYTES, read_manifest
from support.strategies import EDITS, PATHS, apply_edit
from support.workspace import Workspace

from turnback.store.errors import TurnbackError

EXAMPLE_COUNT = int(os.environ.get("TURNBACK_EXAMPLES", 25))
# Hypothesis stops shrinking after 300 s. The timeout must leave it time to report the result.
TEST_TIMEOUT_SECONDS = 600 + 10 * EXAMPLE_COUNT
SETTINGS = settings(
    max_examples=EXAMPLE_COUNT,
    stateful_step_count=25,
    database=None,
    deadline=None,
    phases=[Phase.generate, Phase.shrink],
    report_multiple_bugs=False,
    suppress_health_check=list(HealthCheck),
)
EDIT_BATCHES = st.lists(EDITS, min_size=1, max_size=6)
INDEXES = st.integers(0, 100)  # used modulo the length of a list


class Boundary(NamedTuple):
    turn: int
    manifest: dict


def get_file_contents(manifest):
    return {path: entry.content for path, entry in manifest.items() if entry.file_type == stat.S_IFREG}


def omit_keys(reply, keys):
    return {key: value for key, value in reply.items() if key not in keys}


def apply_edits(root, edits):
    for edit in edits:
        apply_edit(str(root), edit)


class WorkspaceMachine(RuleBasedStateMachine):
    """Creates a workspace in `parent_directory` for one example. Teardown checks its store and deletes it."""

    def __init__(self, parent_directory, capture):
        super().__init__()
        self._cleanup = contextlib.ExitStack()
        directory = Path(tempfile.mkdtemp(dir=parent_directory))
        self._cleanup.callback(shutil.rmtree, directory)
        self._cleanup.enter_context(pytest.MonkeyPatch.context()).setenv("TURNBACK_HOME", str(directory / "home"))
        self.workspace = Workspace(directory / "work", directory / "home", capture)
        self._cleanup.callback(self.workspace.close)
        self.boundaries = []

    def populate_and_mount(self, edits):
        """Apply `edits` unrecorded, then mount. Return the manifest from before the mount."""
        # Without initial directories, most edits would fail with ENOENT.
        apply_edits(self.workspace.path, [("mkdir", "a/b"), ("mkdir", "b/a"), *edits])
        manifest = self.workspace.read_manifest()
        self.workspace.mount()
        return manifest

    def read_manifest(self):
        """Return the manifest of the mount, after asserting that it equals that of the backing directory."""
        manifest = self.workspace.read_manifest()
        assert manifest == read_manifest(self.workspace.backing_path)
        return manifest

    def check_final_state(self):
        assert self.workspace.send_request("check")["problems"] == []

    def teardown(self):
        with self._cleanup:
            # An exception is a failed step, or Hypothesis abandoning the example.
            if self.boundaries and sys.exception() is None:
                self.check_final_state()
            if self.workspace.has_daemon():
                self.workspace.unmount()


class SingleSessionMachine(WorkspaceMachine):
    """One session makes all changes, so no restore may conflict. `boundaries[n]` is the end of turn n."""

    @initialize(edits=st.lists(EDITS, min_size=4, max_size=12))
    def mount_workspace(self, edits):
        self.boundaries.append(Boundary(0, self.populate_and_mount(edits)))

    @rule(edits_by_call=st.lists(EDIT_BATCHES, min_size=1, max_size=2))
    def run_turn(self, edits_by_call):
        with self.workspace.turn() as turn:
            for edits in edits_by_call:
                self.workspace.send_request("call_begin")
                self.workspace.call_recorded(apply_edits, self.workspace.path, edits)
                self.workspace.send_request("call_end")
        self.boundaries.append(Boundary(turn, self.read_manifest()))

    @rule(index=INDEXES, is_unmounted=st.sampled_from([False] * 5 + [True]))
    def restore_boundary(self, index, is_unmounted):
        boundary = self.boundaries[index % len(self.boundaries)]
        if is_unmounted:
            self.workspace.unmount()
        assert_restore_succeeds(self.workspace, turn=boundary.turn)
        self.workspace.mount()
        assert self.read_manifest() == boundary.manifest
        repeated_result = assert_restore_succeeds(self.workspace, turn=boundary.turn)
        assert repeated_result["written"] == repeated_result["deleted"] == []

    @rule(edits=EDIT_BATCHES)
    def run_turn_then_undo_and_redo(self, edits):
        before = self.read_manifest()
        self.run_turn([edits])
        after = self.boundaries[-1].manifest
        if after != before:
            assert_restore_succeeds(self.workspace, "undo")
            assert self.read_manifest() == before
            assert_restore_succeeds(self.workspace, "redo")
            assert self.read_manifest() == after

    @rule(edits=EDIT_BATCHES)
    def run_turn_then_revert(self, edits):
        before = self.read_manifest()
        self.run_turn([edits])
        assert_restore_succeeds(self.workspace, "revert", turn=self.boundaries[-1].turn)
        assert self.read_manifest() == before


class MultipleActorsMachine(WorkspaceMachine):
    """Two sessions, and a user who edits recorded or out-of-band.

    Every action ends at a boundary. Only an out-of-band write may make the content at a boundary unavailable,
    so `boundaries` holds those since the latest such write.
    """

    def __init__(self, parent_directory, capture):
        super().__init__(parent_directory, capture)
        self.session_turns = []  # (turn, session)
        self.author_by_content = {}  # for contents that were written exactly once
        self.last_writer_by_path = {}
        self.overwritten_files = []  # (turn, path, content) of small files that a restore replaced or deleted

    def apply_edits_and_unique_content(self, actor, root, edits, path):
        content = b"unique %d\n" % len(self.author_by_content)
        self.author_by_content[content] = actor
        apply_edits(root, [*edits, ("replace", path, content)])

    def record_boundary(self, actor):
        """Number the current state with an empty turn, attribute its changes to `actor`, and return its manifest."""
        with self.workspace.turn("clock", marker="CLOCK=1") as turn:
            pass
        previous_manifest = self.boundaries[-1].manifest if self.boundaries else {}
        manifest = self.read_manifest()
        for path, entry in manifest.items():
            previous_entry = previous_manifest.get(path)
            if previous_entry is None or previous_entry._replace(hard_links=entry.hard_links) != entry:
                self.last_writer_by_path[path] = actor
        self.boundaries.append(Boundary(turn, manifest))
        return manifest

    def read_recorded_content(self, turn, path):
        """Return the content of `path` at the end of `turn`, in the form that a manifest has."""
        data = base64.b64decode(self.workspace.send_request("show", turn=turn, path=path)["data"])
        return data if len(data) <= MAX_INLINE_CONTENT_BYTES else hashlib.sha1(data).hexdigest()

    def assert_old_content_is_available(self):
        for boundary, next_boundary in itertools.pairwise(self.boundaries):
            replaced = get_file_contents(boundary.manifest).items() - get_file_contents(next_boundary.manifest).items()
            for path, content in replaced:
                assert self.read_recorded_content(boundary.turn, path) == content, (boundary.turn, path)
        for turn, path, content in self.overwritten_files:
            assert self.read_recorded_content(turn, path) == content, (turn, path)

    def get_foreign_contents(self, session):
        """Return the current unique contents that another actor wrote, and that `session` has not changed since."""
        return {
            content
            for path, content in get_file_contents(self.boundaries[-1].manifest).items()
            if self.author_by_content.get(content, session) != session
            and self.last_writer_by_path[path] not in (session, "all")
        }

    def send_restore_request(self, operation, **arguments):
        """Send a restore request that may conflict, but not fail."""
        plan = self.workspace.send_request(operation, dry_run=True, **arguments)
        result = self.workspace.send_request(operation, **arguments)
        # A recorded restore moves `undo`, `redo` and `rollback` on, so their `retry` must differ from the dry run's.
        assert ("retry" in plan) == ("retry" in result)
        assert "retry" in result or not result["conflicts"]
        run_specific_keys = {"dry_run"} if "turn" in arguments else {"dry_run", "retry", "next_undo", "step"}
        # Only a recorded restore has a `step`.
        assert omit_keys(plan, run_specific_keys) == omit_keys(result, run_specific_keys | {"step"})
        assert result["failed"] == []
        assert not any(".turnback" in path for path in self.read_manifest())
        return result

    def check_final_state(self):
        self.assert_old_content_is_available()
        super().check_final_state()

    @initialize(edits=st.lists(EDITS, min_size=4, max_size=12))
    def mount_workspace(self, edits):
        self.populate_and_mount(edits)
        self.record_boundary("user")

    @rule(session=st.sampled_from("ab"), edits=EDIT_BATCHES, path=PATHS)
    def run_turn(self, session, edits, path):
        with self.workspace.turn(session) as turn:
            self.workspace.call_recorded(self.apply_edits_and_unique_content, session, self.workspace.path, edits, path)
        self.session_turns.append((turn, session))
        self.record_boundary(session)

    @rule(edits=EDIT_BATCHES, path=PATHS, is_out_of_band=st.sampled_from([False, False, True]))
    def edit_as_user(self, edits, path, is_out_of_band):
        if is_out_of_band:
            self.workspace.send_request("gc")  # completes the pre-images, which the background does a second later
            self.assert_old_content_is_available()
            self.apply_edits_and_unique_content("user", self.workspace.backing_path, edits, path)
        else:
            self.workspace.call_recorded(self.apply_edits_and_unique_content, "user", self.workspace.path, edits, path)
        self.record_boundary("user")
        if is_out_of_band:
            del self.boundaries[:-1]

    @precondition(lambda self: self.session_turns)
    @rule(
        index=INDEXES,
        command=st.sampled_from(["restore", "restore start", "revert", "undo", "redo", "rollback"]),
        options=st.sampled_from([{}, {}, {}, {"force": True}, {"merge": True}, {"all": True}]),
        paths=st.lists(PATHS, max_size=1),
        should_redo=st.booleans(),
    )
    def run_restore_command(self, index, command, options, paths, should_redo):
        turn, session = self.session_turns[-1 - index % len(self.session_turns)]
        actor = "all" if "all" in options else session
        scope = {"all": True} if "all" in options else {"session": session}
        operation, arguments = {
            "restore": ("restore", {"turn": turn, "paths": paths}),
            "restore start": ("restore", {"turn": 0, "paths": paths}),
            "revert": ("revert", {"turn": turn, "paths": paths}),
            "undo": ("undo", {}),
            "redo": ("redo", {}),
            "rollback": ("rollback", {"count": 1 + index % 4}),
        }[command]
        before = self.boundaries[-1]
        foreign_contents = self.get_foreign_contents(session)

        try:
            result = self.send_restore_request(operation, **(arguments | options | scope))
        except TurnbackError as error:
            assert error.code == "unknown_path"
            [path] = arguments["paths"]
            assert not any(path in boundary.manifest for boundary in self.boundaries)
            assert self.read_manifest() == before.manifest
            return

        remaining_contents = set(get_file_contents(self.record_boundary(actor)).values())
        if not options.keys() & {"force", "all"}:
            assert foreign_contents <= remaining_contents
        self.overwritten_files += [
            (before.turn, path, content)
            for path, content in get_file_contents(before.manifest).items()
            if content not in remaining_contents and isinstance(content, bytes)
        ]
        if should_redo and (result["written"] or result["deleted"]) and operation != "redo":
            assert self.send_restore_request("redo", **scope)["conflicts"] == []
            assert self.record_boundary(actor) == before.manifest

    @precondition(lambda self: len(self.boundaries) > 1)
    @rule(index=INDEXES)
    def restore_boundary_for_all_actors(self, index):
        boundary = self.boundaries[index % len(self.boundaries)]
        result = self.send_restore_request("restore", turn=boundary.turn, all=True)
        assert result["conflicts"] == result["failed"] == []
        assert self.record_boundary("all") == boundary.manifest


def compute_source_seed():
    """Return a seed that changes with the code under test, so that examples vary but a run can be repeated."""
    root = Path(__file__).parents[3]
    paths = sorted(path for name in ("store", "restore", "overlayfs") for path in (root / name).rglob("*.py"))
    return str(zlib.crc32(b"".join(map(Path.read_bytes, paths))))


@pytest.mark.slow
@pytest.mark.timeout(TEST_TIMEOUT_SECONDS)
@pytest.mark.parametrize("machine_class", [SingleSessionMachine, MultipleActorsMachine])
@pytest.mark.both_captures
def test_random_sessions_match_manifests(machine_class, capture, pytestconfig, tmp_path, monkeypatch):
    monkeypatch.delenv("TURNBACK_SESSION", raising=False)
    random_seed = pytestconfig.getoption("hypothesis_seed") or compute_source_seed()
    # Printed first, so that the report has it even after a timeout.
    print(f"To reproduce: TURNBACK_EXAMPLES={EXAMPLE_COUNT} scripts/test {__file__} --hypothesis-seed={random_seed}")

    @seed(random_seed)
    def create_machine():
        return machine_class(tmp_path, capture)

    # The captures share the restore code, which most examples exercise.
    example_count = EXAMPLE_COUNT if capture == "fuse" else 1 + EXAMPLE_COUNT // 3
    run_state_machine_as_test(create_machine, settings=settings(SETTINGS, max_examples=example_count))
