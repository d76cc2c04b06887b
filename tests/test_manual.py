"""What can be checked of the manual without a cluster. `test_on_call.py` runs and applies it."""

import re
import shlex

import pytest
import typer

from specrelease_cli.main import app
from tests.manual import PAGES, ROOT, blocks

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", it.lower()).replace(" ", "-") for it in headings}


def commands(page):
    text = "\n".join(blocks(page, "sh")).replace("\\\n", " ")
    return [*text.splitlines(), *re.findall(r"(?<!`)`([^`]+)`(?!`)", page.read_text())]


def test_the_manual_stays_short():
    texts = (it.read_text() for it in ROOT.glob("docs/*.md"))
    written = [it for it in texts if not it.startswith("<!-- Generated")]
    assert len(written) <= 14
    assert sum(len(it.split()) for it in written) <= 20_000


@each_page
def test_it_keeps_to_one_vocabulary(page):
    if page.name not in ("CHANGELOG.md", "architecture.md"):  # They name the old words.
        prose = re.sub(r"```.*?```|`[^`]*`", "", page.read_text(), flags=re.S)
        assert not re.findall(r"(?i)\b(?:rungs?|descents?|yardstick|our runtime)\b", prose)


def test_the_readme_leads_to_every_page():
    linked = set(re.findall(r"\]\(([\w/.-]+\.md)", (ROOT / "README.md").read_text()))
    assert {str(page.relative_to(ROOT)) for page in PAGES} - linked == {"README.md"}


@each_page
def test_every_link_leads_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


@each_page
def test_every_make_target_verb_and_flag_that_is_shown_exists(page):
    targets = " ".join(re.findall(r"^([\w -]+):", (ROOT / "Makefile").read_text(), re.M)).split()
    for line in commands(page):
        assert set(re.findall(r"(?:^|&& )make\s+([a-z-]+)", line)) <= set(targets), line
        for call in re.findall(r"(?:^|kubectl |&& |\$\()specrelease ([a-z][^|&)>#]*)", line):
            command, words = typer.main.get_command(app), shlex.split(call)
            while words and hasattr(command, "commands"):
                command = command.commands[words.pop(0)]
            known = {flag for parameter in command.params for flag in parameter.opts}
            assert {it.partition("=")[0] for it in words if it.startswith("-")} <= known, line
