"""The manual's examples and the doctests run, and its links lead somewhere."""

import doctest
import importlib
import pkgutil
import re
import runpy
from pathlib import Path

import pytest

import autograd_lib
import curv

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
LINKED = [*PAGES, ROOT / "benchmarks" / "README.md", ROOT / "CHANGELOG.md"]


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=lambda page: page.name)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "__main__"}
    for example in examples(page):
        exec(compile(example, page.name, "exec"), namespace)


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL | re.MULTILINE)


def anchors(page):
    """The anchors that GitHub gives the page's headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def broken_links(page):
    broken = []
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", prose(page)):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    return broken


@pytest.mark.parametrize("page", LINKED, ids=lambda page: str(page.relative_to(ROOT)))
def test_links(page):
    assert broken_links(page) == []


def test_missing_files_and_headings_count_as_broken(tmp_path):
    page = tmp_path / "a.md"
    page.write_text("# `tune`'s rate\n```sh\n# comment\n```\n[](#tunes-rate) [](a.md#comment) [](b.md) [](a.md)")
    assert broken_links(page) == ["a.md#comment", "b.md"]


def test_the_page_of_the_checks_is_current():
    page = runpy.run_path(str(ROOT / "docs" / "make_checks.py"))["page"]()
    assert (ROOT / "docs" / "checks.md").read_text(encoding="utf-8") == page, "run: python docs/make_checks.py"


def test_pages_named_in_source_exist():
    folders = ("curv", "autograd_lib", "experiments", "examples", "benchmarks")
    sources = [path for folder in folders for path in (ROOT / folder).rglob("*") if path.suffix in (".py", ".yaml")]
    named = {name for path in sources for name in re.findall(r"docs/[\w-]+\.md", path.read_text(encoding="utf-8"))}
    assert named
    assert [name for name in named if not (ROOT / name).exists()] == []


def test_doctests(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    found = (
        module for root in (curv, autograd_lib) for module in pkgutil.walk_packages(root.__path__, f"{root.__name__}.")
    )
    modules = [importlib.import_module(module.name) for module in found]
    results = [doctest.testmod(module, extraglobs={"curv": curv}) for module in modules]
    assert sum(result.attempted for result in results) > 0
    assert sum(result.failed for result in results) == 0
