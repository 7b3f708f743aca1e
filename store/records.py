"""The types that the intent log and the database hold.

Each is encoded as an array, so tags and field order are the on-disk format, and names are not.
See docs/store-format.md before changing either. A `seq` is a value of the store's one sequence counter, which orders
sessions, steps, records, blobs and turn boundaries. An `end_seq` of 0 means that the step or turn is still open.
"""

import enum
import os
import stat

from msgspec import Struct

FORMAT_VERSION = 2
BLOCK_BYTES = 64 << 10
# A file up to this size is always saved in full, so its pre-image depends on no other.
MAX_SMALL_FILE_BYTES = 1 << 20
MAX_LABEL_LENGTH = 200  # in characters, for a step's tool and summary
MAX_PROMPT_LENGTH = 1000  # in characters, for a turn's label


class StatSignature(Struct, frozen=True, array_like=True, gc=False):
    """One state of an inode. No program can set ctime, so equal signatures mean an unchanged file."""

    mode: int
    uid: int
    gid: int
    size: int
    mtime_ns: int
    ctime_ns: int
    inode: int

    @property
    def is_directory(self) -> bool:
        return stat.S_ISDIR(self.mode)

    @property
    def is_regular(self) -> bool:
        return stat.S_ISREG(self.mode)

    @property
    def is_large(self) -> bool:
        return self.size > MAX_SMALL_FILE_BYTES and stat.S_ISREG(self.mode)


def get_stat_signature(stat_result: os.stat_result) -> StatSignature:
    """Return the signature of `stat_result`. An mtime outside MessagePack's integer range becomes 0."""
    mtime_ns = stat_result.st_mtime_ns
    if not -(1 << 63) <= mtime_ns < 1 << 64:
        mtime_ns = 0
    return StatSignature(
        stat_result.st_mode,
        stat_result.st_uid,
        stat_result.st_gid,
        stat_result.st_size,
        mtime_ns,
        stat_result.st_ctime_ns,
        stat_result.st_ino,
    )


class ContentKind(enum.IntEnum):
    """How an image stores a file's content."""

    FULL = 0  # every block
    PARTIAL = 1  # some blocks; the others equal those of the state just after the change
    BLOB = 2  # a file in the blob directory, under the blocks that differ from it, if any
    DIGEST = 3  # the digest of each block
    STAT_ONLY = 4  # no content and no metadata other than the signature
    DROPPED = 5  # purged, or dropped to reclaim space
    DIGEST_PAGES = 6  # the digest of each block, concatenated and stored as blocks


class Image(Struct, array_like=True, gc=False):
    """The state of a path. `blocks` maps a block index to its data in the intent log, and to its key in LMDB."""

    signature: StatSignature
    content_kind: ContentKind
    link_count: int = 1
    device: int = 0
    symlink_target: bytes = b""
    xattrs: dict[bytes, bytes] = {}
    blocks: dict[int, bytes] = {}
    blob_id: int = 0
    blob_size: int = 0  # if it may differ from the file's size

    @property
    def has_blocks(self) -> bool:
        """Whether `blocks` refers to the block store, as opposed to being digests."""
        return self.content_kind is not ContentKind.DIGEST


class ChangeRecord(Struct, tag=1, array_like=True, gc=False):
    """A change to `path`. An image of None means absent; `post_image` is undefined unless `has_post_image`."""

    seq: int
    step_id: int
    path: bytes
    pre_image: Image | None
    post_image: Image | None = None
    has_post_image: bool = False
    program: str = ""  # the name of the process that made the first change, if it is known
    renamed_from: bytes = b""  # the path that the file had before this step renamed it to `path`

    @property
    def images(self) -> list[Image]:
        return [image for image in (self.pre_image, self.post_image) if image is not None]

    @property
    def partial_pre_image(self) -> Image | None:
        """The pre-image, if it is partial."""
        image = self.pre_image
        return image if image is not None and image.content_kind is ContentKind.PARTIAL else None


class ExchangeRecord(Struct, tag=2, array_like=True, gc=False):
    """Two paths exchange their entries, subtrees included. A rename is an exchange with an absent path."""

    seq: int
    step_id: int
    source: bytes
    target: bytes
    source_signature: StatSignature | None
    target_signature: StatSignature | None
    is_confirmed: bool = False  # the exchange is known to have happened
    program: str = ""


class SignatureUpdate(Struct, tag=3, array_like=True, gc=False):
    """An inode's signature changed while its state did not, as after a link or a rename."""

    seq: int
    old: StatSignature
    new: StatSignature


class PostImageEntry(Struct, tag=4, array_like=True, gc=False):
    """Sets the post-image of the change `seq`, or confirms the exchange `seq`."""

    seq: int
    post_image: Image | None


class CancelEntry(Struct, tag=5, array_like=True, gc=False):
    """Deletes the record `seq`, whose operation did not happen."""

    seq: int


class TemporaryFileEntry(Struct, tag=6, array_like=True):
    """A restore is about to create a temporary file at `path`, which crash recovery must delete."""

    path: bytes


class RenameEntry(Struct, tag=20, array_like=True, gc=False):
    """The changes `source_seq` and `target_seq` are the two sides of a small file's rename."""

    source_seq: int
    target_seq: int


class BlobSyncEntry(Struct, tag=21, array_like=True):
    """The blobs `blob_ids` have been synced, so they survive a power loss."""

    blob_ids: list[int]


class DetachedTreeEntry(Struct, tag=22, array_like=True):
    """A restore is about to remove the directory `path` by renaming it into the store.

    A checkpoint records its entries under the seqs that are reserved for them, and keeps its progress in the last two
    fields.
    """

    step_id: int
    path: bytes
    first_seq: int
    last_seq: int
    packed_count: int = 0
    last_packed_path: bytes = b""


class Owner(Struct, frozen=True, array_like=True):
    """A session and the turn in which it made a step."""

    session: str
    turn: int  # 0 for a restore made between turns


class RestoreInfo(Struct, array_like=True):
    """The request behind a restore's step, and its result."""

    command: str
    undone_step_ids: list[int]
    undone_record_seqs: list[int]
    all_actors: bool = False
    finished: bool = False
    unrestored_count: int = 0  # paths that conflicted or failed
    written_count: int = 0
    deleted_count: int = 0
    forced: bool = False
    hunk_step_ids: list[int] = []  # the steps of which `--patch` discarded some hunks


class StepRecord(Struct, tag=7, array_like=True):
    """Changes by one actor. With no owner the step is unattributed; with several, any of them may have made it."""

    id: int  # the seq at which the step began
    time: float
    owners: tuple[Owner, ...]
    restore: RestoreInfo | None = None
    end_seq: int = 0
    may_be_outside: bool = False  # it may also have been made by a process that no session owns
    tool: str = ""  # of the newest tool call that was open, if the harness named it
    summary: str = ""  # the start of that call's command or path

    @property
    def has_ambiguous_owner(self) -> bool:
        return len(self.owners) > 1 or self.may_be_outside


class TurnRecord(Struct, tag=8, array_like=True):
    """One turn of a session. `key` and `ref` are the harness's identifiers for it."""

    number: int
    session: str
    label: str
    time: float
    begin_seq: int
    end_seq: int = 0
    parent_turn: int = 0  # for a subagent, the turn of its parent session
    key: str = ""
    ref: str = ""
    host_turn: int = 0  # the turn of the `turnback run` that started the harness
    is_host: bool = False


class Relation(enum.Enum):
    """How a session relates to its parent."""

    SUBAGENT = "subagent"
    FORK = "fork"
    HOSTED = "hosted"  # a harness's session inside `turnback run`


class SessionRecord(Struct, tag=9, array_like=True):
    """A session. `restored_paths` and `restored_count` are its pending notice."""

    name: str
    created_seq: int
    parent: str | None = None
    relation: Relation | None = None
    last_turn: int = 0
    restored_paths: list[bytes] = []  # the first few of the `restored_count` paths
    restored_count: int = 0
    is_sequential_run: bool = False  # an unnamed `turnback run` that overlapped no other


class CheckpointRecord(Struct, array_like=True):
    """A moment that the user has named. No step spans `seq`."""

    seq: int
    name: str
    time: float


type JournalRecord = ChangeRecord | ExchangeRecord | SignatureUpdate
type LogEntry = (
    JournalRecord
    | PostImageEntry
    | CancelEntry
    | TemporaryFileEntry
    | RenameEntry
    | BlobSyncEntry
    | DetachedTreeEntry
    | StepRecord
    | TurnRecord
    | SessionRecord
)


class BlobRow(Struct, array_like=True):
    """The expected size and digest of a blob."""

    size: int
    digest: bytes = b""  # empty until the blob has been hashed
    is_synced: bool = True


class PartialImageRow(Struct, array_like=True):
    """The work that is left for a record with a partial pre-image. The other fields save reading the record."""

    path: bytes
    inode: int
    size: int
    step_id: int
    overwrites_blocks: bool  # False for an append or a change of attributes
    needs_content: bool = True
    needs_digests: bool = True


class EvictionKind(enum.IntEnum):
    """What retention drops, in its order."""

    IGNORED_CONTENT = 0
    LARGE_CONTENT = 1
    OTHER_CONTENT = 2
    RECORDS = 3  # whole turns, or steps that belong to none


class EvictionRow(Struct, array_like=True):
    """The running total of one `kind`. `count` is of changes, or for RECORDS of turns or unattributed steps."""

    kind: EvictionKind
    is_unattributed: bool
    time: float = 0.0  # of the latest eviction
    count: int = 0
    first_turn: int = 0
    last_turn: int = 0
    paths: list[bytes] = []  # the latest few
    is_reported: bool = False  # by a restore


class BlockedEviction(Struct, array_like=True):
    """The inputs with which eviction could not reach `max_bytes`. It is not tried again until one of them changes."""

    max_bytes: int
    keeps_recent_content: bool
    protected_turn: int
    protected_seq: int
    used_tenths: int  # of `max_bytes`
    hour: int


class StoreMetadata(Struct, array_like=True):
    """The store's counters, and the state that crash recovery needs."""

    last_seq: int = 0
    last_turn: int = 0
    checkpointed_segment: int = 0
    open_steps: set[int] = set()
    open_turns: set[int] = set()
    temporary_file: bytes | None = None
    evicted_before: dict[str, int] = {}  # by session ("" for unattributed steps): the seq where its history begins
    crash_time: float = 0.0  # when a daemon died; reset to 0 once that has been reported
    has_path_index: bool = False  # false while records of format 1 are missing from the path index
    power_loss_seqs: list[int] = []  # when the store was recovered from each possible power loss
    blocked_eviction: BlockedEviction | None = None
    detached_trees: list[DetachedTreeEntry] = []  # those that have yet to be packed
