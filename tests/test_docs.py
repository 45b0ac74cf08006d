"""The manual's links lead somewhere, and so do the paths of its pages that other files name."""

import re
from pathlib import Path

from support import ROOT

PAGES = sorted([*ROOT.glob("*.md"), *(ROOT / "docs").rglob("*.md")])
FOLDERS = ["src", "tests", "benchmarks", "examples", "fuzz", "monitoring", "scripts"]
TEXT_SUFFIXES = {"", ".py", ".js", ".html", ".md", ".yaml", ".yml", ".json"}


def prose(page: Path) -> str:
    return re.sub(r"^ *```.*?^ *```", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)


def anchors(page: Path) -> set[str]:
    """The anchors that GitHub makes of a page's headings."""
    headings = re.findall(r"^#+ (.+)$", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page: Path) -> list[str]:
    return re.findall(r"\]\((?!\w+:)([^)\s]+)\)", re.sub(r"`[^`\n]*`", "", prose(page)))


def exists(link: str, origin: Path) -> bool:
    path, _, anchor = link.partition("#")
    target = origin.parent / path if path else origin
    return target.exists() and (not anchor or anchor in anchors(target))


def test_every_relative_link_and_anchor_exists() -> None:
    found = [(page, link) for page in PAGES for link in links(page)]
    assert found
    assert [f"{page.relative_to(ROOT)}: {link}" for page, link in found if not exists(link, page)] == []


def test_every_page_that_the_code_names_exists() -> None:
    files = [ROOT / "pyproject.toml", *(file for name in FOLDERS for file in (ROOT / name).rglob("*"))]
    found = [
        (file, path)
        for file in files
        if file.suffix in TEXT_SUFFIXES and ".work" not in file.parts and file.is_file()
        for path in re.findall(
            r"(?<![\w/])docs/[\w/.-]+\.(?:md|json|png)(?:#[\w-]+)?", file.read_text(errors="replace")
        )
    ]
    assert found
    missing = [(file, path) for file, path in found if not exists(path, ROOT / "README.md")]
    assert [f"{file.relative_to(ROOT)}: {path}" for file, path in missing] == []
