"""The terminal UI, driven through Textual's pilot on a real mount."""

import asyncio
import contextlib
import functools
import os
import signal
import time

import pytest

from turnback.client.client import Client
from turnback.ui.app import TimelineApp
from turnback.ui.log_cache import PAGE_TURN_COUNT
from turnback.ui.plan_screen import PlanScreen

pytestmark = pytest.mark.any_capture

SCREEN_TIMEOUT_SECONDS = 30
POLL_INTERVAL_SECONDS = 0.05


def run_with_asyncio(test_function):
    """Textual needs asyncio, and pytest runs coroutine functions with trio."""

    @functools.wraps(test_function)
    def run_test(**fixtures):
        asyncio.run(test_function(**fixtures))

    return run_test


class AppDriver:
    """Sends keys to a running TimelineApp and reads its screen."""

    def __init__(self, pilot):
        self._pilot = pilot
        self.app = pilot.app

    @property
    def screen_text(self):
        return "\n".join(strip.text for strip in self.app.screen._compositor.render_strips())

    @property
    def loaded_turn_count(self):
        return len(self.app.turn_list.items)

    async def press_keys(self, *keys):
        await self._pilot.press(*keys)

    async def resize_terminal(self, width, height):
        await self._pilot.resize_terminal(width, height)

    async def wait_until(self, predicate):
        deadline = time.monotonic() + SCREEN_TIMEOUT_SECONDS
        while not predicate():
            assert time.monotonic() < deadline, self.screen_text
            await asyncio.sleep(POLL_INTERVAL_SECONDS)

    async def wait_for_text(self, *texts):
        await self.wait_until(lambda: all(text in self.screen_text for text in texts))

    async def confirm_plan(self, *expected_texts):
        await self.wait_for_text("Plan:", *expected_texts)
        await self.wait_until(lambda: self.app.screen.plan)
        await self.press_keys("enter")
        await self.wait_until(lambda: not isinstance(self.app.screen, PlanScreen))


@contextlib.asynccontextmanager
async def start_app(workspace, size=(140, 36)):
    async with TimelineApp(Client.find(str(workspace.path))).run_test(size=size) as pilot:
        yield AppDriver(pilot)


@run_with_asyncio
async def test_restore_and_redo_keys_apply_plan_only_after_confirmation(workspace):
    workspace.mount().run_turn("echo one > a", label="first")
    first_manifest = workspace.read_manifest()
    workspace.run_turn("echo two > a; echo three > b", label="second")
    second_manifest = workspace.read_manifest()
    async with start_app(workspace) as driver:
        await driver.wait_for_text("first", "second", "modified a", "added    b", "-one", "+two")
        await driver.press_keys("tab", "down")
        await driver.wait_for_text("+three")
        await driver.press_keys("shift+tab", "down")
        await driver.wait_for_text("Turn 1", "+one")
        await driver.press_keys("r")
        await driver.wait_for_text("written  a", "deleted  b")
        await driver.press_keys("escape")
        assert workspace.read_manifest() == second_manifest
        await driver.press_keys("r")
        await driver.confirm_plan()
        assert workspace.read_manifest() == first_manifest
        await driver.wait_for_text("undone")
        await driver.press_keys("U")
        await driver.confirm_plan()
        assert workspace.read_manifest() == second_manifest
        await driver.press_keys("0")
        await driver.confirm_plan()
        assert workspace.read_manifest() == {}


@run_with_asyncio
async def test_revert_while_unmounted_modifies_only_marked_files(workspace):
    workspace.mount().run_turn("touch a b c")
    workspace.unmount()
    async with start_app(workspace, size=(80, 24)) as driver:
        await driver.wait_for_text("not mounted", "added    c")
        await driver.press_keys("tab", "space", "down", "space")
        await driver.wait_for_text("2 marked")
        await driver.press_keys("v")
        await driver.confirm_plan("deleted  a", "deleted  c")
    assert list(workspace.read_manifest()) == ["b"]


@run_with_asyncio
async def test_plan_with_conflict_offers_merge_and_force(workspace):
    path = workspace.path / "a"
    original_text = "".join(f"{number}\n" for number in range(20))
    path.write_text(original_text)
    workspace.mount().run_turn("sed -i 1s/0/agent/ a")
    workspace.run_shell("echo user >> a")
    async with start_app(workspace) as driver:
        await driver.press_keys("u")
        await driver.wait_for_text("conflict a")
        await driver.press_keys("m")
        await driver.wait_for_text("merged   a")
        await driver.press_keys("m", "f")
        await driver.confirm_plan("written  a", "[x] Force")
        assert path.read_text() == original_text
        await driver.press_keys("U")
        await driver.confirm_plan()
        assert path.read_text().endswith("user\n")


@run_with_asyncio
async def test_stale_plan_requires_new_confirmation(workspace):
    workspace.mount().run_turn("touch a")
    async with start_app(workspace) as driver:
        await driver.press_keys("u")
        await driver.wait_for_text("deleted  a")
        workspace.run_turn("touch b")
        await driver.press_keys("enter")
        await driver.wait_for_text("New plan", "deleted  b")
    assert sorted(workspace.read_manifest()) == ["a", "b"]


@run_with_asyncio
async def test_screen_updates_on_writes_new_turns_and_daemon_crash(workspace):
    workspace.mount()
    async with start_app(workspace) as driver:
        await driver.wait_for_text("No turns yet")
        await driver.press_keys("r", "v", "0", "space", "end", "s", "u")
        await driver.wait_for_text("Nothing to undo")
        await driver.press_keys("enter", "escape")
        with workspace.turn("live", label="editing"):
            workspace.run_shell("echo early > a")
            await driver.wait_for_text("running editing", "+early")
            workspace.run_shell("echo late > a")
            await driver.wait_for_text("+late")
        await driver.wait_until(lambda: "running" not in driver.screen_text)
        workspace.run_turn("echo other > b", session="other")
        await driver.wait_for_text("+other")
        await driver.press_keys("down")
        workspace.run_turn("touch c", session="other", label="newest")
        await driver.wait_for_text("newest", "+late")
        await driver.press_keys("s")
        await driver.wait_for_text("Turns of live")
        assert "other" not in driver.screen_text
        await driver.press_keys("s")
        await driver.wait_for_text("newest")

        os.kill(workspace.get_daemon_pid(), signal.SIGKILL)
        await driver.wait_for_text("not mounted")


@run_with_asyncio
async def test_older_turns_are_fetched_on_demand(workspace):
    workspace.mount()
    turn_count = 3 * PAGE_TURN_COUNT - 1
    for turn in range(1, turn_count + 1):
        workspace.send_request("turn_begin", label=f"<{turn}>")
    async with start_app(workspace) as driver:
        await driver.wait_for_text(f"<{turn_count}>")
        assert driver.loaded_turn_count == PAGE_TURN_COUNT
        await driver.press_keys(*["pagedown"] * 16)
        await driver.wait_until(lambda: driver.loaded_turn_count == 2 * PAGE_TURN_COUNT)
        await driver.press_keys("end")
        await driver.wait_for_text("<1>", "Turn 1:")
        workspace.send_request("turn_begin")
        await driver.wait_until(lambda: driver.loaded_turn_count == turn_count + 1)
        await driver.wait_for_text("<1>", "Turn 1:")


@run_with_asyncio
async def test_large_turn_collapses_ignored_trees_and_escapes_markup_and_control_characters(workspace):
    (workspace.path / ".gitignore").write_text("deps/\n")
    script = r"""
        mkdir deps many; (cd deps; touch $(seq 50)); (cd many; touch $(seq 1000 1999))
        printf 'a\033[2Jb\377\n' > $'[red]\xff\n'; printf '\0\1' > zz.bin
    """
    workspace.mount().run_turn(script, session="[/s]", label="[/bold] \x1b[31m")
    async with start_app(workspace) as driver:
        await driver.wait_for_text(r"[/bold] \x1b[31m", r"[red]\xff\n", r"+a\x1b[2Jb\xff", "deps/ (51 ignored paths)")
        await driver.press_keys("s", "tab", "down")
        await driver.wait_for_text("Turns of [/s]", "deps/10")
        await driver.press_keys("end")
        await driver.wait_for_text("many/1999", "Binary content changed")
        await driver.press_keys("u")
        await driver.confirm_plan("deps/ (51 ignored paths)")
    assert list(workspace.read_manifest()) == [".gitignore"]


@run_with_asyncio
async def test_steps_history_filter_and_blame_lead_to_restores(workspace):
    workspace.populate_and_mount("echo 0 > a; echo 0 > g")
    workspace.run_cli("run", "--", "sh", "-c", "sed -i s/0/1/ a; rm g")
    workspace.run_turn("echo 2 > z", label="unrelated")
    async with start_app(workspace) as driver:
        await driver.wait_for_text("unrelated", "+2")
        await driver.press_keys("slash", *"SED", "enter")
        await driver.wait_for_text("matching SED", "1.1")
        await driver.press_keys("slash", "ctrl+u", *"./g", "enter")
        await driver.wait_until(lambda: [row.point for row in driver.app.turn_list.items] == [1, "1.2"])
        await driver.press_keys("escape")
        await driver.wait_for_text("unrelated")
        await driver.press_keys("down", "e")
        await driver.wait_for_text("1.1", "1.2")
        await driver.press_keys("down")
        await driver.wait_for_text("Step 1.2: 1 deleted")
        await driver.press_keys("b")
        await driver.confirm_plan("just before step 1.2")
        assert workspace.read_text_files() == {"a": "1", "g": "0", "z": "2"}
        await driver.wait_for_text("restore --before 1.2")
        await driver.press_keys("home")
        await driver.wait_for_text("Restore @", "added    g")
        await driver.press_keys("end")
        await driver.wait_for_text("Step 1.1", "modified a")
        await driver.press_keys("l")
        await driver.wait_for_text("Blame of a")
        await driver.press_keys("h")
        await driver.wait_for_text("History of a", "modified a (sed)", "Step 1.1")
        await driver.press_keys("b")
        await driver.confirm_plan()
    assert workspace.read_text_files() == {"a": "0", "g": "0", "z": "2"}


@run_with_asyncio
async def test_hunks_checkpoint_and_export_work_unmounted_at_80_columns(workspace, tmp_path):
    workspace.populate_and_mount("seq 30 > a")
    label = "a label of thirty-six characters ..."
    workspace.run_turn("sed -i '1s/.*/one/; 30s/.*/thirty/' a", label=label)
    workspace.unmount()
    async with start_app(workspace) as driver:
        await driver.wait_for_text(label, "+one")
        await driver.resize_terminal(80, 24)
        await driver.press_keys("tab")
        await driver.wait_until(lambda: driver.app.screen.has_class("narrow"))
        await driver.wait_for_text(label, "modified a", "Restore", "Quit")
        await driver.press_keys("question_mark")
        await driver.wait_for_text("Restore to just before", "Set a checkpoint", "Go to the next pane")
        await driver.press_keys("escape")
        await driver.press_keys("x")
        await driver.wait_for_text("Export for")
        driver.app.screen.query_one("Input").value = str(tmp_path / "turn.mbox")
        await driver.press_keys("enter")
        await driver.wait_until((tmp_path / "turn.mbox").exists)
        await driver.press_keys("c", *"good", "enter")
        await driver.wait_for_text("checkpoint", "good")
        await driver.press_keys("u")
        await driver.wait_for_text("Plan:", "Hunks", "Everyone")
        await driver.press_keys("p")
        await driver.wait_for_text("Checked changes", "+one")
        await driver.press_keys("space", "enter")
        await driver.confirm_plan("only 1", "merged   a")
    assert "+thirty" in (tmp_path / "turn.mbox").read_text()
    assert workspace.read_text_files()["a"].split()[::29] == ["one", "30"]
