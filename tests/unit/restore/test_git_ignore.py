"""The ignore rules agree with `git check-ignore`."""

import contextlib
import os
import random
import subprocess

import pytest
from support.workspace import GIT_PRELUDE, run_bash

from turnback.restore.git.ignore import IgnoreRules
from turnback.restore.git.patterns import PatternList
from turnback.restore.history.reader import VersionReader
from turnback.store.linux.backing_tree import BackingTree

EXAMPLE_COUNT = int(os.environ.get("TURNBACK_EXAMPLES", "60"))
DIRECTORY_NAMES = ["a", "b", "ab", "A"]
FILE_NAMES = ["c", "ac", "a.c", "b.1", "aab", "B", "#c", "!c", "c ", "[c]", "*", "é", "-"]
WILDCARDS = ["*", "*", "*", "?", "[ab]", "[!a]", "[^c]", "[a-c]", "[[:digit:]]", "[[:upper:]]", "[]c-]", "\\*", "\\ "]
MALFORMED = ["[", "[[:none:]]", "\\", "[c-a]", "//"]


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    """An empty home directory, for git and for this process."""
    for name in ("XDG_CONFIG_HOME", "GIT_CONFIG_GLOBAL"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("GIT_CONFIG_NOSYSTEM", "1")
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    (tmp_path / "home/.config/git").mkdir(parents=True)
    return tmp_path / "home"


def find_ignored_roots(workspace_path, paths):
    """Return {path: ignored root} for those of `paths` that are ignored."""
    with contextlib.closing(BackingTree(str(workspace_path))) as tree:
        reader = VersionReader(tree, None, None, lambda earlier, current: earlier == current)
        rules = IgnoreRules(reader, reader.get_current_version)
        roots = {path: rules.find_ignored_root(os.fsencode(path), is_directory=False) for path in paths}
    return {path: os.fsdecode(root) for path, root in roots.items() if root}


def run_git(directory, *arguments, paths=()):
    command = ["git", *arguments]
    process = subprocess.run(command, cwd=directory, input="\0".join(paths), capture_output=True, text=True)
    assert process.returncode in (0, 1), process.stderr
    return set(process.stdout.split("\0")) - {""}


def generate_component(generator):
    if generator.random() < 0.5:
        return generator.choice([*DIRECTORY_NAMES, *FILE_NAMES, "*", "*", "**", "**", "***"])
    tokens = generator.choices([*WILDCARDS, *"aabc.1", generator.choice(MALFORMED)], k=generator.randint(1, 4))
    return "".join(tokens).replace("**", "*")  # git before 2.52 reads `a**/b` as `a` and `**/b`


def generate_rules(generator):
    lines = [
        generator.choice(["", "", "", "!", "!", "\\!", "\\#"])
        + generator.choice(["", "", "", "/"])
        + "/".join(generate_component(generator) for _ in range(generator.choice([1, 1, 1, 2, 2, 3, 4])))
        + generator.choice(["", "", "", "/", "  "])
        for _ in range(generator.randint(0, 6))
    ]
    return generator.choice(["", "\ufeff"]) + generator.choice(["\n", "\r\n"]).join(lines)


def test_random_rules_and_tracked_files_match_check_ignore(tmp_path, home):
    root = tmp_path / "work"
    generator = random.Random(0)
    directories = ["", *("/".join(generator.choices(DIRECTORY_NAMES, k=depth)) + "/" for depth in [1, 2, 3, 4] * 4)]
    paths = sorted({directory + name for directory in directories for name in FILE_NAMES})
    for path in paths:
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).touch()
    run_git(root, "init", "-q")
    (home / ".gitconfig").write_text("[core]\nexcludesFile = ~/excludes\n")
    rule_paths = [home / "excludes", root / ".git/info/exclude", *(root / path / ".gitignore" for path in directories)]
    # check-ignore reads its arguments as pathspecs, so a name with a wildcard would match other tracked files.
    queried_paths = [path for path in paths if not path.endswith(("*", "]"))]
    ignored_counts = set()
    for seed in range(EXAMPLE_COUNT):
        generator = random.Random(seed)
        for rule_path in rule_paths:
            rule_path.write_text(generate_rules(generator) if generator.random() < 0.5 else "")
        (root / ".git/index").unlink(missing_ok=True)
        tracked_paths = generator.sample(paths, 8) if seed % 2 else []
        run_git(root, "update-index", "--add", "--split-index", "-z", "--stdin", paths=tracked_paths)
        checked_paths = queried_paths if tracked_paths else paths
        expected_paths = run_git(root, "check-ignore", "-z", "--stdin", paths=checked_paths)
        assert set(find_ignored_roots(root, checked_paths)) == expected_paths, seed
        ignored_counts.add(len(expected_paths))
    assert len(ignored_counts) > min(EXAMPLE_COUNT // 4, 20)


@pytest.mark.parametrize(
    ("script", "expected_roots"),
    [
        ("echo d/ >.gitignore", {"d/a.o": "d", "d/e/b": "d"}),
        ("echo d/ >.gitignore; git add -f d/e/b", {"d/a.o": "d/a.o"}),
        ("echo '*' >d/.gitignore", {"d/a.o": "d", "d/e/b": "d"}),
        ("printf '*\\n!*/\\n!b\\n' >d/.gitignore", {"d/a.o": "d/a.o"}),
        ("echo '*.o' >~/.config/git/ignore", {"d/a.o": "d/a.o"}),
        ("echo '*.O' >.gitignore; git config core.ignoreCase true", {"d/a.o": "d/a.o"}),
        ("echo '*.o' >rules; ln -s rules .gitignore", {}),
        ("echo b >rules; ln -s $PWD/rules ~/.config/git/ignore", {"d/e/b": "d/e/b"}),
        ("echo '*.o' >.gitignore; git init -q d; echo b >d/.git/info/exclude", {"d/e/b": "d/e/b"}),
        ("git init -q --separate-git-dir ../separate; echo b >../separate/info/exclude", {"d/e/b": "d/e/b"}),
        ("mv .git ..; echo work/d/e >../.gitignore", {"d/e/b": "d/e"}),
        ("mv .git ..; echo '*' >../.gitignore", {}),
        (
            """printf '[includeIf "gitdir:work/"]\\npath=one\\n[includeIf "gitdir:other/"]\\npath=two\\n' >~/.gitconfig
            echo '[core] excludesFile=rules' >~/one; echo '[core] excludesFile=none' >~/two; echo e >rules""",
            {"d/e/b": "d/e"},
        ),
        ("printf '[include]\\npath=.gitconfig\\npath=.gitconfig\\n' >~/.gitconfig; mkfifo ~/.config/git/ignore", {}),
    ],
)
def test_find_ignored_root_follows_repository_layout_and_configuration(tmp_path, script, expected_roots):
    root = tmp_path / "work"
    root.mkdir()
    run_bash(f"{GIT_PRELUDE} git init -q; mkdir -p d/e; touch d/a.o d/e/b; {script}", root, os.environ)
    assert find_ignored_roots(root, ["d/a.o", "d/e/b"]) == expected_roots


@pytest.mark.parametrize(
    ("pattern", "path"),
    [
        (b"*a" * 60 + b"*b", b"a" * 255),
        (b"**/a/" * 60 + b"b", b"a/" * 2000),
        (b"**/*a*a*/" * 60 + b"b", b"aaaa/" * 800),
    ],
    ids=["stars", "globstars", "both"],
)
def test_pattern_with_many_wildcards_terminates(pattern, path):
    patterns = PatternList(pattern, ignore_case=False)
    assert patterns.match_path(path + b"c", is_directory=False) is None
    assert patterns.match_path(path + b"b", is_directory=False) is True
