"""`report`: a live release as one HTML page, with no script and nothing to fetch."""

import sys
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import NamedTuple

import typer
import yaml

from specrelease_api.bundle import abbreviate
from specrelease_api.findings import Interval, StageReport
from specrelease_api.ladder import LADDER
from specrelease_cli.errors import CliError
from specrelease_cli.on_call import history
from specrelease_cli.on_call.curve import plot_of
from specrelease_cli.on_call.explanation import explain
from specrelease_cli.on_call.overview import overview_of
from specrelease_cli.on_call.snapshot import Snapshot, read_snapshot
from specrelease_cli.on_call.why import facts_of
from specrelease_cli.options import Format
from specrelease_cli.output import print_documents
from specrelease_cli.place import Place
from specrelease_cli.text import moment
from specrelease_evidence.pages import templates_of
from specrelease_operator.cluster import Kind

_TICKS = 4


class _Span(NamedTuple):
    attempt: int
    revision: str
    stage: StageReport
    outcome: str
    ended_at: datetime


def write(
    place: Place, name: str, out: Path | None, form: Format | None, at: datetime | None
) -> None:
    if form and out:
        raise typer.BadParameter("--out is for the page, and -o prints")
    now, snapshot = datetime.now(UTC), read_snapshot(place, name, Kind.Pod, *history.KINDS)
    if form:
        past = history.history_of(snapshot, at).to_json()
        print_documents(form, {"overview": overview_of(snapshot).to_json()} | past)
        return
    page = page_of(snapshot, now, at)
    if out is None and not sys.stdout.isatty():
        typer.echo(page.encode())
        return
    out = out or Path(f"{name}-{now:%Y%m%d-%H%M%S}.html")
    try:
        out.write_text(page, encoding="utf-8")
    except OSError as error:
        raise CliError(f"cannot write {out}: {error.strerror}") from None
    typer.echo(f"wrote {out}", err=True)


def page_of(snapshot: Snapshot, now: datetime, at: datetime | None = None) -> str:
    overview, past = overview_of(snapshot), history.history_of(snapshot, at)
    stages = _stages(snapshot, now)
    start = min((it.time for it in past.timeline), default=now)
    span = max(now - start, timedelta(seconds=1))
    gains = [it.stage.look.gain for it in stages if it.stage.look and it.stage.look.gain]
    curves = [it.stage.look.curve for it in stages if it.stage.look and it.stage.look.curve]
    margin = snapshot.spec.canary.gate.min_gain_percent
    environment = templates_of("specrelease_cli.on_call")
    environment.filters |= {
        "abbreviated": abbreviate,
        "moment": moment,
        "along": lambda time: round(100 * min((time - start) / span, 1), 2),
        "across": _scale_for(gains, margin),
    }
    return environment.get_template("report.html").render(
        overview=overview,
        facts=[(label, str(it)) for label, it in facts_of(explain(snapshot), now) if it],
        history=past,
        then=[it for it in history.facts_at(past.at) if it[1]] if past.at else [],
        lanes=list(dict.fromkeys(it.revision for it in past.timeline)),
        ticks=[start + span * step / _TICKS for step in range(_TICKS + 1)],
        stages=stages,
        curve=plot_of(curves[-1]) if curves else None,
        disables=snapshot.disables,
        margin=margin,
        ladder=LADDER,
        bundle=yaml.safe_dump(snapshot.stored["spec"]["bundle"], sort_keys=False),
        now=now,
    )


def _stages(snapshot: Snapshot, now: datetime) -> list[_Span]:
    """Those that ended, in any attempt, and the one that runs."""
    status = snapshot.status
    kept = {it.report for it in snapshot.log if it.report} | set(status.reports)
    ended = sorted(kept, key=lambda it: it.stage.started_at)
    spans = [_Span(it.attempt, it.revision, it.stage, it.outcome, it.ended_at) for it in ended]
    if status.progress and (stage := snapshot.running_stage):
        spans.append(_Span(status.attempt or 0, status.progress.revision, stage, "Running", now))
    return spans


def _scale_for(gains: list[Interval], margin: float) -> Callable[[float], float]:
    """From a gain to a percent of the width. It holds 0, the margin and every estimate."""
    centres = [0, margin, *(it.estimate for it in gains)]
    room = max(max(centres) - min(centres), 10) / 2
    least, width = min(centres) - room, max(centres) - min(centres) + 2 * room
    return lambda gain: round(100 * min(max((gain - least) / width, 0), 1), 2)
