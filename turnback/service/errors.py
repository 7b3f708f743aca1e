"""Errors that request handlers raise."""

import contextlib
import errno
import os
from collections.abc import Iterator

from turnback.protocol.errors import BadRequestError
from turnback.store.errors import TurnbackError
from turnback.store.linux.files import NO_SPACE_ERRNOS


class WorkspaceMissingError(TurnbackError):
    """The workspace's directory has been deleted."""

    code = "workspace_missing"

    def __init__(self, path: str) -> None:
        super().__init__(f"the workspace {path} is gone; make the directory again to restore into it")
        self.path = path


class SystemCallError(TurnbackError):
    """`operation` raised an OSError. The code is `disk_full`, `bad_request` or `os_error`."""

    code = "os_error"

    def __init__(self, operation: str, error: OSError) -> None:
        message = f"{operation} failed"
        if isinstance(error.filename, str | bytes | os.PathLike):
            message += f" for {os.fsdecode(error.filename)}"
        message += f": {error.strerror or error}"
        if error.errno is not None and error.errno in errno.errorcode:
            message += f" ({errno.errorcode[error.errno]})"
        if error.errno in NO_SPACE_ERRNOS:
            super().__init__(f"{message}; free some space and try again", code="disk_full")
        elif error.errno == errno.ENAMETOOLONG:  # only the backing file system knows its limit on a request's paths
            super().__init__(f"{message}; give a shorter path", code=BadRequestError.code)
        else:
            super().__init__(f"{message}; correct that and try again")


@contextlib.contextmanager
def translate_os_errors(operation: str) -> Iterator[None]:
    """Convert an OSError to a SystemCallError that names `operation`."""
    try:
        yield
    except OSError as error:
        raise SystemCallError(operation, error) from None
