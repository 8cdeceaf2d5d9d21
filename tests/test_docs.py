"""The docs' Python blocks run, their links resolve, and the reference is complete."""

import re
import runpy
from dataclasses import fields
from pathlib import Path

import pytest

import mafqi

ROOT = Path(__file__).parent.parent
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), ROOT / "benchmarks/README.md"])


def read_python_blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def list_anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [*filter(read_python_blocks, PAGES)], ids=lambda page: page.name)
def test_python_blocks_run_in_order(page):
    Path("examples").symlink_to(ROOT / "examples")
    Path("page.py").write_text("\n".join(read_python_blocks(page)))
    runpy.run_path("page.py", run_name="__main__")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_resolve(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        assert not anchor or anchor in list_anchors(path), f"{target}#{anchor}"


def test_reference_lists_every_public_name_and_setting():
    text = (ROOT / "docs/reference.md").read_text()
    names = [*mafqi.__all__, *(field.name for field in fields(mafqi.Config))]
    assert [name for name in names if not re.search(rf"`{name}[`(]", text)] == []
