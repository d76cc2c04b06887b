"""Reads the pages of the manual."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])


def blocks(page, language):
    return _fenced((ROOT / page).read_text(), language)


def script(page, heading=""):
    """The commands under a heading of that page, or before its first."""
    sections = re.split(r"^##+ ", (ROOT / f"docs/{page}.md").read_text(), flags=re.M)
    (section,) = [it for it in sections if it.startswith(f"{heading}\n" if heading else "# ")]
    found = _fenced(section, "sh")
    assert found, f"{page} has no commands under {heading!r}"
    return "".join(found)


def _fenced(text, language):
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.M | re.S)
