"""`why`: the last disable, from its reason code, its decision record and its stage's report."""

from collections.abc import Iterator
from datetime import UTC, datetime

from rich.console import Group, RenderableType

from specrelease_api.bundle import abbreviate
from specrelease_api.findings import StageReport
from specrelease_api.wire import Json
from specrelease_cli.on_call.disables import Disable
from specrelease_cli.on_call.explanation import Explanation, explain, in_words
from specrelease_cli.on_call.snapshot import read_snapshot
from specrelease_cli.options import Format
from specrelease_cli.output import fields, plain, print_documents, print_view, table
from specrelease_cli.place import Place
from specrelease_cli.text import ago, moment
from specrelease_operator.cluster import Kind


def show(place: Place, name: str, form: Format | None) -> None:
    explanation = explain(read_snapshot(place, name, Kind.DisableEvent))
    if form:
        print_documents(form, explanation.to_json())
    else:
        print_view(view_of(explanation, datetime.now(UTC)))


def view_of(it: Explanation, now: datetime) -> RenderableType:
    decision = it.disable.controller_decision if it.disable else None
    others = ((moment(d.time), d.reason, f"{d.reach}, {d.path}") for d in it.others)
    return Group(
        fields(facts_of(it, now)),
        table(("K", "Tokens", "Round", "Tokens a second"), _candidates(decision or {})),
        table(("Also disabled", "Reason", "What"), others),
    )


def facts_of(it: Explanation, now: datetime) -> Iterator[tuple[str, object]]:
    """What a person needs first comes first."""
    for fault in it.faults:
        yield (
            "Rejected",
            plain(f"{fault.reason}: spec.bundle.{fault.field}: {fault.message}", "red"),
        )
    if disable := it.disable:
        drill = ", injected by a drill" if disable.drill else ""
        yield "Reason", plain(f"{disable.reason_code} ({disable.trigger}{drill})", "bold red")
        yield "When", f"{moment(disable.time)}, {ago(disable.time, now)}"
        yield "What", f"{disable.reach}, {disable.path}"
        yield "Cause", disable.message
    yield "Meaning", it.meaning
    yield "Now", it.now
    yield "Next", it.advice and plain(it.advice, "cyan")
    yield "To undo", it.command and plain(it.command, "cyan")
    if it.disable:
        yield from _evidence(it.disable, it.report)


def _evidence(disable: Disable, report: StageReport | None) -> Iterator[tuple[str, object]]:
    if disable.observed_value is not None:
        limit = "" if disable.threshold is None else f", against a limit of {disable.threshold:g}"
        yield "Observed", f"{disable.observed_value:g}{limit}"
    if report:
        yield "Stage", f"{report.name}, with {report.pairs} pairs at {report.exposure:g}% exposure"
    if look := report and report.look:
        changes = {"goodput": look.gain, "tail": look.tail, "first token": look.ttft}
        yield "Over K=0", "; ".join(f"{name} {it}" for name, it in changes.items() if it)
        yield "Load", look.load and f"{look.load.low:g} to {look.load.high:g} requests in a pod"
    yield "Decision", disable.controller_decision and in_words(disable.controller_decision)
    trace = {
        "release ID": abbreviate(disable.release_id),
        "attempt": disable.attempt,
        "failure epoch": disable.failure_epoch,
        "profile": disable.profile_generation and abbreviate(disable.profile_generation),
        "raised by": disable.pod,
    }
    yield "Trace", ", ".join(f"{name} {value}" for name, value in trace.items() if value)


def _candidates(decision: Json) -> Iterator[tuple[object, ...]]:
    """What the controller expected of each depth."""
    for it in decision.get("candidates", ()):
        depth = f"{it['depth']}{' (chosen)' * (it['depth'] == decision.get('depth'))}"
        if it.get("refused") or not (seconds := it.get("seconds")):
            yield depth, None, None, f"refused: {it.get('refused') or 'unmeasured'}"
        else:
            yield (
                depth,
                f"{it['tokens']:.2f}",
                f"{1000 * seconds:.1f} ms",
                f"{it['tokens'] / seconds:.0f}",
            )
