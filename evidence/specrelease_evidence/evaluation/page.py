"""The report as one HTML page, with no script and nothing to fetch."""

import re

from markupsafe import Markup

from specrelease_api.bundle import abbreviate
from specrelease_api.findings import Interval
from specrelease_evidence.evaluation import plots
from specrelease_evidence.evaluation.design import Traffic
from specrelease_evidence.evaluation.report import EvaluationReport
from specrelease_evidence.evaluation.verdicts import NAMES
from specrelease_evidence.pages import templates_of

_MOST_PLOTS_OF_A_KIND = 8
_NOTHING = "\N{EN DASH}"


def page_of(report: EvaluationReport) -> str:
    environment = templates_of("specrelease_evidence.evaluation")
    environment.filters |= {
        "abbreviated": abbreviate,
        "change": _change,
        "figure": _figure,
        "ms": lambda seconds: _figure(seconds and 1000 * seconds),
        "share": lambda part, whole: (
            f"{part / whole:.0%}" if whole and part is not None else _NOTHING
        ),
    }
    by_traffic: dict[Traffic, list[int]] = {}
    for place, planned in enumerate(report.manifest.cells):
        by_traffic.setdefault(planned.cell.traffic, []).append(place)
    mixes = sorted(by_traffic.items(), key=lambda it: -len(it[1]))[:_MOST_PLOTS_OF_A_KIND]
    segmented = [cell for cell in report.cells if any(it.segment for it in cell.comparisons)]
    return environment.get_template("page.html").render(
        report=report,
        manifest=report.manifest,
        design=report.manifest.design,
        cells=list(zip(report.manifest.cells, report.cells, strict=True)),
        colours=plots.colours_of(report),
        names=NAMES,
        nothing=_NOTHING,
        effects=_inline(plots.effects_by_cell(report)),
        acceptance=_inline(plots.acceptance_by_depth(report)),
        latencies=[
            (str(traffic), plot)
            for traffic, places in mixes
            if (plot := _inline(plots.latency_against_load(report, places)))
        ],
        segments=[
            (cell.name, plot)
            for cell in segmented[:_MOST_PLOTS_OF_A_KIND]
            if (plot := _inline(plots.effects_by_segment(report, cell)))
        ],
    )


def _inline(svg: str | None) -> Markup | None:
    """Matplotlib has escaped the text. Its groups' IDs would repeat from plot to plot."""
    return Markup(re.sub(r'<g id="[^"]*"', "<g", svg)) if svg else None


def _figure(value: float | None) -> str:
    if value is None:
        return _NOTHING
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _change(change: Interval | None, unit: str = "%") -> Markup:
    if change is None:
        return Markup(_NOTHING)
    if change.lower == change.upper == 0:
        return Markup("<small>none seen</small>")
    template = Markup(
        "<b>{0.estimate:+.1f}{1}</b> <small>({0.lower:+.1f} to {0.upper:+.1f})</small>"
    )
    return template.format(change, unit)
