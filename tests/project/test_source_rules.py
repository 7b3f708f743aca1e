"""The rules of CONTRIBUTING.md that ruff and import-linter do not check."""

import ast
from pathlib import Path

ROOT = Path(__file__).parents[2]
SOURCE_PATHS = [path for name in ("store", "overlayfs", "restore", "turnback") for path in (ROOT / name).rglob("*.py")]


def list_imported_modules(path):
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module:
            yield node.module


def test_source_imports_no_private_module():
    assert len(SOURCE_PATHS) > 100
    private_imports = [
        (path.name, module)
        for path in SOURCE_PATHS
        for module in list_imported_modules(path)
        if any(part.startswith("_") and not part.endswith("__") for part in module.split("."))
    ]
    assert private_imports == []
