"""Receipts record a file's state before installation, so that uninstallation removes only what was created."""

import json
from pathlib import Path

import msgspec
import xxhash

from turnback import locations
from turnback.harnesses.errors import translate_parse_errors
from turnback.harnesses.install.config_file import ConfigFile
from turnback.harnesses.install.edits import EmptyContainers
from turnback.store.linux.ownership import require_own_state_directory

_RECEIPT_DIRECTORY = "installs"


class Receipt(msgspec.Struct):
    """The `name` of each field is its key in the receipt file."""

    file_existed: bool = msgspec.field(name="existed")
    original_empty_containers: EmptyContainers = msgspec.field(name="empties")
    created_directories: list[str] = msgspec.field(name="made_directories")


def create_receipt(config_file: ConfigFile) -> Receipt:
    """Return the receipt for `config_file`, which must not have been written yet."""
    require_own_state_directory(_get_receipt_path(config_file.path).parent)
    missing_directories = [str(parent) for parent in config_file.path.parents if not parent.exists()]
    return Receipt(config_file.existed, {}, missing_directories)


def load_receipt(config_path: Path) -> Receipt:
    """Return the saved receipt for `config_path`, or else one that says that the file did not exist."""
    receipt_file = ConfigFile(_get_receipt_path(config_path))
    if not receipt_file.text:
        return Receipt(file_existed=False, original_empty_containers={}, created_directories=[])
    with translate_parse_errors(receipt_file.path):
        return msgspec.convert(json.loads(receipt_file.text), Receipt)


def save_receipt(config_path: Path, receipt: Receipt) -> None:
    """Save `receipt` in turnback's home, which is created with mode 0700 if it is missing."""
    receipt_file = ConfigFile(_get_receipt_path(config_path))
    receipt_file.path.parent.parent.mkdir(0o700, parents=True, exist_ok=True)
    # Unlike msgspec.json, json can encode the surrogates in a path that is not UTF-8.
    receipt_file.text = json.dumps(msgspec.to_builtins(receipt))
    receipt_file.write()


def delete_receipt(config_path: Path) -> None:
    """Delete the receipt for `config_path`, if there is one."""
    _get_receipt_path(config_path).unlink(missing_ok=True)


def _get_receipt_path(config_path: Path) -> Path:
    receipt_directory = Path(locations.get_stores_directory()).with_name(_RECEIPT_DIRECTORY)
    return receipt_directory / xxhash.xxh3_64_hexdigest(bytes(config_path))
