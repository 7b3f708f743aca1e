"""The append-only, checksummed log that receives every entry first.

The log is a series of numbered segment files, each a run of frames. One write(2) of a frame makes its entries survive
a crash of the process, and `sync_segments` makes them survive a power failure. A sealed segment takes no more frames,
and is deleted once it has been checkpointed.
"""

import contextlib
import errno
import os
import struct
import threading
from collections.abc import Iterator
from pathlib import Path

import msgspec
import xxhash

from turnback.store.linux.files import closing_fd, fsync_path, list_numbered_files, suppress_os_errors, write_all
from turnback.store.records import LogEntry, PostImageEntry

LOG_DIRECTORY = "log"
# Small enough to be checkpointed into the space that the reserve file frees on a full disk.
SEGMENT_BYTES = 512 << 10

_FRAME_HEADER = struct.Struct("<IQ")  # payload length, xxh3-64 of the payload
_encode_entries = msgspec.msgpack.Encoder().encode
_decode_entries = msgspec.msgpack.Decoder(list[LogEntry]).decode


class IntentLog:
    """The segments in `directory`. New ones are numbered above `checkpointed_segment`. Thread-safe."""

    def __init__(self, directory: Path, checkpointed_segment: int) -> None:
        self._directory = directory
        self._lock = threading.Lock()  # protects the queue, the open segment and what is unsynced
        self._sync_lock = threading.Lock()  # makes a sync wait for one in progress; taken before `_lock`
        self._queued_entries: list[LogEntry] = []
        self._segment_fd: int | None = None
        self._segment_bytes = 0
        self._unsynced_segments: set[int] = set()
        self._is_directory_synced = True
        # Of the `append` and `enqueue` calls that added more than queued post-images: all, written, and durable ones.
        self._added_count = self._written_count = self._synced_count = 0
        self._failed_segments: dict[int, bytes | None] = {}  # after a failed fsync: the content, once read back
        self.has_lost_entries = False  # a failed fsync has destroyed entries, which no retry can repair
        self.sealed_segments = sorted(list_numbered_files(directory))
        self.newest_segment = max([checkpointed_segment, *self.sealed_segments])
        # When the previous process last appended, or 0 if it left no segment.
        self.last_written_ns = self.get_path(self.sealed_segments[-1]).stat().st_mtime_ns if self.sealed_segments else 0

    @property
    def has_unsynced_records(self) -> bool:
        """Whether a power failure could lose any entry but a queued post-image, which recovery can read again."""
        return self._synced_count != self._added_count

    def get_path(self, segment: int) -> Path:
        """Return the file of `segment`."""
        return self._directory / str(segment)

    def has_sealed_segments(self, up_to: int) -> bool:
        """Return whether a sealed segment numbered `up_to` or lower awaits its checkpoint."""
        return any(segment <= up_to for segment in self.sealed_segments[:1])

    def enqueue(self, entry: LogEntry) -> None:
        """Buffer an entry that no change waits for. The next successful `append` writes it."""
        with self._lock:
            self._queued_entries.append(entry)
            self._added_count += not isinstance(entry, PostImageEntry)

    def append(self, *entries: LogEntry) -> None:
        """Write the queued entries and `entries` as one frame. On OSError none is written, and the queue is kept."""
        with self._lock:
            if not (entries or self._queued_entries):
                return
            payload = _encode_entries([*self._queued_entries, *entries])
            frame = _FRAME_HEADER.pack(len(payload), xxhash.xxh3_64_intdigest(payload)) + payload
            fd = self._open_segment() if self._segment_fd is None else self._segment_fd
            try:
                write_all(fd, frame, self._segment_bytes)
            except OSError:
                os.ftruncate(fd, self._segment_bytes)
                raise
            self._queued_entries.clear()
            self._written_count = self._added_count = self._added_count + bool(entries)
            self._segment_bytes += len(frame)
            self._unsynced_segments.add(self.newest_segment)
            if self._segment_bytes >= SEGMENT_BYTES:
                self._close_segment()

    def seal_segment(self) -> None:
        """Seal the open segment, if there is one. Queued entries stay queued."""
        with self._lock:
            self._close_segment()

    def sync_segments(self) -> None:
        """Make every appended entry durable. After an OSError, the next call retries whatever is not."""
        with self._sync_lock:
            with self._lock:
                segments = sorted(self._unsynced_segments, reverse=True)
                self._unsynced_segments.clear()
                written_count = self._written_count
                is_directory_synced = self._is_directory_synced
                self._is_directory_synced = True
            try:
                while segments:
                    self._sync_segment(segments[-1])
                    segments.pop()
                if not is_directory_synced:
                    fsync_path(self._directory)
            except OSError:
                with self._lock:
                    self._unsynced_segments.update(segments)
                    self._is_directory_synced &= is_directory_synced
                raise
            self._synced_count = written_count

    def read_segment(self, segment: int) -> Iterator[LogEntry]:
        """Yield the entries of `segment`, up to the first torn or corrupt frame."""
        content = self._failed_segments.get(segment) or self.get_path(segment).read_bytes()
        for payload in _iter_payloads(content):
            yield from _decode_entries(payload)

    def discard_segment(self, segment: int) -> None:
        """Delete a sealed segment, whose entries are now in the database."""
        self.get_path(segment).unlink()
        with self._lock:
            self.sealed_segments.remove(segment)
        self._failed_segments.pop(segment, None)

    def _open_segment(self) -> int:
        path = self.get_path(self.newest_segment + 1)
        self._segment_fd = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
        self.newest_segment += 1
        self._is_directory_synced = False
        return self._segment_fd

    def _close_segment(self) -> None:
        if self._segment_fd is not None:
            os.close(self._segment_fd)
            self.sealed_segments.append(self.newest_segment)
            self._segment_fd = None
            self._segment_bytes = 0

    def _sync_segment(self, segment: int) -> None:
        """After a failed fsync, Linux marks the pages clean, so a second fsync succeeds without writing them.

        A retry therefore writes the content again. It is read back at once, before the kernel can evict those pages.
        """
        path = self.get_path(segment)
        if segment in self._failed_segments:
            with contextlib.suppress(FileNotFoundError), closing_fd(os.open(path, os.O_WRONLY)) as fd:
                write_all(fd, self._read_failed_segment(segment), 0)
        try:
            fsync_path(path)
        except OSError:
            self._failed_segments.setdefault(segment, None)
            self.seal_segment()  # so that the copy stays complete
            with suppress_os_errors(f"reading back {path}", errno.ENOENT):
                self._read_failed_segment(segment)
            raise
        self._failed_segments.pop(segment, None)

    def _read_failed_segment(self, segment: int) -> bytes:
        """Return the content of `segment`, from memory after the first call, which raises if frames are corrupt."""
        content = self._failed_segments.get(segment)
        if content is None:
            path = self.get_path(segment)
            content = self._failed_segments[segment] = path.read_bytes()
            if sum(_FRAME_HEADER.size + len(payload) for payload in _iter_payloads(content)) != len(content):
                self.has_lost_entries = True
                raise OSError(errno.EIO, "log entries were lost in a failed write", str(path))
        return content


def _iter_payloads(content: bytes) -> Iterator[memoryview]:
    """Yield the payload of each frame in `content`, up to the first that fails its checksum."""
    view = memoryview(content)
    offset = 0
    while offset + _FRAME_HEADER.size <= len(view):
        payload_bytes, checksum = _FRAME_HEADER.unpack_from(view, offset)
        offset += _FRAME_HEADER.size
        payload = view[offset : offset + payload_bytes]
        if xxhash.xxh3_64_intdigest(payload) != checksum:
            return
        yield payload
        offset += payload_bytes
