"""What all operation families share: the caller, the host, the mutation gate and the mount's state."""

import contextlib
import dataclasses
import errno
from collections.abc import Callable, Iterator
from typing import Protocol

import trio

from turnback.overlayfs.cache.coherence import CacheCoherence
from turnback.overlayfs.cache.invalidator import Invalidator
from turnback.overlayfs.inodes.deferred_close import DeferredCloser
from turnback.overlayfs.inodes.descriptors import DescriptorCache
from turnback.overlayfs.inodes.hard_links import HardLinkIndex
from turnback.overlayfs.inodes.table import Node, NodeTable, make_os_error
from turnback.overlayfs.inodes.unlinked import UnlinkedInodes
from turnback.overlayfs.operations.errors import CallerUnknown, MappingWritersUnknown, MutationsPaused
from turnback.overlayfs.prefetch.detector import ScanDetector
from turnback.store.capture.recorder import Recorder
from turnback.store.records import StepRecord


class Caller(Protocol):
    """The thread that made a request. As in struct fuse_in_header, `pid` is its thread id."""

    @property
    def pid(self) -> int: ...
    @property
    def uid(self) -> int: ...
    @property
    def gid(self) -> int: ...
    @property
    def umask(self) -> int: ...


class MountHost(Protocol):
    """What the mount needs from the daemon. The synchronous methods run on the serving thread and must not block."""

    def get_step_for_thread(self, tid: int) -> StepRecord | None:
        """Return the step for a mutation by thread `tid`, or None if `load_thread` must run first."""

    async def load_thread(self, tid: int) -> None:
        """Load what `get_step_for_thread(tid)` needs."""

    def get_step_for_mapping(self, inode: int) -> StepRecord | None:
        """Return the step for mmap write-back (which has no caller), or None until `load_mapping_writers` has run."""

    async def load_mapping_writers(self, inode: int) -> None:
        """Load what `get_step_for_mapping(inode)` needs."""

    def record_resize(self, inode: int, tid: int) -> None:
        """Note that thread `tid` gives `inode` a size through a descriptor, as a program does before it maps a file."""

    def prepare_rename(self, step: StepRecord, target_path: bytes) -> None:
        """Called before a rename to `target_path`. May raise WouldBlock."""

    async def reclaim_space(self, pre_image_bytes: int | None) -> bool:
        """Free space for a pre-image, or for the caller's own write if None. Return whether any was freed."""


class MutationGate:
    """Admits a mutation by giving it the step to record it in."""

    def __init__(self, host: MountHost, nodes: NodeTable) -> None:
        self._host = host
        self._nodes = nodes
        self._resumed: trio.Event | None = None
        self._must_wait: Callable[[bytes | None], bool] | None = None
        self.refused_paths: set[bytes] = set()  # mutations of these fail with EBUSY

    @property
    def is_paused(self) -> bool:
        """Whether all mutations are deferred, so that another thread may be using the recorder."""
        return self._resumed is not None and self._must_wait is None

    def require_admitted(self, node: Node, name: bytes = b"") -> None:
        """Raise WouldBlock if a mutation of the entry `name` in `node`, or else of `node` itself, has to wait."""
        if self._resumed is None:
            return
        entries = [(node, name)] if name else node.names
        paths = [self._nodes.get_child_path(*entry) for entry in entries] or [self._nodes.get_path(node)]
        if self._must_wait is None or any(map(self._must_wait, paths)):
            refused_paths = self.refused_paths  # filled as the pause ends, and possibly replaced before the retry
            raise MutationsPaused(lambda: not refused_paths.isdisjoint(paths))

    def get_step(self, tid: int, node: Node, name: bytes = b"") -> StepRecord:
        """Return the step for a mutation by thread `tid`, or raise WouldBlock. See `require_admitted`."""
        if self._resumed is not None:
            self.require_admitted(node, name)
        if self.refused_paths:
            path = self._nodes.get_child_path(node, name) if name else self._nodes.get_path(node)
            if path in self.refused_paths:
                raise make_os_error(errno.EBUSY)
        step = self._host.get_step_for_thread(tid)
        if step is None:
            raise CallerUnknown(tid)
        return step

    def get_mapping_step(self, node: Node) -> StepRecord:
        """Return the step for mmap write-back to `node`, or raise WouldBlock."""
        self.require_admitted(node)
        step = self._host.get_step_for_mapping(node.id)
        if step is None:
            raise MappingWritersUnknown(node.id)
        return step

    @contextlib.contextmanager
    def pause_mutations(self) -> Iterator[None]:
        """Defer all mutations until the block exits."""
        self._resumed = trio.Event()
        try:
            yield
        finally:
            self._resumed.set()
            self._resumed = self._must_wait = None

    def narrow_pause(self, must_wait: Callable[[bytes | None], bool]) -> None:
        """For the rest of the pause, defer only mutations of paths for which `must_wait` is true. None: no name."""
        assert self._resumed is not None
        self._must_wait = must_wait
        self._resumed.set()
        self._resumed = trio.Event()

    async def wait_until_resumed(self) -> None:
        """Wait until the current pause, if any, ends or is narrowed."""
        if self._resumed is not None:
            await self._resumed.wait()


@dataclasses.dataclass(frozen=True, slots=True, kw_only=True)
class MountContext:
    """The state of one mount."""

    recorder: Recorder
    host: MountHost
    gate: MutationGate
    nodes: NodeTable
    descriptors: DescriptorCache
    closer: DeferredCloser
    unlinked_inodes: UnlinkedInodes
    hard_links: HardLinkIndex
    coherence: CacheCoherence
    invalidator: Invalidator
    scan_detector: ScanDetector
