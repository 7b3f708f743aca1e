"""The parsers agree with git about the files that git writes, and tolerate malformed input."""

import os
import subprocess

import pytest

from turnback.restore.git import refs
from turnback.restore.git.encoding import MalformedGitFileError, decode_varint, encode_varint
from turnback.restore.git.index import encode_index, parse_index
from turnback.restore.git.paths import GitPathKind, classify_git_path, find_git_directory

PATHS = ["a", "directory/first", "directory/second", "long-" + "x" * 200, "z z"]


class Repository:
    def __init__(self, path):
        self.path = path

    def run_git(self, *arguments):
        environment = {"PATH": os.environ["PATH"], "HOME": str(self.path), "GIT_CONFIG_NOSYSTEM": "1"}
        command = ["git", "-c", "user.name=Test", "-c", "user.email=test@example.com", *arguments]
        return subprocess.run(command, cwd=self.path, env=environment, check=True, capture_output=True).stdout

    def read_file(self, name):
        return (self.path / ".git" / name).read_bytes()

    def read_index(self):
        return parse_index(self.read_file("index"), lambda name: self.read_file(name.decode()))

    def resolve_revision(self, revision):
        return self.run_git("rev-parse", revision).strip()


@pytest.fixture(params=["sha1", "sha256"])
def repository(request, tmp_path):
    """A repository with one commit of PATHS."""
    repository = Repository(tmp_path)
    repository.run_git("init", "--initial-branch=main", f"--object-format={request.param}")
    (tmp_path / "directory").mkdir()
    for path in PATHS:
        (tmp_path / path).write_text(path)
    repository.run_git("add", ".")
    repository.run_git("commit", "-m", "first")
    return repository


def format_entries(index):
    return [b"%o %s 0\t%s" % (entry.mode, entry.object_id, entry.path) for entry, _ in index.entries]


@pytest.mark.parametrize("version", [2, 3, 4])
def test_parse_index_of_each_version_matches_ls_files(repository, version):
    if version > 2:
        repository.run_git("update-index", "--skip-worktree", "directory/first")  # sets an extended flag
    repository.run_git("update-index", f"--index-version={version}")
    assert int.from_bytes(repository.read_file("index")[4:8]) == version
    assert format_entries(repository.read_index()) == repository.run_git("ls-files", "--stage").splitlines()


def test_parse_split_index_applies_deletions_replacements_and_additions(repository):
    repository.run_git("config", "splitIndex.maxPercentChange", "100")
    repository.run_git("update-index", "--split-index")
    repository.run_git("rm", "--cached", "directory/first")
    for path in ("b", "z z"):
        (repository.path / path).write_text("changed")
        repository.run_git("add", path)
    index = repository.read_index()
    assert index.shared_index_name is not None
    assert format_entries(index) == repository.run_git("ls-files", "--stage").splitlines()
    with pytest.raises(MalformedGitFileError):
        parse_index(repository.read_file("index"), lambda name: b"")


@pytest.mark.parametrize("version", [2, 4])
def test_parse_index_of_truncated_file_raises(repository, version):
    repository.run_git("update-index", f"--index-version={version}")
    data = repository.read_file("index")
    for length in range(1, data.index(b"z z\0") + len(b"z z") + 1):
        with pytest.raises(MalformedGitFileError):
            parse_index(data[:length], lambda name: b"")


def test_encode_index_preserves_flags_and_passes_fsck(repository):
    (repository.path / "new").write_text("new")
    repository.run_git("add", "--intent-to-add", "new")
    repository.run_git("update-index", "--skip-worktree", "directory/first")
    repository.run_git("update-index", "--assume-unchanged", "a")
    expected_output = repository.run_git("ls-files", "--stage", "-v", "--debug")
    index = repository.read_index()
    (repository.path / ".git/index").write_bytes(encode_index((entry for entry, _ in reversed(index.entries)), index))
    assert repository.run_git("ls-files", "--stage", "-v", "--debug") == expected_output
    repository.run_git("fsck")


def test_index_requires_blobs_and_cached_trees_but_no_submodule_commit(repository):
    expected_tree_ids = {repository.resolve_revision(name) for name in ("HEAD^{tree}", "HEAD:directory")}
    assert repository.read_index().list_extension_ids() == expected_tree_ids
    (repository.path / "new").write_text("new")
    repository.run_git("add", "--intent-to-add", "new")
    commit_id = repository.resolve_revision("HEAD").decode()
    repository.run_git("update-index", "--add", "--cacheinfo", f"160000,{commit_id},submodule")
    assert [entry.path.decode() for entry, _ in repository.read_index().entries if entry.needs_object] == PATHS


def test_remove_packed_refs_with_annotated_tag_removes_peeled_id(repository):
    repository.run_git("pack-refs", "--all")
    expected_data = repository.read_file("packed-refs")
    repository.run_git("tag", "-m", "release", "v1")
    repository.run_git("pack-refs", "--all")
    data = repository.read_file("packed-refs")
    assert refs.parse_packed_refs(data) == {
        b"refs/heads/main": repository.resolve_revision("main"),
        b"refs/tags/v1": repository.resolve_revision("v1"),
    }
    assert refs.remove_packed_refs(data, [b"refs/tags/v1"]) == expected_data


def test_parse_reflog_returns_old_and_new_ids(repository):
    repository.run_git("commit", "--allow-empty", "-m", "second")
    first_entry, second_entry = refs.parse_reflog(repository.read_file("logs/HEAD"))
    assert not refs.is_object_id(first_entry[0])
    assert second_entry == (repository.resolve_revision("HEAD~"), repository.resolve_revision("HEAD"))


@pytest.mark.parametrize(("value", "data"), [(0, b"\0"), (127, b"\x7f"), (128, b"\x80\0"), (16512, b"\x80\x80\0")])
def test_varint_uses_offset_encoding(value, data):
    assert encode_varint(value) == data
    assert decode_varint(data, 0) == (value, len(data))


@pytest.mark.parametrize(
    ("path", "expected_kind"),
    [
        (b"HEAD", GitPathKind.REFS),
        (b"refs/heads/index", GitPathKind.REFS),
        (b"refs/heads/main.lock", GitPathKind.LOCK),
        (b"logs/HEAD", GitPathKind.LOG),
        (b"MERGE_HEAD", GitPathKind.OPERATION),
        (b"info/refs", GitPathKind.TRANSIENT),
        (b"info/exclude", GitPathKind.OTHER),
        (b"git-crypt/keys/default", GitPathKind.OTHER),
    ],
)
def test_classify_git_path_returns_kind(path, expected_kind):
    assert classify_git_path(path) is expected_kind


@pytest.mark.parametrize("path", [b".gitignore", b".github/workflows", b"bare.git/HEAD"])
def test_find_git_directory_with_similar_name_returns_none(path):
    assert find_git_directory(path) is None
