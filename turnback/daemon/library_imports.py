"""Import trio and pyfuse3 without the parts that the daemon never uses, which are a tenth of the time to mount."""

import contextlib
import importlib.util
import sys
import types
from collections.abc import Iterator

_UNUSED_TRIO_MODULES = ("_dtls", "_file_io", "_highlevel_ssl_helpers", "_path", "_ssl")
_METADATA_MODULE = "importlib.metadata"


def import_trio() -> None:
    """Import trio, with lazy imports of _UNUSED_TRIO_MODULES. Their names still work, and load on first use."""
    spec = importlib.util.find_spec("trio")
    if spec is None or spec.loader is None or "trio" in sys.modules:
        return
    trio = sys.modules["trio"] = importlib.util.module_from_spec(spec)
    vars(trio)["__lazy_modules__"] = {f"trio.{name}" for name in _UNUSED_TRIO_MODULES}
    spec.loader.exec_module(trio)


@contextlib.contextmanager
def skip_version_lookups() -> Iterator[None]:
    """Make a package that is imported in the block find the version "unknown".

    pyfuse3 sets its `__version__` with importlib.metadata, which imports email and zipfile.
    """
    substitute = types.ModuleType(_METADATA_MODULE)
    vars(substitute).update(PackageNotFoundError=ModuleNotFoundError, version=lambda _: "unknown")
    sys.modules.setdefault(_METADATA_MODULE, substitute)
    try:
        yield
    finally:
        if sys.modules[_METADATA_MODULE] is substitute:
            del sys.modules[_METADATA_MODULE]
