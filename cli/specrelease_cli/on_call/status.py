"""`status`: a release at a glance."""

import asyncio
from collections.abc import AsyncIterator

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.text import Text

from specrelease_api.bundle import abbreviate
from specrelease_api.findings import Look, Sides
from specrelease_api.ladder import LADDER, Rung
from specrelease_cli.connection import on_cluster
from specrelease_cli.on_call.overview import Overview, PodLine, StageLine, overview_of
from specrelease_cli.on_call.snapshot import Snapshot
from specrelease_cli.on_call.staleness import why_stale
from specrelease_cli.options import Format
from specrelease_cli.output import fields, plain, print_documents, print_view, table, toned
from specrelease_cli.place import Place
from specrelease_operator.cluster import Kind, Namespace

_POLL_SECONDS = 1
_SERVING = {True: (", serving", "green"), False: (", NOT SERVING", "bold red"), None: ("", "")}
_OUT_OF_DATE = "the API server does not answer"


def show(place: Place, name: str, form: Format | None, *, watch: bool) -> None:
    if watch:
        on_cluster(place, lambda cluster: _watch(_changes(cluster, name, place.flags), form))
        return
    overview = on_cluster(place, lambda cluster: anext(_changes(cluster, name, place.flags)))
    if form:
        print_documents(form, overview.to_json())
    else:
        print_view(view_of(overview))


async def _changes(cluster: Namespace, name: str, flags: str) -> AsyncIterator[Overview]:
    async def seen(it: Snapshot) -> Overview:
        return overview_of(it).replace(stale=await why_stale(cluster, it))

    snapshot = await Snapshot.read(cluster, name, Kind.Pod, Kind.ControllerRevision, flags=flags)
    yield (shown := await seen(snapshot))
    while True:
        await asyncio.sleep(_POLL_SECONDS)
        fresh = await snapshot.again(cluster)
        latest = await seen(fresh) if fresh else shown.replace(stale=_OUT_OF_DATE)
        if latest != shown:
            yield (shown := latest)


async def _watch(changes: AsyncIterator[Overview], form: Format | None) -> None:
    """A terminal is redrawn, and a pipe gets each change after the last."""
    if form is None and Console().is_terminal:
        with Live(auto_refresh=False) as screen:
            async for overview in changes:
                screen.update(view_of(overview), refresh=True)
    async for overview in changes:
        if form:
            print_documents(form, overview.to_json(), in_stream=True)
        else:
            print_view(Group(view_of(overview), "\n---"))


def view_of(it: Overview) -> RenderableType:
    identity = f", release ID {abbreviate(it.release_id)}" if it.release_id else ""
    serving = _SERVING[it.serving]
    gain = None if it.holdback_gain is None else f"{it.holdback_gain:+.1f}% lately, over K=0"
    summary = fields(
        (
            ("Release", f"{it.namespace}/{it.name}, attempt {it.attempt or 1}{identity}"),
            ("Out of date", it.stale and plain(it.stale, "bold red")),
            ("Bundle", it.bundle),
            ("Phase", Text.assemble(toned(it.phase or "Pending"), serving)),
            *(("Serving", str(line)) for line in it.serves),
            *(("Held", str(hold)) for hold in it.held_by),
            ("State", it.state and ladder(it.state)),
            ("Message", it.message),
            ("Comparison", it.comparison and f"{it.comparison.verdict}: {it.comparison.message}"),
            ("Holdback", gain),
            ("Saved", it.saved and f"{it.saved} of accelerator time"),
            ("Waiting for", it.waiting_for),
            ("Next", it.next_step and plain(it.next_step, "cyan")),
        )
    )
    checks = ((check.name, toned(check.state), check.message) for check in it.checks)
    adapters = ((one.name, f"{one.acceptance_percent}%") for one in it.adapters or ())
    return Group(
        summary,
        table(
            ("Stage", "Outcome", "Exposure", "Requests", "Pairs", "Gain"), map(_stage, it.stages)
        ),
        table(("Requests of", "Served", "Refused", "Failed", "Abandoned"), _outcomes(it.outcomes)),
        table(("Check", "Status", "Reading"), checks),
        table(("Adapter", "Drafts accepted"), adapters),
        table(("Pod", "Role", "Status", "State"), map(_pod, it.pods)),
    )


def ladder(rung: Rung) -> Text:
    """Such as `[--o---] TARGET_ONLY`."""
    steps = "".join("o" if it is rung else "-" for it in LADDER)
    return plain(f"[{steps}] {rung}", "green" if rung is Rung.ENABLED else "yellow")


def gain_of(look: Look | None) -> Text | None:
    if look is None or (gain := look.gain) is None:
        return None
    return plain(str(gain), "green" if gain.lower > 0 else "red" if gain.upper < 0 else "")


def _stage(line: StageLine) -> tuple[object, ...]:
    limit = "" if line.exposure_limit is None else f" of {line.exposure_limit:g}%"
    if (report := line.report) is None:
        return line.name, plain(line.state, "dim"), f"-{limit}", None, None, None
    shares = f"{report.exposure:.1f}%{limit}", f"{report.weight:.0f}%"
    return line.name, toned(line.state), *shares, report.pairs, gain_of(report.look)


def _outcomes(sides: Sides | None) -> list[tuple[object, ...]]:
    if sides is None:
        return []
    rows: list[tuple[object, ...]] = []
    for name, it in (("candidate", sides.candidate), ("serving", sides.serving)):
        # A pod that is too old to count them reports none.
        refused, abandoned = (
            n or ("?" if sides.partial else 0) for n in (it.refused, it.abandoned)
        )
        rows += [(name, it.served, refused, it.failed, abandoned)] if it.ended else []
    return rows


def _pod(pod: PodLine) -> tuple[object, ...]:
    rung = ladder(pod.rung) if pod.rung else None
    if rung and pod.directed_to:
        rung.append(f", going to {pod.directed_to}")
    return pod.name, pod.role, pod.state, rung
