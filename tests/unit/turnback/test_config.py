"""Loading settings, and the locations that the environment determines."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from turnback import locations
from turnback.config import load_config
from turnback.store.errors import TurnbackError


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("TURNBACK_HOME", str(tmp_path))
    return tmp_path


@pytest.fixture
def store(home):
    directory = Path(locations.get_store_path("/workspace"))
    directory.mkdir(parents=True)
    return directory


@pytest.mark.parametrize(
    "content",
    [b"max_turns = 1_500\n", b"\xef\xbb\xbf# mine\r\n\tmax_turns=1500  # turns\r\n", b'"max_turns" = +1500'],
)
def test_store_config_in_any_toml_spelling_overrides_user_config(home, store, content):
    (home / "config.toml").write_text("max_turns = 7\nmax_mebibytes = 9")
    (store / "config.toml").write_bytes(content)
    config = load_config(store)
    assert (config.max_turns, config.max_bytes) == (1500, 9 << 20)


def test_config_without_turnback_home_has_defaults_and_reads_xdg_directory(tmp_path, monkeypatch):
    monkeypatch.delenv("TURNBACK_HOME", raising=False)
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    config = load_config(tmp_path / "store")
    assert (config.max_turns, config.max_bytes) == (1000, 10 << 30)
    (tmp_path / "turnback").mkdir()
    (tmp_path / "turnback/config.toml").write_text("max_turns = 5")
    assert load_config(tmp_path / "store").max_turns == 5


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"max_turns = 0", "max_turns"),
        (b'max_mebibytes = "10 GiB"', "max_mebibytes"),
        (b"max_truns = 5", "max_truns"),
        (b"max_turns = 1,000", "line 1"),
        ("max_turns = 5".encode("utf-16"), "UTF-8"),
    ],
)
@pytest.mark.fuse_only
def test_mount_with_invalid_config_prints_one_line_and_creates_no_store(home, tmp_path_factory, content, cause):
    workspace = tmp_path_factory.mktemp("workspace")
    (home / "config.toml").write_bytes(content)
    command = [*locations.get_interpreter_command(), "-m", "turnback", "-C", workspace, "mount"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert (result.returncode, result.stdout) == (1, "")
    [message] = result.stderr.splitlines()
    assert str(home / "config.toml") in message
    assert cause in message
    assert not os.path.exists(locations.get_store_path(str(workspace)))


def test_invalid_user_config_is_reported_even_if_store_config_overrides_it(home, store):
    (home / "config.toml").write_text("max_turns = 0")
    (store / "config.toml").write_text("max_turns = 5")
    with pytest.raises(TurnbackError) as raised:
        load_config(store)
    assert raised.value.code == "invalid_config"
    assert str(raised.value).startswith(f"{home / 'config.toml'}: ")


@pytest.mark.parametrize(
    ("distribution", "is_user_site_enabled", "expected_flags"),
    [
        ("turnback-0.1.0.dist-info", True, ["-E", "-P"]),
        ("turnback-0.1.0.dist-info", False, ["-I"]),
        ("other-1.0.dist-info", True, ["-I"]),
    ],
)
def test_interpreter_command_enables_user_site_only_if_installed_there(
    tmp_path, monkeypatch, distribution, is_user_site_enabled, expected_flags
):
    (tmp_path / distribution).mkdir()
    monkeypatch.setattr("site.USER_SITE", str(tmp_path))
    monkeypatch.setattr("site.ENABLE_USER_SITE", is_user_site_enabled)
    command = locations.get_interpreter_command()
    assert command == [sys.executable, *expected_flags]

    (tmp_path / "xxhash.py").write_text("raise SystemExit('imported from the workspace')")
    code = "import xxhash; from turnback import locations; assert locations.is_interpreter_isolated()"
    subprocess.run([*command, "-c", code], cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(tmp_path)}, check=True)
