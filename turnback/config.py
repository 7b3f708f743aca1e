"""Load config.toml: the user's file, overridden by the one in a workspace's store."""

import tomllib
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec

from turnback import locations
from turnback.store.errors import TurnbackError


class ConfigError(TurnbackError):
    """A configuration file is unreadable or invalid."""

    code = "invalid_config"


class _Settings(msgspec.Struct, forbid_unknown_fields=True):
    """The settings of docs/configuration.md."""

    max_turns: Annotated[int, msgspec.Meta(ge=1)] = 1000
    max_mebibytes: Annotated[int, msgspec.Meta(ge=1)] = 10 << 10
    max_watches: Annotated[int, msgspec.Meta(ge=0)] | None = None
    capture: Literal["auto", "fuse", "seccomp"] = "auto"
    auto_mount: bool = True
    auto_mount_exclude: list[Annotated[str, msgspec.Meta(pattern=r"^(/|~$|~/)")]] = []


class Config(_Settings):
    """The settings in effect. `explicit_names` are those that a file sets."""

    explicit_names: frozenset[str] = frozenset()

    @property
    def max_bytes(self) -> int:
        return self.max_mebibytes << 20


def load_config(store: Path) -> Config:
    """Return the settings for `store`. Raise ConfigError, naming the file, if one is invalid."""
    settings: dict[str, Any] = {}
    for path in map(Path, locations.get_config_paths(str(store))):
        try:
            settings |= tomllib.loads(path.read_text(encoding="utf-8-sig"))
            msgspec.convert(settings, _Settings)
        except FileNotFoundError:
            continue
        except (ValueError, OSError, msgspec.ValidationError) as error:
            field_names = ", ".join(_Settings.__struct_fields__)
            raise ConfigError(f"{path}: {error}; it must be UTF-8 TOML, and may set {field_names}") from None
    return Config(**settings, explicit_names=frozenset(settings))
