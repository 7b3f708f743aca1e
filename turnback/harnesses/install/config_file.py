"""Read and atomically replace a configuration file, preserving its mode, owner, symlink, BOM and line endings."""

import codecs
import contextlib
import errno
import os
import stat
import tempfile
from pathlib import Path

from turnback.harnesses.errors import InstallError

_BOM = "\ufeff"


class ConfigFile:
    """A file's content as `text`, which callers modify and then save. A missing file has empty text."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._real_path = Path(os.path.realpath(path))
        self.existed = self._real_path.exists()
        content = self._real_path.read_bytes() if self.existed else b""
        if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            raise InstallError(f"{path} is encoded as UTF-16; nothing was changed, so save it as UTF-8 and try again")
        raw_text = content.decode(errors="surrogateescape")
        self._bom = _BOM if raw_text.startswith(_BOM) else ""
        # Mixed line endings are not normalized.
        self._newline = "\r\n" if raw_text.count("\r\n") == raw_text.count("\n") > 0 else "\n"
        self._original_text = raw_text.removeprefix(_BOM).replace(self._newline, "\n")
        self.text = self._original_text

    def is_modified(self) -> bool:
        return self.text != self._original_text

    def check_writable(self) -> None:
        """Raise PermissionError if the file or its directory is read-only. rename(2) ignores the file's mode."""
        directory = next(parent for parent in self._real_path.parents if parent.exists())
        for path in (directory, self._real_path) if self.existed else (directory,):
            if not os.access(path, os.W_OK):
                raise PermissionError(errno.EACCES, "it is read-only", str(path))

    def write(self) -> None:
        """Replace the file with `text`. A new file gets mode 0600, because harnesses store API keys in some."""
        content = (self._bom + self.text.replace("\n", self._newline)).encode(errors="surrogateescape")
        self._real_path.parent.mkdir(parents=True, exist_ok=True)
        fd, temporary_path = tempfile.mkstemp(dir=self._real_path.parent, prefix=".turnback-")
        try:
            with open(fd, "wb") as temporary_file:
                temporary_file.write(content)
                temporary_file.flush()
                if self.existed:
                    self._copy_owner_and_mode(fd)
                os.fsync(fd)
            os.replace(temporary_path, self._real_path)
        except BaseException:
            os.unlink(temporary_path)
            raise

    def _copy_owner_and_mode(self, fd: int) -> None:
        stat_result = self._real_path.stat()
        with contextlib.suppress(PermissionError):  # only root may assign a file to another user
            os.fchown(fd, stat_result.st_uid, stat_result.st_gid)
        os.fchmod(fd, stat.S_IMODE(stat_result.st_mode))
