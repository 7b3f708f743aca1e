"""A large directory tree that a restore removes or creates as a whole. `planning.subtrees` finds these."""

import dataclasses
import enum
import os
from collections.abc import Iterator, Mapping

import msgspec

from turnback.store.linux.paths import join_path
from turnback.store.records import StatSignature, get_stat_signature

_encode_signature = msgspec.msgpack.Encoder().encode
_decode_signature = msgspec.msgpack.Decoder(StatSignature).decode


class Effect(enum.Enum):
    """What undoing the scope does to one path."""

    NONE = enum.auto()  # it was absent, and is absent again
    REMOVE = enum.auto()
    CREATE = enum.auto()


@dataclasses.dataclass(slots=True)
class PathSummary:
    """The little that is needed of all the records of one path."""

    first_seq: int  # the record that has the target version as its pre-image
    last_step_id: int
    target_mtime_ns: int | None = None  # None if the path was absent
    is_directory: bool = False  # in the target version, or if that is absent, in the current one
    encoded_signature: bytes = b""  # `signature`, in a third of the memory
    open_restore_id: int = 0  # a restore outside the scope that changed the path, until another reverses it
    is_ignored: bool = False  # set by ordering

    @property
    def signature(self) -> StatSignature | None:
        """The signature after the last record."""
        return _decode_signature(self.encoded_signature) if self.encoded_signature else None

    @signature.setter
    def signature(self, signature: StatSignature | None) -> None:
        self.encoded_signature = b"" if signature is None else _encode_signature(signature)

    @property
    def effect(self) -> Effect:
        """Valid only if the path was absent, or is now."""
        if self.target_mtime_ns is not None:
            return Effect.CREATE
        return Effect.REMOVE if self.encoded_signature else Effect.NONE


type Listing = dict[bytes, PathSummary]  # by entry name


@dataclasses.dataclass(eq=False)
class Subtree:
    """The descendants of the directory `path`, all of which have its `effect`."""

    path: bytes
    effect: Effect
    listings: dict[bytes, Listing]  # for each directory, `path` included; parents first
    record_seqs: list[int]  # those of the scope; empty unless the restore has `PATH` arguments

    @property
    def entry_count(self) -> int:
        return sum(map(len, self.listings.values()))

    def iter_entries(self) -> Iterator[tuple[bytes, PathSummary]]:
        """Yield the path and the summary of each descendant, children first."""
        for directory, listing in reversed(self.listings.items()):
            for name, summary in listing.items():
                yield join_path(directory, name), summary

    def iter_signatures(self) -> Iterator[StatSignature]:
        """Yield the signature of each descendant that is to be removed."""
        return filter(None, (summary.signature for listing in self.listings.values() for summary in listing.values()))

    def iter_file_mtimes(self) -> Iterator[int]:
        """Yield the old mtime of each file that is to be created with a new one."""
        for listing in self.listings.values():
            for summary in listing.values():
                if summary.target_mtime_ns is not None and not (summary.is_directory or summary.is_ignored):
                    yield summary.target_mtime_ns

    def find_entry(self, path: bytes) -> PathSummary | None:
        """Return the summary of the descendant `path`, if there is one."""
        directory, _, name = path.rpartition(b"/")
        return self.listings.get(directory, {}).get(name)


def matches_listing(listing: Listing, stat_results: Mapping[bytes, os.stat_result]) -> bool:
    """Return whether a directory with `stat_results` has exactly the entries of `listing`, each with only one name."""
    entry_count = 0
    for name, summary in listing.items():
        if (signature := summary.signature) is not None:
            entry_count += 1
            stat_result = stat_results.get(name)
            if stat_result is None or not is_same_entry(signature, get_stat_signature(stat_result)):
                return False
            if stat_result.st_nlink > 1 and not summary.is_directory:
                return False
    return entry_count == len(stat_results)


def is_same_entry(expected: StatSignature, actual: StatSignature) -> bool:
    """Return whether two signatures show the same state. A directory's times change with each of its entries."""
    if expected == actual:
        return True
    return expected.is_directory and (expected.mode, expected.uid, expected.gid, expected.inode) == (
        actual.mode,
        actual.uid,
        actual.gid,
        actual.inode,
    )
