"""Read the blocks of a large file's versions for `completion`, each block of one source only once."""

from turnback.restore.errors import ContentUnavailableError
from turnback.restore.history.path_history import Transition
from turnback.restore.history.reader import VersionReader
from turnback.restore.history.versions import Content, ContentSource, Version
from turnback.restore.reasons import ContentNotRecorded
from turnback.store.records import BLOCK_BYTES


class BlockCache:
    """The block keys and digests of the source that was read last, which the versions of one file mostly share."""

    def __init__(self) -> None:
        self._source: ContentSource | None = None
        self._keys: dict[int, bytes] = {}
        self._digests: dict[int, bytes] = {}

    def read_pre_image_blocks(
        self, indexes: tuple[int, ...], reader: VersionReader, transition: Transition
    ) -> tuple[dict[int, bytes], dict[int, bytes]]:
        """Return the data of the blocks at `indexes` that may be new, and the keys of the others."""
        content = require_content(transition.before)
        self._select_source(content)
        block_keys = content.flattened.block_keys
        known_keys = {
            index: key
            for index in indexes
            if index < content.block_count - 1 and (key := block_keys.get(index) or self._keys.get(index))
        }
        new_indexes = [index for index in indexes if index not in known_keys]
        return dict(zip(new_indexes, reader.read_blocks(content, new_indexes), strict=True)), known_keys

    def add_keys(self, keys_by_index: dict[int, bytes], data_by_index: dict[int, bytes]) -> None:
        """Cache the keys under which the data from `read_pre_image_blocks` has been stored."""
        self._keys |= {index: key for index, key in keys_by_index.items() if len(data_by_index[index]) == BLOCK_BYTES}

    def read_post_image_digests(
        self, indexes: tuple[int, ...], reader: VersionReader, transition: Transition
    ) -> list[bytes]:
        """Return the digests of the blocks at `indexes`."""
        content = require_content(transition.after)
        self._select_source(content)
        block_keys = content.flattened.block_keys
        cacheable_indexes = {index for index in indexes if index not in block_keys and index < content.block_count - 1}
        digests = {index: self._digests[index] for index in cacheable_indexes if index in self._digests}
        digests |= reader.compute_block_digests(content, [index for index in indexes if index not in digests])
        self._digests |= {index: digests[index] for index in cacheable_indexes}
        return [digests[index] for index in indexes]

    def _select_source(self, content: Content) -> None:
        if content.flattened.source != self._source:
            self._source = content.flattened.source
            self._keys = {}
            self._digests = {}


def require_content(version: Version | None) -> Content:
    """Return the content of `version`, or raise ContentUnavailableError."""
    if version is None or version.content is None:
        raise ContentUnavailableError(ContentNotRecorded())
    if reason := version.missing_reason:
        raise ContentUnavailableError(reason)
    return version.content
