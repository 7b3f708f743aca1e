"""The README's transcript is what a user sees, and the documents name what exists."""

import os
import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_readme_transcript_replays(workspace):
    for name, text in {"app.py": "PORT = 8080\n", ".env": "TOKEN=secret\n", "notes.md": "# Notes\n"}.items():
        (workspace.path / name).write_text(text)
    transcript = re.search(r"```console\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]
    env = workspace.env | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    replayed = ""
    for command in re.findall(r"^\$ (.*)$", transcript, re.MULTILINE):
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "timeout": 60}
        process = subprocess.run(command, shell=True, cwd=workspace.path, env=env, check=True, **options)
        replayed += f"$ {command}\n{process.stdout}"
    replayed = re.sub(r"\w{3} \d\d \d\d:\d\d", "Mar 04 09:30", replayed)
    assert replayed.replace(str(workspace.path), "/home/me/project") == transcript


def list_anchors(page):
    headings = re.findall(r"^#+ (.*)$", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_links_between_documents_resolve():
    pages = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]
    links = [
        (page, page.parent / path if path else page, anchor)
        for page in pages
        for path, anchor in re.findall(r"\]\(([^):#]*)#?([^):]*)\)", page.read_text())
    ]
    assert len(links) > 10
    broken_links = [
        (page.name, target.name, anchor)
        for page, target, anchor in links
        if not target.exists() or (anchor and anchor not in list_anchors(target))
    ]
    assert broken_links == []


def list_source_paths():
    directories = ("store", "overlayfs", "restore", "turnback", "scripts", "tests")
    paths = (path for directory in directories for path in (ROOT / directory).rglob("*"))
    return [path for path in paths if "__pycache__" not in path.parts]


def test_source_files_named_in_documents_exist():
    pages = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]
    names = {name for page in pages for name in re.findall(r"`([\w/]+\.py)`", page.read_text())}
    assert len(names) > 10
    source_paths = [str(path) for path in list_source_paths()]
    assert [name for name in names if not any(path.endswith(f"/{name}") for path in source_paths)] == []


def test_contributing_names_every_directory_and_test_variable():
    text = (ROOT / "CONTRIBUTING.md").read_text()
    python_paths = [path for path in list_source_paths() if path.suffix == ".py"]
    assert {path.parent.name for path in python_paths if f"{path.parent.name}/" not in text} == set()
    sources = [path.read_text() for path in python_paths if path.is_relative_to(ROOT / "tests")]
    variables = {name for source in sources for name in re.findall(r'environ\.get\("(TURNBACK_\w+)", ', source)}
    assert len(variables) > 3
    assert [name for name in variables if text.count(f"`{name}`") != 1] == []
