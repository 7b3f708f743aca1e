"""The dialog that shows a restore's plan, and applies it after confirmation."""

import asyncio
from dataclasses import dataclass
from typing import ClassVar, override

from rich.text import Text
from textual import work
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Vertical
from textual.screen import ModalScreen
from textual.widgets import Footer, ProgressBar, Static

from turnback.client.operations import BaseClient, RestoreOptions
from turnback.protocol.points import PointName
from turnback.protocol.replies import RestoreReply
from turnback.store.errors import TurnbackError
from turnback.text import escape_control_characters, pluralize
from turnback.ui import rendering
from turnback.ui.connection import TimelineClient
from turnback.ui.hunk_screen import HunkScreen
from turnback.ui.widgets import VirtualList

# The request field, then its key and its label.
_TOGGLES = frozendict(
    merge=("m", "Merge"),
    force=("f", "Force"),
    keep_git=("g", "Keep git"),
    all_sessions=("s", "Sessions"),
    all=("a", "Everyone"),
)
_KEYS_BY_INVERSE_OPERATION = frozendict(undo="u", redo="U")
_CONFLICT_ADVICE = "Conflicts are left untouched. Merge keeps both sides' edits; Force overwrites, and can be undone."


@dataclass(frozen=True)
class RestoreCommand:
    """`op` is `undo`, `redo`, `restore` or `revert`. Only the last two use `turn` and `paths`."""

    op: str
    session: str | None
    turn: PointName = 0
    paths: tuple[str, ...] = ()
    before: bool = False
    all_actors: bool = False  # the initial state of the option `all`

    def send(self, client: BaseClient, options: RestoreOptions) -> RestoreReply:
        """Send the request and block until the reply. With `all` or `all_sessions`, the session is omitted."""
        options = options | {"session": None if options.get("all") or options.get("all_sessions") else self.session}
        match self.op:
            case "restore":
                return client.restore(self.turn, before=self.before, paths=self.paths, **options)
            case "revert":
                return client.revert(self.turn, paths=self.paths, **options)
            case "redo":
                return client.redo(**options)
            case _:
                return client.undo(**options)


class PlanScreen(ModalScreen[None]):
    """Shows a dry run of `command`. `plan` is the displayed dry run while it can be confirmed, otherwise None."""

    DEFAULT_CSS = """
    PlanScreen {
        align: center middle;
        & > Vertical { width: 90%; max-width: 130; height: 75%; padding: 1 2; background: $surface; }
        & #headline { margin-bottom: 1; }
        & #plan { height: 1fr; }
        & ProgressBar { display: none; }
    }
    """
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("enter", "apply_plan", "Apply"),
        Binding("escape,q", "close_dialog", "Close", key_display="esc"),
        Binding("p", "choose_hunks", "Hunks"),
        *(Binding(key, f"toggle_option('{option}')", label) for option, (key, label) in _TOGGLES.items()),
    ]

    def __init__(self, client: TimelineClient, command: RestoreCommand) -> None:
        super().__init__()
        self._client = client
        self._command = command
        self._enabled_options: set[str] = {"all"} if command.all_actors else set()
        self._hunk_ids: frozenset[str] | None = None  # None restores the whole plan
        self._is_applying = False
        self._plan_view = VirtualList(rendering.render_line, id="plan")
        self.plan: RestoreReply | None = None

    @override
    def compose(self) -> ComposeResult:
        with Vertical():
            yield Static("Planning…", id="headline")
            yield self._plan_view
            yield Static(id="options")
            yield ProgressBar(show_eta=False)
        yield Footer(compact=True)

    def on_mount(self) -> None:
        self._plan_view.focus()
        self._load_plan()

    @override
    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool | None:
        is_disabled = self._is_applying or (action in ("apply_plan", "choose_hunks") and self.plan is None)
        return None if is_disabled else True  # None dims the key in the footer

    def action_close_dialog(self) -> None:
        self.dismiss()

    def action_toggle_option(self, option: str) -> None:
        self._enabled_options ^= {option}
        self._enabled_options -= {"all", "all_sessions"} - {option} if option in ("all", "all_sessions") else set()
        self._replan(None)

    def _replan(self, hunk_ids: frozenset[str] | None) -> None:
        self._hunk_ids = hunk_ids
        self.plan = None
        self._load_plan()

    @work
    async def action_choose_hunks(self) -> None:
        options = self._build_options() | {"dry_run": True, "hunks": True, "hunk_ids": None}
        try:
            hunks = (await asyncio.to_thread(self._command.send, self._client, options))["hunks"]
        except TurnbackError as error:
            self._show_error(error)
            return
        if hunks and (hunk_ids := await self.app.push_screen_wait(HunkScreen(hunks, self._hunk_ids))):
            self._replan(hunk_ids)

    def action_apply_plan(self) -> None:
        self._is_applying = True
        self.refresh_bindings()
        self._apply_plan()

    def _build_options(self) -> RestoreOptions:
        return RestoreOptions(
            hunk_ids=None if self._hunk_ids is None else sorted(self._hunk_ids),
            all_sessions="all_sessions" in self._enabled_options,
            merge="merge" in self._enabled_options,
            force="force" in self._enabled_options,
            keep_git="keep_git" in self._enabled_options,
            all="all" in self._enabled_options,
        )

    async def _send_command(self, *, dry_run: bool) -> RestoreReply:
        options = self._build_options() | {"dry_run": dry_run}
        client = self._client if dry_run else self._client.copy_with_progress(self._post_progress)
        return await asyncio.to_thread(self._command.send, client, options)

    @work(exclusive=True)
    async def _load_plan(self) -> None:
        checkboxes = (
            f"[{'x' if option in self._enabled_options else ' '}] {label}" for option, (_, label) in _TOGGLES.items()
        )
        self.query_one("#options", Static).update(Text("  ".join(checkboxes)))
        try:
            self._show_result(await self._send_command(dry_run=True), "Plan:")
        except TurnbackError as error:
            self._show_error(error)

    @work(exclusive=True)
    async def _apply_plan(self) -> None:
        try:
            # An agent may have changed the workspace since the plan was displayed.
            current_plan = await self._send_command(dry_run=True)
            if current_plan != self.plan:
                self._show_result(current_plan, "The workspace has changed. New plan:")
                return
            result = await self._send_command(dry_run=False)
            if result["failed"] or result["conflicts"] != current_plan["conflicts"]:
                self._show_result(result, "Partly done:")
            else:
                self.notify(_format_success_message(result), markup=False)
                self.dismiss()
        except TurnbackError as error:
            self._show_error(error)
        finally:
            self._is_applying = False
            self.refresh_bindings()

    def _post_progress(self, completed_count: int, total_count: int) -> None:
        """Runs on the request's thread."""
        self.call_later(self._show_progress, completed_count, total_count)

    def _show_progress(self, completed_count: int, total_count: int) -> None:
        progress_bar = self.query_one(ProgressBar)
        progress_bar.update(total=total_count, progress=completed_count)
        progress_bar.display = completed_count < total_count

    def _show_result(self, result: RestoreReply, prefix: str) -> None:
        has_work = result["summary"] is not None
        headline = Text(
            f"{prefix} {_format_summary(result)}" if has_work else f"Nothing to {self._command.op}.", "bold"
        )
        if self._hunk_ids is not None:
            headline.append(f", only {pluralize(len(self._hunk_ids), 'hunk')}")
        if result["conflicts"]:
            headline.append(f"\n{_CONFLICT_ADVICE}", f"not bold {rendering.YELLOW}")
        plan = result if result["dry_run"] and has_work else None
        self._set_content(headline, rendering.build_plan_lines(result), plan)

    def _show_error(self, error: TurnbackError) -> None:
        self._set_content(rendering.render_error(error), [], None)

    def _set_content(self, headline: Text, lines: list[rendering.Line], plan: RestoreReply | None) -> None:
        self.query_one("#headline", Static).update(headline)
        self._plan_view.set_items(lines, width=rendering.measure_width(lines))
        self.plan = plan
        self.refresh_bindings()


def _format_success_message(result: RestoreReply) -> str:
    message = f"Done: {_format_summary(result)}."
    if key := _KEYS_BY_INVERSE_OPERATION.get(result["way_back"] or ""):
        message += f" Press {key} to reverse it."
    return message


def _format_summary(result: RestoreReply) -> str:
    counts = f"{len(result['written']):,} written, {len(result['deleted']):,} deleted"
    if result["conflicts"]:
        counts += f", {pluralize(len(result['conflicts']), 'conflict')}"
    session = f" of session {result['session']}" if result["session"] else ""
    return escape_control_characters(f"{result['summary']}{session} ({counts})")
