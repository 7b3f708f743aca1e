"""The base of all user-facing errors, and the store's own. Imports nothing, so that clients start quickly."""


class TurnbackError(Exception):
    """A refusal or failure whose message names the cause and the next step.

    `code` identifies the kind of error and is stable across releases; the message is not.
    A subclass sets it as a class attribute. A client passes the `code` of an error reply to the constructor.
    """

    code: str = "error"

    def __init__(self, *args: object, code: str | None = None) -> None:
        super().__init__(*args)
        if code is not None:
            self.code = code

    def __reduce__(self) -> tuple[object, ...]:
        # By default, unpickling passes the message to __init__, where a subclass expects its fields.
        return Exception.__new__, (type(self), *self.args), self.__dict__


class StoreBusyError(TurnbackError):
    """Another process holds the lock of the store in `directory`."""

    code = "store_busy"

    def __init__(self, directory: str) -> None:
        super().__init__(f"another turnback command is using {directory}; try again")
        self.directory = directory


class ForeignStoreError(TurnbackError):
    """Root would write to `directory`, which belongs to the user `owner`."""

    code = "foreign_store"

    def __init__(self, directory: str, owner: str) -> None:
        super().__init__(
            f"{directory} belongs to user {owner}, who could not use the files that root creates there; "
            "run turnback as that user, or set TURNBACK_HOME to a directory of root's"
        )
        self.directory = directory
        self.owner = owner


class UnsupportedFormatError(TurnbackError):
    """The store in `directory` has a format version that this release cannot read."""

    code = "unsupported_format"

    def __init__(self, directory: str, found_version: int, supported_version: int) -> None:
        super().__init__(
            f"the store {directory} has format {found_version}, "
            f"and this turnback reads format {supported_version}; upgrade turnback"
        )
        self.directory = directory
        self.found_version = found_version
        self.supported_version = supported_version


class CorruptionError(TurnbackError):
    """Stored data is missing or does not match its checksum. `reason` is the message without the `remedy`."""

    code = "corruption"

    def __init__(self, reason: str, remedy: str = "run `turnback check`") -> None:
        super().__init__(f"{reason}; {remedy}")
        self.reason = reason
        self.remedy = remedy


class CorruptContentError(CorruptionError):
    """A block or a blob is `missing`, or else fails verification. The caller adds the path that it belongs to."""

    def __init__(self, *, missing: bool) -> None:
        super().__init__(f"its saved content is {'missing from the store' if missing else 'corrupt'}")
        self.missing = missing


class CorruptRowError(CorruptionError):
    """The row `key` of `table` does not match its checksum."""

    def __init__(self, table: str, key: int) -> None:
        super().__init__(f"row {key} of the store's {table} table is corrupt")
        self.table = table
        self.key = key


class UnreadableStoreError(CorruptionError):
    """No part of the store in `directory` can be used, because of `cause`."""

    def __init__(self, directory: str, cause: str) -> None:
        super().__init__(
            f"the store {directory} cannot be read ({cause})",
            "your files are untouched: move that directory away to start a new history",
        )
        self.directory = directory
        self.cause = cause
