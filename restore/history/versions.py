"""One state of a path, whose content may be in the store, in the workspace, or partly in each."""

import dataclasses
import functools
from typing import NamedTuple

from turnback.restore.reasons import ContentDropped, ContentNotRecorded, Reason
from turnback.store.records import BLOCK_BYTES, ContentKind, Image, StatSignature

_NOT_RECORDED = ContentNotRecorded()


class WorkspaceFile(NamedTuple):
    """The file that is currently at `path`. Its content is valid only while it has `signature`."""

    path: bytes
    signature: StatSignature


class BlobRef(NamedTuple):
    """A large pre-image in the blob store."""

    blob_id: int


# Supplies the blocks that have no key in the block store. A `Reason` says why nothing can supply them.
type ContentSource = WorkspaceFile | BlobRef | bytes | Reason


class FlatContent(NamedTuple):
    """Content with its layers merged. `source` is None if `block_keys` covers every block."""

    source: ContentSource | None
    block_keys: dict[int, bytes]


@dataclasses.dataclass(eq=False)
class Content:
    """The bytes of a regular file: `block_keys` layered over `base`, truncated to `size`."""

    size: int
    base: ContentSource | Content
    block_keys: dict[int, bytes] = dataclasses.field(default_factory=dict)  # by block index
    block_digests: dict[int, bytes] | None = None  # by block index, if the store has only the digests
    digest_page_keys: dict[int, bytes] | None = None  # the same for a large file: the blocks that hold its digests
    missing_indexes: frozenset[int] = frozenset()  # the blocks of `base` that are not part of this content

    @functools.cached_property
    def flattened(self) -> FlatContent:
        layers = [self]
        base = self.base
        while isinstance(base, Content):
            layers.append(base)
            base = base.base
        block_keys: dict[int, bytes] = {}
        missing_indexes: set[int] = set()
        for layer in reversed(layers):
            missing_indexes |= layer.missing_indexes
            missing_indexes.difference_update(layer.block_keys if missing_indexes else ())
            block_keys.update(layer.block_keys)
        block_count = self.block_count
        if any(index < block_count for index in missing_indexes):
            return FlatContent(_NOT_RECORDED, {})
        block_keys = {index: key for index, key in block_keys.items() if index < block_count}
        return FlatContent(None if len(block_keys) == block_count else base, block_keys)

    @property
    def has_digests(self) -> bool:
        return self.block_digests is not None or self.digest_page_keys is not None

    @property
    def block_count(self) -> int:
        return (self.size + BLOCK_BYTES - 1) // BLOCK_BYTES

    @property
    def is_comparable(self) -> bool:
        """Whether the bytes or their digests are available."""
        return self.has_digests or self.missing_reason is None

    @property
    def missing_reason(self) -> Reason | None:
        """Why the bytes cannot be read, or None if they can."""
        source = self.flattened.source
        return source if source is not None and isinstance(source, Reason) else None


@dataclasses.dataclass(eq=False, slots=True)
class Version:
    """The metadata and content of an existing path. The version of an absent path is None."""

    signature: StatSignature
    link_count: int
    device: int
    symlink_target: bytes | None  # None if it was not recorded
    xattrs: dict[bytes, bytes] | None  # None if they were not recorded
    content: Content | None  # None unless it is a regular file

    @property
    def missing_reason(self) -> Reason | None:
        """Why this version cannot be recreated, or None if it can."""
        if self.content is not None:
            return self.content.missing_reason
        return _NOT_RECORDED if self.symlink_target is None and not self.signature.is_directory else None

    def replace_content(self, data: bytes) -> Version:
        """Return a copy that has `data` as its content and shares its inode with no other path."""
        return dataclasses.replace(self, content=Content(len(data), data), link_count=1)


def is_directory(version: Version | None) -> bool:
    """Return whether `version` exists and is a directory."""
    return version is not None and version.signature.is_directory


def is_regular_file(version: Version | None) -> bool:
    """Return whether `version` exists and is a regular file."""
    return version is not None and version.content is not None


def build_version(image: Image | None, base: Content | Reason | None = None) -> Version | None:
    """Convert a journal image. A partial pre-image is layered over `base`, the content after its change."""
    if image is None:
        return None
    content = _build_content(image, base) if image.signature.is_regular else None
    kind = image.content_kind
    if kind is ContentKind.STAT_ONLY or (kind is ContentKind.DROPPED and content is None):
        return Version(image.signature, image.link_count, image.device, None, None, content)
    return Version(image.signature, image.link_count, image.device, image.symlink_target, image.xattrs, content)


def _build_content(image: Image, base: Content | Reason | None) -> Content:
    size = image.signature.size
    match image.content_kind:
        case ContentKind.FULL:
            return Content(size, _NOT_RECORDED, image.blocks)
        case ContentKind.PARTIAL:
            return Content(size, base or _NOT_RECORDED, image.blocks)
        case ContentKind.BLOB:
            return Content(size, BlobRef(image.blob_id), image.blocks)
        case ContentKind.DIGEST:
            return Content(size, _NOT_RECORDED, block_digests=image.blocks)
        case ContentKind.DIGEST_PAGES:
            return Content(size, _NOT_RECORDED, digest_page_keys=image.blocks)
        case ContentKind.STAT_ONLY:
            return Content(size, _NOT_RECORDED)
        case ContentKind.DROPPED:
            return Content(size, ContentDropped())
