"""Nothing that a pod reads or answers is missing from its pages."""

import re

import pytest

from hack.scripts.pages import metrics, server
from hack.scripts.pages.markdown import table
from hack.scripts.pages.module_docs import rule
from hack.support import ROOT
from specrelease_api import pod


def test_every_variable_is_listed_unless_the_operator_sets_it():
    packages = ("pod", "runtime", "sandbox", "cli")
    sources = (it for name in packages for it in ROOT.glob(f"{name}/specrelease_*/**/*.py"))
    read = {name for it in sources for name in re.findall(r"\bSPECRELEASE_\w+", it.read_text())}
    listed = set(re.findall(r"(?m)^\| `(SPECRELEASE_\w+)`", server.page()))
    assert read - listed <= {it for it in vars(pod).values() if isinstance(it, str)}


def test_every_route_says_what_it_answers():
    assert not re.findall(r"(?m)^\| `(?:GET|POST) /.*\|  \|$", server.page())


def test_metrics_that_have_no_series_until_a_reading_is_known_are_listed():
    page = metrics.page()
    for name in ("depth", "profile_drift", "stability_margin", "remote_invalidation_ratio"):
        assert f"`specrelease_{name}`" in page


def test_a_docstring_that_lost_its_rule_fails_the_page():
    with pytest.raises(LookupError, match="nothing after its summary"):
        rule("specrelease_pod.serving.errors")


def test_a_cell_cannot_break_its_row():
    assert table(["A"], [["<|x|>\nmore."]]).endswith(r"| <\|x\|> more |")
