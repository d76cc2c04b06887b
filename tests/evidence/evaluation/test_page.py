import pytest

from specrelease_evidence.built_in import BUILT_IN
from specrelease_evidence.evaluation.experiment import ReplyOutcome
from specrelease_evidence.evaluation.page import page_of
from specrelease_evidence.evaluation.report import report_of
from specrelease_evidence.workloads import Prompt
from tests.browser import firefox
from tests.evidence.evaluation.made_up import altered, experiment

MARKUP = "</svg><b id=mine>$x^$ {{7}}漢"


@pytest.fixture(scope="module")
def page(tmp_path_factory):
    prompts = [
        Prompt(it.conversation, it.segment.replace("chat", MARKUP), it.content) for it in BUILT_IN
    ]
    manifest, trials = experiment(
        {"k3": (1.5, 1.1, 1.2), "k8": (1.6, 0.6, 1)}, prompts, model=MARKUP
    )
    trials = altered(trials, "k8", lambda it: it.cell == 2, outcome=ReplyOutcome.TIMEOUT)
    folder = tmp_path_factory.mktemp("page")
    (folder / "report.html").write_text(page_of(report_of(manifest, trials)), encoding="utf-8")
    with firefox(folder) as browser:
        browser.get((folder / "report.html").as_uri())
        yield browser


def find(page, selector):
    return page.find_elements("css selector", selector)


def test_the_verdicts_are_on_the_first_screen_and_their_tests_unfold(page):
    verdicts = find(page, ".verdict")
    assert [it.text for it in verdicts] == ["Pass", "Fail"]
    assert verdicts[-1].rect["y"] < 600
    table = find(page, ".Fail table")[0]
    assert not table.is_displayed()
    find(page, ".Fail summary")[0].click()
    assert "Harm: the change in end-to-end speed is below -5%" in table.text


@pytest.mark.parametrize(
    ("section", "words"),
    [("effects", "(exploratory)"), ("latency", "requests a second"), ("acceptance", "83%")],
)
def test_each_plot_is_drawn(page, section, words):
    plot = find(page, f"#{section} svg")[0]
    assert plot.rect["width"] > 600 and plot.rect["height"] > 150
    assert words in plot.get_property("textContent")


def test_timeouts_stand_out(page):
    assert [it.text for it in find(page, "#outcomes .bad")] == ["5"]


def test_users_text_stays_text(page):
    assert not find(page, "#mine, script")
    for place in ("header", "#traffic", "#method", "#effects h3 + figure svg"):
        assert MARKUP in find(page, place)[0].get_property("textContent")


def test_it_needs_nothing_else_and_fits_a_narrow_window(page):
    links = "return [...document.querySelectorAll('[src], [*|href]')].map(it => it.href.baseVal)"
    assert all(link.startswith("#") for link in page.execute_script(links))
    page.set_window_size(500, 800)
    assert page.execute_script("return document.documentElement.scrollWidth") <= 500
