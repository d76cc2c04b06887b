"""The page's plots, as SVG."""

import textwrap
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, MaxNLocator, PercentFormatter

from specrelease_evidence.evaluation.design import ArrivalKind
from specrelease_evidence.evaluation.effects import Measure
from specrelease_evidence.evaluation.report import CellReport, Contrast, EvaluationReport
from specrelease_evidence.evaluation.verdicts import goodput_margin
from specrelease_evidence.figures import COLOURS, FAINT, INK, styled, svg_of

_WIDTH = 10
_MARKS = {
    ArrivalKind.CLOSED: ("s", "--", "closed loop"),
    ArrivalKind.OPEN: ("o", "-", "open loop"),
    ArrivalKind.BURSTY: ("^", ":", "bursty"),
    ArrivalKind.TRACE: ("D", "-.", "trace"),
}


@dataclass(frozen=True)
class Row:
    label: str
    comparisons: Sequence[Contrast]
    margins: dict[Measure, float]


def colours_of(report: EvaluationReport) -> dict[str, str]:
    candidates = enumerate(report.manifest.candidates)
    return {report.manifest.baseline: FAINT} | {
        it: COLOURS[n % len(COLOURS)] for n, it in candidates
    }


def effects_by_cell(report: EvaluationReport) -> str | None:
    margins, rows = report.manifest.design.margins, []
    for planned, cell in zip(report.manifest.cells, report.cells, strict=True):
        role = planned.cell.role
        marks = {
            Measure.GOODPUT: goodput_margin(role, margins),
            Measure.TAIL: margins.max_tail_increase_percent,
            Measure.TTFT: margins.max_ttft_increase_percent,
        }
        whole = [it for it in cell.comparisons if it.segment is None]
        rows.append(
            Row(f"{_wrapped(cell.name)}\n({role})", whole, marks if planned.cell.is_primary else {})
        )
    return _forest(report, rows)


def effects_by_segment(report: EvaluationReport, cell: CellReport) -> str | None:
    groups: dict[str, list[Contrast]] = {}
    for comparison in cell.comparisons:
        if comparison.segment is not None:
            groups.setdefault(comparison.segment, []).append(comparison)
    rows = [
        Row(f"{_wrapped(name)}\n{it[0].requests} requests", it, {}) for name, it in groups.items()
    ]
    return _forest(report, rows)


def acceptance_by_depth(report: EvaluationReport) -> str | None:
    accepted, eligible, rounds = (
        {it: Counter[int]() for it in report.manifest.candidates} for _ in range(3)
    )
    for cell in report.cells:
        for name in report.manifest.candidates:
            if speculation := cell.policies[name].speculation:
                accepted[name].update({it.depth: it.accepted for it in speculation.acceptance})
                eligible[name].update({it.depth: it.eligible for it in speculation.acceptance})
                rounds[name].update(speculation.rounds)
    names = [name for name in eligible if eligible[name]]
    if not names:
        return None
    colours, width = colours_of(report), 0.7 / len(names)
    with styled(_WIDTH, 2.9) as figure:
        panels = figure.subplots(1, 1 + any(rounds.values()), squeeze=False)[0]
        for place, name in enumerate(names):
            shift = (place + 0.5) * width - 0.35
            depths = sorted(eligible[name])
            rates = [accepted[name][it] / eligible[name][it] for it in depths]
            bars = panels[0].bar(
                [it + shift for it in depths], rates, width * 0.92, color=colours[name]
            )
            if len(depths) * len(names) <= 12:
                panels[0].bar_label(bars, [f"{it:.0%}" for it in rates], fontsize=8, padding=2)
            if used := rounds[name]:
                shares = [count / used.total() for count in used.values()]
                panels[1].bar(
                    [it + shift for it in used], shares, width * 0.92, color=colours[name]
                )
        titles = (
            ("Accepted, of the drafts eligible", "place in the proposal"),
            ("Share of rounds", "K chosen"),
        )
        deepest = max(depth for name in names for depth in (*eligible[name], *rounds[name]))
        for axes, (title, label), first in zip(panels, titles, (1, 0), strict=False):
            axes.set(title=title, xlabel=label, xlim=(first - 0.6, deepest + 0.6), ylim=(0, 1.08))
            axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
            axes.yaxis.set_major_formatter(PercentFormatter(1))
            axes.grid(axis="x", visible=False)
        _legend(figure, {name: colours[name] for name in names})
        return svg_of(figure)


def latency_against_load(report: EvaluationReport, places: Sequence[int]) -> str | None:
    """For cells that differ only in their arrivals."""
    by_process: dict[ArrivalKind, list[CellReport]] = {}
    for place in places:
        if report.cells[place].blocks:
            process = report.manifest.cells[place].cell.arrivals.process
            by_process.setdefault(process, []).append(report.cells[place])
    if not by_process:
        return None
    colours, unit = colours_of(report), report.manifest.unit
    panels = (
        (f"Time to first {unit}, median", "ttft", "p50"),
        (f"Time per {unit}, median", "tpot", "p50"),
        ("Whole request, 90th percentile", "latency", "p90"),
    )
    with styled(_WIDTH, 3.2) as figure:
        for axes, (title, field, quantile) in zip(figure.subplots(1, 3), panels, strict=True):
            for process, cells in by_process.items():
                marker, line, _ = _MARKS[process]
                for name, colour in colours.items():
                    points = sorted(
                        (
                            cell.offered_rate or summary.requests_per_second,
                            1000 * getattr(times, quantile),
                        )
                        for cell in cells
                        if (times := getattr(summary := cell.policies[name], field))
                    )
                    xs, ys = [x or 0 for x, _ in points], [y for _, y in points]
                    axes.plot(xs, ys, color=colour, marker=marker, ls=line, lw=1.3, ms=4.5)
            axes.set(title=title, xlabel="requests a second", ylabel="ms")
            axes.set(xlim=(0, axes.get_xlim()[1]), ylim=(0, 1.05 * axes.get_ylim()[1]))
        marks = [_MARKS[process] for process in by_process]
        _legend(
            figure,
            colours,
            [Line2D([], [], color=INK, marker=a, ls=b, lw=1, ms=4, label=c) for a, b, c in marks],
        )
        return svg_of(figure)


def _forest(report: EvaluationReport, rows: list[Row]) -> str | None:
    manifest, colours = report.manifest, colours_of(report)
    quantile, count = 100 * manifest.design.margins.tail_quantile, len(manifest.candidates)
    titles = {
        Measure.GOODPUT: ("End-to-end speed", "higher is better"),
        Measure.TAIL: (f"Time per {manifest.unit}, p{quantile:g}", "lower is better"),
        Measure.TTFT: (f"Time to first {manifest.unit}, median", "lower is better"),
    }
    shown = [
        it for it in titles if any(it in one.effects for row in rows for one in row.comparisons)
    ]
    if not shown:
        return None
    lines = max(row.label.count("\n") + 1 for row in rows)
    with styled(_WIDTH, 1.1 + len(rows) * (0.12 + 0.17 * max(count, lines))) as figure:
        panels = figure.subplots(
            1, len(shown), sharey=True, squeeze=False, gridspec_kw={"wspace": 0.06}
        )[0]
        for axes, measure in zip(panels, shown, strict=True):
            for place, row in enumerate(rows):
                _draw_row(axes, place, row, measure, colours)
            axes.axvline(0, color=INK, lw=0.8, zorder=1)
            axes.set(
                title=titles[measure][0], xlabel=titles[measure][1], ylim=(len(rows) - 0.5, -0.5)
            )
            axes.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
            axes.xaxis.set_major_formatter(FuncFormatter(lambda it, _: f"{it:+g}%" if it else "0"))
            axes.margins(x=0.08)
            axes.grid(axis="y", visible=False)
            axes.spines["left"].set_visible(False)
            axes.tick_params(axis="y", length=0, labelcolor=INK)
        panels[0].set_yticks(range(len(rows)), [row.label for row in rows])
        margin = Line2D([], [], color=INK, marker="|", ms=11, mew=2, ls="", label="margin")
        keys = [margin] if any(row.margins for row in rows) else []
        _legend(figure, {name: colours[name] for name in manifest.candidates}, keys)
        return svg_of(figure)


def _draw_row(axes: Axes, place: int, row: Row, measure: Measure, colours: dict[str, str]) -> None:
    if place % 2 == 0:
        axes.axhspan(place - 0.5, place + 0.5, color="#f5f7f9", zorder=0, lw=0)
    if measure in row.margins:
        axes.plot([row.margins[measure]] * 2, [place - 0.36, place + 0.36], color=INK, lw=2)
    for rank, comparison in enumerate(row.comparisons):
        if change := comparison.effects.get(measure):
            y = place + 0.7 * ((rank + 0.5) / len(row.comparisons) - 0.5)
            colour = colours[comparison.candidate]
            axes.plot([change.lower, change.upper], [y, y], color=colour, lw=2)
            face = "white" if comparison.exploratory else colour
            axes.plot(change.estimate, y, "o", color=colour, mfc=face, mew=1.5, ms=6)


def _legend(figure: Figure, colours: dict[str, str], more: Sequence[Line2D] = ()) -> None:
    keys = [Line2D([], [], color=colour, lw=4, label=name) for name, colour in colours.items()]
    figure.legend(
        handles=[*keys, *more], loc="outside lower center", ncols=min(len(keys) + len(more), 7)
    )


def _wrapped(label: str) -> str:
    return textwrap.fill("".join(filter(str.isprintable, label)), 32, max_lines=3, placeholder="…")
