"""Find the processes that lock, map or hold open a workspace's files. Nothing here sends a request to the mount."""

import concurrent.futures
import os
import re
from collections.abc import Iterable, Iterator, Set
from pathlib import Path

from turnback.locations import is_inside
from turnback.overlayfs import mount_table
from turnback.processes import procfs
from turnback.processes.mount_users import list_open_files
from turnback.store.linux.backing_tree import BackingTree
from turnback.store.linux.locks import FileUse, FileUseKind

# See proc_locks(5) and proc_pid_maps(5). A waiter's line has "->" before the lock type, so it does not match.
_LOCK_LINE = re.compile(rb"\d+: (?:POSIX|FLOCK|OFDLCK) +\S+ +\S+ +(-?\d+) ([0-9a-f]+):([0-9a-f]+):(\d+) ")
_WRITABLE_MAPPING_LINE = re.compile(rb" .w.s [0-9a-f]+ ([0-9a-f]+):([0-9a-f]+) (\d+) +(.*)")
_MAPPED_PATH = re.compile(rb"^[^/\n]*(/.*)", re.MULTILINE)
# The mount puts a device index above these bits of the inode numbers of a nested file system.
_MOUNT_INODE_MASK = (1 << 52) - 1


class FileUseScanner:
    """Scans /proc for uses of the files of `backing_tree`, directly at `workspace_path` or through `mountpoint`."""

    def __init__(
        self, backing_tree: BackingTree, workspace_path: str, mountpoint: str | None, *, is_daemon: bool
    ) -> None:
        self._backing_tree = backing_tree
        self._directories = list(dict.fromkeys(filter(None, [workspace_path, mountpoint])))
        self._mount = None if mountpoint is None else mount_table.find_turnback_mount(mountpoint)
        # The daemon caches descriptors. Without one, this process may be a user's program.
        self._pids = [pid for pid in procfs.list_pids() if not is_daemon or pid != os.getpid()]
        self._maps: list[bytes] = []  # of each process, as `find_mappings` read it
        # This read sleeps for an RCU grace period, which takes longer than all the rest of a scan.
        executor = concurrent.futures.ThreadPoolExecutor(max_workers=1)
        self._lock_table = executor.submit(Path("/proc/locks").read_bytes)
        executor.shutdown(wait=False)

    def find_mappings(self) -> list[FileUse]:
        """Return the shared writable mappings. This can wait for write-back, so mutations must not be paused."""
        uses = []
        for pid in self._pids:
            self._maps.append(procfs.read_proc_file(pid, "maps"))
            for major, minor, inode, path in _WRITABLE_MAPPING_LINE.findall(self._maps[-1]):
                device = _parse_device(major, minor)
                decoded_path = _decode_mapped_path(path)
                if self._is_mount_device(device) or any(is_inside(decoded_path, root) for root in self._directories):
                    uses.append(self._build_device_use(FileUseKind.MAPPING, pid, device, int(inode)))
        return uses

    def find_locks_and_descriptors(self) -> list[FileUse]:
        """Return the locks, and the descriptors that replacing their file would affect."""
        uses = [use for pid in self._pids for root in self._directories for use in self._iter_descriptors(pid, root)]
        # The daemon of a nested mount caches descriptors. Its clients' own descriptors are in `uses` too.
        daemon_pids = set(filter(_is_daemon, {use.pid for use in uses} - {os.getpid()}))
        uses = [use for use in uses if use.kind is FileUseKind.LOCK or use.pid not in daemon_pids]
        named_locks = {(use.inode, use.is_on_mount) for use in uses if use.kind is FileUseKind.LOCK}
        return uses + [use for use in self._iter_hidden_locks() if (use.inode, use.is_on_mount) not in named_locks]

    def find_open_paths(self) -> set[bytes]:
        """Return the workspace paths that are open, mapped or a working directory. Requires `find_mappings`."""
        paths = set(map(_decode_mapped_path, {path for maps in self._maps for path in _MAPPED_PATH.findall(maps)}))
        for pid in self._pids:
            paths.add(procfs.read_proc_link(pid, "cwd"))
            paths.update(path for root in self._directories for _, path in list_open_files(pid, root))
        return {
            os.fsencode(path[len(root) :].lstrip("/"))
            for root in self._directories
            for path in paths
            if is_inside(path, root)
        }

    def _iter_descriptors(self, pid: int, directory: str) -> Iterator[FileUse]:
        for fd, path in list_open_files(pid, directory):
            fdinfo = procfs.read_proc_file(pid, f"fdinfo/{fd}")
            kind = self._classify_descriptor(fdinfo) if fdinfo else None
            if kind is None:
                continue
            inode_field = procfs.parse_field(fdinfo, b"ino")  # from Linux 5.14
            is_on_mount = self._is_on_mount(fdinfo)
            if inode_field and not is_on_mount:
                yield _build_use(kind, pid, int(inode_field), is_on_mount=False)
            elif stat_result := self._backing_tree.stat_path(os.fsencode(path[len(directory) :].lstrip("/"))):
                yield _build_use(kind, pid, stat_result.st_ino, is_on_mount=is_on_mount)

    def _classify_descriptor(self, fdinfo: bytes) -> FileUseKind | None:
        if _LOCK_LINE.search(fdinfo):
            return FileUseKind.LOCK
        flags = int(procfs.parse_field(fdinfo, b"flags"), 8)
        is_read_only = flags & os.O_ACCMODE == os.O_RDONLY
        # The mount redirects appends to the restored file, and its own processes read files ahead.
        if flags & os.O_PATH or (self._is_on_mount(fdinfo) and (is_read_only or flags & os.O_APPEND)):
            return None
        return FileUseKind.READER if is_read_only else FileUseKind.WRITER

    def _iter_hidden_locks(self) -> Iterator[FileUse]:
        """Yield the locks of other users' processes and of containers, whose descriptors have no usable path."""
        root_fdinfo = procfs.read_proc_file(os.getpid(), f"fdinfo/{self._backing_tree.root_fd}")
        mount_id = int(procfs.parse_field(root_fdinfo, b"mnt_id"))
        backing_devices = {entry.device for entry in mount_table.read_mount_table() if entry.id == mount_id}
        own_namespace = procfs.read_proc_link(os.getpid(), "ns/mnt")
        for pid_field, major, minor, inode in _LOCK_LINE.findall(self._lock_table.result()):
            pid = max(int(pid_field), 0)  # an open file description's lock has no pid
            device = _parse_device(major, minor)
            # Subvolumes share a device and repeat inode numbers, so paths are the better evidence where they exist.
            has_usable_paths = procfs.read_proc_link(pid, "ns/mnt") == own_namespace
            if self._is_mount_device(device) or (device in backing_devices and not has_usable_paths):
                yield self._build_device_use(FileUseKind.LOCK, pid, device, int(inode))

    def _is_on_mount(self, fdinfo: bytes) -> bool:
        return self._mount is not None and int(procfs.parse_field(fdinfo, b"mnt_id")) == self._mount.id

    def _is_mount_device(self, device: int) -> bool:
        return self._mount is not None and device == self._mount.device

    def _build_device_use(self, kind: FileUseKind, pid: int, device: int, inode: int) -> FileUse:
        is_on_mount = self._is_mount_device(device)
        return _build_use(kind, pid, inode & _MOUNT_INODE_MASK if is_on_mount else inode, is_on_mount=is_on_mount)


def has_lock_on_mount(mount_device: int, inodes: Set[int]) -> bool:
    """Return whether any process holds a lock, through the mount, on one of the backing `inodes`."""
    return any(
        _parse_device(major, minor) == mount_device and int(inode) & _MOUNT_INODE_MASK in inodes
        for _, major, minor, inode in _LOCK_LINE.findall(Path("/proc/locks").read_bytes())
    )


def index_uses_by_inode(uses: Iterable[FileUse]) -> frozendict[int, tuple[FileUse, ...]]:
    """Group `uses` by inode, strongest first and without duplicates."""
    uses_by_inode: dict[int, list[FileUse]] = {}
    for use in sorted(set(uses)):
        uses_by_inode.setdefault(use.inode, []).append(use)
    return frozendict({inode: tuple(inode_uses) for inode, inode_uses in uses_by_inode.items()})


def _is_daemon(pid: int) -> bool:
    return b"\0-m\0turnback.daemon\0" in procfs.read_proc_file(pid, "cmdline")


def _build_use(kind: FileUseKind, pid: int, inode: int, *, is_on_mount: bool) -> FileUse:
    return FileUse(kind, pid, procfs.get_process_name(pid) if pid else "", inode, is_on_mount)


def _decode_mapped_path(path: bytes) -> str:
    return os.fsdecode(path.replace(b"\\012", b"\n"))


def _parse_device(major: bytes, minor: bytes) -> int:
    return os.makedev(int(major, 16), int(minor, 16))
