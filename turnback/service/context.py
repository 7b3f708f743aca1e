"""What a request handler receives besides its request."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Protocol

from turnback.protocol.framing import ProgressCallback
from turnback.service.workspace import OpenWorkspace
lazy from turnback.restore.plan import Plan
lazy from turnback.restore.planning.scope import ProcessFiles
lazy from turnback.restore.report import RestoreReport

type FileUseScan = Callable[[], ProcessFiles]
type PlanCallback = Callable[[Plan], None]
type AfterApply = Callable[[RestoreReport], None]


class MountState(Protocol):
    """The daemon's state that replies include."""

    @property
    def mountpoint(self) -> str | None:
        """None if the daemon records through seccomp."""

    @property
    def unwatched_directory_count(self) -> int: ...

    @property
    def refused_write_times(self) -> Mapping[bytes, float]: ...

    @property
    def unrecorded_programs(self) -> Mapping[str, int]: ...

    def count_active_turns(self) -> int:
        """Return the number of open turns that unmounting would interrupt."""


@dataclasses.dataclass(frozen=True, slots=True)
class RequestContext:
    """`mount` is None if there is no daemon. The callbacks run on the handler's thread."""

    workspace: OpenWorkspace
    mount: MountState | None
    report_progress: ProgressCallback
    finish_file_use_scan: FileUseScan | None = None  # of a scan that began before mutations were paused
    before_planning: Callable[[], None] = lambda: None  # the snapshot that the plan is based on is open
    after_planning: PlanCallback = lambda plan: None  # may raise to abandon the plan
    before_apply: PlanCallback = lambda plan: None
    after_apply: AfterApply = lambda report: None
