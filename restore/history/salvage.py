"""Choose the content under each partial pre-image.

That is normally the next version of the path, to which signatures link it. After an out-of-band change or a power
loss there is no such link, and a block of a later version is used only if it has the digest in the post-image.
"""

import functools
import itertools
import math
from collections.abc import Iterator

from turnback.restore.history.reader import READ_ERRORS, VersionReader, log_read_error
from turnback.restore.history.versions import Content, Version, build_version
from turnback.restore.reasons import ContentUnverifiable, Reason
from turnback.store.records import ChangeRecord, ContentKind


class BaseResolver:
    """Builds the pre-image versions of one path's `records`, which lead up to `current_version`, newest first.

    With `search_workspace`, a file that has been renamed out-of-band is looked up by its inode.
    """

    def __init__(
        self,
        reader: VersionReader,
        records: list[ChangeRecord],
        current_version: Version | None,
        *,
        search_workspace: bool,
    ) -> None:
        self._reader = reader
        self._records = records
        self._search_workspace = search_workspace
        self._later_versions = [current_version]
        self._next_seq: float = math.inf
        self._has_gap = False

    def add_gap(self) -> None:
        """Declare that the next record's post-image is not the version that followed it."""
        self._has_gap = True

    def build_pre_image_version(self, record: ChangeRecord, next_version: Version | None) -> Version | None:
        """Return the version before `record`, given the one after it."""
        base = None if record.partial_pre_image is None else self._find_base(record, next_version)
        version = build_version(record.pre_image, base)
        self._has_gap |= record.pre_image is not None and record.pre_image.content_kind is ContentKind.DROPPED
        self._later_versions.append(version)
        self._next_seq = record.seq
        return version

    @functools.cached_property
    def _dependent_seqs(self) -> set[int]:
        """The records of the steps whose first pre-image is partial. No version needs the base of any other."""
        runs = (list(run) for _, run in itertools.groupby(self._records, lambda record: record.step_id))
        return {record.seq for run in runs if run[-1].partial_pre_image is not None for record in run}

    def _find_base(self, record: ChangeRecord, next_version: Version | None) -> Content | Reason | None:
        next_content = None if next_version is None else next_version.content
        power_loss_seqs = self._reader.transaction.metadata.power_loss_seqs
        if any(record.seq < seq < self._next_seq for seq in power_loss_seqs):
            self._has_gap = True
            return self._salvage_post_image(record) or ContentUnverifiable()
        if not self._has_gap:
            return next_content
        return self._salvage_post_image(record, next_content) or next_content

    def _salvage_post_image(self, record: ChangeRecord, linked_content: Content | None = None) -> Content | None:
        """Return the content after `record`, with the blocks that were not found missing, or None without digests."""
        version = build_version(record.post_image)
        if version is None or (content := version.content) is None or record.seq not in self._dependent_seqs:
            return None
        if not content.has_digests:
            return None if content.missing_reason else content
        if linked_content is not None and not linked_content.missing_reason:
            return linked_content
        best_content = None
        for candidate in self._iter_candidates(version.signature.inode):
            try:
                truncated = candidate if candidate.size <= content.size else Content(content.size, candidate)
                differences = (
                    self._reader.get_block_digests(content).items() - self._reader.get_block_digests(truncated).items()
                )
            except READ_ERRORS as error:
                log_read_error("comparing block digests", error)
                continue
            if best_content is None or len(differences) < len(best_content.missing_indexes):
                missing_indexes = frozenset(index for index, _ in differences)
                best_content = Content(content.size, candidate, missing_indexes=missing_indexes)
            if not differences:
                break
        return best_content

    def _iter_candidates(self, inode: int) -> Iterator[Content]:
        """Yield the nearest readable version. Unless that is `inode` itself, search the workspace for `inode`."""
        for version in reversed(self._later_versions):
            if version is not None and version.content is not None and not version.content.missing_reason:
                yield version.content
                if version.signature.inode == inode:
                    return
                break
        for path in self._reader.paths_by_inode.get(inode, [])[:1] if self._search_workspace else ():
            if (version := self._reader.get_current_version(path)) is not None and version.content is not None:
                yield version.content
